"""The choice of back end for each kernel call.

A back end is a module of this package with `unavailable(device) -> str | None` and any of the
kernels, under the names and signatures of their references. It returns `NotImplemented`, before
writing anything, for arguments it does not serve. Its first call on a device and dtype is compared
with the reference on a small input.
"""

import functools
import importlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import torch

from .._runtime.capture import capturing
from .._runtime.errors import warn
from .._runtime.threads import Assigned
from .probe import Probe, mismatch

P = ParamSpec("P")
R = TypeVar("R")

REFERENCE = "PyTorch"
#: Module name to display name, for each device type, in order of preference.
BACK_ENDS: dict[str, dict[str, str]] = {
    "cpu": {"cpu": "C++"},
    "cuda": {"cuda": "CUDA", "triton": "Triton"},
}
#: Every kernel's reference and probe, by name.
KERNELS: dict[str, tuple[Callable[..., Any], Probe]] = {}

_BITS: dict[object, int] = {
    torch.float64: 64,
    torch.float32: 32,
    torch.bfloat16: 16,
    torch.float16: 16,
}
_usage: ContextVar[set[tuple[str, str]] | None] = ContextVar("usage", default=None)


def logged(usage: set[tuple[str, str]]) -> Assigned:
    """Add (back end, kernel) to `usage` for each kernel that runs inside the block."""
    return Assigned(_usage, usage)


@functools.cache
def unavailable(module: str, device: torch.device) -> str | None:
    """Why a back end cannot run on `device`, or None if it can."""
    try:
        reason: str | None = importlib.import_module(f"{__package__}.{module}").unavailable(device)
    except ImportError as error:
        return str(error)
    return reason


def missing(device: torch.device) -> dict[str, str]:
    """The back ends meant for `device` that cannot run, each with the reason."""
    modules = BACK_ENDS.get(device.type, {})
    return {label: why for module, label in modules.items() if (why := unavailable(module, device))}


@functools.cache
def _announce(label: str, device: torch.device, reason: str) -> None:
    warn(f"the {label} kernels cannot run on {device} ({reason}), so slower PyTorch code does.")


@functools.cache
def choose(
    name: str, device: torch.device, dtype: torch.dtype
) -> tuple[str, Callable[..., Any]] | None:
    """The first back end that has the kernel and agrees with its reference."""
    reference, probe = KERNELS[name]
    for module, label in BACK_ENDS.get(device.type, {}).items():
        if reason := unavailable(module, device):
            _announce(label, device, reason)
            continue
        candidate = getattr(importlib.import_module(f"{__package__}.{module}"), name, None)
        if candidate is None:
            continue
        fault = mismatch(candidate, reference, probe, device, dtype)
        if fault is None:
            return label, candidate
        warn(
            f"the {label} kernel {name} failed its check on {device} in {dtype} ({fault}). "
            "Its slower PyTorch reference runs instead."
        )
    return None


def is_compiled(name: str, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a back end has the kernel, for callers with a better way than its reference."""
    return choose(name, device, dtype) is not None


def status(device: torch.device) -> dict[str, str]:
    """For each back end meant for `device`: why it cannot run, or how its float32 checks went."""
    remarks = {label: f"not live: {why}" for label, why in missing(device).items()}
    for module, label in BACK_ENDS.get(device.type, {}).items():
        if label in remarks:
            continue
        back_end = importlib.import_module(f"{__package__}.{module}")
        own = [name for name in KERNELS if hasattr(back_end, name)]
        failed = [name for name in own if not choose(name, device, torch.float32)]
        detail = f" ({back_end.describe()})" if hasattr(back_end, "describe") else ""
        remarks[label] = f"live{detail}: {len(own) - len(failed)} kernels match their references"
        remarks[label] += f"; {', '.join(failed)} do not, and are left out" if failed else ""
    return remarks


def _placement(args: tuple[Any, ...]) -> tuple[torch.device, torch.dtype]:
    """The device and the narrowest floating-point dtype among a kernel's arguments."""
    narrowest, bits = args[0], 128
    for argument in args:
        if (size := _BITS.get(getattr(argument, "dtype", None), 128)) < bits:
            narrowest, bits = argument, size
    return narrowest.device, narrowest.dtype


def kernel(probe: Probe) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make a PyTorch function the reference of a kernel. Tensors are passed by position.

    `probe(draw)` builds the small positional arguments of the first-use check.
    """

    def register(reference: Callable[P, R]) -> Callable[P, R]:
        name = reference.__name__
        KERNELS[name] = reference, probe

        @functools.wraps(reference)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            result: Any = NotImplemented
            if guard := capturing.get():  # a compiled kernel's launch passes no dispatcher
                guard.keep(args)
            if chosen := choose(name, *_placement(args)):
                label, result = chosen[0], chosen[1](*args, **kwargs)
            if result is NotImplemented:
                label, result = REFERENCE, reference(*args, **kwargs)
            if (usage := _usage.get()) is not None:
                usage.add((label, name))
            return result

        return call

    return register
