"""Errors that programs written for LinearSampling still catch, and warnings that come once."""

from collections.abc import Collection

from .._runtime.errors import FastlinError, warn


class Divergence(FastlinError):
    """The descent diverged."""


class InvalidValue(FastlinError, ValueError):
    pass


class MissingFile(FastlinError, FileNotFoundError):
    pass


def one_of(name: str, value: object, options: Collection[str]) -> None:
    if not isinstance(value, str) or value not in options:
        raise InvalidValue(f"{name} must be {' or '.join(map(repr, options))}, not {value!r}.")


class Differences:
    """The results of one posterior that are not LinearSampling's."""

    def __init__(self) -> None:
        self._told: set[str] = set()

    def tell(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            warn(f"unlike in LinearSampling, {message}")
