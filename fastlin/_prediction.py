"""Samples of the outputs at some inputs, and their summaries."""

import math

import torch
from torch import Tensor

from ._errors import FastlinError, warn
from ._task import Task


class Prediction:
    """The posterior's T samples at N inputs. `Posterior.predict` makes it.

    Attributes:
        output: The network's own output f(x), of shape (N, ...).
    """

    def __init__(
        self,
        output: Tensor,
        deviations: Tensor,
        task: Task,
        class_axis: int | None,
        normalised: bool = False,
    ) -> None:
        """`normalised` says that the outputs are probabilities, and not logits."""
        self._normalised = normalised
        self.output = output
        # Kept apart from the output, beside which a small deviation would lose its digits.
        self._deviations, self._task, self._class_axis = deviations, task, class_axis

    def __repr__(self) -> str:
        return f"Prediction({len(self._deviations)} samples of shape {tuple(self.output.shape)})"

    @property
    def samples(self) -> Tensor:
        """f(x) + J(x) D for each sample's offset D, of shape (T, N, ...)."""
        return self.output + self._deviations

    @property
    def mean(self) -> Tensor:
        """The mean of `samples`, of shape (N, ...)."""
        return self.output + self._deviations.mean(0)

    @property
    def variance(self) -> Tensor:
        """The unbiased variance of `samples`, of shape (N, ...)."""
        self._need_spread()
        return self._deviations.var(0)

    @property
    def probs(self) -> Tensor:
        """Class probabilities by the probit approximation, from `output` and `variance`."""
        axis = self._axis()
        logits = self.output / (1 + math.pi / 8 * self.variance).sqrt()
        return logits.sigmoid() if axis is None else logits.softmax(axis)

    @property
    def softmax_variance(self) -> Tensor:
        """The unbiased variance over samples of each class's probability, of shape (N, ...)."""
        axis, logits = self._axis(), self._precise_samples()
        probs = logits.sigmoid() if axis is None else logits.softmax(axis)
        return probs.var(0).to(self.output)

    @property
    def mutual_information(self) -> Tensor:
        """Between the label and the sample, in nats: the shape of `output` without its class axis.

        For one logit or several independent ones, there is a value for each logit.
        """
        axis, logits = self._axis(), self._precise_samples()
        if axis is None:
            logits, axis = torch.stack((logits, torch.zeros_like(logits)), -1), -1
        logs = logits.log_softmax(axis)
        mixture = logs.logsumexp(0) - math.log(len(logs))
        return (logs.exp() * (logs - mixture)).sum(axis).mean(0).clamp_min(0).to(self.output)

    def _need_spread(self) -> None:
        if len(self._deviations) < 2:
            raise FastlinError("One sample has no spread. Fit with samples=2 or more.")

    def _precise_samples(self) -> Tensor:
        """In float64: in float32, confident probabilities round to 1 and seem not to vary."""
        self._need_spread()
        device = "cpu" if self.output.is_mps else self.output.device
        return self.output.to(device, torch.float64) + self._deviations.to(device, torch.float64)

    def _axis(self) -> int | None:
        """The class axis, counted from the end, or None where each logit has its own sigmoid."""
        if self._task == "regression":
            raise FastlinError("A regression has no class probabilities. Use mean and variance.")
        if self._normalised:
            warn(
                "the model ends in a softmax or a sigmoid, and its outputs are being read as "
                "logits. Fit the model without that step, or use `mean` and `variance`."
            )
        if self._task == "multilabel" or self.output.ndim == 1:
            return None
        if self._class_axis is None:
            raise FastlinError(
                f"It is not known which axis of an output of shape {tuple(self.output.shape)} "
                "holds the classes. Fit with class labels, whose shape shows it, or work from "
                "`samples`."
            )
        if self.output.shape[self._class_axis] == 1:
            return None
        return self._class_axis - self.output.ndim
