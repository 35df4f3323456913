"""The eigenvectors of J'J, which give the posterior in closed form at any prior and any noise."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._jacobian.features import Head
from .._runtime.files import Json, Placed, Tensors
from .._runtime.scratch import at_once
from .correction import Correction, Pending, extended

#: Entries of the rows that stand for a spectrum, written out at once.
_PIECE = 1 << 22
#: A direction that loses less of its variance than this many rounding units keeps the prior.
_UNDETERMINED = 64
#: A variance is found by subtraction if it is at least this share of the prior's.
_SUBTRACTED = 1 / 64


@dataclass(frozen=True)
class Spectrum:
    """The eigenvectors of J'J, as the rows of `basis` (R, W). Other directions keep the prior.

    With a `head`, they lie along the feature axis and serve each of K classes; otherwise W = P and
    K = 1. `eigenvalues` (R,) and `projected_rhs` (K, R), the coordinates of J'r, are float64, on
    the CPU. Variances here are for a prior_std of 1.

    Rows that are `pending` lie in the span of the basis, but are not in those two. The methods
    count them, except for `shrinkage` and `inverse_eigenvalues`.
    """

    head: Head | None
    basis: Tensor
    eigenvalues: Tensor
    projected_rhs: Tensor | None
    mean_sq_row_norm: float
    #: The number of rows of data, and the sum of their squared targets.
    height: int
    squares: float
    #: Whether eigenvalues were dropped for another reason than being zero.
    truncated: bool = False
    pending: Pending | None = None

    @classmethod
    def empty(cls, head: Head | None, width: int, like: Tensor, has_targets: bool) -> "Spectrum":
        """Return the spectrum of no data, in the dtype and on the device of `like`."""
        nothing = torch.zeros(head.classes if head else 1, 0, dtype=torch.float64, device="cpu")
        return cls(
            head, like.new_zeros(0, width), nothing[0], nothing if has_targets else None, 0, 0, 0
        )

    @property
    def classes(self) -> int:
        return self.head.classes if self.head else 1

    @cached_property
    def _by_ridge(self) -> dict[float, tuple[Tensor, Tensor]]:
        return {}

    @cached_property
    def _correction(self) -> Correction | None:
        return self.pending and Correction(self.eigenvalues, self.pending.coordinates)

    @cached_property
    def trace(self) -> float:
        """The trace of J'J, less what was truncated."""
        added = 0.0 if self.pending is None else float(self.pending.coordinates.square().sum())
        return float(self.eigenvalues.sum()) + added

    def is_accurate(self, ridge: float) -> bool:
        """Whether the spectrum is accurate at `ridge` without decomposing its pending rows."""
        return self._correction is None or self._correction.is_accurate(ridge)

    def freedom(self, ridge: float) -> float:
        """The degrees of freedom: the sum of eigenvalue / (eigenvalue + ridge)."""
        own = float(self.eigenvalues @ self.inverse_eigenvalues(ridge))
        return own if self._correction is None else own + self._correction.freedom(ridge)

    def whole_rhs(self) -> Tensor:
        """`projected_rhs`, with the pending rows' share."""
        assert self.projected_rhs is not None
        if self.pending is None or self.pending.targets is None:
            return self.projected_rhs
        return self.projected_rhs + self.pending.targets.T @ self.pending.coordinates

    def mean(self, ridge: float) -> Tensor:
        """The coordinates of the posterior's mean, (K, R)."""
        assert self.projected_rhs is not None
        if self._correction is None:
            return self.projected_rhs * self.inverse_eigenvalues(ridge)
        assert self.pending is not None and self.pending.targets is not None
        return self._correction.mean(self.projected_rhs, self.pending.targets, ridge)

    def explained(self, ridge: float) -> float:
        """What the posterior's mean takes off the sum of the squared targets."""
        if self.projected_rhs is None:
            return 0.0
        mean = self.mean(ridge)
        return float((mean * (self.whole_rhs() + ridge * mean)).sum())

    def with_rows(self, rows: Tensor, targets: Tensor | None) -> "Spectrum":
        """Return it with `rows` (M, W) and `targets` (M, K) pending too, but not in its totals.

        The basis grows by what the rows have outside it, at eigenvalues of zero.
        """
        basis, coordinates = extended(self.basis, rows)
        new = Pending(rows, coordinates, None if targets is None else targets.cpu())
        padding, rhs = (0, len(basis) - len(self.basis)), self.projected_rhs
        if rhs is not None and self.pending is None:
            rhs = rhs * (self.eigenvalues > 0)  # the rest is rounding, and would now count
        return replace(
            self,
            basis=basis,
            eigenvalues=torch.nn.functional.pad(self.eigenvalues, padding),
            projected_rhs=None if rhs is None else torch.nn.functional.pad(rhs, padding),
            pending=new if self.pending is None else self.pending.joined(new),
        )

    def equivalent_rows(self, columns: int = 0) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Yield rows (M, W) and targets (M, K) that have the data's J'J and J'r.

        They come few enough at a time that each row may grow to this many `columns`.
        """
        step = max(1, at_once(_PIECE, 16) // max(columns, self.basis.shape[1]))
        roots, rhs = self.eigenvalues.sqrt()[:, None], self.projected_rhs
        kept = torch.arange(len(roots), device="cpu")
        if self.height <= self.basis.shape[1]:  # with more, rows of zeros keep the basis whole
            kept = kept[self.eigenvalues > 0]
        for some in kept.split(step) if len(kept) else ():
            rows = self.basis[some].mul_(roots[some].to(self.basis))
            targets = None if rhs is None else (rhs.T[some] / roots[some]).where(roots[some] > 0, 0)
            yield rows, targets
        if self.pending is not None:
            yield self.pending.rows.to(self.basis), self.pending.targets

    def to(self, device: torch.device) -> "Spectrum":
        if (basis := self.basis.to(device)) is self.basis:
            return self
        pending = self.pending and self.pending._replace(rows=self.pending.rows.to(device))
        return replace(self, basis=basis, pending=pending)

    def shrinkage(self, ridge: Tensor | float) -> Tensor:
        """The share of the prior's variance that each direction keeps."""
        return torch.where(self.eigenvalues > 0, ridge / (self.eigenvalues + ridge), 1)

    def inverse_eigenvalues(self, ridge: Tensor | float) -> Tensor:
        """1 / (eigenvalue + ridge), which turns `projected_rhs` into the mean's coordinates."""
        return torch.where(self.eigenvalues > 0, 1 / (self.eigenvalues + ridge), 0)

    def split(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's coordinates in the basis, and its remainder, so no squares cancel."""
        product = torch.matmul if rows.requires_grad else kernels.matmul
        inside = product(rows, self.basis.T)
        if len(self.basis) == self.basis.shape[1]:
            return inside, rows[:, :0]
        return inside, rows - product(inside, self.basis)

    def _kept(self, ridge: float) -> tuple[Tensor, Tensor]:
        """`shrinkage` on the device, and the leading directions that `variance` multiplies by."""
        if ridge not in self._by_ridge:
            kept, basis = self.shrinkage(ridge), self.basis
            count = max(1, int((1 - kept > _UNDETERMINED * torch.finfo(basis.dtype).eps).sum()))
            if len(basis) == basis.shape[1] < 2 * count:  # a whole basis needs no remainder
                count = len(basis)
            self._by_ridge[ridge] = kept.to(basis), basis[:count].T
        return self._by_ridge[ridge]

    def root(self, rows: Tensor, ridge: float) -> Tensor:
        """Return F, where F F' is the covariance of `rows` (M, W). Autograd follows it."""
        inside, outside = self.split(rows)
        inside = inside * self._kept(ridge)[0].sqrt()
        if self._correction is not None:
            inside = self._correction.factor(inside, ridge)
        return torch.cat((inside, outside), 1) if outside.numel() else inside

    def variance(self, rows: Tensor, ridge: float) -> Tensor:
        """Return the variance of each of `rows` (M, W), from the directions the data determine."""
        if self.pending is not None:
            return self.root(rows, ridge).square_().sum(1)
        kept, directions = self._kept(ridge)
        inside = kernels.matmul(rows, directions)
        if (count := directions.shape[1]) == directions.shape[0]:
            return inside.square_().mv(kept)
        whole, squares = kernels.norms(rows).square_(), inside.square()
        outside = whole - squares.sum(1)
        variance = squares.mv(kept[:count])
        # Where subtraction loses digits, a second product gives the remainder itself.
        unsure: Tensor | slice = slice(None)
        if rows.is_cpu:  # an accelerator would have to stop to say which rows those are
            unsure = (variance + outside < _SUBTRACTED * whole).nonzero()[:, 0]
        outside[unsure] = (
            (rows[unsure] - kernels.matmul(inside[unsure], directions.T)).square_().sum(1)
        )
        return variance.add_(outside)

    def shrunk(self, rows: Tensor, ridge: float) -> Tensor:
        """Return `rows` times the symmetric square root of the posterior's covariance."""
        inside, outside = self.split(rows)
        less = None if self._correction is None else self._correction.off_root(inside, ridge)
        inside.mul_(self._kept(ridge)[0].sqrt())
        rows = kernels.matmul(inside if less is None else inside.sub_(less), self.basis)
        return rows.add_(outside) if outside.numel() else rows

    def state_dict(self) -> tuple[Json, Tensors]:
        tensors = {"basis": self.basis, "eigenvalues": self.eigenvalues}
        tensors |= {} if self.projected_rhs is None else {"pull": self.projected_rhs}
        tensors |= {} if self.pending is None else self.pending.state_dict()
        described = {"head": self.head and self.head.describe(), "level": self.mean_sq_row_norm}
        totals = {"height": self.height, "squares": self.squares, "truncated": self.truncated}
        return described | totals, tensors

    @classmethod
    def from_state_dict(cls, saved: Json, tensors: Tensors, placed: Placed) -> "Spectrum":
        head = saved["head"] and Head.described(saved["head"])
        rhs = tensors["pull"].clone() if "pull" in tensors else None
        basis, eigenvalues = placed(tensors["basis"]), tensors["eigenvalues"].clone()
        totals = saved["level"], saved["height"], saved["squares"], saved["truncated"]
        return cls(head, basis, eigenvalues, rhs, *totals, Pending.from_state_dict(tensors))
