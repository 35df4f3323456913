"""The error for a library that is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager

from .._errors import FastlinError


class MissingExtra(FastlinError, ImportError):
    """Either base catches it."""


@contextmanager
def needs(extra: str, library: str) -> Iterator[None]:
    """Around the imports of `library`, which fastlin's `extra` installs."""
    try:
        yield
    except ImportError as error:
        raise MissingExtra(
            f"This integration needs {library}, which could not be imported ({error}). Install "
            f'fastlin with its "{extra}" extra: pip install ".[{extra}]" in a checkout.',
            name=error.name,
        ) from error
