"""Samples of the outputs at some inputs, and their summaries."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from scipy.special import ndtri
from torch import Tensor

from .._forms import Factor, Form, Moments
from .._likelihood import Link, TaskLikelihood, probit
from .._runtime.arguments import integer, real
from .._runtime.errors import FastlinError, warn
from .._runtime.memory import require_free
from .input_gradients import FollowedMoments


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
        self._moments, self._gain = moments.scaled(gain, scales.shift), gain
        self._noise_std = (
            form.scales.noise_std * (1 if gain is None else gain) * (1 if noise is None else noise)
        )
        self._samples, self._likelihood = form.shard.samples, likelihood
        self._samples_stand_in = form.samples_stand_in

    def __repr__(self) -> str:
        return f"Prediction({self._samples} samples of shape {tuple(self.output.shape)})"

    @property
    def mask(self) -> Tensor:
        """True where an output is real, and false where it is padding, the inputs' or fastlin's.

        It has the output's shape, less a last axis of classes if there are three axes or more.
        """
        output, real = self.output, self._moments.real
        mask = output.new_ones((), dtype=torch.bool) if real is None else real
        if (
            output.ndim > 2
            and self._likelihood.class_axis in (None, output.ndim - 1)
            and mask.shape[-1:] in ((), (1,))
        ):
            return mask.expand(*output.shape[:-1], 1)[..., 0].clone()
        return mask.expand_as(output).clone()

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
        """As `variance`, between all M entries of `output` in row-major order: (M, M).

        If `predict` did not keep the exact one, this is an error after `Exact`. After `Sketch` it
        warns, and has the exact variances with the samples' correlations.
        """
        return self.covariances(len(self.output))[0]

    def covariances(self, size: int, *, dtype: torch.dtype | None = None) -> Tensor:
        """The covariance within each set of `size` consecutive examples: (N / size, m, m).

        These are the blocks on the diagonal of `covariance`, at a cost in proportion to their
        number. In torch.float64 as the `dtype`, small eigenvalues survive the sums that give them.
        """
        output, size = self.output, integer("size", size)
        if len(output) % size:
            raise FastlinError(f"{len(output)} examples do not make whole sets of {size}.")
        if dtype not in (None, torch.float32, torch.float64):
            raise FastlinError(f"dtype must be torch.float32 or torch.float64, not {dtype!r}.")
        sets, dtype = len(output) // size, dtype or output.dtype
        needed = 2 * output.numel() ** 2 // sets * dtype.itemsize
        require_free(needed, output.device, "This covariance", "Predict fewer inputs at a time")
        with own_precision(output.device):
            rows, groups = (part.unflatten(0, (sets, -1)) for part in self._factor())
            rows = rows.to(dtype)
            found = (rows @ rows.mT).mul_(groups[:, None] == groups[..., None])
        moments = self._moments
        if isinstance(moments, FollowedMoments) and moments.follow and moments.factor:
            gain = None if self._gain is None else self._gain.reshape(sets, -1)
            return moments.follow(found, gain)
        return found

    def _factor(self) -> Factor:
        if not self._moments.exact:
            self._need_spread()
            samples = self._deviations("covariance").flatten(1)
            return Factor.of((samples - samples.mean(0)).T / (len(samples) - 1) ** 0.5)
        if self._moments.factor is not None:
            return self._moments.factor
        remedy = (
            "Predict fewer inputs at a time, or for up to 32,768 outputs pass keep_samples=True."
        )
        if not self._samples_stand_in:
            raise FastlinError(f"The exact covariance was not kept. {remedy}")
        factor = Factor.of_samples(self._deviations("covariance"), self.variance)
        warn(f"the exact covariance was not kept, so its correlations are the samples'. {remedy}")
        return factor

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
        """Class probabilities by the probit approximation, from `output` and `variance`.

        One logit, or the task "multilabel", gives a sigmoid for each logit.
        """
        link = self._link()
        with own_precision(self.output.device):
            return link.probabilities(
                link.among(probit(self.output, self.variance), self._moments.real)
            )

    @property
    def softmax_variance(self) -> Tensor:
        """The variance of each class's probability under the posterior, of shape (N, ...).

        This and `mutual_information` come from the samples. Where the logits' distribution is
        known, after `Exact` on a last layer or `Sketch` with every variance exact, they use up to
        256 draws from it instead.
        """
        return self._over_logits(self._moments.softmax_variance, Link.softmax_variance)

    @property
    def mutual_information(self) -> Tensor:
        """The information that the label and the sample share, in nats, without the class axis.

        For one logit or several independent ones, there is a value for each logit.
        """
        return self._over_logits(self._moments.mutual_information, Link.mutual_information)

    def _over_logits(
        self, kept: Tensor | None, summary: Callable[[Link, Tensor], Tensor]
    ) -> Tensor:
        link = self._link()
        self._need_spread()
        with own_precision(self.output.device):
            return self._moments.over_logits(link, summary) if kept is None else kept.clone()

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
