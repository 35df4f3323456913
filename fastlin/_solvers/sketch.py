"""The posterior from one pass, solved exactly on rows of J hashed to a few thousand numbers."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._data import Batch, is_finite
from .._forms import Decomposition, Form, Full, Hashed
from .._jacobian import SketchMatrix
from .._jacobian.features import Head
from .._jacobian.grouped import Grouped
from .._jacobian.sketch_matrix import Sides
from .._operators import Block, Outline, Step
from .._planner import Workload
from .._runtime.errors import FastlinError, bad_gradient
from .._runtime.log import counted
from .._runtime.scratch import at_once
from .accumulator import Accumulator, is_minor, least_ridge, spectral_of
from .checkpoint import Checkpoint
from .driver import Diverged, Run, Solver, Steps
from .scales import Prior
from .state import AnyJacobian, State, TaskJacobian

#: Pairs of (most rows, width). Each width divides the one before, so rows in hand can be folded.
_WIDTHS = (1024, 16384), (4096, 8192), (math.inf, 4096)
_NARROWEST, _FIRST_TRIED = 64, 1024
#: Many logits of a model under half this size take half of each width, since multiplying by the
#: basis would far outweigh the model. The share rises to all of it at twice this size.
_SMALL_MODEL = 1 << 21
#: The share falls while the rows grow by this factor.
_RAMP = 3
#: Random rows in all, as a multiple of the width: for a classifier, and for a regression.
_ROWS, _ROWS_FOR_MEAN = 3, 16
#: An example whose outputs are this few is granted a row for each, whatever they cost. With twice
#: as many outputs it is granted half as many rows, and so on.
_FEW_OUTPUTS = 16
#: Further rows take at most `_MOST_WORK` multiply-adds in all, but there may be `_FEWEST_ROWS`.
_MOST_WORK, _FEWEST_ROWS = 3e13, 1024
#: Past this many outputs an example, as in an image or a text, those multiply-adds fall, though not
#: below `_LEAST_WORK`: for a regression, and for a classifier.
_MANY_LABELS, _MANY_LOGITS, _LEAST_WORK = 256, 1 << 17, 1e12
#: The batches that are read ahead to count data of unknown length.
_AHEAD = 64
#: Where an example would take more rows than this, only its likeliest classes have one.
_LIKELIEST = 64
#: Minor updates leave a sketch as wide as it is, until it has this many rows.
_MOST_UNFOLDED = 6144
#: Entries of the buckets that are filled at once.
_BUCKETS_AT_ONCE = 1 << 24

#: A width is enough at this many times the degrees of freedom, at a noise smaller by this factor.
MARGIN, QUIETER = 4, 10
_WHY = {"given": "given", "rows": "for {:,} rows", "small model": "for {:,} rows of a small model"}
_WHY |= {"memory": "the most that `memory` allows", "freedom": "enough for the degrees of freedom"}

#: Some sketched rows, their targets, and a share of Z'r. Any may be missing.
_Piece = tuple[Tensor | None, Tensor | None, Tensor | None]


@dataclass(frozen=True)
class Sketch(Solver):
    """A solver that approximates the posterior from one pass over the data.

    It hashes each row of the Jacobian to `width` numbers, and solves that smaller problem exactly.
    It stores nothing as large as the parameters. Means and variances have no sampling error, and
    `calibrate` can tune the noise.

    If the data have many more outputs than `width`, a few random combinations replace each
    example's rows. Only then does the result depend on the order of the data.

    Args:
        width: The length of a hashed row. By default it is chosen from the data and `memory`. A
            wider sketch resolves a smaller noise. Memory grows as the square of the width, or of
            the number of rows if that is smaller.
    """

    width: int | None = None

    def _start(
        self, J: TaskJacobian, prior: Prior, workload: Workload, checkpoint: Checkpoint | None
    ) -> Run[Form]:
        J.divide(replace(J.shard, split="examples"))
        if J.shard.ranks.size > 1:
            J.log.add("Ranks", f"{J.shard.ranks.size}: each sums some batches", split="examples")
        return _SketchRun(self, J, prior, workload, checkpoint)


def _share(J: TaskJacobian, head: Head | None, rows: float) -> float:
    """The share of `_WIDTHS` for this many `rows`. It moves a sixteenth at a time."""
    if head is not None or J.likelihood.has_targets:
        return 1.0
    small = min(1.0, max(0.0, math.log(2 * _SMALL_MODEL / J.n_params, 4)))
    many = min(1.0, math.log(max(1.0, 2 * rows / _WIDTHS[-1][1]), _RAMP))
    return round(16 * 0.5 ** (small * many)) / 16


def _examples(J: TaskJacobian, most: int, ahead: int) -> float:
    """The examples in the data. It may be infinity if they pass `most`, or `ahead` batches."""
    each = J.output_shape[0]
    if known := J.batches.examples or (J.count or 0) * each:
        return known
    seen = J.batches.peek(count := min(ahead, most // each + 1))
    return sum(batch.inputs.examples() or each for batch in seen) if len(seen) < count else math.inf


def _buckets(J: TaskJacobian, head: Head | None) -> int:
    """The width that a fit starts at. Halving it gives the width that its rows will call for."""
    if _share(J, head, math.inf) == 1:
        return _WIDTHS[0][1]
    each = math.prod(J.output_shape[1:])
    each = min(each, _LIKELIEST) if len(J.output_shape) == 2 else each
    share = _share(J, head, each * _examples(J, 2 * _WIDTHS[-1][1] // each, _AHEAD))
    return int(_WIDTHS[0][1] * share) * (2 if share < 1 else 1)


def widest(
    J: AnyJacobian,
    head: Head | None,
    width: int | None,
    seed: int,
    spread: bool = True,
    unit: bool = False,
) -> Hashed:
    """Return a sketch of a `head`'s features, or of whole rows, that folds to `width`."""
    inner, buckets = Full.of(J.n_params, head), max(width or 0, _WIDTHS[0][1])
    if head is None:
        matrix = J.sketch_matrix(buckets, seed, spread, unit)
    else:
        matrix = SketchMatrix.of([(inner.width,)], buckets, seed, spread=spread)
    # The matrix depends on the first batch's schedule, which one rank may have had to give up.
    shared = J.shard.ranks.all_gather_object(matrix.describe())[0]
    return Hashed(J.n_params, inner, SketchMatrix.described(shared))


def sweeping(workload: Workload, head: Head | None, budget: int) -> Workload:
    """`workload`, for a pass whose sums have a `budget`. Most of that is for decomposing them."""
    workload = replace(workload, purpose="rows" if head else "sketch")
    return workload.less(min(budget // 4, workload.budget // 8))


class SketchPass:
    """Adds a pass's sketched rows to an `accumulator`: a last layer's features, or whole rows.

    The sketch narrows as the rows grow, to suit them and the `budget`, unless its width was given.
    The width and the random rows are chosen as if the earlier data were part of the pass. They
    had this many examples, or `batches` of any that cannot be counted.

    A sketch that still has a column for each parameter goes on to the halvings of `start`, or else
    of the largest width.
    """

    def __init__(
        self,
        J: TaskJacobian,
        accumulator: Accumulator,
        budget: int,
        batches: int = 0,
        start: int = 0,
    ) -> None:
        self._start = start or _WIDTHS[0][1]
        self._J, self.accumulator, self.budget, self._batches = J, accumulator, budget, batches
        self._earlier, self._given = spectral_of(accumulator.earlier), accumulator.settings.width
        self.head = accumulator.subspace.head
        #: The batches that were not the head's plain features.
        self.unlike = 0
        self.narrow(0)
        self._few = self._has_few_examples()
        #: The multiply-adds for a row before any trimming, which must not change the rows.
        self._work: int | None = None

    def allow_for_trimming(self, workload: Workload) -> None:
        """Before a pass over trimmed texts, see to it that they get the rows that padded ones do.

        Their batches are not regrouped where an example's rows depend on the rest of its batch.
        """
        J, whole, padding = self._J, self._J.batches.whole, self._J.batches.padding
        if whole is None or padding is None or self.head is not None:
            return
        apart, outputs = bool(J.first(workload).jacobian.sketcher), math.prod(padding.output_shape)
        if outputs > _FEW_OUTPUTS or not apart:
            self._work = J.padded_work(workload)
        masked = J.likelihood.read(whole).masked
        unlabelled = masked is not None and bool(masked.reshape(len(masked), -1).all(1).any())
        if padding.by_token and (mask := padding.conventions.token_mask(whole.inputs)) is not None:
            unlabelled = unlabelled or not mask.any(1).all()
        uneven = self._earlier.outputs and (padding.by_token or masked is not None)
        if not apart or unlabelled or uneven:
            J.keep_order()

    @property
    def matrix(self) -> SketchMatrix:
        assert isinstance(self.accumulator.subspace, Hashed)
        return self.accumulator.subspace.matrix

    def wanted(self, rows: float) -> int:
        """Return the width for this many `rows` in all, if memory is no limit."""
        share = _share(self._J, self.head, rows)
        return next(int(share * width) for most, width in _WIDTHS if rows <= share * most)

    def halved(self, least: float) -> int:
        """Return the narrowest width of at least `least` that it folds to, or else its own."""
        matrix = self.matrix
        width = matrix.width if matrix.width < matrix.n_params else self._start
        while width % 2 == 0 and width // 2 >= least:
            width //= 2
        return width

    def _width(self, rows: float) -> int:
        """The width that is taken for this many `rows`. It never grows with them."""
        buckets, itemsize = self.matrix.buckets, self._J.dtype.itemsize
        if self._given is not None:
            return min(self._given, buckets)
        width = self.halved(self.wanted(rows))
        while width > _NARROWEST:
            narrow = min(width, buckets)
            if Decomposition.nbytes(int(min(rows, narrow)), narrow, itemsize) <= self.budget:
                break
            width //= 2
        return min(width, buckets)

    def narrow(self, rows: int) -> None:
        """Fold the sums, if this many `rows` in this pass call for a narrower sketch."""
        old, itemsize = self._earlier.spectrum, self._J.dtype.itemsize
        if is_minor(rows, old.height, len(old.basis)) and self._is_earlier_width():
            side = min(len(old.basis) + rows, self.matrix.width)
            needed = Decomposition.nbytes(side, self.matrix.width, itemsize)
            if side <= _MOST_UNFOLDED and needed <= self.budget:
                return  # since folding would take a decomposition
        if (width := self._width(old.height + rows)) < self.matrix.width:
            self.accumulator = self.accumulator.folded(width)

    def _is_earlier_width(self) -> bool:
        return (
            self._earlier.approximate and self._earlier.spectrum.basis.shape[1] == self.matrix.width
        )

    @property
    def _buckets_at_once(self) -> int:
        return at_once(_BUCKETS_AT_ONCE, 4 * self._J.dtype.itemsize)  # and their shuffled copies

    @property
    def step(self) -> Step[None]:
        """Takes one batch's rows."""
        if self.head is not None:
            return Step(self._feature_rows, lambda *_: (), self._add, replayable=False)
        return Step(self._whole_rows, self._plan_random_rows, self._add)

    def _feature_rows(self, block: Block) -> Iterator[_Piece]:
        term, target, observed = block.jacobian.features, block.target, block.observed
        if not term or term.slopes is not None or term.head != self.head:
            self.unlike += 1
            return
        kept = (
            slice(None) if observed is None else term.by_feature(observed.reshape(1, -1))[0, :, 0]
        )
        features = term.features[kept]
        self.accumulator.outputs += len(features)
        targets = None if target is None else term.by_feature(target[None])[0, kept]
        step = max(1, self._buckets_at_once // self.matrix.buckets)
        for at in (slice(n, n + step) for n in range(0, len(features), step)):
            yield self.matrix.apply(features[at]), None if targets is None else targets[at], None

    def _plan_random_rows(
        self, batch: Batch | None, outline: Outline
    ) -> tuple[Tensor, int, int, bool, int]:
        """Draw a sign for each output, (N, C), and choose how many rows each example gets.

        Also returns whether those are its likeliest classes', and the width, as a graph's key.
        """
        assert batch is not None
        J, observed, n_rows = self._J, outline.observed, outline.bounds[-1]
        seen = None if observed is None else observed.reshape(outline.shape[0], -1).sum(1).cpu()
        counted = n_rows if seen is None else int(seen.sum())
        groups, count = self._rows_of(batch, outline, seen) if counted else (0, 0)
        signs = torch.ones(n_rows, dtype=J.dtype, device=J.device).view(outline.shape[0], -1)
        likeliest = self._few and self._has_many_classes(outline.shape) and groups == len(signs)
        if likeliest:
            counted = groups * count if seen is None else int(seen.clamp_max(count).sum())
            remark = "only each example's likeliest classes are fitted, so the others' variances"
            J.log.add("Data", f"{remark} are too large", likeliest=_LIKELIEST)
        elif groups * count < n_rows:
            signs = torch.ones_like(signs).copysign_(self._draw(signs, batch))
        self.accumulator.outputs += counted
        if observed is not None:
            signs.view(outline.shape).mul_(observed)
        return signs, groups, count, likeliest, self.matrix.width

    def _draw(self, out: Tensor, batch: Batch) -> Tensor:
        """Fill `out` (N, C) with normal draws that depend on each example's place, not its batch.

        Where examples cannot be counted, and in format 2, they go by the batch's number.
        """
        places, seed, earlier = batch.places, self.matrix.seed, self._batches
        if places is None or len(places) != len(out) or not self.matrix.spread:
            kernels.fill_normal(out, seed, 1.0, 0, (earlier + batch.number) << 32, 2)
            return out
        parts = [out] if isinstance(places, range) else out.split(1)
        for part, place in zip(parts, places, strict=False):
            kernels.fill_normal(part, seed, 1.0, earlier + place, 0, 2)
        return out

    def _whole_rows(
        self, block: Block, signs: Tensor, groups: int, count: int, likeliest: bool, _: int
    ) -> Iterator[_Piece]:
        if not count:
            return
        jacobian, (examples, outputs) = block.jacobian, signs.shape
        random = groups * count < jacobian.n_rows
        target = None if block.target is None else block.target.view(examples, outputs)
        dealt = torch.arange(outputs, device=signs.device) % count
        summed: Callable[[Tensor], Tensor] = partial(kernels.folded, length=groups)
        term, fewer = jacobian.sketcher, 0
        if isinstance(term, Grouped) and not likeliest:
            if fewer := self._rows_of_groups(block, term, count):
                assert block.batch is not None
                signs = signs.copysign(self._draw(torch.empty_like(signs), block.batch))
                count, random, examples = fewer, True, term.count(examples)
                dealt, summed = term.dealt(outputs, count), term.summed
        if likeliest:
            top = jacobian.output.masked_fill(signs == 0, -math.inf).topk(count).indices
            dealt = torch.full_like(signs, -1).long().scatter_(1, top, dealt[:count].expand_as(top))
        most = self._buckets_at_once // max(self.matrix.buckets, outputs)
        for some in counted(torch.arange(count, device=signs.device).split(most // examples or 1)):
            cotangents = signs * (some[:, None, None] == dealt)
            for at in [slice(None)] if fewer else jacobian.portions(len(some), most):
                if fewer:
                    rows = jacobian.group_sketches(self.matrix, cotangents).flatten(0, 1)
                elif isinstance(at, slice):
                    rows = jacobian.sketch(self.matrix, cotangents, groups).flatten(0, 1)
                else:
                    rows = jacobian.sketch_at(self.matrix, cotangents, at)
                targets = rhs = None
                if target is not None:
                    targets = summed((cotangents * target).sum(2)).T.reshape(-1, 1)[at]
                    rhs = None if random else targets.T @ rows
                if block.observed is not None or fewer:
                    kept = summed(cotangents.abs().sum(2)).T.flatten()[at].nonzero()[:, 0]
                    rows, targets = rows[kept], None if targets is None else targets[kept]
                yield rows, targets, rhs
        if random and target is not None:
            yield None, None, jacobian.sketch(self.matrix, target[None], 1)[0]

    def _rows_of_groups(self, block: Block, grouped: Grouped, count: int) -> int:
        """How many random rows stand for each molecule or other group, as they do for an example.

        It is 0 if that would not halve the sweeps that `count` rows for each example take.
        """
        assert block.batch is not None
        outline, groups = Outline.of(block), grouped.count(len(block.jacobian.output))
        counted = outline.bounds[-1] if block.observed is None else int(block.observed.sum())
        shape = groups, (outputs := math.ceil(counted / groups)), 1
        outline = outline._replace(shape=shape, work_per_sketch=grouped.work // groups + 1)
        fewer = self._rows_of(block.batch, outline, None)[1]
        return fewer if fewer < outputs and 2 * fewer <= count * grouped.turns else 0

    def _rows_of(self, batch: Batch, outline: Outline, seen: Tensor | None) -> tuple[int, int]:
        """How many groups a batch's examples are put in, and how many rows stand for each group.

        An example's outputs are dealt among its rows with random signs, which leaves Z'Z unbiased.
        `seen` counts each example's observed outputs, on the host, unless all are observed.
        """
        J, (shape, _, apart, work, _) = self._J, outline
        examples, outputs = shape[0], math.prod(shape[1:])
        total: float = examples * (J.count or batch.number + 1)  # or all so far, which errs high
        if (known := J.batches.examples) and (own := batch.inputs.examples()):
            total = known * examples / own
        counted: float = outputs
        if seen is not None:
            labelled = int(seen.count_nonzero())
            total, counted = total * labelled / examples, int(seen.sum()) / labelled
        likeliest = self._few and self._has_many_classes(outline.shape)
        total += self._earlier.outputs / (_LIKELIEST if likeliest else counted)
        has_targets = J.likelihood.has_targets
        granted = total * min(outputs, _FEW_OUTPUTS**2 / outputs)
        if outputs > _FEW_OUTPUTS and not self.matrix.spread:  # format 2 goes on as it began
            granted = 0
        rows: float = (_ROWS_FOR_MEAN if has_targets else _ROWS) * self._width(math.inf)
        if likeliest:
            # As many as the sketch resolves at any noise, but all near either limit of this rule.
            near = max(_LIKELIEST / outputs, (total * _LIKELIEST / rows) ** 2)
            resolved = self._width(math.inf) // (2 * total)
            rows = total * min(_LIKELIEST, max(resolved, near * _LIKELIEST))
        elif has_targets:
            rows = max(rows, granted)
        fall = ((_MANY_LABELS if has_targets else _MANY_LOGITS) / outputs) ** 2
        affordable = min(_MOST_WORK, max(_LEAST_WORK, _MOST_WORK * fall)) / (self._work or work)
        rows = min(rows, max(_FEWEST_ROWS, affordable, apart * granted))
        if (each := round(rows / total, 9)) < 0.5 and not apart:
            return math.ceil(each * examples), 1
        count = math.ceil(each)
        return examples, count if likeliest or 2 * count <= outputs else outputs

    def _has_many_classes(self, shape: tuple[int, ...]) -> bool:
        return not self._J.likelihood.has_targets and len(shape) == 2 and shape[1] > _LIKELIEST

    def _has_few_examples(self) -> bool:
        """Whether each would take over `_LIKELIEST` random rows, at a width left to fastlin.

        An update follows its fit, since the correction for random rows would narrow other rows.
        """
        J, rows = self._J, self._earlier.spectrum.height
        if self._given or rows:
            return not self._given and rows == self._earlier.outputs
        if self.head or not self._has_many_classes(J.output_shape):
            return False
        most = _ROWS * self._width(math.inf) // _LIKELIEST
        return _examples(J, most, most + 1) < most

    def _add(self, batch: Batch | None, _: Outline, pieces: Iterable[_Piece]) -> None:
        assert batch is not None
        for rows, targets, rhs in pieces:
            if rhs is not None:
                self.accumulator.exact_rhs += kernels.folded(rhs, self.matrix.width)
            if rows is None:
                continue
            if rows.is_cpu and not is_finite(rows):
                raise bad_gradient(batch.name)
            self.narrow(self.accumulator.sums.height + len(rows))
            self.accumulator.sums.add(kernels.folded(rows, self.matrix.width), targets)

    def reduce(self) -> None:
        """Give every rank the sums of them all."""
        ranks = self._J.shard.ranks
        own = self.accumulator.sums.height, self.accumulator.outputs, self.unlike
        height, outputs, self.unlike = map(sum, zip(*ranks.all_gather_object(own), strict=True))
        self.narrow(height)
        self.accumulator.sums.all_reduce(ranks)
        self.accumulator.outputs = outputs
        self.accumulator.exact_rhs = ranks.all_reduce(self.accumulator.exact_rhs)


class _SketchRun(Run[Form]):
    """A single epoch, whose steps only add to the sums."""

    epochs, title = 1, "sketching"

    def __init__(
        self,
        sketch: Sketch,
        J: TaskJacobian,
        prior: Prior,
        workload: Workload,
        checkpoint: Checkpoint | None,
    ) -> None:
        self._sketch, self._J, self._prior, self._whole = sketch, J, prior, workload
        saved = checkpoint.saved_sums() if checkpoint else {}
        size, budget, by_features = (
            saved["settings"].tolist() if saved else (None, workload.budget // 2, True)
        )
        #: The memory that the width is chosen for. A resumed fit keeps it.
        self._budget: int = budget
        J.shrink_batches(workload, size)
        if not saved or "regrouped" in saved:  # an earlier release's checkpoint has no such entry
            J.trim(bool(saved["regrouped"]) if saved else None)
        self._begin(_head(J, workload) if by_features else None, saved)
        if checkpoint and (state := checkpoint.restore("Sketch", self.state.offsets, J)):
            self.state = state
            self._pass.accumulator = self._pass.accumulator.folded(int(saved["sizes"][1]))
            if J.shard.ranks.rank == 0:
                accumulator = self._pass.accumulator
                accumulator.sums.load_state_dict(saved)
                accumulator.outputs, self._pass.unlike = saved["counts"].tolist()
                accumulator.exact_rhs.copy_(saved["exact rhs"])

    def _begin(self, head: Head | None, saved: dict[str, Tensor]) -> None:
        """Start sums of a `head`'s features, or else of whole rows, with any `saved` sums' hash."""
        J, sketch, budget = self._J, self._sketch, self._budget
        self._workload = sweeping(self._whole, head, budget)
        J.first(self._workload)
        spread = not saved or "sides" in saved  # a checkpoint of format 2 has none
        start = sketch.width or (_buckets(J, head) if spread else 0)
        subspace = widest(J, head, start, self._prior.seed, spread)
        if "sides" in saved:
            sides = tuple(map(Sides._make, saved["sides"].tolist()))
            subspace = replace(subspace, matrix=replace(subspace.matrix, sides=sides))
        accumulator = Accumulator.empty(J, subspace, sketch, self._prior, 2 * budget)
        self._pass = SketchPass(J, accumulator, budget, start=start)
        self._pass.allow_for_trimming(self._workload)
        self.state = State.without_samples("Sketch", J)

    def steps(self, epochs: int) -> Iterator[Steps]:
        for count in self._J.each(self._pass.step, self._workload, self.state.batch):
            yield Steps(torch.zeros(count, device="cpu"), range(count + 1))

    def sync(self) -> None:
        self._pass.reduce()
        if self.state.epoch < self.epochs:  # for a checkpoint, after which one rank carries them on
            accumulator = self._pass.accumulator
            settings = self._J.batches.size, self._budget, self._pass.head is not None
            self.state.sums = accumulator.sums.state_dict() | {
                "settings": torch.tensor(settings, device="cpu"),
                "counts": torch.tensor([accumulator.outputs, self._pass.unlike], device="cpu"),
                "exact rhs": accumulator.exact_rhs,
                "regrouped": torch.tensor([int(self._J.batches.regrouped)], device="cpu"),
            }
            if self._pass.matrix.spread:
                self.state.sums["sides"] = torch.tensor(self._pass.matrix.sides, device="cpu")
            if self._J.shard.ranks.rank:
                accumulator.clear()
                self._pass.unlike = 0

    def restart(self) -> None:
        if self._pass.head is None:
            super().restart()
        if not self._J.is_repeatable:
            raise FastlinError(
                "What follows the last layer differs between batches, which takes a second pass, "
                "but the data can be read only once. Pass a list, a Dataset or a DataLoader."
            )
        self._begin(None, {})

    def finish(self) -> Form:
        self.state.sums = {}
        if self._pass.unlike:
            raise Diverged
        accumulator, form, why = self._narrowest()
        form, residual, warnings = accumulator.finish(form)
        self.state.residuals = [residual]
        for warning in warnings.values():
            self._J.log.warn(warning)
        self._explain(form, why)
        return form

    def _narrowest(self) -> tuple[Accumulator, Form, str]:
        """Solve at the least width that serves. Also returns the reason, a key of `_WHY`."""
        J, accumulator, matrix = self._J, self._pass.accumulator, self._pass.matrix
        if self._sketch.width:
            return accumulator, accumulator.solve(), "given"
        why, height = "rows", accumulator.sums.height
        if matrix.width < min(self._pass.wanted(height), matrix.buckets):
            why = "memory"
        # Each predicted output is multiplied by every row held, which may cost more than the model.
        ample = max(_WIDTHS[-1][1], (4 if J.likelihood.has_targets else 2) * height)
        if (ample := self._pass.halved(ample)) < matrix.width and J.n_params < height * ample:
            accumulator, why = accumulator.folded(ample), "small model"
        # Decomposing takes the cube of the width, so see first whether a narrower sketch serves.
        width = self._pass.halved(_FIRST_TRIED)
        while 1.5 * width <= min(height, accumulator.subspace.width):
            posterior = spectral_of(form := (narrow := accumulator.folded(width)).solve())
            quieter = posterior.solved_at(posterior.scales.ridge / QUIETER**2).ridge
            if (needed := MARGIN * posterior.spectrum.freedom(quieter)) <= width:
                return narrow, form, "freedom"
            width = self._pass.halved(needed)
        return accumulator, accumulator.solve(), why

    def _explain(self, form: Form, why: str) -> None:
        log, posterior = self._J.log, spectral_of(form)
        rows, outputs = posterior.spectrum.height, posterior.outputs
        freedom = posterior.spectrum.freedom(posterior.solved_at(form.scales.ridge).ridge)
        what = f"{self._pass.matrix.n_params:,} {'features' if self._pass.head else 'parameters'}"
        remark = f"Sketch, in one pass, of {what} at width {form.subspace.width:,} ({_WHY[why]})"
        facts = posterior.facts() | {"features": bool(self._pass.head), "random": rows < outputs}
        log.add("Solver", remark.format(rows), width_for=why, **facts)
        if rows < outputs:
            kind = f"{rows:,} random rows stand for the {outputs:,} outputs"
            error = 2 / math.sqrt(max(1, rows - freedom))
            log.add("Solver", f"{kind}, which moves a variance by about {error:.0%}")
        else:
            log.add("Solver", "every output has its own row")
        least = form.scales.prior_std * least_ridge(posterior) ** 0.5
        resolves = f"a noise_std down to {least:.2g}" if least else "any noise_std"
        log.add("Solver", f"{freedom:,.0f} degrees of freedom; it resolves {resolves}")


def _head(J: TaskJacobian, workload: Workload) -> Head | None:
    """The last layer, if the parameters are just its own and the first batch gives its features."""
    if not J.may_be_head:
        return None
    term = J.first(replace(workload, purpose="rows")).jacobian.features
    if term is None or term.slopes is not None:
        return None
    return term.head if term.classes * term.features.shape[1] == J.n_params else None
