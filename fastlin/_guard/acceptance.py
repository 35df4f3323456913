"""How much risk may be accepted, if the share of mistakes among the accepted is to be bounded.

The candidate limits come from one part of the held-out data, and are tested on the rest. They are
tested from the strictest up, and a run of tests stops at its first failure, so that it pays for
chance only once. The main run starts at the limit that the first part shows is likeliest to pass.
In case that is wrong, one run starts before it and one after. Each brings its own part of the
allowance for chance, and a run that reaches another's start adds that part to its own. This is
Wiens's fallback procedure: at any one error rate, with probability `CONFIDENCE`, every limit that
passes is sound.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy
from torch import Tensor

from .ties import Bands

CONFIDENCE = 0.9
_LIMITS = 100
#: The parts of the allowance for chance that the early, the main and the late run bring.
_PARTS = _, _MAIN, _ = 0.1, 0.8, 0.1
#: The centile of the risk at which the late run starts. The main one starts no later.
_LATE = 90
#: When examples are scarce, the main run seldom starts with a smaller share of them below it.
_SURELY_BELOW = 0.6
#: Limits are raised by this much, so that rounding cannot split inputs that tie with one.
_ROUNDING = 3e-3
#: For examples of several rows: the shares of its wealth that each bettor stakes, and its wealth.
_STAKES = np.array([0.98, 0.6, 0.3, 0.12, 0.04])
_WEALTH = np.array([0.7, 0.12, 0.08, 0.06, 0.04])


class Plan(NamedTuple):
    """The tests to make. It owes nothing to the examples on which they are made."""

    #: (limits,), ascending; and (runs, limits), the chance of a false pass that each run may take,
    #: or 0 before it starts.
    limits: np.ndarray
    allowances: np.ndarray
    #: An example with more rows is weighted down to this many, which no test can do without.
    longest: int
    #: The mean number of rows in an example, as a share of `longest`.
    fullness: float

    @classmethod
    def of(cls, risk: Tensor, chance: Tensor, sizes: Tensor, tested: int, bands: Bands) -> "Plan":
        """Plan for `tested` examples, from the `sizes` of some others.

        `risk`, and the model's own `chance` of a mistake, have an entry for each of their rows.
        A row whose risk is infinite is never accepted. No limit falls inside one of the `bands`.
        """
        centiles = np.arange(1, _LIMITS + 1) / _LIMITS
        limits = np.quantile(risk[risk.isfinite()].numpy(), centiles) + _ROUNDING
        limits = limits.astype(np.float32)
        for low, high in bands:
            limits[(low < limits) & (limits < high)] = high
        fullness = float(sizes.double().mean() / sizes.max())
        cells, worth = np.searchsorted(limits, risk.numpy()), tested * fullness / len(risk)
        accepted, mistakes = (
            worth * np.bincount(cells, weights, _LIMITS).cumsum()[:_LATE]
            for weights in (None, chance.numpy())
        )
        main = int(_binomial(mistakes, accepted, np.array(_MAIN * (1 - CONFIDENCE))).argmin())
        parts = np.zeros((len(_PARTS), _LIMITS))
        for run, (start, part) in enumerate(zip((main // 2, main, _LATE - 1), _PARTS, strict=True)):
            parts[: run + 1, start] += part * (1 - CONFIDENCE)
        return cls(limits, parts.cumsum(1), int(sizes.max()), fullness)

    def error_rates(self, risk: Tensor, wrong: Tensor, examples: Tensor) -> np.ndarray:
        """The least error rate at which each limit passes, given an entry for each labelled row."""
        _, example, sizes = np.unique(examples.numpy(), return_inverse=True, return_counts=True)
        cells = np.searchsorted(self.limits, risk.numpy()) * len(sizes) + example

        def up_to_each_limit(cells: np.ndarray) -> np.ndarray:
            counts = np.bincount(cells, minlength=(_LIMITS + 1) * len(sizes))
            return counts.reshape(_LIMITS + 1, len(sizes))[:-1].cumsum(0)

        accepted, mistakes = up_to_each_limit(cells), up_to_each_limit(cells[wrong.numpy()])
        if self.longest == 1 and len(sizes) == len(example):
            bounds = _binomial(mistakes.sum(1), accepted.sum(1), self.allowances)
        else:
            scale = np.maximum(sizes, self.longest)
            each = zip(mistakes / scale, accepted / scale, self.allowances.T, strict=True)
            bounds = np.stack([_betting(*limit) for limit in each], 1)
        started = self.allowances > 0
        worst = np.maximum.accumulate(np.where(started, bounds, 0), axis=1)
        return np.where(started, worst, 1).min(0)


class Acceptance(NamedTuple):
    """Ascending limits on the risk, and for each the least error rate at which it passes."""

    limits: tuple[float, ...]
    error_rates: tuple[float, ...]
    #: As in `Plan`.
    fullness: float

    @classmethod
    def of(
        cls, plan: Plan, risk: Tensor, wrong: Tensor, examples: Tensor, samples: list[Tensor]
    ) -> "Acceptance":
        """A limit must pass on each of the `samples`, which are masks of the rows."""
        rates = [plan.error_rates(risk[rows], wrong[rows], examples[rows]) for rows in samples]
        return cls(tuple(plan.limits.tolist()), tuple(np.max(rates, 0).tolist()), plan.fullness)

    def limit(self, error_rate: float) -> float:
        """The highest limit that passes at `error_rate`, or minus infinity."""
        pairs = zip(self.limits, self.error_rates, strict=True)
        return max([-math.inf] + [limit for limit, rate in pairs if rate <= error_rate])

    def examples_needed(self, error_rate: float) -> int:
        """About how many examples must be tested for the main run to start, if none is wrong."""
        allowance = (1 - CONFIDENCE) * _MAIN * (1 if self.fullness == 1 else _WEALTH[0])
        gain = math.log1p(self.fullness * error_rate / (1 - error_rate)) * _SURELY_BELOW
        return math.ceil(-math.log(allowance) / gain)


def _binomial(mistakes: np.ndarray, accepted: np.ndarray, allowances: np.ndarray) -> np.ndarray:
    """Clopper and Pearson's upper bounds on the error rate."""
    right = accepted - mistakes
    return np.where(right > 0, scipy.special.betaincinv(mistakes + 1, right, 1 - allowances), 1)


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
        wealth = scipy.special.logsumexp(np.log1p(returns) @ repeats + np.log(_WEALTH), axis=1)
        passes = np.exp(-wealth.clip(0)) <= allowances
        low, high = np.where(passes, low, rate[:, 0, 0]), np.where(passes, rate[:, 0, 0], high)
    return high
