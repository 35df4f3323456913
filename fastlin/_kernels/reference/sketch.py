"""Projecting, multiplying and hashing a layer's share of each row of the Jacobian.

A side is projected by folding: its entries take signs, and entry i is added to place i modulo the
side's new length. Each row of the folded gradient is then added to `out`, from a shift of its own.
`out` is (N, C, W), in the state's dtype, with unit stride along W and room for the largest shift
and a folded row. Signs are in the working dtype and shifts are int64. Inputs have any strides.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.scratch import at_once
from ..dispatch import kernel
from ..probe import Draw, state_dtype

#: Entries of the temporaries, and the bytes that each takes with its copies and its index.
_PIECE, _BYTES = 1 << 22, 32
#: On the CPU, the buckets that are mixed and shuffled at a time, so that they stay in the cache.
_CACHED = 1 << 18


def folded(x: Tensor, length: int) -> Tensor:
    """`x` with every `length`th entry along its last axis summed, if that is longer."""
    if x.shape[-1] <= length:
        return x
    return F.pad(x, (0, -x.shape[-1] % length)).unflatten(-1, (-1, length)).sum(-2)


def _add_shifted(out: Tensor, rows: Tensor, shifts: Tensor) -> None:
    """out[n, c, shifts[n, s] + j] += rows[c, n, s, j]."""
    places = shifts[..., None] + torch.arange(rows.shape[3], device=rows.device)
    places = places.flatten(1)[:, None].expand(*out.shape[:2], -1)
    out.scatter_add_(2, places, rows.transpose(0, 1).flatten(2).to(out.dtype))


def _rows_probe(draw: Draw) -> tuple[Any, ...]:
    signs = draw(3, 7).sign(), draw(45).sign()
    return draw.state(3, 2, 70), draw(2, 3, 7, 45), *signs, draw.indices(50, 3, 7), 20


@kernel(_rows_probe)
def sketch_rows(
    out: Tensor, rows: Tensor, row_signs: Tensor, signs: Tensor, shifts: Tensor, length: int
) -> None:
    """Add the sketch of `rows` (C, N, S, B), for `row_signs` and `shifts` (N, S) and `signs` (B,).

    out[n, c, shifts[n, s] + j % length] += row_signs[n, s] signs[j] rows[c, n, s, j].
    """
    step = max(1, at_once(_PIECE, _BYTES) // max(1, rows[:, :, :1].numel()))
    for at in (slice(start, start + step) for start in range(0, rows.shape[2], step)):
        signed = folded(rows[:, :, at].to(out.dtype) * signs, length)
        _add_shifted(out, signed * row_signs[:, at, None], shifts[:, at])


def _products_probe(draw: Draw) -> tuple[Any, ...]:
    left, right, height, length = draw.lengths(37, 45, 17, 20)
    sides = draw(2, 3, 19, left), draw(1, 3, 19, right)
    signs = draw(left).sign(), draw(right).sign()
    return draw.state(3, 2, 50 + length), *sides, *signs, draw.indices(50, height), length


@kernel(_products_probe)
def sketch_products(
    out: Tensor,
    left: Tensor,
    right: Tensor,
    left_signs: Tensor,
    right_signs: Tensor,
    shifts: Tensor,
    length: int,
) -> None:
    """Add the sketch of left' right, for `left` (C, N, S, A) and `right` (C, N, S, B).

    Either may have 1 in place of C. The left is folded to the R <= A `shifts`, and the right to
    `length` <= B: out[n, c, shifts[i % R] + j % length] += left_signs[i] right_signs[j] times the
    sum over s of left[c, n, s, i] right[c, n, s, j]. Folded sides may be rounded to their dtype.
    """
    wide, positions = state_dtype(left.dtype), left.shape[2]
    each = max(len(shifts) * length, positions * max(left.shape[3], right.shape[3]))
    step = max(1, at_once(_PIECE, _BYTES) // max(1, out.shape[1] * each))
    for at in (slice(start, start + step) for start in range(0, len(out), step)):
        rows = folded(left[:, at].to(wide) * left_signs, len(shifts))
        columns = folded(right[:, at].to(wide) * right_signs, length)
        _add_shifted(out[at], rows.mT @ columns, shifts[None])


def _filters_probe(draw: Draw) -> tuple[Any, ...]:
    sides, signs = (draw(2, 3, 5, 7, 32), draw(3, 5, 7, 16)), (draw(32).sign(), draw(144).sign())
    return draw.state(3, 2, 150), *sides, *signs, draw.indices(50, 32), 100


@kernel(_filters_probe)
def sketch_filters(
    out: Tensor, g: Tensor, x: Tensor, row_signs: Tensor, signs: Tensor, shifts: Tensor, length: int
) -> None:
    """`sketch_products` for `convolve_3x3` of `x` (N, H, W, B), with cotangents (C, N, H, W, A)."""
    patches = F.unfold(x.movedim(3, 1), 3, padding=1).mT
    sketch_products(out, g.flatten(2, 3), patches[None], row_signs, signs, shifts, length)


def wrapped(filled: Tensor, size: int) -> Tensor:
    """A ring of `size` buckets, with what ran past its last added to its first, in place."""
    ring, overrun = filled[..., :size], filled[..., size:]
    ring[..., : overrun.shape[-1]] += overrun
    return ring


def mixed_in_groups(rings: Tensor, mixer: Tensor | None, back: bool = False) -> Tensor:
    """`rings` (M, B), with each G neighbours times `mixer` (G, G), unless that is None.

    Any that are left over join a last group, which overlaps the one before. Going `back` takes that
    group first, which for a symmetric `mixer` is the transpose.
    """
    if mixer is None:
        return rings
    group, buckets = len(mixer), rings.shape[1]
    left = buckets % group
    spans = [(0, buckets - left), (buckets - group, buckets)][: 1 + bool(left)]
    for a, b in reversed(spans) if back else spans:
        part = (rings[:, a:b].reshape(-1, group) @ mixer).view(len(rings), b - a)
        rings = torch.cat((rings[:, :a], part, rings[:, b:]), 1) if left else part
    return rings


@kernel(lambda draw: (draw.state(3, 101), draw.state(32, 32), draw.indices(101, 101), 23))
def sketch_rings(rings: Tensor, mixer: Tensor | None, order: Tensor, width: int) -> Tensor:
    """`rings` (M, B), `mixed_in_groups`, read in `order` (B,), and `folded` to `width`."""
    step = _CACHED // rings.shape[1] if rings.is_cpu else rings.numel()
    parts = [
        folded(mixed_in_groups(part, mixer).gather(1, order.expand_as(part)), width)
        for part in rings.split(max(1, step))
    ]
    return torch.cat(parts) if parts[1:] else parts[0]


def _units_probe(draw: Draw) -> tuple[Any, ...]:
    blocks = draw.state(4, 3, 101)
    blocks[1] *= 1e-3
    blocks[2, 1] = blocks[:, 2] = 0
    return blocks, 67, 1e-2


@kernel(_units_probe)
def sketch_units(blocks: Tensor, size: int, floor: float) -> Tensor:
    """Sum each row's `blocks` (L, M, W) at unit length: (M, size), where size <= W <= 2 size.

    Each block is `wrapped` first. One that is shorter than `floor` times the row's longest is
    divided by that length instead of its own. A row of zeros stays so.
    """
    sums = []
    for part in blocks.split(max(1, at_once(_PIECE, _BYTES) // len(blocks) // size), 1):
        rings = wrapped(part.to(torch.float64, copy=True), size)  # or the squares may overflow
        lengths = torch.linalg.vector_norm(rings, dim=2, keepdim=True)
        lengths = lengths.maximum(floor * lengths.amax(0))
        sums.append((rings / lengths.masked_fill(lengths == 0, 1)).sum(0).to(blocks.dtype))
    return torch.cat(sums)
