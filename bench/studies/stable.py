"""The accuracy of fastlin.stable against a Gaussian process and the NNGP, on functions with jumps.

No setting is tuned. Each repeat redraws the noise, and in ten dimensions the inputs too. Test
targets have noise as well. Coverage and width are those of the 90% interval. The stable models run
one chain. The Gaussian process has a constant mean and a squared-exponential kernel, and the NNGP
is the deep kernel at alpha = 2; both are fitted by maximum likelihood.
"""

import argparse
import json
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy
import sklearn
import torch
from matplotlib.figure import Figure
from PIL import Image
from scipy.linalg import cho_factor, cho_solve
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from scipy.special import ndtri

from fastlin.stable import DeepStableRegressor, ShallowStableRegressor, arccosine_kernel

from ..harness.environment import RESULTS, collect_environment

NOISE_STD = 0.5
QUANTILES = (0.05, 0.5, 0.95)
TITLES = {
    "deep": "deep stable",
    "shallow": "shallow stable",
    "gp": "Gaussian process",
    "nngp": "NNGP",
}
REPEATS = 10
#: The most that the deep model's mean RMSE may be.
TARGETS = {"1-d": 0.62, "2-d": 0.96, "10-d": 8.9}
#: One chain, and in 10-d half the default length, to save time. All else is the default.
SETTINGS = {
    "1-d": {"chains": 1},
    "2-d": {"chains": 1},
    "10-d": {"chains": 1, "iterations": 1500},
    "shifted": {"chains": 1},
}
SMALL_SETTINGS = {design: {"chains": 1, "iterations": 12, "thin": 2} for design in SETTINGS}


# The problems


class Problem(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray


def steps(x: np.ndarray) -> np.ndarray:
    return 5.0 * (x > 0).sum(1)


def _oblique_steps(x: np.ndarray) -> np.ndarray:
    sums = np.add.reduceat(x, [0, 1, 3, 5, 7, 9], axis=1)
    return np.sign(sums) @ [6.0, 8.0, 6.0, 6.0, 6.0, 6.0]


def _observed(
    f: Callable[[np.ndarray], np.ndarray],
    x: np.ndarray,
    x_test: np.ndarray,
    rng: np.random.Generator,
) -> Problem:
    y, y_test = (f(inputs) + rng.normal(0, NOISE_STD, len(inputs)) for inputs in (x, x_test))
    return Problem(x, y, x_test, y_test)


def _grid(half: int) -> np.ndarray:
    axis = np.arange(-half, half + 1) / half  # So that the middle is exactly 0, the low side.
    return np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)


def one_dimension(rng: np.random.Generator) -> Problem:
    return _observed(steps, np.linspace(-2, 2, 40)[:, None], np.linspace(-2, 2, 100)[:, None], rng)


def two_dimensions(rng: np.random.Generator) -> Problem:
    return _observed(steps, _grid(3), _grid(4), rng)


def ten_dimensions(rng: np.random.Generator) -> Problem:
    x, x_test = rng.uniform(-0.5, 0.5, (2, 300, 10))
    return _observed(_oblique_steps, x, x_test, rng)


def shifted(rng: np.random.Generator) -> Problem:
    """The 1-d problem with its jump at 1. The others all jump at the origin, which is special."""
    x, y, x_test, y_test = one_dimension(rng)
    return Problem(x + 1, y, x_test + 1, y_test)


DESIGNS = {"1-d": one_dimension, "2-d": two_dimensions, "10-d": ten_dimensions, "shifted": shifted}


# The Gaussian baselines, fitted by maximum likelihood on the training data alone


def _quantiles(
    covariance: np.ndarray, cross: np.ndarray, variances: np.ndarray, y: np.ndarray
) -> np.ndarray:
    weights = cho_solve(cho_factor(covariance), cross)
    deviations = np.sqrt(variances - (weights * cross).sum(0))
    return (y @ weights)[:, None] + deviations[:, None] * ndtri(QUANTILES)


def _squared_exponential(x: np.ndarray, other: np.ndarray, rates: np.ndarray) -> np.ndarray:
    return np.exp(-cdist(x, other, "sqeuclidean", w=rates))


def gp_loss(logs: np.ndarray, x: np.ndarray, y: np.ndarray) -> tuple[float, np.ndarray, float]:
    """The negative log likelihood at the best constant mean, its gradient, and that mean.

    `logs` holds the logarithms of the amplitude, the noise variance and each input's rate.
    """
    amplitude, noise, rates = np.exp(logs[0]), np.exp(logs[1]), np.exp(logs[2:])
    kernel, identity = amplitude * _squared_exponential(x, x, rates), np.eye(len(y))
    factor = cho_factor(kernel + noise * identity)
    inverse = cho_solve(factor, identity)
    mean = inverse.sum(0) @ y / inverse.sum()
    solved = inverse @ (y - mean)
    slope = (inverse - np.outer(solved, solved)) / 2
    weighted = slope * kernel
    by_rate = 2 * rates * ((x * (weighted @ x)).sum(0) - weighted.sum(0) @ x**2)
    gradient = np.array([weighted.sum(), noise * slope.trace(), *by_rate])
    return (y - mean) @ solved / 2 + np.log(factor[0].diagonal()).sum(), gradient, mean


def gaussian_process(x: np.ndarray, y: np.ndarray, x_test: np.ndarray) -> np.ndarray:
    """A constant mean and a length scale for each input; the likeliest of three starts."""
    centre = np.log([y.var(), y.var() / 10, *(1 / (x.var(0) * x.shape[1]))])
    starts = [centre + np.r_[0, 0, [shift] * x.shape[1]] for shift in (-2, 0, 2)]
    bounds = np.column_stack([centre - 10, centre + 8])
    fits = [
        minimize(lambda logs: gp_loss(logs, x, y)[:2], start, jac=True, bounds=bounds)
        for start in starts
    ]
    best = min(fits, key=lambda fit: fit.fun).x
    amplitude, noise, rates = np.exp(best[0]), np.exp(best[1]), np.exp(best[2:])
    mean = gp_loss(best, x, y)[2]
    covariance = amplitude * _squared_exponential(x, x, rates) + noise * np.eye(len(y))
    cross = amplitude * _squared_exponential(x, x_test, rates)
    return mean + _quantiles(covariance, cross, np.full(len(x_test), amplitude + noise), y - mean)


def nngp(x: np.ndarray, y: np.ndarray, x_test: np.ndarray) -> np.ndarray:
    """The deep model's kernel at alpha = 2, with an amplitude and a noise variance."""
    n, kernel = len(x), arccosine_kernel(np.vstack([x, x_test]))
    values, vectors = np.linalg.eigh(kernel[:n, :n])
    # Given the ratio of noise to amplitude, the best amplitude has a closed form.
    ratios = np.logspace(-9, 3, 1201)
    spectra = values.clip(0) + ratios[:, None]
    amplitudes = ((y @ vectors) ** 2 / spectra).mean(1)
    best = np.argmin(n * np.log(amplitudes) + np.log(spectra).sum(1))
    kernel = amplitudes[best] * (kernel + ratios[best] * np.eye(len(kernel)))
    return _quantiles(kernel[:n, :n], kernel[:n, n:], kernel.diagonal()[n:], y)


# The comparison


def predict(
    method: str, x: np.ndarray, y: np.ndarray, x_test: np.ndarray, **settings: Any
) -> tuple[np.ndarray, dict[str, Any]]:
    """Fits `method`, and returns its `QUANTILES` at `x_test` and the diagnostics of any chains.

    `settings` go to the stable models.
    """
    if x.shape[1] == 1 and method in ("deep", "nngp"):  # The paper's design has a column of ones.
        x, x_test = (np.insert(inputs, 0, 1.0, axis=1) for inputs in (x, x_test))
    if method in ("gp", "nngp"):
        return (gaussian_process if method == "gp" else nngp)(x, y, x_test), {}
    estimator = DeepStableRegressor if method == "deep" else ShallowStableRegressor
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fastlin: the chains have not mixed")  # Recorded below.
        fitted = estimator(progress=False, **settings).fit(x, y)
    rates = fitted.acceptance_
    return fitted.predict_quantiles(x_test, QUANTILES), {
        "rhat": {name: float(values.max()) for name, values in fitted.rhat_.items()},
        "acceptance": {name: [float(r.min()), float(r.max())] for name, r in rates.items()},
    }


def draw(problem: Problem, path: Path, **settings: Any) -> None:
    """Saves a picture of the four methods' fits to a 1-d problem."""
    grid = np.linspace(-2, 2, 400)[:, None]
    figure = Figure(figsize=(9, 5.4), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True, sharey=True)
    for panel, (method, title) in zip(panels.flat, TITLES.items(), strict=True):
        lower, median, upper = predict(method, problem.x, problem.y, grid, **settings)[0].T
        panel.fill_between(grid[:, 0], lower, upper, color="#c6dbef", lw=0, label="90% interval")
        panel.plot(grid, steps(grid), color="#777777", ls="--", lw=1, label="truth")
        panel.plot(grid, median, color="#08519c", label="median")
        panel.plot(problem.x, problem.y, ".", color="black", ms=4, label="training data")
        panel.set(title=title, xlabel="x", ylabel="y", xlim=(-2, 2))
        panel.label_outer()
    panels[0, 0].legend(frameon=False, loc="upper left")
    figure.savefig(path, dpi=100, format="png")
    with Image.open(path) as image:
        compact = image.convert("RGB").quantize(64, Image.Quantize.MAXCOVERAGE)
    compact.save(path, format="png", optimize=True)


def _problem(design: str, repeat: int, small: bool) -> Problem:
    problem = DESIGNS[design](np.random.default_rng([list(DESIGNS).index(design), repeat]))
    return Problem(*(part[:: len(part) // 12] for part in problem)) if small else problem


def _run(method: str, problem: Problem, **settings: Any) -> dict[str, Any]:
    start = time.process_time()
    quantiles, diagnostics = predict(method, problem.x, problem.y, problem.x_test, **settings)
    lower, median, upper = quantiles.T
    errors = median - problem.y_test
    return {
        "rmse": float(np.sqrt(np.mean(errors**2))),
        "mae": float(np.abs(errors).mean()),
        "coverage": float(np.mean((lower <= problem.y_test) & (problem.y_test <= upper))),
        "width": float(np.mean(upper - lower)),
        "cpu_seconds": time.process_time() - start,
        **diagnostics,
    }


def _summary(runs: list[dict[str, Any]]) -> dict[str, Any]:
    names = ("rmse", "mae", "coverage", "width", "cpu_seconds")
    return {
        **{name: float(np.mean([run[name] for run in runs])) for name in names},
        "rmse_sd": float(np.std([run["rmse"] for run in runs], ddof=1)),
        "runs": runs,
    }


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench study stable", description=__doc__)
    parser.add_argument("--small", action="store_true", help="a smoke test, on very little data")
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=list(DESIGNS))
    parser.add_argument("--output", type=Path, help="the JSON file; default: in bench/results")
    parser.add_argument("--plot", type=Path, help="a PNG file for the first repeat's 1-d fits")
    options = parser.parse_args(argv)
    stem = f"stable{'-small' * options.small}-{time.strftime('%Y%m%d-%H%M%S')}"
    output = options.output or RESULTS / f"{stem}.json"
    output.parent.mkdir(parents=True, exist_ok=True)
    repeats, settings = (2, SMALL_SETTINGS) if options.small else (REPEATS, SETTINGS)

    environment = next(collect_environment(torch.device("cpu")))
    environment["versions"] |= {"scipy": scipy.__version__, "scikit-learn": sklearn.__version__}
    records: dict[str, dict[str, Any]] = {design: {} for design in options.designs}
    results = {
        "small": options.small,
        "environment": environment,
        "settings": settings,
        "targets": TARGETS,
        "designs": records,
    }
    if options.plot:
        draw(_problem("1-d", 0, options.small), options.plot, random_state=0, **settings["1-d"])
    for design in records:
        problems = [_problem(design, repeat, options.small) for repeat in range(repeats)]
        for method, title in TITLES.items():
            if method == "shallow" and problems[0].x.shape[1] > 2:
                continue
            runs = [
                _run(method, problem, random_state=repeat, **settings[design])
                for repeat, problem in enumerate(problems)
            ]
            record = records[design][method] = _summary(runs)
            figures = (
                "RMSE {rmse:.2f} ({rmse_sd:.2f})  MAE {mae:.2f}  coverage {coverage:.2f}  "
                "width {width:.2f}  {cpu_seconds:.1f} CPU s"
            )
            print(f"{design:<9}{title:<18}{figures.format(**record)}", flush=True)
            output.write_text(json.dumps(results, indent=1) + "\n")
    print(f"\nwritten to {output}")
    missed = [d for d in records if not records[d]["deep"]["rmse"] <= TARGETS.get(d, np.inf)]
    if missed and not options.small:
        print(f"the deep model missed its target in {', '.join(missed)}")
        return 1
    return 0
