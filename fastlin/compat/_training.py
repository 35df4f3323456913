"""LinearSampling's descent.

The engine takes every epoch that it can. Three kinds go a batch at a time through the loop here:
the first, which has no momentum; those whose metrics are wanted; and those of cross-entropy.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import LinAlgError

from .._data import Batch, Batches
from .._errors import warn
from .._jacobian import Block, Linearizer, Problem
from .._jacobian.store import Store
from .._solvers import Monitor, Run, health
from .._solvers.descent import descend
from .._solvers.learning_rate import rate_after_divergence, safe_rate
from .._solvers.monitor import Diverged
from .._task import regression_target
from . import _losses, _progress
from ._data import Data
from ._errors import Divergence
from ._losses import CROSS_ENTROPY, METRICS, REGRESSION
from ._steps import Stepper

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


class Training:
    """One descent of `offsets`, in place. It lives inside `linearizer.run`."""

    def __init__(
        self,
        settings: Settings,
        linearizer: Linearizer,
        data: Data,
        batches: Batches,
        offsets: Tensor,
    ) -> None:
        self._settings, self._data = settings, data
        self._problem = Problem(linearizer, batches, self._target, True)
        self._run = Run(offsets, settings.lr, settings.momentum)
        self._monitor = Monitor(offsets.device, shown=False)
        #: By batch, for classification: the labels, and the outputs that a cache does not keep.
        self._labels: dict[int, Tensor] = {}
        self._outputs: dict[int, Callable[[], Tensor] | None] = {}
        self._store = Store(linearizer.room // 8, offsets.device)
        self._caching = True

    def descend(self, after_epoch: Callable[[History], None] | None) -> History:
        """Returns the last epoch's metrics. `after_epoch` has those of every epoch measured."""
        settings, problem, run = self._settings, self._problem, self._run
        try:
            states = 2 if settings.momentum and settings.epochs > 1 else 1
            problem.prepare(states, settings.epochs, settings.last_layer, self._monitor.batches)
            self._caching = False
            run.start = self._gauge()
            try:
                history = self._epochs(after_epoch)
                run.carry = None
                end = self._gauge()
                if self._diverged(end):
                    raise Diverged
            except (Diverged, LinAlgError):
                raise self._divergence() from None
            self._doubt(end)
            return history
        finally:
            problem.close()
            self._store.close()

    def _epochs(self, after_epoch: Callable[[History], None] | None) -> History:
        settings, problem, run = self._settings, self._problem, self._run
        last, stepper = settings.epochs - 1, Stepper(run, problem.linearizer)
        every = after_epoch is not None or settings.average is not None
        self._monitor.begin(run, None)
        while run.epoch <= last:
            if run.epoch == 1 and problem.cache is not None and self._data.proves_random():
                problem.close()  # without its cache, it linearises each batch anew
            if run.epoch and not every and settings.loss != CROSS_ENTROPY:
                descend(run, problem, self._monitor, last)
            history = self._epoch(stepper, every or run.epoch == last)
            if after_epoch is not None:
                after_epoch(history)
        return history

    def _epoch(self, stepper: Stepper, measured: bool) -> History:
        settings, run, count = self._settings, self._run, len(self._data)
        history: History = {name: [] for name in METRICS[settings.loss]}
        unread: list[Tensor] = []

        def read() -> History:
            columns = torch.stack(unread).T.tolist() if unread else [[] for _ in history]
            for values, column in zip(history.values(), columns, strict=True):
                values += column
            unread.clear()
            return history

        with _progress.bar(count, "batch", settings.average is not None, leave=False) as advance:
            for block in self._problem.blocks(0, may_stack=False):
                # In the first epoch, only the last batch's gradient goes on as a velocity.
                carried = run.epoch > 0 or (run.batch == count - 1 and settings.epochs > 1)
                metrics = self._step(stepper, block, carried and run.momentum > 0, measured)
                del block  # a streamed one holds a whole forward pass
                if metrics is not None:
                    unread.append(metrics)
                if settings.average is not None:
                    advance(_progress.averages(read(), settings.average), run.offsets.device)
        self._monitor.end_epoch()
        return read()

    def _step(self, stepper: Stepper, block: Block, carried: bool, measured: bool) -> Tensor | None:
        loss, number = self._settings.loss, self._run.batch
        residual, z, level = self._residual(block, number, measured)
        self._monitor.stepped((level * residual.numel())[None], block.bounds)
        residual /= z.shape[1] if z is not None and loss == CROSS_ENTROPY else residual.shape[1]
        if not measured:
            stepper.step(block.jacobian, residual, carried)
            return None
        metrics = [] if loss == CROSS_ENTROPY else [level]
        if z is not None:
            labels = self._labels[number]
            metrics += [_losses.cross_entropy(z, labels), _losses.accuracy(z, labels)]
        return torch.stack([*metrics, stepper.measured_step(block.jacobian, residual, carried)])

    def _residual(
        self, block: Block, number: int, with_logits: bool
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """The residual (S, M), the logits (S, n, C), and a level of loss to watch for growth."""
        loss, residual, z = self._settings.loss, block.residual(self._run.offsets), None
        if loss == CROSS_ENTROPY or (with_logits and loss != REGRESSION):
            kept = self._outputs.get(number) if self._problem.cache is not None else None
            f = block.jacobian.output if kept is None else kept()
            z = (f.flatten() + residual).view(len(residual), len(f), -1)
        if z is None or loss != CROSS_ENTROPY:
            return residual, z, residual.square().mean()
        labels = self._labels[number]
        # A cross-entropy near zero can grow many times over without harm, hence the 1.
        level = 1 + _losses.cross_entropy(z, labels, floored=False)
        return _losses.likelihood_residual(z, labels).flatten(1), z, level

    def _target(self, batch: Batch, output: Tensor) -> Tensor | None:
        examples, labels = len(output), batch.labels
        if self._settings.loss == REGRESSION:
            if labels is not None and labels.numel() == output.numel():
                batch = batch._replace(labels=labels.reshape(output.shape))
            return regression_target(batch, output)
        where, classes = f"batch {batch.number}", output.numel() // examples
        labels = _losses.class_labels(labels, examples, classes, where)
        self._labels[batch.number] = labels.to(output.device, copy=True)
        if self._caching:
            self._outputs[batch.number] = self._store.keep(output)
        return None

    def _gauge(self) -> tuple[float, float]:
        """The first batch's level of loss, and the variance of its residual between samples."""
        residual, _, level = self._residual(self._problem.first(), 0, False)
        return float(level), float(residual.var(0).mean() if len(residual) > 1 else level)

    def _steepness(self) -> float:
        """The most that the loss's curvature can be, over that of the mean square."""
        if self._settings.loss != CROSS_ENTROPY:
            return 1
        output = self._problem.first().jacobian.output
        return output.numel() / len(output) / 2

    def _diverged(self, end: tuple[float, float]) -> bool:
        settings, run = self._settings, self._run
        if settings.loss == CROSS_ENTROPY:  # its residual is bounded, so only the loss shows growth
            if not math.isfinite(end[0]):
                return True
            suspect = end[0] > _SUSPECT * run.start[0]
        elif health.diverged(run, end):
            return True
        else:
            suspect = health.suspect(run, end)
        if not suspect:
            return False
        safe = safe_rate(self._problem, settings.momentum, settings.last_layer)
        return settings.lr > 1.5 * safe / self._steepness()

    def _divergence(self) -> Divergence:
        settings = self._settings
        lower = rate_after_divergence(
            self._problem, settings.momentum, settings.last_layer, settings.lr
        )
        return Divergence(
            f"The descent diverged at lr={settings.lr:g}. Use "
            f"lr={lower / max(1, self._steepness()):.2g} or less."
        )

    def _doubt(self, end: tuple[float, float]) -> None:
        offsets, before = self._run.offsets, self._run.start[1]
        if len(offsets) < 2 or not before:
            return
        if end[1] > health.BARELY * before:
            warn(
                f"training has not converged: on the first batch, {end[1] / before:.0%} of the "
                "prior's variance remains. Use more epochs, or another lr."
            )
        elif health.collapsed(self._run, end, self._settings.gamma, self._problem):
            warn(
                "the variance has collapsed to zero: the data determine the sampled parameters, "
                "and training has converged. Use fewer epochs, a lower lr, or glm_type='DNN'."
            )
