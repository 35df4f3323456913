"""Descent on cached features. It acts on the feature axis, alike for each class and sample."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._jacobian import Cache, Chunk, Problem
from .closed_form import full_batch
from .monitor import Monitor
from .run import Run, precise

#: Features converted to float64 at once, in entries.
_PIECE = 1 << 22
#: Bounds the closed form's table of epochs by eigenvalues.
_EPOCHS_AT_ONCE = 4096


def descend_on_features(run: Run, problem: Problem, monitor: Monitor, until: int) -> None:
    cache = problem.cache
    assert cache is not None and cache.head is not None
    head, classes = cache.head, cache.head.weight.shape[0]
    # The mean over classes is left out of the gradient, and put into the rate and the carry.
    offsets = head.gather(run.offsets)
    carry = torch.zeros_like(offsets) if run.carry is None else head.gather(run.carry) * classes
    reduced = dataclasses.replace(run, offsets=offsets, carry=carry, lr=run.lr / classes)

    def write_back(offsets: Tensor, carry: Tensor) -> None:
        head.scatter(run.offsets, offsets)
        if run.momentum:
            head.scatter(run.carried(), carry / classes)

    rows, width = problem.samples * classes, offsets.shape[1]  # the most rows on any rank
    epochs, examples = until - run.epoch, len(cache) * next(cache.chunks()).bounds[1]
    side = min(examples, width)
    stepping = problem.machine.seconds(2 * rows * examples * width, calls=8 * len(cache))
    decomposing = problem.machine.seconds(
        2 * side * (examples * width + 6 * side**2 + 6 * rows * width)
    )
    if len(cache) == 1 and decomposing < epochs * stepping:
        problem.notes.add("Solver", "full-batch descent in closed form")
        while run.epoch < until:
            count = min(until - run.epoch, _EPOCHS_AT_ONCE)
            squares = _closed_form(reduced, next(cache.chunks()), count)
            monitor.ran_epochs((squares / (len(offsets) * examples)).tolist(), 1)
        write_back(offsets, carry)
        return

    spanning = classes + width * (1 if run.carry is None else 2)
    if 2 * spanning < rows and 4 * rows * spanning < (rows - spanning) * epochs * examples:
        problem.notes.add(
            "Solver", f"iterating {spanning} rows that span all {rows} of the samples'"
        )
        offsets, carry, expand = _spanning_rows(offsets, carry, classes, run.carry is not None)
        weights = offsets.new_ones(len(offsets))
        weights[:classes] = len(run.offsets)
        targeted = classes
    else:
        weights, targeted = offsets.new_ones(len(offsets)), len(offsets)
        expand = torch.Tensor.contiguous
    while run.epoch < until:
        _epoch(offsets, carry, weights, targeted, cache, reduced, monitor)
        if monitor.save_due():
            write_back(expand(offsets), expand(carry))
            monitor.save()
    write_back(expand(offsets), expand(carry))


def _epoch(
    offsets: Tensor,
    carry: Tensor,
    weights: Tensor,
    targeted: int,
    cache: Cache,
    run: Run,
    monitor: Monitor,
) -> None:
    assert cache.head is not None
    classes = cache.head.weight.shape[0]
    for features, targets, bounds in cache.chunks():
        squares = kernels.feature_steps(
            offsets, carry, features, targets, targeted, bounds, run.lr, run.momentum
        )
        monitor.stepped(squares @ weights, [classes * bound for bound in bounds])
    monitor.end_epoch()


def _spanning_rows(
    offsets: Tensor, carry: Tensor, classes: int, moving: bool
) -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]:
    """Fewer rows of state, and the linear map that turns them back into every sample's.

    The first are the classes' means over samples, which alone see the targets. The rest are the
    triangular factor of the deviations, so their squared residuals add up to the deviations'.
    """
    width = offsets.shape[1]
    joined = (torch.cat((offsets, carry), 1) if moving else offsets).unflatten(0, (-1, classes))
    means = joined.mean(0)
    mixing, triangle = torch.linalg.qr((joined - means).flatten(0, 1))
    rows = torch.cat((means, triangle))

    def expand(state: Tensor) -> Tensor:
        deviations = kernels.matmul(mixing, state[classes:]).unflatten(0, (-1, classes))
        return deviations.add_(state[:classes]).flatten(0, 1)

    spanning = rows[:, :width].contiguous()
    return spanning, rows[:, width:].contiguous() if moving else torch.zeros_like(spanning), expand


def _closed_form(run: Run, chunk: Chunk, epochs: int) -> Tensor:
    """Advance `run` through the smaller Gram matrix. Returns each epoch's summed squares."""
    offsets, carry = precise(run.offsets), precise(run.carried())
    (examples, width), rows = chunk.features.shape, len(offsets)
    targets = chunk.features.new_zeros(examples, 1) if chunk.targets is None else chunk.targets
    repeats = rows // targets.shape[1]
    if examples <= width:
        features = precise(chunk.features)
        residual = offsets @ features.T - precise(targets).T.repeat(repeats, 1)
        terms = features @ features.T, residual, carry @ features.T
        solved = full_batch(
            terms[0] / examples, terms[1] / examples, terms[2] / examples, run, epochs
        )
        to_offsets, to_carry = solved.to_offsets @ features, solved.to_carry @ features
        squares = examples**2 * solved.energies.sum(1)
    else:
        gram, pull = offsets.new_zeros(width, width), offsets.new_zeros(targets.shape[1], width)
        step = max(1, _PIECE // width)
        for features, values in zip(chunk.features.split(step), targets.split(step), strict=True):
            features = precise(features)
            gram.addmm_(features.T, features, alpha=1 / examples)
            pull.addmm_(precise(values).T, features, alpha=1 / examples)
        pull = pull.repeat(repeats, 1)
        gradient = offsets @ gram - pull
        solved = full_batch(gram, gradient, carry @ gram, run, epochs)
        to_offsets, to_carry = solved.to_offsets, solved.to_carry
        # A mean square residual is its least value, plus squared gradient over curvature.
        spectrum = solved.eigenvalues
        excess = solved.energies @ torch.where(spectrum > 1e-13 * spectrum[-1], 1 / spectrum, 0)
        least: Tensor | float = 0.0
        if chunk.targets is not None:
            first = (offsets * (gradient - pull)).sum() + repeats * precise(
                targets
            ).square().sum() / examples
            least = (first - excess[0]).clamp_min(0)
        squares = examples * (least + excess)
    run.offsets.copy_(offsets + solved.a * carry + to_offsets)
    run.carried().copy_(solved.b * carry + to_carry)
    return squares
