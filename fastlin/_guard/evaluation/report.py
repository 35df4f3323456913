"""The report that `Guard.evaluate` returns."""

from __future__ import annotations

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from ..._runtime.errors import FastlinError
from ..._runtime.files import PathLike, replacing
from .drawing import draw
from .figures import Figures
from .page import page
from .tables import aligned, heading, printable, tables

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: The most classes that are printed, and the width of a printed sentence.
_PRINTED, _WIDTH = 10, 100


class Evaluation(Figures):
    """A comparison of a guard with simpler scores, as returned by `Guard.evaluate`.

    You can print, `plot` or `save` an evaluation, or read its figures from the attributes. A figure
    that could not be measured is None or left out, and `notes` says why.

    Figures for each *score* are keyed by the guard's "risk" and "novelty", and by the baselines
    "softmax", "temperature", "kNN" and "Mahalanobis". Figures for each *method* are keyed by
    "guard", "softmax" and "temperature". kNN and Mahalanobis use the normalised features of up to
    20,000 training examples, with the classes that the model predicts.

    Attributes:
        findings: Sentences that say which score is best at each task, and whether a guarantee was
            missed.
        notes: Sentences that say what was left out.
        inputs: The number of test inputs that were measured.
        unit: What `inputs` counts: "inputs", a tagger's "tokens", or an image's "positions".
        levels: The `false_alarms`, `error_rate` and `level` that were asked for.
        accuracy: The share of test inputs that the model gets right.
        mistakes: Each score's AUROC for telling wrong predictions from right ones.
        mean_error: Each score's area under its curve of risk against coverage.
        unfamiliar: For each unfamiliar set, each score's AUROC against all the test inputs.
        leads: The guard's AUROC minus each baseline's AUROC, as a `gap` and the `margin` of its
            paired 95% interval. Under each unfamiliar set's name, the guard's score is the novelty.
            Under the key None, which stands for finding mistakes, it is the risk.
        nll: Each method's mean negative log likelihood, in nats.
        calibration_error: Each method's `metrics.classification_ece`.
        coverage: Each method's share of prediction sets that hold the true class.
        set_size: The mean size of each method's prediction sets.
        false_alarms: The share of test inputs that are flagged as unfamiliar.
        accepted: The share of test inputs that are accepted.
        error_rate: The share of mistakes among the accepted inputs.
        unfamiliar_flagged: The share of each unfamiliar set that is flagged.
        unfamiliar_accepted: The share of each unfamiliar set that is accepted.
        by_class: A named tuple for each class in the test data, with its `name`, `inputs`,
            `accuracy`, `coverage`, `set_size`, `false_alarms` and `accepted`.
        charts: The charts that `plot` draws. Each has a `title`, and `curves` of the form
            `{name: (x, y)}`.
    """

    def plot(self) -> Figure:
        """Draw the `charts` on a new matplotlib figure, and return the figure.

        The extra `plot` installs matplotlib.
        """
        return draw(self.charts)

    def save(self, path: PathLike) -> None:
        """Write the evaluation to `path` as one HTML page.

        The page has no scripts and fetches nothing. Writing it does not need matplotlib.
        """
        if (suffix := Path(path).suffix).lower() not in ("", ".html", ".htm"):
            raise FastlinError(
                f"The report is an HTML page, so its name must end in .html, not {suffix}. For a "
                "picture use report.plot().savefig(path), and for text use str(report)."
            )
        with replacing(path) as partial:
            partial.write_text(page(self), encoding="utf-8")

    def __repr__(self) -> str:
        blocks = [f"Guard evaluation: {heading(self)}", _bullets(self.findings)]
        for table in tables(self):
            rows = table.rows[: _PRINTED + 1] if table.title == "Classes" else table.rows
            lines = [f"{table.title}. {table.caption}", *(f"  {line}" for line in aligned(rows))]
            if more := len(table.rows) - len(rows):
                lines.append(f"  and {more:,} more, in `by_class`")
            blocks.append("\n".join(lines))
        return "\n\n".join(filter(None, [*blocks, _bullets(self.notes)]))


def _bullets(sentences: list[str]) -> str:
    return "\n".join(
        textwrap.fill(printable(sentence), _WIDTH, initial_indent="- ", subsequent_indent="  ")
        for sentence in sentences
    )
