"""Many momentum steps between two sweeps over the state.

After any number of steps on rows J, the offsets are D + a V + A J and the velocity is b V + B J. So
the steps need only D J', V J' and J J', and act on the small a, b, A and B.
"""

from itertools import pairwise

import torch
from torch import Tensor

from .._operators import Block
from .closed_form import full_batch
from .state import State, precise


def blocked_epochs(state: State, block: Block, epochs: int) -> Tensor:
    """Go `epochs` times through the block. Returns summed squared residuals, (epochs, steps)."""
    residual, on_velocity, gram = map(
        precise, block.jacobian.block_products(state.offsets, state.ensure_velocity())
    )
    if block.target is not None:
        residual -= block.target
    if len(block.bounds) == 2:
        terms = gram / len(gram), residual / len(gram), on_velocity / len(gram)
        solved = full_batch(*terms, state.lr, state.momentum, epochs)
        to_offsets, to_velocity, a, b = solved.to_offsets, solved.to_velocity, solved.a, solved.b
        squares = len(gram) ** 2 * (solved.energies @ torch.ones_like(solved.eigenvalues))[:, None]
    else:
        # Rows are the first axis here, so that a batch's slice is contiguous.
        residual, on_velocity = residual.T.contiguous(), on_velocity.T.contiguous()
        to_offsets, to_velocity = torch.zeros_like(residual), torch.zeros_like(residual)
        seen, totals = torch.empty_like(residual), []
        a, b = 0.0, 1.0
        parts = [
            (residual[at], on_velocity[at], gram[at], to_velocity[at], seen[at])
            for at in (slice(*pair) for pair in pairwise(block.bounds))
        ]
        for _ in range(epochs):
            for start, drift, kernel, velocity, now in parts:
                torch.add(start, drift, alpha=a, out=now).addmm_(kernel, to_offsets)
                velocity.add_(now, alpha=1 / len(now))
                to_offsets.sub_(to_velocity, alpha=state.lr)
                to_velocity.mul_(state.momentum)
                a, b = a - state.lr * b, b * state.momentum
            by_row = seen.square().sum(1)
            totals.append(
                torch.stack([part.sum() for part in by_row.tensor_split(block.bounds[1:-1])])
            )
        to_offsets, to_velocity, squares = to_offsets.T, to_velocity.T, torch.stack(totals)
    to_offsets, to_velocity = (
        t.to(state.offsets.dtype).contiguous() for t in (to_offsets, to_velocity)
    )
    block.jacobian.block_update(
        state.offsets, state.ensure_velocity(), to_offsets, to_velocity, a, b
    )
    return squares
