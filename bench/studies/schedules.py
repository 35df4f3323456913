"""Time a step under the planner's choice, and under each schedule alone.

A step is the mean of those after the first, by fastlin's own report.
"""

import argparse
import json
import math
import statistics
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fastlin._planner import ALL_SCHEDULES, only_schedules

from ..harness.environment import collect_environment
from ..harness.isolation import OK, Isolator
from ..report import duration
from ..workloads import jobs
from ..workloads.cases import CASES, SUITES, Case

CHOSEN, ALONE = "chosen", ("rows", "factored", "streamed")
#: On the other cases, the slower schedules take minutes a step.
_DEFAULT = [
    case.name
    for case in SUITES["cpu"]
    if case.kind == "step" and case.architecture != "gpt2" and case.outputs <= 10
]
#: Seconds for one schedule of one case.
_LIMIT = 600


def run_steps(case: Case, device: torch.device, schedule: str) -> Iterator[dict[str, Any]]:
    """A job that times steps under one schedule.

    A parameter whose rows do not fit stays factored, and one that cannot be factored keeps its
    rows.
    """
    model, _ = jobs.set_up(case, device)
    batches = case.batches(model)
    case = replace(case, lr=case.lr or next(jobs.learning_rate(case, device)))
    with only_schedules(*ALL_SCHEDULES if schedule == CHOSEN else [schedule]):
        posterior = jobs.fit_case(case, model, batches)
    yield {
        "seconds": statistics.fmean(posterior.report.step_seconds[1:]),
        "lr": case.lr,
        "residual": posterior.report.residuals[0],
        "plan": posterior.explain(),
        "choices": posterior._record.choices["fit"],
    }


def _record(case: Case, device: torch.device, isolator: Isolator) -> dict[str, Any]:
    """Times each schedule. A time counts only if its residual matches the chosen schedule's."""
    record: dict[str, Any] = {}
    for schedule in (CHOSEN, *ALONE):
        outcome = isolator.run(run_steps, case, device, schedule, limit=_LIMIT)
        if outcome.status != OK:
            record[schedule] = {"status": outcome.status, "reason": outcome.reason}
            if schedule == CHOSEN:
                break
            continue
        figures = outcome.values[0]
        record[schedule], case = {"status": OK, **figures}, replace(case, lr=figures["lr"])
        if not math.isclose(figures["residual"], record[CHOSEN]["residual"], rel_tol=1e-3):
            record[schedule] = {"status": "disagrees", "residual": figures["residual"]}
    return record


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench study schedules", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", default=_DEFAULT, help=f"default: {', '.join(_DEFAULT)}")
    add("--small", action="store_true", help="a smoke test, on tiny models")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--output", type=Path, help="a JSON file to write")
    options = parser.parse_args(argv)
    for name in options.cases:
        if name not in CASES or CASES[name].kind != "step":
            parser.error(f"no case named {name} times a step of SGD")
    device = torch.device(options.device)

    isolator = Isolator([__name__], math.inf)
    environment = isolator.run(collect_environment, device, limit=_LIMIT)
    if environment.status != OK:
        raise SystemExit(f"cannot run on {device}: {environment.reason}")
    records = {}
    for name in options.cases:
        case = CASES[name].shrunk() if options.small else CASES[name]
        records[name] = _record(case, device, isolator)
        cells = (
            f"{schedule} {duration(side['seconds']) if side['status'] == OK else side['status']}"
            for schedule, side in records[name].items()
        )
        print(f"{name:<16}{', '.join(cells)}", flush=True)
    if options.output:
        results = {"small": options.small, "environment": environment.values[0], "cases": records}
        options.output.parent.mkdir(parents=True, exist_ok=True)
        options.output.write_text(json.dumps(results, indent=1) + "\n")
    statuses = {side["status"] for record in records.values() for side in record.values()}
    return 0 if statuses == {OK} else 1
