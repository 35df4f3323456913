import ctypes
import platform

import psutil
import pytest
import torch

from fastlin._heap import recycling, tidy

pytestmark = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or not hasattr(ctypes.CDLL(None), "mallinfo2"),
    reason="needs glibc 2.33",
)


class Heap(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "size a b c mapped d e f free g".split()]


def mapped_apart():
    """Whether a block too large for any hole in the heap gets pages of its own."""
    read = ctypes.CDLL(None).mallinfo2
    read.restype = Heap
    before = read()
    block = torch.empty(before.free + (64 << 20), dtype=torch.uint8)
    return read().mapped - before.mapped >= block.nbytes


def test_the_heap_is_kept_until_the_last_user_leaves():
    assert mapped_apart()
    with pytest.raises(KeyboardInterrupt), recycling():
        with recycling():
            assert not mapped_apart()
        assert not mapped_apart()
        raise KeyboardInterrupt
    assert mapped_apart()


def test_the_user_s_own_settings_are_left_alone(monkeypatch):
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "131072")
    with recycling():
        assert mapped_apart()


def test_holes_that_cannot_be_reused_do_not_pile_up(monkeypatch):
    """Each block is larger than the last, and an untouched one keeps their holes apart."""
    monkeypatch.setattr("fastlin._heap._INTERVAL", 0)
    process, lasting, seen = psutil.Process(), [], []
    with recycling():
        for number in range(24):
            tidy()
            block = torch.ones((40 << 20) + (number << 18), dtype=torch.uint8)
            lasting.append(torch.empty(48 << 20, dtype=torch.uint8))
            seen.append(process.memory_info().rss)
            del block
    assert max(seen) - seen[0] < 250 << 20
