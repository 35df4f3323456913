"""A posterior in closed form: the eigenvectors of J'J, good for any prior and any noise."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._jacobian import Jacobian
from .._jacobian.features import Features, Head
from .._runtime.memory import allocate_padded, padded
from .._runtime.ranks import Ranks
from .._runtime.scratch import at_once
from .correction import Correction, Pending, extended
from .form import Candidates, Factor, Json, Moments, Scales, Tensors
from .samples import Samples

#: Entries of the state; each is copied a few times on the way.
_DRAWN_AT_ONCE = 1 << 22
#: The ridges that calibration tries, as multiples of the mean square row of J.
_RIDGES = 10 ** torch.arange(-8, 2.01, 0.25, dtype=torch.float64, device="cpu")
#: What calibration holds of an error and a variance at one ridge, with their copies.
CANDIDATE_BYTES = 32


@dataclass(frozen=True)
class Spectrum:
    """The eigenvectors of J'J, as the rows of `basis` (R, W). Other directions keep the prior.

    With a `head`, they lie along the feature axis and serve each of K classes; otherwise W = P and
    K = 1. `eigenvalues` (R,) and `projected_rhs` (K, R), the coordinates of J'r, are float64, on
    the CPU. Variances here are for a prior_std of 1.

    Rows that are `pending` lie in the span of the basis, but are not in those two. The methods
    count them, except for `shrinkage`, `inverse_eigenvalues` and `at_ridges`.
    """

    head: Head | None
    basis: Tensor
    eigenvalues: Tensor
    projected_rhs: Tensor | None
    mean_sq_row_norm: float
    #: How many rows it is of, and the sum of their squared targets, which an older file lacks.
    height: int
    squares: float | None
    #: Whether eigenvalues were dropped for another reason than being zero.
    truncated: bool = False
    pending: Pending | None = None

    @cached_property
    def _correction(self) -> Correction | None:
        return self.pending and Correction(self.eigenvalues, self.pending.coordinates)

    @cached_property
    def trace(self) -> float:
        """Of J'J, less what was truncated."""
        added = 0.0 if self.pending is None else float(self.pending.coordinates.square().sum())
        return float(self.eigenvalues.sum()) + added

    def is_accurate(self, ridge: float) -> bool:
        """Whether it can be used at `ridge` with its rows left pending."""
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
        """With `rows` (M, W) and their `targets` (M, K) pending too. Its totals do not gain them.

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

    def equivalent_rows(self, step: int) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Rows (at most `step`, W) and targets (`step`, K) that have the data's J'J and J'r."""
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
        basis = self.basis.to(device)
        return self if basis is self.basis else replace(self, basis=basis)

    def shrinkage(self, ridge: Tensor | float) -> Tensor:
        """The share of the prior's variance that each direction keeps."""
        return torch.where(self.eigenvalues > 0, ridge / (self.eigenvalues + ridge), 1)

    def inverse_eigenvalues(self, ridge: Tensor | float) -> Tensor:
        """1 / (eigenvalue + ridge), which turns `projected_rhs` into the mean's coordinates."""
        return torch.where(self.eigenvalues > 0, 1 / (self.eigenvalues + ridge), 0)

    def ridges_to_try(self) -> Tensor:
        return _RIDGES * self.mean_sq_row_norm

    def draw(
        self, offsets: Tensor, seed: int, scales: Scales, first: int, for_mean: float | None = None
    ) -> None:
        """Write the deviations of samples from `first` on and, if there are targets, the mean.

        The mean may have a ridge of its own, `for_mean`.
        """
        samples = offsets if self.projected_rhs is None else offsets[:-1]
        kernels.fill_normal(samples, seed, scales.prior_std, first)
        for some in samples.split(
            max(1, at_once(_DRAWN_AT_ONCE, 5 * samples.element_size()) // samples.shape[1])
        ):
            rows = some if self.head is None else self.head.gather(some)
            self._write(some, self.shrunk(rows, scales.ridge))
        if self.projected_rhs is not None:
            mean = self.mean(for_mean or scales.ridge).to(self.basis)
            self._write(offsets[-1:].zero_(), mean @ self.basis)

    def _write(self, state: Tensor, rows: Tensor) -> None:
        if self.head is None:
            state.copy_(rows)
        else:
            self.head.scatter(state, rows)

    def _split(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's coordinates in the basis, and its remainder, so that no squares cancel."""
        product = torch.matmul if rows.requires_grad else kernels.matmul
        inside = product(rows, self.basis.T)
        if len(self.basis) == self.basis.shape[1]:
            return inside, rows[:, :0]
        return inside, rows - product(inside, self.basis)

    def _split_dense(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """As `_split`, for M whole rows of J: coordinates (M, K, R), and M rows of what is left."""
        if self.head is None:
            inside, outside = self._split(rows)
            return inside[:, None], outside
        inside, outside = self._split(self.head.gather(rows))
        elsewhere = torch.ones_like(rows[:1])
        self.head.scatter(elsewhere, torch.zeros_like(self.head.gather(elsewhere)))
        left = outside.reshape(len(rows), -1), rows[:, elsewhere[0] > 0]
        return inside.unflatten(0, (len(rows), -1)), torch.cat(left, 1)

    def _pieces(
        self, jacobian: Jacobian, rows: Tensor | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        if (features := jacobian.features) and features.head == self.head:
            inside, outside = self._split(features.features)
            return iter([(inside[:, None], outside)])
        return map(self._split_dense, jacobian.dense_chunks(rows))

    def _per_output(self, jacobian: Jacobian, values: Tensor, power: int) -> Tensor:
        """Values (G, rows of the pieces, 1 or K) as (G, M), times that power of any slopes."""
        features = jacobian.features
        if features is None or features.head != self.head:
            return values.sum(2)
        values = values.expand(-1, -1, features.classes)
        return features.by_output(
            values if features.slopes is None else values * features.slopes**power
        )

    def at_ridges(
        self, jacobian: Jacobian, ridges: Tensor, for_mean: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """M of the outputs, and their mean of J D and its variance, both (G, M), at G ridges.

        They are all of the outputs, or a random few if the budget is too small for that.
        """
        assert self.projected_rhs is not None and self.pending is None
        term = features if (features := jacobian.features) and features.head == self.head else None
        entries = torch.arange(jacobian.n_rows, device=jacobian.output.device)
        height, rows = len(term.features) if term else jacobian.n_rows, None
        if (
            most := at_once(height, CANDIDATE_BYTES * len(ridges) * len(entries) / height)
        ) < height:
            order = torch.randperm(height, generator=torch.Generator().manual_seed(0), device="cpu")
            rows = order[:most].to(entries.device)
            entries = (term.by_feature(entries[None])[0] if term else entries)[rows].flatten()
            if term:
                slopes = None if term.slopes is None else term.slopes[rows]
                term = Features(term.head, term.features[rows], slopes, 1)
                jacobian = Jacobian.of(
                    jacobian.output.flatten()[entries], jacobian.n_params, None, term
                )
        shrinkage = self.shrinkage(ridges[:, None]).to(self.basis)
        inverse = self.inverse_eigenvalues(for_mean[:, None]).to(self.basis)
        rhs = self.projected_rhs.to(self.basis)
        means, variances = [], []
        for inside, outside in self._pieces(jacobian, rows):
            means.append((inside * rhs) @ inverse.T)
            variances.append(inside.square().sum(1) @ shrinkage.T + outside.square().sum(1, True))
        return (
            entries,
            self._per_output(jacobian, torch.cat(means).permute(2, 0, 1), 1),
            self._per_output(jacobian, torch.cat(variances).T[..., None], 2),
        )

    def _factor(self, inside: Tensor, outside: Tensor, ridge: float) -> Tensor:
        inside = inside * self.shrinkage(ridge).sqrt().to(inside)
        if self._correction is not None:
            inside = self._correction.factor(inside, ridge)
        return torch.cat((inside.flatten(1), outside), 1)

    def shrunk(self, rows: Tensor, ridge: float) -> Tensor:
        """`rows` times the symmetric square root of the posterior's covariance."""
        inside, outside = self._split(rows)
        less = None if self._correction is None else self._correction.off_root(inside, ridge)
        inside.mul_(self.shrinkage(ridge).sqrt().to(inside))
        rows = kernels.matmul(inside if less is None else inside.sub_(less), self.basis)
        return rows.add_(outside) if outside.numel() else rows

    def independent_variance(self, jacobian: Jacobian, scales: Scales) -> Tensor | None:
        """As `Form.independent_variance`."""
        term = jacobian.features
        if term is None or term.head != self.head or term.slopes is not None:
            return None
        if term.positions > 1 or term.classes != jacobian.output.shape[-1]:
            return None
        factor = self._factor(*self._split(term.features), scales.ridge)
        return factor.square().sum(1) * scales.prior_std**2

    def variance(
        self, jacobian: Jacobian, scales: Scales, jointly: bool
    ) -> tuple[Tensor, Factor | None]:
        """The variance of J D, shaped as the output, and if `jointly` its covariance's factor."""
        variances, factors = [], []
        for piece in self._pieces(jacobian):
            factor = self._factor(*piece, scales.ridge).mul_(scales.prior_std)
            variances.append(factor.square().sum(1))
            factors += [factor] if jointly else []
        variance = self._per_output(jacobian, torch.cat(variances)[None, :, None], 2)[0]
        variance = variance.view(jacobian.output.shape)
        if not jointly:
            return variance, None
        rows, features = torch.cat(factors), jacobian.features
        if features is None or features.head != self.head:
            return variance, Factor.of(rows)
        classes = torch.arange(features.classes, device=rows.device).expand(1, len(rows), -1)
        by_output = self._per_output(jacobian, rows.T[..., None], 1).T
        return variance, Factor(by_output, features.by_output(classes)[0])

    def factor_of(self, rows: Tensor, ridge: float) -> Tensor:
        """A factor of the covariance, for whole rows of J. Autograd follows it."""
        return self._factor(*self._split_dense(rows), ridge)

    def state_dict(self) -> tuple[Json, Tensors]:
        tensors = {"basis": self.basis, "eigenvalues": self.eigenvalues}
        tensors |= {} if self.projected_rhs is None else {"pull": self.projected_rhs}
        tensors |= {} if self.pending is None else self.pending.state_dict()
        described = {"head": self.head and self.head.describe(), "level": self.mean_sq_row_norm}
        totals = {"height": self.height, "squares": self.squares, "truncated": self.truncated}
        return described | totals, tensors

    @classmethod
    def from_state_dict(
        cls, described: Json, tensors: Tensors, placed: Callable[[Tensor], Tensor]
    ) -> "Spectrum":
        head = described["head"] and Head.described(described["head"])
        rhs = tensors["pull"].clone() if "pull" in tensors else None
        basis, eigenvalues = placed(tensors["basis"]), tensors["eigenvalues"].clone()
        level, squares = described["level"], described.get("squares")
        height = described.get("height") or max(1, round(float(eigenvalues.sum()) / level))
        truncated, pending = described.get("truncated", False), Pending.from_state_dict(tensors)
        return cls(head, basis, eigenvalues, rhs, level, height, squares, truncated, pending)


@dataclass(frozen=True, kw_only=True)
class LowRank(Samples):
    """An exact posterior: a `spectrum`, and samples drawn from it at the present scales."""

    exact: ClassVar[bool] = True

    spectrum: Spectrum

    def independent_variance(self, jacobian: Jacobian) -> Tensor | None:
        return self.spectrum.independent_variance(jacobian, self.scales)

    def moments(self, jacobian: Jacobian, jointly: bool) -> Moments:
        moments, output = super().moments(jacobian, jointly), jacobian.output
        moments.exact = True
        moments.variance, moments.factor = self.spectrum.variance(jacobian, self.scales, jointly)
        if (features := jacobian.features) and features.head == self.spectrum.head:
            moments.independent = len(features.features) == len(output)
        return moments

    def factor_of(self, rows: Tensor) -> Tensor:
        return self.spectrum.factor_of(rows, self.scales.ridge) * self.scales.prior_std

    def candidates(self, jacobian: Jacobian) -> Candidates:
        ridges = self.spectrum.ridges_to_try()
        entries, means, variances = self.spectrum.at_ridges(jacobian, ridges, ridges)
        return Candidates(
            entries.cpu(), means, variances.cpu().double() * self.fitted_scales.prior_std**2
        )

    def noises(self, mean_variance: float) -> Tensor:
        return self.spectrum.ridges_to_try() * self.fitted_scales.prior_std**2

    def rescaled(self, factor: float, noise_std: float) -> "LowRank":
        scales = Scales(factor * self.fitted_scales.prior_std, noise_std)
        like = self.offsets
        offsets = allocate_padded(like.shape, like.dtype, like.device, zero=False)
        self.spectrum.draw(offsets, self.seed, scales, self.shard.rows.start)
        return replace(self, calibrated=scales, offsets=offsets)

    def to(self, device: torch.device) -> "LowRank":
        return replace(
            self, offsets=padded(self.offsets, device), spectrum=self.spectrum.to(device)
        )

    def state_dict(self) -> tuple[Json, Tensors]:
        header, tensors = super().state_dict()
        header["fitted"]["prior_std"] = self.scales.prior_std
        header["spectrum"], more = self.spectrum.state_dict()
        return header, tensors | more

    @classmethod
    def from_state_dict(
        cls, header: Json, tensors: Tensors, ranks: Ranks, placed: Callable[[Tensor], Tensor]
    ) -> "LowRank | None":
        if not (described := header.get("spectrum")):
            return None
        samples = Samples.from_state_dict(header, tensors, ranks, placed)
        return cls(**vars(samples), spectrum=Spectrum.from_state_dict(described, tensors, placed))
