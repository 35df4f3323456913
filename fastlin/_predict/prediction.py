"""The posterior at some inputs. Each statistic is computed when it is first read."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._forms import Factor, Form
from .._forms.empirical import require_spread
from .._likelihood import Link, TaskLikelihood, gaussian_width
from .._runtime.arguments import integer, real
from .._runtime.errors import FastlinError, warn
from .._runtime.log import Job, Stage, show_progress
from .._runtime.memory import require_free
from .input_gradients import FollowedMoments
from .moments import Moments

R = TypeVar("R")
#: With fewer outputs, no statistic takes long enough to need a progress bar.
_WORTH_A_BAR = 256


def own_precision(device: torch.device) -> AbstractContextManager[object]:
    """Keep the caller's autocast from rounding a result."""
    usable = torch.amp.is_autocast_available(device.type)
    return torch.autocast(device.type, enabled=False) if usable else nullcontext()


class Prediction:
    """Means, variances and probabilities for N inputs, as returned by `Posterior.predict`.

    Each statistic is computed when you read it, without running the model. Later changes to the
    posterior or the model do not affect a prediction.

    If the outputs have names, `prediction[name]` is that output's `Prediction`, in that output's
    shape, and `keys`, `values` and `items` work as for a dict. All the outputs' `samples` come from
    the same draws of the weights.

    Attributes:
        output: The network's own output f(x), of shape (N, ...).
    """

    def __init__(
        self, moments: Moments, form: Form, likelihood: TaskLikelihood, progress: bool
    ) -> None:
        self._progress = progress and moments.output.numel() > _WORTH_A_BAR
        self.output, self._moments, self._likelihood = moments.output, moments, likelihood
        self._known: dict[str, Tensor | None] = {}
        self._exact, self._approximate = form.exact, form.distribution.approximate
        gain = self._gain = likelihood.scales.gain_at(self.output)
        self._noise_std: Tensor | float = form.scales.noise_std
        for factor in gain, likelihood.scales.noise_at(self.output, moments.noise):
            self._noise_std = self._noise_std if factor is None else self._noise_std * factor

    def __repr__(self) -> str:
        return f"Prediction({self._moments.samples} samples of shape {tuple(self.output.shape)})"

    def __getitem__(self, name: str) -> "Prediction":
        raise FastlinError(
            f"This prediction's output has no names, so it has no [{name!r}]. Index its `mean` or "
            "`variance`; or to name the outputs, fit with labels that are a mapping."
        )

    def __iter__(self) -> Iterator[str]:
        raise TypeError(
            "A Prediction cannot be unpacked. Read `prediction.mean` and `prediction.variance`."
        )

    def _read(self, title: str, compute: Callable[..., R], *arguments: Any) -> R:
        """Run `compute`, with a progress bar if it proves slow."""
        if not self._progress:
            return compute(*arguments)
        with Job():
            show_progress()
            with Stage(title, 1):
                return compute(*arguments)

    def _kept(self, name: str, title: str) -> Tensor | None:
        """A field of the moments, which is computed once."""
        if name not in self._known:
            self._known[name] = self._read(title, getattr, self._moments, name)
        return self._known[name]

    @property
    def mask(self) -> Tensor:
        """A boolean tensor that is True at real outputs and False at padding.

        The mask has the shape of `output`, without a last axis of classes if `output` has three or
        more axes. The padding may come from the inputs or from fastlin. Values at padding mean
        nothing, and are zero where fastlin trimmed the padding.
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
        """The linearised network's output for each of T weight samples, of shape (T, N, ...)."""
        return self.mean + self._deviations("samples")

    @property
    def mean(self) -> Tensor:
        """The posterior mean, of shape (N, ...). Only `SGD` estimates it from `samples`."""
        if (shift := self._kept("shift", "mean")) is None:
            return self.output.clone()
        return self.output.add(shift, alpha=self._likelihood.scales.shift)

    @property
    def variance(self) -> Tensor:
        """The posterior variance, without the labels' noise, of shape (N, ...).

        `Posterior.predict` says when the variance is exact.
        """
        return self._variance().clone(memory_format=torch.contiguous_format)

    def _variance(self) -> Tensor:
        variance = self._kept("variance", "variance")
        if variance is None or self._moments.sampled is not None:
            require_spread(self._moments.samples)
        if variance is None:
            return self._deviations("variance").var(0)
        return variance if self._gain is None else variance * self._gain.square()

    @property
    def covariance(self) -> Tensor:
        """The covariance of all M entries of `output`, without the noise, of shape (M, M).

        The entries are in row-major order. `predict` may not have kept the exact covariance: see
        its `keep_samples`. With `Exact`, reading this property then raises `FastlinError`. With
        `Sketch`, it warns, and combines the exact variances with the samples' correlations.
        """
        return self.covariances(len(self.output))[0]

    def covariances(self, size: int, *, dtype: torch.dtype | None = None) -> Tensor:
        """Return the covariance within each set of `size` consecutive examples.

        The result has shape (N / size, m, m), where m is the number of outputs in a set. These are
        the blocks on the diagonal of `covariance`, and their cost is in proportion to their number.

        Args:
            size: The number of examples in a set, which must divide N.
            dtype: The result's dtype, by default that of `output`. Pass torch.float64 to keep small
                eigenvalues accurate.
        """
        output, size = self.output, integer("size", size)
        if len(output) % size:
            raise FastlinError(f"size={size} must divide the number of examples, {len(output)}.")
        if dtype not in (None, torch.float32, torch.float64):
            raise FastlinError(f"dtype must be torch.float32 or torch.float64, not {dtype!r}.")
        sets, dtype = len(output) // size, dtype or output.dtype
        needed = 2 * output.numel() ** 2 // sets * dtype.itemsize
        require_free(needed, output.device, "This covariance", "Predict fewer inputs at a time")
        moments = self._moments
        if (found := moments.covariances(output.numel() // sets)) is None:
            kept = moments.factor
            with own_precision(output.device):
                factor = self._sampled_factor() if kept is None else kept
                rows, groups = (part.unflatten(0, (sets, -1)) for part in factor)
                rows = rows.to(dtype)
                found = (rows @ rows.mT).mul_(groups[:, None] == groups[..., None])
            if kept is None:
                return found
        found = found.to(dtype)
        found = moments.follow(found) if isinstance(moments, FollowedMoments) else found
        if self._gain is None:
            return found
        gain = self._gain.reshape(sets, -1).to(dtype)
        return found * gain[:, None] * gain[..., None]

    def _sampled_factor(self) -> Factor:
        """The samples' covariance; or if the variances are exact, the samples' correlations."""
        remedy = (
            "Predict fewer inputs at a time, or for up to 32,768 outputs pass keep_samples=True."
        )
        if self._exact and not self._approximate:
            raise FastlinError(f"The exact covariance was not kept. {remedy}")
        require_spread(2 if self._exact else self._moments.samples)
        samples = self._deviations("covariance").flatten(1)
        if not self._exact:
            return Factor.of((samples - samples.mean(0)).T / (len(samples) - 1) ** 0.5)
        rows = torch.nn.functional.normalize(samples.T, eps=1e-37)
        rows = rows * self.variance.clamp_min(1e-37).sqrt().reshape(-1, 1)
        sampled = self._moments.sampled
        if sampled is None or not sampled.reshape(len(sampled), -1).any(1).all():
            warn(
                f"the exact covariance was not kept, so its correlations are the samples'. {remedy}"
            )
        return Factor.of(rows)

    def _require_regression(self) -> None:
        if not self._likelihood.has_targets:
            raise FastlinError(
                "Only a regression has a predictive variance and intervals. Use probs, "
                "softmax_variance or mutual_information; or variance, for the logits."
            )

    @property
    def predictive_mean(self) -> Tensor:
        """The mean of a new label. In a regression, this is the same as `mean`.

        With a function as `task`, this is the mean of the labels' distribution, averaged over the
        posterior. It then has the labels' shape, as do `predictive_variance` and `interval`.
        """
        self._require_regression()
        return self.mean

    @property
    def predictive_variance(self) -> Tensor:
        """The variance of a new label. In a regression, this is `variance` plus the noise variance.

        After a fit with `weights`, the noise depends on the weight that came with the input, which
        defaults to 1. At weight 0 the noise is infinite. However large the weight, an estimated
        noise stays above the held-out error of the heavily weighted training examples.

        If `noise_std` was a key, each input's noise is read from that key. Inputs without the key
        get `Posterior.noise_std`.
        """
        self._require_regression()
        return self._variance() + self._noise_std**2

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """Return `(low, high)`, an interval that holds a new label with probability `level`.

        Both ends have the shape of `predictive_mean`. In a regression, they are `mean` plus or
        minus a multiple of `predictive_variance.sqrt()`. At first the multiple is that of a
        Gaussian. Once `calibrate` has seen n >= 20 examples that were not in the training data, the
        interval is conformal. The multiple is then a quantile of those examples' errors, each
        divided by its predictive standard deviation.

        A conformal interval has a guarantee, whatever the shape of the noise. If new examples are
        drawn like the n held-out ones, it covers a new label with a probability between `level` and
        about `level + 1 / n`. The guarantee has these limits:

        - It is an average over inputs and over held-out sets, and says nothing about a particular
          input. For one held-out set, the coverage has a standard deviation of
          `sqrt(level * (1 - level) / n)`.
        - The prior and the noise are tuned on the same labels. Cross-validation corrects for that
          closely, but not exactly.
        - It holds separately for each output, or each channel with all its positions, that has
          labels in 20 or more examples. For the other outputs it holds only on average, as it does
          for all the outputs if there are over 4,000.
        - It ends at a level of `n / (n + 1)`. Above that, the interval keeps widening as for an
          exponential tail, and is at least as wide as the Gaussian interval.
        - `update` keeps the multiples, but the guarantee is then approximate until you calibrate
          again.

        With a function as `task`, the ends are quantiles of the labels' distribution, averaged over
        the posterior. At most `(1 - level) / 2` of the probability lies beyond each end. The ends
        lie in the distribution's support, belong to the interval, and have no gradient. For counts
        they are whole numbers, so the interval covers a little more than `level`.
        """
        level, conformal = real("level", level, fraction=True), self._likelihood.conformal
        width = gaussian_width(level) if conformal is None else conformal.widths(level, self.output)
        mean, half = self.mean, width * self.predictive_variance.sqrt()
        return mean - half, mean + half

    @property
    def probs(self) -> Tensor:
        """The class probabilities, softened by the logits' variance, of shape (N, ...).

        They approximate the mean softmax of logits that vary about `output`. The likeliest class is
        always the network's own, and variance only lowers its probability. Adding a constant to
        every logit changes nothing. With one logit, or the task "multilabel", each logit gets a
        sigmoid instead.

        With a function as `task`, the result is the mean `probs` of the function's Categorical or
        Bernoulli, in that shape. The likeliest class may then differ from the network's.

        `probs`, `softmax_variance` and `mutual_information` divide the logits by the posterior's
        `temperature`. `mean`, `variance` and `samples` describe the network's own logits.
        """
        link = self._link()
        with own_precision(self.output.device):
            return link.mean_probabilities(self.output, self._variance(), self._moments.real)

    @property
    def softmax_variance(self) -> Tensor:
        """The variance of each class's probability under the posterior, of shape (N, ...).

        This variance and `mutual_information` are estimated from fixed draws of the logits, which
        have the logits' exact covariance. For a whole network with over 32 classes, only the
        likeliest classes' covariance is exact. After `SGD` and `Projection`, the draws are
        `samples`.
        """
        return self._over_logits("softmax_variance")

    @property
    def mutual_information(self) -> Tensor:
        """The mutual information between the label and the weights, in nats.

        The result has the shape of `output` without the class axis. With one logit, or several
        independent logits, there is a value for each logit.
        """
        return self._over_logits("mutual_information")

    def _over_logits(self, name: str) -> Tensor:
        link = self._link()
        require_spread(self._moments.samples)
        with own_precision(self.output.device):
            return self._read(name, self._moments.over_logits, link, [name])[name]

    def _deviations(self, wanted: str) -> Tensor:
        if (deviations := self._read("samples", getattr, self._moments, "deviations")) is None:
            raise FastlinError(
                f"This prediction kept only summaries, so it has no `{wanted}`. Pass "
                "keep_samples=True, or predict fewer inputs at a time."
            )
        return deviations if self._gain is None else deviations * self._gain

    def _link(self) -> Link:
        return self._likelihood.link(self.output.shape)


def noise_std_of(prediction: Prediction) -> Tensor | float:
    """Return the standard deviation of a regression's noise. It broadcasts to the output."""
    return prediction._noise_std  # noqa: SLF001
