"""The posterior from one eigendecomposition."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

from torch import Tensor

from .._forms import Form, LowRank, WideHead, wide_head
from .._jacobian import Jacobian
from .._planner import Workload
from . import health, scales
from .checkpoint import Checkpoint
from .decomposition import Decomposition
from .driver import Run, Solver
from .scales import Prior, form_fields
from .state import State, TaskJacobian, divide, new_offsets, reserve

_REMEDY = "fastlin.Sketch(), fewer parameters or less data"


class NotPlainFeatures(Exception):
    """A later batch of a last layer has rows that differ between classes, unlike the first."""


@dataclass(frozen=True)
class Exact(Solver):
    """One pass, and a float64 eigendecomposition of J'J or J J', whichever is smaller.

    Means and variances have no sampling error, and `calibrate` can tune the noise. For a last
    layer, the matrix is at most as wide as the features, however many classes there are.

    Args:
        rank: The most eigenvectors to keep; for a last layer, for each class. The other directions
            keep the prior, which can only raise a variance.
        tolerance: Eigenvalues below this share of the largest are dropped in the same way.
    """

    rank: int | None = None
    tolerance: float | None = None
    #: The most parameters of a last layer that it takes on if they are not plain features.
    _widest: ClassVar[float] = math.inf

    def _start(
        self, J: TaskJacobian, prior: Prior, workload: Workload, checkpoint: Checkpoint | None
    ) -> Run[Form]:
        workload = divide(J, replace(workload, purpose="rows"), may_split_columns=False)
        if holds_samples(J, J.first(workload).jacobian):
            workload = reserve(J, workload, 1, J.likelihood.has_targets)
        run = _ExactRun(self, J, prior, workload)
        if checkpoint is not None:
            J.log.add("Solver", "no checkpoint is written, since there is only the one pass")
        return run


def holds_samples(J: TaskJacobian, first: Jacobian) -> bool:
    """Whether the samples are held. A classifier's last layer's are not, if they are large."""
    plain = first.feature_matrix is not None and not J.likelihood.has_targets
    return not plain or J.n_params * min(J.shard.samples, 16) <= wide_head.MOST_HELD


def shape(first: Jacobian, count: int | None) -> tuple[int | None, int]:
    """The shape of the matrix to decompose, for `count` batches like the `first`."""
    features = first.feature_matrix
    height, width = (first.n_rows, first.n_params) if features is None else features.shape
    return count and height * count, width


class _ExactRun(Run[Form]):
    """A run of no epochs: making it takes the pass over the data, and `finish` draws samples."""

    epochs = 0

    def __init__(self, exact: Exact, J: TaskJacobian, prior: Prior, workload: Workload) -> None:
        height, width = shape(J.first(workload).jacobian, J.count)
        Decomposition(width, J, workload.budget, _REMEDY).require(height or 0)
        plain = J.first(workload).jacobian.feature_matrix is not None
        holds = holds_samples(J, J.first(workload).jacobian)
        needed = Decomposition.nbytes(height or width, width, J.dtype.itemsize)
        J.keep(workload.less(min(needed, workload.budget * 3 // 4)), 1)
        head = J.head
        if plain and head is None and exact._widest < J.n_params and J.batches.repeatable:
            raise NotPlainFeatures
        sums = Decomposition(width if head else J.n_params, J, workload.budget, _REMEDY)
        for rows, targets in rows_of(J, workload):
            sums.add(rows, targets)
        self._sums = sums
        self._spectrum = sums.finish(head, exact.rank, exact.tolerance or 0, prior.noise_std == 0)
        level = self._spectrum.mean_sq_row_norm
        chosen = scales.from_sums(prior, J, level, partial(sums.noise_variance, self._spectrum))
        self._J, self._prior, self._holds = J, prior, holds or head is None
        offsets = (
            new_offsets(J, J.likelihood.has_targets) if self._holds else self._spectrum.basis[:0]
        )
        self.state = State("Exact", offsets, J.shard, chosen)
        side, rank = min(sums.height, sums.width), self._spectrum.eigenvalues.count_nonzero()
        product = ("J J'", "J'J")[sums.height > side] + (" for one class" if head else "")
        J.log.add("Solver", f"Exact, from {product}, {side:,} x {side:,}, at rank {int(rank):,}")

    def finish(self) -> Form:
        J, spectrum, sums, state = self._J, self._spectrum, self._sums, self.state
        chosen, ridge, level = state.scales, state.scales.ridge, spectrum.mean_sq_row_norm
        scales.report(self._prior, chosen, J)
        removed = float(spectrum.eigenvalues @ (1 - spectrum.shrinkage(ridge))) / sums.height
        left = max(0.0, 1 - removed / level)
        determined = sums.height >= sums.width and not spectrum.truncated
        health.warn_if_doubtful_exact(left, determined and not ridge, J)
        state.residuals = [left * level * chosen.prior_std**2 + sums.misfit(spectrum, ridge)]
        fields = form_fields(J, self._prior, chosen)
        if not self._holds:
            fields["shard"] = replace(J.shard, split="examples")
            return WideHead(**fields, spectrum=spectrum)
        spectrum.draw(state.offsets, self._prior.seed, chosen, J.shard.rows.start)
        return LowRank(**fields, offsets=state.offsets, centred=True, spectrum=spectrum)


def rows_of(J: TaskJacobian, workload: Workload) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Rows of J or of the features, with their targets, (rows, K)."""
    if J.cache is not None and J.head is not None:
        for features, targets, _ in J.cache.chunks():
            kept = features.any(1) if J.weighted else slice(None)
            yield features[kept], None if targets is None else targets[kept]
        return
    for block in J.blocks(workload, title="summing"):
        done, target, chosen = 0, block.target, None
        if block.observed is not None:
            chosen = block.observed.flatten().nonzero()[:, 0]
            target = None if target is None else target[chosen]
        for rows in block.jacobian.dense_chunks(chosen) if chosen is None or len(chosen) else ():
            yield rows, None if target is None else target[done : done + len(rows), None]
            done += len(rows)
        del block
