"""The problems. Each repeat redraws the noise, and in ten dimensions the inputs too."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

NOISE_STD = 0.5


class Problem(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray


def steps(x: np.ndarray) -> np.ndarray:
    return 5.0 * (x > 0).sum(1)


def _oblique_steps(x: np.ndarray) -> np.ndarray:
    sums = np.add.reduceat(x, [0, 1, 3, 5, 7, 9], axis=1)
    return np.sign(sums) @ [6.0, 8.0, 6.0, 6.0, 6.0, 6.0]


def _observed(
    f: Callable[[np.ndarray], np.ndarray],
    x: np.ndarray,
    x_test: np.ndarray,
    rng: np.random.Generator,
) -> Problem:
    y, y_test = (f(inputs) + rng.normal(0, NOISE_STD, len(inputs)) for inputs in (x, x_test))
    return Problem(x, y, x_test, y_test)


def _grid(half: int) -> np.ndarray:
    axis = np.arange(-half, half + 1) / half  # So that the middle is exactly 0, the low side.
    return np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)


def one(rng: np.random.Generator) -> Problem:
    return _observed(steps, np.linspace(-2, 2, 40)[:, None], np.linspace(-2, 2, 100)[:, None], rng)


def two(rng: np.random.Generator) -> Problem:
    return _observed(steps, _grid(3), _grid(4), rng)


def ten(rng: np.random.Generator) -> Problem:
    x, x_test = rng.uniform(-0.5, 0.5, (2, 300, 10))
    return _observed(_oblique_steps, x, x_test, rng)


def shifted(rng: np.random.Generator) -> Problem:
    """The 1-d problem with its jump at 1. The others all jump at the origin, which is special."""
    x, y, x_test, y_test = one(rng)
    return Problem(x + 1, y, x_test + 1, y_test)


DESIGNS = {"1-d": one, "2-d": two, "10-d": ten, "shifted": shifted}
