"""Alternating projections (Miani, Roy and Hauberg, PMLR 258), with observation noise."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, replace

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._forms import Form
from .._jacobian import Jacobian
from .._operators import Block, Outline, Replayer, Step
from .._planner import Workload
from .._runtime.memory import padded, require
from .._runtime.precision import rounding
from .._runtime.scratch import at_once
from .checkpoint import Checkpoint
from .driver import Diverged, Run, Solver, Steps
from .sampling import SamplingRun
from .scales import Prior
from .state import TaskJacobian, divide, precise, reserve

#: The most bytes of Cholesky factors that are kept for later epochs.
_FACTORS_KEPT = 1 << 30


@dataclass(frozen=True)
class Projection(Solver):
    """A solver that fits weight samples to the data by projecting them, one batch at a time.

    Each step moves every sample to the nearest point that fits the batch, so the solver needs no
    learning rate and stores no velocity. A step solves a linear system with a row for each output
    in the batch. That suits batches of up to about a thousand outputs.

    Args:
        epochs: The most passes over the data. A regression takes one more pass for its mean.
        tolerance: If given, stop after the first pass whose residual is at most this share of the
            residual under the prior.
    """

    epochs: int = 1
    _: KW_ONLY
    tolerance: float | None = None

    def _start(
        self, J: TaskJacobian, prior: Prior, workload: Workload, checkpoint: Checkpoint | None
    ) -> Run[Form]:
        workload = divide(J, replace(workload, purpose="gram"), may_split_columns=True)
        return _ProjectionRun(self, J, prior, workload, checkpoint)


class _ProjectionRun(SamplingRun[Projection]):
    """The samples fit zero. In a regression, one more row, the mean, fits the targets."""

    def __post_init__(self) -> None:
        self.epochs, self.tolerance = self._solver.epochs, self._solver.tolerance
        J, regression = self._J, self._J.likelihood.has_targets
        self._workload = reserve(J, self._workload, 1, 4 * regression)
        self._begin("Projection", self._workload.vectors + regression, regression)
        if regression:  # "sum" adds the mean up over an epoch's steps
            extra, mean = self.state.extra, self._rows[-1:]
            extra["mean"] = mean.copy_(extra["mean"]) if extra else mean.zero_()
            extra.setdefault("sum", torch.zeros_like(mean))
        self._ridge = self._scales.ridge
        self._working, self._eps = rounding(J.working_dtype, J.device), torch.finfo(J.dtype).eps
        self._factors: dict[int, Tensor] = {}
        self._replayer: Replayer | None = None
        reusable = self.epochs > 1 and J.repeats and not (regression and not self._ridge)
        self._for_factors = min(self._workload.budget // 4, _FACTORS_KEPT) if reusable else 0

    def steps(self, epochs: int) -> Iterator[Steps]:
        self._replayer = self._replayer or self._J.replayer(self._workload, epochs)
        step = Step(self._project, self._operands, self._projected, lambda: [self._rows])
        return self._J.stepped(step, self._replayer, self._workload, self.state.batch)

    def finish(self) -> Form:
        state, J, self._replayer = self.state, self._J, None
        if J.likelihood.has_targets and J.count != 1:
            self._best_mean()
        end = self._probe(state.offsets)
        if not math.isfinite(end.mean_square):
            raise Diverged
        remark = f"Projection, {state.epoch} of at most {self.epochs} epochs"
        J.log.add("Solver", remark, solver="Projection")
        return self._form(end, state.scales, centred=True)

    def _operands(self, _: object, outline: Outline) -> tuple[Tensor | None, Tensor | None, float]:
        """The batch's factor if it was kept, its noise variables, and the mean's damping."""
        state, n_rows, factor = self.state, outline.bounds[-1], self._factors.get(self.state.batch)
        if self._ridge:
            shape = len(self._rows), n_rows
            return factor, state.batch_noise(n_rows, self._prior.seed, shape, self.epochs > 1), 0
        # Without noise the mean would chase each batch's targets, so it is damped at first.
        damped = self._J.likelihood.has_targets and self._J.count != 1
        return factor, None, 0.25 ** (state.epoch + 1) if damped else 0

    def _project(
        self, block: Block, factor: Tensor | None, noise: Tensor | None, damping: float
    ) -> tuple[Tensor, Tensor]:
        """Project on one batch. Gives the sum of squared residuals before that, and the factor."""
        rows, jacobian = self._rows, block.jacobian
        samples, gram = len(self.state.offsets), None
        jacobian.require_products(len(rows), copies=4)
        # Rows and factors give a Gram matrix without going through the model's convolutions.
        working = self._J.rounding if jacobian.holds_graph else self._working
        if factor is None:
            residual, gram = self._products(jacobian)
            factor = self._factorise(gram, working)
        else:
            residual = jacobian.jvp(rows)
        if block.target is not None:
            residual[samples] -= block.target
        if noise is not None:
            residual += noise
        moves, step = torch.empty_like(residual), at_once(len(rows), 32 * jacobian.n_rows)
        for out, some in zip(moves.split(step), residual.split(step), strict=True):
            out.copy_(_solved(factor, some, jacobian))
        if noise is not None:
            noise.sub_(moves, alpha=self._ridge)
        elif block.target is not None:
            assert gram is not None
            damped = self._factorise(gram, max(damping, working**0.5))
            moves[samples:] = _solved(damped, residual[samples:], jacobian)
        jacobian.add_vjp_(rows, moves.neg_())
        if block.target is not None:
            residual = residual[:samples] + residual[samples:]
        return residual.square().sum()[None], factor

    def _projected(self, _: object, outline: Outline, results: Iterable[Tensor]) -> Steps:
        state, (squares, factor) = self.state, results
        if state.batch not in self._factors and factor.nbytes <= self._for_factors:
            self._factors[state.batch] = factor
            self._for_factors -= factor.nbytes
        if self._J.likelihood.has_targets:
            if state.batch == 0:
                state.extra["sum"].zero_()
            state.extra["sum"] += self._rows[-1:]
        return Steps(squares, outline.bounds)

    def _products(self, jacobian: Jacobian) -> tuple[Tensor, Tensor]:
        """D J', and the step's system in float64. The classes of a last layer share one."""
        features = jacobian.feature_matrix
        size = jacobian.n_rows if features is None else len(features)
        what = f"Projection's system of {size:,} rows"
        require(24 * size**2, self._workload.budget, what, "Use smaller batches, or fastlin.SGD")
        if features is not None:
            return jacobian.jvp(self._rows), precise(kernels.matmul(features, features.T))
        products, gram = jacobian.jvp_and_gram(self._rows)
        return products, precise(gram)

    def _factorise(self, gram: Tensor, damping: float) -> Tensor:
        """The system's Cholesky factor. Damping shortens the steps, but leaves their limit."""
        trace = gram.diagonal().sum()
        jitter = trace * max(4 * self._eps, 2 * damping / len(gram))
        shifted = gram.clone()
        shifted.diagonal().add_(torch.where(trace == 0, 1, jitter).clamp_min(self._ridge))
        factor, failed = torch.linalg.cholesky_ex(shifted)  # which does not wait for the device
        factor.diagonal().masked_fill_(failed > 0, torch.nan)
        return factor

    def _best_mean(self) -> None:
        """Replace the mean by the best mixture of it and its average over the last epoch.

        Until it has converged, the mean favours the batches that came last. The mixture never fits
        the data worse than the network does, and is the mean itself once that has converged.
        """
        state, J, mean = self.state, self._J, self.state.extra["mean"]
        assert J.count is not None
        span = torch.cat((mean, state.extra["sum"].div_(J.count).sub_(mean)))
        span = padded(span, span.device)
        curvature = self._ridge * state.shard.sum_columns(precise(span @ span.T))
        rhs = curvature.new_zeros(2)
        for block in J.blocks(self._workload, title="fitting the mean"):
            assert block.target is not None
            products = precise(block.jacobian.jvp(span))
            curvature.addmm_(products, products.T)
            rhs.addmv_(products, precise(block.target))
            del block
        if not curvature.isfinite().all():
            raise Diverged
        inverse = torch.linalg.pinv(curvature.cpu(), rtol=100 * torch.finfo(mean.dtype).eps)
        mean.copy_((inverse @ rhs.cpu()).to(span) @ span)


def _solved(factor: Tensor, residual: Tensor, jacobian: Jacobian) -> Tensor:
    features = jacobian.features if len(factor) < jacobian.n_rows else None
    values = features.by_feature(residual) if features else residual[..., None]
    columns = values.transpose(0, 1).flatten(1).to(factor)
    halfway = torch.linalg.solve_triangular(factor, columns, upper=False)
    solved = torch.linalg.solve_triangular(factor.T, halfway, upper=True).to(residual)
    values = solved.unflatten(1, (len(residual), -1)).transpose(0, 1)
    return (features.by_output(values) if features else values.flatten(1)).contiguous()
