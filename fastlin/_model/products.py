"""Sending the model's own large matrix products, tanh and max pooling to faster kernels.

The swap is made beneath autograd, so the graph is the one that the model would have built anyway.
"""

from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from .. import _kernels as kernels
from .._data import Inputs
from .parts import TABLES, parameters_of

#: The inputs do not show how many rows a product will have, so at least this many are assumed.
_TYPICAL_ROWS = 64
#: The entries from which a tanh or a pooling repays its swap, and the inputs' that promise as many.
_LEAST_ENTRIES, _LEAST_INPUTS = 1 << 15, 1 << 13
_PRODUCTS = frozenset(
    (F.linear, F.multi_head_attention_forward, torch.addmm, torch.mm, torch.matmul)
) | {Tensor.mm, Tensor.matmul, Tensor.__matmul__}
#: What those come to, beneath autograd.
ATEN_PRODUCTS = torch.ops.aten.mm.default, torch.ops.aten.addmm.default
#: torch takes its tanh from the library of its products, so where one is slow the other is.
_TANH = frozenset((torch.tanh, Tensor.tanh))
#: Their kernel gives torch's own results, bit for bit.
_POOLS = frozenset((F.max_pool1d, F.max_pool2d, torch.max_pool1d, torch.max_pool2d))


class Swappable(NamedTuple):
    """What a model has that a swap could speed up: its largest matrix, and any max pooling."""

    matrix: Tensor | None
    pools: bool

    @classmethod
    def of(cls, modules: Sequence[nn.Module]) -> "Swappable":
        layers = (m for m in modules if not isinstance(m, (*TABLES, nn.RNNBase)))
        matrices = (p for p in parameters_of(layers) if p.ndim == 2)
        pools = any(isinstance(m, nn.MaxPool1d | nn.MaxPool2d) for m in modules)
        return cls(max(matrices, key=Tensor.numel, default=None), pools)

    def swaps(self, inputs: Inputs) -> "FastProducts | None":
        """The mode for a pass on `inputs`, if its gain is likely to repay following the calls."""
        rows, entries = max(inputs.examples() or 0, _TYPICAL_ROWS), 0
        for tensor in inputs.tensors():
            if tensor.is_floating_point():
                entries += tensor.numel() * tensor.is_cpu
            elif tensor.ndim == 2:  # tokens, each of which is a row
                rows = max(rows, tensor.numel())
        if self.matrix is not None and kernels.takes_onednn(self.matrix, rows, *self.matrix.shape):
            return FastProducts()
        return FastProducts(_POOLS) if self.pools and entries >= _LEAST_INPUTS else None


def _is_plain(tensor: Tensor) -> bool:
    dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return dense and tensor.dtype == torch.float32 and tensor.is_cpu and not tensor.is_nested


def _pooled(
    x: Tensor, size: list[int], stride: Sequence[int] = (), padding: Sequence[int] = (0,)
) -> tuple[Tensor, Tensor]:
    """Takes aten's arguments, in which one number may stand for both axes."""
    return kernels.max_pool(x, *((of[0], of[-1]) for of in (size, stride or size, padding)))


class BeneathAutograd(TorchDispatchMode):
    """The base of the modes that replace some of a model's operations."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled while fastlin runs a model, and importing Dynamo is slow."""
        return False


class _Swap(BeneathAutograd):
    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in ATEN_PRODUCTS and not kwargs and all(map(_is_plain, args)):
            *added, a, b = args
            fits = a.ndim == b.ndim == 2 and a.shape[1] == len(b)
            if fits and all(bias.shape == b.shape[1:] for bias in added):
                if kernels.takes_onednn(a, len(a), *b.shape):
                    return kernels.matmul(a, b, *added)
        elif function is torch.ops.aten.tanh.default and _is_plain(args[0]):
            return kernels.tanh(args[0])
        elif function is torch.ops.aten.max_pool2d_with_indices.default and not kwargs:
            # Further arguments are a dilation or `ceil_mode`.
            usual = len(args) <= 4 and all(len(of) <= 2 for of in args[1:]) and all(args[1::2])
            if usual and _is_plain(args[0]) and args[0].ndim == 4:
                return _pooled(*args)
        return function(*args, **(kwargs or {}))


class FastProducts(TorchFunctionMode):
    """Applies `_Swap` to the `callers`, which may come to its operations. It would slow others."""

    def __init__(self, callers: Container[object] = _PRODUCTS | _TANH | _POOLS) -> None:
        super().__init__()
        self._callers = callers

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        plain = function in self._callers and all(kind is Tensor for kind in types)
        if plain and function is F.linear and len(args) > 1 and args[1].ndim == 2:
            columns, inner = args[1].shape  # most of a model's layers may be too small to gain
            plain = kernels.takes_onednn(args[1], args[0].numel() // max(1, inner), inner, columns)
        elif plain and function not in _PRODUCTS:
            plain = bool(args) and args[0].is_cpu and args[0].numel() >= _LEAST_ENTRIES
        if not plain or _get_current_dispatch_mode() is not None:  # it expects the usual operations
            return function(*args, **(kwargs or {}))
        with _Swap():
            return function(*args, **(kwargs or {}))
