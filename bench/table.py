"""The results as text."""

from collections.abc import Iterator, Sequence
from typing import Any

from .isolation import OK

_SIDES = {"fastlin": "fastlin", "eager": "torch.func", "compiled": "compiled"}


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *rest in rows:
        cells = (cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True))
        yield "   ".join([first.ljust(widths[0]), *cells])


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def _side(side: dict[str, Any] | None) -> str:
    if side is None:
        return "not run"
    if side["status"] != OK:
        return str(side["status"])
    return f"{_duration(side['seconds'])}, {side['peak_memory'] / 1e9:.2f} GB"


def _cases(records: dict[str, Any]) -> Iterator[str]:
    rows, notes = [["case", "time of", *_SIDES.values(), "speed-up", "error"]], []
    for name, record in records.items():
        sides, verdict = record["sides"], ["", ""]
        if baseline := record["baseline"]:
            verdict = [f"{record['speed_up']:.2f}x", f"{sides[baseline]['agreement']['error']:.0e}"]
        rows.append([name, record["timed"], *(_side(sides.get(s)) for s in _SIDES), *verdict])
        for key, side in sides.items():
            if side["status"] != OK:
                notes.append(f"{name}, {_SIDES[key]}: {side['reason']}")
            elif "forward_passes" in side:
                notes.append(f"{name}: a fit costs {side['forward_passes']:.2f} forward passes")
            elif side.get("chunk", record["case"]["samples"]) < record["case"]["samples"]:
                notes.append(f"{name}, {_SIDES[key]}: {side['chunk']} samples at a time")
    yield from _aligned(rows)
    yield from notes


def _kernels(records: list[dict[str, Any]]) -> Iterator[str]:
    rows, notes = [["kernel", "dtype", "back end", "time", "reference", "GB/s", "of copy"]], []
    for record in records:
        if record["status"] != OK:
            notes.append(f"{record['kernel']} in {record['dtype']}: {record['reason']}")
            continue
        labels = record["kernel"], record["dtype"], record["back_end"]
        times = _duration(record["seconds"]), _duration(record["reference_seconds"])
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
