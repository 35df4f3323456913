"""Keeping freed memory in the C library's heap while a large job runs, or else giving it back.

glibc maps each large tensor afresh and unmaps it when it is freed. A sweep goes through hundreds,
and faulting their pages in can take as long as the arithmetic. Its settings are the process's and
cannot be read back, so they are changed only once a job is seen to be losing time in this way.

Blocks of up to 32 MB it may keep of its own accord, and their holes can come to several times a
small budget. So a job with a bound has them mapped as well.
"""

import ctypes
import functools
import math
import os
import sys
import time
import weakref
from mmap import PAGESIZE, mmap

import psutil

from .threads import reference_counted
from .undo import Undo

if sys.platform == "linux":
    import resource

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
#: glibc raises its thresholds as large blocks are freed. These are where it stops.
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}
_VARIABLES = "MALLOC_MMAP_MAX_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"
#: Bytes of growth that are not worth returning, and seconds between looks.
_NEGLIGIBLE, _INTERVAL = 64 << 20, 0.02
#: Bytes of pages that a job's own thread faults in before the settings change.
_FAULTED_FIRST = 64 << 20
#: Under a bound, as parts of it: the largest block in the heap, and the freed memory that is kept.
_BLOCK_PARTS, _KEPT_PARTS = 32, 8
_SMALLEST_MAPPED = 64 << 10

#: Blocks outside the heap, whose pages must not be taken for its growth.
mapped: weakref.WeakSet[mmap] = weakref.WeakSet()


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    return libc if hasattr(libc, "gnu_get_libc_version") else None


def _tuned_by_user() -> bool:
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    return any(name in os.environ for name in _VARIABLES) or "glibc.malloc" in tunables


def _resident() -> int:
    return int(psutil.Process().memory_info().rss) - sum(map(len, list(mapped)))


def _faulted() -> int:
    """The bytes of the pages that this thread has faulted in. Others may not be the job's."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt * PAGESIZE


@reference_counted
def _usual_settings_afterwards(undo: Undo) -> None:
    libc = _glibc()
    assert libc is not None
    undo += (functools.partial(libc.mallopt, *setting) for setting in reversed(_USUAL.items()))


class Heap(Undo):
    """A job's use of the heap, as a context. The job calls `check` before each batch."""

    def __init__(self, on_cpu: bool, bound: float = math.inf) -> None:
        """With a `bound`, freed memory is held to a small part of it."""
        self._bound, self._faulted_lately = bound, 0
        self._libc = _glibc() if on_cpu else None
        self._faulted_before = _faulted() if self._libc else 0
        #: Resident bytes at the last trim, and a batch later. None until freed memory is kept.
        self._bare: int | None = None
        self._working, self._checks, self._due = 0, 0, 0.0

    def __enter__(self) -> "Heap":
        if self._libc is not None and self._bound < math.inf and not _tuned_by_user():
            block = max(_SMALLEST_MAPPED, int(self._bound) // _BLOCK_PARTS)
            wanted = {_MMAP_THRESHOLD: block, _TRIM_THRESHOLD: int(self._bound) // _KEPT_PARTS}
            self._set({name: min(size, _USUAL[name]) for name, size in wanted.items()})
        return self

    def _set(self, settings: dict[int, int]) -> None:
        assert self._libc is not None
        _usual_settings_afterwards(self)
        for setting in settings.items():
            self._libc.mallopt(*setting)

    def check(self) -> None:
        """Start keeping freed memory if the job would gain; after that, trim a growing heap.

        Small blocks that last can split the holes that large ones leave, so that the heap grows
        with every batch.
        """
        if self._libc is None or time.monotonic() < self._due:
            return
        if self._bare is None:
            before, self._faulted_lately = self._faulted_lately, _faulted() - self._faulted_before
            # What the last batch faulted in is the most that keeping its memory could hold.
            affordable = self._faulted_lately - before <= self._bound / _KEPT_PARTS
            affordable &= self._bound > _KEPT_PARTS * _NEGLIGIBLE
            if self._faulted_lately < _FAULTED_FIRST or not affordable or _tuned_by_user():
                return
            self.append(functools.partial(self._libc.malloc_trim, 0))
            self._set(_KEEPING)
            self._bare = _resident()
        resident, self._checks = _resident(), self._checks + 1
        if self._checks <= 2:
            self._working = resident
        elif resident > self._working + max(_NEGLIGIBLE, (self._working - self._bare) // 4):
            self._libc.malloc_trim(0)
            self._bare, self._checks = _resident(), 1
        self._due = time.monotonic() + _INTERVAL

    def anticipate(self) -> None:
        """Call `check` part of the way through a first batch, so that its other sweeps gain.

        A job with a bound waits, since only a whole batch shows how much would be kept.
        """
        if self._bare is None and self._bound == math.inf:
            self.check()
            self._checks, self._due = 0, 0.0

    def release(self, size: int) -> None:
        """Give back about `size` freed bytes, after work that will not come again."""
        if self._libc is not None and size > _NEGLIGIBLE:
            self._libc.malloc_trim(0)
            self._checks = 0
