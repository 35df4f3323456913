"""Observation noise, as an extra unknown for each row of the data.

A sample of the noisy posterior is the nearest solution of J D + u = r to a draw of the prior and of
u ~ N(0, noise_std^2), with distance in units of each one's spread. That system always has a
solution, so a solver that takes one batch at a time converges to it exactly.
"""

from torch import Tensor

from .. import _kernels as kernels
from .._jacobian import Problem
from .._memory import require
from .run import Run

#: The prior is drawn from stream 0.
_STREAM = 1


def reserve(problem: Problem, rows: int, epochs: int) -> None:
    """Make ready to hold `rows` numbers for each row of the data, from one epoch to the next."""
    if epochs == 1:
        return
    height = problem.first().jacobian.height * (problem.count or 1)
    needed = rows * height * problem.dtype.itemsize
    remedy = "Use epochs=1, noise_std=0 or fewer samples, or raise `memory`"
    require(needed, problem.linearizer.room, "The noise on the training outputs", remedy)
    problem.linearizer.room -= needed
    problem.fix_order()


def of_batch(run: Run, shape: tuple[int, int], seed: int, epochs: int) -> Tensor:
    """The u of the batch that `run` has come to, in the first T rows. Further rows start at 0."""
    if run.epoch:
        return run.slack[run.batch]
    slack = run.offsets.new_zeros(shape)
    kernels.fill_normal(slack[: len(run.offsets)], seed, run.scales[1], 0, run.rows, _STREAM)
    run.rows += shape[1]
    if epochs > 1:
        run.slack.append(slack)
    return slack
