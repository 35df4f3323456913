"""Gaussian baselines, fitted by maximum likelihood on the training data alone."""

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from scipy.special import ndtri

from fastlin.stable import arccosine_kernel

QUANTILES = (0.05, 0.5, 0.95)


def _quantiles(
    covariance: np.ndarray, cross: np.ndarray, variances: np.ndarray, y: np.ndarray
) -> np.ndarray:
    weights = cho_solve(cho_factor(covariance), cross)
    deviations = np.sqrt(variances - (weights * cross).sum(0))
    return (y @ weights)[:, None] + deviations[:, None] * ndtri(QUANTILES)


def _squared_exponential(x: np.ndarray, other: np.ndarray, rates: np.ndarray) -> np.ndarray:
    return np.exp(-cdist(x, other, "sqeuclidean", w=rates))


def gp_loss(logs: np.ndarray, x: np.ndarray, y: np.ndarray) -> tuple[float, np.ndarray, float]:
    """The negative log likelihood at the best constant mean, its gradient, and that mean.

    `logs` holds the logarithms of the amplitude, the noise variance and each input's rate.
    """
    amplitude, noise, rates = np.exp(logs[0]), np.exp(logs[1]), np.exp(logs[2:])
    kernel, identity = amplitude * _squared_exponential(x, x, rates), np.eye(len(y))
    factor = cho_factor(kernel + noise * identity)
    inverse = cho_solve(factor, identity)
    mean = inverse.sum(0) @ y / inverse.sum()
    solved = inverse @ (y - mean)
    slope = (inverse - np.outer(solved, solved)) / 2
    weighted = slope * kernel
    by_rate = 2 * rates * ((x * (weighted @ x)).sum(0) - weighted.sum(0) @ x**2)
    gradient = np.array([weighted.sum(), noise * slope.trace(), *by_rate])
    return (y - mean) @ solved / 2 + np.log(factor[0].diagonal()).sum(), gradient, mean


def gaussian_process(x: np.ndarray, y: np.ndarray, x_test: np.ndarray) -> np.ndarray:
    """A constant mean and a length scale for each input; the likeliest of three starts."""
    centre = np.log([y.var(), y.var() / 10, *(1 / (x.var(0) * x.shape[1]))])
    starts = [centre + np.r_[0, 0, [shift] * x.shape[1]] for shift in (-2, 0, 2)]
    bounds = np.column_stack([centre - 10, centre + 8])
    fits = [
        minimize(lambda logs: gp_loss(logs, x, y)[:2], start, jac=True, bounds=bounds)
        for start in starts
    ]
    best = min(fits, key=lambda fit: fit.fun).x
    amplitude, noise, rates = np.exp(best[0]), np.exp(best[1]), np.exp(best[2:])
    mean = gp_loss(best, x, y)[2]
    covariance = amplitude * _squared_exponential(x, x, rates) + noise * np.eye(len(y))
    cross = amplitude * _squared_exponential(x, x_test, rates)
    return mean + _quantiles(covariance, cross, np.full(len(x_test), amplitude + noise), y - mean)


def nngp(x: np.ndarray, y: np.ndarray, x_test: np.ndarray) -> np.ndarray:
    """The deep model's kernel at alpha = 2, with an amplitude and a noise variance."""
    n, kernel = len(x), arccosine_kernel(np.vstack([x, x_test]))
    values, vectors = np.linalg.eigh(kernel[:n, :n])
    # Given the ratio of noise to amplitude, the best amplitude has a closed form.
    ratios = np.logspace(-9, 3, 1201)
    spectra = values.clip(0) + ratios[:, None]
    amplitudes = ((y @ vectors) ** 2 / spectra).mean(1)
    best = np.argmin(n * np.log(amplitudes) + np.log(spectra).sum(1))
    kernel = amplitudes[best] * (kernel + ratios[best] * np.eye(len(kernel)))
    return _quantiles(kernel[:n, :n], kernel[:n, n:], kernel.diagonal()[n:], y)
