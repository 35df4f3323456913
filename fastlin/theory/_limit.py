"""The free energy of a random network, as its widths and the data grow together."""

import math

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from .._runtime.arguments import real
from .._runtime.errors import FastlinError, warn
from ._activation import Activation
from ._energy import Array, FreeEnergy, least
from ._mixture import KernelName, Mixture, mixture, transforms

#: Stands for an infinite ratio beside finite ones.
_NARROWEST = 1e30


def _vector(name: str, given: object) -> Array:
    try:
        if isinstance(given, Tensor):
            given = given.detach().cpu().double().numpy()
        values = np.asarray(given, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise FastlinError(f"{name} must be a sequence of numbers ({error}).") from error
    if values.ndim != 1 or not len(values):
        raise FastlinError(
            f"{name} must be a flat sequence of numbers, and has shape {values.shape}."
        )
    return values


def _ratios(given: object) -> Array:
    ratios = _vector("ratios", given)
    if len(ratios) < 2 or not (ratios >= 0).all():
        raise FastlinError(
            "ratios must hold examples / width for the input and then for each hidden layer: at "
            f"least two numbers, none negative, not {ratios.tolist()}."
        )
    return ratios


def _spectrum(given: object) -> Array:
    values = _vector("spectrum", given)
    # An eigensolver in float32 returns zeros as small numbers of either sign.
    if not np.isfinite(values).all() or values.min() < -1e-4 * values.max() or not values.any():
        raise FastlinError(
            "spectrum must hold the eigenvalues of the inputs' Gram matrix, which are finite, not "
            "negative, and not all zero."
        )
    if not 0.9 <= values.mean() <= 1.1:
        warn(
            f"the spectrum's mean is {values.mean():.3g}, but the limit holds for inputs whose "
            "norm is about 1. Scale the inputs, and give one eigenvalue for each, zeros included."
        )
    return values.clip(0)


def _flat(eigenvalue: float, noise: float, precision: float | None) -> FreeEnergy:
    """The closed form for a kernel that is a multiple of the identity."""
    if precision is None:
        precision = eigenvalue / (1 - noise) if noise < 1 and eigenvalue else math.inf
    variance = eigenvalue / precision + noise
    return FreeEnergy(0.5 / variance, math.log(variance) / 2, noise, precision)


def _solved(
    kernel: Mixture, ratios: Array, inputs: Array, noise: float, precision: float | None
) -> FreeEnergy:
    def terms(precisions: Array) -> Array:
        traces, log_determinants = transforms(kernel, ratios, precisions * noise, inputs)
        return np.array([precisions * traces, log_determinants - np.log(precisions)]) / 2

    if precision is None:
        # At a minimum, precision * (1 - noise) is a weighted mean of the eigenvalues.
        high = 10 * kernel.mean * (max(1, inputs.max()) + ratios.sum()) / (1 - noise)
        low = 1e-2 * noise
        while (best := least(lambda tried: terms(tried).sum(0), low, high)) < 2 * low:
            low, high = 1e-6 * low, 10 * low
        precision = best
    fit, log_determinant = terms(np.array([precision]))[:, 0]
    return FreeEnergy(fit, log_determinant, noise, precision)


def limiting_free_energy(
    kernel: KernelName,
    *,
    activation: Activation,
    ratios: ArrayLike,
    noise: float,
    precision: float | None = None,
    spectrum: ArrayLike | None = None,
) -> FreeEnergy:
    """Return the free energy per point of a random network's kernel, on standard normal labels.

    The network has one output, standard normal weights and no biases. Each layer's output is
    divided by the square root of its width, and the inputs have a norm of about 1.

    With Gaussian inputs and L hidden layers, there is a closed form if the ratios are all 0 or all
    infinite. The kernel then acts as `s I`, and the free energy is `(h - ln h + ln 2 pi) / 2`,
    where `h = precision / (s + precision noise)`. The number s depends on the activation g through
    `B = (E g')^2` and `a = E g'^2`:

    - If all the ratios are 0, s is 1 for the CK, and `A = 1 + a + ... + a^L` for the NTK.
    - If all are infinite, s is 0 for the CK, and `r = A - (1 + B + ... + B^L)` for the NTK.

    If `noise < 1` and `s > 0`, the precision `s / (1 - noise)` gives the least free energy that
    such labels allow, `(1 + ln 2 pi) / 2`.

    Args:
        kernel: "ck" for the last layer's kernel, or "ntk" for the whole network's.
        activation: "elu", "erf", "gelu", "identity", "leaky_relu", "relu", "sigmoid", "silu",
            "softplus" or "tanh". You can also pass a function of a tensor or of a number. The
            activation is shifted and scaled to have mean 0 and variance 1 under a standard normal.
        ratios: The number of examples divided by the width, first for the input and then for each
            hidden layer. A ratio may be 0 or infinite.
        noise: The variance of the observation noise.
        precision: The prior's precision. The default is the precision with the least free energy,
            which is infinite if `noise` is 1 or more.
        spectrum: The eigenvalues of the inputs' Gram matrix, one for each example, including zeros.
            They take the place of `ratios[0]`. By default the inputs are Gaussian.

    Raises:
        FastlinError: If the input is bad, or the activation is an even function or has jumps.
    """
    gammas, noise = _ratios(ratios), real("noise", noise)
    if precision is not None and precision != math.inf:
        precision = real("precision", precision)
    terms = mixture(kernel, activation, len(gammas) - 1)
    inputs = np.ones(1) if spectrum is None else _spectrum(spectrum)
    if precision == math.inf or (precision is None and noise >= 1):
        return _flat(0.0, noise, math.inf)
    if spectrum is not None:
        gammas = np.concatenate([[0.0], gammas[1:]])
    elif not gammas.any():
        return _flat(terms.mean, noise, precision)
    elif np.isinf(gammas).all():
        return _flat(terms.ridge, noise, precision)
    if kernel == "ck" and np.isinf(gammas[-1]):  # its rank is nothing beside the data
        return _flat(0.0, noise, precision)
    return _solved(terms, gammas.clip(max=_NARROWEST), inputs, noise, precision)
