"""Making a loader repeat its shuffling and augmentation, and checking that it has."""

import hashlib
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from .._runtime.digest import digest
from .._runtime.errors import FastlinError
from .._runtime.threads import GENERATORS, claim, waiting_for_data
from .batch import Batch
from .roles import Roles

#: The states of random generators, in a form that JSON holds. Checkpoints hold them so.
States = dict[str, Any]
_END = object()


def _torch_generators(source: Any) -> list[torch.Generator]:
    batch_sampler = getattr(source, "batch_sampler", None)
    holders = source, getattr(source, "sampler", None), getattr(batch_sampler, "sampler", None)
    found = [getattr(holder, "generator", None) for holder in holders]
    return [torch.default_generator, *(g for g in found if isinstance(g, torch.Generator))]


def generator_states(source: Any = None) -> States:
    """The states of the global generators of torch, NumPy and Python, and of a loader's own."""
    legacy: Any = np.random.get_state()
    return {
        "torch": [g.get_state().numpy().tobytes().hex() for g in _torch_generators(source)],
        "numpy": [legacy[0], legacy[1].tolist(), *legacy[2:]],
        "python": random.getstate(),
    }


def set_generator_states(states: States, present: States, source: Any = None) -> None:
    """Move the generators from their `present` states. Most stay still, and are left alone."""
    if states["torch"] != present["torch"]:
        for generator, state in zip(_torch_generators(source), states["torch"], strict=False):
            generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
    if states["numpy"] != present["numpy"]:
        np.random.set_state(tuple(states["numpy"]))
    if states["python"] != present["python"]:
        version, words, gauss = states["python"]
        random.setstate((version, tuple(words), gauss))


class Loader:
    """Passes over an iterable of batches that may be random.

    It draws from the global generators, as a plain loop would, until it is given private
    copies of them. Those are swapped in only while a batch is read, so the program's own are never
    left rewound, and other calls do not disturb a replay.
    """

    def __init__(self, source: Any, read: Callable[[Any], Any] | None, roles: Roles) -> None:
        """`read`, if given, makes a batch of each item. Otherwise `roles` does."""
        self.source, self._read, self._roles = source, read, roles
        #: How many passes have begun, and the generators as the first and the latest began.
        self.passes = 0
        self._at_first: States | None = None
        self._at_latest: States | None = None
        self._private: States | None = None
        self._replays = False
        #: Running digests of the latest pass's batches, once `track` has been called.
        self._digests: list[str] | None = None
        self._first_digest: str | None = None
        #: How a batch is digested. A checkpoint may need another way.
        self.digest: Callable[[Iterable[object]], str] = digest
        self._on_pass: Callable[[str], None] | None = None
        #: A checkpoint's `position`, until the data has been seen to come to it again.
        self._awaited: dict[str, Any] | None = None

    @property
    def isolated(self) -> bool:
        return self._private is not None

    def states(self) -> States:
        """The generators that the next batch will be drawn from."""
        with claim(GENERATORS, shared=True):
            return self._private or generator_states(self.source)

    def replay(self) -> None:
        """Start every pass from the generators that the first starts from."""
        self._private, self._replays = self.states(), True

    def track(self, states: States | None, on_pass: Callable[[str], None] | None = None) -> States:
        """Start from `states`, or else the present ones, which it returns; and digest every pass.

        The digests are for `position`, and for `on_pass` as each pass ends.
        """
        self._private, self._digests = states or self.states(), [""]
        self._on_pass = on_pass or self._on_pass
        return self._private

    def restart(self) -> None:
        """Go back to before the first pass, as far as the generators allow."""
        self._private, self.passes, self._awaited = self._at_first or self._private, 0, None

    @contextmanager
    def _reading(self) -> Iterator[None]:
        if self._private is None:
            waits = isinstance(self.source, Iterator)  # perhaps for ever, as on a queue
            with waiting_for_data(), nullcontext() if waits else claim(GENERATORS, shared=True):
                yield
            return
        with waiting_for_data(), claim(GENERATORS):
            outer = generator_states(self.source)
            try:
                set_generator_states(self._private, outer, self.source)
                yield
            finally:
                self._private = generator_states(self.source)
                set_generator_states(outer, self._private, self.source)

    def _items(self, source: Any) -> Iterator[Any]:
        with self._reading():
            items = iter(source)
        while True:
            with self._reading():
                item = next(items, _END)
            if item is _END:
                return
            yield item

    def _batch(self, item: Any, number: int) -> Batch | None:
        return self._roles.filled_batch(self._read(item) if self._read else item, number)

    def _batches(self) -> Iterator[Batch]:
        number = 0
        for item in self._items(self.source):
            if (batch := self._batch(item, number)) is not None:
                number += 1
                yield batch

    def __iter__(self) -> Iterator[Batch]:
        self.passes += 1
        if self._replays and self._at_first:
            self._private = self._at_first
        self._at_latest = self.states()
        self._at_first = self._at_first or self._at_latest
        digests = self._digests = None if self._digests is None else [""]
        for batch in self._batches():
            if digests is not None:
                digests.append(_chained(digests[-1], batch.digest(self.digest)))
                self._compare(ended=False)
            yield batch
        if digests is not None:
            self._first_digest = self._first_digest or digests[-1]
            if self._on_pass is not None:
                self._on_pass(digests[-1])
        self._compare(ended=True)

    def position(self, used: int | None) -> dict[str, Any]:
        """What `seek` needs to bring back the latest pass. Only `used` batches count, if given."""
        assert self._digests is not None
        digests = self._digests if used is None else self._digests[: used + 1]
        start = {"pass": self.passes, "first": self._first_digest, "generators": self._at_latest}
        return start | {"read": len(digests) - 1, "digest": digests[-1]}

    def seek(self, position: dict[str, Any], rest: Iterator[Batch] | None) -> bool:
        """Go to the pass that `position` was taken in. Returns whether that is the present one.

        `rest` is what is left of the present pass, which is the first.
        """
        if position["pass"] > 1 and position["first"] is not None:
            deque(rest or (), maxlen=0)
            if self._first_digest != position["first"]:
                raise _not_repeated()
        self._awaited = position
        if present := position["pass"] == self.passes:
            self._compare(ended=rest is None)
        else:
            self.passes, self._private = position["pass"] - 1, position["generators"]
        return bool(present)

    def _compare(self, *, ended: bool) -> None:
        position, digests = self._awaited, self._digests
        if position is None or digests is None or (len(digests) <= position["read"] and not ended):
            return
        if digests[position["read"] :][:1] != [position["digest"]]:
            raise _not_repeated()
        self._awaited = None


def _chained(earlier: str, latest: str) -> str:
    return hashlib.sha256((earlier + latest).encode()).hexdigest()[:16]


def _not_repeated() -> FastlinError:
    return FastlinError(
        "The data does not repeat the batches that the checkpoint had reached, so resuming would "
        "give other samples. Pass the same data, shuffled and augmented through torch's generators "
        "and without persistent workers, or delete the checkpoint."
    )
