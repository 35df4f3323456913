"""Refusing a model whose quantised layers would hide a part of its Jacobian from autograd."""

import sys
from contextlib import nullcontext
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .._data import Inputs
from .._model import ModelAdapter, is_quantised, modules_of
from .._runtime import nodes
from .._runtime.errors import FastlinError

_ROUNDINGS = {name + end for name in ("round", "floor", "ceil", "trunc") for end in ("", "_")}
_CASTS = {"to", "type", "char", "byte", "short", "int", "long"}
_SUMS = {"add", "add_", "sub", "sub_", "__rsub__"}
#: A sum cancels if it is below this share of its first operand.
_CANCELLED = 1e-4


def _is_quantised_operator(function: Any) -> bool:
    own = getattr(function, "__name__", "").startswith(("quantize_per", "quantized_"))
    return own or "_ops.quantized" in (getattr(function, "__module__", None) or "")


def _tensors(*trees: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def _is_followed(operands: list[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(t.requires_grad for t in operands)


def _rounds(name: str, args: Any, result: object) -> bool:
    """Whether a call makes whole numbers of values that autograd follows, several to a row."""
    if name not in _ROUNDINGS and name not in _CASTS:
        return False
    if not (args and isinstance(result, Tensor) and _is_followed(_tensors(args[0]))):
        return False
    integer = not (result.is_floating_point() or result.is_complex() or result.dtype == torch.bool)
    return (integer or name in _ROUNDINGS) and result.ndim > 1 and result.numel() > result.size(0)


def _steps(output: Tensor) -> set[nodes.Node]:
    return set(nodes.ancestry(output.grad_fn)) if output.grad_fn else set()


def _drops_gradient(operands: list[Tensor], result: object) -> bool:
    """Whether a call with a quantised weight hides its floating-point operands from autograd."""
    if not (isinstance(result, Tensor) and result.is_floating_point()):
        return False
    steps = _steps(result)
    return any(t.grad_fn and t.grad_fn not in steps for t in operands if not is_quantised(t))


class QuantisationWatch(TorchFunctionMode):
    """Notices whether a pass does anything that may be quantisation. It changes nothing."""

    seen = False

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = call(*args, **kwargs or {})
        if _is_quantised_operator(call):
            self.seen |= _is_followed(_tensors(args, kwargs))
        else:
            self.seen |= _rounds(getattr(call, "__name__", ""), args, result)
        return result


class _Cut(NamedTuple):
    """Where a value lost its gradient, and whether that is surely quantisation."""

    layer: str
    sure: bool


class _Tracer(TorchFunctionMode):
    """Puts a node in autograd's graph wherever a quantised value is floating-point again."""

    def __init__(self, model: nn.Module, weights_too: bool) -> None:
        """With `weights_too`, a call with a quantised weight counts though it passes a gradient."""
        super().__init__()
        self._weights_too = weights_too
        self._names = {id(module): name for name, module in model.named_modules()}
        #: By `id`, and kept alive: the integer values that come of a cut.
        self._codes: dict[int, tuple[Tensor, _Cut]] = {}
        self.cuts: dict[nodes.Node, _Cut] = {}

    def _layer(self) -> str:
        """The name of the innermost module that is running."""
        frame: FrameType | None = sys._getframe()
        while frame is not None and id(frame.f_locals.get("self")) not in self._names:
            frame = frame.f_back
        return self._names[id(frame.f_locals["self"])] if frame else ""

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands, name = _tensors(args, kwargs), getattr(call, "__name__", "")
        followed, result = _is_followed(operands), call(*args, **kwargs or {})
        cut = next((self._codes[id(t)][1] for t in operands if id(t) in self._codes), None)
        sure = _is_quantised_operator(call)
        if followed and not sure and any(map(is_quantised, operands)):
            sure = self._weights_too or _drops_gradient(operands, result)
        if sure and (followed or cut):
            cut = _Cut(self._layer(), True)
        elif cut is None and _rounds(name, args, result):
            cut = _Cut(self._layer(), False)
        if cut is None or not _tensors(result):
            return result
        return tree_map_only(Tensor, lambda t: self._marked(t, cut), result)

    def _marked(self, tensor: Tensor, cut: _Cut) -> Tensor:
        if tensor.is_floating_point():
            if tensor.grad_fn is None:
                tensor = tensor + torch.zeros((), requires_grad=True)
            self.cuts[tensor.grad_fn] = cut
        elif tensor.dtype != torch.bool:
            self._codes[id(tensor)] = tensor, cut
        return tensor


class _Unrounded(TorchFunctionMode):
    """Leaves out every rounding, and collects the nodes of the sums that then cancel."""

    def __init__(self) -> None:
        super().__init__()
        self.cancelled: set[nodes.Node] = set()

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(call, "__name__", "")
        if name in _ROUNDINGS and name.endswith("_") and _rounds(name, args, args[0]):
            return args[0]
        size = _tensors(args)[0].norm() if name in _SUMS and _is_followed(_tensors(args)[:1]) else 0
        result = call(*args, **kwargs or {})
        if size and result.norm() < _CANCELLED * size:
            self.cancelled.add(result.grad_fn)
        return args[0].clone() if _rounds(name, args, result) else result


class _InScripts(TorchDispatchMode):
    """Notices a quantised operator that TorchScript runs on values that autograd follows."""

    seen = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= _is_quantised_operator(op) and _is_followed(_tensors(args, kwargs))
        return op(*args, **kwargs or {})


def _approximates(adapter: ModelAdapter, inputs: Inputs) -> bool:
    """Whether the model's roundings stand for the values that were rounded.

    An index does not, and the model fails without it. Nor does a wrap such as `x - x.round()`,
    which cancels without it. Autograd is right about both.
    """
    try:
        with _Unrounded() as unrounded:
            output = adapter.forward(inputs)
    except FastlinError:
        return False
    return unrounded.cancelled.isdisjoint(_steps(output))


def _scripts(model: nn.Module) -> list[str]:
    """The names of the TorchScript modules that may run a quantised operator."""
    return [
        name
        for name, m in model.named_modules()
        if isinstance(m, torch.jit.ScriptModule)
        and m._c._has_method("forward")
        and "quantiz" in str(m.graph)
    ]


def _is_coded_layer(module: nn.Module) -> bool:
    """Whether autograd follows a module's bias, while its only matrices are integer codes."""
    if (bias := dict(module._parameters.items()).get("bias")) is None or not bias.requires_grad:
        return False
    held = *module._parameters.values(), *module._buffers.values()
    kinds = {t.dtype for t in held if t is not None and t.ndim > 1 and min(t.shape) > 1}
    return bool(kinds) and kinds <= {torch.int8, torch.uint8, torch.int32}


def has_quantised_parts(model: nn.Module) -> bool:
    """Whether the model has one of torch's quantised modules, or a quantised weight."""
    return bool(_scripts(model)) or any(
        ".quantized." in type(module).__module__
        or _is_coded_layer(module)
        or any(is_quantised(p) for p in module._parameters.values() if p is not None)
        for module in modules_of(model)
    )


def refuse_quantised(adapter: ModelAdapter, inputs: Inputs, as_head: bool) -> None:
    """Raise if the parameters that autograd follows reach the output through a quantised layer.

    With `as_head`, those parameters were taken for the last layer. A head with a quantised weight
    would leave only its bias, or an earlier layer, so that is refused too.
    """
    scripts, noise = _scripts(adapter.model), adapter.noise
    tracer = _Tracer(adapter.model, weights_too=as_head)
    with tracer, _InScripts() if scripts else nullcontext() as inside:
        output = adapter.forward(inputs)
    # An output that is itself rounded has no gradient at all, which other checks report.
    reached, last = _steps(output), output.grad_fn
    cuts = [c for node, c in tracer.cuts.items() if node in reached and (c.sure or node != last)]
    del tracer, reached, output, last
    layers = [cut.layer for cut in cuts if cut.sure] or (scripts if inside and inside.seen else [])
    if cuts and not layers and _approximates(adapter, inputs):
        layers = [cut.layer for cut in cuts]
    if as_head and not layers:
        layers = [name for name, m in adapter.model.named_modules() if _is_coded_layer(m)]
    adapter.noise = noise  # which belongs to the caller's pass
    if not layers:
        return
    layer = f"layer {layers[-1]!r}" if layers[-1] else "own forward"
    if as_head:
        raise FastlinError(
            f"The model's {layer} is quantised, and no floating-point layer follows it, so there "
            "is no last layer to vary. Keep the head in floating point, or fit the model before "
            "it is quantised."
        )
    raise FastlinError(
        f"The model's {layer} is quantised, and passes no gradient to the chosen parameters, so "
        "their variance would be too small. Choose only parameters that come after it, keep it "
        "in floating point, or give its rounding a straight-through gradient."
    )
