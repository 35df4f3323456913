"""What a solver is, and the driver that runs its epochs: timing, progress and checkpoints."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.linalg import LinAlgError

from .._forms import Form
from .._planner import Workload
from .._runtime.arguments import integer, real
from .._runtime.errors import FastlinError
from .._runtime.log import Stage
from .checkpoint import Checkpoint
from .scales import Prior
from .state import AnyJacobian, State, TaskJacobian

R = TypeVar("R")

#: Steps between reads of the residual on an accelerator, which has to stop for each.
_STEPS_UNREAD = 64
#: Growth of the residual, beyond the first that was not zero, that no stable descent comes near.
_RUNAWAY = 1e12
_FRACTION = partial(real, fraction=True)
#: The check on any solver's setting of each name. None passes only where it is the default.
_CHECKS: dict[str, Callable[[str, object], float]] = {
    "lr": real,
    "momentum": _FRACTION,
    "epochs": integer,
    "rank": integer,
    "width": integer,
    "tolerance": _FRACTION,
}


class Diverged(Exception):
    """The residual has grown."""


class Steps(NamedTuple):
    """A step was taken on each range of rows in `bounds`, with these sums of squared residuals."""

    squares: Tensor
    bounds: Sequence[int]


class Epochs(NamedTuple):
    """Whole epochs of `steps` each went by at once, with these mean square residuals."""

    residuals: list[float]
    steps: int


class Run(ABC, Generic[R]):
    """A solve in progress. It moves the tensors of `state`, and the driver moves its position."""

    state: State
    #: The most epochs to run. The driver stops sooner if the residual is within the tolerance.
    epochs: int
    tolerance: float | None = None
    #: What the progress bar calls it.
    title = "sampling"

    def steps(self, epochs: int) -> Iterator[Steps | Epochs]:
        """Go on to the end of the present epoch, or through as many as `epochs` whole ones."""
        raise NotImplementedError

    def sync(self) -> None:
        """Bring the tensors of `state` up to date, if the steps work on others."""
        return

    @abstractmethod
    def finish(self) -> R:
        """The result. It may still raise `Diverged`."""

    def restart(self) -> None:
        """After divergence, set a new `state` to try again from, or else raise."""
        raise FastlinError(
            "The samples became NaN or infinite. Look for such values in the model's gradient, as "
            "from a square root, a logarithm or a norm taken at zero; or pass a wider dtype."
        )


class Solver(ABC):
    """The settings of a way to find the posterior. A subclass is a frozen dataclass of them."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not (value is None and getattr(type(self), name, 0) is None):
                object.__setattr__(self, name, self._checked(name, value))

    def _checked(self, name: str, value: object) -> object:
        return _CHECKS[name](name, value) if name in _CHECKS else value

    @abstractmethod
    def _start(
        self, J: TaskJacobian, prior: Prior, workload: Workload, checkpoint: Checkpoint | None
    ) -> Run[Form]:
        """Begin a solve, or take up the one in `checkpoint`."""


@dataclass(frozen=True)
class Report:
    """Figures from a fit, as held in `Posterior.report`.

    Attributes:
        lr: The learning rate of `SGD`, or None for other solvers.
        residuals: The mean square of `J D - r` in each epoch, measured on each batch just before
            its step. `J` is the Jacobian, `D` is a sample's offset from the trained weights, and
            `r` is its target. With noise, only the part that the noise leaves unexplained counts,
            and that part tends to zero. `Exact` and `Sketch` give one value, which is the expected
            mean square under the posterior, before any limit on the mean's move.
        passes: The number of passes that the model made over all the data.
        steps: The number of steps that the solver took.
        seconds: The wall time of the whole fit.
        step_seconds: The wall time of each step, including its forward pass if it needed one. If
            several small batches share a forward pass, its time counts toward the first step.
        peak_memory: The process's peak resident memory when the fit ended, in bytes. On a CUDA
            device, it is the peak of torch's allocations during the fit. If earlier work set a
            higher peak there, it is an upper bound, taken from the memory that torch reserved.
    """

    lr: float | None
    residuals: tuple[float, ...] = field(repr=False)
    passes: int
    steps: int
    seconds: float
    step_seconds: tuple[float, ...] = field(repr=False)
    peak_memory: int


def _reached(moment: "float | torch.cuda.Event") -> "float | torch.cuda.Event":
    """Return `moment` once the device has done all that came before it."""
    if not isinstance(moment, float):
        moment.synchronize()
    return moment


class Driver(Generic[R]):
    """Takes a run through its epochs."""

    def __init__(self, run: Run[R], J: AnyJacobian, checkpoint: Checkpoint | None = None) -> None:
        self._run, self._J, self._checkpoint = run, J, checkpoint
        #: Seconds for each step. Steps taken together share their time equally.
        self.step_seconds: list[float] = []
        self._unread: list[tuple[Steps, float | torch.cuda.Event]] = []

    def solve(self) -> R:
        while True:
            try:
                self._run_epochs()
                return self._run.finish()
            except Diverged:
                pass
            except LinAlgError:  # a Gram matrix that holds NaN has no eigenvalues
                if not self._run.epochs:
                    raise
            self._run.restart()

    def report(self, began: float, peak_memory: int) -> Report:
        """The figures of a finished solve, for a job that `began` at this `perf_counter`."""
        state = self._run.state
        return Report(
            lr=state.lr or None,
            residuals=tuple(state.residuals),
            passes=self._J.passes,
            steps=state.steps,
            seconds=time.perf_counter() - began,
            step_seconds=tuple(self.step_seconds),
            peak_memory=peak_memory,
        )

    def _run_epochs(self) -> None:
        run, state, count = self._run, self._run.state, self._J.count
        self._unread, self.step_seconds = [], []
        self._first = self._previous = state.prior_residual
        self._then = self._now()
        title = run.title if run.epochs else ""
        with Stage(title, count and count * run.epochs, state.steps) as bar:
            while state.epoch < run.epochs and not state.reached(run.tolerance):
                for progress in run.steps(run.epochs - state.epoch if run.tolerance is None else 1):
                    bar.advance(self._record(progress))
                    if self._checkpoint and state.epoch < run.epochs and self._checkpoint.due():
                        self._save(self._checkpoint)
                if state.batch:
                    self._read()
                    state.residuals.append(state.squares / state.count)
                    state.epoch, state.batch, state.squares, state.count = state.epoch + 1, 0, 0, 0
                bar.note = f", residual={state.residuals[-1]:.3g}"
        run.sync()

    def _record(self, progress: Steps | Epochs) -> int:
        """Move the state's position on. Returns the number of steps."""
        state, shard = self._run.state, self._J.shard
        if isinstance(progress, Steps):
            steps = len(progress.bounds) - 1
            state.batch += steps
            summed = Steps(shard.sum_samples(progress.squares), progress.bounds)
            self._unread.append((summed, self._now()))
            if self._J.device.type == "cpu" or len(self._unread) >= _STEPS_UNREAD:
                self._read()
        else:
            residuals, steps = progress.residuals, len(progress.residuals) * progress.steps
            self._time(_reached(self._now()), steps)
            if shard.by_samples:
                sums = torch.tensor(residuals, dtype=torch.float64, device="cpu") * len(shard.rows)
                residuals = (shard.sum_samples(sums) / shard.samples).tolist()
            for residual in residuals:
                self._check(residual, None)
            state.residuals += residuals
            state.epoch += len(residuals)
        state.steps += steps
        return steps

    def _save(self, checkpoint: Checkpoint) -> None:
        self._J.flush_checks()
        self._read()
        self._run.sync()
        checkpoint.save(self._run.state, self._J)
        self._then = self._now()

    def _now(self) -> "float | torch.cuda.Event":
        if self._J.device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._J.device))
        return event

    def _time(self, now: "float | torch.cuda.Event", steps: int) -> None:
        if isinstance(now, float) and isinstance(self._then, float):
            seconds = now - self._then
        else:
            assert not isinstance(now, float) and not isinstance(self._then, float)
            seconds = self._then.elapsed_time(now) / 1000
        self.step_seconds += [seconds / steps] * steps
        self._then = now

    def _read(self) -> None:
        """Bring the latest steps' residuals to the host, add them up, and check them."""
        state, unread, self._unread = self._run.state, self._unread, []
        batch = state.batch - sum(len(steps.bounds) - 1 for steps, _ in unread)
        if not unread:
            return
        _reached(unread[-1][1])  # and so all before it
        totals = iter(torch.cat([steps.squares for steps, _ in unread]).tolist())
        for (_, bounds), now in unread:
            self._time(now, len(bounds) - 1)
            batches = range(batch, batch := batch + len(bounds) - 1)
            for (start, stop), total in zip(pairwise(bounds), totals, strict=False):
                count = (stop - start) * state.shard.samples
                self._check(total / count, batches if state.epoch == 0 else None)
                state.squares, state.count = state.squares + total, state.count + count

    def _check(self, residual: float, new: range | None) -> None:
        """Raise if `residual` shows divergence, or a NaN in the batches `new`, just now seen."""
        if new and not math.isfinite(residual) and self._previous < 1e3 * self._first:
            if self._run.state.lr * self._first < 1e6 or new == range(1):
                where = f"batch {new[0]}" if len(new) == 1 else f"batches {new[0]} to {new[-1]}"
                raise FastlinError(
                    f"The residual became NaN or infinite at {where}, all at once. Look for such "
                    "values in the inputs and labels, or in the model's gradient there; failing "
                    "that, lower the learning rate."
                )
        self._first = self._first or residual
        if not residual <= _RUNAWAY * self._first or not math.isfinite(residual):
            raise Diverged
        self._previous = residual
