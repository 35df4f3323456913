"""Checking the numbers and names that users pass as settings."""

import math
import numbers
import reprlib
from collections.abc import Collection

from .errors import FastlinError


def integer(name: str, value: object, least: int = 1, below: float = math.inf) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Integral)
        or not least <= int(value) < below
    ):
        limit = "" if below == math.inf else f" and below {below}"
        raise FastlinError(
            f"{name} must be a whole number, at least {least}{limit}, not {reprlib.repr(value)}."
        )
    return int(value)


def real(name: str, value: object, *, fraction: bool = False, zero: bool = False) -> float:
    """A finite positive number, which with `zero` may be 0; or with `fraction` one in [0, 1)."""
    if not isinstance(value, bool) and isinstance(value, numbers.Real):
        number = float(value)
        if 0 < number < (1 if fraction else math.inf) or (number == 0 and (zero or fraction)):
            return number
    wanted = "finite and not negative" if zero else "positive and finite"
    wanted = "at least 0 and below 1" if fraction else wanted
    raise FastlinError(f"{name} must be a number that is {wanted}, not {reprlib.repr(value)}.")


def share(name: str, value: object) -> float:
    """A number between 0 and 1, and neither of them."""
    if isinstance(value, numbers.Real) and 0 < float(value) < 1:
        return float(value)
    raise FastlinError(f"{name} must be a number above 0 and below 1, not {reprlib.repr(value)}.")


def one_of(
    name: str, value: object, options: Collection[str], error: type[Exception] = FastlinError
) -> None:
    if not isinstance(value, str) or value not in options:
        raise error(f"{name} must be {' or '.join(map(repr, options))}, not {reprlib.repr(value)}.")
