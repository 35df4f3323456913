"""A random matrix S, (k, P), that is never stored, with E[S'S] = I.

Each parameter is read as a matrix. Its rows and its columns take random signs, and a large one is
folded on both sides, which can be done to a layer's inputs and cotangents before they are
multiplied. The folded rows of all the parameters are then laid end to end around a ring of buckets,
each lap from a random place. Last, the buckets are mixed in small groups, shuffled and folded to k.

Two weights that share a bucket cannot be told apart. That matters where an example reads only a few
of them, as of an embedding's table, or a few carry most of its gradient. So each such row or column
reaches many buckets, if need be by hashing its parameter several times over, and no two share many.

With `layers`, the map is not linear. Each layer has a ring of its own, which is scaled to unit
length before the rings are added, so that every layer has the same say in a row.

S depends on its fields alone. Saved posteriors rely on every step from those fields to S.
"""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import scipy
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
#: The buckets that one row or column of a sparse matrix should reach.
_REACH = 64
#: Copies: the most, those of a sparse side that must be folded, and the fewest of a table.
_MOST_COPIES, _FOLDED_COPIES, _TABLE_COPIES = 16, 8, 4
#: The most signs that the copies of a parameter hold.
_SIGNS = 1 << 23
#: The least that the other side of a sparse matrix is folded to, over all its copies.
_DENSE_SIDE = 512
#: A side is taken to be sparse if it is this long, and this many times the other.
_LONG, _LOPSIDED = 4096, 16
#: The buckets that are mixed with each other.
_GROUP = 32
#: A layer's block below this share of the row's longest may be only rounding error. It is scaled
#: as if it had that length, and so stays short.
_FAINT = 1e-4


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

    @property
    def stacked(self) -> bool:
        """Whether it is all the copies of a single row, each with a sign and a shift."""
        return len(self.shifts) > self.sides.height


def _as_matrix(shape: Sequence[int]) -> tuple[int, int]:
    size = math.prod(shape)
    if len(shape) < 2:
        return 1, size
    height = size // shape[-1] if shape[-1] >= _FEATURES else shape[0]
    return height, size // height


def _side(length: int, wanted: float) -> int:
    return min(length, _VECTOR * math.ceil(max(wanted, length / _MOST_FOLDS) / _VECTOR))


def _folded(height: int, width: int, most: int, buckets: int) -> Sides:
    short = _side(min(height, width), math.sqrt(most))
    long = _side(max(height, width), most / short)
    rows, columns = (short, long) if height <= width else (long, short)
    return Sides(height, width, rows, min(columns, buckets))


def _sparse(height: int, width: int, most: int, buckets: int, axis: int) -> Sides:
    """The sides of a matrix of which an example may read just one row, or on `axis` 1 a column."""
    sparse, dense = (width, height) if axis else (height, width)
    fewest = _FOLDED_COPIES if sparse > buckets else 1 if axis else _TABLE_COPIES
    copies = max(fewest, min(_MOST_COPIES, -(-_REACH // dense)))
    copies = min(copies, max(_TABLE_COPIES, _SIGNS // sparse))
    sparse = min(sparse, buckets)
    dense = min(buckets, _side(dense, max(most / sparse, _DENSE_SIDE) / copies))
    return Sides(height, width, *((dense, sparse) if axis else (sparse, dense)), copies)


def _sparse_axis(height: int, width: int, known: int | None) -> int | None:
    """The axis along which a gradient may be sparse, given any that the model has shown."""
    axis, (short, long) = int(width >= height), sorted((height, width))
    if height == 1 or (known is None and long >= max(_LONG, _LOPSIDED * short)):
        return axis
    return known


def _apart(shifts: Array, buckets: int) -> Array:
    """Move some of the `shifts` a little, so that no two are equal."""
    order, ranks = shifts.argsort(kind="stable"), np.arange(len(shifts))
    gaps = np.maximum.accumulate(shifts[order] - ranks).clip(max=buckets - len(shifts))
    moved: Array = (gaps + ranks)[order.argsort()]
    return moved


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


def _followed(kernel: Callable[..., Any], operand: Tensor) -> Callable[..., Any]:
    """`kernel`, or its reference if autograd has to follow the `operand` through it."""
    return inspect.unwrap(kernel) if operand.requires_grad and torch.is_grad_enabled() else kernel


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
    #: False for a sketch that was saved or begun in format 2, which sparse rows may not survive.
    spread: bool = False
    #: For unit blocks, the number of each parameter's layer. `expand` ignores them.
    layers: Sequence[int] = ()
    _made: dict[object, Any] = field(default_factory=dict, repr=False)

    def __reduce__(self) -> Any:
        """Pickles and copies leave out the hashes, which may be on any device."""
        return self.described, (self.describe(),)

    @classmethod
    def of(
        cls,
        shapes: Iterable[Sequence[int]],
        buckets: int,
        seed: int,
        sparse: Mapping[int, int] | None = None,
        spread: bool = True,
    ) -> "SketchMatrix":
        """The widest for these parameters. If they have at most `buckets` entries, S'S = I.

        `sparse` maps the place of a matrix to 0 if an example may read few of its rows, as of an
        embedding's table, and to 1 for few of its columns.
        """
        matrices, sparse = list(map(_as_matrix, shapes)), sparse or {}
        sizes = [height * width for height, width in matrices]
        buckets, most = min(buckets, sum(sizes)), max(_cap(sizes), buckets)
        sides = [_folded(*matrix, most, buckets) for matrix in matrices]
        for place, (height, width) in enumerate(matrices) if sum(sizes) > buckets else ():
            if not spread:
                sides[place] = sides[place]._replace(copies=_TABLE_COPIES ** (place in sparse))
            elif (axis := _sparse_axis(height, width, sparse.get(place))) is not None:
                sides[place] = _sparse(height, width, most, buckets, axis)
        return cls(tuple(sides), buckets, buckets, seed, spread)

    def describe(self) -> list[Any]:
        """The matrix as JSON, which `described` reads. It is part of the file format."""
        linear = [self.sides, self.buckets, self.width, self.seed, self.spread]
        return [*linear, self.layers] if self.layers else linear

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

    @property
    def held(self) -> int:
        """The buckets that a row fills while it is sketched."""
        return self.buckets * (1 + max(self.layers, default=0))

    @cached_property
    def _layer_at(self) -> dict[int, int]:
        """Each parameter's layer, by its first column."""
        starts = accumulate((sides.height * sides.width for sides in self.sides), initial=0)
        return dict(zip(starts, self.layers, strict=False))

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
                    for part in (signs[: len(shifts)] * sides.copies**-0.5, signs[len(shifts) :])
                )
                hashes[columns].append(
                    Hash(sides, rows, across, torch.tensor(shifts, device=device))
                )
            self._made[device, dtype] = dict(hashes)
        made: dict[range, list[Hash]] = self._made[device, dtype]
        return made

    def _drawn(self) -> Iterator[tuple[range, Sides, Array, Array]]:
        """For each copy of each parameter: its columns, its sides, their signs and its shifts."""
        buckets, start, place = self.buckets, 0, 0
        turns = self._random(self.entries // buckets + 1, 0) % buckets
        for number, sides in enumerate(self.sides):
            height, width, rows, length, copies = sides
            columns, start = range(start, start + height * width), start + height * width
            drawn = self._random(copies * (height + width), 1, number) % 2 * 2 - 1
            starts = self._random(copies, 3, number) % buckets * (self.spread and copies > 1)
            if self.spread and height == 1 < copies and length == width:
                yield columns, sides, drawn[: copies + width], starts
                continue
            for copy, signs in enumerate(drawn.reshape(copies, -1)):
                # Each copy folds to a length of its own, so that other rows and columns meet.
                own = rows if rows == height else max(1, rows - copy)
                across = max(1, length - copy) if self.spread and length < width else length
                places = place + np.arange(own) * length
                shifts = (places + turns[places // buckets] + starts[copy]) % buckets
                shifts = _apart(shifts, buckets) if self.spread and own <= buckets else shifts
                folded = Sides(height, width, own, across, copies)
                yield columns, folded, signs, shifts[np.arange(height) % own]
                place += rows * length

    def _mixer(self, like: Tensor) -> Tensor | None:
        """The symmetric, orthogonal matrix that mixes each group of buckets, if any does."""
        if not self.spread or self.buckets < _GROUP:
            return None
        if (key := ("mixer", like.device, like.dtype)) not in self._made:
            self._made[key] = like.new_tensor(scipy.linalg.hadamard(_GROUP) / _GROUP**0.5)
        mixer: Tensor = self._made[key]
        return mixer

    def _shuffle(self, device: torch.device) -> Tensor:
        if device not in self._made:
            order = self._random(self.buckets, 2).argsort(kind="stable")
            self._made[device] = torch.from_numpy(order).to(device)
        made: Tensor = self._made[device]
        return made

    def blank(self, like: Tensor, *shape: int) -> Tensor:
        """Empty buckets, (*shape, W), with room for a row to run past the last.

        With `layers` there is a first axis for those, from which `own` picks.
        """
        overrun = max(sides.folded_width for sides in self.sides)
        shape = (self.held // self.buckets, *shape) if self.layers else shape
        return like.new_zeros(*shape, self.buckets + overrun, dtype=kernels.state_dtype(like.dtype))

    def own(self, blank: Tensor, columns: range) -> Tensor:
        """The buckets of `blank` that the parameter in `columns` is hashed into."""
        return blank[self._layer_at[columns.start]] if self.layers else blank

    def finished(self, filled: Tensor) -> Tensor:
        """The sketches, (..., k), from buckets that `blank` made. These are overwritten."""
        if self.layers:
            sketch_units = _followed(kernels.sketch_units, filled)
            ring = sketch_units(filled.flatten(1, -2), self.buckets, _FAINT)
            ring = ring.unflatten(0, filled.shape[1:-1])
        else:
            ring = kernels.wrapped(filled, self.buckets)
        operands = ring.flatten(0, -2), self._mixer(ring), self._shuffle(ring.device), self.width
        sketches: Tensor = _followed(kernels.sketch_rings, ring)(*operands)
        return sketches.unflatten(0, ring.shape[:-1])

    def add(self, out: Tensor, columns: range, rows: Tensor) -> None:
        """Hash one parameter's `columns` of some `rows`, (M, Q), into the buckets `out` (M, W)."""
        sketch_rows = _followed(kernels.sketch_rows, rows)
        for sides, row_signs, signs, shifts in self.hashes(rows.device, rows.dtype)[columns]:
            matrices = rows.reshape(1, len(rows), sides.height, sides.width)
            matrices = matrices.expand(-1, -1, len(shifts), -1)
            row_signs, shifts = (t.expand(len(out), -1) for t in (row_signs, shifts))
            sketch_rows(out[:, None], matrices, row_signs, signs, shifts, sides.folded_width)

    def apply(self, rows: Tensor) -> Tensor:
        """`rows` (M, P) times S', (M, k). Autograd follows it."""
        out = self.blank(rows, len(rows))
        for columns in self.hashes(rows.device, rows.dtype):
            self.add(self.own(out, columns), columns, rows[:, columns.start : columns.stop])
        return self.finished(out)

    def expand(self, sketches: Tensor, out: Tensor) -> Tensor:
        """Write `sketches` (T, k) times S to `out` (T, P), and return that."""
        largest = max(max(s.height, s.copies) * s.folded_width for s in self.sides)
        step = at_once(len(out), 3 * (largest + self.buckets) * out.element_size())
        for some, offsets in zip(sketches.split(step), out.zero_().split(step), strict=True):
            ring = self.ring(some)
            for at, (first, *_) in self.hashes(out.device, out.dtype).items():
                target = offsets[:, at.start : at.stop].unflatten(1, first.sides[:2])
                self.rows(ring, at, total=target)
        return out

    def ring(self, sketches: Tensor) -> Tensor:
        """What each bucket reads of `sketches` (T, k), twice round the ring."""
        places = self._shuffle(sketches.device).argsort() % self.width
        return kernels.mixed_in_groups(sketches[:, places], self._mixer(sketches), True).repeat(
            1, 2
        )

    def rows(
        self, ring: Tensor, columns: range, ids: Tensor | None = None, total: Tensor | None = None
    ) -> Tensor:
        """A parameter of the offsets behind `ring`, or its rows `ids`, added to any `total`."""
        every = slice(None)
        for one in self.hashes(ring.device, ring.dtype)[columns]:
            at = every if ids is None or one.stacked else ids
            small = ring.unfold(1, one.sides.folded_width, 1)[:, one.shifts[at]]
            small.mul_(one.row_signs[at, None])
            if one.stacked:
                small = small.sum(1, keepdim=True)[:, every if ids is None else ids]
            total = unfolded(small, one.column_signs, total)
        assert total is not None
        return total
