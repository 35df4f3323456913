"""Finding the scale, and for a regression the noise, that score best on held-out data."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple, get_args

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from .. import metrics
from .._errors import FastlinError
from .._outputs import probit

Metric = Literal["nll", "ece", "lppd"]

#: For samples, the noise's variance as a multiple of their own. The last keeps them in play.
_NOISES = 10 ** torch.arange(-4, 3.01, 0.25, dtype=torch.float64, device="cpu")
#: The range, in powers of ten, of the logits' mean variance. The floor prevents a collapse.
_LOGIT_VARIANCES = -2.0, 4.0
#: Candidates whose log likelihood is within this of the best are not told apart by the data.
_INDIFFERENT = 2.0


class Tuned(NamedTuple):
    """Variances are to be multiplied by `factor`. `choice` is the candidate that won."""

    factor: float
    choice: int
    score: float
    #: Whether the data asked for less variance than the floor.
    floored: bool = False


def check_metric(metric: object) -> None:
    if metric not in get_args(Metric):
        raise FastlinError(
            f"metric must be one of {', '.join(map(repr, get_args(Metric)))}, not {metric!r}."
        )


def _least(cost: Callable[[float], float], low: float, high: float, smooth: bool) -> float:
    """A grid, then Brent's method or a finer grid around its best point."""
    grid = torch.linspace(low, high, 17, dtype=torch.float64, device="cpu").tolist()
    best, step = min(grid, key=cost), grid[1] - grid[0]
    low, high = max(low, best - step), min(high, best + step)
    if smooth:
        near = [minimize_scalar(cost, bounds=(low, high), options={"xatol": 1e-3}).x]
    else:
        near = [low + (high - low) * i / 24 for i in range(25)]
    return float(min([best, *near], key=cost))


def regression(errors: Tensor, shapes: Tensor, distances: Tensor, metric: Metric) -> Tuned:
    """Each of G candidates has errors, and predictive variances up to a factor: both (G, M).

    The likelihood picks the candidate, since coverage alone is blind to accuracy. It says little
    of the variance away from the data, so a tie goes to the least of `distances` from the fit.
    """
    factors = (errors.square() / shapes).mean(1)
    costs = (factors.log() + shapes.log().mean(1) + 1 + math.log(2 * math.pi)) / 2
    if not costs.isfinite().all():
        raise FastlinError(
            "The validation labels are predicted exactly, so no scale suits them. Pass held-out "
            "data with its true labels."
        )
    tied = shapes.shape[1] * (costs - costs.min()) <= _INDIFFERENT
    choice = int(distances.where(tied, torch.inf).argmin())
    factor = float(factors[choice])
    if metric != "ece":
        return Tuned(factor, choice, float(costs[choice]) * (1 if metric == "nll" else -1))
    error, shape = errors.expand_as(shapes)[choice], factor * shapes[choice]

    def ece(power: float) -> float:
        return metrics.regression_ece(torch.zeros_like(error), shape * 10**power, error)

    power = _least(ece, -2, 2, smooth=False)
    return Tuned(factor * 10**power, choice, ece(power))


def noises(variance: Tensor) -> Tensor:
    """The noise variances to try beside the samples' own."""
    return _NOISES * _level(variance)


def _level(variance: Tensor) -> float:
    if not (level := float(variance.mean())) > 0:
        raise FastlinError(
            "The variance is zero on the validation data, so no scale can help. Fit with a "
            "noise_std, or with more parameters."
        )
    return level


def classification(output: Tensor, variance: Tensor, labels: Tensor, metric: Metric) -> Tuned:
    if not len(labels):
        raise FastlinError("Every validation label is marked as ignored. Pass some that count.")
    level = _level(variance.amax(1))

    def cost(power: float) -> float:
        logits = probit(output, variance * (10**power / level))
        if metric == "ece":
            return metrics.classification_ece(logits.softmax(1), labels)
        return float(torch.nn.functional.cross_entropy(logits, labels))

    power = _least(cost, *_LOGIT_VARIANCES, smooth=metric != "ece")
    score = cost(power) * (-1 if metric == "lppd" else 1)
    return Tuned(10**power / level, 0, score, power < _LOGIT_VARIANCES[0] + 0.01)
