"""Every batch's Jacobian and target, kept so that the model sees the data once."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from .features import Features, Head
from .operator import Jacobian
from .store import Store

#: Features are joined into chunks of about this many bytes, each good for many steps in one call.
_CHUNK_BYTES = 1 << 25


class Block(NamedTuple):
    """Rows `bounds[i]:bounds[i + 1]` of `jacobian` and `target` are one step's. None means zero."""

    jacobian: Jacobian
    target: Tensor | None
    bounds: list[int]

    @property
    def nbytes(self) -> int:
        return self.jacobian.nbytes

    @classmethod
    def stack(cls, parts: list["Block"]) -> "Block":
        """Single batches, one under another."""
        if len(parts) == 1:
            return parts[0]
        targets = [part.target for part in parts if part.target is not None]
        bounds = list(accumulate((part.jacobian.height for part in parts), initial=0))
        jacobian = Jacobian.stack([part.jacobian for part in parts])
        return cls(jacobian, torch.cat(targets) if targets else None, bounds)

    def residual(self, offsets: Tensor) -> Tensor:
        products = self.jacobian.jvp(offsets)
        return products if self.target is None else products.sub_(self.target)


class Turns(Block):
    """Equal batches whose Jacobian has `layers`, and whose steps are quickest one at a time."""


class Chunk(NamedTuple):
    """The features (N, B) and targets (N, K) of consecutive batches."""

    features: Tensor
    targets: Tensor | None
    bounds: list[int]


class Cache:
    """Batches in order. If all are plain features of one layer, `head` is that layer."""

    def __init__(self, store: Store, width: int) -> None:
        self.store, self._width = store, width
        self._entries: list[Callable[[], Block | Chunk]] = []
        self._firsts = [0]  # the number of each entry's first batch
        self._waiting: list[tuple[Tensor, Tensor | None]] = []
        self._waiting_bytes = 0
        self._head: Head | None = None
        self._only_features = True

    def __len__(self) -> int:
        return self._firsts[-1]

    @property
    def head(self) -> Head | None:
        return self._head if self._only_features else None

    def add(self, block: Block) -> bool:
        """Whether the batch could be kept."""
        term = block.jacobian.terms[0][1] if block.jacobian.terms else None
        if isinstance(term, Features) and term.slopes is None and self._head in (None, term.head):
            self._head = term.head
            targets = None if block.target is None else term.by_feature(block.target[None])[0]
            self._waiting.append((term.features, targets))
            self._waiting_bytes += term.features.nbytes
            if self._waiting_bytes >= min(_CHUNK_BYTES, self.store.room // 4):
                self.flush()
            return True
        self.flush()
        self._only_features = False
        return self._append(block, 1)

    def _append(self, entry: Block | Chunk, batches: int) -> bool:
        if load := self.store.keep(entry):
            self._entries.append(load)
            self._firsts.append(len(self) + batches)
        return load is not None

    def flush(self) -> None:
        if self._waiting:
            features = [rows for rows, _ in self._waiting]
            targets = [rows for _, rows in self._waiting if rows is not None]
            bounds = list(accumulate(map(len, features), initial=0))
            chunk = Chunk(torch.cat(features), torch.cat(targets) if targets else None, bounds)
            self._append(chunk, len(features))
            self._waiting, self._waiting_bytes = [], 0

    def __getitem__(self, number: int) -> Block:
        at = bisect_right(self._firsts, number) - 1
        entry = self._entries[at]()
        if isinstance(entry, Block):
            return entry
        assert self._head is not None
        start, stop = entry.bounds[number - self._firsts[at] :][:2]
        term = Features(self._head, entry.features[start:stop], None, 1)
        outputs = term.features.new_zeros(()).expand(
            stop - start, term.classes
        )  # only their number is used
        target = None if entry.targets is None else entry.targets[start:stop].flatten()
        return Block(Jacobian.of(outputs, self._width, None, term), target, [0, outputs.numel()])

    def chunks(self) -> Iterator[Chunk]:
        """For a cache with a `head`."""
        for load in self._entries:
            chunk = load()
            assert isinstance(chunk, Chunk)
            yield chunk
