"""A posterior as a module, which torch can move, differentiate, compile and export."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from .._data import Inputs
from .._likelihood import FunctionTask
from .._likelihood.unobserved import FEW_CLASSES
from .._model import Columns
from .._predict import BoundModel, Prediction, Predictor
from .._runtime.errors import FastlinError
from .._runtime.lengths import same
from .results import Classification, Labels, Outputs, Regression, result
from .spread import Spread, obstacle_to
from .tangents import Value
from .traced import FromLayer, TracedModule


class PosteriorModule(TracedModule):
    """A snapshot of a posterior and of its model. `Posterior.module` makes it."""

    _OWNER, _METHOD = "posterior", "predict"
    _FOR_LAST_LAYER = (
        'Fit with params="last_layer", on a model that ends in that layer; a regression with '
        "`params` left out uses the whole network."
    )

    def _hold(self, predictor: Predictor, columns: Columns, like: Tensor, *_: Any) -> str | None:
        self._form, self._likelihood = form, likelihood = predictor.form, predictor.likelihood
        form.require_variance()
        named = "its outputs have names" if likelihood.scales.names else None
        averaged = "`task` is a function" if isinstance(likelihood, FunctionTask) else None
        obstacle = named or averaged or obstacle_to(form, columns, self.model)
        self.spread = None if obstacle else Spread(form, likelihood.scales, columns, like)
        return obstacle

    def _move(self, device: torch.device) -> None:
        self._form = self._form.to(device)

    def _from_trace(self, value: Value, returned: Any, inputs: Inputs) -> Any:
        spread, likelihood = self._modules["spread"], self._likelihood
        assert isinstance(spread, Spread)
        if reason := spread.obstacle(value):
            return reason
        if value.is_curved and not (likelihood.output_kind or likelihood.has_targets):
            return "its file does not say whether the outputs are logits"
        return self._result(*spread.moments(value), returned, inputs, value.classes)

    def _from_layer(self, layer: Value) -> FromLayer | None:
        assert self.spread is not None
        if not self.spread.is_plain_linear(layer):
            return None
        tables = self.spread.linear_tables(layer)

        def from_layer(
            x: Tensor, own: Tensor, output: Tensor, returned: Any, inputs: Inputs
        ) -> Any:
            moments: Any = tables.moments(x, own, eager=True)
            moments = moments if output is own else [part.view(output.shape) for part in moments]
            return self._result(moments[0], moments[1], moments[2], returned, inputs, own.shape[-1])

        return from_layer

    def _result(
        self,
        output: Tensor,
        mean: Tensor,
        variance: Tensor,
        returned: Any,
        inputs: Inputs,
        classes: int,
    ) -> Any:
        """The named tuple, given what the model `returned` and the last layer's `classes`."""
        if self._likelihood.has_targets:
            spread: Any = self._modules["spread"]
            head = self._readout.noise_of(returned, output)
            own = self._likelihood.scales.own_noise(inputs, output, head)
            variance, total = spread.with_noise(variance, own)
            return result(Regression, mean, variance, total)
        try:
            link = self._likelihood.link(output.shape)
        except FastlinError:
            return result(Outputs, mean, variance)
        real, length = None, output.shape[min(1, output.ndim - 1)]
        # As `real_positions` has it, a softmax over tokens leaves out the padding.
        over_tokens = link.axis == 1 - output.ndim and not same(length, classes)
        if over_tokens and output.ndim == 2 and classes > 2:
            over_tokens = not classes > length <= FEW_CLASSES
        mask = self._likelihood.conventions.token_mask(inputs) if over_tokens else None
        if mask is not None and mask.shape == output.shape[:2]:
            real = (mask != 0) | (mask < 0).any()
            real = real.view(*real.shape, *[1] * (output.ndim - 2))
        return result(
            Classification, mean, variance, link.mean_probabilities(output, variance, real)
        )

    def _by_method(self, twin: BoundModel, data: Any, batch_size: int | None) -> Any:
        prediction = Predictor(twin, self._form, self._likelihood).predict(data, batch_size)
        if names := self._likelihood.scales.names:
            return {name: self._read(prediction[name]) for name in names}
        return self._read(prediction)

    def _read(self, prediction: Prediction) -> Any:
        parts = [prediction.mean, prediction.variance]
        kind: Any = Outputs
        if isinstance(self._likelihood, FunctionTask):
            self._likelihood.require_unchanged(prediction.output)
        if self._likelihood.has_targets:
            kind, parts = Regression, [*parts, prediction.predictive_variance]
        elif isinstance(self._likelihood, FunctionTask) and not self._likelihood.classifies:
            with suppress(FastlinError):
                moments = prediction.predictive_mean, prediction.predictive_variance
                kind, parts = Labels, [*parts, *moments]
        else:
            with suppress(FastlinError):
                kind, parts = Classification, [*parts, prediction.probs]
        dtype = torch.promote_types(self._dtype, torch.float32)
        return kind(*(part.to(dtype) for part in parts))

    def _is_finite(self, found: Any) -> bool:
        return bool(found[0].numel()) and all(part.isfinite().all() for part in found[:2])

    def _differing(self, found: Any, expected: Any, tolerance: float) -> str | None:
        for name, got, wanted in zip(expected._fields, found, expected, strict=False):
            scale = wanted.abs().max() + expected.variance.max().sqrt() * (name == "mean")
            if got.shape != wanted.shape or not (got - wanted).abs().max() <= tolerance * scale:
                return str(name)
        return None
