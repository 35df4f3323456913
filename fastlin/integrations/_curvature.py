"""A loss's Hessian with respect to one batch's outputs: the W of the Gauss-Newton matrix J'W J."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._data import Batch
from .._errors import FastlinError


class Curvature:
    """The identity. Vectors are (T, *output.shape)."""

    #: How much the batch counts for in a mean over the data.
    share = 1

    def times(self, vectors: Tensor) -> Tensor:
        return vectors


#: Gives the curvature of a batch from the batch and the model's output.
Weighting = Callable[[Batch, Tensor], Curvature]


def unweighted(batch: Batch, output: Tensor) -> Curvature:
    return Curvature()


def labels_of(batch: Batch, output: Tensor) -> Tensor:
    """A copy, since a loader may fill the same memory again."""
    if batch.labels is None:
        raise FastlinError(
            f"The loss needs labels, and batch {batch.number} has none. Pass batches (x, y)."
        )
    dtype = output.dtype if batch.labels.is_floating_point() else batch.labels.dtype
    return batch.labels.detach().to(output.device, dtype, copy=True)


def check_loss(value: Tensor, batch: Batch) -> None:
    if not value.isfinite():
        raise FastlinError(
            f"The loss is NaN or infinite on batch {batch.number}. Check that batch's labels."
        )


class _Differentiated(Curvature):
    def __init__(self, loss: Any, batch: Batch, output: Tensor, share: int) -> None:
        self.share, labels = share, labels_of(batch, output)
        with torch.enable_grad():
            self._output = output.detach().requires_grad_()
            try:
                value = loss(self._output, labels)
            except (RuntimeError, ValueError, IndexError) as error:
                raise FastlinError(
                    f"The loss failed on batch {batch.number}, with an output of shape "
                    f"{tuple(output.shape)} and labels of shape {tuple(labels.shape)}: {error}. "
                    "Check that the labels suit the loss."
                ) from error
            check_loss(value, batch)
            (self._gradient,) = torch.autograd.grad(share * value, self._output, create_graph=True)

    def times(self, vectors: Tensor) -> Tensor:
        if not self._gradient.requires_grad:  # a loss that is linear in the output
            return torch.zeros_like(vectors)
        return torch.autograd.grad(
            self._gradient, self._output, vectors, retain_graph=True, is_grads_batched=True
        )[0]


class Loss:
    """The `Weighting` of any loss module, by autograd. No C x C matrix is formed."""

    def __init__(self, loss: Any, size: Callable[[Any], int] | None = None) -> None:
        """`size` gives the number of examples in the model's one argument."""
        reduction = getattr(loss, "reduction", None)
        if not callable(loss) or reduction not in ("sum", "mean"):
            raise FastlinError(
                "The loss must be a module whose `reduction` is 'sum' or 'mean', such as "
                f"torch.nn.CrossEntropyLoss(), and not {loss!r} with reduction {reduction!r}."
            )
        self._loss, self._size, self.averages = loss, size, reduction == "mean"

    def __call__(self, batch: Batch, output: Tensor) -> Curvature:
        share = 1
        if self.averages:
            inputs = batch.inputs
            share = self._size(*inputs.args) if self._size else inputs.examples() or len(output)
        return _Differentiated(self._loss, batch, output, share)
