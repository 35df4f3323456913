"""Time and memory against closeness to the exact posterior, for solvers and for laplace-torch.

Every method is given the same Gaussian process over a CNN's logits: that of the prior and the noise
which fastlin's default chooses. Its variances on test images are compared with the dense ones. The
CNN has 20,522 weights, is trained on 800 FashionMNIST images, and is tested on 200. That noise is
the least which the default's width resolves, and a smaller one needs a wider sketch. laplace-torch
runs as a regression on the network's own logits.
"""

import argparse
import json
import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.stats import spearmanr
from torch import Tensor, nn
from torch.func import functional_call, jacrev, vmap
from torch.utils.data import DataLoader, TensorDataset

import fastlin

from ..harness.environment import RESULTS, collect_environment
from ..harness.isolation import OK, Isolator
from ..harness.measure import held_memory, peak_memory, seconds

_CPU, _BATCH, _LIMIT = torch.device("cpu"), 32, 900


class Problem(NamedTuple):
    """Arrays, so that it can be sent to a job's process."""

    weights: dict[str, Any]
    train: Any
    test: Any
    prior_std: float | None = None
    noise_std: float | None = None

    def parts(self) -> tuple[nn.Module, Tensor, Tensor]:
        model = _network(len(self.weights["7.bias"]))
        model.load_state_dict({name: torch.tensor(w) for name, w in self.weights.items()})
        return model.eval(), torch.tensor(self.train), torch.tensor(self.test)


def _network(hidden: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(256, hidden), nn.ReLU(), nn.Linear(hidden, 10)),
    )


def _problem(folder: Path, small: bool) -> Problem:
    count, tested, hidden, epochs = (20, 10, 8, 1) if small else (800, 200, 64, 20)
    with np.load(folder / "fashion_mnist.npz") as arrays:
        x, new = (
            arrays[k][:n, None] / np.float32(255)
            for k, n in (("x_train", count), ("x_test", tested))
        )
        y = torch.tensor(arrays["y_train"][:count]).long()
    torch.manual_seed(0)
    model, images = _network(hidden), torch.tensor(x)
    optimiser = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(epochs):
        for chosen in torch.randperm(count).split(64):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images[chosen]), y[chosen]).backward()
            optimiser.step()
    return Problem({name: w.numpy() for name, w in model.state_dict().items()}, x, new)


def _dense(problem: Problem) -> Tensor:
    """The variance from the written-out Jacobian, by torch.func, with the algebra in float64."""
    model, x, new = problem.parts()
    weights = {name: p.detach() for name, p in model.named_parameters()}
    rows = vmap(jacrev(lambda w, image: functional_call(model, w, image[None])[0]), (None, 0))

    def jacobian(images: Tensor) -> Tensor:
        parts = (rows(weights, part).values() for part in images.split(_BATCH))
        return torch.cat([torch.cat([t.flatten(2) for t in p], 2) for p in parts]).flatten(0, 1)

    assert problem.prior_std and problem.noise_std
    seen, tested = jacobian(x).double(), jacobian(new).double()
    kernel = seen @ seen.T
    kernel.diagonal().add_((problem.noise_std / problem.prior_std) ** 2)
    root = torch.linalg.cholesky(kernel)
    explained = torch.linalg.solve_triangular(root, seen @ tested.T, upper=False).square().sum(0)
    return problem.prior_std**2 * (tested.square().sum(1) - explained)


def _fit(problem: Problem, **settings: Any) -> fastlin.Posterior:
    model, x, _ = problem.parts()
    scales = {"prior_std": problem.prior_std, "noise_std": problem.noise_std}
    return fastlin.fit(
        model, x, "classification", params="all", progress=False, **scales, **settings
    )


def _fastlin(problem: Problem, **settings: Any) -> Tensor:
    return _fit(problem, **settings).predict(problem.test).variance


def _laplace(problem: Problem, rank: int | None) -> Tensor:
    """Kronecker factors, or ELLA at `rank`, for a regression on the network's own logits."""
    import laplace

    model, x, new = problem.parts()
    assert problem.prior_std and problem.noise_std
    scales = {"sigma_noise": problem.noise_std, "prior_precision": problem.prior_std**-2}
    if rank is None:
        fitted = laplace.KronLaplace(model, "regression", **scales)
    else:
        fitted = laplace.ELLA(model, "regression", len(x), rank if len(x) > rank else 2, **scales)
    fitted.fit(DataLoader(TensorDataset(x, model(x).detach()), _BATCH))
    return torch.cat([fitted(part)[1].diagonal(0, 1, 2) for part in new.split(_BATCH)]).detach()


#: By family, then by setting.
METHODS: dict[str, dict[str, Callable[[Problem], Tensor]]] = {
    "Sketch": {
        "default": partial(_fastlin, solver=fastlin.Sketch()),
        "width 4,096": partial(_fastlin, solver=fastlin.Sketch(4096)),
    },
    "Projection": {
        "3 epochs": partial(_fastlin, solver=fastlin.Projection(3)),
        "30 epochs": partial(_fastlin, solver=fastlin.Projection(30)),
        "30 epochs, 100 samples": partial(_fastlin, solver=fastlin.Projection(30), samples=100),
    },
    "SGD": {
        "10 epochs": partial(_fastlin, solver=fastlin.SGD()),
        "100 epochs": partial(_fastlin, solver=fastlin.SGD(epochs=100)),
    },
    "laplace-torch, Kronecker": {"": partial(_laplace, rank=None)},
    "laplace-torch, ELLA": {f"rank {n}": partial(_laplace, rank=n) for n in (20, 400)},
}


def run_method(method: Callable[[Problem], Tensor], problem: Problem) -> Iterator[dict[str, Any]]:
    """A job that times a fit and a prediction together."""
    warnings.simplefilter("ignore")  # short runs warn that they are short
    found, before = [], held_memory(_CPU)
    took = seconds(lambda: found.append(method(problem)), _CPU)
    added = peak_memory(_CPU) - before
    yield {"seconds": took, "memory_added": added, "variance": found[0].flatten().double().numpy()}


def default_scales(problem: Problem) -> Iterator[Problem]:
    posterior = _fit(problem)
    yield problem._replace(prior_std=posterior.prior_std, noise_std=posterior.noise_std)


def closeness(variance: Any, exact: Any) -> dict[str, float]:
    """`factor` is the median of the ratio or its inverse, whichever is larger."""
    ratio = variance / exact
    return {
        "rank_correlation": float(spearmanr(variance, exact)[0]),
        "median_ratio": float(np.median(ratio)),
        "factor": float(np.median(np.maximum(ratio, 1 / ratio))),
    }


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench study closeness", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with fashion_mnist.npz")
    parser.add_argument("--small", action="store_true", help="a smoke test, on very little data")
    parser.add_argument("--output", type=Path, help="the JSON file; default: in bench/results")
    options = parser.parse_args(argv)
    if options.small and not options.output:
        parser.error("--small needs --output, so that it does not replace real results")
    isolator = Isolator([__name__, "laplace"], math.inf)

    def run(job: Callable[..., Iterator[Any]], *args: Any) -> Any:
        if (outcome := isolator.run(job, *args, limit=_LIMIT)).status != OK:
            raise SystemExit(f"{outcome.status}: {outcome.reason}")
        return outcome.values[0]

    problem = run(default_scales, _problem(options.data, options.small))
    dense, rows = run(run_method, _dense, problem), []
    exact = dense.pop("variance")
    for family, settings in METHODS.items():
        for setting, method in list(settings.items())[: 1 if options.small else None]:
            row = {"family": family, "setting": setting} | run(run_method, method, problem)
            figures = closeness(row.pop("variance"), exact)
            rows.append(row | figures)
            print(rows[-1], flush=True)
    results = {"environment": run(collect_environment, _CPU), "dense": dense, "methods": rows}
    results |= {"prior_std": problem.prior_std, "noise_std": problem.noise_std}
    output = options.output or RESULTS / "cpu-closeness.json"
    output.write_text(json.dumps(results, indent=1) + "\n")
    return 0
