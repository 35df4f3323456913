"""A free energy, its terms, and the search for the least of a family of them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev
from numpy.typing import NDArray

Array = NDArray[Any]

_POINTS_PER_DECADE = 3
#: A free energy is so smooth in a setting's logarithm that across two steps of the grid, the
#: polynomial through these points matches it to rounding.
_NODES = chebyshev.chebpts1(16)
#: From the values at those points to the Chebyshev coefficients of that polynomial, and its slope.
_TO_CURVE = np.linalg.inv(chebyshev.chebvander(_NODES, len(_NODES) - 1))
_TO_SLOPE = chebyshev.chebder(_TO_CURVE)


class FreeEnergy(float):
    """The negative log marginal likelihood per point, in nats. Lower is better.

    A free energy is a float, equal to `data_fit + log_determinant + ln(2 pi) / 2`. Below, r holds
    the n residuals, K is the kernel, and `S = K / precision + noise I` is the residuals'
    covariance.

    Attributes:
        data_fit: The term `r' S^-1 r / (2 n)`.
        log_determinant: The term `ln det S / (2 n)`.
        noise: The variance of the observation noise.
        precision: The prior's precision. If it is infinite, the kernel drops out, and only the
            noise remains.
    """

    data_fit: float
    log_determinant: float
    noise: float
    precision: float

    def __new__(
        cls, data_fit: float, log_determinant: float, noise: float, precision: float
    ) -> "FreeEnergy":
        self = super().__new__(cls, data_fit + log_determinant + math.log(2 * math.pi) / 2)
        self.data_fit, self.log_determinant = float(data_fit), float(log_determinant)
        self.noise, self.precision = float(noise), float(precision)
        return self

    def __reduce__(self) -> tuple[type, tuple[float, ...]]:
        return FreeEnergy, (self.data_fit, self.log_determinant, self.noise, self.precision)

    def __str__(self) -> str:
        return float.__repr__(self)

    def __repr__(self) -> str:
        parts = ", ".join(f"{name}={value:.6g}" for name, value in vars(self).items())
        return f"FreeEnergy({self:.6g}, {parts})"


def _lowest(values: Array) -> tuple[float, float]:
    """The least value in [-1, 1] of the polynomial with `values` at `_NODES`, and its place."""
    level = values.min()
    curve, slope = _TO_CURVE @ (values - level), _TO_SLOPE @ (values - level)
    turns = chebyshev.chebroots(chebyshev.chebtrim(slope, 1e-14 * np.abs(slope).max()))
    places = np.append(turns.real.clip(-1, 1), [-1, 1])
    heights = np.cos(np.arccos(places)[:, None] * np.arange(len(curve))) @ curve
    return level + heights.min(), places[heights.argmin()]


def least(energies: Callable[[Array], Array], low: float, high: float) -> float:
    """The setting between two positive bounds with the least of `energies`, which takes many.

    There may be several local minima.
    """
    ends = math.log(low), math.log(max(high, 10 * low))
    grid = np.linspace(*ends, math.ceil((ends[1] - ends[0]) / math.log(10) * _POINTS_PER_DECADE))
    values = np.concatenate([[math.inf], energies(np.exp(grid)), [math.inf]])
    dips = np.flatnonzero((values[1:-1] <= values[:-2]) & (values[1:-1] <= values[2:]))
    # Rounding makes dips all along a plateau, so only the deepest few are followed.
    dips = dips[values[dips + 1].argsort(kind="stable")[:3]]
    left, right = grid.take([dips - 1, dips + 1], mode="clip")
    middles, radii = (left + right) / 2, (right - left) / 2
    near = energies(np.exp(middles[:, None] + radii[:, None] * _NODES).ravel())
    heights, places = np.transpose([_lowest(some) for some in near.reshape(len(dips), -1)])
    return math.exp((middles + radii * places)[heights.argmin()])
