"""The reading sweep: products of the state with explicit rows, and of the rows with themselves."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .columns import Columns, entry, row_starts
from .dot import add_product, precision
from .launch import ALL_REGISTERS, cdiv, kernel, launch, on_hopper, split_index

#: Warps in a launch: about twice what a large card holds, so that none waits for a straggler.
_WARPS = 4096


class Tile(NamedTuple):
    BLOCK_T: int
    BLOCK_M: int
    BLOCK_K: int
    num_warps: int
    num_stages: int


def _tile(samples: int, rows: Tensor, alignment: int, blocked: bool) -> Tile:
    """A small product gets few warps, since warps divide its entries and not its sum.

    Without vectors each element needs its own address, so fewer columns fit in the registers.
    """
    if rows.dtype == torch.float64:
        return Tile(16, 16, 16, 2, 3)
    depth = 16 if alignment == 1 else 32
    if not blocked and alignment > 1 and on_hopper(rows):
        return Tile(16, 16, 64, 1, 3) if min(samples, len(rows)) <= 16 else Tile(64, 64, 32, 4, 3)
    if len(rows) <= 16 or (samples <= 16 and not blocked):
        return Tile(16, 16, depth if blocked else 32, 2, 4)
    if blocked and not on_hopper(rows):
        return Tile(16, 64, 16, 4, 3)
    if blocked and (samples <= 32 or alignment == 1):
        return Tile(16, 64, depth, 4, 3)
    return Tile(64, 64, depth, 8, 3)


@triton.jit
def _add(total: tl.tensor, d: tl.tensor, j: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Hopper's large instructions want the taller operand first, so `total` may be transposed."""
    if j.shape[0] > d.shape[0]:
        total = add_product(total, j, tl.trans(d), PRECISION)
    else:
        total = add_product(total, d, tl.trans(j), PRECISION)
    return total


@kernel
def _products(
    partial: tl.tensor,
    offsets: tl.tensor,
    velocity: tl.tensor,
    rows: tl.tensor,
    table: tl.tensor,
    offsets_stride: tl.int64,
    velocity_stride: tl.int64,
    rows_stride: tl.int64,
    samples: tl.int32,
    count: tl.int32,
    tiles: tl.int32,
    splits: tl.int32,
    packed: tl.int32,
    BLOCKED: tl.constexpr,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    # Neighbouring programs take the same columns, so what they share comes from the L2 cache.
    rest, t_block = split_index(tl.program_id(0), tl.cdiv(samples, BLOCK_T))
    split, m_block = split_index(rest.to(tl.int32), tl.cdiv(count, BLOCK_M))
    t = t_block * BLOCK_T + tl.arange(0, BLOCK_T)
    m = m_block * BLOCK_M + tl.arange(0, BLOCK_M)
    is_sample, is_row = (t < samples)[:, None], (m < count)[:, None]
    offsets = row_starts(offsets, t, offsets_stride, ALIGN)
    velocity = row_starts(velocity, t, velocity_stride, ALIGN)
    rows = row_starts(rows, m, rows_stride, ALIGN)

    wide = partial.dtype.element_ty
    if BLOCK_M > BLOCK_T:
        on_offsets = tl.zeros((BLOCK_M, BLOCK_T), wide)
    else:
        on_offsets = tl.zeros((BLOCK_T, BLOCK_M), wide)
    on_velocity = on_offsets
    gram = tl.zeros((BLOCK_M, BLOCK_M), wide)
    for tile in range(split.to(tl.int32), tiles, splits):
        in_state, in_rows, length = entry(table, tile, ALIGN)
        in_state = tl.where(packed != 0, in_rows, in_state)
        for start in range(0, length, BLOCK_K):
            k = (start + tl.arange(0, BLOCK_K))[None, :]
            j = tl.load(rows + in_rows + k, is_row & (k < length), 0.0)
            d = tl.load(offsets + in_state + k, is_sample & (k < length), 0.0)
            on_offsets = _add(on_offsets, d, j, PRECISION)
            if BLOCKED:
                w = tl.load(velocity + in_state + k, is_sample & (k < length), 0.0)
                on_velocity = _add(on_velocity, w, j, PRECISION)
                gram = _add(gram, j, j, PRECISION)

    if BLOCK_M > BLOCK_T:
        on_offsets, on_velocity = tl.trans(on_offsets), tl.trans(on_velocity)
    height = 2 * samples + count if BLOCKED else samples
    out = partial + split * height * count + m[None, :]
    is_column = (m < count)[None, :]
    tl.store(out + t.to(tl.int64)[:, None] * count, on_offsets, is_sample & is_column)
    if BLOCKED:
        tl.store(out + (samples + t)[:, None] * count, on_velocity, is_sample & is_column)
        if t_block == 0:
            tl.store(out + (2 * samples + m)[:, None] * count, gram, is_row & is_column)


def _sweep(
    offsets: Tensor, velocity: Tensor | None, rows: Tensor, columns: Columns, packed: bool = False
) -> Tensor:
    """The products, stacked. `packed` says that `offsets` has the columns of `rows`."""
    samples, count, blocked = offsets.shape[0], rows.shape[0], velocity is not None
    matrices = offsets, offsets if velocity is None else velocity, rows
    launches, plans, total = columns.launches(*matrices), [], 0
    for table, alignment in launches:
        tile = _tile(samples, rows, alignment, blocked)
        blocks = cdiv(samples, tile.BLOCK_T) * cdiv(count, tile.BLOCK_M)
        splits = min(table.shape[0], cdiv(_WARPS, blocks * tile.num_warps))
        if alignment > 1 and len(launches) > 1:
            splits += -splits % 4  # the next launch's sums must start on a vector's boundary
        plans.append((table, alignment, tile, blocks, splits, total))
        total += splits
    wide = torch.promote_types(rows.dtype, torch.float32)
    partial = rows.new_empty(total, 2 * samples + count if blocked else samples, count, dtype=wide)
    for table, alignment, tile, blocks, splits, first in plans:
        launch(
            _products,
            splits * blocks,
            partial[first:] if first else partial,
            *matrices,
            table,
            *[matrix.stride(0) for matrix in matrices],
            samples,
            count,
            table.shape[0],
            splits,
            int(packed),
            BLOCKED=blocked,
            ALIGN=alignment,
            PRECISION=precision(rows.dtype),
            maxnreg=None if alignment > 1 and on_hopper(rows) else ALL_REGISTERS,
            **tile._asdict(),
        )
    return partial.sum(0)


def row_products(offsets: Tensor, rows: Tensor, columns: Columns) -> Tensor:
    return _sweep(offsets, None, rows, columns)


def block_products(
    offsets: Tensor, velocity: Tensor, rows: Tensor, columns: Columns
) -> tuple[Tensor, Tensor, Tensor]:
    """One pass where a tile holds all the rows, and otherwise a pass for each product."""
    samples, count = len(offsets), len(rows)
    if count <= _tile(samples, rows, 1, True).BLOCK_M:
        stacked = _sweep(offsets, velocity, rows, columns)
        return stacked[:samples], stacked[samples : 2 * samples], stacked[2 * samples :]
    gram = _sweep(rows, None, rows, columns, packed=True)
    return row_products(offsets, rows, columns), row_products(velocity, rows, columns), gram
