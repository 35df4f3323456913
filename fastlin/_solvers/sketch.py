"""The posterior from one pass, solved exactly on rows of J hashed to a few thousand numbers."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._data import Batch, is_finite
from .._forms import Form, Scales
from .._jacobian import SketchMatrix
from .._jacobian.features import Head
from .._operators import Block, Outline, Step
from .._planner import Workload
from .._runtime.errors import FastlinError, bad_gradient
from .._runtime.memory import require
from .._runtime.scratch import at_once
from .checkpoint import Checkpoint
from .decomposition import Decomposition
from .driver import Diverged, Run, Solver, Steps
from .scales import Prior
from .sketch_solution import SketchSolution
from .state import State, TaskJacobian

#: The width for at most so many rows. Each divides the one before, so rows in hand can be folded.
_WIDTHS = (1024, 16384), (4096, 8192), (math.inf, 4096)
_NARROWEST, _FIRST_TRIED = 64, 1024
#: The logits of fewer parameters take half the last width, since multiplying by the basis would far
#: outweigh the model. Their noise is fastlin's own choice, and rises to suit.
_SMALL_MODEL = 1 << 21
#: Random rows come to so many times the width: for logits, and for a mean that is fitted to them.
_ROWS, _ROWS_FOR_MEAN = 3, 16
#: With so few outputs, a regression has a row for each, and cost never limits the rows.
_FEW_OUTPUTS = 16
#: With more, or where examples depend on each other: the multiply-adds in all, and the fewest rows.
_MOST_WORK, _FEWEST_ROWS = 3e13, 1024
#: An example with so many logits is a language model's. It has one row, or more within this work.
_VOCABULARY, _WORK_ON_TOKENS = 1 << 17, 1e12
#: Entries of the buckets that are filled at once.
_BUCKETS_AT_ONCE = 1 << 24

#: Some sketched rows, their targets, and a share of Z'r. Any may be missing.
_Piece = tuple[Tensor | None, Tensor | None, Tensor | None]


@dataclass(frozen=True)
class Sketch(Solver):
    """One pass that hashes each row of J to `width` numbers, and the exact posterior of those.

    It holds nothing the size of the parameters, and its result does not depend on the data's order.
    Means and variances have no sampling error, and `calibrate` can tune the noise. Where the data
    have many more outputs than the width, a few random rows stand for each example's.

    Args:
        width: A wider sketch resolves a smaller noise. Its memory grows as the square of this, or
            of the rows if they are fewer. If None: 1,024 to 16,384, by the data and `memory`.
    """

    width: int | None = None

    def _start(
        self, J: TaskJacobian, prior: Prior, workload: Workload, checkpoint: Checkpoint | None
    ) -> Run[Form]:
        J.divide(replace(J.shard, split="examples"))
        if J.shard.ranks.size > 1:
            J.log.add("Ranks", f"{J.shard.ranks.size}: each sums the rows of some of the batches")
        return _SketchRun(self, J, prior, workload, checkpoint)


def widest_matrix(J: TaskJacobian, head: Head | None, width: int | None, seed: int) -> SketchMatrix:
    """The hash of a `head`'s features, or else of whole rows. `width` is the user's."""
    buckets = max(width or 0, _WIDTHS[0][1])
    if head is None:
        return J.sketch_matrix(buckets, seed)
    return SketchMatrix.of([(J.n_params // head.weight.shape[0],)], buckets, seed)


def sweeping(workload: Workload, head: Head | None, budget: int) -> Workload:
    """`workload`, for a pass whose sums have a `budget`. Most of that is for decomposing them."""
    workload = replace(workload, purpose="rows" if head else "sketch")
    return workload.less(min(budget // 4, workload.budget // 8))


class Earlier(NamedTuple):
    """What a sketch already holds: its rows, the rows of J that they stand for, and batches."""

    rows: int = 0
    outputs: int = 0
    batches: int = 0


class SketchSums:
    """The sums of a pass's sketched rows: of a `head`'s features, or else of whole rows.

    `matrix` narrows as the rows grow, to suit them and the `budget`, unless a width is `given`.
    Its width and the random rows are chosen as if the `earlier` data were part of the pass.
    """

    def __init__(
        self,
        J: TaskJacobian,
        matrix: SketchMatrix,
        head: Head | None,
        given: int | None,
        budget: int,
        earlier: Earlier | None = None,
    ) -> None:
        self._J, self._given, self._earlier = J, given, earlier or Earlier()
        self.matrix, self.head, self.budget = matrix, head, budget
        self.matrix = replace(matrix, width=min(matrix.width, self._width(self._earlier.rows)))
        self.clear()

    def clear(self) -> None:
        J, width = self._J, self.matrix.width
        self.decomposition = Decomposition(width, J, 2 * self.budget, "a narrower Sketch")
        #: The rows of J that the sums stand for, and the batches that were not the head's features.
        self.counts = torch.zeros(2, dtype=torch.int64, device="cpu")
        #: Z'r over every output, which random rows give only roughly.
        self.exact_rhs: Tensor = torch.zeros(1, width, dtype=J.dtype, device=J.device)

    def wanted(self, rows: float) -> int:
        """The width for so many rows in all, if memory is no limit."""
        width = next(width for most, width in _WIDTHS if rows <= most)
        small = self.head is None and self._J.n_params < _SMALL_MODEL
        return (
            width // 2 if small and width < rows and not self._J.likelihood.has_targets else width
        )

    def _width(self, rows: float) -> int:
        """The width that is taken for so many rows. It never grows with them."""
        buckets, itemsize = self.matrix.buckets, self._J.dtype.itemsize
        if self._given is not None:
            return min(self._given, buckets)
        width = self.wanted(rows)
        while width > _NARROWEST:
            narrow = min(width, buckets)
            if Decomposition.nbytes(int(min(rows, narrow)), narrow, itemsize) <= self.budget:
                break
            width //= 2
        return min(width, buckets)

    def narrow(self, rows: int) -> None:
        """Fold the sums, if so many rows in this pass call for it."""
        if (width := self._width(self._earlier.rows + rows)) < self.matrix.width:
            self.matrix = replace(self.matrix, width=width)
            self.decomposition = self.decomposition.folded(width)
            self.exact_rhs = kernels.folded(self.exact_rhs, width)

    @property
    def _buckets_at_once(self) -> int:
        return at_once(_BUCKETS_AT_ONCE, 4 * self._J.dtype.itemsize)  # and their shuffled copies

    @property
    def step(self) -> Step[None]:
        """Takes one batch's rows."""
        if self.head is not None:
            return Step(self._feature_rows, lambda *_: (), self._add, replayable=False)
        return Step(self._whole_rows, self._dealing, self._add)

    def _feature_rows(self, block: Block) -> Iterator[_Piece]:
        term, target, observed = block.jacobian.features, block.target, block.observed
        if not term or term.slopes is not None or term.head != self.head:
            self.counts[1] += 1
            return
        kept = (
            slice(None) if observed is None else term.by_feature(observed.reshape(1, -1))[0, :, 0]
        )
        features = term.features[kept]
        self.counts[0] += len(features)
        targets = None if target is None else term.by_feature(target[None])[0, kept]
        step = max(1, self._buckets_at_once // self.matrix.buckets)
        for at in (slice(n, n + step) for n in range(0, len(features), step)):
            yield self.matrix.apply(features[at]), None if targets is None else targets[at], None

    def _dealing(self, batch: Batch | None, outline: Outline) -> tuple[Tensor, int, int, int]:
        """The signs of a batch's outputs, (N, C); the groups and rows of `_rows_of`; the width."""
        assert batch is not None
        J, observed, n_rows = self._J, outline.observed, outline.bounds[-1]
        self.counts[0] += (counted := n_rows if observed is None else int(observed.sum()))
        groups, count = self._rows_of(batch, outline) if counted else (0, 0)
        signs = torch.ones(n_rows, dtype=J.dtype, device=J.device).view(outline.shape[0], -1)
        if groups * count < n_rows:
            number = self._earlier.batches + batch.number
            kernels.fill_normal(signs, self.matrix.seed, 1.0, 0, number << 32, 2)
            signs = torch.ones_like(signs).copysign_(signs)
        if observed is not None:
            signs.view(outline.shape).mul_(observed)
        return signs, groups, count, self.matrix.width

    def _whole_rows(
        self, block: Block, signs: Tensor, groups: int, count: int, _: int
    ) -> Iterator[_Piece]:
        if not count:
            return
        jacobian, (examples, outputs) = block.jacobian, signs.shape
        random = groups * count < jacobian.n_rows
        target = None if block.target is None else block.target.view(examples, outputs)
        dealt = torch.arange(outputs, device=signs.device) % count
        step = max(1, self._buckets_at_once // (examples * max(self.matrix.buckets, outputs)))
        for some in torch.arange(count, device=signs.device).split(step):
            cotangents = signs * (some[:, None, None] == dealt)
            rows = jacobian.sketch(self.matrix, cotangents, groups).flatten(0, 1)
            targets = rhs = None
            if target is not None:
                targets = kernels.folded((cotangents * target).sum(2), groups).T.reshape(-1, 1)
                rhs = None if random else targets.T @ rows
            if block.observed is not None:
                kept = kernels.folded(cotangents.abs().sum(2), groups).T.flatten() > 0
                rows, targets = rows[kept], None if targets is None else targets[kept]
            yield rows, targets, rhs
        if random and target is not None:
            yield None, None, jacobian.sketch(self.matrix, target[None], 1)[0]

    def _rows_of(self, batch: Batch, outline: Outline) -> tuple[int, int]:
        """How many groups a batch's examples are put in, and how many rows stand for each group.

        An example's outputs are dealt among its rows with random signs, which leaves Z'Z unbiased.
        """
        J, (shape, _, apart, work, observed) = self._J, outline
        examples, outputs = shape[0], math.prod(shape[1:])
        total: float = examples * (J.count or batch.number + 1)  # or all so far, which errs high
        if (known := J.batches.examples) and (own := batch.inputs.examples()):
            total = known * examples / own
        counted: float = outputs
        if observed is not None:
            labelled = int(observed.reshape(examples, -1).any(1).sum())
            total, counted = total * labelled / examples, int(observed.sum()) / labelled
        total += self._earlier.outputs / counted
        has_targets, few = J.likelihood.has_targets, outputs <= _FEW_OUTPUTS
        rows: float = (_ROWS_FOR_MEAN if has_targets else _ROWS) * self._width(math.inf)
        if has_targets and few:
            rows = total * outputs
        if not (few and apart):
            rows = min(rows, max(_FEWEST_ROWS, _MOST_WORK / work))
        if outputs > _VOCABULARY and apart and not has_targets:
            rows = min(rows, max(total, _WORK_ON_TOKENS / work))
        if (each := rows / total) < 0.5 and not apart:
            return math.ceil(each * examples), 1
        return examples, math.ceil(each) if 2 * math.ceil(each) <= outputs else outputs

    def _add(self, batch: Batch | None, _: Outline, pieces: Iterable[_Piece]) -> None:
        assert batch is not None
        for rows, targets, rhs in pieces:
            if rhs is not None:
                self.exact_rhs += kernels.folded(rhs, self.matrix.width)
            if rows is None:
                continue
            if rows.is_cpu and not is_finite(rows):
                raise bad_gradient(f"batch {batch.number}")
            self.narrow(self.decomposition.height + len(rows))
            self.decomposition.add(kernels.folded(rows, self.decomposition.width), targets)

    def reduce(self) -> None:
        """Give every rank the sums of them all."""
        ranks = self._J.shard.ranks
        self.narrow(sum(ranks.all_gather_object(self.decomposition.height)))
        self.decomposition.all_reduce(ranks)
        self.counts, self.exact_rhs = map(ranks.all_reduce, (self.counts, self.exact_rhs))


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
        self._given, self._J, self._prior, self._whole = sketch.width, J, prior, workload
        saved = checkpoint.saved_sums() if checkpoint else {}
        size, budget, by_features = (
            saved["settings"].tolist() if saved else (None, workload.budget // 2, True)
        )
        #: The memory that the width is chosen for. A resumed fit keeps it.
        self._budget: int = budget
        J.shrink_batches(workload, size)
        self._begin(_head(J, workload) if by_features else None)
        if checkpoint and (state := checkpoint.restore("Sketch", self.state.offsets, J)):
            self.state = state
            self._sums.narrow(int(saved["sizes"][0]))
            if J.shard.ranks.rank == 0:
                self._sums.decomposition.load_state_dict(saved)
                self._sums.counts = saved["counts"].clone()
                self._sums.exact_rhs.copy_(saved["exact rhs"])

    def _begin(self, head: Head | None) -> None:
        """Start the sums afresh: of a `head`'s features, or else of whole rows."""
        J = self._J
        self._workload = sweeping(self._whole, head, self._budget)
        J.first(self._workload)
        matrix = widest_matrix(J, head, self._given, self._prior.seed)
        self._sums = SketchSums(J, matrix, head, self._given, self._budget)
        drawn = J.shard.samples * self._sums.matrix.width * (head.classes if head else 1)
        what, remedy = f"The sketch of {J.shard.samples} samples", "Use fewer samples"
        require(drawn * J.dtype.itemsize, self._whole.budget, what, f"{remedy}, or raise `memory`")
        offsets = torch.empty(J.shard.samples, 0, dtype=J.dtype, device=J.device)
        self.state = State("Sketch", offsets, J.shard, Scales(0.0, 0.0))

    def steps(self, epochs: int) -> Iterator[Steps]:
        for count in self._J.each(self._sums.step, self._workload, self.state.batch):
            yield Steps(torch.zeros(count, device="cpu"), range(count + 1))

    def sync(self) -> None:
        self._sums.reduce()
        if self.state.epoch < self.epochs:  # for a checkpoint, after which one rank carries them on
            settings = self._J.batches.size, self._budget, self._sums.head is not None
            self.state.sums = self._sums.decomposition.state_dict() | {
                "settings": torch.tensor(settings, device="cpu"),
                "counts": self._sums.counts,
                "exact rhs": self._sums.exact_rhs,
            }
            if self._J.shard.ranks.rank:
                self._sums.clear()

    def restart(self) -> None:
        if self._sums.head is None:
            super().restart()
        if not self._J.is_repeatable:
            raise FastlinError(
                "What follows the last layer differs between batches, which takes a second pass, "
                "but the data can be read only once. Pass a list, a Dataset or a DataLoader."
            )
        self._begin(None)

    def finish(self) -> Form:
        J, sums, matrix = self._J, self._sums.decomposition, self._sums.matrix
        self.state.sums, (outputs, unlike) = {}, self._sums.counts.tolist()
        if unlike:
            raise Diverged
        width, why = _FIRST_TRIED, "given" if self._given else f"for {sums.height:,} rows"
        if not self._given and matrix.width < min(self._sums.wanted(sums.height), matrix.buckets):
            why = "the most that `memory` allows"
        # Each predicted output is multiplied by every row held, which may cost more than the model.
        ample = max(_WIDTHS[-1][1], (4 if J.likelihood.has_targets else 2) * sums.height)
        ample = min((w for _, w in _WIDTHS if w >= ample), default=matrix.width)
        if not self._given and ample < matrix.width and J.n_params < sums.height * ample:
            sums, matrix = sums.folded(ample), replace(matrix, width=ample)
            why += " of a small model"
        solve = partial(SketchSolution, J, self._prior, self._sums.head, outputs)
        # Decomposing takes the cube of the width, so see first whether a narrower sketch serves.
        while not self._given and 1.5 * width <= min(sums.height, sums.width):
            solution = solve(sums.folded(width), replace(matrix, width=width))
            if (needed := solution.width_needed()) <= width:
                why = "enough for the data's degrees of freedom"
                break
            width = 1 << math.ceil(math.log2(needed))
        else:
            solution = solve(sums, matrix)
        form, residual = solution.posterior(self._sums.exact_rhs, why)
        self.state.residuals = [residual]
        return form


def _head(J: TaskJacobian, workload: Workload) -> Head | None:
    """The last layer, if the parameters are just its own and the first batch gives its features."""
    if not J.may_be_head:
        return None
    term = J.first(replace(workload, purpose="rows")).jacobian.features
    if term is None or term.slopes is not None:
        return None
    return term.head if term.classes * term.features.shape[1] == J.n_params else None
