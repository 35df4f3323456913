"""All that a guard knows, and how it is built and updated."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from .._data import Batches
from .._planner import Linearizer
from .._predict import BoundModel
from .._runtime.errors import FastlinError, warn
from .._runtime.log import Log
from .familiar import Familiar, learnt, nothing_yet
from .own_class import OwnClass
from .passes import Sample, each_rows, opened, run
from .repeats import Hashes, Repeats
from .rows import Rows, scrambled
from .scorer import Scorer
from .thresholds import Thresholds
from .ties import Ties

#: The most entries that are kept of the held-out rows, which an update scores again.
_HELD_OUT_ENTRIES = 1 << 27
#: Held-out examples that are enough for the usual levels.
_PLENTY = 1000
_STRICTER = "and count only where they make a threshold stricter"


class Counts(NamedTuple):
    """How often a guard was updated, and what became of its held-out examples."""

    updates: int = 0
    #: Held-out examples that are not new: copies of training ones, and of each other.
    familiar: int = 0
    repeated: int = 0
    #: Whether repeats count as new, since inputs take few values.
    by_nature: bool = False
    #: Held-out rows that there was no room for.
    unsampled: int = 0


class State(NamedTuple):
    scorer: Scorer
    thresholds: Thresholds
    #: The held-out rows, and some of the training rows. Both are on the CPU.
    held_out: Rows
    sample: Rows
    training: Hashes
    counts: Counts

    def explain(self) -> Log:
        log, counts, thresholds = Log(), self.counts, self.thresholds
        updates = "one update" if counts.updates == 1 else f"{counts.updates:,} updates"
        remark = f"{self.training.examples:,} examples" + f", after {updates}" * bool(
            counts.updates
        )
        log.add("Training", remark, training=self.training.examples, updates=counts.updates)
        remark = f"{thresholds.examples:,} examples, {thresholds.labelled:,} of them labelled"
        if thresholds.labelled:
            remark += f"; the model agrees with {thresholds.accuracy:.1%} of the labels"
        log.add("Held out", remark, held_out=thresholds.examples)
        if counts.by_nature:
            log.add(
                "Held out", "repeats count as new, since most of the training inputs repeat too"
            )
        for name, why in (
            ("familiar", f"more repeat training examples, {_STRICTER}"),
            ("repeated", f"more repeat other held-out examples, {_STRICTER}"),
            ("unsampled", "rows were left out at random, to save memory"),
        ):
            if count := getattr(counts, name):
                log.add("Held out", f"{count:,} {why}", **{name: count})
        return log


def first_pass(
    linearizer: Linearizer, batches: Batches, likelihood: OwnClass, seed: int, progress: bool
) -> Familiar:
    """Learn a new guard's training data. The model is `locked`."""

    def work() -> Familiar:
        with opened(linearizer, batches, likelihood, progress) as J:
            found = learnt(J, linearizer, nothing_yet(J, linearizer, seed))
            own, shape = found.reader.likelihood, J.output_shape
            own = replace(own, output_kind=J.tally.range.kind(linearizer.ranks))
        if own.has_classes:
            own.link(shape)  # it raises if the outputs are probabilities
        return found._replace(reader=replace(found.reader, likelihood=own))

    return run(linearizer, work, batches)


def built(bound: BoundModel, familiar: Familiar, data: Any, batch_size: int | None) -> State:
    """Finish a new guard with a pass over its held-out `data`. The model is `locked`."""
    scorer = Scorer.of(bound, familiar.reader, familiar.novelty)
    linearizer, batches = scorer.bind(), bound.batches(data, batch_size, targets=False)
    reader = replace(familiar.reader, likelihood=scorer.likelihood.for_held_out())

    def work() -> tuple[Rows | None, int]:
        sample = Sample(min(_HELD_OUT_ENTRIES, linearizer.budget // 64))
        with opened(linearizer, batches, reader.likelihood, bound.progress) as J:
            each_rows(J, reader, scorer.workload(), True, lambda rows: sample.add(_apart(rows)))
        kept = sample.finish(bound.ranks)
        if kept is not None and kept.height < sample.offered and kept.keys.ne(kept.keys[0]).any():
            kept = kept.at(kept.keys < kept.keys.max())  # the last example may have been cut short
        return kept and _apart(kept), sample.offered

    rows, offered = linearizer.run(work, batches)
    if rows is None:
        raise FastlinError("The data is all padding. Pass some inputs that count.")
    counts = Counts(unsampled=offered - rows.height)
    state = _with_thresholds(scorer, familiar, rows, counts)
    if counts.unsampled and (kept := state.thresholds.examples) < _PLENTY:
        warn(
            f"there is room to keep only {kept:,} of the held-out examples, at {rows.width:,} "
            "numbers for each input or token. The guarantees hold, but allow fewer levels."
            + " Shorter sequences would leave room for more."
            * scorer.likelihood.by_position
        )
    return state


def _apart(rows: Rows) -> Rows:
    """Give equal examples different keys, so that each is sampled by itself; or undo that."""
    return rows._replace(keys=rows.keys ^ scrambled(rows.examples))


def updated(state: State, data: Any, batch_size: int | None) -> State:
    """Return the state with more training `data`. The model is `locked`."""
    scorer, bound = state.scorer, state.scorer.bound
    linearizer, batches = scorer.bind(), bound.batches(data, batch_size, targets=False)
    earlier = Familiar(scorer.reader, scorer.novelty, state.sample, state.training)

    def work() -> Familiar:
        with opened(linearizer, batches, scorer.likelihood, bound.progress) as J:
            return learnt(J, linearizer, earlier)

    familiar = run(linearizer, work, batches)
    counts = state.counts._replace(updates=state.counts.updates + 1)
    scorer = Scorer.of(bound, familiar.reader, familiar.novelty)
    return _with_thresholds(scorer, familiar, state.held_out, counts)


def _with_thresholds(scorer: Scorer, familiar: Familiar, rows: Rows, counts: Counts) -> State:
    """Learn the thresholds from the held-out `rows`, and tell them which of those are new."""
    first = rows.places() == 0
    own, repeats = first.cumsum(0) - 1, Repeats.of(rows.keys[first], familiar.hashes)
    seen, again = (part & (not repeats.by_nature) for part in (repeats.seen, repeats.again))
    if seen.all():
        raise FastlinError(
            "Every held-out example repeats a training one, so none shows how new inputs score. "
            "held_out must be data that neither the model nor the guard has learnt from."
        )
    counts = counts._replace(
        familiar=int(seen.sum()), repeated=int((again & ~seen).sum()), by_nature=repeats.by_nature
    )
    novelty = scorer.bind().run(partial(scorer.of_rows, rows))
    logits = rows.logits if scorer.likelihood.has_classes else None
    # A user may act on all of a sentence's tokens, or only on those of a kind that has labels. So
    # the others, like repeats, count only where they make a threshold stricter.
    labelled = rows.labels >= 0
    counted = labelled | ~torch.isin(own, own[labelled])
    new, common = ~(seen | again)[own] & counted, repeats.common[own] & counted
    eps = torch.finfo(getattr(torch, scorer.bound.binding.dtype)).eps
    ties = Ties.of(eps, repeats.seen[own])
    thresholds = Thresholds.fit(logits, novelty, rows.labels, rows.examples, new, common, ties)
    assert familiar.sample is not None
    return State(scorer, thresholds, rows, familiar.sample, familiar.hashes, counts)
