"""Entrywise functions of one operand, and softmax."""

from typing import Any

import torch
from torch import Tensor

from ... import _kernels as kernels
from ..tracking import tracked
from .base import Call, Unary, rule


@rule(
    *("LeakyRelu0", "LeakyRelu1", "Elu0", "Elu1", "Celu0", "Celu1", "Gelu0", "Silu0"),
    *("Mish0", "Tanh0", "Sigmoid0", "LogSigmoid0", "Softplus0", "Threshold0", "Threshold1"),
    *("Hardtanh0", "Hardsigmoid0", "Hardswish0", "Clamp1", "ClampMin0", "ClampMax0", "Abs0"),
    *("Pow0", "Sqrt0", "Rsqrt0", "Reciprocal0", "Exp0", "Log0", "Log1P0", "Erf0", "Sin0", "Cos0"),
)
class Entrywise(Unary):
    """An entrywise function. Its slope is the node's backward of ones, so kinks follow torch."""

    def read(self, call: Call) -> None:
        self.node, self.device, self.node_dtype = call.node, call.device, call.out_dtypes[0]

    @tracked
    def _slope(self) -> Tensor:
        ones = torch.ones((), dtype=self.node_dtype, device=self.device).expand(self.shape)
        slope: Tensor = self.node(ones)
        return slope

    def slope(self, beside: Tensor | None = None) -> Tensor:
        return self.derived("slope", self._slope, beside)

    def __getstate__(self) -> dict[str, Any]:
        """A stored rule keeps the slope in place of the graph."""
        return {**vars(self), "node": None, "_kept": {"slope": self.slope()}}

    def forward(self, t: Tensor) -> Tensor:
        return kernels.activation_product(t, self.slope(t))

    def backward(self, g: Tensor) -> Tensor:
        return self.forward(g)


@rule("Relu0")
class Relu(Entrywise):
    """A single sweep gates by the result itself, which spares it the pass that writes the slope."""

    def read(self, call: Call) -> None:
        super().read(call)
        self.result = call.saved("result")

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"result": None}

    def forward(self, t: Tensor) -> Tensor:
        if self._kept is not None:
            return super().forward(t)
        gate = self.derived("result", self.result.detach, t)
        gated: Tensor = torch.ops.aten.threshold_backward.default(t, gate, 0)
        return gated


@rule("Softmax0", "SafeSoftmax0")
class Softmax(Unary):
    log = False

    def read(self, call: Call) -> None:
        self.axis, self.result = call.axis("dim", len(self.shape)), call.saved("result")

    def _product(self, t: Tensor, transposed: bool) -> Tensor:
        probs = self.derived("probs", self.result.exp if self.log else self.result.detach)
        t, probs = t.movedim(self.axis, -1), probs.movedim(self.axis - 1, -1)
        return kernels.softmax_product(t, probs, self.log, transposed).movedim(-1, self.axis)

    def forward(self, t: Tensor) -> Tensor:
        return self._product(t, False)

    def backward(self, g: Tensor) -> Tensor:
        return self._product(g, True)


@rule("LogSoftmax0")
class LogSoftmax(Softmax):
    log = True
