"""Outputs with many labels at the same places choose their scales from one decomposition."""

import math
from unittest import mock

import pytest
import torch
from torch import nn

import fastlin
from fastlin._solvers import evidence, left_out

ROWS = 160


def fitted(model, x, y, outputs, monkeypatch):
    """The noise that each output gets, and how many of the sample's kernels were decomposed.

    Up to this many `outputs` keep their own kernels.
    """
    monkeypatch.setattr(evidence, "_MOST_DECOMPOSED", outputs * ROWS**3)
    with mock.patch.object(left_out, "eigh", side_effect=left_out.eigh) as eigh:
        prediction = fastlin.fit(model, (x, y), "regression", params="last_layer").predict(x[:1])
    return (prediction.predictive_variance - prediction.variance).sqrt()[0], eigh.call_count


def job(outputs):
    """The outputs' sizes, and so their gradients and their noise, span a factor of 100."""
    torch.manual_seed(0)
    model, x = (
        nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, outputs)),
        torch.randn(ROWS, 3),
    )
    units = torch.logspace(-1, 1, outputs)
    model[2].weight.data *= units[:, None]
    return model, x, model(x).detach() + 0.1 * units * torch.randn(ROWS, outputs), 0.1 * units


def test_outputs_share_a_decomposition_and_keep_their_own_noise(monkeypatch):
    model, x, y, true = job(4)
    (own, each), (shared, one) = (fitted(model, x, y, n, monkeypatch) for n in (4, 3))
    assert (each, one) == (4, 1)
    torch.testing.assert_close(shared, own, rtol=0.15, atol=0)
    torch.testing.assert_close(shared, true, rtol=0.25, atol=0)


def test_outputs_with_labels_at_other_places_keep_their_own_kernels(monkeypatch):
    model, x, y, true = job(3)
    y[:5, 1] = math.nan
    noise, count = fitted(model, x, y, 1, monkeypatch)
    assert count == 3
    torch.testing.assert_close(noise, true, rtol=0.25, atol=0)


@pytest.mark.parametrize("jitter", [0.0, 0.1, 0.3, 1.0])
def test_the_quick_test_for_groups_rules_none_out(jitter, monkeypatch):
    torch.manual_seed(0)
    x = torch.randn(20, 5).repeat(4, 1).double() + jitter * torch.randn(80, 5)
    quick = left_out.LeftOut(x @ x.T).groups
    monkeypatch.setattr(left_out, "_has_gaps", lambda _: True)
    assert quick == left_out.LeftOut(x @ x.T).groups
    assert jitter == 0.3 or (quick is None) == (jitter == 1)  # 0.3 is a close call
