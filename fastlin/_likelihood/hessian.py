"""A loss's Hessian with respect to one batch's outputs: the W of the Gauss-Newton matrix J'W J."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._data import Batch
from .._runtime.errors import FastlinError


class OutputHessian:
    """W for one batch; here, the identity."""

    #: How much the batch counts for in a mean over the data.
    share = 1

    def times(self, vectors: Tensor) -> Tensor:
        """W times each of `vectors` (T, *output.shape)."""
        return vectors


class Matrices(OutputHessian):
    """W as a matrix for each example and position, (..., C, C), for an output (..., C)."""

    def __init__(self, matrices: Tensor) -> None:
        self.matrices = matrices

    def times(self, vectors: Tensor) -> Tensor:
        return (self.matrices @ vectors.movedim(0, -1)).movedim(-1, 0)

    def sqrt_times(self, vectors: Tensor) -> Tensor:
        """Multiply `vectors` by the symmetric square root of W, which may be singular."""
        values, basis = torch.linalg.eigh(self.matrices)
        return Matrices(basis * values.clamp_min(0).sqrt().unsqueeze(-2) @ basis.mT).times(vectors)


def labels_of(batch: Batch, output: Tensor) -> Tensor:
    """A copy of the batch's labels, on the output's device and, if real, in its dtype."""
    labels = batch.required_labels("The loss").detach()
    if batch.masked is not None:
        raise FastlinError(
            f"Batch {batch.number} has masked labels, which a loss cannot take. Leave them out."
        )
    dtype = output.dtype if labels.is_floating_point() else labels.dtype
    return labels.to(output.device, dtype, copy=True)


def check_loss(value: Tensor, batch: Batch) -> None:
    if not value.isfinite():
        raise FastlinError(
            f"The loss is NaN or infinite on batch {batch.number}. Check that batch's labels."
        )


class LossHessian(OutputHessian):
    """W of `share` times any loss, by autograd. No C x C matrix is formed."""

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
    """Any loss module. Its Hessian need have no root, so it serves products and never a solver."""

    def __init__(self, loss: Any, size: Callable[[Any], int] | None = None) -> None:
        """`size` gives the number of examples in the model's one argument."""
        reduction = getattr(loss, "reduction", None)
        if not callable(loss) or reduction not in ("sum", "mean"):
            raise FastlinError(
                "The loss must be a module whose `reduction` is 'sum' or 'mean', such as "
                f"torch.nn.CrossEntropyLoss(), and not {loss!r} with reduction {reduction!r}."
            )
        self._loss, self._size, self.averages = loss, size, reduction == "mean"

    def hessian(self, batch: Batch, output: Tensor) -> OutputHessian:
        share = 1
        if self.averages:
            inputs = batch.inputs
            share = self._size(*inputs.args) if self._size else inputs.examples() or len(output)
        return LossHessian(self._loss, batch, output, share)
