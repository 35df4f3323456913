"""The models written out plainly, as references."""

import numpy as np
from scipy.optimize import brentq
from scipy.stats import norm


def kernel(x, t, s, delta):
    k = (x * t) @ x.T / x.shape[1]
    for scale in s:
        g = 1 + scale * k
        n = np.sqrt(np.outer(g.diagonal(), g.diagonal()))
        c = np.clip(g / n, -1, 1)
        np.fill_diagonal(c, 1)
        theta = np.arccos(c)
        rest, sine = np.pi - theta, np.sin(theta)
        j = [rest, sine + rest * c, 3 * c * sine + rest * (1 + 2 * c**2)][delta]
        k = n**delta * j / np.pi
    return k


def log_likelihood(k, noise, y):
    """For any batch axes."""
    q = k + np.multiply.outer(noise, np.eye(len(y)))
    fit = np.linalg.solve(q, y[:, None])[..., 0] @ y
    return -(fit + np.linalg.slogdet(q)[1] + len(y) * np.log(2 * np.pi)) / 2


def conditional(k, noise, y):
    """The function's mean and covariance at the rows of `k` past those of `y`."""
    n = len(y)
    weights = np.linalg.solve(k[..., :n, :n] + np.multiply.outer(noise, np.eye(n)), k[..., :n, n:])
    return y @ weights, k[..., n:, n:] - k[..., n:, :n] @ weights


def quantile(means, variances, probability, weights=None):
    def excess(point):
        return np.average(norm.cdf(point, means, np.sqrt(variances)), weights=weights) - probability

    return brentq(excess, -1e4, 1e4, xtol=1e-12)


def line_patterns(x):
    """The sign patterns of distinct numbers, each beginning with +1, and their probabilities."""
    ordered = np.sort(x)
    patterns = np.where(x > np.r_[ordered[:-1], -np.inf][:, None], 1.0, -1.0)
    cuts = np.diff(np.arctan(ordered)) / np.pi
    return patterns * patterns[:, :1], np.r_[cuts, 1 - cuts.sum()]


def sign_kernel(x):
    """The mean of sgn(b + w'x) sgn(b + w'x') over standard normal weights."""
    lifted = np.column_stack([np.ones(len(x)), x])
    lifted /= np.linalg.norm(lifted, axis=1, keepdims=True)
    apart = np.linalg.norm(lifted[:, None] - lifted, axis=-1)
    return 1 - 4 * np.arcsin(apart / 2) / np.pi
