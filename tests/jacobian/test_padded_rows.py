"""Rows as an accelerator holds them: padded apart, and in step with the state's columns."""

from unittest import mock

import pytest
import torch
from torch import nn

import fastlin
from fastlin._jacobian.rows import RowBuffer, Rows
from fastlin._kernels import Segments
from fastlin._operators.cache import Store
from fastlin._planner import layers
from tests.helpers.accelerators import padded_rows
from tests.helpers.support import (
    assert_close,
    dense_descent,
    dense_jacobian,
    forced,
    offsets_of,
    prior,
)

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def padded():
    with padded_rows():
        yield


def test_rows_stay_padded_when_they_are_stacked_or_kept():
    buffer, segments = RowBuffer(), Segments([(0, 11)])
    buffer.batches = 2
    parts = [Rows(buffer.take((n, 11), torch.float32, CPU).normal_(), segments) for n in (3, 1, 3)]
    for some, in_place in (parts[:2], True), (parts[1:], False), (parts[::-1], False):
        stacked = Rows.stack(some).matrix
        assert (stacked.data_ptr() == some[0].matrix.data_ptr()) == in_place
        assert stacked.stride() == (16, 1)
        assert torch.equal(stacked, torch.cat([part.matrix for part in some]))
    kept = Store(1 << 20, CPU).keep(parts[0])().matrix
    assert kept.stride() == (16, 1) and kept.data_ptr() != parts[0].matrix.data_ptr()
    assert torch.equal(kept, parts[0].matrix)


@pytest.mark.parametrize("factored", [range(15, 20), range(15)], ids=["a bias", "a weight"])
def test_a_ragged_factored_parameter_leaves_a_gap_of_zeros(factored):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3)).double()
    x, plan, take = torch.randn(8, 3, dtype=torch.float64), layers.plan, RowBuffer.take
    dense, sgd = dense_jacobian(model, x)[1], fastlin.SGD(0.05, epochs=2)
    with (
        mock.patch("fastlin._kernels.segments._WORTH_A_LAUNCH", 8),
        mock.patch.object(
            layers, "plan", lambda *a: layers.Plan(plan(*a).rows - {factored}, 0, 1 << 20)
        ),
        mock.patch.object(RowBuffer, "take", lambda *a: take(*a).fill_(torch.nan)),
        mock.patch.object(Rows, "gram", autospec=True, side_effect=Rows.gram) as gram,
        forced("rows"),
    ):
        J = fastlin.linearize(model, x, "all")
        assert_close(J.gram(), dense @ dense.T, 1e-12)
        assert_close(J._jacobian.dense(""), dense, 1e-12)
        settings = {"params": "all", "samples": 3, "solver": sgd, "batch_size": 4}
        posterior = fastlin.fit(model, x, "classification", **settings)
    segments = gram.call_args_list[0].args[0].segments
    assert segments.gaps and all((s.start - p.start) % 8 == 0 for s, p in segments)
    expected, _ = dense_descent(model, [(part, None) for part in x.split(4)], prior(3, 38), sgd)
    assert_close(offsets_of(posterior), expected, 1e-10)
