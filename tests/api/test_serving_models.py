"""Unusual models have modules that agree with `predict`, by plain operations or through it."""

import threading
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune

import fastlin
from fastlin import FastlinError
from tests.helpers.heads import assert_as_predicted, mlp
from tests.helpers.support import choices
from tests.helpers.zoo import Net

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def with_head(change):
    model = mlp()
    change(model[2])
    return model


def in_inference_mode():
    with torch.inference_mode():
        return mlp()


def forces(m, x):
    with torch.enable_grad():
        x = x.requires_grad_()
        return torch.autograd.grad(m.net(x).sum(), x, create_graph=m.training)[0]


def attention():
    layer = nn.TransformerEncoderLayer(2, 2, 4, batch_first=True)
    return Net(
        lambda m, x: m.head(m.layer(x.view(-1, 2, 2))[:, 0]), layer=layer, head=nn.Linear(2, 3)
    )


#: Each model, and whether its module is plain tensor operations.
MODELS = {
    "pruned": (lambda: with_head(lambda head: prune.l1_unstructured(head, "weight", 0.3)), True),
    "weight norm": (lambda: with_head(parametrizations.weight_norm), False),
    "hooked": (lambda: with_head(lambda h: h.register_forward_hook(lambda *a: 2 * a[2])), True),
    "scripted": (lambda: torch.jit.script(mlp()), False),
    "scripted body": (lambda: nn.Sequential(torch.jit.script(mlp(5)), nn.Linear(5, 3)), True),
    "quantised body": (
        lambda: nn.Sequential(quantization.quantize_dynamic(mlp(5)), nn.Linear(5, 3)),
        True,
    ),
    "compiled": (lambda: torch.compile(mlp(), backend="eager"), True),
    "inference mode": (in_inference_mode, True),
    "attention": (attention, True),
    "forces": (lambda: Net(forces, net=mlp(1)), False),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_agrees_with_predict(name):
    torch.manual_seed(0)
    make, plain = MODELS[name]
    posterior = fastlin.fit(make(), torch.randn(30, 4), "multilabel")
    module = posterior.module()
    for x in torch.randn(3, 5, 4):
        with torch.no_grad():
            assert_as_predicted(module(x), posterior.predict(x), 1e-4)
    assert ("eager" not in choices(module)["module"]) == plain, module.explain()


def test_a_dataclass_that_the_model_writes_to():
    @dataclass
    class Pair:
        x: torch.Tensor

    model = Net(lambda m, pair: m.net(pair.x.mul_(2)), net=mlp())
    posterior = fastlin.fit(model, [Pair(torch.randn(30, 4))], "classification")
    module, pair = posterior.module(), Pair(torch.randn(5, 4))
    expected = posterior.predict(pair)
    for _ in range(2):
        assert_as_predicted(module(pair), expected, 1e-4)


def test_a_model_that_cannot_be_copied():
    posterior = fastlin.fit(model := mlp(), torch.randn(30, 4), "classification")
    model.lock = threading.Lock()
    with pytest.raises(FastlinError, match="deepcopy failed"):
        posterior.module()
