"""The jobs that time a step of SGD over all of a network's parameters."""

import functools
import gc
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

from ..harness.measure import seconds
from . import sides
from .cases import MOMENTUM, Batch, Case
from .sides import Run


def learning_rate(case: Case, model: nn.Module, batches: list[Batch]) -> float:
    """fastlin's own rate, raised so that a short run moves the state well clear of rounding.

    That rate allows for momentum repeating a gradient for ever, and here it does so for a few
    steps. It comes from a fit of its own, whose Jacobians no timed step can reuse.
    """
    lr = sides.fit(replace(case, samples=1), model, batches[: max(2, case.shapes)]).report.lr
    assert lr is not None
    return lr / (1 - MOMENTUM ** len(batches))


def run_fastlin(case: Case, device: torch.device) -> Iterator[Run]:
    model, _ = sides.set_up(case, device)
    batches = case.batches(model)
    case = replace(case, lr=case.lr or learning_rate(case, model, batches))
    if device.type == "cuda":  # blocked steps would compile their kernels after the warm-up
        sides.fit(case, model, batches)
        gc.collect()
    posterior = sides.fit(case, model, batches)
    figures = sides.step_figures(case, posterior.report.step_seconds, mean=True)
    yield sides.fitted(posterior, model, figures | {"fit_seconds": [posterior.report.seconds]})


def run_torch_func(
    case: Case, device: torch.device, lr: float, chunk: int, compiler: str | None
) -> Iterator[Run]:
    model, _ = sides.set_up(case, device)
    sampler = sides.sampler_for(case, model, lr, chunk, compiler)
    start = sides.sampler_excerpt(sampler, model)
    steps = [seconds(functools.partial(sampler.step, *b), device) for b in case.batches(model)]
    figures = sides.step_figures(case, steps) | sides.sampler_figures(device, chunk, compiler)
    yield Run(figures, lr, len(steps), sides.sampler_excerpt(sampler, model), start)
