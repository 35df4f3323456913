"""Coverage of the 90% interval with no held-out data, beside laplace-torch's full posterior.

Each set has eight networks: one hidden layer of 50 or two of 64, tanh or ReLU, with and without
weight decay. A quarter of the rows are for testing: at random or, to extrapolate, those with the
largest first column. The RMSE ratio is the posterior mean's over the network's own.

The awkward problems are made up, with one network at each of their sizes. The two large UCI sets
have one network each. laplace-torch is not run on these.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, TensorDataset

import fastlin
from fastlin import metrics

from ..workloads import awkward
from .paper import networks, training, uci
from .paper.results import Results, Row, argument_parser, measured

SETS = ("yacht", "energy", "concrete", "wine")
SPLITS = ("random", "extrapolating")
#: Each network's hidden layers and its learning rate. All take 1,500 full-batch steps of Adam.
SHAPES = {(50,): 1e-2, (64, 64): 3e-3}
ACTIVATIONS = {"tanh": nn.Tanh, "ReLU": nn.ReLU}
DECAYS = (0.0, 1e-4)
#: Each awkward problem, and its numbers of training rows.
AWKWARD = {
    "overfitted": (300, 2000, 6000, 20000),
    "augmented": (500, 2500, 10000, 45000),
    "correlated": (1000, 2500, 10000, 45000),
    "grouped": (1000, 3000, 10000, 45000),
    "mislabelled": (200, 2000, 10000, 45000),
    "uneven": (400, 1500, 10000, 45000),
    "kin8nm": (6000,),
    "protein": (10000, 43000),
}
Pair = tuple[Tensor, Tensor]


def split(table: Tensor, kind: str, seed: int) -> tuple[Pair, Pair]:
    """Three quarters for training, at random or by the first column, and the rest for testing.

    Repeated rows stay in the training data. Test rows that repeat one of those are dropped.
    """
    table = table[torch.randperm(len(table), generator=torch.Generator().manual_seed(seed))]
    if kind == "extrapolating":
        table = table[table[:, 0].argsort(stable=True)]
    train, test = table.tensor_split([3 * len(table) // 4])
    test = test[~(test[:, None] == train).all(2).any(1)]
    return tuple((part[:, :-1].contiguous(), part[:, -1:].contiguous()) for part in (train, test))


def by_fastlin(model: nn.Module, train: Pair, x: Tensor, **settings: str) -> Pair:
    p = fastlin.fit(model, train, "regression", progress=False, **settings).predict(x)
    return p.mean, p.predictive_variance


def by_laplace(model: nn.Module, train: Pair, x: Tensor) -> Pair:
    """Full Laplace over all the weights, at the prior and the noise of its greatest evidence.

    They are found on a grid from one eigendecomposition, as its own search is slow at this size.
    """
    from laplace import Laplace

    fitted = Laplace(model, "regression", "all", "full")
    fitted.fit(DataLoader(TensorDataset(*train), 256))
    values = torch.linalg.eigvalsh(fitted.H.double()).clamp_min(0)
    with torch.no_grad():
        squares = float((model(train[0]) - train[1]).square().sum())
        norm = float(parameters_to_vector(model.parameters()).square().sum())
    # The least ridge is what its float32 Cholesky factor can take.
    ridges = values[-1] * torch.logspace(-7, 1, 257, dtype=torch.float64)
    noises = (squares + ridges * norm) / len(train[0])
    best = (len(train[0]) * noises.log() + (values / ridges[:, None]).log1p().sum(1)).argmin()
    fitted.sigma_noise = float(noises[best].sqrt())
    fitted.prior_precision = float(ridges[best] / noises[best])
    mean, variance = fitted(x)
    return mean, variance[:, 0] + float(noises[best])


METHODS = {
    "fastlin": by_fastlin,
    "fastlin, last layer": partial(by_fastlin, params="last_layer"),
    "laplace-torch": by_laplace,
}


def scores(method: str, model: nn.Module, train: Pair, test: Pair) -> Row:
    mean, variance = METHODS[method](model, train, test[0])
    with torch.no_grad():
        own = metrics.rmse(model(test[0]), test[1])
    return {
        "coverage": metrics.coverage(mean, variance, test[1], 0.9),
        "nll": metrics.gaussian_nll(mean, variance, test[1]) - math.log(2 * math.pi) / 2,
        "rmse_ratio": metrics.rmse(mean, test[1]) / own,
    }


def awkward_problem(name: str, rows: int, data: Path) -> awkward.Problem:
    torch.manual_seed(rows)
    if hasattr(awkward, name):
        return getattr(awkward, name)(rows)
    table = uci.read(data, name)
    table = table[torch.randperm(len(table))][: rows + 2000]
    train, test = ((part[:, :-1].contiguous(), part[:, -1:]) for part in table.tensor_split([rows]))
    return awkward.Problem(train, test, 128, nn.ReLU, 10000)


def network(problem: awkward.Problem, seed: int = 0, cache: Path | None = None) -> nn.Module:
    """Trained by Adam on batches of 128, at a rate that falls to zero."""
    x, widths = problem.train[0], (problem.hidden, problem.hidden, 1)
    build = partial(networks.mlp, (x.shape[1], *widths), problem.activation)
    epochs = math.ceil(problem.steps / math.ceil(len(x) / 128))
    recipe = training.Recipe("adam", 5e-3, epochs, 128, schedule="cosine", shuffle=True)
    trainer = partial(training.train, loss=problem.loss)
    return training.load_or_train(build, problem.train, trainer, recipe, seed, cache)[0]


def table(sets: dict[str, Row]) -> str:
    """For each method and kind of split, the means over the networks, and the least coverage."""
    names = [name for name in SETS if f"{name}, random" in sets]
    lines = [
        f"| split | method | {' | '.join(names)} | mean | least | NLL | RMSE ratio | seconds |",
        "|---" * (len(names) + 7) + "|",
    ]
    for kind, method in product(SPLITS, METHODS):
        each = [
            sets[f"{name}, {kind}"]["methods"].get(method, {}).get("networks") for name in names
        ]
        if not all(each):
            continue
        rows = [row for own in each for row in own]
        figures = [fmean(row["coverage"] for row in own) for own in (*each, rows)]
        figures.append(min(row["coverage"] for row in rows))
        figures += [fmean(row[key] for row in rows) for key in ("nll", "rmse_ratio", "cpu_seconds")]
        lines.append(f"| {kind} | {method} | {' | '.join(f'{x:.2f}' for x in figures)} |")
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser("intervals", __doc__, "intervals")
    parser.add_argument("--sets", nargs="*", choices=SETS, default=list(SETS))
    parser.add_argument("--awkward", nargs="*", choices=AWKWARD, default=list(AWKWARD))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    arguments = parser.parse_args(argv)
    results, steps = Results("intervals", arguments), 30 if arguments.small else 1500
    kinds = list(product(SHAPES, ACTIVATIONS, DECAYS))[: 2 if arguments.small else None]
    for name, kind in product(arguments.sets, SPLITS):
        data, jobs = uci.read(arguments.data, name), []
        for seed, (hidden, activation, decay) in enumerate(kinds):
            train, test = split(data, kind, seed)
            build = partial(networks.mlp, (data.shape[1] - 1, *hidden, 1), ACTIVATIONS[activation])
            recipe = training.Recipe("adam", SHAPES[hidden], steps, len(data), decay)
            trainer = partial(training.train, loss=nn.functional.mse_loss)
            model, _ = training.load_or_train(build, train, trainer, recipe, seed, arguments.cache)
            jobs.append((model, train, test))
        for method in arguments.methods:
            rows = [measured(partial(scores, method, *job)) for job in jobs]
            setup = {"networks": kinds, "steps": steps}
            results.add(f"{name}, {kind}", setup, method, {"networks": rows})
        print(name, kind, "done", flush=True)
    for name in arguments.awkward:
        sizes = (100,) if arguments.small else AWKWARD[name]
        problems = [awkward_problem(name, rows, arguments.data) for rows in sizes]
        jobs = [(network(p, 0, arguments.cache), p.train, p.test) for p in problems]
        for method in (method for method in arguments.methods if method != "laplace-torch"):
            rows = [measured(partial(scores, method, *job)) for job in jobs]
            results.add(name, {"rows": sizes}, method, {"networks": rows})
        print(name, "done", flush=True)
    print(table(results.sets))
