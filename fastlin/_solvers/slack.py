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


def of_batch(
    run: Run, height: int, seed: int, epochs: int, *, mean: bool = False, carry: bool = False
) -> Tensor:
    """The u of the batch that `run` has come to, (T, height).

    With `mean` it has a further row, and with `carry` as many columns again. Those start at zero.
    """
    if run.epoch:
        return run.slack[run.batch]
    samples, first = len(run.offsets), run.shard.rows.start
    slack = run.offsets.new_zeros(samples + mean, height * (1 + carry))
    kernels.fill_normal(slack[:samples, :height], seed, run.scales[1], first, run.rows, _STREAM)
    run.rows += height
    if epochs > 1:
        run.slack.append(slack)
    return slack
