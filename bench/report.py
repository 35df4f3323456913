"""Results as a terminal table, a Markdown table and a bar chart.

`python -m bench report` writes the last two into the manual.
"""

import argparse
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .harness.environment import CHECKOUT, RESULTS
from .harness.isolation import OK
from .harness.results import read

CPU_RESULTS, DOCS = RESULTS / "cpu.json", CHECKOUT / "docs"
START, END = "<!-- table -->", "<!-- /table -->"

Record = dict[str, Any]
SIDES = {"fastlin": "fastlin", "eager": "eager torch.func", "compiled": "compiled"}


def _rounded(value: float) -> str:
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{_rounded(seconds)} s"
    return f"{_rounded(seconds * 1e3)} ms" if seconds >= 1e-4 else f"{seconds * 1e3:.2g} ms"


def ratio(value: float) -> str:
    return f"{_rounded(value)}x"


def is_estimate(record: Record) -> bool:
    return "estimate" in record["sides"].get(record["baseline"], {})


def lacks_compiled(record: Record) -> bool:
    return record["sides"].get("compiled", {}).get("status") != OK


def twin_speed_up(record: Record, records: dict[str, Record]) -> tuple[float, Record] | None:
    """The speed-up over torch.func in the twin case's dtype, and that case's record."""
    twin, ours = records.get(record["case"]["twin"]), record["sides"]["fastlin"]
    if not twin or not twin["baseline"] or ours["status"] != OK:
        return None
    if twin["environment"]["cpu"] != record["environment"]["cpu"]:
        return None
    return twin["sides"][twin["baseline"]]["seconds"] / ours["seconds"], twin


def side_cell(record: Record, name: str) -> str:
    if (side := record["sides"].get(name)) is None:
        return "none" if record["case"]["kind"] == "projection" else "not run"
    if side["status"] != OK:
        return str(side["status"])
    about = "about " * ("estimate" in side)
    return f"{about}{duration(side['seconds'])}, {_rounded(side['peak_memory'] / 1e9)} GB"


def speed_up_cell(record: Record, records: dict[str, Record]) -> str:
    parts = (
        ["about " * is_estimate(record) + ratio(record["speed_up"])] if record["speed_up"] else []
    )
    if against := twin_speed_up(record, records):
        parts.append(f"{ratio(against[0])} against {against[1]['case']['dtype']}")
    return "; ".join(parts)


def floor_cell(record: Record) -> str:
    return duration(record["floor"]["seconds"]) if record["floor"] else ""


def notes_on(record: Record, records: dict[str, Record]) -> Iterator[str]:
    """Yields the notes that go under a table for one case: failures, estimates and the like."""
    case, sides = record["case"], record["sides"]
    for key, side in sides.items():
        label = SIDES.get(key, key)
        if side["status"] != OK:
            yield f"{label}, {side['status']}: {side['reason']}"
        elif side.get("chunk", case["samples"]) < case["samples"]:
            yield f"{label} takes {side['chunk']} of the samples at a time"
    ours = sides["fastlin"]
    if "forward_passes" in ours:
        yield f"a fit costs {ours['forward_passes']:.2f} forward passes over the data"
    if "memory_added" in ours:
        verdict = "within" if ours["memory_added"] <= case["memory"] else "over"
        yield (
            f"the fit adds {ours['memory_added'] / 1e6:,.0f} MB to the process at its peak, "
            f"{verdict} its budget of {case['memory'] / 1e6:,.0f} MB"
        )
    if is_estimate(record):
        estimate = sides[record["baseline"]]["estimate"]
        yield (
            f"torch.func's time is estimated from {estimate['timed_steps']} of its "
            f"{estimate['steps']:,} steps, and the whole fit is checked on one sample"
        )
    if sides.get("reference", {}).get("status") == OK:
        yield "torch.func has no such solver, so the samples are checked against plain autograd"
    against = twin_speed_up(record, records)
    if against and against[1]["environment"] != record["environment"]:
        yield f"the {against[1]['case']['dtype']} baseline is from another run"


# The terminal


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *rest in rows:
        cells = (cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True))
        yield "   ".join([first.ljust(widths[0]), *cells])


def _case_lines(records: dict[str, Any]) -> Iterator[str]:
    rows = [["case", "time of", *SIDES.values(), "speed-up", "floor", "error"]]
    for name, record in records.items():
        sides = record["sides"]
        checker = sides.get(record["baseline"] or "reference", {})
        error = f"{checker['agreement']['error']:.0e}" if checker.get("status") == OK else ""
        cells = *(side_cell(record, side) for side in SIDES), speed_up_cell(record, records)
        rows.append([name, record["timed"], *cells, floor_cell(record), error])
    yield from _aligned(rows)
    for name, record in records.items():
        yield from (f"{name}: {note}" for note in notes_on(record, records))


def _kernel_lines(records: list[dict[str, Any]]) -> Iterator[str]:
    rows, notes = [["kernel", "dtype", "back end", "time", "reference", "GB/s", "of copy"]], []
    for record in records:
        if record["status"] != OK:
            notes.append(f"{record['kernel']} in {record['dtype']}: {record['reason']}")
            continue
        labels = record["kernel"], record["dtype"], record["back_end"]
        times = duration(record["seconds"]), duration(record["reference_seconds"])
        rate = f"{record['bytes'] / record['seconds'] / 1e9:.1f}"
        rows.append([*labels, *times, rate, f"{record['share_of_copy']:.0%}"])
    yield from _aligned(rows)
    yield from notes


def terminal_table(results: dict[str, Any]) -> str:
    machine = results["environment"]
    where = machine["gpu"] or f"{machine['cpu']}, {machine['threads']} threads"
    lines = [f"{where}, torch {machine['versions']['torch']}"]
    if results["small"]:
        lines.append("A smoke test on tiny models: its times say nothing about real ones.")
    for name, stage in results["stages"].items():
        lines.append(f"{name}: {stage['status']}" + (stage["reason"] and f" ({stage['reason']})"))
    if "kernels" in results["stages"]:
        lines += ["", *_kernel_lines(results["stages"]["kernels"]["values"])]
    return "\n".join([*lines, "", *_case_lines(results["cases"])])


# Markdown


def _markdown_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _giga_range(values: list[float]) -> str:
    least, most = f"{min(values) / 1e9:,.0f}", f"{max(values) / 1e9:,.0f}"
    return least if least == most else f"{least} to {most}"


def _provenance(records: list[Record]) -> Iterator[str]:
    machines = dict.fromkeys(
        (m["gpu"] or f"{m['cpu']}, {m['threads']} threads") + f", torch {m['versions']['torch']}"
        for m in (record["environment"] for record in records)
    )
    yield f"Measured on {'; '.join(machines)}."
    rates = [record["floor"]["rates"] for record in records if record["floor"]]
    units = {
        "float32": "GFLOP/s in float32",
        "bfloat16": "GFLOP/s in bfloat16",
        "bandwidth": "GB/s in place",
    }
    measured = {unit: [r[key] for r in rates if r[key]] for key, unit in units.items()}
    if rates:
        spans = (f"{_giga_range(values)} {unit}" for unit, values in measured.items() if values)
        yield f"The floors use its measured rates: {', '.join(spans)}."


def markdown_table(results: dict[str, Any]) -> str:
    records = results["cases"]
    header = ["workload", *SIDES.values(), "speed-up", "floor"]
    lines, notes = [_markdown_row(header), "|" + "---|" * len(header)], []
    for record in records.values():
        cells = *(side_cell(record, side) for side in SIDES), speed_up_cell(record, records)
        lines.append(_markdown_row([record["title"], *cells, floor_cell(record)]))
        if found := "; ".join(notes_on(record, records)):
            notes.append(f"- {record['title']}: {found}.")
    lines += ["", *_provenance(list(records.values()))]
    if results["small"]:
        lines.append("**A smoke test on tiny models: its times say nothing about real ones.**")
    return "\n".join(lines + ["", *notes] * bool(notes))


# The chart


def chart_bars(records: dict[str, Record]) -> Iterator[tuple[str, float, str]]:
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


def draw_chart(records: dict[str, Record], path: Path) -> None:
    """Saves a bar chart of the speed-ups. Bars start at 1x, so a slower case points left."""
    # Imported here, so that the suites run without matplotlib.
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

    titles, values, labels = zip(*chart_bars(records), strict=True)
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


# The command


def with_table(page: str, table: str) -> str:
    """`page` with `table` in place of what lies between the markers."""
    if (page.count(START), page.count(END)) != (1, 1) or page.index(START) > page.index(END):
        raise ValueError(f"benchmarks.md needs one {START} and, after it, one {END}")
    return f"{page[: page.index(START)]}{START}\n\n{table}\n\n{page[page.index(END) :]}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m bench report",
        description="Write the results' table into benchmarks.md, and their chart as speed.png.",
    )
    add = parser.add_argument
    add("json", nargs="?", type=Path, default=CPU_RESULTS, help="default: bench/results/cpu.json")
    add("--docs", type=Path, default=DOCS, help="the folder with benchmarks.md; default: docs")
    options = parser.parse_args(argv)
    page, picture = options.docs / "benchmarks.md", options.docs / "speed.png"
    try:
        found = read(options.json)
        text = with_table(page.read_text(), markdown_table(found))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not any(chart_bars(found["cases"])):
        parser.error(f"no case in {options.json} has a speed-up to draw")
    draw_chart(found["cases"], picture)
    page.write_text(text)
    print(f"written to {page} and {picture}")
