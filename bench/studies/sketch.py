"""Fit whole networks at the defaults, and count the time in forward passes over the same data.

The fit is a process's first, with its set-up and checks, on random weights and data. A pass is the
model's own, without gradients, timed before and after. Memory is the process's peak, with the
model. The ResNet's prediction has eight exact rows and ten samples for each image.
"""

import argparse

from ..harness.isolation import OK
from ..harness.recording import Recording, parse
from ..workloads.defaults import NETWORKS, describe, sketch_job

#: Seconds for one case.
_LIMIT = 1800


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench study sketch", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all. Any of {', '.join(NETWORKS)}")
    options = parse(parser, argv)
    if unknown := set(options.cases) - set(NETWORKS):
        parser.error(f"no case named {min(unknown)}")
    run = Recording("sketch", options, [__name__])
    device, isolator, records = run.device, run.isolator, run.records
    for name in options.cases or NETWORKS:
        case = NETWORKS[name].shrunk() if options.small else NETWORKS[name]
        outcome = isolator.run(sketch_job, case, device, options.small, limit=_LIMIT)
        if outcome.status != OK:
            print(f"{name}: {outcome.status}: {outcome.reason}")
            return 1
        records[name] = outcome.values[0] | {"environment": run.environment}
        print(describe(records[name]), flush=True)
        run.save()
    return 0
