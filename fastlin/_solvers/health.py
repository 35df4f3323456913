"""Whether a finished descent can be trusted."""

import statistics

from torch import Tensor

from .._errors import warn
from .._jacobian import Problem
from .run import Run

#: A residual that keeps this share of the prior's spread has barely been reduced.
_BARELY = 0.9
#: Samples this close together, relative to the prior, differ by little more than rounding.
_COLLAPSED = 1e-4
_COLUMNS_SEEN = 4096


def gauge(problem: Problem, offsets: Tensor) -> tuple[float, float]:
    """The first batch's mean square residual, and the part of it that varies between samples."""
    residual = problem.first().residual(offsets)
    level = float(residual.square().mean())
    return level, float(residual.var(0).mean()) if len(residual) > 1 else level


def growth(run: Run, end: tuple[float, float]) -> float:
    """The residual after the descent over the residual before it.

    The first batch may start unusually low, so it is allowed the first epoch's level, unless that
    level is itself a sign of growth.
    """
    before, epochs = run.start[0], run.residuals
    typical = epochs[0] if epochs[0] < 1e3 * before else before
    ratios = [end[0] / max(before, typical, 1e-300), epochs[-1] / max(epochs[0], 1e-300)]
    return max(ratios) if statistics.fmean(ratios) >= 0 else float("inf")  # NaN fails the test


def doubts(run: Run, end: tuple[float, float], prior_std: float, problem: Problem) -> None:
    """Warn of samples that are still the prior's, or that have lost all their spread."""
    message = None
    columns = run.offsets[:, :: max(1, run.offsets.shape[1] // _COLUMNS_SEEN)]
    if end[1] > _BARELY * run.start[1] > 0:
        message = (
            f"the fit barely reduced its residual: on the first batch, {end[1] / run.start[1]:.0%} of "
            "the prior's variance remains. Use more epochs, or leave lr out to have it found."
        )
    elif len(columns) > 1 and columns.std(0).median() < _COLLAPSED * prior_std:
        message = (
            "the variance has collapsed to zero: the data determine the chosen parameters, and the "
            "descent has converged. Use fewer epochs, a lower lr, or more parameters."
        )
    if message:
        problem.notes.add("Warning", message)
        warn(message)
