"""The posterior from one eigendecomposition."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

from .._forms import Decomposition, Form, Full
from .._jacobian import Jacobian
from .._planner import Workload
from .accumulator import Accumulator, Solution, spectral_of
from .checkpoint import Checkpoint
from .driver import Run, Solver
from .scales import Prior
from .state import State, TaskJacobian, divide


class NotPlainFeatures(Exception):
    """A later batch of a last layer has rows that differ between classes, unlike the first."""


@dataclass(frozen=True)
class Exact(Solver):
    """A one-pass solver: a float64 eigendecomposition of J'J or J J', whichever is smaller.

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
        first = J.first(workload).jacobian
        (height, width), plain = shape(first, J.count), first.feature_matrix is not None
        features = first.features.head if first.features and plain else None
        del first
        accumulator = Accumulator.empty(
            J, Full.of(J.n_params, features), self, prior, workload.budget
        )
        accumulator.sums.require(height or 0)
        needed = Decomposition.nbytes(height or width, width, J.dtype.itemsize)
        J.keep(workload.less(min(needed, workload.budget * 3 // 4)), 1)
        if J.head != features:
            if self._widest < J.n_params and J.batches.repeatable:
                raise NotPlainFeatures
            accumulator = Accumulator.empty(J, Full(J.n_params), self, prior, workload.budget)
        accumulator.add_pass(workload)
        form = accumulator.solve()
        spectrum = spectral_of(form).spectrum
        side, rank = min(spectrum.height, form.subspace.width), spectrum.eigenvalues.count_nonzero()
        product = ("J J'", "J'J")[spectrum.height > side] + (" for one class" if J.head else "")
        remark = f"Exact, from {product}, {side:,} x {side:,}, at rank {int(rank):,}"
        J.log.add("Solver", remark, side=side, features=bool(J.head), **form.distribution.facts())
        if checkpoint is not None:
            J.log.add("Solver", "no checkpoint is written, since there is only the one pass")
        return Solved("Exact", J, accumulator.finish(form))


def shape(first: Jacobian, count: int | None) -> tuple[int | None, int]:
    """The shape of the matrix to decompose, for `count` batches like the `first`."""
    features = first.feature_matrix
    height, width = (first.n_rows, first.n_params) if features is None else features.shape
    return count and height * count, width


class Solved(Run[Form]):
    """A run of no epochs, for a solver that has made its one pass and has its `solution`."""

    epochs = 0

    def __init__(self, name: str, J: TaskJacobian, solution: Solution) -> None:
        self._form, self.state = solution.form, State.without_samples(name, J)
        self.state.residuals = [solution.residual]
        for warning in solution.warnings.values():
            J.log.warn(warning)

    def finish(self) -> Form:
        return self._form
