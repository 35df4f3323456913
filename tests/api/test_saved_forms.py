"""A file of every form, against what the release that wrote it predicted from it."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fastlin._likelihood import Link
from tests.helpers.support import assert_close
from tests.saved import FOLDER
from tests.saved.forms import NEW, RECIPES, key

FILES = sorted(FOLDER.glob("format-*/*.safetensors"))
CASES = [
    pytest.param(path, history, id="-".join([path.parent.name, path.stem, *history]))
    for path in FILES
    for history in RECIPES[path.stem].histories()
]


def test_every_recipe_is_recorded():
    assert {path.stem for path in FILES} == RECIPES.keys()


def comparable(readings, recipe, history, output):
    """`readings`, less what `calibrate` has gained since: a temperature and conformal widths."""
    if "calibrate" in history and recipe.task == "regression":
        readings["interval"] = readings["interval"].mean(0)
    elif "calibrate" in history:
        scale = readings["prior_std and noise_std"][0]
        return {
            "mean": output + (readings["mean"] - output) / scale,
            "samples": (readings["samples"] - output) / scale,
            "prior_std and noise_std": readings["prior_std and noise_std"] / scale,
        } | {what: readings[what] / scale**2 for what in ("variance", "covariance")}
    return readings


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
    if recipe.task == "classification":  # its formula has changed since
        recorded["probs"] = Link(-1).mean_probabilities(output, recorded["variance"], None)
    if recipe.wide:  # format 2's release took these from the samples, unlike any narrower head's
        loaded = recipe.load(path)
        scales = {"prior_std": loaded.prior_std, "noise_std": loaded.noise_std}
        anew = recipe.readings(
            recipe.after(replace(recipe, then=(), settings=scales).fit(), history)
        )
        recorded |= {what: anew[what] for what in ("mutual_information", "softmax_variance")}
    recorded = comparable(recorded, recipe, history, output)
    if recipe.outputs > 32:  # but for the likeliest classes' variances, these were from the samples
        now = comparable(recipe.readings(direct), recipe, history, output)
        top = output.topk(8).indices
        assert_close(now["variance"].gather(1, top), recorded["variance"].gather(1, top), 1e-7)
        kept = "mean", "samples", "prior_std and noise_std"
        recorded = now | {what: recorded[what] for what in kept}
    for posterior in direct, saved_again(direct), converted:
        for what, value in comparable(recipe.readings(posterior), recipe, history, output).items():
            try:
                assert_close(value, recorded[what], 1e-7)
            except AssertionError as error:
                raise AssertionError(f"{what} is {value}, not {recorded[what]}") from error
