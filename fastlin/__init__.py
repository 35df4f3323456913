"""Error bars for a trained PyTorch network, from samples of its linearised posterior."""

from ._api.fit import fit
from ._api.linearization import Linearization, linearize
from ._api.posterior import Posterior, load
from ._predict import Prediction
from ._runtime.errors import FastlinError
from ._solvers import SGD, Exact, Projection, Sketch

__all__ = [
    "SGD",
    "Exact",
    "FastlinError",
    "Linearization",
    "Posterior",
    "Prediction",
    "Projection",
    "Sketch",
    "fit",
    "linearize",
    "load",
]
