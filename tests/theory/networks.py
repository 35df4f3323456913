"""Reference values of the limit, and random networks whose kernels are written out by hand."""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F

#: Each activation, with its mean, standard deviation, E s' and E s'^2 under a standard normal.
ACTIVATIONS = {
    "tanh": (torch.tanh, 0, 0.62792873, 0.96460869, 1.17780723),
    "silu": (F.silu, 0.20662096, 0.55953847, 0.89359361, 1.21208111),
    "gelu": (F.gelu, 0.28209479, 0.58791497, 0.85046312, 1.31884497),
    "relu": (F.relu, 0.39894228, 0.58381937, 0.85642928, 1.46694221),
}


class Case(NamedTuple):
    activation: str
    ratios: list[float]
    noise: float
    precision: float
    ck: float
    ntk: float

    @property
    def settings(self):
        return dict(zip(self._fields[:4], self, strict=False))


CASES = [
    Case("tanh", [1] * 4, 0.1, 0.5, 2.42518634, 2.03013507),
    Case("tanh", [0.5] * 4, 0.1, 1 / 0.9, 2.02322183, 1.76112087),
    Case("tanh", [4] * 4, 0.1, 0.5, 4.03045089, 1.90117001),
    Case("tanh", [0.5, 2, 1], 0.01, 2, 14.09699511, 1.53759246),
    Case("gelu", [1] * 4, 0.1, 0.5, 2.11390797, 2.20171842),
    Case("gelu", [1] * 7, 0.1, 0.5, 2.11668505, 2.73578324),
    Case("gelu", [0.5] * 2, 0.5, 2, 1.46189975, 1.48064518),
    Case("silu", [2, 1, 0.5], 1.5, 1, 1.56333021, 1.79451598),
]


def layers(case, examples, inputs=None):
    """A random network's layers, with a row for each example, and its weights and slopes."""
    function, mean, std, *_ = ACTIVATIONS[case.activation]
    widths = [round(examples / ratio) for ratio in case.ratios]
    if inputs is None:
        inputs = torch.randn(examples, widths[0]) / math.sqrt(widths[0])
    xs, weights, slopes = [inputs], [], []
    for before, width in pairwise([inputs.shape[1], *widths[1:]]):
        weights.append(torch.randn(width, before))
        h = (xs[-1] @ weights[-1].T).requires_grad_()
        x = (function(h) - mean) / (std * math.sqrt(width))
        slopes.append(torch.autograd.grad(x.sum(), h)[0])
        xs.append(x.detach())
    return xs, [*weights, torch.randn(1, widths[-1])], slopes


def ck(xs, *_):
    return xs[-1] @ xs[-1].T


def ntk(xs, weights, slopes):
    total, back = ck(xs), torch.ones(len(xs[0]), 1)
    for x, after, slope in zip(xs[-2::-1], weights[:0:-1], slopes[::-1], strict=True):
        back = slope * (back @ after)
        total += (back @ back.T) * (x @ x.T)
    return total


def expected_free_energy(gram, case):
    """Averaged over standard normal labels."""
    factor = torch.linalg.cholesky(gram / case.precision + case.noise * torch.eye(len(gram)))
    fit = torch.cholesky_inverse(factor).diagonal().mean()
    return float(fit / 2 + factor.diagonal().log().mean() + math.log(2 * math.pi) / 2)
