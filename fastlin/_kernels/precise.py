"""Large float64 products. On some processors torch's own take twice as long as `outer_sums`."""

import torch
from torch import Tensor

from .reference.factored import outer_sums

#: The fewest rows in a panel of a triangle. Thinner ones would save less than their calls cost.
_PANEL = 48


def add_product(out: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left` (A, K) times `right` (K, B) to `out`. Autograd does not see it."""
    if right.shape[1] < 8 or not left.numel() or not out.is_cpu:
        out.addmm_(left, right)
    else:
        outer_sums(out[None, None], left.T[None, None], right[None], True)


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left` (A, K) times `right` (K, B). Autograd does not see it."""
    add_product(out := left.new_zeros(len(left), right.shape[1]), left, right)
    return out


def add_lower(gram: Tensor, rows: Tensor) -> None:
    """Add `rows` times its transpose, at least to the lower triangle, which alone `eigh` reads."""
    step = max(_PANEL if gram.is_cpu else 256, -(-len(rows) // 8))
    for start in range(0, len(rows), step):
        stop = start + step
        add_product(gram[start:stop, :stop], rows[start:stop], rows[:stop].T)


def mirrored(lower: Tensor) -> Tensor:
    """The symmetric matrix that has this lower triangle."""
    return torch.tril(lower).add_(lower.tril(-1).T)
