"""A posterior in closed form: the eigenvectors of J'J, good for any prior and any noise."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._jacobian import Head, Jacobian

#: Entries of the state; each is copied a few times on the way.
_DRAWN_AT_ONCE = 1 << 22


class Factor(NamedTuple):
    """Outputs in one group covary as the inner product of their rows, and otherwise not at all."""

    rows: Tensor
    groups: Tensor

    def covariance(self) -> Tensor:
        return (self.rows @ self.rows.T).mul_(self.groups[:, None] == self.groups)


@dataclass
class Spectrum:
    """`basis` (R, W) has orthonormal rows. Directions outside it keep the prior.

    With a `head`, it lies along the feature axis and serves each of K classes; otherwise W = P and
    K = 1. `eigenvalues` (R,) and `pull` (K, R), the coordinates of J'r, are float64, on the CPU.
    `level` is the mean square length of J's rows. Variances here are for a prior_std of 1, and a
    ridge is (noise_std / prior_std)^2.
    """

    head: Head | None
    basis: Tensor
    eigenvalues: Tensor
    pull: Tensor | None
    level: float

    def shares(self, ridge: Tensor | float) -> Tensor:
        """How much of the prior's variance each direction keeps."""
        return torch.where(self.eigenvalues > 0, ridge / (self.eigenvalues + ridge), 1)

    def gains(self, ridge: Tensor | float) -> Tensor:
        """What turns `pull` into the coordinates of the mean."""
        return torch.where(self.eigenvalues > 0, 1 / (self.eigenvalues + ridge), 0)

    def draw(self, offsets: Tensor, seed: int, prior_std: float, ridge: float, first: int) -> None:
        """Write the deviations of samples from `first` on and, if there is a `pull`, the mean."""
        samples = offsets if self.pull is None else offsets[:-1]
        kernels.fill_normal(samples, seed, prior_std, first)
        scales = self.shares(ridge).sqrt().to(samples)
        for some in samples.split(max(1, _DRAWN_AT_ONCE // samples.shape[1])):
            inside, outside = self._split(some if self.head is None else self.head.gather(some))
            rows = kernels.matmul(inside.mul_(scales), self.basis)
            self._write(some, rows.add_(outside) if outside.numel() else rows)
        if self.pull is not None:
            mean = (self.pull * self.gains(ridge)).to(self.basis) @ self.basis
            self._write(offsets[-1:].zero_(), mean)

    def _write(self, state: Tensor, rows: Tensor) -> None:
        if self.head is None:
            state.copy_(rows)
        else:
            self.head.scatter(state, rows)

    def _split(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Coordinates in the basis, and what is left: a vector, so that no squares cancel."""
        product = torch.matmul if rows.requires_grad else kernels.matmul
        inside = product(rows, self.basis.T)
        if len(self.basis) == self.basis.shape[1]:
            return inside, rows[:, :0]
        return inside, rows - product(inside, self.basis)

    def _split_dense(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """For M whole rows of J: (M, K, R), and M rows of what is left."""
        if self.head is None:
            inside, outside = self._split(rows)
            return inside[:, None], outside
        inside, outside = self._split(self.head.gather(rows))
        elsewhere = torch.ones_like(rows[:1])
        self.head.scatter(elsewhere, torch.zeros_like(self.head.gather(elsewhere)))
        left = outside.reshape(len(rows), -1), rows[:, elsewhere[0] > 0]
        return inside.unflatten(0, (len(rows), -1)), torch.cat(left, 1)

    def _pieces(self, jacobian: Jacobian) -> Iterator[tuple[Tensor, Tensor]]:
        if (features := jacobian.features) and features.head == self.head:
            inside, outside = self._split(features.features)
            return iter([(inside[:, None], outside)])
        return map(self._split_dense, jacobian.dense())

    def _per_output(self, jacobian: Jacobian, values: Tensor, power: int) -> Tensor:
        """Values (G, rows of the pieces, 1 or K) as (G, M), times that power of any slopes."""
        features = jacobian.features
        if features is None or features.head != self.head:
            return values.sum(2)
        values = values.expand(-1, -1, features.classes)
        return features.by_output(
            values if features.slopes is None else values * features.slopes**power
        )

    def moments(self, jacobian: Jacobian, ridges: Tensor) -> tuple[Tensor, Tensor]:
        """The mean of J D and its variance, both (G, M), at each of G ridges. Needs a `pull`."""
        assert self.pull is not None
        shares = self.shares(ridges[:, None]).to(self.basis)
        gains, pull = self.gains(ridges[:, None]).to(self.basis), self.pull.to(self.basis)
        means, variances = [], []
        for inside, outside in self._pieces(jacobian):
            means.append((inside * pull) @ gains.T)
            variances.append(inside.square().sum(1) @ shares.T + outside.square().sum(1, True))
        return (
            self._per_output(jacobian, torch.cat(means).permute(2, 0, 1), 1),
            self._per_output(jacobian, torch.cat(variances).T[..., None], 2),
        )

    def _factor(self, inside: Tensor, outside: Tensor, ridge: float) -> Tensor:
        return torch.cat(((inside * self.shares(ridge).sqrt().to(inside)).flatten(1), outside), 1)

    def variance(
        self, jacobian: Jacobian, ridge: float, jointly: bool
    ) -> tuple[Tensor, Factor | None]:
        """The variance of J D, (M,), and if `jointly` a factor of its covariance."""
        variances, factors = [], []
        for piece in self._pieces(jacobian):
            factor = self._factor(*piece, ridge)
            variances.append(factor.square().sum(1))
            factors += [factor] if jointly else []
        variance = self._per_output(jacobian, torch.cat(variances)[None, :, None], 2)[0]
        if not jointly:
            return variance, None
        rows, features = torch.cat(factors), jacobian.features
        if features is None or features.head != self.head:
            return variance, Factor(rows, torch.zeros_like(variance, dtype=torch.int64))
        classes = torch.arange(features.classes, device=rows.device).expand(1, len(rows), -1)
        by_output = self._per_output(jacobian, rows.T[..., None], 1).T
        return variance, Factor(by_output, features.by_output(classes)[0])

    def variance_of(self, rows: Tensor, ridge: float) -> Tensor:
        """As `variance`, for whole rows of J. Autograd follows it."""
        return self._factor(*self._split_dense(rows), ridge).square().sum(1)
