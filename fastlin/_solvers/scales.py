"""Choosing the prior's and the noise's standard deviations, where the user has not."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._forms import Scales
from .._jacobian import Jacobian
from .._likelihood import FunctionTask
from .._operators import Block
from .._planner import Workload
from .._runtime.errors import bad_gradient
from .laplace_prior import by_evidence, too_wide
from .state import TaskJacobian

_ROWS_MEASURED, _NOISE_ITERATIONS = 8, 30
#: The share by which a left-out label's variance may miss its estimate.
_SETTLED = 0.08
#: A noise from a few batches is atypical if all the data's differs by this factor.
_ATYPICAL = 2.0


class Prior(NamedTuple):
    """The weights' and the noise's standard deviations, or None to choose, and the draws' seed."""

    std: float | None
    noise_std: float | None
    seed: int

    def given(self) -> Scales | None:
        if self.std is None or self.noise_std is None:
            return None
        return Scales(self.std, self.noise_std)


def noise_sums(J: TaskJacobian) -> dict[str, list[float]]:
    """The tally's `noise_sums`, from every rank, as JSON."""
    own = {number: sums.tolist() for number, sums in J.tally.noise_sums.items()}
    return {n: sums for part in J.shard.ranks.all_gather_object(own) for n, sums in part.items()}


def noise_moments(J: TaskJacobian) -> tuple[float, float]:
    """The mean square of a variance head's noise, and of its inverse, as far as they are known."""
    count, squares, inverses = map(math.fsum, zip(*noise_sums(J).values(), strict=True))
    return (squares / count, inverses / count) if count else (1.0, 1.0)


def weight_moments(J: TaskJacobian) -> tuple[float, float]:
    """The mean of the examples' weights, and of their inverses, as far as they are known."""
    weighted = J.likelihood.conventions.roles.weights is not None
    return J.tally.weights.means(J.shard.ranks) if weighted else (1.0, 1.0)


def _mean_square_weight(J: TaskJacobian, weight: float) -> float:
    """What their noise and their mean `weight` have done to the rows' mean square."""
    if J.tally.noise_sums:
        return noise_moments(J)[1]
    noise = J.likelihood.scales.noise
    return weight if noise is None else weight * float(noise.pow(-2).mean())


def choose(prior: Prior, J: TaskJacobian, mean_sq_row_norm: float, misfit: float) -> Scales:
    """The scales, from the size of J's rows and the mean square training residual.

    What is chosen has two digits, so that rounding, which differs between schedules, does not show.
    Where the examples have weights, that is the noise of one that has their mean.
    """
    if not 0 < mean_sq_row_norm < math.inf:
        raise bad_gradient("the data", or_zero=True)
    root = math.sqrt(weight := weight_moments(J)[0])
    row_norm = math.sqrt(mean_sq_row_norm / _mean_square_weight(J, weight))
    estimate = J.likelihood.estimate
    signal = (estimate and estimate.spread) or J.tally.labels.spread()
    signal = max(signal, ((estimate and estimate.noise_std) or 0.0) / root)
    signal = signal or math.sqrt(misfit / weight) or 1.0
    std = prior.std or float(f"{J.likelihood.default_prior(row_norm, signal)[0]:.2g}")
    if prior.noise_std is not None:
        return Scales(std, prior.noise_std)
    spread = std * row_norm * root
    noise_std, _ = J.likelihood.default_noise(spread, misfit, signal * root, J.last_layer)
    return Scales(std, float(f"{noise_std / root:.2g}") * root)


def _left_out(J: TaskJacobian) -> float:
    return J.likelihood.estimate.left_out if J.likelihood.estimate else 0.0


def _least_misfit(J: TaskJacobian) -> float:
    """What stands for `left_out` in a sampler, which cannot tell how much of it is noise."""
    return _left_out(J) * J.likelihood.estimate.unsampled if J.likelihood.estimate else 0.0


def from_sums(
    prior: Prior,
    J: TaskJacobian,
    level: float,
    noise_variance: Callable[[float | None, float], float],
    freedom: Callable[[float], float],
) -> Scales:
    """Choose the scales at the fixed point of a `noise_variance` that depends on the ridge.

    A distribution has its own noise, and its prior comes from the degrees of `freedom` at a ridge.
    """
    if given := prior.given():
        return given
    if isinstance(J.likelihood, FunctionTask):
        start, squares = choose(prior, J, level, 0.0), J.squared_weights()
        return by_evidence(freedom, squares, start) if squares else start
    left_out, earlier = _left_out(J), None
    chosen = choose(prior, J, level, noise_variance(None, 0.0))
    for _ in range(_NOISE_ITERATIONS):
        tried, wanted = chosen.noise_std**2, noise_variance(chosen.ridge, left_out)
        # A trial may cost a factorisation. This ratio is nearly linear, so secants save most.
        ratio = tried / max(wanted, 1e-300)
        if abs(ratio - 1) < _SETTLED * (left_out > 0):
            break
        if earlier and (slope := (ratio - earlier[1]) / (tried - earlier[0])) > 0:
            wanted = max(tried / 100, tried + (1 - ratio) / slope)
        elif ratio < 1:
            wanted = max(wanted, tried + (1 - ratio) * left_out / 2)
        found = choose(prior._replace(std=chosen.prior_std), J, level, wanted)
        if math.isclose(found.noise_std, chosen.noise_std, rel_tol=_SETTLED / 4):
            break
        chosen, earlier = found, (tried, ratio)
    return chosen


def measure(prior: Prior, J: TaskJacobian, workload: Workload, scratch: Tensor) -> Scales:
    """Choose the scales from a few batches. `scratch` (T, P) is overwritten."""
    if given := prior.given():
        return given
    norms, targets = [], []
    for block in J.probes(workload, spread=True):
        norms.append(_squared_row_norms(block.jacobian, observed := _observed(block, J), scratch))
        targets += [] if block.target is None else [block.target[observed.to(J.device)]]
        del block
    level = float(J.shard.sum_columns(torch.cat(norms)).mean())
    if J.likelihood.has_targets and J.cache is not None:
        misfit = J.tally.labels.misfit()
    else:
        misfit = float(torch.cat(targets).square().mean()) if targets else 0.0
    return choose(prior, J, level, max(misfit, _least_misfit(J)))


def _observed(block: Block, J: TaskJacobian) -> Tensor:
    """The numbers of the rows that have labels. Cached features show it by not being zero."""
    observed, term = block.observed, block.jacobian.features
    if J.weighted and observed is None and term and term.slopes is None:
        observed = term.by_output(term.features.any(1)[None, :, None].expand(1, -1, term.classes))
    rows = torch.arange(block.jacobian.n_rows, device="cpu")
    return rows if observed is None else rows[observed.flatten().cpu()]


def _squared_row_norms(jacobian: Jacobian, among: Tensor, scratch: Tensor) -> Tensor:
    """The squared norms of a few of the rows `among` these, picked at random."""
    generator = torch.Generator().manual_seed(0)
    order = among[torch.randperm(len(among), generator=generator, device="cpu")]
    norms = []
    for rows in order[:_ROWS_MEASURED].split(len(scratch)):
        units = torch.nn.functional.one_hot(rows, jacobian.n_rows).to(scratch)
        jacobian.add_vjp_(written := scratch[: len(rows)].zero_(), units)
        norms.append(kernels.norms(written).square())
    return torch.cat(norms)


def residual_noise(J: TaskJacobian) -> float:
    """A regression's noise_std, from all the residuals that have been read."""
    return choose(
        Prior(1.0, None, 0), J, 1.0, max(J.tally.labels.misfit(), _least_misfit(J))
    ).noise_std


def report(prior: Prior, scales: Scales, J: TaskJacobian) -> None:
    _, source = J.likelihood.default_noise(1.0, 0.0, 1.0, J.last_layer)
    why = "" if prior.std is not None else f", {J.likelihood.default_prior(1.0, 0.0)[1]}"
    J.log.add("Scales", f"prior_std {scales.prior_std:g}{why}")
    if prior.std is None and isinstance(J.likelihood, FunctionTask):
        if doubt := too_wide(scales.prior_std, J.squared_weights(), J.n_params):
            J.log.warn(doubt, "Scales")
    why = "" if prior.noise_std is not None else f", {source}"
    why = " times the model's own" if J.tally.noise_sums else why
    if (roles := J.likelihood.conventions.roles).of_noise:
        J.log.add("Scales", f"noise_std is each example's own, under {roles.weights!r}")
        return
    if isinstance(J.likelihood, FunctionTask):
        return
    J.log.add("Scales", f"noise_std {scales.noise_std:g}{why}")
    if roles.weights is not None:
        remark = f"that is for a weight of 1, and the mean weight is {weight_moments(J)[0]:.3g}"
        J.log.add("Scales", remark, weighted=True)


def check_typical(prior: Prior, noise_std: float, J: TaskJacobian) -> None:
    """Warn if the few batches that gave `noise_std` have proved unlike the rest."""
    if not noise_std or prior.noise_std is not None or J.tally.labels.batches != J.count:
        return
    if not 1 / _ATYPICAL < (true := residual_noise(J)) / noise_std < _ATYPICAL:
        J.log.warn(
            f"noise_std={noise_std:g} was chosen from a few batches, but all the data give "
            f"{true:g}. Shuffle the data, or pass noise_std={true:g}."
        )


def distribution_fields(J: TaskJacobian, prior: Prior, scales: Scales, size: int) -> dict[str, Any]:
    """The fields that every `Distribution` has."""
    fields = {"shard": J.shard, "size": size, "has_targets": J.likelihood.has_targets}
    return fields | {"seed": prior.seed, "fitted_scales": scales}
