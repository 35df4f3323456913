"""Following a forward pass from its last layer to its output, in a way that torch can compile."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import tangents
from .slopes import ALIASES, BINARY, UNARY, Call, widened
from .tangents import Value

NOT_LAST_LAYER = "the chosen parameters are not a last layer's"

#: Functions that keep every entry in its place in row-major order. The model is in eval mode.
_RESHAPES = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "ravel"),
    *("view_as", "reshape_as", "contiguous", "clone", "to", "type", "type_as", "cpu", "cuda"),
    *("float", "double", "half", "bfloat16", "dropout", "dropout1d", "dropout2d", "dropout3d"),
}
_TRANSPOSES = {"t", "T", "numpy_T", "mT"}
_MOVES = _TRANSPOSES | {
    *("getitem", "select", "narrow", "index_select", "gather", "flip", "roll", "pixel_shuffle"),
    *("transpose", "swapaxes", "permute", "movedim", "moveaxis", "expand", "expand_as", "repeat"),
    *("split", "split_with_sizes", "tensor_split", "chunk", "unbind"),
}
#: Functions that read only the shape, the dtype or the device of any tensor but their first.
_LIKE = {"view_as", "reshape_as", "expand_as", "to", "type_as"}
#: Functions whose result autograd takes for a constant.
_CONSTANTS = {
    *("detach", "data", "sign", "round", "floor", "ceil", "requires_grad"),
    *("zeros_like", "ones_like", "full_like", "empty_like"),
    *("new_zeros", "new_ones", "new_full", "new_empty", "new_tensor"),
}
_WRITES = {"setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ipow"}
_POOLS = {f"{kind}avg_pool{n}d": n for kind in ("", "adaptive_") for n in (1, 2, 3)}
_CONVOLUTIONS = {f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)}
_LAYERS = _CONVOLUTIONS | {"linear", "matmul", "mm", "addmm"}
_NORMALISATIONS = {"softmax", "log_softmax", "normalize", "layer_norm"}


class HeadTrace(TorchFunctionMode):
    """Gives a `Value` to each tensor of a pass that depends on the chosen parameters.

    It never changes the pass. What it cannot follow gets an `obstacle`, which matters only if the
    output depends on it.
    """

    def __init__(self, parameters: list[tuple[int, Tensor]], fixed_lookups: bool) -> None:
        """Each parameter comes with its place among the chosen. An embedding that is tied to one
        counts as a constant if there are `fixed_lookups`.
        """
        super().__init__()
        self._values: list[Value] = []
        self._fixed_lookups, self._had_grad = fixed_lookups, torch.is_grad_enabled()
        #: The functions that were followed, which tell one path through the model from another.
        self.path: list[str] = []
        #: Why no value can be trusted, if so.
        self.obstacle: str | None = None
        for place, parameter in parameters:
            value = Value(parameter, [])
            value.parameter, value.is_weight = place, True
            self._add(value)

    def find(self, tensor: object) -> Value | None:
        for value in self._values:
            if value.tensor is tensor:
                return value
        return None

    def _add(self, value: Value) -> None:
        value.number = len(self._values)
        value.origin = value.number if value.origin < 0 else value.origin
        value.memory = value.number if value.memory < 0 else value.memory
        self._values.insert(0, value)  # it hides any that an edit in place has outdated

    def _block(self, tensor: Tensor, reason: str) -> None:
        value = Value(tensor, [])
        value.obstacle = reason
        self._add(value)

    def _among(self, given: Any) -> list[Value]:
        found = []
        for one in given:
            if isinstance(one, (tuple, list)):
                found += self._among(one)
            elif isinstance(one, Tensor) and (value := self.find(one)) is not None:
                found.append(value)
        return found

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not (followed := self._among((*args, *kwargs.values()) if kwargs else args)):
            return function(*args, **kwargs)
        full = f"{(function.__self__ if function.__name__ == '__get__' else function).__name__}"
        name = full.strip("_")
        writes = name in _WRITES or (full.endswith("_") and not full.endswith("__"))
        name, first = ALIASES.get(name, name), self.find(args[0]) if args else None
        if name in _CONSTANTS or (name in _LIKE and first is None):
            return function(*args, **kwargs)
        if name == "embedding" and self._fixed_lookups:
            return function(*args, **kwargs)
        before = args
        if name in UNARY or name in BINARY:  # a slope must outlast an edit in place
            before = tuple([widened(a).clone() if isinstance(a, Tensor) else a for a in args[:2]])
            before += tuple(args[2:])
        result = function(*args, **kwargs)
        writes = writes or (name in UNARY and len(args) > 0 and result is args[0])
        parts = [result] if isinstance(result, Tensor) else result
        parts = [args[0]] if writes and args else parts if isinstance(parts, (tuple, list)) else []
        if kwargs.get("out") is not None or (writes and first is None):
            self.obstacle = f"it writes the last layer's output into another tensor, with {full}"
        elif writes and first is not None:
            reason = f"it edits a view of the last layer's output, with {full}"
            for other in [v for v in self._values if v.memory == first.memory]:
                self._block(other.tensor, reason)
        for place, part in enumerate(parts):
            if isinstance(part, Tensor) and (part.is_floating_point() or part.is_complex()):
                self.path.append(name)
                call = Call(name, function, before, kwargs, part, None if part is result else place)
                self._follow(call, args, first, followed, writes)
        return result

    def _follow(
        self, call: Call, args: Any, first: Value | None, followed: list[Value], writes: bool
    ) -> None:
        """Add the value of `call.result`. `first` is that of `args[0]`, before the call wrote."""
        name, result = call.name, call.result
        value, reason = None, f"there is no rule for {name}, which acts on the last layer"
        if self._had_grad and not torch.is_grad_enabled():
            reason = (
                "it works on the last layer's output with gradients off, or in a custom function"
            )
        elif result.is_complex() or result.layout != torch.strided or result.is_nested:
            reason = "the last layer is complex, sparse or nested"
        elif name in _LAYERS:
            value = self._layer(call, followed)
            reason = NOT_LAST_LAYER if any(one.has_layer for one in followed) else reason
        elif name in BINARY:
            value = _binary(call, [first if one is args[0] else self.find(one) for one in args])
        elif name in ("cat", "concat", "concatenate", "stack") and args:
            value = tangents.joined(call, [self.find(one) for one in args[0]])
        elif (
            first is not None
            and (len(followed) == 1 or name in _LIKE)
            and (name in UNARY or not writes)
        ):
            value = _of_one(call, first)
        elif name == "embedding" or any(one.is_weight for one in followed):
            reason = NOT_LAST_LAYER
        if value is None:
            earlier = [one.obstacle for one in followed if one.obstacle is not None]
            self._block(result, reason if reason == NOT_LAST_LAYER or not earlier else earlier[0])
            return
        if writes and first is not None:
            value.memory = first.memory
        value.step = name
        self._add(value)

    def _layer(self, call: Call, followed: list[Value]) -> Value | None:
        name = call.name
        if len(call.args) < 2 + (name == "addmm") or (name == "addmm" and call.kwargs):
            return None
        x, matrix, added = call.args[0], call.args[1], call.get(2, "bias")
        if name == "addmm":
            added, x, matrix = call.args
        weight, bias = self.find(matrix), self.find(added)
        if weight is None or len(followed) > 1 + (bias is not None) or x.layout != torch.strided:
            return None
        if weight.has_layer or (bias is not None and (bias.has_layer or bias.tensor.ndim != 1)):
            return None
        if name in _CONVOLUTIONS:
            return tangents.convolution(call, weight, bias) if x.ndim == matrix.ndim else None
        return tangents.linear_layer(call, x, weight, bias) if matrix.ndim == 2 else None


def _binary(call: Call, found: list[Value | None]) -> Value | None:
    if len(call.args) != 2 or call.kwargs.get("rounding_mode") is not None:
        return None
    name, alpha = call.name, call.kwargs.get("alpha", 1.0)
    dtype = torch.promote_types(call.result.dtype, torch.float32)
    a, b = [one.to(dtype) if isinstance(one, Tensor) else one for one in call.args]
    slopes = [BINARY[name](at == 1, a, b, alpha) for at in (0, 1) if found[at] is not None]
    if any(slope is None for slope in slopes):
        return None
    value = tangents.entrywise(call.result, [one for one in found if one is not None], slopes)
    straight = name in ("add", "sub", "rsub") or (name in ("mul", "div") and found[1] is None)
    value.is_curved = value.is_curved or not (straight or (name == "mul" and found[0] is None))
    return value


def _of_one(call: Call, source: Value) -> Value | None:
    """The value of a function of one tensor that is followed, its first argument."""
    name, result = call.name, call.result
    if name in _RESHAPES:
        return tangents.reshaped(result, source)
    if name in _TRANSPOSES and source.is_weight and result.ndim == 2:
        return tangents.transposed(result, source)
    if name in _MOVES:

        def move(places: Tensor) -> Tensor:
            if name in ("T", "numpy_T"):
                return places.permute(list(range(places.ndim))[::-1])
            return places.mT if name == "mT" else call.on(places)

        return tangents.moved(result, source, move)
    if name in UNARY:
        if (slope := UNARY[name](call.args[0], widened(result).clone(), call)) is None:
            return None
        value = tangents.entrywise(result, [source], [slope])
        value.is_curved = True
        return value
    if name in ("sum", "mean") and result.ndim:
        return tangents.reduced(call, source)
    if name == "interpolate" or _POOLS.get(name) == result.ndim - 2:
        return tangents.resampled(call, source)
    return tangents.normalised(call, source) if name in _NORMALISATIONS else None
