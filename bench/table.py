"""The results as text, for the terminal."""

from collections.abc import Iterator, Sequence
from typing import Any

from .harness.isolation import OK
from .wording import SIDES, duration, floor_cell, notes_on, side_cell, speed_up_cell


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *rest in rows:
        cells = (cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True))
        yield "   ".join([first.ljust(widths[0]), *cells])


def _cases(records: dict[str, Any]) -> Iterator[str]:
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


def _kernels(records: list[dict[str, Any]]) -> Iterator[str]:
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


def render(results: dict[str, Any]) -> str:
    machine = results["environment"]
    where = machine["gpu"] or f"{machine['cpu']}, {machine['threads']} threads"
    lines = [f"{where}, torch {machine['versions']['torch']}"]
    if results["small"]:
        lines.append("A smoke test on tiny models: its times say nothing about real ones.")
    for name, stage in results["stages"].items():
        lines.append(f"{name}: {stage['status']}" + (stage["reason"] and f" ({stage['reason']})"))
    if "kernels" in results["stages"]:
        lines += ["", *_kernels(results["stages"]["kernels"]["values"])]
    return "\n".join([*lines, "", *_cases(results["cases"])])
