"""A drop-in replacement for LinearSampling 1.0.13: `import fastlin.compat as LinearSampling`.

The same seed gives the same numbers as in LinearSampling. Where LinearSampling's result is wrong,
you get the corrected result with a warning. docs/migrating.md lists those cases.

In the shapes below, N counts a data set's examples, n a batch's examples, C the outputs, S the
samples, P the sampled parameters, and D the last layer's inputs. `theta` holds the samples'
weights, `theta_t` the trained weights, and J is the Jacobian.
"""

from . import KernelFunction, LossFunction, Posteriors, util
from .KernelFunction import ConjugateKernelSampler, NeuralTangentKernelSampler
from .LinearSamplingPosterior import LinearSamplingPosterior
from .LossFunction import CrossEntropyPosterior, LeastSquaresLogitsPosterior
from .Posteriors import Posterior

__all__ = [
    "ConjugateKernelSampler",
    "CrossEntropyPosterior",
    "KernelFunction",
    "LeastSquaresLogitsPosterior",
    "LinearSamplingPosterior",
    "LossFunction",
    "NeuralTangentKernelSampler",
    "Posterior",
    "Posteriors",
    "util",
]
