"""A file of every form, against what the release that wrote it predicted from it."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import ndtri

from fastlin import SGD, Exact, Projection, metrics
from fastlin.compat.util import multiclass_probit_probs
from tests.helpers.support import assert_close
from tests.saved import FOLDER
from tests.saved.forms import HELD_OUT, NEW, RECIPES, TRAINING, key

FILES = sorted(FOLDER.glob("format-*/*.safetensors"))
CASES = [
    pytest.param(path, history, id="-".join([path.parent.name, path.stem, *history]))
    for path in FILES
    for history in RECIPES[path.stem].histories()
]


def test_every_recipe_is_recorded():
    assert {path.stem for path in FILES} == RECIPES.keys()


def softmax_mean(logits, variances):
    """One example's `probs`, a class at a time."""
    top, spreads = logits.index(max(logits)), [1 + math.pi / 8 * v for v in variances]
    gaps = {at: logit - logits[top] for at, logit in enumerate(logits) if at != top}
    odds = {c: math.exp(min(g / spreads[c] ** 0.5, g + variances[c] / 2)) for c, g in gaps.items()}
    others, own = sum(odds.values()), variances[top]
    gap, felt = (
        min(0, math.log(others)),
        sum(own * o / others / spreads[c] for c, o in odds.items()),
    )
    odds[top] = math.exp(gap - min(gap / (1 + math.pi / 8 * felt) ** 0.5, gap + own / 2))
    return [odds[c] / sum(odds.values()) for c in range(len(logits))]


def expected_probs(recipe, output, variance, temperature=1.0):
    output, variance = output / temperature, variance / temperature**2
    if recipe.task == "multilabel":
        return (output / (1 + math.pi / 8 * variance).sqrt()).sigmoid()
    return output.new_tensor(list(map(softmax_mean, output.tolist(), variance.tolist())))


def held_out(recipe, posterior):
    """The prediction and the labels that `calibrate` used. A regression leaves repeats out."""
    start = TRAINING.stop if recipe.task == "regression" else HELD_OUT.start
    x, y = recipe.data(slice(start, HELD_OUT.stop))
    return posterior.predict(x), y


def check_probabilities(recipe, posterior):
    """No temperature alone does better on the held-out labels, nor does more variance."""
    (p, y), found = held_out(recipe, posterior), posterior.temperature

    def mistakes(temperature):
        probs = expected_probs(recipe, p.output, 0 * p.variance, temperature)
        return (probs.minimum(1 - probs) if probs.shape == y.shape else 1 - probs.amax(1)).sum()

    def loss(temperature, factor):
        probs = expected_probs(recipe, p.output, factor * p.variance, temperature)
        return -metrics.lppd(probs.flatten() if probs.shape == y.shape else probs, y.flatten())

    # Labels cannot show that under half a mistake is to be expected among them.
    alone = [t for t in np.geomspace(0.2, 5, 15) if mistakes(t) >= 0.5]
    assert loss(found, 1) <= min(loss(t, 0) for t in alone) + 1e-4
    assert loss(found, 1) <= loss(found, 1.5) + 1e-3


def check_intervals(recipe, posterior):
    """Each output's width is its errors' conformal quantile, but for cross-validation."""
    p, y = held_out(recipe, posterior)
    ratios = (y - p.mean).abs() / (p.interval(0.9)[1] - p.mean)
    quantile = ratios.kthvalue(math.ceil(0.9 * (len(y) + 1)), 0).values
    assert ((quantile > 0.85) & (quantile < 1.03)).all(), quantile


def recalibrated(recorded, recipe, posterior, output):
    """What was `recorded` after `calibrate`, which has since gained widths and a temperature."""
    p = posterior.predict(recipe.data(NEW)[0])
    if recipe.task == "regression":
        (low, high), half = recorded["interval"], ndtri(0.95) * p.predictive_variance.sqrt()
        assert_close((high - low) / 2, half, 1e-7)
        held = held_out(recipe, posterior)[0]
        widths = (held.interval()[1] - held.mean)[0] / held.predictive_variance[0].sqrt()
        half = widths * (high - low) / 2 / ndtri(0.95)
        return recorded | {"interval": (low + high) / 2 + torch.stack((-half, half))}
    scale, found = posterior.prior_std / recorded["prior_std and noise_std"][0], dict(recorded)
    found |= {what: output + scale * (recorded[what] - output) for what in ("mean", "samples")}
    found |= {what: scale**2 * recorded[what] for what in ("variance", "covariance")}
    found["prior_std and noise_std"] = scale * recorded["prior_std and noise_std"]
    found["probs"] = expected_probs(recipe, output, found["variance"], posterior.temperature)
    summaries = {"softmax_variance": p.softmax_variance, "mutual_information": p.mutual_information}
    if isinstance(recipe.solver, SGD | Projection):  # the others' draws have tests of their own
        each, entropy = (found["samples"] / posterior.temperature).softmax(2), torch.special.entr
        information = (entropy(each.mean(0)) - entropy(each).mean(0)).sum(1)
        summaries = {"softmax_variance": each.var(0), "mutual_information": information}
    return found | summaries


def at_a_higher_prior(recorded, recipe, posterior, history):
    """What was `recorded` when `calibrate` lowered the prior until a sketch resolved the noise."""
    now, (p, y) = recipe.readings(posterior), held_out(recipe, posterior)
    scales = {"prior_std": posterior.prior_std, "noise_std": posterior.noise_std}
    exact = recipe.after(replace(recipe, solver=Exact(), settings=scales).fit(), history[:-1])
    assert (now["variance"].mean(1) > recipe.readings(exact)["variance"].mean(1)).all()
    assert 1 < p.predictive_variance.mean() / (y - p.mean).square().mean() < 1.1
    scale, mean = posterior.prior_std / recorded["prior_std and noise_std"][0], recorded["mean"]
    now |= {what: scale**2 * recorded[what] for what in ("variance", "covariance")}
    return now | {"mean": mean, "samples": mean + scale * (recorded["samples"] - mean)}


@pytest.mark.parametrize(("path", "history"), CASES)
def test_a_saved_form_predicts_as_recorded(path, history, tmp_path):
    recipe, again = RECIPES[path.stem], tmp_path / "again.safetensors"

    def saved_again(posterior):
        posterior.save(again)
        return recipe.load(again)

    direct = recipe.after(recipe.load(path), history)
    converted = recipe.after(saved_again(recipe.load(path)), history)
    with np.load(path.with_suffix(".npz")) as file:
        names = list(recipe.readings(direct))
        recorded = {what: torch.from_numpy(file[key(history, what)]) for what in names}
    output = recipe.model()(recipe.data(NEW)[0]).detach()
    if recipe.task == "classification":  # the changelog says how to get the earlier numbers
        assert_close(multiclass_probit_probs(output, recorded["variance"]), recorded["probs"], 1e-7)
        recorded["probs"] = expected_probs(recipe, output, recorded["variance"])
    if recipe.wide:  # format 2's release took these from the samples, unlike any narrower head's
        loaded = recipe.load(path)
        scales = {"prior_std": loaded.prior_std, "noise_std": loaded.noise_std}
        anew = recipe.readings(
            recipe.after(replace(recipe, then=(), settings=scales).fit(), history)
        )
        recorded |= {what: anew[what] for what in ("mutual_information", "softmax_variance")}
    if "calibrate" in history:
        check = check_intervals if recipe.task == "regression" else check_probabilities
        check(recipe, direct)
        if path.stem == "sketch-random-rows":
            recorded = at_a_higher_prior(recorded, recipe, direct, history)
        else:
            recorded = recalibrated(recorded, recipe, direct, output)
    if recipe.outputs > 32:  # but for the likeliest classes' variances, these were from the samples
        now = recipe.readings(direct)
        top = output.topk(8).indices
        assert_close(now["variance"].gather(1, top), recorded["variance"].gather(1, top), 1e-7)
        kept = "mean", "samples", "prior_std and noise_std"
        recorded = now | {what: recorded[what] for what in kept}
        recorded["probs"] = expected_probs(recipe, output, now["variance"], direct.temperature)
    for posterior in direct, saved_again(direct), converted:
        for what, value in recipe.readings(posterior).items():
            try:
                assert_close(value, recorded[what], 1e-7)
            except AssertionError as error:
                raise AssertionError(f"{what} is {value}, not {recorded[what]}") from error
