"""Counter-based normal noise: an entry depends on (seed, stream, sample, index) alone."""

import math

import torch
from torch import Tensor

from ..dispatch import kernel

_WORD = 0xFFFFFFFF
_COUNTERS_AT_ONCE = 1 << 16


def philox(counter: list[Tensor], seed: int) -> list[Tensor]:
    """Philox4x32-10 (Salmon et al., SC11) on four 32-bit words held in int64 tensors."""
    c0, c1, c2, c3 = counter
    k0, k1 = seed & _WORD, seed >> 32
    for _ in range(10):
        # The products wrap at 64 bits, which leaves both of their words intact.
        p0, p1 = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c2 = ((p1 >> 32) & _WORD) ^ c1 ^ k0, ((p0 >> 32) & _WORD) ^ c3 ^ k1
        c1, c3 = p1 & _WORD, p0 & _WORD
        k0, k1 = (k0 + 0x9E3779B9) & _WORD, (k1 + 0xBB67AE85) & _WORD
    return [c0, c1, c2, c3]


@kernel(lambda draw: (draw.state(3, 301), 2**63 + 5, 0.5, 2, 2**34 + 3, 1))
def fill_normal(
    out: Tensor,
    seed: int,
    std: float,
    first_sample: int = 0,
    first_index: int = 0,
    stream: int = 0,
) -> None:
    """Fill `out` (T, P) with N(0, std^2), starting at `first_sample` and `first_index`.

    Indices 4q to 4q + 3 share the counter (low word of q, high word of q, sample, stream), and the
    64-bit seed is the key. Word x gives u = (x // 2^9 + 1/2) / 2^23, exact in float32, and each
    pair of words gives sqrt(-2 ln u0) times the cosine, then the sine, of 2 pi u1.
    """
    samples, width = out.shape
    columns = 4 * max(1, _COUNTERS_AT_ONCE // max(1, samples))
    sample = torch.arange(first_sample, first_sample + samples, device=out.device)[:, None]
    for start in range(0, width, columns):
        part = out[:, start : start + columns]
        first, skip = divmod(first_index + start, 4)
        q = torch.arange(first, first + (skip + part.shape[1] + 3) // 4, device=out.device)
        counter = torch.broadcast_tensors(q & _WORD, q >> 32, sample, q.new_full((), stream))
        words = torch.stack(philox(list(counter), seed), -1).unflatten(-1, (2, 2))
        uniform = ((words >> 9).to(out.dtype) + 0.5) * 2.0**-23
        radius = uniform[..., 0].log().mul_(-2).sqrt_().mul_(std)
        angle = uniform[..., 1] * (2 * math.pi)
        normal = torch.stack((radius * angle.cos(), radius * angle.sin()), -1).flatten(1)
        part.copy_(normal[:, skip : skip + part.shape[1]])
