"""A convolution's geometry, as the tables of positions that the kernels call `taps`."""

import functools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import Shape


class Windows(NamedTuple):
    """`extent` is the input's, less its first two axes."""

    extent: Shape
    size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape

    def unfolded(self, x: Tensor) -> Tensor:
        """`x` (N, C, *extent) as (N, C, *places, *size)."""
        x = F.pad(x, [p for p in reversed(self.padding) for _ in range(2)])
        for axis, (length, step) in enumerate(zip(self.size, self.dilation, strict=True)):
            x = x.unfold(2 + axis, step * (length - 1) + 1, self.stride[axis])[..., ::step]
        return x


@functools.lru_cache(64)
def taps(windows: Windows, transposed: bool) -> Tensor:
    """A CPU table of the position that each window's taps read, or `transposed`, its inverse."""
    positions, window = math.prod(windows.extent), math.prod(windows.size)
    numbered = torch.arange(1, positions + 1, device="cpu").view(1, 1, *windows.extent)
    read = windows.unfolded(numbered).reshape(-1, window)
    if not transposed:
        return read - 1
    places = torch.arange(len(read), device="cpu")[:, None].expand_as(read)
    return read.new_full((positions + 1, window), -1).scatter_(0, read, places)[1:]
