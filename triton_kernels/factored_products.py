"""Products of the state with a layer's factored Jacobian.

A program multiplies a tile of one sample's weights by the layer's inputs and contracts the result
with the cotangents while it is still in registers.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from .dot import precision
from .factors import layout, weights_at
from .launch import cdiv, dense, kernel, launch, multiple, split_index


class Tile(NamedTuple):
    BLOCK_A: int
    BLOCK_R: int
    BLOCK_B: int
    num_warps: int
    num_stages: int


def _tile(dtype: torch.dtype, alignment: int) -> Tile:
    if alignment == 1:
        return Tile(64, 32, 32, 4, 3)
    return Tile(64, 128 if dtype == torch.bfloat16 else 64, 32, 4, 3)


@kernel
def _factored_products(
    partial: tl.tensor,
    weights: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    sample_stride: tl.int64,
    stride: tl.int64,
    outputs: tl.int32,
    positions: tl.int64,
    height: tl.int32,
    width: tl.int32,
    ALONG_A: tl.constexpr,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_A: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_B: tl.constexpr,
) -> None:
    height, width = multiple(height, ALIGN), multiple(width, ALIGN)
    strip, r_block = split_index(tl.program_id(0), tl.cdiv(positions, BLOCK_R))
    sample, a_block = split_index(strip.to(tl.int32), tl.cdiv(height, BLOCK_A))
    a = a_block * BLOCK_A + tl.arange(0, BLOCK_A)
    r = r_block.to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)
    weights += sample * multiple(sample_stride, ALIGN)

    moved = tl.zeros((BLOCK_A, BLOCK_R), tl.float32)
    for start in range(0, width, BLOCK_B):
        b = start + tl.arange(0, BLOCK_B)
        at = weights_at(weights, a, b, multiple(stride, ALIGN), ALONG_A)
        d = tl.load(at, (a < height)[:, None] & (b < width)[None, :], 0.0)
        inside = (b < width)[:, None] & (r < positions)[None, :]
        x = tl.load(right + r[None, :] * width + b[:, None], inside, 0.0)
        moved = tl.dot(d.to(x.dtype), x, moved, input_precision=PRECISION)

    given = (a < height)[:, None] & (r < positions)[None, :]
    for c in range(outputs):
        g = tl.load(left + (c * positions + r)[None, :] * height + a[:, None], given, 0.0)
        total = tl.sum(moved * g.to(tl.float32), 0)
        tl.store(partial + (strip * outputs + c) * positions + r, total, r < positions)


def factored_products(weights: Tensor, left: Tensor, right: Tensor) -> Tensor:
    (samples, height, width), (outputs, examples, length, _) = weights.shape, left.shape
    along_a, stride, alignment = layout(weights)
    tile = _tile(right.dtype, alignment)
    strips = cdiv(height, tile.BLOCK_A)
    partial = weights.new_empty(samples, strips, outputs, examples, length)
    launch(
        _factored_products,
        samples * strips * cdiv(examples * length, tile.BLOCK_R),
        partial,
        weights,
        dense(left),
        dense(right),
        weights.stride(0),
        stride,
        outputs,
        examples * length,
        height,
        width,
        ALONG_A=along_a,
        ALIGN=alignment,
        PRECISION=precision(right.dtype),
        **tile._asdict(),
    )
    return partial.sum((1, 4)).mT
