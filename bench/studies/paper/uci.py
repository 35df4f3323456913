"""Table 1, regression on eight UCI sets.

Splits are 70/15/15. The networks follow the paper's Table 6, in float32 where it has float64, with
the batches of its authors' programs. Targets are standardised, and the NLL leaves out its constant,
as the paper's does. Energy's target is the heating load and naval's the compressor's decay, each
without the other target, and wine is the red. The paper gives no batch sizes, on which its
settings' results for ccpp, kin8nm, naval and protein depend: --batch and the whole: methods vary
them.
"""

import dataclasses
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import fastlin
from fastlin import metrics
from fastlin.compat.util import ternary_search

from . import networks, tables, training
from .results import Results, Row, argument_parser, measured, solver_note
from .training import Recipe, load_or_train

#: The paper's NLL leaves this out.
_CONSTANT = math.log(2 * math.pi) / 2
METHODS = ("paper:last_layer", "paper:all", "defaults:last_layer", "defaults:all")
#: The paper's settings with full-batch descent, which Appendix H may be describing.
_WHOLE = ("whole:last_layer", "whole:all")


@dataclasses.dataclass(frozen=True)
class Setup:
    hidden: tuple[int, ...]
    recipe: Recipe
    glm_epochs: int
    splits: int


#: Table 6.
SETUPS = {
    "energy": Setup((150,), Recipe("adam", 0.01, 1500, 1000, 1e-5, "poly"), 150, 10),
    "concrete": Setup((150,), Recipe("adam", 0.01, 1000, 1000, 1e-5, "poly"), 100, 10),
    "yacht": Setup((100,), Recipe("adam", 0.01, 1000, 1000, 1e-5, "poly"), 100, 10),
    "wine": Setup((100,), Recipe("sgd", 0.01, 100, 1000, 1e-4), 10, 10),
    "ccpp": Setup((100, 100), Recipe("adam", 0.01, 100, 1000, 1e-5, "poly"), 10, 5),
    "kin8nm": Setup((100, 100), Recipe("sgd", 0.01, 500, 1000, 1e-5), 50, 5),
    "naval": Setup((150, 150), Recipe("sgd", 0.01, 150, 1000, 1e-4), 15, 5),
    "protein": Setup((150, 200, 150), Recipe("sgd", 0.01, 250, 200, 1e-4), 25, 3),
}


class Split(NamedTuple):
    train: tuple[Tensor, Tensor]
    validation: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor]


def read(folder: Path, name: str) -> Tensor:
    """The set's rows, with each column standardised over all of them, as the paper does."""
    table = np.loadtxt(folder / "uci" / f"{name}.csv.gz", delimiter=",", skiprows=1)
    varies = np.ptp(table, axis=0) > 0  # a constant column's deviation is rounding, and not zero
    scaled = (table - table.mean(0)) / np.where(varies, table.std(0), 1) * varies
    return torch.tensor(scaled, dtype=torch.float32)


def split(table: Tensor, seed: int) -> Split:
    order = torch.randperm(len(table), generator=torch.Generator().manual_seed(seed))
    parts = table[order].tensor_split((int(0.7 * len(table)), int(0.85 * len(table))))
    return Split(*((part[:, :-1].contiguous(), part[:, -1:].contiguous()) for part in parts))


def network(setup: Setup, data: Split, seed: int, cache: Path | None) -> tuple[nn.Module, float]:
    build = partial(networks.regressor, (data.train[0].shape[1], *setup.hidden, 1))
    return load_or_train(build, data.train, training.train_tanh_mlp, setup.recipe, seed, cache)


def _scores(mean: Tensor, variance: Tensor, target: Tensor) -> Row:
    return {
        "rmse": metrics.rmse(mean, target),
        "nll": metrics.gaussian_nll(mean, variance, target) - _CONSTANT,
        "ece": metrics.regression_ece(mean, variance, target),
        "coverage_95": metrics.coverage(mean, variance, target, 0.95),
    }


def at_paper_settings(
    model: nn.Module, data: Split, params: str, setup: Setup, seed: int, whole: bool = False
) -> Row:
    """Algorithm 1, then the paper's search for the scale of least validation ECE.

    With `whole`, each step of descent takes all the training data.
    """
    posterior = fastlin.fit(
        model,
        data.train,
        "regression",
        params=params,
        samples=10,
        prior_std=0.01,
        seed=seed,
        solver=fastlin.SGD(lr=0.01, momentum=0.9, epochs=setup.glm_epochs),
        batch_size=len(data.train[0]) if whole else setup.recipe.batch,
        progress=False,
    )
    held, tested = posterior.predict(data.validation[0]), posterior.predict(data.test[0])
    mean, variance, target = held.mean, held.variance, data.validation[1]
    scale = ternary_search(
        lambda scale: metrics.regression_ece(mean, scale**2 * variance, target), 0.01, 1e4, 100
    )
    return _scores(tested.mean, scale**2 * tested.variance, data.test[1]) | {"scale": scale}


def at_defaults(model: nn.Module, data: Split, params: str, seed: int) -> Row:
    posterior = fastlin.fit(
        model, data.train, "regression", params=params, seed=seed, progress=False
    )
    solver = solver_note(posterior)
    tested = posterior.calibrate(data.validation).predict(data.test[0])
    return _scores(tested.mean, tested.predictive_variance, data.test[1]) | {
        "prior_std": posterior.prior_std,
        "noise_std": posterior.noise_std,
        "solver": solver,
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser("paper-uci", __doc__, "paper-uci")
    parser.add_argument("--sets", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--methods", nargs="*", choices=METHODS + _WHOLE, default=METHODS)
    parser.add_argument(
        "--batch", type=int, help="of training and of SGD, in place of the programs'"
    )
    parser.add_argument("--splits", type=int, help="how many; left out, 10, 5 or 3 by the set")
    arguments = parser.parse_args(argv)
    results = Results("paper-uci", arguments)
    for name in arguments.sets:
        setup, table = SETUPS[name], read(arguments.data, name)
        if arguments.small:
            recipe = dataclasses.replace(setup.recipe, epochs=30)
            setup, table = Setup((16,), recipe, 20, 2), table[:200]
        recipe = dataclasses.replace(setup.recipe, batch=arguments.batch or setup.recipe.batch)
        setup = dataclasses.replace(setup, recipe=recipe, splits=arguments.splits or setup.splits)
        splits = [split(table, seed) for seed in range(setup.splits)]
        models = [network(setup, data, seed, arguments.cache) for seed, data in enumerate(splits)]
        described = dataclasses.asdict(setup) | {"rows": len(table)}
        with torch.no_grad():
            rows = [
                {"rmse": metrics.rmse(model(data.test[0]), data.test[1]), "cpu_seconds": seconds}
                for (model, seconds), data in zip(models, splits, strict=True)
            ]
        results.add(name, described, "network", {"splits": rows})
        for method in arguments.methods:
            settings, params = method.split(":")
            paper = partial(at_paper_settings, setup=setup, whole=settings == "whole")
            run = at_defaults if settings == "defaults" else paper
            rows = [
                measured(partial(run, model, data, params, seed=seed))
                for seed, ((model, _), data) in enumerate(zip(models, splits, strict=True))
            ]
            results.add(name, described, method, {"splits": rows})
            print(name, method, "done", flush=True)
    print(tables.uci(results.sets))
    if set(arguments.methods) & set(_WHOLE):
        print(f"\n{tables.whole_batches(results.sets)}")
