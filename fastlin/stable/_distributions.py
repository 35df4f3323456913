"""The process's distributions: its stable scales, its noise, and the Gaussians given those."""

import math

import numpy as np
from scipy.linalg import blas, lapack
from scipy.special import ndtr, ndtri

from ._arguments import Array, Seed, count, generator, stability

#: The search for a quantile stops at this fraction of the narrowest component's deviation.
_RESOLUTION = 1e-10
#: Enough for any bracket that is not absurd. A component of no width would go on for ever.
_MOST_STEPS = 200


def log_stable(alpha: float, size: int | tuple[int, ...], rng: np.random.Generator) -> Array:
    """Kanter's representation, in logarithms because its factors overflow for small alpha."""
    if alpha == 2:
        return np.zeros(size)
    a = alpha / 2
    u = np.pi * (1 - rng.random(size))
    e = rng.standard_exponential(size)
    if alpha == 1:  # The same formula, which here needs one tangent for three sines.
        return np.log((1 + np.tan(u / 2) ** 2) / (4 * e))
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
    """Return an array of shape `size` with random positive stable scales, for `0 < alpha <= 2`.

    A scale S has `E exp(-u S) = exp(-u ** (alpha / 2))`, so `sqrt(S)` times a Gaussian is
    alpha-stable. At `alpha=2`, S is exactly 1. Below 2, S has no mean, so summarise it by
    quantiles. A draw beyond the range of float64 is `inf`.
    """
    shape = tuple(count("size", n, 0) for n in (size if isinstance(size, tuple) else (size,)))
    return stable(stability(alpha), shape, generator(random_state))


def cholesky(covariance: Array) -> Array | None:
    """The factor, from and in the lower triangle. A column-major argument is overwritten."""
    factor, failed = lapack.dpotrf(covariance, 1, 0, 1)  # Keywords take as long as a small factor.
    return None if failed else factor


def whitened(covariance: Array, columns: Array) -> Array | None:
    """L^-1 `columns`, if the covariance has a Cholesky factor L. Uses the covariance up."""
    factor = cholesky(covariance)
    return None if factor is None else blas.dtrsm(1.0, factor, columns, lower=1)


def log_likelihood(covariance: Array, y: Array) -> float:
    """log N(y; 0, covariance), or -inf if that is not finite and positive definite. Uses it up."""
    factor = cholesky(covariance)
    if factor is None:
        return -math.inf
    white = blas.dtrsv(factor, y, 1, 0, 1)
    value = -0.5 * (blas.ddot(white, white) + len(y) * math.log(2 * math.pi))
    value -= float(np.add.reduce(np.log(factor.diagonal())))
    return value if math.isfinite(value) else -math.inf


def mixture_quantile(means: Array, deviations: Array, probability: float) -> Array:
    """For each column, the quantile of the equal mixture of the normals in its rows.

    It takes Newton's steps, and halves the bracket wherever those leave it or shrink too slowly.
    """
    if probability > 0.5:  # The lower tail keeps its digits.
        return -mixture_quantile(-means, deviations, 1 - probability)
    own = means + ndtri(probability) * deviations
    low, high, point = own.min(0), own.max(0), own.mean(0)
    resolution, step = _RESOLUTION * deviations.min(0), high - low
    with np.errstate(all="ignore"):
        for _ in range(_MOST_STEPS):
            if not (moving := step > resolution).any():
                break
            z = (point - means) / deviations
            excess = ndtr(z).sum(0) - probability * len(z)
            low, high = np.where(excess < 0, point, low), np.where(excess < 0, high, point)
            density = (np.exp(-0.5 * z * z) / deviations).sum(0) / math.sqrt(2 * math.pi)
            newton = point - excess / density
            # Beside a component that is narrower than rounding, a step is lost far from the root.
            lost = (newton == point) & (np.abs(excess) > _RESOLUTION * probability)
            sound = (low <= newton) & (newton <= high) & (2 * np.abs(newton - point) <= step)
            following = np.where(moving, np.where(sound & ~lost, newton, (low + high) / 2), point)
            point, step = following, np.abs(following - point)
    return point
