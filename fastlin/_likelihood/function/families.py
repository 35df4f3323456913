"""The Fisher information of torch's families, in closed form.

A family gives its coordinates, (R, *batch_shape): functions of its parameters in which the
information is the identity, at the parameters' present values. Autograd does the rest.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch import distributions as D

from .calling import parameters, widest

#: Steps in log t of the integral in a negative binomial's information, and their range.
_STEP, _FIRST, _LAST = 0.3, -27.0, 3.8
_EULER = 0.5772156649015329
#: Past this, a difference of trigammas is taken from its series.
_LARGE = 200.0


def _trigamma(values: Tensor) -> Tensor:
    """Torch's own keeps only eight digits below 30, too few for a difference."""
    near = sum((values + step) ** -2 for step in range(32))
    return torch.special.polygamma(1, values + 32) + near


def _fixed(values: Tensor) -> Tensor:
    return widest(values.detach())


def _over(values: Tensor, variance: Tensor) -> Tensor:
    """`values` over the root of `variance`; or zero, where that has underflowed."""
    usable = variance > torch.finfo(variance.dtype).tiny
    return values * variance.rsqrt().where(usable, 0)


def _log(values: Tensor) -> Tensor:
    """What moves as the logarithm of `values` does."""
    return values / _fixed(values)


def _stack(*parts: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*map(widest, parts)))


def _scale(information: float, name: str = "scale") -> Callable[[Any], Tensor]:
    return lambda d: _stack(information**0.5 * _log(getattr(d, name)))


def _location_scale(location: float, scale: float) -> Callable[[Any], Tensor]:
    return lambda d: _stack(location**0.5 * d.loc / _fixed(d.scale), scale**0.5 * _log(d.scale))


def odds(d: Any) -> tuple[Tensor, Tensor, Tensor]:
    """What moves as the log odds do; the probability; and one less that."""
    if "logits" in parameters(d):
        logits = _fixed(d.logits)
        return d.logits.where(logits.isfinite(), 0), logits.sigmoid(), (-logits).sigmoid()
    p = _fixed(d.probs)
    return _over(d.probs, (p * (1 - p)).square()), p, 1 - p


def _binomial(d: Any) -> Tensor:
    logit, p, q = odds(d)
    count = _fixed(d.total_count) if isinstance(d, D.Binomial) else 1
    return _stack(logit * (count * p * q).sqrt())


def _geometric(d: Any) -> Tensor:
    logit, _, q = odds(d)
    return _stack(logit * q.sqrt())


def _categorical(d: Any) -> Tensor:
    count = d.total_count if isinstance(d, D.Multinomial) else 1
    return _over(d.probs, _fixed(d.probs) / count).movedim(-1, 0)


def _negative_binomial(d: Any) -> Tensor:
    """The logarithms of the mean and of the count r are orthogonal."""
    (logit, p, q), r = odds(d), _fixed(d.total_count)
    mean = (logit + _log(d.total_count)) * (r * p).sqrt()
    if not d.total_count.requires_grad:
        return _stack(mean)
    # The mean of trigamma(r) - trigamma(r + y) is an integral of y's generating function.
    s = torch.arange(_FIRST, _LAST, _STEP, dtype=r.dtype, device=r.device).exp()
    ratio, t = (p / q)[..., None], s / r[..., None]
    gone = -(-t).expm1()
    missed = -(-r[..., None] * (ratio * gone).log1p()).expm1()
    integral = ((t / gone * missed + (-ratio * s).expm1()) * s * (-s).exp()).sum(-1) * _STEP
    return _stack(mean, _log(d.total_count) * (r * integral).clamp_min(0).sqrt())


def _student(d: Any) -> Tensor:
    n, scale = _fixed(d.df), _log(d.scale)
    location = d.loc / _fixed(d.scale) * (1 - 2 / (n + 3)).sqrt()
    spread = (2 - 6 / (n + 3)).sqrt()
    if not d.df.requires_grad:
        return _stack(location, scale * spread)
    # What the scale leaves of the information in log df. The two are not orthogonal.
    shared = -2 * n / ((n + 1) * (n + 3)) / spread
    own = n**2 * (_trigamma(n / 2) - _trigamma((n + 1) / 2)) / 4
    own = own - n * (n + 5) / (2 * (n + 1) * (n + 3))
    own = own.where(n < _LARGE, (3.5 - (13 - (39.5 - 119 / n) / n) / n) / n**2)
    rest = (own - shared**2).clamp_min(0).sqrt()
    return _stack(location, scale * spread + _log(d.df) * shared, _log(d.df) * rest)


def _shape_information(a: Tensor) -> Tensor:
    """A gamma's information in the logarithm of its shape `a`, at a fixed mean."""
    series = 0.5 + (1 / 6 - 1 / (30 * a**2)) / a
    return (a**2 * _trigamma(a) - a).where(a < _LARGE, series)


def _gamma(d: Any) -> Tensor:
    a, shape = _fixed(d.concentration), _log(d.concentration)
    return _stack((shape - _log(d.rate)) * a.sqrt(), shape * _shape_information(a).sqrt())


def _dirichlet(concentration: Tensor) -> Tensor:
    """Independent gammas' information, less that of their sum."""
    a = _fixed(concentration)
    spread = _trigamma(a).sqrt()
    lean = _trigamma(a.sum(-1, True)).sqrt() / spread
    rest = (1 - lean.square().sum(-1, True)).clamp_min(0).sqrt()
    own = concentration * spread
    return (own - lean * (lean * own).sum(-1, True) / (1 + rest)).movedim(-1, 0)


def _extreme_value(location: Tensor, scale: Tensor, sign: int) -> Tensor:
    return _stack(location + sign * (1 - _EULER) * scale, math.pi / 6**0.5 * scale)


def _multivariate_normal(d: Any) -> Tensor:
    root = widest(d.scale_tril)
    given = torch.cat((widest(d.loc)[..., None], root), -1)
    white = torch.linalg.solve_triangular(root.detach(), given, upper=False)
    spread = (white[..., 1:] + white[..., 1:].mT).flatten(-2) / 2**0.5
    return torch.cat((white[..., 0], spread), -1).movedim(-1, 0)


def _von_mises(d: Any) -> Tensor:
    k = _fixed(d.concentration)
    length = torch.special.i1e(k) / torch.special.i0e(k)
    own = (k**2 * (1 - length**2) - k * length).where(k < 1e4, 0.5 + 0.25 / k)
    return _stack(d.loc * (k * length).sqrt(), _log(d.concentration) * own.clamp_min(0).sqrt())


COORDINATES: dict[type, Callable[[Any], Tensor]] = {
    D.Bernoulli: _binomial,
    D.Beta: lambda d: _dirichlet(torch.stack((d.concentration1, d.concentration0), -1)),
    D.Binomial: _binomial,
    D.Categorical: _categorical,
    D.Cauchy: _location_scale(0.5, 0.5),
    D.Dirichlet: lambda d: _dirichlet(d.concentration),
    D.Exponential: _scale(1, "rate"),
    D.Gamma: _gamma,
    D.Geometric: _geometric,
    D.Gumbel: lambda d: _extreme_value(d.loc / _fixed(d.scale), _log(d.scale), -1),
    D.HalfCauchy: _scale(0.5),
    D.HalfNormal: _scale(2),
    D.InverseGamma: _gamma,
    D.Laplace: _location_scale(1, 1),
    D.LogNormal: _location_scale(1, 2),
    D.LowRankMultivariateNormal: _multivariate_normal,
    D.Multinomial: _categorical,
    D.MultivariateNormal: _multivariate_normal,
    D.NegativeBinomial: _negative_binomial,
    D.Normal: _location_scale(1, 2),
    D.OneHotCategorical: _categorical,
    D.Poisson: lambda d: _stack(_over(d.rate, _fixed(d.rate))),
    D.StudentT: _student,
    D.VonMises: _von_mises,
    D.Weibull: lambda d: _extreme_value(
        _log(d.scale) * _fixed(d.concentration), -_log(d.concentration), 1
    ),
}
