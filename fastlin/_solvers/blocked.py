"""Many momentum steps between two sweeps over the state.

After any number of steps on rows J, the offsets are D + a W + A J and the carry is b W + B J. So
the steps need only D J', W J' and J J', and act on the small a, b, A and B.
"""

from itertools import pairwise

import torch
from torch import Tensor

from .._jacobian import Block
from .closed_form import full_batch
from .run import Run, precise


def blocked_epochs(run: Run, block: Block, epochs: int) -> Tensor:
    """Go `epochs` times through the block. Returns summed squared residuals, (epochs, steps)."""
    residual, on_carry, gram = map(
        precise, block.jacobian.block_products(run.offsets, run.carried())
    )
    if block.target is not None:
        residual -= block.target
    if len(block.bounds) == 2:
        solved = full_batch(
            gram / len(gram), residual / len(gram), on_carry / len(gram), run, epochs
        )
        to_offsets, to_carry, a, b = solved.to_offsets, solved.to_carry, solved.a, solved.b
        squares = len(gram) ** 2 * (solved.energies @ torch.ones_like(solved.eigenvalues))[:, None]
    else:
        # Rows are the first axis here, so that a batch's slice is contiguous.
        residual, on_carry = residual.T.contiguous(), on_carry.T.contiguous()
        to_offsets, to_carry = torch.zeros_like(residual), torch.zeros_like(residual)
        seen, totals = torch.empty_like(residual), []
        a, b = 0.0, 1.0
        parts = [
            (residual[at], on_carry[at], gram[at], to_carry[at], seen[at])
            for at in (slice(*pair) for pair in pairwise(block.bounds))
        ]
        for _ in range(epochs):
            for start, drift, kernel, velocity, now in parts:
                torch.add(start, drift, alpha=a, out=now).addmm_(kernel, to_offsets)
                velocity.add_(now, alpha=1 / len(now))
                to_offsets.sub_(to_carry, alpha=run.lr)
                to_carry.mul_(run.momentum)
                a, b = a - run.lr * b, b * run.momentum
            by_row = seen.square().sum(1)
            totals.append(
                torch.stack([part.sum() for part in by_row.tensor_split(block.bounds[1:-1])])
            )
        to_offsets, to_carry, squares = to_offsets.T, to_carry.T, torch.stack(totals)
    to_offsets, to_carry = (t.to(run.offsets.dtype).contiguous() for t in (to_offsets, to_carry))
    block.jacobian.block_update(run.offsets, run.carried(), to_offsets, to_carry, a, b)
    return squares
