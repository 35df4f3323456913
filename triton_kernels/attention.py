"""T tangents of attention over one primal, in memory linear in the length.

With weights P, output O and score tangent dS, the tangent is P dV + (P * dS) V - rowsum(P * dS) O.
The primal pass has normalised P already, so a program needs one accumulator and never rescales it.
"""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .attention_primal import attention_primal, attention_tile, head_rows, scores
from .dot import precision
from .launch import (
    ALL_REGISTERS,
    VECTOR,
    cdiv,
    dense,
    kernel,
    launch,
    multiple,
    split_index,
    vectorised,
)

#: Heads are padded with zeros to the next of these sizes.
HEADS = (64, 128)


@triton.jit
def _head_of(
    tangent: tl.tensor,
    t: tl.tensor,
    n: tl.tensor,
    h: tl.tensor,
    t_stride: tl.tensor,
    n_stride: tl.tensor,
    h_stride: tl.tensor,
) -> tl.tensor:
    return tangent + multiple(t * t_stride + n * n_stride + h * h_stride, 8)


@triton.jit
def _rows(
    head: tl.tensor,
    index: tl.tensor,
    e: tl.tensor,
    stride: tl.tensor,
    length: tl.tensor,
    size: tl.tensor,
) -> tl.tensor:
    at = head + index.to(tl.int64)[:, None] * multiple(stride, 8) + e[None, :]
    return tl.load(at, (index < length)[:, None] & (e < multiple(size, 8))[None, :], 0.0)


@kernel
def _attention_jvp(
    out: tl.tensor,
    output: tl.tensor,
    peaks: tl.tensor,
    shares: tl.tensor,
    reaches: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    dq: tl.tensor,
    dq_t: tl.int64,
    dq_n: tl.int64,
    dq_h: tl.int64,
    dq_l: tl.int64,
    dq_size: tl.int32,
    dk: tl.tensor,
    dk_t: tl.int64,
    dk_n: tl.int64,
    dk_h: tl.int64,
    dk_l: tl.int64,
    dk_size: tl.int32,
    dv: tl.tensor,
    dv_t: tl.int64,
    dv_n: tl.int64,
    dv_h: tl.int64,
    dv_l: tl.int64,
    dv_size: tl.int32,
    mask: tl.tensor,
    mask_n: tl.int64,
    mask_h: tl.int64,
    mask_l: tl.int64,
    samples: tl.int32,
    batch: tl.int32,
    heads: tl.int32,
    queries: tl.int32,
    keys: tl.int32,
    out_size: tl.int32,
    causal: tl.int32,
    scale: tl.float32,
    MASKED: tl.constexpr,
    PRECISION: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> None:
    # A head's programs run together and share its keys in the L2 cache, the longest ones first.
    blocks = tl.cdiv(queries, BLOCK_L)
    rest, block = split_index(tl.program_id(0), blocks)
    head, t = rest // samples, rest % samples
    n, h = head // heads, head % heads
    i = (blocks - 1 - block) * BLOCK_L + tl.arange(0, BLOCK_L)
    dq = _head_of(dq, t, n, h, dq_t, dq_n, dq_h)
    dk = _head_of(dk, t, n, h, dk_t, dk_n, dk_h)
    dv = _head_of(dv, t, n, h, dv_t, dv_n, dv_h)
    mask += multiple(n * mask_n + h * mask_h, 8)
    f = tl.arange(0, HEAD)
    at, real = head * queries + i, i < queries
    peak = tl.load(peaks + at, real, 0.0)

    drift = tl.zeros((BLOCK_L,), tl.float32)
    total = tl.zeros((BLOCK_L, HEAD), tl.float32)
    seen = tl.max(tl.load(reaches + at, real, 0))
    # Addresses hoisted out of both loops would spill.
    for start in tl.range(0, seen, BLOCK_S, disable_licm=BLOCK_E < HEAD):
        j = start + tl.arange(0, BLOCK_S)
        products = tl.zeros((BLOCK_L, BLOCK_S), tl.float32)
        moved = products
        for first in range(0, HEAD, BLOCK_E):
            e = first + tl.arange(0, BLOCK_E)
            query = head_rows(q, head, i, e, queries, HEAD)
            d_query = _rows(dq, i, e, dq_l, queries, dq_size)
            key = tl.trans(head_rows(k, head, j, e, keys, HEAD))
            d_key = tl.trans(_rows(dk, j, e, dk_l, keys, dk_size))
            products = tl.dot(query, key, products, input_precision=PRECISION)
            moved = tl.dot(d_query, key, moved, input_precision=PRECISION)
            moved = tl.dot(query, d_key, moved, input_precision=PRECISION)
        s = scores(products, mask, mask_l, i, j, queries, keys, causal, scale, MASKED)
        weights = tl.exp(s - peak[:, None])
        moved = (moved * scale * weights).to(v.dtype.element_ty)
        drift += tl.sum(moved.to(tl.float32), 1)  # as rounded, so that a common shift cancels
        d_value = _rows(dv, j, f, dv_l, keys, dv_size)
        total = tl.dot(weights.to(moved.dtype), d_value, total, input_precision=PRECISION)
        value = head_rows(v, head, j, f, keys, HEAD)
        total = tl.dot(moved, value, total, input_precision=PRECISION)

    total -= drift[:, None] * head_rows(output, head, i, f, queries, HEAD)
    total *= tl.load(shares + at, real, 0.0)[:, None]
    size = multiple(out_size, 8)
    out += (((t * batch + n) * queries + i) * heads + h)[:, None] * size + f[None, :]
    tl.store(out, total.to(out.dtype.element_ty), real[:, None] & (f < size)[None, :])


def _padded(t: Tensor, size: int) -> Tensor:
    """`t`, dense, with zeros after its last axis up to `size`."""
    return dense(t if t.shape[-1] == size else F.pad(t, (0, size - t.shape[-1])))


def _whole(size: int) -> int:
    return -(-size // VECTOR) * VECTOR


def _in_vectors(t: Tensor) -> Tensor:
    """`t` with rows of whole vectors. A copy leaves broadcast axes broadcast."""
    if t.shape[-1] % VECTOR == 0 and vectorised(t):
        return t
    distinct = t[tuple(slice(None if stride else 1) for stride in t.stride()[:-1])]
    return _padded(distinct, _whole(t.shape[-1])).expand(*t.shape[:-1], -1)


def _tangent(tangent: Tensor | None, stand_in: Tensor) -> tuple[Tensor | int, ...]:
    """A tangent's arguments. A zero tangent has rows of size zero, so nothing is read."""
    if tangent is None:
        return stand_in, 0, 0, 0, 0, 0
    tangent = _in_vectors(tangent)
    return tangent, *tangent.stride()[:4], tangent.shape[4]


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
    """The result is laid out as (T, N, L, H, F), so that merging its heads copies nothing."""
    samples = len(next(t for t in (dq, dk, dv) if t is not None))
    (batch, heads, queries, _), (keys, size) = q.shape, v.shape[2:]
    head = next(head for head in HEADS if head >= max(q.shape[3], size))
    q, k, v = (_padded(t, head) for t in (q, k, v))
    if mask is not None:
        mask = _in_vectors(mask.expand(batch, heads, queries, keys))
    primal = attention_primal(q, k, v, mask, causal, scale)
    out = q.new_empty(samples, batch, queries, heads, _whole(size))
    tile = attention_tile(q)
    launch(
        _attention_jvp,
        samples * batch * heads * cdiv(queries, tile.BLOCK_L),
        out,
        *primal,
        q,
        k,
        v,
        *_tangent(dq, q),
        *_tangent(dk, q),
        *_tangent(dv, q),
        *((q, 0, 0, 0) if mask is None else (mask, *mask.stride()[:3])),
        samples,
        batch,
        heads,
        queries,
        keys,
        _whole(size),
        int(causal),
        float(scale),
        MASKED=mask is not None,
        PRECISION=precision(q.dtype),
        HEAD=head,
        maxnreg=ALL_REGISTERS,
        **tile._asdict(),
    )
    return out[..., :size].transpose(2, 3)
