"""Many momentum steps between two sweeps over the state.

After any number of steps on rows J, the offsets are D + a V + A J and the velocity is b V + B J. So
the steps need only D J', V J' and J J', and act on the small a, b, A and B.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._operators import Block
from .._runtime.log import eigh
from .state import State, precise

#: Steps in one leap, a power of two.
_MOST_AT_ONCE = 64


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


class Solved(NamedTuple):
    """The steps move the offsets by a V + `to_offsets`, and leave the velocity b V + `to_velocity`.

    `energies` (epochs, n) are the squared gradients before each step, summed over the state's rows,
    along each eigenvector.
    """

    to_offsets: Tensor
    to_velocity: Tensor
    a: float
    b: float
    eigenvalues: Tensor
    energies: Tensor


def full_batch(
    curvature: Tensor, gradient: Tensor, drift: Tensor, lr: float, momentum: float, epochs: int
) -> Solved:
    """Momentum steps in which the gradient is `gradient` + a `drift` + `to_offsets` `curvature`.

    `curvature` (n, n) is symmetric, and the other two are (R, n). The cost is one decomposition and
    a scalar recurrence for each eigenvalue, however many rows and epochs there are.
    """
    eigenvalues, basis = eigh(curvature)
    eigenvalues = eigenvalues.clamp_min(0)
    sources = torch.stack((gradient, drift)) @ basis
    moments = torch.einsum("irn,jrn->ijn", sources, sources).cpu().numpy()
    spectrum = eigenvalues.cpu().numpy()

    with np.errstate(over="ignore", invalid="ignore"):  # the driver reports divergence
        state, energies = _iterated(spectrum, moments, lr, momentum, epochs)
    moved, velocity, (_, a), (_, b) = state[:, 0].T, state[:, 1].T, state[0, 2], state[0, 3]

    def filtered(response: np.ndarray) -> Tensor:
        return (torch.from_numpy(response).to(basis)[:, None] * sources).sum(0) @ basis.T

    squares = torch.from_numpy(energies).to(basis)
    return Solved(filtered(moved), filtered(velocity), float(a), float(b), eigenvalues, squares)


def _iterated(
    spectrum: np.ndarray, moments: np.ndarray, lr: float, momentum: float, epochs: int
) -> tuple[np.ndarray, np.ndarray]:
    """The state after `epochs` steps, (n, 4, 2), and the energies on the way.

    Along an eigenvector the state is the move, the velocity, a and b, in response to the gradient
    and to the drift. A step multiplies it by a 4 x 4 matrix, so a power of that takes many at once.
    """
    count = len(spectrum)
    slope = np.zeros((count, 1, 4))
    slope[:, 0, 0], slope[:, 0, 2] = spectrum, 1
    velocities = np.tile(np.eye(4)[[1, 1, 3, 3]], (count, 1, 1))
    velocities[:, :2] += slope
    step = np.diag([1.0, 0, 1, 0]) + np.tile([-lr, momentum], 2)[:, None] * velocities

    slopes, leap = slope, step
    while slopes.shape[1] < min(epochs, _MOST_AT_ONCE):
        slopes, leap = np.concatenate((slopes, slopes @ leap), 1), leap @ leap
    state, energies = np.tile(np.eye(4)[:, 2:], (count, 1, 1)), np.empty((epochs, count))
    weights = moments.transpose(2, 0, 1)
    for start in range(0, epochs, _MOST_AT_ONCE):
        length = min(epochs - start, _MOST_AT_ONCE)
        responses = slopes[:, :length] @ state
        energies[start : start + length] = np.einsum("nei,nei->en", responses @ weights, responses)
        whole = length == slopes.shape[1]
        state = (leap if whole else np.linalg.matrix_power(step, length)) @ state
    return state, energies
