"""Reentrant checkpoints and ODEs' adjoints give what the plain computation does."""

import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction, checkpoint, checkpoint_sequential
from torchdiffeq import odeint, odeint_adjoint

import fastlin
from tests.helpers.gaussian_process import posterior_at
from tests.helpers.support import assert_close, choices, dense_jacobian
from tests.helpers.zoo import Net

TIMES = torch.tensor([0.0, 0.5, 1.0], dtype=torch.float64)
FIXED = {"method": "rk4", "options": {"step_size": 0.25}}


def solved(solve, **settings):
    def run(m, h):
        weights = {"adjoint_params": m.block.parameters()} if solve is odeint_adjoint else {}
        return solve(lambda _, y: m.block(y), h, TIMES, **settings, **weights)[-1]

    return run


def pair(solve):
    def run(m, h):
        weights = {"adjoint_params": m.block.parameters()} if solve is odeint_adjoint else {}
        drift = lambda _, y: (y[1], m.block(y[0]))  # noqa: E731
        return solve(drift, (h, h.flip(1)), TIMES.flip(0), **FIXED, **weights)[0][-1]

    return run


def plainly(m, h):
    return m.block(h)


STEPS = {
    "checkpoint": (lambda m, h: checkpoint(m.block, h, use_reentrant=True), plainly),
    "segments": (lambda m, h: checkpoint_sequential(m.block, 2, h, use_reentrant=True), plainly),
    "nested": (
        lambda m, h: checkpoint(
            lambda h: checkpoint(m.block, h, use_reentrant=True), h, use_reentrant=False
        ),
        plainly,
    ),
    "adjoint": (solved(odeint_adjoint, **FIXED), solved(odeint, **FIXED)),
    "adaptive": (solved(odeint_adjoint, rtol=1e-6, atol=1e-8), solved(odeint, **FIXED)),
    "two states, backward in time": (pair(odeint_adjoint), pair(odeint)),
}


def network(step):
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    parts = {"stem": nn.Linear(3, 4), "block": block, "head": nn.Linear(4, 2)}
    return Net(lambda m, x: m.head(step(m, m.stem(x))), **parts).double()


@pytest.mark.parametrize("params", ["all", "block"])
@pytest.mark.parametrize("name", STEPS)
def test_the_posterior_is_that_of_the_plain_computation(name, params):
    model, twin = map(network, STEPS[name])
    x, y, new = (torch.randn(n, width).double() for n, width in ((12, 3), (12, 2), (3, 3)))
    posterior = fastlin.fit(model, (x, y), "regression", params=params, prior_std=1, noise_std=0.3)
    names = None if params == "all" else ["block.0.weight", "block.0.bias"]
    mean, covariance = posterior_at(twin, [(x, y)], new, 1, 0.3, names)
    prediction, tolerance = posterior.predict(new), 1e-3 if name == "adaptive" else 1e-8
    assert_close(prediction.mean.flatten(), mean, tolerance)
    assert_close(prediction.variance.flatten(), covariance.diag(), tolerance)


@pytest.mark.parametrize("name", ["checkpoint", "adjoint"])
def test_every_interface_agrees_with_the_plain_computation(name, tmp_path):
    def results(model):
        torch.manual_seed(1)
        x, y = torch.randn(90, 3).double(), torch.randn(90, 2).double()
        posterior = fastlin.fit(model, (x[:30], y[:30]), "regression").update((x[30:40], y[30:40]))
        posterior.calibrate((x[40:], y[40:])).save(tmp_path / "file")
        new = x[:3].clone().requires_grad_()
        variance = fastlin.load(tmp_path / "file", model).predict(new).variance
        guard = fastlin.guard(model, x[:40], x[40:], params="all")
        slopes, served = torch.autograd.grad(variance.sum(), new)[0], posterior.module()(x[:3])
        return variance, slopes, served.variance, guard.check(2 * x[:3]).novelty

    for got, expected in zip(*(results(network(step)) for step in STEPS[name]), strict=True):
        assert_close(got, expected, 1e-8)


def test_other_threads_and_later_training_keep_their_checkpoints():
    steps = []

    def train():
        h = torch.ones(2, requires_grad=True)
        steps.append(type(checkpoint(torch.sin, h, use_reentrant=True).grad_fn).__name__)

    def step(m, h):
        (thread := threading.Thread(target=train)).start()
        thread.join()
        return checkpoint(m.block, h, use_reentrant=True)

    fastlin.linearize(network(step), torch.randn(2, 3).double())
    train()
    assert len(steps) > 1 and set(steps) == {"CheckpointFunctionBackward"}
    assert "apply" not in vars(CheckpointFunction)


class Rerun(torch.autograd.Function):
    """A library's own checkpoint, which takes the layer's parameters as arguments."""

    @staticmethod
    def forward(ctx, layer, h, *parameters):
        ctx.layer = layer
        ctx.save_for_backward(h, *parameters)
        return layer(h)

    @staticmethod
    def backward(ctx, g):
        h, *parameters = ctx.saved_tensors
        with torch.enable_grad():
            h = h.detach().requires_grad_()
            return None, *torch.autograd.grad(ctx.layer(h), [h, *parameters], g, create_graph=True)


def test_layers_that_a_custom_function_differentiates_get_no_warning():
    model = network(lambda m, h: Rerun.apply(m.block, h, *m.block.parameters()))
    J = fastlin.linearize(model, x := torch.randn(3, 3).double())
    rows = dense_jacobian(network(plainly), x)[1]
    assert_close(J.gram(), rows @ rows.T, 1e-10)
    assert not choices(J).get("unreached_params")
