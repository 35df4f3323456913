"""The free energy of the last layer (CK) against that of the whole network (NTK).

Draws counterparts of Figures 2, 3, 4 and 7 of Wilson et al. (arXiv:2605.30741), for a tanh network
with three hidden layers. Run it in the checkout: `python examples/free_energy.py`.

Whitened inputs stand in for the paper's images. Training is scored on its own residuals: once they
vanish, only the log-determinant is left, and the CK's is the smaller. Each point for finite
networks is a mean over random ones, with two standard errors.
"""

import argparse
import math
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn

from fastlin import theory

DEPTH = 3
#: The standard deviation of tanh under a standard normal.
TANH_STD = 0.62792873
LEAST = (1 + math.log(2 * math.pi)) / 2
COLOURS = {"ck": "#4878a8", "ntk": "#c23b4b"}
PARAMS = {"ck": "last_layer", "ntk": "all"}
RATIO, ENERGY = r"examples / width, $\gamma$", "free energy per point"

limit = partial(theory.limiting_free_energy, activation="tanh")
thresholds = partial(theory.descent_thresholds, activation="tanh", depth=DEPTH)


class Network(nn.Module):
    """The network of the limit: standard normal weights, no biases, and outputs of norm near 1."""

    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*p, bias=False) for p in pairwise([*widths, 1]))
        for parameter in self.parameters():
            nn.init.normal_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers[:-1]:
            x = layer(x).tanh() * (layer.out_features**-0.5 / TANH_STD)
        return self.layers[-1](x)


def gaussian_inputs(examples: int, width: int) -> Tensor:
    return torch.randn(examples, width) / math.sqrt(width)


def whitened_spectrum(ratio: float, examples: int = 1000) -> np.ndarray:
    """Of any inputs once they are whitened: all equal, but for the zeros."""
    rank = max(1, min(examples, round(examples / ratio)))
    return np.where(np.arange(examples) < rank, examples / rank, 0)


def plot_widths(top: Axes, bottom: Axes, points: int, noise: float = 0.1) -> None:
    ratios = np.logspace(-3, 3, points)
    for kernel, colour in COLOURS.items():
        for ax, precision in ((top, thresholds(kernel, noise=noise).strong), (bottom, 0.01)):
            at = partial(limit, kernel, noise=noise, precision=precision)
            gaussian = [at(ratios=[g] * (DEPTH + 1)) for g in ratios]
            whitened = [at(ratios=[g] * (DEPTH + 1), spectrum=whitened_spectrum(g)) for g in ratios]
            ax.semilogx(ratios, gaussian, color=colour, label=kernel.upper())
            ax.semilogx(ratios, whitened, "--", color=colour, linewidth=1)
    top.plot([], [], "--", color="grey", linewidth=1, label="whitened inputs")
    for ax, setting in ((top, r"$\lambda = \lambda^*$"), (bottom, r"$\lambda = 0.01$")):
        ax.axhline(LEAST, color="grey", linestyle=":", label="least possible")
        ax.set(xlabel=RATIO, ylabel=ENERGY, title=rf"Width: {setting}, $\tau = {noise}$")
    top.legend(loc="upper left", frameon=False, fontsize=8)


def plot_descent(top: Axes, bottom: Axes, points: int, most: float = 20) -> None:
    noises = np.linspace(0, 0.99, 2 * points)
    for ax, (kernel, colour) in zip((top, bottom), COLOURS.items(), strict=True):
        strong, weak = np.minimum([thresholds(kernel, noise=noise) for noise in noises], most).T
        ax.fill_between(noises, strong, most, color=colour, alpha=0.75, lw=0, label="strong")
        ax.fill_between(noises, weak, strong, color=colour, alpha=0.25, lw=0, label="weak")
        ax.set(xlim=(0, 1.25), ylim=(0, most), title=f"Descent of the {kernel.upper()}")
        ax.set(xlabel=r"noise, $\tau$", ylabel=r"precision, $\lambda$")
        ax.legend(loc="lower right", frameon=False, fontsize=8, handlelength=1)


def plot_training(ax: Axes, teacher: bool, examples: int, epochs: int, noise: float = 1e-3) -> None:
    width = examples // 5
    x, model = gaussian_inputs(examples, width), Network([width] * (DEPTH + 1))
    y = torch.sin(x @ torch.randn(width, 1)) if teacher else torch.randn(examples, 1)
    precisions = {k: 1.0 if teacher else thresholds(k, noise=noise).strong for k in COLOURS}
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    shown = np.unique(np.geomspace(1, epochs, 20).round())
    energies: dict[str, list[float]] = {kernel: [] for kernel in COLOURS}
    for epoch in range(1, epochs + 1):
        optimiser.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimiser.step()
        for kernel, params in PARAMS.items() if epoch in shown else ():
            found = theory.empirical_kernel(model, [(x, y)], "regression", params=params)
            energies[kernel].append(found.free_energy(noise=noise, precision=precisions[kernel]))
    for kernel, colour in COLOURS.items():
        ax.semilogx(shown, energies[kernel], color=colour, label=kernel.upper())
    labels = "teacher" if teacher else "random labels"
    setting = r"$\lambda = 1$" if teacher else r"$\lambda = \lambda^*$"
    ax.set_yscale("symlog", linthresh=1)
    ax.set(xlabel="epoch", ylabel=ENERGY, title=f"Training: {labels}, {setting}")
    ax.legend(frameon=False, fontsize=8)
    moves = (f"{k.upper()} from {e[0]:.2f} to {e[-1]:.2f}" for k, e in energies.items())
    print(f"Training on {labels}: {', '.join(moves)}")


def simulated(kernel: str, examples: int, width: int, noise: float, precision: float) -> float:
    """One random network's free energy, averaged over standard normal labels."""
    model, x = Network([width] * (DEPTH + 1)), gaussian_inputs(examples, width)
    spectrum = theory.empirical_kernel(model, [x], params=PARAMS[kernel]).eigenvalues
    variances = spectrum / precision + noise
    return float((1 / variances + torch.log(2 * math.pi * variances)).mean() / 2)


def plot_agreement(
    ax: Axes, kernel: str, examples: int, repeats: int, noise: float = 0.1, precision: float = 0.5
) -> None:
    def at(ratio: float) -> float:
        return limit(kernel, ratios=[ratio] * (DEPTH + 1), noise=noise, precision=precision)

    curve, widths = np.geomspace(0.3, 6, 40), (examples / np.geomspace(0.4, 5, 7)).astype(int)
    found = np.array(
        [[simulated(kernel, examples, w, noise, precision) for _ in range(repeats)] for w in widths]
    )
    means, errors = found.mean(1), 2 * found.std(1, ddof=1) / math.sqrt(repeats)
    ax.semilogx(curve, [at(ratio) for ratio in curve], color=COLOURS[kernel], label="limit")
    ax.errorbar(examples / widths, means, errors, fmt="ko", ms=3, lw=1, label=f"n = {examples}")
    ax.set_xticks([0.5, 1, 2, 4], ["0.5", "1", "2", "4"])
    ax.minorticks_off()
    ax.set(xlabel=RATIO, ylabel=ENERGY, title=f"Finite networks: {kernel.upper()}")
    ax.legend(frameon=False, fontsize=8)
    gap = max(abs(mean / at(examples / w) - 1) for mean, w in zip(means, widths, strict=True))
    print(f"Finite networks, {kernel.upper()}: within {gap:.1%} of the limit")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("free-energy.png"), help="%(default)s")
    parser.add_argument("--small", action="store_true", help="a rough plot, in a few seconds")
    options = parser.parse_args(argv)
    if not options.plot.parent.is_dir():
        parser.error(f"there is no folder {options.plot.parent} for the plot")
    points, examples, epochs, repeats = (5, 30, 2, 2) if options.small else (61, 400, 500, 10)

    torch.manual_seed(0)
    figure = Figure(figsize=(13, 6), layout="constrained")
    widths, descent, training, finite = figure.subplots(2, 4).T
    plot_widths(*widths, points)
    plot_descent(*descent, points)
    for ax, teacher in zip(training, (False, True), strict=True):
        plot_training(ax, teacher, examples, epochs)
    for ax, kernel in zip(finite, COLOURS, strict=True):
        plot_agreement(ax, kernel, examples, repeats)
    for ax in figure.axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.title.set_fontsize(11)
    figure.savefig(options.plot, dpi=90)
    print(f"Saved {options.plot}")


if __name__ == "__main__":
    main()
