"""The speed-ups as a bar chart."""

from collections.abc import Iterator
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from .wording import Record, is_estimate, lacks_compiled, ratio, twin_speed_up


def bars(records: dict[str, Record]) -> Iterator[tuple[str, float, str]]:
    """Each bar's title, speed-up and label. A case with no baseline has none."""

    def label(value: float, baseline: Record) -> str:
        eager_only = ", eager only" * lacks_compiled(baseline)
        return "about " * is_estimate(baseline) + ratio(value) + eager_only

    for record in records.values():
        if record["speed_up"]:
            yield record["title"], record["speed_up"], label(record["speed_up"], record)
        if against := twin_speed_up(record, records):
            value, twin = against
            yield f"{record['title']} against {twin['case']['dtype']}", value, label(value, twin)


def draw(records: dict[str, Record], path: Path) -> None:
    """Bars start at 1x, so a case that is slower than torch.func points left."""
    titles, values, labels = zip(*bars(records), strict=True)
    figure = Figure((9, 0.9 + 0.28 * len(values)), layout="constrained")
    ax, rows = figure.subplots(), range(len(values))
    colours = ["C0" if value >= 1 else "C3" for value in values]
    ax.barh(rows, [value - 1 for value in values], 0.65, left=1, color=colours)
    for row, value, label in zip(rows, values, labels, strict=True):
        ax.annotate(label, (max(value, 1), row), (4, 0), textcoords="offset points", va="center")
    ax.axvline(1, color="black", linewidth=1)
    ax.set_xscale("log")
    ax.set(xlim=(0.8 * min(1, *values), max(2, *values) ** 1.3), ylim=(len(values) - 0.4, -0.6))
    ax.set_xlabel("speed-up over the faster of eager and compiled torch.func")
    ax.set_yticks(rows, titles)
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if max(values) < 50 else (1,)))
    ax.xaxis.set_minor_locator(NullLocator())
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    ax.tick_params(axis="y", length=0)
    ax.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(path, dpi=100, bbox_inches="tight")
