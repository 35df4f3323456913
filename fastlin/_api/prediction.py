"""Samples of the outputs at some inputs, and their summaries."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from scipy.special import ndtri
from torch import Tensor

from .._forms import Factor, Form, Moments
from .._jacobian import Jacobian
from .._likelihood import Link, TaskLikelihood, check_noise, probit
from .._runtime.arguments import real
from .._runtime.errors import FastlinError, warn
from .._runtime.memory import require_free

#: Unless they are asked for, samples are kept up to this many bytes.
_MOST_SAMPLES = 1 << 30
#: Likewise the factor of an exact covariance, in bytes and in outputs.
_MOST_FACTOR, _MOST_JOINT = 1 << 27, 8192
#: Even when asked for: a covariance of more outputs takes over 4 GB.
_MOST_JOINT_ASKED = 1 << 15


def own_precision(device: torch.device) -> AbstractContextManager[object]:
    """Keep the caller's autocast from rounding a result."""
    usable = torch.amp.is_autocast_available(device.type)
    return torch.autocast(device.type, enabled=False) if usable else nullcontext()


class Prediction:
    """The posterior at N inputs. `Posterior.predict` makes it.

    Attributes:
        output: The network's own output f(x), of shape (N, ...).
    """

    def __init__(self, moments: Moments, form: Form, likelihood: TaskLikelihood) -> None:
        self.output, scales = moments.output, likelihood.scales
        gain, noise = scales.gain_at(self.output), scales.noise_at(self.output, moments.noise)
        self._moments = moments.scaled(gain, scales.shift)
        self._noise_std = (
            form.scales.noise_std * (1 if gain is None else gain) * (1 if noise is None else noise)
        )
        self._samples, self._likelihood = form.shard.samples, likelihood
        self._samples_stand_in = form.samples_stand_in

    def __repr__(self) -> str:
        return f"Prediction({self._samples} samples of shape {tuple(self.output.shape)})"

    @property
    def samples(self) -> Tensor:
        """f(x) + J(x) D for each sample's offset D, of shape (T, N, ...)."""
        centre = self.output if self._moments.shift is None else self.mean
        return centre + self._deviations("samples")

    @property
    def mean(self) -> Tensor:
        """The posterior mean, of shape (N, ...). Only for SGD is it estimated from `samples`."""
        return self.output + self._moments.mean_shift

    @property
    def variance(self) -> Tensor:
        """The variance without noise, (N, ...): exact, or else unbiased from `samples`."""
        if self._moments.variance is None or self._moments.sampled is not None:
            self._need_spread()
        if self._moments.variance is not None:
            return self._moments.variance.clone()
        return self._deviations("variance").var(0)

    @property
    def covariance(self) -> Tensor:
        """As `variance`, between all M entries of `output` in row-major order: (M, M)."""
        with own_precision(self.output.device):
            return self._covariance()

    def _covariance(self) -> Tensor:
        entries, factor = self.output.numel(), self._moments.factor
        needed = 2 * entries**2 * self.output.element_size()
        remedy = "Predict fewer inputs at a time"
        require_free(needed, self.output.device, "This covariance", remedy)
        if not self._moments.exact:
            self._need_spread()
            return self._deviations("covariance").flatten(1).T.cov().view(entries, entries)
        if factor is not None:
            return factor.covariance()
        remedy = (
            "Predict fewer inputs at a time, or for up to 32,768 outputs pass keep_samples=True; "
            "and pass inputs that do not require grad."
        )
        if not self._samples_stand_in:
            raise FastlinError(f"The exact covariance was not kept. {remedy}")
        factor = Factor.of_samples(self._deviations("covariance"), self.variance)
        warn(f"the exact covariance was not kept, so its correlations are the samples'. {remedy}")
        return factor.covariance()

    @property
    def predictive_variance(self) -> Tensor:
        """The variance of a new label in a regression: `variance`, plus the noise's."""
        if not self._likelihood.has_targets:
            raise FastlinError(
                "Only a regression has a predictive variance and intervals. Use probs, "
                "softmax_variance or mutual_information; or variance, for the logits."
            )
        return self.variance + self._noise_std**2

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The ends of the central interval that holds a new label with probability `level`."""
        quantile = float(ndtri((1 + real("level", level, fraction=True)) / 2))
        mean, half = self.mean, quantile * self.predictive_variance.sqrt()
        return mean - half, mean + half

    @property
    def probs(self) -> Tensor:
        """Class probabilities by the probit approximation, from `output` and `variance`."""
        with own_precision(self.output.device):
            return self._link().probabilities(probit(self.output, self.variance))

    @property
    def softmax_variance(self) -> Tensor:
        """The variance of each class's probability under the posterior, of shape (N, ...)."""
        return self._over_logits(self._moments.softmax_variance, self._link().softmax_variance)

    @property
    def mutual_information(self) -> Tensor:
        """The information that the label and the sample share, in nats, without the class axis.

        For one logit or several independent ones, there is a value for each logit.
        """
        return self._over_logits(self._moments.mutual_information, self._link().mutual_information)

    def _over_logits(self, kept: Tensor | None, summary: Callable[[Tensor], Tensor]) -> Tensor:
        self._need_spread()
        with own_precision(self.output.device):
            return self._moments.over_logits(summary) if kept is None else kept.clone()

    def _deviations(self, wanted: str) -> Tensor:
        if self._moments.deviations is None:
            raise FastlinError(
                f"This prediction kept only summaries, so it has no `{wanted}`. Pass "
                "keep_samples=True, or predict fewer inputs at a time."
            )
        return self._moments.deviations

    def _need_spread(self) -> None:
        if self._samples < 2:
            raise FastlinError("One sample has no spread. Fit with samples=2 or more.")

    def _link(self) -> Link:
        return self._likelihood.link(self.output.shape)


class Collector:
    """Gathers a prediction batch by batch, with its samples only while they are few."""

    def __init__(
        self, likelihood: TaskLikelihood, keep: bool | None, count: int | None, budget: int
    ) -> None:
        """`keep` is `predict`'s `keep_samples`, and `count` the number of batches, if known."""
        self._likelihood, self._keep, self._count = likelihood, keep, count
        self._limit = min(_MOST_SAMPLES, budget // 2)
        self._parts: list[Moments] = []
        self._finite: list[Tensor] = []
        self._constant: list[Tensor] = []
        self._sample_bytes = self._factor_bytes = self._entries = 0
        self._brief = keep is False
        self._jointly = keep is not False

    def jointly(self, entries: int) -> bool:
        """Whether the next batch, with this many outputs, should have its covariance's factor."""
        self._entries += entries
        ahead = 1.0
        if self._limit < _MOST_FACTOR:  # too little to hold a factor that will be dropped later
            ahead = max(1, ((self._count or 1) - 1) / (len(self._parts) + 1))
        large = max(self._entries / _MOST_JOINT, self._factor_bytes / _MOST_FACTOR) * ahead > 1
        large |= self._brief
        if self._jointly and (self._entries > _MOST_JOINT_ASKED if self._keep else large):
            self._jointly = False
            for part in self._parts:
                part.factor = None
        return self._jointly

    def add(self, part: Moments, jacobian: Jacobian) -> None:
        output, deviations = part.output, part.deviations
        assert deviations is not None
        self._check_shape(output)
        if not self._likelihood.has_targets:
            self._likelihood.range.add(output, jacobian.info.linear)
        elif jacobian.noise is not None:
            part.noise = jacobian.noise.to(output).view_as(output)
            check_noise(part.noise, len(self._parts))
        self._finite.append(part.is_finite())
        spread = deviations if part.variance is None else part.variance[None]
        self._constant.append((spread == 0).all(0).reshape(len(output), -1).all(1))
        self._sample_bytes += deviations.nbytes
        self._factor_bytes += part.factor.rows.nbytes if part.factor else 0
        first, others = not self._parts, max(1, (self._count or 1) - 1)
        expected = self._sample_bytes * (others if first else 1)
        if self._keep is None and not self._brief and expected > self._limit:
            self._brief, self._parts = True, [self._summarised(held) for held in self._parts]
        if first:
            joint = self._keep and others * output.numel() <= _MOST_JOINT_ASKED
            kept = self._sample_bytes + (self._factor_bytes if joint else 0)
            size = others * (output.nbytes + (2 * output.nbytes if self._brief else kept))
            remedy = "Predict fewer inputs at a time"  # all is held twice while it is joined
            require_free(2 * size, output.device, "This prediction", remedy)
        self._parts.append(self._summarised(part) if self._brief else part)

    def _summarised(self, part: Moments) -> Moments:
        try:
            link = self._likelihood.link(part.output.shape)
        except FastlinError:  # it is raised again for whoever asks for probabilities
            link = None
        return part.summarised(link)

    def _check_shape(self, output: Tensor) -> None:
        if output.ndim <= (self._likelihood.class_axis or 0):
            raise FastlinError(
                f"The model's output has shape {tuple(output.shape)}, with fewer axes than in the "
                "fit. Put examples along the first axis; for one example x, pass x[None]."
            )
        if self._parts and output.shape[1:] != (first := self._parts[0].output.shape)[1:]:
            raise FastlinError(
                f"Batch {len(self._parts)} gave an output of shape {tuple(output.shape)}, which "
                f"cannot be joined to the first batch's {tuple(first)}. Pad the inputs to one "
                "size, or predict one batch at a time."
            )

    def joined(self) -> Moments:
        if False in (finite := torch.stack(self._finite).tolist()):
            raise FastlinError(
                "The model's output or its gradient is NaN or infinite on batch "
                f"{finite.index(False)}. Check that batch's inputs."
            )
        if (constant := torch.cat(self._constant)).any() and not constant.all():
            warn(
                f"{int(constant.sum())} of these outputs do not depend on the chosen parameters, "
                "so they have no variance. If the model has several heads, name all in `params`."
            )
        return Moments.join(self._parts)
