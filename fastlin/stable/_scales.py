"""Draws from the priors: positive stable scales, and the half-Cauchy noise variance."""

import numpy as np

from ._arguments import Array, Seed, count, generator, stability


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
