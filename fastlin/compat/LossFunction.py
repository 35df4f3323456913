"""A posterior for each loss. `kernel` is "ntk" for all parameters, or "ck" for the last layer."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ._losses import CROSS_ENTROPY, LOGITS, REGRESSION
from .LinearSamplingPosterior import LinearSamplingPosterior

__all__ = [
    "CrossEntropyPosterior",
    "LeastSquaresLogitsPosterior",
    "LeastSquaresRegressionPosterior",
]


class LeastSquaresRegressionPosterior(LinearSamplingPosterior):
    """A posterior whose samples are fitted to a regression's targets by least squares.

    `kernel` is "ntk" to sample all the parameters, or "ck" to sample the last layer.
    """

    lossfunction = REGRESSION

    def __init__(
        self,
        kernel: str,
        network: nn.Module,
        precision: str = "single",
        feature_extractor: Callable[[Any], Tensor] | None = None,
        num_features: int | None = None,
    ) -> None:
        super().__init__(network, precision)
        self._set_kernel(kernel, feature_extractor, num_features)


class LeastSquaresLogitsPosterior(LinearSamplingPosterior):
    """A posterior whose samples are fitted to the network's own logits by least squares.

    The labels are used only for the metrics. `kernel` is "ntk" to sample all the parameters, or
    "ck" to sample the last layer.
    """

    lossfunction = LOGITS

    def __init__(
        self,
        kernel: str,
        network: nn.Module,
        precision: str = "single",
        feature_extractor: Callable[[Any], Tensor] | None = None,
        num_features: int | None = None,
        num_outputs: int | None = None,
    ) -> None:
        super().__init__(network, precision)
        self._set_kernel(kernel, feature_extractor, num_features, num_outputs)


class CrossEntropyPosterior(LinearSamplingPosterior):
    """A posterior whose samples are fitted to the class labels by cross-entropy.

    `kernel` is "ntk" to sample all the parameters, or "ck" to sample the last layer.
    """

    lossfunction = CROSS_ENTROPY

    def __init__(self, kernel: str, network: nn.Module, precision: str = "single") -> None:
        super().__init__(network, precision)
        self._set_kernel(kernel)
