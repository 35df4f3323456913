"""How the noise and the posterior's spread differ from one output to another.

Rows of J and their targets are divided by each output's noise before any solver sees them.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._data import IGNORED, Batch, Inputs, NamedParts
from .._data.weights import broadcast
from .._runtime.errors import FastlinError
from .example_weights import evening
from .noise_profile import NoiseProfile
from .outliers import NEAREST, excess

#: An estimate of a log variance from n labels errs by this over n, in variance. Normal errors
#: would give 2, but real ones have heavier tails.
_ERROR = 4.0
#: No output's scale is below this share of the largest, which would outrun float32.
_LEAST = 1e-15
#: The least share of its move that the mean keeps through an update.
_LEAST_SHIFT = 0.01
_SAVED, _PROFILE = "outputs.", "noise profile."


def rms(values: Tensor) -> float:
    return float(values.square().mean()) ** 0.5


def fits(scales: Tensor, output: tuple[int, ...]) -> bool:
    """Whether `scales` broadcast to one example of an output of this shape."""
    pairs = zip(reversed(scales.shape), reversed(output[1:]), strict=False)
    return scales.ndim < len(output) and all(mine in (1, whole) for mine, whole in pairs)


def relative_scales(variances: Tensor, counts: Tensor) -> Tensor | None:
    """Each output's standard deviation over their root mean square, or None if they are alike.

    `variances` (K,) are estimates from `counts` labels. They are drawn toward their mean by as
    much as chance explains of their differences.
    """
    known = (counts > 0) & (variances > 0)
    if (freedom := int(known.sum()) - 1) < 1:
        return None
    logs, precisions = variances.where(known, 1).log(), (counts * known).double() / _ERROR
    deviations = logs - (logs * precisions).sum() / precisions.sum()
    if (chi2 := float(precisions @ deviations.square())) < freedom + 4 * math.sqrt(2 * freedom):
        return None
    between = (chi2 - freedom) / float(precisions.sum())
    scales = (deviations * between / (between + 1 / precisions) / 2).exp()
    scales = scales.where(known | (counts == 0), scales.min()).clamp_min(_LEAST * scales.max())
    return scales / rms(scales)


@functools.lru_cache(16)
def _moved(scales: Tensor, device: torch.device) -> Tensor:
    """Copying for each batch would wait for the device, and a CUDA graph could not do it."""
    with torch.inference_mode(False):
        return scales.to(device)


def _like(scales: Tensor, output: Tensor) -> Tensor:
    return (scales if scales.device == output.device else _moved(scales, output.device)).to(output)


@dataclass(frozen=True)
class OutputScales:
    """Factors on a form's two scales. Tensors broadcast to one example's output; None is 1.

    An output's noise is the form's times `noise` and `gain`, and times what a variance head gives.
    If the outputs have `names`, a tensor's last axis runs over each name's channels in turn.
    """

    #: The fit divided each row of J by this.
    noise: Tensor | None = None
    #: On the posterior's deviations, as fitted and as calibrated. The mean does not depend on it.
    fitted_gain: Tensor | None = None
    gain: Tensor | None = None
    #: Whether `noise` is the user's, and so must suit every output.
    given: bool = False
    #: If a variance head gives the noise, its RMS on the training data. Files hold this name.
    head: float | None = None
    #: The share of the mean's difference from the network's output that is kept: as fitted, and as
    #: calibrated.
    fitted_shift: float = 1.0
    shift: float = 1.0
    #: The share that was kept at the last update, which divided its targets by this.
    updated_shift: float = 1.0
    #: How a new label's noise varies with the input. The fit does not weigh its rows by it.
    profile: NoiseProfile | None = None
    #: The residuals beyond which labels are outliers: in the fit, and in `new` data unless the
    #: label is -100. Then the labels' median and interquartile range, to make (4, ...).
    limits: Tensor | None = None
    #: If the examples have weights: the root of the weight that the limits are for, and the
    #: `fixed_share`, (2, ...).
    scatter: Tensor | None = None
    #: A new label of weight w has at least `floor[0] / w + floor[1]` times the noise's variance,
    #: as the network's own error does not shrink with w. The fit does not weigh its rows by it.
    floor: Tensor | None = None
    #: The weight of an example that comes without one. If it is None, no batch's weights count.
    plain_weight: float | None = None
    #: The number of channels of each named output: a matrix's columns, or else one for it all.
    names: dict[str, int] | None = None
    #: Where the names lie in the batch at hand. See `on`.
    layout: NamedParts | None = None

    def on(self, layout: NamedParts | None) -> "OutputScales":
        """Return the scales for a batch whose named outputs are joined in this `layout`."""
        return self if layout is None else replace(self, layout=layout)

    def by_name(self, scales: Tensor) -> dict[str, Tensor]:
        assert self.names is not None
        return dict(zip(self.names, scales.split([*self.names.values()], -1), strict=True))

    def pooled(self, values: Tensor, counts: Tensor) -> Tensor:
        """For each channel, its name's mean of `values`, by their `counts`. NaN if it has none."""
        pairs = zip(*(self.by_name(t).values() for t in (values * counts, counts)), strict=True)
        return torch.cat([(own.sum() / seen.sum()).expand(len(own)) for own, seen in pairs])

    def within_names(self, variances: Tensor, counts: Tensor) -> Tensor:
        """The `relative_scales` of each name's channels, among themselves."""
        pairs = zip(*(self.by_name(t).values() for t in (variances, counts)), strict=True)
        found = ((own, relative_scales(own, seen)) for own, seen in pairs)
        return torch.cat([torch.ones_like(own) if each is None else each for own, each in found])

    def relative(self, variances: Tensor, counts: Tensor) -> Tensor | None:
        """`relative_scales`; but a name is judged on its own labels, however many another has."""
        if not self.names:
            return relative_scales(variances, counts)
        logs = self.pooled(variances, counts := counts.to(variances)).log()
        labels = torch.cat([own.sum().expand(len(own)) for own in self.by_name(counts).values()])
        known = logs.isfinite()
        deviations = (logs - logs[known] @ counts[known] / counts[known].sum()).where(known, 0)
        kept = (1 - _ERROR / (labels * deviations.square())).clamp_min(0)  # beyond chance
        scales = (kept * deviations / 2).exp() * self.within_names(variances, counts)
        return scales / float(scales.square() @ counts / counts.sum()) ** 0.5

    def share_of(self, scales: Tensor, name: str, shape: Sequence[int]) -> Tensor:
        """One name's `scales`, for its output of this `shape`. Other widths take the largest."""
        own, row = self.by_name(scales)[name], tuple(shape[1:])
        if own.shape[-1] == math.prod(row):
            return own.reshape((*own.shape[:-1], *row))
        return own.amax(-1)

    def of_name(self, name: str, shape: Sequence[int]) -> "OutputScales":
        """Return the scales with which a prediction of one named output is read."""
        noise, gain = (
            None if scales is None else self.share_of(scales, name, shape)
            for scales in (self.noise, self.gain)
        )
        return OutputScales(noise=noise, gain=gain, shift=self.shift)

    def _spread(self, scales: Tensor) -> Tensor:
        """Named `scales`, with their last axis spread along the joined output's."""
        layout = self.layout
        assert layout is not None
        parts, leading = [], scales.shape[:-1]
        for name, shape, size in zip(layout.names, layout.shapes, layout.sizes, strict=True):
            row = self.share_of(scales, name, shape if layout.flat else (1, *shape))
            row = row.reshape(*leading, -1)
            parts.append(row.tile(size // row.shape[-1]))
        return torch.cat(parts, -1)

    def shape_for(self, output: Sequence[int], class_axis: int | None) -> tuple[int, ...]:
        """The shape of the scales. Positions in an image or a sequence share one."""
        if self.names:
            return (sum(self.names.values()),)
        axis = class_axis if len(output) > 2 else None
        return tuple(n if axis in (None, at) else 1 for at, n in enumerate(output))[1:]

    def places(self, shape: tuple[int, ...], output: Sequence[int]) -> Tensor:
        """For each entry of an `output`, its scale's place among those of this `shape`."""
        places = torch.arange(math.prod(shape), device="cpu").view(shape)
        return (places if self.layout is None else self._spread(places)).expand(output)

    def _at(self, scales: Tensor | None, output: Tensor) -> Tensor | None:
        if scales is not None and self.layout is not None:
            return self._spread(_like(scales, output)).expand_as(output)
        if scales is not None and fits(scales, output.shape):
            return _like(scales, output).expand_as(output)
        if scales is not None and scales is self.noise and self.given:
            raise FastlinError(
                f"noise_std has shape {tuple(scales.shape)}, which does not broadcast to one "
                f"example's output, of shape {tuple(output.shape[1:])}. For a noise that differs "
                "between examples, put it in batches that are mappings, and pass its key."
            )
        return None

    def noise_at(self, output: Tensor, own: Tensor | None) -> Tensor | None:
        """The factor on each output's noise, before `gain`. `own` is a variance head's output."""
        return self._at(self.noise, output) if own is None else own.to(output).view_as(output)

    def roots_at(self, batch: Batch | None, output: Tensor) -> Tensor | None:
        """The square root of each output's weight, or None if all are 1."""
        if self.plain_weight is None:
            return None
        if batch is not None and batch.weights is not None:
            roots = batch._replace(weights=batch.weights.sqrt().to(output), layout=self.layout)
            return broadcast(roots, output.shape)
        if self.plain_weight == 1:
            return None
        return output.new_full((), self.plain_weight**0.5).expand_as(output)

    def own_noise(
        self, inputs: Inputs, output: Tensor, head: Tensor | None, batch: Batch | None = None
    ) -> Tensor | None:
        """The `own` of `noise_at` for new labels, at the weights that their `batch` gives."""
        own = self._unweighted_noise(inputs, output, head)
        if self.plain_weight is None:
            return own
        own, roots = self.noise_at(output, own), self.roots_at(batch, output)
        own = torch.ones_like(output) if own is None else own
        roots = torch.ones_like(output) if roots is None else roots
        if self.floor is None:
            return own / roots
        floor = _like(self.floor, output)
        if self.layout is not None:
            floor = self._spread(floor)
        falling, staying = floor if self._suit(floor[0], output) else floor.flatten(1).amax(1)
        return own * (falling.sqrt() / roots).hypot(staying.sqrt()).fmax(1 / roots)

    def _unweighted_noise(
        self, inputs: Inputs, output: Tensor, head: Tensor | None
    ) -> Tensor | None:
        """A variance `head`'s noise, or else the profile's."""
        if head is not None or self.profile is None:
            return None if head is None else head.to(output).view_as(output)
        even, profile = self._at(self.noise, output), self.profile
        if self.layout is not None and profile.weights.ndim > 1:
            profile = profile._replace(weights=self._spread(profile.weights.to(output.device).T).T)
        factor = profile.at(inputs, output) if self._suit(profile.least, output) else None
        factor = torch.ones_like(output) if factor is None else factor
        return factor if even is None else factor * even

    def _suit(self, scales: Tensor, output: Tensor) -> bool:
        return self.layout is not None or fits(scales, output.shape)

    def outliers(
        self, labels: Tensor, output: Tensor, head: Tensor | None, roots: Tensor | None, new: bool
    ) -> Tensor | None:
        """Which `labels` are outliers, or None if none are.

        A variance `head` may excuse them, and so may small weights, which have these `roots`.
        """
        if self.limits is None or not self._suit(self.limits[0], output):
            return None
        limits = _like(self.limits, output)
        near, far, *bulk = limits if self.layout is None else self._spread(limits)
        sizes = plain = excess(labels, output, *bulk)
        if roots is not None or self.scatter is not None:
            sizes = plain * self._evening(output, roots)
        if (wild := sizes > near).is_cpu and not wild.any():
            return None
        if head is not None:
            plain = plain if roots is None else plain * roots
            wild &= plain > NEAREST * head.to(output).view_as(output)
        return wild & ((sizes > far) | (labels == IGNORED)) if new else wild

    def _evening(self, output: Tensor, roots: Tensor | None) -> Tensor | float:
        """The factors on the residuals, as `evening` has them, but never above a weight's own."""
        if self.scatter is None:
            return 1.0 if roots is None else roots.clamp_max(1)
        scatter = _like(self.scatter, output)
        unit, fixed = scatter if self.layout is None else self._spread(scatter)
        relative = (1 if roots is None else roots) / unit
        return evening(relative.square(), fixed).minimum(relative)

    def gain_at(self, output: Tensor) -> Tensor | None:
        """The factor on each output's deviations. Outputs of another shape share one."""
        gain = self._at(self.gain, output)
        return (
            torch.full_like(output, self.mean_gain)
            if gain is None and self.gain is not None
            else gain
        )

    @property
    def mean_gain(self) -> float:
        return 1.0 if self.gain is None else rms(self.gain)

    @property
    def mean_noise(self) -> float:
        """The root mean square of all the factors on the noise of an example without a weight."""
        return self._mean_factor() / math.sqrt(self.plain_weight or 1.0)

    def _mean_factor(self) -> float:
        if self.noise is None:
            return (self.head or 1.0) * self.mean_gain
        if self.gain is not None and fits(self.noise, (1, *self.gain.shape)):
            return rms(self.noise * self.gain)
        return rms(self.noise) * self.mean_gain

    def as_fitted(self) -> "OutputScales":
        return replace(self, gain=self.fitted_gain, shift=self.fitted_shift)

    def for_update(self) -> "OutputScales":
        """Return the scales under which new labels move the mean in full, and old ones as now."""
        shift = max(self.shift, _LEAST_SHIFT)
        return replace(self, fitted_shift=shift, shift=shift, updated_shift=shift)

    def state_dict(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the header entries and the tensors that a file keeps for these scales."""
        tensors = {_SAVED + k: v.clone() for k, v in vars(self).items() if isinstance(v, Tensor)}
        if self.profile is not None:
            tensors |= {_PROFILE + k: v.clone() for k, v in self.profile._asdict().items()}
        return {k: v for k, v in vars(self).items() if isinstance(v, float | int | dict)}, tensors

    @classmethod
    def from_state_dict(cls, header: dict[str, Any], tensors: dict[str, Tensor]) -> "OutputScales":
        own: dict[str, Any] = {
            k.removeprefix(_SAVED): v.clone() for k, v in tensors.items() if k.startswith(_SAVED)
        }
        if parts := [
            tensors[k].clone() for f in NoiseProfile._fields if (k := _PROFILE + f) in tensors
        ]:
            own["profile"] = NoiseProfile(*parts)
        if names := header.get("names"):
            own["names"] = dict(sorted(names.items()))
        return cls(**header | own)


def given_noise(noise_std: Any) -> Tensor:
    """The user's standard deviations for one example's outputs, checked."""
    try:
        noise = torch.as_tensor(noise_std).detach().to("cpu", torch.float64, copy=True)
    except (TypeError, ValueError, RuntimeError) as error:
        raise FastlinError(
            f"noise_std must be a number, a tensor, a mapping or a function, not {noise_std!r}."
        ) from error
    if not (noise.numel() and (noise > 0).all() and noise.isfinite().all()):
        raise FastlinError("Every entry of a tensor noise_std must be positive and finite.")
    return noise.contiguous()
