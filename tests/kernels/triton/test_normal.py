"""The noise is the reference's stream."""

import pytest
import torch

from fastlin._kernels.dispatch import KERNELS
from tests.kernels.triton.arena import F32, F64, Arena, assert_close, dtypes


@dtypes(F32, F64)
@pytest.mark.parametrize(
    ("width", "seed", "first_sample", "first_index", "stream"),
    [
        (1, 0, 0, 0, 0),
        (1024, 1, 1, 1, 1),
        (2051, 2**31 + 7, 5, 2**31 + 2, 2),
        (1023, 2**63 + 5, 2**31 - 1, 2**34 - 501, 2**32 - 1),
        (37, 2**64 - 1, 2**32 - 3, 2**62 + 3, 0),
    ],
)
def test_same_stream(device, dtype, width, seed, first_sample, first_index, stream):
    arena, expected = Arena(device, dtype), torch.empty(3, width, dtype=F64)
    out = arena.blank(3, width, dtype=dtype, gap=5, shift=1)
    arguments = seed, 0.3, first_sample, first_index, stream
    KERNELS["fill_normal"][0](expected, *arguments)
    arena.call("fill_normal", out, *arguments)
    assert_close(out, expected, 2e-6 if dtype == F32 else 1e-14)
