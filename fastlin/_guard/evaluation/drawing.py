"""An evaluation's charts, in matplotlib."""

from __future__ import annotations

import math
import textwrap
from typing import TYPE_CHECKING

from ..._runtime.errors import needs
from .figures import Chart
from .page import MARKED, STYLES
from .tables import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS = 3


def draw(charts: list[Chart]) -> Figure:
    with needs("plot", "matplotlib"):
        from matplotlib import pyplot
    columns = 2 if len(charts) == 4 else min(len(charts), _COLUMNS)
    rows = math.ceil(len(charts) / columns)
    figure = pyplot.figure(figsize=(4 * columns, 3.7 * rows), layout="constrained")
    for place, chart in enumerate(charts, 1):
        ax = figure.add_subplot(rows, columns, place)
        for at, (name, (x, y)) in enumerate(chart.curves.items()):
            colour, dashes = STYLES[name]
            marker = "." if len(x) <= MARKED else None
            ax.plot(x, y, color=colour, dashes=dashes, marker=marker, label=name, zorder=9 - at)
        if chart.diagonal:
            ax.axline((0, 0), slope=1, color="grey", linewidth=0.5)
        title = textwrap.fill(printable(chart.title), 36, max_lines=2, placeholder="...")
        fonts = _fonts_for(title)
        ax.set_title(title, loc="left", parse_math=False, usetex=False, fontfamily=fonts)
        ax.set(xlabel=chart.across, ylabel=chart.up)
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
        ax.spines[["top", "right"]].set_visible(False)
        below = 0.5, -0.2
        ax.legend(loc="upper center", bbox_to_anchor=below, ncols=3, frameon=False, fontsize=8)
    return figure


def _fonts_for(text: str) -> list[str]:
    """The usual font families, and then any installed ones that have characters that they lack."""
    from matplotlib import font_manager, rcParams

    def lacking(characters: set[str], path: str) -> set[str]:
        font = font_manager.get_font(path)
        return {c for c in characters if not font.get_char_index(ord(c))}

    families = list(rcParams["font.family"])
    missing = lacking(set(text) - {"\n"}, font_manager.findfont(font_manager.FontProperties()))
    for entry in font_manager.fontManager.ttflist:
        if not missing:
            break
        if entry.name.startswith("Last Resort"):  # it has a placeholder for every character
            continue
        try:
            left = lacking(missing, entry.fname)
        except (OSError, RuntimeError):  # matplotlib lists fonts that have gone, or are bitmaps
            continue
        families += [entry.name] * (left != missing)
        missing = left
    return families
