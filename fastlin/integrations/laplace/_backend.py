"""laplace-torch's default curvature backend, with fastlin's Jacobians."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import torch
from laplace.curvature import CurvlinopsGGN
from torch import Tensor

from ..._errors import FastlinError, warn
from ..._jacobian import Jacobian
from .._engine import Engine, one_argument
from . import _dense

R = TypeVar("R")


class FastlinGGN(CurvlinopsGGN):
    """Pass it as `backend=`. The results are those of the default, with the model in eval mode.

    fastlin computes Jacobians, gradients, and the full and diagonal Gauss-Newton matrices. The rest
    is inherited: Kronecker factors, the last layer's Jacobians and the full sampled Fisher.
    """

    @cached_property
    def _engine(self) -> Engine:
        return Engine(self.model, self.params)

    def explain(self) -> str:
        """Which schedules and kernels ran, and why."""
        return self._engine.explain()

    def _at(self, x: Any, use: Callable[[Jacobian], R]) -> R:
        return self._engine.at(one_argument(x), use, _dense.VECTORS)

    def _cast(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        """fastlin gives float32 for a model in bfloat16."""
        return first.to(self.params[0].dtype), second.to(self.params[0].dtype)

    def _chosen(self, values: Tensor) -> Tensor:
        return values if self.subnetwork_indices is None else values[..., self.subnetwork_indices]

    def jacobians(self, x: Any, enable_backprop: bool = False) -> tuple[Tensor, Tensor]:
        """The Jacobians (B, ..., C, P) and the output (B, ..., C)."""
        if enable_backprop:
            warn(
                "enable_backprop=True needs Jacobians that can be differentiated, so "
                "laplace-torch's own slower ones run."
            )
            return super().jacobians(x, enable_backprop=True)
        rows, output = self._at(x, lambda jacobian: (_dense.rows(jacobian), jacobian.output))
        return self._cast(self._chosen(rows).view(*output.shape, -1), output)

    def selected_output_jacobians(
        self, x: Any, outputs: Tensor, enable_backprop: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The Jacobians (B, K, P) of the outputs numbered (B, K) or (B,), and the whole output."""
        jacobians, output = self.jacobians(x, enable_backprop)
        if outputs.ndim not in (1, 2) or len(outputs) != len(output):
            raise FastlinError(
                f"The outputs to select have shape {tuple(outputs.shape)}. Give one, or one row of "
                f"them, for each of the {len(output)} inputs."
            )
        examples = torch.arange(len(output), device=output.device)[:, None]
        return jacobians[examples, outputs.reshape(len(output), -1).to(examples)], output

    def gradients(self, x: Any, y: Tensor) -> tuple[Tensor, Tensor]:
        """The loss's gradient for each example and position, (B ..., P), and the summed loss."""
        jacobians, output = self.jacobians(x)
        slopes, loss = torch.func.grad_and_value(self._loss)(output, y)
        return (slopes.unsqueeze(-2) @ jacobians).flatten(0, -2), loss

    def _curvature(
        self, x: Any, y: Tensor, form: Callable[[Jacobian, Tensor | None], Tensor]
    ) -> tuple[Tensor, Tensor]:
        def use(jacobian: Jacobian) -> tuple[Tensor, Tensor]:
            loss = self.factor * self._loss(jacobian.output, y)
            return loss, form(jacobian, self._get_functional_hessian(jacobian.output, y))

        return self._cast(*self._at(x, use))

    def full(self, x: Any, y: Tensor, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """The summed loss, and the Gauss-Newton matrix (P, P)."""
        if self.stochastic:
            return super().full(x, y, **kwargs)
        chosen = self.subnetwork_indices
        return self._curvature(x, y, lambda J, hessian: _dense.gauss_newton(J, hessian, chosen))

    def diag(self, x: Any, y: Tensor, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """The summed loss, and the diagonal of the Gauss-Newton matrix (P,)."""
        if self.stochastic or self.last_layer:
            return super().diag(x, y, **kwargs)
        return self._curvature(x, y, lambda J, hessian: self._chosen(_dense.diagonal(J, hessian)))
