"""Algorithm 1 of Wilson et al. (arXiv:2605.30741)."""

import copy
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._forms import Form, Scales, Subspace
from .._planner import Workload
from .._runtime.errors import FastlinError
from . import health
from .checkpoint import Checkpoint
from .descent import Descent
from .driver import Diverged, Epochs, Run, Solver, Steps
from .learning_rate import rate_after_divergence, safe_rate
from .rows import SketchedRows, saved_width, spread_of
from .sampling import SamplingRun
from .scales import Prior
from .state import State, TaskJacobian, divide, reserve
from .width import Effort, Width, checked_width, choose_width, suggest_width

_RESTARTS = 4


@dataclass(frozen=True)
class SGD(Solver):
    """A solver that draws weight samples from the prior, and trains them by gradient descent.

    The loss is the linearised network's mean square residual. Each batch gives one step,
    `V = momentum * V + gradient` and then `D -= lr * V`, where `D` is a sample's offset from the
    trained weights and `V` is its velocity.

    Args:
        lr: The learning rate. By default it is found from the largest curvature in a few batches.
            `posterior.report.lr` holds the rate that was used.
        momentum: The momentum, at least 0 and below 1. Zero halves the memory that the samples
            take.
        epochs: The most passes over the data.
        tolerance: If given, stop after the first pass whose residual is at most this share of the
            residual under the prior.
        width: By default the model runs in every epoch, which is called the exact descent. With a
            number, one pass hashes each row of the Jacobian to that many numbers. Every epoch then
            runs on those rows, in the first epoch's batches. That takes far less time and memory,
            and gives nearly the same variances.

            "auto" chooses the width, or takes the exact descent if that is quicker. A last layer,
            which is the default, always takes the exact descent. So a width matters only if you
            also pass `params`, such as `params="all"`.
        keep_rows: Whether to keep the hashed rows for `Posterior.rerun`. This needs a `width`.
            "auto" then always hashes the rows, and warns if a new exact descent would be as quick
            as a rerun.
    """

    lr: float | None = None
    momentum: float = 0.9
    epochs: int = 10
    _: KW_ONLY
    tolerance: float | None = None
    width: Width = None
    keep_rows: bool = False

    def _checked(self, name: str, value: object) -> object:
        if name == "keep_rows" and not isinstance(value, bool):
            raise FastlinError(f"keep_rows must be True or False, not {value!r}.")
        if name == "keep_rows" and value and self.width is None:
            raise FastlinError("keep_rows needs a width. Pass width='auto' as well.")
        return checked_width(value) if name == "width" else super()._checked(name, value)

    def _start(
        self, J: TaskJacobian, prior: Prior, workload: Workload, checkpoint: Checkpoint | None
    ) -> Run[Form]:
        scales = Scales(prior.std or 0.01, prior.noise_std or 0.0)
        paper, effort = (
            Prior(*scales, prior.seed),
            Effort(self.epochs, self.lr, self.momentum, scales),
        )
        width = self.width
        if width == "auto" and checkpoint and checkpoint.saved_run():  # it goes on as it began
            width = saved_width(checkpoint)
        keep = self.keep_rows
        chosen = choose_width(J, workload, width, effort, reused=keep, required=keep)
        rows = SketchedRows.of(J, workload, chosen, prior.seed, checkpoint) if chosen else None
        run = Descents(self, J, paper, workload, rows).start(checkpoint)
        if self.width is None:
            certain = effort if self.tolerance is None else effort._replace(epochs=1)
            suggest_width(J, workload, certain, 'SGD(width="auto")')
        return run


class Descents(NamedTuple):
    """All that a descent starts from. It runs on the `rows`, if there are any."""

    solver: SGD
    J: TaskJacobian
    prior: Prior
    workload: Workload
    rows: SketchedRows | None

    def start(self, checkpoint: Checkpoint | None) -> "SGDRun":
        return SGDRun(self.solver, self.J, self.prior, self.workload, checkpoint, self.rows)


@dataclass(eq=False, repr=False)
class SGDRun(SamplingRun[SGD]):
    """A descent from the prior, which starts again at a lower rate if one that it found fails."""

    #: The rows that `J` has in place of its own, if any.
    _sketched: SketchedRows | None = None

    def __post_init__(self) -> None:
        sgd, self._restarts = self._solver, _RESTARTS
        self.epochs, self.tolerance, self._lr = sgd.epochs, sgd.tolerance, sgd.lr
        self._descent: Descent | None = None
        workload = self._whole = self._workload
        if self._J.cache is None:  # or else the ranks have shared the pass
            workload = divide(self._J, workload, may_split_columns=True)
        else:
            workload = replace(workload, vectors=self._J.shard.most_rows)
        self._workload = reserve(self._J, workload, 2 if sgd.momentum else 1)
        self._begin("SGD", 2 * workload.vectors)

    def kept(self) -> Descents | None:
        """With `keep_rows`, what starts another descent on this one's rows or features."""
        if not self._solver.keep_rows or self._J.cache is None:
            return None
        self._J.cache.shared = True
        return Descents(self._solver, copy.copy(self._J), self._prior, self._whole, self._sketched)

    def _drawn(self, offsets: Tensor) -> State:
        momentum = self._solver.momentum
        lr = self._lr or safe_rate(self._J, self._workload, momentum, self._scales.ridge)
        return replace(super()._drawn(offsets), lr=lr, momentum=momentum)

    def steps(self, epochs: int) -> Iterator[Steps | Epochs]:
        if self._descent is None:
            self._descent = Descent(self.state, self._J, self._workload, bool(self._checkpoint))
        if self._scales.noise_std:
            self._J.log.add("Solver", "with noise, steps are taken singly, never in blocks")
            return self._descent.noisy_steps(self._prior.seed, self.epochs > 1, epochs)
        return self._descent.steps(epochs)

    def sync(self) -> None:
        if self._descent is not None:
            self._descent.sync()
        if self._sketched and self._checkpoint and self.state.epoch < self.epochs:
            self.state.sums = self._sketched.state_dict()

    def _subspace(self) -> Subspace:
        return self._sketched.subspace if self._sketched else super()._subspace()

    def finish(self) -> Form:
        state, J, sgd, result = self.state, self._J, self._solver, self._scales
        state.velocity = self._descent = None
        end = self._probe(state.offsets)
        if health.diverged(state, end) or (
            health.suspect(state, end)
            and state.lr > 1.5 * safe_rate(J, self._workload, sgd.momentum, result.ridge)
        ):
            raise Diverged
        origin = "given" if sgd.lr else "from the largest eigenvalue of the batch operator"
        settings = f"{state.epoch} epochs, momentum {sgd.momentum:g}, lr {state.lr:g}"
        J.log.add("Solver", f"SGD, {settings} ({origin})", solver="SGD")
        if self._sketched:
            drawn = torch.empty_like(state.offsets)
            kernels.fill_normal(drawn, self._prior.seed, result.prior_std)
            self._sketched.correct(state.offsets, spread_of(drawn), J.log)
        return self._form(end, result, centred=False)

    def restart(self) -> None:
        J, sgd, offsets, lr = self._J, self._solver, self.state.offsets, self.state.lr
        self.state.velocity = self._descent = None
        lower = rate_after_divergence(J, self._workload, sgd.momentum, self._scales.ridge, lr)
        if sgd.lr or not self._restarts or not J.is_repeatable:
            raise FastlinError(
                f"The descent diverged at lr={lr:g}. A safe rate is lr={lower:g}, and one between "
                "the two may work." + (" Leave lr out to have it found." if sgd.lr else "")
            )
        J.log.warn(
            f"the descent diverged at lr={lr:g}, which was found from a few batches, so it starts "
            f"again at lr={lower:g}.",
            restarted_at=lower,
        )
        self._restarts, self._lr = self._restarts - 1, lower
        self.state = self._drawn(offsets)
