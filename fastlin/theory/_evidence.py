"""The free energy of given residuals under a given Gram matrix, from one eigendecomposition."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._runtime.arguments import real
from .._runtime.errors import FastlinError, warn
from ._energy import Array, FreeEnergy, least

#: Nats for each point by which rounding may move a free energy without a warning.
_DOUBTFUL = 1e-3
#: A minimum must beat the end of its range by this many nats for each point to be preferred to it.
_TIE = 1e-9
#: The ratio of the two variances below which the smaller is lost in rounding.
_NEGLIGIBLE = 1e-9
#: Random directions beyond a matrix's rank, which keep their images well conditioned.
_SPARE = 16


def check_settings(
    noise: float | None, precision: float | None
) -> tuple[float | None, float | None]:
    """Either may be left out, or be at the end where its variance vanishes."""
    if noise is not None:
        noise = real("noise", noise, zero=True)
    if precision is not None and precision != math.inf:
        precision = real("precision", precision)
    if noise == 0 and precision == math.inf:
        raise FastlinError("noise=0 and precision=inf leave no variance at all. Change either.")
    return noise, precision


def _spectrum(gram: Tensor, residuals: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The rising eigenvalues of a matrix of at most this `rank`, and the squared residuals there.

    A narrow last layer's is decomposed within its range, which random directions span.
    """
    if (zeros := len(gram) - rank - _SPARE) < len(gram) / 2:
        values, vectors = torch.linalg.eigh(gram)
        return values, (residuals @ vectors).square()
    directions = np.random.default_rng(0).standard_normal((len(gram), rank + _SPARE))
    basis = torch.linalg.qr(gram @ torch.from_numpy(directions)).Q
    values, vectors = torch.linalg.eigh(basis.T @ gram @ basis)
    inside = residuals @ basis
    outside = (residuals - basis @ inside).square().sum() / zeros
    values, order = torch.cat([values.new_zeros(zeros), values]).sort()
    return values, torch.cat([outside.expand(zeros), (inside @ vectors).square()])[order]


class Evidence:
    """Residuals, in the eigenvectors of a Gram matrix that was computed in `dtype`."""

    def __init__(self, gram: Tensor, residuals: Tensor, dtype: torch.dtype, n_params: int) -> None:
        # Rounding in float32 would blur the range, and must show in the spectrum to be judged.
        rank = n_params if dtype == torch.float64 else len(gram)
        values, squares = _spectrum(gram, residuals, rank)
        self.eigenvalues, self._squares = values.clamp(min=0).numpy(), squares.numpy()
        self._dtype, self._largest = dtype, values[-1].item()
        #: How far rounding may have moved an eigenvalue.
        self._rounding = max(-2 * values[0].item(), torch.finfo(dtype).eps * self._largest)
        self._invertible = values[0].item() > 10 * self._rounding

    def _terms(self, noise: Array | float, precision: Array | float) -> Array:
        """The data's fit and the log determinant. Either setting may be a column of several."""
        variances = self.eigenvalues / precision + noise
        return np.array([(self._squares / variances).mean(-1), np.log(variances).mean(-1)]) / 2

    def _at(self, noise: float, precision: float) -> FreeEnergy:
        fit, log_determinant = self._terms(noise, precision)
        return FreeEnergy(fit, log_determinant, noise, precision)

    def _of_shift(self, shift: Any) -> tuple[Any, Any]:
        """The best noise and precision whose product is `shift`, which have a closed form."""
        each = self._squares / (self.eigenvalues + shift)
        scale = each.mean(-1, keepdims=each.ndim > 1)
        return shift * scale, 1 / scale

    def _at_shift(self, shift: float) -> FreeEnergy:
        return self._at(*self._of_shift(shift))

    def _least(
        self, settings: Callable[[Any], tuple[Any, Any]], low: float, high: float
    ) -> FreeEnergy:
        """The least over the `settings` of a number between `low` and `high`."""
        best = least(lambda tried: self._terms(*settings(tried[:, None])).sum(0), low, high)
        return self._at(*settings(best))

    def _candidates(self, noise: float | None, precision: float | None) -> list[FreeEnergy]:
        """The ends of the range first, and then the least inside it."""
        if noise is not None and precision is not None:
            return [self._at(noise, precision)]
        if noise == 0:
            return [self._at_shift(0)]
        if noise is not None:
            # No minimum has every variance above its squared residual.
            scale = np.max(self._squares / self.eigenvalues.clip(self._rounding))
            high = self._largest / (_NEGLIGIBLE * noise)
            inside = self._least(lambda p: (noise, p), 1 / max(scale, 1 / high), high)
            return [self._at(noise, math.inf), inside]
        alone = self._at(float(self._squares.mean()), math.inf)
        if precision == math.inf:
            return [alone]
        if precision is not None:
            ends = [self._at(0, precision)] if self._invertible else []
            bounds = self._rounding / precision, self._squares.max()
            return [*ends, self._least(lambda variance: (variance, precision), *bounds)]
        ends = [alone, self._at_shift(0)] if self._invertible else [alone]
        return [*ends, self._least(self._of_shift, self._rounding, self._largest / _NEGLIGIBLE)]

    def free_energy(self, noise: float | None, precision: float | None) -> FreeEnergy:
        """The least over whichever of the two settings are None."""
        noise, precision = check_settings(noise, precision)
        self._check(noise, precision)
        candidates = self._candidates(noise, precision)
        best = next(found for found in candidates if found <= min(candidates) + _TIE)
        blur = self._rounding / best.precision
        if noise is None and not self._invertible and best.noise < 2 * blur:
            warn(
                "the free energy goes on falling as the noise shrinks, until it is lost in "
                "rounding: the kernel is singular, yet fits the residuals exactly. Remove repeated "
                "examples, or give `noise`."
            )
        elif abs(self._at(best.noise + blur, best.precision) - best) > _DOUBTFUL:
            wider = "" if self._dtype == torch.float64 else ", or pass dtype=torch.float64"
            warn(
                f"the free energy is partly rounding error: noise * precision is "
                f"{best.noise * best.precision:.3g}, and the eigenvalues are good to about "
                f"{self._rounding:.1g}. Raise either{wider}."
            )
        return best

    def _check(self, noise: float | None, precision: float | None) -> None:
        if not self._largest > 0:
            raise FastlinError(
                "The kernel is zero: on this data, the chosen parameters have no effect on the "
                "predictions. Choose others, and look for dead or saturated units."
            )
        if noise == 0 and not self._invertible:
            raise FastlinError("The kernel is singular, so noise=0 has no free energy. Raise it.")
        if not self._squares.any() and (noise is None or (noise == 0 and precision is None)):
            raise FastlinError(
                "The residuals are all zero, so the free energy has no minimum. Give a positive "
                "`noise`, or use data that the model was not trained on."
            )
