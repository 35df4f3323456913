"""Tensors that depend on a last layer's parameters, and how a change in those reaches them.

A tangent has a leading axis of Q directions, and otherwise broadcasts to its tensor. Everything
here is plain tensor operations, with no branch on a value or on the size of a batch.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime.lengths import same
from .slopes import Call, widened

#: From the tangents of a step's operands to that of its result.
Map = Callable[..., Tensor]


class Value:
    """A tensor, as `linear` of the tangents of `operands`. One without operands is a parameter."""

    def __init__(self, tensor: Tensor, operands: "list[Value]", linear: Map | None = None) -> None:
        self.tensor, self.operands, self.linear = tensor, operands, linear
        #: Indices in the trace: of this value, of the value whose entries it depends on one for
        #: one, and that of the value whose memory it may share.
        self.number = self.origin = self.memory = -1
        #: The name of the function that made it.
        self.step = ""
        #: For a parameter, its place among the chosen ones.
        self.parameter: int | None = None
        #: For a layer's result: the layer's input, and whether it is `F.linear` of parameters.
        self.inputs: Tensor | None = None
        self.is_plain_linear = False
        #: Whether the value is a parameter or its transpose.
        self.is_weight = False
        #: Whether the value has its operand's entries, in the same row-major order.
        self.is_view = False
        #: The axis of the layer's classes, counted from the end, while that is known; and their
        #: number.
        self.class_axis: int | None = None
        self.classes = 0
        #: Whether a layer, a sum over positions, or a function that is not linear leads to it.
        self.has_layer = self.pools = self.is_curved = False
        #: Why it has no tangent; and why it has none that serves all the classes at once.
        self.obstacle: str | None = None
        self.mixes: str | None = None
        for operand in operands:
            for name in ("classes", "has_layer", "pools", "is_curved", "obstacle", "mixes"):
                setattr(self, name, getattr(self, name) or getattr(operand, name))


def pushed(
    value: Value,
    seeds: list[Tensor | None],
    at_layer: Callable[[Value, Tensor], Tensor] | None = None,
    done: dict[int, Tensor] | None = None,
) -> Tensor:
    """The tangent of `value`, from each parameter's. `at_layer` may replace that of a layer."""
    done = {} if done is None else done
    if value.parameter is not None:
        seed = seeds[value.parameter]
        assert seed is not None
        return seed
    if value.number not in done:
        assert value.linear is not None
        tangent = value.linear(*[pushed(one, seeds, at_layer, done) for one in value.operands])
        if at_layer is not None and value.inputs is not None:
            tangent = at_layer(value, tangent)
        done[value.number] = tangent
    return done[value.number]


def _lifted(tangent: Tensor, ndim: int) -> Tensor:
    for _ in range(ndim + 1 - tangent.ndim):
        tangent = tangent.unsqueeze(1)
    return tangent


def _full(tangent: Tensor, shape: torch.Size, but: int | None = None) -> Tensor:
    """`tangent` broadcast to a tensor of `shape`, except along the axis `but`, from the end."""
    sizes = [-1, *shape]
    if but is not None:
        sizes[but] = -1
    return tangent.expand(sizes)


def _from_end(axis: int, ndim: int) -> int:
    return axis if axis < 0 else axis - ndim


def _lines_up(operand: Value, value: Value) -> bool:
    """Whether each class of `value` reads the same class of `operand`, as in a sum of two heads."""
    axis = value.class_axis
    if axis is None or operand.class_axis != axis:
        return False
    return same(operand.tensor.shape[axis], value.tensor.shape[axis])


def entrywise(result: Tensor, operands: list[Value], slopes: list[Any]) -> Value:
    def linear(*tangents: Tensor) -> Tensor:
        lifted = zip([_lifted(t, result.ndim) for t in tangents], slopes, strict=True)
        terms = [t if not isinstance(s, Tensor) and s == 1 else t * s for t, s in lifted]
        return sum(terms[1:], terms[0])

    value, first = Value(result, operands, linear), operands[0]
    value.origin, axis = first.origin, first.class_axis
    if axis is not None and same(first.tensor.shape[axis], result.shape[axis]):
        value.class_axis = axis
    if any(one.origin != first.origin for one in operands):
        value.origin, value.pools = -1, True
        if not all(_lines_up(one, value) for one in operands):
            value.mixes = "it combines different outputs of the layer"
    return value


def reshaped(result: Tensor, source: Value) -> Value:
    before, after, axis = source.tensor.shape, result.shape, source.class_axis
    if len(before) == len(after) and all(same(a, b) for a, b in zip(before, after, strict=True)):
        value = entrywise(result, [source], [1.0])
    else:
        channels = axis == 1 - len(before) and len(after) > 1
        channels = channels and same(before[0], after[0]) and same(before[1], after[1])

        def linear(tangent: Tensor) -> Tensor:
            sizes = [tangent.shape[0], *after]
            if channels:
                sizes[2] = tangent.shape[2]
            return _full(tangent, before, axis if channels else None).reshape(sizes)

        value = Value(result, [source], linear)
        value.class_axis = 1 - len(after) if channels else None
    value.memory, value.is_view = source.memory, True
    return value


def moved(result: Tensor, source: Value, move: Callable[[Tensor], Tensor]) -> Value:
    """Follow a `move` that only picks and rearranges entries, by applying it to their indices."""
    shape = source.tensor.shape

    def linear(tangent: Tensor) -> Tensor:
        places = move(torch.arange(math.prod(shape), device=tangent.device).view(shape))
        flat = _full(tangent, shape).reshape(tangent.shape[0], -1)
        return flat.index_select(1, places.reshape(-1)).view(tangent.shape[0], *places.shape)

    value = Value(result, [source], linear)
    value.memory = source.memory
    return value


def transposed(result: Tensor, source: Value) -> Value:
    """Of a matrix that `is_weight`."""
    value = Value(result, [source], lambda tangent: tangent.transpose(1, 2))
    value.is_weight, value.memory = True, source.memory
    return value


def joined(call: Call, found: list[Value | None]) -> Value:
    """Follow `cat` or `stack` of the values in `found`."""
    axis = _from_end(call.get(1, "dim", call.kwargs.get("axis", 0)), call.result.ndim)
    shapes = [part.shape for part in call.args[0]]

    def linear(*tangents: Tensor) -> Tensor:
        rest, like = list(tangents), tangents[0]
        parts = [
            like.new_zeros(like.shape[0], *shape) if one is None else _full(rest.pop(0), shape)
            for shape, one in zip(shapes, found, strict=True)
        ]
        return torch.stack(parts, axis) if call.name == "stack" else torch.cat(parts, axis)

    return Value(call.result, [one for one in found if one is not None], linear)


def _pooled(value: Value, source: Value, axes: list[int], keeps_axes: bool) -> Value:
    """`value`, which sums over `axes` of `source`, from the end."""
    value.pools, axis = True, source.class_axis
    if axis is None or axis in axes:
        value.mixes = "it may sum over the layer's classes"
    else:
        value.class_axis = axis if keeps_axes else axis + len([a for a in axes if a > axis])
    return value


def reduced(call: Call, source: Value) -> Value:
    """Follow `sum` or `mean`."""
    shape, given = source.tensor.shape, call.get(1, "dim", call.kwargs.get("axis"))
    given = [given] if isinstance(given, int) else given or list(range(len(shape)))
    axes = [_from_end(axis, len(shape)) for axis in given]
    keeps = call.result.ndim == len(shape)

    def linear(tangent: Tensor) -> Tensor:
        tangent = _full(tangent, shape, None if source.class_axis in axes else source.class_axis)
        return tangent.mean(axes, keeps) if call.name == "mean" else tangent.sum(axes, keeps)

    return _pooled(Value(call.result, [source], linear), source, axes, keeps)


def resampled(call: Call, source: Value) -> Value:
    """Follow a linear function of each image, whose positions are all the axes after the second."""
    shape, over = source.tensor.shape, list(range(2 - call.result.ndim, 0))

    def linear(tangent: Tensor) -> Tensor:
        tangent = _full(tangent, shape, None if source.class_axis in over else source.class_axis)
        images = call.on(tangent.flatten(0, 1))
        return images.view(*tangent.shape[:2], *images.shape[1:])

    return _pooled(Value(call.result, [source], linear), source, over, True)


def normalised(call: Call, source: Value) -> Value | None:
    """Follow `softmax`, `log_softmax`, `normalize` or `layer_norm`. None for an odd variant."""
    name, x, y = call.name, widened(source.tensor).clone(), widened(call.result).clone()
    axis = call.get(2, "dim", 1) if name == "normalize" else call.get(1, "dim")
    if name == "layer_norm":
        axes = list(range(-len(call.get(1, "normalized_shape")), 0))
    elif isinstance(axis, int) and (name != "normalize" or call.get(1, "p", 2) == 2):
        axes = [_from_end(axis, x.ndim)]
    else:
        return None

    def linear(tangent: Tensor) -> Tensor:
        t = _full(tangent, x.shape)
        if name == "softmax":
            return y * (t - (y * t).sum(axes, True))
        if name == "log_softmax":
            return t - (y.exp() * t).sum(axes, True)
        if name == "normalize":
            length, least = x.square().sum(axes, True).sqrt(), call.get(3, "eps", 1e-12)
            return (t - y * (y * t).sum(axes, True) * (length >= least)) / length.clamp_min(least)
        centred, weight = x - x.mean(axes, True), call.get(2, "weight")
        scale = (centred.square().mean(axes, True) + call.get(4, "eps", 1e-5)).rsqrt()
        unit = centred * scale
        t = (t - t.mean(axes, True) - unit * (unit * t).mean(axes, True)) * scale
        return t if weight is None else t * weight

    value = Value(call.result, [source], linear)
    value.is_curved, value.mixes = True, f"{name} mixes the layer's classes"
    return value


def _layer(
    result: Tensor, x: Tensor, weight: Value, bias: Value | None, product: Map, axis: int
) -> Value:
    def linear(on_weight: Tensor, on_bias: Tensor | None = None) -> Tensor:
        tangent = product(x.to(on_weight.dtype), on_weight)
        if on_bias is None:
            return tangent
        return tangent + _lifted(on_bias.reshape(*on_bias.shape, *[1] * (-1 - axis)), result.ndim)

    value = Value(result, [weight] if bias is None else [weight, bias], linear)
    value.inputs, value.has_layer = x, True
    value.class_axis, value.classes = axis, result.shape[axis]
    if not (weight.is_weight and (bias is None or bias.is_weight)):
        value.mixes = "the layer's weight is computed from its parameters"
    return value


def linear_layer(call: Call, x: Tensor, weight: Value, bias: Value | None) -> Value:
    """Follow `x` times a matrix, which has a row for each class in `F.linear`, else a column."""
    by_rows = call.name == "linear"

    def product(x: Tensor, tangent: Tensor) -> Tensor:
        rows = tangent if by_rows else tangent.transpose(1, 2)
        flat = F.linear(x, rows.flatten(0, 1))
        return flat.view(*x.shape[:-1], rows.shape[0], rows.shape[1]).movedim(-2, 0)

    value = _layer(call.result, x, weight, bias, product, -1)
    value.is_plain_linear = by_rows and weight.parameter is not None and value.mixes is None
    return value


def convolution(call: Call, weight: Value, bias: Value | None) -> Value:
    """The directions join the output's channels, as the faster index, which keeps any groups."""
    rest, transposes = call.args[3:], "transpose" in call.name
    settings = {name: given for name, given in call.kwargs.items() if name != "bias"}

    def product(x: Tensor, tangent: Tensor) -> Tensor:
        axis = 1 if transposes else 0
        filters = tangent.movedim(0, axis + 1).flatten(axis, axis + 1)
        flat: Tensor = call.function(x, filters, None, *rest, **settings)
        channels = flat.shape[1] // tangent.shape[0]
        return flat.view(flat.shape[0], channels, tangent.shape[0], *flat.shape[2:]).movedim(2, 0)

    value = _layer(call.result, call.args[0], weight, bias, product, 1 - call.result.ndim)
    if transposes or call.get(6, "groups", 1) != 1:
        value.mixes = "the layer's classes have different inputs"
    return value
