"""The Jacobian of a whole data set. It has the only loop that linearises batch after batch."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from .. import _kernels as kernels
from .._data import Batch, Batches, prefetched
from .._jacobian import Jacobian, OutputInfo, SketchMatrix
from .._jacobian.features import Head
from .._jacobian.rows import RowBuffer
from .._likelihood import Likelihood, Tally, Weights
from .._model import Mode
from .._planner import Linearizer, Workload, cost
from .._runtime.capture import capturing
from .._runtime.errors import FastlinError
from .._runtime.log import show_progress, with_progress
from .._runtime.memory import format_bytes
from .._runtime.ranks import Shard
from .._tape import as_real
from . import sharing
from .cache import Block, Cache, Store, joined
from .joining import Joiner
from .replay import Found, Replayer, Source, Step

L = TypeVar("L", bound=Likelihood, covariant=True)
R = TypeVar("R")

#: Jacobians other than the last layer's are kept between passes only below this many bytes.
WORTH_KEEPING = 1 << 30
_PROBES_OF_CACHE, _PROBES_OF_DATA = 32, 3
#: Batches that a rank takes before it hears whether another has failed.
_TURNS = 16


def _has_labels(batch: Batch) -> bool:
    return batch.masked is None or not batch.masked.all()


def no_labels() -> FastlinError:
    return FastlinError(
        "Every label is masked or missing (NaN, or -100 for a classifier) or has a weight of zero, "
        "so all are ignored. Pass some that count."
    )


class DatasetJacobian(AbstractContextManager["DatasetJacobian[L]"], Generic[L]):
    """J for all of `batches`, as blocks of rows with their targets: all that a solver sees.

    It lives inside `Linearizer.run`. Blocks come from the cache if `keep` has made one. Otherwise
    the model runs, on several small batches at once or on one batch for each rank.
    """

    def __init__(
        self,
        linearizer: Linearizer,
        batches: Batches,
        likelihood: L,
        *,
        tally: Tally | None = None,
        shard: Shard | None = None,
        progress: bool = False,
        last_layer: bool = False,
        transform: Callable[[Jacobian], Jacobian] = lambda jacobian: jacobian,
    ) -> None:
        """`tally` counts each batch, and `transform` is applied to each batch's Jacobian."""
        self._tally = tally
        self._linearizer, self.batches, self.likelihood = linearizer, batches, likelihood
        adapter, self.log = linearizer.adapter, linearizer.log
        #: The dtype of states and products, and that of the model's derivatives.
        self.dtype, self.working_dtype = adapter.state_dtype, adapter.dtype
        self.device = adapter.device
        #: The rounding unit of those derivatives, which may be TF32's.
        self.rounding = adapter.rounding
        #: Whether the parameters are a last layer's, whose Jacobians are always kept.
        self.last_layer = last_layer or linearizer.last_layer
        if progress and linearizer.ranks.rank == 0:
            show_progress()
        self.shard = shard or Shard(linearizer.ranks, 1)
        self.cache: Cache | None = None
        #: Passes that the model has made over all the data.
        self.passes = 0
        #: The shape of the model's output on the first batch, and what was seen of it.
        self.output_shape: tuple[int, ...] = ()
        self.output_info = OutputInfo()
        self._mode: Mode = "plain" if likelihood.reads_output else "autocast"
        self._transform, self._joiner = transform, Joiner(linearizer, batches, self._mode)
        self._buffer = RowBuffer()
        #: The first batch's block and what it was planned for, while its rows are in the buffer.
        self._first: tuple[Block, Workload] | None = None
        self._joint_lengths: dict[tuple[int, int], int] = {}
        #: Whether some rows have had weights, and the batches that have had no label at all.
        self.weighted = False
        self._unlabelled: set[int] = set()
        #: During a pass that replays its steps, what compares the latest replays with eager steps.
        self._verify: Callable[[], None] | None = None

    def __exit__(self, *error: object) -> None:
        self.forget()

    def forget(self) -> None:
        """Free every Jacobian that is held, so that the model runs again."""
        if self.cache is not None and not self.cache.shared:
            self.cache.store.close()
        self.cache, self._first, self._buffer = None, None, RowBuffer()

    def use(self, cache: Cache) -> None:
        """Take every block from `cache`, which may be in other coordinates, and leave it open."""
        cache.shared = True
        self.forget()
        self.cache = cache
        self._say_kept(cache.store)

    @property
    def n_params(self) -> int:
        """P, or the width of sketched rows. It is 0 until `first` has found the last layer."""
        return (self._linearizer.columns if self.cache is None else self.cache).n_params

    @property
    def mixes_examples(self) -> bool:
        """Whether an example's output is known to depend on the rest of its batch."""
        return self._linearizer.adapter.uses_batch_statistics

    @property
    def tally(self) -> Tally:
        assert self._tally is not None
        return self._tally

    def _read(self, batch: Batch, own_only: bool = False) -> Batch:
        batch = self.likelihood.read(batch)
        if self._tally is not None:
            (self._tally.read_own if own_only else self._tally.read)(batch)
        return batch

    def _weights(self, batch: Batch, jacobian: Jacobian, known: Weights | None = None) -> Weights:
        weights = known or self.likelihood.weighted(batch, jacobian)
        if self._tally is not None and not capturing.get():
            self._tally.add(batch, jacobian.output, jacobian.info, weights)
        return weights

    def sketch_matrix(
        self, buckets: int, seed: int, spread: bool = True, unit: bool = False
    ) -> SketchMatrix:
        """Build the seeded random projection from the P parameters to `buckets` columns.

        The block that `first` has built shows which parameters may have sparse gradients.
        With `unit`, each layer's block of a row is scaled to unit length.
        """
        columns = self._linearizer.columns
        sketcher = self._first and self._first[0].jacobian.sketcher
        axes = sketcher.sparse_axes() if sketcher and spread else {}
        sparse = {at: axes[start] for at, start in enumerate(columns.starts) if start in axes}
        sparse |= dict.fromkeys(columns.tables, 0)
        matrix = SketchMatrix.of(columns.shapes, buckets, seed, sparse, spread)
        return replace(matrix, layers=columns.layers()) if unit else matrix

    def trained_weights(self) -> Tensor:
        """The parameters' present values, (1, P)."""
        parameters = self._linearizer.columns.parameters
        return torch.cat([as_real(p.detach()).flatten().to(self.dtype) for p in parameters])[None]

    def squared_weights(self) -> float:
        """The sum of the squares of `trained_weights`, which are not copied."""
        rows = (as_real(p.detach()).reshape(1, -1) for p in self._linearizer.columns.parameters)
        return float(torch.cat([kernels.norms(row.to(self.dtype)) for row in rows]).square().sum())

    @property
    def may_be_head(self) -> bool:
        """Whether the parameters could be one layer's weight and bias."""
        return self.last_layer or len(self._linearizer.columns.names) <= 2

    @property
    def count(self) -> int | None:
        """The number of batches, if it is known."""
        return self.batches.count

    @property
    def head(self) -> Head | None:
        """The last layer, if every batch is cached as its plain features."""
        return None if self.cache is None else self.cache.head

    @property
    def repeats(self) -> bool:
        """Whether every pass gives the same blocks."""
        return self.cache is not None or self.batches.repeats

    def require_repeats(self, message: str) -> None:
        """Make every pass replay the first. See `Batches.require_repeats`."""
        self.batches.require_repeats(message, replay=True)
        self._first = None

    def divide(self, shard: Shard) -> None:
        """From now on, share the batches among the ranks as `shard` says."""
        self.shard, self._first = shard, None if shard.by_columns else self._first

    def shrink_batches(self, workload: Workload, size: int | None) -> None:
        """Make batches that are fastlin's own of `size`; or if None, small enough to keep a graph.

        It is for a solver whose result does not depend on the batches, before its first pass.
        """
        batches = self.batches
        if not batches.resizable or self.last_layer:
            return
        if size is None:
            inputs = batches.peek(1)[0].inputs
            size = self._linearizer.size_for_graph(inputs, batches.size, workload.budget)
            size = min(self._linearizer.ranks.all_gather_object(size))
        if size < batches.size:
            self.rebatch(size)
            self.log.add("Data", f"batches of {size}, to keep autograd's graph small", batch=size)

    def rebatch(self, size: int) -> None:
        """Start again, on `resizable` batches of another `size`."""
        self.batches.resize(size)
        self._rebatched()

    def trim(self, regroup: bool | None = None, *, by_token: bool = True) -> None:
        """Group texts by length and trim their padding, if that pays and changes no output.

        It is for a solver whose result does not depend on the batches, before its first pass.
        Blocks keep the user's shapes, and a batch's `places` name its examples. If `regroup` is
        False, the batches are only trimmed; if True, they must be regrouped, as in a checkpoint.
        Unless `by_token`, a model with an output for each token is left alone.
        """
        batches, before = self.batches, self.batches.padding
        regroup = False if self.likelihood.keeps_batches else regroup
        self._linearizer.trim(batches, self.likelihood.leaves_out if by_token else None, regroup)
        if batches.padding is not before:
            self._rebatched()
        if regroup and not batches.regrouped:
            raise FastlinError(
                "The checkpoint grouped the texts by length, but here the model's output depends "
                "on their padding. Resume it on the device that it began on, or use another path."
            )

    def keep_order(self) -> None:
        """After `trim`, go back to the user's batches, which are still trimmed."""
        if self.batches.regrouped:
            self.batches.trim(self.batches.padding)
            self._rebatched()

    def untrim(self) -> None:
        """Go back to the user's batches, with their padding."""
        self._first = None if self.batches.padding else self._first
        self.batches.untrim()

    def padded_work(self, workload: Workload) -> int:
        """After `trim`, the `work_per_sketch` of the user's first batch with all its padding."""
        assert self.batches.whole is not None
        self._first, batch = None, self.batches.whole.part(0, self.batches.size, 0)
        return self._linearizer.jacobian(batch, workload, self._mode).work_per_sketch

    def _rebatched(self) -> None:
        """Forget what was read of the batches, before a first pass over others."""
        self._first = None
        if self._tally is not None:
            self._tally.restart(self.batches)

    def flush_checks(self) -> None:
        """Read the checks that were put off, before the blocks so far are relied on."""
        if self._verify is not None:
            self._verify()
        self._linearizer.flush_checks()

    def first(self, workload: Workload) -> Block:
        """The first batch of the first pass. It lasts until another block is asked for."""
        if self.cache is not None:
            return self.cache[0]
        if self._first is not None and workload.purpose == "products" and not self.last_layer:
            if self._first[1].purpose != "products":  # its rows would slow a product down
                self._first = None
        if self._first is not None and workload.purpose != (before := self._first[1].purpose):
            if workload.purpose == "sketch" and before == "kernel":
                self._first = self._first if self._first[0].jacobian.sketcher else None
            elif workload.purpose == "sketch" or "kernel" in (workload.purpose, before):
                self._first = None
        if self._first is None:
            self._first = self._alone(self.batches.peek(1)[0], workload), workload
        return self._first[0]

    def first_shape(self) -> torch.Size:
        """The shape of the first batch's output, from a forward pass alone."""
        batch = self.likelihood.read(self.batches.peek(1)[0])
        return self._linearizer.adapter.forward(batch.inputs).shape

    def probes(
        self, workload: Workload, *, spread: bool, count: int = _PROBES_OF_DATA
    ) -> Iterator[Block]:
        """A few batches' blocks: the first `count` and the last, or else `spread` over the data."""
        if self.cache is not None:
            labelled = [n for n in range(len(self.cache)) if n not in self._unlabelled]
            last = len(labelled) - 1
            evenly = np.linspace(0, last, _PROBES_OF_CACHE).round()
            numbers = evenly if spread else [*range(count), last]
            for number in sorted({min(int(n), last) for n in numbers}):
                yield self.cache[labelled[number]]
            return
        head, tail = self.batches.peek(count), self.batches.last()
        if spread and self.batches.fixed and (total := self.count or 0) > count + 1:
            numbers = [total * i // count for i in range(count)]
            head = [batch for batch in self.batches.at_hand() if batch.number in numbers]
        chosen = head + ([tail] if tail and not 0 <= tail.number < len(head) else [])
        for batch in self._labelled(chosen):
            yield self._alone(batch, workload) if batch.number else self.first(workload)

    def _labelled(self, chosen: list[Batch]) -> list[Batch]:
        """The batches in `chosen` that have a label; or if none has, the first that has."""
        found, ahead = [b for b in chosen if _has_labels(self._read(b))], 0
        while not found:
            if len(some := self.batches.peek(ahead := ahead + 1)) < ahead:
                raise no_labels()
            found = some[-1:] * _has_labels(self._read(some[-1]))
        return found

    def keep(self, workload: Workload, passes: int) -> None:
        """Fill the cache, if that is possible and pays over `passes` passes."""
        if self.cache is not None:
            return
        first, budget = self.first(workload).jacobian, workload.budget // 2
        count, features = self.count or 0, first.features is not None
        size = first.nbytes * count
        # A swept step is nearly all sweeps, so keeping it pays only where one block serves.
        pays = first.n_rows * count <= cost.MOST_ROWS or not first.is_swept
        del first
        if self.last_layer or features:
            # Where some goes to disk anyway, the solver has more use for the memory.
            self._fill(workload, budget // 4 if features and size > budget else budget)
            if self.cache is None:
                self.log.warn(
                    "what follows the last layer holds a graph that can be neither kept in memory "
                    "nor written to disk, so the backbone runs in every epoch.",
                    "Data",
                )
        elif self.batches.fixed and passes > 1 and pays and size <= min(budget, WORTH_KEEPING):
            self._fill(workload, budget)
        if (passes > 1 or self.last_layer or features) and not self.is_repeatable:
            raise FastlinError(
                "The data is an iterator that can be read only once, but this fit needs several "
                "passes over it. Pass a list of batches, a Dataset or a DataLoader."
            )

    @property
    def is_repeatable(self) -> bool:
        return self.cache is not None or self.batches.repeatable

    def _fill(self, workload: Workload, budget: int) -> None:
        cache = Cache(store := Store(budget, self.device), self.n_params)
        try:
            if not all(map(cache.add, self.blocks(workload, title="linearising", lasting=True))):
                return
            cache.flush()
            self.forget()
            self.cache = cache
        finally:
            if self.cache is None:
                store.close()
        self._say_kept(store)

    def _say_kept(self, store: Store) -> None:
        on_disk = f" and {format_bytes(store.spilled)} on disk" if store.spilled else ""
        remark = f"one pass, kept as {format_bytes(store.resident)} in memory{on_disk}"
        self.log.add("Data", remark, cache="disk" if store.spilled else "memory")

    def blocks(
        self,
        workload: Workload,
        start: int = 0,
        *,
        title: str | None = None,
        stack: bool = False,
        lasting: bool = False,
    ) -> Iterator[Block]:
        """A pass over the data from batch `start`, with a progress bar if it has a `title`.

        A block is one batch's, or with `stack` as many as are quickest to step through together.
        Unless `lasting`, its rows are overwritten when the next is asked for.
        """
        count = partial(with_progress, title=title) if title else lambda items, _: items
        if (cache := self.cache) is not None:
            yield from count(map(cache.__getitem__, range(start, len(cache))), len(cache))
            return
        batches = self._batches_from(start)
        if self.shard.ranks.size > 1 and self.shard.split in ("features", "columns"):
            blocks = self._in_turns(batches, workload)
        else:
            blocks = self._linearized(self._joiner.groups(batches), workload, stack, lasting)
        yield from count(self._to_end(blocks, workload, stack), self.count)

    def unsplit(self, workload: Workload) -> Iterator[tuple[int, Jacobian]]:
        """A pass for products alone: each forward pass's number of batches, and their Jacobian.

        Those batches are of one size. The likelihood and the `transform` are not applied.
        """
        for group in self._joiner.groups(self.batches):
            if joint := self._joiner.joint(group, workload):
                yield len(group), joint
                del joint
                continue
            for batch in group:
                self._buffer.rewind()
                yield 1, self._joiner.single(batch, workload, self._buffer)

    def _to_end(self, blocks: Iterable[Block], workload: Workload, stack: bool) -> Iterator[Block]:
        """The `blocks` that complete a pass, each in the buffer that the one before has left."""
        if self._first is None:
            self._buffer.rewind()
        if not stack:
            self._buffer.batches = 1
        for block in self._stacked(blocks, workload) if stack else blocks:
            yield block
            del block  # a swept one holds a whole forward pass
            self._buffer.rewind()
        self.passes += 1
        self.flush_checks()

    def replayer(self, workload: Workload, passes: int) -> Replayer:
        """The keeper of CUDA graphs for a step that will be taken in `passes` passes."""
        steps = passes * (self.count or math.inf)
        model = self._linearizer.adapter.model
        replayer = Replayer(model, self.device, self.rounding, self.log, workload.budget, steps)
        if self.cache is not None or self.last_layer:
            replayer.active = False  # features and kept Jacobians leave little for the host
        elif self.shard.ranks.size > 1:
            replayer.stop("ranks", "there are several ranks")
        elif not self.likelihood.replayable:
            replayer.stop("labels", "every batch's labels are read on the host")
        elif not self.batches.repeatable:
            replayer.stop("once", "the data could not be read again if a replay proved wrong")
        elif not self._linearizer.defers:
            replayer.stop("again", "a check failed, and the work was started again")
        return replayer

    def stepped(
        self, step: Step[R], replayer: Replayer, workload: Workload, start: int, stack: bool = False
    ) -> Iterator[R]:
        """Take `step` on each of `blocks`; or while the `replayer` is active, on single batches."""
        if not (replayer.active and step.replayable):
            yield from map(step.take, self.blocks(workload, start, stack=stack))
            return

        def captured(batch: Batch) -> tuple[Block, list[Tensor]]:
            self._buffer.rewind()
            with self._linearizer.checks_apart() as checks:
                jacobian = self._linearizer.jacobian(batch, workload, self._mode, self._buffer)
            return self._block(batch, jacobian), checks

        def replayed(batch: Batch, found: Found) -> None:
            weights = Weights(None, None, found.target)
            if self._tally is not None:
                self._tally.add(batch, found.output, self.output_info, weights)
            self._linearizer.put_off(found.checks)

        def eager(batch: Batch) -> Block:
            self._buffer.rewind()
            return self._single(batch, workload, self._buffer)

        source = Source(eager, captured, replayed, self._linearizer.start_again)
        groups = self._joiner.groups(self._batches_from(start))
        replayer.begin_pass()
        self._verify = partial(replayer.verify, step, source)
        try:
            for group in groups:
                if len(group) == 1 and self._first is None:
                    yield replayer.take(step, group[0], source)
                else:
                    for result in map(step.take, self._linearized([group], workload, stack)):
                        self._buffer.rewind()
                        yield result
                if stack:
                    replayer.stop_if_idle()  # for blocks of several steps, which it rules out
                if not replayer.active:
                    break
                replayer.verify(step, source, dropped_only=True)
            replayer.verify(step, source)
        finally:
            self._verify = None
        rest = self._linearized(groups, workload, stack)
        yield from map(step.take, self._to_end(rest, workload, stack))

    def each(self, step: Step[None], workload: Workload, start: int) -> Iterator[int]:
        """A pass from batch `start`, in which just one rank takes the `step` on each batch.

        Now and then it yields how many more batches all of them have done.
        """
        ranks, replayer = self.shard.ranks, self.replayer(workload, 1)
        if ranks.size == 1:
            yield from (1 for _ in self.stepped(step, replayer, workload, start))
            return

        def work(own: list[Batch]) -> None:
            for batch in prefetched(own, self.device):
                if (block := self._take_first(batch)) is None:
                    block = self._block(
                        batch, self._linearizer.jacobian(batch, workload, self._mode)
                    )
                step.take(block)
                del block

        mine = self._own_from(start)
        while turns := list(islice(mine, _TURNS * ranks.size)):
            ranks.run_each(partial(work, [batch for batch in turns if batch is not None]))
            yield len(turns)
        self.passes += 1

    def _own_from(self, start: int) -> Iterator[Batch | None]:
        """As `_batches_from`, but with None in place of each batch that another rank takes."""
        ranks, dealt = self.shard.ranks, self.batches.dealt is not None
        for batch in self._batches_from(start, own_only=dealt):
            if batch.number % ranks.size != ranks.rank:
                yield None
            else:
                yield batch if dealt else batch.copy()

    def _batches_from(self, start: int, own_only: bool = False) -> Iterator[Batch]:
        """A pass over the data. The labels of the batches before `start` count too.

        With `own_only`, each rank reads only the batches dealt to it, and they pool their counts.
        """
        ranks, dealt = self.shard.ranks, self.batches.dealt if own_only else None
        self._unlabelled = set()
        for batch in self.batches if dealt is None else dealt.own_only(self.batches):
            if not own_only or batch.number % ranks.size == ranks.rank:
                if not _has_labels(batch := self._read(batch, own_only)):
                    self._unlabelled.add(batch.number)
            if batch.number >= start:
                yield batch
        if own_only:
            if self._tally is not None:
                self._tally.labels.gather(ranks, self.count or 0)
            self._unlabelled = set().union(*ranks.all_gather_object([*self._unlabelled]))
        if len(self._unlabelled) == self.count:
            raise no_labels()

    def _linearized(
        self, groups: Iterable[list[Batch]], workload: Workload, stack: bool, lasting: bool = False
    ) -> Iterator[Block]:
        """Run the model on `groups` of batches. Only a shared pass gives blocks of several."""
        for group in groups:
            if joint := self._joiner.joint(group, workload):
                self._first = None
                yield from self._parts(group, joint, workload, stack)
                del joint
                continue
            for batch in group:
                buffer = None if lasting else self._buffer
                yield self._take_first(batch) or self._single(batch, workload, buffer)

    def _take_first(self, batch: Batch) -> Block | None:
        """The block that `first` built, if it is `batch`'s. Either way, it is held no longer."""
        first, self._first = self._first, None
        if first is not None and not self.batches.is_first(batch):
            self._buffer.rewind()
            return None
        return first and first[0]

    def _in_turns(self, batches: Iterable[Batch], workload: Workload) -> Iterator[Block]:
        by_columns = self.shard.by_columns
        self._first = None if by_columns or self.weighted else self._first

        def build(batch: Batch) -> Jacobian:
            if first := self._take_first(batch):
                return first.jacobian
            self._buffer.rewind()
            buffer = self._buffer if by_columns else None  # its rows are sent on at once
            return self._linearizer.jacobian(batch, workload, self._mode, buffer)

        for batch, jacobian in sharing.in_turns(batches, build, self._linearizer, self.shard):
            self._first = None  # on every rank, whichever built the first batch
            yield self._block(batch, jacobian)
            del jacobian

    def _alone(self, batch: Batch, workload: Workload) -> Block:
        """The block of a batch outside any pass, which every rank builds."""
        self._first = None
        self._buffer.rewind()
        return self._single(
            next(prefetched([self._read(batch)], self.device)), workload, self._buffer
        )

    def _single(self, batch: Batch, workload: Workload, buffer: RowBuffer | None) -> Block:
        jacobian = self._joiner.single(batch, workload, buffer)
        if self.shard.by_columns:
            jacobian = sharing.own_columns(jacobian, self.working_dtype, self.shard)
        return self._block(batch, jacobian)

    def _block(self, batch: Batch, jacobian: Jacobian, known: Weights | None = None) -> Block:
        output, likelihood = jacobian.output, self.likelihood
        if not self.output_shape:
            if self.batches.whole is not None and (self.count or 0) > 1:
                self._linearizer.adapter.require_examples_first(batch.inputs, output)
            self.output_shape, self.output_info = tuple(output.shape), jacobian.info
        jacobian = likelihood.fitted_rows(jacobian)
        factors, observed, target, *_ = weights = self._weights(batch, jacobian, known)
        bounds = [0, jacobian.n_rows]
        if weights.root is not None:
            self.weighted, jacobian = True, jacobian.mixed(weights.root)
        if factors is not None:
            self.weighted, jacobian = True, jacobian.weighted(factors)
        return Block(self._transform(jacobian), bounds, target, batch, observed=observed)

    def _parts(
        self, batches: list[Batch], joint: Jacobian, workload: Workload, stack: bool
    ) -> Iterator[Block]:
        """The blocks of batches that shared a pass."""
        count = len(batches)
        if together := self.likelihood.weighted_together(batches, joint):
            yield from map(self._block, batches, joint.split(count, 1), together)
            return
        weights = [
            self._weights(batch, replace(joint, output=output))
            for batch, output in zip(batches, joint.output.chunk(count), strict=True)
            if stack and not self.weighted
        ]
        if not weights or any(each.factors is not None or each.root for each in weights):
            yield from map(self._block, batches, joint.split(count, 1))
            return
        if (size := (count, joint.nbytes)) not in self._joint_lengths:
            self._joint_lengths[size] = cost.joint_block_length(joint, count, workload)
        stepwise = self._joint_lengths[size] == 1 and bool(joint.layers)
        length = count if stepwise else self._joint_lengths[size]
        targets = [each.target for each in weights]
        parts = [joint] if length == count else joint.split(count, length)
        for start, part in zip(range(0, count, length), parts, strict=True):
            bounds = list(range(0, part.n_rows + 1, joint.n_rows // count))
            yield Block(part, bounds, joined(targets[start : start + length]), stepwise=stepwise)

    def _stacked(self, blocks: Iterable[Block], workload: Workload) -> Iterator[Block]:
        """`blocks`, with single batches stacked as far as their rows lie side by side."""
        held: list[Block] = []
        planned, length, taken = (0, 0), 1, 0
        turn = self.shard.ranks.size if self.shard.by_columns else 0
        for block in blocks:
            single, taken = block.batch is not None, taken + 1
            if held and (not single or block.jacobian.fused != held[0].jacobian.fused):
                yield Block.stack(held)
                held, self._buffer.batches = [], 1
            if single and (size := (block.jacobian.n_rows, block.nbytes)) != planned:
                planned, length = size, cost.block_length(block.jacobian, workload)
            held.append(block)
            del block
            full = len(held) >= (length if turn else self._buffer.batches)
            if not single or full or (turn and taken % turn == 0):
                yield Block.stack(held)
                held, self._buffer.batches = [], 1 if turn else length
        if held:
            yield Block.stack(held)
