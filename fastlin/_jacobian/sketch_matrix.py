"""A random matrix S, (k, P), that is never stored, with E[S'S] = I.

Each parameter is read as a matrix. Its rows and its columns take random signs, and a large one is
folded on both sides, which can be done to a layer's inputs and cotangents before they are
multiplied. The folded rows of all the parameters are then laid end to end around a ring of buckets,
each lap from a random place. Last, the buckets are shuffled and folded to k.

Two rows that start at the same bucket cannot be told apart. That matters where an example reads
only a few rows, as of an embedding's table, so a table is hashed several times over.

S depends on the seed and the parameters alone. Saved posteriors rely on every step here.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import _kernels as kernels
from .._runtime.scratch import at_once

Array = np.ndarray[Any, Any]

#: The total entries after folding. Hashing them for a row costs less than its share of Z'Z.
_ENTRIES = 1 << 21
#: The fewest entries that a parameter is folded to, and the largest factor on any side.
_FEWEST, _MOST_FOLDS = 1 << 12, 16
#: Folded sides are whole numbers of vectors.
_VECTOR = 16
#: A last axis this long holds features, and not a convolution's taps.
_FEATURES = 64
_TABLE_COPIES = 4


class Sides(NamedTuple):
    """A parameter as a matrix, the size that it is folded to, and how often it is hashed."""

    height: int
    width: int
    folded_height: int
    folded_width: int
    copies: int = 1


class Hash(NamedTuple):
    """Entry (i, j) takes both signs, and goes to bucket `shifts[i] + j % sides.folded_width`."""

    sides: Sides
    row_signs: Tensor
    column_signs: Tensor
    #: A shift for each row. The shifts repeat after `sides.folded_height` rows.
    shifts: Tensor


def _as_matrix(shape: Sequence[int]) -> tuple[int, int]:
    size = math.prod(shape)
    if len(shape) < 2:
        return 1, size
    height = size // shape[-1] if shape[-1] >= _FEATURES else shape[0]
    return height, size // height


def _folded(height: int, width: int, most: int, buckets: int) -> Sides:
    def side(length: int, wanted: float) -> int:
        least = max(wanted, length / _MOST_FOLDS)
        return min(length, _VECTOR * math.ceil(least / _VECTOR))

    short = side(min(height, width), math.sqrt(most))
    long = side(max(height, width), most / short)
    rows, columns = (short, long) if height <= width else (long, short)
    return Sides(height, width, rows, min(columns, buckets))


def unfolded(small: Tensor, signs: Tensor, total: Tensor | None) -> Tensor:
    """`small` tiled along its last axis, times `signs`, plus any `total`. It overwrites both."""
    length, left = small.shape[-1], len(signs) % small.shape[-1]
    if total is None and length == len(signs):
        return small.mul_(signs)
    total = small.new_zeros(*small.shape[:-1], len(signs)) if total is None else total
    whole = len(signs) - left
    laps = total[..., :whole].unflatten(-1, (-1, length))
    laps.addcmul_(small[..., None, :], signs[:whole].view(-1, length))
    total[..., whole:].addcmul_(small[..., :left], signs[whole:])
    return total


def _cap(sizes: list[int]) -> int:
    """The entries that the largest parameters keep, for all to come to `_ENTRIES`."""
    left = _ENTRIES
    for done, size in enumerate(sorted(sizes)):
        if size * (len(sizes) - done) > left:
            return max(_FEWEST, left // (len(sizes) - done))
        left -= size
    return _ENTRIES


@dataclass(frozen=True, eq=False)
class SketchMatrix:
    """S, with k = `width`. At a width that divides this one, it gives these sketches folded."""

    sides: tuple[Sides, ...]
    buckets: int
    width: int
    seed: int
    _made: dict[object, Any] = field(default_factory=dict, repr=False)

    def __reduce__(self) -> Any:
        """Pickles and copies leave out the hashes, which may be on any device."""
        return type(self), (self.sides, self.buckets, self.width, self.seed)

    @classmethod
    def of(
        cls, shapes: Iterable[Sequence[int]], buckets: int, seed: int, tables: Iterable[int] = ()
    ) -> "SketchMatrix":
        """The widest for these parameters, of which those at the places `tables` are embeddings.

        If they have no more entries than there are `buckets`, S'S = I.
        """
        matrices = list(map(_as_matrix, shapes))
        sizes = [height * width for height, width in matrices]
        buckets, most = min(buckets, sum(sizes)), max(_cap(sizes), buckets)
        sides = [_folded(*matrix, most, buckets) for matrix in matrices]
        for place in tables if sum(sizes) > buckets else ():
            sides[place] = sides[place]._replace(copies=_TABLE_COPIES)
        return cls(tuple(sides), buckets, buckets, seed)

    def describe(self) -> list[Any]:
        """The matrix as JSON, which `described` reads. It is part of the file format."""
        return [self.sides, self.buckets, self.width, self.seed]

    @classmethod
    def described(cls, parts: list[Any]) -> "SketchMatrix":
        return cls(tuple(Sides(*sides) for sides in parts[0]), *parts[1:])

    @property
    def n_params(self) -> int:
        return sum(sides.height * sides.width for sides in self.sides)

    @property
    def entries(self) -> int:
        """The numbers that are left after folding."""
        return sum(s.folded_height * s.folded_width * s.copies for s in self.sides)

    def _random(self, count: int, *stream: int) -> Array:
        """Integers below 2^63. NumPy keeps a bit generator's own stream the same for ever."""
        bits = np.random.PCG64(np.random.SeedSequence(self.seed, spawn_key=stream))
        return (bits.random_raw(count) >> 1).astype(np.int64)

    def hashes(self, device: torch.device, dtype: torch.dtype) -> dict[range, list[Hash]]:
        """Each parameter's hashes, by its columns, with signs in `dtype`."""
        if (device, dtype) not in self._made:
            hashes = defaultdict(list)
            for columns, sides, signs, shifts in self._drawn():
                rows, across = (
                    torch.tensor(part, dtype=dtype, device=device)
                    for part in (signs[: sides.height] * sides.copies**-0.5, signs[sides.height :])
                )
                hashes[columns].append(
                    Hash(sides, rows, across, torch.tensor(shifts, device=device))
                )
            self._made[device, dtype] = dict(hashes)
        made: dict[range, list[Hash]] = self._made[device, dtype]
        return made

    def _drawn(self) -> Iterator[tuple[range, Sides, Array, Array]]:
        """For each copy of each parameter: its columns, its sides, their signs and its shifts."""
        turns = self._random(self.entries // self.buckets + 1, 0) % self.buckets
        start = place = 0
        for number, sides in enumerate(self.sides):
            height, width, rows, length, copies = sides
            drawn = self._random(copies * (height + width), 1, number) % 2 * 2 - 1
            for copy, signs in enumerate(drawn.reshape(copies, -1)):
                own = rows if rows == height else max(1, rows - copy)  # so that other rows meet
                places = place + np.arange(height) % own * length
                shifts = (places + turns[places // self.buckets]) % self.buckets
                columns = range(start, start + height * width)
                yield columns, sides._replace(folded_height=own), signs, shifts
                place += rows * length
            start += height * width

    def _shuffle(self, device: torch.device) -> Tensor:
        if device not in self._made:
            order = self._random(self.buckets, 2).argsort(kind="stable")
            self._made[device] = torch.from_numpy(order).to(device)
        made: Tensor = self._made[device]
        return made

    def blank(self, like: Tensor, *shape: int) -> Tensor:
        """Empty buckets, (*shape, W), with room for a row to run past the last."""
        overrun = max(sides.folded_width for sides in self.sides)
        return like.new_zeros(*shape, self.buckets + overrun, dtype=kernels.state_dtype(like.dtype))

    def finished(self, filled: Tensor) -> Tensor:
        """The sketches, (..., k), from buckets that `blank` made. These are overwritten."""
        ring, overrun = filled[..., : self.buckets], filled[..., self.buckets :]
        ring[..., : overrun.shape[-1]] += overrun
        order = self._shuffle(ring.device).expand_as(ring)
        return kernels.folded(ring.gather(-1, order), self.width)

    def add(self, out: Tensor, columns: range, rows: Tensor) -> None:
        """Hash one parameter's `columns` of some `rows`, (M, Q), into the buckets `out` (M, W)."""
        followed = rows.requires_grad and torch.is_grad_enabled()
        sketch_rows = kernels.sketch_rows.__wrapped__ if followed else kernels.sketch_rows  # type: ignore[attr-defined]
        for sides, row_signs, signs, shifts in self.hashes(rows.device, rows.dtype)[columns]:
            matrices = rows.reshape(1, len(rows), sides.height, sides.width)
            row_signs, shifts = (t.expand(len(out), -1) for t in (row_signs, shifts))
            sketch_rows(out[:, None], matrices, row_signs, signs, shifts, sides.folded_width)

    def apply(self, rows: Tensor) -> Tensor:
        """`rows` (M, P) times S', (M, k). Autograd follows it."""
        out = self.blank(rows, len(rows))
        for columns in self.hashes(rows.device, rows.dtype):
            self.add(out, columns, rows[:, columns.start : columns.stop])
        return self.finished(out)

    def expand(self, sketches: Tensor, out: Tensor) -> Tensor:
        """Write `sketches` (T, k) times S to `out` (T, P), and return that."""
        largest = max(sides.height * sides.folded_width for sides in self.sides)
        step = at_once(len(out), 3 * (largest + self.buckets) * out.element_size())
        for some, offsets in zip(sketches.split(step), out.zero_().split(step), strict=True):
            ring = self.ring(some)
            for at, (first, *_) in self.hashes(out.device, out.dtype).items():
                target = offsets[:, at.start : at.stop].unflatten(1, first.sides[:2])
                self.rows(ring, at, total=target)
        return out

    def ring(self, sketches: Tensor) -> Tensor:
        """What each bucket reads of `sketches` (T, k), twice round the ring."""
        return sketches[:, self._shuffle(sketches.device).argsort() % self.width].repeat(1, 2)

    def rows(
        self, ring: Tensor, columns: range, ids: Tensor | None = None, total: Tensor | None = None
    ) -> Tensor:
        """A parameter of the offsets behind `ring`, or its rows `ids`, added to any `total`."""
        at = slice(None) if ids is None else ids
        for sides, row_signs, signs, shifts in self.hashes(ring.device, ring.dtype)[columns]:
            small = ring.unfold(1, sides.folded_width, 1)[:, shifts[at]]
            total = unfolded(small.mul_(row_signs[at, None]), signs, total)
        assert total is not None
        return total
