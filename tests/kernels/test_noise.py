"""The noise stream: its definition, its distribution, and its indifference to chunking."""

import math
from itertools import pairwise

import pytest
import scipy.stats
import torch

from fastlin._kernels.reference.noise import philox

WORD = 2**32
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def scalar_philox(counter, key):
    a, b, c, d = counter
    for turn in range(10):
        high0, low0 = divmod(0xD2511F53 * a, WORD)
        high1, low1 = divmod(0xCD9E8D57 * c, WORD)
        k0, k1 = (key[0] + turn * 0x9E3779B9) % WORD, (key[1] + turn * 0xBB67AE85) % WORD
        a, b, c, d = high1 ^ b ^ k0, low1, high0 ^ d ^ k1, low0
    return [a, b, c, d]


def scalar_normal(seed, stream, sample, index):
    q, place = divmod(index, 4)
    words = scalar_philox((q % WORD, q // WORD, sample, stream), (seed % WORD, seed // WORD))
    u0, u1 = ((word // 512 + 0.5) / 2**23 for word in words[place & 2 :][:2])
    return math.sqrt(-2 * math.log(u0)) * (math.sin if place % 2 else math.cos)(2 * math.pi * u1)


def noise(back_end, shape, *args, dtype=torch.float32):
    out = torch.full(shape, torch.nan, dtype=dtype)
    back_end.fill_normal(out, *args)
    return out


# The known answers that Salmon et al. publish with Random123.
@pytest.mark.parametrize(
    ("counter", "key", "answer"),
    [
        ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([WORD - 1] * 4, [WORD - 1] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox_known_answers(counter, key, answer):
    assert scalar_philox(counter, key) == answer
    words = philox([torch.tensor(word) for word in counter], key[0] + WORD * key[1])
    assert [word.item() for word in words] == answer


@both_dtypes
@pytest.mark.parametrize(
    ("seed", "sample", "index", "stream", "width"),
    [
        (0, 0, 0, 0, 1),
        (1, 0, 255, 0, 2),
        (7, 5, 3, 1, 1031),
        (2**64 - 1, WORD - 3, 4 * WORD - 301, WORD - 1, 700),  # the counter's low word wraps
        (WORD, 0, 2**62 + 2, 2, 300),
    ],
)
def test_values(back_end, dtype, seed, sample, index, stream, width):
    band = torch.full((5, width + 600), torch.nan, dtype=dtype)
    out = band[1:-1, 300:-300]
    back_end.fill_normal(out, seed, 0.3, sample, index, stream)
    expected = [
        [0.3 * scalar_normal(seed, stream, sample + t, index + i) for i in range(width)]
        for t in range(3)
    ]
    tolerance = 6e-7 if dtype == torch.float32 else 2e-15
    expected = torch.tensor(expected, dtype=torch.float64)
    torch.testing.assert_close(out.double(), expected, rtol=0, atol=tolerance)
    assert (~band.isnan()).sum() == out.numel()


def test_float32_follows_float64_into_the_tails(compiled):
    single, double = (
        noise(compiled, (2, 1 << 21), 11, 1.0, dtype=dtype)
        for dtype in (torch.float32, torch.float64)
    )
    assert double.abs().max() > 4.9
    torch.testing.assert_close(single.double(), double, rtol=6e-7, atol=0)


def test_distribution(back_end):
    z = noise(back_end, (4, 1 << 17), 5, 2.0).double().flatten() / 2
    for power, mean, variance in (1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96):
        assert abs((z**power).mean() - mean) < 4 * math.sqrt(variance / len(z))
    assert scipy.stats.kstest(z.numpy(), "norm").pvalue > 1e-3


def test_independence(back_end):
    """Of neighbours, samples, seeds and streams: in the values and in their squares."""
    n = 1 << 16
    keys = [(0, 0, 0, 0), (1, 0, 0, 0), (WORD, 0, 0, 0), (0, 1, 0, 0), (0, 0, 0, 1)]
    keys += [(0, 0, lag, 0) for lag in (1, 3, 7, 256, 4 * WORD)]
    z = torch.cat([noise(back_end, (1, n), seed, 1.0, *rest) for seed, *rest in keys]).double()
    for values in z, z**2:
        assert (values.corrcoef() - torch.eye(len(z))).abs().max() < 4.5 / math.sqrt(n)


@both_dtypes
def test_chunks_and_threads_change_no_bit(back_end, dtype, set_threads):
    set_threads(1)
    whole = noise(back_end, (5, 70_001), 9, 0.01, dtype=dtype)
    set_threads(3)
    assert torch.equal(noise(back_end, whole.shape, 9, 0.01, dtype=dtype), whole)
    edges = [0, 1, 2, 7, 256, 513, 1000, 70_001]
    pieces = torch.full_like(whole, torch.nan)
    for samples in slice(0, 1), slice(1, 5):
        for start, stop in pairwise(edges):
            back_end.fill_normal(pieces[samples, start:stop], 9, 0.01, samples.start, start)
    assert torch.equal(pieces, whole)
