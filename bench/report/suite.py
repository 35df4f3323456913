"""A suite's results as tables of steps and of whole jobs, for the manual and for the terminal."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from ..harness.comparison import COMPILED, SIDES
from ..harness.isolation import OK
from ..workloads.baseline import RIVALS
from ..workloads.defaults import describe
from ..workloads.guarding import describe_guard
from .cells import Rows, aligned, duration, markdown, ratio, rounded

Record = dict[str, Any]
STEP, JOB = "step_seconds", "job_seconds"
#: The paper's GPT-2 job: ten epochs over 25,000 reviews in fours, then as many test reviews.
_PAPER_BATCHES = 6250
_PAPER_STEPS = 10 * _PAPER_BATCHES

#: The shortcuts by which fastlin reaches the rivals' samples by another algorithm.
_ALGORITHMS = {
    "closed form": "fastlin takes all epochs at once, from one Gram matrix",
    "one block": "fastlin takes all epochs at once, from one Gram matrix",
    "blocks": "fastlin takes several steps in each sweep of the samples",
    "span": "fastlin iterates fewer rows that span the samples",
    "shared passes": "fastlin runs several batches in one pass",
}


def figure(record: Record, side: str, key: str) -> Any:
    return record["sides"].get(side, {}).get(key)


def fastest(record: Record, key: str, rivals: Iterable[str] = RIVALS) -> str | None:
    """The side of `rivals`, eager or compiled, with the least time under `key`."""
    timed = [s for s in SIDES if s.partition("-")[0] in rivals and figure(record, s, key)]
    return min(timed, key=lambda side: figure(record, side, key), default=None)


def speed_up(record: Record, key: str, rivals: Iterable[str] = RIVALS) -> float | None:
    ours, side = figure(record, "fastlin", key), fastest(record, key, rivals)
    return figure(record, side, key) / ours if ours and side else None


def beaten_floors(records: dict[str, Record]) -> Iterator[str]:
    for name, record in records.items():
        for side in record["sides"] if record["floor"] else ():
            floor, step = record["floor"]["seconds"], figure(record, side, STEP)
            if step and step < floor:
                yield f"{name}: {side}'s {duration(step)} beats the floor of {duration(floor)}"


def _number(value: float | None, unit: float = 1) -> str:
    return "-" if value is None else rounded(value / unit)


def _speed_up_cell(record: Record, key: str) -> str:
    if (value := speed_up(record, key)) is None:
        return "-"
    estimated = key == JOB and figure(record, fastest(record, key) or "", "extrapolated")
    return "~" * estimated + ratio(value)


def _step_rows(records: dict[str, Record]) -> Rows:
    sides = "fastlin", "usual", "usual-compiled", "expert", "expert-compiled"
    names = (side.replace("-", ", ") for side in sides)
    rows = [["step, ms", *names, "speed-up", "floor"]]
    for name, record in records.items():
        if record["case"]["kind"] != "fit":
            sound = record["floor"] and not any(beaten_floors({name: record}))
            floor = _number(record["floor"]["seconds"] if sound else None, 1e-3)
            times = (_number(figure(record, side, STEP), 1e-3) for side in sides)
            rows.append([record["title"], *times, _speed_up_cell(record, STEP), floor])
    return rows


def _job_rows(records: dict[str, Record]) -> Rows:
    rows = [["job, seconds", "steps", "fastlin", *RIVALS, "speed-up"]]
    for record in records.values():
        steps = record["case"]["count"] * record["case"]["epochs"]
        sides = ["fastlin", *(fastest(record, JOB, [rival]) or rival for rival in RIVALS)]
        times = (
            "~" * bool(figure(record, side, "extrapolated"))
            + _number(figure(record, side, JOB))
            + "†" * (side in COMPILED)
            for side in sides
        )
        rows.append([record["title"], f"{steps:,}", *times, _speed_up_cell(record, JOB)])
    return rows


def _overhead_rows(records: dict[str, Record]) -> Rows:
    compiling = (f"compiling the {rival}, s" for rival in RIVALS)
    rows = [["job", "fastlin's set-up, in steps", *compiling, "fastlin's GB", "rival's GB"]]
    for record in records.values():
        steps = figure(record, "fastlin", "steps_outside")
        outside = _number(steps and max(0, steps))  # noise can take a small one below zero
        waits = (_number(figure(record, side, "start_up_seconds")) for side in COMPILED)
        best = "fastlin", fastest(record, JOB) or ""
        memory = (_number(figure(record, side, "peak_memory"), 1e9) for side in best)
        rows.append([record["title"], outside, *waits, *memory])
    return rows


def _remarks(record: Record) -> Iterator[str]:
    shortcuts = figure(record, "fastlin", "shortcuts") or ()
    yield from (text for name, text in _ALGORITHMS.items() if name in shortcuts)
    for name, side in record["sides"].items():
        rival = name.partition("-")[0]
        if side["status"] != OK:
            if record["sides"].get(rival, {}).get("reason") == side["reason"]:
                name = rival
            yield f"{name}, {side['status']}: {side['reason']}"
        elif side.get("chunks", 1) > 1:
            yield f"{rival} takes its {'samples' if rival == 'usual' else 'examples'} in chunks"


def notes(records: dict[str, Record]) -> list[str]:
    """Different algorithms, chunks and missing sides, each with the cases that it applies to."""
    titles = defaultdict(list)
    for record in records.values():
        for remark in dict.fromkeys(_remarks(record)):
            titles[remark].append(record["title"])
    return [f"{'; '.join(cases)}: {remark}." for remark, cases in titles.items()]


def step_table(results: dict[str, Any]) -> str:
    if beaten := list(beaten_floors(results["cases"])):
        raise ValueError(
            f"{'; '.join(beaten)}. Correct bench/harness/roofline.py, or measure again"
        )
    return markdown(_step_rows(results["cases"]))


def job_table(results: dict[str, Any]) -> str:
    remarks = "".join(f"\n- {note}" for note in notes(results["cases"]))
    return markdown(_job_rows(results["cases"])) + "\n" * bool(remarks) + remarks


def overhead_table(results: dict[str, Any]) -> str:
    return markdown(_overhead_rows(results["cases"]))


def paper_estimates(records: dict[str, Record]) -> Iterator[str]:
    """The hours of the paper's whole job, for each fit on IMDB's lengths that has a prediction."""
    texts = [r for r in records.values() if r["case"]["architecture"] == "gpt2"]
    texts = [r for r in texts if r["case"]["tokens"] is None]
    predictions = {r["case"]["dtype"]: r for r in texts if r["case"]["kind"] == "predict"}
    for fit in texts:
        if fit["case"]["kind"] != "step" or not (predict := predictions.get(fit["case"]["dtype"])):
            continue
        hours = []
        for side in SIDES:
            if (step := figure(fit, side, STEP)) and (one := figure(predict, side, STEP)):
                fitting = figure(fit, side, JOB) + (_PAPER_STEPS - fit["case"]["count"]) * step
                hours.append(f"{side} {rounded((fitting + _PAPER_BATCHES * one) / 3600)} h")
        if hours:
            yield f"{fit['title']}: {', '.join(hours)}"


def sketched_estimate(record: Record) -> str:
    """The hours of that job on sketched rows. It errs high, since it repeats the set-up."""
    each = (record["fit_seconds"] + record["predict_seconds"]) / record["batches"]
    hours = rounded(_PAPER_BATCHES * each / 3600)
    return f"{record['title']} of width {record['width']:,}, a different computation: {hours} h"


def _kernel_lines(records: list[dict[str, Any]]) -> Iterator[str]:
    rows, failed = [["kernel", "dtype", "back end", "time", "reference", "GB/s", "of copy"]], []
    for record in records:
        if record["status"] != OK:
            failed.append(f"{record['kernel']} in {record['dtype']}: {record['reason']}")
            continue
        labels = record["kernel"], record["dtype"], record["back_end"]
        times = duration(record["seconds"]), duration(record["reference_seconds"])
        rate = f"{record['bytes'] / record['seconds'] / 1e9:.1f}"
        rows.append([*labels, *times, rate, f"{record['share_of_copy']:.0%}"])
    yield from aligned(rows)
    yield from failed


def _beside_torch_func(sketched: Record, records: dict[str, Record]) -> Iterator[str]:
    """The one-pass fit, against as many steps of each rival on texts of the same lengths."""
    for rival in RIVALS if "imdb" in records else ():
        if whole := figure(record := records["imdb"], rival, JOB):
            step = figure(record, rival, STEP) or whole / record["case"]["count"]
            took = step * sketched["steps"]
            yield (
                f"  {rival} torch.func, on exact rows: ~{duration(took)} for those "
                f"{sketched['steps']:,} steps, {ratio(took / sketched['fit_seconds'])} as long"
            )


def headline(results: dict[str, Any]) -> str:
    """The machine, how each stage ended, and the figures of the GPU suite's first stages."""
    machine, stages = results["environment"], results["stages"]
    where = machine["gpu"] or f"{machine['cpu']}, {machine['threads']} threads"
    lines = [f"{where}, torch {machine['versions']['torch']}"]
    if results["small"]:
        lines.append("A smoke test on tiny models: its times say nothing about real ones.")
    for name, stage in stages.items():
        lines.append(f"{name}: {stage['status']}" + (stage["reason"] and f" ({stage['reason']})"))
    for remarks in _values(results, "kernel checks"):
        lines += (f"{label} kernels: {remark}" for label, remark in remarks.items())
    lines += map(describe, _values(results, "sketch"))
    lines += map(describe_guard, _values(results, "guard"))
    for sketched in _values(results, "sketched rows"):
        lines += [describe(sketched), *_beside_torch_func(sketched, results["cases"])]
    return "\n".join(lines)


def _values(results: dict[str, Any], stage: str) -> list[Record]:
    values: list[Record] = results["stages"].get(stage, {}).get("values", [])
    return values


def terminal_table(results: dict[str, Any]) -> str:
    records = results["cases"]
    lines = [headline(results), *map(describe, _values(results, "language model"))]
    if kernels := _values(results, "kernels"):
        lines += ["", *_kernel_lines(kernels)]
    lines += ["", *aligned(_step_rows(records)), "", *aligned(_job_rows(records))]
    lines += ["~ extrapolated, † compiled", "", *aligned(_overhead_rows(records))]
    lines += [*notes(records), *beaten_floors(records)]
    sketched = _values(results, "sketched rows")
    if estimates := [*paper_estimates(records), *map(sketched_estimate, sketched)]:
        lines += [
            "",
            f"An estimate of the paper's job, {_PAPER_STEPS:,} steps and {_PAPER_BATCHES:,} "
            "predictions. It is not like for like with the paper's own time.",
            *estimates,
        ]
    return "\n".join(lines)
