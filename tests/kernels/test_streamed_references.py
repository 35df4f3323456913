"""The streamed sweep's references, against dense float64 Jacobians from autograd."""

import inspect
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fastlin import _kernels as kernels

T, EPS = 3, 1e-3
SUBSETS = [subset for subset in itertools.product([True, False], repeat=3) if any(subset)]


@pytest.fixture
def draw():
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float64) + 0.25


def call(name, *arguments):
    """The reference itself, whatever back ends there are. It must leave its inputs alone."""
    before = [(a, a.clone()) for a in arguments if torch.is_tensor(a)]
    result = inspect.unwrap(getattr(kernels, name))(*arguments)
    assert all(torch.equal(*pair) for pair in before)
    return result


def push(jacobian, tangents):
    axes = tangents.ndim - 1
    return torch.stack([torch.tensordot(jacobian, t, axes) for t in tangents])


def pull(jacobian, cotangents):
    return torch.tensordot(cotangents, jacobian, cotangents.ndim - 1)


def same(got, expected):
    assert_close(got, expected, rtol=1e-11, atol=1e-11)


def check_norm(family, function, inputs, primals, draw):
    jacobians = torch.autograd.functional.jacobian(function, inputs)
    tangents, g = [draw(T, *x.shape) for x in inputs], draw(T, *inputs[0].shape)
    for subset in SUBSETS:
        present = [t if keep else None for t, keep in zip(tangents, subset, strict=True)]
        parts = [push(j, t) for j, t in zip(jacobians, present, strict=True) if t is not None]
        same(call(f"{family}_jvp", *present, *primals), sum(parts))
        expected = [pull(j, g) if keep else None for j, keep in zip(jacobians, subset, strict=True)]
        same(call(f"{family}_vjp", g, *primals, subset), expected)


@pytest.mark.parametrize("weighted", [True, False])
@pytest.mark.parametrize("centred", [True, False])
def test_layer_and_rms_norm(draw, centred, weighted):
    x, bias = draw(4, 7), draw(7)
    weight = draw(7) if weighted else torch.ones_like(bias)

    def norm(x, weight, bias):
        if centred:
            return F.layer_norm(x, (7,), weight, bias, EPS)
        return F.rms_norm(x, (7,), weight, EPS) + bias

    shifted = x - x.mean(1, keepdim=True) if centred else x
    rstd = (shifted.square().mean(1) + EPS).rsqrt()
    primals = shifted * rstd[:, None], rstd, weight if weighted else None, centred
    check_norm("layer_norm", norm, (x, weight, bias), primals, draw)


@pytest.mark.parametrize("positions", [1, 5])
@pytest.mark.parametrize("weighted", [True, False])
@pytest.mark.parametrize("coupled", [True, False])
def test_batch_norm(draw, coupled, weighted, positions):
    x, bias = draw(4, 2, positions), draw(2)
    weight = draw(2) if weighted else torch.ones_like(bias)
    running = (None, None) if coupled else (draw(2), draw(2).exp())
    mean, variance = (x.mean((0, 2)), x.var((0, 2), correction=0)) if coupled else running

    def norm(x, weight, bias):
        return F.batch_norm(x, *running, weight, bias, training=coupled, eps=EPS)

    rstd = (variance + EPS).rsqrt()
    primals = (x - mean[:, None]) * rstd[:, None], rstd, weight if weighted else None, coupled
    check_norm("batch_norm", norm, (x, weight, bias), primals, draw)


def test_activation(draw):
    x, t = draw(2, 5), draw(T, 2, 5)
    jacobian = torch.autograd.functional.jacobian(torch.tanh, x)
    got = call("activation_product", t, 1 - x.tanh().square())
    same(got, push(jacobian, t))
    same(got, pull(jacobian, t))


@pytest.mark.parametrize("shape", [(5,), (2, 4, 5)])
@pytest.mark.parametrize("log", [True, False])
def test_softmax(draw, log, shape):
    x, t = draw(*shape), draw(T, *shape)
    function = torch.log_softmax if log else torch.softmax
    jacobian = torch.autograd.functional.jacobian(lambda x: function(x, -1), x)
    same(call("softmax_product", t, x.softmax(-1), log, False), push(jacobian, t))
    same(call("softmax_product", t, x.softmax(-1), log, True), pull(jacobian, t))


@pytest.mark.parametrize("window", [(2, 2, 0), (3, 1, 1)], ids=["disjoint", "overlapping"])
def test_max_pool(draw, window):
    x, t = draw(2, 2, 5, 4), draw(T, 2, 2, 5, 4)
    y, winners = F.max_pool2d(x, *window, return_indices=True)
    g, winners = draw(T, *y.shape), winners.flatten(2)
    jacobian = torch.autograd.functional.jacobian(lambda x: F.max_pool2d(x, *window), x)
    same(call("max_pool_jvp", t.flatten(3), winners), push(jacobian, t).flatten(3))
    same(call("max_pool_vjp", g.flatten(3), winners, 20), pull(jacobian, g).flatten(3))


@pytest.mark.parametrize("divisor", [None, 5])
@pytest.mark.parametrize("count_padding", [True, False])
@pytest.mark.parametrize("ceil_mode", [True, False])
def test_avg_pool(draw, ceil_mode, count_padding, divisor):
    window = kernels.Window((3, 2), (2, 2), (1, 0), ceil_mode, count_padding, divisor)
    x, t = draw(2, 2, 6, 5), draw(T, 2, 2, 6, 5)
    g = draw(T, *F.avg_pool2d(x, *window).shape)
    jacobian = torch.autograd.functional.jacobian(lambda x: F.avg_pool2d(x, *window), x)
    same(call("avg_pool_jvp", t.flatten(0, 1), window), push(jacobian, t).flatten(0, 1))
    same(call("avg_pool_vjp", g.flatten(0, 1), window, (6, 5)), pull(jacobian, g).flatten(0, 1))


@pytest.mark.parametrize("padding", [-1, 0, 2])
def test_embedding(draw, padding):
    ids, state, g = torch.tensor([2, 0, 3, 2, 2, 0]), draw(T, 25), draw(T, 6, 4)
    tables = state[:, 3:23].view(T, 5, 4)
    jacobian = torch.autograd.functional.jacobian(
        lambda table: F.embedding(ids, table, None if padding < 0 else padding), draw(5, 4)
    )
    same(call("embedding_jvp", tables, ids, padding), push(jacobian, tables))

    expected = state.clone()
    expected[:, 3:23] += pull(jacobian, g).flatten(1)
    inspect.unwrap(kernels.embedding_accumulate)(tables, g, ids, padding)
    same(state, expected)
