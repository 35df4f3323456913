"""The survey learns the same from folded products as from whole ones."""

import math

import pytest
import torch
from torch import nn

from fastlin._tape import Weight, examples, folding, record, survey

WIDTH = 150


@pytest.fixture(autouse=True)
def every_product_is_large(monkeypatch):
    monkeypatch.setattr(folding, "_FOLDED_FROM", 1)
    monkeypatch.setattr(folding, "_SHORTEST", 2)
    torch.manual_seed(0)


def taped(layers, between):
    x, weights, start = torch.randn(5, WIDTH), {}, 0
    for layer in layers:
        weights[id(layer.weight)] = Weight.whole(start, tuple(layer.weight.shape))
        start += layer.weight.numel()
        x = between(layer(x))
    tape = record(x, weights, torch.float32)
    assert folding.with_folded_products(tape).ops != tape.ops
    return tape, x


def linears(count):
    return [nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(count)]


def leak_in(column):
    return lambda x: x + x.roll(1, 0) * (torch.arange(WIDTH) == column)


BETWEEN = {
    "apart": torch.tanh,
    "batch mean": lambda x: x - x.mean(0),
    "first column": leak_in(0),
    "last column": leak_in(WIDTH - 1),
}


@pytest.mark.parametrize("name", BETWEEN)
@pytest.mark.parametrize("middle", ["random", "zero", "opposite parts"])
def test_the_verdict_is_the_same(monkeypatch, name, middle):
    layers = linears(3)
    with torch.no_grad():
        weight = layers[1].weight
        if middle == "zero":
            weight.zero_()
        elif middle == "opposite parts":
            weight[64:128], weight[128:] = -weight[:64], 0
    tape, output = taped(layers, BETWEEN[name])
    found = survey(tape, output)
    monkeypatch.setattr(examples, "with_folded_products", lambda tape: tape)
    assert found == survey(tape, output)
    assert (isinstance(found, str) or bool(found.shared)) == (name != "apart")


@pytest.mark.parametrize("column", [0, 63, 64, WIDTH - 1])
def test_one_entry_reaches_its_own_row_and_no_other(column):
    tape, _ = taped(linears(2), lambda x: x)
    g = torch.zeros(1, 5, WIDTH)
    g[0, 3, column] = 1
    *_, (_, (pulled,)) = folding.with_folded_products(tape).pull({tape.output: lambda: g})
    assert pulled[0, 3].all() and pulled.count_nonzero() == WIDTH


def test_cotangents_keep_their_size_through_many_layers():
    layers = linears(60)
    for layer in layers:
        nn.init.orthogonal_(layer.weight)
    tape, _ = taped(layers, lambda x: x)
    g = torch.randn(2, 5, WIDTH)
    *_, (_, (pulled,)) = folding.with_folded_products(tape).pull({tape.output: lambda: g})
    assert math.isclose(pulled[0].norm(), g[0].norm(), rel_tol=1e-3)
