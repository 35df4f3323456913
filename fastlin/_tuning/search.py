"""The search along one scale that calibration makes."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import scipy

Metric = Literal["nll", "ece", "lppd"]


def least(cost: Callable[[float], float], low: float, high: float, smooth: bool) -> float:
    """Where `cost` is least: a grid, then Brent's method or finer grids near its best point."""
    best = low
    for points in (17,) if smooth else (33, 25, 13):
        grid = np.linspace(low, high, points).tolist()
        best, step = min([best, *grid], key=cost), grid[1] - grid[0]
        low, high = max(low, best - step), min(high, best + step)
    near = (
        scipy.optimize.minimize_scalar(cost, bounds=(low, high), options={"xatol": 1e-4}).x
        if smooth
        else best
    )
    return float(min(best, near, key=cost))
