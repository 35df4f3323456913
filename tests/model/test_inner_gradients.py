"""Models whose forward pass calls `autograd.grad`."""

import pytest
import torch
from torch import nn

import fastlin
from fastlin._data import as_inputs
from fastlin._model import Readout
from fastlin._planner import Linearizer
from tests.helpers.end_to_end import BOTH, TINY_DATA, assert_works, dense
from tests.helpers.support import assert_close
from tests.helpers.zoo import Net, floats

pytestmark = TINY_DATA


def field(function, depth=1, **parts):
    torch.manual_seed(0)
    hidden = [layer for _ in range(depth) for layer in (nn.Linear(4, 4), nn.SiLU())]
    body = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.LayerNorm(4), *hidden)
    return Net(function, body=body, head=nn.Linear(4, 1), **parts).double()


def energy(m, x):
    return m.head(m.body(x))


def gradient(value, x, **settings):
    return torch.autograd.grad(value.sum(), x, **{"create_graph": True} | settings)[0]


def forces(m, x):
    x = x.detach().requires_grad_()
    return -gradient(energy(m, x), x)


def both(m, x):
    x = x.detach().requires_grad_()
    return (value := energy(m, x)), -gradient(value, x)


def curvature(m, x):
    x = x.detach().requires_grad_()
    return gradient(gradient(energy(m, x), x)[:, 0], x)


FORCES = {
    "detached": forces,
    "in place": lambda m, x: -gradient(energy(m, x.requires_grad_()), x),
    "left to the caller": lambda m, x: -gradient(energy(m, x), x),
    "only in training": lambda m, x: (
        -gradient(energy(m, x.requires_grad_()), x, create_graph=m.training)
    ),
    "torch.func.grad": lambda m, x: -torch.func.grad(lambda x: energy(m, x).sum())(x),
    "jacrev": lambda m, x: -torch.vmap(torch.func.jacrev(lambda x: energy(m, x)[0]))(x),
}


@BOTH
@pytest.mark.parametrize("form", FORCES)
def test_forces(form, params):
    model, x, y = field(FORCES[form]), floats(3)(7), floats(3)(7)
    assert_works(model, (x, y), [(x,)], y, params, reference=field(forces), batch_size=4)
    assert not x.requires_grad
    assert all(p.grad is None for p in model.parameters())


@BOTH
@pytest.mark.parametrize("function", [curvature, lambda m, x: torch.cat(both(m, x), 1)])
def test_other_derivatives(function, params):
    model, x = field(function), floats(3)(5)
    y = torch.randn_like(model(x))
    assert_works(model, (x, y), [(x,)], y, params)


def test_a_pass_that_saves_more_than_discovery_keeps():
    model, x, y = field(forces, depth=14), floats(3)(5), floats(3)(5)
    assert fastlin.linearize(model, x, "last_layer").shape == (15, 5)
    posterior = fastlin.fit(model, (x, y), "regression")
    assert "head.weight" in posterior._predictor.bound.binding.parameters


class Scriptable(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.body, self.head = model.body, model.head

    def forward(self, x):
        value = self.head(self.body(x.requires_grad_(True))).sum()
        slope = torch.autograd.grad([value], [x], create_graph=True)[0]
        assert slope is not None
        return -slope


@pytest.mark.filterwarnings("ignore:.*jit.script.* is deprecated")
@pytest.mark.parametrize("depth", [1, 14])
def test_a_scripted_force_field(depth):
    model, x = field(forces, depth), floats(3)(5)
    _, J = dense(model, [(x,)], "head")
    got = fastlin.linearize(torch.jit.script(Scriptable(model)), x, "last_layer")
    assert_close(got.vjp(torch.eye(15).view(15, 5, 3)), J, 1e-9)


def test_a_layer_after_the_gradient_is_the_last():
    model = field(lambda m, x: m.after(forces(m, x)), after=nn.Linear(3, 2))
    x, y = floats(3)(5), floats(2)(5)
    assert_works(model, (x, y), [(x,)], y, "last_layer", "after")


@BOTH
def test_attention_in_the_energy(params):
    def forward(m, x):
        h = m.body(x.requires_grad_())[:, None]
        return gradient(m.head(nn.functional.scaled_dot_product_attention(h, h, h)), x)

    model, x = field(forward), floats(2, 3)(3)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        _, J = dense(model, [(x.clone(),)], "head" * (params != "all"))
    assert_close(fastlin.linearize(model, x, params).gram(), J @ J.T, 1e-9)


@pytest.mark.parametrize("output", [0, 1])
def test_energy_and_forces_have_one_head(output):
    model, x = field(both), floats(3)(5)
    linearizer = Linearizer(model, "last_layer", readout=Readout(output))
    got = linearizer.at(as_inputs(x), lambda jacobian: jacobian.dense(""), 1, 1)
    assert linearizer.columns.names == ["head.weight", "head.bias"]
    assert_close(got, dense(field(lambda m, x: both(m, x)[output]), [(x,)], "head")[1], 1e-10)
