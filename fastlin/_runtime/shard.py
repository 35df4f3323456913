"""Which part of the T x P state a rank holds, and putting the parts together."""

import tempfile
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from . import memory
from .ranks import Ranks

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

    ranks: Ranks
    samples: int
    split: Split = "samples"

    @property
    def by_samples(self) -> bool:
        return self.ranks.size > 1 and self.split != "columns"

    @property
    def by_columns(self) -> bool:
        return self.ranks.size > 1 and self.split == "columns"

    def _owned(self, rank: int) -> range:
        size = self.ranks.size
        return range(self.samples * rank // size, self.samples * (rank + 1) // size)

    @property
    def rows(self) -> range:
        """The samples that this rank works on."""
        if not self.by_samples:
            return range(self.samples)
        return self._owned(self.ranks.rank) or range(1)

    @property
    def most_rows(self) -> int:
        """The most samples on any rank. Plans go by this, so that all take the same steps."""
        return -(-self.samples // self.ranks.size) if self.by_samples else self.samples

    def columns(self, n_params: int) -> range:
        if not self.by_columns:
            return range(n_params)
        each = -(-n_params // self.ranks.size)
        return range(each * self.ranks.rank, each * (self.ranks.rank + 1))

    def sum_samples(self, values: Tensor) -> Tensor:
        """Sums over all the samples, given sums over this rank's."""
        if not self.by_samples:
            return values
        return self.ranks.all_reduce(
            values if self._owned(self.ranks.rank) else torch.zeros_like(values)
        )

    def sum_columns(self, values: Tensor) -> Tensor:
        """Sums over all the columns, given sums over this rank's."""
        return self.ranks.all_reduce(values) if self.by_columns else values

    def all_samples(self, values: Tensor) -> Tensor:
        """A row for every sample, given this rank's. Rows after the samples stay at the end."""
        if not self.by_samples:
            return values
        own = len(self.rows)
        padded = values.new_zeros(self.most_rows, *values.shape[1:])
        padded[:own] = values[:own]
        parts = [
            part[: len(self._owned(r))] for r, part in enumerate(self.ranks.all_gather(padded))
        ]
        return torch.cat((*parts, values[own:]))

    def some_columns(self, offsets: Tensor) -> Tensor:
        """A few thousand evenly spaced columns from each rank, with a row for every sample."""
        seen = self.all_samples(offsets[:, :: max(1, offsets.shape[1] // _COLUMNS_SEEN)])
        return torch.cat(tuple(self.ranks.all_gather(seen)), 1) if self.by_columns else seen

    def part(self, whole: Tensor, *, samples: bool = True, columns: bool = True) -> Tensor:
        """This rank's share of a matrix whose rows are `samples`, or its columns `columns`."""
        if self.by_samples and samples:
            return torch.cat((whole[self.rows.start : self.rows.stop], whole[self.samples :]))
        if self.by_columns and columns:
            own = self.columns(whole.shape[1])
            piece = whole[:, own.start : own.stop]
            return torch.nn.functional.pad(piece, (0, len(own) - piece.shape[1]))
        return whole

    def whole(self, part: Tensor, n_params: int | None, *, samples: bool = True) -> Tensor:
        """The inverse of `part`, on the first rank. Without `n_params`, columns are not shared."""
        if not (self.by_samples and samples) and not (self.by_columns and n_params):
            return part
        height = len(part) + self.samples - len(self.rows)
        first = self.ranks.rank == 0
        shape = height * first, (n_params if self.by_columns and n_params else part.shape[1])
        out, step = _empty_or_mapped(shape, part.dtype), max(1, _WINDOW // height)
        for start in range(0, part.shape[1], step):
            window = part[:, start : start + step]
            pieces = (
                self.ranks.all_gather(window) if self.by_columns else [self.all_samples(window)]
            )
            for rank, piece in enumerate(pieces if first else ()):
                target = out[:, rank * part.shape[1] + start :][:, : piece.shape[1]]
                target.copy_(piece[:, : target.shape[1]])
        return out


def _empty_or_mapped(shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    """An empty CPU tensor: in memory if there is plenty, or else in a temporary file."""
    size, cpu = shape[0] * shape[1] * dtype.itemsize, torch.device("cpu")
    if size <= memory.available(cpu) // 4:
        return torch.empty(shape, dtype=dtype, device=cpu)
    with tempfile.TemporaryFile(prefix="fastlin-") as file:  # the mapping outlives it
        return torch.from_numpy(np.memmap(file, np.uint8, "w+", 0, (size,))).view(dtype).view(shape)
