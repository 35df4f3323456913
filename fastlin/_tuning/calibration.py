"""Calibration: one pass over held-out data, and then the scales that suit its labels."""

import math
from dataclasses import replace
from typing import Any, get_args

import torch
from torch import Tensor

from .._data import Batch, Padding
from .._forms import Form
from .._jacobian import Jacobian
from .._likelihood import FunctionTask, TaskLikelihood
from .._model import detached
from .._predict import Predictor
from .._runtime.arguments import one_of
from .._runtime.errors import FastlinError, warn
from .._runtime.log import Log
from .._solvers.head import decomposed
from . import held_out, intervals, predictive, probabilities
from .search import Metric

#: Entries of float64 errors or logits that are kept. Past that, some of the labels stand for all.
_MOST_ENTRIES, _BATCHES_ASSUMED = 1 << 24, 256
#: The fewest entries kept under a small budget, and the bytes of each with its copies.
_FEWEST_ENTRIES, _BYTES_PER_ENTRY = 1 << 16, 64


def calibrate(
    predictor: Predictor,
    data: Any,
    batch_size: int | None,
    metric: Metric,
    fitted_on: Tensor | None,
) -> tuple[Predictor, Log]:
    """Return the posterior at the scales that score best on `data`, and a log of how.

    Examples whose hashes are among `fitted_on` are left out. The model is `locked`.
    """
    predictor.form.require_variance()
    if hasattr(metric, "shape"):
        raise FastlinError("Pass the inputs and the labels as one pair: calibrate((x, y)).")
    one_of("metric", metric, get_args(Metric))
    linearizer = predictor.bind()
    regresses = predictor.likelihood.has_targets
    batches = predictor.bound.batches(data, batch_size, targets=True, weighed=regresses)
    form, budget = predictor.form, linearizer.budget
    if regresses:
        with linearizer.session():
            form = decomposed(form, budget)
    fitted, scales = form.distribution.fitted_scales, predictor.likelihood.scales.as_fitted()
    likelihood = replace(predictor.likelihood, scales=scales, split="val_mask")
    # Starting from the fit's own scales makes the result independent of earlier calibration.
    form = form.rescaled(1.0, fitted.noise_std) if form.distribution.calibrated else form
    if isinstance(likelihood, FunctionTask):
        as_fitted = replace(predictor, form=form, likelihood=likelihood)
        form, log = predictive.tuned(as_fitted, batches, metric)
        return replace(predictor, form=form), log
    if likelihood.has_targets:  # many ridges are tried
        with linearizer.session():
            form = Form(form.subspace, form.distribution.for_calibration(budget))
    entries = min(_MOST_ENTRIES, max(_FEWEST_ENTRIES, budget // _BYTES_PER_ENTRY))

    def measure(batch: Batch, jacobian: Jacobian) -> tuple[list[Tensor], tuple[int, ...]]:
        most = entries // (1 if batches.regrouped else batches.count or _BATCHES_ASSUMED)
        return held_out.measure(form, likelihood, fitted_on, most, batch, jacobian)

    def trimmed(padding: Padding) -> None:
        """Labels that stand for all are drawn from each batch, which must then stay as it is."""
        most = entries // math.ceil(len(padding.lengths) / batches.size) // batches.size
        if not held_out.keeps_all(form, math.prod(padding.output_shape), most):
            batches.trim(padding)

    parts = replace(predictor, form=form).each(batches, "calibrating", measure, trimmed=trimmed)
    measured, shapes = zip(*parts, strict=True)
    seen = [torch.cat(values).cpu() for values in zip(*measured, strict=True)]
    with detached(linearizer.adapter.device):
        start = replace(predictor.likelihood, scales=scales)
        form, likelihood, log = _tuned(form, start, seen, set(shapes), metric)
    return Predictor(predictor.bound, form, likelihood), log


def _tuned(
    form: Form,
    likelihood: TaskLikelihood,
    seen: list[Tensor],
    shapes: set[tuple[int, ...]],
    metric: Metric,
) -> tuple[Form, TaskLikelihood, Log]:
    fitted, log = form.distribution.fitted_scales, Log()
    if not (labels := len(seen[0])):
        raise FastlinError("Every validation label is missing or ignored. Pass some that count.")
    if labels < held_out.FEW_LABELS:
        warn(f"{labels} labels are too few to calibrate on. Pass a few dozen or more.")
    if form.distribution.has_targets:
        shape, rows = shapes.pop() if len(shapes) == 1 else None, held_out.Labels(*seen)
        form, likelihood, score = intervals.tuned(form, likelihood, rows, shape, metric, log)
    else:
        factor, temperature, score = probabilities.tuned(held_out.Logits(*seen), metric, log)
        form = form.rescaled(factor**0.5, fitted.noise_std * factor**0.5)
        likelihood = replace(likelihood, temperature=temperature)
    score, scales = float(-score if metric == "lppd" else score), likelihood.scales
    words = (
        f"{metric} {score:.4g} on {labels:,} labels, so prior_std "
        f"is now {form.scales.prior_std * scales.mean_gain:.3g} and noise_std "
        f"{form.scales.noise_std * scales.mean_noise:.3g}"
    )
    words += "" if likelihood.has_targets else f", at temperature {likelihood.temperature:.3g}"
    log.add("Calibrated", words, score=score, labels=labels)
    return form, likelihood, log
