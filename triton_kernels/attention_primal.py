"""The primal pass of attention, run once for all tangents.

It leaves a few numbers for each query, from which any block of attention weights can be rebuilt.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .dot import precision
from .launch import cdiv, kernel, launch, multiple, on_hopper, split_index


class Primal(NamedTuple):
    """Shapes are (N, H, L), and (N, H, L, head size) for the output."""

    output: Tensor
    #: The largest score, and the reciprocal of the sum of exp(score - peak). Their logarithms are
    #: not added, since beside a mask of -1e38 the second would be rounded away.
    peak: Tensor
    share: Tensor
    #: All keys from this one on have weight zero, through causality or through the mask.
    reach: Tensor


class Tile(NamedTuple):
    BLOCK_L: int
    BLOCK_S: int
    #: Scores are summed over this much of a head at a time. Where that is all of it, the compiler
    #: keeps the queries on the chip; split for three-pass products, they would not fit.
    BLOCK_E: int
    num_warps: int
    num_stages: int


def attention_tile(q: Tensor) -> Tile:
    """Both passes use it, so that they round the scores alike."""
    head = q.shape[3]
    if q.dtype == torch.bfloat16:
        if on_hopper(q):
            return Tile(64, 64, 64, 4, 2) if head == 64 else Tile(64, 32, 128, 4, 2)
        return Tile(64, 16, 64, 4, 2)
    if precision(q.dtype) == "tf32":
        return Tile(64, 32, 32, 4, 2) if head == 64 else Tile(64, 16, 32, 4, 2)
    return Tile(64, 16, 16, 4, 2) if head == 64 else Tile(32, 16, 16, 4, 2)


@triton.jit
def head_rows(
    heads: tl.tensor,
    head: tl.tensor,
    index: tl.tensor,
    e: tl.tensor,
    length: tl.tensor,
    HEAD: tl.constexpr,
) -> tl.tensor:
    """Rows `index` and columns `e` of one head of a contiguous (N, H, length, HEAD) tensor."""
    at = heads + (head * length + index)[:, None] * HEAD + e[None, :]
    return tl.load(at, (index < length)[:, None], 0.0)


@triton.jit
def scores(
    products: tl.tensor,
    mask: tl.tensor,
    mask_stride: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    causal: tl.tensor,
    scale: tl.tensor,
    MASKED: tl.constexpr,
) -> tl.tensor:
    """The scores of queries `i` for keys `j`. The mask's rows are padded to whole vectors."""
    out = products * scale
    if MASKED:
        at = mask + i.to(tl.int64)[:, None] * multiple(mask_stride, 8) + j[None, :]
        inside = (i < queries)[:, None] & (j < multiple(keys + 7, 8))[None, :]
        out += tl.load(at, inside, 0.0).to(tl.float32)
    visible = tl.where(causal != 0, tl.minimum(i + 1, keys), keys)
    return tl.where(j[None, :] < visible[:, None], out, float("-inf"))


@kernel
def _attention_primal(
    output: tl.tensor,
    peaks: tl.tensor,
    shares: tl.tensor,
    reaches: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    mask: tl.tensor,
    mask_n: tl.int64,
    mask_h: tl.int64,
    mask_l: tl.int64,
    heads: tl.int32,
    queries: tl.int32,
    keys: tl.int32,
    causal: tl.int32,
    scale: tl.float32,
    MASKED: tl.constexpr,
    PRECISION: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> None:
    head, block = split_index(tl.program_id(0), tl.cdiv(queries, BLOCK_L))
    i = block * BLOCK_L + tl.arange(0, BLOCK_L)
    mask += head // heads * multiple(mask_n, 8) + head % heads * multiple(mask_h, 8)
    f = tl.arange(0, HEAD)

    peak = tl.full((BLOCK_L,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_L,), tl.float32)
    reach = tl.zeros((BLOCK_L,), tl.int32)
    mixed = tl.zeros((BLOCK_L, HEAD), tl.float32)
    seen = tl.where(causal != 0, tl.minimum((block + 1) * BLOCK_L, keys), keys)
    for start in range(0, seen, BLOCK_S):
        j = start + tl.arange(0, BLOCK_S)
        value = head_rows(v, head, j, f, keys, HEAD)
        products = tl.zeros((BLOCK_L, BLOCK_S), tl.float32)
        for first in range(0, HEAD, BLOCK_E):
            e = first + tl.arange(0, BLOCK_E)
            query = head_rows(q, head, i, e, queries, HEAD)
            key = tl.trans(head_rows(k, head, j, e, keys, HEAD))
            products = tl.dot(query, key, products, input_precision=PRECISION)
        s = scores(products, mask, mask_l, i, j, queries, keys, causal, scale, MASKED)
        higher = tl.maximum(peak, tl.max(s, 1))
        shift = tl.where(higher == float("-inf"), 0, higher)
        weights, shrink = tl.exp(s - shift[:, None]), tl.exp(peak - shift)
        mass = tl.sum(weights, 1)
        reach = tl.where(mass != 0, start + BLOCK_S, reach)
        peak, total = higher, total * shrink + mass
        mixed *= shrink[:, None]
        mixed = tl.dot(weights.to(value.dtype), value, mixed, input_precision=PRECISION)

    share = 1 / tl.where(total == 0, 1, total)
    at, real = head * queries + i, i < queries
    tl.store(peaks + at, tl.where(peak == float("-inf"), 0, peak), real)
    tl.store(shares + at, share, real)
    tl.store(reaches + at, reach, real)
    output += at[:, None] * HEAD + f[None, :]
    tl.store(output, mixed * share[:, None], real[:, None])


def attention_primal(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> Primal:
    """`q`, `k` and `v` are dense, and of one head size. `mask` is as `scores` needs it."""
    batch, heads, queries, head = q.shape
    primal = Primal(
        q.new_empty(q.shape, dtype=torch.float32),
        q.new_empty(q.shape[:3], dtype=torch.float32),
        q.new_empty(q.shape[:3], dtype=torch.float32),
        q.new_empty(q.shape[:3], dtype=torch.int32),
    )
    tile = attention_tile(q)
    launch(
        _attention_primal,
        batch * heads * cdiv(queries, tile.BLOCK_L),
        *primal,
        q,
        k,
        v,
        *((q, 0, 0, 0) if mask is None else (mask, *mask.stride()[:3])),
        heads,
        queries,
        k.shape[2],
        int(causal),
        float(scale),
        MASKED=mask is not None,
        PRECISION=precision(q.dtype),
        HEAD=head,
        **tile._asdict(),
    )
    return primal
