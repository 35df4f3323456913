"""The cotangents of attention, against autograd through its formula in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fastlin._kernels import cpu
from tests.helpers.support import assert_close, assert_matches_dense, choices, forced
from tests.helpers.zoo import Net

TOLERANCE = {torch.float32: 5e-6, torch.float64: 1e-13}
#: Queries, keys, and the widths of keys and of values. The later ones cross each blocking limit.
SIZES = [(1, 2, 1, 1), (19, 41, 5, 7), (131, 67, 64, 33), (129, 200, 83, 130)]


def problem(sizes, mask, causal, dtype, live=1):
    """The kernel's arguments, with heads interleaved as a layer leaves them, and its results."""
    queries, keys, width, value_width = sizes
    torch.manual_seed(0)
    ends = (queries, width), (keys, width), (keys, value_width)
    given = [torch.randn(2, a, 3, b, dtype=dtype).transpose(1, 2) for a, b in ends]
    q, k, v = leaves = [t.double().requires_grad_() for t in given]
    scores = 0.3 * q @ k.mT
    if mask is not None:
        shapes = {"full": (2, 3, queries), "padding": (2, 1, 1), "shared": (queries,)}
        mask = torch.randn(*shapes[mask], keys, dtype=dtype)
        mask[..., 1:].masked_fill_(mask[..., 1:] > 0.5, -torch.inf)
        mask[..., 2 + keys // 3 :] = torch.finfo(dtype).min
        scores = scores + mask
    if causal:
        scores = scores + torch.full((queries, keys), -torch.inf).triu(1)
    out, g = scores.softmax(-1) @ v, torch.randn(3, 2, 3, queries, value_width, dtype=dtype)
    g *= live
    expected = torch.autograd.grad(out, leaves, g.double(), is_grads_batched=True)
    saved = (t.detach().to(dtype) for t in (out, scores.logsumexp(-1)))
    return [g, *(t.detach() for t in given), *saved, mask, causal, 0.3], expected


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("mask", [None, "full", "padding", "shared"])
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_lengths_and_masks(back_end, set_threads, sizes, mask, dtype):
    for causal in False, True:
        set_threads(1 + 3 * causal)
        arguments, expected = problem(sizes, mask, causal, dtype)
        shares = back_end.attention_vjp(*arguments)
        flat = (torch.cat([t.flatten() for t in parts]) for parts in (shares, expected))
        assert_close(*flat, TOLERANCE[dtype])


@pytest.mark.parametrize("causal", [False, True])
def test_queries_whose_cotangents_are_zero(compiled, causal):
    live = torch.zeros(3, 2, 3, 129, 130)
    live[:, 0, 0, -1] = live[2, 0, 1, 37:110, -1] = live[:, 1, 0, :3] = live[1, 1, 1, ::64] = 1
    arguments, expected = problem(SIZES[3], None, causal, torch.float64, live)
    for got, right in zip(compiled.attention_vjp(*arguments), expected, strict=True):
        assert_close(got, right, 1e-13)


def test_any_strides(compiled):
    arguments, expected = problem(SIZES[1], "full", False, torch.float64)
    arguments[:7] = (t.mT.contiguous().mT for t in arguments[:7])
    for got, right in zip(compiled.attention_vjp(*arguments), expected, strict=True):
        assert_close(got, right, 1e-13)


def test_the_exponential_is_accurate_over_its_range(compiled):
    """With one key and no score, the cotangent of the value is exp(-logsumexp)."""
    x = torch.cat([torch.linspace(-59, 20, 4001), torch.tensor([-torch.inf, torch.nan])])
    zeros = torch.zeros(len(x), 1, 1, 1)
    operands = torch.ones(1, *zeros.shape), *[zeros] * 4, -x.view(-1, 1, 1)
    got = compiled.attention_vjp(*operands, None, False, 1.0)[2].flatten()
    torch.testing.assert_close(got.double(), x.double().exp(), rtol=3e-7, atol=0, equal_nan=True)


def test_what_is_not_served():
    (g, *rest), _ = problem(SIZES[1], None, False, torch.float32)
    assert cpu.attention_vjp(g.bfloat16(), *rest) is NotImplemented
    with pytest.raises(ValueError, match="does not fit"):
        cpu.attention_vjp(g[..., 1:, :], *rest)


@pytest.mark.parametrize("schedule", ["rows", "streamed"])
def test_grouped_heads_and_a_query_that_sees_no_key(schedule):
    visible = torch.ones(5, 5, dtype=torch.bool).tril(-1)

    def forward(m, x):
        q, k, v = m.first(x).unflatten(2, (8, 2)).transpose(1, 2).split((4, 2, 2), 1)
        mixed = F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
        return m.head(mixed.flatten(1))

    torch.manual_seed(0)
    model = Net(forward, first=nn.Linear(3, 16), head=nn.Linear(40, 2)).double()
    with forced(schedule):
        J = assert_matches_dense(model, torch.randn(3, 5, 3, dtype=torch.float64))
    assert "attention_vjp" in choices(J)["C++"] + choices(J)["PyTorch"]
    assert schedule == "rows" or "attention_jvp" in choices(J)["C++"]
