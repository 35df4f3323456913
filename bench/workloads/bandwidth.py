"""Each kernel against its PyTorch reference and the device's measured copy bandwidth."""

import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fastlin import _kernels
from fastlin._kernels.dispatch import KERNELS

from ..harness.isolation import FAILED, OK, describe
from ..harness.measure import prepare, seconds
from .operands import Operands, Workload, workloads

#: Relative to the norm of the reference's result. Sums here run over millions of terms.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 3e-2}


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _time(work: Callable[[], object], device: torch.device) -> float:
    """Seconds a call, timed in bursts of about 10 ms so that launches overlap with the work."""
    calls = max(1, min(50, int(0.01 / seconds(work, device))))

    def burst() -> None:
        for _ in range(calls):
            work()

    return statistics.median(seconds(burst, device) for _ in range(3)) / calls


def measure_kernel(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    workload: Workload,
    draw: Operands,
    copy_rate: float,
) -> dict[str, Any]:
    """Times are given only if the kernel matches its reference on these operands."""
    ours, written = workload.operands(draw), workload.written
    theirs = (*(tensor.clone() for tensor in ours[:written]), *ours[written:])
    usage: set[tuple[str, str]] = set()
    with _kernels.logged(usage):
        got = _tensors((kernel(*ours), ours[:written]))
    expected = _tensors((reference(*theirs), theirs[:written]))
    pairs = zip(got, expected, strict=True)
    error = torch.stack([(a.float() - b).norm() / b.float().norm() for a, b in pairs]).max().item()
    found = {"back_end": " + ".join(sorted(label for label, _ in usage)), "error": error}
    if not error <= _TOLERANCE[draw.dtype]:
        return found | {"status": FAILED, "reason": f"off by {error:.2g} from its reference"}
    moved = sum(t.nbytes for t in _tensors(ours) + got)
    if workload.traffic:
        moved = workload.traffic(*ours)
    took = _time(functools.partial(kernel, *ours), draw.device)
    return found | {
        "status": OK,
        "seconds": took,
        "reference_seconds": _time(functools.partial(reference, *theirs), draw.device),
        "bytes": moved,
        "copy_bytes_per_second": copy_rate,
        "share_of_copy": moved / took / copy_rate,
    }


def run_kernels(device: torch.device, small: bool) -> Iterator[dict[str, Any]]:
    """A job that yields a record for each kernel and dtype. Bytes count reads and writes."""
    prepare(device)
    source = torch.ones(1 << (16 if small else 28), device=device)
    target = source.clone()
    copy_rate = 2 * source.nbytes / _time(functools.partial(target.copy_, source), device)
    del source, target
    for dtype in (torch.float32, torch.bfloat16):
        for name, workload in workloads(small).items():
            if workload.state_only and dtype != torch.float32:
                continue
            pair = getattr(_kernels, name), KERNELS[name][0]
            try:
                found = measure_kernel(*pair, workload, Operands(device, dtype), copy_rate)
            except Exception as error:  # one kernel's failure must not cost the others' figures
                found = {"status": FAILED, "reason": describe(error)}
            yield {"kernel": name, "dtype": str(dtype).removeprefix("torch."), **found}
