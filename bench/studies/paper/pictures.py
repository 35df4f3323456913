"""The cubic regression, Three Islands and Two Moons.

A fourth picture shows the rest of `fastlin.plot`.
"""

import argparse
import dataclasses
import io
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure
from PIL import Image
from sklearn.datasets import make_moons
from torch import Tensor, nn

import fastlin
from fastlin import plot

from ...harness.environment import CHECKOUT
from .networks import mlp
from .training import Loss, Recipe, load_or_train, train

Data = tuple[Tensor, Tensor]
_PARAMS = {"last_layer": "last layer", "all": "all"}


def cubic(seed: int, count: int = 20) -> Data:
    torch.manual_seed(seed)
    x = (2 + 2 * torch.rand(count, 1)) * torch.tensor([[-1.0], [1.0]]).repeat(count // 2, 1)
    return x, x**3 + 3 * torch.randn(count, 1)


def islands(seed: int, count: int = 600) -> Data:
    torch.manual_seed(seed)
    centres, labels = torch.tensor([[-2.5, -2.5], [0, 2.5], [2.5, -2.5]]), torch.arange(count) % 3
    return centres[labels] + 0.5 * torch.randn(count, 2), labels


def moons(seed: int, count: int = 1000, noise: float = 0.1) -> Data:
    x, labels = make_moons(count, noise=noise, random_state=seed)
    return torch.tensor(x).float(), torch.tensor(labels)


def _one_logit(output: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.binary_cross_entropy_with_logits(output[:, 0], labels.float())


@dataclasses.dataclass(frozen=True)
class Pictures:
    folder: Path
    cache: Path | None
    small: bool

    def epochs(self, count: int) -> int:
        return 20 if self.small else count

    def network(self, widths: Sequence[int], data: Data, loss: Loss, recipe: Recipe) -> nn.Module:
        widths = (widths[0], 8, widths[2]) if self.small else widths
        recipe = dataclasses.replace(recipe, epochs=self.epochs(recipe.epochs))
        build, trainer = partial(mlp, widths, nn.SiLU), partial(train, loss=loss)
        return load_or_train(build, data, trainer, recipe, cache=self.cache)[0]

    def posteriors(
        self,
        model: nn.Module,
        data: Data,
        validation: Data,
        task: str,
        paper: dict[str, tuple[float, float]],
    ) -> Iterator[tuple[str, fastlin.Posterior]]:
        """Yields a title and a posterior for each panel: the paper's settings, then the defaults.

        `paper` has Appendix H's learning rate and prior for each choice of parameters.
        """
        fit = partial(fastlin.fit, model, data, task, progress=False)
        epochs, samples = (5000, 10) if task == "regression" else (1000, 100)
        for params, shown in _PARAMS.items():
            lr, prior_std = paper[params]
            yield (
                f"{shown}: paper's settings",
                fit(
                    params=params,
                    samples=samples,
                    prior_std=prior_std,
                    solver=fastlin.SGD(lr, epochs=self.epochs(epochs)),
                    batch_size=len(data[0]),
                    dtype=torch.float64,
                ),
            )
        for params, shown in _PARAMS.items():
            yield f"{shown}: defaults", fit(params=params).calibrate(validation)

    def save(self, figure: Figure, name: str) -> None:
        """Saves a PNG with a palette, which takes a third of the bytes."""
        buffer = io.BytesIO()
        if self.small:  # ticks and layout take most of the time
            figure.set_layout_engine("none")
            for ax in figure.axes:
                ax.set_axis_off()
        figure.savefig(buffer, format="png", dpi=20 if self.small else 80)
        self.folder.mkdir(parents=True, exist_ok=True)
        image = Image.open(buffer).convert("RGB").quantize(255, dither=Image.Dither.NONE)
        image.save(self.folder / f"{name}.png", optimize=True)

    def cubic_network(self) -> nn.Module:
        recipe = Recipe("adam", 1e-3, 10000, 20, schedule="poly")
        return self.network((1, 50, 1), cubic(0), nn.functional.mse_loss, recipe)

    def regression(self) -> None:
        data, x = cubic(0), torch.linspace(-6, 6, 300)[:, None]
        paper = {"last_layer": (1e-3, 1.0), "all": (1e-3, 1.0)}
        figure = Figure((12, 3), layout="constrained")
        found = self.posteriors(self.cubic_network(), data, cubic(1), "regression", paper)
        panels = figure.subplots(1, 4, sharey=True)
        # The paper widens its two posteriors by hand.
        for ax, (title, posterior), widening in zip(panels, found, (2000, 200, 1, 1), strict=True):
            prediction = posterior.predict(x)
            plot.intervals(x, prediction.mean, widening * prediction.predictive_variance, ax=ax)
            ax.plot(x, x**3, color="black", linewidth=1)
            ax.scatter(*data, s=10, color="C3", zorder=3)
            ax.set(title=title, ylim=(-150, 150))
            ax.label_outer()
        self.save(figure, "cubic")

    def maps(self, name: str) -> None:
        if name == "islands":
            draw, classes, loss = islands, 3, nn.functional.cross_entropy
            recipe = Recipe("sgd", 0.01, 1000, 600)
            paper = {"last_layer": (0.03, 27.0), "all": (0.01, 12.0)}
        else:
            draw, classes, loss = moons, 1, _one_logit
            recipe = Recipe("sgd", 0.1, 3000, 1000)
            paper = {"last_layer": (0.01, 80.0), "all": (0.01, 30.0)}
        data, validation = (draw(0, 60), draw(1, 60)) if self.small else (draw(0), draw(1, 300))
        model = self.network((2, 200, classes), data, loss, recipe)
        figure = Figure((12, 4.6), layout="constrained")
        found = self.posteriors(model, data, validation, "classification", paper)
        for column, (title, posterior) in zip(figure.subplots(2, 4).T, found, strict=True):
            for ax, quantity in zip(column, ("variance", "softmax_variance"), strict=True):
                cells = 8 if self.small else 70
                plot.variance_map(posterior, *data, quantity=quantity, resolution=cells, ax=ax)
                ax.set(xticks=[], yticks=[])
            column[0].set_title(title, fontsize="medium")
        self.save(figure, name)

    def diagnostics(self) -> None:
        figure = Figure((12, 3), layout="constrained")
        coverage, reliability, convergence, spectrum = figure.subplots(1, 4)

        posterior = fastlin.fit(self.cubic_network(), cubic(0), "regression", progress=False)
        x, y = cubic(2, 500)
        for label in ("as fitted", "calibrated"):
            p = posterior.predict(x)
            plot.regression_calibration(p.mean, p.predictive_variance, y, label=label, ax=coverage)
            posterior.calibrate(cubic(1, 100))
        coverage.set_title("regression_calibration")

        noisy = partial(moons, noise=0.35)
        data, (x, y) = noisy(0, 100), noisy(2, 100 if self.small else 4000)
        model = self.network((2, 200, 1), data, _one_logit, Recipe("adam", 0.02, 1000, 100))
        fit = partial(fastlin.fit, model, data, "classification", params="all", progress=False)
        p = fit().calibrate(noisy(1, 500)).predict(x, batch_size=1000)
        for label, probs in (("network", p.output.sigmoid()), ("calibrated", p.probs)):
            plot.classification_calibration(probs, y, label=label, ax=reliability)
        reliability.set(title="classification_calibration", xlim=(0.45, 1.03), ylim=(0.3, 1.03))

        for solver in (fastlin.SGD(epochs=10), fastlin.Projection(epochs=10)):
            posterior = fit(solver=solver, prior_std=0.01, noise_std=0.0)
            plot.convergence(posterior, label=type(solver).__name__, ax=convergence)
        convergence.set_title("convergence")

        for params, shown in _PARAMS.items():
            plot.spectrum(model, data[0], params, dtype=torch.float64, label=shown, ax=spectrum)
        spectrum.set_title("spectrum")
        self.save(figure, "diagnostics")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m bench study paper-pictures", description=__doc__
    )
    default = CHECKOUT / "docs"
    parser.add_argument("--output", type=Path, help="the folder for the pictures; docs/")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the trained networks")
    parser.add_argument("--small", action="store_true", help="a smoke test, with tiny networks")
    arguments = parser.parse_args(argv)
    if arguments.small and arguments.output is None:
        parser.error("--small needs --output, so that it does not replace the real pictures")
    pictures = Pictures(arguments.output or default, arguments.cache, arguments.small)
    pictures.regression()
    pictures.maps("islands")
    pictures.maps("moons")
    pictures.diagnostics()
