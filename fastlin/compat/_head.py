"""The last layer: what the forward pass shows it to be, beside what LinearSampling takes it for."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._data import Inputs
from .._model import Columns, ModelAdapter
from .._planner.discovery import SavedTensorDropped, find_last_layer
from .._runtime.backward import pulled_back
from .._runtime.errors import FastlinError
from .._runtime.precision import rounding
from ._network import call, dtype_of, features_of

#: Examples enough to tell two sets of features apart.
_TRIED = 4


def _children(network: nn.Module) -> list[nn.Module]:
    children = list(network.children())
    return list(children[0].children()) if len(children) == 1 else children


def assumed_weight(network: nn.Module) -> Tensor:
    """The head's weight, as far as the order of the modules tells."""
    first = next((p for child in _children(network)[-1:] for p in child.parameters()), None)
    if first is not None and first.ndim > 1:
        return first
    return max(reversed(list(network.parameters())), key=lambda p: p.ndim > 1)


def assumed_centre(network: nn.Module, rows: int, classes: int) -> Tensor:
    """The `rows` entries before the last `classes` of the flattened parameters, padded with zeros.

    LinearSampling takes them for the head's weight, so its files are centred on them.
    """
    parts: list[Tensor] = []
    missing = rows + classes
    for parameter in reversed(list(network.parameters())):
        if missing:
            parts.insert(0, parameter.detach().flatten()[-missing:])
            missing -= len(parts[0])
    return torch.cat([parts[0].new_zeros(missing), *parts])[:rows]


class Found(NamedTuple):
    #: The names, in the adapter's model, of the last layer's parameters apart from its bias.
    names: list[str]
    #: The shape (C, D) of a weight on the rival features; None if there are no such features.
    rival_shape: tuple[int, int] | None
    #: Whether those features give the last layer's Jacobian.
    agrees: bool


def find(
    adapter: ModelAdapter,
    network: nn.Module,
    inputs: Inputs,
    extractor: Callable[[Any], Tensor] | None,
) -> Found:
    """Compare the last layer with the extractor, or else with the network's children in a chain."""
    if extractor is None and (inputs.examples() or 0) > _TRIED:
        with suppress(FastlinError):  # the network may insist on its batch size
            return find(adapter, network, inputs.part(0, _TRIED), None)
    (x,) = inputs.map(lambda tensor: tensor.to(adapter.device)).args
    features = _chained(network, x) if extractor is None else None
    try:
        columns, output = find_last_layer(adapter, inputs, "plain")
        weights = [p for p in columns.parameters if p.ndim > 1] or columns.parameters
    except FastlinError:
        if extractor is None:
            raise
        weights, output = [], adapter.forward(inputs)
    if extractor is not None:
        features = features_of(extractor, x, dtype_of(network))
    names, classes = Columns.of(adapter.model, weights).names, output.numel() // len(output)
    if features is None or (extractor is None and len(assumed_weight(network)) != classes):
        return Found(names, None, False)
    return Found(names, (classes, features.shape[1]), _agree(output, weights, features))


def _chained(network: nn.Module, x: Any) -> Tensor | None:
    """LinearSampling's features, or None where it fails to get any."""
    children = _children(network)
    if len(children) < 2 or not list(children[-1].parameters()):
        return None
    chain, dtype = nn.Sequential(*children[:-1]), dtype_of(network)
    try:
        return features_of(lambda x: call(chain, x, dtype), x, dtype)
    except Exception:  # modules called in an order that they were not written for
        return None


def _agree(output: Tensor, weights: Sequence[Tensor], features: Tensor) -> bool:
    """Whether the gradient of a random mixture of the outputs is what the features imply."""
    classes = output.numel() // len(output)
    if len(weights) != 1 or len(features) != len(output):
        return False
    if weights[0].numel() != classes * features.shape[1]:
        return False
    generator = torch.Generator().manual_seed(0)
    mixture = torch.randn(output.shape, generator=generator, device="cpu").to(output)
    try:
        (gradient,) = pulled_back([output], weights, [mixture], retain_graph=False)
    except SavedTensorDropped:  # the weight is also used far back in the network
        return False
    if gradient is None:
        return False
    implied = mixture.reshape(-1, classes).T @ features.to(output)
    convolves = weights[0].ndim > 2
    tolerance = max(rounding(t.dtype, t.device, convolves) for t in (features, output)) ** 0.5
    gap = gradient.to_dense().flatten() - implied.flatten()
    return bool(gap.abs().max() <= tolerance * implied.abs().max())
