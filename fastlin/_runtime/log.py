"""What a job tells its user: the text of `explain()`, warnings and progress bars."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from time import monotonic
from typing import Any, TypeVar

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .errors import warn

T = TypeVar("T")
#: The values that were recorded under each name, in order and without repeats. It is valid JSON.
Choices = dict[str, list[Any]]

#: Seconds before a progress bar appears, so that short work shows none.
_BAR_DELAY = 2.0
#: The time between its updates, and the least over which a pace is trusted, as a share of that.
_MOMENT = 0.1
_BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {unit}"
#: From this side on, a decomposition may take seconds.
_LARGE_MATRIX = 1500


class Log:
    """Remarks under headings, each kept once, and the facts behind them. It decides nothing."""

    def __init__(self) -> None:
        self.remarks: dict[tuple[str, str], dict[str, Any]] = {}
        #: (back end, kernel) for each kernel that has run.
        self.kernels: set[tuple[str, str]] = set()

    def add(self, heading: str, remark: str, **facts: Any) -> None:
        self.remarks[heading, remark] = facts

    def warn(self, message: str, heading: str = "Warning", **facts: Any) -> None:
        """Add `message`, and issue it as a warning if it is new."""
        if (heading, message) not in self.remarks:
            self.add(heading, message, warning=message, **facts)
            warn(message)

    def choices(self) -> Choices:
        """Gather the facts by name, and the kernels by back end. A list counts as its items."""
        found: dict[str, dict[Any, None]] = {}
        facts = [fact for each in self.remarks.copy().values() for fact in each.items()]
        for name, value in facts + sorted(self.kernels.copy()):
            values = value if isinstance(value, list) else [value]
            found.setdefault(name, {}).update(dict.fromkeys(values))
        return {name: list(values) for name, values in found.items()}

    def text(self, missing: dict[str, str]) -> str:
        """The remarks, then the kernels that ran and the back ends that are `missing`."""
        sections: dict[str, list[str]] = {}
        for heading, remark in self.remarks.copy():  # another thread may be adding to them
            sections.setdefault(heading, []).append(remark)
        ran: dict[str, list[str]] = {}
        for back_end, kernel in sorted(self.kernels.copy()):
            ran.setdefault(back_end, []).append(kernel)
        sections["Kernels"] = [f"{name}: {', '.join(kernels)}" for name, kernels in ran.items()]
        sections["Kernels"] += [f"{name} is unavailable: {why}" for name, why in missing.items()]
        return "\n".join(
            f"{heading if index == 0 else '':<12}{remark}"
            for heading, remarks in sections.items()
            for index, remark in enumerate(remarks)
        )


def listed(names: Sequence[str]) -> str:
    """`names` joined by commas, with the middle of a long list left out."""
    return ", ".join(names if len(names) <= 4 else [*names[:2], "...", names[-1]])


def progress_bar(
    items: Iterable[Any] | None, total: int | None, title: str, unit: str, **options: Any
) -> "tqdm[Any]":
    """A bar that appears only if the work lasts, and is then cleared. `options` go to tqdm."""
    return tqdm(items, title, total, leave=False, unit=unit, delay=_BAR_DELAY, **options)


class Stage:
    """A loop of `total` items in a job. One without a `title` is part of its caller's item."""

    def __init__(self, title: str, total: int | None, done: int = 0) -> None:
        self.title, self.total, self.done, self.note = title, total, done, ""
        self.job = _job.get() or Job()
        self.began = self.item_began = monotonic()
        #: Seconds for an item, if known; and the time and the count at which the first one ended.
        self.pace, self.warm = 0.0, (math.inf, done)

    def __enter__(self) -> "Stage":
        self.job.stages.append(self)
        self.job.draw(self.began)
        return self

    def __exit__(self, *error: object) -> None:
        self.job.stages.remove(self)

    def advance(self, count: int = 1) -> None:
        """Count `count` more items. The first sets the pace only until there is a second."""
        now, (since, before) = monotonic(), self.warm
        self.done, self.item_began = self.done + count, now
        self.pace = (now - (self.began if since > now else since)) / max(1, self.done - before)
        self.warm = (now, self.done) if since > now else self.warm
        self.job.draw(now)


class Job:
    """One call's progress bar, which shows its innermost stage that has a title.

    The bar appears once the job has taken `_BAR_DELAY` seconds, or is seen to need that many.
    """

    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self.shown, self._began = False, monotonic()
        self._due = self._began + _BAR_DELAY * _MOMENT
        self._bar: tqdm[Any] | None = None

    def __enter__(self) -> None:
        self._token = _job.set(self)

    def __exit__(self, *error: object) -> None:
        _job.reset(self._token)
        self.shown = False
        if self._bar is not None:
            self._bar.close()

    def draw(self, now: float, ahead: float = 0.0) -> None:
        """Bring the bar up to date, before a step that is expected to take `ahead` seconds."""
        if not self.shown or (now < self._due and not ahead):
            return
        self._due, share, left, sure = now + _BAR_DELAY * _MOMENT, 0.0, ahead, ahead
        for stage in reversed(self.stages):
            total, spent = max(stage.total or 0, stage.done, 1), now - stage.item_began
            rest = max(0, total - stage.done - 1)
            left = max(left, stage.pace - spent) if stage.done < total else 0.0
            left += rest * (stage.pace or spent + left)
            sure += rest * stage.pace * (stage.item_began - stage.warm[0] > _BAR_DELAY * _MOMENT)
            share = min(1, (stage.done + share) / total)
            if stage.title:
                break
        if self._bar is None and now - self._began + sure < _BAR_DELAY:
            return
        known = stage.total is not None
        times = tqdm.format_interval(now - stage.began)
        times += f"<{tqdm.format_interval(math.ceil(left))}" if known and left else ""
        count = f"{stage.done}/{stage.total or '?'} " * (stage.total != 1)
        shown: dict[str, Any] = {"desc": stage.title, "unit": f"{count}[{times}{stage.note}]"}
        if self._bar is None:
            self._bar = tqdm(
                total=1, initial=share * known, leave=False, bar_format=_BAR_FORMAT, **shown
            )
        else:
            vars(self._bar).update(shown, n=share * known)
            self._bar.refresh()


_job: ContextVar[Job | None] = ContextVar("job", default=None)


def show_progress() -> None:
    """Let the present `Job` show its bar."""
    if (job := _job.get()) and not job.shown:
        job.stages.insert(0, Stage("working", 1))
        job.shown = True


def with_progress(items: Iterable[T], total: int | None, title: str = "") -> Iterable[T]:
    """`items`, counted on the present job's bar if it has one, as a `Stage`."""

    def counting() -> Iterator[T]:
        with Stage(title, total) as stage:
            for item in items:
                yield item
                del item  # it may hold a whole forward pass
                stage.advance()

    return counting() if (job := _job.get()) and job.shown else items


def counted(items: Sequence[T], *, quick: bool = False) -> Iterable[T]:
    """The `items` of an inner loop, counted toward the bar; if `quick`, only in a long batch."""
    if len(items) < 2 or not ((job := _job.get()) and job.shown):
        return items
    if quick:
        batch = next(stage for stage in reversed(job.stages) if stage.title)
        if monotonic() - batch.item_began < _BAR_DELAY * _MOMENT:
            return items
    return with_progress(items, len(items))


def eigh(gram: Tensor) -> tuple[Tensor, Tensor]:
    """`torch.linalg.eigh`. A large one's time is first forecast for the bar, from a corner's."""
    with Stage("decomposing", 1) as stage:
        if stage.job.shown and gram.is_cpu and len(gram) >= _LARGE_MATRIX:
            torch.linalg.eigh(gram[: len(gram) // 6, : len(gram) // 6])
            stage.job.draw(now := monotonic(), (now - stage.began) * 6**3)
        values, vectors = torch.linalg.eigh(gram)
    return values, vectors
