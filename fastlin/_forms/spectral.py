"""The exact Gaussian posterior of projected rows, held as the spectrum of their Gram matrix."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._jacobian import Jacobian
from .._jacobian.features import Features, HeadTerm
from .._jacobian.resampled import Resampled
from .._runtime.files import Json, Placed, Tensors
from .._runtime.memory import padded
from .._runtime.scratch import at_once
from .decomposition import Decomposition
from .distribution import Candidates, Distribution, Factor, dense_rows, prior_draws, stacked
from .resolution import FREE_FOR_MEAN, Resolution
from .spectrum import Spectrum
from .subspace import products
from .summed import Estimate

#: The most entries of the samples that are kept.
MOST_HELD = 1 << 24
#: The ridges that calibration tries, as multiples of the mean square row of J.
RIDGES = 10 ** torch.arange(-8, 2.01, 0.25, dtype=torch.float64, device="cpu")
#: Bytes that calibration holds of an error and a variance at one ridge, with their copies.
CANDIDATE_BYTES = 32
#: With summed rows, a sketch's ridge may be this share above a refit's: for the variance, which
#: then errs wide by less than that share, and for a mean that has a ridge of its own.
_SLACK, _SLACK_FOR_MEAN = 1 / 256, 1 / 64
#: The factorisations that are tried for such ridges, before a decomposition.
_ATTEMPTS = 3
_UNMIXED = "unmixed.own", "unmixed.exact"


class RightHandSides(NamedTuple):
    """Two estimates of Z'r where rows are random, which a spectrum's `projected_rhs` mixes."""

    #: From those rows' own targets, in place of `projected_rhs`; and from every output, (1, k).
    own: Tensor
    exact: Tensor


class Solved(NamedTuple):
    """The ridges at which the variance and the mean are solved, and a factor on the variance."""

    ridge: float
    for_mean: float
    gain: float


def calibrated_rows(
    jacobian: Jacobian, term: HeadTerm | None, ridges: int
) -> tuple[Tensor, Tensor | None, Features | None]:
    """Choose the outputs that calibration holds at this many `ridges`: all, if memory allows.

    Returns their places in the flattened output, the rows that they come from (None for all), and
    if those are a last layer's `term`, their features.
    """
    entries = torch.arange(jacobian.n_rows, device=jacobian.output.device)
    height, rows = term.height if term else jacobian.n_rows, None
    each = CANDIDATE_BYTES * ridges * len(entries) / height
    if isinstance(term, Resampled):  # whose features must be written out
        each += 4 * term.features[0].nbytes
    if (most := at_once(height, each)) < height:
        order = torch.randperm(height, generator=torch.Generator().manual_seed(0), device="cpu")
        rows = order[:most].to(entries.device)
        entries = (term.by_feature(entries[None])[0] if term else entries)[rows].flatten()
    return entries, rows, term.written(rows) if term else None


@dataclass(frozen=True, kw_only=True)
class Spectral(Distribution):
    """The posterior at any scales, from a `spectrum`. Every rank holds all of it.

    Samples are drawn from the seed when they are needed, and are kept only if they are small.
    """

    spectrum: Spectrum
    #: If the rows are sketched: their sizes, and what `update` needs to mix the mean again.
    resolution: Resolution | None = None
    unmixed: RightHandSides | None = None
    #: Whether statistics of a few logits come from the samples, as in older files of `Exact`.
    samples_logits: bool = False

    @property
    def approximate(self) -> bool:
        return self.resolution is not None

    @property
    def draws_logits(self) -> bool:
        return not self.samples_logits

    @property
    def work(self) -> int:
        return self.spectrum.basis.numel()

    @property
    def outputs(self) -> int:
        """The rows of J, or of a last layer's features, that it was fitted on."""
        return self.resolution.outputs if self.resolution else self.spectrum.height

    @property
    def labels(self) -> int:
        return self.outputs * self.spectrum.classes

    def __str__(self) -> str:
        rows = f"{self.spectrum.height:,} rows"
        if self.resolution is None:
            return f"Exact, of {rows}"
        random = f" that stand for {self.outputs:,} outputs" * (self.spectrum.height < self.outputs)
        return f"Sketch at width {self.resolution.width:,}, of {rows}{random}"

    def facts(self) -> dict[str, Any]:
        sketch = {"solver": "Sketch", "width": self.resolution.width} if self.resolution else {}
        return {"solver": "Exact", "rows": self.spectrum.height, "outputs": self.outputs} | sketch

    def solved_at(self, ridge: float) -> Solved:
        """Return how to get the posterior at `ridge`, given what a sketch adds to that."""
        if not (held := self._summed_ridges(ridge)):
            return self._solved_by(self.spectrum, ridge)
        left = self.resolution.shares(self.spectrum, held[0]).columns if self.resolution else 1
        return Solved(held[0], held[1], 1 / left)

    def _summed_ridges(self, ridge: float) -> tuple[float, ...]:
        """The ridges that summed rows are solved at, if those stand for this `ridge`."""
        summed = self.spectrum.summed
        return summed.ridges if summed and math.isclose(ridge, self.scales.ridge) else ()

    def _solved_by(self, spectrum: Spectrum | Estimate, ridge: float) -> Solved:
        if (resolution := self.resolution) is None:
            return Solved(ridge, ridge, 1.0)
        own = for_mean = resolution.own_ridge(spectrum, ridge)
        shares = resolution.shares(spectrum, own)
        if self.has_targets and shares.free < FREE_FOR_MEAN:
            for_mean = resolution.own_ridge(spectrum, ridge, FREE_FOR_MEAN)
        return Solved(own, for_mean, 1 / shares.columns)

    @cached_property
    def _solved(self) -> Solved:
        """`solved_at` the present scales, with the prior's variance in the gain."""
        solved = self.solved_at(self.scales.ridge)
        return solved._replace(gain=solved.gain * self.scales.prior_std**2)

    def factorised(self, before: "Spectral", budget: int) -> "Spectral":
        """Return it with any summed rows at ridges that serve. It is an update of `before`.

        A sketch's own ridge moves a little with each row. So it is held until it is too far off.
        """
        spectrum, ridge = self.spectrum, self.scales.ridge
        if spectrum.summed is None:
            return self
        if self.resolution is None or self.resolution.is_lossless:
            serves = spectrum.summed.ridges and math.isclose(spectrum.summed.ridges[0], ridge)
            return self if serves else replace(self, spectrum=spectrum.summed_up((ridge, ridge)))
        if held := spectrum.summed.ridges:
            estimate = spectrum.estimate(held)
        else:
            estimate = before.spectrum.estimate(before._solved[:2])
            estimate = estimate._replace(diagonal=spectrum.diagonal)
        for attempt in range(_ATTEMPTS + 1):
            wanted = self._solved_by(estimate, ridge)[:2]
            slacks = _SLACK, _SLACK if wanted[0] == wanted[1] else _SLACK_FOR_MEAN
            limits = [(at, at * (1 + slack)) for at, slack in zip(wanted, slacks, strict=True)]
            if held and all(
                low <= at <= high for at, (low, high) in zip(held, limits, strict=True)
            ):
                return replace(self, spectrum=spectrum)
            if attempt < _ATTEMPTS:
                spectrum = spectrum.summed_up(held := tuple(sum(ends) / 2 for ends in limits))
                estimate = spectrum.estimate(held)
        return self.for_calibration(budget)

    def rescaled(self, factor: float, noise_std: float) -> "Spectral":
        new = super().rescaled(factor, noise_std)
        if self.spectrum.summed is None or self._summed_ridges(new.scales.ridge):
            return new
        return self.for_calibration(sys.maxsize).rescaled(factor, noise_std)

    # How well it fits its own data.

    def freedom(self, ridge: float) -> float:
        """Return the degrees of freedom at `ridge`. A sketch that cannot resolve it has too few."""
        return self.spectrum.freedom(self.solved_at(ridge).ridge) * self.spectrum.classes

    def variance_left(self, ridge: float) -> float:
        """Return the training outputs' mean variance at its own `ridge`, for a prior_std of 1."""
        spectrum = self.spectrum
        dropped = max(0.0, spectrum.mean_sq_row_norm - spectrum.trace / self.outputs)
        return dropped * spectrum.truncated + ridge * spectrum.freedom(ridge) / self.outputs

    def misfit(self, ridge: float | None) -> float:
        """Return the mean square training residual at its own `ridge`; for None, the network's."""
        explained = 0.0 if ridge is None else self.spectrum.explained(ridge)
        return max(0.0, self.spectrum.squares - explained) / (self.outputs * self.spectrum.classes)

    def residual(self) -> float:
        """Return the expected mean square of J D - r on the training data."""
        ridge = self._solved.ridge
        return self.variance_left(ridge) * self.scales.prior_std**2 + self.misfit(ridge)

    def noise_variance(self, ridge: float | None, left_out: float) -> float:
        """Estimate the noise at `ridge`: the misfit over the degrees of freedom that are left.

        It is at least enough to give a typical label the variance `left_out`, if that is left out.
        """
        if not self.has_targets:
            return 0.0
        if ridge is None:
            return max(left_out, self.misfit(None))
        if ridge and self.resolution:  # an outgrown sketch has a larger noise in its variance
            left_out *= ridge / max(ridge, self.resolution.least_ridge(self.spectrum, ridge))
        ridge, height = ridge and self.solved_at(ridge).ridge, self.spectrum.height
        free = 1 - self.spectrum.freedom(ridge) / height
        return max(left_out * free, self.misfit(ridge) / max(free, 1 / height))

    def own_spectrum(self) -> Spectrum:
        """Return the spectrum, with the right-hand side that its rows' own targets give."""
        if self.unmixed is None:
            return self.spectrum
        return replace(self.spectrum, projected_rhs=self.unmixed.own)

    def mixed(self, exact: Tensor) -> "Spectral":
        """Mix the mean from random rows with that from the `exact` Z'r, by each other's errors.

        The first errs as much as the residual is large. The second errs as much as the fit is
        large, and is too long by the inverse of the row correction.
        """
        spectrum = self.spectrum  # whose summed rows serve only the present scales
        ridge = self.solved_at((self.scales if spectrum.summed else self.fitted_scales).ridge).ridge
        assert spectrum.projected_rhs is not None and self.resolution is not None
        weight = max(0.0, spectrum.squares - spectrum.explained(ridge)) / (spectrum.squares or 1)
        projected = (exact.to(spectrum.basis) @ spectrum.basis.T).cpu().double()
        projected *= self.resolution.shares(spectrum, ridge).rows
        rhs = spectrum.projected_rhs + weight * (projected - spectrum.whole_rhs())
        unmixed = RightHandSides(spectrum.projected_rhs, exact.cpu().double())
        return replace(self, spectrum=replace(spectrum, projected_rhs=rhs), unmixed=unmixed)

    # The mean, the root and the samples.

    @cached_property
    def _class_means(self) -> Tensor:
        """The mean of each class's block of coordinates, as the columns of (W, K)."""
        basis = self.spectrum.basis
        return (self.spectrum.mean(self._solved.for_mean).to(basis) @ basis).T

    def _write(self, coordinates: Tensor, blocks: Tensor) -> Tensor:
        if self.spectrum.head is None:
            return coordinates.copy_(blocks)
        self.spectrum.head.scatter(coordinates, blocks)
        return coordinates

    def mean(self) -> Tensor | None:
        if not self.has_targets:
            return None
        return self._write(self.spectrum.basis.new_zeros(1, self.size), self._class_means.T)[0]

    def _by_class(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Divide `rows` (M, size) into blocks (M K, W), and the columns that keep the prior."""
        if (head := self.spectrum.head) is None:
            return rows, rows[:, :0]
        elsewhere = torch.ones_like(rows[:1])
        head.scatter(elsewhere, torch.zeros_like(head.gather(elsewhere)))
        return head.gather(rows), rows[:, elsewhere[0] > 0]

    def root(self, rows: Tensor) -> Tensor:
        blocks, rest = self._by_class(rows)
        root = self.spectrum.root(blocks, self._solved.ridge).reshape(len(rows), -1)
        return (torch.cat((root, rest), 1) if rest.numel() else root) * self._solved.gain**0.5

    def shared_root(self, features: Tensor) -> Tensor:
        return self.spectrum.shrunk(features, self._solved.ridge).mul_(self._solved.gain**0.5)

    def shared_variance(self, features: Tensor) -> Tensor:
        return self.spectrum.variance(features, self._solved.ridge).mul_(self._solved.gain)

    def _white(self) -> Iterator[Tensor]:
        return prior_draws(self, self.spectrum.basis, self._solved.gain**0.5)

    def _shrink(self, rows: Tensor, transposed: bool = False) -> Tensor:
        """Multiply `rows` (M, size) in place by `Spectrum.shrunk`'s root, for prior 1."""
        blocks = rows if self.spectrum.head is None else self.spectrum.head.gather(rows)
        return self._write(rows, self.spectrum.shrunk(blocks, self._solved.ridge, transposed))

    def _drawn(self) -> Iterator[Tensor]:
        return (self._shrink(white, transposed=True) for white in self._white())

    @cached_property
    def _held(self) -> Tensor | None:
        entries = self.shard.samples * self.size
        if entries > at_once(MOST_HELD, self.spectrum.basis.element_size() / 2):
            return None
        drawn = stacked(self._drawn(), self.shard.samples)
        return padded(drawn, drawn.device)

    def draws(self) -> Iterator[Tensor]:
        return self._drawn() if self._held is None else iter([self._held])

    # A last layer's classes share their rows, and so the work on them.

    def _shared(self, jacobian: Jacobian) -> HeadTerm | None:
        term = jacobian.head_term
        return term if term is not None and term.head == self.spectrum.head else None

    def shift(self, jacobian: Jacobian) -> Tensor | None:
        if not (self.has_targets and isinstance(term := self._shared(jacobian), Features)):
            return super().shift(jacobian)
        return term.per_output(term.features.mm(self._class_means), 1)

    def deviations(self, jacobian: Jacobian) -> Iterator[Tensor]:
        """Samples that are too large to keep are drawn from the prior, and the rows are shrunk."""
        if self._held is not None:
            return super().deviations(jacobian)
        if (term := self._shared(jacobian)) is not None:
            shrunk = self.spectrum.shrunk(term.features, self._solved.ridge)
            term = term.with_features(term.head, shrunk)
            rows = Jacobian.of(jacobian.output, self.size, None, term)
        else:
            matrix = stacked(map(self._shrink, jacobian.dense_chunks()), jacobian.n_rows)
            rows = Jacobian.of_matrix(jacobian.output, matrix)
        return chain.from_iterable(products(rows, white) for white in self._white())

    def row_norms(self, jacobian: Jacobian) -> Tensor:
        return term.norms() if (term := self._shared(jacobian)) else super().row_norms(jacobian)

    def variance(self, jacobian: Jacobian) -> Tensor:
        if isinstance(term := self._shared(jacobian), Features):
            return term.per_output(self.shared_variance(term.features).unsqueeze(1), 2)
        if term is not None:
            return term.per_output(term.squares(self.class_roots), 2)
        if self.spectrum.head is not None:
            return super().variance(jacobian)
        return stacked(map(self.shared_variance, dense_rows(jacobian)), jacobian.n_rows)

    def factor(self, jacobian: Jacobian) -> Factor:
        if (term := self._shared(jacobian)) is None:
            return super().factor(jacobian)
        term = term.written()
        rows = self.spectrum.root(term.features, self._solved.ridge) * self._solved.gain**0.5
        return Factor.by_class(term, rows[None])

    # Calibration, which tries many ridges at once.

    def for_calibration(self, budget: int) -> "Spectral":
        if (old := self.own_spectrum()).is_decomposed:
            return self
        sums = Decomposition(old.basis.shape[1], old.basis, budget, "a new fit on all the data")
        for rows, targets in old.equivalent_rows():
            sums.add(rows, targets)
        totals = "mean_sq_row_norm", "height", "squares", "truncated"
        new = replace(sums.finish(old.head), **{name: getattr(old, name) for name in totals})
        plain = replace(self, spectrum=new, unmixed=None)
        return plain if self.unmixed is None else plain.mixed(self.unmixed.exact)

    @cached_property
    def _tried(self) -> tuple[Tensor, Tensor]:
        """The G ridges that calibration tries, and `solved_at` each, as (3, G, 1)."""
        ridges = RIDGES * self.spectrum.mean_sq_row_norm
        return ridges, ridges.new_tensor(list(map(self.solved_at, ridges.tolist()))).T[..., None]

    def noises(self, mean_variance: float) -> Tensor:
        return self._tried[0] * self.fitted_scales.prior_std**2

    def candidates(self, jacobian: Jacobian) -> Candidates:
        """Return candidates for every output, or for a random few if memory is short."""
        spectrum, (ridges, for_mean, gains) = self.spectrum, self._tried[1]
        assert spectrum.projected_rhs is not None and spectrum.is_decomposed
        entries, rows, term = calibrated_rows(jacobian, self._shared(jacobian), len(ridges))
        shrinkage = spectrum.shrinkage(ridges).to(spectrum.basis)
        inverse = spectrum.inverse_eigenvalues(for_mean).to(spectrum.basis)
        rhs, means, variances = spectrum.projected_rhs.to(spectrum.basis), [], []
        for some in [term.features] if term else jacobian.dense_chunks(rows):
            blocks, rest = (some, some[:, :0]) if term else self._by_class(some)
            inside, outside = (t.unflatten(0, (len(some), -1)) for t in spectrum.split(blocks))
            means.append(kernels.matmul(inside * rhs, inverse.T))
            untouched = outside.square().sum((1, 2)) + rest.square().sum(1)
            squares = inside.square_()[:, 0] if inside.shape[1] == 1 else inside.square_().sum(1)
            variances.append(kernels.matmul(squares, shrinkage.T).add_(untouched[:, None]))
        mean, variance = torch.cat(means).permute(2, 0, 1), torch.cat(variances).T
        if term:
            mean, variance = term.per_output(mean, 1), term.per_output(variance[..., None], 2)
        variance = variance.to("cpu", torch.float64, copy=True).mul_(
            gains * self.fitted_scales.prior_std**2
        )
        return Candidates(entries, mean if term else mean.sum(2), variance)

    def to(self, device: torch.device) -> "Spectral":
        spectrum = self.spectrum.to(device)
        return self if spectrum is self.spectrum else replace(self, spectrum=spectrum)

    def state_dict(self) -> tuple[Json, Tensors]:
        described, tensors = self.spectrum.state_dict()
        tensors |= dict(zip(_UNMIXED, self.unmixed or (), strict=False))
        own = {"resolution": self.resolution, "samples_logits": self.samples_logits}
        return {"spectrum": described} | own, tensors

    @classmethod
    def from_state_dict(
        cls, saved: Json, tensors: Tensors, placed: Placed, **fields: Any
    ) -> "Spectral":
        unmixed = [tensors[name].clone() for name in _UNMIXED if name in tensors]
        return cls(
            **fields,
            spectrum=Spectrum.from_state_dict(saved["spectrum"], tensors, placed),
            resolution=saved["resolution"] and Resolution(*saved["resolution"]),
            unmixed=RightHandSides(*unmixed) if unmixed else None,
            samples_logits=saved.get("samples_logits", not saved["resolution"]),
        )
