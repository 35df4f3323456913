"""Passes over the user's data."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

from .._digest import digest
from .._errors import FastlinError
from . import shuffling
from .batch import Batch, Inputs, as_batch, is_array


def _is_pair(data: Any) -> bool:
    """Whether a list is `[x, y]`, as a loader yields it, and not two batches."""
    return (
        isinstance(data, list)
        and len(data) == 2
        and all(map(is_array, data))
        and data[0].shape[:1] == data[1].shape[:1]
        and data[0].ndim != data[1].ndim
    )


class Batches:
    """The data as a sequence of batches. Batches that the user made are never split or merged."""

    def __init__(self, data: Any, batch_size: int | None, default_size: int = 32) -> None:
        self.size = batch_size or default_size
        #: All the examples at once, if that is how they came.
        self.whole: Batch | None = None
        self._examples = 0
        self._source: Iterable[Any] = ()
        #: Whether the batches are made here, rather than by the user.
        self.made_here = True
        if type(data) is TensorDataset:
            data = tuple(data.tensors)
        if isinstance(data, tuple | Mapping) or is_array(data) or _is_pair(data):
            self._hold(as_batch(data, 0))
        elif isinstance(data, Dataset):
            # Its own generator: a loader otherwise draws from the global one on every pass.
            self._source = DataLoader(data, batch_size=self.size, generator=torch.Generator())
        elif isinstance(data, str | bytes) or not isinstance(data, Iterable):
            raise FastlinError(
                "The data must be a DataLoader, a Dataset, a list of batches or a tuple (x, y) of "
                f"tensors or arrays, not a {type(data).__name__}."
            )
        elif batch_size not in (None, getattr(data, "batch_size", None)):
            raise FastlinError(
                f"batch_size={batch_size} was given, but the data already comes in batches, which "
                "are never split or merged. Leave batch_size out, or pass a Dataset or tensors."
            )
        else:
            self._source, self.made_here = data, False
        #: Whether every pass gives the same batches.
        self.fixed = self.whole is not None or isinstance(self._source, list)
        self.repeatable = not isinstance(self._source, Iterator)
        self.count = -(-self._examples // self.size) if self.whole else self._length(self._source)
        self._peeked: list[Batch] = []
        self._open: Iterator[Batch] | None = None
        #: The generators as the present pass began, and digests of its batches, if `place` is used.
        self._trail: tuple[dict[str, Any], list[str]] | None = None
        self._resuming: dict[str, Any] | None = None

    def _hold(self, whole: Batch) -> None:
        examples = whole.inputs.examples()
        if examples is None:
            shapes = [tuple(tensor.shape) for tensor in whole.inputs.tensors()]
            raise FastlinError(
                f"The inputs, of shapes {shapes}, have no common first axis to take batches along. "
                "Pass tensors or arrays with one row for each example, or a list of batches."
            )
        if whole.labels is not None and whole.labels.shape[:1] != (examples,):
            raise FastlinError(
                f"There are {examples} inputs, but the labels have shape "
                f"{tuple(whole.labels.shape)}. Give one label for each input."
            )
        self.whole, self._examples = whole, examples

    @staticmethod
    def _length(source: Any) -> int | None:
        try:
            return len(source) if isinstance(source, Sized) else None
        except TypeError:  # a loader over an iterable data set
            return None

    def keep_whole(self) -> None:
        """Make data that came all at once a single batch."""
        self.size, self.count = self._examples, 1

    def typical_size(self) -> int:
        return self.size if self.made_here else self.head(1)[0].inputs.examples() or self.size

    def _at(self, number: int) -> Batch:
        if self.whole is not None:
            return self.whole.part(number * self.size, (number + 1) * self.size, number)
        assert isinstance(self._source, list)
        return as_batch(self._source[number], number)

    def _fresh(self) -> Iterator[Batch]:
        if self._trail is not None:
            self._trail = shuffling.capture(self._source), []
        if self.fixed:
            batches = map(self._at, range(self.count or 0))
        else:
            batches = (as_batch(item, number) for number, item in enumerate(self._source))  # type: ignore[assignment]
        seen = 0
        for seen, batch in enumerate(batches, 1):
            if _is_empty(batch.inputs):
                raise FastlinError(f"Batch {seen - 1} is empty. Leave it out of the data.")
            if self._trail is not None:
                self._trail[1].append(digest([*batch.inputs.tensors(), batch.labels])[:16])
            yield batch
        if not seen:
            raise FastlinError(
                "The data is empty. Pass at least one example; if it is an iterator that has "
                "already been used, pass a list or a DataLoader."
            )
        self.count = seen

    def head(self, count: int) -> list[Batch]:
        """The first batches of the first pass, which still yields them."""
        if self._open is None and not self._peeked:
            self._open = self._fresh()
        if self._open is not None:
            self._peeked += islice(self._open, max(0, count - len(self._peeked)))
        return self._peeked[:count]

    def last(self) -> Batch | None:
        """The last batch, or one of its size, if that can be had without a pass over the data."""
        if self.fixed and self.count:
            return self._at(self.count - 1)
        loader, first = self._source, self.head(1)[0]
        if isinstance(loader, DataLoader) and loader.batch_size and not loader.drop_last:
            short = (self._length(loader.sampler) or 0) % loader.batch_size
            if short and first.inputs.examples() == loader.batch_size:
                return first.part(0, short, -1)
        return None

    def __iter__(self) -> Iterator[Batch]:
        rest, self._open = self._open, None
        return self._fresh() if rest is None else chain(self._peeked, rest)

    def is_first(self, batch: Batch) -> bool:
        """Whether `batch` is the same as `head` gives first."""
        return batch.number == 0 and (self.fixed or batch is self._peeked[0])

    def generators(self) -> dict[str, Any] | None:
        """The state of whatever may shuffle the data. From now on, `place` can be asked for."""
        self._trail = shuffling.capture(self._source), []
        return None if self.fixed else self._trail[0]

    def rewind_generators(self, states: dict[str, Any] | None) -> None:
        if states is not None and not self.fixed:
            shuffling.rewind(self._source, states)

    def identity(self) -> list[object]:
        """Enough to tell this data from other data, short of reading a loader through."""
        known = map(self._at, range(self.count or 0)) if self.fixed else self.head(1)
        tensors = (t for batch in known for t in (*batch.inputs.tensors(), batch.labels))
        return [self._length(self._source), digest(tensors)]

    def place(self, taken: int) -> dict[str, Any] | None:
        """What `resume` needs to go on after `taken` batches of the present pass."""
        if self.fixed or self._trail is None or not taken:
            return None
        return {"generators": self._trail[0], "last": self._trail[1][taken - 1]}

    def resume(self, place: dict[str, Any] | None, *, restart: bool) -> None:
        """Make the next pass the one that `place` was taken in. Unless `restart`, it is the first."""
        self._resuming = place
        if place is not None and restart:
            self._open = None

    def after(self, skip: int) -> Iterator[Batch]:
        """One pass, less its first `skip` batches."""
        place, self._resuming = self._resuming, None
        if place is not None and self._open is None:
            self.rewind_generators(place["generators"])
        batches = iter(self)
        skipped = sum(1 for _ in islice(batches, skip))
        if place is not None and self._trail is not None:
            if skipped < skip or self._trail[1][skip - 1] != place["last"]:
                raise FastlinError(
                    "The data does not repeat the batches that the checkpoint had reached, so "
                    "resuming would give other samples. Seed its shuffling and augmentation through "
                    "torch, without persistent workers, or delete the checkpoint."
                )
        return batches


def _is_empty(inputs: Inputs) -> bool:
    tensors = inputs.tensors()
    return bool(tensors) and not any(tensor.numel() for tensor in tensors)
