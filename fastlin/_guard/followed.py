"""The last layer's inputs behind each of a model's outputs, read from a module's trace."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime.lengths import same
from .._serving.tangents import Value, pushed


class Followed(NamedTuple):
    """What `Reader` finds on a tape, by operations that export."""

    #: (M, W): the layer's inputs, or their averages where its output is pooled or resampled.
    features: Tensor
    #: Those rows give a tensor of shape (M / positions, classes, positions).
    classes: int
    positions: int
    #: Shaped as the output: each entry's place in that tensor. None if that is its own place.
    places: Tensor | None

    @classmethod
    def of(cls, value: Value) -> "Followed | str":
        """Follow an output's `value` back to its layer, or say why that cannot be done."""
        value = value.operands[0] if value.step == "log_softmax" else value
        if value.mixes is not None:
            return value.mixes
        steps = []
        while value.inputs is None and (_keeps_places(value) or _moves(value)):
            steps.append(value)
            value = value.operands[0]
        layers = _layers(value)
        summed = len(layers) > 1 and all(one.inputs is not None for one in value.operands)
        if (axis := value.class_axis) is None or not (summed or len(layers) == 1):
            return "its output is not one layer's, or a plain sum of several"
        shape, places = value.tensor.shape, None
        if not all(step.is_view or _keeps_shape(step) for step in steps):
            places = torch.arange(math.prod(shape), device=value.tensor.device).view(shape)
            for step in reversed(steps):
                assert step.linear is not None
                kept = _keeps_places(step)
                places = places.expand(step.tensor.shape) if kept else step.linear(places[None])[0]
        positions = math.prod(shape[len(shape) + axis + 1 :])
        parts = [_features(layer if summed else value, layer, axis) for layer in layers]
        for at in range(1, len(layers)):  # as in a `Head`, the later layers' biases have columns
            parts[at] = F.pad(parts[at], (0, len(layers[at].operands) - 1), value=1.0)
        return cls(torch.cat(parts, 1) if summed else parts[0], shape[axis], positions, places)


def _keeps_places(value: Value) -> bool:
    return value.origin == value.operands[0].origin


def _keeps_shape(value: Value) -> bool:
    return _keeps_places(value) and same(value.tensor.numel(), value.operands[0].tensor.numel())


def _moves(value: Value) -> bool:
    return value.memory == value.operands[0].memory


def _layers(value: Value) -> list[Value]:
    if value.inputs is not None:
        return [value]
    found = {layer.number: layer for operand in value.operands for layer in _layers(operand)}
    return [found[number] for number in sorted(found)]


def _features(value: Value, layer: Value, axis: int) -> Tensor:
    """The `layer`'s inputs, (M, W), averaged over positions as they are on the way to `value`."""
    x, weight = layer.inputs, layer.operands[0].tensor
    assert x is not None and layer.linear is not None
    if layer.class_axis == -1 and value is layer:
        return x.reshape(-1, x.shape[-1])
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    if layer.class_axis == -1:
        tangent = x.movedim(-1, 0)[..., None]
    else:  # a filter for each of a convolution's features
        units = torch.eye(math.prod(weight.shape[1:]), dtype=x.dtype, device=x.device)
        tangent = layer.linear(units.view(-1, 1, *weight.shape[1:]))
    tangent = torch.cat((tangent, torch.ones_like(tangent[:1])))
    tangent = pushed(value, [], None, {layer.number: tangent}).select(axis, 0).flatten(1)
    return (tangent[:-1] / tangent[-1:].masked_fill(tangent[-1:] == 0, 1)).T
