"""Whether a finished descent can be trusted."""

import math

import torch
from scipy.special import fdtri
from torch import Tensor

from .._errors import warn
from .._jacobian import Problem
from .run import Run

#: A residual that keeps this share of the prior's spread has barely been reduced.
BARELY = 0.9
#: Samples this close together, relative to the prior, differ by little more than rounding.
_COLLAPSED = 1e-4
#: Samples that differ by fewer units in the last place than this differ mostly by rounding.
_LEAST_ULPS, _LEAST_NARROW_ULPS = 10, 3
_COLUMNS_SEEN = 4096
#: Growth of the residual that is suspect, and growth that is divergence at any rate.
_SUSPECT, _CERTAIN = 4.0, 1e3


def gauge(problem: Problem, offsets: Tensor) -> tuple[float, float]:
    """The first batch's mean square residual, and the part of it that varies between samples."""
    residual = problem.first().residual(offsets)
    level = float(residual.square().mean())
    return level, float(residual.var(0).mean()) if len(residual) > 1 else level


def _ratio(after: float, before: float) -> float:
    return after / before if before else 1.0


def _growths(run: Run, end: tuple[float, float]) -> tuple[float, float]:
    """Of the samples' variance on the first batch, and of the residual over the epochs.

    A stable descent never widens the samples, whatever the targets. One sample has only a residual,
    which may start unusually low on the first batch, and so is allowed the first epoch's level.
    """
    before = run.start[1] if len(run.offsets) > 1 else max(run.start[0], run.residuals[0])
    return _ratio(end[1], before), _ratio(run.residuals[-1], run.residuals[0])


def diverged(run: Run, end: tuple[float, float]) -> bool:
    """Whether the descent grew by more than chance could explain."""
    spread, trend = _growths(run, end)
    if not math.isfinite(end[0] + spread + trend) or trend > _CERTAIN:
        return True
    freedom = max(1, len(run.offsets) - 1)  # a ratio of two sample variances follows an F law
    chance = max(fdtri(freedom, freedom, 0.999), _SUSPECT)
    widened = spread > chance and end[0] > run.start[0] and not _rounded(run.offsets)
    return bool(widened or (trend > _SUSPECT and spread > 1))


def suspect(run: Run, end: tuple[float, float]) -> bool:
    """Whether the descent grew by enough to be divergence, if its rate is also high."""
    return max(_growths(run, end)) > _SUSPECT


def _some_columns(offsets: Tensor) -> Tensor:
    return offsets[:, :: max(1, offsets.shape[1] // _COLUMNS_SEEN)]


def _blurred(samples: Tensor, least: float) -> bool:
    """Whether, in most columns, the samples differ by less than `least` of their common value."""
    if len(samples) < 2:
        return False
    spread, mean = torch.std_mean(samples, 0)
    return 2 * int((spread < least * mean.abs()).sum()) > len(spread)


def _rounded_in_products(offsets: Tensor, problem: Problem) -> bool:
    """As `_rounded`, for products in a narrower dtype, which rounds their results too."""
    working = problem.linearizer.subject.dtype
    if working == offsets.dtype or (problem.cache is not None and problem.cache.head is not None):
        return False
    least = _LEAST_NARROW_ULPS * torch.finfo(working).eps
    products = problem.first().jacobian.jvp(offsets)
    return _blurred(_some_columns(offsets), least) or _blurred(products, least)


def _rounded(offsets: Tensor) -> bool:
    """Whether the samples have moved so far together that their differences have no digits left."""
    return _blurred(_some_columns(offsets), _LEAST_ULPS * torch.finfo(offsets.dtype).eps)


def collapsed(run: Run, end: tuple[float, float], prior_std: float, problem: Problem) -> bool:
    """Whether two or more samples have lost all their spread."""
    if float(_some_columns(run.offsets).std(0).median()) < _COLLAPSED * prior_std:
        return True
    # Collinear or dead features keep some spread in the weights, which no ordinary input sees.
    determined = problem.first().jacobian.height * ((problem.count or 1) - 1 or 1) > problem.width
    return determined and _ratio(end[1], run.start[1]) < _COLLAPSED**2


def doubts(run: Run, end: tuple[float, float], prior_std: float, problem: Problem) -> None:
    """Warn of samples that are still the prior's, or that have lost all their spread."""
    several, left, message = len(run.offsets) > 1, _ratio(end[1], run.start[1]), None
    if several and collapsed(run, end, prior_std, problem):
        message = (
            "the variance has collapsed to zero: the data determine the chosen parameters, and the "
            "descent has converged. Use fewer epochs, a lower lr, or more parameters."
        )
    elif _rounded(run.offsets) or _rounded_in_products(run.offsets, problem):
        message = (
            "the samples have moved so far, beside their spread, that the variance is partly "
            "rounding error. Raise prior_std, or pass a wider dtype."
        )
    elif left > BARELY and run.start[1] > 0 and (several or problem.first().target is None):
        # A lone sample's residual also holds the targets' noise, which no descent removes.
        remedy = "a lower lr" if left > 1.5 else "more epochs, or leave lr out to have it found"
        message = (
            f"the fit barely reduced its residual: on the first batch, {left:.0%} of the prior's "
            f"variance remains. Use {remedy}."
        )
    if message:
        problem.notes.add("Warning", message)
        warn(message)
