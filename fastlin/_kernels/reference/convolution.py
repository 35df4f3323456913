"""Convolutions that torch's libraries do slowly, and the patches that a convolution reads.

`taps` (Q, W), in int64, describes any geometry: the position that tap w reads for output q. A
negative one reads zero.
"""

import torch.nn.functional as F
from torch import Tensor

from ..dispatch import kernel


@kernel(lambda draw: (draw(2, 5, 7, 32), draw(2, 5, 7, 16), draw(3, 3, 16, 32), True))
def convolve_3x3(out: Tensor, x: Tensor, filters: Tensor, add: bool) -> None:
    """Write, or `add`, to `out` (N, H, W, K): `x` (N, H, W, C) by `filters` (3, 3, C, K).

    The stride is one, and the border is zeros.
    """
    result = F.conv2d(x.movedim(3, 1), filters.permute(3, 2, 0, 1), padding=1).movedim(1, 3)
    if add:
        out.add_(result)
    else:
        out.copy_(result)


@kernel(lambda draw: (draw(3, 7, 277),))
def channels_last(x: Tensor) -> Tensor:
    """`x` (N, C, S) as a dense (N, S, C)."""
    return x.mT.contiguous()


def _read(x: Tensor, taps: Tensor) -> Tensor:
    return F.pad(x, (1, 0))[:, :, (taps + 1).clamp_min(0)].transpose(1, 2)


@kernel(lambda draw: (draw(3, 5, 11), draw.indices(12, 7, 4) - 1))
def gather_taps(x: Tensor, taps: Tensor) -> Tensor:
    """What each window reads of `x` (N, C, S): (N, Q, C, W)."""
    return _read(x, taps).contiguous()


@kernel(lambda draw: (draw(37, 5, 11), draw.indices(12, 7, 4) - 1, draw(4, 5, 9)))
def convolve_taps(x: Tensor, taps: Tensor, filters: Tensor) -> Tensor:
    """`x` (N, C, S) by `filters` (W, C, K): (N, K, Q)."""
    return (_read(x, taps).flatten(2) @ filters.transpose(0, 1).flatten(0, 1)).mT
