"""What a job tells its user: the text of `explain()`, warnings and progress bars."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from tqdm.auto import tqdm

from .errors import warn

T = TypeVar("T")

#: Seconds before a progress bar appears, so that short work shows none.
_BAR_DELAY = 2.0


class Log:
    """Remarks under headings, each kept once. Nothing is ever decided from it."""

    def __init__(self) -> None:
        self._remarks: dict[tuple[str, str], None] = {}
        #: (back end, kernel) for each kernel that has run.
        self.kernels: set[tuple[str, str]] = set()

    def add(self, heading: str, remark: str) -> None:
        self._remarks[heading, remark] = None

    def warn(self, message: str, heading: str = "Warning") -> None:
        """Add `message`, and issue it as a warning if it is new."""
        if (heading, message) not in self._remarks:
            self.add(heading, message)
            warn(message)

    def text(self, missing: dict[str, str]) -> str:
        """The remarks, then the kernels that ran and the back ends that are `missing`."""
        sections: dict[str, list[str]] = {}
        for heading, remark in self._remarks.copy():  # another thread may be adding to them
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


def with_progress(items: Iterable[T], total: int | None, title: str, shown: bool) -> Iterable[T]:
    """`items`, counted as batches on a progress bar if it is to be `shown`."""
    once = iter(items)  # tqdm asks for an iterator twice, which would begin a second pass
    return progress_bar(once, total, title, "batch") if shown else once
