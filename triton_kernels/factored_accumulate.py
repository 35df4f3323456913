"""The state plus combinations of a layer's factored Jacobian rows, in place.

A program mixes the cotangents for one sample in registers, multiplies them by the layer's inputs,
and adds the product to its own tile of the weights.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from .dot import precision
from .factors import layout, weights_at
from .launch import cdiv, dense, kernel, launch, multiple, split_index


class Tile(NamedTuple):
    BLOCK_A: int
    BLOCK_B: int
    BLOCK_R: int
    num_warps: int
    num_stages: int


def _tile(alignment: int) -> Tile:
    return Tile(64, 64, 16, 4, 2) if alignment == 1 else Tile(64, 64, 32, 4, 2)


@kernel
def _factored_accumulate(
    weights: tl.tensor,
    coefficients: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    sample_stride: tl.int64,
    stride: tl.int64,
    outputs: tl.int32,
    examples: tl.int32,
    length: tl.int32,
    height: tl.int32,
    width: tl.int32,
    ALONG_A: tl.constexpr,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_A: tl.constexpr,
    BLOCK_B: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    height, width = multiple(height, ALIGN), multiple(width, ALIGN)
    strip, b_block = split_index(tl.program_id(0), tl.cdiv(width, BLOCK_B))
    sample, a_block = split_index(strip.to(tl.int32), tl.cdiv(height, BLOCK_A))
    a = a_block * BLOCK_A + tl.arange(0, BLOCK_A)
    b = b_block * BLOCK_B + tl.arange(0, BLOCK_B)
    positions = examples * length
    coefficients += sample * examples * outputs

    total = tl.zeros((BLOCK_A, BLOCK_B), tl.float32)
    for start in range(0, positions, BLOCK_R):
        r = start + tl.arange(0, BLOCK_R)
        row = r.to(tl.int64)
        inside = (r < positions)[:, None] & (b < width)[None, :]
        x = tl.load(right + row[:, None] * width + b[None, :], inside, 0.0)
        given = (r < positions)[:, None] & (a < height)[None, :]
        u_at = coefficients + (r // length).to(tl.int64)[:, None] * outputs
        g_at = left + row[:, None] * height + a[None, :]
        mixed = tl.zeros((BLOCK_R, BLOCK_A), tl.float32)
        for c in range(outputs):
            u = tl.load(u_at + c, (r < positions)[:, None], 0.0)
            g = tl.load(g_at + positions.to(tl.int64) * height * c, given, 0.0)
            mixed += u * g.to(tl.float32)
        total = tl.dot(tl.trans(mixed.to(x.dtype)), x, total, input_precision=PRECISION)

    weights += sample * multiple(sample_stride, ALIGN)
    at = weights_at(weights, a, b, multiple(stride, ALIGN), ALONG_A)
    owned = (a < height)[:, None] & (b < width)[None, :]
    tl.store(at, tl.load(at, owned) + total, owned)


def factored_accumulate(weights: Tensor, coefficients: Tensor, left: Tensor, right: Tensor) -> None:
    samples, height, width = weights.shape
    along_a, stride, alignment = layout(weights)
    tile = _tile(alignment)
    launch(
        _factored_accumulate,
        samples * cdiv(height, tile.BLOCK_A) * cdiv(width, tile.BLOCK_B),
        weights,
        dense(coefficients),
        dense(left),
        dense(right),
        weights.stride(0),
        stride,
        *left.shape[:3],
        height,
        width,
        ALONG_A=along_a,
        ALIGN=alignment,
        PRECISION=precision(right.dtype),
        **tile._asdict(),
    )
