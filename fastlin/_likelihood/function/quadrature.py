"""Labels and weights that stand for a distribution, for an information with no closed form."""

from collections.abc import Callable
from typing import Any

import scipy
import torch
from torch import Tensor
from torch import distributions as D

from ..._runtime.errors import FastlinError
from .calling import entry_for, name_of, stated, support_of, widest

#: Normal scores at which quantiles are taken: their number, and the farthest.
_SCORES, _FARTHEST = 129, 6.4
#: Where only the density is known: the number of labels, and the farthest, in standard deviations.
_POINTS, _REACH = 385, 200.0
#: The counts that are always taken, and the labels for a distribution of vectors.
_SMALL_COUNTS, _VECTORS = 64, 1024


def by_scipy(function: Callable[..., Any], *arguments: Tensor) -> Tensor:
    """A special function that torch lacks, in float64."""
    found = function(*(values.detach().cpu().double().numpy() for values in arguments))
    return torch.as_tensor(found, device="cpu").to(arguments[-1])


def sobol_scores(count: int, size: int) -> Tensor:
    """Evenly spread draws of a standard normal, (count, size), in opposite pairs."""
    engine = torch.quasirandom.SobolEngine(size, scramble=True, seed=0)
    half = torch.special.ndtri(engine.draw(count // 2, dtype=torch.float64).clamp(1e-9, 1 - 1e-9))
    return torch.cat((half, -half))


_QUANTILES: dict[type, Callable[[Any, Tensor], Tensor]] = {
    D.Beta: lambda d, u: by_scipy(scipy.special.betaincinv, d.concentration1, d.concentration0, u),
    D.Gamma: lambda d, u: by_scipy(scipy.special.gammaincinv, d.concentration, u) / d.rate,
    D.StudentT: lambda d, u: d.loc + d.scale * by_scipy(scipy.special.stdtrit, d.df, u),
}


def _quantiles(distribution: D.Distribution, levels: Tensor) -> Tensor | None:
    if own := entry_for(_QUANTILES, distribution):
        return own(distribution, levels)
    try:
        return distribution.icdf(levels)
    except NotImplementedError:
        return None


def _leading(values: Tensor, distribution: D.Distribution) -> Tensor:
    return values.view(len(values), *[1] * len(distribution.batch_shape), *values.shape[1:])


def nodes(distribution: D.Distribution, like: Tensor) -> tuple[Tensor, Tensor]:
    """Labels (Q, *batch_shape, *event_shape), and weights (Q, *batch_shape) that sum to about 1."""
    shape, event = distribution.batch_shape, distribution.event_shape
    labels, weights = (entry_for(_COMPOUND, distribution) or _plain)(distribution, like)
    return labels.expand(-1, *shape, *event), weights.expand(len(labels), *shape)


def moments(distribution: D.Distribution, like: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the variance: the family's own, or else those of its `nodes`."""
    mean, variance = (stated(distribution, name) for name in ("mean", "variance"))
    if mean is not None and variance is not None:
        return mean, variance
    labels, weights = nodes(distribution, like)
    weights = weights.nan_to_num(0, 0, 0)[(..., *[None] * len(distribution.event_shape))]
    labels = labels.where(weights > 0, 0)
    mean = (weights * labels).sum(0) / weights.sum(0)
    return mean, (weights * (labels - mean).square()).sum(0) / weights.sum(0)


def _mixture(d: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    labels, weights = nodes(d.component_distribution, like)
    axis, weights = len(d.batch_shape) + 1, weights * d.mixture_distribution.probs
    return labels.movedim(axis, 0).flatten(0, 1), weights.movedim(axis, 0).flatten(0, 1)


def _transformed(d: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    labels, weights = nodes(d.base_dist, like)
    for transform in d.transforms:
        labels = transform(labels)
    return labels, weights


def _vectors(d: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    scores = sobol_scores(_VECTORS, d.event_shape.numel()).to(like)
    scores = _leading(scores.view(-1, *d.event_shape), d)
    labels: Tensor | None = None
    if isinstance(d, D.MultivariateNormal | D.LowRankMultivariateNormal):
        labels = d.loc + (widest(d.scale_tril) @ scores[..., None])[..., 0]
    elif isinstance(d, D.Independent) and not d.base_dist.event_shape:
        labels = _quantiles(d.base_dist, torch.special.ndtr(scores))
    if labels is None:
        raise FastlinError(
            f"fastlin cannot find the Fisher information of this {name_of(d)} over vectors. Give "
            "each label its own distribution, or use MultivariateNormal, Dirichlet or Multinomial."
        )
    return labels, like.new_tensor(1 / _VECTORS)


def _plain(d: D.Distribution, like: Tensor) -> tuple[Tensor, Tensor]:
    if d.has_enumerate_support and not isinstance(d, D.Binomial):
        return (labels := d.enumerate_support()), d.log_prob(labels).exp()
    if d.event_shape:
        return _vectors(d, like)
    if support_of(d).is_discrete:
        return _counts(d, like)
    scores = _leading(torch.linspace(-_FARTHEST, _FARTHEST, _SCORES).to(like), d)
    if (found := _quantiles(d, torch.special.ndtr(scores))) is None:
        return _by_density(d, like)
    return found, (-scores.square() / 2).softmax(0)


def _spread_out(d: D.Distribution, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Steps that widen away from zero, and the mean and the standard deviation, or stand-ins."""
    reach = float(torch.asinh(torch.tensor(_REACH)))
    steps = _leading(torch.linspace(-reach, reach, _POINTS, dtype=torch.float64).to(like), d).sinh()
    mean, std = (stated(d, name) for name in ("mean", "stddev"))
    mean = like.new_tensor(0.5) if mean is None else mean.nan_to_num(0.5, 0.5, 0.5)
    std = 1 + mean.abs() if std is None else std.nan_to_num(1, 1, 1)
    return steps, mean.expand(d.batch_shape), std


def _counts(d: D.Distribution, like: Tensor) -> tuple[Tensor, Tensor]:
    """Every count, where those are few. Otherwise each stands for those between its neighbours."""
    (steps, mean, std), support = _spread_out(d, like), support_of(d)
    small = _leading(torch.arange(_SMALL_COUNTS).to(like), d).expand(-1, *d.batch_shape)
    labels = torch.cat((small, (mean + std * steps).round()))
    low, high = getattr(support, "lower_bound", 0), getattr(support, "upper_bound", torch.inf)
    labels = labels.clamp_min(low).clamp_max(high).sort(0).values
    padded = torch.cat((labels[:1] - 1, labels, labels[-1:] + 1))
    return labels, d.log_prob(labels).exp() * (padded[2:] - padded[:-2]) / 2


def _by_density(d: D.Distribution, like: Tensor) -> tuple[Tensor, Tensor]:
    """The trapezoid rule, in the coordinate that maps the support to the whole line."""
    (steps, mean, std), onto = _spread_out(d, like), D.biject_to(support_of(d))
    centre = onto.inv(mean).nan_to_num(0, 0, 0)
    scale = std / onto.log_abs_det_jacobian(centre, mean).exp()
    labels = onto(free := centre + scale * steps)
    widths = scale * (1 + steps.square()).sqrt() * steps.flatten()[:2].asinh().diff()
    return labels, (d.log_prob(labels) + onto.log_abs_det_jacobian(free, labels)).exp() * widths


_COMPOUND = {D.MixtureSameFamily: _mixture, D.TransformedDistribution: _transformed}
