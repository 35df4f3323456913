"""The posterior of a last layer whose outputs weigh the same features differently.

An activation after the layer does that, as do missing labels and a noise for each output. The
outputs' weights are still independent, so each output has a small spectrum of its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._jacobian import Jacobian
from .._jacobian.features import Head
from .._runtime.files import Json, Placed, Tensors
from .._runtime.scratch import at_once
from .distribution import Candidates, Distribution, Factor, prior_draws, stacked
from .spectral import MOST_HELD, RIDGES, calibrated_rows

#: Entries of the outputs' roots that are held at once.
_PIECE = 1 << 22


class Totals(NamedTuple):
    """The number of training outputs, and the sums of their squared rows and squared targets."""

    labels: int = 0
    trace: float = 0.0
    squares: float = 0.0


@dataclass(frozen=True, kw_only=True)
class PerOutput(Distribution):
    """For each of K outputs, the eigenvectors of its own J'J, as the rows of `bases` (K, R, W).

    Other directions keep the prior, and a shorter basis is filled up with zeros. One basis,
    (1, R, W), may serve all. `eigenvalues` and `rhs`, the coordinates of J'r, are (K, R), in
    float64 on the CPU.
    """

    shares_root = False

    head: Head
    bases: Tensor
    eigenvalues: Tensor
    rhs: Tensor | None
    totals: Totals

    def __str__(self) -> str:
        return f"Exact for each output, of {self.labels:,} rows"

    def facts(self) -> dict[str, Any]:
        return {"solver": "Exact", "rows": self.labels, "bases": len(self.bases)}

    @property
    def labels(self) -> int:
        return self.totals.labels

    @property
    def mean_sq_row_norm(self) -> float:
        return self.totals.trace / self.labels

    def _kept(self, ridge: Tensor | float) -> Tensor:
        """The share of the prior's variance that each direction keeps."""
        return torch.where(self.eigenvalues > 0, ridge / (self.eigenvalues + ridge), 1)

    def coordinates(self, ridge: Tensor | float) -> Tensor:
        """Return the coordinates of the mean at `ridge`, (..., K, R)."""
        assert self.rhs is not None
        return torch.where(self.eigenvalues > 0, self.rhs / (self.eigenvalues + ridge), 0)

    # How well it fits its own data.

    def freedom(self, ridge: float) -> float:
        """Return the degrees of freedom, as a share of the labels."""
        return float((1 - self._kept(ridge)).sum()) / self.labels

    def misfit(self, ridge: float | None) -> float:
        """Return the mean square training residual at `ridge`; for None, the network's."""
        explained = 0.0
        if ridge is not None and self.rhs is not None:
            mean = self.coordinates(ridge)
            explained = float((mean * (self.rhs + ridge * mean)).sum())
        return max(0.0, self.totals.squares - explained) / self.labels

    def noise_variance(self, ridge: float | None, left_out: float) -> float:
        """Estimate the noise as `Spectral` does."""
        if not self.has_targets:
            return 0.0
        free = 1.0 if ridge is None else 1 - self.freedom(ridge)
        return max(left_out * free, self.misfit(ridge) / max(free, 1 / self.labels))

    # The mean, the root and the samples.

    @cached_property
    def is_whole(self) -> bool:
        """Whether every basis spans all the features."""
        return self.bases.shape[1] == self.bases.shape[2] and bool(self.bases[:, -1].any(1).all())

    @cached_property
    def _deviations(self) -> Tensor:
        """The standard deviation along each direction, (K, 1, R)."""
        with torch.inference_mode(False):
            kept = self._kept(self.scales.ridge)
            return (kept.sqrt() * self.scales.prior_std).to(self.bases)[:, None]

    @cached_property
    def _class_means(self) -> Tensor:
        """The mean of each output's weights, (K, W)."""
        return (self.coordinates(self.scales.ridge).to(self.bases)[:, None] @ self.bases)[:, 0]

    def _written(self, blocks: Tensor, coordinates: Tensor) -> Tensor:
        """Write `blocks` (K, T, W) to their places in `coordinates` (T, size)."""
        self.head.scatter(coordinates, blocks.transpose(0, 1).flatten(0, 1))
        return coordinates

    def _blocks(self, coordinates: Tensor) -> Tensor:
        """Each output's block of `coordinates` (T, size), as (K, T, W)."""
        return self.head.gather(coordinates).unflatten(0, (len(coordinates), -1)).transpose(0, 1)

    def mean(self) -> Tensor | None:
        if not self.has_targets:
            return None
        return self._written(self._class_means[:, None], self.bases.new_zeros(1, self.size))[0]

    def _split(self, rows: Tensor, at: slice) -> tuple[Tensor, Tensor]:
        """The coordinates of `rows` (k or 1, M, W) in the bases `at`, and what lies outside."""
        bases = self.bases if len(self.bases) == 1 else self.bases[at]
        inside = rows @ (bases[0] if len(bases) == 1 else bases).mT
        return inside, inside[..., :0] if self.is_whole else rows - inside @ bases

    def _root(self, rows: Tensor, at: slice = slice(None), symmetric: bool = False) -> Tensor:
        """`rows` (k or 1, M, W) times a root of the covariance of each of the outputs `at`."""
        inside, outside = self._split(rows, at)
        inside, outside = inside * self._deviations[at], outside * self.scales.prior_std
        if symmetric:
            inside = inside @ (self.bases[0] if len(self.bases) == 1 else self.bases[at])
        if self.is_whole:
            return inside
        if symmetric:
            return inside + outside
        return torch.cat((inside, outside.expand(len(inside), -1, -1)), 2)

    def _runs(self, entries: int) -> Iterator[slice]:
        """Runs of outputs, each of which takes this many `entries` of scratch."""
        step = max(1, at_once(_PIECE, 6 * self.bases.element_size()) // max(1, entries))
        return (slice(start, start + step) for start in range(0, self.head.classes, step))

    def class_roots(self, features: Tensor) -> Iterator[Tensor]:
        return (self._root(features[None], at) for at in self._runs(features.numel()))

    def root(self, rows: Tensor) -> Tensor:
        root = self._root(self._blocks(rows)).transpose(0, 1).flatten(1)
        if self.size == self.head.classes * self.head.width:
            return root
        elsewhere = torch.ones_like(rows[:1])
        self.head.scatter(elsewhere, torch.zeros_like(self.head.gather(elsewhere)))
        return torch.cat((root, rows[:, elsewhere[0] > 0] * self.scales.prior_std), 1)

    def _drawn(self) -> Iterator[Tensor]:
        for white in prior_draws(self, self.bases, 1.0):
            blocks = self._root(self._blocks(white), symmetric=True)
            yield self._written(blocks, white.mul_(self.scales.prior_std))

    @cached_property
    def _held(self) -> Tensor | None:
        if self.shard.samples * self.size > at_once(MOST_HELD, self.bases.element_size() / 2):
            return None
        return stacked(self._drawn(), self.shard.samples)

    def draws(self) -> Iterator[Tensor]:
        return self._drawn() if self._held is None else iter([self._held])

    # The outputs share their features, and so some of the work on them.

    def shift(self, jacobian: Jacobian) -> Tensor | None:
        if not self.has_targets or (term := jacobian.features) is None:
            return super().shift(jacobian)
        return term.per_output(kernels.matmul(term.features, self._class_means.T), 1)

    def row_norms(self, jacobian: Jacobian) -> Tensor:
        return term.norms() if (term := jacobian.head_term) else super().row_norms(jacobian)

    def variance(self, jacobian: Jacobian) -> Tensor:
        if (term := jacobian.head_term) is None:
            return super().variance(jacobian)
        if len(self.bases) > 1 or not jacobian.features:
            return term.per_output(term.squares(self.class_roots), 2)
        inside, outside = (part[0].square() for part in self._split(term.features[None], slice(1)))
        prior = outside.sum(1, True) * self.scales.prior_std**2
        return term.per_output(prior.addmm(inside, self._deviations[:, 0].square().T), 2)

    def factor(self, jacobian: Jacobian) -> Factor:
        if (term := jacobian.head_term) is None:
            return super().factor(jacobian)
        term = term.written()
        return Factor.by_class(term, self._root(term.features[None]))

    def noises(self, mean_variance: float) -> Tensor:
        return RIDGES * self.mean_sq_row_norm * self.fitted_scales.prior_std**2

    def candidates(self, jacobian: Jacobian) -> Candidates:
        entries, rows, term = calibrated_rows(jacobian, jacobian.head_term, len(RIDGES))
        ridges = (RIDGES * self.mean_sq_row_norm)[:, None, None]
        kept, solved = (
            table.to(self.bases).permute(1, 2, 0)
            for table in (self._kept(ridges), self.coordinates(ridges))
        )
        means, variances = [], []
        for some in (
            [term.features[None]] if term else map(self._blocks, jacobian.dense_chunks(rows))
        ):
            mean, variance = (some.new_empty(len(kept), some.shape[1], len(RIDGES)) for _ in "mv")
            for at in self._runs(some[0].numel()):
                inside, outside = self._split(some if term else some[at], at)
                mean[at] = inside @ solved[at]
                variance[at] = inside.square() @ kept[at] + outside.square().sum(2, True)
            means.append(term.per_output(mean.transpose(0, 2), 1) if term else mean.sum(0).T)
            each = term.per_output(variance.transpose(0, 2), 2) if term else variance.sum(0).T
            variances.append(each.cpu().double() * self.fitted_scales.prior_std**2)
        return Candidates(entries, torch.cat(means, 1), torch.cat(variances, 1))

    def to(self, device: torch.device) -> "PerOutput":
        return (
            self if (bases := self.bases.to(device)) is self.bases else replace(self, bases=bases)
        )

    def state_dict(self) -> tuple[Json, Tensors]:
        tensors = {"bases": self.bases, "eigenvalues": self.eigenvalues}
        described = {"head": self.head.describe(), "totals": self.totals}
        return described, tensors | ({} if self.rhs is None else {"rhs": self.rhs})

    @classmethod
    def from_state_dict(
        cls, saved: Json, tensors: Tensors, placed: Placed, **fields: Any
    ) -> "PerOutput":
        return cls(
            **fields,
            head=Head.described(saved["head"]),
            bases=placed(tensors["bases"]),
            eigenvalues=tensors["eigenvalues"].clone(),
            rhs=tensors["rhs"].clone() if "rhs" in tensors else None,
            totals=Totals(*saved["totals"]),
        )
