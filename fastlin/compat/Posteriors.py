"""Choosing a posterior."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ._errors import one_of
from .LinearSamplingPosterior import LinearSamplingPosterior
from .LossFunction import (
    CrossEntropyPosterior,
    LeastSquaresLogitsPosterior,
    LeastSquaresRegressionPosterior,
)

__all__ = ["Posterior"]

_KERNELS = {"DNN": "ntk", "LL": "ck"}


def Posterior(
    network: nn.Module,
    glm_type: str = "DNN",
    task: str = "regression",
    precision: str = "single",
    cross_entropy: bool = False,
    feature_extractor: Callable[[Any], Tensor] | None = None,
    num_features: int | None = None,
    num_outputs: int | None = None,
) -> LinearSamplingPosterior:
    """Return an untrained posterior for `network`, and put the network in eval mode.

    Args:
        network: The trained network, whose output has shape (n, C).
        glm_type: "DNN" to sample every parameter, or "LL" to sample the last layer's weight.
        task: "regression" or "classification".
        precision: "double", "single" or "half". It must match the network's dtype.
        cross_entropy: Whether a classifier's samples are fitted to the labels. By default they are
            fitted to the network's own logits.
        feature_extractor: For "LL", a function that maps a batch to the last layer's input. By
            default that input is found from the forward pass.
        num_features: The width of the extractor's output.
        num_outputs: The width of the network's output, for use with an extractor.
    """
    one_of("glm_type", glm_type, _KERNELS)
    one_of("task", task, ("regression", "classification"))
    kernel = _KERNELS[glm_type]
    posterior: LinearSamplingPosterior
    if task == "regression":
        posterior = LeastSquaresRegressionPosterior(kernel, network, precision)
    elif cross_entropy:
        posterior = CrossEntropyPosterior(kernel, network, precision)
    else:
        posterior = LeastSquaresLogitsPosterior(kernel, network, precision)
    if feature_extractor is not None:
        posterior._set_kernel(kernel, feature_extractor, num_features, num_outputs)
    return posterior
