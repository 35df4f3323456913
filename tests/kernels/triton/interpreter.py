"""The worker that runs kernels in Triton's interpreter."""

import importlib
import warnings

import numpy as np
import torch


def _widened(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _mend_narrow_types():
    """Teach the interpreter to round to bfloat16 and TF32, and to multiply in them.

    It holds bfloat16 as integers and computes on those. The kernels only load, store, convert
    and multiply such tiles, and any other arithmetic on them would fail the tests.
    """
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    cast, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def cast_impl(self, source, kind):
        if (source.dtype.scalar, kind.scalar) == (tl.bfloat16, tl.float32):
            return TensorHandle(_widened(source.data), tl.float32)
        if (source.dtype.scalar, kind.scalar) == (tl.float32, tl.bfloat16):
            rounded = torch.tensor(source.data).bfloat16().view(torch.uint16)
            return TensorHandle(rounded.numpy(), tl.bfloat16)
        return cast(self, source, kind)

    def operand(tile, precision):
        if tile.dtype.scalar == tl.bfloat16:
            return TensorHandle(_widened(tile.data), tl.float32)
        if tile.dtype.scalar == tl.float32 and precision.name == "TF32":
            return TensorHandle((tile.data.view(np.int32) & -(2**13)).view(np.float32), tl.float32)
        return tile

    def create_dot(self, a, b, total, precision, *rest):
        return dot(self, operand(a, precision), operand(b, precision), total, precision, *rest)

    InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot = cast_impl, create_dot


def start():
    from fastlin._kernels import dispatch

    torch.set_num_threads(1)
    _mend_narrow_types()
    dispatch.BACK_ENDS["cpu"] = {"triton": "Triton"}


def run(module, test, arguments):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.filterwarnings("error", "fastlin:", RuntimeWarning)
        getattr(importlib.import_module(module), test)(**arguments)
