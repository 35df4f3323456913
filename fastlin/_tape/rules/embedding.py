"""Looking rows up in a table."""

from collections.abc import Sequence

from torch import Tensor

from ... import _kernels as kernels
from .base import Call, Rule, Tensors, rule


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
