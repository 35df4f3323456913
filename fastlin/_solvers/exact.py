"""The posterior from one eigendecomposition."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from .._forms import Form, LowRank, Scales, Spectrum
from .._jacobian import Jacobian
from .._planner import Workload
from .._runtime.arguments import integer, real
from . import health, scales
from .checkpoint import Checkpoint
from .decomposition import Decomposition, Totals
from .driver import Run, Solver
from .scales import Prior, form_fields
from .state import Residual, State, TaskJacobian, divide, new_offsets, reserve

_NOISE_ITERATIONS = 30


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

    def __post_init__(self) -> None:
        if self.rank is not None:
            object.__setattr__(self, "rank", integer("rank", self.rank))
        if self.tolerance is not None:
            object.__setattr__(self, "tolerance", real("tolerance", self.tolerance, fraction=True))

    def _start(
        self, J: TaskJacobian, prior: Prior, workload: Workload, checkpoint: Checkpoint | None
    ) -> Run[Form]:
        workload = divide(J, replace(workload, purpose="rows"), may_split_columns=False)
        run = _ExactRun(self, J, prior, reserve(J, workload, 1, J.likelihood.has_targets))
        if checkpoint is not None:
            J.log.add("Solver", "no checkpoint is written, since there is only the one pass")
        return run


def shape(first: Jacobian, count: int | None) -> tuple[int | None, int]:
    """The shape of the matrix to decompose, for `count` batches like the `first`."""
    features = first.feature_matrix
    height, width = (first.n_rows, first.n_params) if features is None else features.shape
    return count and height * count, width


class _ExactRun(Run[Form]):
    """It has no epochs: making it takes the pass over the data, and `finish` draws the samples."""

    def __init__(self, exact: Exact, J: TaskJacobian, prior: Prior, workload: Workload) -> None:
        height, width = shape(J.first(workload).jacobian, J.count)
        Decomposition(width, J, workload.budget).require(height or 0)
        J.keep(workload, 1)
        head = J.cache.head if J.cache else None
        sums = Decomposition(width if head else J.n_params, J, workload.budget)
        for rows, targets in _rows(J, workload):
            sums.add(rows, targets)
        self._spectrum, self._totals = sums.finish(head, exact.rank, exact.tolerance or 0)
        chosen = prior.given() or _choose(prior, J, self._spectrum, self._totals)
        offsets, self._J, self._prior = new_offsets(J, J.likelihood.has_targets), J, prior
        self.state = State("Exact", offsets, J.shard, chosen, Residual(0, 0))
        side, rank = (
            min(self._totals.height, sums.width),
            self._spectrum.eigenvalues.count_nonzero(),
        )
        product = ("J J'", "J'J")[self._totals.height > side] + (" for one class" if head else "")
        J.log.add("Solver", f"Exact, from {product}, {side:,} x {side:,}, at rank {int(rank):,}")

    def finish(self) -> Form:
        J, spectrum, totals, state = self._J, self._spectrum, self._totals, self.state
        chosen, ridge, level = state.scales, state.scales.ridge, spectrum.mean_sq_row_norm
        spectrum.draw(state.offsets, self._prior.seed, chosen, J.shard.rows.start)
        scales.report(self._prior, chosen, J)
        removed = float(spectrum.eigenvalues @ (1 - spectrum.shrinkage(ridge))) / totals.height
        left = max(0.0, 1 - removed / level)
        determined = totals.height >= spectrum.basis.shape[1] and not totals.truncated
        health.warn_if_doubtful_exact(left, determined and not ridge, J)
        state.residuals = [left * level * chosen.prior_std**2 + _misfit(spectrum, totals, ridge)]
        fields = form_fields(J, self._prior, chosen)
        return LowRank(**fields, offsets=state.offsets, centred=True, spectrum=spectrum)


def _rows(J: TaskJacobian, workload: Workload) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Rows of J or of the features, with their targets, (rows, K)."""
    if J.cache is not None and J.cache.head is not None:
        yield from ((chunk.features, chunk.targets) for chunk in J.cache.chunks())
        return
    for block in J.blocks(workload, title="summing"):
        done, target = 0, block.target
        for rows in block.jacobian.dense_chunks():
            yield rows, None if target is None else target[done : done + len(rows), None]
            done += len(rows)
        del block


def _misfit(spectrum: Spectrum, totals: Totals, ridge: float) -> float:
    """The mean square training residual of the posterior's mean."""
    if (rhs := spectrum.projected_rhs) is None:
        return 0.0
    weights = spectrum.inverse_eigenvalues(ridge) * (1 + spectrum.shrinkage(ridge))
    explained = float((rhs.square() * weights).sum())
    return max(0.0, totals.squares - explained) / (totals.height * len(rhs))


def _choose(prior: Prior, J: TaskJacobian, spectrum: Spectrum, totals: Totals) -> Scales:
    """The scales. The noise is the residual over the degrees of freedom left, which it affects."""
    level = spectrum.mean_sq_row_norm
    if (rhs := spectrum.projected_rhs) is None:
        return scales.choose(prior, J, level, 0.0)
    chosen = scales.choose(prior, J, level, totals.squares / (totals.height * len(rhs)))
    for _ in range(_NOISE_ITERATIONS):
        free = 1 - float((1 - spectrum.shrinkage(chosen.ridge)).sum()) / totals.height
        misfit = _misfit(spectrum, totals, chosen.ridge) / max(free, 1 / totals.height)
        chosen = scales.choose(prior._replace(std=chosen.prior_std), J, level, misfit)
    return chosen
