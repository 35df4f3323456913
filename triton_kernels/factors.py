"""What the two factored kernels share: the layout of a layer's slice of the state."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .launch import VECTOR, vectorised


class Layout(NamedTuple):
    #: Whether the unit stride of the (T, A, B) weights is along A.
    along_a: bool
    #: The stride of the other axis.
    stride: int
    #: How many elements a thread may touch at once, in the weights and in dense factors.
    alignment: int


def layout(weights: Tensor) -> Layout:
    _, height, width = weights.shape
    along_a = width > 1 and weights.stride(2) != 1
    rows = weights.mT if along_a else weights
    whole = height % VECTOR == 0 and width % VECTOR == 0 and vectorised(rows)
    return Layout(along_a, rows.stride(1), VECTOR if whole else 1)


@triton.jit
def weights_at(
    weights: tl.tensor, a: tl.tensor, b: tl.tensor, stride: tl.tensor, ALONG_A: tl.constexpr
) -> tl.tensor:
    """Pointers to the entries (a, b) of one sample's weights."""
    if ALONG_A:
        at = weights + b.to(tl.int64)[None, :] * stride + a[:, None]
    else:
        at = weights + a.to(tl.int64)[:, None] * stride + b[None, :]
    return at
