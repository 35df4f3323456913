"""The posterior from one eigendecomposition."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

from .._forms import Decomposition, Form, Full, PerOutput
from .._jacobian import Jacobian
from .._jacobian.features import Head
from .._planner import Workload
from . import head, large_batches
from .accumulator import Accumulator, Solution, spectral_of
from .checkpoint import Checkpoint
from .driver import Run, Solver
from .head_rows import NotPlainFeatures as NotPlainFeatures
from .scales import Prior
from .state import State, TaskJacobian, divide


@dataclass(frozen=True)
class Exact(Solver):
    """A solver that computes the exact posterior from one pass over the data.

    It takes a float64 eigendecomposition of J'J or J J', whichever is smaller, where J is the
    Jacobian and J' is its transpose. For a last layer, that matrix is at most as wide as the
    layer's input, however many classes there are. Means and variances have no sampling error, and
    `calibrate` can tune the noise.

    Args:
        rank: The most eigenvectors to keep, by default all of them. For a last layer, the limit
            applies to each class. Dropped directions keep the prior, which can only raise a
            variance.
        tolerance: If given, eigenvectors are also dropped if their eigenvalue is below this share
            of the largest eigenvalue.
    """

    rank: int | None = None
    tolerance: float | None = None
    #: The most parameters of a last layer that it takes on if they are not its features.
    _widest: ClassVar[float] = math.inf

    def _start(
        self, J: TaskJacobian, prior: Prior, workload: Workload, checkpoint: Checkpoint | None
    ) -> Run[Form]:
        workload = divide(J, replace(workload, purpose="rows"), may_split_columns=False)
        J.trim(by_token=J.may_be_head)  # other rows would be written out for the padding too
        first = J.first(workload).jacobian
        (height, width), plain = shape(first, J.count), first.feature_matrix is not None
        layer = first.head_term.head if first.head_term else None
        del first
        large_batches.grow(J, workload)

        def empty(layer: Head | None) -> Accumulator:
            return Accumulator.empty(J, Full.of(J.n_params, layer), self, prior, workload.budget)

        accumulator, solution = empty(layer), None
        accumulator.sums.require(height or 0)
        needed = Decomposition.nbytes(height or width, width, J.dtype.itemsize)
        # Ranks that each read their own batches add up their sums, and exchange no features.
        if (plain or layer is None or not J.batches.repeatable) and not J.batches.dealt:
            J.keep(workload.less(min(needed, workload.budget * 3 // 4)), 1)
        if layer is not None and J.head != layer:
            may_decline = self._widest < J.n_params and J.batches.repeatable
            try:
                solution = head.extended(
                    accumulator.earlier, J, workload, accumulator.settings, may_decline
                )
            except NotPlainFeatures:
                if may_decline:
                    raise
                if J.weighted and J.batches.repeatable:
                    J.forget()  # kept features do not show which of their rows have no label
                J.divide(replace(J.shard, split="samples"))
                accumulator = empty(None)
        if solution is None:
            accumulator.add_pass(workload)
            solution = accumulator.finish()
        _explain(solution.form, J)
        if checkpoint is not None:
            J.log.add("Solver", "no checkpoint is written, since there is only the one pass")
        return Solved("Exact", J, solution)


def _explain(form: Form, J: TaskJacobian) -> None:
    posterior, features = form.distribution, form.subspace.head is not None
    if isinstance(posterior, PerOutput):
        classes, side = posterior.eigenvalues.shape
        remark = f"Exact, from a basis of {side:,} for each of {classes:,} outputs"
        if len(posterior.bases) < classes:
            remark = f"Exact, from one basis of {side:,} that suits all {classes:,} outputs"
    else:
        spectrum = spectral_of(form).spectrum
        side, rank = min(spectrum.height, form.subspace.width), spectrum.eigenvalues.count_nonzero()
        product = ("J J'", "J'J")[spectrum.height > side] + (" for one class" if features else "")
        remark = f"Exact, from {product}, {side:,} x {side:,}, at rank {int(rank):,}"
    J.log.add("Solver", remark, side=side, features=features, **posterior.facts())


def shape(first: Jacobian, count: int | None) -> tuple[int | None, int]:
    """The shape of each matrix to decompose, for `count` batches like the `first`."""
    term = first.head_term
    height, width = (term.height, term.head.width) if term else (first.n_rows, first.n_params)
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
