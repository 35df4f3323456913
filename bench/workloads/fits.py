"""The jobs that time a whole fit against torch.func's whole loop, each after a warm-up."""

import functools
import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..harness.measure import seconds
from . import sides
from .baseline import Inputs
from .cases import Batch, Case
from .sides import Run

_REPEATS = 3


@torch.no_grad()
def _forward_pass(model: nn.Module, batches: list[Batch]) -> None:
    for x, _ in batches:
        model(**x) if isinstance(x, Mapping) else model(x)


def run_fastlin(case: Case, device: torch.device) -> Iterator[Run]:
    """Each fit lies between two forward passes, so that a drift in speed cancels in their ratio."""
    model, sampled = sides.set_up(case, device)
    batches = case.batches(model)
    posteriors = [sides.fit(case, model, batches[: case.shapes])]
    forward = functools.partial(_forward_pass, model, batches)
    _forward_pass(model, batches[: case.shapes])

    def fit() -> None:
        posteriors[0] = sides.fit(case, model, batches)

    fits, forwards = [], [seconds(forward, device)]
    for _ in range(_REPEATS):
        fits.append(seconds(fit, device))
        forwards.append(seconds(forward, device))
    figures: dict[str, Any] = {"seconds": statistics.median(fits), "fit_seconds": fits}
    if sampled is not model:
        ratios = [took / statistics.fmean(forwards[i : i + 2]) for i, took in enumerate(fits)]
        figures |= {"forward_seconds": forwards, "forward_passes": statistics.median(ratios)}
    yield sides.fitted(posteriors[0], sampled, figures)


def _backbone(model: Any, case: Case, compiler: str | None) -> Callable[[Inputs], Tensor]:
    """What GPT-2's head reads. With padding on the left, that is the last position."""
    device, narrow = model.device.type, case.dtype == "bfloat16"

    def features(x: Any) -> Tensor:
        with torch.no_grad(), torch.autocast(device, torch.bfloat16, enabled=narrow):
            hidden: Tensor = model.transformer(**x).last_hidden_state
        return hidden[:, -1].contiguous()

    return features if compiler is None else torch.compile(features, backend=compiler)


def run_torch_func(
    case: Case, device: torch.device, lr: float, chunk: int, compiler: str | None
) -> Iterator[Run]:
    """Over the last layer, a step runs the backbone once and differentiates only the head."""
    model, sampled = sides.set_up(case, device)
    batches = case.batches(model)
    sampler = sides.sampler_for(case, sampled, lr, chunk, compiler)
    start = sides.sampler_excerpt(sampler, sampled)
    backbone = None if sampled is model else _backbone(model, case, compiler)

    def descend(over: list[Batch]) -> None:
        for x, y in over:
            sampler.step(backbone(x) if backbone else x, y)

    warm_up = seconds(lambda: descend(batches[: case.shapes]), device)
    sampler.reset()
    figures = {
        "seconds": seconds(lambda: descend(batches * case.epochs), device),
        "warm_up_seconds": warm_up,
        **sides.sampler_figures(device, chunk, compiler),
    }
    end = sides.sampler_excerpt(sampler, sampled)
    yield Run(figures, lr, len(batches) * case.epochs, end, start)
