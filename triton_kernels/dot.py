"""Tile products on the tensor cores, at the precision that torch is set to."""

import torch
import triton
import triton.language as tl


def precision(dtype: torch.dtype) -> str:
    """The `input_precision` of products in the working dtype.

    Where torch forbids TF32, operands are split in two and multiplied in three passes. That keeps
    about 22 bits, and is how torch's own fused float32 attention uses the tensor cores.
    """
    if dtype != torch.float32:
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


@triton.jit
def _thirds(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Three bfloat16 tiles that sum to a float32 one, smallest first."""
    high = x.to(tl.bfloat16)
    rest = x - high.to(tl.float32)
    middle = rest.to(tl.bfloat16)
    return (rest - middle.to(tl.float32)).to(tl.bfloat16), middle, high


@triton.jit
def add_product(total: tl.tensor, a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`total + a b` for long sums. A float32 tile beside a bfloat16 one keeps all its digits."""
    if a.dtype == b.dtype:
        product = tl.dot(a, b, input_precision=PRECISION, out_dtype=total.dtype)
    elif a.dtype == tl.float32:
        low, middle, high = _thirds(a)
        product = tl.dot(high, b, tl.dot(middle, b, tl.dot(low, b)))
    else:
        low, middle, high = _thirds(b)
        product = tl.dot(a, high, tl.dot(a, middle, tl.dot(a, low)))
    # Tensor cores truncate as they accumulate, which biases a sum of millions of squares. The
    # compiler would fold a plain addition into the product; it leaves this rounded one alone.
    return tl.fma(product, tl.full(total.shape, 1, total.dtype), total)
