"""Sets of columns of the state."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

#: The fewest columns for which vector accesses repay one more launch.
_WORTH_A_LAUNCH = 1 << 16


class Segments:
    """Disjoint ranges of state columns. A matrix of rows holds them side by side, in order.

    Those made by `spaced` may leave `gaps` between them there, which must hold zeros.
    """

    def __init__(self, ranges: Iterable[tuple[int, int]], multiple: int = 1) -> None:
        """`ranges` are (start, stop) pairs, in any order; they are sorted and merged."""
        merged: list[tuple[int, int]] = []
        for start, stop in sorted(ranges):
            if merged and start <= merged[-1][1]:
                merged[-1] = merged[-1][0], max(stop, merged[-1][1])
            elif stop > start:
                merged.append((start, stop))
        self.ranges = tuple(merged)
        #: The width of a matrix of rows.
        self.width = 0
        self.gaps: list[slice] = []
        starts = []
        for start, stop in merged:
            if stop - start >= _WORTH_A_LAUNCH and (gap := (start - self.width) % multiple):
                self.gaps.append(slice(self.width, self.width + gap))
                self.width += gap
            starts.append(self.width)
            self.width += stop - start
        self._starts = tuple(starts)
        self._hash = hash((self.ranges, self._starts))
        self._complements: dict[int, Segments] = {}
        self._spaced: dict[int, Segments] = {}

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Segments)
            and self.ranges == other.ranges
            and self._starts == other._starts
        )

    def __hash__(self) -> int:
        return self._hash

    def __iter__(self) -> Iterator[tuple[slice, slice]]:
        """Each range's columns in the state, and in a matrix of rows."""
        for (start, stop), packed in zip(self.ranges, self._starts, strict=True):
            yield slice(start, stop), slice(packed, packed + stop - start)

    def packed(self, column: int) -> int:
        """Return where the state's `column` lies in a matrix of rows."""
        at = bisect_right(self.ranges, (column + 1,)) - 1
        return self._starts[at] + column - self.ranges[at][0]

    def complement(self, width: int) -> "Segments":
        """The other columns of a state of `width` columns."""
        if width not in self._complements:
            edges = [0, *(edge for pair in self.ranges for edge in pair), width]
            self._complements[width] = Segments(zip(edges[::2], edges[1::2], strict=True))
        return self._complements[width]

    def spaced(self, multiple: int) -> "Segments":
        """Return segments whose long ranges start at the state's offsets, modulo `multiple`."""
        if multiple not in self._spaced:
            self._spaced[multiple] = Segments(self.ranges, multiple)
        return self._spaced[multiple]

    def tiles(self, length: int, multiple: int, rows: bool = True) -> tuple[Tensor, Tensor]:
        """Two int64 tables (tiles, 3) of state column, packed column and length, up to `length`.

        Every entry of the first is a `multiple`, and the second has the ragged rest. If the first
        would not repay a launch of its own, the second has everything. Without `rows`, the packed
        columns are the state's own.
        """
        every = [(s.start, (p if rows else s).start, s.stop - s.start) for s, p in self]
        bulk: list[tuple[int, int, int]] = []
        ragged: list[tuple[int, int, int]] = []
        for state, packed, size in every:
            head = size if (state - packed) % multiple else min(size, -state % multiple)
            end = size - (size - head) % multiple
            bulk.append((state + head, packed + head, end - head))
            ragged += (state, packed, head), (state + end, packed + end, size - end)
        if any(run[2] for run in ragged) and sum(run[2] for run in bulk) < _WORTH_A_LAUNCH:
            bulk, ragged = [], every
        return _table(bulk, length), _table(ragged, length)


def _table(runs: list[tuple[int, int, int]], length: int) -> Tensor:
    parts = [torch.empty(0, 3, dtype=torch.int64, device="cpu")]
    for state, packed, size in runs:
        if size:
            at = torch.arange(0, size, length, device="cpu")
            parts.append(torch.stack((at + state, at + packed, (size - at).clamp(max=length)), 1))
    return torch.cat(parts)
