"""`Projection` against ten epochs of tuned `SGD`.

Both sample all of the FashionMNIST LeNet, without noise, from the same draws and the same batches.
The residual is measured after the fit, over all its images, as a share of the prior's.
"""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor, nn

import fastlin

from . import images
from .results import Results, Row, argument_parser

_SAMPLES, _PRIOR_STD, _MOST_PASSES = 10, 0.01, 10

Solver = fastlin.SGD | fastlin.Projection


@dataclasses.dataclass(frozen=True)
class Experiment:
    model: nn.Module
    x: Tensor
    batch: int
    memory: str | None = None

    def fit(self, solver: Solver) -> fastlin.Posterior:
        return fastlin.fit(
            self.model,
            self.x,
            "classification",
            params="all",
            samples=_SAMPLES,
            prior_std=_PRIOR_STD,
            noise_std=0.0,
            solver=solver,
            batch_size=self.batch,
            memory=self.memory,
            progress=False,
        )

    def residual(self, posterior: fastlin.Posterior) -> float:
        prediction = posterior.predict(self.x, batch_size=images.BATCH)
        return float((prediction.samples.double() - prediction.output).square().mean())

    def prior_residual(self) -> float:
        """The expected residual of the prior, estimated from independent draws."""
        total, generator = 0.0, torch.Generator().manual_seed(0)
        for part in self.x.split(images.BATCH):
            jacobian = fastlin.linearize(self.model, part)
            draws = _PRIOR_STD * torch.randn(_SAMPLES, jacobian.shape[1], generator=generator)
            total += float(jacobian.jvp(draws).square().mean()) * len(part)
        return total / len(self.x)

    def timed(self, solver: Solver) -> tuple[float, float]:
        """The wall time and the CPU time of a whole fit."""
        wall, cpu = time.perf_counter(), time.process_time()
        self.fit(solver)
        return time.perf_counter() - wall, time.process_time() - cpu


def best_rate(residual: Callable[[float], float], start: float) -> float:
    """A rate that beats its neighbours, first at factors of 2, then of 2^(1/2) and 2^(1/4)."""

    def rate(quarters: int) -> float:
        return float(f"{start * 2 ** (quarters / 4):.3g}")

    best = 0
    while math.isinf(residual(rate(best))):
        best -= 4
    for stride in (4, 2, 1):
        for step in (stride, -stride):
            while residual(rate(best + step)) < residual(rate(best)):
                best += step
    return rate(best)


def search(experiment: Experiment, epochs: int) -> Row:
    """SGD's best rate, and the passes that Projection needs to do as well. None is divergence."""
    prior, tried = experiment.prior_residual(), {}

    @cache
    def after_sgd(rate: float) -> float:
        try:
            tried[rate] = (
                experiment.residual(experiment.fit(fastlin.SGD(rate, epochs=epochs))) / prior
            )
        except fastlin.FastlinError as error:
            if "diverged" not in str(error):
                raise
            tried[rate] = None
        print(f"batch {experiment.batch}, lr {rate:g}: residual {tried[rate]}", flush=True)
        return math.inf if tried[rate] is None else tried[rate]

    lr = best_rate(after_sgd, 4 * experiment.fit(fastlin.SGD(epochs=1)).report.lr)
    goal, reached = after_sgd(lr), []
    while len(reached) < _MOST_PASSES and (not reached or reached[-1] > goal):
        reached.append(
            experiment.residual(experiment.fit(fastlin.Projection(epochs=len(reached) + 1))) / prior
        )
    return {
        "lr": lr,
        "sgd_residuals_by_lr": dict(sorted(tried.items())),
        "sgd_residual": goal,
        "projection_residuals": reached,
        "reached": reached[-1] <= goal,
    }


def timings(experiment: Experiment, epochs: int, found: Row, repeats: int) -> Row:
    passes = len(found["projection_residuals"])
    solvers = fastlin.SGD(found["lr"], epochs=epochs), fastlin.Projection(epochs=passes)
    dataclasses.replace(experiment, x=experiment.x[: experiment.batch]).fit(
        fastlin.Projection()
    )  # warms up
    times, row = [[experiment.timed(solver) for solver in solvers] for _ in range(repeats)], {}
    for clock, name in enumerate(("seconds", "cpu_seconds")):
        sgd, projection = (statistics.median(t[side][clock] for t in times) for side in (0, 1))
        row[name] = {"sgd": sgd, "projection": projection, "ratio": projection / sgd}
    return row


def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser("paper-projection", __doc__, "paper-projection")
    parser.add_argument("--images", type=int, default=4000, help="how many the solvers see")
    parser.add_argument("--batch", type=int, nargs="+", default=[32, images.BATCH])
    parser.add_argument(
        "--memory",
        nargs="+",
        default=["8GB", "300MB"],
        help="fit's budgets; by default, one that can keep the Jacobian and one that cannot",
    )
    parser.add_argument("--repeats", type=int, default=1, help="timings, whose median is kept")
    parser.add_argument("--retime", action="store_true", help="take the search from the JSON file")
    arguments = parser.parse_args(argv)
    results, setup = Results("paper-projection", arguments), images.SETUPS["lenet"]
    setup, epochs = (setup.shrunk(), 2) if arguments.small else (setup, 10)
    data = images.read(arguments.data, "fashion_mnist", setup)
    model, _ = images.network(setup, data, 0, arguments.cache)
    x = data.train[0][: arguments.images]
    described = {"trained_on": len(data.train[0]), "images": len(x), "sgd_epochs": epochs}
    for batch in arguments.batch:
        name = f"batch {batch}"
        if not arguments.retime:
            results.add(
                "fashion_mnist", described, name, search(Experiment(model, x, batch), epochs)
            )
        recorded = results.sets.get("fashion_mnist", {})
        if recorded.get("setup") != described or name not in recorded["methods"]:
            raise SystemExit(f"No search at {name} is on record. Leave --retime out.")
        found = recorded["methods"][name]
        reached = found["projection_residuals"]
        for memory in arguments.memory:
            row = timings(Experiment(model, x, batch, memory), epochs, found, arguments.repeats)
            results.add("fashion_mnist", described, f"{name}, {memory}", row)
            wall = row["seconds"]
            print(
                f"{name}, {memory}: SGD at lr {found['lr']:g} leaves {found['sgd_residual']:.3g} "
                f"in {wall['sgd']:.1f} s; Projection(epochs={len(reached)}) leaves "
                f"{reached[-1]:.3g} in {wall['projection']:.1f} s; ratio {wall['ratio']:.2f}, or "
                f"{row['cpu_seconds']['ratio']:.2f} in CPU time",
                flush=True,
            )
