"""What a posterior holds, and what it gives at a batch of inputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._jacobian import Jacobian
from .._likelihood import Link
from .._planner import Workload
from .._runtime.ranks import Ranks, Shard
from .._runtime.scratch import at_once

#: Samples that are converted to float64 at once, in entries.
_PIECE = 1 << 22
#: Draws of an example's logits where their law is known: at most so many, with so many entries.
_DRAWS, _DRAWN = 256, 1 << 12
_PER_OUTPUT = (
    *("output", "deviations", "shift", "variance", "noise", "real"),
    *("softmax_variance", "mutual_information", "blocks", "sampled"),
)
#: A file's JSON header, and its tensors.
Json = dict[str, Any]
Tensors = dict[str, Tensor]


class Factor(NamedTuple):
    """A covariance's factor: outputs of one group covary as their `rows` do, and no others."""

    rows: Tensor
    groups: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> "Factor":
        """One in which all the outputs covary."""
        return cls(rows, torch.zeros_like(rows[:, 0], dtype=torch.int64))

    @classmethod
    def of_samples(cls, deviations: Tensor, variance: Tensor) -> "Factor":
        """The correlations of `deviations` (T, ...) about zero, with this `variance`."""
        rows = torch.nn.functional.normalize(deviations.flatten(1).T, eps=1e-37)
        return cls.of(rows * variance.clamp_min(1e-37).sqrt().view(-1, 1))

    def covariance(self) -> Tensor:
        return (self.rows @ self.rows.T).mul_(self.groups[:, None] == self.groups)


@dataclass
class Moments:
    """Samples of outputs (N, ...), as `output` + `shift` + `deviations` (T, N, ...), and summaries.

    The three are apart, to keep their digits. `shift` is None where the mean is known only through
    the deviations. A summary is None where it is to be had from the deviations, and the deviations
    are None if they were not kept.
    """

    output: Tensor
    deviations: Tensor | None
    shift: Tensor | None
    variance: Tensor | None = None
    softmax_variance: Tensor | None = None
    mutual_information: Tensor | None = None
    #: Whether the variance is exact, and then a factor of the covariance if one was kept.
    exact: bool = False
    factor: Factor | None = None
    #: Whether the variance is exact and each example's outputs are independent of each other.
    independent: bool = False
    #: The exact covariance of each example's C outputs, (N, C, C), if that is known instead.
    blocks: Tensor | None = None
    #: Where an exact variance would cost too much, so that it is the deviations' mean square.
    sampled: Tensor | None = None
    #: The standard deviation that a variance head gives each output.
    noise: Tensor | None = None
    #: Which outputs are not padding, if some may be. It broadcasts to them, with their first axis.
    real: Tensor | None = None

    @property
    def mean_shift(self) -> Tensor:
        """The mean, less the output."""
        if self.shift is not None:
            return self.shift
        assert self.deviations is not None
        return self.deviations.mean(0)

    def scaled(self, gain: Tensor | None, shift: float) -> "Moments":
        """A regression's, with its deviations times `gain` (N, ...), and its `shift` times that."""
        if gain is None and shift == 1:
            return self
        gain = torch.ones_like(self.output) if gain is None else gain
        mean, deviations, factor = self.mean_shift, self.deviations, self.factor
        if deviations is not None:
            deviations = (deviations - mean if self.shift is None else deviations) * gain
        variance = None if self.variance is None else self.variance * gain.square()
        factor = factor and factor._replace(rows=factor.rows * gain.reshape(-1, 1))
        return replace(
            self, deviations=deviations, shift=mean * shift, variance=variance, factor=factor
        )

    def is_finite(self) -> Tensor:
        """Whether everything is finite, as a tensor that is left on the device."""
        parts = self.output, self.deviations, self.shift, self.variance
        ends = [end for part in parts if part is not None for end in (part.amin(), part.amax())]
        return torch.stack(ends).isfinite().all()

    def over_logits(self, link: Link, summary: Callable[[Link, Tensor], Tensor]) -> Tensor:
        """`summary` of the sampled logits, in float64, where confident probabilities still vary."""
        assert self.deviations is not None
        device, output = "cpu" if self.output.is_mps else self.output.device, self.output
        units, parts = self._units(), []
        each = (self.deviations if units is None else units)[:, 0].numel()
        by_position = output.ndim > 2 and link.axis in (None, -1) and units is None
        if (
            by_position
            and each > at_once(_PIECE, 48)
            and (self.real is None or self.real.shape[-1] == 1)
        ):
            flat = Moments(output.flatten(0, -2), self.deviations.flatten(1, -2), None)
            return flat.over_logits(link, summary).unflatten(0, output.shape[:-1])
        step = max(1, at_once(_PIECE, 48) // each)
        for at in (slice(start, start + step) for start in range(0, len(output), step)):
            deviations = self.deviations[:, at]
            if units is not None and self.blocks is not None:
                roots = _roots(self.blocks[at], device)
                mixed = units.flatten(1).to(roots) @ roots.mT
                deviations = mixed.transpose(0, 1).reshape(len(units), *output[at].shape)
            elif units is not None and self.variance is not None:
                deviations = units * self.variance[at].clamp_min(1e-37).sqrt()
            logits = output[at].to(device, torch.float64) + deviations.to(device, torch.float64)
            real = None if self.real is None else self.real[at].to(device)
            parts.append(summary(link, link.among(logits, real)).to(output))
        return torch.cat(parts)

    def _units(self) -> Tensor | None:
        """Standard draws to stand in for the samples, if that is exact and there can be more."""
        assert self.deviations is not None
        pairs = min(_DRAWS, _DRAWN // self.output[0].numel()) // 2
        known = self.independent or self.blocks is not None
        if not known or 2 * pairs <= len(self.deviations):
            return None
        half = self.output.new_empty(pairs, self.output[0].numel())
        kernels.fill_normal(half, 0, 1.0)
        units = torch.cat((half, -half))
        return (units / units.std(0)).view(-1, 1, *self.output.shape[1:])

    def summarised(self, link: Link | None) -> "Moments":
        """Summaries in place of the samples; with a `link`, those of class probabilities too."""
        if self.deviations is None:
            return self
        brief = replace(self, deviations=None, shift=self.mean_shift, factor=None, blocks=None)
        if brief.shift is not None and brief.shift._base is not None:
            brief.shift = brief.shift.clone()  # a view of all the samples
        if len(self.deviations) > 1:
            brief.variance = self.variance if self.exact else self.deviations.var(0)
            if link is not None:
                brief.softmax_variance = self.over_logits(link, Link.softmax_variance)
                brief.mutual_information = self.over_logits(link, Link.mutual_information)
        return brief

    def shaped(self, leading: tuple[int, ...]) -> "Moments":
        """Summaries, with their first axis divided into these."""
        held = {name: getattr(self, name) for name in _PER_OUTPUT}
        return replace(
            self, **{k: v.unflatten(0, leading) for k, v in held.items() if v is not None}
        )

    def _pad(self, shape: tuple[int, ...]) -> None:
        """Pad the factor for examples of this `shape`. `join` pads the rest."""
        if self.factor is not None:
            rows, groups = (t.view(*self.output.shape, *t.shape[1:]) for t in self.factor)
            rows = _padded(rows, (len(rows), *shape, rows.shape[-1])).flatten(0, -2)
            self.factor = Factor(rows, _padded(groups, (len(groups), *shape)).flatten())
        self.blocks, self.independent = None, False

    @classmethod
    def join(cls, parts: list["Moments"]) -> "Moments":
        """Concatenate `parts`, emptying them, so that only one field is ever held twice.

        Those of unequal shape are padded with zeros, at the end of each axis.
        """
        shapes = {part.output.shape[1:] for part in parts}
        if len(shapes) > 1 or any(part.real is not None for part in parts):
            lengths = list(zip(*shapes, strict=True))
            masked = [p.real.shape[1:] for p in parts if p.real is not None]
            varies = [
                len(set(each)) > 1 or any(m[at] > 1 for m in masked)
                for at, each in enumerate(lengths)
            ]
            for part in parts:
                own = (
                    n if vary else 1 for n, vary in zip(part.output.shape[1:], varies, strict=True)
                )
                real = (
                    part.output.new_ones((), dtype=torch.bool) if part.real is None else part.real
                )
                part.real = real.expand(len(part.output), *own)
                if len(shapes) > 1:
                    part._pad(tuple(map(max, lengths)))
        if any(part.sampled is not None for part in parts):
            for part in (part for part in parts if part.sampled is None):
                part.sampled, part.blocks = torch.zeros_like(part.output, dtype=torch.bool), None
        joined = replace(parts[0], factor=None, independent=all(p.independent for p in parts))
        for name in _PER_OUTPUT:
            if getattr(joined, name) is not None:
                setattr(
                    joined,
                    name,
                    _joined([getattr(part, name) for part in parts], int(name == "deviations")),
                )
            for part in parts:
                setattr(part, name, None)
        factors = [part.factor for part in parts if part.factor is not None]
        if len(factors) == len(parts) and len({factor.rows.shape[1] for factor in factors}) == 1:
            joined.factor = Factor(*map(torch.cat, zip(*factors, strict=True)))
        return joined


def _padded(values: Tensor, shape: Sequence[int]) -> Tensor:
    ends = (end for have, want in zip(values.shape, shape, strict=True) for end in (want - have, 0))
    return (
        values
        if values.shape == tuple(shape)
        else torch.nn.functional.pad(values, list(ends)[::-1])
    )


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    """`torch.cat`, with the other axes padded to the longest. One part is not copied."""
    if len(parts) == 1:
        return parts[0]
    shape = [max(lengths) for lengths in zip(*(part.shape for part in parts), strict=True)]
    return torch.cat(
        [_padded(p, [*shape[:axis], p.shape[axis], *shape[axis + 1 :]]) for p in parts], axis
    )


def _roots(blocks: Tensor, device: torch.device | str) -> Tensor:
    """Cholesky factors in float64, with enough on the diagonal to cover the blocks' rounding."""
    eps, blocks = torch.finfo(blocks.dtype).eps, blocks.to(device, torch.float64)
    jitter = 8 * blocks.shape[1] * eps * blocks.diagonal(0, 1, 2) + 1e-74
    roots: Tensor = torch.linalg.cholesky_ex(blocks + jitter.diag_embed()).L
    return roots


class Candidates(NamedTuple):
    """The mean of J D and its variance, (G, M) at each of G noises, or else (1, M) at any."""

    #: Which M of the outputs these are.
    entries: Tensor | slice
    means: Tensor
    variances: Tensor


class Scales(NamedTuple):
    """The standard deviations of the prior, and of the noise on a training output."""

    prior_std: float
    noise_std: float

    @property
    def ridge(self) -> float:
        """What the noise adds to the diagonal of J J'."""
        return (self.noise_std / self.prior_std) ** 2


@dataclass(frozen=True, kw_only=True)
class Form(ABC):
    """A Gaussian over offsets D from the trained weights. It is immutable."""

    #: Whether its variances have no sampling error.
    exact: ClassVar[bool]
    #: Whether samples give the correlations if a factor of the exact covariance is too large.
    samples_stand_in: ClassVar[bool] = False

    #: Every subclass, the latest first. A file holds the first that recognises it.
    kinds: ClassVar[list[type["Form"]]] = []

    #: This rank's share of the samples.
    shard: Shard
    n_params: int
    seed: int
    #: The scales that it was fitted at, and those that `rescaled` has since given it.
    fitted_scales: Scales
    calibrated: Scales | None = None
    #: Whether it was fitted to labels, so that its mean is not zero.
    has_targets: bool

    def __init_subclass__(cls) -> None:
        Form.kinds.insert(0, cls)

    @property
    def scales(self) -> Scales:
        return self.calibrated or self.fitted_scales

    @abstractmethod
    def planned(self, workload: Workload) -> Workload:
        """`workload`, with the vectors and the purpose that `moments` has for a Jacobian."""

    @abstractmethod
    def moments(self, jacobian: Jacobian, jointly: bool) -> Moments:
        """The posterior of a batch's outputs; if `jointly`, with what their covariance needs."""

    @abstractmethod
    def differentiated(self, output: Tensor, cotangents: Tensors) -> tuple[Tensor, Tensor]:
        """Offsets D (R, P), and the cotangent of J D, (R, N, ...), given those of `moments`."""

    def deviations(self, jacobian: Jacobian) -> Iterator[Tensor]:
        """The samples of J D less their mean, if that is known, a few at a time: each (t, M)."""
        deviations = self.moments(jacobian, False).deviations
        assert deviations is not None
        yield deviations.flatten(1)

    def independent_variance(self, jacobian: Jacobian) -> Tensor | None:
        """Each position's variance, if the last axis's classes are independent and share it."""
        return None

    def factor_of(self, rows: Tensor) -> Tensor:
        """F, where `rows` (M, P) times D has covariance F F'; for `exact` forms and autograd."""
        raise NotImplementedError

    @abstractmethod
    def candidates(self, jacobian: Jacobian) -> Candidates:
        """The posterior of some or all of a regression's outputs, for calibration."""

    @abstractmethod
    def noises(self, mean_variance: float) -> Tensor:
        """The noise variances (G,) for calibration to try, at the fitted prior."""

    @abstractmethod
    def rescaled(self, factor: float, noise_std: float) -> "Form":
        """The posterior at `factor` times the fitted prior_std, and at `noise_std`."""

    @abstractmethod
    def to(self, device: torch.device) -> "Form": ...

    @abstractmethod
    def state_dict(self) -> tuple[Json, Tensors]:
        """Its part of a file's header and tensors. All ranks call it; the first gets the whole."""

    @classmethod
    @abstractmethod
    def from_state_dict(
        cls, header: Json, tensors: Tensors, ranks: Ranks, placed: Callable[[Tensor], Tensor]
    ) -> "Form | None":
        """The form that a file holds, if it is of this kind. `placed` copies to the device."""
