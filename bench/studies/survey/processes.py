"""The Gaussian and stable processes of `fastlin.theory` and `fastlin.stable`."""

import copy
import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from scipy import optimize, special
from scipy.linalg import blas, lapack
from torch import Tensor, nn

from fastlin import theory
from fastlin.stable import DeepStableRegressor, ShallowStableRegressor

from ...workloads.models import mlp
from .feature import Feature, Race
from .gradients import gradient_blocks, weights_of

Array = np.typing.NDArray[np.float64]
#: A state of a chain: its kernel, and its noise variance.
State = tuple[Array, float]

_NOISE = 0.1
#: The chains are the default ones but for their length, which is a tenth of the default's.
_ITERATIONS, _CHAINS, _THIN = 300, 2, 10
_LEVELS = [0.05, 0.5, 0.95]


def _least(energy: Callable[[float], float], low: float, high: float) -> float:
    bounds = math.log(low), math.log(high)
    return optimize.minimize_scalar(lambda log: energy(math.exp(log)), bounds=bounds).fun


def _free_energy(values: Tensor, vectors: Tensor, residuals: Tensor) -> float:
    """The least over the noise and the precision. Eigenvalues that are not given are zero."""
    count, squares = len(residuals), (residuals @ vectors).square().numpy()
    spectrum, zeros = values.clamp_min(0).numpy(), len(residuals) - len(values)
    outside = float(residuals.square().sum()) - squares.sum() if zeros else 0.0

    def energy(shift: float) -> float:
        scale = ((squares / (spectrum + shift)).sum() + outside / shift) / count
        logs = (np.log(spectrum + shift).sum() + zeros * math.log(shift)) / count
        return (1 + math.log(2 * math.pi * scale) + logs) / 2

    return _least(energy, 1e-12 * spectrum.max(), 1e3 * spectrum.max())


def _plain_comparison(model: nn.Module, x: Tensor, y: Tensor) -> list[float]:
    model, x = copy.deepcopy(model).double().requires_grad_(False), x.double()
    blocks, output = gradient_blocks(model, weights_of(model), x)
    residuals = (y - output)[:, 0]
    vectors, roots, _ = torch.linalg.svd(torch.cat(blocks[-2:], 1), full_matrices=False)
    whole = torch.linalg.eigh(sum(block @ block.T for block in blocks))
    return [_free_energy(roots.square(), vectors, residuals), _free_energy(*whole, residuals)]


def _comparison(rows: int) -> Race:
    model, x = mlp(), torch.randn(rows, 9)
    y = x[:, :1].sin() + 0.3 * torch.randn(rows, 1)
    wide, inputs = copy.deepcopy(model).double(), x.double()
    gram = (1 + inputs @ inputs.T / 9) ** 3

    def ours() -> list[float]:
        found = theory.compare_kernels(model, (x, y), "regression")
        return [found.ck_energy, found.ntk_energy]

    def floor() -> None:
        torch.autograd.grad(wide(inputs).sum(), list(wide.parameters()))
        torch.linalg.eigvalsh(gram)

    return Race(ours, partial(_plain_comparison, model, x, y), floor, tolerance=1e-6)


@cache  # as fastlin keeps them
def _tanh_moments() -> tuple[float, float]:
    """(E g')^2 and E g'^2, for g = tanh scaled to variance 1."""
    points, weights = special.roots_hermitenorm(150)
    squares, weights = np.tanh(points) ** 2, weights / weights.sum()
    variance = weights @ squares
    return (1 - variance) ** 2 / variance, weights @ (1 - squares) ** 2 / variance


def _plain_limit(ratios: list[float]) -> Callable[[float], float]:
    """The NTK's limit at any precision, by Fan and Wang's recursion. A solve starts at the last."""
    (linear, gain), depth = _tanh_moments(), len(ratios) - 1
    ridge = sum(gain**j - linear**j for j in range(1, depth + 1))
    weights, start = linear ** np.arange(depth, -1, -1), np.zeros(depth + 1)

    def sweep(logs: Array, shift: float) -> tuple[Array, Array, float]:
        u = np.exp(logs)
        carried = weights + linear * np.append(u[1:], 0)
        level = float(shift + ridge + (1 - linear) * u[1:].sum() + u[0])
        load, excess = 1 / level, []
        for ratio, weight in zip(ratios, carried.tolist(), strict=True):
            excess.append(ratio * weight * load)
            load = (1 - linear) / level + linear * load / (1 + excess[-1])
        return np.log(carried) - np.log1p(excess) - logs, np.array(excess), level

    def energy(precision: float) -> float:
        start[:] = optimize.root(lambda logs: sweep(logs, precision * _NOISE)[0], start).x
        _, excess, level = sweep(start, precision * _NOISE)
        costs = ((np.log1p(excess) - excess / (1 + excess)) / ratios).sum()
        return (precision / level + math.log(2 * math.pi * level / precision) + costs) / 2

    return energy


def _limit(layers: int) -> Race:
    ratios = (0.3 + 2 * torch.rand(layers + 1)).tolist()
    return Race(
        ours=lambda: theory.limiting_free_energy(
            "ntk", activation="tanh", ratios=ratios, noise=_NOISE
        ),
        plain=lambda: _least(_plain_limit(ratios), 1e-3, 1e12),
        floor=lambda: _plain_limit(ratios)(1.0),
        tolerance=1e-6,
    )


def _stable(rng: np.random.Generator, count: int) -> Array:
    """Positive stable scales at alpha = 1."""
    return 0.5 / rng.standard_normal(count) ** 2


def _factor(kernel: Array, noise: float) -> Array | None:
    factor, failed = lapack.dpotrf(kernel + noise * np.eye(len(kernel)), lower=1)
    return None if failed else factor


def _likelihood(kernel: Array, noise: float, y: Array) -> float:
    if (factor := _factor(kernel, noise)) is None:
        return -math.inf
    white = blas.dtrsv(factor, y, lower=1)
    return -white @ white / 2 - np.log(factor.diagonal()).sum()


def _layer(below: Array, scale: float) -> Array:
    """The arc-cosine kernel of a ReLU layer."""
    covariance = 1 + scale * below
    deviations = np.sqrt(covariance.diagonal())
    norms = np.outer(deviations, deviations)
    cosine = (covariance / norms).clip(-1, 1)
    return norms / np.pi * (np.sqrt(1 - cosine * cosine) + (np.pi - np.arccos(cosine)) * cosine)


def _deep_chain(x: Array, y: Array, rng: np.random.Generator) -> Iterator[State]:
    """Yields each iteration's state. A proposal recomputes only the layers above its scale."""

    def completed(kernels: list[Array], scales: Array) -> list[Array]:
        kernels = kernels or [(x * scales[:inputs] / inputs) @ x.T]
        for scale in scales[inputs + len(kernels) - 1 :]:
            kernels = [*kernels, _layer(kernels[-1], scale)]
        return kernels

    inputs = x.shape[1]
    scales, noise = _stable(rng, inputs + 2), abs(rng.standard_cauchy())
    kernels = completed([], scales)
    present = _likelihood(kernels[-1], noise, y)
    while True:
        for j, proposal in enumerate(_stable(rng, len(scales))):
            trial = scales.copy()
            trial[j] = proposal
            tried = completed(kernels[: max(0, j - inputs + 1)], trial)
            if (found := _likelihood(tried[-1], noise, y)) > present - rng.standard_exponential():
                scales, kernels, present = trial, tried, found
        proposal = abs(rng.standard_cauchy())
        if (found := _likelihood(kernels[-1], proposal, y)) > present - rng.standard_exponential():
            noise, present = proposal, found
        yield kernels[-1], noise


def _shallow_chain(x: Array, y: Array, rng: np.random.Generator) -> Iterator[State]:
    """Yields each iteration's state, for one input. A proposal is a Sherman-Morrison step."""
    ordered = np.sort(x[:, 0])
    patterns = np.where(x.T > np.append(ordered[:-1], -np.inf)[:, None], 1.0, -1.0)
    cuts = np.diff(np.arctan(ordered)) / np.pi
    shares = np.append(cuts, 1 - cuts.sum()) ** 2
    weights, noise = shares * _stable(rng, len(y)), abs(rng.standard_cauchy())
    kernel = (patterns.T * weights) @ patterns
    while True:
        inverse = np.asfortranarray(np.linalg.inv(kernel + noise * np.eye(len(y))))
        changes, slacks = shares * _stable(rng, len(y)) - weights, rng.standard_exponential(len(y))
        for k, (z, change, slack) in enumerate(zip(patterns, changes, slacks, strict=True)):
            h = inverse @ z
            growth = 1 + change * (z @ h)
            if growth > 0 and change * (h @ y) ** 2 / growth - math.log(growth) > -2 * slack:
                inverse = blas.dger(-change / growth, h, h, a=inverse, overwrite_a=True)
                weights[k] += change
        kernel, proposal = (patterns.T * weights) @ patterns, abs(rng.standard_cauchy())
        gain = _likelihood(kernel, proposal, y) - _likelihood(kernel, noise, y)
        noise = proposal if gain > -rng.standard_exponential() else noise
        yield kernel, noise


def _plain_quantiles(chain: Callable[..., Iterator[State]], x: Array, y: Array) -> Array:
    """Quantiles of a new observation at each training input, by bisection on the mixture."""
    rng, given = np.random.default_rng(0), []
    kept = range(_ITERATIONS - 1, _ITERATIONS // 3 - 1, -_THIN)
    for _ in range(_CHAINS):
        for iteration, (kernel, noise) in zip(range(_ITERATIONS), chain(x, y, rng), strict=False):
            if iteration in kept:
                white, _ = lapack.dtrtrs(_factor(kernel, noise), np.c_[y, kernel], lower=1)
                variance = kernel.diagonal() - (white[:, 1:] ** 2).sum(0) + noise
                given.append((white[:, 0] @ white[:, 1:], np.sqrt(variance)))
    means, deviations = np.stack(given, 1)[..., None]
    own = means + special.ndtri(_LEVELS) * deviations
    low, high = own.min(0), own.max(0)
    for _ in range(30):
        middle = (low + high) / 2
        below = special.ndtr((middle - means) / deviations).mean(0) < _LEVELS
        low, high = np.where(below, middle, low), np.where(below, high, middle)
    return middle


def _regressor(kind: Any, chain: Any, factorised: int, rows: int) -> Race:
    """A step with noise. An iteration cannot avoid `factorised` Cholesky factors."""
    rng = np.random.default_rng(rows)
    x = rng.uniform(-2, 2, (rows, 1))
    y = 3.0 * (x[:, 0] > 0) + rng.normal(0, 0.5, rows)
    covariance = np.asfortranarray(_layer(x @ x.T, 1.0) + np.eye(rows))

    def ours() -> Array:
        fitted = kind(iterations=_ITERATIONS, random_state=0).fit(x, y)
        return fitted.predict_quantiles(x, _LEVELS)

    def floor() -> None:
        for _ in range(_CHAINS * _ITERATIONS * factorised):
            lapack.dpotrf(covariance, lower=1, clean=0)

    return Race(ours, partial(_plain_quantiles, chain, x, y), floor, tolerance=0.06)


FEATURES = {
    "compare-kernels": Feature(
        title="`theory.compare_kernels`, an MLP",
        build=_comparison,
        sizes=(47, 241),
        unit="rows",
        plain="`vmap(grad)`, an SVD for the last layer, `eigh` for the network, and SciPy's search",
        floor="a forward and a backward pass, and one matrix's eigenvalues",
        reason=(
            "Each kernel has a fixed cost: reading the model's graph, testing that examples are"
            " independent, and the check against autograd. On a few rows that is most of the "
            "time."
        ),
    ),
    "limiting-free-energy": Feature(
        title="`theory.limiting_free_energy`, at the best precision",
        build=_limit,
        sizes=(3, 11),
        unit="hidden layers",
        plain="the same equations, under SciPy's `root` and `minimize_scalar`",
        floor="solving the equations at one precision",
        reason=(
            "fastlin scans the whole range of precisions, as there may be several minima, where"
            " the plain way follows one. The time goes on NumPy's calls on small arrays."
        ),
    ),
    "deep-stable": Feature(
        title=f"`DeepStableRegressor`, a fit of {_ITERATIONS} iterations and its quantiles",
        build=partial(_regressor, DeepStableRegressor, _deep_chain, 4),
        sizes=(13, 41),
        unit="rows",
        plain="the same chain in NumPy and LAPACK",
        floor="a Cholesky factor for each proposal",
        reason=(
            "Each proposal depends on the last, and takes dozens of NumPy calls on small "
            "arrays, as the plain way's does. fastlin also computes R-hat."
        ),
    ),
    "shallow-stable": Feature(
        title=f"`ShallowStableRegressor`, a fit of {_ITERATIONS} iterations and its quantiles",
        build=partial(_regressor, ShallowStableRegressor, _shallow_chain, 2),
        sizes=(13, 31),
        unit="rows",
        plain="the same chain in NumPy and LAPACK, with rank-one steps",
        floor="two Cholesky factors for each iteration",
        reason=(
            "Each pattern takes a step in Python, as in the plain way. fastlin also draws "
            "thousands of hidden units in each iteration, so that it can predict at new inputs,"
            " and computes R-hat."
        ),
    ),
}
