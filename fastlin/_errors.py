"""What fastlin raises and warns on purpose."""

import os
import sys
import warnings

_PACKAGE = os.path.dirname(__file__) + os.sep


class FastlinError(Exception):
    """The base of every error that fastlin raises on purpose."""


def warn(message: str) -> None:
    """Issue a `RuntimeWarning` that points at the caller's line, not at fastlin's."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"fastlin: {message}", RuntimeWarning, stacklevel=level)
