"""What a prediction holds about some outputs: made batch by batch, thinned, and joined."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from . import _kernels as kernels
from ._fitted import Fitted, Parts
from ._jacobian import Jacobian
from ._solvers import Factor

#: Samples that are converted to float64 at once, in entries.
_PIECE = 1 << 22
#: Draws of an example's logits where their law is known: at most so many, with so many entries.
_DRAWS, _DRAWN = 256, 1 << 12
_PER_OUTPUT = "output", "deviations", "shift", "variance", "softmax_variance", "mutual_information"


@dataclass
class Outputs:
    """A sample is `output` + `shift` + its deviation. The three are apart, to keep their digits.

    `shift` is None where the mean is known only through the deviations. The fields after it are
    None where they are to be had from the deviations, and the deviations if they were not kept.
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

    @classmethod
    def of(cls, output: Tensor, products: Tensor, fitted: Fitted) -> "Outputs":
        """From J D for each row D of the offsets, (rows, N, ...)."""
        shift = None
        if fitted.centre == "row":
            products, shift = products[:-1], products[-1]
        elif fitted.centre == "zero":
            shift = output.new_zeros(()).expand_as(output)
        if fitted.scale == 1:
            return cls(output, products, shift)
        if shift is None and fitted.task == "regression":
            shift = products.mean(0)
            products = products - shift
        return cls(output, products * fitted.scale, shift)

    @classmethod
    def at(cls, jacobian: Jacobian, parts: Parts, jointly: bool) -> "Outputs":
        output, spectrum, fitted = jacobian.output, parts.spectrum, parts.fitted
        products = parts.shard.all_samples(jacobian.jvp(parts.offsets))
        made = cls.of(output, products.view(-1, *output.shape), fitted)
        if spectrum is not None:
            variance, made.factor = spectrum.variance(jacobian, fitted.ridge, jointly)
            made.variance, made.exact = (variance * fitted.prior_std**2).view(output.shape), True
            if (features := jacobian.features) and features.head == spectrum.head:
                made.independent = len(features.features) == len(output)
            if made.factor is not None:
                made.factor = made.factor._replace(rows=made.factor.rows * fitted.prior_std)
        return made

    @property
    def moved(self) -> Tensor:
        """The mean, less the output."""
        if self.shift is not None:
            return self.shift
        assert self.deviations is not None
        return self.deviations.mean(0)

    def sound(self) -> Tensor:
        """Whether everything is finite, left on the device."""
        parts = self.output, self.deviations, self.shift, self.variance
        return torch.stack([part.isfinite().all() for part in parts if part is not None]).all()

    def over_logits(
        self, summary: Callable[[Tensor, int | None], Tensor], axis: int | None
    ) -> Tensor:
        """In float64: in float32, confident probabilities round to 1 and seem not to vary."""
        assert self.deviations is not None
        device = "cpu" if self.output.is_mps else self.output.device
        units, parts = self._units(), []
        step = max(1, _PIECE // (self.deviations if units is None else units)[:, 0].numel())
        for at in (slice(start, start + step) for start in range(0, len(self.output), step)):
            deviations = self.deviations[:, at]
            if units is not None and self.variance is not None:
                deviations = units * self.variance[at].clamp_min(1e-37).sqrt()
            output, deviations = (
                t.to(device, torch.float64) for t in (self.output[at], deviations)
            )
            parts.append(summary(output + deviations, axis).to(self.output))
        return torch.cat(parts)

    def _units(self) -> Tensor | None:
        """Standard draws to stand in for the samples, if that is exact and there can be more."""
        assert self.deviations is not None
        pairs = min(_DRAWS, _DRAWN // self.output[0].numel()) // 2
        if not self.independent or 2 * pairs <= len(self.deviations):
            return None
        half = self.output.new_empty(pairs, self.output[0].numel())
        kernels.fill_normal(half, 0, 1.0)
        units = torch.cat((half, -half))
        return (units / units.std(0)).view(-1, 1, *self.output.shape[1:])

    def thinned(self, logits: bool, axis: int | None) -> "Outputs":
        """Summaries in place of the samples; with `logits`, those of class probabilities too."""
        if self.deviations is None:
            return self
        thin = replace(self, deviations=None, shift=self.moved, factor=None)
        if thin.shift is not None and thin.shift._base is not None:
            thin.shift = thin.shift.clone()  # a view of all the samples
        if len(self.deviations) > 1:
            thin.variance = self.variance if self.exact else self.deviations.var(0)
            if logits:
                thin.softmax_variance = self.over_logits(softmax_variance, axis)
                thin.mutual_information = self.over_logits(mutual_information, axis)
        return thin

    @classmethod
    def join(cls, parts: list["Outputs"]) -> "Outputs":
        """Empties the parts as it goes, so that only one field is ever held twice."""
        joined = replace(parts[0], factor=None, independent=all(p.independent for p in parts))
        for name in _PER_OUTPUT:
            if getattr(joined, name) is not None:
                axis = int(name == "deviations")
                setattr(joined, name, torch.cat([getattr(part, name) for part in parts], axis))
            for part in parts:
                setattr(part, name, None)
        factors = [part.factor for part in parts if part.factor is not None]
        if len(factors) == len(parts) and len({factor.rows.shape[1] for factor in factors}) == 1:
            joined.factor = Factor(*map(torch.cat, zip(*factors, strict=True)))
        return joined


def softmax_variance(logits: Tensor, axis: int | None) -> Tensor:
    return (logits.sigmoid() if axis is None else logits.softmax(axis)).var(0)


def mutual_information(logits: Tensor, axis: int | None) -> Tensor:
    if axis is None:
        logits, axis = torch.stack((logits, torch.zeros_like(logits)), -1), -1
    logs = logits.log_softmax(axis)
    mixture = logs.logsumexp(0) - math.log(len(logs))
    return (logs.exp() * (logs - mixture)).sum(axis).mean(0).clamp_min(0)


def probit(output: Tensor, variance: Tensor) -> Tensor:
    """Logits whose softmax approximates the mean softmax of Gaussian ones."""
    return output / (1 + math.pi / 8 * variance).sqrt()
