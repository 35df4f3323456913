"""The search along one scale that calibration makes."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import scipy

Metric = Literal["nll", "ece", "lppd"]


def least(cost: Callable[[float], float], low: float, high: float) -> float:
    """Where a rough `cost` is least: a grid, and then finer grids near its best point."""
    best = low
    for points in 33, 25, 13:
        grid = np.linspace(low, high, points).tolist()
        best, step = min([best, *grid], key=cost), grid[1] - grid[0]
        low, high = max(low, best - step), min(high, best + step)
    return best


def least_of_unimodal(cost: Callable[[float], float], low: float, high: float) -> float:
    """Where a smooth `cost` with one minimum is least, by Brent's method. It may be at an end."""
    found = scipy.optimize.minimize_scalar(cost, bounds=(low, high), options={"xatol": 1e-4})
    return float(min((cost(low), low), (found.fun, found.x), (cost(high), high))[1])
