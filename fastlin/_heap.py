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
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
#: glibc raises its thresholds as large blocks are freed. These are where it stops.
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}
#: Seconds. Shorter work has freed little, and is likely to be called again.
_LONG = 0.5

_lock = threading.Lock()
_users = 0


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    return libc if hasattr(libc, "gnu_get_libc_version") else None


def _tuned_by_user() -> bool:
    named = any(
        name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_", "MALLOC_TOP_")) for name in os.environ
    )
    return named or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")


def _join(libc: ctypes.CDLL, change: int) -> None:
    global _users
    with _lock:
        _users += change
        for setting, value in (_KEEPING if _users else _USUAL).items():
            libc.mallopt(setting, value)


@contextmanager
def recycling() -> Iterator[None]:
    """Inside, freed memory is used again. After long work, it goes back to the system."""
    if (libc := _glibc()) is None or _tuned_by_user():
        yield
        return
    _join(libc, 1)
    start = time.monotonic()
    try:
        yield
    finally:
        _join(libc, -1)
        if time.monotonic() - start > _LONG:
            libc.malloc_trim(0)
