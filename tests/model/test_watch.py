"""`predict` refuses a model that has changed, without reading all its weights every time."""

import copy
import gc
import sys
import weakref

import pytest
import torch
from torch import nn

import fastlin
from fastlin import FastlinError
from fastlin._model import Watch
from tests.helpers.support import choices


@pytest.fixture
def digests(monkeypatch):
    """Gains an entry each time that a whole model is read."""
    module, calls = sys.modules["fastlin._model.fingerprint"], []
    own = module.state_of
    monkeypatch.setattr(module, "state_of", lambda model: (calls.append(1), own(model))[1])
    return calls


def served(**settings):
    torch.manual_seed(0)
    layers = nn.Embedding(500, 64), nn.BatchNorm1d(64), nn.Linear(64, 64), nn.Tanh()
    model, ids = nn.Sequential(*layers, nn.Linear(64, 3)).eval(), torch.arange(3, 7)
    posterior = fastlin.fit(model, torch.arange(20), "classification", **settings)
    return model, posterior, ids, posterior.predict(ids).variance


def stepped(**kind):
    """Moves one row of the table, between its probes."""

    def step(model):
        model(torch.tensor([3])).sum().backward()
        torch.optim.Adam(model[0].parameters(), **kind).step()

    return step


def one_entry(model):
    state = copy.deepcopy(model.state_dict())
    state["2.weight"][0, 1] += 1
    return state


def through_data(model):
    for _ in range(2):  # the second may be allocated where the weight first was
        model[2].weight.data = one_entry(model)["2.weight"]


def replaced_layer(model):
    model[2] = copy.deepcopy(model[2])
    model[2].weight.data[0, 1] += 1


CHANGES = {
    "step": stepped(foreach=False),
    "foreach step": stepped(foreach=True),
    "fused step": stepped(fused=True),
    "load_state_dict": lambda m: m.load_state_dict(one_entry(m)),
    "assign": lambda m: m.load_state_dict(one_entry(m), assign=True),
    "parameter": lambda m: setattr(m[2], "weight", nn.Parameter(one_entry(m)["2.weight"])),
    "layer": replaced_layer,
    "data": through_data,
    "transposed data": lambda m: setattr(m[2].weight, "data", m[2].weight.data.T),
    "in place": lambda m: m[2].weight.detach()[0, 1].add_(1),
    "all through data": lambda m: m[0].weight.data.mul_(1.001),
    "small through data": lambda m: m[4].weight.data[1, 7].add_(1e-6),
    "statistics": lambda m: m.train()(torch.arange(9)),
    "buffer": lambda m: setattr(m[1], "running_var", 2 * m[1].running_var),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_refused_until_it_is_undone(name):
    model, posterior, ids, before = served()
    kept = copy.deepcopy(model.state_dict())
    CHANGES[name](model)
    for _ in range(2):
        with pytest.raises(FastlinError, match="not the ones"):
            posterior.predict(ids)
    model.load_state_dict(kept, assign=name == "transposed data")
    assert torch.equal(posterior.predict(ids).variance, before)


@pytest.mark.parametrize("settings", [{}, {"dtype": torch.float64}, {"params": "2"}])
def test_the_weights_are_read_only_after_a_sign_of_change(settings, digests):
    model, posterior, ids, before = served(**settings)
    other = nn.Linear(2, 2)
    other(torch.ones(2)).sum().backward()
    digests.clear()
    torch.optim.SGD(other.parameters()).step()
    model.train().requires_grad_(False)
    assert torch.equal(posterior.predict(ids).variance, before) and not digests
    model.load_state_dict(model.state_dict())
    for _ in range(2):
        assert torch.equal(posterior.predict(ids).variance, before) and len(digests) == 1


def test_a_copy_of_a_posterior_watches_its_own_model():
    _, posterior, ids, before = served()
    other = copy.deepcopy(posterior)
    assert torch.equal(other.predict(ids).variance, before)
    CHANGES["fused step"](other._predictor.bound.model)
    with pytest.raises(FastlinError, match="not the ones"):
        other.predict(ids)
    assert torch.equal(posterior.predict(ids).variance, before)


def test_state_without_a_version_counter_is_read_in_full():
    class Stateful(nn.Linear):
        gain = 1.0

        def get_extra_state(self):
            return self.gain

    model, x = Stateful(3, 2), torch.randn(9, 3)
    posterior = fastlin.fit(model, x, "classification")
    posterior.predict(x)
    assert choices(posterior)["weights_reread"]
    model.gain = 2.0
    with pytest.raises(FastlinError, match="not the ones"):
        posterior.predict(x)


@pytest.mark.parametrize("rows", [64, 256, 768])
@pytest.mark.parametrize("axis", [0, 1])
def test_any_eighth_of_a_matrix_has_a_probe(rows, axis):
    model, watch = nn.Linear(256, rows), Watch()
    for part in model.weight.data.chunk(8, axis):
        watch.remember(model)
        part += 1
        assert not watch.unchanged(model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex128, torch.bool])
@pytest.mark.parametrize("length", [0, 5, 4000])
def test_probes_read_a_view_of_any_dtype_and_nothing_around_it(dtype, length):
    model, watch, whole = nn.Module(), Watch(), torch.zeros(length + 2, dtype=dtype)
    model.register_buffer("part", whole[1:-1])
    watch.remember(model)
    whole.data[[0, -1]] = 1
    assert watch.unchanged(model)
    whole.data.fill_(1)
    assert watch.unchanged(model) == (length == 0)


def test_a_compiled_fused_step_is_noticed_each_time():
    model, posterior, ids, _ = served()
    before, optimiser = model[0].weight.clone(), torch.optim.Adam(model[0].parameters(), fused=True)
    model(ids[:1]).sum().backward()
    step = torch.compile(lambda: optimiser.step(), backend="aot_eager")
    for _ in range(3):
        step()
        with pytest.raises(FastlinError, match="not the ones"):
            posterior.predict(ids)
        model[0].weight.data.copy_(before)
        posterior.predict(ids)


def test_a_parametrised_layer_is_not_kept_alive_through_its_class():
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(3, 4)), nn.Linear(4, 2))
    fastlin.fit(model, torch.randn(8, 3), "classification").predict(torch.randn(2, 3))
    layer = weakref.ref(model[0])
    del model
    gc.collect()
    assert layer() is None


@pytest.mark.parametrize("fused", [False, True])
def test_a_linearization_notices_changes_that_leave_the_version_counters_alone(fused):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 2)), torch.randn(3, 40)
    model(x).sum().backward()
    (J := fastlin.linearize(model, x)).gram()
    if fused:
        torch.optim.Adam(model.parameters(), fused=True).step()
    else:
        model[0].weight.data.mul_(2)
    with pytest.raises(fastlin.FastlinError, match="changed since linearize"):
        J.gram()
