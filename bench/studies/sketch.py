"""Fit whole networks at the defaults, and count the time in forward passes over the same data.

The fit is a process's first, with its set-up and checks, on random weights and data. A pass is the
model's own, without gradients, timed before and after. Memory is the process's peak, with the
model. The ResNet's prediction has eight exact rows and ten samples for each image.
"""

import argparse
import json
import math
from pathlib import Path

import torch

from ..harness.environment import RESULTS, collect_environment
from ..harness.isolation import OK, Isolator
from ..workloads.defaults import NETWORKS, describe, sketch_job

#: Seconds for one case.
_LIMIT = 1800


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench study sketch", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all. Any of {', '.join(NETWORKS)}")
    parser.add_argument("--small", action="store_true", help="a smoke test, on tiny models")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--output", type=Path, help="a JSON file to add to; in bench/results")
    options = parser.parse_args(argv)
    if unknown := set(options.cases) - set(NETWORKS):
        parser.error(f"no case named {min(unknown)}")
    if options.small and not options.output:
        parser.error("--small needs --output, so that it does not replace real results")
    device = torch.device(options.device)
    output = options.output or RESULTS / f"{device.type}-sketch.json"
    isolator = Isolator([__name__], math.inf)
    environment = isolator.run(collect_environment, device, limit=120)
    if environment.status != OK:
        raise SystemExit(f"cannot run on {device}: {environment.reason}")
    records = json.loads(output.read_text()) if output.exists() else {}
    for name in options.cases or NETWORKS:
        case = NETWORKS[name].shrunk() if options.small else NETWORKS[name]
        outcome = isolator.run(sketch_job, case, device, options.small, limit=_LIMIT)
        if outcome.status != OK:
            print(f"{name}: {outcome.status}: {outcome.reason}")
            return 1
        records[name] = outcome.values[0] | {"environment": environment.values[0]}
        print(describe(records[name]), flush=True)
        output.write_text(json.dumps(records, indent=1) + "\n")
    return 0
