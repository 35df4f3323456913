"""Algorithm 1 of Wilson et al. (arXiv:2605.30741)."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from .._forms import Form, Samples
from .._planner import Workload
from .._runtime.arguments import integer, real
from .._runtime.errors import FastlinError
from . import health, scales
from .checkpoint import Checkpoint
from .descent import Descent
from .driver import Diverged, Epochs, Run, Solver, Steps
from .learning_rate import rate_after_divergence, safe_rate
from .scales import Prior, form_fields
from .state import (
    State,
    TaskJacobian,
    divide,
    draw_prior,
    new_offsets,
    probe_residual,
    reserve,
    reserve_noise,
)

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

    def __post_init__(self) -> None:
        if self.lr is not None:
            object.__setattr__(self, "lr", real("lr", self.lr))
        object.__setattr__(self, "momentum", real("momentum", self.momentum, fraction=True))
        object.__setattr__(self, "epochs", integer("epochs", self.epochs))
        if self.tolerance is not None:
            object.__setattr__(self, "tolerance", real("tolerance", self.tolerance, fraction=True))

    def _start(
        self, J: TaskJacobian, prior: Prior, workload: Workload, checkpoint: Checkpoint | None
    ) -> Run[Form]:
        paper = Prior(prior.std or 0.01, prior.noise_std or 0.0, prior.seed)
        return SGDRun(self, J, paper, workload, checkpoint)


class SGDRun(Run[Form]):
    """A descent from the prior, which starts again at a lower rate if one that it found fails."""

    def __init__(
        self,
        sgd: SGD,
        J: TaskJacobian,
        prior: Prior,
        workload: Workload,
        checkpoint: Checkpoint | None,
        *,
        noiseless: bool = False,
    ) -> None:
        """If `noiseless`, the noise is left out of the descent, and estimated for prediction."""
        self._sgd, self._J, self._noiseless, self._restarts = sgd, J, noiseless, _RESTARTS
        self._prior = prior = prior._replace(noise_std=0.0) if noiseless else prior
        self.epochs, self.tolerance = sgd.epochs, sgd.tolerance
        self._synced_midway = checkpoint is not None
        workload = divide(J, workload, may_split_columns=True)
        workload = reserve(J, workload, 2 if sgd.momentum else 1)
        J.keep(workload, sgd.epochs)
        offsets = new_offsets(J)
        saved = checkpoint.restore("SGD", offsets, J) if checkpoint else None
        self._scales = saved.scales if saved else scales.measure(prior, J, workload, offsets)
        if self._scales.noise_std:
            workload = reserve_noise(J, workload, 2 * workload.vectors, sgd.epochs)
            J.log.add("Solver", "with noise, steps are taken singly, never in blocks")
        self._workload = workload
        if saved is not None:
            self._take(saved)
        else:
            self._draw(offsets, sgd.lr or safe_rate(J, workload, sgd.momentum, self._scales.ridge))

    def _draw(self, offsets: Tensor, lr: float) -> None:
        J, momentum = self._J, self._sgd.momentum
        start = draw_prior(J, offsets, self._prior.seed, self._scales.prior_std, self._workload)
        self._take(State("SGD", offsets, J.shard, self._scales, start, lr, momentum))

    def _take(self, state: State) -> None:
        self.state = state
        self._descent = Descent(state, self._J, self._workload, self._synced_midway)

    def steps(self, epochs: int) -> Iterator[Steps | Epochs]:
        if self._scales.noise_std:
            return self._descent.noisy_steps(self._prior.seed, self.epochs > 1)
        return self._descent.steps(epochs)

    def sync(self) -> None:
        self._descent.sync()

    def finish(self) -> Form:
        state, J, sgd, chosen = self.state, self._J, self._sgd, self._scales
        state.velocity = None
        self._take(state)  # which frees any copy of the state
        end = probe_residual(J, state.offsets, self._workload)
        if health.diverged(state, end) or (
            health.suspect(state, end)
            and state.lr > 1.5 * safe_rate(J, self._workload, sgd.momentum, chosen.ridge)
        ):
            raise Diverged
        origin = "given" if sgd.lr else "from the largest eigenvalue of the batch operator"
        settings = f"{state.epoch} epochs, momentum {sgd.momentum:g}, lr {state.lr:g}"
        J.log.add("Solver", f"SGD, {settings} ({origin})")
        scales.report(self._prior, chosen, J)
        health.warn_if_doubtful(state, end, J, self._workload, sgd.tolerance)
        scales.check_typical(self._prior, chosen.noise_std, J)
        if self._noiseless:
            J.log.add("Scales", "no noise in the descent: it would take a number for each output")
        if self._noiseless and J.likelihood.has_targets:
            chosen = chosen._replace(noise_std=scales.residual_noise(J))
            J.log.add("Scales", f"noise_std {chosen.noise_std:g} in predictions, from the residual")
        return Samples(**form_fields(J, self._prior, chosen), offsets=state.offsets, centred=False)

    def restart(self) -> None:
        J, sgd, offsets, lr = self._J, self._sgd, self.state.offsets, self.state.lr
        self.state.velocity = None
        lower = rate_after_divergence(J, self._workload, sgd.momentum, self._scales.ridge, lr)
        if sgd.lr or not self._restarts or not J.is_repeatable:
            raise FastlinError(
                f"The descent diverged at lr={lr:g}. Use lr={lower:g} or less"
                + (", or leave lr out to have it found." if sgd.lr else ".")
            )
        J.log.warn(
            f"the descent diverged at lr={lr:g}, which was found from a few batches, so it starts "
            f"again at lr={lower:g}."
        )
        self._restarts -= 1
        self._draw(offsets, lower)
