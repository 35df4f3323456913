"""What the labels leave for a kernel to explain, task by task."""

from typing import NamedTuple

import torch
from scipy.linalg import helmert
from torch import Tensor

from .._data import IGNORED, Batch, check_targets
from .._likelihood import Gaussian, Task, class_axis
from .._runtime.errors import FastlinError
from ._sample import Evaluated


class Residuals(NamedTuple):
    """One value for each row of a Gram matrix, or NaN where there is no label.

    The `classes` rows that share a softmax share a number in `predictions`.
    """

    values: Tensor
    predictions: Tensor
    classes: int

    def at(self, rows: Tensor) -> "Residuals":
        return Residuals(self.values[rows], self.predictions[rows], self.classes)

    def observed(self, gram: Tensor) -> tuple[Tensor, Tensor]:
        """The Gram matrix and the residuals, in the directions that the labels tell about.

        A softmax does not see the sum of its logits, and its residuals sum to zero. Counted as
        observations, those zeros would favour whichever kernel is the smaller along that sum.
        """
        if self.classes == 1:
            return gram, self.values
        order = self.predictions.argsort(stable=True)
        order = order[~self.values[order].isnan()]
        if not len(order):
            raise FastlinError(f"Every label that was drawn is {IGNORED}. Pass labelled data.")
        contrasts = torch.from_numpy(helmert(self.classes)).T

        def contrasted(rows: Tensor) -> Tensor:
            return (rows[..., order].unflatten(-1, (-1, self.classes)) @ contrasts).flatten(-2)

        return contrasted(contrasted(gram).T), contrasted(self.values)


def _labels(batch: Batch) -> Tensor:
    check_targets(batch, anywhere=True)
    if batch.masked is not None:
        raise FastlinError(f"Batch {batch.number} has masked labels. Leave those examples out.")
    remedy = " For a Gram matrix alone, call empirical_kernel without a task."
    return batch.required_labels("The free energy", remedy).detach().to("cpu", torch.float64)


def _softmax_axis(parts: list[Evaluated]) -> int | None:
    """The axis of the classes, or None if there is one logit."""
    if parts[0].output.ndim == 1:
        return None
    axes = {class_axis(tuple(part.output.shape), _labels(part.batch)) for part in parts} - {None}
    if len(axes) != 1 or (axis := axes.pop()) is None:
        raise FastlinError(
            f"An output of shape {tuple(parts[0].output.shape)} and labels of shape "
            f"{tuple(_labels(parts[0].batch).shape)} do not settle which axis holds the classes. "
            "Give one whole-number label for each position; for a sigmoid on every output, pass "
            "task='multilabel'."
        )
    if len(sizes := {part.output.shape[axis] for part in parts}) > 1:
        raise FastlinError(
            f"The batches have {sorted(sizes)} classes. Pass batches that all have the same."
        )
    return None if sizes == {1} else axis


def _of_sigmoids(batch: Batch, logits: Tensor) -> Tensor:
    labels = _labels(batch)
    if labels.squeeze().shape != logits.squeeze().shape or labels.min() < 0 or labels.max() > 1:
        raise FastlinError(
            f"Each output is read as the logit of a sigmoid, so the labels of batch {batch.number} "
            f"must lie between 0 and 1 and have the output's shape, {tuple(logits.shape)}. They "
            f"run from {labels.min():g} to {labels.max():g}, in shape {tuple(labels.shape)}."
        )
    return labels.flatten() - logits.sigmoid().flatten()


def _of_softmax(batch: Batch, logits: Tensor, axis: int) -> Tensor:
    labels, probs = _labels(batch), logits.softmax(axis).movedim(axis, -1)
    classes = probs.shape[-1]
    if labels.shape == logits.shape:
        labels = labels.movedim(axis, -1)
        sound = (labels >= 0).all(-1) & ((labels.sum(-1) - 1).abs() < 1e-2)
    elif labels.squeeze().shape == probs[..., 0].squeeze().shape:
        given = labels.reshape(*probs.shape[:-1], 1)
        labels = (given == torch.arange(classes, device="cpu")).double()
        labels = labels.masked_fill(given == IGNORED, torch.nan)
        sound = labels.sum(-1) != 0
    else:
        sound = torch.tensor(False)
    if not sound.all():
        raise FastlinError(
            f"The labels of batch {batch.number} do not suit an output of shape "
            f"{tuple(logits.shape)}. Give each prediction a class from 0 to {classes - 1}, or "
            "probabilities that sum to 1; for real-valued labels, pass task='regression'."
        )
    return (labels - probs).movedim(-1, axis).flatten()


def residuals(parts: list[Evaluated], task: Task, about_model: bool) -> Residuals:
    """The labels less the prediction: the model's, or else that of an output of zero."""
    axis = _softmax_axis(parts) if task == "classification" else None
    values, predictions, start = [], [], 0
    for batch, output, _ in parts:
        mean = output if about_model else torch.zeros_like(output)
        numbers = torch.arange(start, start + output.numel(), device="cpu").view(output.shape)
        start += output.numel()
        if task == "regression":
            values.append(Gaussian().target(batch._replace(labels=_labels(batch)), mean))
        elif axis is None:
            values.append(_of_sigmoids(batch, mean))
        else:
            values.append(_of_softmax(batch, mean, axis))
            numbers = numbers.narrow(axis, 0, 1).expand(output.shape)
        predictions.append(numbers.flatten())
    classes = 1 if axis is None else parts[0].output.shape[axis]
    return Residuals(torch.cat(values), torch.cat(predictions), classes)
