"""The free energy of given residuals under a given Gram matrix, from one eigendecomposition."""

import math

import numpy as np
import torch
from torch import Tensor

from .._runtime.arguments import real
from .._runtime.errors import FastlinError, warn
from ._energy import FreeEnergy, least

#: Nats for each point by which rounding may move a free energy without a warning.
_DOUBTFUL = 1e-3
#: A minimum must beat the end of its range by this many nats for each point to be preferred to it.
_TIE = 1e-9
#: The ratio of the two variances below which the smaller is lost in rounding.
_NEGLIGIBLE = 1e-9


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


class Evidence:
    """Residuals, in the eigenvectors of a Gram matrix that was computed in `dtype`."""

    def __init__(self, gram: Tensor, residuals: Tensor, dtype: torch.dtype) -> None:
        values, vectors = torch.linalg.eigh(gram)
        self.eigenvalues = values.clamp(min=0).numpy()
        self._squares = (residuals @ vectors).square().numpy()
        self._dtype, self._largest = dtype, values[-1].item()
        #: How far rounding may have moved an eigenvalue.
        self._rounding = max(-2 * values[0].item(), torch.finfo(dtype).eps * self._largest)
        self._invertible = values[0].item() > 10 * self._rounding

    def _at(self, noise: float, precision: float) -> FreeEnergy:
        variances = self.eigenvalues / precision + noise
        fit, log_determinant = np.mean(self._squares / variances), np.mean(np.log(variances))
        return FreeEnergy(fit / 2, log_determinant / 2, noise, precision)

    def _at_shift(self, shift: float) -> FreeEnergy:
        """The best with noise * precision = `shift`, whose overall scale has a closed form."""
        scale = float(np.mean(self._squares / (self.eigenvalues + shift)))
        return self._at(shift * scale, 1 / scale)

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
            inside = least(lambda p: self._at(noise, p), 1 / max(scale, 1 / high), high)
            return [self._at(noise, math.inf), inside]
        alone = self._at(float(self._squares.mean()), math.inf)
        if precision == math.inf:
            return [alone]
        if precision is not None:
            ends = [self._at(0, precision)] if self._invertible else []
            bounds = self._rounding / precision, self._squares.max()
            return [*ends, least(lambda variance: self._at(variance, precision), *bounds)]
        ends = [alone, self._at_shift(0)] if self._invertible else [alone]
        return [*ends, least(self._at_shift, self._rounding, self._largest / _NEGLIGIBLE)]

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
