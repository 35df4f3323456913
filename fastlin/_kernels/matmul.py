"""Plain matrix products, through whichever of torch's libraries is the faster on this machine."""

import functools
import math
import threading
from contextvars import ContextVar
from timeit import timeit

import torch
from torch import Tensor

from .._runtime.threads import Assigned
from .dispatch import is_compiled
from .reference.matrices import live_positions, matrix_product

#: Below this many multiply-adds, oneDNN's set-up costs more than it saves.
_ONEDNN_FROM = 1 << 24
#: From this many entries, as in a vocabulary's, oneDNN reads a matrix sooner even for a few rows.
_LARGE_MATRIX = 1 << 23
#: oneDNN must be this many times as fast, so that noise does not decide between near equals.
_MARGIN = 1.3
#: oneDNN is slower on a row-major right operand. From this many rows, the C++ kernel then beats it.
_OWN_FROM = 256 if torch.backends.cpu.get_cpu_capability().startswith("AVX") else math.inf
#: The multiply-adds in one example's product from which leaving positions out repays the calls.
_THINNED_FROM = 1 << 23
_HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_linear_pointwise")
_imposed: ContextVar[str | None] = ContextVar("library", default=None)
_measuring = threading.Lock()
_SUMMED_AT_ONCE = 1 << 12


def _by_onednn(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    bias = None if bias is None else bias.contiguous()
    weight = b.T if b.is_contiguous() or b.T.is_contiguous() else b.contiguous().T
    flat = a.reshape(-1, len(b)).contiguous()
    out: Tensor = torch.ops.mkldnn._linear_pointwise(flat, weight, bias, "none", [], "")
    return out.view(*a.shape[:-1], -1)


@functools.cache
def _onednn_wins() -> bool:
    """Whether oneDNN's product is clearly faster than torch's on a transformer's weight."""
    uncast = torch.autocast("cpu", enabled=False)
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), uncast:  # no modes
        a, b = (torch.ones(rows, 768, dtype=torch.float32, device="cpu") for rows in (256, 768))
        for weight in b, b.T:  # the minima leave out the first round, in which the libraries set up
            calls = [functools.partial(mm, a, weight) for mm in (torch.matmul, _by_onednn)]
            seconds = [timeit(call, number=1) for call in calls * 8]
            if min(seconds[::2]) <= _MARGIN * min(seconds[1::2]):
                return False
    return True


def measured_library() -> str:
    """The faster library for large float32 products, "oneDNN" or "default". It is timed once."""
    if not (_HAS_ONEDNN and torch.backends.mkldnn.enabled):
        return "default"
    with _measuring:
        return "oneDNN" if _onednn_wins() else "default"


def using_library(name: str) -> Assigned:
    """In this thread, use `name` in place of the measured library, if it is present and enabled."""
    return Assigned(_imposed, name if _HAS_ONEDNN else "default")


def takes_onednn(like: Tensor, rows: int, inner: int, columns: int) -> bool:
    """Whether `matmul` sends a product of these sizes to oneDNN."""
    return (
        rows * inner * columns >= _ONEDNN_FROM
        and min(inner, columns) >= 32
        and rows >= (2 if inner * columns >= _LARGE_MATRIX else 32)
        and like.dtype == torch.float32
        and like.device.type == "cpu"
        and bool(torch.backends.mkldnn.enabled)
        and (_imposed.get() or measured_library()) == "oneDNN"
    )


def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """`a` (..., K) times `b` (K, B), plus `bias` (B,), in one product. Autograd does not see it."""
    if not takes_onednn(a, rows := a.numel() // max(1, b.shape[0]), *b.shape):
        return a @ b if bias is None else (a @ b).add_(bias)
    if rows >= _OWN_FROM and b.is_contiguous() and is_compiled("matrix_product", a.device, a.dtype):
        return matrix_product(a.reshape(rows, -1), b, bias).view(*a.shape[:-1], -1)
    return _by_onednn(a, b, bias)


def occupied(g: Tensor, columns: int) -> Tensor | None:
    """The `live_positions` of `g` (W, N, S, K), if a product with `columns` columns gains by them.

    Padding, and positions that a head does not read, have cotangents of exactly zero. Finding them
    would stall an accelerator, so this is for the CPU.
    """
    if not g.is_cpu or columns < 128 or g.numel() * columns < _THINNED_FROM * max(1, g.shape[1]):
        return None
    live = live_positions(g)
    return live if int(live.count_nonzero()) <= 0.85 * live.numel() else None


def shared_right(a: Tensor, stack: Tensor) -> Tensor:
    """`a` (R, K) times each of `stack` (T, K, B): (T, R, B)."""
    if not takes_onednn(a, len(a), *stack.shape[1:]):
        return torch.bmm(a.expand(len(stack), *a.shape), stack)
    out = a.new_empty(len(stack), len(a), stack.shape[2])
    for result, b in zip(out, stack, strict=True):
        result.copy_(matmul(a, b))
    return out


def long_products(a: Tensor, b: Tensor) -> Tensor:
    """The dot products of `a` (T, N, K) with `b` (C, N, K), for each n: (T, N, C).

    cuBLAS gives each of the few results to one multiprocessor, so there the sums are cut short.
    """
    _, count, length = a.shape
    pieces = 1 if a.is_cpu or length < _SUMMED_AT_ONCE else math.gcd(length, 64)
    left, right = (t.reshape(len(t), count * pieces, length // pieces) for t in (a, b))
    products = torch.bmm(left.transpose(0, 1), right.permute(1, 2, 0))
    if pieces > 1:
        wide = torch.promote_types(a.dtype, torch.float32)
        products = products.unflatten(0, (count, pieces)).sum(1, dtype=wide)
    return products.transpose(0, 1)


def add_products(out: Tensor, stack: Tensor, b: Tensor) -> None:
    """To each of `out` (T, A, B), add the transpose of each of `stack` (T, R, A) times `b` (R, B).

    `out` may be of a wider dtype, and may have unit stride along either A or B.
    """
    left, right = stack.mT, b.expand(len(stack), *b.shape)
    if out.stride(2) != 1:
        out, left, right = out.mT, right.mT, stack
    if out.dtype == b.dtype and not takes_onednn(b, out.shape[1], len(b), out.shape[2]):
        out.baddbmm_(left, right)
    else:
        for total, x, y in zip(out, left, right, strict=True):
            total += matmul(x, y)


def norms(rows: Tensor) -> Tensor:
    """Each row's norm, (T,). torch's own adds in one run, and is 0.4% off at 40 million terms."""
    whole = rows.shape[1] // _SUMMED_AT_ONCE * _SUMMED_AT_ONCE
    pieces = rows[:, :whole].unflatten(1, (whole // _SUMMED_AT_ONCE, _SUMMED_AT_ONCE)).norm(dim=2)
    return torch.cat((pieces, rows[:, whole:]), 1).square().sum(1).sqrt()
