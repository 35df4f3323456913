"""From logits to class probabilities, and from class labels to the logits that they belong to."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._data import Batch, check_targets
from .._runtime.errors import FastlinError


def probit(output: Tensor, variance: Tensor) -> Tensor:
    """Logits whose softmax approximates the mean softmax of Gaussian ones."""
    return output / (1 + math.pi / 8 * variance).sqrt()


class Link(NamedTuple):
    """A softmax along `axis`, counted from the end; or if that is None, a sigmoid of each logit."""

    axis: int | None

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.axis is None else logits.softmax(self.axis)

    def softmax_variance(self, samples: Tensor) -> Tensor:
        """The variance of the probabilities, over `samples` of the logits, (T, N, ...)."""
        return self.probabilities(samples).var(0)

    def mutual_information(self, samples: Tensor) -> Tensor:
        """The mutual information of the label and the sample, for `samples` (T, N, ...)."""
        if (axis := self.axis) is None:
            samples, axis = torch.stack((samples, torch.zeros_like(samples)), -1), -1
        logs = samples.log_softmax(axis)
        mixture = logs.logsumexp(0) - math.log(len(logs))
        return (logs.exp() * (logs - mixture)).sum(axis).mean(0).clamp_min(0)

    def labelled(self, batch: Batch, output: Tensor, variance: Tensor) -> list[Tensor]:
        """Logits and variances (labels, classes), and the labels. A sigmoid makes two classes."""
        check_targets(batch, anywhere=True)
        given = batch.required_labels("Calibration"), output, variance
        labels, *values = (t.detach().to("cpu", torch.float64) for t in given)
        counted = (
            torch.ones_like(labels, dtype=torch.bool)
            if batch.masked is None
            else ~batch.masked.cpu()
        )
        if (axis := self.axis) is None:
            values = [torch.stack((torch.zeros_like(t), t), -1) for t in values]
        else:
            one_hot = labels.shape == output.shape and bool(((labels == 0) | (labels == 1)).all())
            if one_hot and (labels.sum(axis) == 1)[counted.all(axis)].all():
                labels, counted = labels.argmax(axis), counted.all(axis)
            values = [t.movedim(axis, -1) for t in values]
        (*shape, classes), counted = values[0].shape, counted.flatten()
        wanted = labels.flatten()[counted]
        bad = wanted[(wanted != wanted.round()) | (wanted < 0) | (wanted >= classes)]
        if labels.squeeze().shape != tuple(n for n in shape if n != 1) or len(bad):
            raise FastlinError(
                f"The labels of batch {batch.number}, of shape {tuple(given[0].shape)}, must "
                f"be whole numbers from 0 to {classes - 1}, of shape {tuple(shape)}."
                + (
                    f" One is {float(bad[0]):g}; mark a missing label with -100."
                    if len(bad)
                    else ""
                )
            )
        return [t.reshape(-1, classes)[counted] for t in values] + [wanted.long()]
