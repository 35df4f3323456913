"""Rows that few weights carry keep their variance through a sketch's hash."""

import os
from unittest import mock

import pytest
import torch
from torch import nn

import fastlin
from fastlin._jacobian.sketched import Sketcher
from fastlin._runtime import files
from fastlin._solvers import checkpoint
from tests.helpers.support import assert_close
from tests.helpers.zoo import Net

SEEN, NEW = 300, 200


def ids(count):
    """Ids to fit on, and others that are not among them."""
    order = torch.randperm(count)
    return order[torch.randint(SEEN, (SEEN,))], order[-NEW:]


def table(count, width):
    model = nn.Sequential(nn.Embedding(count, width), nn.Linear(width, 1, bias=False))
    return model, *ids(count)


def vector(count):
    return Net(lambda m, x: m.effects[x][:, None], effects=torch.randn(count)), *ids(count)


def one_hot(count, *hidden):
    layers = [nn.Linear(count, *hidden), nn.Tanh()] if hidden else []
    model = nn.Sequential(*layers, nn.Linear(*hidden or [count], 1))
    return model, *(nn.functional.one_hot(some, count).float() for some in ids(count))


def peaked(hidden):
    """A few units, and so a few weights, carry each example's gradient."""
    layers = nn.Linear(8, hidden), nn.Softmax(1), nn.Linear(hidden, hidden), nn.Softmax(1)
    model = nn.Sequential(*layers, nn.Linear(hidden, 1))
    model[0].weight.data *= 30
    model[2].weight.data *= 300
    return model, torch.randn(SEEN, 8), torch.randn(NEW, 8)


def rows(model, x):
    gradients = (torch.autograd.grad(model(one).sum(), [*model.parameters()]) for one in x[:, None])
    return torch.stack(
        [torch.cat([part.flatten() for part in each]) for each in gradients]
    ).double()


@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (table, (12_000, 1)),
        (table, (17_000, 1)),
        (table, (9_000, 4)),
        (table, (600, 64)),
        (vector, (40_000,)),
        (one_hot, (20_000,)),
        (one_hot, (3_000, 8)),
        (peaked, (160,)),
    ],
)
def test_no_variance_is_far_below_the_exact_one(make, sizes):
    torch.manual_seed(0)
    model, x, new = make(*sizes)
    J, others = rows(model, x), rows(model, new)
    kernel, cross = J @ J.T, J @ others.T
    ridge = 0.01 * float(kernel.diagonal().mean())
    gain = torch.linalg.solve(kernel + ridge * torch.eye(SEEN), cross)
    exact = others.square().sum(1) - (cross * gain).sum(0)
    scales = {"prior_std": 1.0, "noise_std": ridge**0.5}
    data = x, torch.randn(SEEN, 1)
    posterior = fastlin.fit(model, data, "regression", solver=fastlin.Sketch(), **scales)
    ratio = posterior.predict(new).variance.flatten() / exact
    assert 0.85 < ratio.min() and ratio.max() < 1.15


@pytest.mark.parametrize(("count", "width"), [(12_000, 1), (1_000_000, 1), (50_000, 64)])
def test_unseen_ids_keep_the_prior_by_default(count, width):
    torch.manual_seed(0)
    model, order = table(count, width)[0], torch.randperm(count)
    posterior = fastlin.fit(model, order[:1000], "classification", params="0")
    prior = (posterior.prior_std * model[1].weight.norm()) ** 2
    ratio = posterior.predict(order[-3000:]).variance / prior
    assert ratio.min() > 0.8 and 0.97 < ratio.median() < 1.03


def test_a_resumed_fit_keeps_the_hash_that_it_began_with(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "INTERVAL", 0)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    torch.manual_seed(0)
    (model, x, new), write = one_hot(1200, 16), files.write

    def fit(name):
        settings = {"params": "all", "solver": fastlin.Sketch(256), "checkpoint": tmp_path / name}
        return fastlin.fit(model, x[:96], "classification", **settings)

    def stopping(*args):
        write(*args)
        raise KeyboardInterrupt

    expected = fit("unbroken").predict(new).variance
    with mock.patch.object(files, "write", stopping), pytest.raises(KeyboardInterrupt):
        fit("broken")
    monkeypatch.setattr(Sketcher, "sparse_axes", lambda _: {})  # as under another schedule
    assert_close(fit("broken").predict(new).variance, expected.double(), 1e-4)
