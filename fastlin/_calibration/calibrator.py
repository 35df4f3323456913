"""What is recorded of each validation batch, and the scales that follow from it."""

from dataclasses import replace

import torch
from torch import Tensor

from .._data import Batch
from .._errors import FastlinError, warn
from .._fitted import Fitted, Parts
from .._jacobian import Jacobian
from .._outputs import Outputs
from .._task import regression_target, softmax_axis
from . import search
from .labels import cases, precise
from .search import Metric, Tuned

#: Ridges to try with an exact posterior, as multiples of the mean square row of J.
_RIDGES = 10 ** torch.arange(-8, 2.01, 0.25, dtype=torch.float64, device="cpu")
#: Entries of float64 errors or logits that are kept. Past that, some of the labels stand for all.
_MOST_ENTRIES, _BATCHES_ASSUMED = 1 << 24, 256
_FEW_LABELS = 10


class Calibrator:
    def __init__(self, parts: Parts, metric: Metric, batches: int | None) -> None:
        """`batches` is how many there will be, if that is known."""
        search.check_metric(metric)
        # Starting from the fit's own scales makes the result independent of earlier calibration.
        prior, noise = first = parts.fitted.uncalibrated or (
            parts.fitted.prior_std,
            parts.fitted.noise_std,
        )
        self._fitted = replace(
            parts.fitted, prior_std=prior, noise_std=noise, scale=1.0, uncalibrated=first
        )
        self._parts = parts._replace(fitted=self._fitted)
        self._spectrum, self._metric = parts.spectrum, metric
        self._room = _MOST_ENTRIES // (batches or _BATCHES_ASSUMED)

    def measure(self, batch: Batch, jacobian: Jacobian) -> list[Tensor]:
        """Errors and variances, or logits, variances and labels, with a row for each label."""
        fitted, spectrum, output = self._fitted, self._spectrum, jacobian.output
        if fitted.task == "regression" and spectrum is not None:
            means, variances = spectrum.moments(jacobian, _RIDGES * spectrum.level)
            seen = [precise(regression_target(batch, output) - means).T, precise(variances).T]
        else:
            part = Outputs.at(jacobian, self._parts, False).thinned(False, None)
            assert part.variance is not None
            if fitted.task == "regression":
                errors = regression_target(batch, output) - part.moved.flatten()
                seen = [precise(errors)[:, None], precise(part.variance).reshape(-1, 1)]
            else:
                axis = softmax_axis(fitted.task, output.shape, fitted.class_axis)
                seen = cases(batch, output, part.variance, axis)
        if not all(values.isfinite().all() for values in seen):
            raise FastlinError(
                f"The labels or the prediction are NaN or infinite on batch {batch.number}. Check "
                "that batch."
            )
        if len(seen[0]) > (most := max(1, self._room // seen[0].shape[1])):
            generator = torch.Generator().manual_seed(batch.number)
            chosen = torch.randperm(len(seen[0]), generator=generator, device="cpu")[:most]
            seen = [values[chosen] for values in seen]
        return seen

    def tuned(self, batches: list[list[Tensor]]) -> Fitted:
        """From what `measure` gave for each batch."""
        fitted = self._fitted
        seen = [torch.cat(values) for values in zip(*batches, strict=True)]
        if 0 < len(seen[0]) < _FEW_LABELS:
            warn(f"{len(seen[0])} labels are too few to calibrate on. Pass a few dozen or more.")
        if fitted.task == "regression":
            tuned, noise = self._regression(*(values.T for values in seen))
            prior = tuned.factor**0.5
        else:
            tuned = search.classification(seen[0], seen[1], seen[2], self._metric)
            prior, noise = (std * tuned.factor**0.5 for std in (fitted.prior_std, fitted.noise_std))
        if self._spectrum is None:
            fitted = replace(fitted, scale=tuned.factor**0.5, noise_std=noise)
        else:
            fitted = replace(fitted, prior_std=prior, noise_std=noise)
        words = (
            f"{self._metric} {tuned.score:.4g} on {len(seen[0]):,} labels, at prior_std "
            f"{fitted.prior_std * fitted.scale:.3g} and noise_std {noise:.3g}"
        )
        if tuned.floored:
            words += "; that is the floor, as the network's own probabilities need no softening"
        return replace(fitted, calibration=words)

    def _regression(self, errors: Tensor, variances: Tensor) -> tuple[Tuned, float]:
        spectrum = self._spectrum
        noises = search.noises(variances) if spectrum is None else _RIDGES * spectrum.level
        own = self._fitted.noise_std**2 if spectrum is None else self._fitted.ridge
        distances = (noises / max(own, float(noises[0]))).log().abs()
        tuned = search.regression(errors, variances + noises[:, None], distances, self._metric)
        return tuned, float(tuned.factor * noises[tuned.choice]) ** 0.5
