"""Two-dimensional pooling. Torch pools in one dimension through the same steps."""

from torch import Tensor

from ... import _kernels as kernels
from .activation import Entrywise
from .base import Call, NoRule, Unary, rule, size


@rule("MaxPool2DWithIndices0", "AdaptiveMaxPool2D0")
class MaxPool(Unary):
    def read(self, call: Call) -> None:
        self.winners = call.saved("result1").reshape(-1, self.shape[-3], size(self.shape[-2:]))

    def _planes(self, t: Tensor) -> Tensor:
        return t.reshape(len(t), *self.winners.shape[:2], -1)

    def forward(self, t: Tensor) -> Tensor:
        return kernels.max_pool_jvp(self._planes(t), self.winners).reshape(len(t), *self.shape)

    def backward(self, g: Tensor) -> Tensor:
        spread = kernels.max_pool_vjp(self._planes(g), self.winners, size(self.in_shape()[-2:]))
        return spread.reshape(len(g), *self.in_shape())


class GatedMaxPool(MaxPool):
    """An entrywise function and then the pool, which reads its slope only at the winners."""

    def __init__(self, gate: Entrywise, pool: MaxPool) -> None:
        vars(self).update(vars(pool))
        self._gate = gate

    def _slope(self) -> Tensor:
        return super().forward(self._gate.slope()[None])[0]

    def forward(self, t: Tensor) -> Tensor:
        return kernels.activation_product(super().forward(t), self.derived("slope", self._slope))

    def backward(self, g: Tensor) -> Tensor:
        return super().backward(kernels.activation_product(g, self.derived("slope", self._slope)))


@rule("AvgPool2D0")
class AvgPool(Unary):
    def read(self, call: Call) -> None:
        window, stride, padding = map(call.saved, ("kernel_size", "stride", "padding"))
        self.window = kernels.Window(
            (window[0], window[-1]),
            (stride[0], stride[-1]) if stride else (window[0], window[-1]),
            (padding[0], padding[-1]),
            call.saved("ceil_mode"),
            call.saved("count_include_pad"),
            call.signed("divisor_override"),
        )

    def forward(self, t: Tensor) -> Tensor:
        return kernels.avg_pool_jvp(t.flatten(0, -4), self.window).reshape(len(t), *self.shape)

    def backward(self, g: Tensor) -> Tensor:
        *_, height, width = self.in_shape()
        spread = kernels.avg_pool_vjp(g.flatten(0, -4), self.window, (height, width))
        return spread.reshape(len(g), *self.in_shape())


@rule("AdaptiveAvgPool2D0")
class AdaptiveAvgPool(AvgPool):
    def read(self, call: Call) -> None:
        (rows, odd_rows), (columns, odd_columns) = (
            divmod(self.in_shape()[axis], self.shape[axis]) for axis in (-2, -1)
        )
        if odd_rows or odd_columns:
            raise NoRule
        self.window = kernels.Window((rows, columns), (rows, columns), (0, 0), False, True, None)
