"""The eigenvectors of J'J, which give the posterior in closed form at any prior and any noise."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._jacobian.features import Head
from .._runtime.files import Json, Placed, Tensors
from .._runtime.scratch import at_once
from .correction import Correction, Pending, extended
from .summed import AtRidge, Estimate, Summed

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

    Once rows have been `summed`, J'J is no longer diagonal in the basis, and `eigenvalues` is only
    its diagonal. Those two methods then mean nothing, and each ridge takes a factorisation.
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
    summed: Summed | None = None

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

    @property
    def is_decomposed(self) -> bool:
        """Whether `eigenvalues` are those of all the rows."""
        return self.pending is None and self.summed is None

    @cached_property
    def _at_ridges(self) -> dict[float, AtRidge]:
        return {}

    def _at(self, ridge: float) -> AtRidge:
        assert self.summed is not None
        if ridge not in self._at_ridges:
            rows = self.pending.coordinates if self.pending else self.eigenvalues[None][:0]
            factor = self.summed.factor(ridge, self.basis.dtype)
            self._at_ridges[ridge] = AtRidge(factor, ridge, rows)
        return self._at_ridges[ridge]

    @cached_property
    def diagonal(self) -> Tensor:
        """The diagonal of J'J in the basis."""
        added = 0 if self.pending is None else self.pending.coordinates.square().sum(0)
        return self.eigenvalues + added

    def estimate(self, ridges: Iterable[float]) -> Estimate:
        """Return an estimate of `freedom` that is exact at these `ridges`."""
        return Estimate.through(self.diagonal, {at: self.freedom(at) for at in ridges})

    @cached_property
    def trace(self) -> float:
        """The trace of J'J, less what was truncated."""
        added = 0.0 if self.pending is None else float(self.pending.coordinates.square().sum())
        return float(self.eigenvalues.sum()) + added

    def is_accurate(self, ridge: float) -> bool:
        """Whether the spectrum is accurate at `ridge` without decomposing its pending rows."""
        return self._correction is None or self._correction.is_accurate(ridge)

    def freedom(self, ridge: float) -> float:
        """The degrees of freedom: the sum of eigenvalue / (eigenvalue + ridge).

        If `summed` rows have their own ridges, it is an estimate at any other.
        """
        if self.summed is not None:
            if ridge in (own_ridges := self.summed.ridges) or not own_ridges:
                return self._at(ridge).freedom
            return self.estimate(own_ridges).freedom(ridge)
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
        if self.summed is not None:
            return self._at(ridge).mean(self.projected_rhs, self.pending and self.pending.targets)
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

    def summed_up(self, ridges: tuple[float, ...] = ()) -> "Spectrum":
        """Return it with any pending rows `summed`, to be solved at these `ridges`."""
        summed, pending = self.summed, self.pending
        if pending is None:
            assert summed is not None
            return replace(self, summed=Summed(summed.gram, ridges))
        gram = kernels.product(pending.coordinates.T, pending.coordinates)
        if summed is None:
            gram.diagonal().add_(self.eigenvalues)
        else:
            gram[: len(summed.gram), : len(summed.gram)] += summed.gram
        return replace(
            self,
            eigenvalues=gram.diagonal().clone(),
            projected_rhs=None if self.projected_rhs is None else self.whole_rhs(),
            pending=None,
            summed=Summed(gram, ridges),
        )

    def equivalent_rows(self, columns: int = 0) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Yield rows (M, W) and targets (M, K) that have the data's J'J and J'r.

        They come few enough at a time that each row may grow to this many `columns`.
        """
        step = max(1, at_once(_PIECE, 16) // max(columns, self.basis.shape[1]))
        yield from self._diagonal_rows(step) if self.summed is None else self._summed_rows(step)
        if self.pending is not None:
            yield self.pending.rows.to(self.basis), self.pending.targets

    def _summed_rows(self, step: int) -> Iterator[tuple[Tensor, Tensor | None]]:
        assert self.summed is not None
        root, targets = self.summed.root(self.projected_rhs)
        for at in (slice(start, start + step) for start in range(0, len(root), step)):
            rows = kernels.matmul(root[at].to(self.basis), self.basis[: len(root)])
            yield rows, None if targets is None else targets[at]

    def _diagonal_rows(self, step: int) -> Iterator[tuple[Tensor, Tensor | None]]:
        roots, rhs = self.eigenvalues.sqrt()[:, None], self.projected_rhs
        kept = torch.arange(len(roots), device="cpu")
        if self.height <= self.basis.shape[1]:  # with more, rows of zeros keep the basis whole
            kept = kept[self.eigenvalues > 0]
        for some in kept.split(step) if len(kept) else ():
            rows = self.basis[some].mul_(roots[some].to(self.basis))
            targets = None if rhs is None else (rhs.T[some] / roots[some]).where(roots[some] > 0, 0)
            yield rows, targets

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
        if self.summed is not None:
            inside = self._at(ridge).root(inside)
        else:
            inside = inside * self._kept(ridge)[0].sqrt()
            if self._correction is not None:
                inside = self._correction.factor(inside, ridge)
        return torch.cat((inside, outside), 1) if outside.numel() else inside

    def variance(self, rows: Tensor, ridge: float) -> Tensor:
        """Return the variance of each of `rows` (M, W), from the directions the data determine."""
        if not self.is_decomposed:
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

    def shrunk(self, rows: Tensor, ridge: float, transposed: bool = False) -> Tensor:
        """Return `rows` times a square F, or its transpose, where F F' is the covariance.

        F is symmetric unless rows have been `summed`.
        """
        inside, outside = self.split(rows)
        if self.summed is not None:
            inside = self._at(ridge).root(inside, transposed)
        else:
            less = None if self._correction is None else self._correction.off_root(inside, ridge)
            inside.mul_(self._kept(ridge)[0].sqrt())
            inside = inside if less is None else inside.sub_(less)
        rows = kernels.matmul(inside, self.basis)
        return rows.add_(outside) if outside.numel() else rows

    def state_dict(self) -> tuple[Json, Tensors]:
        tensors = {"basis": self.basis, "eigenvalues": self.eigenvalues}
        tensors |= {} if self.projected_rhs is None else {"pull": self.projected_rhs}
        tensors |= {} if self.pending is None else self.pending.state_dict()
        described: Json = {
            "head": self.head and self.head.describe(),
            "level": self.mean_sq_row_norm,
        }
        totals = {"height": self.height, "squares": self.squares, "truncated": self.truncated}
        if self.summed is not None:
            described["summed"], tensors["summed"] = self.summed.ridges, self.summed.gram
        return described | totals, tensors

    @classmethod
    def from_state_dict(cls, saved: Json, tensors: Tensors, placed: Placed) -> "Spectrum":
        head = saved["head"] and Head.described(saved["head"])
        rhs = tensors["pull"].clone() if "pull" in tensors else None
        basis, eigenvalues = placed(tensors["basis"]), tensors["eigenvalues"].clone()
        totals = saved["level"], saved["height"], saved["squares"], saved["truncated"]
        summed = None
        if "summed" in saved:
            summed = Summed(tensors["summed"].clone(), tuple(saved["summed"]))
        return cls(head, basis, eigenvalues, rhs, *totals, Pending.from_state_dict(tensors), summed)
