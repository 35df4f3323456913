"""A pass over training or held-out data, and a sample of its rows in bounded memory."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from .._data import Batch, Batches
from .._likelihood import Tally
from .._operators import Block, DatasetJacobian, Step
from .._planner import Linearizer, Workload
from .._runtime.errors import FastlinError
from .._runtime.log import with_progress
from .._runtime.ranks import Ranks, Shard
from .._runtime.scratch import at_once, piece_on
from .own_class import OwnClass
from .rows import Reader, Rows, Waiting

#: Entries that gather before they are used. An accelerator is waited for only then.
_WAITING = 1 << 21

Data = DatasetJacobian[OwnClass]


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
            rows, self._parts = Rows.joined(self._parts), []
            self._parts = [self._least(rows)]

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
