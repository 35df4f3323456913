"""Steps of a backward pass that the model took itself, as a force field does of its energy."""

import torch
from torch import Tensor

from ..layout import Layout
from .arithmetic import Weighted
from .base import Call, NoRule, Unary, rule
from .generic import Generic
from .shape import Slice

#: The slots of those operands in a layer norm's backward step.
_WEIGHT, _BIAS = 4, 5


@rule(
    *("SoftplusBackward0", "ThresholdBackward0", "TanhBackward0", "SigmoidBackward0"),
    *("GeluBackward0", "EluBackward0", "LeakyReluBackward0", "HardtanhBackward0"),
)
class ActivationGradient(Weighted):
    """A cotangent times an activation's slope. It is entrywise in both operands."""

    def read(self, call: Call) -> None:
        if any(shape not in (None, self.shape) for shape in self.in_shapes):
            raise NoRule
        ones = torch.ones((), dtype=call.out_dtypes[0], device=call.device).expand(self.shape)
        with torch.no_grad():
            slopes = call.node(ones)
        self.multipliers = [0.0 if slope is None else slope for slope in slopes]


@rule("PreluKernelBackward0")
class PreluGradient(Weighted):
    """A cotangent times a slope that is itself a weight."""

    def read(self, call: Call) -> None:
        below, given = call.saved("self") <= 0, call.saved("grad_output")
        self.multipliers = call.saved("weight").where(below, 1), 0.0, given.where(below, 0)


@rule("SliceBackward0", "SelectBackward0")
class SliceGradient(Unary):
    """A cotangent in its place among zeros: the transpose of a slice."""

    def read(self, call: Call) -> None:
        self.slice = Slice(call._replace(in_shapes=[self.shape], out_shapes=[self.in_shape()]))
        self.routes = True  # its place may come from the data

    def forward(self, t: Tensor) -> Tensor:
        return self.slice.backward(t)

    def backward(self, g: Tensor) -> Tensor:
        return self.slice.forward(g)


@rule("NativeLayerNormBackward0")
class LayerNormGradient(Generic):
    """Autograd differentiates it, but would take the whole batch for each row of the weight."""

    def read(self, call: Call) -> None:
        if call.used != [0]:
            raise NoRule
        super().read(call)
        self._saved = [call.saved(name) for name in ("grad_out", "input", "mean", "rstd")]
        self._axes = tuple(range(-len(call.saved("normalized_shape")), 0))

    def by_example(self, slot: int, g: Tensor, layout: Layout, examples: int) -> Tensor | None:
        if slot not in (_WEIGHT, _BIAS) or layout.axis >= len(self.shape) - len(self._axes):
            return None
        if slot == _BIAS:
            return g.new_zeros(examples * len(g), *self.in_shape(slot))
        given, x, mean, rstd = (t.to(g.dtype) for t in self._saved)
        unit = (x - mean) * rstd
        moved = g - g.mean(self._axes, True) - unit * (g * unit).mean(self._axes, True)
        shares = layout.split(moved.mul_(given * rstd), examples)
        return shares.flatten(2, self._axes[0] - 1).sum(2).transpose(0, 1).flatten(0, 1)
