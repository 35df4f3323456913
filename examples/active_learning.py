"""Choosing which digits to label, with a posterior that takes in each choice before the next.

Each round trains a small network on the labelled images and picks ten more from a pool, by the
variance of its logits. The ten most uncertain tend to be alike. So `update` adds each pick to the
posterior, which lowers the variance of its look-alikes; a classifier's update needs no label. Run
it as `python examples/active_learning.py`.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn

import fastlin

POOL, FIRST, EACH = 900, 20, 10


def train(x: Tensor, y: Tensor, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(80):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimiser.step()
    return model.eval()


def doubt(posterior: fastlin.Posterior, pool: Tensor, taken: list[int]) -> Tensor:
    variance = posterior.predict(pool, batch_size=len(pool)).variance.mean(1)
    return variance.index_fill(0, torch.tensor(taken), -torch.inf)


def with_updates(model: nn.Module, pool: Tensor, taken: list[int]) -> list[int]:
    posterior, picks = fastlin.fit(model, pool[taken], "classification"), []
    for _ in range(EACH):
        picks.append(int(doubt(posterior, pool, taken + picks).argmax()))
        posterior.update(pool[picks[-1:]])
    return picks


def all_at_once(model: nn.Module, pool: Tensor, taken: list[int]) -> list[int]:
    posterior = fastlin.fit(model, pool[taken], "classification")
    return doubt(posterior, pool, taken).topk(EACH).indices.tolist()


def at_random(model: nn.Module, pool: Tensor, taken: list[int]) -> list[int]:
    return [place for place in range(len(pool)) if place not in taken][:EACH]  # it is shuffled


METHODS = {
    "variance, with updates": (with_updates, "#c23b4b"),
    "variance, ten at once": (all_at_once, "#e39b2d"),
    "random": (at_random, "#4878a8"),
}


def accuracies(method: str, seed: int, rounds: int) -> list[float]:
    """On the images outside the pool, before each round and after the last."""
    digits, generator = load_digits(), torch.Generator().manual_seed(seed)
    order = torch.randperm(len(digits.target), generator=generator)
    x, y = torch.tensor(digits.data / 16).float()[order], torch.tensor(digits.target)[order]
    taken, found = list(range(FIRST)), []
    for done in range(rounds + 1):
        model = train(x[taken], y[taken], seed)
        found.append(float((model(x[POOL:]).argmax(1) == y[POOL:]).float().mean()))
        if done < rounds:
            taken += METHODS[method][0](model, x[:POOL], taken)
    return found


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("active-learning.png"))
    parser.add_argument("--seeds", type=int, default=6, help="default: 6")
    parser.add_argument("--rounds", type=int, default=6, help="default: 6")
    options = parser.parse_args(argv)
    if not options.plot.parent.is_dir():
        parser.error(f"there is no folder {options.plot.parent} for the plot")
    if options.seeds < 2 or options.rounds < 1:
        parser.error("it takes at least two seeds and one round")

    labels = [FIRST + EACH * done for done in range(options.rounds + 1)]
    figure = Figure((6.4, 4), layout="constrained")
    ax = figure.subplots()
    print(f"Accuracy with {labels[-1]} labels, and its standard error over {options.seeds} seeds:")
    for method, (_, colour) in METHODS.items():
        runs = [accuracies(method, seed, options.rounds) for seed in range(options.seeds)]
        percent = 100 * torch.tensor(runs)
        mean, error = percent.mean(0), percent.std(0) / options.seeds**0.5
        ax.plot(labels, mean, "o-", color=colour, label=method, markersize=4)
        ax.fill_between(labels, mean - error, mean + error, color=colour, alpha=0.2, linewidth=0)
        print(f"{method:24}{mean[-1]:6.1f}% {error[-1]:4.1f}")
    title = f"Digits: the mean of {options.seeds} seeds, with one standard error"
    ax.set(xlabel="labelled images", ylabel="test accuracy (%)")
    ax.set_title(title, loc="left", fontweight="bold")
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False, loc="lower right")
    figure.savefig(options.plot, dpi=130)
    print(f"Saved {options.plot}")


if __name__ == "__main__":
    main()
