"""The results as the manual's table, with its notes."""

from collections.abc import Iterable, Iterator
from typing import Any

from .wording import SIDES, Record, floor_cell, notes_on, side_cell, speed_up_cell


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _span(values: list[float]) -> str:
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
        spans = (f"{_span(values)} {unit}" for unit, values in measured.items() if values)
        yield f"The floors use its measured rates: {', '.join(spans)}."


def table(results: dict[str, Any]) -> str:
    records = results["cases"]
    header = ["workload", *SIDES.values(), "speed-up", "floor"]
    lines, notes = [_row(header), "|" + "---|" * len(header)], []
    for record in records.values():
        cells = *(side_cell(record, side) for side in SIDES), speed_up_cell(record, records)
        lines.append(_row([record["title"], *cells, floor_cell(record)]))
        if found := "; ".join(notes_on(record, records)):
            notes.append(f"- {record['title']}: {found}.")
    lines += ["", *_provenance(list(records.values()))]
    if results["small"]:
        lines.append("**A smoke test on tiny models: its times say nothing about real ones.**")
    return "\n".join(lines + ["", *notes] * bool(notes))
