"""Keeping freed memory in the C library's heap while a fit or a prediction runs.

glibc maps each large tensor afresh and unmaps it when it is freed. A sweep goes through hundreds,
and faulting their pages in can take as long as the arithmetic.
"""

import ctypes
import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from mmap import mmap

import psutil

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
#: glibc raises its thresholds as large blocks are freed. These are where it stops.
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}
_VARIABLES = "MALLOC_MMAP_MAX_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"
#: Bytes of growth that are not worth returning, and seconds between looks.
_SLACK, _INTERVAL = 64 << 20, 0.02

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


class _Recycler:
    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        #: Resident bytes before the work or just after a trim, and a batch later.
        self._bare, self._working = 0, 0
        self._looks, self._due = 0, 0.0

    def join(self, libc: ctypes.CDLL, change: int) -> None:
        with self._lock:
            if not self._users:
                self._bare, self._looks, self._due = _resident(), 0, 0.0
            self._users += change
            for setting, value in (_KEEPING if self._users else _USUAL).items():
                libc.mallopt(setting, value)
            if not self._users and _resident() > self._bare + _SLACK:
                libc.malloc_trim(0)

    def tidy(self) -> None:
        """Call before each batch. Small blocks that last can split the holes that large ones
        leave, and the heap then grows with every batch. Past one batch's needs, it is trimmed.
        """
        if not self._users or time.monotonic() < self._due or (libc := _glibc()) is None:
            return
        resident, self._looks = _resident(), self._looks + 1
        if self._looks <= 2:
            self._working = resident
        elif resident > self._working + max(_SLACK, (self._working - self._bare) // 4):
            libc.malloc_trim(0)
            self._bare, self._looks = _resident(), 1
        self._due = time.monotonic() + _INTERVAL

    def release(self, size: int) -> None:
        """Call after work that will not come again has freed about `size` bytes."""
        if size > _SLACK and (libc := _glibc()):
            libc.malloc_trim(0)
            self._looks = 0


_recycler = _Recycler()
tidy, release = _recycler.tidy, _recycler.release


@contextmanager
def recycling() -> Iterator[None]:
    """Inside, freed memory is used again. Afterwards, it goes back to the system."""
    if (libc := _glibc()) is None or _tuned_by_user():
        yield
        return
    _recycler.join(libc, 1)
    try:
        yield
    finally:
        _recycler.join(libc, -1)
