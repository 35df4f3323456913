"""LinearSampling's descent, and its metrics.

The core's descent takes every epoch that it can. Three kinds go a batch at a time through this one:
the first, which has no momentum; those whose metrics are wanted; and those of cross-entropy.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._forms import Scales
from .._jacobian import Jacobian
from .._operators import Block, DatasetJacobian
from .._planner import Workload, cost
from .._runtime.errors import warn
from .._runtime.memory import allocate, row_stride
from .._solvers import Diverged, Effort, Epochs, Residual, Run, State, Steps, Width, health
from .._solvers.descent import Descent
from .._solvers.learning_rate import rate_after_divergence, safe_rate
from .._solvers.state import reserve
from . import _display, _losses
from ._data import Data
from ._errors import Divergence
from ._labels import Labels
from ._losses import CROSS_ENTROPY, METRICS, REGRESSION
from ._sampler import Offsets

#: The most bytes of gradient that are written out at once.
_SCRATCH = 1 << 28
#: Entries in one dot product, beyond which a float32 sum starts to lose digits.
_SUMMED_AT_ONCE = 1 << 20
#: Growth of the cross-entropy that is divergence, if the rate is also high.
_SUSPECT = 4
#: The metrics of each batch, by name.
History = dict[str, list[float]]


@dataclass(frozen=True)
class Settings:
    loss: str
    gamma: float
    epochs: int
    lr: float
    momentum: float
    last_layer: bool
    #: How the bar over batches averages, or None for no such bar.
    average: str | None
    width: Width = None
    keep_rows: bool = False

    @property
    def states(self) -> int:
        """How many arrays like the offsets the descent holds."""
        return 2 if self.momentum and self.epochs > 1 else 1

    def steepness(self, output_shape: Sequence[int]) -> float:
        """The most that the loss's curvature can be, over that of the mean square."""
        return math.prod(output_shape[1:]) / 2 if self.loss == CROSS_ENTROPY else 1

    def effort(self, J: DatasetJacobian[Labels]) -> Effort:
        """The descent on the mean square that goes at least as far."""
        shape = J.output_shape or (J.first_shape() if self.loss == CROSS_ENTROPY else ())
        scales = Scales(self.gamma, 0.0) if self.gamma else None
        effort = Effort(self.epochs, self.lr * self.steepness(shape), self.momentum, scales)
        return effort._replace(target=J.likelihood.pull) if self.loss == CROSS_ENTROPY else effort


class Training(Run[History]):
    """One descent of `samples`, in place. Its result is the last epoch's metrics."""

    def __init__(
        self,
        settings: Settings,
        J: DatasetJacobian[Labels],
        workload: Workload,
        data: Data,
        samples: Offsets,
        after_epoch: Callable[[History], None] | None,
        after_leap: Callable[[int, float], None] | None,
    ) -> None:
        """With `after_epoch`, every epoch's metrics are measured and given to it.

        With `after_leap` too, the core may take epochs unmeasured. It gets their count and loss.
        """
        self._after_leap, offsets = after_leap, samples.values
        self._sketched, self._n_params = samples.sketch is not None, samples.n_params
        self._settings, self._J, self._data, self._after_epoch = settings, J, data, after_epoch
        self.epochs = settings.epochs
        self._workload = reserve(J, workload, settings.states)
        J.keep(self._workload, self.epochs)
        J.likelihood.keeps_outputs = False
        scales, rates = Scales(settings.gamma, 0.0), (settings.lr, settings.momentum)
        self.state = State("SGD", offsets, J.shard, scales, self._probe(offsets), *rates)
        self._core: Descent | None = Descent(self.state, J, self._workload, False)
        self._history: History = {}
        self._scratch: Tensor | None = None

    def steps(self, epochs: int) -> Iterator[Steps | Epochs]:
        settings, epoch = self._settings, self.state.epoch
        cached = self._J.cache is not None and not self._sketched
        if epoch == 1 and cached and self._data.proves_random():
            self._J.forget()
        watched = self._after_epoch is not None or settings.average is not None
        if self._core and epoch and epochs > 1 and self._after_leap:
            return self._leap(self._core.steps(epochs - 1), self._after_leap)
        if self._core and epochs == 1:
            self._core.sync()
            self._core = None
        if self._core and epoch and not watched and settings.loss != CROSS_ENTROPY:
            return self._core.steps(epochs - 1)
        return self._epoch(watched or epochs == 1)

    def _leap(
        self, steps: Iterator[Steps | Epochs], after: Callable[[int, float], None]
    ) -> Iterator[Steps | Epochs]:
        """The core's `steps` on one batch, each of which is one epoch or many."""
        for progress in steps:
            if isinstance(progress, Epochs):
                after(len(progress.residuals), progress.residuals[-1])
            else:
                entries = (progress.bounds[-1] - progress.bounds[0]) * len(self.state.offsets)
                after(1, float(progress.squares.sum()) / entries)
            yield progress

    def _epoch(self, measured: bool) -> Iterator[Steps]:
        settings, state, count = self._settings, self.state, len(self._data)
        history = self._history = {name: [] for name in METRICS[settings.loss]}
        unread: list[Tensor] = []

        def read() -> History:
            columns = torch.stack(unread).T.tolist() if unread else [[] for _ in history]
            for values, column in zip(history.values(), columns, strict=True):
                values += column
            unread.clear()
            return history

        with _display.bar(count, "batch", settings.average is not None, leave=False) as advance:
            for block in self._J.blocks(self._workload):
                # In the first epoch, only the last batch's gradient goes on as a velocity.
                moving = state.epoch > 0 or (state.batch == count - 1 and self.epochs > 1)
                steps = self._step(
                    block, moving and state.momentum > 0, unread if measured else None
                )
                del block  # a swept one holds a whole forward pass
                yield steps
                if settings.average is not None:
                    advance(_display.averages(read(), settings.average), state.offsets.device)
        read()
        if self._after_epoch is not None:
            self._after_epoch(history)

    def _step(self, block: Block, moving: bool, metrics: list[Tensor] | None) -> Steps:
        """One batch's step, with momentum if `moving`. Its `metrics` are appended, if wanted."""
        loss, state = self._settings.loss, self.state
        residual, z, level = self._residual(block, state.offsets, state.batch, metrics is not None)
        steps = Steps((level * residual.numel())[None], block.bounds)
        residual /= z.shape[1] if z is not None and loss == CROSS_ENTROPY else residual.shape[1]
        if metrics is None:
            self._move(block.jacobian, residual, moving)
            return steps
        values = [] if loss == CROSS_ENTROPY else [level]
        if z is not None:
            labels = self._J.likelihood.labels[state.batch]
            values += [_losses.cross_entropy(z, labels), _losses.accuracy(z, labels)]
        metrics.append(
            torch.stack([*values, self._measured_move(block.jacobian, residual, moving)])
        )
        return steps

    def _move(self, jacobian: Jacobian, coefficients: Tensor, moving: bool) -> None:
        """Step along the gradient U J. Unless `moving`, it neither uses nor leaves a velocity."""
        state = self.state
        if moving:
            velocity = state.ensure_velocity()
            jacobian.step(state.offsets, velocity, coefficients, state.lr, state.momentum)
        else:
            jacobian.add_vjp_(state.offsets, -state.lr * coefficients)

    def _measured_move(self, jacobian: Jacobian, coefficients: Tensor, moving: bool) -> Tensor:
        """Take `_move`'s step, and return the gradient's Frobenius norm."""
        state, workload, offsets = self.state, self._workload, self.state.offsets
        chunk = max(1, min(_SCRATCH, workload.budget // 4) // offsets[0].nbytes)
        # |U J|^2 = tr U J J' U' has half the digits, so it is for states too large to copy.
        if chunk < len(offsets) and not jacobian.holds_graph:
            traffic = 6 * offsets.nbytes + jacobian.nbytes * (len(offsets) // chunk - 1)
            if cost.gram_seconds(jacobian, workload) < workload.machine.seconds(traffic=traffic):
                square = ((coefficients @ jacobian.gram()) * coefficients).sum()
                self._move(jacobian, coefficients, moving)
                return square.clamp_min(0).sqrt()
        if self._scratch is None:
            shape = min(chunk, len(offsets)), row_stride(offsets.shape[1], offsets.device)
            self._scratch = allocate(shape, offsets.dtype, offsets.device, zero=False)
        squares, every = [], kernels.Segments([(0, jacobian.n_params)])
        for at in (slice(start, start + chunk) for start in range(0, len(offsets), chunk)):
            padded = self._scratch[: len(coefficients[at])].zero_()
            gradient = padded[:, : offsets.shape[1]]
            jacobian.add_vjp_(gradient, coefficients[at])
            squares += [torch.dot(part, part) for part in padded.view(-1).split(_SUMMED_AT_ONCE)]
            if moving:
                velocity = state.ensure_velocity()[at].add_(gradient)
                kernels.advance(offsets[at], velocity, every, -state.lr, state.momentum)
            else:
                offsets[at].sub_(gradient, alpha=state.lr)
        return torch.stack(squares).sum().sqrt()

    def _residual(
        self, block: Block, offsets: Tensor, number: int, with_logits: bool
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """The residual (S, M), the logits (S, n, C), and a level of loss to watch for growth."""
        loss, residual, z = self._settings.loss, block.residual(offsets), None
        if loss == CROSS_ENTROPY or (with_logits and loss != REGRESSION):
            kept = self._J.likelihood.outputs.get(number) if self._J.cache is not None else None
            f = block.jacobian.output if kept is None else kept()
            z = (f.flatten() + residual).view(len(residual), len(f), -1)
        if z is None or loss != CROSS_ENTROPY:
            return residual, z, residual.square().mean()
        labels = self._J.likelihood.labels[number]
        # A cross-entropy near zero can grow many times over without harm, hence the 1.
        level = 1 + _losses.cross_entropy(z, labels, floored=False)
        return _losses.likelihood_residual(z, labels).flatten(1), z, level

    def _probe(self, offsets: Tensor) -> Residual:
        """The first batch's level of loss, and the variance of its residual between samples."""
        residual, _, level = self._residual(self._J.first(self._workload), offsets, 0, False)
        return Residual.of(residual, float(level))

    def finish(self) -> History:
        state, J, workload = self.state, self._J, self._workload
        state.velocity = self._scratch = None
        start, end = state.start, self._probe(state.offsets)
        if self._settings.loss == CROSS_ENTROPY:  # its residual is bounded, so watch the loss
            diverged = not math.isfinite(end.mean_square)
            suspect = end.mean_square > _SUSPECT * start.mean_square
        else:
            diverged, suspect = health.diverged(state, end), health.suspect(state, end)
        if diverged or (
            suspect
            and state.lr
            > 1.5
            * safe_rate(J, workload, state.momentum, 0)
            / self._settings.steepness(J.output_shape)
        ):
            raise Diverged
        if len(state.offsets) < 2 or not start.variance:
            return self._history
        if (left := end.variance / start.variance) > health.BARELY:
            warn(
                f"training has not converged: on the first batch, {left:.0%} of the prior's "
                "variance remains. Use more epochs, or another lr."
            )
        elif J.n_params == self._n_params and health.collapsed(state, end, J, J.first(workload)):
            warn(
                "the variance has collapsed to zero: the data determine the sampled parameters, "
                "and training has converged. Use fewer epochs, a lower lr, or glm_type='DNN'."
            )
        return self._history

    def restart(self) -> None:
        lr, momentum = self.state.lr, self.state.momentum
        lower = rate_after_divergence(self._J, self._workload, momentum, 0, lr)
        lower /= max(1, self._settings.steepness(self._J.output_shape))
        raise Divergence(
            f"The descent diverged at lr={lr:g}. A safe rate is lr={lower:.2g}, and one between "
            "the two may work."
        )
