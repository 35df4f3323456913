"""Passes over the user's data."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from .._digest import digest
from .._errors import FastlinError, warn
from .._ranks import Team
from .._settings import integer
from . import shuffling
from .batch import Batch, as_batch, is_array


def _is_pair(data: Any) -> bool:
    """Whether a list is `[x, y]`, as a loader yields it, and not two batches."""
    if not isinstance(data, list) or len(data) != 2 or not all(map(is_array, data)):
        return False
    x, y = data
    if x.shape[:1] != y.shape[:1] or x.ndim != y.ndim:
        return bool(x.shape[:1] == y.shape[:1])
    whole = getattr(x, "_base", None)
    if whole is None or whole is not getattr(y, "_base", None):  # not the halves of one tensor
        warn(
            "a list of two arrays of equal length is read as two batches of inputs. Pass (x, y) "
            "for inputs and labels, or [(a,), (b,)] for two batches."
        )
    return False


def _is_plain_loader(source: object) -> bool:
    return type(source) is DataLoader and not isinstance(source.dataset, IterableDataset)


def _not_repeated() -> FastlinError:
    return FastlinError(
        "The data does not repeat the batches that the checkpoint had reached, so resuming would "
        "give other samples. Pass the same data, shuffled and augmented through torch's generators "
        "and without persistent workers, or delete the checkpoint."
    )


class Batches:
    """The data as a sequence of batches. Batches that the user made stay as they are."""

    def __init__(self, data: Any, batch_size: int | None, default_size: int = 32) -> None:
        self.size = default_size if batch_size is None else integer("batch_size", batch_size)
        self._size_given = batch_size is not None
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
                "are never split. Leave batch_size out, or pass a Dataset or tensors."
            )
        else:
            self._source, self.made_here = data, False
        #: Whether every pass gives the same batches.
        self.fixed = self.whole is not None or isinstance(self._source, list)
        #: Whether batches may be read early. Other iterables could change the model as they go.
        self.passive = self.fixed or _is_plain_loader(self._source)
        self.repeatable = not isinstance(self._source, Iterator)
        self.count = -(-self._examples // self.size) if self.whole else self._length(self._source)
        self._peeked: list[Batch] = []
        self._open: Iterator[Batch] | None = None
        #: For data that is not `fixed`: the passes begun, and the generators as the first and the
        #: latest of them began.
        self._passes = 0
        self._at_first: dict[str, Any] | None = None
        self._at_latest: dict[str, Any] | None = None
        #: Running digests of the latest pass's batches, once `generators` has been called.
        self._trail: list[str] | None = None
        #: The digest of the whole first pass, once it has ended.
        self._first_digest: str | None = None
        #: A checkpoint's `place`, until the data has been seen to come to it again.
        self._awaited: dict[str, Any] | None = None
        #: A digest of each batch, once every pass has to repeat the first.
        self._order: list[str] | None = None
        #: Is shown the digest of each pass as it ends.
        self._witness: Callable[[str], None] | None = None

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
        for value in (*whole.inputs.args, *whole.inputs.kwargs.values()):
            listed = isinstance(value, list | tuple) and len(value) == examples > self.size
            if listed and not is_array(value[0]):
                raise FastlinError(
                    "One input is a Python list with an entry for each example, which cannot be "
                    "split into batches. Make it a tensor, or pass a list of batches."
                )
        self.whole, self._examples = whole, examples

    @staticmethod
    def _length(source: Any) -> int | None:
        try:
            return len(source) if isinstance(source, Sized) else None
        except TypeError:  # a loader over an iterable data set
            return None

    def warn_of_default_size(self) -> None:
        """For a model that normalises by each batch's own statistics."""
        if not self._size_given and self.made_here and self.count != 1:
            warn(
                "the model normalises by each batch's own statistics, so its output depends on the "
                f"default batch size of {self.size}. Pass the batch_size that it was trained with."
            )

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

    def at_hand(self) -> Iterator[Batch]:
        """Every batch if the data is `fixed`, and otherwise none."""
        return map(self._at, range((self.count or 0) if self.fixed else 0))

    def _loaded(self) -> Iterator[Batch]:
        self._passes += 1
        if self.replays:
            self.rewind_generators(self._at_first)
        self._at_latest = shuffling.capture(self._source)
        self._at_first = self._at_first or self._at_latest
        trail = self._trail = None if self._trail is None else [""]
        for number, item in enumerate(self._source):
            batch = as_batch(item, number)
            self._check_order(batch)
            if trail is not None:
                both = trail[-1] + batch.digest()
                trail.append(hashlib.sha256(both.encode()).hexdigest()[:16])
                self._compare(ended=False)
            yield batch
        if trail is not None and self._witness is not None:
            self._witness(trail[-1])
        if trail is not None and self._first_digest is None:
            self._first_digest = trail[-1]
        self._compare(ended=True)

    @property
    def replays(self) -> bool:
        return self._order is not None

    def replay(self) -> None:
        """Make every pass repeat the first, which must not have gone beyond `head`."""
        self._order = [batch.digest() for batch in self._peeked]

    def _check_order(self, batch: Batch) -> None:
        if self._order is None:
            return
        if batch.number == len(self._order):
            self._order.append(batch.digest())
        if self._order[batch.number] != batch.digest():
            raise FastlinError(
                "With noise, every epoch must see the same batches, and this data does not repeat "
                f"batch {batch.number}. Turn off its shuffling, augmentation or persistent "
                "workers; or use epochs=1 or noise_std=0."
            )

    def _fresh(self) -> Iterator[Batch]:
        seen = 0
        for batch in self.at_hand() if self.fixed else self._loaded():
            if batch.inputs.is_empty():
                raise FastlinError(f"Batch {seen} is empty. Leave it out of the data.")
            seen += 1
            yield batch
        if not seen and self._passes > 1:
            raise FastlinError(
                "The data was empty on a second pass, so it can be read only once. Pass a list of "
                "batches, or a loader that starts afresh each time."
            )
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
        for batch in islice(self._open or (), max(0, count - len(self._peeked))):
            # A loader may fill the same tensors again for its next batch.
            self._peeked.append(batch if self.fixed else batch.map(lambda t: t.detach().clone()))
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

    def begin_again(self) -> None:
        """Go back to before the first pass, as far as the generators allow."""
        self.rewind_generators(self._at_first)
        self._open, self._peeked, self._passes, self._awaited = None, [], 0, None
        self._order = None

    def share(self, team: Team) -> None:
        """Shuffle as the first rank does, and compare each pass with the other ranks'."""
        if team.size > 1:
            self.rewind_generators(team.tell(self.generators())[0])
            self._witness = lambda seen: team.agree({"data": seen})

    def generators(self) -> dict[str, Any] | None:
        """The state of whatever may shuffle the data. From now on, `place` can be asked for."""
        self._trail = [""]
        return None if self.fixed else shuffling.capture(self._source)

    def rewind_generators(self, states: dict[str, Any] | None) -> None:
        if states is not None and not self.fixed:
            shuffling.rewind(self._source, states)

    def identity(self) -> list[object]:
        """Enough to tell this data from other data, short of reading a loader through."""
        known = self.at_hand() if self.fixed else self.head(1)
        tensors = (t for batch in known for t in (*batch.inputs.tensors(), batch.labels))
        return [self._length(self._source), digest(tensors)]

    def place(self, used: int | None) -> dict[str, Any] | None:
        """What `resume` needs to bring back the latest pass, and to know it again.

        Only its first `used` batches count, if that is given: more may have been read.
        """
        if self.fixed or self._trail is None:
            return None
        trail = self._trail if used is None else self._trail[: used + 1]
        read = {"read": len(trail) - 1, "digest": trail[-1]}
        return {
            "pass": self._passes,
            "first": self._first_digest,
            "generators": self._at_latest,
            **read,
        }

    def resume(self, place: dict[str, Any] | None) -> None:
        """Make the pass that `place` was taken in the present one, or else the next."""
        if place is not None and place["pass"] > 1 and place["first"] is not None:
            if self._first_digest is None:  # read it through, without the model
                deque(self._open or (), maxlen=0)
                self._open = None
            if self._first_digest != place["first"]:
                raise _not_repeated()
        self._awaited = None if self.fixed else place
        if self._awaited is None:
            return
        if self._awaited["pass"] == self._passes:
            self._compare(ended=self._open is None)
        else:
            self._open, self._passes = None, self._awaited["pass"] - 1
            self.rewind_generators(self._awaited["generators"])

    def _compare(self, *, ended: bool) -> None:
        place, trail = self._awaited, self._trail
        if place is None or trail is None or (len(trail) <= place["read"] and not ended):
            return
        if trail[place["read"] :][:1] != [place["digest"]]:
            raise _not_repeated()
        self._awaited = None

    def after(self, skip: int) -> Iterator[Batch]:
        """One pass, less its first `skip` batches."""
        return islice(self, skip, None)
