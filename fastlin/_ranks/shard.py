"""Which part of the T x P state a rank holds, and putting the parts together."""

import tempfile
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from .. import _memory
from .team import Team

#: With "samples", each rank takes every batch, for some of the samples. With "features" it also
#: has some of the samples, but runs the backbone on some of the batches. With "columns" it writes
#: the rows of some of the batches, and holds some of the columns of every sample.
Split = Literal["samples", "features", "columns"]

#: Entries that each rank sends at once when the state is put together.
_WINDOW = 1 << 22
_COLUMNS_SEEN = 4096


@dataclass(frozen=True)
class Shard:
    """A rank's share of T `samples`. A state may have further rows, such as the mean, after them.

    A rank for which no sample is left works on a spare one, which counts for nothing. Columns are
    padded to the same number on every rank.
    """

    team: Team
    samples: int
    split: Split = "samples"

    @property
    def by_samples(self) -> bool:
        return self.team.size > 1 and self.split != "columns"

    @property
    def by_columns(self) -> bool:
        return self.team.size > 1 and self.split == "columns"

    def _owned(self, rank: int) -> range:
        size = self.team.size
        return range(self.samples * rank // size, self.samples * (rank + 1) // size)

    @property
    def rows(self) -> range:
        """The samples that this rank works on."""
        if not self.by_samples:
            return range(self.samples)
        return self._owned(self.team.rank) or range(1)

    @property
    def most_rows(self) -> int:
        """On any rank. Plans go by this, so that every rank takes the same steps."""
        return -(-self.samples // self.team.size) if self.by_samples else self.samples

    def columns(self, width: int) -> range:
        if not self.by_columns:
            return range(width)
        each = -(-width // self.team.size)
        return range(each * self.team.rank, each * (self.team.rank + 1))

    def count(self, offsets: Tensor) -> int:
        """The samples on all ranks, given this one's."""
        return self.samples if self.by_samples else len(offsets)

    def sum_samples(self, values: Tensor) -> Tensor:
        """From sums over this rank's samples."""
        if not self.by_samples:
            return values
        return self.team.sum(values if self._owned(self.team.rank) else torch.zeros_like(values))

    def sum_columns(self, values: Tensor) -> Tensor:
        """From sums over this rank's columns."""
        return self.team.sum(values) if self.by_columns else values

    def all_samples(self, values: Tensor) -> Tensor:
        """From a row for each of this rank's samples. Further rows are the same on every rank."""
        if not self.by_samples:
            return values
        own = len(self.rows)
        padded = values.new_zeros(self.most_rows, *values.shape[1:])
        padded[:own] = values[:own]
        parts = [part[: len(self._owned(r))] for r, part in enumerate(self.team.gather(padded))]
        return torch.cat((*parts, values[own:]))

    def some_columns(self, offsets: Tensor) -> Tensor:
        """A few thousand of each rank's, for every sample."""
        seen = self.all_samples(offsets[:, :: max(1, offsets.shape[1] // _COLUMNS_SEEN)])
        return torch.cat(tuple(self.team.gather(seen)), 1) if self.by_columns else seen

    def part(self, whole: Tensor, *, samples: bool = True, columns: bool = True) -> Tensor:
        """This rank's share of a matrix whose rows are `samples`, or its columns `columns`."""
        if self.by_samples and samples:
            return torch.cat((whole[self.rows.start : self.rows.stop], whole[self.samples :]))
        if self.by_columns and columns:
            own = self.columns(whole.shape[1])
            piece = whole[:, own.start : own.stop]
            return torch.nn.functional.pad(piece, (0, len(own) - piece.shape[1]))
        return whole

    def whole(self, part: Tensor, width: int | None, *, samples: bool = True) -> Tensor:
        """The inverse of `part`, on the first rank. Without a `width`, columns are not shared."""
        if not (self.by_samples and samples) and not (self.by_columns and width):
            return part
        height = len(part) + self.samples - len(self.rows)
        first = self.team.rank == 0
        shape = height * first, (width if self.by_columns and width else part.shape[1])
        out, step = _roomy(shape, part.dtype), max(1, _WINDOW // height)
        for start in range(0, part.shape[1], step):
            window = part[:, start : start + step]
            pieces = self.team.gather(window) if self.by_columns else [self.all_samples(window)]
            for rank, piece in enumerate(pieces if first else ()):
                target = out[:, rank * part.shape[1] + start :][:, : piece.shape[1]]
                target.copy_(piece[:, : target.shape[1]])
        return out


def _roomy(shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    """In main memory if there is plenty, and otherwise in a temporary file."""
    size, cpu = shape[0] * shape[1] * dtype.itemsize, torch.device("cpu")
    if size <= _memory.available(cpu) // 4:
        return torch.empty(shape, dtype=dtype, device=cpu)
    with tempfile.TemporaryFile(prefix="fastlin-") as file:  # the mapping outlives it
        return torch.from_numpy(np.memmap(file, np.uint8, "w+", 0, (size,))).view(dtype).view(shape)


#: For a state that one process holds all of.
WHOLE = Shard(Team(), 0)
