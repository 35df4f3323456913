"""The paper's descent on sketched rows. No rival computes the same, so it runs alone."""

import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import fastlin

from ..harness.measure import peak_memory, seconds
from .cases import CASES, MOMENTUM, Case
from .jobs import fit_case, set_up

#: The paper's job on a GPU, and its width: that of a run too short to choose one for the whole.
IMDB = replace(CASES["imdb-64"], name="imdb-sketched", count=64, epochs=10)
IMDB_WIDTH = 16384
#: The batches that a CPU's plain forward pass is timed on.
_TIMED = 4


def sketched_job(case: Case, width: Any, device: torch.device) -> Iterator[dict[str, Any]]:
    """A job that times a text model's epochs at `width`, and a prediction of the same batches.

    Each is the process's first, with its set-up and checks. On a GPU, where the first compiles
    kernels, the second counts. Plain forward passes are timed before, between and after them.
    """
    model, _ = set_up(case, device)
    batches, fits = case.batches(model), list[fastlin.Posterior]()
    solver = fastlin.SGD(case.lr, MOMENTUM, case.epochs, width=width)
    # The ratio is to the same batches, so lengths that vary need them all.
    plain = batches if case.lengths_vary else batches[:_TIMED]

    @torch.no_grad()
    def forward() -> None:
        for inputs, _ in plain:
            model(**inputs)

    def fit() -> None:
        fits[:] = [fit_case(case, model, batches, solver)]

    def predict() -> None:
        if not fits[0].predict(batches).variance.isfinite().all():
            raise RuntimeError("the variances are not finite")

    forward()
    passes, took, peaks = [seconds(forward, device)], [], []
    for work in fit, predict:
        if device.type == "cuda":
            work()
        took.append(seconds(work, device))
        peaks.append(peak_memory(device))
        passes.append(seconds(forward, device))
    passes = [each * len(batches) / len(plain) for each in passes]
    with tempfile.TemporaryDirectory() as folder:
        fits[0].save(path := Path(folder, "posterior"))
        file_bytes = path.stat().st_size
    yield {
        "title": f"{case.title}, {case.epochs} epochs on sketched rows",
        "batches": len(batches),
        "steps": len(batches) * case.epochs,
        "width": fits[0]._record.choices["fit"]["width"][0],
        "fit_seconds": took[0],
        "fit_passes": took[0] / statistics.fmean(passes[:2]),
        "fit_peak_memory": peaks[0],
        "predict_seconds": took[1],
        "predict_passes": took[1] / statistics.fmean(passes[1:]),
        "peak_memory": peaks[1],
        "forward_seconds": passes,
        "file_bytes": file_bytes,
        "plan": fits[0].explain(),
    }
