"""The posterior precision c G + diag(p), known only through products with G.

G is the Gauss-Newton matrix at unit noise, c its factor, and p the prior's precision: one number,
or one for each parameter.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ... import _kernels as kernels
from ..._jacobian import vector_groups
from ..._kernels import norms
from ..._model import detached
from ..._operators import Block, GaussNewton
from ..._runtime.errors import FastlinError, bad_gradient, warn
from ..._runtime.log import progress_bar
from ..._solvers import conjugate_gradients
from ..._solvers.lanczos import Quadrature

#: Of the counter-based noise: the prior's draws, and the likelihood's.
_PRIOR_STREAM, _DATA_STREAM = 0, 1
#: T x P arrays at the peak: the sketch, the samples, three of the solver's and a scaled operand.
ARRAYS = 6


@dataclass(eq=False, repr=False)
class Precision:
    """Draws and log determinants for that precision. Each product is a pass over the data."""

    G: GaussNewton
    _samples: int
    _seed: int
    _tolerance: float
    _max_passes: int
    _progress: bool
    #: The quadrature of G scaled by these roots of the prior's variances, or by 1.
    _quadrature: tuple[Tensor, Quadrature] | None = None

    _sketch: Tensor | None = None

    def sketch(self) -> Tensor:
        """Draws from N(0, G), (T, P), which take a pass when they are first needed."""

        def summed(blocks: Iterable[Block]) -> Tensor:
            total, top = self.G.zeros(self._samples, self.G.n_params), 0
            for block in blocks:
                noise = total.new_empty(self._samples, block.jacobian.n_rows)
                kernels.fill_normal(noise, self._seed, 1.0, 0, top, _DATA_STREAM)
                for group in vector_groups(self._samples):
                    block.jacobian.add_vjp_(total[group], noise[group])
                top += block.jacobian.n_rows
            return total

        if self._sketch is None:
            if not (found := self.G.sweep(summed, self._samples)).sum().isfinite():
                raise bad_gradient("some of the training data")
            self._sketch = found
        return self._sketch

    def _steps(self, title: str, taken: int = 0) -> Iterable[int]:
        steps = range(taken, self._max_passes)
        return progress_bar(steps, len(steps), title, "pass") if self._progress else steps

    def _scaled(self, scales: Tensor, vectors: Tensor) -> Tensor:
        """Products with S G S."""
        return self.G.product(vectors * scales).mul_(scales)

    def _shifted(self, scales: Tensor, vectors: Tensor) -> Tensor:
        return self._scaled(scales, vectors).add_(vectors)

    def draw(self, factor: float, prior: Tensor, start: Tensor | None) -> Tensor:
        """T draws from N(0, inverse precision), each a solution for a perturbed right-hand side.

        `start` is taken over as the first guess, in units of the prior's standard deviation.
        """
        self._quadrature = None  # its vectors would add to the peak
        with detached(self.G.device):
            scales = (factor / prior).sqrt().to(sketch := self.sketch())
            product = partial(self._shifted, scales)
            solutions = self.G.zeros(*sketch.shape) if start is None else start
            error = 0.0
            for group in vector_groups(len(solutions)):
                residuals = torch.empty_like(solutions[group])
                kernels.fill_normal(residuals, self._seed, 1.0, group.start, 0, _PRIOR_STREAM)
                if start is None:
                    solutions[group] = residuals
                residuals.addcmul_(sketch[group], scales).sub_(product(solutions[group]))
                self._check_rounding(residuals)
                reached = conjugate_gradients.solve(
                    product, solutions[group], residuals, self._tolerance, self._steps("sampling")
                )
                error = max(error, reached)
            solutions /= prior.sqrt().to(solutions)
        if error > self._tolerance:
            warn(
                f"after {self._max_passes} passes, the samples may still be off by {error:.2g} "
                "posterior standard deviations. Raise max_passes or prior_precision."
            )
        return solutions

    def _check_rounding(self, residuals: Tensor) -> None:
        """The solver cannot see what rounding took from its first residuals."""
        size = float(norms(residuals.reshape(1, -1))) / residuals.numel() ** 0.5
        if not math.isfinite(size):
            raise FastlinError(
                "A Gauss-Newton product is NaN or infinite. Raise prior_precision or sigma_noise, "
                "and check that the model's gradients are finite on all the training data."
            )
        if size * torch.finfo(residuals.dtype).eps > self._tolerance:
            warn(
                f"the posterior is too ill-conditioned for {residuals.dtype}, so its variance is "
                "partly rounding error. Raise prior_precision, or convert the model to float64."
            )

    def log_det_ratio(self, factor: Tensor, prior: Tensor) -> Tensor:
        """log det(I + c G / p). It can be differentiated in c, and in p if that is one number."""
        scalar = prior.numel() == 1
        scale = factor / prior.squeeze() if scalar else factor
        with detached(self.G.device):
            sketch = self.sketch()
            scales = sketch.new_ones(1) if scalar else prior.rsqrt().to(sketch)
            if self._quadrature is None or not torch.equal(self._quadrature[0], scales):
                self._quadrature = None
                self._quadrature = scales, Quadrature(sketch * scales)
            quadrature, wanted = self._quadrature[1], self._tolerance**2
            steps = self._steps("log determinant", quadrature.steps)
            error = quadrature.refine(
                partial(self._scaled, scales), float(scale.detach()), wanted, steps
            )
        if error > wanted:
            warn(
                f"after {quadrature.steps} passes, the log determinant has not converged, and the "
                "marginal likelihood is too high. Raise max_passes or prior_precision."
            )
        return quadrature.log_det(scale)
