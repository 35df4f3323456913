"""The scale of the variance at which held-out labels are likeliest, where `task` is a function."""

import math
from collections import defaultdict
from functools import cache

import scipy
import torch
from torch import Tensor

from .._data import Batch, Batches
from .._forms import Form
from .._forms.form import MOST_LOGITS
from .._jacobian import Jacobian
from .._likelihood import FunctionTask, Predictive
from .._predict import Predictor, moments_of
from .._predict.label_roots import few_together, roots_of, with_roots
from .._runtime.errors import FastlinError, warn
from .._runtime.log import Log
from .held_out import FEW_LABELS, level_of, some
from .search import Metric

#: Outputs that are kept. Past that, some of the examples stand for all.
_MOST_OUTPUTS, _BATCHES_ASSUMED, _FEWEST_BATCHES = 1 << 15, 64, 4
#: But this many examples are kept if each has one label, however many classes; or fewer, if it
#: has a large covariance.
_EXAMPLES = 2048
#: The search steps by this factor on the variance, this many times either way. It turns back once
#: the mean log likelihood is this far below the best.
_STEP, _STEPS, _WORSE = math.log(4), 7, 0.02
#: What a factor of e must gain in log likelihood, down and up. Labels near the data say little of
#: the variance far from it, which only widening is safe for.
_NARROWING, _WIDENING = 2.0, 0.5
#: The least log probability that a label counts with, so that a wild one does not set the scale.
_WILD = 30.0


def tuned(predictor: Predictor, batches: Batches, metric: Metric) -> tuple[Form, Log]:
    """Return the `predictor`'s form, with its covariance times the best factor."""
    form, likelihood = predictor.form, predictor.likelihood
    assert isinstance(likelihood, FunctionTask)
    if metric == "ece":
        raise FastlinError("With a function as `task`, calibrate takes only 'nll' or 'lppd'.")

    def measure(batch: Batch, jacobian: Jacobian) -> list[Tensor]:
        output = jacobian.output
        likelihood.require_unchanged(output)
        labels, shares = likelihood.labelled(likelihood.read(batch), jacobian)
        grouping = few_together(likelihood, output)
        moments = with_roots(form, jacobian, grouping) if grouping else moments_of(form, jacobian)
        examples = _EXAMPLES * MOST_LOGITS // max(MOST_LOGITS, grouping.size if grouping else 1)
        most = max(_MOST_OUTPUTS // output[0].numel(), examples * (shares.shape[1] == 1))
        most //= batches.count or _BATCHES_ASSUMED
        kept = shares.any(1).nonzero()[:, 0]
        kept = kept[some(len(kept), most, batch)]
        return [values[kept] for values in (output, roots_of(moments, likelihood), labels, shares)]

    kept = [part for part in predictor.each(batches, "calibrating", measure) if len(part[0])]
    by_shape, labels = defaultdict(list), sum(part[3].numel() for part in kept)
    for part in kept[:: max(1, min(labels // _MOST_OUTPUTS, len(kept) // _FEWEST_BATCHES))]:
        by_shape[part[1].shape[1:]].append(part)
    device = predictor.bound.linearizer.adapter.device
    seen = [
        [torch.cat([values.to(device) for values in each]) for each in zip(*parts, strict=True)]
        for parts in by_shape.values()
    ]
    if not (count := sum(int(shares.count_nonzero()) for *_, shares in seen)):
        raise FastlinError("Every validation label is missing or ignored. Pass some that count.")
    if count < FEW_LABELS:
        warn(f"{count} labels are too few to calibrate on. Pass a few dozen or more.")
    level = level_of(torch.stack([roots.square().mean() for _, roots, _, _ in seen]))
    total = sum(float(shares.sum()) for *_, shares in seen)

    @cache
    def logs_at(power: float) -> Tensor:
        found = (
            Predictive(likelihood.function, output, roots * math.exp(power / 2)).log_probabilities(
                y
            )
            for output, roots, y, _ in seen
        )
        return torch.cat([one[part[3] > 0] for one, part in zip(found, seen, strict=True)])

    weights = torch.cat([shares[shares > 0] for *_, shares in seen]) / total
    floor = float(logs_at(0.0).nanmedian()) - _WILD

    def cost(power: float) -> float:
        logs = logs_at(power).nan_to_num(floor).clamp_min(floor)
        return max(-_NARROWING * power, _WIDENING * power) / count - float(logs @ weights.to(logs))

    # Far too wide a posterior gives a plateau, so the search may start where outputs vary by one.
    start = power = min(0.0, -math.log(max(1.0, level)), key=cost)
    for step in _STEP, -_STEP:
        for tried in (start + step * number for number in range(1, _STEPS + 1)):
            power = min(power, tried, key=cost)
            if cost(tried) > cost(power) + _WORSE * (step > 0):
                break
    near = scipy.optimize.minimize_scalar(
        cost, bounds=(power - _STEP, power + _STEP), options={"xatol": 0.1}
    )
    power = min(power, float(near.x), key=cost)
    score = float(logs_at(power) @ weights.to(logs_at(power))) * (1 if metric == "lppd" else -1)
    form = form.rescaled(
        root := math.exp(power / 2), form.distribution.fitted_scales.noise_std * root
    )
    words = (
        f"{metric} {score:.4g} on {count:,} labels, with {root**2:.3g} times the fit's covariance"
    )
    (log := Log()).add("Calibrated", words, score=score, labels=count, factor=root**2)
    return form, log
