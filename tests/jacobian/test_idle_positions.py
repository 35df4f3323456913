"""Positions whose cotangents are zero are left out of large products, and change no result."""

import importlib
from unittest import mock

import pytest
import torch
from torch import nn

from fastlin import _kernels
from tests.helpers.support import assert_matches_dense, forced
from tests.helpers.zoo import Net

matmul_module = importlib.import_module("fastlin._kernels.matmul")


@pytest.mark.parametrize(("least", "depths"), [(1, {0, 1, 2}), (1 << 23, {5})])
def test_rows_sum_only_what_the_head_reads(monkeypatch, least, depths):
    def forward(m, x):
        read = torch.arange(5) >= 5 - torch.arange(len(x))[:, None] % 3
        return (m.second(m.first(x).tanh()) * read[..., None]).sum(1)

    torch.manual_seed(0)
    model = Net(forward, first=nn.Linear(128, 128), second=nn.Linear(128, 2)).double()
    monkeypatch.setattr(matmul_module, "_THINNED_FROM", least)
    spy = mock.Mock(wraps=_kernels.outer_sums)
    monkeypatch.setattr(_kernels, "outer_sums", spy)
    with forced("rows"):
        assert_matches_dense(model, torch.randn(3, 5, 128, dtype=torch.float64))
    assert {call.args[2].shape[1] for call in spy.call_args_list} == depths
