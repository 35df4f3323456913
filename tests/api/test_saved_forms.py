"""A file of every form, against what the release that wrote it predicted from it."""

import numpy as np
import pytest
import torch

from tests.helpers.support import assert_close
from tests.saved import FOLDER
from tests.saved.forms import RECIPES, key

FILES = sorted(FOLDER.glob("format-*/*.safetensors"))
CASES = [
    pytest.param(path, history, id="-".join([path.parent.name, path.stem, *history]))
    for path in FILES
    for history in RECIPES[path.stem].histories()
]


def test_every_recipe_is_recorded():
    assert {path.stem for path in FILES} == RECIPES.keys()


@pytest.mark.parametrize(("path", "history"), CASES)
def test_a_saved_form_predicts_as_recorded(path, history, tmp_path):
    recipe, again = RECIPES[path.stem], tmp_path / "again.safetensors"

    def saved_again(posterior):
        posterior.save(again)
        return recipe.load(again)

    direct = recipe.after(recipe.load(path), history)
    converted = recipe.after(saved_again(recipe.load(path)), history)
    with np.load(path.with_suffix(".npz")) as recorded:
        for posterior in direct, saved_again(direct), converted:
            for what, value in recipe.readings(posterior).items():
                expected = torch.from_numpy(recorded[key(history, what)])
                if recipe.wide and what in ("mutual_information", "softmax_variance"):
                    # Format 2's release took these from the samples, unlike any narrower head's.
                    expected = recipe.readings(recipe.after(recipe.fit(), history))[what]
                try:
                    assert_close(value, expected, 1e-7)
                except AssertionError as error:
                    raise AssertionError(f"{what} is {value}, not {expected}") from error
