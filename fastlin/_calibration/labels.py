"""Lining class labels up with the logits that they belong to."""

import torch
from torch import Tensor

from .._data import Batch, check_targets
from .._errors import FastlinError

#: torch's label for a position that does not count.
_IGNORED = -100


def precise(t: Tensor) -> Tensor:
    return t.detach().to("cpu", torch.float64)


def cases(batch: Batch, output: Tensor, variance: Tensor, axis: int | None) -> list[Tensor]:
    """Logits and variances, (cases, classes), and class labels. A sigmoid makes two classes."""
    if batch.labels is None:
        raise FastlinError(
            f"Calibration needs labels, and batch {batch.number} has none. Pass (x, y), or a "
            "mapping with 'labels'."
        )
    check_targets(batch, anywhere=True)
    labels, output, variance = precise(batch.labels), precise(output), precise(variance)
    if axis is None:
        shape = output.shape
        output, variance = (torch.stack((torch.zeros_like(t), t), -1) for t in (output, variance))
    else:
        one_hot = labels.shape == output.shape and bool(((labels == 0) | (labels == 1)).all())
        if one_hot and (labels.sum(axis) == 1).all():
            labels = labels.argmax(axis)
        output, variance = output.movedim(axis, -1), variance.movedim(axis, -1)
        shape = output.shape[:-1]
    classes, counted = output.shape[-1], labels.flatten() != _IGNORED
    wanted = labels.flatten()[counted]
    if (
        labels.squeeze().shape != tuple(n for n in shape if n != 1)
        or not ((wanted == wanted.round()) & (wanted >= 0) & (wanted < classes)).all()
    ):
        raise FastlinError(
            f"The labels of batch {batch.number}, of shape {tuple(batch.labels.shape)}, must be "
            f"whole numbers from 0 to {classes - 1}, of shape {tuple(shape)}."
        )
    return [t.reshape(-1, classes)[counted] for t in (output, variance)] + [wanted.long()]
