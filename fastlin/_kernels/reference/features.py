"""Momentum steps on last-layer features."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..dispatch import kernel
from ..matmul import matmul, takes_onednn
from ..probe import Draw
from .factored import outer_sums


def _operands(draw: Draw) -> tuple[Any, ...]:
    state = draw.state(6, 37), draw.state(6, 37)
    return *state, draw.state(23, 37), draw.state(23, 2), 4, [0, 9, 18, 23], 0.05, 0.9


@kernel(_operands)
def feature_steps(
    offsets: Tensor,
    velocity: Tensor,
    features: Tensor,
    targets: Tensor | None,
    targeted: int,
    bounds: Sequence[int],
    lr: float,
    momentum: float,
) -> Tensor:
    """One step for each batch `features[bounds[i]:bounds[i + 1]]`, on R independent rows of state.

    `offsets` and `velocity` are (R, B), `features` is (N, B) and `targets` is (N, K), contiguous
    and in the state's dtype. Row r < `targeted` fits column r mod K of the targets, and other rows
    fit zero. A step follows the gradient of half the mean square residual over its batch, as
    `row_step` does. Returns each row's sum of squared residuals before each step, (steps, R).
    """
    squares = []
    for start, stop in pairwise(bounds):
        batch = features[start:stop]
        residual = matmul(offsets, batch.T)
        if targets is not None:
            residual[:targeted].unflatten(0, (-1, targets.shape[1])).sub_(targets[start:stop].T)
        squares.append(torch.linalg.vecdot(residual, residual))
        if takes_onednn(batch, len(velocity), *batch.shape):  # where addmm_ is the slower
            mean = residual.div_(stop - start).T
            outer_sums(velocity[None, None], mean[None, None], batch[None], True)
        else:
            velocity.addmm_(residual, batch, alpha=1 / (stop - start))
        offsets.sub_(velocity, alpha=lr)
        velocity.mul_(momentum)
    return torch.stack(squares)
