"""A guard's likelihood: which of the model's outputs an input is judged by."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from .._data import Batch, Inputs
from .._jacobian import Jacobian, OutputInfo
from .._jacobian.features import Head
from .._likelihood import Logits, Task, Weights, check_unused_labels, likelihood_of

#: The logit of a class that is only padding, as in a softmax over tokens.
ABSENT = -1e30


@dataclass(frozen=True)
class OwnClass(Logits):
    """Classification. An example's row is the gradient of its largest logit, less the mean one.

    A position is one place at which the model predicts: an example, a token or a pixel.
    """

    #: Held-out and new inputs must go through the same arithmetic.
    reads_output = True
    has_classes: ClassVar[bool] = True

    #: The id of padding, for a model that takes no attention mask.
    pad: int | None = None
    #: Whether an example has several positions, along the axes other than `class_axis`.
    by_position: bool = False
    #: An input counts even if its label is missing, since `check` will meet such inputs too.
    ignores: bool = False

    def read(self, batch: Batch) -> Batch:
        if self.split == "val_mask" and self.by_position:
            batch = self.conventions.with_own_labels(batch)
        return super().read(batch)

    def for_held_out(self) -> "OwnClass":
        """Return it for data in which a text is its own labels, and a graph has a `val_mask`."""
        return replace(self, split="val_mask")

    def fitted_rows(self, jacobian: Jacobian) -> Jacobian:
        return jacobian

    def weighted(self, batch: Batch, jacobian: Jacobian) -> Weights:
        """Rows have no weights. Those that do not count are left out later, without a wait."""
        check_unused_labels(batch, jacobian.output)
        return Weights(None, None, None)

    def settled(self, batch: Batch, jacobian: Jacobian, head: Head | None) -> "OwnClass":
        """Return it with the layout of the output, as the first batch shows that."""
        shape = tuple(jacobian.output.shape)
        axis = self.axis_of(shape, batch.labels, jacobian.info)
        found = replace(self, class_axis=axis or None, by_position=len(shape) > 2)
        found.link(shape)  # it raises if the classes' axis is unknown
        return found

    def arranged(self, values: Tensor) -> Tensor:
        """View values that are shaped as the output as (N, *positions, C)."""
        if not self.by_position:
            return values.reshape(values.shape[0], -1)
        return values[..., None] if self.class_axis is None else values.movedim(self.class_axis, -1)

    def unpadded(self, inputs: Inputs, output: Tensor, info: OutputInfo) -> Tensor | None:
        real = super().unpadded(inputs, output, info)
        return self.not_pads(inputs, output) if real is None else real

    def not_pads(self, inputs: Inputs, output: Tensor) -> Tensor | None:
        """Which outputs are not at a `pad`, broadcast; or None if the inputs have no such ids."""
        if self.pad is None or not self.by_position or self.conventions.vocabulary:
            return None
        shape = self.arranged(output).shape[:-1]
        for ids in (*inputs.args, *inputs.kwargs.values()):
            if isinstance(ids, Tensor) and ids.dtype in (torch.int32, torch.int64):
                if ids.ndim == len(shape) == 2 and ids.shape == shape:
                    real = ids != self.pad
                    return real if self.class_axis is None else real.unsqueeze(self.class_axis)
        return None

    def masked(self, output: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the `arranged` logits, and which positions are not padding, if some may be."""
        logits = self.arranged(output)
        if real is None:
            return logits, None
        among = self.arranged(real.expand(output.shape))
        if self.by_position and (self.class_axis is None or real.shape[self.class_axis] == 1):
            return logits, among[..., 0]
        return logits.masked_fill(~among, ABSENT), among.any(-1) if self.by_position else None

    def chosen(self, logits: Tensor) -> Tensor:
        """For `arranged` logits, the class whose row stands for each position."""
        return logits.argmax(-1)

    def seeds(self, logits: Tensor) -> Tensor:
        """For `arranged` logits, the cotangents that give each position's row."""
        if logits.shape[-1] == 1:
            return torch.where(logits > 0, 1.0, -1.0).to(logits)
        present = (logits > ABSENT).to(logits)
        mean = present / present.sum(-1, keepdim=True).clamp_min(1)
        return torch.zeros_like(logits).scatter_(-1, self.chosen(logits)[..., None], 1) - mean

    def cotangents(self, output: Tensor, logits: Tensor, counted: Tensor | None) -> Tensor:
        """One cotangent for each example, which sums its `counted` positions: (1, N, outputs)."""
        seeds, cotangents = self.seeds(logits), torch.empty_like(output)
        self.arranged(cotangents).copy_(seeds if counted is None else seeds * counted[..., None])
        return cotangents.view(1, len(output), -1)


class Outputs(OwnClass):
    """Regression. A row is the gradient of the sum of the outputs, with alternating signs."""

    task: ClassVar[Task] = "regression"
    missing, has_classes = math.nan, False

    def read(self, batch: Batch) -> Batch:
        return super(Logits, self).read(batch)

    def settled(self, batch: Batch, jacobian: Jacobian, head: Head | None) -> "OwnClass":
        """Outputs have positions where the last layer runs at each, or the axes show channels."""
        shape = tuple(jacobian.output.shape)
        axis = self.axis_of(shape, None, jacobian.info) if len(shape) > 2 else None
        if head is not None and head.classes == 1 and (axis is None or shape[axis] > 1):
            return replace(self, class_axis=None, by_position=math.prod(shape[1:]) > 1)
        return replace(self, class_axis=axis, by_position=axis is not None)

    def chosen(self, logits: Tensor) -> Tensor:
        return torch.zeros_like(logits[..., 0], dtype=torch.long)

    def seeds(self, logits: Tensor) -> Tensor:
        """Equal signs would give no gradient for outputs that sum to a constant."""
        signs = 1 - 2 * (torch.arange(logits.shape[-1], device=logits.device) % 2)
        return (logits > ABSENT) * signs.to(logits)


class Labels(Outputs):
    """Multilabel classification, whose logits have no one class to stand for them."""

    task, missing = "multilabel", OwnClass.missing


def own_class_of(task: Task) -> OwnClass:
    """The guard's likelihood for a user's `task`."""
    return {kind.task: kind for kind in (OwnClass, Outputs, Labels)}[likelihood_of(task).task]()
