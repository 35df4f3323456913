"""Data that is the same on every pass, as the rows of a matrix must be."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from .._data import Batch, Batches, shuffling
from .._errors import FastlinError

#: Makes a batch of what another library's loader yields.
Reader = Callable[[Any], Batch]


class _Read:
    def __init__(self, data: Any, read: Reader) -> None:
        self._data, self._read = data, read

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator[Batch]:
        return map(self._read, self._data)


class Passes:
    """The batches, compared with those of the first pass.

    Unless the order of the examples shows in the result, a loader may shuffle and augment: inside
    `replayed`, it draws the same random numbers each time.
    """

    def __init__(
        self, data: Any, *, ordered: bool, read: Reader | None = None, batch_size: int | None = None
    ) -> None:
        """Without `read`, `data` takes the forms that it does in `fit`."""
        if isinstance(data, Iterator) or (read and not isinstance(data, Iterable)):
            raise FastlinError(
                f"The data is a {type(data).__name__}, but each product takes a pass over it. "
                "Pass a DataLoader or a list of batches."
            )
        source = data
        if read is not None:
            source = list(map(read, data)) if isinstance(data, list | tuple) else _Read(data, read)
        self._data, self._batches, self.ordered = data, Batches(source, batch_size), ordered
        self._digests: list[str] | None = None
        self._generators = None
        if not ordered and not self._batches.fixed:
            if getattr(data, "persistent_workers", False):
                iter(data)  # the pass that starts the workers draws a number that later ones do not
            self._generators = shuffling.capture(data)

    @property
    def count(self) -> int | None:
        return self._batches.count

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Around a pass. Afterwards, the random generators are as they were."""
        if self._generators is None:
            yield
            return
        present = shuffling.capture(self._data)
        shuffling.rewind(self._data, self._generators)
        try:
            yield
        finally:
            shuffling.rewind(self._data, present)

    def __iter__(self) -> Iterator[Batch]:
        expected, seen = self._digests, []
        for batch in self._batches:
            seen.append(batch.digest())
            if expected is not None and expected[batch.number : batch.number + 1] != seen[-1:]:
                raise self._changed(batch.number)
            yield batch
        if expected not in (None, seen):
            raise self._changed(len(seen))
        self._digests = seen

    def _changed(self, number: int) -> FastlinError:
        remedy = (
            "Turn off shuffling and random augmentation"
            if self.ordered
            else "Augment through the global generators of torch, NumPy or Python, without "
            "persistent workers"
        )
        return FastlinError(
            f"Batch {number} differs from one pass over the data to the next, so the data does not "
            f"define one matrix. {remedy}, or pass list(loader); and leave the data unchanged."
        )
