"""A posterior solved exactly on sketched rows, z = S j, and what such a sketch resolves.

A sketch acts as extra noise, as `Resolution` describes. So the variance is solved at the smaller
ridge that stands for the one wanted, and divided by c. Keeping c above 1/16 sets the least noise.
The mean is solved where c is at least 1/2, which can only hold it nearer the network's output.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from scipy.optimize import brentq
from torch import Tensor

from .._jacobian import Jacobian, SketchMatrix
from .._jacobian.features import Features, Head
from .._planner import Workload
from .._runtime.memory import allocate_padded
from .._runtime.ranks import Ranks, Shard
from .._runtime.scratch import at_once
from . import wide_head
from .form import Candidates, Factor, Form, Json, Moments, Scales, Tensors
from .low_rank import CANDIDATE_BYTES, LowRank, Spectrum

#: The least share of the sketch that the data must leave free: for a variance, and for a mean,
#: whose error grows as the inverse of that share.
_FREE, _FREE_FOR_MEAN = 1 / 16, 1 / 2
#: Every output has its exact row if an example has at most so many logits, or regression outputs.
_MOST_LOGITS, _MOST_OUTPUTS = 32, 256
#: So does an example with several positions, if that takes at most so many multiply-adds.
_WORK_ON_POSITIONS = 1e10
#: Past that: the likeliest classes that have one, and the outputs that calibration looks at.
_LIKELIEST, _CALIBRATED = 8, 32
#: Where each row takes a sweep of its own, a batch has at most so many, or so many multiply-adds.
_SWEEPS, _WORK = 512, 1e12
#: Entries of the sketched rows that are written out at once.
_ROWS = 1 << 24
#: Temporaries the size of those rows, on the way to their variance.
_COPIES = 8
_UNMIXED = "unmixed.own", "unmixed.exact"


class Resolution(NamedTuple):
    """A sketch of `width` for `columns`, fitted on `rows` that stand for those of J, `outputs`.

    Solved at a ridge r where it has d degrees of freedom, it gives c times the exact posterior's
    variance at the ridge r / (c h). Here c = (1 - d / width) / (1 - d / columns), and h is the same
    for the rows (LeJeune et al., arXiv:2211.03751).
    """

    width: int
    columns: int
    rows: int
    outputs: int

    @property
    def least_share(self) -> float:
        """The least that its own ridge can be, as a share of the one wanted."""
        return _FREE

    def shares(self, spectrum: Spectrum, ridge: float) -> tuple[float, float, float]:
        """d, c and h at the sketch's own `ridge`."""
        freedom = spectrum.freedom(ridge)

        def share(kept: int, whole: int) -> float:
            if kept >= whole:
                return 1.0
            return (1 - freedom / kept) / (1 - freedom / whole)

        return freedom, share(self.width, self.columns), share(self.rows, self.outputs)

    def own_ridge(self, spectrum: Spectrum, wanted: float, free: float = _FREE) -> float:
        """The least ridge that stands for at least that `wanted`, and leaves that share `free`."""

        @cache
        def surplus(power: float) -> float:
            _, by_width, by_rows = self.shares(spectrum, ridge := math.exp(power))
            left = by_width * by_rows
            return min(left - free, ridge / wanted - left) if wanted else left - free

        high = math.log(wanted + 16 * spectrum.trace)
        low = max(high - 80, math.log(wanted * free) if wanted else -math.inf)
        if wanted and low < (middle := math.log(wanted)):
            low, high = (low, middle) if surplus(middle) >= 0 else (middle, high)
        return math.exp(low if surplus(low) >= 0 else brentq(surplus, low, high, xtol=1e-11))

    def least_ridge(self, spectrum: Spectrum, wanted: float = 0.0) -> float:
        """The least ridge whose posterior it can give; or 0, if that is below the one `wanted`."""
        _, by_width, by_rows = self.shares(spectrum, own := self.own_ridge(spectrum, wanted))
        left = by_width * by_rows
        return 0.0 if left > 1.001 * _FREE else own / left


class RightHandSides(NamedTuple):
    """Two estimates of Z'r where rows are random, which a spectrum's `projected_rhs` mixes."""

    #: From those rows' own targets, in place of `projected_rhs`; and from every output, (1, k).
    own: Tensor
    exact: Tensor


def _affords(jacobian: Jacobian, rows: int) -> bool:
    cheap = rows <= _SWEEPS or rows * jacobian.work_per_sketch <= _WORK
    return cheap or jacobian.sketcher is not None


def _sketched_features(jacobian: Jacobian, matrix: SketchMatrix) -> Jacobian:
    """The Jacobian of a last layer whose features are the sketches of these."""
    term = jacobian.features
    assert term is not None
    step = at_once(len(term.features), 4 * matrix.buckets * term.features.element_size())
    features = torch.cat([matrix.apply(part) for part in term.features.split(step)])
    head = Head.plain(term.classes, matrix.width)
    term = Features(head, features, term.slopes, term.positions)
    return Jacobian.of(jacobian.output, term.classes * matrix.width, None, term)


@dataclass(frozen=True, kw_only=True)
class Sketched(Form):
    """Offsets D = W S, where W has the exact posterior of `spectrum`. Every rank holds it all.

    With a `head`, S acts on that layer's features, and each class has a W of its own.
    """

    exact: ClassVar[bool] = True
    samples_stand_in: ClassVar[bool] = True

    matrix: SketchMatrix
    head: Head | None
    spectrum: Spectrum
    resolution: Resolution
    #: Kept so that data can be added.
    unmixed: RightHandSides | None = None

    def _ridges(self, wanted: float) -> tuple[float, float, float]:
        """The sketch's own ridge for that `wanted`, the one for its mean, and the share c."""
        resolution, spectrum = self.resolution, self.spectrum
        own = for_mean = resolution.own_ridge(spectrum, wanted)
        _, by_width, by_rows = resolution.shares(spectrum, own)
        if self.has_targets and by_width * by_rows < _FREE_FOR_MEAN:
            for_mean = resolution.own_ridge(spectrum, wanted, _FREE_FOR_MEAN)
        return own, for_mean, by_width

    @cached_property
    def _own_scales(self) -> tuple[Scales, float]:
        """The scales of W, and the ridge for its mean."""
        own, for_mean, share = self._ridges(self.scales.ridge)
        prior_std = self.scales.prior_std / share**0.5
        return Scales(prior_std, prior_std * own**0.5), for_mean

    def _inner_fields(self) -> dict[str, Any]:
        width = self.matrix.width * (self.head.classes if self.head else 1)
        sizes = {"shard": Shard(Ranks(), self.shard.samples), "n_params": width, "seed": self.seed}
        return sizes | {
            "fitted_scales": self._own_scales[0],
            "has_targets": self.has_targets,
            "spectrum": self.spectrum,
        }

    @cached_property
    def _inner(self) -> LowRank:
        """The posterior of W."""
        fields, (scales, for_mean) = self._inner_fields(), self._own_scales
        offsets = self.spectrum.basis.new_empty(
            self.shard.samples + self.has_targets, fields["n_params"]
        )
        self.spectrum.draw(offsets, self.seed, scales, 0, for_mean)
        return LowRank(**fields, offsets=offsets, centred=True)

    @property
    def _head_form(self) -> Form:
        """`_inner`, without its samples if they are large."""
        fields = self._inner_fields()
        if self.has_targets or fields["n_params"] * self.shard.samples <= wide_head.MOST_HELD:
            return self._inner
        return wide_head.WideHead(**fields)

    @property
    def _most_exact(self) -> int:
        return _MOST_OUTPUTS if self.has_targets else _MOST_LOGITS

    def planned(self, workload: Workload) -> Workload:
        workload = replace(workload, vectors=self.shard.samples + self.has_targets)
        if self.head is not None:
            return replace(workload, purpose="rows")
        return replace(workload, purpose="sketch", most_sketched=self._most_exact)

    def _sketch(self, rows: Tensor) -> Tensor:
        """Whole rows of J as rows for W."""
        if self.head is None:
            return self.matrix.apply(rows)
        return self.matrix.apply(self.head.gather(rows)).reshape(len(rows), -1)

    def _expand(self, sketches: Tensor) -> Tensor:
        """Rows of W as offsets."""
        partial = bool(self.head and self.head.picked)
        out = allocate_padded(
            (len(sketches), self.n_params), sketches.dtype, sketches.device, zero=partial
        )
        if self.head is None:
            return self.matrix.expand(sketches, out)
        sketches = sketches.reshape(-1, self.matrix.width)
        rows = sketches.new_empty(len(sketches), self.matrix.n_params)
        self.head.scatter(out, self.matrix.expand(sketches, rows))
        return out

    def _pieces(self, jacobian: Jacobian, chosen: Tensor | None) -> Iterator[Jacobian]:
        """The Jacobian with respect to W, of each example's `chosen` outputs (N, R), or of all.

        Without a head, it comes a few of the R at a time.
        """
        output, matrix = jacobian.output, self.matrix
        if self.head is not None:
            if jacobian.features and jacobian.features.head == self.head:
                yield _sketched_features(jacobian, matrix)
            else:
                rows = torch.cat(list(map(self._sketch, jacobian.dense_chunks())))
                yield Jacobian.of_matrix(output, rows)
            return
        flat = output.view(len(output), -1)
        if chosen is None:
            chosen = torch.arange(flat.shape[1], device=flat.device).expand_as(flat)
        most = min(_ROWS, jacobian.budget / _COPIES / flat.element_size())
        for some in chosen.split(max(1, int(most) // (len(flat) * matrix.buckets)), 1):
            units = flat.new_zeros(some.shape[1], *flat.shape).scatter_(2, some.T[..., None], 1)
            rows = jacobian.sketch(matrix, units).flatten(0, 1)
            yield Jacobian.of_matrix(flat.gather(1, some), rows)

    def _has_all_rows(self, jacobian: Jacobian) -> bool:
        output, each = jacobian.output, jacobian.work_per_sketch + self.spectrum.basis.numel()
        few = output[0].numel() <= self._most_exact
        few |= output.ndim > 2 and output[0].numel() * each <= _WORK_ON_POSITIONS
        return self.head is not None or (few and _affords(jacobian, jacobian.n_rows))

    def moments(self, jacobian: Jacobian, jointly: bool) -> Moments:
        if not self._has_all_rows(jacobian):
            return self._pushed(jacobian, jointly)
        if self.head is not None:
            return self._head_form.moments(next(self._pieces(jacobian, None)), jointly)
        inner, output = self._inner, jacobian.output
        width = self.matrix.width + len(self.spectrum.basis)
        jointly = jointly and 4 * output.nbytes * width <= jacobian.budget
        products, variances, factors = [], [], []
        blocks = not self.has_targets and output[0].numel() <= _MOST_LOGITS
        for piece in self._pieces(jacobian, None):
            products.append(piece.jvp(inner.offsets).view(-1, *piece.output.shape))
            variance, factor = inner.spectrum.variance(piece, inner.scales, jointly or blocks)
            variances.append(variance)
            factors += [factor.rows.unflatten(0, variance.shape)] if factor else []
        moments = inner.from_products(output, torch.cat(products, 2).view(-1, *output.shape))
        moments.variance, moments.exact = torch.cat(variances, 1).view_as(output), True
        if factors:
            rows = torch.cat(factors, 1) if factors[1:] else factors[0]
            moments.blocks = rows @ rows.mT if blocks else None
            moments.factor = Factor.of(rows.flatten(0, 1)) if jointly else None
        return moments

    def deviations(self, jacobian: Jacobian) -> Iterator[Tensor]:
        if self.head is not None:
            return self._head_form.deviations(next(self._pieces(jacobian, None)))
        return jacobian.sketched_jvps(self.matrix, self._inner.offsets[: self.shard.samples])

    def independent_variance(self, jacobian: Jacobian) -> Tensor | None:
        if self.head is None or not jacobian.features:
            return None
        return self._head_form.independent_variance(next(self._pieces(jacobian, None)))

    def _pushed(self, jacobian: Jacobian, jointly: bool) -> Moments:
        """The moments from samples, but with the exact variance of the likeliest classes."""
        inner, output = self._inner, jacobian.output
        jacobian.require_products(self.shard.samples)
        products, done = output.new_empty(len(inner.offsets), jacobian.n_rows), 0
        for some in jacobian.sketched_jvps(self.matrix, inner.offsets):
            products[done : done + len(some)] = some
            done += len(some)
        moments = inner.from_products(output, products.view(-1, *output.shape))
        assert moments.deviations is not None
        moments.variance, moments.exact = moments.deviations.square().mean(0), True
        moments.sampled = torch.ones_like(output, dtype=torch.bool)
        classes = not self.has_targets and output.ndim == 2 and output.shape[1] > _LIKELIEST
        if classes and _affords(jacobian, len(output) * _LIKELIEST):
            chosen = output.topk(_LIKELIEST).indices
            exact = [
                inner.spectrum.variance(piece, inner.scales, False)[0]
                for piece in self._pieces(jacobian, chosen)
            ]
            moments.variance.scatter_(1, chosen, torch.cat(exact, 1))
            moments.sampled.scatter_(1, chosen, False)
        if jointly:
            moments.factor = Factor.of_samples(moments.deviations, moments.variance)
        return moments

    def differentiated(self, output: Tensor, cotangents: Tensors) -> tuple[Tensor, Tensor]:
        offsets, on_products = self._inner.differentiated(output, cotangents)
        return self._expand(offsets), on_products

    def factor_of(self, rows: Tensor) -> Tensor:
        scales = self._own_scales[0]
        return self.spectrum.factor_of(self._sketch(rows), scales.ridge) * scales.prior_std

    @cached_property
    def _tried(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The ridges that calibration tries, and their `_ridges`."""
        least = self.resolution.least_ridge(self.spectrum)
        ridges = self.spectrum.ridges_to_try().clamp_min(least).unique()
        own, for_mean, shares = ridges.new_tensor(list(map(self._ridges, ridges.tolist()))).T
        return ridges, own, for_mean, shares

    def candidates(self, jacobian: Jacobian) -> Candidates:
        chosen, (_, own, for_mean, shares) = None, self._tried
        examples, outputs = len(jacobian.output), jacobian.output[0].numel()
        every = torch.arange(jacobian.n_rows, device="cpu").view(examples, outputs)
        wanted = _CALIBRATED if outputs > _MOST_OUTPUTS else outputs
        wanted = at_once(wanted, CANDIDATE_BYTES * len(own) * examples)
        if self.head is None and wanted < outputs:
            generator = torch.Generator().manual_seed(0)
            chosen = torch.rand(every.shape, generator=generator, device="cpu").topk(wanted).indices
            every, chosen = every.gather(1, chosen), chosen.to(jacobian.output.device)
        found = []
        for piece in self._pieces(jacobian, chosen):
            some, every = every.tensor_split([piece.n_rows // examples], 1)
            taken, *moments = self.spectrum.at_ridges(piece, own, for_mean)
            found.append((some.flatten()[taken.cpu()], *moments))
        entries, means, variances = (torch.cat(parts, -1) for parts in zip(*found, strict=True))
        scale = self.fitted_scales.prior_std**2 / shares[:, None]
        return Candidates(entries, means, variances.cpu().double() * scale)

    def noises(self, mean_variance: float) -> Tensor:
        return self._tried[0] * self.fitted_scales.prior_std**2

    def rescaled(self, factor: float, noise_std: float) -> "Sketched":
        return replace(self, calibrated=Scales(factor * self.fitted_scales.prior_std, noise_std))

    def to(self, device: torch.device) -> "Sketched":
        spectrum = self.spectrum.to(device)
        return self if spectrum is self.spectrum else replace(self, spectrum=spectrum)

    def state_dict(self) -> tuple[Json, Tensors]:
        described, tensors = self.spectrum.state_dict()
        sketch = {
            "matrix": self.matrix.describe(),
            "head": self.head and self.head.describe(),
            "spectrum": described,
            "resolution": self.resolution,
            "samples": self.shard.samples,
            "parameters": self.n_params,
            "scales": self.fitted_scales,
            "calibrated": self.calibrated,
        }
        if self.unmixed is not None:
            tensors |= dict(zip(_UNMIXED, self.unmixed, strict=True))
        return {"sketch": sketch}, tensors

    @classmethod
    def from_state_dict(
        cls, header: Json, tensors: Tensors, ranks: Ranks, placed: Callable[[Tensor], Tensor]
    ) -> "Sketched | None":
        if not (sketch := header.get("sketch")):
            return None
        matrix = SketchMatrix.described(sketch["matrix"])
        spectrum = Spectrum.from_state_dict(sketch["spectrum"], tensors, placed)
        resolution = Resolution(*sketch["resolution"])
        unmixed = [tensors[name].clone() for name in _UNMIXED if name in tensors]
        return cls(
            shard=Shard(ranks, sketch["samples"], "examples"),
            n_params=sketch["parameters"],
            seed=matrix.seed,
            fitted_scales=Scales(*sketch["scales"]),
            calibrated=sketch["calibrated"] and Scales(*sketch["calibrated"]),
            has_targets=spectrum.projected_rhs is not None,
            matrix=matrix,
            head=sketch["head"] and Head.described(sketch["head"]),
            spectrum=replace(spectrum, height=resolution.rows),
            resolution=resolution,
            unmixed=RightHandSides(*unmixed) if unmixed else None,
        )
