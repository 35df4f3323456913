"""Digests of tensors and of what holds them, by XXH3, at the cost of reading them once.

They depend on shapes, dtypes and values, and not on devices or strides. They guard against
accidents, not tampering. Files hold them, so they are part of the format.
"""

import io
from collections.abc import Iterable, Iterator, Mapping, Set
from enum import Enum
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

#: The bytes that are copied at a time, of a tensor that cannot be read where it lies.
_PIECE = 1 << 21


def digest(values: Iterable[object]) -> str:
    """A hex digest of `values`: tensors of any kind, plain values, and containers of them."""
    total = xxhash.xxh3_128()
    for value in values:
        for part in _parts(value, ()):
            total.update(part)
    return total.hexdigest()


def _parts(value: object, holders: tuple[int, ...]) -> Iterator[Any]:
    """The buffers that stand for `value`. It may refer back to its `holders`, given by id."""
    if isinstance(value, Tensor):
        yield f"{value.dtype} {None if value.is_nested else tuple(value.shape)};".encode()
    if id(value) in holders:
        return
    if (inner := _inner(value)) is not None:
        yield f"{len(inner)} of;".encode()
        for one in inner:
            yield from _parts(one, (*holders, id(value)))
    elif isinstance(value, Tensor):
        yield from entries_of(value.detach())
    elif isinstance(value, bytes | bytearray):
        yield from (f"{len(value)} bytes;".encode(), value)
    else:
        text = repr(value)
        yield f"{type(value).__name__ if ' at 0x' in text else text};".encode()


def _inner(value: Any) -> list[Any] | None:
    """The values that make up `value`, or None if it is a dense tensor or a plain value."""
    if isinstance(value, Tensor):
        return _components(value)
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: digest(item[:1]))
    if isinstance(value, Set):
        return sorted(digest([one]) for one in value)
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, np.ndarray | np.generic):
        entries = value.tolist() if value.dtype.hasobject else value.tobytes()
        return [value.dtype.str, value.shape, entries]
    if isinstance(value, io.BytesIO):
        return [value.getvalue()]
    if isinstance(value, torch.ScriptObject):  # such as a quantised layer's packed weights
        return [value.__getstate__()] if value._has_method("__getstate__") else []  # type: ignore[attr-defined]
    if isinstance(value, torch.device):
        return []
    if hasattr(value, "__dict__") and not isinstance(value, type | Enum | str | int | float):
        return [vars(value)]
    return None


def _components(t: Any) -> list[Any] | None:
    """Return the values that make up the tensor `t`, or None if it is plain and dense."""
    if t.is_meta:
        return []
    if t.is_nested:
        return list(t.unbind())
    if type(t) not in (Tensor, nn.Parameter) and _is_wrapper(t):
        if hasattr(t, "__tensor_flatten__"):
            names, context = t.__tensor_flatten__()
            return [*(getattr(t, name) for name in names), context]
        return [held for held in vars(t).values() if isinstance(held, Tensor)] or None
    if t.is_quantized:
        if t.qscheme() == torch.per_tensor_affine:
            return [t.int_repr(), t.q_scale(), t.q_zero_point()]
        scales = t.q_per_channel_scales(), t.q_per_channel_zero_points(), t.q_per_channel_axis()
        return [t.int_repr(), *scales]
    if t.layout == torch.strided:
        return None
    t = t.detach()
    if t.layout == torch.sparse_coo:
        t = t.coalesce()
        return [t.indices(), t.values()]
    if t.layout in (torch.sparse_csr, torch.sparse_bsr):
        return ["by rows", t.crow_indices(), t.col_indices(), t.values()]
    if t.layout in (torch.sparse_csc, torch.sparse_bsc):
        return ["by columns", t.ccol_indices(), t.row_indices(), t.values()]
    return [t.to_dense()]


def _is_wrapper(t: Tensor) -> bool:
    """Whether `t` is of a subclass that defines its own operations, and may have no memory."""
    return type(t).__torch_dispatch__ is not Tensor.__torch_dispatch__


def entries_of(t: Tensor) -> Iterator[Any]:
    """The bytes of a dense tensor in row-major order, on the host, copied a piece at a time."""
    if (
        type(t) is Tensor
        and t.device.type == "cpu"
        and t.is_contiguous()
        and not (t.is_conj() or t.is_neg())
    ):
        yield t.as_strided((t.numel(),), (1,)).view(torch.uint8).numpy()
    elif type(t) is not Tensor and not _is_wrapper(t):
        yield from entries_of(t.as_subclass(Tensor))
    elif (size := t.numel() * t.dtype.itemsize) <= _PIECE:
        copy = torch.empty(t.shape, dtype=t.dtype, device="cpu")
        copy.copy_(t)
        yield from entries_of(copy)
    else:
        for piece in t.split(max(1, _PIECE * len(t) // size)) if len(t) > 1 else t:
            yield from entries_of(piece)
