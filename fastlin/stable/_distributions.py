"""The process's distributions: its stable scales, its noise, and the Gaussians given those."""

import math

import numpy as np
from scipy.linalg import blas, lapack
from scipy.special import ndtr, ndtri

from ._arguments import Array, Seed, count, generator, stability

#: Bisection stops at this fraction of the narrowest component's deviation.
_RESOLUTION = 1e-10
#: Enough for any bracket that is not absurd. A component of no width would go on for ever.
_HALVINGS = 100


def log_stable(alpha: float, size: int | tuple[int, ...], rng: np.random.Generator) -> Array:
    """Kanter's representation, in logarithms because its factors overflow for small alpha."""
    if alpha == 2:
        return np.zeros(size)
    a = alpha / 2
    u = np.pi * (1 - rng.random(size))
    e = rng.standard_exponential(size)
    if alpha == 1:  # The same formula, which here needs one cosine for three sines.
        return -np.log(4 * e * np.cos(u / 2) ** 2)
    ratio = np.log(np.sin((1 - a) * u) / e)
    return np.log(np.sin(a * u)) + ((1 - a) * ratio - np.log(np.sin(u))) / a


def stable(alpha: float, size: int | tuple[int, ...], rng: np.random.Generator) -> Array:
    with np.errstate(over="ignore"):
        return np.exp(log_stable(alpha, size, rng))


def half_cauchy(rng: np.random.Generator) -> float:
    return abs(rng.standard_cauchy())


def positive_stable(
    alpha: float, size: int | tuple[int, ...], *, random_state: Seed = None
) -> Array:
    """Draw scales S with `E exp(-u S) = exp(-u ** (alpha / 2))`, for `0 < alpha <= 2`.

    `sqrt(S)` times a Gaussian is alpha-stable. S is exactly 1 at `alpha=2`. Below that it has no
    mean, so summarise it by quantiles. A draw past the range of float64 is `inf`.
    """
    shape = tuple(count("size", n, 0) for n in (size if isinstance(size, tuple) else (size,)))
    return stable(stability(alpha), shape, generator(random_state))


def cholesky(covariance: Array) -> Array | None:
    """The factor, from and in the lower triangle. A column-major argument is overwritten."""
    factor, failed = lapack.dpotrf(covariance, lower=1, clean=0, overwrite_a=1)
    return None if failed else factor


def log_likelihood(covariance: Array, y: Array) -> float:
    """log N(y; 0, covariance), or -inf if that is not finite and positive definite. Uses it up."""
    factor = cholesky(covariance)
    if factor is None:
        return -math.inf
    white = blas.dtrsv(factor, y, lower=1)
    value = -0.5 * (white @ white + len(y) * math.log(2 * math.pi))
    value -= np.log(factor.diagonal()).sum()
    return float(value) if math.isfinite(value) else -math.inf


def mixture_quantile(means: Array, deviations: Array, probability: float) -> Array:
    """For each column, the quantile of the equal mixture of the normals in its rows."""
    own = means + ndtri(probability) * deviations
    low, high = own.min(0), own.max(0)
    resolution = _RESOLUTION * deviations.min(0)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        if np.all((high - low <= resolution) | (middle == low) | (middle == high)):
            break
        below = ndtr((middle - means) / deviations).mean(0) < probability
        low, high = np.where(below, middle, low), np.where(below, high, middle)
    return (low + high) / 2
