"""Each label's cumulative distribution, for the families in which torch has none."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import scipy
import torch
from torch import Tensor
from torch import distributions as D
from torch.distributions import constraints

from ..._runtime.errors import FastlinError
from .calling import entry_for, name_of, support_of
from .densities import log_prob
from .families import odds
from .quadrature import by_scipy

#: The most counts whose probabilities are added up, for a family that has only `log_prob`.
_MOST_SUMMED = 1 << 14


class Range(NamedTuple):
    """The values that one entry of a label may take."""

    low: float
    high: float
    whole: bool

    @classmethod
    def of(cls, distribution: D.Distribution) -> "Range":
        support = support_of(distribution)
        while isinstance(support, constraints.independent):
            support = support.base_constraint
        whole, inner = support.is_discrete, distribution
        while isinstance(inner, D.TransformedDistribution):
            whole = whole or support_of(inner := inner.base_dist).is_discrete
        if support in (constraints.boolean, constraints.one_hot, constraints.simplex):
            return cls(0, 1, whole)
        low = getattr(support, "lower_bound", 0 if support.is_discrete else -math.inf)
        high = getattr(support, "upper_bound", math.inf)
        low, high = (torch.as_tensor(end, dtype=torch.float64) for end in (low, high))
        return cls(float(low.min()), float(high.max()), whole)

    def free(self, values: Tensor) -> Tensor:
        """Map values to the whole line, so that a search can cross many orders of magnitude."""
        if self.low == -math.inf:
            return values
        above = (values - self.low + 0.5 * self.whole).log()
        return above if self.whole or self.high == math.inf else above - (self.high - values).log()

    def value(self, free: Tensor) -> Tensor:
        """The inverse of `free`."""
        if self.low == -math.inf:
            return free
        if self.whole or self.high == math.inf:
            return free.exp() + (self.low - 0.5 * self.whole)
        return self.low + (self.high - self.low) * free.sigmoid()


def cdf(distribution: D.Distribution, values: Tensor) -> Tensor:
    """The probability that each entry of a label is at most its entry of `values`."""
    own = entry_for(_OWN, distribution)
    try:
        return own(distribution, values) if own else distribution.cdf(values)
    except NotImplementedError:
        return _summed(distribution, values)


def _summed(d: D.Distribution, values: Tensor) -> Tensor:
    span = Range.of(d)
    if not span.whole or d.event_shape or (most := float(values.max())) > span.low + _MOST_SUMMED:
        raise FastlinError(
            f"An interval needs the cumulative distribution of this {name_of(d)}. Give its class "
            "a `cdf` method, or use predictive_mean and predictive_variance."
        )
    total = torch.zeros_like(values)
    for count in range(int(span.low), int(most) + 1):
        total += log_prob(d, torch.full_like(values, count)).exp().where(values >= count, 0)
    return total


def _binomial(count: Tensor | int, failure: Tensor, y: Tensor) -> Tensor:
    return by_scipy(scipy.special.betainc, (count - y).clamp_min(1), y + 1, failure.to(y)).where(
        y < count, 1
    )


def _negative_binomial(d: Any, y: Tensor) -> Tensor:
    """From the smaller of the two probabilities, since the larger may round to 1."""
    (_, p, q), count = odds(d), d.total_count.to(y)
    rare = p < q
    first, second = (y + 1).where(rare, count), count.where(rare, y + 1)
    found = by_scipy(scipy.special.betainc, first, second, p.minimum(q).to(y))
    return (1 - found).where(rare, found)


def _categorical(d: Any, y: Tensor) -> Tensor:
    return (d.probs * (torch.arange(d.probs.shape[-1], device=y.device) <= y[..., None])).sum(-1)


def _dirichlet(d: Any, y: Tensor) -> Tensor:
    own = d.concentration
    return by_scipy(scipy.special.betainc, own, own.sum(-1, True) - own, y)


def _marginal_normal(d: Any, y: Tensor) -> Tensor:
    return torch.special.ndtr((y - d.mean) / d.stddev)


def _mixture(d: Any, y: Tensor) -> Tensor:
    axis, parts = len(d.batch_shape), d.component_distribution
    each = cdf(parts, y.unsqueeze(axis).expand(parts.batch_shape + parts.event_shape))
    return (each * d.mixture_distribution.probs[(..., *[None] * len(d.event_shape))]).sum(axis)


def _transformed(d: Any, y: Tensor) -> Tensor:
    """A value that the transforms cannot give is below or above all that they can."""
    span, x, sign = Range.of(d.base_dist), y, 1
    if not all(t.bijective and not t.domain.event_dim for t in d.transforms):
        return d.cdf(y)
    inside = span.value(torch.zeros_like(y))
    for transform, last in zip(d.transforms, reversed(d.transforms), strict=True):
        inside, x, sign = transform(inside), last.inv(x), sign * transform.sign
    below = cdf(d.base_dist, x.clamp(span.low, span.high)).where(x >= span.low, 0)
    return (0.5 + sign * (below - 0.5)).where(~x.isnan(), (y > inside).to(y))


_OWN: dict[type, Callable[[Any, Tensor], Tensor]] = {
    D.Bernoulli: lambda d, y: odds(d)[2].where(y < 1, 1),
    D.Beta: lambda d, y: by_scipy(scipy.special.betainc, d.concentration1, d.concentration0, y),
    D.Binomial: lambda d, y: _binomial(d.total_count, odds(d)[2], y),
    D.Categorical: _categorical,
    D.Dirichlet: _dirichlet,
    D.Geometric: lambda d, y: 1 - odds(d)[2] ** (y + 1),
    D.Independent: lambda d, y: cdf(d.base_dist, y),
    D.InverseGamma: lambda d, y: torch.special.gammaincc(d.concentration.to(y), d.rate / y),
    D.LowRankMultivariateNormal: _marginal_normal,
    D.MixtureSameFamily: _mixture,
    D.Multinomial: lambda d, y: _binomial(d.total_count, 1 - d.probs, y),
    D.MultivariateNormal: _marginal_normal,
    D.NegativeBinomial: _negative_binomial,
    D.OneHotCategorical: lambda d, y: (1 - d.probs).where(y < 1, 1),
    D.Poisson: lambda d, y: torch.special.gammaincc(y + 1, d.rate.to(y)),
    D.StudentT: lambda d, y: by_scipy(scipy.special.stdtr, d.df, (y - d.loc) / d.scale),
    D.TransformedDistribution: _transformed,
}
