"""The factored kernel between batches, against dense Jacobians."""

import math
from dataclasses import replace

import pytest
import torch
from torch import nn

from fastlin._data import Batch, as_inputs
from fastlin._jacobian import Jacobian, pairing
from fastlin._planner import Linearizer
from tests.helpers import zoo
from tests.helpers.support import assert_close, dense_jacobian


def linearised(model, inputs, use=pairing.flat, **settings):
    linearizer = Linearizer(model, "all")
    workload = replace(linearizer.workload(1, 1), purpose="kernel", **settings)
    batch = Batch(as_inputs(inputs), None)
    return linearizer.run(lambda: use(linearizer.jacobian(batch, workload)))


def dense(model, inputs):
    return dense_jacobian(model, inputs)[1]


@pytest.mark.parametrize("name", zoo.ZOO)
def test_every_model(name):
    model, draw = zoo.build(name)
    inputs = draw(3), draw(4), draw(2)
    one, other, query = (linearised(model, x) for x in inputs)
    both = pairing.joined([one, other])
    J, Z = torch.cat([dense(model, x) for x in inputs[:2]]), dense(model, inputs[2])
    assert_close(both.dense(""), J, 1e-10)
    assert_close(pairing.cross(both, query), J @ Z.T, 1e-10)
    assert_close(pairing.squares(both), J.square().sum(1), 1e-10)


def mlp(outputs=3):
    torch.manual_seed(0)
    layers = nn.Linear(7, 20), nn.LayerNorm(20), nn.Tanh(), nn.Linear(20, outputs)
    return nn.Sequential(*layers).double()


def test_some_rows_with_weights():
    model, x = mlp(), torch.randn(6, 7).double()
    factors, rows = torch.rand(6, 3).double(), torch.tensor([0, 4, 5, 13, 17])
    found = linearised(
        model, x, lambda J: pairing.flat(J.weighted(factors).weighted(factors), rows)
    )
    J = (dense(model, x) * factors.view(-1, 1) ** 2)[rows]
    assert len(found.terms) == 2
    assert_close(pairing.cross(found, found), J @ J.T, 1e-12)


def test_rows_that_are_held_in_different_ways():
    model, x = mlp(), torch.randn(6, 7).double()
    J, factored = dense(model, x), linearised(model, x)
    written = Jacobian.of_matrix(factored.output, J)
    assert_close(pairing.cross(factored, written), J @ J.T, 1e-12)
    assert_close(pairing.joined([factored, written]).dense(""), torch.cat((J, J)), 1e-12)


@pytest.mark.parametrize("words", [11, 300])
@pytest.mark.parametrize("lengths", [(1, 1, 1), (1, 3, 2)])
def test_sequences_of_several_lengths(words, lengths):
    torch.manual_seed(0)
    parts = {"table": nn.Embedding(words, 150, padding_idx=2), "layer": nn.Linear(150, 64)}
    model = zoo.Net(lambda m, x: m.layer(m.table(x)).tanh().mean(1)[:, :2], **parts).double()
    inputs = [torch.randint(5, (4, length)) for length in lengths]
    one, other, query = (linearised(model, x) for x in inputs)
    both = pairing.joined([one, other])
    J, Z = torch.cat([dense(model, x) for x in inputs[:2]]), dense(model, inputs[2])
    assert len(both.terms) == len(query.terms) == 2
    assert_close(pairing.cross(both, query), J @ Z.T, 1e-12)
    assert_close(pairing.squares(both), J.square().sum(1), 1e-12)


def test_the_plan_keeps_to_its_limit():
    model, x = mlp(), torch.randn(6, 7).double()
    work = (7 + 20) + 3 * 20 + (20 + 3) + 3
    assert linearised(model, x, pairing.work, most_paired=work) == work
    assert linearised(model, x, pairing.work, most_paired=work - 1) == math.inf
