"""The least-squares problem that a solver is given: Jacobians and targets, batch by batch."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from .. import _kernels as kernels
from .._data import Batch, Batches, prefetched
from .._errors import FastlinError, warn
from .._memory import allocate, require, show
from .._ranks import WHOLE, Shard, Team
from . import blocking
from .cache import Block, Cache, Turns
from .features import Features
from .joining import Joiner, Joint
from .linearizer import Linearizer
from .operator import Jacobian
from .planner import Purpose
from .rows import RowBuffer
from .store import Store
from .streamed import Streamed

#: Jacobians other than the last layer's are kept between epochs only below this many bytes.
_WORTH_KEEPING = 1 << 30
_PROBES_OF_CACHE, _PROBES_OF_DATA = 32, 3

#: What J D should come to on a batch, given the batch and the model's output. None means zero.
Target = Callable[[Batch, Tensor], Tensor | None]
#: Shows progress through batches, given how many there are and a title.
Progress = Callable[[Iterable[Batch], int | None, str], Iterable[Batch]]


class Problem:
    """Minimise the mean of (J D - r)^2 over the data. It lives inside `linearizer.run`."""

    def __init__(
        self,
        linearizer: Linearizer,
        batches: Batches,
        target: Target,
        exact: bool,
        team: Team = WHOLE.team,
    ) -> None:
        """`exact` says that the targets are made from the model's output."""
        self.linearizer, self.batches = linearizer, batches
        self.samples, self.machine, self.notes = (
            linearizer.samples,
            linearizer.machine,
            linearizer.notes,
        )
        self.device, self.dtype = linearizer.subject.device, linearizer.subject.state_dtype
        #: This rank's share of the state. Until the work is divided, the smallest there could be.
        self.shard = Shard(team, self.samples, "columns" if team.size > 1 else "samples")
        #: The most batches in a block so far.
        self.block_length = 1
        self.cache: Cache | None = None
        #: Passes that the model has made over the whole data.
        self.passes = 0
        self._target, self._exact = target, exact
        #: What noise adds to the diagonal of J J'.
        self.ridge = 0.0
        self._has_carry, self._reserved = True, 0
        self._buffer, self._joiner = RowBuffer(), Joiner(linearizer, batches, 2, exact, team)
        self._joint_lengths: dict[tuple[int, int], int] = {}
        self._first: Block | None = None  # while its rows have not been overwritten
        self._first_batch = batches.head(1)[0]
        #: The shape of the model's output on that batch, once it has been seen.
        self.output_shape: tuple[int, ...] = ()

    def close(self) -> None:
        if self.cache is not None:
            self.cache.store.close()
        self.cache, self._first, self._buffer = None, None, RowBuffer()

    @property
    def width(self) -> int:
        return self.linearizer.columns.width

    @property
    def count(self) -> int | None:
        """The number of batches, if it is known."""
        return self.batches.count

    def divide(self, *, by_columns: bool) -> None:
        """Settle how several ranks share the work. `by_columns` if the solver allows that way."""

    def new_state(self, spare: int = 0) -> Tensor:
        """Room for this rank's share of the samples, and `spare` further rows."""
        shape = len(self.shard.rows) + spare, len(self.shard.columns(self.width))
        return allocate(shape, self.dtype, self.device, zero=False)

    def draw(self, offsets: Tensor, seed: int, std: float) -> None:
        """Fill this rank's share of the samples from the prior."""
        shard = self.shard
        kernels.fill_normal(offsets, seed, std, shard.rows.start, shard.columns(self.width).start)

    def _build(self, batch: Batch, buffer: RowBuffer | None) -> Block:
        jacobian = self._joiner.single(batch, buffer)
        return Block(jacobian, self._target(batch, jacobian.output), [0, jacobian.height])

    def _joined(self, batches: Iterable[Batch]) -> Iterator[Batch | Joint]:
        return self._joiner.joined(prefetched(batches, self.device))

    def _blocks_of(self, joint: Joint, may_stack: bool) -> Iterator[Block]:
        batches, jacobian = joint
        count, height, length = len(batches), jacobian.height // len(batches), 1
        if may_stack:
            if (size := (count, jacobian.nbytes)) not in self._joint_lengths:
                self._joint_lengths[size] = blocking.joint_block_length(
                    jacobian, count, self.samples, self.machine
                )
            length = self._joint_lengths[size]
            self.block_length = max(self.block_length, length)
        targets = list(map(self._target, batches, jacobian.output.chunk(count)))
        kind = Block
        if may_stack and length == 1 and jacobian.layers:
            kind, length = Turns, count
        parts = [jacobian] if length == count else jacobian.split(count, length)
        for start, part in zip(range(0, count, length), parts, strict=True):
            own = [target for target in targets[start : start + length] if target is not None]
            bounds = list(range(0, part.height + 1, height))
            yield kind(part, torch.cat(own) if own else None, bounds)

    def _alone(self, batch: Batch) -> Block:
        """A block whose rows last until the next is built."""
        self._first = None
        self._buffer.rewind()
        return self._build(next(prefetched([batch], self.device)), self._buffer)

    def first(self) -> Block:
        """The first batch of the first pass."""
        if self.cache is not None:
            return self.cache[0]
        if self._first is None:
            self._first = self._alone(self._first_batch)
            self.output_shape = tuple(self._first.jacobian.output.shape)
        return self._first

    def plan_for(self, purpose: Purpose, *, again: bool = False) -> None:
        """Plan later Jacobians for `purpose`, and with `again` the first batch's too."""
        self.linearizer.purpose = purpose
        if again:
            self._first = None

    @property
    def same_order(self) -> bool:
        """Whether every pass gives the same batches."""
        return self.cache is not None or self.batches.fixed or self.batches.replays

    def fix_order(self) -> None:
        if not self.same_order:
            self.batches.replay()
            self.notes.add("Data", "each epoch replays the first, as the noise belongs to examples")

    def prepare(
        self, states: int, epochs: int, last_layer: bool, progress: Progress, spare: int = 0
    ) -> None:
        self.reserve(states, spare)
        self.keep(epochs, last_layer, progress)

    def reserve(self, states: int, spare: int = 0) -> None:
        """Set memory aside for `states` T x P arrays and `spare` rows, in place of any before."""
        if not self.linearizer.has_columns:  # the last layer is found by the first batch
            self.first()
        self.linearizer.room, self._reserved = self.linearizer.room + self._reserved, 0
        needed = (states * self.samples + spare) * len(self.shard.columns(self.width))
        needed *= self.dtype.itemsize
        what = f"The state of {self.shard.samples} samples of {self.width:,} parameters"
        remedy = (
            "Use fewer samples or parameters"
            + (" or momentum=0" if states > 1 else "")
            + ", or raise `memory`"
        )
        require(needed, self.linearizer.room, what, remedy)
        self.linearizer.room -= needed
        self._has_carry, self._reserved = states > 1, needed

    def keep(self, epochs: int, last_layer: bool, progress: Progress) -> None:
        """Keep what later epochs can reuse."""
        first = self.first()
        features = any(isinstance(term, Features) for _, term in first.jacobian.terms)
        room = self.linearizer.room // 2
        if last_layer or features:
            # Where some goes to disk anyway, the solver has more use for the memory.
            spills = features and first.nbytes * (self.count or 0) > room
            self._fill(room // 4 if spills else room, progress)
            if self.cache is None:
                message = (
                    "what follows the last layer holds a graph that can be neither kept in memory "
                    "nor written to disk, so the backbone runs in every epoch."
                )
                self.notes.add("Data", message)
                warn(message)
        elif self.batches.fixed and epochs > 1 and self.count:
            # A streamed step is nearly all sweeps, so keeping it pays only where one block serves.
            streamed = any(type(term) is Streamed for _, term in first.jacobian.terms)
            few = first.jacobian.height * self.count <= blocking.MOST_ROWS
            if first.nbytes * self.count <= min(room, _WORTH_KEEPING) and (few or not streamed):
                self._fill(room, progress)
        del first
        if (
            self.cache is None
            and not self.batches.repeatable
            and (epochs > 1 or last_layer or features)
        ):
            raise FastlinError(
                "The data is an iterator that can be read only once, but this fit needs several "
                "passes over it. Pass a list of batches, a Dataset or a DataLoader."
            )

    def _each(self, batches: Iterable[Batch]) -> Iterator[Block]:
        """Blocks that last."""
        for item in self._joined(batches):
            if isinstance(item, Joint):
                yield from self._blocks_of(item, False)
            else:
                yield self.first() if item.number == 0 else self._build(item, None)

    def _fill(self, room: int, progress: Progress) -> None:
        cache = Cache(Store(room, self.device), self.width)
        try:
            if not all(
                map(cache.add, self._each(progress(self.batches, self.count, "linearising")))
            ):
                return
            cache.flush()
            self.linearizer.settle()
            self.cache, self._first, self._buffer = cache, None, RowBuffer()
        finally:
            if self.cache is None:
                cache.store.close()
        self.passes += 1
        store = cache.store
        on_disk = f" and {show(store.spilled)} on disk" if store.spilled else ""
        self.notes.add("Data", f"one pass, kept as {show(store.resident)} in memory{on_disk}")

    def probes(self, every: bool) -> Iterator[Block]:
        """A few batches, the short last one among them; spread over all if `every`."""
        if self.cache is not None:
            last = len(self.cache) - 1
            numbers = (
                np.linspace(0, last, _PROBES_OF_CACHE).round()
                if every
                else [*range(_PROBES_OF_DATA), last]
            )
            for number in sorted({min(int(number), last) for number in numbers}):
                yield self.cache[number]
            return
        yield self.first()
        head, tail = self.batches.head(_PROBES_OF_DATA), self.batches.last()
        if every and self.batches.fixed and (count := self.count or 0) > _PROBES_OF_DATA + 1:
            numbers = [count * i // _PROBES_OF_DATA for i in range(_PROBES_OF_DATA)]
            head = [batch for batch in self.batches.at_hand() if batch.number in numbers]
        for batch in head[1:] + ([tail] if tail and not 0 <= tail.number < len(head) else []):
            yield self._alone(batch)

    def every(self) -> Iterator[Jacobian]:
        """Each batch's Jacobian on its own, from a pass over the data if they were not kept."""
        if self.cache is not None:
            return (self.cache[number].jacobian for number in range(len(self.cache)))
        self.passes += 1
        return (self._alone(batch).jacobian for batch in self.batches)

    def whole(self, epochs: int) -> Block | None:
        """All the data as one block, if that is the quickest way through `epochs` epochs."""
        cache = self.cache
        if cache is None or cache.store.spilled or len(cache) > blocking.MOST_ROWS:
            return None
        # A block's coefficients grow with the epochs and then cancel, which bfloat16 cannot follow.
        if self.linearizer.subject.dtype != self.dtype:
            return None
        carry = 0 if self._has_carry else self.samples * self.width * self.dtype.itemsize
        if carry + 2 * cache.store.resident > self.linearizer.room:
            return None
        parts = [cache[number] for number in range(len(cache))]
        jacobians = [part.jacobian for part in parts]
        serves = blocking.one_block_serves(jacobians, epochs, self.samples, self.machine)
        return Block.stack(parts) if serves else None

    def _stacked(self, held: list[Block]) -> Block:
        self.block_length = max(self.block_length, len(held))
        return Block.stack(held)

    def blocks(self, skip: int, may_stack: bool) -> Iterator[Block]:
        """One pass, from batch `skip`. A block's rows last until the next block is asked for."""
        if self.cache is not None:
            yield from (self.cache[number] for number in range(skip, len(self.cache)))
            return
        if not may_stack:
            self._buffer.batches = 1
        held: list[Block] = []
        planned, length = (0, 0), 1
        for batch in self._joined(self.batches.after(skip)):
            if isinstance(batch, Joint):
                if held:
                    yield self._stacked(held)
                held = []
                yield from self._blocks_of(batch, may_stack)
                del batch  # before the next is built
                continue
            if self._first is not None and self.batches.is_first(batch):
                held = [self._first]
            else:
                if not held:
                    self._buffer.rewind()
                self._first = None
                held.append(self._build(batch, self._buffer))
            self._first = None
            if held[-1].jacobian.fused != held[0].jacobian.fused:
                yield self._stacked(held[:-1])
                held = held[-1:]
            elif len(held) < self._buffer.batches:
                continue
            size = held[-1].jacobian.height, held[-1].nbytes
            if may_stack and size != planned:
                planned, room = size, self.linearizer.room
                length = blocking.block_length(held[-1].jacobian, self.samples, room, self.machine)
            yield self._stacked(held)
            held, self._buffer.batches = [], length
        if held:
            yield self._stacked(held)
        self.passes += 1
        self.linearizer.settle()
