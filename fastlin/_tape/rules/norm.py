"""Layer, RMS, batch and group normalisation. The operands are input, weight and bias."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ... import _kernels as kernels
from .base import Call, Rule, Shape, Tensors, cast, lift, padded, reduce, rule, size

#: The normalised input, the inverse deviation, the weight and the `flag`, as kernels take them.
Primals = tuple[Tensor, Tensor, Tensor | None, bool]


class Norm(Rule):
    """A normalisation. Its input is reshaped to `folded`, whose last axis shares its statistics."""

    folded: Shape
    affine: Shape
    mean: Tensor | None
    rstd: Tensor
    #: Whether the statistics are the batch's (batch norm), or a mean is taken out (the others).
    flag = True
    #: The normalised input that the weight's rows were written from, until the sweep takes it.
    _written: Tensor | None = None
    _kernel_jvp: Callable[..., Tensor] = staticmethod(kernels.layer_norm_jvp)
    _kernel_vjp: Callable[..., Tensors] = staticmethod(kernels.layer_norm_vjp)

    def read(self, call: Call) -> None:
        self.x, self.weight = call.saved("input"), call.saved("weight")

    def _unit(self) -> Tensor:
        if (unit := self._written) is not None:
            self._written = None
            return unit.reshape(*self.folded)
        return self._normalised_input().reshape(*self.folded)

    def _normalised_input(self) -> Tensor:
        """In the input's own shape, if the statistics were saved in one that broadcasts to it."""
        x, mean, rstd = self.x, self.mean, self.rstd
        if rstd.ndim != x.ndim or rstd.ndim == 1:
            x, rstd = x.reshape(*self.folded), rstd.reshape(-1, 1)
            mean = None if mean is None else mean.reshape(-1, 1)
        unit: Tensor = x * rstd if mean is None else (x - mean).mul_(rstd)
        return unit

    def spread(self, slot: int) -> Shape | None:
        return self.affine if slot else None

    def multiplier(self, slot: int) -> Tensor | float:
        if slot != 1:
            return 1.0
        if self._kept is None:
            unit = self._written = cast(self._normalised_input(), self.dtype)
        else:
            unit = self.derived("unit", self._unit)
        return unit if unit.shape == self.shape else unit.reshape(*self.shape)

    def primals(self, beside: Tensor | None) -> Primals:
        return self.derived("unit", self._unit, beside), *self._gains()

    def _gains(self) -> tuple[Tensor, Tensor | None, bool]:
        weight = None if self.weight is None else cast(self.weight.flatten(), self.dtype)
        return cast(self.rstd.flatten(), self.dtype), weight, self.flag

    def _primals_back(self, g: Tensor, to_weight: bool) -> Primals:
        return self.primals(g)

    def jvp(self, tangents: Tensors) -> Tensor:
        dx, *affine = [*tangents, None, None][:3]
        dx = None if dx is None else dx.reshape(len(dx), *self.folded)
        dw, db = (None if t is None else t.flatten(1) for t in affine)
        out = self._kernel_jvp(dx, dw, db, *self.primals(dx))
        return out.reshape(len(out), *self.shape)

    def vjp(self, g: Tensor, wanted: Sequence[bool]) -> Tensors:
        x, w, b = [*wanted, False, False][:3]
        g = g.reshape(width := g.shape[0], *self.folded)
        shares = self._kernel_vjp(g, *self._primals_back(g, w), (x, w, b))
        return [
            None if share is None else share.reshape(width, *self.in_shape(slot))
            for slot, share in enumerate(shares)
        ]


@rule("NativeLayerNorm0", "FusedRmsNorm0")
class LayerNorm(Norm):
    def read(self, call: Call) -> None:
        super().read(call)
        normalised = tuple(call.saved("normalized_shape"))
        self.affine = padded(normalised, len(self.shape))
        self.folded = size(self.shape) // size(normalised), size(normalised)
        self.flag = hasattr(type(call.node), "_saved_result2")
        self.mean = call.saved("result1") if self.flag else None
        self.rstd = call.saved("result2" if self.flag else "result1")


@rule("NativeBatchNorm0", "CudnnBatchNorm0", "MiopenBatchNorm0")
class BatchNorm(Norm):
    _kernel_jvp = staticmethod(kernels.batch_norm_jvp)
    _kernel_vjp = staticmethod(kernels.batch_norm_vjp)

    def read(self, call: Call) -> None:
        super().read(call)
        self.affine = (1, self.shape[1], *[1] * (len(self.shape) - 2))
        self.folded = (*self.shape[:2], size(self.shape[2:]))
        self.flag = call.saved("training")
        if self.flag:
            self.mean, self.rstd = call.saved("result1"), call.saved("result2")
        else:
            eps = call.saved("eps" if hasattr(call.node, "_saved_eps") else "epsilon")
            self.mean = call.saved("running_mean").clone()
            self.rstd = torch.rsqrt(call.saved("running_var") + eps)

    def _normalised_input(self) -> Tensor:
        if self.x.dtype != self.rstd.dtype or self.x.numel() == 0:
            return super()._normalised_input()
        # One pass, with `rstd` as the weight of a unit variance.
        ones = torch.ones_like(self.rstd)
        return torch.native_batch_norm(self.x, self.rstd, None, self.mean, ones, False, 0, 0)[0]

    def _primals_back(self, g: Tensor, to_weight: bool) -> Primals:
        """With running statistics only the weight's share reads the input, so `g` may stand in."""
        if self.flag or to_weight:
            return self.primals(g)
        self._written = None
        return g[0], *self._gains()


@rule("NativeGroupNorm0")
class GroupNorm(Norm):
    """Layer norm over each group, followed by a weight and a bias for each channel."""

    def read(self, call: Call) -> None:
        super().read(call)
        self.affine = (1, self.shape[1], *[1] * (len(self.shape) - 2))
        self.mean, self.rstd = (call.saved(f"result{i}").flatten() for i in (1, 2))
        self.folded = len(self.rstd), size(self.shape) // len(self.rstd)

    def _normalised(self, t: Tensor) -> Tensor:
        unit, rstd, _, _ = self.primals(None)
        out = kernels.layer_norm_jvp(
            t.reshape(len(t), *self.folded), None, None, unit, rstd, None, True
        )
        return out.reshape(t.shape)

    def _weighted(self, t: Tensor) -> Tensor:
        return t if self.weight is None else t * self.weight.reshape(self.affine).to(self.dtype)

    def jvp(self, tangents: Tensors) -> Tensor:
        dx, *affine = tangents
        terms = [] if dx is None else [self._weighted(self._normalised(dx))]
        for slot, t in enumerate(affine, 1):
            if t is not None:
                terms.append(t.reshape(len(t), *self.affine) * self.multiplier(slot))
        return lift(sum(terms[1:], terms[0]), len(self.shape)).expand(-1, *self.shape)

    def vjp(self, g: Tensor, wanted: Sequence[bool]) -> Tensors:
        affine = [
            reduce(g * self.multiplier(slot), self.affine).flatten(1) if want else None
            for slot, want in enumerate(wanted[1:], 1)
        ]
        return self._normalised(self._weighted(g)) if wanted[0] else None, *affine
