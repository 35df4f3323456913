"""Many momentum steps on last-layer features in one launch.

A program keeps one row of the state in registers throughout and streams the features past it, so
a step costs one read of its batch from the L2 cache, and no launch. Rows too wide for the
registers, as sketched ones are, stay in that cache too, and a step reads its small batch twice.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import kernel, launch


class Tile(NamedTuple):
    BLOCK_B: int
    BLOCK_N: int
    num_warps: int


#: By increasing width, up to the widest row that the registers hold.
_TILES = {
    torch.float32: (
        Tile(128, 16, 4),
        Tile(512, 8, 4),
        Tile(1024, 8, 8),
        Tile(2048, 4, 8),
        Tile(4096, 2, 8),
    ),
    torch.float64: (Tile(256, 8, 4), Tile(1024, 4, 8), Tile(4096, 1, 8)),
}
#: For wider rows, by increasing size of the batch, which one tile must hold.
_WIDE_TILES = {
    torch.float32: (Tile(1024, 8, 8), Tile(256, 32, 8)),
    torch.float64: (Tile(512, 8, 8), Tile(128, 32, 8)),
}
#: The most bytes of such a batch. One program would take longer over more than torch's launches do.
_WIDE_BATCH = 1 << 20


def _is_wide(width: int, dtype: torch.dtype) -> bool:
    return width - 1 > _TILES[dtype][-1].BLOCK_B


def tile_for(width: int, batch: int, dtype: torch.dtype) -> Tile | None:
    """The tile for batches of up to `batch` rows, or None if they are too large."""
    if not _is_wide(width, dtype):
        return next(tile for tile in _TILES[dtype] if tile.BLOCK_B >= width - 1)
    fitting = (tile for tile in _WIDE_TILES[dtype] if tile.BLOCK_N >= batch)
    return next(fitting, None) if batch * width * dtype.itemsize <= _WIDE_BATCH else None


@triton.jit
def _examples(
    features: tl.tensor,
    targets: tl.tensor,
    n: tl.tensor,
    b: tl.tensor,
    end: tl.tensor,
    width: tl.tensor,
    outputs: tl.tensor,
    targeted: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The examples `n`: their features but the last, their last feature, and their targets."""
    starts = features + n * width
    body = tl.load(starts[:, None] + b, (n < end)[:, None] & (b < width - 1), 0.0)
    last = tl.load(starts + width - 1, n < end, 0.0)
    return body, last, tl.load(targets + n * outputs, (n < end) & targeted, 0.0)


@kernel
def _feature_steps(
    offsets: tl.tensor,
    velocity: tl.tensor,
    features: tl.tensor,
    targets: tl.tensor,
    bounds: tl.tensor,
    squares: tl.tensor,
    width: tl.int32,
    outputs: tl.int32,
    targeted: tl.int32,
    steps: tl.int32,
    lr: tl.float64,
    momentum: tl.float64,
    BLOCK_B: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    # The last column is held apart: with a bias, widths are often one past a power of two.
    row = tl.program_id(0).to(tl.int64)
    b, lane = tl.arange(0, BLOCK_B)[None, :], tl.arange(0, BLOCK_N)
    offsets, velocity = offsets + row * width, velocity + row * width
    d, w = tl.load(offsets + b, b < width - 1, 0.0), tl.load(velocity + b, b < width - 1, 0.0)
    d_last, w_last = tl.load(offsets + width - 1), tl.load(velocity + width - 1)
    rate, decay = tl.full((), lr, d.dtype), tl.full((), momentum, d.dtype)
    targets += row % outputs
    squares += row
    fitted = row < targeted

    start, stop, end = tl.load(bounds), tl.load(bounds + 1), tl.load(bounds + steps)
    x, x_last, y = _examples(features, targets, start + lane, b, end, width, outputs, fitted)
    for step in range(steps):
        following = tl.load(bounds + step + 2, step + 2 <= steps, 0)
        share = 1 / (stop - start).to(d.dtype)
        square = tl.zeros((BLOCK_N,), d.dtype)
        to_last = square
        for at in range(start, stop, BLOCK_N):
            # The next examples are fetched, across steps too, while these are used.
            n = tl.minimum(stop, at + BLOCK_N) + lane
            ahead = _examples(features, targets, n, b, end, width, outputs, fitted)
            residual = tl.sum(x * d, 1) + x_last * d_last - y
            residual = tl.where(at + lane < stop, residual, 0)
            square += residual * residual
            residual *= share
            w += tl.sum(residual[:, None] * x, 0, keep_dims=True)
            to_last += residual * x_last
            x, x_last, y = ahead
        tl.store(squares, tl.sum(square))
        squares += tl.num_programs(0)
        w_last += tl.sum(to_last)
        d, d_last = d - rate * w, d_last - rate * w_last
        w, w_last = decay * w, decay * w_last
        start, stop = stop, following

    tl.store(offsets + b, d, b < width - 1)
    tl.store(velocity + b, w, b < width - 1)
    tl.store(offsets + width - 1, d_last)
    tl.store(velocity + width - 1, w_last)


@kernel
def _wide_steps(
    offsets: tl.tensor,
    velocity: tl.tensor,
    features: tl.tensor,
    targets: tl.tensor,
    bounds: tl.tensor,
    squares: tl.tensor,
    width: tl.int32,
    outputs: tl.int32,
    targeted: tl.int32,
    steps: tl.int32,
    lr: tl.float64,
    momentum: tl.float64,
    BLOCK_B: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    dtype: tl.constexpr = offsets.dtype.element_ty
    row = tl.program_id(0).to(tl.int64)
    b, lane = tl.arange(0, BLOCK_B)[None, :], tl.arange(0, BLOCK_N)
    offsets, velocity = offsets + row * width + b, velocity + row * width + b
    rate, decay = tl.full((), lr, dtype), tl.full((), momentum, dtype)
    targets += row % outputs
    squares += row
    for step in range(steps):
        start, stop = tl.load(bounds + step), tl.load(bounds + step + 1)
        n = start + lane
        batch, present = features + n[:, None] * width + b, (n < stop)[:, None]
        products = tl.zeros((BLOCK_N, BLOCK_B), dtype)
        for at in range(0, width, BLOCK_B):
            inside = at + b < width
            products += tl.load(batch + at, present & inside, 0.0) * tl.load(
                offsets + at, inside, 0.0
            )
        y = tl.load(targets + n * outputs, (n < stop) & (row < targeted), 0.0)
        residual = tl.sum(products, 1) - y
        tl.store(squares, tl.sum(residual * residual))
        squares += tl.num_programs(0)
        residual = (residual / (stop - start).to(dtype))[:, None]
        for at in range(0, width, BLOCK_B):
            inside = at + b < width
            d, w = tl.load(offsets + at, inside, 0.0), tl.load(velocity + at, inside, 0.0)
            w += tl.sum(residual * tl.load(batch + at, present & inside, 0.0), 0, keep_dims=True)
            tl.debug_barrier()  # several threads may hold an entry, and only one of them writes it
            tl.store(offsets + at, d - rate * w, inside)
            tl.store(velocity + at, decay * w, inside)
        tl.debug_barrier()


def feature_steps(
    offsets: Tensor,
    velocity: Tensor,
    features: Tensor,
    targets: Tensor | None,
    targeted: int,
    bounds: Tensor,
    lr: float,
    momentum: float,
    tile: Tile,
) -> Tensor:
    (rows, width), steps = offsets.shape, bounds.shape[0] - 1
    squares = offsets.new_empty(steps, rows)
    launch(
        _wide_steps if _is_wide(width, offsets.dtype) else _feature_steps,
        rows,
        offsets,
        velocity,
        features,
        features if targets is None else targets,
        bounds,
        squares,
        width,
        1 if targets is None else targets.shape[1],
        0 if targets is None else targeted,
        steps,
        float(lr),
        float(momentum),
        num_stages=1,
        **tile._asdict(),
    )
    return squares
