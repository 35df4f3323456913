"""Time `fastlin.compat`'s train beside `fastlin.fit` on the same job.

compat must draw its noise from torch's global generator, so that is timed apart. The two sides take
turns, so that a drift in the machine's speed falls on both. On a small full-batch regression, train
is also timed with `verbose=True`, whose bar is drawn into memory.
"""

import argparse
import io
import json
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils.data import TensorDataset

import fastlin
import fastlin.compat as LinearSampling
from fastlin import _kernels
from fastlin.compat._sampler import Sampler

from ..harness.environment import RESULTS, collect_environment
from ..harness.measure import prepare, seconds
from ..workloads.cases import CASES, MOMENTUM, PRIOR_STD, SEED, Case

#: The first and the last epoch differ from fit's, so few epochs are compat's worst case.
JOBS = {
    case.name: case
    for case in (
        CASES["toy"],
        replace(CASES["mlp"], name="mlp-full-batch", batch=500, count=1, epochs=2000),
        replace(CASES["mlp"], count=31, epochs=10),
        replace(CASES["lenet"], count=11, epochs=2),
        replace(CASES["resnet18-10"], count=2, epochs=2),
        replace(
            CASES["resnet18-10"], name="resnet18-last", params="last_layer", count=32, epochs=10
        ),
        replace(CASES["gpt2-last"], count=32),
        replace(CASES["gpt2-full"], count=2, epochs=2),
    )
}


@contextmanager
def _timed(owner: Any, name: str, device: torch.device) -> Iterator[list[float]]:
    """Collects the seconds of each call of `owner.name`."""
    real, taken = getattr(owner, name), []

    def timed(*args: Any) -> Any:
        results: list[Any] = []
        taken.append(seconds(lambda: results.append(real(*args)), device))
        return results[0]

    with mock.patch.object(owner, name, timed):
        yield taken


def _fit_and_train(
    case: Case, device: torch.device
) -> tuple[Callable[[], object], Callable[..., object]]:
    """fit and compat's train, on one data set. compat leaves out the last layer's bias."""
    model = case.model(device)
    batches = case.batches(model)
    x = torch.cat([x["input_ids"] if isinstance(x, dict) else x for x, _ in batches])  # type: ignore[misc]
    targets = [y for _, y in batches if y is not None]
    y = torch.cat(targets) if targets else torch.arange(len(x), device=device) % case.outputs
    data = TensorDataset(x, y)

    def fit(data: TensorDataset, samples: int, solver: fastlin.SGD) -> fastlin.Posterior:
        return fastlin.fit(
            model,
            data,
            case.task,  # type: ignore[arg-type]
            params=case.params,
            samples=samples,
            prior_std=PRIOR_STD,
            seed=SEED,
            solver=solver,
            batch_size=case.batch,
            progress=False,
        )

    few = TensorDataset(*data[: 2 * case.batch])
    lr = fit(few, 1, fastlin.SGD(momentum=MOMENTUM, epochs=1)).report.lr

    def train(verbose: bool = False) -> object:
        kind = "DNN" if case.params == "all" else "LL"
        posterior = LinearSampling.Posterior(model, kind, case.task)
        settings = case.batch, PRIOR_STD, case.samples, case.epochs, lr, MOMENTUM
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            return posterior.train(data, *settings, verbose=verbose)

    return lambda: fit(data, case.samples, fastlin.SGD(lr, MOMENTUM, case.epochs)), train


def measure(case: Case, device: torch.device, repeats: int) -> dict[str, Any]:
    """Times the sides in turns, less noise.

    `ratio` is the median of compat's time over fit's, and `verbose_ratio` of its time with
    `verbose=True` over that without.
    """
    fit, train = _fit_and_train(case, device)
    sides = {"fit": (fit, _kernels, "fill_normal"), "compat": (train, Sampler, "_prior")}
    if case.count == 1:
        sides["verbose"] = partial(train, verbose=True), Sampler, "_prior"
    figures: dict[str, Any] = {side: {"seconds": [], "noise_seconds": []} for side in sides}
    for _ in range(repeats):
        for side, (work, owner, drawing) in sides.items():
            with _timed(owner, drawing, device) as noise:
                total = seconds(work, device)
            figures[side]["seconds"].append(total - sum(noise))
            figures[side]["noise_seconds"].append(sum(noise))

    def ratio(side: str, other: str) -> float:
        turns = zip(figures[side]["seconds"], figures[other]["seconds"], strict=True)
        return statistics.median(a / b for a, b in turns)

    verbose = {"verbose_ratio": ratio("verbose", "compat")} if "verbose" in sides else {}
    return {"case": asdict(case), **figures, "ratio": ratio("compat", "fit"), **verbose}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench study compat", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(JOBS)}")
    parser.add_argument("--small", action="store_true", help="a smoke test on tiny models")
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--repeats", default=3, type=int, help="turns for each side; default: 3")
    parser.add_argument("--output", type=Path, help="default: a new JSON file in bench/results")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.cases if name not in JOBS]:
        parser.error(f"no case named {unknown[0]}. The cases are {', '.join(JOBS)}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    device, stamp = options.device, time.strftime("%Y%m%d-%H%M%S")
    stem = f"compat-{device.type}{'-small' * options.small}-{stamp}"
    output = options.output or RESULTS / f"{stem}.json"
    output.parent.mkdir(parents=True, exist_ok=True)
    prepare(device)
    results = {
        "small": options.small,
        "environment": next(collect_environment(device)),
        "cases": {},
    }

    print(f"{'case':<16}{'fit':>9}{'noise':>9}{'compat':>9}{'noise':>9}{'ratio':>7}{'verbose':>9}")
    for name in options.cases or JOBS:
        case = JOBS[name].shrunk() if options.small else JOBS[name]
        with warnings.catch_warnings():  # these runs are too short to converge
            warnings.filterwarnings("ignore", "fastlin: (the fit barely|training has not)")
            results["cases"][name] = figures = measure(case, device, options.repeats)
        output.write_text(json.dumps(results, indent=1) + "\n")
        times = (statistics.median(t) for side in ("fit", "compat") for t in figures[side].values())
        verbose = f"{figures['verbose_ratio']:9.2f}" if "verbose" in figures else ""
        print(f"{name:<16}{''.join(f'{t:9.3f}' for t in times)}{figures['ratio']:7.2f}{verbose}")
    print(f"\nSeconds. Written to {output}")
