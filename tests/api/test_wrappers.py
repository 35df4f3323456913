"""Wrappers that rename a model's parameters do not make it another model."""

import pytest
import torch
from torch import nn

import fastlin
from fastlin._solvers import checkpoint
from tests.helpers.oracle import ANY_PROGRESS
from tests.helpers.support import assert_close

pytestmark = ANY_PROGRESS
WRAPPERS = {
    "compiled": torch.compile,
    "parts compiled": lambda model: nn.Sequential(*map(torch.compile, model)),
    "parallel": nn.DataParallel,
    "both": lambda model: torch.compile(nn.DataParallel(model)),
}


@pytest.fixture(params=WRAPPERS)
def models(request):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
    wrapped = WRAPPERS[request.param](plain)
    return plain.cpu(), wrapped, torch.randn(24, 4)


@pytest.mark.parametrize("params", ["last_layer", "all"])
def test_a_file_loads_with_or_without_the_wrapper(models, params, tmp_path):
    *pair, x = models
    for fitted, loaded in (pair, pair[::-1]):
        posterior = fastlin.fit(fitted, x, "classification", params=params)
        posterior.save(tmp_path / "p")
        other, expected = fastlin.load(tmp_path / "p", loaded), posterior.predict(x).variance
        assert_close(other.predict(x).variance, expected, 1e-6)
        assert_close(other.module()(x).variance, expected, 1e-3)
        expected = posterior.update(2 * x).predict(x).variance
        assert_close(other.update(2 * x).predict(x).variance, expected, 1e-5)


@pytest.mark.parametrize("params", ["2", "2.weight", "0.b*", "*.bias"])
def test_names_match_with_or_without_the_wrapper(models, params):
    plain, wrapped, x = models
    expected = fastlin.linearize(plain, x, params).gram()
    assert_close(fastlin.linearize(wrapped, x, params).gram(), expected, 1e-6)
    name = next(wrapped.named_parameters())[0]
    assert fastlin.linearize(plain, x, name).shape[1] == 24


def test_a_checkpoint_resumes_without_the_wrapper(models, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "INTERVAL", 0)
    plain, wrapped, x = models
    settings = {"params": "all", "solver": fastlin.SGD(0.01, epochs=2), "batch_size": 8}
    first, resumed = (
        fastlin.fit(model, x, "classification", checkpoint=tmp_path / "c", **settings)
        for model in (wrapped, plain)
    )
    assert len(resumed.report.step_seconds) < first.report.steps
    assert_close(resumed.predict(x).samples, first.predict(x).samples, 1e-5)


def test_a_layer_that_is_called_module_keeps_its_name():
    model = nn.Sequential(nn.Linear(4, 3))
    model.add_module("module", nn.Sequential(nn.Linear(3, 2)))
    x = torch.randn(5, 4)
    assert [fastlin.linearize(model, x, name).shape[1] for name in ("0", "module")] == [15, 8]
