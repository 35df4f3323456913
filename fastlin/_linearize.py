"""The Jacobian of a model at one batch, for other libraries to build on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from . import _kernels as kernels
from . import _memory
from ._data import Batch, as_inputs, prefetched
from ._errors import FastlinError
from ._jacobian import Jacobian, Linearizer
from ._model import Params, Subject, choose, detached

#: The schedule is chosen before the number of vectors is known, as if there would be this many.
_TYPICAL_VECTORS = 10


class Linearization:
    """A model's Jacobian J at one batch, as an operator. `linearize` makes it.

    J has a row for each entry of `output`, in row-major order, and P columns: the chosen parameters
    in `named_parameters()` order, each row-major, tied ones once. Results do not require grad.

    Attributes:
        output: The model's output, of shape (N, ...).
        shape: The numbers of rows and columns.
    """

    def __init__(self, jacobian: Jacobian, linearizer: Linearizer) -> None:
        self.output, self.shape = jacobian.output.clone(), (jacobian.height, jacobian.width)
        self._jacobian, self._linearizer = jacobian, linearizer
        self._versions = self._present_versions()

    def __repr__(self) -> str:
        return f"Linearization({self.shape[0]:,} x {self.shape[1]:,})"

    def jvp(self, V: Tensor) -> Tensor:
        """J v for each row v of `V` (T, P): shape (T, N, ...)."""
        with self._working():
            products = self._jacobian.jvp(self._operand(V, self.shape[1:]))
        return products.view(len(V), *self.output.shape)

    def vjp(self, U: Tensor) -> Tensor:
        """J'u for each u in `U` (T, N, ...): shape (T, P)."""
        with self._working():
            return self._transposed(self._operand(U, self.output.shape).view(len(U), -1))

    def jtj(self, V: Tensor, *, weights: Tensor | None = None) -> Tensor:
        """J'W J v for each row v of `V` (T, P): shape (T, P).

        With a loss's Hessian in the outputs as W, this is the Gauss-Newton product.

        Args:
            V: The vectors.
            weights: W, the identity if left out. For an output of shape (N, ..., C), it is a number
                for each example (N,), a number for each entry (N, ..., C), or a matrix for each
                example and position (N, ..., C, C).
        """
        with self._working():
            products = self._jacobian.jvp(self._operand(V, self.shape[1:]))
            if weights is not None:
                weighted = self._weighted(products.view(len(V), *self.output.shape), weights)
                products = weighted.reshape(len(V), -1).contiguous()
            return self._transposed(products)

    def gram(self) -> Tensor:
        """J J', the empirical tangent kernel, with a row and a column for each row of J."""
        self._require(self.shape[0] ** 2, "The Gram matrix", "Use fewer inputs")
        with self._working():
            return self._jacobian.gram()

    def explain(self) -> str:
        """Which schedule and kernels ran, and why."""
        return self._linearizer.notes.text(self.output.device)

    def _present_versions(self) -> list[tuple[int, int]]:
        model = self._linearizer.subject.model
        dense = (t for t in (*model.parameters(), *model.buffers()) if t.layout == torch.strided)
        return [(tensor.data_ptr(), tensor._version) for tensor in dense]

    @contextmanager
    def _working(self) -> Iterator[None]:
        if self._present_versions() != self._versions:
            raise FastlinError(
                "The model's weights or buffers have changed since linearize was called. "
                "Call it again."
            )
        # A checkpointed graph runs parts of the model again, and must find it as it was.
        reruns = any(term.holds_graph for _, term in self._jacobian.terms)
        context = self._linearizer.borrowed() if reruns else detached(self.output.device)
        with context, kernels.logged(self._linearizer.notes.kernels):
            yield

    def _require(self, entries: int, what: str, remedy: str) -> None:
        _memory.require_free(entries * self.output.element_size(), self.output.device, what, remedy)

    def _operand(self, given: Any, each: tuple[int, ...]) -> Tensor:
        if not isinstance(given, Tensor) or given.shape[1:] != each or not len(given):
            raise FastlinError(
                f"Expected a tensor of shape (T, {', '.join(map(str, each))}), and got "
                f"{_described(given)}. For one vector v, pass v[None]."
            )
        return given.detach().to(self.output, copy=given.is_inference()).contiguous()

    def _weighted(self, products: Tensor, weights: Any) -> Tensor:
        shape = tuple(self.output.shape)
        per_example, per_entry, matrices = shape[:1], shape, (*shape, shape[-1])
        if not isinstance(weights, Tensor) or weights.shape not in (shape[:1], shape, matrices):
            raise FastlinError(
                f"weights must be a tensor of shape {per_example}, {per_entry} or {matrices}, for "
                f"each example, entry or vector of outputs, and not {_described(weights)}."
            )
        weights = weights.detach().to(self.output)
        if weights.shape == matrices:
            return (weights @ products.movedim(0, -1)).movedim(-1, 0)
        return products * weights.view(*weights.shape, *[1] * (len(shape) - weights.ndim))

    def _transposed(self, coefficients: Tensor) -> Tensor:
        shape = len(coefficients), self.shape[1]
        self._require(shape[0] * shape[1], "The result", "Pass fewer vectors at a time")
        total = _memory.allocate(shape, self.output.dtype, self.output.device, zero=True)
        self._jacobian.accumulate(total, coefficients)
        return total


def _described(value: object) -> str:
    if isinstance(value, Tensor):
        return f"shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"


def linearize(
    model: nn.Module,
    inputs: Any,
    params: Params = "all",
    *,
    dtype: torch.dtype | None = None,
    memory: float | str | None = None,
) -> Linearization:
    """The Jacobian of `model`, in eval mode, at one batch. It has been checked against autograd.

    Args:
        model: The network, which is left as it was found.
        inputs: A tensor or an array, a tuple of several, or a mapping that is passed as keywords.
        params: As for `fit`.
        dtype: As for `fit`.
        memory: As for `fit`.
    """
    subject = Subject(model, dtype)
    room = _memory.budget(memory, subject.device)
    linearizer = Linearizer(subject, choose(model, params), _TYPICAL_VECTORS, room)
    batch = next(prefetched([Batch(as_inputs(inputs), None)], subject.device))
    if batch.inputs.is_empty():
        raise FastlinError("The inputs are empty. Pass at least one example.")
    with kernels.logged(linearizer.notes.kernels):
        jacobian = linearizer.run(lambda: linearizer(batch, products=2))
    with detached(subject.device):
        return Linearization(jacobian, linearizer)
