"""Error bars for a digit classifier that has never seen an 8 or a 9.

Trains a small network on scikit-learn's digits, samples its last-layer and full-network posteriors,
and scores how well their variance picks out mistakes and unfamiliar digits. torch.func then does
the same job, for the time. Run it in the checkout: `python examples/digits.py`.
"""

import argparse
import sys
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure, SubFigure
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

import fastlin

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # bench is not installed
from bench.workloads.baseline import TorchFuncSampler

KNOWN, TRAINING, BATCH = 8, 600, 50
SAMPLES, PRIOR_STD, MOMENTUM = 10, 0.01, 0.9
POSTERIORS = {"last_layer": "last layer", "all": "full network"}
COLOURS = {"right": "#4878a8", "wrong": "#e39b2d", "unfamiliar": "#c23b4b"}


@dataclass
class Result:
    variance: Tensor
    seconds: float
    torch_func_seconds: float
    gap: float


def load() -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Training images and labels, then test ones, which include every 8 and 9."""
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    x = torch.tensor(digits.images, dtype=torch.float32)[order, None] / 16
    y = torch.tensor(digits.target)[order]
    training = (y < KNOWN) & ((y < KNOWN).cumsum(0) <= TRAINING)
    return x[training], y[training], x[~training], y[~training]


def train(x: Tensor, y: Tensor) -> nn.Sequential:
    model = nn.Sequential(
        *(nn.Flatten(), nn.Linear(64, 256), nn.ReLU()),
        *(nn.Linear(256, 256), nn.ReLU()),
        nn.Linear(256, KNOWN),
    )
    optimiser = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for _ in range(30):
        for batch in torch.randperm(len(x)).split(BATCH):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
            optimiser.step()
    return model.eval()


def with_fastlin(
    model: nn.Sequential, params: str, batches: list[Tensor], test: Tensor, epochs: int
) -> tuple[Tensor, float]:
    """Sampled logits (T, N, C), and the learning rate that fastlin found."""
    posterior = fastlin.fit(
        model,
        batches,
        task="classification",
        params=params,
        samples=SAMPLES,
        prior_std=PRIOR_STD,
        seed=0,
        solver=fastlin.SGD(momentum=MOMENTUM, epochs=epochs),
        progress=False,
    )
    return posterior.predict(test).samples, posterior.report.lr


@torch.no_grad()
def with_torch_func(
    model: nn.Sequential, params: str, batches: list[Tensor], test: Tensor, epochs: int, lr: float
) -> Tensor:
    """The same samples, from the same noise. Last-layer features are computed once."""
    body, sampled = (nn.Identity(), model) if params == "all" else (model[:-1], model[-1])
    sampler = TorchFuncSampler(
        sampled, samples=SAMPLES, prior_std=PRIOR_STD, seed=0, lr=lr, momentum=MOMENTUM
    )
    for inputs in [body(batch) for batch in batches] * epochs:
        sampler.step(inputs)
    return sampler.predict(body(test))


def compare(model: nn.Sequential, params: str, x: Tensor, test: Tensor, epochs: int) -> Result:
    """Fit and predict both ways, each after a warm-up on one batch."""
    batches = list(x.split(BATCH))
    lr = with_fastlin(model, params, batches[:1], batches[0], 1)[1]
    with_torch_func(model, params, batches[:1], batches[0], 1, lr)

    start = time.perf_counter()
    ours, lr = with_fastlin(model, params, batches, test, epochs)
    middle = time.perf_counter()
    theirs = with_torch_func(model, params, batches, test, epochs, lr)
    end = time.perf_counter()

    with torch.no_grad():
        logits = model(test)
    gap = float((ours - theirs).norm() / (theirs - logits).norm())
    if not gap < 0.01:
        raise SystemExit(f"fastlin and torch.func disagree by {gap:.2g} of the samples' spread")
    # In float32, a confident prediction's probability would round to 1 in every sample.
    variance = ours.double().softmax(-1).var(0).gather(1, logits.argmax(1, keepdim=True))[:, 0]
    return Result(variance, middle - start, end - middle, gap)


def auroc(score: Tensor, positive: Tensor, negative: Tensor) -> float:
    either = positive | negative
    return float(roc_auc_score(positive[either], score[either]))


def plot_variances(panel: SubFigure, results: dict[str, Result], groups: dict[str, Tensor]) -> None:
    logs = {name: r.variance.clamp(min=1e-30).log10().numpy() for name, r in results.items()}
    jitter = np.random.default_rng(0)
    axes = panel.subplots(1, len(results), sharex=True, sharey=True)
    for ax, (name, values) in zip(axes, logs.items(), strict=True):
        for row, (group, members) in enumerate(groups.items()):
            points = values[members.numpy()]
            heights = row + jitter.uniform(-0.28, 0.28, len(points))
            alpha = 0.9 if len(points) < 100 else 0.4
            ax.scatter(points, heights, s=11, color=COLOURS[group], alpha=alpha, linewidths=0)
            ax.vlines(np.median(points), row - 0.38, row + 0.38, color="#222222", linewidth=1.5)
        ax.set_yticks(range(len(groups)), [f"{g}\n({int(m.sum())})" for g, m in groups.items()])
        ax.set_title(f"{name.capitalize()} posterior", loc="left", fontweight="bold")
        ax.set_xlabel("variance of the predicted class's probability (bar: median)")
        ax.xaxis.set_major_formatter(lambda exponent, _: f"$10^{{{exponent:g}}}$")
        ax.locator_params(axis="x", integer=True)
        ax.spines[["top", "right", "left"]].set_visible(False)
        ax.tick_params(left=False)


def plot_digits(
    panel: SubFigure, x: Tensor, predicted: Tensor, variance: Tensor, groups: dict[str, Tensor]
) -> None:
    order = variance.argsort()
    ends = {"Least": order[:16], "Most": order[-16:].flip(0)}
    for strip, (end, chosen) in zip(
        panel.subfigures(2, 1, squeeze=False).flat, ends.items(), strict=True
    ):
        title = f"{end} uncertain under the full network, with the digit it predicts"
        strip.suptitle(title, x=0.005, ha="left", fontsize=10)
        for ax, i in zip(strip.subplots(1, len(chosen)), chosen, strict=True):
            colour = next(COLOURS[group] for group, members in groups.items() if members[i])
            ax.imshow(x[i, 0], cmap="gray_r")
            ax.set(xticks=[], yticks=[])
            ax.set_xlabel(str(int(predicted[i])), color=colour, fontweight="bold", labelpad=2)
            ax.spines[:].set(color=colour, linewidth=2)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("demo.png"), help="default: demo.png")
    parser.add_argument("--epochs", type=int, default=50, help="of each posterior; default: 50")
    options = parser.parse_args(argv)
    if not options.plot.parent.is_dir():
        parser.error(f"there is no folder {options.plot.parent} for the plot")
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")
    warnings.filterwarnings("ignore", ".*torch.jit.script")  # raised inside torch.func.jvp

    torch.manual_seed(0)
    x, y, test, labels = load()
    model = train(x, y)
    with torch.no_grad():
        confidence, predicted = model(test).double().softmax(1).max(1)
    right, unfamiliar = predicted == labels, labels >= KNOWN
    groups = {"right": right, "wrong": ~right & ~unfamiliar, "unfamiliar": unfamiliar}
    print(f"Trained on {len(x)} images of the digits 0 to {KNOWN - 1}.")
    print(f"Accuracy {right[~unfamiliar].float().mean():.1%} on {(~unfamiliar).sum()} others.")
    print(f"{unfamiliar.sum()} eights and nines are the unfamiliar input.\n")

    def scores(score: Tensor) -> str:
        return (
            f"{auroc(score, groups['wrong'], right):11.3f}{auroc(score, unfamiliar, right):12.3f}"
        )

    print(f"{'':16}  VARROC-ID  VARROC-OOD   fastlin  torch.func  speed-up")
    results = {}
    for params, name in POSTERIORS.items():
        r = results[name] = compare(model, params, x, test, options.epochs)
        times = f"{r.seconds:8.2f} s{r.torch_func_seconds:10.2f} s"
        print(f"{name:16}{scores(r.variance)}{times}{r.torch_func_seconds / r.seconds:9.1f}x")
    print(f"{'softmax alone':16}{scores(-confidence)}")
    print(
        "\nVARROC is the chance that a mistake (ID) or an unfamiliar digit (OOD) gets more variance"
        "\nthan a right answer. The last row ranks by the network's own confidence instead."
        f"\nTimes cover fitting and predicting: {SAMPLES} samples, {options.epochs} epochs, eager"
        f" torch.func.\nThe two agree to {max(r.gap for r in results.values()):.0e}."
    )

    figure = Figure(figsize=(11, 6), layout="constrained")
    top, bottom = figure.subfigures(2, 1, height_ratios=(1.4, 1), hspace=0.05, squeeze=False).flat
    plot_variances(top, results, groups)
    plot_digits(bottom, test, predicted, results["full network"].variance, groups)
    figure.savefig(options.plot, dpi=130)
    print(f"Saved {options.plot}")


if __name__ == "__main__":
    main()
