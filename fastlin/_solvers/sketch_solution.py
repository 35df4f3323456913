"""From the sums of sketched rows to a posterior, at scales that the sketch resolves."""

import math
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from .. import _kernels as kernels
from .._forms import Resolution, RightHandSides, Scales, Sketched, Spectrum
from .._jacobian import SketchMatrix
from .._jacobian.features import Head
from . import health, scales
from .decomposition import Decomposition
from .scales import Prior
from .state import TaskJacobian

#: A width is enough at so many times the degrees of freedom, with the noise smaller by this factor.
_MARGIN, _QUIETER = 4, 10
#: A prior that is lowered by more than this factor is worth a warning.
_FAR = 3


def _two_digits(value: float, rounded: Callable[[float], int]) -> float:
    place = 10 ** (math.floor(math.log10(value)) - 1)
    return float(f"{rounded(value / place) * place:.2g}")


def least_ridge(spectrum: Spectrum, resolution: Resolution) -> float:
    """The least ridge that a sketch resolves. None of its rows are pending."""
    least, values = resolution.least_ridge(spectrum), spectrum.eigenvalues
    if resolution.width < min(resolution.rows, resolution.columns):  # rounding took the rest
        return least or float(values[values > 0].min())
    return least


def resolved(
    chosen: Scales, prior: Prior, has_targets: bool, least: float, width: int
) -> tuple[Scales, str, str]:
    """Scales below the `least` ridge, with one that was left to fastlin moved to it.

    A regression's noise is its labels' own, and sets its intervals, so there the prior moves. Also
    returns any remark, and any warning.
    """
    if has_targets and prior.std is None and chosen.noise_std:
        prior_std = _two_digits(chosen.noise_std / least**0.5, math.floor)
        remark = f"prior_std lowered to {prior_std:g}, which the sketch resolves"
        warning = (
            f"prior_std was lowered from {chosen.prior_std:g} to {prior_std:g} to suit a "
            f"sketch of width {width:,}, which shrinks the variance far from "
            "the data. To keep it, pass a wider fastlin.Sketch; or pass prior_std, to "
            "have the noise raised instead."
        )
        far = _FAR * prior_std < chosen.prior_std
        return chosen._replace(prior_std=prior_std), remark, warning * far
    noise_std = _two_digits(chosen.prior_std * least**0.5, math.ceil)
    if prior.noise_std is None:
        remark = f"noise_std raised to {noise_std:g}, which the sketch resolves"
        return chosen._replace(noise_std=noise_std), remark, ""
    warning = (
        f"a sketch of width {width:,} cannot resolve noise_std="
        f"{chosen.noise_std:g} on this data, so the variance is that at "
        f"noise_std={noise_std:g}. Pass a wider fastlin.Sketch, or leave noise_std out."
    )
    return chosen, "", warning


def with_exact_rhs(
    spectrum: Spectrum, exact: Tensor, ridge: float, by_rows: float
) -> tuple[Spectrum, RightHandSides]:
    """Mix two estimates of the mean, each weighted by the other's error.

    That from the random rows' own targets errs as much as the residual is large. That from the
    `exact` Z'r errs as much as the fit is large, and is too long by the inverse of `by_rows`.
    """
    assert spectrum.projected_rhs is not None and spectrum.squares is not None
    weight = max(0.0, spectrum.squares - spectrum.explained(ridge)) / (spectrum.squares or 1)
    projected = (exact.to(spectrum.basis) @ spectrum.basis.T).cpu().double() * by_rows
    mixed = spectrum.projected_rhs + weight * (projected - spectrum.whole_rhs())
    unmixed = RightHandSides(spectrum.projected_rhs, exact.cpu().double())
    return replace(spectrum, projected_rhs=mixed), unmixed


class SketchSolution:
    """The spectrum of `sums`, whose rows stand for so many `outputs`, and the scales it gives."""

    def __init__(
        self,
        J: TaskJacobian,
        prior: Prior,
        head: Head | None,
        outputs: int,
        sums: Decomposition,
        matrix: SketchMatrix,
    ) -> None:
        self._J, self._prior, self._head, self._sums, self._matrix = J, prior, head, sums, matrix
        #: A row's mean square, and a target's, is that of the outputs over this.
        self._density = sums.height / outputs
        self._resolution = Resolution(matrix.width, matrix.entries, sums.height, outputs)
        spectrum = sums.finish(head and Head.plain(head.classes, matrix.width), None, 0)
        level = spectrum.mean_sq_row_norm * self._density
        self._spectrum = replace(spectrum, mean_sq_row_norm=level)

        def noise_variance(ridge: float | None, left_out: float) -> float:
            own = ridge and self._at(ridge)[0]
            return sums.noise_variance(spectrum, own, left_out / self._density) * self._density

        self._scales = scales.from_sums(prior, J, level, noise_variance)

    def _at(self, ridge: float) -> tuple[float, float, float]:
        """The sketch's own ridge for `ridge`, its degrees of freedom, and the rows' share h."""
        own = self._resolution.own_ridge(self._spectrum, ridge)
        freedom, _, by_rows = self._resolution.shares(self._spectrum, own)
        return own, freedom, by_rows

    def width_needed(self) -> float:
        """A width that lets calibration lower the noise; an underestimate if above this one."""
        return _MARGIN * self._at(self._scales.ridge / _QUIETER**2)[1]

    def posterior(self, exact_rhs: Tensor, why: str) -> tuple[Sketched, float]:
        """The form, and its expected mean square residual. `why` explains the width."""
        J, spectrum, matrix, resolution = self._J, self._spectrum, self._matrix, self._resolution
        least, chosen = least_ridge(spectrum, resolution), self._scales
        scales.report(self._prior, chosen, J)
        if chosen.ridge < least:
            chosen, remark, warning = resolved(
                chosen, self._prior, J.likelihood.has_targets, least, matrix.width
            )
            if remark:
                J.log.add("Scales", remark)
            if warning:
                J.log.warn(warning)
        ridge, freedom, by_rows = self._at(chosen.ridge)
        prior_variance = spectrum.mean_sq_row_norm * resolution.outputs
        left = float(spectrum.eigenvalues @ spectrum.shrinkage(ridge)) / prior_variance
        determined = matrix.width == matrix.n_params <= resolution.rows and not chosen.ridge
        health.warn_if_doubtful_exact(left, determined, J)
        misfit = self._sums.misfit(spectrum, ridge) * self._density
        residual = left * spectrum.mean_sq_row_norm * chosen.prior_std**2 + misfit
        unmixed = None
        if self._density < 1 and spectrum.projected_rhs is not None:
            exact = kernels.folded(exact_rhs, matrix.width)
            spectrum, unmixed = with_exact_rhs(spectrum, exact, ridge, by_rows)
        self._explain(why, freedom, chosen.prior_std * least**0.5)
        fields, head = scales.form_fields(J, self._prior, chosen), self._head
        form = Sketched(
            **fields,
            matrix=matrix,
            head=head,
            spectrum=spectrum,
            resolution=resolution,
            unmixed=unmixed,
        )
        return form, residual

    def _explain(self, why: str, freedom: float, least_noise: float) -> None:
        log, (width, _, rows, outputs) = self._J.log, self._resolution
        what = f"{self._matrix.n_params:,} {'features' if self._head else 'parameters'}"
        log.add("Solver", f"Sketch, in one pass, of {what} at width {width:,} ({why})")
        if rows < outputs:
            kind = f"{rows:,} random rows stand for the {outputs:,} outputs"
            error = 2 / math.sqrt(max(1, rows - freedom))
            log.add("Solver", f"{kind}, which moves a variance by about {error:.0%}")
        else:
            log.add("Solver", "every output has its own row")
        resolves = f"a noise_std down to {least_noise:.2g}" if least_noise else "any noise_std"
        log.add("Solver", f"{freedom:,.0f} degrees of freedom; it resolves {resolves}")
