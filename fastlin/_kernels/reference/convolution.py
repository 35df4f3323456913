"""The commonest convolution: 3 x 3, with a stride of one and a border of zeros."""

import torch.nn.functional as F
from torch import Tensor

from ..dispatch import kernel


@kernel(lambda draw: (draw(2, 5, 7, 32), draw(2, 5, 7, 16), draw(3, 3, 16, 32), True))
def convolve_3x3(out: Tensor, x: Tensor, filters: Tensor, add: bool) -> None:
    """Write, or `add`, to `out` (N, H, W, K): `x` (N, H, W, C) by `filters` (3, 3, C, K)."""
    result = F.conv2d(x.movedim(3, 1), filters.permute(3, 2, 0, 1), padding=1).movedim(1, 3)
    if add:
        out.add_(result)
    else:
        out.copy_(result)
