"""Sets of columns of the state."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor


class Segments:
    """Disjoint ranges of state columns. A matrix of rows holds them side by side, in order."""

    def __init__(self, ranges: Iterable[tuple[int, int]]) -> None:
        """`ranges` are (start, stop) pairs, in any order; they are sorted and merged."""
        merged: list[tuple[int, int]] = []
        for start, stop in sorted(ranges):
            if merged and start <= merged[-1][1]:
                merged[-1] = merged[-1][0], max(stop, merged[-1][1])
            elif stop > start:
                merged.append((start, stop))
        self.ranges = tuple(merged)
        self.width = sum(stop - start for start, stop in merged)
        self._complements: dict[int, Segments] = {}
        self._tables: dict[tuple[torch.device, int], Tensor] = {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Segments) and self.ranges == other.ranges

    def __hash__(self) -> int:
        return hash(self.ranges)

    def __iter__(self) -> Iterator[tuple[slice, slice]]:
        """Each range's columns in the state, and in a matrix of rows."""
        packed = 0
        for start, stop in self.ranges:
            yield slice(start, stop), slice(packed, packed + stop - start)
            packed += stop - start

    def complement(self, width: int) -> "Segments":
        """The other columns of a state of `width` columns."""
        if width not in self._complements:
            edges = [0, *(edge for pair in self.ranges for edge in pair), width]
            self._complements[width] = Segments(zip(edges[::2], edges[1::2], strict=True))
        return self._complements[width]

    def tiles(self, length: int, device: torch.device) -> Tensor:
        """An int64 table (tiles, 3) of state column, packed column and length, at most `length`."""
        if (device, length) not in self._tables:
            parts = [torch.empty(0, 3, dtype=torch.int64, device="cpu")]
            for state, packed in self:
                size = state.stop - state.start
                at = torch.arange(0, size, length, device="cpu")
                columns = at + state.start, at + packed.start, (size - at).clamp(max=length)
                parts.append(torch.stack(columns, 1))
            self._tables[device, length] = torch.cat(parts).to(device, non_blocking=True)
        return self._tables[device, length]
