"""How much risk may be accepted, if the share of mistakes among the accepted is to be bounded.

The candidate limits come from one part of the held-out data, and are tested on the rest. They are
tested from the strictest up, and a run of tests stops at its first failure, so that it pays for
chance only once. One early mistake would end a single run, so runs start at several limits. Each
brings its own part of the allowance for chance, and a run that reaches another's start adds that
part to its own. This is Wiens's fallback procedure: with probability `CONFIDENCE`, every limit
that passes is sound.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, logsumexp
from torch import Tensor

CONFIDENCE = 0.9
_LIMITS = 100
#: The centile of the risk at which each run starts, and its part of the allowance for chance.
_STARTS = {3: 0.05, 10: 0.1, 25: 0.15, 45: 0.2, 70: 0.2, 90: 0.3}
#: The last run's first limit is an estimate, but seldom has a smaller share of the risks below it.
_SURELY_BELOW = 0.75
#: Limits are raised by this much, so that rounding cannot split inputs that tie with one.
_ROUNDING = 3e-3
#: For examples of several rows: the shares of its wealth that each bettor stakes, and its wealth.
_STAKES = np.array([0.98, 0.6, 0.3, 0.12, 0.04])
_WEALTH = np.array([0.5, 0.2, 0.15, 0.1, 0.05])


class Acceptance(NamedTuple):
    """Ascending limits on the risk, and for each the least error rate at which it passes."""

    limits: tuple[float, ...]
    error_rates: tuple[float, ...]
    #: The mean number of labelled rows in an example, as a share of the most that count.
    fullness: float

    @classmethod
    def of(
        cls, shaping: Tensor, longest: int, risk: Tensor, wrong: Tensor, examples: Tensor
    ) -> "Acceptance":
        """Test limits at the centiles of `shaping`, which are risks of other examples.

        `risk`, `wrong` and `examples` have an entry for each labelled row. An example with more
        than `longest` rows is weighted down to that many, which no test can do without.
        """
        centiles = np.arange(1, _LIMITS + 1) / _LIMITS
        limits = (np.quantile(shaping.numpy(), centiles) + _ROUNDING).astype(np.float32)
        _, example, sizes = np.unique(examples.numpy(), return_inverse=True, return_counts=True)
        cells = np.searchsorted(limits, risk.numpy()) * len(sizes) + example

        def up_to_each_limit(cells: np.ndarray) -> np.ndarray:
            counts = np.bincount(cells, minlength=(_LIMITS + 1) * len(sizes))
            return counts.reshape(_LIMITS + 1, len(sizes))[:-1].cumsum(0)

        accepted, mistakes = up_to_each_limit(cells), up_to_each_limit(cells[wrong.numpy()])
        allowances = _allowances()
        if longest == 1 and len(sizes) == len(example):
            bounds, fullness = _binomial(mistakes.sum(1), accepted.sum(1), allowances), 1.0
        else:
            scale = np.maximum(sizes, longest)
            each = zip(mistakes / scale, accepted / scale, allowances.T, strict=True)
            bounds = np.stack([_betting(*limit) for limit in each], 1)
            fullness = float((sizes / scale).sum() / max(1, len(sizes))) or 1.0
        started = allowances > 0
        worst = np.maximum.accumulate(np.where(started, bounds, 0), axis=1)
        rates = np.where(started, worst, 1).min(0)
        return cls(tuple(limits.tolist()), tuple(rates.tolist()), fullness)

    def limit(self, error_rate: float) -> float:
        """The highest limit that passes at `error_rate`, or minus infinity."""
        pairs = zip(self.limits, self.error_rates, strict=True)
        return max([-math.inf] + [limit for limit, rate in pairs if rate <= error_rate])

    def examples_needed(self, error_rate: float) -> int:
        """How many examples must be tested for the last run to start, if none is a mistake."""
        allowance = (
            (1 - CONFIDENCE) * _STARTS[max(_STARTS)] * (1 if self.fullness == 1 else _WEALTH[0])
        )
        gain = math.log1p(self.fullness * error_rate / (1 - error_rate)) * _SURELY_BELOW
        return math.ceil(-math.log(allowance) / gain)


def _allowances() -> np.ndarray:
    """(runs, limits): the chance of a false pass that each run may take, or 0 before it starts."""
    parts = np.zeros((len(_STARTS), _LIMITS))
    for run, (centile, part) in enumerate(_STARTS.items()):
        parts[: run + 1, centile - 1] = part * (1 - CONFIDENCE)
    return parts.cumsum(1)


def _binomial(mistakes: np.ndarray, accepted: np.ndarray, allowances: np.ndarray) -> np.ndarray:
    """Clopper and Pearson's upper bounds on the error rate."""
    right = accepted - mistakes
    return np.where(right > 0, betaincinv(mistakes + 1, np.maximum(right, 1), 1 - allowances), 1)


def _betting(mistakes: np.ndarray, accepted: np.ndarray, allowances: np.ndarray) -> np.ndarray:
    """Upper bounds on mean `mistakes` over mean `accepted`, which are in [0, 1] for each example.

    A bettor stakes, on each example, that the error rate is below some value. If it is not, its
    expected wealth cannot grow, so by Markov's inequality it seldom reaches 1 / allowance.
    """
    pairs, repeats = np.unique(mistakes + 1j * accepted, return_counts=True)
    low, high = np.zeros_like(allowances), np.ones_like(allowances)
    for _ in range(16):
        rate = (low + high)[:, None, None] / 2
        returns = _STAKES[:, None] * (rate * pairs.imag - pairs.real) / (1 - rate)
        wealth = logsumexp(np.log1p(returns) @ repeats + np.log(_WEALTH), axis=1)
        passes = np.exp(-wealth.clip(0)) <= allowances
        low, high = np.where(passes, low, rate[:, 0, 0]), np.where(passes, rate[:, 0, 0], high)
    return high
