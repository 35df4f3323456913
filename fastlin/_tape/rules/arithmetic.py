"""Entrywise arithmetic, with broadcasting. Each tangent is multiplied by something, and summed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .base import Call, NoRule, Rule, Shape, Tensors, cast, lift, padded, reduce, rule

Multiplier = Tensor | float


class Weighted(Rule):
    multipliers: Sequence[Multiplier]

    def spread(self, slot: int) -> Shape | None:
        return padded(self.in_shape(slot), len(self.shape))

    def multiplier(self, slot: int) -> Multiplier:
        value = self.multipliers[slot]
        return cast(value, self.dtype) if isinstance(value, Tensor) and value.ndim else value

    def _scaled(self, t: Tensor, slot: int) -> Tensor:
        by = self.multipliers[slot]
        return t if type(by) in (float, int) and by == 1 else t * self.multiplier(slot)

    def jvp(self, tangents: Tensors) -> Tensor:
        rank = len(self.shape)
        first, *rest = (
            self._scaled(lift(t, rank), i) for i, t in enumerate(tangents) if t is not None
        )
        return sum(rest, first).expand(len(first), *self.shape)

    def vjp(self, g: Tensor, wanted: Sequence[bool]) -> Tensors:
        shares: list[Tensor | None] = [None] * len(wanted)
        for slot, shape in enumerate(self.in_shapes):
            if wanted[slot] and shape is not None:
                share = self._scaled(g, slot)
                shares[slot] = share if shape == self.shape else reduce(share, shape)
        return shares


@rule("Add0", "Add1")
class Add(Weighted):
    settings = ("_saved_alpha",)

    def read(self, call: Call) -> None:
        self.multipliers = 1.0, getattr(call.node, "_saved_alpha", 1.0)


@rule("Sub0", "Sub1")
class Subtract(Weighted):
    def read(self, call: Call) -> None:
        self.multipliers = 1.0, -getattr(call.node, "_saved_alpha", 1.0)


@rule("Neg0", "Rsub1")
class Negate(Weighted):
    def read(self, call: Call) -> None:
        self.multipliers = (-getattr(call.node, "_saved_alpha", 1.0),)


@rule("Mul0", "Mul1")
class Multiply(Weighted):
    def read(self, call: Call) -> None:
        self.multipliers = [
            0.0 if shape is None else call.factor(name)
            for shape, name in zip(self.in_shapes, ("other", "self"), strict=False)
        ]


@rule("PreluKernel0")
class Prelu(Weighted):
    def read(self, call: Call) -> None:
        x = call.saved("self")
        self.multipliers = call.saved("weight").where(x <= 0, 1), x.clamp_max(0)


@rule("Div0", "Div1")
class Divide(Weighted):
    def read(self, call: Call) -> None:
        divisor = call.saved("other")
        if isinstance(divisor, Tensor):
            divisor = divisor.to(torch.promote_types(divisor.dtype, call.out_dtypes[0]))
        self.multipliers = [1 / divisor]
        if len(self.in_shapes) > 1 and self.in_shapes[1] is not None:
            self.multipliers.append(-call.saved("self") / divisor / divisor)


@rule("Where0", "MaskedFill0")
class Where(Weighted):
    def read(self, call: Call) -> None:
        if hasattr(call.node, "_saved_condition"):
            chosen = call.saved("condition")
        else:
            chosen = ~call.saved("mask")
        if chosen.dtype != torch.bool:
            raise NoRule
        self.multipliers = chosen, ~chosen

    def spread(self, slot: int) -> Shape | None:
        return None

    def _scaled(self, t: Tensor, slot: int) -> Tensor:
        """`t` where its branch was taken. A product would keep the other branch's infinities."""
        chosen = self.multipliers[slot]
        assert isinstance(chosen, Tensor)
        return t.where(chosen, 0)
