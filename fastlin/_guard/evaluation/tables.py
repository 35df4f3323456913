"""An evaluation's figures as tables of text, for the terminal and the page alike."""

import unicodedata
from typing import NamedTuple

from .figures import OWN, ClassFigures, Figures

#: The most characters of a name in a printed table.
_LONGEST = 40


class Table(NamedTuple):
    title: str
    caption: str
    #: The first is the header, and each starts with its name.
    rows: list[list[str]]
    #: The (row, column) of each cell that is the best of its row.
    best: frozenset[tuple[int, int]] = frozenset()


def heading(figures: Figures) -> str:
    accuracy = "" if figures.accuracy is None else f", accuracy {figures.accuracy:.1%}"
    return f"{figures.inputs:,} test {figures.unit}{accuracy}"


def tables(figures: Figures) -> list[Table]:
    made = _decisions, _ranking, _unfamiliar, _probabilities, _classes
    return [table for make in made if len((table := make(figures)).rows) > 1]


def printable(name: str) -> str:
    """`name`, with an escape for each character that would break a line or a file."""
    return "".join(
        ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp") else c for c in name
    )


def aligned(rows: list[list[str]]) -> list[str]:
    """The lines of a table, for a terminal."""
    rows = [[printable(cell) for cell in row] for row in rows]
    rows = [[c if len(c) <= _LONGEST else f"{c[: _LONGEST - 3]}..." for c in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    lines = []
    for name, *cells in rows:
        right = (" " * (w - _width(cell)) + cell for cell, w in zip(cells, widths[1:], strict=True))
        lines.append("  ".join((name + " " * (widths[0] - _width(name)), *right)))
    return lines


def _width(text: str) -> int:
    """The columns that `text` takes in a terminal."""
    visible = (c for c in text if unicodedata.category(c) not in ("Mn", "Me", "Cf"))
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in visible)


def _cell(value: float | None, style: str = ".1%") -> str:
    return "-" if value is None else format(value, style)


def _decisions(figures: Figures) -> Table:
    alarms, errors, level = (f"{100 * share:g}%" for share in figures.levels)
    rows = [
        ("false alarms", f"at most {alarms}", figures.false_alarms),
        ("mistakes among the accepted", f"at most {errors}", figures.error_rate),
        (f"{figures.unit} accepted", "", figures.accepted),
        ("sets with the true class", f"at least {level}", figures.coverage.get("guard")),
    ]
    found = [[name, asked, _cell(share)] for name, asked, share in rows if share is not None]
    caption = "On the test data. A miss is within chance, unless it is named above."
    return Table("Decisions", caption, [["", "asked for", "achieved"], *found])


def _ranking(figures: Figures) -> Table:
    tasks = [("mistakes", figures.mistakes)] if figures.mistakes else []
    tasks += figures.unfamiliar.items()
    scores = list(tasks[0][1]) if tasks else []
    rows = [[name, *(f"{aurocs[score]:.3f}" for score in scores)] for name, aurocs in tasks]
    best = frozenset(
        (r, c)
        for r, row in enumerate(rows, 1)
        for c, x in enumerate(row)
        if c and x == max(row[1:])
    )
    own = " and ".join(score for score in scores if score in OWN)
    caption = f"1 is perfect and 0.5 is chance. After the guard's {own} come the free scores."
    return Table("AUROC", caption, [["finding", *scores], *rows], best)


def _unfamiliar(figures: Figures) -> Table:
    columns = {"flagged": figures.unfamiliar_flagged, "accepted": figures.unfamiliar_accepted}
    columns = {title: shares for title, shares in columns.items() if shares}
    rows = [[name, *(_cell(c[name]) for c in columns.values())] for name in figures.unfamiliar]
    caption = "The same decisions on the unfamiliar sets, where nothing is guaranteed."
    return Table("Unfamiliar sets", caption, [["set", *columns], *rows] if columns else [])


def _probabilities(figures: Figures) -> Table:
    rows = [
        [
            name,
            f"{nll:.3f}",
            f"{figures.calibration_error[name]:.3f}",
            _cell(figures.coverage.get(name)),
            _cell(figures.set_size.get(name), ".2f"),
        ]
        for name, nll in figures.nll.items()
    ]
    level = f"{100 * figures.levels.level:g}%"
    caption = f"A free set has the likeliest classes up to {level}, and no guarantee."
    header = ["", "NLL", "calibration error", "coverage", "set size"]
    return Table("Probabilities and sets", caption, [header, *rows])


def _classes(figures: Figures) -> Table:
    def surplus(c: ClassFigures) -> float:
        """Weighted so that the many classes of one or two inputs do not come first."""
        share = c.accuracy if c.coverage is None else c.coverage
        return (share - figures.levels.level) * c.inputs**0.5

    ordered = sorted(figures.by_class, key=surplus)
    rows = [
        [
            c.name,
            f"{c.inputs:,}",
            *map(_cell, (c.accuracy, c.coverage)),
            _cell(c.set_size, ".2f"),
            *map(_cell, (c.false_alarms, c.accepted)),
        ]
        for c in ordered
    ]
    header = ["class", figures.unit, "accuracy", "coverage", "set size", "flagged", "accepted"]
    return Table(
        "Classes", "By true class, from the one that is most clearly left behind.", [header, *rows]
    )
