"""Folded rows, and products of folded sides, added to a sketch from a shift for each row.

Shifts overlap, so the additions are atomic and their order varies. The host never sees the shifts:
whatever one would put outside the sketch is dropped.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from .dot import add_product, precision
from .launch import VECTOR, cdiv, dense, kernel, launch, multiple, split_index, vectorised

_ROWS = {"BLOCK_R": 8, "BLOCK_J": 128}
_FOLD = {"BLOCK_S": 32, "BLOCK_J": 64}
_PRODUCT = {"BLOCK_R": 64, "BLOCK_J": 64, "BLOCK_S": 32, "num_warps": 4, "num_stages": 3}
_UNITS = {"BLOCK_J": 1024}
#: A product's positions are split until it has this many programs, or each has this few positions.
_PROGRAMS, _SHALLOWEST = 512, 128


@triton.jit
def _split_wide(index: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`divmod` in 32 bits, with both results wide enough for addresses."""
    quotient, remainder = split_index(index.to(tl.int32), size)
    return quotient, remainder.to(tl.int64)


@triton.jit
def _add_shifted(
    out: tl.tensor, places: tl.tensor, size: tl.tensor, values: tl.tensor, inside: tl.tensor
) -> None:
    wanted = inside & (values != 0) & (places >= 0) & (places < size)
    tl.atomic_add(out + places, values, wanted, sem="relaxed")


@functools.partial(kernel, unaligned=("out", "rows", "scales", "signs", "shifts"))
def _sketch_rows(
    out: tl.tensor,
    rows: tl.tensor,
    scales: tl.tensor,
    signs: tl.tensor,
    shifts: tl.tensor,
    out_n: tl.int64,
    out_c: tl.int64,
    rows_c: tl.int64,
    rows_n: tl.int64,
    rows_s: tl.int64,
    rows_j: tl.int64,
    scales_c: tl.int64,
    scales_n: tl.int64,
    scales_s: tl.int64,
    shifts_n: tl.int64,
    shifts_s: tl.int64,
    size: tl.int64,
    outputs: tl.int32,
    examples: tl.int32,
    positions: tl.int32,
    width: tl.int32,
    length: tl.int32,
    UNIT: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_J: tl.constexpr,
) -> None:
    r_block, j_block = split_index(tl.program_id(0), tl.cdiv(length, BLOCK_J))
    r = r_block.to(tl.int32) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    j = j_block * BLOCK_J + tl.arange(0, BLOCK_J)[None, :]
    matrix, s = _split_wide(r, positions)
    c, n = _split_wide(matrix, examples)
    scale_at = scales + c * scales_c + n * scales_n + s * scales_s
    scale = tl.load(scale_at, c < outputs, 0.0).to(tl.float32)
    shift = tl.load(shifts + n * shifts_n + s * shifts_s, c < outputs, 0)
    rows += c * rows_c + n * rows_n + s * rows_s

    total = tl.zeros((BLOCK_R, BLOCK_J), tl.float32)
    for first in range(0, width, length):
        entry = first + j
        given = (j < length) & (entry < width)
        at = rows + entry if UNIT else rows + entry.to(tl.int64) * rows_j
        x = tl.load(at, (scale != 0) & given, 0.0).to(tl.float32)
        total += x * tl.load(signs + entry, given, 0.0).to(tl.float32)
    inside = (c < outputs) & (j < length)
    _add_shifted(out + n * out_n + c * out_c, shift + j, size, total * scale, inside)


@kernel
def _fold(
    folded: tl.tensor,
    x: tl.tensor,
    signs: tl.tensor,
    x_c: tl.int64,
    x_n: tl.int64,
    stride: tl.int64,
    examples: tl.int32,
    positions: tl.int32,
    width: tl.int32,
    length: tl.int32,
    depth: tl.int32,
    ALONG_S: tl.constexpr,
    ALIGN: tl.constexpr,
    PAD: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_J: tl.constexpr,
) -> None:
    width, length, depth = multiple(width, ALIGN), multiple(length, ALIGN), multiple(depth, PAD)
    strip, j_block = split_index(tl.program_id(0), tl.cdiv(length, BLOCK_J))
    matrix, s_block = split_index(strip.to(tl.int32), tl.cdiv(depth, BLOCK_S))
    c, n = _split_wide(matrix, examples)
    j = j_block * BLOCK_J + tl.arange(0, BLOCK_J)[:, None]
    s = s_block * BLOCK_S + tl.arange(0, BLOCK_S)[None, :]
    x += c * multiple(x_c, ALIGN) + n * multiple(x_n, ALIGN)
    stride = multiple(stride, ALIGN)

    total = tl.zeros((BLOCK_J, BLOCK_S), tl.float32)
    for segment in range(tl.cdiv(width, length)):
        entry = segment * length + j
        given = (j < length) & (entry < width)
        at = x + entry.to(tl.int64) * stride + s if ALONG_S else x + s.to(tl.int64) * stride + entry
        values = tl.load(at, given & (s < positions), 0.0).to(tl.float32)
        total += values * tl.load(signs + entry, given, 0.0).to(tl.float32)
    to = folded + (matrix * length + j) * depth + s
    tl.store(to, total.to(folded.dtype.element_ty), (j < length) & (s < depth))


@functools.partial(kernel, unaligned=("out", "shifts"))
def _sketch_products(
    out: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    shifts: tl.tensor,
    out_n: tl.int64,
    out_c: tl.int64,
    size: tl.int64,
    left_outputs: tl.int32,
    right_outputs: tl.int32,
    examples: tl.int32,
    height: tl.int32,
    length: tl.int32,
    depth: tl.int32,
    span: tl.int32,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_J: tl.constexpr,
    BLOCK_S: tl.constexpr,
) -> None:
    depth, span = multiple(depth, ALIGN), multiple(span, BLOCK_S)
    strip, j_block = split_index(tl.program_id(0), tl.cdiv(length, BLOCK_J))
    piece, r_block = split_index(strip.to(tl.int32), tl.cdiv(height, BLOCK_R))
    matrix, part = split_index(piece.to(tl.int32), tl.cdiv(depth, span))
    n, c = _split_wide(matrix, tl.maximum(left_outputs, right_outputs))
    r = r_block * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    j = j_block * BLOCK_J + tl.arange(0, BLOCK_J)[None, :]
    left += ((c % left_outputs * examples + n) * height + r) * depth
    right += ((c % right_outputs * examples + n) * length + j) * depth

    total = tl.zeros((BLOCK_R, BLOCK_J), tl.float32)
    for step in range(tl.cdiv(tl.minimum(span, depth - part * span), BLOCK_S)):
        s = part * span + step * BLOCK_S + tl.arange(0, BLOCK_S)
        a = tl.load(left + s[None, :], (r < height) & (s < depth)[None, :], 0.0)
        b = tl.load(right + s[:, None], (j < length) & (s < depth)[:, None], 0.0)
        total = add_product(total, a, b, PRECISION)
    places = tl.load(shifts + r, r < height, 0) + j
    _add_shifted(out + n * out_n + c * out_c, places, size, total, (r < height) & (j < length))


@triton.jit
def _wrapped(block: tl.tensor, j: tl.tensor, size: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Buckets `j` of a ring, each with any overrun, in a precision in which squares are safe."""
    own = tl.load(block + j, j < size, 0.0).to(tl.float64)
    return own + tl.load(block + size + j, j < width - size, 0.0).to(tl.float64)


@functools.partial(kernel, unaligned=("blocks",))
def _ring_lengths(
    lengths: tl.tensor, blocks: tl.tensor, size: tl.int32, width: tl.int32, BLOCK_J: tl.constexpr
) -> None:
    ring = tl.program_id(0).to(tl.int64)
    squares = tl.zeros((BLOCK_J,), tl.float64)
    for first in range(0, size, BLOCK_J):
        x = _wrapped(blocks + ring * width, first + tl.arange(0, BLOCK_J), size, width)
        squares += x * x
    tl.store(lengths + ring, tl.sqrt(tl.sum(squares)))


@functools.partial(kernel, unaligned=("blocks",))
def _unit_sums(
    out: tl.tensor,
    blocks: tl.tensor,
    lengths: tl.tensor,
    layers: tl.int32,
    rows: tl.int64,
    size: tl.int32,
    width: tl.int32,
    floor: tl.float64,
    BLOCK_J: tl.constexpr,
) -> None:
    row, j_block = split_index(tl.program_id(0), tl.cdiv(size, BLOCK_J))
    j = j_block * BLOCK_J + tl.arange(0, BLOCK_J)
    longest = tl.load(lengths + row)
    for layer in range(1, layers):
        longest = tl.maximum(longest, tl.load(lengths + layer * rows + row))
    least = longest * floor

    total = tl.zeros((BLOCK_J,), tl.float64)
    for layer in range(layers):
        ring = layer * rows + row
        length = tl.load(lengths + ring)
        length = tl.where(length < least, least, length)
        scale = 1.0 / tl.where(length == 0, 1.0, length)
        total += scale * _wrapped(blocks + ring * width, j, size, width)
    tl.store(out + row * size + j, total.to(tl.float32), j < size)


def sketch_rows(
    out: Tensor, rows: Tensor, scales: Tensor, signs: Tensor, shifts: Tensor, length: int
) -> None:
    """The rows' `scales` are their signs, or anything else that broadcasts to (C, N, S)."""
    length = min(length, rows.shape[3])
    blocks = cdiv(rows.shape[:3].numel(), _ROWS["BLOCK_R"])
    launch(
        _sketch_rows,
        blocks * cdiv(length, _ROWS["BLOCK_J"]),
        out,
        rows,
        scales,
        signs.contiguous(),
        shifts,
        *out.stride()[:2],
        *rows.stride(),
        *scales.expand(rows.shape[:3]).stride(),
        *shifts.stride(),
        out.shape[2],
        *rows.shape,
        length,
        UNIT=rows.stride(3) == 1,
        **_ROWS,
    )


def _folded(x: Tensor, signs: Tensor, length: int) -> Tensor:
    """(C, N, length, S padded with zeros to whole vectors): TF32 products want positions last."""
    outputs, examples, positions, width = x.shape
    along_s = x.stride(3) != 1 and x.stride(2) == 1
    if not along_s and x.stride(3) != 1:
        x = x.contiguous()
    whole = width % VECTOR == 0 and length % VECTOR == 0 and vectorised(x)
    depth = cdiv(positions, VECTOR) * VECTOR
    folded = x.new_empty(outputs, examples, length, depth)
    tiles = cdiv(depth, _FOLD["BLOCK_S"]) * cdiv(length, _FOLD["BLOCK_J"])
    launch(
        _fold,
        outputs * examples * tiles,
        folded,
        x,
        dense(signs),
        *x.stride()[:2],
        x.stride(3 if along_s else 2),
        *x.shape[1:],
        length,
        depth,
        ALONG_S=along_s,
        ALIGN=VECTOR if whole else 1,
        PAD=VECTOR,
        **_FOLD,
    )
    return folded


def sketch_products(
    out: Tensor,
    left: Tensor,
    right: Tensor,
    left_signs: Tensor,
    right_signs: Tensor,
    shifts: Tensor,
    length: int,
) -> None:
    (examples, outputs, size), height = out.shape, len(shifts)
    if left.shape[2:] == (1, height):  # each row is a multiple of the right
        rows, scales = right.expand(outputs, -1, height, -1), left[:, :, 0] * left_signs
        sketch_rows(out, rows, scales, right_signs, shifts.expand(examples, -1), length)
        return
    length = min(length, right.shape[3])
    left, right = _folded(left, left_signs, height), _folded(right, right_signs, length)
    depth, step = left.shape[3], _PRODUCT["BLOCK_S"]
    tiles = cdiv(height, _PRODUCT["BLOCK_R"]) * cdiv(length, _PRODUCT["BLOCK_J"])
    tiles *= examples * outputs
    parts = min(cdiv(_PROGRAMS, tiles), cdiv(depth, _SHALLOWEST))
    span = cdiv(depth, parts * step) * step
    launch(
        _sketch_products,
        tiles * cdiv(depth, span),
        out,
        left,
        right,
        shifts.contiguous(),
        *out.stride()[:2],
        size,
        len(left),
        len(right),
        examples,
        height,
        length,
        depth,
        span,
        ALIGN=VECTOR,
        PRECISION=precision(left.dtype),
        **_PRODUCT,
    )


def sketch_units(blocks: Tensor, size: int, floor: float) -> Tensor:
    layers, rows, width = blocks.shape
    lengths, out = blocks.new_empty(layers, rows, dtype=torch.float64), blocks.new_empty(rows, size)
    launch(_ring_lengths, layers * rows, lengths, blocks, size, width, **_UNITS)
    programs = rows * cdiv(size, _UNITS["BLOCK_J"])
    launch(_unit_sums, programs, out, blocks, lengths, layers, rows, size, width, floor, **_UNITS)
    return out
