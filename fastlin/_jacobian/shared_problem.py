"""A problem that several ranks work on together."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from .._data import Batch
from .._ranks import Split
from . import blocking, sharing
from .cache import Block
from .operator import Jacobian
from .planner import Purpose
from .problem import Problem
from .rows import RowBuffer

_WORDS = {
    "samples": "each takes every batch, for its share of the samples",
    "features": "each runs the backbone on some of the batches, and has a share of the samples",
    "columns": "each writes the rows of some of the batches, and has a share of the columns",
}


class SharedProblem(Problem):
    """Until `divide`, every rank sees what one process would."""

    _divided = False

    def divide(self, *, by_columns: bool) -> None:
        self.reserve(1)
        first, linearizer = self.first().jacobian, self.linearizer
        split: Split = "features" if first.features else "samples"
        if by_columns and 2 * first.fused.width >= self.width:
            split = "columns"
        del first
        self.shard, self._divided = replace(self.shard, split=split), True
        self.samples = linearizer.samples = self.shard.most_rows
        if split == "columns":  # half is for the rows that arrive
            linearizer.room, linearizer.purpose, self._first = linearizer.room // 2, "rows", None
        self.notes.add("Ranks", f"{self.shard.team.size}: {_WORDS[split]}")

    def plan_for(self, purpose: Purpose, *, again: bool = False) -> None:
        if not (self._divided and self.shard.by_columns):
            super().plan_for(purpose, again=again)

    def _build(self, batch: Batch, buffer: RowBuffer | None) -> Block:
        block = super()._build(batch, buffer)
        if not (self._divided and self.shard.by_columns):
            return block
        return block._replace(
            jacobian=sharing.own_columns(block.jacobian, self.linearizer, self.shard)
        )

    def _each(self, batches: Iterable[Batch]) -> Iterator[Block]:
        if self.shard.split == "samples":
            yield from super()._each(batches)
            return
        by_columns = self.shard.by_columns
        if by_columns:
            self._first = None

        def build(batch: Batch) -> Jacobian:
            if self._first is not None and batch.number == 0:
                return self._first.jacobian
            self._buffer.rewind()
            buffer = self._buffer if by_columns else None
            return self.linearizer(batch, products=2, exact=self._exact, buffer=buffer)

        for batch, jacobian in sharing.in_turns(batches, build, self.linearizer, self.shard):
            yield Block(jacobian, self._target(batch, jacobian.output), [0, jacobian.height])
            del jacobian

    def blocks(self, skip: int, may_stack: bool) -> Iterator[Block]:
        if self.cache is not None or not self.shard.by_columns:
            yield from super().blocks(skip, may_stack)
            return
        held: list[Block] = []
        for taken, block in enumerate(self._each(self.batches.after(skip)), 1):
            held.append(block)
            room, machine = self.linearizer.room, self.machine
            length = blocking.block_length(block.jacobian, self.samples, room, machine)
            del block
            # Only one turn's rows lie side by side, and can be stacked without a copy.
            if not may_stack or len(held) >= length or taken % self.shard.team.size == 0:
                yield self._stacked(held)
                held = []
        if held:
            yield self._stacked(held)
        self.passes += 1
