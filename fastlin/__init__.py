"""Error bars for a trained PyTorch network, from samples of its linearised posterior."""

from ._api.fit import fit
from ._api.guard import Guard, guard
from ._api.linearization import Linearization, linearize
from ._api.loading import load
from ._api.posterior import Posterior
from ._guard import Verdict
from ._guard.evaluation import Evaluation
from ._predict import Prediction
from ._runtime.errors import FastlinError
from ._solvers import SGD, Exact, Projection, Sketch

__all__ = [
    "SGD",
    "Evaluation",
    "Exact",
    "FastlinError",
    "Guard",
    "Linearization",
    "Posterior",
    "Prediction",
    "Projection",
    "Sketch",
    "Verdict",
    "fit",
    "guard",
    "linearize",
    "load",
]
