"""One pass that sketches every row of J and keeps it, so that a descent needs no more of the model.

The rows Z = J S' take the place of J, and a sample is then `width` numbers. Each direction that the
descent removes also takes 1 / `width` of the variance from every other one. `correct` puts that
back. It leaves the variance of a slightly shorter descent, which errs wide.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from .._data import Batch, is_finite
from .._forms import Hashed
from .._forms.resolution import FREE, share_left
from .._jacobian.features import Head
from .._operators import Block, Cache, Chunk, Outline, Step, Store
from .._planner import Workload
from .._runtime.errors import FastlinError, bad_gradient
from .._runtime.log import Log
from .._runtime.scratch import require_scratch
from .checkpoint import Checkpoint
from .driver import Driver, Run, Steps
from .sketch import widest
from .state import AnyJacobian, State
from .width import MARGIN, MEAN_ERROR, power_of_two, require_room, sketching

#: A correction that multiplies the variance by more than this is warned of.
_DOUBTFUL = 4 / 3
_PASS, _SKETCH = "SGD's pass", "sketch"


def spread_of(offsets: Tensor) -> float:
    """Return the variance between the samples `offsets` (T, k), summed over the coordinates."""
    return float(offsets.var(0).sum()) if len(offsets) > 1 else 0.0


@dataclass(frozen=True, eq=False)
class SketchedRows:
    """Every batch's rows in `subspace`, cached as the features of a head with one class."""

    subspace: Hashed
    cache: Cache
    #: The shape of the model's output on the first batch.
    output_shape: tuple[int, ...]

    @classmethod
    def of(
        cls,
        J: AnyJacobian,
        workload: Workload,
        width: int,
        seed: int,
        checkpoint: Checkpoint | None = None,
    ) -> "SketchedRows":
        """Make the pass, or the rest of one in `checkpoint`, and lend its rows to `J`."""
        J.divide(replace(J.shard, split="examples"))
        if (ranks := J.shard.ranks.size) > 1:
            remark = f"{ranks}: each sketches some batches, and then descends on all the rows"
            J.log.add("Ranks", remark, split="examples")
        run = _Pass(J, workload, width, seed, checkpoint)
        try:
            rows = run.reread() if run.is_complete else Driver(run, J, checkpoint).solve()
        except BaseException:
            run.rows.cache.store.close()
            raise
        rows.lend(J)
        return rows

    def lend(self, J: AnyJacobian) -> None:
        """Make these the rows of `J`. They outlast it."""
        J.use(self.cache)
        J.output_shape = self.output_shape
        if not J.batches.fixed:
            remark = "every epoch has the first one's batches, with any shuffle or augmentation"
            J.log.add("Data", remark, same_order=True)

    def state_dict(self) -> dict[str, Tensor]:
        """Return what a checkpoint holds of them. Rows on disk are mapped, and not read."""
        text = json.dumps(self.subspace.state_dict()[0]).encode()
        saved = {_SKETCH: torch.frombuffer(bytearray(text), dtype=torch.uint8)}
        self.cache.flush()
        with self.cache.store.mapped():
            for number, (rows, targets, bounds) in enumerate(self.cache.chunks()):
                saved[f"rows {number}"] = rows
                saved[f"bounds {number}"] = torch.tensor(bounds, device="cpu")
                saved |= {} if targets is None else {f"targets {number}": targets}
        return saved

    def correct(self, offsets: Tensor, before: float, log: Log, verb: str = "Fit") -> None:
        """Widen `offsets` (T, k) about their mean, given their `spread_of` `before` the descent.

        The sketch's error in that mean has nearly the shape of the posterior. If it is more than
        the samples' own, they are widened by that as well. `verb` is how the user makes new rows.
        """
        width, n_params = self.subspace.width, self.subspace.n_params
        if width >= n_params:
            return
        if not before:
            log.add("Solver", "the sketch narrows a sample, and it takes two to correct for that")
            return
        after, mean = spread_of(offsets), offsets.mean(0)
        removed = width * max(0.0, 1 - after / before)
        if (left := share_left(removed, width, n_params)) < FREE:
            raise FastlinError(
                f"The descent removed nearly all of the sketch's {width:,} directions, so its "
                f"variances mean nothing. {verb} again with width={power_of_two(MARGIN * width)} "
                'or more, with width="auto" or with no width; or use fewer epochs.'
            )
        moved = max(0.0, float(mean.square().sum()) / after - 1 / len(offsets))
        moved *= MEAN_ERROR * (1 - width / n_params)
        gain = (1 + max(0.0, moved - 1 / MARGIN)) / left
        offsets.sub_(mean).mul_(gain**0.5).add_(mean)
        remark = f"it removed {removed:,.0f} directions, and variances are multiplied by {gain:.3f}"
        log.add("Solver", f"{remark} for the sketch", removed=removed, gain=gain)
        if moved > 1 / MARGIN**2:
            remark = f"the sketch moves a mean by about {moved**0.5:.2g} standard deviations"
            log.add("Solver", remark, mean_error=moved**0.5)
        if gain > _DOUBTFUL:
            wanted = min(n_params, power_of_two(MARGIN * max(removed, moved * width)))
            log.warn(
                f"a width of {width:,} is narrow for this descent, so variances may be up to "
                f"{gain:.2g} times the exact descent's. {verb} again with width={wanted}, with "
                'width="auto" or with no width.'
            )


def saved_width(checkpoint: Checkpoint) -> int | None:
    """Return the width of the rows in `checkpoint`, or None if it has none."""
    return None if (found := _saved_subspace(checkpoint.saved_sums())) is None else found.width


def _saved_subspace(saved: dict[str, Tensor]) -> Hashed | None:
    if _SKETCH not in saved:
        return None
    return Hashed.from_state_dict(json.loads(saved[_SKETCH].numpy().tobytes()), {}, lambda t: t)


class _Pass(Run[SketchedRows]):
    """A single epoch, whose steps only write rows. Every rank ends with all of them."""

    epochs, title = 1, "sketching"

    def __init__(
        self,
        J: AnyJacobian,
        workload: Workload,
        width: int,
        seed: int,
        checkpoint: Checkpoint | None,
    ) -> None:
        self._J, (self._workload, held) = J, sketching(workload)
        saved = checkpoint.saved_sums() if checkpoint else {}
        #: Whether the checkpoint is from the descent that followed the pass.
        self.is_complete = bool(saved) and "regrouped" not in saved
        if not self.is_complete:
            J.trim(bool(saved["regrouped"]) if saved else None)
        n_rows = J.first(self._workload).jacobian.n_rows * (J.count or 1)
        subspace = _saved_subspace(saved) or widest(J, None, width, seed)
        subspace = subspace.folded(min(width, subspace.width))
        nbytes = n_rows * subspace.size * J.dtype.itemsize
        J.shard.ranks.run_each(partial(require_room, nbytes, workload))
        cache = Cache(Store(held, J.device), subspace.size, written_out=True)
        self.rows = SketchedRows(subspace, cache, J.output_shape)
        self._head = Head.plain(1, subspace.size)
        #: This rank's latest batches: the number, the rows (M, k) and any targets (M, 1) of each.
        self._waiting: list[tuple[int, Tensor, Tensor | None]] = []
        self._step = Step(self._sketched, lambda *_: (), self._hold)
        for number in range(sum(name.startswith("rows ") for name in saved)):
            rows, targets = saved[f"rows {number}"], saved.get(f"targets {number}")
            targets = None if targets is None else targets.to(J.device)
            chunk = Chunk(rows.to(J.device), targets, saved[f"bounds {number}"].tolist())
            cache.add_chunk(self._head, chunk)
        self.state = State.without_samples(_PASS, J)
        if checkpoint and not self.is_complete:
            self.state = checkpoint.restore(_PASS, self.state.offsets, J) or self.state

    def _sketched(self, block: Block) -> tuple[Tensor, Tensor | None]:
        jacobian, subspace = block.jacobian, self.rows.subspace
        what = f"A batch of {jacobian.n_rows:,} rows at width {subspace.width:,}"
        remedy = "Use a smaller batch or width, or leave width out"
        require_scratch(jacobian.output.nbytes * subspace.width, what, remedy)
        target = None if block.target is None else block.target[:, None].clone()
        return subspace.rows_of(jacobian), target

    def _hold(self, batch: Batch | None, _: Outline, results: Iterable[Tensor]) -> None:
        assert batch is not None
        rows, targets = results
        if rows.is_cpu and not is_finite(rows):
            raise bad_gradient(batch.name)
        self._waiting.append((batch.number, rows, targets))

    def _file(self, batches: list[tuple[int, Tensor, Tensor | None]]) -> None:
        for _, rows, targets in sorted(batches, key=lambda batch: batch[0]):
            self.rows.cache.add_features(self._head, rows, targets)

    def steps(self, epochs: int) -> Iterator[Steps]:
        ranks = self._J.shard.ranks
        for count in self._J.each(self._step, self._workload, self.state.batch):
            own, self._waiting = self._waiting, []
            ranks.run_each(partial(self._file, ranks.interleaved(own)))
            yield Steps(torch.zeros(count, device="cpu"), range(count + 1))

    def reread(self) -> SketchedRows:
        """Return the saved rows, after a look at the data's labels alone."""
        for _ in self._J.each(self._step, self._workload, len(self.rows.cache)):
            pass
        return self.rows

    def sync(self) -> None:
        if self.state.epoch < self.epochs:
            regrouped = torch.tensor([int(self._J.batches.regrouped)], device="cpu")
            self.state.sums = self.rows.state_dict() | {"regrouped": regrouped}

    def finish(self) -> SketchedRows:
        J, order = self._J, self._J.batches.order()
        J.shard.ranks.run_each(self.rows.cache.flush)
        J.untrim()
        if order is not None:
            J.shard.ranks.run_each(partial(self._restore_order, order, J.batches.size))
        return self.rows

    def _restore_order(self, order: list[int], size: int) -> None:
        """Make the user's batches of this `size`, from those that took the examples in `order`."""
        taken, device, shape = self.rows.cache, self._J.device, self.rows.output_shape[1:]
        cache = Cache(Store(taken.store.budget, device), taken.n_params, written_out=True)
        self.rows = replace(self.rows, cache=cache, output_shape=(min(size, len(order)), *shape))
        with closing(taken.store), taken.store.mapped():
            chunks = list(taken.chunks())
            each = sum(chunk.bounds[-1] for chunk in chunks) // len(order)
            turns = sorted(range(len(order)), key=order.__getitem__)
            rows = [part for chunk in chunks for part in chunk.features.split(each)]
            targets = [
                part for c in chunks if c.targets is not None for part in c.targets.split(each)
            ]
            for start in range(0, len(turns), size):
                own = turns[start : start + size]
                aims = torch.cat([targets[at].to(device) for at in own]) if targets else None
                cache.add_features(self._head, torch.cat([rows[at].to(device) for at in own]), aims)
        cache.flush()
