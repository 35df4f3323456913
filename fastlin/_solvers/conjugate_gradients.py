"""Block conjugate gradients, for a symmetric A with no eigenvalue below 1. Vectors are rows.

All the right-hand sides share each search direction, so T of them remove up to T large eigenvalues
in each product. A network's Gauss-Newton matrix has few large ones.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

#: Entries converted to float64 at a time.
_PIECE = 1 << 20


def _inner(a: Tensor, b: Tensor) -> Tensor:
    """a b', in float64: the rows may be nearly dependent."""
    step = max(1, _PIECE // len(a))
    total = a.new_zeros(len(a), len(b), dtype=torch.float64)
    for left, right in zip(a.split(step, 1), b.split(step, 1), strict=True):
        total.addmm_(left.double(), right.double().T)
    return total


def error_bound(residuals: Tensor) -> float:
    """A bound on the root mean square, over the solutions, of the error in any u'x.

    It is in units of sqrt(u' inverse(A) u).
    """
    return float(torch.linalg.eigvalsh(_inner(residuals, residuals))[-1] / len(residuals)) ** 0.5


def _orthonormal(rows: Tensor) -> Tensor:
    """A basis of the rows' span, less the directions that are only rounding."""
    values, vectors = torch.linalg.eigh(_inner(rows, rows))
    kept = values > values[-1] * max(1e-14, (4 * torch.finfo(rows.dtype).eps) ** 2)
    return (vectors[:, kept] / values[kept].sqrt()).T.to(rows) @ rows


def solve(
    product: Callable[[Tensor], Tensor],
    solutions: Tensor,
    residuals: Tensor,
    tolerance: float,
    steps: Iterable[object],
) -> float:
    """Improve `solutions` and their `residuals` in place, and return the `error_bound` reached.

    It stops at `tolerance`, or when `steps` runs out. Each step is one product.
    """
    search, error = residuals, error_bound(residuals)
    for _ in steps:
        if not error > tolerance:
            break
        search = _orthonormal(search)
        images = product(search)
        values, vectors = torch.linalg.eigh(_inner(search, images))
        inverse = vectors / values.clamp_min(1) @ vectors.T
        lengths = (_inner(residuals, search) @ inverse).to(search)
        solutions.addmm_(lengths, search)
        residuals.addmm_(lengths, images, alpha=-1)
        overlaps = (_inner(residuals, images) @ inverse).to(search)
        del images
        search, error = torch.addmm(residuals, overlaps, search, alpha=-1), error_bound(residuals)
    return error
