"""Time building a guard and checking with it, in plain forward passes over the same data.

Weights and inputs are random, the labels are the model's own, and the guard has its defaults. A
pass is the model's own, without gradients, at its best batch size, and the quicker of two that are
timed before and after each job. Building includes set-up, the checks against autograd, the held-out
eighth of the data and the thresholds. A check includes all three decisions, and its figure is the
median of three. On a GPU, an untimed guard on a little of the data first compiles the kernels.
"""

import argparse

from ..harness.isolation import OK
from ..harness.recording import Recording, parse
from ..workloads.guarding import CASES, PARAMS, cost_job, describe_guard

#: Seconds for one case.
_LIMIT = 1800


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench study guard-cost", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--params", nargs="+", choices=PARAMS, default=list(PARAMS))
    options = parse(parser, argv)
    run = Recording("guard-cost", options, [__name__])
    device, isolator, records = run.device, run.isolator, run.records
    for name in options.cases:
        case = CASES[name]
        outcome = isolator.run(cost_job, case, options.params, device, options.small, limit=_LIMIT)
        record = records.setdefault(name, {"params": {}})
        record |= {"title": case.title, "checked": case.predicted, "small": options.small}
        for params, figures in zip(options.params, outcome.values, strict=False):
            record["params"][params] = figures | {"environment": run.environment}
            print(describe_guard(figures), flush=True)
        run.save()
        if outcome.status != OK:
            print(f"{name}: {outcome.status}: {outcome.reason}")
            return 1
    return 0
