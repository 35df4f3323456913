"""Whether a finished fit can be trusted."""

import math

import scipy
import torch
from torch import Tensor

from .._likelihood import FunctionTask
from .._operators import Block
from .._runtime.precision import rounding
from .state import AnyJacobian, Residual, State

#: A residual that keeps this share of the prior's spread has barely been reduced.
BARELY = 0.9
#: Samples this close together, relative to the prior, differ by little more than rounding.
_COLLAPSED = 1e-4
#: Samples that differ by fewer units in the last place than this differ mostly by rounding.
_LEAST_ULPS, _LEAST_NARROW_ULPS = 10, 3
#: Growth of the residual that is suspect, and growth that is divergence at any rate.
_SUSPECT, _CERTAIN = 4.0, 1e3


def _ratio(after: float, before: float) -> float:
    return after / before if before else 1.0


def _growths(state: State, end: Residual) -> tuple[float, float]:
    """The growth of the samples' variance on the first batch, and of the epochs' residual.

    A stable descent never widens the samples, whatever the targets. One sample has only a residual,
    which may start unusually low on the first batch, and so is allowed the first epoch's level.
    """
    before = (
        state.start.variance
        if state.shard.samples > 1
        else max(state.start.mean_square, state.residuals[0])
    )
    before += state.scales.noise_std**2
    return _ratio(end.variance, before), _ratio(state.residuals[-1], state.residuals[0])


def diverged(state: State, end: Residual) -> bool:
    """Whether the descent grew by more than chance could explain."""
    spread, trend = _growths(state, end)
    if not math.isfinite(end.mean_square + spread + trend) or trend > _CERTAIN:
        return True
    freedom = max(1, state.shard.samples - 1)  # a ratio of two sample variances follows an F law
    chance = max(scipy.special.fdtri(freedom, freedom, 0.999), _SUSPECT)
    widened = spread > chance and end.mean_square > state.start.mean_square and not _rounded(state)
    return bool(widened or (trend > _SUSPECT and spread > 1))


def suspect(state: State, end: Residual) -> bool:
    """Whether the descent grew by enough to be divergence, if its rate is also high."""
    return max(_growths(state, end)) > _SUSPECT


def _some_columns(state: State) -> Tensor:
    return state.shard.some_columns(state.offsets)


def _blurred(samples: Tensor, least: float) -> bool:
    """Whether, in most columns, the samples differ by less than `least` of their common value."""
    if len(samples) < 2:
        return False
    spread, mean = torch.std_mean(samples, 0)
    return 2 * int((spread < least * mean.abs()).sum()) > len(spread)


def _rounded_in_products(state: State, J: AnyJacobian, first: Block) -> bool:
    """Whether products in TF32 or a narrow dtype round away the samples' differences."""
    eps = torch.finfo(J.dtype).eps
    if J.rounding == eps or J.head is not None:
        return False
    jacobian = first.jacobian
    if (unit := J.rounding if jacobian.holds_graph else rounding(J.working_dtype, J.device)) == eps:
        return False
    least = _LEAST_NARROW_ULPS * unit
    products = state.shard.all_samples(jacobian.jvp(state.offsets))
    return _blurred(_some_columns(state), least) or _blurred(products, least)


def _rounded(state: State) -> bool:
    """Whether the samples have moved so far together that their differences have no digits left."""
    return _blurred(_some_columns(state), _LEAST_ULPS * torch.finfo(state.offsets.dtype).eps)


def collapsed(state: State, end: Residual, J: AnyJacobian, first: Block) -> bool:
    """Whether two or more samples have lost all their spread."""
    if float(_some_columns(state).std(0).median()) < _COLLAPSED * state.scales.prior_std:
        return True
    determined = first.jacobian.n_rows * ((J.count or 1) - 1 or 1) > J.n_params
    # Collinear or dead features keep some spread in the weights, which no ordinary input sees.
    return determined and _ratio(end.variance, state.start.variance) < _COLLAPSED**2


_COLLAPSE = "the variance has collapsed to zero: the data determine the chosen parameters"
_TOO_NOISY = "a larger prior_std or a smaller noise_std, or leave them out to have them chosen"
NO_NOISE = f"{_COLLAPSE}, and there is no noise. Leave noise_std out, or raise it."


def warn_if_doubtful(
    state: State, end: Residual, J: AnyJacobian, first: Block, tolerance: float | None
) -> None:
    """Warn of samples that are still the prior's, or that have lost all their spread."""
    several, left = state.shard.samples > 1, _ratio(end.variance, state.start.variance)
    if several and collapsed(state, end, J, first):
        remedy = "a larger noise_std, fewer epochs, or more parameters"
        J.log.warn(f"{_COLLAPSE}, and the solver has converged. Use {remedy}.")
    elif _rounded(state) or _rounded_in_products(state, J, first):
        J.log.warn(
            "the samples have moved so far, beside their spread, that the variance is partly "
            "rounding error. Raise prior_std, or pass a wider dtype."
        )
    elif left > BARELY and state.start.variance > 0 and (several or first.target is None):
        # A lone sample's residual also holds the targets' noise, which no descent removes.
        remedy = "a lower lr" if left > 1.5 else "more epochs, or leave lr out to have it found"
        if state.scales.noise_std**2 > state.start.variance:
            remedy = _TOO_NOISY
        elif state.solver != "SGD":
            remedy = "more epochs"
        J.log.warn(
            f"the fit barely reduced its residual: on the first batch, {left:.0%} of the prior's "
            f"variance remains. Use {remedy}."
        )
    if tolerance is not None and not state.reached(tolerance):
        J.log.warn(
            f"the tolerance of {tolerance:g} was not reached: after {state.epoch} epochs the "
            f"residual is {_ratio(state.residuals[-1], state.prior_residual):.2g} of the prior's. "
            "Use more epochs; or if the labels are noisy, a noise_std."
        )


def is_barely_reduced(left: float, J: AnyJacobian) -> bool:
    """Whether to warn of the share `left`. A distribution's own noise is never at fault."""
    return left > BARELY and not isinstance(J.likelihood, FunctionTask)


def barely_reduced(left: float) -> str:
    """The warning for an exact posterior that keeps the share `left` of the prior's variance."""
    return (
        f"the fit barely reduced its residual: on the training data, {left:.0%} of the prior's "
        f"variance remains. Use a higher rank if one was given; or else {_TOO_NOISY}."
    )
