"""Each method fits a problem, and gives its 5%, 50% and 95% points at the test inputs."""

import warnings
from typing import Any

import numpy as np

from fastlin.stable import DeepStableRegressor, ShallowStableRegressor

from .baselines import QUANTILES, gaussian_process, nngp

TITLES = {
    "deep": "deep stable",
    "shallow": "shallow stable",
    "gp": "Gaussian process",
    "nngp": "NNGP",
}


def predict(
    method: str, x: np.ndarray, y: np.ndarray, x_test: np.ndarray, **settings: Any
) -> tuple[np.ndarray, dict[str, Any]]:
    """The quantiles, and the diagnostics of any chains. `settings` go to the stable models."""
    if x.shape[1] == 1 and method in ("deep", "nngp"):  # The paper's design has a column of ones.
        x, x_test = (np.insert(inputs, 0, 1.0, axis=1) for inputs in (x, x_test))
    if method in ("gp", "nngp"):
        return (gaussian_process if method == "gp" else nngp)(x, y, x_test), {}
    estimator = DeepStableRegressor if method == "deep" else ShallowStableRegressor
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fastlin: the chains have not mixed")  # Recorded below.
        fitted = estimator(progress=False, **settings).fit(x, y)
    rates = fitted.acceptance_
    return fitted.predict_quantiles(x_test, QUANTILES), {
        "rhat": {name: float(values.max()) for name, values in fitted.rhat_.items()},
        "acceptance": {name: [float(r.min()), float(r.max())] for name, r in rates.items()},
    }
