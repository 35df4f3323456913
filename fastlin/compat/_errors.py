"""Errors that programs written for LinearSampling still catch, and warnings that come once."""

from functools import partial

from .._runtime import arguments
from .._runtime.errors import FastlinError, warn


class Divergence(FastlinError):
    """The descent diverged."""


class InvalidValue(FastlinError, ValueError):
    """Bad input, for which LinearSampling raises a ValueError."""


class MissingFile(FastlinError, FileNotFoundError):
    """A weights file does not exist."""


one_of = partial(arguments.one_of, error=InvalidValue)


class Differences:
    """The results of one posterior that are not LinearSampling's."""

    def __init__(self) -> None:
        self._told: set[str] = set()

    def tell(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            warn(f"unlike in LinearSampling, {message}")
