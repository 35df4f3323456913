"""Inverting many cumulative distributions at once, in a few evaluations each."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .cumulative import Range

#: A quantile is found once its normal score is this near, or its bounds are, relative to it.
_SCORE, _WIDTH = 1e-5, 1e-9
_MOST_STEPS = 200


def quantiles(
    cdf: Callable[[Tensor, Tensor], Tensor], level: float, span: Range, start: Tensor, scale: Tensor
) -> Tensor:
    """The least values (N, S) at which `cdf` reaches `level`.

    `cdf` takes the numbers of some of the N examples, and their values. `start` and `scale` guess
    the answers and the distributions' widths, in the coordinate of `span.free`. The search steps
    outward until it has both bounds, and then takes secants of the normal scores, which are nearly
    straight. Every third step is a bisection.
    """
    target = float(torch.special.ndtri(torch.tensor(level, dtype=torch.float64)))
    largest = torch.finfo(start.dtype).max / 4
    found, at = torch.zeros_like(start), torch.arange(len(start), device=start.device)
    low, high = torch.full_like(start, span.low - span.whole), torch.full_like(start, span.high)
    under, over = torch.full_like(start, math.nan), torch.full_like(start, math.nan)
    done, free = torch.zeros_like(start, dtype=torch.bool), start
    for step in range(_MOST_STEPS):
        values = span.value(free).clamp(-largest, largest)
        if span.whole:
            values = values.round().maximum(low + 1).minimum(high - 1).clamp_min(span.low)
        values = values.where(~done, found[at].nan_to_num(0, 0, 0).clamp(span.low, span.high))
        miss = torch.special.ndtri(cdf(at, values).clamp(1e-15, 1 - 1e-15)) - target
        short = miss < 0
        low, under = values.where(short, low), miss.where(short, under)
        high, over = high.where(short, values), over.where(short, miss)
        close = high - low <= (_WIDTH * low.abs().minimum(high.abs())).clamp_min(span.whole)
        ended = close | miss.isnan() | (values.abs() >= largest).where(short == (values > 0), False)
        if not span.whole:
            ended |= (miss.abs() < _SCORE) | (high - low < 1 / largest)
        answer = (high if span.whole else values).where(~miss.isnan(), math.nan)
        found[at], done = found[at].where(done, answer), done | ended
        first, last = span.free(low), span.free(high)
        share = 0.5 if step % 3 == 2 else (under / (under - over)).clamp(0.001, 0.999)
        outward = span.free(values).clamp(-largest, largest) - scale * 2.0**step * miss * 1.05
        free = (first + share * (last - first)).where(
            ~(under + over + first + last).isnan(), outward
        )
        free = free.where(free.isfinite(), span.free((low + high) / 2))
        if not (left := ~done.all(1)).any():
            break
        state = at, low, high, under, over, done, free, scale
        at, low, high, under, over, done, free, scale = (values[left] for values in state)
    return found
