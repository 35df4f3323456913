"""Memory layouts for the CUDA kernels: which are read in place, and how results are laid out.

An order lists a tensor's axes from the outermost in memory to the innermost.
"""

import torch
from torch import Tensor

#: The kernels move this many bytes at a time when every operand is aligned to it.
_PACK_BYTES = 16


def memory_order(t: Tensor) -> list[int]:
    """The order of `t`, with its expanded axes outermost."""
    strides = t.stride()
    return sorted(range(t.ndim), key=lambda axis: (strides[axis] != 0, -strides[axis]))


def empty(like: Tensor, shape: tuple[int, ...], order: list[int]) -> Tensor:
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def in_order(t: Tensor, order: list[int]) -> Tensor:
    """`t` if it is dense in that order, or else a copy that is."""
    return t if t.permute(order).is_contiguous() else empty(t, t.shape, order).copy_(t)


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
    return fastest == channel, [*(axis for axis in memory_order(t) if axis != fastest), fastest]
