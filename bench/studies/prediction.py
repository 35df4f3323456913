"""Time whole jobs at the defaults, each against the plain work that it is measured in.

The two sides of a job take turns, after one round that is not counted, and the ratio is the median
of the rounds' own. A forward pass runs without gradients, at the quickest of several batch sizes.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

import fastlin

from ..harness.environment import RESULTS, collect_environment
from ..workloads import small_regression
from ..workloads.models import mlp


class Job(NamedTuple):
    title: str
    ours: Callable[[], object]
    #: What it is compared with, and the ways to do that, of which the quickest counts.
    against: str
    rivals: list[Callable[[], object]]


def _many_inputs(build: Callable[[], nn.Module], name: str, task: Any, scale: float) -> Job:
    model, count = build().eval(), int(10_000 * scale)
    x = torch.randn(count, next(model.parameters()).shape[1])
    data = (x[:1000], x[:1000].sum(1).sin()) if task == "regression" else x[:1000]
    posterior = fastlin.fit(model, data, task, params="last_layer", progress=False)

    def predict() -> object:
        prediction = posterior.predict(x)
        return prediction.mean, prediction.variance

    @torch.no_grad()
    def forward(size: int) -> object:
        return [model(part) for part in x.split(size)]

    sizes = [partial(forward, size) for size in (256, 1024, 4096, count)]
    return Job(f"{name}, last layer, {count:,} inputs", predict, "its forward pass", sizes)


def _narrow() -> nn.Module:
    return nn.Sequential(
        nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)
    )


def _regression(rows: int, scale: float) -> Job:
    problem = small_regression.problem(int(rows * scale), int(10_000 * scale))
    scales = small_regression.with_fastlin(problem)[2:]
    return Job(
        f"7-80-72-1 regression, fit on {len(problem.x):,} rows, {len(problem.queries):,} inputs",
        partial(small_regression.with_fastlin, problem),
        "`vmap(grad)` and Cholesky",
        [partial(small_regression.with_vmap, problem, *scales, size) for size in (500, 2000)],
    )


def _classes(scale: float) -> Job:
    x, many = torch.randn(8, 3, 24, 24), max(40, int(1000 * scale))

    def fit(classes: int) -> Callable[[], object]:
        body = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU()
        model = nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))
        return partial(fastlin.fit, model, x, "classification", params="all", progress=False)

    title = f"CNN of {many:,} classes, all weights, fit on 8 images"
    return Job(title, fit(many), "the same with 10 classes", [fit(10)])


#: Each is given a factor on its sizes.
JOBS: dict[str, Callable[[float], Job]] = {
    "narrow": partial(_many_inputs, _narrow, "8-64-64-3 classifier", "classification"),
    "wide": partial(_many_inputs, mlp, "9-150-200-150-1 regression", "regression"),
    "regression-500": partial(_regression, 500),
    "regression-2000": partial(_regression, 2000),
    "regression-5000": partial(_regression, 5000),
    "classes": _classes,
}


def _seconds(work: Callable[[], object]) -> float:
    """The mean of as many calls as take a tenth of a second."""
    began, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - began < 0.1:
        work()
        calls += 1
    return (time.perf_counter() - began) / calls


def measure(job: Job, rounds: int) -> dict[str, Any]:
    _seconds(job.ours)
    rival = min(job.rivals, key=_seconds)
    ours, theirs = zip(*((_seconds(job.ours), _seconds(rival)) for _ in range(rounds)), strict=True)
    return {
        "title": job.title,
        "against": job.against,
        "seconds": statistics.median(ours),
        "rival_seconds": statistics.median(theirs),
        "ratio": statistics.median(a / b for a, b in zip(ours, theirs, strict=True)),
    }


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench study prediction", description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=5, help="turns that each side takes")
    parser.add_argument("--small", action="store_true", help="a smoke test, at a fiftieth the size")
    parser.add_argument("--output", type=Path, help="a JSON file to add to; in bench/results")
    options = parser.parse_args(argv)
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.small and not options.output:
        parser.error("--small needs --output, so that it does not replace real results")
    output = options.output or RESULTS / "cpu-prediction.json"
    records = json.loads(output.read_text()) if output.exists() else {}
    environment = next(collect_environment(torch.device("cpu")))
    for name in options.jobs:
        torch.manual_seed(0)
        record = measure(JOBS[name](0.02 if options.small else 1), options.rounds)
        print("{title}: {seconds:.3g} s, {ratio:.2f} times {against}".format(**record))
        records[name] = record | {"small": options.small, "environment": environment}
        output.write_text(json.dumps(records, indent=1) + "\n")
    return 0
