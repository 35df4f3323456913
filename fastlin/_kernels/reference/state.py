"""Sweeps over the T x P state against M explicit rows J, which cover the columns `segments`.

The velocity V is held already multiplied by the momentum, so a step adds its gradient to it.
Coefficients (T, M) and products are in the state's dtype.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._runtime.scratch import at_once, piece_on
from ..dispatch import kernel
from ..probe import Draw
from ..segments import Segments

_CONVERTED_AT_ONCE = 1 << 22


def _pieces(rows: Tensor, segments: Segments, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """State columns with their rows in `dtype`, never converting much at once."""
    for columns, packed in segments:
        if rows.dtype == dtype or not len(rows):
            yield columns, rows[:, packed].to(dtype)
            continue
        start, most = columns.start, at_once(piece_on(rows.device, _CONVERTED_AT_ONCE), 8)
        for piece in rows[:, packed].split(max(1, most // len(rows)), 1):
            yield slice(start, start + piece.shape[1]), piece.to(dtype)
            start += piece.shape[1]


def _operands(draw: Draw, states: int, coefficients: int, rows: int = 1) -> tuple[Any, ...]:
    *edges, width = draw.lengths(3, 40, 51, 300, 307)
    segments = Segments(zip(edges[::2], edges[1::2], strict=True))
    return (
        *(draw.state(3, width) for _ in range(states)),
        *(draw.state(3, 5) for _ in range(coefficients)),
        *(draw(5, segments.width) for _ in range(rows)),
        segments,
    )


@kernel(lambda draw: _operands(draw, 1, 0))
def row_products(offsets: Tensor, rows: Tensor, segments: Segments) -> Tensor:
    """D J', of shape (T, M)."""
    out = offsets.new_zeros(len(offsets), len(rows))
    for columns, piece in _pieces(rows, segments, offsets.dtype):
        out.addmm_(offsets[:, columns], piece.T)
    return out


@kernel(lambda draw: _operands(draw, 2, 0))
def block_products(
    offsets: Tensor, velocity: Tensor, rows: Tensor, segments: Segments
) -> tuple[Tensor, Tensor, Tensor]:
    """The first sweep of a block of steps: D J' and V J', both (T, M), and J J'."""
    on_offsets, on_velocity = offsets.new_zeros(2, len(offsets), len(rows))
    gram = offsets.new_zeros(len(rows), len(rows))
    for columns, piece in _pieces(rows, segments, offsets.dtype):
        on_offsets.addmm_(offsets[:, columns], piece.T)
        on_velocity.addmm_(velocity[:, columns], piece.T)
        gram.addmm_(piece, piece.T)
    return on_offsets, on_velocity, gram


@kernel(lambda draw: _operands(draw, 1, 1))
def row_accumulate(state: Tensor, coefficients: Tensor, rows: Tensor, segments: Segments) -> None:
    """state += U J."""
    for columns, piece in _pieces(rows, segments, state.dtype):
        state[:, columns].addmm_(coefficients, piece)


@kernel(lambda draw: (*_operands(draw, 2, 1), 0.3, 0.9))
def row_step(
    offsets: Tensor,
    velocity: Tensor,
    coefficients: Tensor,
    rows: Tensor,
    segments: Segments,
    lr: float,
    momentum: float,
) -> None:
    """One momentum step: V += U J, then D -= lr V and V *= momentum."""
    for columns, piece in _pieces(rows, segments, offsets.dtype):
        stepped = velocity[:, columns].addmm_(coefficients, piece)
        offsets[:, columns].sub_(stepped, alpha=lr)
        stepped.mul_(momentum)


@kernel(lambda draw: (*_operands(draw, 2, 2), -0.3, 0.8))
def block_update(
    offsets: Tensor,
    velocity: Tensor,
    to_offsets: Tensor,
    to_velocity: Tensor,
    rows: Tensor,
    segments: Segments,
    a: float,
    b: float,
) -> None:
    """The second sweep of a block of steps: D += a V + A J, then V = b V + B J."""
    for columns, piece in _pieces(rows, segments, offsets.dtype):
        offsets[:, columns].add_(velocity[:, columns], alpha=a).addmm_(to_offsets, piece)
        velocity[:, columns].mul_(b).addmm_(to_velocity, piece)


@kernel(lambda draw: (*_operands(draw, 2, 0, rows=0), -0.3, 0.8))
def advance(offsets: Tensor, velocity: Tensor, segments: Segments, a: float, b: float) -> None:
    """The momentum update without rows: D += a V, then V *= b."""
    for columns, _ in segments:
        offsets[:, columns].add_(velocity[:, columns], alpha=a)
        velocity[:, columns].mul_(b)
