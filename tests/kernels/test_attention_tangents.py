"""Attention's tangent against forward-mode autograd through torch's math attention."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from fastlin._kernels.dispatch import KERNELS
from fastlin._kernels.reference import attention
from tests.helpers.support import assert_close

reference = KERNELS["attention_jvp"][0]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(attention, "_SCORES_AT_ONCE", 1)
    torch.manual_seed(0)


def operands(queries, keys, width=5, value_width=7):
    shapes = (2, 3, queries, width), (2, 3, keys, width), (2, 3, keys, value_width)
    primals = tuple(torch.randn(shape, dtype=torch.float64) for shape in shapes)
    return primals, [torch.randn(4, *shape, dtype=torch.float64) for shape in shapes]


def autograd(primals, tangents, mask, causal):
    if causal:
        hidden = torch.full((primals[0].shape[2], primals[1].shape[2]), -torch.inf).triu(1)
        mask = hidden.double() + (0 if mask is None else mask)

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, mask, scale=0.3)

    with sdpa_kernel(SDPBackend.MATH):
        samples = zip(*tangents, strict=True)
        return torch.stack([torch.func.jvp(attend, primals, sample)[1] for sample in samples])


@pytest.mark.parametrize("mask", [None, "full", "padding", "shared"])
@pytest.mark.parametrize(
    "sizes", [(1, 1), (19, 41), (131, 67, 64, 33), (70, 200, 83, 130)], ids=str
)
def test_lengths_and_masks(back_end, set_threads, sizes, mask):
    (queries, keys, *_), (primals, tangents) = sizes, operands(*sizes)
    if mask is not None:
        shapes = {"full": (2, 3, queries), "padding": (2, 1, 1), "shared": (queries,)}
        mask = torch.randn(*shapes[mask], keys, dtype=torch.float64)
        mask[..., 1:].masked_fill_(mask[..., 1:] > 0.5, -torch.inf)
    for causal, dtype, tolerance in (False, torch.float64, 1e-13), (True, torch.float32, 5e-6):
        set_threads(1 + 3 * causal)
        given = [t if t is None else t.to(dtype) for t in (*primals, *tangents, mask)]
        got = back_end.attention_jvp(*given, causal, 0.3)
        assert_close(got, autograd(primals, tangents, mask, causal), tolerance)


def test_any_strides(compiled):
    (primals, tangents), mask = operands(19, 21), torch.randn(19, 21, dtype=torch.float64)
    given = (t.mT.contiguous().mT for t in (*primals, *tangents, mask))
    got = compiled.attention_jvp(*given, False, 0.3)
    assert_close(got, autograd(primals, tangents, mask, False), 1e-13)


@pytest.mark.parametrize("given", list(itertools.product([0, 1], repeat=3))[1:], ids=str)
def test_none_is_a_zero_tangent(back_end, given):
    primals, tangents = operands(19, 21)
    pairs = list(zip(tangents, given, strict=True))
    kept = (t if keep else None for t, keep in pairs)
    got = back_end.attention_jvp(*primals, *kept, None, True, 0.3)
    assert_close(got, autograd(primals, [t * keep for t, keep in pairs], None, True), 1e-13)


def test_a_query_that_sees_no_key_has_tangent_zero(back_end):
    primals, tangents = operands(19, 21)
    mask = torch.zeros(19, 21, dtype=torch.float64)
    mask[:, :3] = -torch.inf
    got = back_end.attention_jvp(*primals, *tangents, mask, True, 0.3)
    assert not got[..., :3, :].any()
    assert_close(got[..., 3:, :], autograd(primals, tangents, mask, True)[..., 3:, :], 1e-13)


def test_bfloat16_is_close():
    primals, tangents = operands(37, 37)
    rounded = [t.bfloat16() for t in (*primals, *tangents)]
    exact = tuple(t.double() for t in rounded)
    got = reference(*rounded, None, True, 0.3)
    assert got.dtype == torch.bfloat16
    assert_close(got, autograd(exact[:3], exact[3:], None, True), 2e-2)
