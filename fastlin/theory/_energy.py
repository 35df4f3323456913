"""A free energy, its terms, and the search for the least of a family of them."""

import math
from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize_scalar

_POINTS_PER_DECADE = 3


class FreeEnergy(float):
    """The negative log marginal likelihood for each point, in nats. Lower is better.

    It is a float, equal to `data_fit + log_determinant + ln(2 pi) / 2`. Below, r holds the n
    residuals, and S = K / precision + noise I is their covariance.

    Attributes:
        data_fit: r' S^-1 r / (2 n).
        log_determinant: ln det S / (2 n).
        noise: The variance of the observation noise.
        precision: The prior's precision. Infinity leaves the kernel out, and the noise alone.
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


def least(family: Callable[[float], FreeEnergy], low: float, high: float) -> FreeEnergy:
    """The least member between two positive bounds. There may be several local minima."""
    ends = math.log(low), math.log(max(high, 10 * low))
    grid = np.linspace(*ends, math.ceil((ends[1] - ends[0]) / math.log(10) * _POINTS_PER_DECADE))

    def at(logarithm: float) -> FreeEnergy:
        return family(math.exp(logarithm))

    def refined(index: int) -> FreeEnergy:
        bounds = grid[max(index - 1, 0)], grid[min(index + 1, len(grid) - 1)]
        return at(minimize_scalar(at, bounds=bounds, method="bounded", options={"xatol": 1e-9}).x)

    values = np.array([math.inf, *map(at, grid), math.inf])
    dips = np.flatnonzero((values[1:-1] <= values[:-2]) & (values[1:-1] <= values[2:]))
    # Rounding makes dips all along a plateau, so only the deepest few are followed.
    return min(map(refined, sorted(dips.tolist(), key=lambda index: values[index + 1])[:3]))
