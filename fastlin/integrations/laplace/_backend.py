"""laplace-torch's default curvature backend, with fastlin's Jacobians."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import torch
from laplace.curvature import CurvlinopsGGN
from torch import Tensor

from ..._data import one_argument
from ..._jacobian import Jacobian, vector_groups
from ..._planner import Linearizer
from ..._runtime.errors import FastlinError, warn
from ..._runtime.memory import require_free, zeros

R = TypeVar("R")
#: Planning for this many vectors separates the examples wherever that is possible. Otherwise each
#: row takes a sweep of the whole batch.
_VECTORS = 1 << 16
#: Up to this many rows, one product of them is quicker than many products with their factors.
_FEW_ROWS = 64
_REMEDY = 'Use smaller batches or fewer parameters, or hessian_structure="fastlin"'
#: Multiplies a matrix with a row for each output by the loss's Hessian W.
_Weighted = Callable[[Tensor], Tensor]


class FastlinGGN(CurvlinopsGGN):
    """A curvature backend to pass to laplace-torch as `backend=`.

    On a model in eval mode, its results match the default backend's. fastlin computes the
    Jacobians, the gradients, and the full and diagonal Gauss-Newton matrices. laplace-torch's own
    code still computes Kronecker factors, the last layer's Jacobians and the full sampled Fisher.
    """

    @cached_property
    def _linearizer(self) -> Linearizer:
        return Linearizer(self.model, self.params)

    def explain(self) -> str:
        """Return text that says which schedules and kernels ran, and why."""
        return self._linearizer.explain()

    def _at(self, x: Any, use: Callable[[Jacobian], R]) -> R:
        return self._linearizer.at(one_argument(x), use, _VECTORS, 1)

    def _cast(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        """fastlin gives float32 for a model in bfloat16."""
        return first.to(self.params[0].dtype), second.to(self.params[0].dtype)

    def _chosen(self, values: Tensor) -> Tensor:
        return values if self.subnetwork_indices is None else values[..., self.subnetwork_indices]

    def jacobians(self, x: Any, enable_backprop: bool = False) -> tuple[Tensor, Tensor]:
        """Return the Jacobians, of shape (B, ..., C, P), and the output, of shape (B, ..., C)."""
        if enable_backprop:
            warn(
                "enable_backprop=True needs Jacobians that can be differentiated, so "
                "laplace-torch's own slower ones run."
            )
            return super().jacobians(x, enable_backprop=True)
        rows, output = self._at(x, lambda jacobian: (jacobian.dense(_REMEDY), jacobian.output))
        return self._cast(self._chosen(rows).view(*output.shape, -1), output)

    def selected_output_jacobians(
        self, x: Any, outputs: Tensor, enable_backprop: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return the Jacobians of K chosen outputs, of shape (B, K, P), and the whole output.

        `outputs` holds each example's chosen indices, and has shape (B, K) or (B,).
        """
        jacobians, output = self.jacobians(x, enable_backprop)
        if outputs.ndim not in (1, 2) or len(outputs) != len(output):
            raise FastlinError(
                f"The outputs to select have shape {tuple(outputs.shape)}. Give one, or one row of "
                f"them, for each of the {len(output)} inputs."
            )
        examples = torch.arange(len(output), device=output.device)[:, None]
        return jacobians[examples, outputs.reshape(len(output), -1).to(examples)], output

    def gradients(self, x: Any, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss's gradient for each example and position, and the summed loss.

        The gradients have a row for each example and position, and P columns.
        """
        jacobians, output = self.jacobians(x)
        slopes, loss = torch.func.grad_and_value(self._loss)(output, y)
        return (slopes.unsqueeze(-2) @ jacobians).flatten(0, -2), loss

    def _curvature(
        self, x: Any, y: Tensor, form: Callable[[Jacobian, _Weighted], Tensor]
    ) -> tuple[Tensor, Tensor]:
        def use(jacobian: Jacobian) -> tuple[Tensor, Tensor]:
            loss = self.factor * self._loss(output := jacobian.output, y)
            if (hessian := self._get_functional_hessian(output, y)) is None:
                return loss, form(jacobian, lambda rows: rows)
            shape = *output.shape, -1
            return loss, form(jacobian, lambda rows: (hessian @ rows.reshape(shape)).view_as(rows))

        return self._cast(*self._at(x, use))

    def full(self, x: Any, y: Tensor, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Return the summed loss, and the Gauss-Newton matrix, of shape (P, P)."""
        if self.stochastic:
            return super().full(x, y, **kwargs)
        return self._curvature(x, y, self._full)

    def _full(self, J: Jacobian, weighted: _Weighted) -> Tensor:
        what, like = "The full Gauss-Newton matrix", J.output
        if self.subnetwork_indices is not None or J.n_rows <= _FEW_ROWS:
            part = self._chosen(J.dense(_REMEDY))
            require_free(part.shape[1] ** 2 * like.itemsize, like.device, what, _REMEDY)
            return part.T @ weighted(part)
        total = zeros((J.n_params, J.n_params), like.dtype, like.device, what, _REMEDY)
        rows = weighted(J.dense(_REMEDY))
        for group in vector_groups(len(total)):  # a factored layer costs 1 / C of its rows' product
            J.add_vjp_(total[group], rows[:, group].T.contiguous())
        return total

    def diag(self, x: Any, y: Tensor, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Return the summed loss, and the Gauss-Newton matrix's diagonal, of shape (P,)."""
        if self.stochastic or self.last_layer:
            return super().diag(x, y, **kwargs)
        return self._curvature(x, y, lambda J, W: self._chosen(J.ggn_diagonal(W, _REMEDY)))
