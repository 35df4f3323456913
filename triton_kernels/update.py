"""The writing sweep: the state plus combinations of explicit rows, in place."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from .columns import TILE, Columns, entry, row_starts
from .dot import add_product, precision
from .launch import ALL_REGISTERS, cdiv, dense, kernel, launch, on_hopper, split_index


class Tile(NamedTuple):
    BLOCK_T: int
    BLOCK_M: int
    BLOCK_K: int
    num_warps: int
    num_stages: int


def _tile(rows: Tensor, alignment: int) -> Tile:
    """Small tiles are the fastest, however many samples there are: more of them are in flight."""
    if alignment == 1:
        return Tile(16, 16, 64, 4, 2)
    if rows.dtype == torch.float32:
        return Tile(16, 16, 64, 2, 2)
    if rows.dtype == torch.bfloat16 and len(rows) > 16:
        return Tile(16, 64, 64, 4, 3)
    return Tile(16, 16, 128, 4, 3)


@kernel
def _update(
    offsets: tl.tensor,
    velocity: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    rows: tl.tensor,
    table: tl.tensor,
    offsets_stride: tl.int64,
    velocity_stride: tl.int64,
    rows_stride: tl.int64,
    samples: tl.int32,
    count: tl.int32,
    a: tl.float64,
    b: tl.float64,
    KIND: tl.constexpr,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    rest, t_block = split_index(tl.program_id(0), tl.cdiv(samples, BLOCK_T))
    in_state, in_rows, length = entry(table, rest // (TILE // BLOCK_K), ALIGN)
    start = (rest % (TILE // BLOCK_K)).to(tl.int32) * BLOCK_K
    if start < length:
        t = t_block * BLOCK_T + tl.arange(0, BLOCK_T)
        k = (start + tl.arange(0, BLOCK_K))[None, :]
        is_sample = (t < samples)[:, None]
        inside = is_sample & (k < length)

        # The state is asked for first, so that it arrives while the products are formed.
        offsets_at = row_starts(offsets, t, offsets_stride, ALIGN) + in_state + k
        d = tl.load(offsets_at, inside)
        if KIND != "accumulate":
            velocity_at = row_starts(velocity, t, velocity_stride, ALIGN) + in_state + k
            w = tl.load(velocity_at, inside)

        # Transposed, so that the rows are the first operand, which may come from registers.
        by_first = tl.zeros((BLOCK_K, BLOCK_T), d.dtype)
        by_second = by_first
        for row in range(0, count, BLOCK_M):
            m = row + tl.arange(0, BLOCK_M)
            rows_at = row_starts(rows, m, rows_stride, ALIGN) + in_rows + k
            j = tl.trans(tl.load(rows_at, (m < count)[:, None] & (k < length), 0.0))
            at, given = t.to(tl.int64)[:, None] * count + m[None, :], is_sample & (m < count)
            u = tl.load(first + at, given, 0.0)
            by_first = add_product(by_first, j, tl.trans(u), PRECISION)
            if KIND == "block":
                u = tl.load(second + at, given, 0.0)
                by_second = add_product(by_second, j, tl.trans(u), PRECISION)

        gain, decay = tl.full((), a, d.dtype), tl.full((), b, d.dtype)
        if KIND == "accumulate":
            tl.store(offsets_at, d + tl.trans(by_first), inside)
        elif KIND == "step":
            stepped = w + tl.trans(by_first)
            tl.store(offsets_at, d + gain * stepped, inside)
            tl.store(velocity_at, decay * stepped, inside)
        else:
            tl.store(offsets_at, d + (gain * w + tl.trans(by_first)), inside)
            tl.store(velocity_at, decay * w + tl.trans(by_second), inside)


def _sweep(
    kind: str,
    states: tuple[Tensor, Tensor],
    coefficients: tuple[Tensor, Tensor],
    rows: Tensor,
    columns: Columns,
    a: float,
    b: float,
) -> None:
    samples, count = coefficients[0].shape
    for table, alignment in columns.launches(*states, rows):
        tile = _tile(rows, alignment)
        launch(
            _update,
            table.shape[0] * (TILE // tile.BLOCK_K) * cdiv(samples, tile.BLOCK_T),
            *states,
            *coefficients,
            rows,
            table,
            states[0].stride(0),
            states[1].stride(0),
            rows.stride(0),
            samples,
            count,
            float(a),
            float(b),
            KIND=kind,
            ALIGN=alignment,
            PRECISION=precision(rows.dtype),
            TILE=TILE,
            maxnreg=None if on_hopper(rows) else ALL_REGISTERS,
            **tile._asdict(),
        )


def row_accumulate(state: Tensor, coefficients: Tensor, rows: Tensor, columns: Columns) -> None:
    coefficients = dense(coefficients)
    _sweep("accumulate", (state, state), (coefficients, coefficients), rows, columns, 0, 0)


def row_step(
    offsets: Tensor,
    velocity: Tensor,
    coefficients: Tensor,
    rows: Tensor,
    columns: Columns,
    lr: float,
    momentum: float,
) -> None:
    coefficients = dense(coefficients)
    _sweep("step", (offsets, velocity), (coefficients, coefficients), rows, columns, -lr, momentum)


def block_update(
    offsets: Tensor,
    velocity: Tensor,
    to_offsets: Tensor,
    to_velocity: Tensor,
    rows: Tensor,
    columns: Columns,
    a: float,
    b: float,
) -> None:
    _sweep(
        "block", (offsets, velocity), (dense(to_offsets), dense(to_velocity)), rows, columns, a, b
    )
