"""How close `SGD(width=...)` comes to the exact descent, on four networks.

The exact descent's mean and variance have no sampling error here: they come from running it on the
kernel J J' in float64. The sketched descent is an ordinary fit with 2,000 samples, which move a
variance by 3%. It runs at the rate that the exact descent finds, with momentum 0.9 and batches of
16. Its width is the one that "auto" gives a fit of ten samples, and then a narrow one.
"""

import argparse
import json
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from sklearn.feature_extraction.text import CountVectorizer
from torch import Tensor, nn

import fastlin

from ..harness.environment import RESULTS, collect_environment
from ..workloads import models
from .closeness import closeness

EPOCHS, NARROW = (3, 10, 100), 2048
_SAMPLES, _BATCH, _MOMENTUM = 2000, 16, 0.9


class Problem(NamedTuple):
    model: nn.Module
    train: Tensor
    test: Tensor
    #: A regression's labels.
    labels: Tensor | None = None
    prior_std: float = 0.01


def _trained(model: nn.Module, x: Tensor, y: Tensor, epochs: int) -> nn.Module:
    loss = nn.functional.mse_loss if y.is_floating_point() else nn.functional.cross_entropy
    optimiser = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(epochs):
        for batch in torch.randperm(len(x)).split(64):
            optimiser.zero_grad()
            output = model(x[batch])
            loss(getattr(output, "logits", output), y[batch]).backward()
            optimiser.step()
    return model.eval()


def _images(path: Path, count: int) -> tuple[Tensor, Tensor]:
    with np.load(path) as arrays:
        x, y = (torch.tensor(arrays[name][:count]) for name in ("x_train", "y_train"))
    return x / 255, y.long().flatten()


def _cnn(folder: Path) -> Problem:
    x, y = _images(folder / "fashion_mnist.npz", 2040)
    model = _trained(models.lenet(10), x[:2000, None], y[:2000], 5)
    return Problem(model, x[:160, None], x[2000:, None])


def _mlp(folder: Path) -> Problem:
    table = torch.tensor(pd.read_csv(folder / "uci" / "concrete.csv.gz").to_numpy()).float()
    table = ((table - table.mean(0)) / table.std(0))[torch.randperm(len(table))]
    x, y = table[:, :-1], table[:, -1:]
    layers = nn.Linear(8, 300), nn.Tanh(), nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 1)
    model = _trained(nn.Sequential(*layers), x[:800], y[:800], 40)
    return Problem(model, x[:800], x[800:], y[:800], prior_std=0.3)


def _resnet(folder: Path) -> Problem:
    import timm

    x, y = _images(folder / "cifar10.npz", 520)
    x = nn.functional.interpolate((x.permute(0, 3, 1, 2) - 0.45) / 0.225, 64, mode="bilinear")
    model: Any = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    with torch.no_grad():
        features = torch.cat([model(part) for part in x[:500].split(50)])
    model.fc = _trained(nn.Linear(512, 10), features, y[:500], 30)
    return Problem(model, x[:48], x[500:])


def _transformer(folder: Path) -> Problem:
    from transformers import GPT2Config, GPT2ForSequenceClassification

    reviews = pd.read_csv(folder / "imdb.csv.gz")
    counter = CountVectorizer(max_features=2000).fit(reviews.text[:2000])
    split, known = counter.build_analyzer(), counter.vocabulary_
    texts = [[1 + known[w] for w in split(text) if w in known] for text in reviews.text[:2500]]
    kept = [number for number, text in enumerate(texts) if len(text) >= 32]
    x = torch.tensor([texts[number][-32:] for number in kept])
    tokens = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    config = GPT2Config(vocab_size=2001, n_positions=32, n_embd=64, n_layer=2, n_head=2, **tokens)
    labels = torch.tensor(reviews.label.to_numpy()[kept])
    model = _trained(GPT2ForSequenceClassification(config), x[:2000], labels[:2000], 3)
    return Problem(model, x[:256], x[-100:])


PROBLEMS: dict[str, tuple[str, Callable[[Path], Problem]]] = {
    "cnn": ("LeNet-5, FashionMNIST", _cnn),
    "mlp": ("MLP regression, concrete", _mlp),
    "resnet": ("pretrained ResNet-18, CIFAR-10", _resnet),
    "transformer": ("two-layer GPT-2, IMDB", _transformer),
}


def exact_descent(problem: Problem, lr: float) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the test outputs' mean and variance, flattened, after each number of `EPOCHS`.

    A sample stays at D + J' (A J D + a), where D is its draw of the prior. The steps move [A a].
    """
    J = fastlin.linearize(problem.model, torch.cat((problem.train, problem.test)), memory="4GB")
    kernel, output = J.gram().double(), J.output.double().flatten()
    each = J.output[0].numel()
    n, step = len(problem.train) * each, _BATCH * each
    del J
    seen, across, tested = kernel[:n, :n], kernel[n:, :n], kernel[n:, n:].diagonal()
    targets = 0 * output[:n] if problem.labels is None else problem.labels.flatten() - output[:n]
    start = torch.cat((torch.eye(n).double(), -targets[:, None]), 1)
    moved, velocity = torch.zeros_like(start), torch.zeros_like(start)
    for epoch in range(1, max(EPOCHS) + 1):
        for at in (slice(first, first + step) for first in range(0, n, step)):
            velocity.mul_(_MOMENTUM)[at] += (start[at] + seen[at] @ moved) / len(start[at])
            moved.sub_(velocity, alpha=lr)
        if epoch in EPOCHS:
            mixed, shift = (across @ moved).split(n, 1)
            variance = tested + ((2 * across + mixed @ seen) * mixed).sum(1)
            yield output[n:] + shift[:, 0], problem.prior_std**2 * variance


def measure(problem: Problem) -> Iterator[dict[str, Any]]:
    """Yield a row for each number of epochs and each width."""
    regression = problem.labels is not None

    def fit(solver: fastlin.SGD, samples: int) -> fastlin.Posterior:
        data = (problem.train, problem.labels) if regression else problem.train
        settings: Any = {"params": "all", "prior_std": problem.prior_std, "batch_size": _BATCH}
        task: Any = "regression" if regression else "classification"
        with warnings.catch_warnings(action="ignore"):  # of short runs and narrow widths
            return fastlin.fit(
                problem.model,
                data,
                task,
                solver=solver,
                samples=samples,
                progress=False,
                **settings,
            )

    def said(posterior: fastlin.Posterior, pattern: str) -> float:
        found = re.search(pattern, posterior.explain())
        return float(found[1].replace(",", "")) if found else 0.0

    lr = fit(fastlin.SGD(epochs=1), 1).report.lr
    assert lr is not None
    for epochs, (mean, variance) in zip(EPOCHS, exact_descent(problem, lr), strict=True):
        trial = fit(fastlin.SGD(lr, _MOMENTUM, epochs, width="auto", keep_rows=True), 10)
        for auto, width in (True, int(said(trial, r"to width ([\d,]+)"))), (False, NARROW):
            posterior = fit(fastlin.SGD(lr, _MOMENTUM, epochs, width=width), _SAMPLES)
            found = posterior.predict(problem.test)
            errors = (found.mean.flatten() - mean).square() / variance
            yield closeness(found.variance.flatten().numpy(), variance.numpy()) | {
                "epochs": epochs,
                "auto": auto,
                "width": width,
                "removed": said(posterior, r"removed ([\d,]+)"),
                "gain": said(posterior, r"multiplied by ([\d.]+)"),
                "mean_error": float(errors.mean().sqrt()),
            }


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench study descent", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the data sets")
    parser.add_argument("--cases", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    default = RESULTS / "descent.json"
    parser.add_argument("--output", type=Path, default=default, help="a JSON file to add to")
    options = parser.parse_args(argv)
    environment = next(collect_environment(torch.device("cpu")))
    for name in options.cases:
        torch.manual_seed(0)
        title, build = PROBLEMS[name]
        problem, rows = build(options.data), []
        for row in measure(problem):
            rows.append(row)
            print(name, row, flush=True)
        records = json.loads(options.output.read_text()) if options.output.exists() else {}
        records[name] = {"title": title, "examples": len(problem.train), "rows": rows}
        records[name]["environment"] = environment
        options.output.write_text(json.dumps(records, indent=1) + "\n")
    return 0
