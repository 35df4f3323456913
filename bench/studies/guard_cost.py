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
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import fastlin

from ..harness.environment import RESULTS, collect_environment
from ..harness.isolation import OK, Isolator
from ..harness.measure import peak_memory, prepare, seconds
from ..workloads.defaults import Network, forward_seconds, model_and_data

CASES = {
    "resnet": Network("ResNet-18, 100 classes, 8,192 images", 8192, 512, (32,)),
    "gpt2": Network("GPT-2 124M, 512 reviews of 128 tokens", 512, 32, (4, 8), 128),
}
PARAMS = "last_layer", "all"
#: Seconds for one case; the timed checks; and the examples that compile a GPU's kernels.
_LIMIT, _CHECKS, _WARM_UP = 1800, 3, 64


def cost_job(
    case: Network, params: list[str], device: torch.device, small: bool
) -> Iterator[dict[str, Any]]:
    """A job that yields the figures for each of `params`, in turn."""
    prepare(device)
    sizes = [case.examples - case.examples // 8, case.examples // 8, case.predicted]
    model, data = model_and_data(case._replace(examples=sum(sizes)), device, small)
    train, held_out, new = data.split(sizes)
    with torch.no_grad():
        outputs = map(model, held_out.split(max(case.batches)))
        labels = torch.cat([getattr(output, "logits", output).argmax(1) for output in outputs])
    guards: list[fastlin.Guard] = []
    passes: list[float] = []

    def build(params: Any, most: int | None = None) -> None:
        data = train[:most], (held_out[:most], labels[:most])
        guards[:] = [fastlin.guard(model, *data, params=params, progress=False)]

    def check() -> None:
        verdict = guards[0].check(new)
        decisions = verdict.unfamiliar(0.1), verdict.prediction_set(0.9), verdict.accepted(0.5)
        if not all(values.isfinite().all() for values in (verdict.risk, verdict.probs, *decisions)):
            raise RuntimeError("the verdict is not finite")

    def timed(work: Callable[[], None], examples: int) -> tuple[float, float]:
        """The seconds that `work` takes, and the same in passes over that many examples."""
        took = seconds(work, device)
        passes.append(forward_seconds(case, model, new, 2 if case.tokens else 8))
        return took, took / (min(passes[-2:]) * examples)

    for name in params:
        if device.type == "cuda":
            build(name, _WARM_UP)
            check()
        passes[:] = [forward_seconds(case, model, new)]
        building = timed(partial(build, name), case.examples)
        checks = [timed(check, len(new)) for _ in range(_CHECKS)]
        yield {
            "build_seconds": building[0],
            "build_passes": building[1],
            "check_seconds": statistics.median(took for took, _ in checks),
            "check_passes": statistics.median(ratio for _, ratio in checks),
            "first_check_passes": checks[0][1],
            "forward_seconds_per_example": passes.copy(),
            "peak_memory": peak_memory(device),
            "plan": guards[0].explain(),
        }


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
        if options.small:
            case = case.shrunk()._replace(examples=256, predicted=4)
        outcome = isolator.run(cost_job, case, options.params, device, options.small, limit=_LIMIT)
        record = records.setdefault(name, {"params": {}})
        record |= {"title": case.title, "checked": case.predicted, "small": options.small}
        for params, figures in zip(options.params, outcome.values, strict=False):
            record["params"][params] = figures | {"environment": environment.values[0]}
            print(
                f"{case.title}, {params}: building {figures['build_passes']:.2f} passes "
                f"({figures['build_seconds']:.1f} s), check {figures['check_passes']:.2f}",
                flush=True,
            )
        output.write_text(json.dumps(records, indent=1) + "\n")
        if outcome.status != OK:
            print(f"{name}: {outcome.status}: {outcome.reason}")
            return 1
    return 0
