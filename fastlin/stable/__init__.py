"""Uncertainty for small regression problems with jumps, from alpha-stable kernel processes.

The models are Loria and Bhadra's: arXiv:2410.01284 (deep) and arXiv:2305.10664 (shallow).
"""

from .._runtime import errors as _errors

with _errors.needs("stable", "scikit-learn 1.6 or later"):
    from sklearn.utils.validation import validate_data as _validate_data  # noqa: F401

from ._deep import DeepStableRegressor
from ._distributions import positive_stable
from ._information import conditional_mutual_information
from ._kernel import arccosine_kernel
from ._shallow import ShallowStableRegressor

__all__ = [
    "DeepStableRegressor",
    "ShallowStableRegressor",
    "arccosine_kernel",
    "conditional_mutual_information",
    "positive_stable",
]
