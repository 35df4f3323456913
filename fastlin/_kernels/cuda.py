"""The back end for the CUDA extension: the streamed sweep's kernels, from `csrc/cuda`.

The extension trusts its arguments, so every shape, dtype and device is checked here. Results are
dense, and their axes lie in memory in the order of the tangent's, an order being a list of axes
from the outermost. Row kernels (layer norm, softmax and embedding) return contiguous results.
"""

# The type of NotImplemented is a subclass of Any.
# mypy: warn-return-any=False

import functools
import importlib
import math
from types import NotImplementedType
from typing import Any

import torch
from torch import Tensor

from .probe import state_dtype
from .reference.norm import Cotangents
from .reference.pooling import Window

#: The kernels move this many bytes at a time when every operand is aligned to it.
_PACK_BYTES = 16
_DTYPES = {torch.float32: "float32", torch.float64: "float64", torch.bfloat16: "bfloat16"}
_OLDEST_CAPABILITY = 8, 0

#: A tensor that may be absent, and the shape it must have.
Operand = tuple[Tensor | None, tuple[int, ...]]


@functools.lru_cache(1024)
def _order(strides: tuple[int, ...]) -> tuple[int, ...]:
    """The order of a tensor with these strides, with its expanded axes outermost."""
    return tuple(sorted(range(len(strides)), key=lambda axis: (strides[axis] != 0, -strides[axis])))


def empty(like: Tensor, shape: tuple[int, ...], order: list[int] | tuple[int, ...]) -> Tensor:
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


@functools.lru_cache(1024)
def _entrywise(
    shape: tuple[int, ...], strides: tuple[int, ...], slope_strides: tuple[int, ...]
) -> tuple[tuple[int, ...], int, int, bool, bool]:
    """In memory, any dense layout of tangents (T, ...) is (outer, T, inner).

    Gives their order, `outer` and `inner`, and whether they and their slope are dense in it.
    """
    order = _order(strides)
    outer = math.prod(shape[axis] for axis in order[: order.index(0)]) if shape[0] > 1 else 1

    def dense(lengths: tuple[int, ...], steps: tuple[int, ...]) -> bool:
        return all(
            lengths[axis] == 1 or steps[axis] == math.prod(lengths[a] for a in order[at + 1 :])
            for at, axis in enumerate(order)
        )

    both = dense(shape, strides), dense((1, *shape[1:]), (0, *slope_strides))
    return order, outer, math.prod(shape[1:]) // outer, *both


def along(t: Tensor, axis: int) -> Tensor:
    """`t` if it has unit stride along `axis`, or else a copy that has."""
    if t.stride(axis) == 1 or t.shape[axis] == 1:
        return t
    return t.movedim(axis, -1).contiguous().movedim(-1, axis)


def aligned(t: Tensor | None) -> Tensor | None:
    """A parameter, or its (T, D) tangent, with aligned rows.

    A slice of the state can start anywhere. Copying it costs far less than the scalar loads that
    it would force on the large operands beside it.
    """
    if t is None:
        return None
    width = _PACK_BYTES // t.element_size()
    packs = t.data_ptr() % _PACK_BYTES == 0 and (t.ndim == 1 or t.stride(0) % width == 0)
    if packs or t.shape[-1] % width:
        return along(t, -1)
    return t.clone(memory_format=torch.contiguous_format)


def channel_order(t: Tensor, channel: int) -> tuple[bool, list[int]]:
    """Whether `t` is channels-last, and the order of a result. Positions follow axis `channel`.

    A tensor with one position fits either layout, and counts as channels-last. One that fits
    neither gives contiguous results.
    """
    last = t.ndim - 1
    if t.shape[channel] > 1 and t.stride(channel) == 1:
        fastest = channel
    elif t.stride(last) == 1:
        fastest = last
    else:
        return False, list(range(t.ndim))
    return fastest == channel, [*(axis for axis in _order(t.stride()) if axis != fastest), fastest]


@functools.cache
def _extension() -> Any:
    return importlib.import_module("fastlin._cuda_ext")


def unavailable(device: torch.device) -> str | None:
    """Why the extension cannot run on `device`, or None if it can."""
    try:
        extension = _extension()
    except ModuleNotFoundError:
        return "the extension was not built; reinstall fastlin with nvcc on PATH"
    except ImportError as error:
        return f"the extension does not load: {error}"
    if device.type != "cuda" or torch.version.hip or not torch.cuda.is_available():
        return f"torch does not find an NVIDIA GPU at {device}"
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < _OLDEST_CAPABILITY:
        return f"it needs compute capability 8.0, and {device} has {major}.{minor}"
    fault: str | None = extension.runtime_fault()
    return fault


def _on_card(t: Tensor) -> bool:
    return t.is_cuda


def _stream(like: Tensor) -> tuple[int, int]:
    """The index of the tensor's device, and torch's current stream on it."""
    device = like.get_device()
    return device, torch._C._cuda_getCurrentRawStream(device)


def _launch(name: str, like: Tensor, *arguments: Any) -> None:
    """Queue an operation in the dtype and on the device of `like`."""
    if like.is_cuda and like.get_device() != torch.cuda.current_device():
        with torch.cuda.device(like.device):
            return _launch(name, like, *arguments)
    extension = _extension()
    # Torch reuses freed memory in stream order, so scratch need only outlive the launches.
    scratch: list[Tensor] = []

    def allocate(size: int) -> int:
        scratch.append(like.new_empty(size, dtype=torch.uint8))
        return scratch[-1].data_ptr()

    dtype = getattr(extension.Dtype, _DTYPES[like.dtype])
    getattr(extension, name)(extension.Queue(*_stream(like), dtype, allocate), *arguments)


def _plain(t: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> bool:
    """Whether `t` is as described, and is no more than its memory: no graph, no lazy sign."""
    return (
        t.shape == shape
        and t.dtype == dtype
        and t.device == device
        and t.layout == torch.strided
        and 0 not in shape
        and not t.is_neg()
        and not (t.requires_grad and torch.is_grad_enabled())
    )


def _served(lead: Tensor, *others: Operand) -> bool:
    """Whether `lead` suits the kernels, and the others have its dtype and device."""
    dtype, device = lead.dtype, lead.device
    if not (_on_card(lead) and dtype in _DTYPES and _plain(lead, lead.shape, dtype, device)):
        return False
    for t, shape in others:
        if t is not None and not _plain(t, shape, dtype, device):
            return False
    return True


def _norm_served(unit: Tensor, rstd: Tensor, weight: Tensor | None, axis: int, *ts: Any) -> bool:
    """Whether the kernels take `ts` = (dx, dw, db), with `rstd` along `axis` of `unit`."""
    if not (samples := _samples(*ts)):
        return False
    shape, (dx, dw, db) = unit.shape, ts
    tangents = (dx, (samples, *shape)), (dw, (samples, shape[1])), (db, (samples, shape[1]))
    return _served(unit, (rstd, (shape[axis],)), (weight, (shape[1],)), *tangents)


def _samples(*tangents: Tensor | None) -> int:
    for t in tangents:
        if t is not None and t.ndim:
            return t.shape[0]
    return 0


def _parameter_cotangents(g: Tensor, wanted: tuple[bool, bool, bool]) -> list[Tensor | None]:
    return [g.new_empty(g.shape[0], g.shape[2]) if want else None for want in wanted[1:]]


def layer_norm_jvp(
    dx: Tensor | None,
    dw: Tensor | None,
    db: Tensor | None,
    unit: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    centred: bool,
) -> Tensor | NotImplementedType:
    if unit.ndim != 2 or not _norm_served(unit, rstd, weight, 0, dx, dw, db):
        return NotImplemented
    out = unit.new_empty(_samples(dx, dw, db), *unit.shape)
    tangents = None if dx is None else along(dx, 2), aligned(dw), aligned(db)
    _launch("layer_norm_jvp", out, out, *tangents, along(unit, 1), rstd, aligned(weight), centred)
    return out


def layer_norm_vjp(
    g: Tensor,
    unit: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    centred: bool,
    wanted: tuple[bool, bool, bool],
) -> Cotangents | NotImplementedType:
    if unit.ndim != 2 or not _norm_served(unit, rstd, weight, 0, g, None, None):
        return NotImplemented
    dx = g.new_empty(g.shape) if wanted[0] else None
    dw, db = _parameter_cotangents(g, wanted)
    primals = along(unit, 1), rstd, aligned(weight)
    _launch("layer_norm_vjp", g, dx, dw, db, along(g, 2), *primals, centred)
    return dx, dw, db


def batch_norm_jvp(
    dx: Tensor | None,
    dw: Tensor | None,
    db: Tensor | None,
    unit: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    coupled: bool,
) -> Tensor | NotImplementedType:
    """Without `dx`, the result takes the layout of `unit`."""
    if unit.ndim != 3 or not _norm_served(unit, rstd, weight, 1, dx, dw, db):
        return NotImplemented
    shape = _samples(dx, dw, db), *unit.shape
    last, order = channel_order(unit.expand(shape) if dx is None else dx, 2)
    out = empty(unit, shape, order)
    if dx is not None:
        dx = along(dx, order[-1])
    primals = along(unit[None], order[-1]), rstd, weight
    _launch("batch_norm_jvp", out, out, dx, dw, db, *primals, coupled, last)
    return out


def batch_norm_vjp(
    g: Tensor,
    unit: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    coupled: bool,
    wanted: tuple[bool, bool, bool],
) -> Cotangents | NotImplementedType:
    if unit.ndim != 3 or not _norm_served(unit, rstd, weight, 1, g, None, None):
        return NotImplemented
    last, order = channel_order(g, 2)
    dx = empty(g, g.shape, order) if wanted[0] else None
    dw, db = _parameter_cotangents(g, wanted)
    primals = along(unit[None], order[-1]), rstd, weight
    _launch("batch_norm_vjp", g, dx, dw, db, along(g, order[-1]), *primals, coupled, last)
    return dx, dw, db


def activation_product(t: Tensor, slope: Tensor) -> Tensor | NotImplementedType:
    if t.ndim < 1 or not _served(t, (slope, t.shape[1:])):
        return NotImplemented
    shape = t.shape
    order, outer, inner, dense, dense_slope = _entrywise(shape, t.stride(), slope.stride())
    out = empty(t, shape, order)
    if not dense:
        t = empty(t, shape, order).copy_(t)
    if not dense_slope:
        slope = empty(t, (1, *shape[1:]), order).copy_(slope)
    flat = (outer, shape[0], inner), (shape[0] * inner, inner, 1)
    slope = slope.as_strided((outer, 1, inner), (inner, inner, 1))
    _launch("activation_product", t, out.as_strided(*flat), t.as_strided(*flat), slope)
    return out


def softmax_product(
    t: Tensor, probs: Tensor, log: bool, transposed: bool
) -> Tensor | NotImplementedType:
    if t.ndim < 2 or not _served(t, (probs, t.shape[1:])):
        return NotImplemented
    out = t.new_empty(t.shape)
    rows = len(t), -1, t.shape[-1]
    inputs = along(t.reshape(rows), 2), along(probs.reshape(rows[1:]), 1)
    _launch("softmax_product", t, out.view(rows), *inputs, log, transposed)
    return out


def max_pool_jvp(t: Tensor, winners: Tensor) -> Tensor | NotImplementedType:
    if t.ndim != 4 or winners.ndim != 3 or not _served(t):
        return NotImplemented
    if not _plain(winners, (*t.shape[1:3], winners.shape[2]), torch.int64, t.device):
        return NotImplemented
    last, order = channel_order(t, 2)
    out = empty(t, (len(t), *winners.shape), order)
    _launch("max_pool_jvp", t, out, t, winners, last)
    return out


def max_pool_vjp(g: Tensor, winners: Tensor, positions: int) -> Tensor | NotImplementedType:
    if g.ndim != 4 or not _served(g) or not _plain(winners, g.shape[1:], torch.int64, g.device):
        return NotImplemented
    if positions < 1 or g.shape[3] >= 2**31:  # one channel's windows are numbered in 32 bits
        return NotImplemented
    last, order = channel_order(g, 2)
    out = empty(g, (*g.shape[:3], positions), order)
    _launch("max_pool_vjp", g, out, g, winners, last)
    return out


def _pooled(size: tuple[int, ...], window: Window) -> tuple[int, ...] | None:
    """The height and width after pooling, or None for a window that torch refuses."""
    if window.divisor_override == 0 or any(len(pair) != 2 for pair in (size, *window[:3])):
        return None
    counts = []
    for inputs, span, stride, padding in zip(size, *window[:3], strict=True):
        if min(inputs, span, stride) < 1 or not 0 <= padding <= span // 2:
            return None
        count = (inputs + 2 * padding - span + (stride - 1) * window.ceil_mode) // stride + 1
        # Rounding up never adds a window that starts past the input.
        counts.append(count - ((count - 1) * stride >= inputs + padding))
    return tuple(counts) if min(counts) > 0 else None


def _average(name: str, t: Tensor, window: Window, size: tuple[int, ...]) -> Tensor:
    last, order = channel_order(t, 1)
    out = empty(t, (*t.shape[:2], *size), order)
    cells = _extension().Window(*window[:3], window.count_include_pad, window.divisor_override or 0)
    _launch(name, t, out, t, cells, last)
    return out


def avg_pool_jvp(t: Tensor, window: Window) -> Tensor | NotImplementedType:
    if t.ndim != 4 or not _served(t) or (size := _pooled(t.shape[2:], window)) is None:
        return NotImplemented
    return _average("avg_pool_jvp", t, window, size)


def avg_pool_vjp(g: Tensor, window: Window, size: tuple[int, int]) -> Tensor | NotImplementedType:
    if g.ndim != 4 or not _served(g) or _pooled(size, window) != g.shape[2:]:
        return NotImplemented
    return _average("avg_pool_vjp", g, window, size)


def _look_up_served(tables: Tensor, ids: Tensor) -> bool:
    return (
        tables.ndim == 3
        and _served(tables)
        and _plain(ids, (ids.numel(),), torch.int64, tables.device)
    )


def embedding_jvp(tables: Tensor, ids: Tensor, padding: int) -> Tensor | NotImplementedType:
    if not _look_up_served(tables, ids):
        return NotImplemented
    out = tables.new_empty(tables.shape[0], ids.shape[0], tables.shape[2])
    _launch("embedding_jvp", out, out, tables, ids, padding)
    return out


def embedding_accumulate(
    tables: Tensor, g: Tensor, ids: Tensor, padding: int
) -> NotImplementedType | None:
    """Add `g` to the tables' rows. Declines if torch must be deterministic, as it uses atomics."""
    if not _look_up_served(tables, ids) or torch.are_deterministic_algorithms_enabled():
        return NotImplemented
    if g.dtype not in _DTYPES or state_dtype(g.dtype) != tables.dtype:
        return NotImplemented
    if not _plain(g, (tables.shape[0], ids.shape[0], tables.shape[2]), g.dtype, tables.device):
        return NotImplemented
    _launch("embedding_accumulate", g, tables, g, ids, padding)
    return None
