"""LinearSampling 1.0.13's interface on fastlin's core: `import fastlin.compat as LinearSampling`.

The same seed gives the same numbers. Where LinearSampling's result is wrong, the corrected one
comes with a warning; docs/migrating.md lists those places.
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
