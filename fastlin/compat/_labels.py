"""What a loss needs of each batch, besides its rows."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from .._data import Batch
from .._likelihood import Gaussian, Likelihood
from .._operators import Block, Store
from . import _losses
from ._losses import REGRESSION


class Labels(Likelihood):
    """A loss's targets. For classification, it keeps by batch what the core's cache does not."""

    keeps_batches = True

    def __init__(self, loss: str, budget: int, device: torch.device) -> None:
        self._loss, self.store = loss, Store(budget, device)
        weakref.finalize(self, self.store.close)
        self.labels: dict[int, Tensor] = {}
        self.outputs: dict[int, Callable[[], Tensor] | None] = {}
        self.keeps_outputs, self.replayable = True, loss == REGRESSION

    def target(self, batch: Batch, output: Tensor) -> Tensor | None:
        examples, labels = len(output), batch.labels
        if self._loss == REGRESSION:
            if labels is not None and labels.numel() == output.numel():
                batch = batch._replace(labels=labels.reshape(output.shape))
            return Gaussian().target(batch, output)
        where, classes = f"batch {batch.number}", output.numel() // examples
        labels = _losses.class_labels(labels, examples, classes, where)
        self.labels[batch.number] = labels.to(output.device, copy=True)
        if self.keeps_outputs:
            self.outputs[batch.number] = self.store.keep(output)
        return None

    def pull(self, block: Block) -> Tensor:
        """The target whose mean square has the cross-entropy's slope, at its greatest curvature."""
        assert block.batch is not None
        logits = block.jacobian.output.reshape(1, len(block.jacobian.output), -1)
        return -2 * _losses.likelihood_residual(logits, self.labels[block.batch.number]).flatten()
