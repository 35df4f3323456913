"""A case's record in words, alike for the terminal, the manual and the chart."""

from collections.abc import Iterator
from typing import Any

from .harness.isolation import OK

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
    """What the cells leave out."""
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
