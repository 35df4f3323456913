"""Labels that are missing, and the outputs that they leave out of a fit.

They are those that are NaN, that NumPy masks or whose weight is zero, and a classifier's of -100.
"""

import math

import torch
from torch import Tensor

from .._data import Batch, outside_split
from .._data.weights import broadcast
from .._jacobian import OutputInfo
from .._runtime.errors import FastlinError

#: Up to this many outputs, picked from a wider layer, count as classes and not as tokens.
FEW_CLASSES = 32


def marked(batch: Batch, mark: float | None, split: str) -> Batch:
    """`batch`, with labels masked outside a graph's `split`, and where they are missing.

    Those are NaN, or have the value of the `mark`. If that is None, no label is missing.
    """
    if (labels := batch.labels) is None:
        return batch
    masks = [outside_split(one, split, labels) for one in batch.inputs.args[:1]]
    if mark is not None and labels.dtype.is_signed:
        masks.append(labels.isnan() if math.isnan(mark) else labels.isnan() | (labels == mark))
    for mask in masks:
        if mask is not None and mask.any():
            masked = mask if batch.masked is None else mask | batch.masked
            batch = batch._replace(labels=labels.masked_fill(masked, 0), masked=masked)
    return batch


def without_weightless(batch: Batch, *, needs_labels: bool) -> Batch:
    """`batch`, with the labels whose weight is zero masked, whatever their values."""
    if batch.weights is None or batch.weights.all():
        return batch
    if (labels := batch.labels) is None:
        return batch._replace(masked=batch.weights == 0)
    try:
        masked = (
            (broadcast(batch, labels.shape, of_labels=True) == 0)
            .to(labels.device)
            .reshape(labels.shape)
        )
    except FastlinError:
        if needs_labels:
            raise
        return batch._replace(labels=None, layout=None, masked=batch.weights == 0)
    masked = masked if batch.masked is None else masked | batch.masked
    return batch._replace(labels=labels.masked_fill(masked, 0), masked=masked)


def observed(masked: Tensor, shape: tuple[int, ...], class_axis: int | None) -> Tensor:
    """Which entries of an output of `shape` have labels, broadcast, given the `masked` labels."""
    given = tuple(masked.squeeze().shape)
    if masked.shape == (math.prod(shape),):
        return ~masked.reshape(shape)

    def without(*axes: int) -> tuple[int, ...]:
        return tuple(1 if axis in axes else length for axis, length in enumerate(shape))

    others = range(1, len(shape))
    forms = [without(axis) for axis in (others if class_axis is None else [class_axis])]
    for group in [shape], forms, [without(*others)]:
        fitting = {form for form in group if tuple(n for n in form if n != 1) == given}
        if len(fitting) == 1:
            return ~masked.reshape(fitting.pop())
        if fitting:
            break
    if masked.numel() == math.prod(without(len(shape) - 1)) and masked.ndim == 1:
        return ~masked.view(*shape[:-1], 1)  # flattened, as cross_entropy takes them
    raise FastlinError(
        f"Some labels are marked as unobserved, but their shape {tuple(masked.shape)} does not "
        f"show which entries of the output, of shape {tuple(shape)}, they belong to. Give them the "
        "output's shape less its class axis, and pass class_axis."
    )


def real_positions(
    tokens: Tensor, shape: tuple[int, ...], info: OutputInfo, causal: bool
) -> Tensor | None:
    """The real `tokens` (N, S), broadcast to an output; or None if that has no axis of tokens.

    A `causal` model's output may have virtual tokens before the first, or only the last few.
    """
    if len(shape) < 2 or tokens.shape[0] != shape[0] or info.class_axis == 1:
        return None
    if len(shape) == 2 and info.features > shape[1] <= FEW_CLASSES:
        return None
    if causal and len(shape) == 3 and shape[2] == info.features:
        tokens = torch.nn.functional.pad(tokens, (shape[1] - tokens.shape[1], 0))
    return (
        tokens.view(*tokens.shape, *[1] * (len(shape) - 2)) if tokens.shape[1] == shape[1] else None
    )
