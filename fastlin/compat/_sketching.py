"""The sketched rows of `train(width=...)`: making them, and keeping them for the next call."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._operators import DatasetJacobian
from .._planner import Workload
from .._runtime.log import Job, Log, show_progress
from .._solvers import SketchedRows, choose_width, suggest_width
from ._labels import Labels
from ._train import Settings


class Unsaid(Log):
    """A log for the epochs before the last, which has the same to say."""

    def warn(self, message: str, heading: str = "Warning", **facts: Any) -> None:
        return


class _Kept(NamedTuple):
    #: All that the rows were made from.
    source: list[object]
    rows: SketchedRows
    labels: Labels


class Sketching:
    """What a posterior remembers between calls of `train`. A copy of it remembers nothing."""

    def __init__(self) -> None:
        self._kept: _Kept | None = None
        self._source: list[object] = []
        self._suggested = False

    def __reduce__(self) -> Any:
        return Sketching, ()

    def forget(self) -> None:
        self._kept = None

    def recall(self, source: Callable[[], list[object]], keep: bool) -> Labels | None:
        """Drop any rows that were made from another `source`, or return their labels."""
        if keep or self._kept:
            self._source = source()
        if self._kept and self._kept.source != self._source:
            self.forget()
        return self._kept.labels if self._kept else None

    def rows(
        self,
        J: DatasetJacobian[Labels],
        workload: Workload,
        settings: Settings,
        seed: int,
        verbose: bool,
    ) -> SketchedRows | None:
        """Give `J` its sketched rows, after `recall`. None if the exact descent is the quicker."""
        keep = settings.keep_rows
        if self._kept:
            (rows := self._kept.rows).lend(J)
        elif chosen := choose_width(J, workload, settings.width, settings.effort(J), reused=keep):
            with Job():
                if verbose:
                    show_progress()
                rows = SketchedRows.of(J, workload, chosen, seed)
        else:
            return None
        self._kept = _Kept(self._source, rows, J.likelihood) if keep else None
        return rows

    def suggest(self, J: DatasetJacobian[Labels], workload: Workload, settings: Settings) -> None:
        """Say, once for each posterior, that a width would save minutes of an exact descent."""
        if settings.width is None and not self._suggested:
            suggest_width(J, workload, settings.effort(J), 'train(..., width="auto")')
            self._suggested = "suggested_width" in J.log.choices()
