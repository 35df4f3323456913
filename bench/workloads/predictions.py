"""The jobs that time a prediction. Both sides hold the prior's draw as their samples."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

import fastlin
from fastlin._kernels import fill_normal

from ..harness.agreement import Excerpt
from ..harness.measure import peak_memory, seconds
from . import sides
from .baseline import Inputs
from .cases import SEED, Batch, Case
from .sides import Run


def _time(
    case: Case, batches: list[Batch], predict: Callable[[Inputs], Tensor], device: torch.device
) -> tuple[dict[str, Any], Excerpt]:
    """The figures, and each batch's samples."""
    found: list[Tensor] = []

    def timed(x: Inputs) -> float:
        return seconds(lambda: found.append(predict(x)), device)

    figures = sides.step_figures(case, [timed(x) for x, _ in batches])
    return figures, {f"batch {i}": samples.cpu().numpy() for i, samples in enumerate(found)}


def run_fastlin(case: Case, device: torch.device) -> Iterator[Run]:
    """The posterior comes from the cheapest of fits, and its samples are then drawn afresh."""
    model, _ = sides.set_up(case, device)
    solver = fastlin.SGD(lr=1e-9, momentum=0, epochs=1)
    posterior = sides.fit(case, model, case.shrunk().batches(model)[:1], solver)
    fill_normal(posterior._offsets, SEED, case.prior_std)
    figures, end = _time(
        case, case.batches(model), lambda x: posterior.predict([(x, None)]).samples, device
    )
    figures |= {"peak_memory": peak_memory(device), "plan": posterior.explain()}
    yield Run(figures, None, 1, end)


def run_torch_func(
    case: Case, device: torch.device, lr: None, chunk: int, compiler: str | None
) -> Iterator[Run]:
    """`start` is the network's own output, so the error is relative to J D."""
    model, _ = sides.set_up(case, device)
    batches = case.batches(model)
    sampler = sides.sampler_for(case, model, 0.0, chunk, compiler)
    figures, end = _time(case, batches, sampler.predict, device)
    figures |= sides.sampler_figures(device, chunk, compiler)
    with torch.no_grad():
        outputs = [model(**x).logits if isinstance(x, Mapping) else model(x) for x, _ in batches]
    start = {name: output.cpu().numpy() for name, output in zip(end, outputs, strict=True)}
    yield Run(figures, lr, 1, end, start)
