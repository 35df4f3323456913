"""The user's data, in all its forms, as batches."""

from .batch import Batch, Inputs, as_inputs
from .batches import Batches
from .finite import check_ahead, check_targets, is_finite
from .prefetch import prefetched

__all__ = [
    "Batch",
    "Batches",
    "Inputs",
    "as_inputs",
    "check_ahead",
    "check_targets",
    "is_finite",
    "prefetched",
]
