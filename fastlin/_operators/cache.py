"""Blocks of rows of the data set's Jacobian, and keeping them so that the model runs once."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from .._data import Batch
from .._jacobian import Jacobian
from .._jacobian.features import Features, Head
from .._likelihood import OutputHessian
from .store import Store

#: Features are joined into chunks of about this many bytes, each good for many steps in one call.
_CHUNK_BYTES = 1 << 25


class Block(NamedTuple):
    """Consecutive batches' rows of J. Batch i has rows `bounds[i]:bounds[i + 1]`."""

    jacobian: Jacobian
    bounds: list[int]
    #: What J D should come to, (M,). None means zero.
    target: Tensor | None = None
    #: For one batch: the batch, until the block is cached, and any weights on its rows.
    batch: Batch | None = None
    hessian: OutputHessian | None = None
    #: Whether the batches' steps are quickest one at a time, by `factored_steps`.
    stepwise: bool = False

    @property
    def nbytes(self) -> int:
        return self.jacobian.nbytes

    @classmethod
    def stack(cls, parts: Sequence["Block"]) -> "Block":
        """One block from those of single batches."""
        if len(parts) == 1:
            return parts[0]
        bounds = list(accumulate((part.jacobian.n_rows for part in parts), initial=0))
        jacobian = Jacobian.stack([part.jacobian for part in parts])
        return cls(jacobian, bounds, joined([part.target for part in parts]))

    def residual(self, offsets: Tensor) -> Tensor:
        """J D - r for each row D of `offsets`: (T, M)."""
        products = self.jacobian.jvp(offsets)
        return products if self.target is None else products.sub_(self.target)


def joined(targets: Sequence[Tensor | None]) -> Tensor | None:
    """Batches' targets, which are all None or all tensors, concatenated."""
    given = [target for target in targets if target is not None]
    return torch.cat(given) if given else None


class Chunk(NamedTuple):
    """As a `Block`, for a last layer: `features` (N, B), and `targets` (N, K) for its K classes."""

    features: Tensor
    targets: Tensor | None
    bounds: list[int]


class Cache:
    """Every batch's block, in order. If all are plain features of one layer, `head` is that layer.

    Features are kept without the model's outputs, which can be far larger.
    """

    def __init__(self, store: Store, n_params: int) -> None:
        self.store, self._n_params = store, n_params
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
        """Keep the next batch's block. Returns whether that could be done."""
        term = block.jacobian.features
        if term and term.slopes is None and self._head in (None, term.head):
            self._head = term.head
            targets = None if block.target is None else term.by_feature(block.target[None])[0]
            self._waiting.append((term.features, targets))
            self._waiting_bytes += term.features.nbytes
            if self._waiting_bytes >= min(_CHUNK_BYTES, self.store.budget // 4):
                self.flush()
            return True
        self.flush()
        self._only_features = False
        return self._append(block._replace(batch=None), 1)

    def _append(self, entry: Block | Chunk, batches: int) -> bool:
        if load := self.store.keep(entry):
            self._entries.append(load)
            self._firsts.append(len(self) + batches)
        return load is not None

    def flush(self) -> None:
        """Make a chunk of the features that are waiting. Call it after the last `add`."""
        if self._waiting:
            features, targets = zip(*self._waiting, strict=True)
            bounds = list(accumulate(map(len, features), initial=0))
            self._append(Chunk(torch.cat(features), joined(targets), bounds), len(features))
            self._waiting, self._waiting_bytes = [], 0

    def __getitem__(self, number: int) -> Block:
        at = bisect_right(self._firsts, number) - 1
        entry = self._entries[at]()
        if isinstance(entry, Block):
            return entry
        assert self._head is not None
        start, stop = entry.bounds[number - self._firsts[at] :][:2]
        term = Features(self._head, entry.features[start:stop], None, 1)
        unknown = term.features.new_full((), torch.nan).expand(stop - start, term.classes)
        target = None if entry.targets is None else entry.targets[start:stop].flatten()
        return Block(Jacobian.of(unknown, self._n_params, None, term), [0, unknown.numel()], target)

    def chunks(self, start: int = 0) -> Iterator[Chunk]:
        """The features from batch `start` on, for a cache with a `head`."""
        for load, first in zip(self._entries, self._firsts, strict=False):
            chunk = load()
            assert isinstance(chunk, Chunk)
            if len(bounds := chunk.bounds[max(0, start - first) :]) > 1:
                targets = None if chunk.targets is None else chunk.targets[bounds[0] :]
                yield Chunk(chunk.features[bounds[0] :], targets, [b - bounds[0] for b in bounds])
