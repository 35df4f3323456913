"""Whole fits through the Triton kernels, against the references in float64."""

import copy
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastlin
from fastlin._kernels import dispatch
from fastlin._planner import cost
from tests.helpers.support import choices, forced
from tests.kernels.triton.arena import assert_close


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(11, 8), nn.LayerNorm(8)
        self.qkv, self.mix, self.head = nn.Linear(8, 24), nn.Linear(8, 8), nn.Linear(8, 2)

    def forward(self, tokens):
        h = self.words(tokens)
        q, k, v = self.qkv(self.norm(h)).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.head((h + F.gelu(self.mix(mixed.transpose(1, 2).flatten(2))))[:, -1])


@contextmanager
def references_only():
    with mock.patch.object(dispatch, "choose", return_value=None):
        yield


def check(device, model, x, y, task, **settings):
    """Compare fit and prediction, and return the kernels that ran in Triton."""

    def run(model, device, dtype):
        inputs = x.to(device, dtype if x.is_floating_point() else None)
        data = inputs, y.to(device, dtype if y.is_floating_point() else None)
        model = copy.deepcopy(model).to(device, dtype)
        posterior = fastlin.fit(model, data, task, prior_std=0.5, progress=False, **settings)
        return posterior.predict(inputs[:3]), choices(posterior)["Triton"]

    got, ran = run(model, device, torch.float32)
    with references_only():
        expected, plain = run(model, "cpu", torch.float64)
    assert not plain
    assert_close(got.samples - got.output, expected.samples - expected.output, 1e-4)
    return set(ran)


@pytest.mark.parametrize(
    ("schedule", "blocked", "kernels"),
    [
        ("rows", False, {"fill_normal", "row_products", "row_step"}),
        ("rows", True, {"block_products", "block_update"}),
        ("factored", False, {"factored_products", "factored_accumulate", "advance"}),
        ("streamed", False, {"attention_jvp", "advance"}),
    ],
)
def test_transformer(device, schedule, blocked, kernels):
    torch.manual_seed(0)
    x, y = torch.randint(11, (4, 5)), torch.randint(2, (4,))
    solver = fastlin.SGD(lr=0.05, momentum=0.9, epochs=2)
    settings = {"params": "all", "samples": 2, "batch_size": 2, "solver": solver}
    with forced(schedule), mock.patch.object(cost, "one_block_serves", return_value=blocked):
        ran = check(device, Transformer(), x, y, "classification", **settings)
    assert kernels <= ran, ran


def test_last_layer_in_minibatches(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 19), nn.Tanh(), nn.Linear(19, 2))
    x, y = torch.randn(23, 3), torch.randn(23, 2)
    solver = fastlin.SGD(lr=0.05, momentum=0.9, epochs=2)
    ran = check(device, model, x, y, "regression", samples=3, batch_size=5, solver=solver)
    assert {"fill_normal", "feature_steps"} <= ran, ran
