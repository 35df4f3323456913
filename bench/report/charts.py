"""The manual's charts. matplotlib is imported only to draw, so that the suites run without it."""

from pathlib import Path
from typing import Any

from ..workloads.baseline import RIVALS
from .cells import ratio
from .suite import STEP, speed_up


def speed_bars(records: dict[str, Any]) -> dict[str, dict[str, float]]:
    """For each case's title, a step's speed-up over each rival that was timed."""
    bars = {
        record["title"]: {r: value for r in RIVALS if (value := speed_up(record, STEP, [r]))}
        for record in records.values()
    }
    return {title: values for title, values in bars.items() if values}


def speed(results: dict[str, Any], path: Path) -> None:
    """Bars start at 1x, so a slower case points left."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

    bars = speed_bars(results["cases"])
    figure = Figure((8, 1.2 + 0.45 * len(bars)), layout="constrained")
    ax = figure.subplots()
    for rival, shift in zip(RIVALS, (-0.2, 0.2), strict=True):
        own = {row + shift: v[rival] for row, v in enumerate(bars.values()) if rival in v}
        ax.barh(list(own), [value - 1 for value in own.values()], 0.38, left=1, label=rival)
        for row, value in own.items():
            place = max(value, 1), row
            ax.annotate(ratio(value), place, (4, 0), textcoords="offset points", va="center")
    values = [value for own in bars.values() for value in own.values()]
    ax.axvline(1, color="black", linewidth=1)
    ax.set(xscale="log", xlim=(0.8 * min([1, *values]), max([2, *values]) ** 1.2))
    ax.set_xlabel("a step's speed-up over torch.func, eager or compiled, whichever is faster")
    ax.set_yticks(range(len(bars)), list(bars))
    ax.invert_yaxis()
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    ax.xaxis.set_minor_locator(NullLocator())
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    ax.tick_params(axis="y", length=0)
    ax.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)


def closeness(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    rows, figure = results["methods"], Figure((11, 4.6), layout="constrained")
    axes = figure.subplots(1, 2, sharey=True)
    costs = ("seconds", 1, "seconds to fit and predict"), ("memory_added", 1e6, "memory added, MB")
    for ax, (key, unit, label) in zip(axes, costs, strict=True):
        for family in dict.fromkeys(row["family"] for row in rows):
            own = [row for row in rows if row["family"] == family]
            points = [(row[key] / unit, 100 * (row["factor"] - 1)) for row in own]
            ax.plot(*zip(*points, strict=True), "o-", linewidth=0.8, label=family)
            for place, (row, point) in enumerate(zip(own, points, strict=True)):
                offset = 5, -9 if place == 1 and len(own) > 2 else 3
                ax.annotate(row["setting"], point, offset, textcoords="offset points", fontsize=7.5)
        ax.set(xscale="log", yscale="log", xlabel=label)
        ax.margins(0.25, 0.1)
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
        ax.xaxis.set_minor_formatter(NullFormatter())
        ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}%"))
        ax.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("typical gap to the exact variance (lower is closer)")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    figure.savefig(path, dpi=100)
