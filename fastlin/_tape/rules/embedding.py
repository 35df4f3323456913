"""Looking rows up in a table."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import _kernels as kernels
from ..layout import Layout
from .base import Call, NoRule, Rule, Tensors, rule
from .generic import Generic
from .indexing import table_shares


@rule("Embedding0")
class Embedding(Rule):
    in_place = (0,)
    routes = True

    def read(self, call: Call) -> None:
        self.ids = call.saved("indices").long().flatten()
        self.padding: int = call.signed("padding_idx")

    def jvp(self, tangents: Tensors) -> Tensor:
        (tables,) = tangents
        assert tables is not None
        if not tables[0].is_contiguous():
            tables = tables.contiguous()
        rows = kernels.embedding_jvp(
            tables.to(kernels.state_dtype(self.dtype)), self.ids, self.padding
        )
        return rows.to(self.dtype).view(len(rows), *self.shape)

    def vjp(self, g: Tensor, wanted: Sequence[bool]) -> Tensors:
        return [self._scattered(g).to(self.dtype)]

    def _scattered(self, g: Tensor) -> Tensor:
        tables = g.new_zeros(len(g), *self.in_shape(), dtype=kernels.state_dtype(self.dtype))
        self.add_vjp(0, g, tables)
        return tables

    def add_vjp(self, slot: int, g: Tensor, total: Tensor) -> None:
        if not total[0].is_contiguous():
            total += self._scattered(g)
            return
        rows = g.reshape(len(g), len(self.ids), -1)
        kernels.embedding_accumulate(total, rows, self.ids, self.padding)

    def by_example(self, slot: int, g: Tensor, layout: Layout, examples: int) -> Tensor | None:
        ids = self.ids.view(self.shape[:-1])
        return table_shares(g, ids, self.in_shape(), layout, examples, self.padding)


@rule("EmbeddingBag0")
class EmbeddingBag(Generic):
    """Sums and means are linear in the table. Autograd has their transpose, but no tangent."""

    def read(self, call: Call) -> None:
        super().read(call)
        self.mode, padding = call.saved("mode"), call.signed("padding_idx")
        self.padding = None if padding < 0 else padding
        if self.mode > 1 or any(self.in_shapes[1:]) or call.used != [0]:
            raise NoRule
        self.bags = call.saved("indices"), call.saved("offsets")
        self.weights = call.saved("per_sample_weights")

    def push(self, tangents: Tensors) -> Tensors:
        assert tangents[0] is not None
        closed = len(self.bags[1]) > self.shape[0]  # the offsets end with the last bag's end
        settings = False, self.mode, False, self.weights, closed, self.padding
        tables = tangents[0].to(self.out_dtypes[0])
        bags = [torch.embedding_bag(table, *self.bags, *settings)[0] for table in tables]
        return [torch.stack(bags).to(self.dtype), *[None] * (len(self.out_shapes) - 1)]
