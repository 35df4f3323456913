"""Given its scales the process is Gaussian: its likelihood, and mixtures of its predictions."""

import math

import numpy as np
from scipy.linalg import blas, lapack
from scipy.special import ndtr, ndtri

from ._arguments import Array

#: Bisection stops at this fraction of the narrowest component's deviation.
_RESOLUTION = 1e-10
#: Enough for any bracket that is not absurd. A component of no width would go on for ever.
_HALVINGS = 100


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
