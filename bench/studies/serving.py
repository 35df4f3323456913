"""What one input costs through `predict` and through `module()`, in plain forward passes."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

import fastlin

from ..harness.environment import RESULTS, collect_environment
from ..workloads.models import mlp

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_TEXT = "The plot is thin, but the two leads are so good together that it hardly matters."
#: Seconds for which one side runs before the next takes its turn.
_TURN = 0.02


class Job(NamedTuple):
    model: nn.Module
    posterior: fastlin.Posterior
    #: One input: a tensor, or keywords.
    inputs: Any


def _regression(model: nn.Module, features: int) -> Job:
    x = torch.randn(512, features)
    data = x, x.sum(1).sin()
    posterior = fastlin.fit(model, data, "regression", params="last_layer", progress=False)
    return Job(model.eval(), posterior, torch.randn(1, features))


def _tiny(name: str) -> Job:
    layers = nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)
    return _regression(nn.Sequential(*layers), 8)


def _distilbert(name: str) -> Job:
    """Fitted on random tokens, of more examples than features, so that the basis is whole."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32).eval()
    data = {"input_ids": torch.randint(model.config.vocab_size, (800, 4))}
    posterior = fastlin.fit(model, data, "classification", progress=False)
    encoded = AutoTokenizer.from_pretrained(name)(_TEXT, return_tensors="pt")
    return Job(model, posterior, {key: encoded[key] for key in ("input_ids", "attention_mask")})


#: Each is given the language model's name.
CASES: dict[str, Callable[[str], Job]] = {
    "mlp": lambda name: _regression(mlp(), 9),
    "tiny-mlp": _tiny,
    "distilbert": _distilbert,
}


def _each(call: Callable[[], object], count: int) -> float:
    began = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - began) / count


@torch.no_grad()
def measure(job: Job, rounds: int) -> dict[str, Any]:
    """The sides take turns. A ratio is the median of the rounds' own."""
    model, posterior, inputs = job
    args, kwargs = ((), inputs) if isinstance(inputs, dict) else ((inputs,), {})
    module = posterior.module()
    last = module(*args, **kwargs)._fields[-1]

    def predict() -> tuple[torch.Tensor, ...]:
        prediction = posterior.predict(inputs)
        return prediction.mean, prediction.variance, getattr(prediction, last)

    sides = {
        "forward": lambda: model(*args, **kwargs),
        "module": lambda: module(*args, **kwargs),
        "predict": predict,
    }
    pairs = zip(sides["module"](), predict(), strict=True)
    difference = max(float((a - b).abs().max() / b.abs().max()) for a, b in pairs)
    counts = {name: max(1, round(_TURN / _each(call, 3))) for name, call in sides.items()}
    times: dict[str, list[float]] = {name: [] for name in sides}
    for number in range(rounds):
        names = list(sides)
        for name in names[number % 3 :] + names[: number % 3]:
            times[name].append(_each(sides[name], counts[name]))
    passes = {
        name: statistics.median(a / b for a, b in zip(times[name], times["forward"], strict=True))
        for name in ("module", "predict")
    }
    return {
        "parameters": sum(p.numel() for p in model.parameters()),
        "input_shape": list(next(iter((*args, *kwargs.values()))).shape),
        "seconds": {name: statistics.median(each) for name, each in times.items()},
        "passes": passes,
        "difference": difference,
        "module": module.explain(),
    }


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench study serving", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=120, help="turns that each side takes")
    parser.add_argument("--model", default=DISTILBERT, help="the language model's name or folder")
    parser.add_argument("--output", type=Path, help="a JSON file to add to; in bench/results")
    options = parser.parse_args(argv)
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.model != DISTILBERT and not options.output:
        parser.error("--model needs --output, so that it does not replace real results")
    output = options.output or RESULTS / "cpu-serving.json"
    records = json.loads(output.read_text()) if output.exists() else {}
    for name in options.cases:
        torch.manual_seed(0)
        record = measure(CASES[name](options.model), options.rounds)
        ratios = ", ".join(f"{side} {ratio:.2f}" for side, ratio in record["passes"].items())
        print(f"{name}: forward {1e3 * record['seconds']['forward']:.3f} ms; in passes, {ratios}")
        records[name] = record | {"environment": next(collect_environment(torch.device("cpu")))}
        output.write_text(json.dumps(records, indent=1) + "\n")
    return 0
