"""The shallow alpha-stable network. Its chain takes a rank-one step for each sign pattern.

The paper's patterns cover the test inputs too, which `fit` has not seen. So each training pattern's
weight is drawn as a sum over several units, which leaves its law unchanged because it is stable.
To predict, each unit is given a random line from among those that make its pattern.
"""

import math

import numpy as np
from scipy.linalg import blas, solve_triangular
from scipy.sparse import csr_array

from ._arguments import Array, BadValue
from ._chain import Chain, Model, State
from ._distributions import cholesky, log_likelihood, log_stable
from ._regressor import StableRegressor
from ._splits import Splits, signs

#: A pattern of probability q has `q * _UNITS` units, and never fewer than `_FEWEST_UNITS`.
_UNITS = 2048
_FEWEST_UNITS = 4
#: A rank-one step that changes the determinant by more than this factor loses too many digits.
_LARGEST_STEP = 1e5
#: By the number of inputs. An iteration costs n^3 for one, and n^4 for two.
_MOST_ROWS = {1: 500, 2: 150}


class ShallowModel:
    def __init__(self, x: Array, alpha: float) -> None:
        self.alpha, self.splits = alpha, Splits(x)
        q = self.splits.probabilities
        counts = np.maximum(np.ceil(q * _UNITS).astype(int), _FEWEST_UNITS)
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
        self._padded = list(np.pad(model.splits.patterns, ((0, 0), (0, 1))))
        self._lines = np.random.default_rng(rng.integers(2**63))

    def draw_scales(self) -> None:
        self._unit_weights = self._model.draw_weights(self.rng)
        self._weights = self._model.by_pattern(self._unit_weights)
        self._kernel = self._model.kernel(self._weights)

    def _likelihood(self, kernel: Array, noise: float) -> float:
        return log_likelihood(kernel + noise * self._identity, self.y)

    def likelihood_at(self, noise: float) -> float:
        return self._likelihood(self._kernel, noise)

    def _inverse(self, kernel: Array) -> Array:
        """[I y]' Q^-1 [I y], whose product with a padded pattern holds both h and h'y."""
        factor = cholesky(kernel + self.noise * self._identity)
        assert factor is not None, "only kernels with a likelihood are accepted"
        sides = np.column_stack([self._identity, self.y])
        white = solve_triangular(factor, sides, lower=True, check_finite=False)
        return np.asfortranarray(white.T @ white)

    def update_scales(self) -> dict[str, Array]:
        model, weights = self._model, self._weights
        proposed_units = model.draw_weights(self.rng)
        proposed = model.by_pattern(proposed_units)
        changes = (proposed - weights).tolist()
        thresholds = (-self.rng.standard_exponential(len(weights))).tolist()
        accepted = np.zeros(len(weights), bool)
        inverse = self._inverse(self._kernel)
        for k, (z, d, threshold) in enumerate(zip(self._padded, changes, thresholds, strict=True)):
            h = inverse.dot(z)
            e = 1 + d * blas.ddot(z, h)
            if 1 / _LARGEST_STEP < e < _LARGEST_STEP:
                fit = h.item(-1)
                if d * fit * fit / e - math.log(e) > 2 * threshold:
                    inverse = blas.dger(-d / e, h, h, 1, 1, inverse, 1, 1, 1)
                    accepted[k] = True
                continue
            trial = np.where(accepted, proposed, weights)
            before = self._likelihood(model.kernel(trial), self.noise)
            trial[k] = proposed[k]
            kernel = model.kernel(trial)
            if self._likelihood(kernel, self.noise) - before > threshold:
                inverse, accepted[k] = self._inverse(kernel), True

        weights = np.where(accepted, proposed, weights)
        kernel = model.kernel(weights)
        likelihood = self._likelihood(kernel, self.noise)
        if likelihood == -math.inf:  # Small steps have added up to a kernel beyond float64.
            return {"pattern_weights": np.zeros(len(weights))}
        self._weights, self._kernel, self.log_likelihood = weights, kernel, likelihood
        moved = accepted[model.pattern_of_unit]
        self._unit_weights = np.where(moved, proposed_units, self._unit_weights)
        return {"pattern_weights": accepted.astype(float)}

    def state(self) -> State:
        scales = self._unit_weights, int(self._lines.integers(2**63))
        traced = {"pattern_weights": self._weights}
        return State(scales, self.noise, traced, float(self._weights.sum()))


class ShallowStableRegressor(StableRegressor):
    """One infinitely wide layer of sign units whose output weights have infinite variance.

    Each way in which a line splits the inputs has its own positive stable weight, so the function
    can jump at one split and stay flat elsewhere. It takes one input and at most 500 training
    rows, or two inputs and at most 150.

    The arguments are those of `DeepStableRegressor`, less `delta` and `hidden_layers`. So are the
    attributes, with "pattern_weights", one for each split, in place of the two kinds of scale.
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
