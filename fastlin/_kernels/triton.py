"""The Triton back end: which calls its kernels serve.

Sizes are declined where the reference's cuBLAS calls should be the faster. The limits, and the
tiles of the sweeps and the factored kernels, come from timings on an H100.

A call can be captured in a CUDA graph once one like it has run: the small tables that it needs are
copied to the device the first time, and are never freed.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, ParamSpec

import torch
import triton
from torch import Tensor

from .._runtime.errors import summary, warn
from .._triton import advance as _advance
from .._triton import attention, noise, products, sketch, update
from .._triton import factored_accumulate as _factored_accumulate
from .._triton import factored_cross as _factored_cross
from .._triton import factored_products as _factored_products
from .._triton import features as _features
from .._triton.columns import TILE, Columns
from .._triton.dot import precision
from .._triton.factors import layout
from .._triton.launch import VECTOR, LaunchError, cdiv
from .segments import Segments
from .sketching import products_fit, rows_fit, separate_rows, units_fit

P = ParamSpec("P")

_OLDEST = (3, 6)
#: The state's dtype for each working dtype.
_STATE = {torch.bfloat16: torch.float32, torch.float32: torch.float32, torch.float64: torch.float64}


def unavailable(device: torch.device) -> str | None:
    if tuple(int(part) for part in triton.__version__.split(".")[:2]) < _OLDEST:
        return f"Triton {triton.__version__} is older than {_OLDEST[0]}.{_OLDEST[1]}"
    if device.type == "cpu" and triton.knobs.runtime.interpret:
        return None
    if device.type != "cuda" or torch.version.hip is not None:
        return "the Triton kernels need an NVIDIA GPU"
    if not torch.cuda.is_available():
        return "torch finds no CUDA device"
    if (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        return f"compute capability {capability[0]}.{capability[1]} is below 8.0"
    return None


def _if_it_fits(function: Callable[P, Any]) -> Callable[P, Any]:
    """Decline a tile that is too large for the card, which Triton finds before it launches."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Any:
        try:
            return function(*args, **kwargs)
        except triton.OutOfResources:
            return NotImplemented

    return call


def _if_it_compiles(function: Callable[P, Any]) -> Callable[P, Any]:
    """Decline every call from the first that cannot be launched, with one warning.

    Only for a function whose operands are written by its last launch alone.
    """
    failed = False

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Any:
        nonlocal failed
        try:
            return NotImplemented if failed else function(*args, **kwargs)
        except LaunchError as error:
            failed = True
            warn(
                f"the Triton kernel {function.__name__} failed ({summary(error)}). "
                "Its slower PyTorch reference runs instead."
            )
            return NotImplemented

    return call


def _typed(state: Sequence[Tensor], working: Sequence[Tensor]) -> bool:
    """Whether the tensors are not empty, share a device, and have dtypes that go together."""
    dtype, device = working[0].dtype, working[0].device
    for tensors, wanted in (working, dtype), (state, _STATE.get(dtype)):
        for t in tensors:
            if t.dtype != wanted or t.device != device or not t.numel():
                return False
    return dtype in _STATE


def _unit_stride(t: Tensor, axis: int) -> bool:
    return t.shape[axis] == 1 or t.stride(axis) == 1


def _covers(states: Sequence[Tensor], segments: Segments) -> bool:
    return segments.width > 0 and all(
        t.dim() == 2
        and t.shape[0] == states[0].shape[0]
        and 0 <= segments.ranges[0][0]
        and segments.ranges[-1][1] <= t.shape[1]
        and _unit_stride(t, 1)
        for t in states
    )


def _upload(table: Tensor, device: torch.device) -> Tensor:
    """Copy `table` to `device`, and wait for the copy, so that any stream may read it."""
    return table.to(device)


@functools.cache
def _columns(segments: Segments, device: torch.device, rows: bool = True) -> Columns:
    bulk, ragged = segments.tiles(TILE, VECTOR, rows)
    every = _upload(torch.cat((bulk, ragged)), device)
    if len(bulk) and len(ragged):
        return Columns(every, ((every[: len(bulk)], VECTOR), (_upload(ragged, device), 1)))
    return Columns(every, ((every, VECTOR if len(bulk) else 1),))


@functools.cache
def _edges(bounds: tuple[int, ...], device: torch.device) -> Tensor:
    return _upload(torch.tensor(bounds, dtype=torch.int64, device="cpu"), device)


def _bandwidth_bound(height: int, rows: Tensor, writes: bool = False) -> bool:
    """Whether a product of `rows` with `height` others is skinny enough for a sweep.

    The reference has to convert bfloat16 rows piece by piece, so it takes over later from those.
    """
    limits = {torch.float64: 32, torch.float32: 64 if writes else 256, torch.bfloat16: 1024}
    return min(height, rows.shape[0]) <= limits[rows.dtype]


def _sweeps(
    states: Sequence[Tensor], coefficients: Sequence[Tensor], rows: Tensor, segments: Segments
) -> bool:
    return (
        _typed((*states, *coefficients), (rows,))
        and _covers(states, segments)
        and rows.shape[1:] == (segments.width,)
        and _unit_stride(rows, 1)
        and all(t.shape == (states[0].shape[0], rows.shape[0]) for t in coefficients)
        and _bandwidth_bound(states[0].shape[0], rows, writes=bool(coefficients))
    )


@_if_it_fits
def row_products(offsets: Tensor, rows: Tensor, segments: Segments) -> Any:
    if not _sweeps((offsets,), (), rows, segments):
        return NotImplemented
    return products.row_products(offsets, rows, _columns(segments, rows.device))


@_if_it_fits
def block_products(offsets: Tensor, velocity: Tensor, rows: Tensor, segments: Segments) -> Any:
    if not (_sweeps((offsets, velocity), (), rows, segments) and _bandwidth_bound(len(rows), rows)):
        return NotImplemented
    return products.block_products(offsets, velocity, rows, _columns(segments, rows.device))


@_if_it_fits
def row_accumulate(state: Tensor, coefficients: Tensor, rows: Tensor, segments: Segments) -> Any:
    if not _sweeps((state,), (coefficients,), rows, segments):
        return NotImplemented
    update.row_accumulate(state, coefficients, rows, _columns(segments, rows.device))


@_if_it_fits
def row_step(
    offsets: Tensor,
    velocity: Tensor,
    coefficients: Tensor,
    rows: Tensor,
    segments: Segments,
    lr: float,
    momentum: float,
) -> Any:
    if not _sweeps((offsets, velocity), (coefficients,), rows, segments):
        return NotImplemented
    columns = _columns(segments, rows.device)
    update.row_step(offsets, velocity, coefficients, rows, columns, lr, momentum)


@_if_it_fits
def block_update(
    offsets: Tensor,
    velocity: Tensor,
    to_offsets: Tensor,
    to_velocity: Tensor,
    rows: Tensor,
    segments: Segments,
    a: float,
    b: float,
) -> Any:
    if not _sweeps((offsets, velocity), (to_offsets, to_velocity), rows, segments):
        return NotImplemented
    columns = _columns(segments, rows.device)
    update.block_update(offsets, velocity, to_offsets, to_velocity, rows, columns, a, b)


def advance(offsets: Tensor, velocity: Tensor, segments: Segments, a: float, b: float) -> Any:
    states = offsets, velocity
    if not (_typed(states, states) and _covers(states, segments)):
        return NotImplemented
    _advance.advance(offsets, velocity, _columns(segments, offsets.device, rows=False), a, b)


def _factors(weights: Tensor, left: Tensor, right: Tensor) -> bool:
    """Whether a fused product is valid, and should beat a plain one with its intermediate."""
    if not (
        _typed((weights,), (left, right))
        and weights.dtype == torch.float32
        and (weights.dim(), left.dim()) == (3, 4)
        and left.shape[3] == weights.shape[1]
        and right.shape == (*left.shape[1:3], weights.shape[2])
        and (_unit_stride(weights, 1) or _unit_stride(weights, 2))
    ):
        return False
    positions, width = right.shape[0] * right.shape[1], right.shape[2]
    if left.shape[0] > 32 or positions >= 2**30:
        return False
    # Fusing saves traffic on the intermediate and on the weights. Arithmetic dwarfs the first
    # where the input is wide and the second where positions are many; without vector accesses,
    # it does so sooner.
    if layout(weights).alignment == 1:
        return positions <= 256 or width <= 128
    # Where TF32 is forbidden cuBLAS leaves the tensor cores idle, and three passes on them have
    # over twice its peak rate.
    return positions <= 1024 or width <= 512 or precision(right.dtype) == "tf32x3"


@_if_it_fits
def factored_products(weights: Tensor, left: Tensor, right: Tensor) -> Any:
    if not _factors(weights, left, right):
        return NotImplemented
    return _factored_products.factored_products(weights, left, right)


@_if_it_fits
def factored_accumulate(weights: Tensor, coefficients: Tensor, left: Tensor, right: Tensor) -> Any:
    if not (
        _factors(weights, left, right)
        and _typed((coefficients,), (left,))
        and coefficients.shape == (weights.shape[0], right.shape[0], left.shape[0])
    ):
        return NotImplemented
    outputs, positions, width = left.shape[0], right.shape[0] * right.shape[1], right.shape[2]
    # Every tile of the weights mixes the cotangents again, and sums over all positions by itself.
    if positions > 256 or (outputs * positions > 1024 and outputs * width > 2048):
        return NotImplemented
    _factored_accumulate.factored_accumulate(weights, coefficients, left, right)


@_if_it_fits
def factored_cross(out: Tensor, mine: Sequence[Tensor], theirs: Sequence[Tensor]) -> Any:
    widths, read = [t.shape[1] for t in mine], [t for t in (*mine, *theirs) if t.shape[1]]
    shaped = [t.shape for t in (*mine, *theirs)] == [(n, k) for n in out.shape for k in widths]
    # A wide layer's arithmetic dwarfs the traffic that fusing saves.
    if not (shaped and read and _typed(read, [out, *read]) and _unit_stride(out, 1)) or max(
        widths
    ) > (256 if out.dtype == torch.float64 or out.numel() < 2**22 else 128):
        return NotImplemented
    edges = _edges(tuple(accumulate(widths, initial=0)), out.device)
    _factored_cross.factored_cross(out, torch.cat(list(mine), 1), torch.cat(list(theirs), 1), edges)


def feature_steps(
    offsets: Tensor,
    velocity: Tensor,
    features: Tensor,
    targets: Tensor | None,
    targeted: int,
    bounds: Sequence[int],
    lr: float,
    momentum: float,
) -> Any:
    matrices = (
        (offsets, velocity, features) if targets is None else (offsets, velocity, features, targets)
    )
    if not (
        _typed(matrices, matrices)
        and all(t.dim() == 2 and t.is_contiguous() for t in matrices)
        and velocity.shape == offsets.shape
        and features.shape[1] == offsets.shape[1]
        and len(bounds) > 1
        and 0 <= bounds[0]
        and bounds[-1] <= min(len(t) for t in matrices[2:])
        and all(start < stop for start, stop in pairwise(bounds))
    ):
        return NotImplemented
    # Each row reads the batch for itself. At 400 MB that takes as long as the reference's
    # launches, and fewer rows than multiprocessors take no less.
    batch = (bounds[-1] - bounds[0]) / (len(bounds) - 1)
    if max(len(offsets), 128) * batch * offsets.shape[1] * offsets.element_size() > 4e8:
        return NotImplemented
    largest = max(stop - start for start, stop in pairwise(bounds))
    if (tile := _features.tile_for(offsets.shape[1], largest, offsets.dtype)) is None:
        return NotImplemented
    edges = _edges(tuple(bounds), offsets.device)
    return _features.feature_steps(
        offsets, velocity, features, targets, targeted, edges, lr, momentum, tile
    )


def fill_normal(
    out: Tensor,
    seed: int,
    std: float,
    first_sample: int = 0,
    first_index: int = 0,
    stream: int = 0,
) -> Any:
    if not (
        _typed((out,), (out,))
        and out.dim() == 2
        and _unit_stride(out, 1)
        and 0 <= seed < 2**64
        and 0 <= first_sample <= 2**32 - len(out)
        and 0 <= first_index < 2**63 - out.shape[1]
        and 0 <= stream < 2**32
    ):
        return NotImplemented
    noise.fill_normal(out, seed, std, first_sample, first_index, stream)


def _serves_mask(mask: Tensor, q: Tensor, keys: int) -> bool:
    """Whether the kernel can read the mask in place, which it cannot if keys are broadcast."""
    sizes = zip(reversed(mask.shape), (keys, *reversed(q.shape[:3])), strict=False)
    return (
        _typed((), (q, mask))
        and 1 <= mask.dim() <= 4
        and all(size in (1, full) for size, full in sizes)
        and (keys == 1 or (mask.shape[-1] == keys and mask.stride(-1) != 0))
    )


@_if_it_compiles
@_if_it_fits
def attention_jvp(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    mask: Tensor | None,
    causal: bool,
    scale: float,
) -> Any:
    pairs = [(x, dx) for x, dx in ((q, dq), (k, dk), (v, dv)) if dx is not None]
    if not (
        pairs
        and _typed((), (q, k, v, *(dx for _, dx in pairs)))
        and q.dtype != torch.float64
        and q.dim() == k.dim() == v.dim() == 4
        and k.shape == (*q.shape[:2], v.shape[2], q.shape[3])
        and v.shape[:2] == q.shape[:2]
        and max(q.shape[3], v.shape[3]) <= attention.HEADS[-1]
        and all(dx.shape == (*pairs[0][1].shape[:1], *x.shape) for x, dx in pairs)
        and (mask is None or _serves_mask(mask, q, k.shape[2]))
    ):
        return NotImplemented
    return attention.attention_jvp(q, k, v, dq, dk, dv, mask, causal, scale)


def _sketches(out: Tensor, shifts: Tensor, *working: Tensor) -> bool:
    """Whether atomic additions to `out` are allowed, and the operands are of the kinds served."""
    return (
        not torch.are_deterministic_algorithms_enabled()
        and _typed((out,), working)
        and out.dtype == torch.float32
        and (shifts.dtype, shifts.device) == (torch.int64, out.device)
        and separate_rows(out)
    )


def _countable(x: Tensor, rows: int, length: int) -> bool:
    """Whether 32 bits can number the axes of `x`, and the programs for `rows` of `length`."""
    return max(x.shape) < 2**30 and rows * cdiv(min(length, x.shape[3]), 64) < 2**30


@_if_it_compiles
def sketch_rows(
    out: Tensor, rows: Tensor, row_signs: Tensor, signs: Tensor, shifts: Tensor, length: int
) -> Any:
    if not (
        rows_fit(out, rows, row_signs, signs, shifts, length)
        and _sketches(out, shifts, rows, row_signs, signs)
        and _countable(rows, rows.shape[:3].numel(), length)
    ):
        return NotImplemented
    sketch.sketch_rows(out, rows, row_signs, signs, shifts, length)


@_if_it_compiles
@_if_it_fits
def sketch_products(
    out: Tensor,
    left: Tensor,
    right: Tensor,
    left_signs: Tensor,
    right_signs: Tensor,
    shifts: Tensor,
    length: int,
) -> Any:
    if not (
        products_fit(out, left, right, left_signs, right_signs, shifts, length)
        and _sketches(out, shifts, left, right, left_signs, right_signs)
        and _countable(left, out.shape[:2].numel() * left.shape[2], len(shifts))
        and _countable(right, out.shape[:2].numel() * max(len(shifts), left.shape[2]), length)
    ):
        return NotImplemented
    sketch.sketch_products(out, left, right, left_signs, right_signs, shifts, length)


@_if_it_compiles
def sketch_units(blocks: Tensor, size: int, floor: float) -> Any:
    if not (
        units_fit(blocks, size)
        and blocks.dtype == torch.float32
        and blocks.is_contiguous()
        and 0 < blocks.numel() < 2**30 * min(64, blocks.shape[2])
        and max(blocks.shape) < 2**30
    ):
        return NotImplemented
    return sketch.sketch_units(blocks, size, floor)
