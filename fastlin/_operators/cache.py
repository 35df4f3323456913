"""Blocks of rows of the data set's Jacobian, and keeping them so that the model runs once."""

import io
import pickle
import tempfile
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from .._data import Batch
from .._jacobian import Jacobian
from .._jacobian.features import Features, Head
from .._runtime.errors import FastlinError
from .._runtime.memory import allocate_padded, row_stride

#: Features are joined into chunks of about this many bytes, each good for many steps in one call.
_CHUNK_BYTES = 1 << 25
T = TypeVar("T")


class Block(NamedTuple):
    """Consecutive batches' rows of J. Batch i has rows `bounds[i]:bounds[i + 1]`."""

    jacobian: Jacobian
    bounds: list[int]
    #: What J D should come to, (M,). None means zero.
    target: Tensor | None = None
    #: For one batch: the batch, until the block is cached.
    batch: Batch | None = None
    #: Whether the batches' steps are quickest one at a time, by `factored_steps`.
    stepwise: bool = False
    #: For one batch with missing labels: which outputs have one. The others are zero.
    observed: Tensor | None = None

    @property
    def nbytes(self) -> int:
        return self.jacobian.nbytes

    @classmethod
    def stack(cls, parts: Sequence["Block"]) -> "Block":
        """Join the blocks of single batches into one block."""
        if len(parts) == 1:
            return parts[0]
        bounds = list(accumulate((part.jacobian.n_rows for part in parts), initial=0))
        jacobian = Jacobian.stack([part.jacobian for part in parts])
        return cls(jacobian, bounds, joined([part.target for part in parts]))

    def residual(self, offsets: Tensor) -> Tensor:
        """J D - r for each row D of `offsets`: (T, M)."""
        self.jacobian.require_products(len(offsets))
        products = self.jacobian.jvp(offsets)
        return products if self.target is None else products.sub_(self.target)


def joined(targets: Sequence[Tensor | None]) -> Tensor | None:
    """Batches' targets, which are all None or all tensors, concatenated."""
    given = [target for target in targets if target is not None]
    return torch.cat(given) if given else None


class Chunk(NamedTuple):
    """A last layer's cached batches: `features` (N, B), and `targets` (N, K) for K classes."""

    features: Tensor
    targets: Tensor | None
    bounds: list[int]


class Cache:
    """Every batch's block, in order. If all are plain features of one layer, `head` is that layer.

    Features are kept without the model's outputs, which can be far larger.
    """

    def __init__(self, store: "Store", n_params: int, written_out: bool = False) -> None:
        """If `written_out`, the head has one class, and a block has its features as plain rows."""
        self.store, self.n_params, self.written_out = store, n_params, written_out
        #: Whether it outlasts its `DatasetJacobian`. Its file then closes when it is dropped.
        self.shared = False
        weakref.finalize(self, store.close)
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
            targets = None if block.target is None else term.by_feature(block.target[None])[0]
            self.add_features(term.head, term.features, targets)
            return True
        self.flush()
        self._only_features = False
        return self._append(
            block._replace(
                batch=None, observed=None if block.observed is None else block.observed.clone()
            ),
            1,
        )

    def add_features(self, head: Head, features: Tensor, targets: Tensor | None) -> None:
        """Keep the next batch as a `head`'s `features` (N, B), with any `targets` (N, K)."""
        self._head = head
        self._waiting.append((features, targets))
        self._waiting_bytes += features.nbytes
        if self._waiting_bytes >= min(_CHUNK_BYTES, self.store.budget // 4):
            self.flush()

    def add_chunk(self, head: Head, chunk: Chunk) -> None:
        """Keep several batches of a `head`'s features, as `chunks` gave them."""
        self.flush()
        self._head = head
        self._append(chunk, len(chunk.bounds) - 1)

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
        if self.written_out:
            return Block(Jacobian.of_matrix(unknown, term.features), [0, len(unknown)], target)
        return Block(Jacobian.of(unknown, self.n_params, None, term), [0, unknown.numel()], target)

    def chunks(self, start: int = 0) -> Iterator[Chunk]:
        """The features from batch `start` on, for a cache with a `head`."""
        for load, first in zip(self._entries, self._firsts, strict=False):
            chunk = load()
            assert isinstance(chunk, Chunk)
            if len(bounds := chunk.bounds[max(0, start - first) :]) > 1:
                targets = None if chunk.targets is None else chunk.targets[bounds[0] :]
                yield Chunk(chunk.features[bounds[0] :], targets, [b - bounds[0] for b in bounds])


class Store:
    """Holds objects whose tensors stay in memory up to `budget` bytes, and on disk after that."""

    def __init__(self, budget: int, device: torch.device) -> None:
        self.budget, self.device = budget, device
        self.resident = self.spilled = 0
        self._file: IO[bytes] | None = None
        self._mapping: np.memmap[Any, Any] | None = None

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    @contextmanager
    def mapped(self) -> Iterator[None]:
        """Inside this, what is on disk comes back on the CPU, as views of one mapping."""
        self._mapping = None if self._file is None else np.memmap(self._file, np.uint8, "r+")
        try:
            yield
        finally:
            self._mapping = None

    def keep(self, value: T) -> Callable[[], T] | None:
        """A function that gives `value` back, or None if it holds a graph and does not fit."""
        tensors: list[Tensor] = []

        class Splitter(pickle.Pickler):
            def persistent_id(self, part: Any) -> int | None:
                if not isinstance(part, Tensor):
                    return None
                tensors.append(part)
                return len(tensors) - 1

        # Pickling only parts an object from its tensors. These bytes never leave the process.
        skeleton = io.BytesIO()
        try:
            Splitter(skeleton).dump(value)
        except (TypeError, RuntimeError, AttributeError, pickle.PicklingError):
            self.resident += getattr(value, "nbytes", 0)
            return (lambda: value) if self.resident <= self.budget else None
        size = sum(tensor.nbytes for tensor in tensors)
        fits = self.resident + size <= self.budget
        self.resident += size if fits else 0
        loaders = [self._resident(t) if fits or not t.ndim else self._spill(t) for t in tensors]

        class Reader(pickle.Unpickler):
            def persistent_load(self, index: int) -> Tensor:
                return loaders[index]()

        def load() -> T:
            return Reader(io.BytesIO(skeleton.getvalue())).load()

        tensors.clear()
        if not fits:
            return load
        kept = load()
        loaders.clear()  # a class is freed only by the garbage collector
        return lambda: kept

    @staticmethod
    def _resident(tensor: Tensor) -> Callable[[], Tensor]:
        """Keep `tensor` in memory. A view is copied: its base may be large, or be overwritten."""
        if tensor.ndim == 2 and tensor.stride(1) == 1:
            if tensor.shape[1] < tensor.stride(0) == row_stride(tensor.shape[1], tensor.device):
                rows = allocate_padded(tensor.shape, tensor.dtype, tensor.device, zero=False)
                rows.copy_(tensor)
                return lambda: rows
        own = (
            tensor
            if tensor._base is None and tensor.untyped_storage().nbytes() <= tensor.nbytes
            else tensor.clone()
        )
        return lambda: own

    def _spill(self, tensor: Tensor) -> Callable[[], Tensor]:
        if not tensor.numel():
            return self._resident(tensor)
        shape, dtype, size = tensor.shape, tensor.dtype, tensor.nbytes
        offset = self.spilled + -self.spilled % 64
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="fastlin-")
            self._file.seek(offset)
            self._file.write(tensor.contiguous().flatten().cpu().view(torch.uint8).numpy().data)
            self._file.flush()
        except OSError as error:
            raise FastlinError(
                "Features or sketched rows past the memory budget could not be written to a "
                f"temporary file: {error}. Point TMPDIR at a larger disk, or raise `memory`."
            ) from error
        self.spilled = offset + size
        file = self._file

        def load() -> Tensor:  # mapped only while in use, so the pages do not stay resident
            if self._mapping is not None:
                return torch.from_numpy(self._mapping[offset:][:size]).view(dtype).view(shape)
            raw = torch.from_numpy(np.memmap(file, np.uint8, "r+", offset, (size,)))
            return raw.view(dtype).view(shape).to(self.device)

        return load
