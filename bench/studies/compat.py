"""Time the drop-in beside what LinearSampling does, at LinearSampling's settings and the paper's.

The rival is the usual torch.func, as `workloads.linearsampling` has it follow LinearSampling. No
time counts unless both give the same samples and predictions. `fit` takes the same descent, from
other draws. Models and data are random, and the larger data sets are cut to a few batches.
"""

import argparse
import io
import statistics
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import fastlin
import fastlin.compat as LinearSampling

from ..harness import recording
from ..harness.isolation import OK
from ..harness.measure import prepare, seconds
from ..workloads import models
from ..workloads.linearsampling import Original, Settings
from .paper import networks
from .survey.feature import relative_error

#: The sides take turns until each has had this many seconds, or this many turns.
_ENOUGH, _MOST_TURNS = 0.6, 100
#: The most by which the samples may differ, as a share of how far they or their outputs moved.
TOLERANCE = 0.01
_LIMIT = 300


@dataclass(frozen=True)
class Job:
    """A call of `train` on `rows` examples, and of `test` on `tested` in batches of `test_bs`."""

    title: str
    architecture: str
    glm_type: str
    rows: int
    settings: Settings
    tested: int
    #: This default is LinearSampling's.
    test_bs: int = 50
    precision: str = "single"
    verbose: bool = False
    small: bool = False

    @property
    def task(self) -> str:
        return "regression" if self.architecture in _WIDTHS else "classification"

    def shrunk(self) -> "Job":
        """The same job on a tiny model and little data. A full batch stays one."""
        bs = 6 if self.settings.bs >= self.rows else 4
        settings = replace(self.settings, bs=bs, S=2, epochs=3)
        return replace(self, rows=6, settings=settings, tested=5, test_bs=4, small=True)

    def network(self) -> nn.Module:
        if self.architecture == "cubic":
            return models.toy()
        if self.architecture in _WIDTHS:
            return networks.regressor(_WIDTHS[self.architecture])
        if self.architecture == "gpt2":
            return models.gpt2(2, self.small)
        return networks.lenet() if self.architecture == "lenet" else networks.resnet9(self.small)

    def examples(self, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
        if self.architecture == "gpt2":
            x = torch.randint(100, (count, 64))
        else:
            shape = _WIDTHS[self.architecture][:1] if self.task == "regression" else (1, 28, 28)
            x = torch.randn(count, *shape)
        y = torch.randn(count, 1) if self.task == "regression" else torch.randint(2, (count,))
        x, y = (t.double() if self.precision == "double" else t for t in (x, y))
        return x.to(device), y.to(device)


_WIDTHS = {"cubic": (1, 50, 1), "energy": (8, 150, 1), "protein": (9, 150, 200, 150, 1)}
# LinearSampling has no default for `bs`. The other jobs have the settings of the paper's programs.
_DEFAULTS = Job("MLP at the defaults", "protein", "DNN", 400, Settings(200), 1000)
_PROTEIN = Job(
    "UCI protein", "protein", "DNN", 1000, Settings(200, 0.01, 10, 25), 2000, 200, "double"
)
_LENET = Job("LeNet-5", "lenet", "DNN", 456, Settings(152, 0.01, 10, 10), 1520, 152)
JOBS = {
    "defaults": _DEFAULTS,
    "defaults-last": replace(_DEFAULTS, glm_type="LL", rows=4000),
    "cubic": Job(
        "Cubic, with its progress bar",
        "cubic",
        "DNN",
        20,
        Settings(20, 1.0, 100, 5000, 1e-3),
        1000,
        precision="double",
        verbose=True,
    ),
    "energy": Job(
        "UCI energy", "energy", "DNN", 537, Settings(1000, 0.01, 10, 150), 115, 1000, "double"
    ),
    "protein": _PROTEIN,
    "protein-last": replace(_PROTEIN, glm_type="LL", rows=10_000),
    "lenet": _LENET,
    "lenet-last": replace(_LENET, glm_type="LL", rows=3040, settings=Settings(152, 1.0, 100, 20)),
    "resnet9-last": Job("ResNet-9", "resnet9", "LL", 456, Settings(152, 0.5, 10, 2), 152, 152),
    "gpt2-last": Job("GPT-2, 64 tokens", "gpt2", "LL", 32, Settings(4, 0.01, 10, 2, 1e-5), 8, 4),
}


def _in_turns(
    sides: Mapping[str, Callable[[], Any]], device: torch.device, turns: int
) -> tuple[dict[str, float], dict[str, Any]]:
    """Each side's median seconds, and its last answer. Every call starts from the same seed."""
    times: dict[str, list[float]] = {side: [] for side in sides}
    answers: dict[str, Any] = {}

    def call(side: str) -> None:
        answers[side] = sides[side]()

    for side in [*sides] * turns:
        if sum(times[side]) < _ENOUGH:
            torch.manual_seed(1)
            times[side].append(seconds(partial(call, side), device))
    return {side: statistics.median(taken) for side, taken in times.items()}, answers


def _agreed(what: str, error: float) -> dict[str, float]:
    if not error <= TOLERANCE:
        raise ValueError(f"{what} is off by {error:.3g}, which is above {TOLERANCE}")
    return {"error": error}


def _measured(job: Job, device: torch.device) -> dict[str, Any]:
    timed = partial(_in_turns, device=device, turns=1 if job.small else _MOST_TURNS)
    torch.manual_seed(0)
    network, settings = job.network().to(device).eval(), job.settings
    network = network.double() if job.precision == "double" else network
    (x, y), (tested, _) = job.examples(job.rows, device), job.examples(job.tested, device)

    def train() -> Any:
        posterior = LinearSampling.Posterior(network, job.glm_type, job.task, job.precision)
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            posterior.train(TensorDataset(x, y), **asdict(settings), verbose=job.verbose)
        return posterior

    def usual() -> Original:
        targets = y if job.task == "regression" else None
        return Original(network, job.glm_type, settings).train(x, targets)

    fit = partial(
        fastlin.fit,
        network,
        (x, y),
        job.task,  # type: ignore[arg-type]
        params="all" if job.glm_type == "DNN" else "last_layer",
        samples=settings.S,
        prior_std=settings.gamma,
        noise_std=0.0,
        solver=fastlin.SGD(settings.lr, settings.mu, settings.epochs),
        batch_size=settings.bs,
        progress=False,
    )
    times, found = timed({"compat": train, "usual": usual, "fit": fit})
    ours, rival = found["compat"], found["usual"]
    record = {"train": times}
    calls = {
        "eval": (partial(ours.eval, tested[:1]), partial(rival.eval, tested[:1])),
        "test": (
            partial(ours.test, TensorDataset(tested), job.test_bs),
            partial(rival.test, tested, job.test_bs),
        ),
    }
    for name, (compat, plain) in calls.items():
        times, found = timed({"compat": compat, "usual": plain})
        centre = found["usual"].mean(0)  # the network's own output would hide a wrong spread
        error = relative_error(found["compat"] - centre, found["usual"] - centre)
        record[name] = times | _agreed(f"`{name}`", error)
    record["train"] |= _agreed("theta", rival.error(ours.theta))
    return record


def measure(job: Job, device: torch.device) -> Iterator[dict[str, Any]]:
    """Yields the seconds of `train`, `test` and one input's `eval` on each side, and the errors."""
    prepare(device)
    with warnings.catch_warnings():  # cut data sets give too few steps; GPT-2's head has no bias
        warnings.filterwarnings("ignore", "fastlin: (the fit barely|training has not|.*is centred)")
        if not job.small:
            _measured(job.shrunk(), device)  # so that neither side is timed on its imports
        record = _measured(job, device)
    yield asdict(job) | record


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench study compat", description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"default: all of {', '.join(JOBS)}")
    options = recording.parse(parser, argv)
    if unknown := [name for name in options.jobs if name not in JOBS]:
        parser.error(f"no job named {unknown[0]}. The jobs are {', '.join(JOBS)}")
    run = recording.Recording("compat", options, [__name__, "torch._dynamo"])
    for name in options.jobs or JOBS:
        job = JOBS[name].shrunk() if options.small else JOBS[name]
        outcome = run.isolator.run(measure, job, run.device, limit=_LIMIT)
        if outcome.status != OK:
            raise SystemExit(f"{name}: {outcome.status}: {outcome.reason}")
        run.records[name] = record = outcome.values[0] | {"environment": run.environment}
        run.save()
        gains = (
            f"{c} {record[c]['usual'] / record[c]['compat']:.2f}x"
            for c in ("train", "test", "eval")
        )
        print(f"{name}: {', '.join(gains)}", flush=True)
