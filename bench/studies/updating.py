"""The slowest update of each form, against a refit at the same scales.

Points are added one at a time, and each is timed together with the prediction that follows it.
Halfway, the posterior is saved and loaded again. The networks are MLPs with random weights.
"""

import argparse
import json
import math
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Categorical

import fastlin

from ..harness.environment import RESULTS, collect_environment
from ..harness.isolation import OK, Isolator
from ..harness.measure import seconds

_CPU = torch.device("cpu")
#: Seconds for one case; the inputs at which it is compared with a refit; a guard's held-out ones.
_LIMIT, _COMPARED, _HELD_OUT = 3600, 256, 500


class Case(NamedTuple):
    """An 8-`hidden`-`hidden`-`outputs` network, fitted on `points`. fastlin chooses the solver."""

    task: str
    params: str
    hidden: int
    outputs: int
    points: int
    added: int


CASES = {
    "sketch": Case("regression", "all", 128, 1, 10_000, 300),
    "wide sketch": Case("regression", "all", 600, 1, 1100, 100),
    "factored kernel": Case("regression", "all", 128, 1, 5000, 100),
    "exact": Case("regression", "all", 32, 1, 10_000, 200),
    "last layer": Case("regression", "last_layer", 512, 1, 10_000, 200),
    "small last layer": Case("regression", "last_layer", 128, 1, 10_000, 200),
    "per output": Case("sigmoid", "last_layer", 384, 10, 10_000, 200),
    "softmax": Case("softmax", "last_layer", 384, 10, 10_000, 200),
    "guard": Case("guard", "last_layer", 512, 10, 50_000, 50),
}


def _categorical(logits: Tensor) -> Categorical:
    return Categorical(logits=logits)


@torch.no_grad()
def _problem(case: Case) -> tuple[nn.Module, Tensor, Tensor]:
    torch.manual_seed(0)
    layers = nn.Linear(8, case.hidden), nn.ReLU(), nn.Linear(case.hidden, case.hidden), nn.ReLU()
    last = [nn.Linear(case.hidden, case.outputs), *[nn.Sigmoid()] * (case.task == "sigmoid")]
    model = nn.Sequential(*layers, *last).eval()
    x = torch.randn(case.points + case.added + _HELD_OUT + _COMPARED, 8)
    if case.task in ("softmax", "guard"):
        last[0].weight *= 20
        return model, x, _categorical(model(x)).sample()
    return model, x, (output := model(x)) + 0.3 * x[:, :1].sin() + 0.1 * torch.randn_like(output)


def job(case: Case) -> Iterator[dict[str, Any]]:
    """Yields one case's record."""
    model, x, y = _problem(case)
    stop, fits = case.points + case.added, list[Any]()
    task: Any = _categorical if case.task == "softmax" else "regression"
    settings: dict[str, Any] = {"params": case.params, "progress": False}

    def fit(count: int) -> None:
        if case.task == "guard":
            held_out = x[stop:-_COMPARED], y[stop:-_COMPARED]
            fits[:] = [fastlin.guard(model, x[:count], held_out, **settings)]
        else:
            scales = {"prior_std": 0.15} | ({"noise_std": 0.1} if task == "regression" else {})
            fits[:] = [fastlin.fit(model, (x[:count], y[:count]), task, **settings | scales)]

    def answer(fitted: Any, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """A variance, or a guard's novelty; and a mean, or class probabilities."""
        if case.task == "guard":
            return (verdict := fitted.check(inputs)).novelty, verdict.probs
        prediction = fitted.predict(inputs)
        return prediction.variance, prediction.mean if task == "regression" else prediction.probs

    fit(case.points)
    (fitted,), steps = fits, list[float]()

    def step() -> None:
        at = case.points + len(steps)
        answer(fitted.update((x[at : at + 1], y[at : at + 1])), x[-1:])

    while len(steps) < case.added:
        if len(steps) == case.added // 2:
            with tempfile.TemporaryDirectory() as folder:
                fitted.save(path := Path(folder, "file"))
                fitted = fastlin.load(path, model, **{} if task == "regression" else {"task": task})
        steps.append(seconds(step, _CPU))

    def refit() -> None:
        fit(stop)
        answer(fits[0], x[-1:])

    refits = [seconds(refit, _CPU)]
    refits += [seconds(refit, _CPU) for _ in range(2 * (refits[0] < 1))]
    (variance, mean), expected = (answer(each, x[-_COMPARED:]) for each in (fitted, fits[0]))
    ratios, took = variance / expected[0], statistics.median(refits)
    yield case._asdict() | {
        "refit_seconds": took,
        "update_seconds": {
            "first": steps[0],
            "after_load": steps[case.added // 2],
            "median": statistics.median(steps),
            "mean": statistics.fmean(steps),
            "most": max(steps),
        },
        "worst_share": max(steps) / took,
        "variance_ratio": {"least": float(ratios.min()), "most": float(ratios.max())},
        "mean_error": float((mean - expected[1]).norm() / expected[1].norm()),
        "plan": fitted.explain(),
    }


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench study updating", description=__doc__)
    parser.add_argument("--small", action="store_true", help="on little data, for a smoke test")
    parser.add_argument("--output", type=Path, help="a JSON file; in bench/results")
    options = parser.parse_args(argv)
    if options.small and not options.output:
        parser.error("--small needs --output, so that it does not replace real results")
    isolator, records = Isolator([__name__], math.inf), {}
    for name, case in CASES.items():
        case = case._replace(hidden=8, points=100, added=2) if options.small else case
        outcome = isolator.run(job, case, limit=_LIMIT)
        if outcome.status != OK:
            raise SystemExit(f"{name}: {outcome.status}: {outcome.reason}")
        records[name] = outcome.values[0]
        print(f"{name}: at worst {records[name]['worst_share']:.1%} of a refit", flush=True)
    records["environment"] = isolator.run(collect_environment, _CPU, limit=120).values[0]
    output = options.output or RESULTS / "cpu-updating.json"
    output.write_text(json.dumps(records, indent=1) + "\n")
    return 0
