"""The jobs that time a last-layer fit on more features than its memory budget holds.

torch.func would take minutes. So only its first steps have all the samples and are timed, and its
time is an estimate: their median, times the number of steps. It finishes the fit with the first
sample alone, which is the one that is compared.
"""

import functools
import itertools
import statistics
from collections.abc import Iterator

import torch
from torch import nn

from ..harness.measure import held_memory, seconds
from . import sides
from .cases import SEED, Batch, Case
from .sides import Run

_TIMED_STEPS = 20


class Features:
    """Random features that are made as they are asked for, so that the data takes no memory.

    They are positive, as after a ReLU. Centred ones would let a fit drive every offset to zero,
    where a wrong program agrees with a right one.
    """

    def __init__(self, case: Case, head: nn.Linear) -> None:
        self._case, self._head = case, head

    def __len__(self) -> int:
        return self._case.rounds

    def __iter__(self) -> Iterator[Batch]:
        generator = torch.Generator().manual_seed(SEED)
        for _ in range(len(self)):
            x = torch.rand(self._case.batch, self._head.in_features, generator=generator)
            yield x.to(self._head.weight.device), None


def run_fastlin(case: Case, device: torch.device) -> Iterator[Run]:
    """A tiny fit comes first, so that loading code counts as neither time nor memory."""
    tiny, _ = sides.set_up(case.shrunk(), device)
    sides.fit(case.shrunk(), tiny, Features(case.shrunk(), tiny))
    head, _ = sides.set_up(case, device)
    before, posteriors = held_memory(device), []
    took = seconds(lambda: posteriors.append(sides.fit(case, head, Features(case, head))), device)
    run = sides.fitted(posteriors[0], head, {"seconds": took, "memory_before": before})
    run.figures["memory_added"] = run.figures["peak_memory"] - before
    yield run


def run_torch_func(
    case: Case, device: torch.device, lr: float, chunk: int, compiler: str | None
) -> Iterator[Run]:
    head, _ = sides.set_up(case, device)
    sampler = sides.sampler_for(case, head, lr, chunk, compiler)
    start = {name: rows[:1] for name, rows in sides.sampler_excerpt(sampler, head).items()}
    batches = itertools.chain.from_iterable([Features(case, head)] * case.epochs)
    count = case.rounds * case.epochs
    warm_up, *steps = (
        seconds(functools.partial(sampler.step, *batch), device)
        for batch in itertools.islice(batches, 1 + min(_TIMED_STEPS, count // 2))
    )
    figures = {
        "seconds": count * statistics.median(steps),
        "estimate": {"timed_steps": len(steps), "steps": count},
        "step_seconds": [warm_up, *steps],
        "checked_samples": 1,
        **sides.sampler_figures(device, chunk, compiler),
    }
    sampler.keep_first_sample()
    for batch in batches:
        sampler.step(*batch)
    yield Run(figures, lr, count, sides.sampler_excerpt(sampler, head), start)
