import ctypes
import mmap
import platform
import threading
from contextlib import contextmanager
from unittest import mock

import psutil
import pytest
import torch
from torch import nn

import fastlin
from fastlin._runtime import heap

pytestmark = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or not hasattr(ctypes.CDLL(None), "mallinfo2"),
    reason="needs glibc 2.33",
)


class Mallinfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "size a b c mapped d e f free g".split()]


def mapped_apart():
    """Whether a block too large for any hole in the heap gets pages of its own."""
    read = ctypes.CDLL(None).mallinfo2
    read.restype = Mallinfo
    before = read()
    block = torch.empty(before.free + (64 << 20), dtype=torch.uint8)
    return read().mapped - before.mapped >= block.nbytes


@contextmanager
def recycling():
    """A job that counts as large from the start."""
    with heap.Heap(True) as job:
        with mock.patch.object(heap, "_FAULTED_FIRST", 0):
            job.check()
        yield job


def test_small_jobs_never_touch_the_settings():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)), torch.randn(400, 4)
    with mock.patch.object(heap._glibc(), "mallopt") as mallopt:
        for params in ("last_layer", "all"):
            fastlin.fit(model, x, "classification", params=params).predict(x)
            fastlin.linearize(model, x, params).gram()
    assert not mallopt.called


def test_a_job_that_faults_pages_in_keeps_its_freed_memory(monkeypatch):
    faulted, seen = [0], []
    monkeypatch.setattr(heap, "_faulted", lambda: faulted[0])

    def batches():
        for _ in range(6):
            seen.append(mapped_apart())
            faulted[0] += heap._FAULTED_FIRST // 3 + 1
            yield torch.randn(5, 4)

    fastlin.fit(nn.Linear(4, 2), batches(), "classification")
    assert seen == [True] * 3 + [False] * 3 and mapped_apart()


def test_faults_are_counted_in_bytes():
    before = heap._faulted()
    pages = mmap.mmap(-1, 8 << 20, flags=mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_NOHUGEPAGE)
    pages.write(b"x" * len(pages))
    assert 8 << 20 <= heap._faulted() - before < 32 << 20


def test_a_job_with_a_bound_maps_small_blocks_and_keeps_none(monkeypatch):
    monkeypatch.setattr(heap, "_FAULTED_FIRST", 0)
    with mock.patch.object(heap._glibc(), "mallopt") as mallopt:
        fastlin.fit(nn.Linear(4, 2), torch.randn(400, 4), "classification", memory="32MiB")
    settings = [call.args for call in mallopt.call_args_list]
    bounded = [(heap._MMAP_THRESHOLD, 1 << 20), (heap._TRIM_THRESHOLD, 4 << 20)]
    assert settings == [*bounded, *heap._USUAL.items()]


def test_jobs_that_overlap_leave_the_usual_settings():
    began, may_end = threading.Event(), threading.Event()

    def other():
        with recycling():
            began.set()
            may_end.wait(30)

    with recycling():
        (thread := threading.Thread(target=other)).start()
        assert began.wait(30)
    kept = not mapped_apart()
    may_end.set()
    thread.join()
    assert kept and mapped_apart()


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
    monkeypatch.setattr(heap, "_INTERVAL", 0)
    process, lasting, seen = psutil.Process(), [], []
    with recycling() as job:
        for number in range(24):
            job.check()
            block = torch.ones((40 << 20) + (number << 18), dtype=torch.uint8)
            lasting.append(torch.empty(48 << 20, dtype=torch.uint8))
            seen.append(process.memory_info().rss)
            del block
    assert max(seen) - seen[0] < 250 << 20


@pytest.mark.parametrize(("bound", "keeps"), [(float("inf"), True), (1 << 40, False)])
def test_only_a_job_without_a_bound_keeps_memory_within_its_first_batch(monkeypatch, bound, keeps):
    monkeypatch.setattr(heap, "_FAULTED_FIRST", 0)
    with heap.Heap(True, bound) as job:
        job.anticipate()
        assert mapped_apart() != keeps
    assert mapped_apart()
