"""Momentum descent, by the quickest of several routes to the same iterates."""

import torch

from .. import _kernels as kernels
from .._jacobian import Block, Problem, Turns
from . import slack
from .blocked import blocked_epochs
from .last_layer import descend_on_features
from .monitor import Monitor
from .run import Run

#: In float32, rounding in a Gram matrix builds up over steps. A fresh sweep wipes it out.
_STEPS_BETWEEN_SWEEPS = {torch.float32: 1000, torch.float64: 10_000}


def descend(run: Run, problem: Problem, monitor: Monitor, until: int) -> None:
    """Advance `run` to the start of epoch `until`."""
    if run.batch == 0 and run.epoch < until and problem.cache is not None:
        if problem.cache.head is not None:
            descend_on_features(run, problem, monitor, until)
        elif whole := problem.whole(until - run.epoch):
            problem.notes.add(
                "Solver", f"one block of {whole.bounds[-1]:,} rows serves every epoch"
            )
            _repeat(run, whole, monitor, until)
    while run.epoch < until:
        for block in problem.blocks(run.batch, may_stack=run.momentum > 0):
            monitor.stepped(_steps(run, block), block.bounds)
            del block  # a streamed one holds a whole forward pass
            monitor.save_if_due(problem)
        monitor.end_epoch()
    if problem.block_length > 1:
        problem.notes.add("Solver", f"steps in blocks of up to {problem.block_length}")


def descend_with_noise(
    run: Run, problem: Problem, monitor: Monitor, seed: int, epochs: int, until: int
) -> None:
    """As `descend`, on the offsets and the noise together, one plain step at a time."""
    while run.epoch < until:
        for block in problem.blocks(run.batch, may_stack=False):
            height = block.jacobian.height
            u, carry = slack.of_batch(run, height, seed, epochs, carry=True).split(height, 1)
            if run.epoch:  # a batch's noise catches up with the steps since its last turn
                decay = run.momentum ** len(run.slack)
                u.sub_(carry, alpha=run.lr * (1 - decay) / (1 - run.momentum))
                carry.mul_(decay)
            residual = block.residual(run.offsets).add_(u)
            carry.add_(residual, alpha=problem.ridge / height)
            monitor.stepped(_step(run, block, residual), block.bounds)
            del block
            monitor.save_if_due(problem)
        monitor.end_epoch()


def _steps(run: Run, block: Block) -> torch.Tensor:
    """Returns each step's sum of squared residuals."""
    jacobian, count = block.jacobian, len(block.bounds) - 1
    if count > 1 and not isinstance(block, Turns):
        return blocked_epochs(run, block, 1)[0]
    if not run.momentum or not jacobian.layers:
        return _step(run, block)
    rows = jacobian.rows.matrix if jacobian.rows else None
    operands = rows, jacobian.fused, jacobian.layers, block.target
    return kernels.factored_steps(
        run.offsets, run.carried(), *operands, count, run.lr, run.momentum
    )


def _step(run: Run, block: Block, residual: torch.Tensor | None = None) -> torch.Tensor:
    if residual is None:
        residual = block.residual(run.offsets)
    squares = residual.square().sum()[None]
    residual /= block.jacobian.height
    if run.momentum == 0 and run.carry is None:
        block.jacobian.accumulate(run.offsets, residual.mul_(-run.lr))
    else:
        block.jacobian.step(run.offsets, run.carried(), residual, run.lr, run.momentum)
    return squares


def _repeat(run: Run, whole: Block, monitor: Monitor, until: int) -> None:
    steps, count = len(whole.bounds) - 1, whole.bounds[-1] * len(run.offsets)
    span = max(1, _STEPS_BETWEEN_SWEEPS[run.offsets.dtype] // steps)
    while run.epoch < until:
        squares = blocked_epochs(run, whole, min(span, until - run.epoch))
        monitor.ran_epochs((squares.sum(1) / count).tolist(), steps)
        if monitor.save_due():
            monitor.save()
