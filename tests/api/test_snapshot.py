"""A module depends on nothing in the user's model, and nothing outside can put it in training."""

import pytest
import torch
from torch import nn

import fastlin
from tests.helpers.support import assert_close


class Hooked(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.body, self.head, self.seen = nn.Linear(4, 8), nn.Linear(8, 3), {}
        hooks = {
            "closure": lambda *call: self.seen.update(h=call[2]),
            "default": lambda module, x, h, seen=self.seen: seen.update(h=h),
            "global": lambda *call: GLOBAL.seen.update(h=call[2]),
        }
        self.body.register_forward_hook(hooks[how])
        self.embed = lambda x: self.body(x)

    def forward(self, x):
        self.embed(x)
        return self.head(self.seen["h"].tanh())


GLOBAL = None


@pytest.mark.parametrize("how", ["closure", "default", "global"])
def test_functions_that_refer_to_the_model_follow_its_copy(how, monkeypatch):
    torch.manual_seed(0)
    model, x, new = Hooked(how), torch.randn(40, 4), torch.randn(5, 4)
    monkeypatch.setitem(globals(), "GLOBAL", model)
    posterior = fastlin.fit(model, x, "classification")
    expected = posterior.predict(new).variance.double()
    posterior.predict(x)
    module, wide = posterior.module(), fastlin.fit(model, x, "classification", dtype=torch.float64)
    assert_close(wide.predict(new).variance, expected, 1e-3)
    nn.init.zeros_(model.body.weight)
    assert_close(module(new).variance, expected, 1e-4)


def test_dropout_stays_off():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 3), nn.Tanh())
    module = fastlin.fit(model, x := torch.randn(40, 4), "classification").module()
    expected = module(x).variance
    assert module.apply(lambda part: part.train())(x).variance.equal(expected)


def test_torch_func_is_refused_by_predict():
    posterior = fastlin.fit(nn.Linear(4, 3), x := torch.randn(9, 4), "classification")
    with pytest.raises(fastlin.FastlinError, match="cannot transform"):
        torch.func.grad(lambda x: posterior.predict(x).variance.sum())(x)
