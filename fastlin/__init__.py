"""Error bars for a trained PyTorch network, from samples of its linearised posterior."""

from ._errors import FastlinError
from ._fit import fit
from ._linearize import Linearization, linearize
from ._posterior import Posterior, load
from ._prediction import Prediction
from ._solvers import SGD, Exact, Projection

__all__ = [
    "SGD",
    "Exact",
    "FastlinError",
    "Linearization",
    "Posterior",
    "Prediction",
    "Projection",
    "fit",
    "linearize",
    "load",
]
