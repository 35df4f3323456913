"""A plain matrix product, and finding the rows that it may leave out."""

from torch import Tensor

from ..dispatch import kernel


@kernel(lambda draw: (draw(19, 23), draw(23, 37), draw(37)))
def matrix_product(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """`a` (R, K) times `b` (K, B), plus `bias` (B,)."""
    return a @ b if bias is None else (a @ b).add_(bias)


@kernel(lambda draw: (draw(2, 3, 5, 71) * (draw(2, 3, 5, 71) > 2.5),))
def live_positions(g: Tensor) -> Tensor:
    """Where in (N, S) any of the cotangents `g` (W, N, S, K) is not zero. NaN is not."""
    return g.abs().amax((0, 3)).ne(0)
