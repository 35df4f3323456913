"""What the model's outputs mean: their targets, their weights, and the link to probabilities."""

from .conformal import Conformal, gaussian_width
from .function import FunctionTask, Predictive, function_task, square_roots
from .hessian import Loss, Matrices, OutputHessian, check_loss, labels_of
from .link import Link, probit
from .noise_profile import NoiseProfile
from .output_range import OutputRange, require_logits
from .output_scales import OutputScales, fits, given_noise, relative_scales, rms
from .tally import Tally
from .tasks import (
    Estimate,
    Gaussian,
    Likelihood,
    Logits,
    Task,
    TaskLikelihood,
    Weights,
    check_noise,
    check_unused_labels,
    class_axis,
    likelihood_of,
)
