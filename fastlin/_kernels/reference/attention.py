"""The tangents and cotangents of scaled dot-product attention."""

from itertools import product
from typing import Any

import torch
from torch import Tensor

from ..._runtime.scratch import at_once
from ..dispatch import kernel
from ..probe import Draw, state_dtype

#: Few enough to stay in cache, and for a causal block to skip most of the keys that it cannot see.
_SCORES_AT_ONCE = 1 << 19


def _operands(draw: Draw) -> tuple[Any, ...]:
    q, k = (2, 2, 19, 16), (2, 2, 21, 16)
    primals = draw(*q), draw(*k), draw(*k)
    return *primals, draw(3, *q), draw(3, *k), draw(3, *k), draw(2, 1, 19, 21), True, 0.25


@kernel(_operands)
def attention_jvp(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    mask: Tensor | None,
    causal: bool,
    scale: float,
) -> Tensor:
    """T tangents of softmax(scale q k' + mask) v, a block of queries at a time: (T, N, H, L, F).

    `q` is (N, H, L, E), `k` is (N, H, S, E) and `v` is (N, H, S, F). Tangents have a leading T, and
    None stands for zero. The additive mask broadcasts to (N, H, L, S) and may hold -inf. With
    `causal`, query i sees keys 0 to i. A query that sees no key has tangent zero.
    """
    samples = len(next(t for t in (dq, dk, dv) if t is not None))
    batch, heads, length, _ = q.shape
    keys, wide = k.shape[2], state_dtype(q.dtype)
    out = q.new_zeros(samples, batch, heads, length, v.shape[-1])
    k, v = k.contiguous(), v.contiguous()
    each = 5 * heads * keys * wide.itemsize  # a block holds five arrays of scores
    block = at_once(max(16, _SCORES_AT_ONCE // (batch * heads * keys)), each)
    step = at_once(batch, min(block, length) * each)
    for first, start in product(range(0, batch, step), range(0, length, block)):
        at = slice(first, first + step)
        stop = min(start + block, length)
        seen = min(stop, keys) if causal else keys
        query, key, value = q[at, :, start:stop] * scale, k[at, :, :seen], v[at, :, :seen]
        scores = (query @ key.mT).to(wide)
        if mask is not None:
            scores += mask.expand(batch, heads, length, keys)[at, :, start:stop, :seen]
        if causal and start < seen:
            scores[..., start:] += scores.new_full((stop - start, seen - start), -torch.inf).triu_(
                1
            )
        weights = scores.softmax(-1).to(q.dtype)
        if mask is not None:
            weights.masked_fill_(scores.amax(-1, keepdim=True) == -torch.inf, 0)
        for t, tangent in enumerate(out[:, at, :, start:stop]):
            if dv is not None:
                tangent += weights @ dv[t, at, :, :seen]
            moved = None if dq is None else (dq[t, at, :, start:stop] * scale) @ key.mT
            if dk is not None:
                by_key = query @ dk[t, at, :, :seen].mT
                moved = by_key if moved is None else moved.add_(by_key)
            if moved is not None:
                # The softmax's Jacobian is symmetric, and its backward is one fused pass.
                tangent += torch._softmax_backward_data(moved, weights, -1, q.dtype) @ value
    return out


def _backward_operands(draw: Draw) -> tuple[Any, ...]:
    q, k, v, g, _, _, mask, causal, scale = _operands(draw)
    return g, q, k, v, draw(*q.shape), 3 + draw(*q.shape[:3]), mask, causal, scale


@kernel(_backward_operands)
def attention_vjp(
    g: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
) -> tuple[Tensor, ...]:
    """The transpose of `attention_jvp`: from `g` (T, N, H, L, F), the cotangents of q, k and v.

    `out` and `logsumexp` (N, H, L) are what the forward pass saved.
    """
    scores = scale * q @ k.mT
    if mask is not None:
        scores += mask
    weights = scores.sub_(logsumexp[..., None]).exp_()
    if causal:
        weights.tril_()
    moved = (g @ v.mT).sub_((g * out).sum(-1, keepdim=True)).mul_(scale * weights)
    return moved @ k, moved.mT @ q, weights.mT @ g
