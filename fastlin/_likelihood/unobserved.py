"""Labels that are missing, and the outputs that they leave out of a fit."""

import math
from collections.abc import Iterable

from torch import Tensor

from .._data import Batch
from .._runtime.errors import FastlinError

#: torch's label for a position that does not count.
IGNORED = -100


def _can_be_ignored(labels: Tensor | None) -> bool:
    return labels is not None and labels.dtype.is_signed and bool(labels.numel())


def is_a_value(batches: Iterable[Batch]) -> bool:
    """Whether a regression's other labels come so near -100 that it is just one more of them."""
    for batch in batches:
        if _can_be_ignored(labels := batch.labels):
            assert labels is not None
            if ((labels < IGNORED / 2) & (labels != IGNORED)).any():
                return True
    return False


def marked(batch: Batch) -> Batch:
    """`batch`, with its labels of -100 masked."""
    labels = batch.labels
    if labels is None or not _can_be_ignored(labels) or not (ignored := labels == IGNORED).any():
        return batch
    masked = ignored if batch.masked is None else ignored | batch.masked
    return batch._replace(labels=labels.masked_fill(ignored, 0), masked=masked)


def observed(masked: Tensor, shape: tuple[int, ...], class_axis: int | None) -> Tensor:
    """Which entries of an output of `shape` have labels, (M,), given the `masked` labels."""
    given = tuple(masked.squeeze().shape)

    def without(*axes: int) -> tuple[int, ...]:
        return tuple(1 if axis in axes else length for axis, length in enumerate(shape))

    others = range(1, len(shape))
    forms = [without(axis) for axis in (others if class_axis is None else [class_axis])]
    for group in [shape], forms, [without(*others)]:
        fitting = {form for form in group if tuple(n for n in form if n != 1) == given}
        if len(fitting) == 1:
            return ~masked.reshape(fitting.pop()).expand(shape).flatten()
        if fitting:
            break
    if masked.numel() == math.prod(without(len(shape) - 1)) and masked.ndim == 1:
        return ~masked.repeat_interleave(shape[-1])  # flattened, as cross_entropy takes them
    raise FastlinError(
        f"Some labels are marked as unobserved, but their shape {tuple(masked.shape)} does not "
        f"show which entries of the output, of shape {tuple(shape)}, they belong to. Give them the "
        "output's shape less its class axis, and pass class_axis."
    )
