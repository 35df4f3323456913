"""Adding one point to a regression's posterior, against a refit at the same scales.

300 points are added one at a time to 10,000, with an 8-128-128-1 MLP. The mean includes the
decompositions, which are the slowest updates.
"""

import argparse
import json
import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import fastlin

from ..harness.environment import RESULTS, collect_environment
from ..harness.isolation import OK, Isolator
from ..harness.measure import seconds

_CPU = torch.device("cpu")
#: Each case's `params`. The solver and the first fit's scales are left to fastlin.
CASES = {"last layer": "last_layer", "default": None}
#: Seconds for one case, and the inputs at which an updated posterior is compared with a refit.
_LIMIT, _COMPARED = 3600, 256


def _trained(count: int, hidden: int, steps: int) -> tuple[nn.Module, Tensor, Tensor]:
    """An MLP, with `count` examples of Friedman's first function."""
    torch.manual_seed(0)
    x = torch.rand(count, 8)
    y = 10 * (math.pi * x[:, 0] * x[:, 1]).sin() + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3]
    x, y = (x - 0.5) * 12**0.5, ((y + 5 * x[:, 4] + torch.randn(count) - 14) / 5)[:, None]
    layers = nn.Linear(8, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()
    model = nn.Sequential(*layers, nn.Linear(hidden, 1))
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for chosen in torch.randint(count // 2, (steps, 128)):
        optimiser.zero_grad()
        nn.functional.mse_loss(model(x[chosen]), y[chosen]).backward()
        optimiser.step()
    return model.eval(), x, y


def _summary(times: list[float]) -> dict[str, float]:
    middle = {"median": statistics.median(times), "mean": statistics.fmean(times)}
    return {"first": times[0], **middle, "most": max(times)}


def job(params: str | None, points: int, added: int, small: bool) -> Iterator[dict[str, Any]]:
    """Adds points one at a time, and predicts one after each. The mean includes decompositions."""
    model, x, y = _trained(points + added + _COMPARED, *((16, 20) if small else (128, 1500)))
    settings: dict[str, Any] = {"params": params, "progress": False}
    posterior = fastlin.fit(model, (x[:points], y[:points]), "regression", **settings)
    settings |= {"prior_std": posterior.prior_std, "noise_std": posterior.noise_std}
    updates, predictions, refits = [], [], []
    for at in range(points, stop := points + added):
        point = x[at : at + 1], y[at : at + 1]
        updates.append(seconds(lambda point=point: posterior.update(point), _CPU))
        predictions.append(seconds(lambda: posterior.predict(x[-1:]), _CPU))

    def refit() -> None:
        refits[:] = [fastlin.fit(model, (x[:stop], y[:stop]), "regression", **settings)]

    took = statistics.median(seconds(refit, _CPU) for _ in range(5 if params else 1))
    after_refit = seconds(lambda: refits[0].predict(x[-1:]), _CPU)
    got, expected = posterior.predict(x[stop:]), refits[0].predict(x[stop:])
    yield {
        "points": points,
        "added": added,
        "refit_seconds": took,
        "predict_after_refit_seconds": after_refit,
        "update_seconds": _summary(updates),
        "predict_after_update_seconds": _summary(predictions),
        "speedup": {name: took / time for name, time in _summary(updates).items()},
        "variance_error": float((got.variance / expected.variance - 1).abs().max()),
        "mean_error_in_std": float(((got.mean - expected.mean) / got.variance.sqrt()).abs().max()),
        "plan": posterior.explain(),
        "parameters": posterior._predictor.form.subspace.n_params,
        "choices": posterior._record.choices["update"],
    }


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench study updating", description=__doc__)
    parser.add_argument("--small", action="store_true", help="on little data, for a smoke test")
    parser.add_argument("--output", type=Path, help="a JSON file; in bench/results")
    options = parser.parse_args(argv)
    if options.small and not options.output:
        parser.error("--small needs --output, so that it does not replace real results")
    isolator, sizes = Isolator([__name__], math.inf), (100, 5) if options.small else (10_000, 300)
    records = {}
    for name, params in CASES.items():
        outcome = isolator.run(job, params, *sizes, options.small, limit=_LIMIT)
        if outcome.status != OK:
            raise SystemExit(f"{name}: {outcome.status}: {outcome.reason}")
        records[name] = outcome.values[0]
        print(name, json.dumps(records[name], indent=1), flush=True)
    records["environment"] = isolator.run(collect_environment, _CPU, limit=120).values[0]
    output = options.output or RESULTS / "cpu-updating.json"
    output.write_text(json.dumps(records, indent=1) + "\n")
    return 0
