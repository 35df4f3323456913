"""How much memory there is, and getting large blocks of it."""

import contextlib
import math
import mmap
import re
import sys

import numpy as np
import psutil
import torch
from torch import Tensor

from .cgroups import headroom
from .errors import FastlinError
from .heap import mapped

#: The rest is left for the model's own forward pass and for the allocator's slack.
_DEFAULT_SHARE = 0.75
_AMPLE = 1 << 30
_HUGE_FROM = 1 << 25
#: Results smaller than this are allocated without asking how much is free.
_WORTH_CHECKING = 1 << 26


def available(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return int(min(psutil.virtual_memory().available, headroom()))


def peak(device: torch.device) -> int:
    """The most bytes ever held by tensors on a CUDA device, or else by this process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    most = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return most if sys.platform == "darwin" else 1024 * most


def budget(memory: float | str | None, device: torch.device) -> int:
    """Bytes that a job may allocate: a number, a size such as "8GB", or a share of what is free."""
    if memory is None:
        return int(_DEFAULT_SHARE * available(device))
    size = memory
    if isinstance(memory, str) and (
        match := re.fullmatch(r"(\d+\.?\d*) ?(?:([KMGT])(I?))?B", memory.strip().upper())
    ):
        number, prefix, binary = match.groups()
        size = float(number) * (1024 if binary else 1000) ** " KMGT".index(prefix or " ")
    if (
        isinstance(size, bool)
        or not isinstance(size, int | float | np.number)
        or not 0 < size < math.inf
    ):
        raise FastlinError(
            f"memory must be a number of bytes or a size like '8GB', not {memory!r}."
        )
    return min(int(size), available(device))


def heap_bound(memory: float | str | None, budget: int) -> float:
    """The `budget`, unless it is an ample default, which leaves room for the allocator's slack."""
    return math.inf if memory is None and budget >= _AMPLE else budget


def format_bytes(size: float) -> str:
    power = min(4, int(math.log10(max(size, 1))) // 3)
    return f"{size / 1000**power:.3g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"


def require(needed: int, limit: int, what: str, remedy: str) -> None:
    if needed > limit:
        raise FastlinError(
            f"{what} needs {needed:,} bytes ({format_bytes(needed)}), and {max(limit, 0):,} bytes "
            f"({format_bytes(max(limit, 0))}) are available. {remedy}."
        )


def require_free(needed: int, device: torch.device, what: str, remedy: str) -> None:
    """Raise unless `needed` bytes are free now. For results, which the budget does not cover."""
    if needed > _WORTH_CHECKING:
        require(needed, available(device), what, remedy)


def zeros(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, what: str, remedy: str
) -> Tensor:
    """A result of zeros, or an error that names `what` if it does not fit."""
    require_free(math.prod(shape) * dtype.itemsize, device, what, remedy)
    return allocate(shape, dtype, device, zero=True)


def allocate(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, *, zero: bool
) -> Tensor:
    """A new tensor. On Linux a large one is mapped in huge pages, which torch never asks for."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _HUGE_FROM or sys.platform != "linux":
        return (torch.zeros if zero else torch.empty)(shape, dtype=dtype, device=device)
    try:
        zeros = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"{format_bytes(size)} could not be allocated") from error
    with contextlib.suppress(OSError):  # a kernel without huge pages
        zeros.madvise(mmap.MADV_HUGEPAGE)
    mapped.add(zeros)
    return torch.frombuffer(zeros, dtype=dtype).view(shape)
