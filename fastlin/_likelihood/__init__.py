"""What the model's outputs mean: their targets, their weights, and the link to probabilities."""

from .hessian import Matrices, OutputHessian, SoftmaxHessian, check_loss, labels_of
from .link import IGNORED, Link, probit
from .statistics import LabelStatistics
from .tasks import (
    Gaussian,
    Likelihood,
    Loss,
    Task,
    TaskLikelihood,
    check_unused_labels,
    class_axis,
    likelihood_of,
)
