"""Whole jobs at fastlin's defaults, counted in the model's own forward passes over the data."""

import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import fastlin

from ..harness.measure import peak_memory, prepare, seconds
from . import models


class Network(NamedTuple):
    """`predicted` of the `examples` are also predicted. Plain passes take the best of `batches`."""

    title: str
    examples: int
    predicted: int
    batches: tuple[int, ...]
    #: Of each review, or 0 for images.
    tokens: int = 0

    def shrunk(self) -> "Network":
        return self._replace(examples=160 if self.tokens else 4, tokens=self.tokens // 16)


NETWORKS = {
    "gpt2": Network("GPT-2 124M, 128 reviews of 128 tokens", 128, 128, (4, 8), 128),
    "gpt2-more": Network("GPT-2 124M, 1,280 reviews of 128 tokens", 1280, 0, (4, 8), 128),
    "resnet": Network("ResNet-18, 100 classes, 12,288 images", 12288, 64, (32,)),
}


def model_and_data(case: Network, device: torch.device, small: bool) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    if not case.tokens:
        model = models.resnet((2, 2, 2, 2), False, 100, small)
        return model.to(device).eval(), torch.randn(case.examples, 3, 32, 32, device=device)
    gpt2: Any = models.gpt2(2, small)
    ids = torch.randint(gpt2.config.pad_token_id, (case.examples, case.tokens), device=device)
    return gpt2.to(device).eval(), ids


def forward_seconds(case: Network, model: nn.Module, x: Tensor, batches: int = 16) -> float:
    """The time of a plain pass for each example, over that many `batches` of the best size."""
    sizes = (32, 128) if x.is_cuda else case.batches
    x = x[: batches * max(sizes)]

    @torch.no_grad()
    def forward(size: int, count: int) -> None:
        for part in x[:count].split(size):
            model(part)

    for size in sizes:
        forward(size, size)
    return min(seconds(partial(forward, size, len(x)), x.device) for size in sizes) / len(x)


def sketch_job(case: Network, device: torch.device, small: bool) -> Iterator[dict[str, Any]]:
    """A job that times a process's first fit, set-up included, between plain forward passes.

    On a GPU, the first fit compiles kernels, so the second counts.
    """
    prepare(device)
    model, x = model_and_data(case, device, small)

    fits: list[fastlin.Posterior] = []

    def fit() -> None:
        fits[:] = [fastlin.fit(model, x, "classification", params="all", progress=False)]

    figures: dict[str, Any] = {"title": case.title}
    if device.type == "cuda":
        figures["first_fit_seconds"] = seconds(fit, device)
    passes = [forward_seconds(case, model, x)]
    took = seconds(fit, device)
    figures |= {"fit_seconds": took, "fit_peak_memory": peak_memory(device)}
    passes.append(forward_seconds(case, model, x))
    figures["fit_passes"] = took / (statistics.fmean(passes) * len(x))
    if new := len(x[: case.predicted]):
        took = seconds(lambda: fits[0].predict(x[:new]).variance, device)
        figures |= {"predicted": new, "predict_seconds": took, "peak_memory": peak_memory(device)}
        passes.append(forward_seconds(case, model, x))
        figures["predict_passes"] = took / (statistics.fmean(passes[1:]) * new)
    with tempfile.TemporaryDirectory() as folder:
        fits[0].save(path := Path(folder, "posterior"))
        figures["file_bytes"] = path.stat().st_size
    figures |= {"solver": fits[0]._record.choices["fit"]["solver"][0]}
    yield figures | {"forward_seconds_per_example": passes, "plan": fits[0].explain()}


def language_job(device: torch.device, small: bool) -> Iterator[dict[str, Any]]:
    """A job that fits GPT-2's language-model head and scores texts. The second of each counts."""
    from fastlin.integrations.transformers import score

    prepare(device)
    torch.manual_seed(0)
    model: Any = models.gpt2(None, small).to(device).eval()
    texts, tokens, scored = (8, 8, 2) if small else (256, 128, 32)
    ids = torch.randint(model.config.pad_token_id, (texts, tokens), device=device)
    fits: list[fastlin.Posterior] = []

    @torch.no_grad()
    def forward() -> None:
        for part in ids.split(scored):
            model(part)

    def fit() -> None:
        fits[:] = [fastlin.fit(model, {"input_ids": ids}, "classification", progress=False)]

    def scoring() -> None:
        if not score(fits[0], input_ids=ids[:scored]).sequence_score.isfinite().all():
            raise RuntimeError("the scores are not finite")

    (_, plain), (first_fit, fitting), (first_score, took) = (
        (seconds(work, device), seconds(work, device)) for work in (forward, fit, scoring)
    )
    yield {
        "title": f"GPT-2 124M's language-model head, {texts} texts of {tokens} tokens",
        "first_fit_seconds": first_fit,
        "fit_seconds": fitting,
        "fit_passes": fitting / plain,
        "first_predict_seconds": first_score,
        "predict_seconds": took,
        "predict_passes": took / (plain * scored / texts),
        "peak_memory": peak_memory(device),
        "plan": fits[0].explain(),
    }


def describe(record: dict[str, Any]) -> str:
    """One line for what a job of whole fits and predictions yields."""
    line = (
        f"{record['title']}: fit {record['fit_seconds']:.1f} s, {record['fit_passes']:.2f} passes"
    )
    if "predict_passes" in record:
        line += f"; predict {record['predict_passes']:.2f} passes"
    return f"{line}; {record.get('peak_memory', record.get('fit_peak_memory')) / 1e9:.2f} GB"
