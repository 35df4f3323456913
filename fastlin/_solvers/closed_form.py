"""Full-batch descent as a filter on the eigenvalues of a Gram matrix."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .run import Run


class Solved(NamedTuple):
    """The steps move the offsets by a W + `to_offsets`, and leave the carry b W + `to_carry`.

    `energies` (epochs, n) are the squared gradients before each step, summed over the state's rows,
    along each eigenvector.
    """

    to_offsets: Tensor
    to_carry: Tensor
    a: float
    b: float
    eigenvalues: Tensor
    energies: Tensor


def full_batch(curvature: Tensor, gradient: Tensor, drift: Tensor, run: Run, epochs: int) -> Solved:
    """Momentum steps in which the gradient is `gradient` + a `drift` + `to_offsets` `curvature`.

    `curvature` (n, n) is symmetric, and the other two are (R, n). The cost is one decomposition and
    a scalar recurrence for each eigenvalue, however many rows and epochs there are.
    """
    eigenvalues, basis = torch.linalg.eigh(curvature)
    eigenvalues = eigenvalues.clamp_min(0)
    sources = torch.stack((gradient, drift)) @ basis
    moments = torch.einsum("irn,jrn->ijn", sources, sources).cpu().numpy()
    spectrum = eigenvalues.cpu().numpy()

    # Each array holds the response to `gradient`, then the response to `drift`.
    moved, carried = np.zeros((2, 2, len(spectrum)))
    forcing, b = np.array([[1.0], [0.0]]), 1.0
    slopes = np.empty((epochs, 2, len(spectrum)))
    with np.errstate(over="ignore", invalid="ignore"):  # the monitor reports divergence
        for slope in slopes:
            np.multiply(moved, spectrum, out=slope)
            slope += forcing
            carried += slope
            moved -= run.lr * carried
            carried *= run.momentum
            forcing[1, 0], b = forcing[1, 0] - run.lr * b, b * run.momentum
        energies = np.einsum("ein,ijn,ejn->en", slopes, moments, slopes)

    def filtered(response: np.ndarray) -> Tensor:
        return (torch.from_numpy(response).to(basis)[:, None] * sources).sum(0) @ basis.T

    a = float(forcing[1, 0])
    return Solved(
        filtered(moved), filtered(carried), a, b, eigenvalues, torch.from_numpy(energies).to(basis)
    )
