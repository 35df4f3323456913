"""Max pooling, and T-wide tangents and cotangents of pooling."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..dispatch import kernel


class Window(NamedTuple):
    """The arguments of `avg_pool2d` after its input."""

    size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    ceil_mode: bool
    count_include_pad: bool
    divisor_override: int | None


_WINDOW = Window((3, 2), (2, 1), (1, 0), False, False, None)


@kernel(lambda draw: (draw(2, 3, 7, 9).relu(), *_WINDOW[:3]))
def max_pool(
    x: Tensor, size: Sequence[int], stride: Sequence[int], padding: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """The maxima of `x` (N, K, H, W) and their winners, for the model's own forward pass."""
    pooled: tuple[Tensor, Tensor] = F.max_pool2d_with_indices(x, size, stride, padding)  # type: ignore[arg-type]
    return pooled


@kernel(lambda draw: (draw(3, 2, 5, 37), draw.indices(37, 2, 5, 11)))
def max_pool_jvp(t: Tensor, winners: Tensor) -> Tensor:
    """The entries of `t` (T, N, K, S) at the positions `winners` (N, K, O), in int64."""
    return t.gather(-1, winners.expand(len(t), *winners.shape))


@kernel(lambda draw: (draw(3, 2, 5, 11), draw.indices(37, 2, 5, 11), 37))
def max_pool_vjp(g: Tensor, winners: Tensor, positions: int) -> Tensor:
    """`g` (T, N, K, O) summed into (T, N, K, positions). Windows may share a winner."""
    return g.new_zeros(*g.shape[:-1], positions).scatter_add_(-1, winners.expand(g.shape), g)


@kernel(lambda draw: (draw(6, 5, 7, 9), _WINDOW))
def avg_pool_jvp(t: Tensor, window: Window) -> Tensor:
    """`t` is (T N, K, H, W)."""
    return F.avg_pool2d(t, *window)


@kernel(lambda draw: (draw(6, 5, 4, 8), _WINDOW, (7, 9)))
def avg_pool_vjp(g: Tensor, window: Window, size: tuple[int, int]) -> Tensor:
    """`g` (T N, K, H', W') spread over inputs of height and width `size`."""
    (tall, wide), whole = window.size, (g.shape[2] * window.size[0], g.shape[3] * window.size[1])
    if window.stride == window.size and not any(window.padding) and whole == tuple(size):
        share = g / (window.divisor_override or tall * wide)  # windows tile: a copy is quicker
        return (
            share[:, :, :, None, :, None]
            .expand(-1, -1, -1, tall, -1, wide)
            .reshape(*g.shape[:2], *size)
        )
    like = g.new_empty(*g.shape[:2], *size)
    spread: Tensor = torch.ops.aten.avg_pool2d_backward(g, like, *window)
    return spread
