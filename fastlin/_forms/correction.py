"""A few rows more than a spectrum was decomposed with, taken in by Woodbury's identity.

In the spectrum's basis J'J is L + C'C, where L has the eigenvalues on its diagonal and C has the
new rows' coordinates. Nothing here decomposes a matrix with more rows than C.

Samples use the correction's symmetric square root, a short sum of shifted inverses, so they are
those that a refit would draw.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from .. import _kernels as kernels
from .._runtime.files import Tensors
from .._runtime.scratch import at_once

#: The most that the new rows' variance may be over the ridge, and the most that J'J may be.
SURPRISE, _CONDITION = 1e10, 2.0**48
#: A row's remainder counts as rounding error below this many rounding units.
_ROUNDING = 4
#: Entries in float64 that are worked on at once, on the way to the square root.
_PIECE = 1 << 19
_SAVED = "pending."


class Pending(NamedTuple):
    """`rows` (M, W); and in float64 on the CPU, their `coordinates` (M, R) and `targets` (M, K)."""

    rows: Tensor
    coordinates: Tensor
    targets: Tensor | None

    def joined(self, later: "Pending") -> "Pending":
        """Return these pending rows followed by the `later` ones, whose basis may be larger."""
        grown = later.coordinates.shape[1] - self.coordinates.shape[1]
        coordinates = torch.nn.functional.pad(self.coordinates, (0, grown))
        targets = [part for part in (self.targets, later.targets) if part is not None]
        return Pending(
            torch.cat((self.rows.to(later.rows), later.rows)),
            torch.cat((coordinates, later.coordinates)),
            torch.cat(targets) if targets else None,
        )

    def state_dict(self) -> Tensors:
        return {_SAVED + k: v.contiguous() for k, v in self._asdict().items() if v is not None}

    @classmethod
    def from_state_dict(cls, tensors: Tensors) -> "Pending | None":
        rows, coordinates, targets = (tensors.get(_SAVED + name) for name in cls._fields)
        if rows is None or coordinates is None:
            return None
        return cls(rows.clone(), coordinates.clone(), None if targets is None else targets.clone())


def _precise(values: Tensor) -> Tensor:
    return values.cpu().double()


def extended(basis: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """An orthonormal `basis` (R, W), grown to span `rows` (M, W); and their coordinates in it."""
    inside = kernels.matmul(rows, basis.T)
    if (room := basis.shape[1] - len(basis)) == 0:
        return basis, _precise(inside)
    outside = rows - kernels.matmul(inside, basis)
    # A small remainder is not yet orthogonal to the basis, as rounding is relative to the row.
    again = kernels.matmul(outside, basis.T)
    left = _precise(outside - kernels.matmul(again, basis))
    lengths = _precise(rows).norm(dim=1, keepdim=True).clamp_min(1e-300)
    vectors, values, _ = torch.linalg.svd((left / lengths).T, full_matrices=False)
    count = min(room, int((values > _ROUNDING * torch.finfo(rows.dtype).eps).sum()))
    if not count:
        return basis, _precise(inside + again)
    new = vectors.T[:count].to(basis)
    new = new - kernels.matmul(kernels.matmul(new, basis.T), basis)
    new = torch.linalg.qr(_precise(new).T).Q
    coordinates = torch.cat((_precise(inside + again), left @ new), 1)
    return torch.cat((basis, new.T.to(basis))), coordinates


def inverse_root_rule(largest: float, error: float) -> tuple[Tensor, Tensor]:
    """Shifts s and weights w with sum(w / (x + s)) = x^-1/2 to `error`, for x in [1, `largest`].

    It is the midpoint rule on the integral of 1 / (x + t^2), with t an elliptic function. The upper
    half of the nodes mirrors the lower, where that function keeps its digits.
    """
    largest = 2.0 ** max(1, math.ceil(math.log2(largest)))  # so that 1 - 1 / largest is exact
    half = math.ceil(math.log(4 / error) * math.log(16 * largest) / (4 * math.pi**2))
    step = scipy.special.ellipkm1(1 / largest) / (2 * half)
    sn, cn, dn, _ = scipy.special.ellipj((np.arange(half) + 0.5) * step, 1 - 1 / largest)
    shifts, weights = (sn / cn) ** 2, 2 / math.pi * step * dn / cn**2
    both = [*shifts, *(largest / shifts)], [*weights, *(weights * largest**0.5 / shifts)]
    rule = torch.tensor(both, dtype=torch.float64, device="cpu")
    return rule[0], rule[1]


class Downdate(NamedTuple):
    """I - `left`' `right`, a root of (I + U'U)^-1 for a few rows U (..., M, R).

    It is Andrews' form of the square-root Kalman update, in which no entry is large.
    """

    #: The Cholesky factor of I + U U'.
    lower: Tensor
    left: Tensor
    right: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> "Downdate":
        units = torch.eye(rows.shape[-2], dtype=rows.dtype, device=rows.device)
        lower = torch.linalg.cholesky(rows @ rows.mT + units)
        solve = partial(torch.linalg.solve_triangular, upper=False)
        return cls(lower, solve(lower, rows), solve(lower + units, rows))

    def whitened(self, columns: Tensor) -> Tensor:
        """`columns` (..., M, X), multiplied by the inverse of `lower`."""
        solved: Tensor = torch.linalg.solve_triangular(self.lower, columns, upper=False)
        return solved

    def times(self, rows: Tensor, transposed: bool = False) -> Tensor:
        """`rows` (..., N, R) times the root, or its transpose. Autograd follows it."""
        left, right = (self.right, self.left) if transposed else (self.left, self.right)
        return rows - rows @ left.to(rows).mT @ right.to(rows)


class Correction:
    """What rows with these `coordinates` change in a posterior. It remembers each ridge's work."""

    def __init__(self, eigenvalues: Tensor, coordinates: Tensor) -> None:
        self._values, self._rows = eigenvalues, coordinates
        self._freedoms: dict[float, float] = {}
        self._downdates: dict[float, Downdate] = {}
        self._rules: dict[float, tuple[Tensor, Tensor]] = {}

    def is_accurate(self, ridge: float) -> bool:
        """Whether float64 has the digits for so small a `ridge`."""
        squares = self._rows.square().sum(0)
        if float(self._values.max() + squares.sum()) >= _CONDITION * ridge:
            return False
        return float((squares / (self._values + ridge)).sum()) <= SURPRISE

    def _gain(self, ridge: Tensor | float) -> tuple[Tensor, Tensor]:
        """G = C (L + ridge)^-1, and the Cholesky factor of I + G C'. Ridges may be (N, 1, 1)."""
        gain = self._rows / (self._values + ridge)
        inner = gain @ self._rows.T
        inner.diagonal(0, -2, -1).add_(1)
        return gain, torch.linalg.cholesky(inner)

    def freedom(self, ridge: float) -> float:
        """The degrees of freedom that the rows add."""
        if ridge not in self._freedoms:
            gain, root = self._gain(ridge)
            self._freedoms[ridge] = ridge * float(torch.cholesky_solve(gain @ gain.T, root).trace())
        return self._freedoms[ridge]

    def mean(self, rhs: Tensor, targets: Tensor, ridge: float) -> Tensor:
        """The mean's coordinates (K, R), given the `rhs` without the rows, and their `targets`."""
        before, (gain, root) = rhs / (self._values + ridge), self._gain(ridge)
        return before + torch.cholesky_solve(targets - self._rows @ before.T, root).T @ gain

    def factor(self, before: Tensor, ridge: float) -> Tensor:
        """A covariance's factor (..., R), given that `before` the rows. Autograd follows it."""
        if ridge not in self._downdates:
            with torch.inference_mode(False):
                lower, left, right = Downdate.of(self._rows / (self._values + ridge).sqrt())
                self._downdates[ridge] = Downdate(lower, left.to(before), right.to(before))
        return self._downdates[ridge].times(before)

    def _rule(self, ridge: float, error: float) -> tuple[Tensor, Tensor]:
        """For each of N shifts: the shifted diagonal's inverse (N, 1, R), and a core (N, M, M)."""
        if ridge not in self._rules:
            largest = 1 + float(self._values.max() + self._rows.square().sum()) / ridge
            shifts, weights = inverse_root_rule(largest, error)
            ridges, step = ridge * (1 + shifts[:, None, None]), max(1, _PIECE // self._rows.numel())
            roots = torch.cat([self._gain(some)[1] for some in ridges.split(step)])
            units = torch.eye(len(self._rows), dtype=roots.dtype, device="cpu")
            cores = torch.linalg.solve_triangular(roots, units, upper=False)
            cores *= (ridge * weights).sqrt()[:, None, None]
            self._rules[ridge] = 1 / (self._values + ridges), cores
        return self._rules[ridge]

    def off_root(self, inside: Tensor, ridge: float) -> Tensor:
        """`inside` (N, R) times what the rows take off the covariance's symmetric square root.

        That is not of low rank, but it is a short sum of shifted inverses, each of which is.
        Samples drawn through the symmetric root are those that a new decomposition would give.
        """
        rule = self._rule(ridge, max(1e-13, torch.finfo(inside.dtype).eps))
        device = "cpu" if inside.is_mps else inside.device
        inverses, cores, rows = (part.to(device) for part in (*rule, self._rows))
        out, step = torch.empty_like(inside), max(1, at_once(_PIECE, 24) // inverses.numel())
        for some, target in zip(inside.split(step), out.split(step), strict=True):
            solved = (some.to(rows) * inverses) @ rows.T @ cores.mT @ cores
            target.copy_((solved @ rows).mul_(inverses).sum(0))
        return out
