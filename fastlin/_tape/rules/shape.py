"""Steps that move, repeat, pick or add up entries."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import Call, NoRule, Rule, Shape, Tensors, Unary, lift, padded, reduce, rule, size


def _reshaped(t: Tensor, shape: Shape) -> Tensor:
    wanted = (given := t.shape)[0], *shape
    return t if given == wanted else t.reshape(*wanted)


@rule(
    *("View0", "UnsafeView0", "ReshapeAlias0", "Unsqueeze0", "Unsqueeze1"),
    *(f"Squeeze{overload}" for overload in range(6)),
    *("Clone0", "Alias0", "ToCopy0"),
)
class Reshape(Unary):
    is_view = True
    settings = ()

    def joined(self, following: "Reshape") -> "Reshape":
        """The `following` reshape, made to start where this one does."""
        joined = object.__new__(Reshape)
        vars(joined).update(vars(following), in_shapes=self.in_shapes)
        return joined

    def forward(self, t: Tensor) -> Tensor:
        return _reshaped(t, self.shape)

    def backward(self, g: Tensor) -> Tensor:
        return _reshaped(g, self.in_shape())


@rule("T0", "Transpose0", "Transpose1", "Permute0")
class Permute(Unary):
    is_view = True
    settings = "_saved_dims", "_saved_dim0", "_saved_dim1"

    def read(self, call: Call) -> None:
        rank = len(self.shape)
        self.swap: tuple[int, int] | None = None
        order = list(range(rank + 1))
        if hasattr(call.node, "_saved_dims"):
            order[1:] = [axis % rank + 1 for axis in call.signed("dims")]
        elif hasattr(call.node, "_saved_dim0"):
            self.swap = a, b = call.axis("dim0", rank), call.axis("dim1", rank)
            order[a], order[b] = b, a
        else:
            order[1:] = order[:0:-1]
        self.order = order

    def forward(self, t: Tensor) -> Tensor:
        return t.permute(self.order)

    def backward(self, g: Tensor) -> Tensor:
        if self.swap:
            return g.transpose(*self.swap)
        return g.permute([self.order.index(axis) for axis in range(g.ndim)])


@rule("Slice0", "Select0")
class Slice(Unary):
    is_view = True

    def read(self, call: Call) -> None:
        self.cuts = call.axis("dim", len(self.in_shape())) - 1
        before = (slice(None),) * (self.cuts + 1)
        if hasattr(call.node, "_saved_index"):
            self.index = (*before, call.signed("index"))
        else:
            self.index = (*before, slice(*map(call.signed, ("start", "end", "step"))))

    def forward(self, t: Tensor) -> Tensor:
        return t[self.index]

    def backward(self, g: Tensor) -> Tensor:
        if self.shape == self.in_shape():
            return g
        whole = g.new_zeros(len(g), *self.in_shape())
        whole[self.index] = g
        return whole


def _filled(parts: Tensors, shapes: Sequence[Shape]) -> list[Tensor]:
    given = [part for part in parts if part is not None]
    if len(given) == len(parts):
        return given
    like = given[0]
    return [
        like.new_zeros(()).expand(len(like), *shape) if part is None else part
        for part, shape in zip(parts, shapes, strict=True)
    ]


@rule("Split0", "SplitWithSizes0", "UnsafeSplit0", "UnsafeSplitWithSizes0", "Unbind0")
class Split(Rule):
    is_view = True
    many_outputs = True
    settings = ("_saved_dim",)

    def read(self, call: Call) -> None:
        self.axis = call.axis("dim", len(self.in_shape()))
        self.cuts = self.axis - 1
        self.drops_axis = len(self.shape) < len(self.in_shape())

    def push(self, tangents: Tensors) -> Tensors:
        assert tangents[0] is not None
        if self.drops_axis:
            return tangents[0].unbind(self.axis)
        lengths = [shape[self.axis - 1] for shape in self.out_shapes]
        return tangents[0].split_with_sizes(lengths, self.axis)

    def pull(self, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        join = torch.stack if self.drops_axis else torch.cat
        return [join(_filled(cotangents, self.out_shapes), self.axis)]


@rule("Stack0")
class Stack(Rule):
    def read(self, call: Call) -> None:
        self.axis = call.axis("dim", len(self.shape))

    def jvp(self, tangents: Tensors) -> Tensor:
        each = self.shape[: self.axis - 1] + self.shape[self.axis :]
        return torch.stack(_filled(tangents, [each] * len(tangents)), self.axis)

    def vjp(self, g: Tensor, wanted: Sequence[bool]) -> Tensors:
        return g.unbind(self.axis)


@rule("Cat0")
class Cat(Rule):
    def read(self, call: Call) -> None:
        self.axis = call.axis("dim", len(self.shape))
        # The node does not show the lengths of constant operands, but its backward returns views.
        whole = torch.empty(self.shape, dtype=call.out_dtypes[0], device="meta")
        pieces = call.node(whole)
        self.indices: list[tuple[slice, ...] | None] = []
        for piece, shape in zip(
            pieces if isinstance(pieces, tuple) else [pieces], self.in_shapes, strict=True
        ):
            if not size(shape):
                self.indices.append(None)
            elif piece._base is not whole:
                raise NoRule
            else:
                start = piece.storage_offset() // whole.stride(self.axis - 1)
                part = slice(start, start + piece.shape[self.axis - 1])
                self.indices.append((*(slice(None),) * self.axis, part))

    def jvp(self, tangents: Tensors) -> Tensor:
        given = [t for t in tangents if t is not None]
        if len(given) == len(tangents) and None not in self.indices:
            return torch.cat(given, self.axis)
        whole = given[0].new_zeros(len(given[0]), *self.shape)
        for t, index in zip(tangents, self.indices, strict=True):
            if t is not None and index is not None:
                whole[index] = t
        return whole

    def vjp(self, g: Tensor, wanted: Sequence[bool]) -> Tensors:
        return [None if index is None else g[index] for index in self.indices]


@rule("Expand0")
class Expand(Unary):
    def forward(self, t: Tensor) -> Tensor:
        return lift(t, len(self.shape)).expand(len(t), *self.shape)

    def backward(self, g: Tensor) -> Tensor:
        return reduce(g, self.in_shape())

    def spread(self, slot: int) -> Shape | None:
        return padded(self.in_shape(), len(self.shape))


@rule("Sum0", "Sum1", "Mean0", "Mean1")
class Sum(Unary):
    def read(self, call: Call) -> None:
        whole = self.in_shape()
        if not whole or not size(whole):
            raise NoRule
        axes = call.signed("dim") if hasattr(call.node, "_saved_dim") else None
        summed = {axis % len(whole) for axis in axes or range(len(whole))}
        self.kept = tuple(1 if axis in summed else n for axis, n in enumerate(whole))
        mean = hasattr(call.node, "_saved_self_sym_numel")
        self.factor = size(self.kept) / size(whole) if mean else 1.0

    def forward(self, t: Tensor) -> Tensor:
        return reduce(t, self.kept).reshape(len(t), *self.shape) * self.factor

    def backward(self, g: Tensor) -> Tensor:
        return (g.reshape(len(g), *self.kept) * self.factor).expand(len(g), *self.in_shape())


@rule("ConstantPadNd0")
class Pad(Unary):
    def read(self, call: Call) -> None:
        self.amounts = call.signed("pad")
        self.cuts = len(self.shape) - len(self.amounts) // 2

    def forward(self, t: Tensor) -> Tensor:
        return F.pad(t, self.amounts)

    def backward(self, g: Tensor) -> Tensor:
        return F.pad(g, [-amount for amount in self.amounts])
