"""A guard for a digit classifier that has never seen an 8, a 9 or a digit on its side.

Trains a small network on scikit-learn's digits, builds a guard at fastlin's defaults, and compares
it with the free scores at finding mistakes and unfamiliar images. Run it as
`python examples/digits.py`.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure, SubFigure
from sklearn.datasets import load_digits
from torch import Tensor, nn

import fastlin

KNOWN, TRAINING, HELD_OUT, BATCH = 8, 300, 600, 50
COLOURS = {"right": "#4878a8", "wrong": "#e39b2d", "8 or 9": "#c23b4b", "on its side": "#7a4ea3"}
DOUBT = "The softmax's doubt: 1 - top probability"
Labelled = tuple[Tensor, Tensor]


def load() -> tuple[list[Labelled], dict[str, Tensor]]:
    """Training, held-out and test data of the known digits; and two sets of unfamiliar images."""
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    x = torch.tensor(digits.images, dtype=torch.float32)[order, None] / 16
    y = torch.tensor(digits.target)[order]
    known, cuts = y < KNOWN, (TRAINING, TRAINING + HELD_OUT)
    parts = list(zip(x[known].tensor_split(cuts), y[known].tensor_split(cuts), strict=True))
    return parts, {"8 or 9": x[~known], "on its side": parts[-1][0].rot90(1, (2, 3))}


def trained(x: Tensor, y: Tensor) -> nn.Sequential:
    model = nn.Sequential(
        *(nn.Flatten(), nn.Linear(64, 256), nn.ReLU()),
        *(nn.Linear(256, 256), nn.ReLU()),
        nn.Linear(256, KNOWN),
    )
    optimiser = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for _ in range(60):
        for batch in torch.randperm(len(x)).split(BATCH):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
            optimiser.step()
    return model.eval()


def scores_of(model: nn.Module, guard: fastlin.Guard, x: Tensor) -> dict[str, Tensor]:
    with torch.no_grad():
        doubt = 1 - model(x).double().softmax(1).amax(1)
    return {DOUBT: doubt, "The guard's novelty": guard.check(x).novelty}


def plot_scores(
    panel: SubFigure,
    scores: dict[str, Tensor],
    held_out: dict[str, Tensor],
    groups: dict[str, Tensor],
) -> None:
    """Each group's scores, with a line that 5% of the `held_out` scores are past."""
    jitter = np.random.default_rng(0)
    axes = panel.subplots(1, len(scores), sharey=True)
    for ax, (title, score) in zip(axes, scores.items(), strict=True):
        limit = float(held_out[title].quantile(0.95, interpolation="higher"))
        ax.axvline(limit, color="#222222", linewidth=1)
        for row, (group, members) in enumerate(groups.items()):
            points, colour = score[members].numpy(), COLOURS[group]
            heights = row + jitter.uniform(-0.28, 0.28, len(points))
            alpha = 0.9 if len(points) < 100 else 0.3
            ax.scatter(points, heights, s=9, color=colour, alpha=alpha, linewidths=0)
            share, edge = f" {(points > limit).mean():.0%}", ax.get_yaxis_transform()
            ax.text(1, row, share, color=colour, fontweight="bold", va="center", transform=edge)
        ax.set_yticks(range(len(groups)), [f"{g}\n({int(m.sum())})" for g, m in groups.items()])
        ax.set_title(title, loc="left", fontweight="bold")
        ax.set(xscale="log", xlabel="in bold: the share past the line, set for 5% false alarms")
        ax.spines[["top", "right", "left"]].set_visible(False)
        ax.tick_params(left=False)


def plot_digits(panel: SubFigure, x: Tensor, labels: list[str], colours: list[str]) -> None:
    title = "The softmax is over 99% sure of each label below. The guard flags each as unfamiliar."
    panel.suptitle(title, x=0.005, ha="left", fontsize=10)
    for ax, image, label, colour in zip(panel.subplots(1, len(x)), x, labels, colours, strict=True):
        ax.imshow(image[0], cmap="gray_r")
        ax.set(xticks=[], yticks=[])
        ax.set_xlabel(label, color=colour, fontweight="bold", labelpad=2)
        ax.spines[:].set(color=colour, linewidth=2)


def picture(
    model: nn.Module,
    guard: fastlin.Guard,
    held_out: Tensor,
    test: Labelled,
    unfamiliar: dict[str, Tensor],
) -> Figure:
    sets = [test[0], *unfamiliar.values()]
    x = torch.cat(sets)
    source = torch.cat([torch.full((len(images),), at) for at, images in enumerate(sets)])
    verdict, familiar = guard.check(x), source == 0
    right = familiar.masked_scatter(familiar, verdict.label[familiar] == test[1])
    groups = {"right": right, "wrong": familiar & ~right}
    groups |= {name: source == at for at, name in enumerate(unfamiliar, 1)}
    scores = scores_of(model, guard, x)

    figure = Figure(figsize=(11, 5), layout="constrained")
    top, bottom = figure.subfigures(2, 1, height_ratios=(3, 1), hspace=0.05, squeeze=False).flat
    plot_scores(top, scores, scores_of(model, guard, held_out), groups)
    fooled = ((scores[DOUBT] < 0.01) & verdict.unfamiliar(false_alarms=0.05)).nonzero()[:, 0]
    chosen = fooled[torch.randperm(len(fooled))[:16]]
    colours = [next(COLOURS[g] for g, members in groups.items() if members[i]) for i in chosen]
    plot_digits(bottom, x[chosen], [f'"{int(digit)}"' for digit in verdict.label[chosen]], colours)
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("demo.png"), help="default: demo.png")
    plot = parser.parse_args(argv).plot
    if not plot.parent.is_dir():
        parser.error(f"there is no folder {plot.parent} for the plot")

    torch.manual_seed(0)
    torch.set_num_threads(1)  # the network is too small to gain from more
    (train, held_out, test), unfamiliar = load()
    model = trained(*train)
    print(f"Trained on {TRAINING} images of the digits 0 to {KNOWN - 1}; {HELD_OUT} held out.\n")

    guard = fastlin.guard(model, train, held_out, progress=False)
    report = guard.evaluate(test, unfamiliar=unfamiliar, level=0.99)
    print(report)

    report.save(page := plot.with_suffix(".html"))
    picture(model, guard, held_out[0], test, unfamiliar).savefig(plot, dpi=130)
    print(f"\nSaved {plot}, and the report as {page}")


if __name__ == "__main__":
    main()
