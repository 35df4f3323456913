"""The deep model's chain. A proposal recomputes only the layers above the scale that it changes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ._arguments import Array
from ._chain import Chain, State
from ._gaussian import log_likelihood
from ._kernel import covariances, kernel, variances
from ._scales import stable
from ._triangle import Triangle

#: A rank-one step that takes a scale this far below its peak would cancel too many digits.
_STEEPEST_FALL = 1e6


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

    def traced(self) -> dict[str, Array]:
        return {"input_scales": self._input_scales, "layer_scales": self._layer_scales}

    def state(self) -> State:
        return State((self._input_scales, self._layer_scales), self.noise)

    def largest_variance(self) -> float:
        return float(self._layers[-1].diagonal.max())
