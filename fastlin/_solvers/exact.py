"""The posterior from one eigendecomposition."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from .._jacobian import Problem
from .._settings import integer, real
from . import health, scales
from .decomposition import Decomposition, Totals
from .monitor import Monitor
from .scales import Request
from .solution import Centre, Solution
from .spectrum import Spectrum

_NOISE_ITERATIONS = 30


@dataclass(frozen=True)
class Exact:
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


def shape(problem: Problem) -> tuple[int | None, int]:
    """Of the matrix to be decomposed, judging by the first batch. Its height may be unknown."""
    jacobian = problem.first().jacobian
    height, width = jacobian.height, jacobian.width
    if (features := jacobian.features) and features.slopes is None:
        height, width = features.features.shape
    return problem.count and height * problem.count, width


def solve(exact: Exact, problem: Problem, monitor: Monitor, request: Request) -> Solution:
    regression = request.labels is not None
    problem.reserve(1, spare=regression)
    height, width = shape(problem)
    Decomposition.require(height or 0, width, problem)
    problem.keep(1, request.last_layer, monitor.batches)
    head = problem.cache.head if problem.cache else None
    sums = Decomposition(width if head else problem.width, problem)
    for rows, targets in _rows(problem, monitor):
        sums.add(rows, targets)
    spectrum, totals = sums.finish(head, exact.rank, exact.tolerance or 0)

    chosen = request.given() or _choose(request, spectrum, totals)
    ridge = scales.ridge(chosen)
    offsets = problem.new_state(regression)
    spectrum.draw(offsets, request.seed, chosen[0], ridge, problem.shard.rows.start)

    side, rank = min(totals.height, sums.width), int(spectrum.eigenvalues.count_nonzero())
    product = ("J J'", "J'J")[totals.height > sums.width] + (" for one class" if head else "")
    problem.notes.add("Solver", f"Exact, from {product}, {side:,} x {side:,}, at rank {rank:,}")
    if monitor.checkpoint:
        problem.notes.add("Solver", "no checkpoint is written, since there is only the one pass")
    scales.note(request, chosen, problem)
    removed = float(spectrum.eigenvalues @ (1 - spectrum.shares(ridge))) / totals.height
    left = max(0.0, 1 - removed / spectrum.level)
    determined = totals.height >= sums.width and not totals.truncated
    health.exact_doubts(left, determined and not ridge, problem)
    residual = left * spectrum.level * chosen[0] ** 2 + _misfit(spectrum, totals, ridge)
    centre: Centre = "row" if regression else "zero"
    return Solution(offsets, centre, *chosen, [residual], 0, spectrum=spectrum)


def _rows(problem: Problem, monitor: Monitor) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Rows of J or of the features, with their targets, (rows, K)."""
    if problem.cache is not None and problem.cache.head is not None:
        yield from ((chunk.features, chunk.targets) for chunk in problem.cache.chunks())
        return
    for jacobian, target, _ in monitor.batches(problem.blocks(0, False), problem.count, "summing"):
        done = 0
        for rows in jacobian.dense():
            yield rows, None if target is None else target[done : done + len(rows), None]
            done += len(rows)


def _misfit(spectrum: Spectrum, totals: Totals, ridge: float) -> float:
    """The mean square training residual of the posterior's mean."""
    if spectrum.pull is None:
        return 0.0
    weights = spectrum.gains(ridge) * (1 + spectrum.shares(ridge))
    explained = float((spectrum.pull.square() * weights).sum())
    return max(0.0, totals.squares - explained) / (totals.height * len(spectrum.pull))


def _choose(request: Request, spectrum: Spectrum, totals: Totals) -> tuple[float, float]:
    """The noise is the residual over the degrees of freedom left, which depend on the noise."""
    if spectrum.pull is None:
        return scales.settle(request, spectrum.level, 0.0)
    misfit = totals.squares / (totals.height * len(spectrum.pull))
    chosen = scales.settle(request, spectrum.level, misfit)
    for _ in range(_NOISE_ITERATIONS):
        ridge = scales.ridge(chosen)
        free = 1 - float((1 - spectrum.shares(ridge)).sum()) / totals.height
        misfit = _misfit(spectrum, totals, ridge) / max(free, 1 / totals.height)
        chosen = scales.settle(request._replace(prior_std=chosen[0]), spectrum.level, misfit)
    return chosen
