"""How kernels are declared and launched."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

#: Elements that make whole 16-byte accesses in every dtype served.
VECTOR = 8
#: As `maxnreg`, stops the assembler from spilling a few registers to make room for more programs.
ALL_REGISTERS = 255


class LaunchError(RuntimeError):
    """A kernel did not compile, or did not start. Triton's own errors are no `RuntimeError`."""


def kernel(function: Callable[..., None], unaligned: tuple[str, ...] = ()) -> Any:
    """`triton.jit` without specialisation on integers, which would recompile for new lengths.

    Nor is it specialised on the addresses of the `unaligned` tensors.
    """
    parameters = inspect.signature(function).parameters.values()
    integers = [p.name for p in parameters if p.annotation is tl.int32 or p.annotation is tl.int64]
    return triton.jit(
        function, do_not_specialize=integers, do_not_specialize_on_alignment=unaligned
    )


def launch(compiled: Any, programs: int, first: Tensor, *args: Any, **constants: Any) -> None:
    """Run on the current stream of the device of `first`.

    The grid has one axis, because the other two stop at 65,535.
    """
    if first.is_cuda and first.get_device() != torch.cuda.current_device():
        with torch.cuda.device(first.device):
            return launch(compiled, programs, first, *args, **constants)
    try:
        compiled.run(first, *args, grid=(programs,), warmup=False, **constants)
    except triton.OutOfResources:
        raise
    except (triton.TritonError, RuntimeError) as error:
        raise LaunchError(f"{type(error).__name__}: {error}") from error


def cdiv(a: int, b: int) -> int:
    """For the host, where `triton.cdiv` takes microseconds."""
    return -(-a // b)


@functools.cache
def _generation(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 9


def on_hopper(t: Tensor) -> bool:
    """Hopper multiplies tiles where they lie in shared memory, so it has room for larger ones."""
    return _generation(t.device) == 9


def vectorised(*tensors: Tensor) -> bool:
    """Whether the tensors' rows are contiguous and all start on a vector's boundary."""
    for t in tensors:
        *strides, last = t.stride()
        if last != 1 or t.data_ptr() % 16:
            return False
        for axis, stride in enumerate(strides):
            if stride % VECTOR and t.shape[axis] != 1:
                return False
    return True


def dense(t: Tensor) -> Tensor:
    """`t`, copied unless it is contiguous and starts on a vector's boundary."""
    if t.is_contiguous() and t.data_ptr() % 16 == 0:
        return t
    return t.clone(memory_format=torch.contiguous_format)


@triton.jit
def multiple(x: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """`x`, a multiple of `ALIGN`, in a form that proves it to the compiler."""
    return x // ALIGN * ALIGN


@triton.jit
def split_index(index: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`divmod` of a program's number, with the quotient wide enough for addresses."""
    return (index // size).to(tl.int64), index % size
