"""Imported first, so that a missing or old scikit-learn gives an error with a remedy."""

from .._errors import FastlinError


class MissingExtra(FastlinError, ImportError):
    pass


try:
    from sklearn.utils.validation import validate_data  # noqa: F401
except ImportError as error:
    raise MissingExtra(
        "fastlin.stable needs scikit-learn 1.6 or later. Install the extra `stable`: "
        "pip install 'fastlin[stable]'."
    ) from error
