"""The user's data, in all its forms, as batches."""

from .batch import Batch, Inputs, as_inputs
from .batches import Batches
from .prefetch import prefetched

__all__ = ["Batch", "Batches", "Inputs", "as_inputs", "prefetched"]
