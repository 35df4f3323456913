"""Adding points to a regression one at a time, with a prediction after each.

Neither side's fit is timed, and both have the same scales. Each call starts from the fit again.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from scipy.linalg.blas import dtpsv
from torch import Tensor, nn

import fastlin

from ...workloads.models import perceptron
from .feature import Feature, Race, relative_error
from .gradients import layer_factors, layer_kernel

_PRIOR, _NOISE = 0.5, 0.2
_RIDGE = (_NOISE / _PRIOR) ** 2
#: Given the new inputs, their labels and one input to predict, the last mean and variance there.
Plain = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def _sherman_morrison(model: nn.Sequential, x: Tensor, y: Tensor) -> Plain:
    """Bayesian linear regression on the last layer's inputs, with a rank-one step for a point."""
    body, head = model[:-1], model[-1]

    def read(x: Tensor) -> tuple[Tensor, Tensor]:
        features = body(x)
        return F.pad(features, (0, 1), value=1.0).double(), head(features)[:, 0]

    rows, output = read(x)
    fitted = torch.linalg.inv(rows.T @ rows + _RIDGE * torch.eye(rows.shape[1]))
    moved = fitted @ (rows.T @ (y[:, 0] - output).double())

    def run(x: Tensor, y: Tensor, asked: Tensor) -> tuple[Tensor, Tensor]:
        inverse, mean = fitted.clone(), moved.clone()
        for point, label in zip(x.split(1), y, strict=True):
            (row,), output = read(point)
            gain = inverse @ row
            spread = 1 + float(gain @ row)
            mean += gain * ((label - output - row @ mean) / spread)
            inverse.addr_(gain, gain, alpha=-1 / spread)
            (row,), output = read(asked)
            answer = output + row @ mean, _NOISE**2 * (row @ inverse @ row)
        return answer

    return run


def _factors(model: nn.Sequential, x: Tensor) -> tuple[list[Tensor], Tensor]:
    parts, output = layer_factors(model, x)
    return [part.double() for part in parts], output[:, 0]


def _growing_cholesky(model: nn.Sequential, x: Tensor, y: Tensor) -> Plain:
    """A Gaussian process on the tangent kernel, whose packed factor gains a row for a point."""
    held, output = _factors(model, x)
    lower = torch.linalg.cholesky(layer_kernel(held, held) + _RIDGE * torch.eye(len(x)))
    whitened = torch.linalg.solve_triangular(lower, (y - output[:, None]).double(), upper=False)
    fitted = lower[torch.ones_like(lower, dtype=torch.bool).tril()]

    def run(x: Tensor, y: Tensor, asked: Tensor) -> tuple[Tensor, Tensor]:
        count, added = len(lower), len(x)
        packed = F.pad(fitted, (0, added * (count + added)))
        *rows, white = (F.pad(part, (0, 0, 0, added)) for part in (*held, whitened))

        def seen(x: Tensor) -> tuple[list[Tensor], Tensor, Tensor, Tensor]:
            own, output = _factors(model, x)
            column = layer_kernel([part[:count] for part in rows], own)[:, 0].numpy()
            column = torch.from_numpy(dtpsv(count, packed.numpy(), column, trans=1))
            left = layer_kernel(own, own)[0] - column @ column
            return own, column, output + column @ white[:count], left

        for point, label in zip(x.split(1), y, strict=True):
            own, column, mean, left = seen(point)
            start, corner = count * (count + 1) // 2, (left + _RIDGE).sqrt()
            packed[start : start + count + 1] = torch.cat((column, corner))
            for part, new in zip((*rows, white), (*own, (label - mean) / corner), strict=True):
                part[count] = new
            count += 1
            *_, mean, left = seen(asked)
        return mean, _PRIOR**2 * left

    return run


def _race(rival: Callable[..., Plain], params: str, hidden: int, size: int) -> Race:
    model, x = perceptron(11, 90, hidden, 1), torch.randn(1501 + size, 11)
    with torch.no_grad():
        y = model(x) + 0.3 * x[:, :1].sin() + _NOISE * torch.randn(len(x), 1)
        plain = torch.no_grad()(rival(model, x[:1500], y[:1500]))
    settings: dict[str, Any] = {"prior_std": _PRIOR, "noise_std": _NOISE, "progress": False}
    fitted = fastlin.fit(model, (x[:1500], y[:1500]), "regression", params=params, **settings)
    # The last point is the one predicted, so the answer is far off if an update does nothing.
    x, y, asked = x[1501:], y[1501:], x[-1:]

    def ours() -> tuple[Tensor, Tensor]:
        posterior = copy.copy(fitted)
        for point in zip(x.split(1), y.split(1), strict=True):
            prediction = posterior.update(point).predict(asked)
            answer = prediction.mean, prediction.variance
        return answer

    @torch.no_grad()
    def floor() -> None:
        for point in x.split(1):
            model(point), model(asked)

    def error(ours: Any, plain: Any) -> float:
        return max(map(relative_error, ours, plain))

    return Race(ours, partial(plain, x, y, asked), floor, error)


_FLOOR = "a forward pass for each point and each prediction"

FEATURES = {
    "update-last-layer": Feature(
        "`update` and `predict`, last layer of an MLP",
        partial(_race, _sherman_morrison, "last_layer", 300),
        (1, 60),
        "points",
        "Sherman-Morrison steps on the covariance, in place",
        _FLOOR,
        "The arithmetic takes microseconds. Each call reads and checks its data, checks the "
        "model's weights and mode, looks for outliers and builds a new posterior, so that a "
        "failed update changes nothing.",
    ),
    "update-kernel": Feature(
        "`update` and `predict`, all weights of an MLP",
        partial(_race, _growing_cholesky, "all", 110),
        (1, 30),
        "points",
        "a Cholesky factor of the layer-wise kernel, extended in place",
        _FLOOR,
        "Each call checks its data and the model, and reads the model's graph. An update also "
        "copies the rows, so that a failure changes nothing, and solves again for the mean and "
        "the residual.",
    ),
}
