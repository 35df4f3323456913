"""J J' across batches, within a memory budget."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, combinations_with_replacement
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._data import prefetched
from .._errors import FastlinError
from .._jacobian import Jacobian, Linearizer
from .._jacobian.autograd import Autograd
from .._jacobian.rows import Rows
from .._jacobian.streamed import Streamed
from .._memory import require
from .._solvers import watched
from ._sample import Part

#: The budget is shared by the Jacobians that are held, their copy as one stack, the one being
#: built, and the rows being written out.
SHARES = 4
_ROWS_AT_ONCE = 256


class _Piece(NamedTuple):
    """The rows `kept` of a Jacobian, or all if None, and their `places` in the Gram matrix."""

    jacobian: Jacobian
    kept: Tensor | None
    places: Tensor

    def written_out(self, room: int) -> Iterator[Tensor]:
        """Its rows in full, a few at a time."""
        jacobian, like = self.jacobian, self.jacobian.output
        each = (jacobian.width + jacobian.height) * like.element_size()
        require(each, room, "One row of the Jacobian", "Choose fewer parameters, or raise `memory`")
        rows = torch.arange(jacobian.height, device=like.device) if self.kept is None else self.kept
        for chunk in rows.split(min(_ROWS_AT_ONCE, room // each)):
            units = like.new_zeros(len(chunk), jacobian.height).scatter_(1, chunk[:, None], 1)
            written = like.new_zeros(len(chunk), jacobian.width)
            jacobian.accumulate(written, units)
            yield written

    def times(self, other: "_Piece", room: int) -> Tensor:
        """Its rows times the other's, whichever schedules the two are in."""
        if len(other.places) < len(self.places):
            return other.times(self, room).T
        kept = slice(None) if other.kept is None else other.kept
        return torch.cat([other.jacobian.jvp(rows)[:, kept] for rows in self.written_out(room)])

    def for_reuse(self, room: int) -> "_Piece":
        """As dense rows, if they fit and each product would otherwise repeat a whole sweep."""
        jacobian, shape = self.jacobian, (len(self.places), self.jacobian.width)
        sweeps = any(type(term) in (Streamed, Autograd) for _, term in jacobian.terms)
        size = shape[0] * shape[1] * jacobian.output.element_size()
        if not (sweeps or self.kept is not None) or size > room:
            return self
        rows = Rows(torch.cat(list(self.written_out(room))), kernels.Segments([(0, shape[1])]))
        output = jacobian.output.new_zeros(shape[0])
        return _Piece(Jacobian.of(output, shape[1], rows), None, self.places)


def _stacks(pieces: list[_Piece]) -> list[_Piece]:
    """Only whole Jacobians that hold the same columns as rows can be stacked."""
    alike = defaultdict(list)
    for piece in pieces:
        if piece.kept is None:
            alike[piece.jacobian.fused].append(piece)
    return [piece for piece in pieces if piece.kept is not None] + [
        _Piece(
            Jacobian.stack([piece.jacobian for piece in group]),
            None,
            torch.cat([piece.places for piece in group]),
        )
        for group in alike.values()
    ]


def _filled(linearizer: Linearizer, parts: list[Part], rows: Tensor, progress: bool) -> Tensor:
    """Holds as many batches as fit, takes each later batch past them, and goes on to the rest."""
    room, device = linearizer.room, linearizer.subject.device
    gram = torch.empty(len(rows), len(rows), dtype=torch.float64, device="cpu")
    tops = list(accumulate((part.output.numel() for part in parts), initial=0))
    bounds = torch.searchsorted(rows, rows.new_tensor(tops)).tolist()

    def build(number: int) -> _Piece:
        jacobian = linearizer(next(prefetched([parts[number].batch], device)), products=2)
        places = torch.arange(bounds[number], bounds[number + 1], device="cpu")
        kept = None if len(places) == jacobian.height else (rows[places] - tops[number]).to(device)
        return _Piece(jacobian, kept, places)

    def put(one: _Piece, other: _Piece) -> None:
        whole = one is other and one.kept is None
        block = (one.jacobian.gram() if whole else one.times(other, room)).to(gram)
        gram[one.places[:, None], other.places] = block
        gram[other.places[:, None], one.places] = block.T

    def one_pass(waiting: list[int]) -> list[int]:
        """Fills the rows of the first few batches, and returns the others."""
        held, free = [], room
        for number in watched(waiting, len(waiting), "linearising", progress):
            held.append(build(number).for_reuse(room))
            free -= held[-1].jacobian.nbytes
            if free < held[-1].jacobian.nbytes:
                break
        rest, held = waiting[len(held) :], _stacks(held)
        for one, other in combinations_with_replacement(held, 2):
            put(one, other)
        for number in watched(rest, len(rest), "crossing", progress):
            piece = build(number)
            for stack in held:
                put(stack, piece)
            del piece
        return rest

    waiting = [number for number in range(len(parts)) if bounds[number] < bounds[number + 1]]
    while waiting:
        waiting = one_pass(waiting)
    return gram


def gram(linearizer: Linearizer, parts: list[Part], rows: Tensor, progress: bool) -> Tensor:
    """J J' in float64 on the CPU, for `rows`, which are sorted, of the parts' stacked Jacobians."""
    height = sum(part.output.numel() for part in parts)
    # Whole batches multiply in factored form, which is worth some rows too many.
    formed = torch.arange(height, device="cpu") if height <= 1.5 * len(rows) else rows
    with kernels.logged(linearizer.notes.kernels):
        matrix = linearizer.run(lambda: _filled(linearizer, parts, formed, progress))
    if len(formed) > len(rows):
        matrix = matrix[rows[:, None], rows]
    if not matrix.isfinite().all():
        raise FastlinError(
            "The model's gradient is NaN or infinite on some of the data. Look for a square root, "
            "a logarithm or a norm that is taken at zero."
        )
    return (matrix + matrix.T).div_(2)
