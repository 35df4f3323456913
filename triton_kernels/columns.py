"""The columns that a sweep over the state visits."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .launch import multiple, vectorised

#: The most columns in one entry of a table.
TILE = 2048


class Columns(NamedTuple):
    """Tables, int64 (tiles, 3), of first column in the state, first in the rows, and length."""

    every: Tensor
    #: The same columns, as a launch or two: each table, with what its entries are multiples of.
    aligned: tuple[tuple[Tensor, int], ...]

    def launches(self, *matrices: Tensor) -> tuple[tuple[Tensor, int], ...]:
        """Tables, with how many columns a thread may touch at once. One double is plenty."""
        if matrices[0].element_size() < 8 and vectorised(*matrices):
            return self.aligned
        return ((self.every, 1),)


@triton.jit
def entry(
    table: tl.tensor, tile: tl.tensor, ALIGN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    row = table + 3 * tile
    length = tl.load(row + 2).to(tl.int32)
    return multiple(tl.load(row), ALIGN), multiple(tl.load(row + 1), ALIGN), multiple(length, ALIGN)


@triton.jit
def row_starts(
    matrix: tl.tensor, index: tl.tensor, stride: tl.tensor, ALIGN: tl.constexpr
) -> tl.tensor:
    """A column of pointers to the rows `index`."""
    return matrix + index.to(tl.int64)[:, None] * multiple(stride, ALIGN)
