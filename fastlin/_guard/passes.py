"""A pass over training or held-out data, and a sample of its rows in bounded memory."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

import torch

from .._data import Batch, Batches
from .._likelihood import Tally
from .._operators import Block, DatasetJacobian, Step
from .._planner import Linearizer, Workload
from .._runtime.errors import FastlinError
from .._runtime.log import with_progress
from .._runtime.ranks import Ranks, Shard
from .._runtime.scratch import at_once, piece_on
from .._solvers import large_batches
from .own_class import OwnClass
from .rows import Reader, Rows, Waiting

#: Entries that gather before they are used. An accelerator is waited for only then.
_WAITING = 1 << 21
#: The most rows that are dropped from a sample by slicing around them.
_FEW_DROPPED = 64

Data = DatasetJacobian[OwnClass]
R = TypeVar("R")


def run(linearizer: Linearizer, work: Callable[[], R], batches: Batches) -> R:
    """`linearizer.run`, during which `each_rows` may enlarge the `batches`."""
    return large_batches.allowing(batches, partial(linearizer.run, work, batches))


@contextmanager
def opened(
    linearizer: Linearizer, batches: Batches, likelihood: OwnClass, progress: bool
) -> Iterator[Data]:
    """Inside `linearizer.run`: the data's Jacobian, with its batches divided among the ranks."""
    tally, shard = Tally(likelihood, batches), Shard(linearizer.ranks, 1, "examples")
    with DatasetJacobian(
        linearizer, batches, likelihood, tally=tally, shard=shard, progress=progress
    ) as J:
        J.trim()
        yield J


def each_rows(
    J: Data, reader: Reader, workload: Workload, held_out: bool, use: Callable[[Rows], None]
) -> None:
    """Give `use` the rows of this rank's batches, those of many batches at a time."""
    waiting, entries = list[Waiting](), 0
    most = at_once(piece_on(J.device, _WAITING), 32)

    def flush() -> None:
        nonlocal entries
        if waiting:
            rows = Rows.joined([one.rows(held_out) for one in waiting])
            rows = rows.in_order() if J.batches.regrouped else rows
            waiting.clear()
            if not all(
                part.isfinite().all() for part in (rows.logits, rows.features, rows.sketches)
            ):
                raise FastlinError(
                    f"The model's output, or its gradient, is NaN or infinite on some of the "
                    f"{'held-out' if held_out else 'training'} data. Check those inputs."
                )
            if rows.height:
                use(rows)
        entries = 0

    def read(block: Block) -> list[Waiting]:
        assert block.batch is not None
        return [Waiting.of(reader, block.batch, block.jacobian)]

    def add(_: Batch | None, __: Any, found: Iterable[Waiting]) -> None:
        nonlocal entries
        waiting.extend(found)
        if (entries := entries + waiting[-1].reading.entries) >= most:
            flush()

    if reader.sketch is None and not held_out:  # whose sample goes by its batches
        large_batches.grow(J, workload)
    counts = J.each(Step(read, lambda *_: (), add, replayable=False), workload, 0)
    title = "holding out" if held_out else "learning"
    for _ in with_progress((n for count in counts for n in range(count)), J.count, title):
        pass
    J.shard.ranks.run_each(flush)


class Sample:
    """The rows that have the least `keys`, on the CPU: up to `most`, and a number of `entries`.

    The keys are random, so it is a fair sample. Rows that share a key are taken together.
    """

    def __init__(self, entries: int, most: float = math.inf) -> None:
        self.entries, self._most = entries, most
        self._parts: list[Rows] = []
        #: The rows that it has been offered.
        self.offered = 0

    def _limit(self, rows: Rows) -> int:
        return max(1, int(min(self._most, self.entries // rows.width)))

    def _least(self, rows: Rows) -> Rows:
        if rows.height <= (limit := self._limit(rows)):
            return rows
        return rows.at(rows.keys.argsort(stable=True)[:limit].sort().values)

    def _reduce(self) -> None:
        if self._parts[1:]:
            parts, self._parts = self._without_few_greatest(), []
            self._parts = [self._least(Rows.joined(parts))]

    def _without_few_greatest(self) -> list[Rows]:
        """The parts as views, less the rows past the limit if those are few. That spares a copy."""
        keys = torch.cat([part.keys for part in self._parts])
        limit = min(map(self._limit, self._parts))
        if not 0 < len(keys) - limit <= _FEW_DROPPED:
            return self._parts
        dropped = torch.zeros_like(keys, dtype=torch.bool)
        dropped[keys.argsort(stable=True)[limit:]] = True
        views = []
        for part, own in zip(
            self._parts, dropped.split([p.height for p in self._parts]), strict=True
        ):
            for start, stop in pairwise([-1, *own.nonzero()[:, 0].tolist(), part.height]):
                views.append(Rows(*(values[start + 1 : stop] for values in part)))
        return views

    def add(self, rows: Rows) -> None:
        self.offered += rows.height
        self._parts.append(self._least(rows).to("cpu"))
        if sum(part.height for part in self._parts) > 1.5 * self._limit(rows):
            self._reduce()

    def finish(self, ranks: Ranks) -> Rows | None:
        """Return every rank's rows, in the order of their examples; or None if there are none."""
        self._reduce()
        if ranks.size > 1:
            self.offered = sum(ranks.all_gather_object(self.offered))
            parts = ranks.interleaved([list(part) for part in self._parts])
            self._parts = [Rows(*part).to("cpu") for part in parts]
            self._reduce()
        return self._parts[0].in_order() if self._parts else None
