"""Samples of the outputs at some inputs, and their summaries."""

from scipy.special import ndtri
from torch import Tensor

from . import _memory
from ._errors import FastlinError, warn
from ._fitted import Fitted
from ._outputs import Outputs, mutual_information, probit, softmax_variance
from ._settings import real
from ._task import softmax_axis


class Prediction:
    """The posterior at N inputs. `Posterior.predict` makes it.

    Attributes:
        output: The network's own output f(x), of shape (N, ...).
    """

    def __init__(self, outputs: Outputs, samples: int, fitted: Fitted, normalised: bool) -> None:
        """`normalised` says that the outputs are probabilities, and not logits."""
        self.output = outputs.output
        self._outputs, self._samples = outputs, samples
        self._fitted, self._normalised = fitted, normalised

    def __repr__(self) -> str:
        return f"Prediction({self._samples} samples of shape {tuple(self.output.shape)})"

    @property
    def samples(self) -> Tensor:
        """f(x) + J(x) D for each sample's offset D, of shape (T, N, ...)."""
        centre = self.output if self._outputs.shift is None else self.mean
        return centre + self._deviations("samples")

    @property
    def mean(self) -> Tensor:
        """The posterior mean, of shape (N, ...). Only for SGD is it estimated from `samples`."""
        return self.output + self._outputs.moved

    @property
    def variance(self) -> Tensor:
        """Without observation noise, of shape (N, ...): exact, or else unbiased from `samples`."""
        if self._outputs.variance is not None:
            return self._outputs.variance.clone()
        self._need_spread()
        return self._deviations("variance").var(0)

    @property
    def covariance(self) -> Tensor:
        """As `variance`, between all M entries of `output` in row-major order: (M, M)."""
        entries, factor = self.output.numel(), self._outputs.factor
        needed = 2 * entries**2 * self.output.element_size()
        remedy = "Predict fewer inputs at a time"
        _memory.require_free(needed, self.output.device, "This covariance", remedy)
        if not self._outputs.exact:
            self._need_spread()
            return self._deviations("covariance").flatten(1).T.cov().view(entries, entries)
        if factor is None:
            raise FastlinError(
                "The exact covariance was not kept. Predict fewer inputs at a time, or for up to "
                "32,768 outputs pass keep_samples=True; and pass inputs that do not require grad."
            )
        return factor.covariance()

    @property
    def predictive_variance(self) -> Tensor:
        """Of a new label in a regression: `variance`, plus the noise's."""
        if self._fitted.task != "regression":
            raise FastlinError(
                "Only a regression has a predictive variance and intervals. Use probs, "
                "softmax_variance or mutual_information; or variance, for the logits."
            )
        return self.variance + self._fitted.noise_std**2

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The ends of the central interval that holds a new label with probability `level`."""
        quantile = float(ndtri((1 + real("level", level, fraction=True)) / 2))
        mean, half = self.mean, quantile * self.predictive_variance.sqrt()
        return mean - half, mean + half

    @property
    def probs(self) -> Tensor:
        """Class probabilities by the probit approximation, from `output` and `variance`."""
        axis, logits = self._axis(), probit(self.output, self.variance)
        return logits.sigmoid() if axis is None else logits.softmax(axis)

    @property
    def softmax_variance(self) -> Tensor:
        """The variance of each class's probability under the posterior, of shape (N, ...)."""
        axis = self._axis()
        self._need_spread()
        if self._outputs.softmax_variance is not None:
            return self._outputs.softmax_variance.clone()
        return self._outputs.over_logits(softmax_variance, axis)

    @property
    def mutual_information(self) -> Tensor:
        """Between the label and the sample, in nats: the shape of `output` without its class axis.

        For one logit or several independent ones, there is a value for each logit.
        """
        axis = self._axis()
        self._need_spread()
        if self._outputs.mutual_information is not None:
            return self._outputs.mutual_information.clone()
        return self._outputs.over_logits(mutual_information, axis)

    def _deviations(self, wanted: str) -> Tensor:
        if self._outputs.deviations is None:
            raise FastlinError(
                f"This prediction kept only summaries, so it has no `{wanted}`. Pass "
                "keep_samples=True, or predict fewer inputs at a time."
            )
        return self._outputs.deviations

    def _need_spread(self) -> None:
        if self._samples < 2:
            raise FastlinError("One sample has no spread. Fit with samples=2 or more.")

    def _axis(self) -> int | None:
        axis = softmax_axis(self._fitted.task, self.output.shape, self._fitted.class_axis)
        if self._normalised:
            warn(
                "the model ends in a softmax or a sigmoid, and its outputs are being read as "
                "logits. Fit the model without that step, or use `mean` and `variance`."
            )
        return axis
