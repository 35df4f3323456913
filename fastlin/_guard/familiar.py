"""Learning what is familiar, in one pass. A new guard adds its data to none, as an update does."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch

from .._forms import Decomposition, Form, Full, Hashed, Scales, Subspace
from .._jacobian import SketchMatrix
from .._jacobian.features import Head
from .._planner import Linearizer
from .._runtime.errors import FastlinError
from .._runtime.memory import require
from .._solvers import Prior
from .._solvers.accumulator import Accumulator, Settings, no_data, spectral_of
from .._solvers.sketch import widest
from .by_class import ClassSums, ClassTables
from .novelty import ByClass, Novelty
from .passes import Data, Sample, each_rows
from .repeats import Hashes
from .rows import Reader, Rows, head_term, scrambled
from .scorer import workload_of

#: The width of the hashed gradients, and their ridge as a share of their mean square.
_WIDTH, _RIDGE = 1024, 0.03
#: A last layer's features are hashed if they are more than this. No hash is below `_NARROWEST`.
_MOST_FEATURES, _NARROWEST = 4097, 32
#: The most directions for one class, and the most entries in those of all the classes.
_RANK, _CLASS_ENTRIES = 64, 1 << 24
#: Bytes for each of those entries: the sums, an update's copy, the directions and the tables.
_CLASS_BYTES = 32
#: The most rows, and the most entries, in the sample of the training data.
_SAMPLED, _SAMPLE_ENTRIES = 20_000, 1 << 24
_SETTINGS = Settings(prior_std=1.0, noise_std=1.0)


class Familiar(NamedTuple):
    """What a guard knows of its training data."""

    reader: Reader
    novelty: Novelty
    #: Some rows, for the scores that `evaluate` compares. Their `keys` only choose them.
    sample: Rows | None
    hashes: Hashes


def _fitting(width: int, budget: int, extra: int, what: str) -> int:
    """The widest of `width` and its halves whose decomposition fits, with `extra` for a column."""
    while (needed := 2 * Decomposition.nbytes(width, width, 8) + extra * width) > budget:
        if width <= _NARROWEST:
            require(needed, budget, what, "Raise `memory`")
        width = 1 << (width - 1).bit_length() - 1
    return width


def _no_classes(J: Data, head: Head, classes: int, prior: Prior, budget: int) -> ByClass:
    inner = Full(head.width + (head.bias is None))
    what = f"A guard on the last layer's features, for {classes:,} classes,"
    widest_ = inner.size if inner.size <= _MOST_FEATURES else _MOST_FEATURES - 1
    width = _fitting(widest_, budget, 2 * _CLASS_BYTES * classes, what)
    subspace: Subspace = inner
    if width < inner.size:
        matrix = SketchMatrix.of([(inner.size,)], 1 << 14, prior.seed)
        subspace = Hashed(inner.size, inner, matrix).folded(width)
    wanted = max(1, min(_RANK, width + 1, _CLASS_ENTRIES // (classes * width)))
    rank = max(1, min(wanted, budget // 2 // (_CLASS_BYTES * classes * width)))
    hashed = f", hashed to {width:,}" * (width < inner.size)
    remark = f"of the last layer's {inner.size - 1:,} features{hashed}"
    remark += f", with {rank} directions for each of {classes:,} classes" * (classes > 1)
    short = width < widest_ or rank < wanted
    remark += " (the most that `memory` allows)" * short
    J.log.add("Novelty", remark, features=width, directions=rank, short_of_memory=short)
    like = torch.empty(0, dtype=torch.float64, device="cpu")
    sums = ClassSums.empty(classes, rank, width, prior.seed)
    return ByClass(no_data(J, subspace, prior, like), sums, ClassTables(*[like] * 7))


def _no_gradients(J: Data, prior: Prior, budget: int) -> Form:
    subspace = widest(J, None, None, prior.seed, unit=True)
    wanted = min(_WIDTH, subspace.width)
    width = _fitting(wanted, budget, 0, "A guard on the gradients")
    remark = f"of a gradient in {J.n_params:,} parameters, hashed to {width:,}"
    remark += " (the most that `memory` allows)" * (width < wanted)
    J.log.add("Novelty", remark, width=width, short_of_memory=width < wanted)
    like = torch.empty(0, dtype=J.dtype, device=J.device)
    return no_data(J, subspace.folded(width), prior, like)


def nothing_yet(J: Data, linearizer: Linearizer, seed: int) -> Familiar:
    """Choose from the first batch how to read the data, and start with none of it."""

    def first_head(sketches: bool) -> Head | None:
        jacobian, term = J.first(workload_of(linearizer, sketches)).jacobian, None
        with suppress(RuntimeError):  # from probing what follows a layer that is far from the last
            term = head_term(jacobian, {})
        described = J.shard.ranks.all_gather_object(term and term.head.describe())
        return term.head if term and all(described) else None

    head = first_head(False) if J.may_be_head else None
    sketches = head is None or sum(len(weight.columns) for weight in head.weights) < J.n_params
    if sketches:
        J.shrink_batches(workload_of(linearizer, True), None)
        head = first_head(True)
    first = J.first(workload_of(linearizer, sketches))
    assert first.batch is not None
    likelihood = J.likelihood.settled(first.batch, first.jacobian, head)
    prior, by_class = Prior(1.0, 1.0, seed), None
    budget = linearizer.budget // (2 + 2 * (sketches and head is not None))
    if head is not None:
        one_logit = likelihood.arranged(first.jacobian.output).shape[-1] == 1
        classes = max(head.classes, 2 * one_logit) if likelihood.has_classes else 1
        by_class = _no_classes(J, head, classes, prior, budget)
    elif likelihood.by_position:
        remark = "one for all of an example's positions, since no last linear layer shows theirs"
        J.log.add("Novelty", remark, by_example=True)
    whole = _no_gradients(J, prior, budget) if sketches else None
    sketch = whole and whole.subspace
    assert sketch is None or isinstance(sketch, Hashed)
    keys = torch.empty(0, dtype=torch.int64, device="cpu")
    reader = Reader(likelihood, head, sketch, first.jacobian.output.ndim)
    return Familiar(reader, Novelty(by_class, whole), None, Hashes(keys))


def _at_ridge(accumulator: Accumulator, ridge: float, J: Data) -> Form:
    """Solve every rank's sums, with a noise that is this share of the rows' mean square."""
    accumulator.sums.all_reduce(J.shard.ranks)
    accumulator.outputs = accumulator.sums.height
    posterior = spectral_of(form := accumulator.solve())
    scales = Scales(1.0, (ridge * posterior.spectrum.mean_sq_row_norm) ** 0.5)
    return Form(form.subspace, replace(posterior, fitted_scales=scales))


def learnt(J: Data, linearizer: Linearizer, earlier: Familiar) -> Familiar:
    """Return what is familiar after `J`'s data too. `earlier` is left as it is."""
    ranks, budget, reader = J.shard.ranks, linearizer.budget, earlier.reader
    by_class, whole = earlier.novelty.by_class, earlier.novelty.whole
    precise = torch.device("cpu") if J.device.type == "mps" else J.device

    sums = by_class and by_class.sums.zeros(precise)
    gradients = whole and Accumulator(J, whole.subspace, whole.to(J.device), _SETTINGS, budget)
    sample = Sample(min(_SAMPLE_ENTRIES, budget // 128), _SAMPLED)
    if earlier.sample is not None and not ranks.rank:
        sample = Sample(max(sample.entries, earlier.sample.height * earlier.sample.width), _SAMPLED)
        sample.add(earlier.sample)
    first_number = 0 if earlier.sample is None else int(earlier.sample.examples.max()) + 1
    keys = [earlier.hashes.distinct[:0]]

    def add(rows: Rows) -> None:
        places = rows.places()
        keys.append(rows.keys[places == 0].cpu())
        if by_class and sums:
            own = by_class.rows(rows.features).to(precise).double()
            sums.add_(own, rows.classes.to(precise), rows.features)
        if gradients:
            gradients.sums.add(rows.sketches[places == 0], None)
        features = rows.features if by_class else rows.sketches
        order = scrambled(rows.keys + scrambled(rows.examples) + places)  # copies go one by one
        rows = rows._replace(examples=rows.examples + first_number)
        sample.add(rows._replace(features=features, sketches=features[:, :0], keys=order))

    each_rows(J, reader, workload_of(linearizer, whole is not None), False, add)
    seen = torch.cat([part.cpu() for part in ranks.interleaved([torch.cat(keys)])])
    if not len(seen):
        raise FastlinError("The training data is all padding. Pass some inputs that count.")
    J.forget()
    if by_class and sums:
        sums = sums.plus(by_class.sums, ranks)
        tables = ClassTables.of(sums, torch.empty(0, dtype=J.dtype, device=J.device))
        by_class = ByClass(by_class.pooled, sums.to(torch.device("cpu")), tables)
    novelty = Novelty(by_class, _at_ridge(gradients, _RIDGE, J) if gradients else None)
    return Familiar(reader, novelty, sample.finish(ranks), earlier.hashes.plus(seen))
