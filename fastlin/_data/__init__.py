"""The user's data, in all its forms, as batches."""

from .batch import Batch, Inputs, as_batch, as_inputs, one_argument
from .batches import Batches
from .finite import check_ahead, check_targets, is_finite
from .prefetch import prefetched
from .replay import generator_states, set_generator_states

__all__ = [
    "Batch",
    "Batches",
    "Inputs",
    "as_batch",
    "as_inputs",
    "check_ahead",
    "check_targets",
    "generator_states",
    "is_finite",
    "one_argument",
    "prefetched",
    "set_generator_states",
]
