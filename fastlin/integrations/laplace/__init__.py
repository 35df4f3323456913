"""fastlin under laplace-torch: a curvature backend, and a posterior that stores no matrix.

Importing this module registers the posterior as `Laplace(model, likelihood, "all", "fastlin")`.
"""

from .._extras import needs

with needs("laplace", "laplace-torch"):
    import laplace.likelihoods  # noqa: F401

from ._backend import FastlinGGN
from ._posterior import FastlinLaplace

__all__ = ["FastlinGGN", "FastlinLaplace"]
