"""The kernel between two sets of factored rows.

A program keeps one tile of the result in registers while it goes through all the layers.
"""

import triton
import triton.language as tl
from torch import Tensor

from .dot import precision
from .launch import ALL_REGISTERS, cdiv, kernel, launch, split_index

_BLOCK, _DEPTH = 64, 16


@triton.jit
def _product(
    mine: tl.tensor,
    theirs: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """The dot products of the rows at two sets of pointers, over the entries [start, stop)."""
    total = tl.zeros((BLOCK, BLOCK), mine.dtype.element_ty)
    for first in range(start, stop, DEPTH):
        at = first + tl.arange(0, DEPTH)
        a = tl.load(mine[:, None] + at[None, :], (at < stop)[None, :], 0.0)
        b = tl.load(theirs[None, :] + at[:, None], (at < stop)[:, None], 0.0)
        total = tl.dot(a, b, total, input_precision=PRECISION, out_dtype=total.dtype)
    return total


@kernel
def _factored_cross(
    out: tl.tensor,
    mine: tl.tensor,
    theirs: tl.tensor,
    edges: tl.tensor,
    stride: tl.int64,
    rows: tl.int32,
    columns: tl.int32,
    width: tl.int64,
    layers: tl.int32,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    down, across = split_index(tl.program_id(0), tl.cdiv(columns, BLOCK))
    i, j = down * BLOCK + tl.arange(0, BLOCK), across * BLOCK + tl.arange(0, BLOCK)
    # Past the last row the last is read again, and what comes of it is not stored.
    left = mine + tl.minimum(i, rows - 1) * width
    right = theirs + tl.minimum(j, columns - 1) * width
    total = tl.zeros((BLOCK, BLOCK), out.dtype.element_ty)
    for layer in range(layers):
        start = tl.load(edges + 2 * layer).to(tl.int32)
        middle = tl.load(edges + 2 * layer + 1).to(tl.int32)
        stop = tl.load(edges + 2 * layer + 2).to(tl.int32)
        cotangents = _product(left, right, start, middle, PRECISION, BLOCK, DEPTH)
        inputs = _product(left, right, middle, stop, PRECISION, BLOCK, DEPTH)
        total += cotangents * (inputs + (middle == stop).to(total.dtype))
    inside = (i < rows)[:, None] & (j < columns)[None, :]
    tl.store(out + i[:, None] * stride + j[None, :], total, inside)


def factored_cross(out: Tensor, mine: Tensor, theirs: Tensor, edges: Tensor) -> None:
    """Each side has its factors side by side, from one of the `edges` to the next."""
    rows, columns = out.shape
    launch(
        _factored_cross,
        cdiv(rows, _BLOCK) * cdiv(columns, _BLOCK),
        out,
        mine,
        theirs,
        edges,
        out.stride(0),
        rows,
        columns,
        mine.shape[1],
        len(edges) // 2,
        PRECISION=precision(out.dtype),
        BLOCK=_BLOCK,
        DEPTH=_DEPTH,
        num_warps=8,
        maxnreg=ALL_REGISTERS,
    )
