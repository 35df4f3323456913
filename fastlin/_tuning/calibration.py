"""Finding the scale, and for a regression the noise, that score best on held-out data."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import Any, Literal, NamedTuple, get_args

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from .. import metrics
from .._data import Batch, example_keys, is_sliceable
from .._forms import Form
from .._forms.distribution import Candidates
from .._forms.spectral import CANDIDATE_BYTES
from .._jacobian import Jacobian
from .._likelihood import (
    Link,
    OutputRange,
    OutputScales,
    TaskLikelihood,
    check_noise,
    fits,
    probit,
    relative_scales,
    scale_shape,
)
from .._model import detached
from .._predict import Predictor, moments_of
from .._runtime.arguments import one_of
from .._runtime.errors import FastlinError, warn
from .._runtime.log import Log
from .._runtime.ranks import Ranks
from .._runtime.scratch import at_once

Metric = Literal["nll", "ece", "lppd"]

#: Entries of float64 errors or logits that are kept. Past that, some of the labels stand for all.
_MOST_ENTRIES, _BATCHES_ASSUMED = 1 << 24, 256
#: The fewest entries kept under a small budget, and the bytes of each with its copies.
_FEWEST_ENTRIES, _BYTES_PER_ENTRY = 1 << 16, 64
#: About the fewest entries that a regression's search holds for each label.
_NOISES_TRIED = 16
_FEW_LABELS = 10
#: The outputs of an example that are looked at, if it has too many for each to have a row.
_CALIBRATED = 32
#: Above this many logits an example, as in text, their variance is summed a sample at a time.
_MOST_SAMPLED_AT_ONCE = 1 << 17
#: The range, in powers of ten, of the logits' mean variance. The floor prevents a collapse.
_LOGIT_VARIANCES = -2.0, 4.0
#: What a move of the prior's variance by a factor of e must gain in log likelihood. Data near the
#: training data say little of the variance far from it, so lowering it also has a cost per label.
_RAISING, _LOWERING, _LOWERING_EACH = 0.25, 2.0, 0.002
#: The gain in log likelihood needed to move the noise's variance by a factor of e, either way.
_MOVING_NOISE = 4.0
_ROUNDS = 4
#: A mean square error is clearly worse than the network's if it is two standard errors larger.
#: But always accept one that is 2% above the network's, and never one that is 40% above.
_CHANCE, _WORSE = 2.0, (0.02, 0.4)


class _Labels(NamedTuple):
    """A regression's M held-out labels, in units of each one's `gain`, under G candidates."""

    #: What the posterior's mean leaves of each label, and its variance: (M, G), or (M, 1) for all.
    errors: Tensor
    variances: Tensor
    #: The rest are (M,). What the network leaves, the factor on the noise, and the gain itself.
    residuals: Tensor
    noises: Tensor
    gains: Tensor
    #: Which of the outputs' scales each label has.
    outputs: Tensor
    #: Whether each label's example was in the training data.
    repeats: Tensor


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
    one_of("metric", metric, get_args(Metric))
    linearizer = predictor.bind()
    batches = predictor.bound.batches(data, batch_size, targets=True)
    form, budget = predictor.form, linearizer.budget
    fitted, scales = form.distribution.fitted_scales, predictor.likelihood.scales.as_fitted()
    likelihood = replace(predictor.likelihood, scales=scales, split="val_mask")
    # Starting from the fit's own scales makes the result independent of earlier calibration.
    form = form.rescaled(1.0, fitted.noise_std) if form.distribution.calibrated else form
    if likelihood.has_targets:  # many ridges are tried
        with linearizer.session():
            form = Form(form.subspace, form.distribution.for_calibration(budget))
    entries = min(_MOST_ENTRIES, max(_FEWEST_ENTRIES, budget // _BYTES_PER_ENTRY))

    def measure(batch: Batch, jacobian: Jacobian) -> tuple[list[Tensor], tuple[int, ...]]:
        most = entries // (batches.count or _BATCHES_ASSUMED)
        return _measure(form, likelihood, fitted_on, most, batch, jacobian)

    measured, shapes = zip(
        *replace(predictor, form=form).each(batches, "calibrating", measure), strict=True
    )
    seen = [torch.cat(values).cpu() for values in zip(*measured, strict=True)]
    with detached(linearizer.adapter.device):
        form, scales, log = _tuned(form, scales, seen, set(shapes), metric)
    return Predictor(predictor.bound, form, replace(predictor.likelihood, scales=scales)), log


def _tuned(
    form: Form,
    scales: OutputScales,
    seen: list[Tensor],
    shapes: set[tuple[int, ...]],
    metric: Metric,
) -> tuple[Form, OutputScales, Log]:
    fitted, log = form.distribution.fitted_scales, Log()
    if not (labels := len(seen[0])):
        raise FastlinError("Every validation label is marked as ignored. Pass some that count.")
    if labels < _FEW_LABELS:
        warn(f"{labels} labels are too few to calibrate on. Pass a few dozen or more.")
    if form.distribution.has_targets:
        shape = shapes.pop() if len(shapes) == 1 else None
        form, scales, score = _regression(form, scales, _Labels(*seen), shape, metric, log)
    else:
        factor, score = _classification(seen[0], seen[1], seen[2], metric, log)
        form = form.rescaled(factor**0.5, fitted.noise_std * factor**0.5)
    score = float(-score if metric == "lppd" else score)
    words = (
        f"{metric} {score:.4g} on {labels:,} labels, so prior_std "
        f"is now {form.scales.prior_std * scales.mean_gain:.3g} and noise_std "
        f"{form.scales.noise_std * scales.mean_noise:.3g}"
    )
    log.add("Calibrated", words, score=score, labels=labels)
    return form, scales, log


def _repeats(batch: Batch, fitted_on: Tensor | None, output: Tensor) -> Tensor:
    """Which of the examples the fit has seen, broadcast to their `output`."""
    if (
        fitted_on is None
        or not len(fitted_on)
        or not is_sliceable(batch)
        or batch.inputs.examples() != len(output)
    ):
        return torch.tensor(False)
    keys = torch.from_numpy(example_keys(batch).view("int64"))
    seen = fitted_on[torch.searchsorted(fitted_on, keys).clamp_max(len(fitted_on) - 1)] == keys
    return seen.view(-1, *[1] * (output.ndim - 1))


def _measure(
    form: Form,
    likelihood: TaskLikelihood,
    fitted_on: Tensor | None,
    most: int,
    batch: Batch,
    jacobian: Jacobian,
) -> tuple[list[Tensor], tuple[int, ...]]:
    """A row for each label, as in `_Labels` or `_logits`; and the shape of the outputs' scales.

    The rows have at most `most` entries in all.
    """
    output, shape = jacobian.output, tuple[int, ...]()
    if output.ndim == 3 and not likelihood.has_targets:
        batch = likelihood.conventions.with_own_labels(batch)
    batch = likelihood.read(batch)
    if likelihood.has_targets:
        axis = likelihood.class_axis if output.ndim > 2 else None
        shape = scale_shape(tuple(output.shape), axis)
        seen = _errors(form, likelihood, batch, jacobian, shape, _repeats(batch, fitted_on, output))
        kept = _some(len(seen[0]), most // max(seen[0].shape[1], _NOISES_TRIED), batch)
        seen = [values[kept] for values in seen]
    else:
        if likelihood.output_kind is None:
            (kinds := OutputRange()).add(output, jacobian.info.ending)
            likelihood = replace(likelihood, output_kind=kinds.kind(Ranks()))
        seen = _logits(
            form,
            likelihood.link(output.shape),
            batch,
            jacobian,
            likelihood.real(batch, jacobian),
            most,
        )
    if not all(values.isfinite().all() for values in seen):
        raise FastlinError(
            f"The labels or the prediction are NaN or infinite on batch {batch.number}. Check "
            "that batch."
        )
    return seen, shape


def _some(count: int, most: int, batch: Batch) -> Tensor | slice:
    """Index all `count` labels, or `most` of them at random if there are more."""
    if count <= max(1, most):
        return slice(None)
    generator = torch.Generator().manual_seed(batch.number)
    return torch.randperm(count, generator=generator, device="cpu")[: max(1, most)]


def _logits(
    form: Form, link: Link, batch: Batch, jacobian: Jacobian, real: Tensor | None, most: int
) -> list[Tensor]:
    """Logits and their variances, (labels, classes), and the labels."""
    output = jacobian.output
    places, labels = link.labelled(batch, output.shape, real)
    kept = _some(len(places), most // (2 if link.axis is None else output.shape[link.axis]), batch)
    if (shared := form.shared_variance(jacobian)) is not None:
        variance: Tensor | None = shared.view(*output.shape[:-1], 1).expand_as(output)
    elif form.exact and output[0].numel() > _MOST_SAMPLED_AT_ONCE:
        variance = torch.zeros_like(output)
        for one in chain.from_iterable(form.deviations(jacobian)):
            variance.addcmul_(
                one.view_as(output), one.view_as(output), value=1 / form.shard.samples
            )
    else:
        variance = moments_of(form, jacobian).summarised(None).variance
    assert variance is not None
    found = (link.at(values, places[kept]) for values in (link.among(output, real), variance))
    return [*(values.cpu().double() for values in found), labels[kept]]


def _candidates(form: Form, jacobian: Jacobian) -> Candidates:
    """The posterior of a regression's outputs at each noise: all, or a few of each example's."""
    output, distribution, chosen = jacobian.output, form.distribution, None
    if not form.exact:
        moments = moments_of(form, jacobian).summarised(None)
        assert moments.variance is not None and moments.shift is not None
        variance = moments.variance.reshape(1, -1).cpu().double()
        return Candidates(
            torch.arange(output.numel(), device="cpu"), moments.shift.reshape(1, -1), variance
        )
    if (most := form.most_projected) is not None:
        each = CANDIDATE_BYTES * len(distribution.noises(1.0)) * len(output)
        wanted = at_once(_CALIBRATED if (outputs := output[0].numel()) > most else outputs, each)
        if wanted < outputs:
            draws = torch.rand(
                len(output), outputs, generator=torch.Generator().manual_seed(0), device="cpu"
            )
            chosen = draws.topk(wanted).indices.to(output.device)
    found = []
    for at, rows in form.subspace.project(jacobian, chosen):
        entries, means, variances = distribution.candidates(rows)
        found.append(
            ((entries if at is None else at[entries]).cpu(), means, variances.cpu().double())
        )
    return Candidates(*(torch.cat(parts, -1) for parts in zip(*found, strict=True)))


def _errors(
    form: Form,
    likelihood: TaskLikelihood,
    batch: Batch,
    jacobian: Jacobian,
    shape: tuple[int, ...],
    repeats: Tensor,
) -> list[Tensor]:
    output, scales = jacobian.output, likelihood.scales
    if jacobian.noise is not None:
        check_noise(jacobian.noise, batch.number)
    outputs = torch.arange(math.prod(shape), device="cpu").view(shape).expand(output.shape)
    factors = scales.noise_at(output, jacobian.noise), scales.gain_at(output)
    target = likelihood.target(batch, output)
    assert target is not None
    each = target.view_as(output), *factors, outputs, repeats, likelihood.observed(batch, jacobian)
    entries, means, variances = _candidates(form, jacobian)
    residuals, noises, gains, outputs, repeats, observed = (
        (torch.ones_like(output) if t is None else t)
        .expand(output.shape)
        .flatten()
        .cpu()
        .double()[entries]
        for t in each
    )
    errors = (residuals - means.cpu().double()) / gains
    found = errors.T, variances.T, residuals / gains, noises, gains, outputs.long(), repeats > 0
    return [values[observed > 0] for values in found]


def _least(cost: Callable[[float], float], low: float, high: float, smooth: bool) -> float:
    """Where `cost` is least: a grid, then Brent's method or a finer grid near its best point."""
    grid = torch.linspace(low, high, 17, dtype=torch.float64, device="cpu").tolist()
    best, step = min(grid, key=cost), grid[1] - grid[0]
    low, high = max(low, best - step), min(high, best + step)
    if smooth:
        near = [minimize_scalar(cost, bounds=(low, high), options={"xatol": 1e-3}).x]
    else:
        near = [low + (high - low) * i / 24 for i in range(25)]
    return float(min([best, *near], key=cost))


def _regression(
    form: Form,
    scales: OutputScales,
    labels: _Labels,
    shape: tuple[int, ...] | None,
    metric: Metric,
    log: Log,
) -> tuple[Form, OutputScales, float]:
    """Return the tuned form and scales, and their score. Each output in `shape` gets a gain."""
    noises = form.distribution.noises(_level(labels.variances))
    if held_out := bool((~labels.repeats).sum() >= min(_FEW_LABELS, len(labels.repeats))):
        if repeats := int(labels.repeats.sum()):
            labels = _Labels(*(values[~labels.repeats] for values in labels))
            log.add("Calibrated", f"{repeats:,} training labels were left out", repeats=repeats)
    else:
        shape, remark = None, "these are training labels, so they may only raise the scales"
        log.add("Calibrated", remark, held_out=False)
    errors, residuals = labels.errors.T, labels.residuals
    variances = labels.variances.T + noises[:, None] * labels.noises.square()

    if not (allowed := _unharmed(errors / labels.noises, residuals / labels.noises)).any():
        misfits = (errors / labels.noises).square().mean(1)
        allowed = misfits == misfits.min()
        moved = (residuals - errors[allowed][0]) / labels.noises
        shift = float(((residuals / labels.noises) @ moved / moved.square().sum()).clamp(0, 1))
        errors, scales = residuals + shift * (errors - residuals), replace(scales, shift=shift)
        remark = f"the mean was worse than the network's, and keeps {shift:.0%} of its move"
        log.add("Calibrated", remark, shift=shift)
    errors, ridges = (
        errors.expand_as(variances),
        (noises / form.distribution.fitted_scales.noise_std**2).log(),
    )
    if not held_out:
        allowed = ridges >= ridges.max().clamp_max(0)
    choice, factor = _best(errors, variances, ridges, allowed)
    gains = labels.gains
    relative = None
    # The best noise and the outputs' scales affect each other.
    for _ in range(_ROUNDS if shape else 0):
        counts = labels.outputs.bincount(minlength=math.prod(shape or ()))
        squares = labels.outputs.bincount(errors[choice].square() / variances[choice], len(counts))
        if (found := relative_scales(squares / counts.clamp_min(1), counts)) is None:
            break
        relative = found
        choice, factor = _best(errors / relative[labels.outputs], variances, ridges, allowed)
    if relative is not None and shape is not None:
        errors, gains = errors / relative[labels.outputs], gains * relative[labels.outputs]
        before = scales.gain if scales.gain is not None and fits(scales.gain, (1, *shape)) else 1
        scales = replace(scales, gain=before * relative.view(shape))

    factor = factor if held_out else max(factor, 1.0)
    error, variance = errors[choice] * gains, factor * variances[choice] * gains.square()
    score = metrics.gaussian_nll(torch.zeros_like(error), variance, error)
    if metric == "ece":

        def ece(power: float) -> float:
            return metrics.regression_ece(torch.zeros_like(error), variance * 10**power, error)

        power = _least(ece, -2 if held_out else 0, 2, smooth=False)
        factor, score = factor * 10**power, ece(power)
    return form.rescaled(factor**0.5, float(factor * noises[choice]) ** 0.5), scales, score


def _unharmed(errors: Tensor, residuals: Tensor) -> Tensor:
    """Which candidates' `errors` (G, M) are not clearly worse than the network's `residuals`."""
    excess, own = errors.square() - residuals.square(), residuals.square().mean()
    chance = _CHANCE * excess.std(1, correction=0) / len(residuals) ** 0.5
    return excess.mean(1) <= chance.clamp(*(own * share for share in _WORSE))


def _best(errors: Tensor, variances: Tensor, ridges: Tensor, allowed: Tensor) -> tuple[int, float]:
    """The best `allowed` candidate, and the factor on its variances. The first two are (G, M).

    The likelihood picks it, since coverage alone is blind to accuracy. `ridges` are the logarithms
    of each one's over the fit's.
    """
    best, count = (errors.square() / variances).mean(1, keepdim=True).log(), errors.shape[1]
    if not best.isfinite().all():
        raise FastlinError(
            "The validation labels are predicted exactly, so no scale suits them. Pass held-out "
            "data with its true labels."
        )
    priors = best + torch.linspace(-1, 1, 201, dtype=torch.float64, device="cpu")
    costs = count * (priors + (best - priors).exp() + variances.log().mean(1, keepdim=True)) / 2
    costs += priors * torch.where(priors > 0, _RAISING, -_LOWERING - _LOWERING_EACH * count)
    costs += _MOVING_NOISE * (priors + ridges[:, None]).abs().nan_to_num(posinf=0)
    choice, place = divmod(int(costs.where(allowed[:, None], torch.inf).argmin()), costs.shape[1])
    return choice, float(priors[choice, place].exp())


def _level(variance: Tensor) -> float:
    if not (level := float(variance.mean())) > 0:
        raise FastlinError(
            "The variance is zero on the validation data, so no scale can help. Fit with a "
            "noise_std, or with more parameters."
        )
    return level


def _classification(
    output: Tensor, variance: Tensor, labels: Tensor, metric: Metric, log: Log
) -> tuple[float, float]:
    """Return the best factor on the logits' variance, and its score."""
    level = _level(variance.amax(1))

    def cost(power: float) -> float:
        logits = probit(output, variance * (10**power / level))
        if metric == "ece":
            return metrics.classification_ece(logits.softmax(1), labels)
        return float(torch.nn.functional.cross_entropy(logits, labels))

    power = _least(cost, *_LOGIT_VARIANCES, smooth=metric != "ece")
    if power < _LOGIT_VARIANCES[0] + 0.01:
        remark = "that is the floor, as the network's own probabilities need no softening"
        log.add("Calibrated", remark, floored=True)
    return 10**power / level, cost(power)
