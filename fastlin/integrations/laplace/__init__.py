"""A curvature backend for laplace-torch, and a Laplace posterior that stores no matrix.

Importing this module registers the posterior as `Laplace(model, likelihood, "all", "fastlin")`.
Below, B is the batch size, C the number of outputs, and P the number of parameters.
"""

from ..._runtime import errors as _errors

with _errors.needs("laplace", "laplace-torch"):
    from laplace.likelihoods import Likelihood as _Likelihood  # noqa: F401

from ._backend import FastlinGGN
from ._posterior import FastlinLaplace

__all__ = ["FastlinGGN", "FastlinLaplace"]
