"""The deep alpha-stable kernel process: its chain, and the estimator.

A proposal recomputes only the layers above the scale that it changes.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ._arguments import Array, BadValue, Seed, count, degree
from ._chain import Chain, Model, Schedule, State
from ._distributions import log_likelihood, stable
from ._kernel import covariances, kernel, variances
from ._regressor import StableRegressor

#: A rank-one step that takes a scale this far below its peak would cancel too many digits.
_STEEPEST_FALL = 1e6
#: Every proposal factorises an n x n matrix. At this size a default fit takes hours.
_MOST_ROWS = 2000


class Triangle:
    """Entry (j, i) of a folded array is entry (i, (i + j + 1) mod n) of the matrix.

    Its n // 2 rows hold every pair off the diagonal. For even n the last holds its pairs twice.
    """

    def __init__(self, n: int) -> None:
        rows = np.arange(n)
        columns = (rows + np.arange(1, n // 2 + 1)[:, None]) % n
        self._lower = np.minimum(rows, columns) * n + np.maximum(rows, columns)
        self._twice = np.empty((2, n))
        self._partners = sliding_window_view(self._twice.reshape(-1), n)[1 : n // 2 + 1]
        self._flat = np.zeros(n * n)
        self._diagonal = self._flat[:: n + 1]
        self._matrix = self._flat.reshape(n, n).T

    def outer(self, left: Array, right: Array) -> Array:
        """The folded outer product of two vectors that are multiples of each other."""
        self._twice[:] = right
        return left * self._partners

    def fold(self, matrix: Array) -> Array:
        return matrix.take(self._lower)

    def unfold(self, folded: Array, diagonal: Array) -> Array:
        """A column-major matrix whose lower triangle is set. The next call overwrites it."""
        self._flat[self._lower] = folded
        self._diagonal[:] = diagonal
        return self._matrix


@dataclass(frozen=True)
class DeepModel:
    x: Array
    alpha: float
    delta: int
    hidden_layers: int

    def chain(self, y: Array, noise: float | None, rng: np.random.Generator) -> Chain:
        return DeepChain(self, y, noise, rng)

    def blocks(
        self, scales: tuple[Array, Array], x: Array, joint: bool
    ) -> tuple[Array, Array, Array]:
        train = kernel(self.x, self.x, *scales, self.delta).between
        cross = kernel(self.x, x, *scales, self.delta)
        test = kernel(x, x, *scales, self.delta).between if joint else cross.right[0]
        return train, cross.between, test


class Layer(NamedTuple):
    folded: Array
    diagonal: Array


class DeepChain(Chain):
    def __init__(
        self, model: DeepModel, y: Array, noise: float | None, rng: np.random.Generator
    ) -> None:
        super().__init__(y, noise, rng)
        self._model, self._triangle = model, Triangle(len(y))
        self._columns = np.ascontiguousarray(model.x.T) / np.sqrt(model.x.shape[1])

    def _draw(self) -> tuple[Array, Array]:
        inputs = len(self._columns)
        drawn = stable(self._model.alpha, inputs + self._model.hidden_layers, self.rng)
        return drawn[:inputs], drawn[inputs:]

    def draw_scales(self) -> None:
        self._input_scales, self._layer_scales = self._draw()
        #: The largest that each input scale has been since K_0 was last built afresh.
        self._peaks = self._input_scales
        self._layers = self._completed([self._first(self._input_scales)], self._layer_scales)

    def _first(self, input_scales: Array) -> Layer:
        matrix = (self._columns.T * input_scales) @ self._columns
        return Layer(self._triangle.fold(matrix), matrix.diagonal().copy())

    def _completed(self, layers: list[Layer], layer_scales: Array) -> list[Layer]:
        """Extend K_0..K_h to K_H."""
        delta = self._model.delta
        for scale in layer_scales[len(layers) - 1 :].tolist():
            deviations, diagonal = variances(layers[-1].diagonal, scale, delta)
            norms = self._triangle.outer(deviations, deviations)
            layers.append(Layer(covariances(layers[-1].folded, scale, norms, delta), diagonal))
        return layers

    def _likelihood(self, top: Layer, noise: float) -> float:
        return log_likelihood(self._triangle.unfold(top.folded, top.diagonal + noise), self.y)

    def likelihood_at(self, noise: float) -> float:
        return self._likelihood(self._layers[-1], noise)

    def _moves_to(self, lower: list[Layer], layer_scales: Array) -> bool:
        layers = self._completed(lower, layer_scales)
        if accepted := self.accepts(self._likelihood(layers[-1], self.noise)):
            self._layers, self._layer_scales = layers, layer_scales
        return accepted

    def _update_input(self, j: int, proposal: float) -> bool:
        scales = self._input_scales.copy()
        scales[j] = proposal
        if proposal * _STEEPEST_FALL < self._peaks[j]:
            first, peaks = self._first(scales), scales
        else:
            column, old = self._columns[j], self._layers[0]
            change = (proposal - self._input_scales[j]) * column
            folded = self._triangle.outer(change, column)
            folded += old.folded
            first = Layer(folded, old.diagonal + change * column)
            peaks = np.maximum(self._peaks, scales)
        if accepted := self._moves_to([first], self._layer_scales):
            self._input_scales, self._peaks = scales, peaks
        return accepted

    def _update_layer(self, h: int, proposal: float) -> bool:
        scales = self._layer_scales.copy()
        scales[h] = proposal
        return self._moves_to(self._layers[: h + 1], scales)

    def update_scales(self) -> dict[str, Array]:
        inputs, layers = self._draw()
        return {
            "input_scales": np.array([self._update_input(*p) for p in enumerate(inputs)], float),
            "layer_scales": np.array([self._update_layer(*p) for p in enumerate(layers)], float),
        }

    def state(self) -> State:
        traced = {"input_scales": self._input_scales, "layer_scales": self._layer_scales}
        largest = float(self._layers[-1].diagonal.max())
        return State((self._input_scales, self._layer_scales), self.noise, traced, largest)


class DeepStableRegressor(StableRegressor):
    """A regressor based on an infinitely wide deep network with infinite-variance weights.

    The model is a Gaussian process with a random arc-cosine kernel, which has a positive stable
    scale for each input and each hidden layer. Metropolis chains sample the scales and the noise.
    The function can turn sharply only near the origin and across planes through the origin. So
    shift the inputs to put 0 where you expect a jump.

    `fit` takes at most 2,000 training rows. An iteration costs p n^3 for n rows of p inputs, and
    the chains run one after another. `fit` warns if the chains are too short to judge, or if the
    kernel is so much larger than the noise that rounding matters.

    Args:
        alpha: The stability index, in (0, 2]. A lower value gives heavier tails, and 2 gives the
            neural network Gaussian process (NNGP).
        delta: The exponent in the activation `max(z, 0) ** delta`: 0, 1 or 2.
        hidden_layers: The number of hidden layers, which is the paper's L minus one.
        noise_variance: A fixed noise variance. By default it is sampled under a half-Cauchy prior.
        chains: The number of independent chains, whose states are pooled.
        iterations: The length of each chain. An iteration makes one proposal for every scale.
        burn_in: The number of iterations to drop at the start, by default a third of them.
        thin: The number of iterations between the states that are kept.
        progress: Whether to show a progress bar if a fit takes over two seconds.
        random_state: A seed, `RandomState` or `Generator` for the fit. Predictions draw no further
            random numbers.

    Attributes:
        trace_: A dict of the kept "input_scales", "layer_scales", "noise_variance" and
            "log_likelihood", each of shape (chains, states, ...).
        acceptance_: The acceptance rate of each sampled quantity, after the burn-in.
        rhat_: The rank-normalised split R-hat of each sampled quantity, and of the log likelihood.
            `fit` warns if any is above 1.1.
    """

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        delta: int = 1,
        hidden_layers: int = 2,
        noise_variance: float | None = None,
        chains: int = 2,
        iterations: int = 3000,
        burn_in: int | None = None,
        thin: int = 10,
        progress: bool = True,
        random_state: Seed = None,
    ) -> None:
        self.alpha, self.delta, self.hidden_layers = alpha, delta, hidden_layers
        self.noise_variance = noise_variance
        self.chains, self.iterations, self.burn_in, self.thin = chains, iterations, burn_in, thin
        self.progress, self.random_state = progress, random_state

    def _schedule(self) -> Schedule:
        schedule = super()._schedule()
        nothing_to_sample = self.alpha == 2 and self.noise_variance is not None
        return Schedule(1, 1, 0, 1) if nothing_to_sample else schedule

    def _prior(self, x: Array, alpha: float) -> Model:
        if len(x) > _MOST_ROWS:
            raise BadValue(
                f"DeepStableRegressor takes at most {_MOST_ROWS:,} rows, and X has {len(x):,}: "
                "every proposal factorises a matrix of that order. Fit on a subsample."
            )
        return DeepModel(x, alpha, degree(self.delta), count("hidden_layers", self.hidden_layers))
