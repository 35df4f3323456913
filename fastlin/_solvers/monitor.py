"""Watching a descent: residuals, timing, the progress bar, divergence and checkpoints."""

import math
import time
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .._errors import FastlinError
from .._jacobian import Problem
from .run import Run

T = TypeVar("T")

#: Seconds before a progress bar appears, so that short work shows none.
_BAR_DELAY = 2.0
#: Steps between looks at the residual on an accelerator, which has to stop for each look.
_STEPS_UNSEEN = 64
#: Growth of the residual, beyond the first that was not zero, that no stable descent comes near.
_RUNAWAY = 1e12


class Diverged(Exception):
    """The residual has grown."""


class Checkpoint(Protocol):
    def due(self) -> bool: ...

    def save(self, run: Run) -> None: ...

    def restore(self, offsets: Tensor, solver: str, problem: Problem) -> Run | None:
        """The saved run, if there is one, with its offsets written into `offsets`."""


def watched(items: Iterable[T], total: int | None, title: str, shown: bool) -> Iterable[T]:
    once = iter(items)  # tqdm asks for an iterator twice, which would begin a second pass
    return tqdm(once, title, total, leave=False, unit="batch", delay=_BAR_DELAY) if shown else once


class Monitor:
    def __init__(
        self, device: torch.device, shown: bool, checkpoint: Checkpoint | None = None
    ) -> None:
        self.device, self.shown, self.checkpoint = device, shown, checkpoint
        #: Seconds for each step. Steps taken together share their time equally.
        self.step_seconds: list[float] = []
        self._unseen: list[tuple[Tensor, Sequence[int], float | torch.cuda.Event]] = []
        self._bar: tqdm[Any] | None = None

    def batches(self, items: Iterable[T], total: int | None, title: str) -> Iterable[T]:
        return watched(items, total, title, self.shown)

    def _now(self) -> "float | torch.cuda.Event":
        if self.device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def begin(self, run: Run, total_steps: int | None) -> None:
        self.close()
        self.run, self._unseen, self.step_seconds = run, [], []
        self._first = self._previous = run.start[0] + run.scales[1] ** 2
        if self.shown:
            self._bar = tqdm(
                None,
                "sampling",
                total_steps,
                False,
                initial=run.steps,
                unit="step",
                delay=_BAR_DELAY,
            )
        self._then = self._now()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def stepped(self, squares: Tensor, bounds: Sequence[int]) -> None:
        """Steps were taken on rows `bounds`; `squares` has each one's sum of squared residuals."""
        self._unseen.append((self.run.shard.sum_samples(squares), bounds, self._now()))
        self._count(len(bounds) - 1)
        self.run.batch += len(bounds) - 1
        if self.device.type == "cpu" or len(self._unseen) >= _STEPS_UNSEEN:
            self._look()

    def _count(self, steps: int) -> None:
        self.run.steps += steps
        if self._bar is not None:
            self._bar.update(steps)

    def _time(self, now: "float | torch.cuda.Event", steps: int) -> None:
        if isinstance(now, float) and isinstance(self._then, float):
            seconds = now - self._then
        else:
            assert not isinstance(now, float) and not isinstance(self._then, float)
            now.synchronize()
            seconds = self._then.elapsed_time(now) / 1000
        self.step_seconds += [seconds / steps] * steps
        self._then = now

    def _look(self) -> None:
        run, unseen, self._unseen = self.run, self._unseen, []
        batch = run.batch - sum(len(bounds) - 1 for _, bounds, _ in unseen)
        for squares, bounds, now in unseen:
            self._time(now, len(bounds) - 1)
            new = range(batch, batch + len(bounds) - 1) if run.epoch == 0 else None
            for total, (start, stop) in zip(squares.tolist(), pairwise(bounds), strict=True):
                count = (stop - start) * run.samples
                self._judge(total / count, new)
                run.squares, run.count, batch = run.squares + total, run.count + count, batch + 1

    def _judge(self, residual: float, new: range | None) -> None:
        """`new` are the batches stepped on together, if this is the first time they are seen."""
        if new and not math.isfinite(residual) and self._previous < 1e3 * self._first:
            if self.run.lr * self._first < 1e6 or new == range(1):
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

    def end_epoch(self) -> None:
        self._look()
        run = self.run
        run.residuals.append(run.squares / run.count)
        run.epoch, run.batch, run.squares, run.count = run.epoch + 1, 0, 0.0, 0
        if self._bar is not None:
            self._bar.set_postfix(residual=f"{run.residuals[-1]:.3g}", refresh=False)

    def ran_epochs(self, residuals: list[float], steps_each: int) -> None:
        """Whole epochs went by at once, with these mean square residuals."""
        self._time(self._now(), len(residuals) * steps_each)
        if (run := self.run).shard.by_samples:
            sums = torch.tensor(residuals, dtype=torch.float64, device="cpu") * len(run.offsets)
            residuals = (run.shard.sum_samples(sums) / run.samples).tolist()
        for residual in residuals:
            self._judge(residual, None)
        self.run.residuals += residuals
        self.run.epoch += len(residuals)
        self._count(len(residuals) * steps_each)

    def save_due(self) -> bool:
        return self.checkpoint is not None and self.checkpoint.due()

    def save_if_due(self, problem: Problem) -> None:
        """Between two batches of a pass."""
        if self.save_due():
            problem.linearizer.settle()
            self.save()

    def save(self) -> None:
        """Write a checkpoint. The run's tensors must be up to date."""
        assert self.checkpoint is not None
        self._look()
        self.checkpoint.save(self.run)
        self._then = self._now()
