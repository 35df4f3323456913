"""Algorithm 1 of Wilson et al. (arXiv:2605.30741)."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace

from torch import Tensor

from .._forms import Form
from .._planner import Workload
from .._runtime.errors import FastlinError
from . import health
from .checkpoint import Checkpoint
from .descent import Descent
from .driver import Diverged, Epochs, Run, Solver, Steps
from .learning_rate import rate_after_divergence, safe_rate
from .sampling import SamplingRun
from .scales import Prior
from .state import State, TaskJacobian, divide, reserve

_RESTARTS = 4


@dataclass(frozen=True)
class SGD(Solver):
    """Gradient descent with momentum on the mean square residual, from draws of the prior.

    Each batch gives one step: `V = momentum * V + gradient`, then `D -= lr * V`.

    Args:
        lr: The learning rate. If None, it is found from the largest eigenvalue of the batches'
            operators, and `posterior.report.lr` holds it.
        momentum: At least 0 and below 1. Zero halves the memory that the samples take.
        epochs: The most passes over the data.
        tolerance: Stop after the first pass whose residual is at most this share of the prior's.
    """

    lr: float | None = None
    momentum: float = 0.9
    epochs: int = 10
    _: KW_ONLY
    tolerance: float | None = None

    def _start(
        self, J: TaskJacobian, prior: Prior, workload: Workload, checkpoint: Checkpoint | None
    ) -> Run[Form]:
        paper = Prior(prior.std or 0.01, prior.noise_std or 0.0, prior.seed)
        return SGDRun(self, J, paper, workload, checkpoint)


class SGDRun(SamplingRun[SGD]):
    """A descent from the prior, which starts again at a lower rate if one that it found fails."""

    def __post_init__(self) -> None:
        sgd, self._restarts = self._solver, _RESTARTS
        self.epochs, self.tolerance, self._lr = sgd.epochs, sgd.tolerance, sgd.lr
        self._descent: Descent | None = None
        workload = divide(self._J, self._workload, may_split_columns=True)
        self._workload = reserve(self._J, workload, 2 if sgd.momentum else 1)
        self._begin("SGD", 2 * workload.vectors)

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
        return self._form(end, result, centred=False)

    def restart(self) -> None:
        J, sgd, offsets, lr = self._J, self._solver, self.state.offsets, self.state.lr
        self.state.velocity = self._descent = None
        lower = rate_after_divergence(J, self._workload, sgd.momentum, self._scales.ridge, lr)
        if sgd.lr or not self._restarts or not J.is_repeatable:
            raise FastlinError(
                f"The descent diverged at lr={lr:g}. Use lr={lower:g} or less"
                + (", or leave lr out to have it found." if sgd.lr else ".")
            )
        J.log.warn(
            f"the descent diverged at lr={lr:g}, which was found from a few batches, so it starts "
            f"again at lr={lower:g}.",
            restarted_at=lower,
        )
        self._restarts, self._lr = self._restarts - 1, lower
        self.state = self._drawn(offsets)
