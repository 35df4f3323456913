"""Bayesian optimisation with a network and fastlin, beside BoTorch's own GP and random search.

Both models choose four points a round by qLogEI, from the same initial points: 60 evaluations in
all on Branin, and 80 on Hartmann-6. Each round trains a new network, with two tanh layers of 50,
and fastlin has its defaults.
"""

import argparse
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
from botorch.acquisition import qLogExpectedImprovement
from botorch.exceptions import BotorchWarning
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.model import Model
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from botorch.test_functions import Branin, Hartmann, SyntheticTestFunction
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import Tensor, nn

import fastlin
from fastlin.integrations.botorch import FastlinModel

from .paper.results import Results, Row


class Problem(NamedTuple):
    function: type[SyntheticTestFunction]
    initial: int
    rounds: int


PROBLEMS = {"Branin": Problem(Branin, 8, 13), "Hartmann-6": Problem(Hartmann, 12, 17)}
#: Points in a round, and the settings of the search for them, which both models share.
BATCH, SAMPLES, RESTARTS, RAW_SAMPLES, ITERATIONS = 4, 128, 4, 256, 50
WIDTH, STEPS, LR = 50, 300, 1e-2
#: The table also gives the median regret after so many rounds.
EARLY = 6


class Centred(nn.Module):
    """From the unit cube to one about zero."""

    def forward(self, x: Tensor) -> Tensor:
        return 4 * x - 2


def trained(x: Tensor, y: Tensor) -> nn.Module:
    network = nn.Sequential(
        *(Centred(), nn.Linear(x.shape[1], WIDTH), nn.Tanh()),
        *(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1)),
    )
    optimiser = torch.optim.Adam(network.parameters(), LR, fused=True)
    for _ in range(STEPS):
        optimiser.zero_grad()
        nn.functional.mse_loss(network(x.float()), y.float()).backward()
        optimiser.step()
    return network


def by_fastlin(x: Tensor, y: Tensor) -> Model:
    return FastlinModel(fastlin.fit(trained(x, y), (x, y), "regression", progress=False))


def by_gp(x: Tensor, y: Tensor) -> Model:
    model = SingleTaskGP(x, y)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


METHODS = {"fastlin": by_fastlin, "SingleTaskGP": by_gp, "random": None}


def proposed(surrogate: Callable[[Tensor, Tensor], Model] | None, x: Tensor, y: Tensor) -> Tensor:
    """The next points in the unit cube, to make `y` large."""
    if surrogate is None:
        return torch.rand(BATCH, x.shape[1], dtype=x.dtype)
    y = (y - y.mean()) / y.std()
    sampler = SobolQMCNormalSampler(torch.Size([SAMPLES]))
    acquisition = qLogExpectedImprovement(surrogate(x, y), y.max(), sampler)
    cube = torch.stack((torch.zeros_like(x[0]), torch.ones_like(x[0])))
    options = {"maxiter": ITERATIONS}
    return optimize_acqf(
        acquisition,
        cube,
        BATCH,
        RESTARTS,
        RAW_SAMPLES,
        options,
        retry_on_optimization_warning=False,
    )[0]


def regrets(problem: Problem, method: str, seed: int) -> list[float]:
    """The best value less the optimum, after the initial points and after each round."""
    function = problem.function()
    low, high = function.bounds
    torch.manual_seed(seed)
    x, found = torch.rand(problem.initial, function.dim, dtype=torch.float64), []
    while True:
        y = function(low + (high - low) * x)
        found.append(float(y.min()) - function.optimal_value)
        if len(found) > problem.rounds:
            return found
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", BotorchWarning)
            x = torch.cat((x, proposed(METHODS[method], x, -y[:, None])))


def table(sets: dict[str, Row]) -> str:
    """Median regrets, the final ones' range, and on how many seeds a method ended ahead."""
    lines = [
        f"| problem | method | round {EARLY} | end | range | beats random | beats the GP |",
        "|---" * 7 + "|",
    ]
    for name, found in sets.items():
        final = {m: [run[-1] for run in row["regrets"]] for m, row in found["methods"].items()}
        for method, own in final.items():
            wins = [
                f"{sum(a < b for a, b in zip(own, final[other], strict=True))} of {len(own)}"
                if other in final and other != method
                else ""
                for other in ("random", "SingleTaskGP")
            ]
            early = median(run[: EARLY + 1][-1] for run in found["methods"][method]["regrets"])
            figures = f"{early:.2g}", f"{median(own):.2g}", f"{min(own):.2g} to {max(own):.2g}"
            lines.append(f"| {' | '.join((name, method, *figures, *wins))} |")
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench study optimisation", description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", nargs="+", type=int, default=list(range(5)))
    parser.add_argument(
        "--output", type=Path, help="the JSON file; bench/results/optimisation.json"
    )
    parser.add_argument("--small", action="store_true", help="a smoke test, of one round")
    arguments = parser.parse_args(argv)
    results = Results("optimisation", arguments)
    for name in arguments.problems:
        problem = PROBLEMS[name]._replace(rounds=1) if arguments.small else PROBLEMS[name]
        setup = {"initial": problem.initial, "rounds": problem.rounds, "batch": BATCH}
        setup |= {"seeds": arguments.seeds, "acquisition": "qLogEI"}
        for method in arguments.methods:
            runs = [regrets(problem, method, seed) for seed in arguments.seeds]
            results.add(name, setup, method, {"regrets": runs})
            print(name, method, "done", flush=True)
    print(table(results.sets))
