"""Time building a guard and checking with it, in plain forward passes over the same data.

Weights and inputs are random, the labels are the model's own, and the guard has its defaults. A
pass is the model's own, without gradients, at its best batch size, and the quicker of two that are
timed before and after each job. Building includes set-up, the checks against autograd, the held-out
eighth of the data and the thresholds. A check includes all three decisions, and its figure is the
median of three. On a GPU, an untimed guard on a little of the data first compiles the kernels.
"""

import argparse
import json
import math
from pathlib import Path

import torch

from ..harness.environment import RESULTS, collect_environment
from ..harness.isolation import OK, Isolator
from ..workloads.guarding import CASES, PARAMS, cost_job, describe_guard

#: Seconds for one case.
_LIMIT = 1800


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench study guard-cost", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--params", nargs="+", choices=PARAMS, default=list(PARAMS))
    parser.add_argument("--small", action="store_true", help="a smoke test, on tiny models")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--output", type=Path, help="a JSON file to add to; in bench/results")
    options = parser.parse_args(argv)
    if options.small and not options.output:
        parser.error("--small needs --output, so that it does not replace real results")
    device = torch.device(options.device)
    output = options.output or RESULTS / f"{device.type}-guard-cost.json"
    isolator = Isolator([__name__], math.inf)
    environment = isolator.run(collect_environment, device, limit=120)
    if environment.status != OK:
        raise SystemExit(f"cannot run on {device}: {environment.reason}")
    records = json.loads(output.read_text()) if output.exists() else {}
    for name in options.cases:
        case = CASES[name]
        outcome = isolator.run(cost_job, case, options.params, device, options.small, limit=_LIMIT)
        record = records.setdefault(name, {"params": {}})
        record |= {"title": case.title, "checked": case.predicted, "small": options.small}
        for params, figures in zip(options.params, outcome.values, strict=False):
            record["params"][params] = figures | {"environment": environment.values[0]}
            print(describe_guard(figures), flush=True)
        output.write_text(json.dumps(records, indent=1) + "\n")
        if outcome.status != OK:
            print(f"{name}: {outcome.status}: {outcome.reason}")
            return 1
    return 0
