"""Alternating projections (Miani, Roy and Hauberg, PMLR 258), with observation noise."""

import math
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._errors import FastlinError
from .._jacobian import Block, Jacobian, Problem
from .._memory import require
from .._settings import integer, real
from . import health, scales, slack
from .monitor import Diverged, Monitor
from .run import Run, precise
from .scales import Request
from .solution import Solution

#: The most bytes of Cholesky factors that are kept for later epochs.
_FACTORS_KEPT = 1 << 30


@dataclass(frozen=True)
class Projection:
    """Moves each sample, batch by batch, to the nearest point that fits the batch.

    It needs no learning rate and no velocity. Each step solves a system with a row for each output
    of the batch, so it suits batches of up to about a thousand outputs.

    Args:
        epochs: The most passes over the data. A regression takes one more, for its mean.
        tolerance: Stop after the first pass whose residual is at most this share of the prior's.
    """

    epochs: int = 1
    _: KW_ONLY
    tolerance: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "epochs", integer("epochs", self.epochs))
        if self.tolerance is not None:
            object.__setattr__(self, "tolerance", real("tolerance", self.tolerance, fraction=True))


def side(jacobian: Jacobian) -> int:
    """The rows of a step's system. The classes of a last layer share one."""
    features = jacobian.features
    return len(features.features) if features and features.slopes is None else jacobian.height


def solve(projection: Projection, problem: Problem, monitor: Monitor, request: Request) -> Solution:
    regression, epochs = request.labels is not None, projection.epochs
    problem.prepare(1, epochs + regression, request.last_layer, monitor.batches, 4 * regression)
    state, samples = problem.new_state(regression), len(problem.shard.rows)
    offsets, mean = state[:samples], state[samples:]
    run = monitor.checkpoint.restore(offsets, "Projection", problem) if monitor.checkpoint else None
    if run is None:
        chosen = scales.measure(request, problem, offsets)
        problem.draw(offsets, request.seed, chosen[0])
        start = health.gauge(problem, offsets)
        run = Run(offsets, 0.0, 0.0, start, "Projection", chosen, problem.shard)
        if regression:
            run.extra = {"mean": mean.zero_(), "sum": torch.zeros_like(mean)}
    elif regression:
        run.extra["mean"] = mean.copy_(run.extra["mean"])
    if run.scales[1]:
        slack.reserve(problem, problem.samples + regression, epochs)

    stepper = _Stepper(run, state, problem, request.seed, epochs)
    try:
        monitor.begin(run, problem.count and problem.count * epochs)
        while run.epoch < epochs and not health.reached(run, projection.tolerance):
            for block in problem.blocks(run.batch, may_stack=False):
                monitor.stepped(stepper.step(block), block.bounds)
                del block  # a streamed one holds a whole forward pass
                monitor.save_if_due(problem)
            monitor.end_epoch()
        if regression and problem.count != 1:
            _best_mean(run, problem, monitor)
        end = health.gauge(problem, offsets)
        if not math.isfinite(end[0]):
            raise Diverged
    except Diverged:
        raise FastlinError(
            "The samples became NaN or infinite. Look for such values in the model's gradient, as "
            "from a square root, a logarithm or a norm taken at zero; or pass a wider dtype."
        ) from None
    finally:
        monitor.close()
    problem.notes.add("Solver", f"Projection, {run.epoch} of at most {epochs} epochs")
    scales.note(request, run.scales, problem)
    health.doubts(run, end, problem, projection.tolerance)
    return Solution(state, "row" if regression else "zero", *run.scales, run.residuals, run.steps)


class _Stepper:
    """The samples fit zero. In a regression, a further row of `state` fits the targets."""

    def __init__(self, run: Run, state: Tensor, problem: Problem, seed: int, epochs: int) -> None:
        self._run, self._state, self._problem = run, state, problem
        self._seed, self._epochs, self._ridge = seed, epochs, scales.ridge(run.scales)
        self._working = torch.finfo(problem.linearizer.subject.dtype).eps
        self._eps = torch.finfo(problem.dtype).eps
        self._factors: dict[int, Tensor] = {}
        reusable = epochs > 1 and problem.same_order and not (run.extra and not self._ridge)
        self._room = min(problem.linearizer.room // 4, _FACTORS_KEPT) if reusable else 0

    def step(self, block: Block) -> Tensor:
        """Returns the samples' sum of squared residuals before it."""
        run, state, jacobian = self._run, self._state, block.jacobian
        samples, gram = len(run.offsets), None
        if (factor := self._factors.get(run.batch)) is None:
            residual, gram = self._products(jacobian)
            factor = self._factorise(gram, self._working)
            if factor.nbytes <= self._room:
                self._factors[run.batch], self._room = factor, self._room - factor.nbytes
        else:
            residual = jacobian.jvp(state)
        if block.target is not None:
            residual[samples] -= block.target
        if self._ridge:
            u = slack.of_batch(run, jacobian.height, self._seed, self._epochs, mean=bool(run.extra))
            residual += u
        moves = _solved(factor, residual, jacobian)
        if self._ridge:
            u.sub_(moves, alpha=self._ridge)
        elif block.target is not None:
            # Without noise the mean would chase each batch's targets, so it is damped at first.
            assert gram is not None
            damping = 0 if self._problem.count == 1 else 0.25 ** (run.epoch + 1)
            damped = self._factorise(gram, max(damping, self._working**0.5))
            moves[samples:] = _solved(damped, residual[samples:], jacobian)
        jacobian.accumulate(state, moves.neg_())
        if block.target is None:
            return residual.square().sum()[None]
        if run.batch == 0:
            run.extra["sum"].zero_()
        run.extra["sum"] += state[samples:]
        return (residual[:samples] + residual[samples:]).square().sum()[None]

    def _products(self, jacobian: Jacobian) -> tuple[Tensor, Tensor]:
        rows = side(jacobian)
        what, remedy = (
            f"Projection's system of {rows:,} rows",
            "Use smaller batches, or fastlin.SGD",
        )
        require(24 * rows**2, self._problem.linearizer.room, what, remedy)
        if (features := jacobian.features) and features.slopes is None:
            gram = kernels.matmul(features.features, features.features.T)
            return jacobian.jvp(self._state), precise(gram)
        products, gram = jacobian.jvp_and_gram(self._state)
        return products, precise(gram)

    def _factorise(self, gram: Tensor, damping: float) -> Tensor:
        """More on the diagonal than the ridge shortens the steps, but leaves their limit alone."""
        trace = gram.diagonal().sum()
        jitter = trace * max(4 * self._eps, 2 * damping / len(gram))
        shifted = gram.clone()
        shifted.diagonal().add_(torch.where(trace == 0, 1, jitter).clamp_min(self._ridge))
        factor, failed = torch.linalg.cholesky_ex(shifted)  # which does not wait for the device
        factor.diagonal().masked_fill_(failed > 0, torch.nan)
        return factor


def _solved(factor: Tensor, residual: Tensor, jacobian: Jacobian) -> Tensor:
    features = jacobian.features if len(factor) < jacobian.height else None
    values = features.by_feature(residual) if features else residual[..., None]
    columns = values.transpose(0, 1).flatten(1).to(factor)
    halfway = torch.linalg.solve_triangular(factor, columns, upper=False)
    solved = torch.linalg.solve_triangular(factor.T, halfway, upper=True).to(residual)
    values = solved.unflatten(1, (len(residual), -1)).transpose(0, 1)
    return (features.by_output(values) if features else values.flatten(1)).contiguous()


def _best_mean(run: Run, problem: Problem, monitor: Monitor) -> None:
    """Replace the mean by the best mixture of it and its average over the last epoch.

    Until it has converged, the mean favours the batches that came last. The mixture never fits the
    data worse than the network does, and is the mean itself once that has converged.
    """
    mean = run.extra["mean"]
    assert problem.count is not None
    span = torch.cat((mean, run.extra["sum"].div_(problem.count).sub_(mean)))
    curvature = scales.ridge(run.scales) * run.shard.sum_columns(precise(span @ span.T))
    pull = curvature.new_zeros(2)
    for block in monitor.batches(problem.blocks(0, False), problem.count, "fitting the mean"):
        assert block.target is not None
        products = precise(block.jacobian.jvp(span))
        curvature.addmm_(products, products.T)
        pull.addmv_(products, precise(block.target))
        del block
    if not curvature.isfinite().all():
        raise Diverged
    inverse = torch.linalg.pinv(curvature.cpu(), rtol=100 * torch.finfo(mean.dtype).eps)
    mean.copy_((inverse @ pull.cpu()).to(span) @ span)
