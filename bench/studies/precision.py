"""How far `dtype=torch.bfloat16` moves the predictive variance.

Each model is fitted twice, with the same noise, batches and learning rate. The figures are
relative differences between the two variances, over every output of every test input.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import fastlin

from ..harness.environment import RESULTS, collect_environment
from ..workloads import models

_TRAINING, _TESTS, _BATCH = 320, 160, 32


def _trained(model: nn.Module, x: Tensor, y: Tensor) -> nn.Module:
    optimiser = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(20):
        for batch in torch.randperm(len(x)).split(_BATCH):
            optimiser.zero_grad()
            output = model(x[batch])
            nn.functional.cross_entropy(getattr(output, "logits", output), y[batch]).backward()
            optimiser.step()
    return model


def _jobs() -> Iterator[tuple[str, nn.Module, Tensor]]:
    """Small networks trained on scikit-learn's digits, with the inputs in the form each takes."""
    digits = load_digits()
    pixels, labels = torch.tensor(digits.images)[:, None], torch.tensor(digits.target)
    large = nn.functional.interpolate(pixels.float() / 16, 28, mode="bilinear")
    torch.manual_seed(0)
    for name, model, x in (
        ("LeNet-5", models.lenet(10), large),
        ("two-block ResNet", models.resnet((), False, 10, True), large.expand(-1, 3, -1, -1)),
        ("two-layer GPT-2, pixels as tokens", models.gpt2(10, True), pixels.flatten(1).long()),
    ):
        yield name, _trained(model, x[:_TRAINING], labels[:_TRAINING]), x


def _variance(model: nn.Module, x: Tensor, params: str, **settings: Any) -> tuple[Tensor, float]:
    settings |= {"params": params, "batch_size": _BATCH, "progress": False}
    posterior = fastlin.fit(model, x[:_TRAINING], "classification", **settings)
    return posterior.predict(x[-_TESTS:]).variance, posterior.report.lr


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench study precision", description=__doc__)
    default = RESULTS / "precision.json"
    parser.add_argument("--output", type=Path, default=default, help="the JSON file")
    output = parser.parse_args(argv).output
    rows = []
    for name, model, x in _jobs():
        for params in ("all", "last_layer"):
            exact, lr = _variance(model, x, params, solver=fastlin.SGD(epochs=5))
            same = fastlin.SGD(lr, epochs=5)
            others = {
                "bfloat16": _variance(model, x, params, solver=same, dtype=torch.bfloat16)[0],
                "another seed": _variance(model, x, params, solver=same, seed=1)[0],
            }
            for change, variance in others.items():
                shifts = (variance / exact - 1).abs()
                median, most = shifts.median().item(), shifts.max().item()
                rows.append(
                    {
                        "model": name,
                        "params": params,
                        "change": change,
                        "median": median,
                        "largest": most,
                    }
                )
                print(f"{name:35}{params:12}{change:14}median {median:7.2%}  largest {most:7.1%}")
    environment = next(collect_environment(torch.device("cpu")))
    output.write_text(json.dumps({"environment": environment, "shifts": rows}, indent=1) + "\n")
