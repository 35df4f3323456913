"""Sending the model's own large matrix products to the faster of torch's libraries.

The swap is made beneath autograd, so the graph is the one that the model would have built anyway.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from .. import _kernels as kernels
from .parts import TABLES, parameters_of

#: The inputs do not show how many rows a product will have, so at least this many are assumed.
_TYPICAL_ROWS = 64
_CALLERS = {
    *(F.linear, F.multi_head_attention_forward, torch.addmm, torch.mm, torch.matmul),
    *(Tensor.mm, Tensor.matmul, Tensor.__matmul__),
}


def largest_matrix(model: nn.Module) -> Tensor | None:
    layers = (m for m in model.modules() if not isinstance(m, (*TABLES, nn.RNNBase)))
    return max((p for p in parameters_of(layers) if p.ndim == 2), key=Tensor.numel, default=None)


def worth_swapping(matrix: Tensor | None, examples: int) -> bool:
    """Whether the gain on a model's largest matrix is likely to repay following its calls."""
    rows = max(examples, _TYPICAL_ROWS)
    return matrix is not None and kernels.takes_onednn(matrix, rows, *matrix.shape)


def _is_plain(tensor: Tensor) -> bool:
    dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return dense and tensor.dtype == torch.float32 and tensor.is_cpu and not tensor.is_nested


class _Swap(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled while fastlin runs a model, and importing Dynamo is slow."""
        return False

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        products = torch.ops.aten.mm.default, torch.ops.aten.addmm.default
        if function in products and not kwargs and all(map(_is_plain, args)):
            *added, a, b = args
            fits = a.ndim == b.ndim == 2 and a.shape[1] == len(b)
            if fits and all(bias.shape == b.shape[1:] for bias in added):
                if kernels.takes_onednn(a, len(a), *b.shape):
                    return kernels.matmul(a, b, *added)
        return function(*args, **(kwargs or {}))


class FastProducts(TorchFunctionMode):
    """Applies `_Swap` to the calls that may come to a product. It would slow the others."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        plain = function in _CALLERS and all(kind is Tensor for kind in types)
        if plain and function is F.linear and len(args) > 1 and args[1].ndim == 2:
            columns, inner = args[1].shape  # most of a model's layers may be too small to gain
            plain = kernels.takes_onednn(args[1], args[0].numel() // max(1, inner), inner, columns)
        if not plain or _get_current_dispatch_mode() is not None:  # it expects the usual operations
            return function(*args, **(kwargs or {}))
        with _Swap():
            return function(*args, **(kwargs or {}))
