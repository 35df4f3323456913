"""Steps that pick entries by their indices, or add entries at indices, as graph networks do."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..layout import Layout
from .base import Call, NoRule, Rule, Shape, Tensors, Unary, lift, reduce, rule
from .generic import Generic

#: One entry for each leading axis, as in `x[:, index]`: None takes the whole of that axis.
Indices = Sequence[Tensor | None]


def is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _along(call: Call, rank: int) -> list[Tensor | None]:
    """The `Indices` of a step that takes an axis and a vector."""
    if (index := call.saved("index")).ndim != 1:
        raise NoRule
    return [*[None] * (call.axis("dim", rank) - 1), index]


def _lone(t: Tensor, indices: Indices) -> Tensor | None:
    """The only index, if it is a vector of places on a CPU, for which torch has faster calls."""
    *before, index = indices
    if index is None or any(one is not None for one in before):
        return None
    if not (t.is_cpu and index.ndim == 1 and index.dtype == torch.int64 and t.numel()):
        return None
    return index % t.shape[len(indices)]


# With the tangents' axis last, advanced indexing treats the other axes as it did the value's.
def _picked(t: Tensor, indices: Indices) -> Tensor:
    if (index := _lone(t, indices)) is not None:
        return t.index_select(len(indices), index)
    picked: Tensor = torch.ops.aten.index(t.movedim(0, -1), indices)
    return picked.movedim(-1, 0)


def _put_(whole: Tensor, indices: Indices, t: Tensor, add: bool = True) -> Tensor:
    """The transpose of `_picked`. `t` may need broadcasting."""
    if add and (index := _lone(whole, indices)) is not None:
        shape = [*whole.shape]
        shape[axis := len(indices)] = len(index)
        return whole.index_add_(axis, index, t.expand(shape))
    # Unchecked: the forward pass checked these indices, and a check would wait for the device.
    torch.ops.aten._index_put_impl_(whole.movedim(0, -1), indices, t.movedim(0, -1), add, True)
    return whole


def table_shares(
    g: Tensor, ids: Tensor, table: Shape, layout: Layout, examples: int, padding: int = -1
) -> Tensor | None:
    """`Rule.by_example` for a `table` whose rows `ids` were read. The `padding` row has none."""
    if layout.axis >= ids.ndim:
        return None
    ids = layout.split(ids.contiguous(), examples, 0).flatten(1)
    rows = layout.split(g, examples).reshape(len(g), ids.numel(), -1)
    places = ids + table[0] * torch.arange(examples, device=ids.device)[:, None]
    shares = g.new_zeros(len(g), examples * table[0], rows.shape[2])
    shares = shares.index_add_(1, places.flatten(), rows).view(len(g), examples, *table)
    if padding >= 0:
        shares[:, :, padding] = 0
    return shares.transpose(0, 1).flatten(0, 1)


@rule("Index0", "IndexSelect0")
class Index(Unary):
    routes = True

    def read(self, call: Call) -> None:
        several = hasattr(type(call.node), "_saved_indices")
        self.indices = list(call.saved("indices")) if several else _along(call, len(self.shape))

    def forward(self, t: Tensor) -> Tensor:
        return _picked(t, self.indices)

    def backward(self, g: Tensor) -> Tensor:
        return _put_(g.new_zeros(len(g), *self.in_shape()), self.indices, g)

    def by_example(self, slot: int, g: Tensor, layout: Layout, examples: int) -> Tensor | None:
        if len(self.indices) > 1 or (ids := self.indices[0]) is None or is_mask(ids):
            return None
        table = self.in_shape()
        return table_shares(g, ids.long() % table[0], table, layout, examples)


@rule("IndexPut0", "IndexPutImpl0", "IndexAdd0")
class IndexPut(Rule):
    """The second operand is added to the first at `indices`, or takes its place there."""

    routes = True

    def read(self, call: Call) -> None:
        several = hasattr(type(call.node), "_saved_indices")
        self.indices = list(call.saved("indices")) if several else _along(call, len(self.shape))
        self._adds = call.saved("accumulate") if several else True
        given = [index for index in self.indices if index is not None]
        used = sum(index.ndim if is_mask(index) else 1 for index in given)
        made = max((1 if is_mask(index) else index.ndim for index in given), default=0)
        self._rank = len(self.shape) - used + made
        scaled = not several and call.saved("alpha") != 1
        if scaled or not given or len(self.in_shapes[1] or ()) > self._rank:
            raise NoRule

    def _remaining(self, t: Tensor) -> Tensor:
        """A copy of `t`, less what the second operand replaces."""
        t = t.clone(memory_format=torch.contiguous_format)
        return t if self._adds else _put_(t, self.indices, t.new_zeros(1), add=False)

    def jvp(self, tangents: Tensors) -> Tensor:
        whole, values = tangents
        if values is None:
            assert whole is not None
            return self._remaining(whole)
        whole = (
            values.new_zeros(len(values), *self.shape) if whole is None else self._remaining(whole)
        )
        return _put_(whole, self.indices, lift(values, self._rank))

    def vjp(self, g: Tensor, wanted: Sequence[bool]) -> Tensors:
        return [
            self._remaining(g) if wanted[0] and not self._adds else g,
            reduce(_picked(g, self.indices), self.in_shape(1)) if wanted[1] else None,
        ]


@rule("SegmentReduce0")
class SegmentReduce(Unary):
    """Each row goes to one segment, so the node's backward of ones gives every slope."""

    routes = True

    def read(self, call: Call) -> None:
        lengths, offsets = call.saved("lengths"), call.saved("offsets")
        ends = lengths.cumsum(0) if offsets is None else offsets[1:]
        if ends.ndim != 1 or not len(ends):
            raise NoRule
        rows = torch.arange(self.in_shape()[0], device=call.device)
        self.owners = torch.searchsorted(ends, rows, right=True).clamp_max_(len(ends) - 1)
        with torch.no_grad():
            ones = torch.ones(self.shape, dtype=call.out_dtypes[0], device=call.device)
            self._slope = call.node(ones).to(self.dtype)

    def forward(self, t: Tensor) -> Tensor:
        return _put_(t.new_zeros(len(t), *self.shape), [self.owners], t * self._slope)

    def backward(self, g: Tensor) -> Tensor:
        return _picked(g, [self.owners]).mul_(self._slope)


class Along(Rule):
    """A step with an `index` for every entry, which gives a place along one `axis`."""

    routes = True

    def read(self, call: Call) -> None:
        self.axis, self.index = call.axis("dim", len(self.shape)), call.saved("index")
        other = self.in_shape() if isinstance(self, Gather) else self.shape
        lengths = zip(self.index.shape, other, strict=False)
        uneven = any(a != b for at, (a, b) in enumerate(lengths, 1) if at != self.axis)
        if uneven or self.index.ndim != len(other):
            raise NoRule
        if any(shape not in (None, self.index.shape) for shape in self.in_shapes[1:]):
            raise NoRule

    def _vector(self) -> Indices | None:
        """The same index as `Indices`, if it is a vector that was expanded."""
        sides = enumerate(zip(self.index.shape, self.index.stride(), strict=True), 1)
        if any(length != 1 and stride for at, (length, stride) in sides if at != self.axis):
            return None
        if not (self.index.is_cpu and self.index.numel()):
            return None
        vector = self.index.movedim(self.axis - 1, -1)[(0,) * (self.index.ndim - 1)]
        return [*[None] * (self.axis - 1), vector]

    def _gathered(self, t: Tensor) -> Tensor:
        if (indices := self._vector()) is not None:
            return _picked(t, indices)
        return t.gather(self.axis, self.index.expand(len(t), *self.index.shape))

    def _scattered(self, t: Tensor, shape: Sequence[int]) -> Tensor:
        whole = t.new_zeros(len(t), *shape)
        if (indices := self._vector()) is not None:
            return _put_(whole, indices, t)
        return whole.scatter_add_(self.axis, self.index.expand_as(t), t)


@rule("Gather0")
class Gather(Along, Unary):
    def forward(self, t: Tensor) -> Tensor:
        return self._gathered(t)

    def backward(self, g: Tensor) -> Tensor:
        return self._scattered(g, self.in_shape())


@rule("ScatterAdd0")
class ScatterAdd(Along):
    def jvp(self, tangents: Tensors) -> Tensor:
        whole, values = tangents
        if values is None:
            assert whole is not None
            return whole
        added = self._scattered(values, self.shape)
        return added if whole is None else added.add_(whole)

    def vjp(self, g: Tensor, wanted: Sequence[bool]) -> Tensors:
        return [g, self._gathered(g) if wanted[1] else None]


@rule("Scatter0", "ScatterReduce0")
class OtherScatter(Generic, Along):
    """Autograd differentiates it, and its index shows which entries belong together."""

    def read(self, call: Call) -> None:
        Generic.read(self, call)
        Along.read(self, call)
