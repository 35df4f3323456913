"""How much memory there is, and getting large blocks of it."""

import contextlib
import math
import mmap
import re
import sys
from collections.abc import Callable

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
#: Bytes in torch's CUDA cache that are worth releasing, to measure a job's own peak.
_WORTH_RELEASING = 1 << 28


def available(device: torch.device) -> int:
    if device.type != "cuda":
        return int(min(psutil.virtual_memory().available, headroom()))
    index = torch.cuda.current_device() if device.index is None else device.index
    (free, total), stats = torch.cuda.mem_get_info(index), torch.cuda.memory_stats(index)
    # A free piece of a block that is partly in use cannot be given back for a large allocation.
    held = stats["allocated_bytes.all.current"] + stats["inactive_split_bytes.all.current"]
    allowed = torch.cuda.get_per_process_memory_fraction(index) * total
    return max(0, int(min(free + stats["reserved_bytes.all.current"], allowed) - held))


def watch_peak(device: torch.device) -> Callable[[], int]:
    """A function that gives the most bytes held by tensors on a CUDA device from now on.

    Torch's own mark belongs to the user, and is not reset. While that stays above the job's, the
    answer is an upper bound: what torch has reserved. Elsewhere it is the process's lifetime peak.
    """
    if device.type != "cuda":
        return _process_peak
    before = torch.cuda.memory_stats(device)
    in_use = before["allocated_bytes.all.current"]
    if before["reserved_bytes.all.current"] - in_use >= _WORTH_RELEASING:
        torch.cuda.empty_cache()
        before = torch.cuda.memory_stats(device)

    def peak() -> int:
        now = torch.cuda.memory_stats(device)
        added = now["reserved_bytes.all.allocated"] - before["reserved_bytes.all.allocated"]
        # The cudaMallocAsync back end does not count what it adds.
        most = max(before["reserved_bytes.all.current"] + added, now["reserved_bytes.all.current"])
        return int(min(now["allocated_bytes.all.peak"], most))

    return peak


def _process_peak() -> int:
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


def column_multiple(device: torch.device) -> int:
    """Return the multiple of entries at which rows must start for `device` to vectorise reads."""
    return 1 if device.type == "cpu" else 8


def row_stride(width: int, device: torch.device) -> int:
    return width + -width % column_multiple(device)


def allocate_padded(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, *, zero: bool
) -> Tensor:
    """Allocate a tensor. A matrix has its rows `row_stride` apart, so may not be contiguous."""
    if len(shape) != 2 or (stride := row_stride(shape[1], device)) == shape[1]:
        return allocate(shape, dtype, device, zero=zero)
    matrix = torch.empty_strided(shape, (stride, 1), dtype=dtype, device=device)
    return matrix.zero_() if zero else matrix


def padded(matrix: Tensor, device: torch.device) -> Tensor:
    """`matrix` on `device`, with its rows a `row_stride` apart. It is copied only if need be."""
    if matrix.device == device and matrix.stride(0) % column_multiple(device) == 0:
        return matrix
    return allocate_padded(matrix.shape, matrix.dtype, device, zero=False).copy_(matrix)
