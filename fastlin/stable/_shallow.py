"""The shallow alpha-stable network. Its chain takes a rank-one step for each sign pattern.

The paper's patterns cover the test inputs too, which `fit` has not seen. So each training pattern's
weight is drawn as a sum over several units, which leaves its law unchanged because it is stable.
To predict, each unit is given a random line from among those that make its pattern.
"""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import blas
from scipy.sparse import csr_array

from ._arguments import Array, BadValue
from ._chain import Chain, Model, State
from ._distributions import log_likelihood, log_stable, whitened
from ._regressor import StableRegressor
from ._splits import Splits, signs

#: A pattern of probability q has `q * _UNITS` units, and never fewer than `_FEWEST_UNITS`.
_UNITS = 2048
_FEWEST_UNITS = 4
#: A rank-one step that changes the determinant by more than this factor loses too many digits.
_LARGEST_STEP = 1e5
#: Patterns that step on their own small matrix, between two factorisations of the kernel.
_BLOCK = 64
#: By the number of inputs. An iteration costs n^3 for one, and n^4 for two.
_MOST_ROWS = {1: 500, 2: 150}


class ShallowModel:
    def __init__(self, x: Array, alpha: float) -> None:
        self.alpha, self.splits = alpha, Splits(x)
        q = self.splits.probabilities
        self.counts = counts = np.maximum(np.ceil(q * _UNITS).astype(int), _FEWEST_UNITS)
        #: Pattern k owns the units from `bounds[k]` to `bounds[k + 1]`.
        self.bounds = np.concatenate([[0], counts.cumsum()])
        self.pattern_of_unit = np.arange(len(q)).repeat(counts)
        self._log_shares = (2 / alpha * np.log(q / counts)).repeat(counts)

    def draw_weights(self, rng: np.random.Generator) -> Array:
        """The variance of each unit's output weight."""
        return np.exp(self._log_shares + log_stable(self.alpha, len(self._log_shares), rng))

    def by_pattern(self, unit_weights: Array) -> Array:
        return np.add.reduceat(unit_weights, self.bounds[:-1])

    def kernel(self, weights: Array) -> Array:
        scaled = self.splits.patterns * np.sqrt(weights)[:, None]
        return scaled.T @ scaled

    def chain(self, y: Array, noise: float | None, rng: np.random.Generator) -> Chain:
        return ShallowChain(self, y, noise, rng)

    def blocks(
        self, scales: tuple[Array, int], x: Array, joint: bool
    ) -> tuple[Array, Array, Array]:
        weights, seed = scales
        units = self.splits.draw_units(self.pattern_of_unit, np.random.default_rng(seed))
        outputs = signs(units, x)
        summing = csr_array((weights, np.arange(len(weights)), self.bounds))
        cross = self.splits.patterns.T @ (summing @ outputs)
        test = (outputs.T * weights) @ outputs if joint else np.full(len(x), weights.sum())
        return self.kernel(self.by_pattern(weights)), cross, test


class ShallowChain(Chain):
    def __init__(
        self, model: ShallowModel, y: Array, noise: float | None, rng: np.random.Generator
    ) -> None:
        super().__init__(y, noise, rng)
        self._model, self._identity = model, np.eye(len(y))
        patterns = model.splits.patterns
        #: For each block, its patterns and then y, as columns.
        self._sides = [
            np.vstack([patterns[first : first + _BLOCK], y]).T
            for first in range(0, len(patterns), _BLOCK)
        ]
        self._lines = np.random.default_rng(rng.integers(2**63))

    def draw_scales(self) -> None:
        self._unit_weights = self._model.draw_weights(self.rng)
        self._weights = self._model.by_pattern(self._unit_weights)
        self._kernel = self._model.kernel(self._weights)

    def _covariance(self, kernel: Array, noise: float) -> Array:
        """Transposed, so that LAPACK need not copy it."""
        return (kernel + noise * self._identity).T

    def _likelihood(self, kernel: Array, noise: float) -> float:
        return log_likelihood(self._covariance(kernel, noise), self.y)

    def likelihood_at(self, noise: float) -> float:
        return self._likelihood(self._kernel, noise)

    def _products(self, kernel: Array, sides: Array) -> Array | None:
        """sides' Q^-1 sides, for the covariance Q; or None if that is singular in float64."""
        white = whitened(self._covariance(kernel, self.noise), sides)
        return None if white is None else white.T.dot(white).T

    def _accepted(self, proposed: Array) -> NDArray[np.bool_] | None:
        """Which of the `proposed` weights are accepted, in turn. None if the kernel breaks down."""
        model, weights, kernel = self._model, self._weights, self._kernel
        changes, accepted = (proposed - weights).tolist(), np.zeros(len(weights), bool)
        thresholds = (-2 * self.rng.standard_exponential(len(weights))).tolist()
        counted = weights  # The weights that `kernel` is of.
        for first, sides in zip(range(0, len(weights), _BLOCK), self._sides, strict=True):
            if first:
                at, now = slice(first - _BLOCK, first), np.where(accepted, proposed, weights)
                patterns = model.splits.patterns[at]
                kernel, counted = kernel + (patterns.T * (now - counted)[at]) @ patterns, now
            products = self._products(kernel, sides)
            for j, d in enumerate(changes[first : first + _BLOCK]):
                if products is None:
                    return None
                k, e = first + j, 1 + d * products.item(j, j)
                if 1 / _LARGEST_STEP < e < _LARGEST_STEP:
                    fit = products.item(-1, j)
                    if d * fit * fit / e - math.log(e) > thresholds[k]:
                        h = products[:, j].copy()
                        products = blas.dger(-d / e, h, h, 1, 1, products, 1, 1, 1)
                        accepted[k] = True
                    continue
                trial = np.where(accepted, proposed, weights)
                before = self._likelihood(model.kernel(trial), self.noise)
                trial[k] = proposed[k]
                tried = model.kernel(trial)
                if 2 * (self._likelihood(tried, self.noise) - before) > thresholds[k]:
                    kernel, counted, accepted[k] = tried, trial, True
                    products = self._products(kernel, sides)
        return accepted

    def update_scales(self) -> dict[str, Array]:
        model = self._model
        proposed_units = model.draw_weights(self.rng)
        proposed = model.by_pattern(proposed_units)
        if (accepted := self._accepted(proposed)) is not None:
            weights = np.where(accepted, proposed, self._weights)
            kernel = model.kernel(weights)
            if (likelihood := self._likelihood(kernel, self.noise)) > -math.inf:
                self._weights, self._kernel, self.log_likelihood = weights, kernel, likelihood
                moved = accepted.repeat(model.counts)
                self._unit_weights = np.where(moved, proposed_units, self._unit_weights)
                return {"pattern_weights": accepted.astype(float)}
        # Small steps have added up to a kernel beyond float64.
        return {"pattern_weights": np.zeros(len(proposed))}

    def state(self) -> State:
        scales = self._unit_weights, int(self._lines.integers(2**63))
        traced = {"pattern_weights": self._weights}
        return State(scales, self.noise, traced, float(self._weights.sum()))


class ShallowStableRegressor(StableRegressor):
    """A regressor based on one infinitely wide layer of sign units, with heavy-tailed weights.

    The output weights have infinite variance. Each way in which a line splits the inputs has its
    own positive stable weight, so the function can jump at one split and stay flat elsewhere. `fit`
    takes one input and at most 500 training rows, or two inputs and at most 150 rows.

    The arguments are as for `DeepStableRegressor`, without `delta` and `hidden_layers`. The
    attributes are the same too, except that "pattern_weights", with a weight for each split,
    replaces "input_scales" and "layer_scales".
    """

    def _prior(self, x: Array, alpha: float) -> Model:
        rows, columns = x.shape
        if columns not in _MOST_ROWS:
            raise BadValue(
                f"ShallowStableRegressor takes one or two inputs, and X has {columns} columns. "
                "Use DeepStableRegressor."
            )
        if rows > _MOST_ROWS[columns]:
            raise BadValue(
                f"ShallowStableRegressor takes at most {_MOST_ROWS[1]} rows of one input or "
                f"{_MOST_ROWS[2]} of two, and X is {rows:,} by {columns}. Fit on a subsample, or "
                "use DeepStableRegressor."
            )
        return ShallowModel(x, alpha)
