"""The posterior of a last layer whose outputs weigh the same features differently.

An activation after the layer does that, as do missing labels and a noise for each output. The
outputs' weights are still independent, so each output has a small spectrum of its own.
"""

import math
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
from .correction import SURPRISE, Downdate
from .distribution import Candidates, Distribution, Factor, prior_draws, stacked
from .later import Later
from .spectral import MOST_HELD, RIDGES, calibrated_rows

#: Entries of the outputs' roots that are held at once.
_PIECE = 1 << 22
#: The most entries of `Later` rows, and of each of their factors on the roots.
_LATER_ROWS, _LATER_FACTORS = 1 << 25, 1 << 28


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
    float64 on the CPU. Any `later` rows are not in those three, and tie it to its present ridge.
    """

    shares_root = False

    head: Head
    bases: Tensor
    eigenvalues: Tensor
    rhs: Tensor | None
    totals: Totals
    later: Later | None = None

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
        added = float(self.later.sums[0]) if self.later else 0.0
        return (float((1 - self._kept(ridge)).sum()) + added) / self.labels

    def misfit(self, ridge: float | None) -> float:
        """Return the mean square training residual at `ridge`; for None, the network's."""
        explained = 0.0
        if ridge is not None and self.rhs is not None:
            mean = self.coordinates(ridge)
            explained = float((mean * self.rhs).sum())
            if self.later:
                explained, mean = explained + float(self.later.sums[1]), self._class_means.cpu()
            explained += ridge * float(mean.double().square().sum())
        return max(0.0, self.totals.squares - explained) / self.labels

    def noise_variance(self, ridge: float | None, left_out: float) -> float:
        """Estimate the noise as `Spectral` does."""
        if not self.has_targets:
            return 0.0
        free = 1.0 if ridge is None else 1 - self.freedom(ridge)
        return max(left_out * free, self.misfit(ridge) / max(free, 1 / self.labels))

    # More data.

    @property
    def diagonals(self) -> Tensor:
        """The diagonal of each output's J'J in its basis: `eigenvalues`, with any later rows."""
        return self.eigenvalues + self.later.diagonals if self.later else self.eigenvalues

    def _none_later(self) -> Later:
        like, classes, width = self.bases, self.head.classes, self.head.width
        slopes, empty = like.new_zeros(0, classes), like.new_zeros(classes, 0, width)
        rows = like.new_zeros(0, width), slopes, slopes if self.has_targets else None
        sums = torch.zeros_like(self.eigenvalues), self.eigenvalues.new_zeros(2)
        return Later(*rows, None, empty, empty, None, *sums)

    def with_rows(
        self, features: Tensor, slopes: Tensor, targets: Tensor | None, budget: int
    ) -> "PerOutput | None":
        """Return it with these rows `later` too, but not in its totals. See `Later` for shapes.

        It is None if that would lose digits, or take more than `budget` bytes or too much room.
        """
        later, classes, width = self.later or self._none_later(), self.head.classes, self.head.width
        most = min(_LATER_FACTORS, budget // (8 * self.bases.element_size()))
        held = classes * width * (later.left.shape[1] + 4 * len(features))
        rows = (len(later.features) + len(features)) * (width + 2 * classes)
        if not self.scales.ridge or held > most or rows > min(_LATER_ROWS, most):
            return None
        prior_std, noise_std = self.scales
        before = self if self.later else replace(self, later=later)
        white = before._root(features[None]) * (slopes.T[..., None] / noise_std)
        precise = white.cpu().double()
        surprise = min(SURPRISE, 0.1 / torch.finfo(white.dtype).eps)
        if not precise.square().sum((1, 2)).max() <= surprise:
            return None
        downdate = Downdate.of(precise)
        gains = before._shaped(downdate.left.to(white))
        sums = later.sums.clone()
        sums[0] += gains.cpu().double().square().sum() / prior_std**2
        means = all_targets = None
        if targets is not None and later.targets is not None:
            misses = targets - slopes * kernels.matmul(features, self._class_means.T)
            misses = downdate.whitened(misses.T[..., None].cpu().double())
            means = self._class_means + (misses.to(white).mT @ gains)[:, 0] / noise_std
            sums[1] += targets.cpu().double().square().sum() - misses.square().sum()
            all_targets = torch.cat((later.targets, targets))
        inside = (features @ self.bases.mT).square_()
        later = later._replace(
            features=torch.cat((later.features, features)),
            slopes=torch.cat((later.slopes, slopes)),
            targets=all_targets,
            means=means,
            diagonals=later.diagonals + (slopes.T.square()[:, None] @ inside)[:, 0].cpu().double(),
            sums=sums,
        )
        left, right = (part.to(white) for part in downdate[1:])
        return replace(self, later=later.then(left, right, classes * width**2 <= most))

    def rescaled(self, factor: float, noise_std: float) -> "PerOutput":
        new = super().rescaled(factor, noise_std)
        assert not self.later or math.isclose(new.scales.ridge, self.scales.ridge)
        return new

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
        if self.later and self.later.means is not None:
            return self.later.means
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

    def _root(self, rows: Tensor, at: slice = slice(None)) -> Tensor:
        """`rows` (k or 1, M, W) times a root of the covariance of each of the outputs `at`."""
        if self.later is None:
            return self._decomposed_root(rows, at)
        return self.later.times(self._decomposed_root(rows, at, not self.is_whole), at)

    def _shaped(self, white: Tensor) -> Tensor:
        """`white` (K, M, W) times the transpose of a square root; with `later`, of `_root`'s."""
        if self.later is not None:
            white = self.later.times(white, slice(None), transposed=True)
            if self.is_whole:
                return white * self._deviations @ self.bases
        return self._decomposed_root(white, slice(None), symmetric=True)

    def _decomposed_root(self, rows: Tensor, at: slice, symmetric: bool = False) -> Tensor:
        """`_root`, without any later rows."""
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
            blocks = self._shaped(self._blocks(white))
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
        if len(self.bases) > 1 or self.later or not jacobian.features:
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
        assert self.later is None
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
        if (bases := self.bases.to(device)) is self.bases:
            return self
        return replace(self, bases=bases, later=self.later and self.later.to(device))

    def state_dict(self) -> tuple[Json, Tensors]:
        tensors = {"bases": self.bases, "eigenvalues": self.eigenvalues}
        tensors |= self.later.state_dict() if self.later else {}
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
            later=Later.from_state_dict(tensors, placed),
        )
