"""Made-up regressions whose data or training break a Gaussian process's assumptions.

Each function takes the number of training rows, and draws from torch's global generator.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from scipy.signal import lfilter
from torch import Tensor, nn

Pair = tuple[Tensor, Tensor]
_TESTED = 2000


class Problem(NamedTuple):
    """Data, and how to train a network of two hidden layers on it."""

    train: Pair
    test: Pair
    hidden: int
    activation: type[nn.Module]
    steps: int
    loss: Callable[[Tensor, Tensor], Tensor] = nn.functional.mse_loss


def _split(x: Tensor, y: Tensor, rows: int) -> tuple[Pair, Pair]:
    return (x[:rows], y[:rows]), (x[rows:], y[rows:])


def _wave(rows: int, noise: float = 0.1, inputs: int = 2) -> Pair:
    x = 4 * torch.rand(rows, inputs) - 2
    rest = x[:, 1:].sum(1, keepdim=True) / (inputs - 1) ** 0.5
    return x, torch.sin(2 * x[:, :1]) + rest / 2 + noise * torch.randn(rows, 1)


def few(rows: int) -> Problem:
    """So few examples that the network passes through them all."""
    return Problem(*_split(*_wave(rows + _TESTED), rows), 20, nn.Tanh, 300)


def overfitted(rows: int) -> Problem:
    """The reach of an arm with eight loose joints, and a network that learns much of the noise."""
    x = 2 * torch.rand(rows + _TESTED, 8) - 1
    angles = (1.57 * x + 0.1 * torch.randn_like(x)).cumsum(1)
    y = torch.hypot(angles.cos().sum(1) - 1, angles.sin().sum(1) - 1)[:, None]
    data = _split(1.7 * x, (y - y.mean()) / y.std(), rows)
    return Problem(*data, 128, nn.ReLU, max(2000, min(20000, 4 * rows // 3)))


def augmented(rows: int, jitter: float = 0.01, copies: int = 5, inputs: int = 4) -> Problem:
    """Each example several times over, with its input jittered and its label kept."""
    x, y = _wave(rows // copies, 0.2, inputs)
    x = x.repeat(copies, 1)
    train = x + jitter * torch.randn_like(x), y.repeat(copies, 1)
    return Problem(train, _wave(_TESTED, 0.2, inputs), 32, nn.ReLU, 2000)


def correlated(rows: int, memory: float = 0.9) -> Problem:
    """A time series whose noise is autoregressive, tested on the stretch that follows it."""
    t = torch.arange(rows + _TESTED)[:, None].float()
    x = torch.cat([torch.sin(t / 37), torch.cos(t / 91), torch.sin(t / 153)], 1)
    noise = lfilter([(1 - memory**2) ** 0.5], [1, -memory], torch.randn(len(t)).numpy())
    y = x[:, :1] + 0.3 * torch.tensor(noise).float()[:, None]
    return Problem(*_split(x, y, rows), 20, nn.Tanh, 500)


def grouped(rows: int, size: int = 20) -> Problem:
    """Repeated visits by subjects who each have an offset, tested on new subjects."""
    x, y = _wave((rows + 5 * _TESTED) // size, 0.3, 4)
    x, y = x.repeat_interleave(size, 0), y.repeat_interleave(size, 0)
    x, y = x + 0.05 * torch.randn_like(x), y + 0.1 * torch.randn_like(y)
    train, (x, y) = _split(x, y, rows)
    return Problem(train, (x[::5], y[::5]), 20, nn.Tanh, 500)


def mislabelled(rows: int, share: float = 0.02) -> Problem:
    """Some training labels are -999, or have lost their decimal point."""
    (x, y), test = _split(*_wave(rows + _TESTED), rows)
    wrong = torch.randperm(rows)[: max(1, round(share * rows))]
    y[wrong[::2]], y[wrong[1::2]] = -999, 100 * y[wrong[1::2]]
    return Problem((x, y), test, 20, nn.Tanh, 1500, nn.functional.huber_loss)


def uneven(rows: int, inputs: int = 2) -> Problem:
    """The noise rises from 0.03 to 0.53 along one input."""
    x, y = _wave(rows + _TESTED, 0.0, inputs)
    y += (0.03 + 0.5 * (3 * x[:, 1:2] - 3).sigmoid()) * torch.randn_like(y)
    return Problem(*_split(x, y, rows), 30, nn.Tanh, 1500)
