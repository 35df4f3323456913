"""A loss's Hessian with respect to one batch's outputs: the W of the Gauss-Newton matrix J'W J."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._data import Batch
from .._runtime.backward import pulled_back
from .._runtime.errors import FastlinError


class OutputHessian:
    """W for one batch; here, the identity."""

    #: How much the batch counts for in a mean over the data.
    share: float = 1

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


class Diagonal(OutputHessian):
    """W as a number for each output, or one for them all."""

    def __init__(self, entries: Tensor | float) -> None:
        self._entries = entries

    def times(self, vectors: Tensor) -> Tensor:
        return vectors * self._entries


class Softmax(OutputHessian):
    """W as s (diag(p) - p p') for each example and position, with classes on the second axis."""

    def __init__(self, probs: Tensor, scales: Tensor) -> None:
        self._probs, self._scaled = probs, probs * scales

    def times(self, vectors: Tensor) -> Tensor:
        return (vectors - (vectors * self._probs).sum(2, True)).mul_(self._scaled)


class LossHessian(OutputHessian):
    """W of any loss, by autograd. No C x C matrix is formed."""

    def __init__(self, value: Tensor, output: Tensor) -> None:
        self._output = output
        (self._gradient,) = torch.autograd.grad(value, output, create_graph=True)

    def times(self, vectors: Tensor) -> Tensor:
        if not self._gradient.requires_grad:  # a loss that is linear in the output
            return torch.zeros_like(vectors)
        if len(vectors) == 1:
            (product,) = pulled_back([self._gradient], [self._output], [vectors[0]])
            return torch.zeros_like(vectors) if product is None else product[None]
        return torch.autograd.grad(
            self._gradient, self._output, vectors, retain_graph=True, is_grads_batched=True
        )[0]


def _closed_form(loss: Any, output: Tensor, labels: Tensor, share: int) -> OutputHessian | None:
    """W of `share` times one of torch's usual losses, unless it has weights or has been altered."""
    kind, averages = type(loss), loss.reduction == "mean"
    if kind not in (nn.MSELoss, nn.CrossEntropyLoss) or "forward" in vars(loss):
        return None
    if loss._forward_hooks or loss._forward_pre_hooks:
        return None
    if kind is nn.MSELoss:
        factor = 2 * share / (output.numel() if averages else 1)
        return Diagonal(factor) if labels.shape == output.shape else None
    if loss.weight is not None or labels.is_floating_point() or output.ndim < 2:
        return None
    counts = (labels != loss.ignore_index).unsqueeze(1).to(output)
    return Softmax(output.softmax(1), counts * (share / counts.sum() if averages else share))


def _is_torchs(loss: Any) -> bool:
    """Whether the loss has the `forward` of one of torch's, so that its mean is known."""
    return getattr(getattr(loss, "forward", None), "__module__", None) == nn.MSELoss.__module__


def _class_weight(loss: Any, labels: Tensor) -> float:
    """What a mean over class labels is divided by: the total weight of those that count."""
    counted = labels[labels != loss.ignore_index]
    return len(counted) if loss.weight is None else float(loss.weight[counted.long()].sum())


class Loss:
    """Any loss module. Its Hessian need have no root, so it serves products and never a solver."""

    def __init__(
        self, loss: Any, size: Callable[[Any], int] | None = None, *, pooled: bool = False
    ) -> None:
        """A batch's mean counts for its examples, which `size` finds in the model's one argument.

        If `pooled`, the mean of one of torch's losses is the one that a single batch would give.
        """
        reduction = getattr(loss, "reduction", None)
        if not callable(loss) or reduction not in ("sum", "mean"):
            raise FastlinError(
                "The loss must be a module whose `reduction` is 'sum' or 'mean', such as "
                f"torch.nn.CrossEntropyLoss(), and not {loss!r} with reduction {reduction!r}."
            )
        self._loss, self._size, self.averages = loss, size, reduction == "mean"
        self._pooled = pooled and self.averages and _is_torchs(loss)

    def hessian(self, batch: Batch, output: Tensor) -> OutputHessian:
        loss, share, labels = self._loss, 1, labels_of(batch, output)
        takes_classes = isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss)
        if by_class := self._pooled and takes_classes and not labels.is_floating_point():
            loss = copy.copy(loss)
            loss.reduction = "sum"  # a batch in which no label counts has no mean
        elif self._pooled:
            share = output.numel()
        elif self.averages:
            inputs = batch.inputs
            share = self._size(*inputs.args) if self._size else inputs.examples() or len(output)
        with torch.enable_grad():
            leaf = output.detach().requires_grad_()
            try:
                value = loss(leaf, labels)
            except (RuntimeError, ValueError, IndexError) as error:
                raise FastlinError(
                    f"The loss failed on batch {batch.number}, with an output of shape "
                    f"{tuple(output.shape)} and labels of shape {tuple(labels.shape)}: {error}. "
                    "Check that the labels suit the loss."
                ) from error
            check_loss(value, batch)
            found = _closed_form(loss, output.detach(), labels, share)
            found = found or LossHessian(share * value, leaf)
        found.share = _class_weight(loss, labels) if by_class else share
        return found
