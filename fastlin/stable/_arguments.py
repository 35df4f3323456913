"""Checking arguments, with errors that are both fastlin's and the kind scikit-learn expects."""

import contextlib
import numbers
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_array, check_random_state

from .._runtime.arguments import integer, real
from .._runtime.errors import FastlinError

Array: TypeAlias = NDArray[np.float64]
Seed: TypeAlias = int | np.random.RandomState | np.random.Generator | None


class BadValue(FastlinError, ValueError):
    pass


class BadType(FastlinError, TypeError):
    pass


class NotFitted(FastlinError, NotFittedError):
    pass


@contextlib.contextmanager
def checking() -> Iterator[None]:
    """Give the errors of scikit-learn's checks, and of fastlin's own, the other's base too."""
    try:
        yield
    except TypeError as error:
        raise BadType(str(error)) from None
    except (ValueError, FastlinError) as error:
        raise BadValue(str(error)) from None


count, positive = checking()(integer), checking()(real)


def stability(alpha: object) -> float:
    if isinstance(alpha, bool) or not isinstance(alpha, numbers.Real) or not 0 < float(alpha) <= 2:
        raise BadValue(f"alpha must be above 0 and at most 2, not {alpha!r}.")
    return float(alpha)


def degree(delta: object) -> int:
    if isinstance(delta, bool) or not isinstance(delta, numbers.Real) or delta not in (0, 1, 2):
        raise BadValue(f"delta must be 0 (step), 1 (ReLU) or 2 (squared ReLU), not {delta!r}.")
    return int(float(delta))


def probabilities(name: str, value: ArrayLike) -> Array:
    with contextlib.suppress(TypeError, ValueError):
        array = np.asarray(value, np.float64)
        if array.ndim <= 1 and array.size and np.all((0 < array) & (array < 1)):
            return array
    raise BadValue(f"{name} must lie strictly between 0 and 1, not {value!r}.")


def scales(name: str, value: ArrayLike, length: int | None = None) -> Array:
    """A vector of positive numbers. If `length` is given, one number stands for all."""
    with contextlib.suppress(TypeError, ValueError):
        array = np.asarray(value, np.float64)
        array = array if length is None else np.broadcast_to(array, (length,))
        if array.ndim == 1 and array.size and np.all((0 < array) & (array < np.inf)):
            return array
    each = "layer" if length is None else f"of the {length} columns"
    raise BadValue(f"{name} must hold a positive, finite number for each {each}, not {value!r}.")


def two_sets(X: ArrayLike, Y: ArrayLike | None) -> tuple[Array, Array]:
    with checking():
        left = check_array(X, dtype=np.float64, input_name="X")
        right = left if Y is None else check_array(Y, dtype=np.float64, input_name="Y")
    if left.shape[1] != right.shape[1]:
        raise BadValue(
            f"X has {left.shape[1]} columns and Y has {right.shape[1]}. They must have the same."
        )
    return left, right


def generator(random_state: Seed) -> np.random.Generator:
    if isinstance(random_state, np.random.Generator):
        return random_state
    try:
        legacy = check_random_state(random_state)
    except ValueError:
        raise BadValue(
            "random_state must be None, a whole number in [0, 2**32), or a NumPy RandomState or "
            f"Generator, not {random_state!r}."
        ) from None
    return np.random.default_rng(legacy.randint(2**32, size=4, dtype=np.uint32))
