"""The user's network as a module of one argument, called as LinearSampling calls it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._data import Inputs
from .._model import modules_of
from .._model.parts import parameters_of
from .._runtime.errors import REFUSALS
from ._errors import InvalidValue


def dtype_of(network: nn.Module) -> torch.dtype:
    floats = filter(Tensor.is_floating_point, parameters_of(modules_of(network)))
    return max(floats, key=Tensor.numel).dtype


def call(function: Callable[..., Any], x: Any, dtype: torch.dtype) -> Any:
    """`x` as the one argument, in `dtype` if it is a tensor.

    If the function refuses that, integers stay integers, a mapping gives keywords, and a tuple
    gives several arguments.
    """
    args: tuple[Any, ...]
    if isinstance(x, Mapping):
        way, args, kwargs = "as keywords", (), dict(x)
    elif type(x) in (tuple, list):
        way, args, kwargs = "as several arguments", tuple(x), {}
    elif isinstance(x, Tensor) and not x.is_floating_point():
        way, args, kwargs = f"in {x.dtype}", (x,), {}
    else:
        return function(x.to(dtype) if isinstance(x, Tensor) else x)
    refusals = []
    for given, named in (((x.to(dtype) if isinstance(x, Tensor) else x,), {}), (args, kwargs)):
        try:
            return function(*given, **named)
        except torch.OutOfMemoryError:
            raise
        except REFUSALS as error:
            refusals.append(repr(error))
    raise InvalidValue(
        f"The network failed on x ({refusals[0]}), and also on x {way} ({refusals[1]}). Check that "
        "the inputs have the shapes and types that it was trained on."
    )


def features_of(extractor: Callable[[Any], Tensor], x: Any, dtype: torch.dtype) -> Tensor:
    """(n, D). The extractor works on a copy of `x`, to which it may write."""
    with torch.no_grad():
        (own,) = Inputs((x,), {}).map(Tensor.clone).args
        features = call(extractor, own, dtype)
    if not isinstance(features, Tensor) or not features.ndim:
        raise InvalidValue(
            f"feature_extractor returned a {type(features).__name__}. It must return a tensor of "
            "shape (n, num_features)."
        )
    return features.reshape(len(features), -1)


class Called(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.training = False
        self.network = network

    def forward(self, x: Any) -> Any:
        if isinstance(x, Tensor) and x.is_floating_point():  # the adapter has already cast it
            return self.network(x)
        return call(self.network, x, dtype_of(self.network))


class Extracted(Called):
    """The network's output, whose derivative in `weight` (C, D) is the extractor's features."""

    def __init__(
        self, network: nn.Module, extractor: Callable[[Any], Tensor], shape: tuple[int, int]
    ) -> None:
        super().__init__(network)
        dtype = dtype_of(network)
        device = next(network.parameters()).device
        self.weight = nn.Parameter(torch.zeros(shape, dtype=dtype, device=device))
        # In a closure, the extractor stays the user's own if this module is copied.
        self.features = lambda x: features_of(extractor, x, dtype)

    def forward(self, x: Any) -> Tensor:
        features = self.features(x).to(self.weight.dtype)
        with torch.no_grad():
            result = super().forward(x)
        if isinstance(result, Mapping):
            result = result["logits"]
        output: Tensor = getattr(result, "logits", result)
        return output.reshape(len(features), -1) + nn.functional.linear(features, self.weight)
