"""Many rows more than a spectrum was decomposed with, taken in by a Cholesky factor.

Their sum makes J'J a dense matrix in the spectrum's basis. Factorising that takes a small share of
an eigendecomposition's time, but serves only one ridge. Later rows are taken in by Woodbury's
identity, as they are beside a diagonal.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from .. import _kernels as kernels
from .correction import Downdate

#: A factor may be in float32 if no diagonal entry times that of the inverse is more than this.
_WELL_SCALED = 64
#: The most ridges whose factors are kept.
_KEPT = 2
#: The side of the largest triangle that is inverted by a solve.
_SOLVED = 128
#: From this side, SciPy's quicker routines repay the time that they take to import.
_BY_SCIPY = 2000


def _inverted(upper: Tensor) -> Tensor:
    """Invert an `upper` triangle in place. A solve against the identity takes far longer."""
    if len(upper) <= _SOLVED:
        units = torch.eye(len(upper), dtype=upper.dtype, device=upper.device)
        return upper.copy_(torch.linalg.solve_triangular(upper, units, upper=True))
    half = len(upper) // 2
    first, last = _inverted(upper[:half, :half]), _inverted(upper[half:, half:])
    corner = upper[:half, half:]
    corner.copy_(kernels.matmul(kernels.matmul(first, corner), last)).neg_()
    return upper


def inverse_root_(matrix: Tensor) -> Tensor | None:
    """An upper triangular T with T T' = `matrix`^-1, or None if it is not positive definite.

    `matrix` may be overwritten.
    """
    if matrix.is_cpu and len(matrix) >= _BY_SCIPY:
        array = matrix.numpy().T
        factorise, invert = scipy.linalg.get_lapack_funcs(("potrf", "trtri"), (array,))
        lower, failed = factorise(array, lower=True, overwrite_a=True)
        return None if failed else torch.from_numpy(invert(lower, True, overwrite_c=True)[0].T)
    lower, failed = torch.linalg.cholesky_ex(matrix.T)
    return None if failed else _inverted(lower.T)


def _inverse_factor(gram: Tensor, ridge: float, dtype: torch.dtype) -> Tensor | None:
    """`inverse_root_` of `gram` / `ridge` + I, if `dtype` has the digits."""
    matrix = gram.to(dtype, copy=True).div_(ridge)
    diagonal = matrix.diagonal().add_(1).clone()
    if (upper := inverse_root_(matrix)) is None:
        return None
    scaled = (diagonal * kernels.norms(upper).square()).max()
    return upper if dtype == torch.float64 or scaled <= _WELL_SCALED else None


class _Factor:
    """A root T of the covariance before any pending rows. Later coordinates keep the prior."""

    def __init__(self, upper: Tensor) -> None:
        self._upper, self._placed = upper, {(upper.dtype, upper.device): upper}
        self.freedom = len(upper) - float(kernels.norms(upper).double().square().sum())
        self._last: tuple[Tensor, Tensor, Tensor] | None = None

    def times(self, rows: Tensor, transposed: bool = False) -> Tensor:
        """`rows` times T or its transpose, in their own dtype. Autograd follows it."""
        if (key := (rows.dtype, rows.device)) not in self._placed:
            with torch.inference_mode(False):
                self._placed[key] = self._upper.to(rows.device, rows.dtype)
        upper, side = self._placed[key], len(self._upper)
        product = torch.matmul if rows.requires_grad else kernels.matmul
        own = product(rows[:, :side], upper.T if transposed else upper)
        return own if rows.shape[1] == side else torch.cat((own, rows[:, side:]), 1)

    def solved(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """`rows` times T, and times T T', in float64."""
        white = self.times(rows.to(self._upper.dtype))
        return white.double(), self.times(white, transposed=True).double()

    def pending(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """`solved`, without repeating the work on any rows that began the last call's."""
        known: list[Tensor] = [rows[:0]] * 3
        if (last := self._last) and last[0].shape[1] <= rows.shape[1]:
            padding = 0, rows.shape[1] - last[0].shape[1]
            padded = [torch.nn.functional.pad(part, padding) for part in last]
            known = padded if torch.equal(padded[0], rows[: len(last[0])]) else known
        new = self.solved(rows[len(known[0]) :])
        white, solved = (torch.cat(both) for both in zip(known[1:], new, strict=True))
        self._last = rows, white, solved
        return white, solved


@dataclass(frozen=True)
class Summed:
    """J'J in the first rows of a spectrum's basis, in float64 on the CPU."""

    gram: Tensor
    #: The ridges at which the variance and the mean are solved, once those have been chosen.
    ridges: tuple[float, ...] = ()

    @cached_property
    def _factors(self) -> dict[float, _Factor]:
        return {}

    def factor(self, ridge: float, dtype: torch.dtype) -> _Factor:
        """Return the factor at `ridge`, at least as precise as `dtype`."""
        if (found := (held := self._factors).get(ridge)) is None:
            with torch.inference_mode(False):
                upper = None
                if dtype != torch.float64:
                    upper = _inverse_factor(self.gram, ridge, torch.float32)
                upper = _inverse_factor(self.gram, ridge, torch.float64) if upper is None else upper
                assert upper is not None  # `Spectrum.is_accurate` rules out so small a ridge
                found = _Factor(upper)
            if len(held) >= _KEPT:
                held.clear()
            held[ridge] = found
        return found

    def root(self, rhs: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return square rows Z with Z'Z = `gram`, and targets (R, K) that give the `rhs` (K, R)."""
        sizes = self.gram.diagonal().sqrt().clamp_min(1e-150)
        scaled = (self.gram / sizes).div_(sizes[:, None]).numpy()
        upper, pivots, rank, _ = scipy.linalg.lapack.dpstrf(scaled.T, overwrite_a=True)
        order = torch.from_numpy(pivots - 1).long()
        upper = torch.from_numpy(upper)[:rank].triu().mul_(sizes[order])
        rows = torch.zeros_like(self.gram)
        rows[:rank, order] = upper
        if rhs is None:
            return rows, None
        targets = rhs.new_zeros(len(rows), len(rhs))
        own = rhs.T[order[:rank]]
        targets[:rank] = torch.linalg.solve_triangular(upper[:, :rank].T, own, upper=False)
        return rows, targets


class AtRidge:
    """The posterior at one `ridge`: that of a `factor`, and of pending rows' `coordinates`."""

    def __init__(self, factor: _Factor, ridge: float, coordinates: Tensor) -> None:
        self._factor, self._ridge, self._rows = factor, ridge, coordinates
        with torch.inference_mode(False):
            white, solved = factor.pending(coordinates)
            self._downdate = Downdate.of(white / ridge**0.5)
            self._gain = self._downdate.whitened(solved / ridge**0.5)
        self.freedom = factor.freedom + float(self._gain.square().sum())

    def mean(self, rhs: Tensor, targets: Tensor | None) -> Tensor:
        """The mean's coordinates (K, R), given the `rhs` without the rows, and their `targets`."""
        before = self._factor.solved(rhs / self._ridge)[1]
        if targets is None:
            return before
        misses = self._downdate.whitened(targets - self._rows @ before.T)
        return before + misses.T @ self._gain / self._ridge**0.5

    def root(self, inside: Tensor, transposed: bool = False) -> Tensor:
        """`inside` (N, R) times a root of the covariance, or its transpose. Autograd follows it."""
        if transposed:
            return self._factor.times(self._downdate.times(inside, True), True)
        return self._downdate.times(self._factor.times(inside))


class Estimate(NamedTuple):
    """Degrees of freedom at any ridge, from J'J's `diagonal` and their true value at a few."""

    diagonal: Tensor
    #: Rising ridges, and at each the true value over what the diagonal alone gives.
    ridges: tuple[float, ...] = (1.0,)
    ratios: tuple[float, ...] = (1.0,)

    @classmethod
    def through(cls, diagonal: Tensor, known: dict[float, float]) -> "Estimate":
        """Return the estimate that agrees with the `known` value at each of some ridges."""
        ridges, plain = tuple(sorted(known)), cls(diagonal)
        return cls(diagonal, ridges, tuple(known[at] / plain.freedom(at) for at in ridges))

    @property
    def trace(self) -> float:
        return float(self.diagonal.sum())

    def freedom(self, ridge: float) -> float:
        ratio = np.interp(np.log(ridge), np.log(self.ridges), self.ratios)
        return float(ratio) * float((self.diagonal / (self.diagonal + ridge)).sum())
