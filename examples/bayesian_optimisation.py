"""Bayesian optimisation of the Branin function, with a small network as the surrogate.

Each round trains the network on the points so far, fits its posterior at fastlin's defaults, and
lets BoTorch choose the next two. Run it as `python examples/bayesian_optimisation.py`.
"""

import argparse
from pathlib import Path

import torch
from botorch.acquisition import qLogExpectedImprovement
from botorch.optim import optimize_acqf
from botorch.test_functions import Branin
from matplotlib.figure import Figure
from torch import Tensor, nn

import fastlin
from fastlin.integrations.botorch import FastlinModel

INITIAL, BATCH, RANDOM_RUNS = 8, 2, 1000
BRANIN, BOUNDS = Branin(), torch.tensor([[-2.0, -2.0], [2.0, 2.0]], dtype=torch.float64)
BLUE, GREY = "#4878a8", "#888888"


def regret(x: Tensor) -> Tensor:
    """How far the function is above its minimum, with its domain scaled to `BOUNDS`."""
    low, high = BRANIN.bounds
    return BRANIN(low + (high - low) * (x + 2) / 4) - BRANIN.optimal_value


def uniform(*shape: int) -> Tensor:
    return 4 * torch.rand(*shape, 2, dtype=torch.float64) - 2


def train(x: Tensor, y: Tensor) -> nn.Sequential:
    model = nn.Sequential(
        nn.Linear(2, 50), nn.Tanh(), nn.Linear(50, 50), nn.Tanh(), nn.Linear(50, 1)
    ).double()
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(300):
        optimiser.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimiser.step()
    return model


def propose(x: Tensor, values: Tensor) -> Tensor:
    y = ((values.mean() - values) / values.std())[:, None]  # BoTorch maximises
    posterior = fastlin.fit(train(x, y), (x, y), "regression")
    acquisition = qLogExpectedImprovement(FastlinModel(posterior), best_f=y.max())
    return optimize_acqf(acquisition, BOUNDS, BATCH, 4, 256, options={"maxiter": 50})[0]


def plot(x: Tensor, best: Tensor, random: Tensor) -> Figure:
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    side = torch.linspace(-2, 2, 120, dtype=torch.float64)
    heights = regret(torch.cartesian_prod(side, side)).log1p().view(120, 120).T
    left.contourf(side, side, heights, 14, cmap="Greys", alpha=0.6)
    left.scatter(*x[:INITIAL].T, color="white", edgecolors="#222222", label="initial")
    left.scatter(*x[INITIAL:].T, color=BLUE, edgecolors="white", label="chosen", clip_on=False)
    left.set(xticks=[], yticks=[])
    left.set_title("The points tried; lighter is better", loc="left", fontweight="bold")
    left.legend(loc="upper right")

    count, best, random = range(INITIAL, len(x) + 1), best[INITIAL - 1 :], random[:, INITIAL - 1 :]
    low, middle, high = random.quantile(random.new_tensor([0.1, 0.5, 0.9]), 0)
    right.fill_between(count, low, high, step="post", color=GREY, alpha=0.2, linewidth=0)
    right.step(count, middle, where="post", color=GREY, label="random: median, and 10% to 90%")
    right.step(count, best, where="post", color=BLUE, linewidth=2, label="fastlin: this run")
    right.set(yscale="log", xlabel="evaluations")
    right.set_title("The best so far, above the minimum", loc="left", fontweight="bold")
    right.spines[["top", "right"]].set_visible(False)
    right.legend(loc="lower left", frameon=False)
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=14, help="default: 14")
    parser.add_argument(
        "--plot", type=Path, default=Path("optimisation.png"), help="default: optimisation.png"
    )
    options = parser.parse_args(argv)
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not options.plot.parent.is_dir():
        parser.error(f"there is no folder {options.plot.parent} for the plot")

    torch.manual_seed(0)
    x = uniform(INITIAL)
    values = regret(x)
    others = regret(uniform(RANDOM_RUNS, BATCH * options.rounds))
    random = torch.cat((values.expand(RANDOM_RUNS, -1), others), 1).cummin(1).values
    print("The best value so far, less the minimum\nevaluations   fastlin   random (median)")
    for _ in range(options.rounds):
        new = propose(x, values)
        x, values = torch.cat((x, new)), torch.cat((values, regret(new)))
        print(f"{len(x):11} {values.min():9.3f} {random[:, len(x) - 1].median():8.3f}")
    plot(x, values.cummin(0).values, random).savefig(options.plot, dpi=110)
    print(f"Saved {options.plot}")


if __name__ == "__main__":
    main()
