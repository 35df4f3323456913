"""Descent on cached features. It acts on the feature axis, alike for each class and sample."""

import dataclasses

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._jacobian import Cache, Chunk, Problem
from .closed_form import full_batch
from .head_state import Gathered, Spanning
from .monitor import Monitor
from .run import Run, precise

#: Features converted to float64 at once, in entries.
_PIECE = 1 << 22
#: Bounds the closed form's table of epochs by eigenvalues.
_EPOCHS_AT_ONCE = 4096
#: Bytes that are not worth holding against the budget.
_NEGLIGIBLE = 1 << 22


def descend_on_features(run: Run, problem: Problem, monitor: Monitor, until: int) -> None:
    """Advance `run` to epoch `until`, unless there is no room for the rows that this takes."""
    cache = problem.cache
    assert cache is not None and cache.head is not None
    head, first = cache.head, next(cache.chunks())
    classes, width = head.weight.shape[0], first.features.shape[1]
    rows = problem.samples * classes  # the most on any rank
    epochs, examples = until - run.epoch, len(cache) * first.bounds[1]
    del first
    room = max(_NEGLIGIBLE, problem.linearizer.room - cache.store.resident)
    side, row_bytes = min(examples, width), width * problem.dtype.itemsize
    stepping = problem.machine.seconds(2 * rows * examples * width, calls=8 * len(cache))
    decomposing = problem.machine.seconds(
        2 * side * (examples * width + 6 * side**2 + 6 * rows * width)
    )
    fits = 8 * (12 * rows * width + 4 * side**2) <= room
    if len(cache) == 1 and decomposing < epochs * stepping and fits:
        problem.notes.add("Solver", "full-batch descent in closed form")
        _in_closed_form(Gathered(run, head), cache, run, monitor, until)
        return

    states, once = 1 if run.carry is None else 2, monitor.checkpoint is None
    spanning = classes + width * states
    held = 2 * spanning + 4 * classes + (0 if once else states * rows)
    fits = held * row_bytes + 16 * (width * states) ** 2 <= room
    if 2 * spanning < rows and 4 * rows * spanning < (rows - spanning) * epochs * examples and fits:
        problem.notes.add(
            "Solver", f"iterating {spanning} rows that span all {rows} of the samples'"
        )
        _in_steps(Spanning(run, head, once=once), cache, run, monitor, until)
    elif 2 * rows * row_bytes <= room:
        _in_steps(Gathered(run, head), cache, run, monitor, until)
    else:
        problem.notes.add("Solver", "slower steps, as `memory` has no room to copy the state")


def _in_steps(
    state: Gathered | Spanning, cache: Cache, run: Run, monitor: Monitor, until: int
) -> None:
    assert cache.head is not None
    classes = cache.head.weight.shape[0]
    rates = run.lr / classes, run.momentum
    while run.epoch < until:
        for features, targets, bounds in cache.chunks():
            squares = kernels.feature_steps(
                state.offsets, state.carry, features, targets, state.targeted, bounds, *rates
            )
            monitor.stepped(squares @ state.weights, [classes * bound for bound in bounds])
        monitor.end_epoch()
        if monitor.save_due():
            state.write_back()
            monitor.save()
    state.write_back()


def _in_closed_form(state: Gathered, cache: Cache, run: Run, monitor: Monitor, until: int) -> None:
    assert cache.head is not None
    chunk, lr = next(cache.chunks()), run.lr / cache.head.weight.shape[0]
    reduced = dataclasses.replace(run, offsets=state.offsets, carry=state.carry, lr=lr)
    while run.epoch < until:
        squares = _closed_form(reduced, chunk, min(until - run.epoch, _EPOCHS_AT_ONCE))
        monitor.ran_epochs((squares / (len(state.offsets) * len(chunk.features))).tolist(), 1)
    state.write_back()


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
