"""Counter-based normal noise."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import cdiv, kernel, launch, split_index

_COUNTERS = 256


@triton.jit
def _normals(x: tl.tensor, y: tl.tensor, std: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The Box-Muller transform of two random words."""
    unit = tl.full((), 2.0**-23, std.dtype)
    radius = tl.sqrt(-2 * tl.log(((x >> 9).to(std.dtype) + 0.5) * unit)) * std
    angle = ((y >> 9).to(std.dtype) + 0.5) * unit * tl.full((), 6.283185307179586, std.dtype)
    return radius * tl.cos(angle), radius * tl.sin(angle)


@kernel
def _fill_normal(
    out: tl.tensor,
    stride: tl.int64,
    width: tl.int64,
    blocks: tl.int32,
    seed: tl.int64,
    std: tl.float64,
    first_sample: tl.int64,
    first_index: tl.int64,
    stream: tl.int64,
    COUNTERS: tl.constexpr,
) -> None:
    sample, block = split_index(tl.program_id(0), blocks)
    start = block.to(tl.int64) * COUNTERS
    q = first_index.to(tl.int64) // 4 + start + tl.arange(0, COUNTERS)
    zero = tl.zeros((COUNTERS,), tl.int64)
    x0, x1, x2, x3 = tl.philox(
        seed,
        q.to(tl.uint32),
        (q >> 32).to(tl.uint32),
        (zero + first_sample.to(tl.int64) + sample).to(tl.uint32),
        (zero + stream.to(tl.int64)).to(tl.uint32),
    )
    deviation = tl.full((), std, out.dtype.element_ty)
    z0, z1 = _normals(x0, x1, deviation)
    z2, z3 = _normals(x2, x3, deviation)
    z = tl.interleave(tl.interleave(z0, z2), tl.interleave(z1, z3))
    column = 4 * start - first_index.to(tl.int64) % 4 + tl.arange(0, 4 * COUNTERS)
    tl.store(out + sample * stride + column, z, (column >= 0) & (column < width))


def fill_normal(
    out: Tensor, seed: int, std: float, first_sample: int, first_index: int, stream: int
) -> None:
    samples, width = out.shape
    blocks = cdiv(first_index % 4 + width, 4 * _COUNTERS)
    launch(
        _fill_normal,
        samples * blocks,
        out,
        out.stride(0),
        width,
        blocks,
        seed - 2**64 if seed >= 2**63 else seed,
        float(std),
        first_sample,
        first_index,
        stream,
        COUNTERS=_COUNTERS,
        num_warps=4,
    )
