"""Errors that programs written for LinearSampling still catch."""

from functools import partial

from .._runtime import arguments
from .._runtime.errors import FastlinError


class Divergence(FastlinError):
    """The descent diverged."""


class InvalidValue(FastlinError, ValueError):
    """Bad input, for which LinearSampling raises a ValueError."""


class MissingFile(FastlinError, FileNotFoundError):
    """A weights file does not exist."""


one_of = partial(arguments.one_of, error=InvalidValue)
