"""Tensors set among guard values, and a way to call kernels on them."""

import importlib
import math
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

BF16, F32, F64 = torch.bfloat16, torch.float32, torch.float64
_BAND = 64
#: A NaN of its own in each size, so that a stray store of any value shows, NaN included.
_GUARDS = {2: (torch.int16, 0x7FC5), 4: (torch.int32, 0x7FC00005), 8: (torch.int64, 2**63 - 5)}


def dtypes(*kinds):
    return pytest.mark.parametrize("dtype", kinds, ids=lambda kind: str(kind)[6:])


def back_end():
    return importlib.import_module("fastlin._kernels.triton")


@contextmanager
def matmul_precision(name):
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = name
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


@contextmanager
def _waiting(mode):
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def error(got, expected):
    """Relative to the largest expected entry."""
    assert got.shape == expected.shape, (got.shape, expected.shape)
    return ((exact(got) - expected).abs().max() / expected.abs().max()).item()


def assert_close(got, expected, tolerance):
    assert (gap := error(got, expected)) <= tolerance, f"off by {gap:.3g}"


def exact(t):
    """A copy on the CPU, in float64 unless it holds indices."""
    return None if t is None else t.to("cpu", t.dtype if t.dtype == torch.int64 else F64, copy=True)


class Arena:
    """A stray read of its tensors gives NaN, and `call` notices a stray write."""

    def __init__(self, device, dtype):
        self.device, self.dtype, self.wide = device, dtype, torch.promote_types(dtype, F32)
        self._generator = torch.Generator().manual_seed(0)
        self._buffers = []

    def blank(self, *shape, dtype, gap=0, shift=0):
        """NaNs, with `gap` guards after each row, and `shift` elements off alignment."""
        integer, guard = _GUARDS[dtype.itemsize]
        padded = (*shape[:-1], shape[-1] + gap)
        size = math.prod(padded) + shift + 2 * _BAND
        bits = torch.full((size,), guard, dtype=integer, device=self.device)
        outside = torch.ones_like(bits, dtype=torch.bool)

        def inner(flat):
            return flat[_BAND + shift : -_BAND].view(padded)[..., : shape[-1]]

        inner(outside).fill_(False)
        self._buffers.append((bits, outside, guard))
        return inner(bits.view(dtype))

    def normal(self, *shape, dtype=None, **layout):
        values = torch.randn(shape, generator=self._generator, dtype=F64)
        return self.blank(*shape, dtype=dtype or self.dtype, **layout).copy_(values)

    def state(self, *shape, **layout):
        return self.normal(*shape, dtype=self.wide, **layout)

    @contextmanager
    def _never_waiting(self):
        """A wait for the card raises, unless it is for a table that is copied there once."""
        if self.device.type != "cuda":
            yield
            return
        upload = back_end()._upload

        def excused(*args):
            with _waiting("default"):
                return upload(*args)

        with _waiting("error"), mock.patch.object(back_end(), "_upload", excused):
            yield

    def call(self, kernel, *args):
        """Run a kernel, which must serve the call. What it allocates is guarded as well."""

        def new_empty(like, *shape, dtype=None, device=None):
            if device is not None:  # the interpreter's own
                return torch.empty(*shape, dtype=like.dtype, device=device)
            shape = shape[0] if isinstance(shape[0], tuple) else shape
            return self.blank(*shape, dtype=dtype or like.dtype)

        with mock.patch.object(torch.Tensor, "new_empty", new_empty), self._never_waiting():
            result = getattr(back_end(), kernel)(*args)
        assert result is not NotImplemented, "declined"
        self.check_guards()
        return result

    def check_guards(self):
        for bits, outside, guard in self._buffers:
            assert (bits[outside] == guard).all(), "a guard band was written"
