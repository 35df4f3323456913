"""Ten epochs of the paper's sampler over GPT-2 124M: ten samples, and 64 reviews of 256 tokens.

The sketched job, `SGD(width="auto")`, is run whole, and then predicts as many reviews. fastlin's
exact descent and the expert's torch.func are warmed up, take one step and then five, must agree on
how every parameter moved, and are extrapolated to all 160. They need 15 to 19 GB. The sketched job
is a different computation from those two. Each has its own process. Weights and data are random.
"""

import argparse
from dataclasses import replace

from ..harness.comparison import Comparison
from ..harness.isolation import OK
from ..harness.recording import Recording, parse
from ..workloads.cases import CASES
from ..workloads.defaults import describe
from ..workloads.sketched import sketched_job

#: The rate is just under the one that fastlin finds for this model.
JOB = replace(CASES["gpt2-full"], name="gpt2-epochs", count=16, epochs=10, lr=3e-6)
#: The exact sides, by their names in the suite.
_EXACT = {"exact": "fastlin", "expert": "expert"}
SIDES = ("sketched", *_EXACT)
#: Seconds for one side.
_LIMIT = 1800


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench study epochs", description=__doc__)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES, help="default: all")
    options = parse(parser, argv)
    run = Recording("epochs", options, [__name__, "transformers.models.gpt2.modeling_gpt2"])
    device, isolator, records = run.device, run.isolator, run.records
    environment, output = run.environment, run.output
    job, width = (replace(JOB.shrunk(), lr=1e-3), 256) if options.small else (JOB, "auto")

    if "sketched" in options.sides:
        outcome = isolator.run(sketched_job, job, width, device, limit=_LIMIT)
        if outcome.status != OK:
            print(f"sketched: {outcome.status}: {outcome.reason}")
            return 1
        records["sketched"] = outcome.values[0] | {"environment": environment}
        print(describe(records["sketched"]), flush=True)
        run.save()
    if not (sides := [_EXACT[side] for side in options.sides if side in _EXACT]):
        return 0
    # An exact step costs the same in every epoch, so one epoch of as many steps stands for them.
    steps = replace(job, count=job.count * job.epochs, epochs=1)
    steps = replace(steps, slow=tuple(_EXACT.values()), slow_sizes=(1, 5), twin=False)
    folder = output.with_name(f".{output.stem}_cache")
    comparison = Comparison(steps, device, isolator, environment, folder)
    for side in sides:
        comparison.run(side, _LIMIT, None, None)
    records["exact"] = comparison.record()
    run.save()
    for name, side in records["exact"]["sides"].items():
        print(name, side.get("job_seconds") or f"{side['status']}: {side.get('reason', 'no step')}")
    return int(any(side["status"] != OK for side in records["exact"]["sides"].values()))
