"""Attention tangents against the Jacobian of the softmax, in float64."""

import itertools
from unittest import mock

import pytest
import torch

from tests.kernels.triton.arena import (
    BF16,
    F32,
    Arena,
    assert_close,
    dtypes,
    exact,
    matmul_precision,
)

TOLERANCE = {F32: 5e-6, BF16: 1.5e-2}


def dense_tangent(q, k, v, dq, dk, dv, mask, causal, scale):
    scores = scale * q @ k.mT + (0 if mask is None else mask)
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1) > 0, -torch.inf)
    weights = scores.softmax(-1).nan_to_num(0)
    moved = scale * ((0 if dq is None else dq @ k.mT) + (0 if dk is None else q @ dk.mT))
    moved = weights * (moved - (weights * moved).sum(-1, keepdim=True))
    return moved @ v + (0 if dv is None else weights @ dv)


def operands(arena, queries, keys, size, value_size, batch=1, heads=1):
    shapes = [(batch, heads, *tail) for tail in ((queries, size), (keys, size), (keys, value_size))]
    return [arena.normal(*lead, *shape) for lead in ((), (2,)) for shape in shapes]


def check(arena, tensors, mask=None, causal=False, tolerance=None):
    scale = tensors[0].shape[-1] ** -0.5
    got = arena.call("attention_jvp", *tensors, mask, causal, scale)
    assert got.dtype == arena.dtype
    expected = dense_tangent(*map(exact, (*tensors, mask)), causal, scale)
    assert_close(got, expected, tolerance or TOLERANCE[arena.dtype])
    return got


@dtypes(F32, BF16)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1, 1), (67, 131, 64, 64), (131, 67, 20, 7), (19, 35, 80, 128), (65, 33, 128, 40)],
    ids=str,
)
def test_lengths_and_head_sizes(device, dtype, causal, shape):
    arena = Arena(device, dtype)
    check(arena, operands(arena, *shape), causal=causal)


@pytest.mark.parametrize("size", [64, 128])
def test_tiles_of_other_cards_and_of_tf32(device, size):
    with mock.patch("fastlin._triton.launch._generation", return_value=8):
        arena = Arena(device, BF16)
        check(arena, operands(arena, 35, 35, size, size), causal=True)
    with matmul_precision("tf32"):
        arena = Arena(device, F32)
        check(arena, operands(arena, 35, 35, size, size), causal=True, tolerance=5e-3)


@pytest.mark.parametrize("given", list(itertools.product([0, 1], repeat=3))[1:], ids=str)
def test_zero_tangents(device, given):
    arena = Arena(device, F32)
    tensors = operands(arena, 5, 9, 16, 8)
    check(
        arena,
        tensors[:3] + [t if keep else None for t, keep in zip(tensors[3:], given, strict=True)],
    )


@dtypes(F32, BF16)
@pytest.mark.parametrize(
    "shape", [(2, 2, 7, 21), (2, 1, 1, 21), (1, 2, 7, 24), (7, 21), (24,)], ids=str
)
def test_broadcast_masks(device, dtype, shape):
    arena = Arena(device, dtype)
    mask = arena.normal(*shape)
    mask.masked_fill_(mask > 0.5, -torch.inf)
    check(arena, operands(arena, 7, shape[-1], 8, 8, 2, 2), mask, causal=len(shape) == 2)


@dtypes(F32, BF16)
@pytest.mark.parametrize("hidden", ["-inf", "lowest"])
def test_masked_blocks_and_rows(device, dtype, hidden):
    """A row of the lowest finite value is not blind: it attends to every key alike."""
    arena = Arena(device, dtype)
    value = -torch.inf if hidden == "-inf" else torch.finfo(dtype).min
    mask = arena.normal(150, 67).T
    mask[:, 100:] = mask[:20, :70] = mask[20:40, 32:96] = mask[64:] = value
    got = check(arena, operands(arena, 67, 150, 16, 16), mask)
    assert got[..., 64:, :].any() == (hidden == "lowest")


@dtypes(F32, BF16)
@pytest.mark.parametrize("size", [16, 13])
def test_heads_cut_from_one_projection(device, dtype, size):
    arena = Arena(device, dtype)
    primals = arena.normal(2, 11, 3, 3, size).permute(2, 0, 3, 1, 4)
    dq, dk, dv = arena.normal(2, 2, 11, 3, 3, size).permute(3, 0, 1, 4, 2, 5)
    check(arena, [*primals, dq, dk[:, :1].expand_as(dk), dv.mT.contiguous().mT], causal=True)


def test_large_scores_do_not_overflow(device):
    arena = Arena(device, F32)
    q, k, *rest = operands(arena, 9, 70, 16, 16)
    q.mul_(2).round_(), k.mul_(2).round_()  # so that the scores are exact
    q[..., 0], k[..., 0] = 32, 64
    check(arena, [q, k, rest[0], None, None, rest[3]])
