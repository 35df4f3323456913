"""Whether a finished fit can be trusted."""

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
#: Growth of the residual that is suspect, and growth that is divergence at any rate.
_SUSPECT, _CERTAIN = 4.0, 1e3


def gauge(problem: Problem, offsets: Tensor) -> tuple[float, float]:
    """The first batch's mean square residual, and the part of it that varies between samples."""
    residual = problem.shard.all_samples(problem.first().residual(offsets))
    level = float(residual.square().mean())
    return level, float(residual.var(0).mean()) if len(residual) > 1 else level


def _ratio(after: float, before: float) -> float:
    return after / before if before else 1.0


def _growths(run: Run, end: tuple[float, float]) -> tuple[float, float]:
    """Of the samples' variance on the first batch, and of the residual over the epochs.

    A stable descent never widens the samples, whatever the targets. One sample has only a residual,
    which may start unusually low on the first batch, and so is allowed the first epoch's level.
    """
    before = run.start[1] if run.samples > 1 else max(run.start[0], run.residuals[0])
    before += run.scales[1] ** 2
    return _ratio(end[1], before), _ratio(run.residuals[-1], run.residuals[0])


def diverged(run: Run, end: tuple[float, float]) -> bool:
    """Whether the descent grew by more than chance could explain."""
    spread, trend = _growths(run, end)
    if not math.isfinite(end[0] + spread + trend) or trend > _CERTAIN:
        return True
    freedom = max(1, run.samples - 1)  # a ratio of two sample variances follows an F law
    chance = max(fdtri(freedom, freedom, 0.999), _SUSPECT)
    widened = spread > chance and end[0] > run.start[0] and not _rounded(run)
    return bool(widened or (trend > _SUSPECT and spread > 1))


def suspect(run: Run, end: tuple[float, float]) -> bool:
    """Whether the descent grew by enough to be divergence, if its rate is also high."""
    return max(_growths(run, end)) > _SUSPECT


def _some_columns(run: Run) -> Tensor:
    return run.shard.some_columns(run.offsets)


def _blurred(samples: Tensor, least: float) -> bool:
    """Whether, in most columns, the samples differ by less than `least` of their common value."""
    if len(samples) < 2:
        return False
    spread, mean = torch.std_mean(samples, 0)
    return 2 * int((spread < least * mean.abs()).sum()) > len(spread)


def _rounded_in_products(run: Run, problem: Problem) -> bool:
    """As `_rounded`, for products in a narrower dtype, which rounds their results too."""
    working = problem.linearizer.subject.dtype
    if working == problem.dtype or (problem.cache is not None and problem.cache.head is not None):
        return False
    least = _LEAST_NARROW_ULPS * torch.finfo(working).eps
    products = run.shard.all_samples(problem.first().jacobian.jvp(run.offsets))
    return _blurred(_some_columns(run), least) or _blurred(products, least)


def _rounded(run: Run) -> bool:
    """Whether the samples have moved so far together that their differences have no digits left."""
    return _blurred(_some_columns(run), _LEAST_ULPS * torch.finfo(run.offsets.dtype).eps)


def collapsed(run: Run, end: tuple[float, float], prior_std: float, problem: Problem) -> bool:
    """Whether two or more samples have lost all their spread."""
    if float(_some_columns(run).std(0).median()) < _COLLAPSED * prior_std:
        return True
    # Collinear or dead features keep some spread in the weights, which no ordinary input sees.
    determined = problem.first().jacobian.height * ((problem.count or 1) - 1 or 1) > problem.width
    return determined and _ratio(end[1], run.start[1]) < _COLLAPSED**2


def _prior_residual(run: Run) -> float:
    return run.start[0] + run.scales[1] ** 2


def reached(run: Run, tolerance: float | None) -> bool:
    if tolerance is None or not run.residuals:
        return False
    return run.residuals[-1] <= tolerance * _prior_residual(run)


def _doubt(message: str, problem: Problem) -> None:
    problem.notes.add("Warning", message)
    warn(message)


_COLLAPSE = "the variance has collapsed to zero: the data determine the chosen parameters"
_TOO_NOISY = "a larger prior_std or a smaller noise_std, or leave them out to have them chosen"


def doubts(run: Run, end: tuple[float, float], problem: Problem, tolerance: float | None) -> None:
    """Warn of samples that are still the prior's, or that have lost all their spread."""
    several, left = run.samples > 1, _ratio(end[1], run.start[1])
    if several and collapsed(run, end, run.scales[0], problem):
        remedy = "a larger noise_std, fewer epochs, or more parameters"
        _doubt(f"{_COLLAPSE}, and the solver has converged. Use {remedy}.", problem)
    elif _rounded(run) or _rounded_in_products(run, problem):
        _doubt(
            "the samples have moved so far, beside their spread, that the variance is partly "
            "rounding error. Raise prior_std, or pass a wider dtype.",
            problem,
        )
    elif left > BARELY and run.start[1] > 0 and (several or problem.first().target is None):
        # A lone sample's residual also holds the targets' noise, which no descent removes.
        remedy = "a lower lr" if left > 1.5 else "more epochs, or leave lr out to have it found"
        if run.scales[1] ** 2 > run.start[1]:
            remedy = _TOO_NOISY
        elif run.solver != "SGD":
            remedy = "more epochs"
        _doubt(
            f"the fit barely reduced its residual: on the first batch, {left:.0%} of the prior's "
            f"variance remains. Use {remedy}.",
            problem,
        )
    if tolerance is not None and not reached(run, tolerance):
        _doubt(
            f"the tolerance of {tolerance:g} was not reached: after {run.epoch} epochs the "
            f"residual is {_ratio(run.residuals[-1], _prior_residual(run)):.2g} of the prior's. "
            "Use more epochs; or if the labels are noisy, a noise_std.",
            problem,
        )


def exact_doubts(left: float, determined: bool, problem: Problem) -> None:
    """`left` is the share of the prior's variance that remains on the training data."""
    if determined:
        _doubt(f"{_COLLAPSE}, and there is no noise. Leave noise_std out, or raise it.", problem)
    elif left > BARELY:
        _doubt(
            f"the fit barely reduced its residual: on the training data, {left:.0%} of the prior's "
            f"variance remains. Use a higher rank if one was given; or else {_TOO_NOISY}.",
            problem,
        )
