"""What fastlin raises and warns on purpose."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator

_INTERNAL = os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__


#: What a model raises for inputs that do not suit it.
REFUSALS = (RuntimeError, TypeError, ValueError, LookupError, AttributeError, AssertionError)


class FastlinError(Exception):
    """The base of every error that fastlin raises on purpose."""


def bad_gradient(where: str, or_zero: bool = False) -> FastlinError:
    """The error for a Jacobian that is not finite, or perhaps all zeros, on some of the data."""
    return FastlinError(
        f"The model's gradient is {'zero, ' * or_zero}NaN or infinite on {where}. Look for a "
        "square root, a logarithm or a norm taken at zero, or for huge inputs"
        + (", and check that the chosen parameters affect the output." if or_zero else ".")
    )


class MissingExtra(FastlinError, ImportError):
    """An optional dependency is not installed."""


@contextlib.contextmanager
def needs(extra: str, library: str) -> Iterator[None]:
    """Turns a failure to import `library` into an error that names the `extra` to install."""
    try:
        yield
    except ImportError as error:
        raise MissingExtra(
            f"This part of fastlin needs {library}, which could not be imported ({error}). Install "
            f'the extra: pip install "fastlin[{extra}]", or ".[{extra}]" in a checkout.',
            name=error.name,
        ) from error


def warn(message: str) -> None:
    """Issue a `RuntimeWarning` that points at the caller's line, not at fastlin's."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_INTERNAL):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"fastlin: {message}", RuntimeWarning, stacklevel=level)


def summary(error: Exception) -> str:
    """The kind of `error`, and the first line of its message."""
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
