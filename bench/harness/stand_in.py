"""A GPU's side of a step, on a machine without one: its branches, its plans and its wrappers.

The Triton and CUDA back ends' own Python runs, and only their launches are left out, so no value
that comes of it means anything.
"""

import contextlib
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastlin import _kernels
from fastlin._kernels import cuda, dispatch, triton
from fastlin._planner import linearizer

aten = torch.ops.aten
#: Operators that only allocate or relabel memory, though torch does not mark them as views.
_NO_LAUNCH = {
    *(aten.empty, aten.empty_like, aten.empty_permuted, aten.empty_strided, aten.new_empty),
    *(aten.new_empty_strided, aten._unsafe_view, aten.unsafe_split, aten._efficientzerotensor),
}


class Launches(TorchDispatchMode):
    """Counts the operators that would run on the device, which `meta` stands for, by name.

    Each counts once, however many kernels it is made of. A value that is read comes out as false.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.overloadpacket in (aten._local_scalar_dense, aten.equal) and args[0].is_meta:
            return op.overloadpacket is aten.equal
        result = op(*args, **(kwargs or {}))
        made = [t for t in tree_leaves(result) if isinstance(t, Tensor) and t.is_meta]
        free = op.is_view or op.overloadpacket in _NO_LAUNCH or torch.Tag.inplace_view in op.tags
        if not free and not all(t._is_zerotensor() for t in made):  # type: ignore[attr-defined]
            self.counts[op.overloadpacket.__name__] += 1
        return result


def _wrapper(name: str, *_: object) -> tuple[str, Callable[..., Any]] | None:
    found = [(label, getattr(m, name, None)) for label, m in (("CUDA", cuda), ("Triton", triton))]
    return next(((label, wrapper) for label, wrapper in found if wrapper), None)


@contextlib.contextmanager
def gpu_back_ends(launches: Launches | None = None) -> Iterator[None]:
    """The GPU's kernels are chosen, and are counted in `launches` in place of running."""

    def launch(kernel: object, *_: object, **__: object) -> None:
        if launches is not None:
            launches.counts[kernel if isinstance(kernel, str) else kernel.__name__] += 1  # type: ignore[attr-defined]

    wrappers = {name: _wrapper(name) for name in dispatch.KERNELS}
    modules = [m for name, m in sys.modules.items() if name.startswith("fastlin._triton.")]
    replacements: list[tuple[object, str, object]] = [
        (dispatch, "choose", lambda name, *_: wrappers[name]),
        (_kernels, "is_compiled", lambda name, *_: wrappers[name] is not None),
        (cuda, "_launch", launch),
        (cuda, "_on_card", lambda _: True),
        (cuda, "_extension", mock.MagicMock()),
        *[(module, "launch", launch) for module in modules if callable(vars(module).get("launch"))],
        (linearizer, "disagreement", lambda *_: None),
        (linearizer, "sketch_disagreement", lambda *_: None),
        (linearizer, "is_finite", lambda _: True),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, value in replacements:
            stack.enter_context(mock.patch.object(owner, name, value))
        yield


@contextlib.contextmanager
def accelerator_branches() -> Iterator[None]:
    """No tensor says that it is on the CPU, so code takes the way that it would on a device."""
    Tensor.is_cpu = property(lambda _: False)  # type: ignore[assignment]
    try:
        yield
    finally:
        del Tensor.is_cpu


def efficient_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """The fused attention that CUDA picks in float32. On `meta`, torch would write it out."""
    bias = attn_mask
    if bias is not None:
        bias = torch.where(bias, 0.0, -math.inf).to(q.dtype) if bias.dtype == torch.bool else bias
        bias = bias.expand(*q.shape[:3], k.shape[2])
    fused = aten._scaled_dot_product_efficient_attention
    output: Tensor = fused(q, k, v, bias, True, dropout_p, is_causal, scale=scale)[0]
    return output
