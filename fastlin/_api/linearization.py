"""The Jacobian of a model at one batch, for other libraries to build on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._data import as_inputs
from .._jacobian import Jacobian
from .._likelihood import Matrices
from .._model import Params, Watch, detached, locked
from .._model.parallel import unwrapped
from .._operators.products import multiplying
from .._planner import Linearizer
from .._runtime.errors import FastlinError
from .._runtime.memory import require_free, zeros

#: The schedule is chosen before the number of vectors is known, as if there would be this many.
_TYPICAL_VECTORS = 10


class Linearization:
    """A model's Jacobian J at one batch, as returned by `linearize`.

    J has a row for each entry of `output`, in row-major order. Its P columns are the chosen
    parameters, in `named_parameters()` order, each flattened in row-major order. Tied parameters
    appear once. A complex entry takes two columns, as in `torch.view_as_real`. Below, J' is the
    transpose of J, and T is the number of vectors. Results do not require grad.

    Using a linearisation after the model's weights have changed is an error. As in `predict`, an
    edit through `.data` to a tensor of over 1,024 entries is noticed only if it changes one of 64
    sampled entries.

    Attributes:
        output: The model's output, of shape (N, ...).
        shape: The numbers of rows and columns of J.
    """

    def __init__(self, jacobian: Jacobian, linearizer: Linearizer) -> None:
        self.output, self.shape = jacobian.output.clone(), (jacobian.n_rows, jacobian.n_params)
        self._jacobian, self._linearizer = jacobian, linearizer
        self._versions, self._watch = linearizer.adapter.versions(), Watch(suspects=False)
        self._watch.remember(linearizer.adapter.model)

    def __repr__(self) -> str:
        return f"Linearization({self.shape[0]:,} x {self.shape[1]:,})"

    def jvp(self, V: Tensor) -> Tensor:
        """Return J v for each row v of `V` (T, P), as a tensor of shape (T, N, ...)."""
        with self._working():
            products = self._jacobian.jvp(self._operand(V, self.shape[1:]))
        return products.view(len(V), *self.output.shape)

    def vjp(self, U: Tensor) -> Tensor:
        """Return J'u for each u in `U` (T, N, ...), as a tensor of shape (T, P)."""
        with self._working():
            return self._transposed(self._operand(U, self.output.shape).view(len(U), -1))

    def jtj(self, V: Tensor, *, weights: Tensor | None = None) -> Tensor:
        """Return J'W J v for each row v of `V`, as a tensor of shape (T, P).

        If W is a loss's Hessian with respect to the outputs, this is the Gauss-Newton product.

        Args:
            V: The vectors, of shape (T, P).
            weights: The matrix W, by default the identity. For an output of shape (N, ..., C), pass
                a number for each example (N,), a number for each entry (N, ..., C), or a matrix for
                each example and position (N, ..., C, C).
        """
        with self._working():
            products = self._jacobian.jvp(self._operand(V, self.shape[1:]))
            if weights is not None:
                weighted = self._weighted(products.view(len(V), *self.output.shape), weights)
                products = weighted.reshape(len(V), -1).contiguous()
            return self._transposed(products)

    def gram(self) -> Tensor:
        """Return the empirical tangent kernel J J', with a row and a column for each row of J."""
        needed = self.shape[0] * self.output.nbytes
        require_free(needed, self.output.device, "The Gram matrix", "Use fewer inputs")
        with self._working():
            return self._jacobian.gram()

    def explain(self) -> str:
        """Return text that says which schedule and kernels ran, and why."""
        return self._linearizer.explain()

    @contextmanager
    def _working(self) -> Iterator[None]:
        linearizer = self._linearizer
        with locked(linearizer.model):
            adapter = linearizer.adapter
            if adapter.versions() != self._versions or not self._watch.unchanged(adapter.model):
                raise FastlinError(
                    "The model's weights or buffers have changed since linearize was called. "
                    "Call it again."
                )
            with multiplying(linearizer, self._jacobian.holds_graph):
                yield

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
            return Matrices(weights).times(products)
        return products * weights.view(*weights.shape, *[1] * (len(shape) - weights.ndim))

    def _transposed(self, coefficients: Tensor) -> Tensor:
        shape = len(coefficients), self.shape[1]
        like, remedy = self.output, "Pass fewer vectors at a time"
        total = zeros(shape, like.dtype, like.device, "The result", remedy)
        self._jacobian.add_vjp_(total, coefficients)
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
    """Return the Jacobian of `model` at one batch, as a `Linearization`.

    The Jacobian is checked against autograd before it is returned.

    Args:
        model: The network. It runs in eval mode, and is left as it was found.
        inputs: One batch's inputs, in any form that `fit` takes. A tuple is passed to the model as
            several arguments, and a mapping as keywords.
        params: The parameters to differentiate with respect to, in any form that `fit` takes.
        dtype: The dtype to compute in, as for `fit`. The default is the model's dtype.
        memory: The memory limit, as for `fit`. The default is three quarters of the free memory.
    """
    with locked(model := unwrapped(model)):
        linearizer = Linearizer(model, params, dtype, memory)
        jacobian = linearizer.at(as_inputs(inputs), lambda jacobian: jacobian, _TYPICAL_VECTORS, 2)
        with detached(jacobian.output.device):
            return Linearization(jacobian, linearizer)
