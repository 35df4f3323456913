"""Matrix products, which is what linear layers come to."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import _kernels as kernels
from ..layout import Layout
from ..weight import Weight
from .base import Call, NoRule, Rule, Shape, Tensors, cast, lift, padded, reduce, rule
from .generic import Generic


@rule("Mm0", "Addmm0")
class Matmul(Rule):
    """`left` (R, B) times `right` (B, A), after an optional first operand that is added.

    Once `spanning` the reshapes around it, R is several axes, in all but the saved `left`.
    """

    def read(self, call: Call) -> None:
        self.biased = len(self.in_shapes) == 3
        if self.biased and (call.saved("alpha"), call.saved("beta")) != (1, 1):
            raise NoRule
        self.in_place = (self.biased + 1,)
        left, right = self.in_shapes[-2:]
        self._left = None if right is None else call.saved("mat1" if self.biased else "self")
        self._right = None if left is None else call.saved("mat2")
        self.work = self.shape[0] * self.shape[1] * (left[1] if left else right[0] if right else 0)

    def spanning(self, before: Rule, after: Rule) -> "Matmul":
        """This rule, with the reshapes by which torch applies a layer along the last axis."""
        given, bias = before.in_shape(), self.in_shapes[0] if self.biased else None
        if after.shape != (*given[:-1], self.shape[1]) or given[-1:] != before.shape[1:]:
            raise NoRule
        if len(given) < 3 or len(bias or ()) > 1:
            raise NoRule
        self.in_shapes = [*self.in_shapes[:-2], given, self.in_shapes[-1]]
        self.shape, self.out_shapes = after.shape, after.out_shapes
        return self

    @property
    def channels(self) -> int:
        return self.shape[-1]

    def _in_dtype(self, name: str, saved: Tensor) -> Tensor:
        return saved if saved.dtype == self.dtype else self.derived(name, saved.detach)

    @property
    def left(self) -> Tensor:
        assert self._left is not None
        return self._in_dtype("left", self._left)

    @property
    def right(self) -> Tensor:
        assert self._right is not None
        return self._in_dtype("right", self._right)

    def jvp(self, tangents: Tensors) -> Tensor:
        d_left, d_right = tangents[-2:]
        out = None if d_left is None else kernels.matmul(d_left, self.right)
        if d_right is not None:
            by_weight = kernels.shared_right(self.left, cast(d_right, self.dtype))
            by_weight = by_weight.view(by_weight.shape[0], *self.shape)
            out = by_weight if out is None else out.add_(by_weight)
        if self.biased and (d_bias := tangents[0]) is not None:
            d_bias = lift(d_bias, len(self.shape)).expand(len(d_bias), *self.shape)
            out = d_bias if out is None else out.add_(d_bias)
        assert out is not None
        return out

    def _to_input(self, g: Tensor) -> Tensor:
        right = self.right.T
        if (live := kernels.occupied(g[:, None], right.shape[1])) is None:
            return kernels.matmul(g, right)
        rows, whole = live.nonzero()[:, 1], g.new_zeros(*g.shape[:2], right.shape[1])
        return whole.index_copy_(1, rows, kernels.matmul(g[:, rows], right))

    def vjp(self, g: Tensor, wanted: Sequence[bool]) -> Tensors:
        products = [None, self.left.T @ g.flatten(1, -2) if wanted[-1] else None]
        if wanted[-2] and g.is_cpu:
            products[0] = self._to_input(g.flatten(1, -2)).view(*g.shape[:-1], self.right.shape[0])
        elif wanted[-2]:
            products[0] = torch.nn.functional.linear(g, self.right)
        if not self.biased:
            return products
        return [reduce(g, self.in_shape()) if wanted[0] else None, *products]

    def add_vjp(self, slot: int, g: Tensor, total: Tensor) -> None:
        kernels.add_products(total.mT, g.flatten(1, -2), self.left)

    def spread(self, slot: int) -> Shape | None:
        return padded(self.in_shape(), len(self.shape)) if self.biased and slot == 0 else None

    def matrix(self, slot: int, weight: Weight, layout: Layout) -> Weight | None:
        plain = slot in self.in_place and layout.axis < len(self.shape) - 1 and 1 in weight.stride
        return weight.transposed() if plain else None

    def inputs(self, layout: Layout, examples: int) -> Tensor:
        if layout.is_first(self.shape, examples):
            return self.left.view(examples, self.left.shape[0] // examples, self.left.shape[1])
        left = self.left.view(*self.shape[:-1], self.left.shape[1])
        return layout.split(left, examples, 0).flatten(1, -2)

    def by_position(self, g: Tensor, layout: Layout, examples: int) -> Tensor:
        if len(self.shape) == 3 and layout.is_first(self.shape, examples):
            return g
        return layout.split(g, examples).flatten(2, -2)

    def by_example(self, slot: int, g: Tensor, layout: Layout, examples: int) -> Tensor | None:
        """A left operand that is applied to the examples' columns."""
        if slot != len(self.in_shapes) - 2 or layout.axis != 1 or len(self.shape) != 2:
            return None
        right = layout.split(self.right, examples, 0)
        return torch.einsum("wnrs,nbs->nwrb", layout.split(g, examples), right).flatten(0, 1)


@rule("Bmm0")
class BatchedMatmul(Rule):
    def read(self, call: Call) -> None:
        left, right = self.in_shapes
        self.left = None if right is None else call.saved("self")
        self.right = None if left is None else call.saved("mat2")
        inner = left[2] if left else right[1] if right else 0
        self.work = self.shape[0] * self.shape[1] * self.shape[2] * inner

    def _times_right(self, t: Tensor, right: Tensor) -> Tensor:
        """The tangents' axis joins the rows, so that `right` is not copied for each tangent."""
        rows = t.transpose(0, 1).flatten(1, 2).bmm(right.to(self.dtype))
        return rows.unflatten(1, (len(t), -1)).transpose(0, 1)

    def jvp(self, tangents: Tensors) -> Tensor:
        d_left, d_right = tangents
        out = None
        if d_left is not None and self.right is not None:
            out = self._times_right(d_left, self.right)
        if d_right is not None and self.left is not None:
            by_right = self._times_right(d_right.mT, self.left.mT).mT
            out = by_right if out is None else out.add_(by_right)
        assert out is not None
        return out

    def vjp(self, g: Tensor, wanted: Sequence[bool]) -> Tensors:
        left, right = self.left, self.right
        return [
            self._times_right(g, right.mT) if wanted[0] and right is not None else None,
            self._times_right(g.mT, left).mT if wanted[1] and left is not None else None,
        ]

    def by_example(self, slot: int, g: Tensor, layout: Layout, examples: int) -> Tensor | None:
        """An operand that all the rows, or all the columns, of the other one meet."""
        if layout.axis != 2 - slot or (other := (self.right, self.left)[slot]) is None:
            return None
        g, other = layout.split(g, examples), layout.split(other.to(self.dtype), examples, 0)
        formula = "wnbij,nbik->nwbkj" if slot else "wnbij,nbkj->nwbik"
        return torch.einsum(formula, g, other).flatten(0, 1)


@rule("Mv0")
class MatrixVector(Generic):
    """Autograd differentiates it, but would take the whole batch for each row of the vector."""

    def read(self, call: Call) -> None:
        super().read(call)
        self._matrix = None if self.in_shapes[1] is None else call.saved("self")

    def by_example(self, slot: int, g: Tensor, layout: Layout, examples: int) -> Tensor | None:
        if not slot or self._matrix is None:
            return None
        rows = layout.split(self._matrix.to(g.dtype), examples, 0)
        return (layout.split(g, examples).transpose(0, 1) @ rows).flatten(0, 1)
