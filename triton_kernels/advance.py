"""The momentum update of columns that no row touches."""

import triton.language as tl
from torch import Tensor

from .columns import TILE, Columns, entry
from .launch import kernel, launch, multiple, split_index


@kernel
def _advance(
    offsets: tl.tensor,
    velocity: tl.tensor,
    table: tl.tensor,
    offsets_stride: tl.int64,
    velocity_stride: tl.int64,
    tiles: tl.int32,
    a: tl.float64,
    b: tl.float64,
    ALIGN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    sample, tile = split_index(tl.program_id(0), tiles)
    first, _, length = entry(table, tile, ALIGN)
    k = tl.arange(0, TILE)
    offsets_at = offsets + sample * multiple(offsets_stride, ALIGN) + first + k
    velocity_at = velocity + sample * multiple(velocity_stride, ALIGN) + first + k
    d, w = tl.load(offsets_at, k < length), tl.load(velocity_at, k < length)
    tl.store(offsets_at, d + tl.full((), a, d.dtype) * w, k < length)
    tl.store(velocity_at, tl.full((), b, d.dtype) * w, k < length)


def advance(offsets: Tensor, velocity: Tensor, columns: Columns, a: float, b: float) -> None:
    for table, alignment in columns.launches(offsets, velocity):
        tiles = table.shape[0]
        launch(
            _advance,
            offsets.shape[0] * tiles,
            offsets,
            velocity,
            table,
            offsets.stride(0),
            velocity.stride(0),
            tiles,
            float(a),
            float(b),
            ALIGN=alignment,
            TILE=TILE,
            num_warps=8,
        )
