"""The model's own products may go to oneDNN, which changes nothing but their rounding."""

import importlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fastlin
from fastlin import _kernels
from fastlin._model import products
from fastlin._tape import nodes
from tests.support import assert_close, assert_matches_dense
from tests.zoo import ZOO, build

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
matmul_module = importlib.import_module("fastlin._kernels.matmul")


@pytest.fixture
def swapped(monkeypatch):
    """Every float32 product counts as large. Yields the spy on oneDNN's entry point."""

    def takes(like, *sizes):
        return like.dtype == torch.float32 and min(sizes) > 0

    monkeypatch.setattr(matmul_module, "takes_onednn", takes)
    monkeypatch.setattr(_kernels, "takes_onednn", takes)
    linear = torch.ops.mkldnn._linear_pointwise
    with mock.patch.object(torch.ops.mkldnn, "_linear_pointwise", wraps=linear) as spy:
        yield spy


@pytest.mark.parametrize("name", ZOO)
def test_every_model_matches_dense(swapped, name):
    model, inputs = build(name)
    assert_matches_dense(model.float(), inputs(4), tolerance=5e-5)


CALLS = {
    "linear": (lambda x, w, b: F.linear(x, w.T, b), 1),
    "linear on tokens": (lambda x, w, b: F.linear(x.view(2, 3, 5), w.T.contiguous(), b).relu_(), 1),
    "operator": (lambda x, w, b: x @ w, 1),
    "strided": (lambda x, w, b: torch.addmm(b[::2], x[:, 1:], w[1:, ::2]), 1),
    "expanded": (lambda x, w, b: torch.addmm(b[:1].expand(7), x, w[:1].expand(5, 7)), 1),
    "scaled": (lambda x, w, b: torch.addmm(b, x, w, beta=2, alpha=3), 0),
    "matrix added": (lambda x, w, b: torch.addmm(b * x[:, :1], x, w), 0),
    "sparse": (lambda x, w, b: torch.mm(x.detach().to_sparse(), w), 0),
    "float64": (lambda x, w, b: x.double() @ w.double(), 0),
}


@pytest.mark.parametrize("name", CALLS)
def test_values_and_graph_are_the_plain_call_s(swapped, name):
    call, swaps = CALLS[name]
    torch.manual_seed(0)
    operands = [torch.randn(*shape, requires_grad=True) for shape in ((6, 5), (5, 7), (7,))]
    plain = call(*operands)
    with products.FastProducts():
        fast = call(*operands)
    assert swapped.call_count == swaps
    assert_close(fast, plain, 1e-6)
    first, second = (list(map(nodes.name, nodes.ancestry(t.grad_fn))) for t in (fast, plain))
    assert first == second and fast.stride() == plain.stride()


def test_shapes_that_do_not_fit_get_torch_s_error(swapped):
    with pytest.raises(fastlin.FastlinError, match="cannot be multiplied"):
        fastlin.linearize(nn.Linear(5, 7), torch.randn(6, 10))


def test_only_large_products_are_worth_it(monkeypatch):
    def worth(model, examples):
        return products.worth_swapping(products.largest_matrix(model), examples)

    monkeypatch.setattr(matmul_module, "_onednn_wins", lambda: True)
    assert worth(nn.Linear(512, 512), 1) and worth(nn.Linear(150, 200), 2000)
    for model in nn.Linear(150, 200), nn.Embedding(512, 512), nn.Linear(512, 512).double():
        assert not worth(model, 200)
    monkeypatch.setattr(matmul_module, "_onednn_wins", lambda: False)
    assert not worth(nn.Linear(512, 512), 200)


def test_a_fit_uses_it(swapped):
    model, x = nn.Linear(5, 7), torch.randn(6, 5)
    fastlin.linearize(model, x, "bias")
    assert any(call.args[2] is not None for call in swapped.call_args_list)


def test_another_mode_sees_the_usual_operations(swapped):
    with products.FastProducts(), FlopCounterMode(display=False) as counter:
        F.linear(torch.ones(6, 5), torch.ones(7, 5))
    assert counter.get_total_flops() == 2 * 6 * 5 * 7 and not swapped.called
