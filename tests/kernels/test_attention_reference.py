"""The attention reference against forward-mode autograd through torch's math attention."""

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


def operands(queries, keys):
    shapes = (2, 3, queries, 5), (2, 3, keys, 5), (2, 3, keys, 7)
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


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mask", [None, "full", "padding", "shared"])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (37, 37), (19, 41), (41, 19)])
def test_lengths_and_masks(queries, keys, mask, causal):
    primals, tangents = operands(queries, keys)
    if mask is not None:
        shapes = {"full": (2, 3, queries), "padding": (2, 1, 1), "shared": (queries,)}
        mask = torch.randn(*shapes[mask], keys, dtype=torch.float64)
        mask[..., 1:].masked_fill_(mask[..., 1:] > 0.5, -torch.inf)
    got = reference(*primals, *tangents, mask, causal, 0.3)
    assert_close(got, autograd(primals, tangents, mask, causal), 1e-13)


@pytest.mark.parametrize("given", list(itertools.product([0, 1], repeat=3))[1:], ids=str)
def test_none_is_a_zero_tangent(given):
    primals, tangents = operands(19, 21)
    pairs = list(zip(tangents, given, strict=True))
    got = reference(*primals, *(t if keep else None for t, keep in pairs), None, True, 0.3)
    assert_close(got, autograd(primals, [t * keep for t, keep in pairs], None, True), 1e-13)


def test_a_query_that_sees_no_key_has_tangent_zero():
    primals, tangents = operands(19, 21)
    mask = torch.zeros(19, 21, dtype=torch.float64)
    mask[:, :3] = -torch.inf
    got = reference(*primals, *tangents, mask, True, 0.3)
    assert not got[..., :3, :].any()
    assert_close(got[..., 3:, :], autograd(primals, tangents, mask, True)[..., 3:, :], 1e-13)


def test_bfloat16_is_close():
    primals, tangents = operands(37, 37)
    rounded = [t.bfloat16() for t in (*primals, *tangents)]
    exact = tuple(t.double() for t in rounded)
    got = reference(*rounded, None, True, 0.3)
    assert got.dtype == torch.bfloat16
    assert_close(got, autograd(exact[:3], exact[3:], None, True), 2e-2)
