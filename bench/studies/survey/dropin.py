"""The drop-in for LinearSampling, beside what LinearSampling does: see `workloads.linearsampling`.

The settings are LinearSampling's defaults for a regression, and the paper's for images.
"""

import warnings
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import fastlin.compat as LinearSampling

from ...workloads import models
from ...workloads.linearsampling import Original, Settings
from .feature import Feature, Race, relative_error

_TABULAR, _IMAGES = Settings(bs=200), Settings(bs=152, gamma=0.01, epochs=10)
#: The interval and the rounds with which the paper's programs tune a regression.
_SEARCH = 0.01, 10_000.0, 100
#: Rows in a batch that is no step of training. Fewer would slow the plain way and the floor.
_ROWS = 1024


class _Problem(NamedTuple):
    network: nn.Module
    task: str
    x: Tensor
    y: Tensor
    settings: Settings

    def ours(self, glm_type: str) -> Any:
        torch.manual_seed(1)
        posterior = LinearSampling.Posterior(self.network, glm_type, self.task)
        posterior.train(TensorDataset(self.x, self.y), **asdict(self.settings))
        return posterior

    def plain(self, glm_type: str) -> Original:
        torch.manual_seed(1)
        targets = self.y if self.task == "regression" else None
        return Original(self.network, glm_type, self.settings).train(self.x, targets, True)

    def trained(self, glm_type: str) -> tuple[Any, Original]:
        """Both sides after a short descent, since a prediction's time does not depend on it."""
        some = self.x[:50], self.y[:50], replace(self.settings, bs=25, epochs=3)
        short = _Problem(self.network, self.task, *some)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fastlin: training has not converged")
            return short.ours(glm_type), short.plain(glm_type)

    @torch.no_grad()
    def forward(self, bs: int) -> list[Tensor]:
        return [self.network(batch) for batch in self.x.split(bs)]


def _tabular(rows: int) -> _Problem:
    hidden = nn.Linear(11, 90), nn.Tanh(), nn.Linear(90, 70), nn.Tanh()
    x = torch.randn(rows, 11)
    y = x[:, :1].sin() + 0.1 * torch.randn(rows, 1)
    return _Problem(nn.Sequential(*hidden, nn.Linear(70, 1)).eval(), "regression", x, y, _TABULAR)


def _images(count: int) -> _Problem:
    x, y = torch.randn(count, 1, 28, 28), torch.randint(10, (count,))
    return _Problem(models.lenet(10).eval(), "classification", x, y, _IMAGES)


def _train(problem: _Problem, glm_type: str) -> Race:
    return Race(
        partial(problem.ours, glm_type),
        partial(problem.plain, glm_type),
        partial(problem.forward, _ROWS if problem.task == "regression" else _IMAGES.bs),
        lambda ours, plain: plain.error(ours.theta),
        1e-2,
    )


def _eval(glm_type: str, rows: int) -> Race:
    """One input goes to `eval`, and many go to `test`."""
    problem = _tabular(max(rows, 50))
    ours, plain = problem.trained(glm_type)
    x, bs = problem.x[:rows], _ROWS
    if rows == 1:
        floor = torch.no_grad()(partial(problem.network, x))
        return Race(partial(ours.eval, x), partial(plain.eval, x), floor)
    test = partial(ours.test, TensorDataset(x), bs)
    return Race(test, partial(plain.test, x, bs), partial(problem.forward, bs))


def _uncertainty(count: int) -> Race:
    problem = _images(max(count, 50))
    ours, plain = problem.trained("DNN")
    problem, bs = problem._replace(x=problem.x[:count], y=problem.y[:count]), _IMAGES.bs

    def by_hand() -> tuple[Tensor, Tensor]:
        probabilities = plain.test(problem.x, bs).softmax(2)
        return probabilities.mean(0), probabilities.var(0)

    return Race(
        partial(ours.UncertaintyPrediction, TensorDataset(problem.x, problem.y), bs),
        by_hand,
        partial(problem.forward, bs),
        lambda found, wanted: max(map(relative_error, found, wanted)),
    )


def _tuning(rows: int) -> Race:
    problem = _tabular(rows)
    (ours, plain), bs = problem.trained("LL"), _ROWS
    levels = torch.linspace(0, 1, 11)
    widths = torch.special.ndtri((1 + levels) / 2)[:, None]

    def tuned() -> float:
        ours.HyperparameterTuning(TensorDataset(problem.x, problem.y), bs, *_SEARCH, task="ece")
        return float(ours.scale_cal)

    def by_hand() -> float:
        samples = plain.test(problem.x, bs)
        gaps = ((problem.y - samples.mean(0)).abs() / samples.std(0)).flatten()

        def miscalibration(scale: float) -> float:
            return float(((gaps < scale * widths).float().mean(1) - levels).square().mean())

        return LinearSampling.util.ternary_search(miscalibration, *_SEARCH)

    return Race(tuned, by_hand, partial(problem.forward, bs), tolerance=1e-2)


_ONE_PASS = "one forward pass"
_CALL = (
    "Every call confirms that the weights are unchanged, guards the network's mode and gradients, "
    "and checks for NaN"
)
_TAPE = f"{_CALL}. It also reads autograd's graph and visits each layer from Python."
_BATCHES = (
    f"{_CALL}, which takes far longer than a small network's pass on one input. Each batch is cut "
    "out and checked on its own."
)
FEATURES = {
    "dropin-train": Feature(
        "the drop-in's `train`, all weights of an MLP",
        lambda rows: _train(_tabular(rows), "DNN"),
        (53, 731),
        "rows",
        "`vmap` of `jvp` and `vjp`; on a full batch, products with the written-out Jacobian",
        _ONE_PASS,
        "The descent is a few matrix products. The rest is checking the Jacobian against autograd.",
    ),
    "dropin-train-last": Feature(
        "the drop-in's `train`, last layer of LeNet-5",
        lambda count: _train(_images(count), "LL"),
        (53, 3701),
        "images",
        "features kept from one pass, then two matrix products for each step",
        _ONE_PASS,
        "A new posterior finds the last layer from a forward pass, compares it with "
        "LinearSampling's, and checks it against autograd. The first and last epochs go a batch at "
        "a time, and the last computes the metrics.",
    ),
    "dropin-eval": Feature(
        "the drop-in's `eval` and `test`, all weights of an MLP",
        partial(_eval, "DNN"),
        (1, 40_009),
        "rows",
        "`vmap` of `jvp`",
        _ONE_PASS,
        _TAPE,
    ),
    "dropin-eval-last": Feature(
        "the drop-in's `eval` and `test`, last layer of an MLP",
        partial(_eval, "LL"),
        (1, 100_003),
        "rows",
        "a forward pass and a matrix product",
        _ONE_PASS,
        _BATCHES,
    ),
    "dropin-uncertainty": Feature(
        "the drop-in's `UncertaintyPrediction`, all weights of LeNet-5",
        _uncertainty,
        (1, 701),
        "images",
        "`vmap` of `jvp`, then a softmax",
        _ONE_PASS,
        f"{_TAPE} On many images, the time is that of the convolutions for each class or sample.",
    ),
    "dropin-tuning": Feature(
        "the drop-in's `HyperparameterTuning`, last layer of an MLP",
        _tuning,
        (101, 60_013),
        "rows",
        "a forward pass and a matrix product, then the same search on standardised errors",
        _ONE_PASS,
        _BATCHES,
    ),
}
