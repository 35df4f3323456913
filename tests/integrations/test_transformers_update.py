"""Adding padded text to a language model's posterior."""

import pytest

import fastlin
from fastlin._forms import spectral
from fastlin._solvers import accumulator
from fastlin.integrations.transformers import score
from tests.helpers.support import assert_close, distribution_of
from tests.integrations.test_transformers import SCALES, build, text, with_lora


@pytest.mark.parametrize("params", ["last_layer", "trainable"])
@pytest.mark.parametrize("solver", [fastlin.Exact(), fastlin.Sketch()], ids=["Exact", "Sketch"])
def test_scores_match_a_refit_s(params, solver, monkeypatch):
    monkeypatch.setattr(spectral, "MOST_HELD", 0)
    monkeypatch.setattr(accumulator, "_PENDING", 1)
    model = with_lora(build("llama")) if params == "trainable" else build("gpt2")
    batches = [text([4, 3], labels=True), text([2, 3], "left", 1, labels=True)]
    settings = {"params": params, "solver": solver, **SCALES}
    updated = fastlin.fit(model, batches[:1], "classification", **settings).update(batches[1:])
    refitted = fastlin.fit(model, batches, "classification", **settings)
    assert distribution_of(updated).spectrum.pending is not None
    assert distribution_of(updated).spectrum.height == distribution_of(refitted).spectrum.height
    got, expected = (score(each, **text([5, 3], seed=2)) for each in (updated, refitted))
    for name in "variance", "mutual_information":
        found, wanted = (getattr(scores, name)[expected.mask] for scores in (got, expected))
        assert_close(found, wanted, 1e-8)
