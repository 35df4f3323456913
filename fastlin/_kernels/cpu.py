"""The C++ back end. The extension sees only addresses, so every check on a tensor is made here.

Layouts, dtypes and sizes that it does not serve are left to the references. Shapes that do not fit
each other are errors. FASTLIN_CPU_VARIANT names vector code to run in place of the widest.
"""

import functools
import importlib
import os
from collections.abc import Callable, Sequence
from itertools import pairwise
from types import ModuleType, NotImplementedType

import torch
from torch import Tensor

from .matmul import measured_library
from .probe import state_dtype
from .segments import Segments
from .sketching import products_fit, rows_fit, separate_rows, units_fit

_DTYPES = {torch.float32: "float32", torch.float64: "float64", torch.bfloat16: "bfloat16"}
_FULL_PRECISION = torch.float32, torch.float64
_ABSENT, _UNMIXED = (0, 0), (0, (0, 0, 0))
#: Samples times outputs, past which a factored product's sums outgrow the cache.
_MOST_SUMS = 4096
#: With more rows a tile outgrows the cache, and each thread's copy of J J' grows large.
_MOST_ROWS = 512
#: Past this many samples and rows both, D J' alone is a fat product: torch's is a quarter faster.
_FAT_ABOVE = 64
#: The rows of a batch of features that are multiplied at once. Narrow ones go twice as many.
_PIECE_ROWS = 64
#: The most buckets that are mixed with each other.
_LARGEST_GROUP = 64
#: Below this many multiply-adds, a step on features is too short for calls from Python.
_LARGE_STEP = 1 << 23

_Sweep = tuple[object, ...]


@functools.cache
def _extension() -> ModuleType:
    return importlib.import_module("fastlin._cpu_ext")


@functools.cache
def _variant() -> str:
    return os.environ.get("FASTLIN_CPU_VARIANT") or _extension().variants()[0]


def unavailable(device: torch.device) -> str | None:
    if device.type != "cpu":
        return f"it runs on the CPU, not on {device}"
    try:
        variants = _extension().variants()
    except ModuleNotFoundError:
        return "the extension was not built; reinstall fastlin with GCC or Clang on the PATH"
    except ImportError as error:
        return f"the extension does not load: {error}"
    if _variant() not in variants:
        return f"FASTLIN_CPU_VARIANT is {_variant()}, but this processor runs {', '.join(variants)}"
    return None


def describe() -> str:
    """The vector code, the threads and the library for large products that are in use."""
    threads = f"OpenMP x {torch.get_num_threads()}" if _extension().threaded() else "no OpenMP"
    return f"{_variant()}, {threads}, {measured_library()} matrix products"


def _machine() -> tuple[str, int]:
    return _variant(), torch.get_num_threads()


def _in_memory(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether `tensor` is plain memory of `dtype`, with no empty axis."""
    return (
        tensor.dtype == dtype
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and tensor.numel() > 0
        and not tensor.is_neg()
    )


def _addressable(matrix: Tensor, dtype: torch.dtype) -> bool:
    """Whether `matrix` is plain memory of `dtype`, with unit stride along its columns."""
    return (
        _in_memory(matrix, dtype)
        and matrix.dim() == 2
        and (matrix.stride(1) == 1 or matrix.shape[1] == 1)
    )


def _writable(matrix: Tensor) -> bool:
    return matrix.shape[0] == 1 or matrix.stride(0) >= matrix.shape[1]


def _strided(matrix: Tensor | None) -> tuple[int, int]:
    return _ABSENT if matrix is None else (matrix.data_ptr(), matrix.stride(0))


def _sweep(
    offsets: Tensor, velocity: Tensor | None, rows: Tensor | None, segments: Segments
) -> _Sweep | None:
    """The leading arguments of a sweep, or None if it is not served."""
    working = offsets.dtype if rows is None else rows.dtype
    if working not in _DTYPES or not segments.ranges or segments.gaps:
        return None
    states = (offsets,) if velocity is None else (offsets, velocity)
    dtype = state_dtype(working)
    if not all(_addressable(state, dtype) and _writable(state) for state in states):
        return None
    if rows is not None and not (_addressable(rows, working) and rows.shape[0] <= _MOST_ROWS):
        return None

    samples, start, stop = offsets.shape[0], segments.ranges[0][0], segments.ranges[-1][1]
    for state in states:
        if state.shape[0] != samples or start < 0 or stop > state.shape[1]:
            raise ValueError(
                f"a state of shape {tuple(state.shape)} does not hold "
                f"columns {start} to {stop} of {samples} samples"
            )
    if rows is not None and rows.shape[1] < segments.width:
        raise ValueError(f"the rows have {rows.shape[1]} columns, the segments {segments.width}")
    operands = _strided(offsets), _strided(velocity), _strided(rows)
    count = 0 if rows is None else rows.shape[0]
    return _machine(), _DTYPES[working], *operands, samples, count, segments.ranges


def _update(
    name: str,
    offsets: Tensor,
    velocity: Tensor | None,
    coefficients: tuple[Tensor, ...],
    rows: Tensor | None,
    segments: Segments,
    a: float = 0.0,
    b: float = 0.0,
) -> NotImplementedType | None:
    sweep = _sweep(offsets, velocity, rows, segments)
    dense = [matrix.contiguous() for matrix in coefficients]
    if sweep is None or not all(_addressable(matrix, offsets.dtype) for matrix in dense):
        return NotImplemented
    shape = offsets.shape[0], 0 if rows is None else rows.shape[0]
    for matrix in dense:
        if matrix.shape != shape:
            raise ValueError(f"the coefficients have shape {tuple(matrix.shape)}, not {shape}")
    first, second, *_ = *(matrix.data_ptr() for matrix in dense), 0, 0
    getattr(_extension(), name)(*sweep, first, second, a, b)
    return None


def _goes_in_pieces(
    offsets: Tensor, velocity: Tensor | None, rows: Tensor, segments: Segments
) -> bool:
    """Whether there are too many `rows` for one sweep, and a sweep for each few is served."""
    if rows.shape[0] <= _MOST_ROWS or offsets.shape[0] > _FAT_ABOVE:
        return False
    return _sweep(offsets, velocity, rows[:_MOST_ROWS], segments) is not None


def _pieces(state: Tensor, coefficients: Tensor, rows: Tensor) -> list[tuple[Tensor, Tensor]]:
    if coefficients.shape != (shape := (len(state), len(rows))):
        raise ValueError(f"the coefficients have shape {tuple(coefficients.shape)}, not {shape}")
    return list(zip(coefficients.split(_MOST_ROWS, 1), rows.split(_MOST_ROWS), strict=True))


def row_products(offsets: Tensor, rows: Tensor, segments: Segments) -> Tensor | NotImplementedType:
    if _goes_in_pieces(offsets, None, rows, segments):
        pieces = rows.split(_MOST_ROWS)
        return torch.cat([row_products(offsets, piece, segments) for piece in pieces], 1)
    if (sweep := _sweep(offsets, None, rows, segments)) is None:
        return NotImplemented
    shape = offsets.shape[0], rows.shape[0]
    if min(shape) > _FAT_ABOVE and rows.dtype == offsets.dtype:
        return NotImplemented
    out = offsets.new_empty(shape)
    _extension().products(*sweep, out.data_ptr())
    return out


def block_products(
    offsets: Tensor, velocity: Tensor, rows: Tensor, segments: Segments
) -> tuple[Tensor, Tensor, Tensor] | NotImplementedType:
    if (sweep := _sweep(offsets, velocity, rows, segments)) is None:
        return NotImplemented
    samples, count = offsets.shape[0], rows.shape[0]
    out = offsets.new_empty(2 * samples + count, count)
    _extension().products(*sweep, out.data_ptr())
    on_offsets, on_velocity, gram = out.split_with_sizes((samples, samples, count))
    return on_offsets, on_velocity, gram


def row_accumulate(
    state: Tensor, coefficients: Tensor, rows: Tensor, segments: Segments
) -> NotImplementedType | None:
    if _goes_in_pieces(state, None, rows, segments) and _in_memory(coefficients, state.dtype):
        *others, (coefficients, rows) = _pieces(state, coefficients, rows)
        for piece in others:
            row_accumulate(state, *piece, segments)
    return _update("accumulate", state, None, (coefficients,), rows, segments)


def row_step(
    offsets: Tensor,
    velocity: Tensor,
    coefficients: Tensor,
    rows: Tensor,
    segments: Segments,
    lr: float,
    momentum: float,
) -> NotImplementedType | None:
    if _goes_in_pieces(offsets, velocity, rows, segments) and _in_memory(
        coefficients, offsets.dtype
    ):
        *others, (coefficients, rows) = _pieces(offsets, coefficients, rows)
        for piece in others:
            row_accumulate(velocity, *piece, segments)
    return _update("step", offsets, velocity, (coefficients,), rows, segments, -lr, momentum)


def block_update(
    offsets: Tensor,
    velocity: Tensor,
    to_offsets: Tensor,
    to_velocity: Tensor,
    rows: Tensor,
    segments: Segments,
    a: float,
    b: float,
) -> NotImplementedType | None:
    return _update(
        "block_update", offsets, velocity, (to_offsets, to_velocity), rows, segments, a, b
    )


def advance(
    offsets: Tensor, velocity: Tensor, segments: Segments, a: float, b: float
) -> NotImplementedType | None:
    return _update("advance", offsets, velocity, (), None, segments, a, b)


def fill_normal(
    out: Tensor, seed: int, std: float, first_sample: int = 0, first_index: int = 0, stream: int = 0
) -> NotImplementedType | None:
    dtype = out.dtype
    if dtype not in _DTYPES or not (_addressable(out, state_dtype(dtype)) and _writable(out)):
        return NotImplemented
    samples, width = out.shape
    for name, value, limit in (
        ("seed", seed, 2**64),
        ("first_sample", first_sample, 2**32 - samples + 1),
        ("first_index", first_index, 2**64 - width + 1),
        ("stream", stream, 2**32),
    ):
        if not 0 <= value < limit:
            raise ValueError(f"{name} must be at least 0 and below {limit}, not {value}")
    key = seed, std, first_sample, first_index, stream
    _extension().fill_normal(_machine(), _DTYPES[dtype], _strided(out), samples, width, *key)
    return None


def convolve_3x3(out: Tensor, x: Tensor, filters: Tensor, add: bool) -> NotImplementedType | None:
    inputs, outputs = filters.shape[2:]
    if filters.shape[:2] != (3, 3) or (x.shape, out.shape) != tuple(
        (*x.shape[:3], channels) for channels in (inputs, outputs)
    ):
        raise ValueError(f"{x.shape} by {filters.shape} does not give {out.shape}")
    if inputs % 16 or outputs % 16 or not out.is_contiguous():
        return NotImplemented
    if filters.stride()[:2] != (3, 1):
        filters = filters.permute(2, 3, 0, 1).contiguous().permute(2, 3, 0, 1)
    x = x.contiguous()
    if not _plain(out, x, filters) or out.dtype != torch.float32:
        return NotImplemented
    operands = out.data_ptr(), x.data_ptr(), filters.data_ptr(), *filters.stride()[2:]
    _extension().convolve_3x3(_machine(), *operands, *x.shape, outputs, add)
    return None


def _plain(*tensors: Tensor) -> bool:
    """Whether all are memory of one dtype, float32 or float64, with no empty axis."""
    dtype = tensors[0].dtype
    for tensor in tensors:
        if not _in_memory(tensor, dtype):
            return False
    return dtype in _FULL_PRECISION


def _check_factors(left: Tensor, right: Tensor, height: int, width: int) -> None:
    if left.ndim != 4 or left.shape[3] != height or right.shape != (*left.shape[1:3], width):
        raise ValueError(f"{left.shape} and {right.shape} are no factors of {height} x {width}")


def outer_sums(out: Tensor, left: Tensor, right: Tensor, add: bool) -> NotImplementedType | None:
    examples, outputs, height, width = out.shape
    _check_factors(left, right, height, width)
    if left.shape[:2] != (outputs, examples):
        raise ValueError(f"{left.shape} does not give {out.shape}")
    if not _plain(out, left, right) or 1 not in out.stride()[2:]:
        return NotImplemented
    by_output, by_example, *within = left.stride()
    a = left.data_ptr(), (by_example, by_output, *within)
    b = right.data_ptr(), (right.stride(0), 0, *right.stride()[1:])
    if out.stride(3) != 1:
        out, a, b = out.mT, b, a
    target, sizes = (out.data_ptr(), out.stride()[:3]), (*out.shape, right.shape[1])
    _extension().outer_sums(_machine(), _DTYPES[out.dtype], target, a, b, sizes, add, _UNMIXED)
    return None


def matrix_product(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor | NotImplementedType:
    out = a.new_empty(len(a), b.shape[1])
    out = out if bias is None else out.copy_(bias)
    served = outer_sums(out[None, None], a.T[None, None], b[None], bias is not None)
    return NotImplemented if served is NotImplemented else out


def live_positions(g: Tensor) -> Tensor | NotImplementedType:
    copies, examples, positions, width = g.shape
    if not _plain(g):
        return NotImplemented
    out, (by_copy, by_example, *within) = g.new_empty(g.shape[1:3], dtype=torch.bool), g.stride()
    given, sizes = (g.data_ptr(), (by_example, by_copy, *within)), (examples, copies, positions)
    _extension().live_positions(
        _machine(), _DTYPES[g.dtype], given, (*sizes, width), out.data_ptr()
    )
    return out


def entry_sums(
    out: Tensor, left: Tensor, right: Tensor | None, add: bool
) -> NotImplementedType | None:
    outputs, examples, positions, width = left.shape
    if out.shape != (examples, outputs, width) or (
        right is not None and right.shape != left.shape[1:]
    ):
        raise ValueError(f"{left.shape} does not give {out.shape}")
    tensors = (out, left) if right is None else (out, left, right)
    if not _plain(*tensors) or any(t.stride(-1) != 1 for t in tensors):
        return NotImplemented
    by_output, by_example, *within = left.stride()
    _extension().entry_sums(
        _machine(),
        _DTYPES[out.dtype],
        (out.data_ptr(), out.stride()),
        (left.data_ptr(), (by_example, by_output, *within)),
        (0, (0,) * 4)
        if right is None
        else (right.data_ptr(), (right.stride(0), 0, right.stride(1), 1)),
        (examples, outputs, 1, width, positions),
        add,
        _UNMIXED,
    )
    return None


def _factored(weights: Tensor, left: Tensor, right: Tensor) -> bool:
    _check_factors(left, right, *weights.shape[1:])
    dense = weights.stride(2) == 1 and left.is_contiguous() and right.is_contiguous()
    return dense and _plain(weights, left, right)


def factored_products(weights: Tensor, left: Tensor, right: Tensor) -> Tensor | NotImplementedType:
    if not _factored(weights, left, right):
        return NotImplemented
    # Vectors run along the positions, and each thread keeps sums for every sample and output.
    samples, (outputs, examples, *_) = weights.shape[0], left.shape
    if samples * outputs > _MOST_SUMS:
        return NotImplemented
    out = weights.new_empty(samples, examples, outputs)
    _extension().factored_products(
        _machine(),
        _DTYPES[out.dtype],
        (weights.data_ptr(), weights.stride()[:2]),
        left.data_ptr(),
        right.data_ptr(),
        (samples, *left.shape, right.shape[2]),
        out.data_ptr(),
    )
    return out


def factored_accumulate(
    weights: Tensor, coefficients: Tensor, left: Tensor, right: Tensor
) -> NotImplementedType | None:
    if not _factored(weights, left, right) or not _in_memory(coefficients, weights.dtype):
        return NotImplemented
    (samples, height, width), (outputs, examples, positions, _) = weights.shape, left.shape
    if coefficients.shape != (samples, examples, outputs):
        raise ValueError(f"{coefficients.shape} are no coefficients of {left.shape}")
    coefficients, depth = coefficients.contiguous(), examples * positions
    _extension().outer_sums(
        _machine(),
        _DTYPES[weights.dtype],
        (weights.data_ptr(), (0, *weights.stride()[:2])),
        (left.data_ptr(), (0, depth * height, height, 1)),
        (right.data_ptr(), (0, 0, width, 1)),
        (1, samples, height, width, depth),
        True,
        (coefficients.data_ptr(), (examples * outputs, outputs, positions)),
    )
    return None


def factored_cross(
    out: Tensor, mine: Sequence[Tensor], theirs: Sequence[Tensor]
) -> NotImplementedType | None:
    pairs = [(a, b, a.shape[1]) for a, b in zip(mine, theirs, strict=True)]
    if len(pairs) % 2 or any((len(a), *b.shape) != (*out.shape, width) for a, b, width in pairs):
        raise ValueError(f"these are not the factors of a kernel of shape {tuple(out.shape)}")
    read = [t for t in (*mine, *theirs) if t.shape[1]]
    if not (
        _plain(out) and _writable(out) and all(_addressable(t, out.dtype) for t in (out, *read))
    ):
        return NotImplemented
    factors = [(_strided(a), _strided(b), k) if k else (_ABSENT, _ABSENT, 0) for a, b, k in pairs]
    _extension().factored_cross(_machine(), _DTYPES[out.dtype], _strided(out), *out.shape, factors)
    return None


def factored_steps(
    offsets: Tensor,
    velocity: Tensor,
    rows: Tensor | None,
    segments: Segments,
    layers: Sequence[tuple[int, Tensor, Tensor]],
    target: Tensor | None,
    steps: int,
    lr: float,
    momentum: float,
) -> Tensor | NotImplementedType:
    (samples, columns), (outputs, examples) = offsets.shape, layers[0][1].shape[:2]
    if steps < 1 or examples % steps:
        raise ValueError(f"{examples} examples are not {steps} equal batches")
    total, height = examples * outputs, examples * outputs // steps
    if (rows is not None and len(rows) != total) or (
        target is not None and target.shape != (total,)
    ):
        raise ValueError(f"the rows and the target do not both have the layers' length, {total}")
    dense, described = [] if target is None else [target], []
    for start, left, right in layers:
        _check_factors(left, right, left.shape[-1], right.shape[-1])
        shape = left.shape[3], right.shape[2]
        if left.shape[:2] != (outputs, examples) or not 0 <= start <= columns - shape[0] * shape[1]:
            raise ValueError(f"{left.shape} and {right.shape} do not fit from column {start}")
        dense += left, right
        described.append((start, left.data_ptr(), right.data_ptr(), right.shape[1], *shape))
    if not _plain(offsets, *dense) or not all(tensor.is_contiguous() for tensor in dense):
        return NotImplemented
    rest = segments.complement(columns)
    if rows is None:
        sweep = _sweep(offsets, velocity, None, rest)
    elif rows.dtype == offsets.dtype and min(samples, height) <= _FAT_ABOVE:
        sweep = _sweep(offsets, velocity, rows[:height], segments)
    else:
        return NotImplemented
    if sweep is None or velocity.shape != offsets.shape or samples * outputs > _MOST_SUMS:
        return NotImplemented
    out, sizes = offsets.new_empty(steps), (steps, examples // steps, outputs)
    aim = 0 if target is None else target.data_ptr()
    _extension().factored_steps(
        *sweep, rest.ranges, described, aim, sizes, lr, momentum, out.data_ptr()
    )
    return out


def feature_steps(
    offsets: Tensor,
    velocity: Tensor,
    features: Tensor,
    targets: Tensor | None,
    targeted: int,
    bounds: Sequence[int],
    lr: float,
    momentum: float,
) -> Tensor | NotImplementedType:
    (samples, width), data = offsets.shape, [features] if targets is None else [features, targets]
    heights = [stop - start for start, stop in pairwise(bounds)]
    if min(heights, default=0) < 1 or bounds[0] < 0 or bounds[-1] > min(map(len, data)):
        raise ValueError(f"the bounds do not divide {len(features)} rows into batches")
    if features.shape[1:] != (width,) or velocity.shape != offsets.shape:
        raise ValueError(f"{features.shape} and {velocity.shape} do not fit {offsets.shape}")
    if not _plain(offsets, *data) or not all(t.dim() == 2 and t.is_contiguous() for t in data):
        return NotImplemented
    sweep = _sweep(
        offsets, velocity, features[: _PIECE_ROWS << (width <= 256)], Segments([(0, width)])
    )
    # Torch's products are the faster on tall batches, and sooner if the rows are narrow.
    residuals = samples * (bounds[-1] - bounds[0]) / len(heights)
    fat = samples > _FAT_ABOVE or residuals > (24576 if width > 256 else 2048)
    if sweep is None or (fat and residuals * max(width, 192) >= _LARGE_STEP):
        return NotImplemented
    aim = (0, 1, 0) if targets is None else (targets.data_ptr(), targets.shape[1], targeted)
    out = offsets.new_empty(len(heights), samples)
    _extension().feature_steps(*sweep, list(bounds), *aim, lr, momentum, out.data_ptr())
    return out


def _tapped(x: Tensor, taps: Tensor, filters: Tensor | None) -> Tensor | NotImplementedType:
    (images, inputs, positions), (places, window) = x.shape, taps.shape
    if filters is not None and filters.shape[:2] != (window, inputs):
        raise ValueError(f"{filters.shape} are no filters of {inputs} channels and {window} taps")
    plain = _plain(x) if filters is None else _plain(x, filters)
    if not plain or taps.dtype != torch.int64 or not taps.is_cpu or not taps.numel():
        return NotImplemented
    if int(taps.max()) >= positions:
        raise ValueError(f"a tap reads past the {positions} positions")
    taps, address, outputs = taps.contiguous(), 0, 0
    if filters is None:
        out = x.new_empty(images, places, inputs, window)
    else:
        filters = filters.contiguous()
        address, outputs = filters.data_ptr(), filters.shape[2]
        out = x.new_empty(images, outputs, places)
    operands = out.data_ptr(), (x.data_ptr(), x.stride()), taps.data_ptr(), address
    _extension().apply_taps(
        _machine(), _DTYPES[x.dtype], *operands, (*x.shape, *taps.shape, outputs)
    )
    return out


def channels_last(x: Tensor) -> Tensor | NotImplementedType:
    images, channels, positions = x.shape
    if not (_plain(x) and x.is_contiguous()):
        return NotImplemented
    out = x.new_empty(images, positions, channels)
    _extension().channels_last(_machine(), _DTYPES[x.dtype], x.data_ptr(), x.shape, out.data_ptr())
    return out


def gather_taps(x: Tensor, taps: Tensor) -> Tensor | NotImplementedType:
    return _tapped(x, taps, None)


def convolve_taps(x: Tensor, taps: Tensor, filters: Tensor) -> Tensor | NotImplementedType:
    return _tapped(x, taps, filters)


def tanh(x: Tensor) -> Tensor | NotImplementedType:
    if not (_in_memory(x, torch.float32) and x.is_contiguous()):
        return NotImplemented
    out = torch.empty_like(x)
    _extension().tanh(_machine(), x.data_ptr(), x.numel(), out.data_ptr())
    return out


def layer_norm_vjp(
    g: Tensor,
    unit: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    centred: bool,
    wanted: tuple[bool, bool, bool],
) -> tuple[Tensor | None, ...] | NotImplementedType:
    copies, rows, width = g.shape
    given = [g, unit, rstd] if weight is None else [g, unit, rstd, weight]
    if [t.shape for t in given[1:]] != [(rows, width), (rows,), (width,)][: len(given) - 1]:
        raise ValueError(f"{g.shape} are no cotangents of a norm of {unit.shape}")
    if not _plain(*given):
        return NotImplemented
    g, unit, *_ = given = [t.contiguous() for t in given]
    shapes = g.shape, (copies, width), (copies, width)
    dx, dw, db = (g.new_empty(s) if want else None for s, want in zip(shapes, wanted, strict=True))
    if dx is not None:
        addresses = [dx.data_ptr(), *(t.data_ptr() for t in given), 0][:5]
        _extension().layer_norm_vjp(_machine(), _DTYPES[g.dtype], addresses, g.shape, centred)
    for out, by in (dw, unit[None]), (db, None):
        if out is not None and entry_sums(out[None], g[:, None], by, False) is NotImplemented:
            return NotImplemented
    return dx, dw, db


def max_pool(
    x: Tensor, size: Sequence[int], stride: Sequence[int], padding: Sequence[int]
) -> tuple[Tensor, Tensor] | NotImplementedType:
    """Windows that torch refuses are left to the reference, for its error."""
    axes = list(zip(x.shape[2:], size, stride, padding, strict=True))
    if not all(s > 0 and 0 <= 2 * p <= k <= length + 2 * p and k > 0 for length, k, s, p in axes):
        return NotImplemented
    if not (_plain(x) and x.is_contiguous()) or x.shape[2] * x.shape[3] >= 1 << 31:
        return NotImplemented
    down, across = ((length, (length + 2 * p - k) // s + 1, k, s, p) for length, k, s, p in axes)
    out = x.new_empty(*x.shape[:2], down[1], across[1])
    winners, planes = torch.empty_like(out, dtype=torch.int64), x.shape[0] * x.shape[1]
    results = out.data_ptr(), winners.data_ptr()
    _extension().max_pool(
        _machine(), _DTYPES[x.dtype], x.data_ptr(), planes, down, across, *results
    )
    return out, winners


def max_pool_vjp(g: Tensor, winners: Tensor, positions: int) -> Tensor | NotImplementedType:
    if g.ndim != 4 or g.shape[1:] != winners.shape:
        raise ValueError(f"{g.shape} are no cotangents of {winners.shape}")
    if not _plain(g) or not _in_memory(winners, torch.int64):
        return NotImplemented
    least, most = map(int, winners.aminmax())
    if least < 0 or most >= positions:
        raise ValueError(f"a winner lies outside the {positions} positions")
    g, winners, out = g.contiguous(), winners.contiguous(), g.new_empty(*g.shape[:3], positions)
    sizes = g.shape[0], g.shape[1] * g.shape[2], g.shape[3], positions
    addresses = (t.data_ptr() for t in (g, winners, out))
    _extension().max_pool_vjp(_machine(), _DTYPES[g.dtype], *addresses, sizes)
    return out


def _attend(name: str, arrays: list[Tensor | None], causal: bool, scale: float) -> bool:
    """Run a kernel on q, k, v, out, logsumexp, mask, g, dq, dk and dv, if it serves them."""
    q, k, v, _, _, mask, g, *_ = arrays
    assert q is not None and k is not None and v is not None and g is not None
    (copies, examples, heads, queries, value_width), (*_, keys, width) = g.shape, k.shape
    if mask is not None:
        mask = mask.expand(*mask.shape[:-1], keys).contiguous()
        arrays[5] = mask.expand(examples, heads, queries, keys)
    own = [(queries, width), (keys, width), (keys, value_width)]
    ends = *own, (queries, value_width), (queries, 1), (queries, keys), (queries, value_width), *own
    for at, (t, end) in enumerate(zip(arrays, ends, strict=True)):
        if t is not None and t.shape != (copies, examples, heads, *end)[at < 6 :]:
            raise ValueError(f"{t.shape} does not fit attention on {q.shape}, {k.shape}, {v.shape}")
    if not _plain(*(t for t in arrays if t is not None)):
        return False
    held = [t if t is None or 1 in (t.stride(-1), t.size(-1)) else t.contiguous() for t in arrays]
    stacks = [(0, (0,) * 4) if t is None else (t.data_ptr(), (0, *t.stride())[-5:-1]) for t in held]
    sizes = copies, examples, heads, queries, keys, width, value_width
    getattr(_extension(), name)(_machine(), _DTYPES[g.dtype], stacks, sizes, causal, scale)
    return True


def _by_position(make: Callable[..., Tensor], *shape: int) -> Tensor:
    """A new (T, N, H, L, E), with positions before heads, as the layers around attention have."""
    return make(*shape[:2], shape[3], shape[2], shape[4]).transpose(2, 3)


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
) -> Tensor | NotImplementedType:
    copies = len(next(t for t in (dq, dk, dv) if t is not None))
    out = _by_position(q.new_empty, copies, *q.shape[:3], v.shape[3])
    arrays = [q, k, v, None, None, mask, out, dq, dk, dv]
    return out if _attend("attention_jvp", arrays, causal, scale) else NotImplemented


def attention_vjp(
    g: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
) -> tuple[Tensor, ...] | NotImplementedType:
    shares = tuple(_by_position(g.new_zeros, len(g), *t.shape) for t in (q, k, v))
    arrays = [q, k, v, out, logsumexp[..., None], mask, g, *shares]
    return shares if _attend("attention_vjp", arrays, causal, scale) else NotImplemented


def _sketch(out: Tensor, shifts: Tensor, *working: Tensor) -> tuple[object, ...] | None:
    """The leading arguments of a sketching kernel, or None if it is not served."""
    dtype = working[0].dtype
    if not (dtype in _DTYPES and _in_memory(out, state_dtype(dtype)) and separate_rows(out)):
        return None
    if not (_in_memory(shifts, torch.int64) and all(_in_memory(t, dtype) for t in working)):
        return None
    return _machine(), _DTYPES[dtype], (out.data_ptr(), *out.stride()[:2], *out.shape)


def _side(x: Tensor, signs: Tensor, length: int) -> tuple[object, ...]:
    """`x` (C, N, S, width), with its dense `signs` and the length that it is folded to."""
    (outputs, _, _, width), (by_output, by_example, by_position, by_entry) = x.shape, x.stride()
    strides = by_example, by_output if outputs > 1 else 0, by_position, by_entry if width > 1 else 1
    return (x.data_ptr(), strides), signs.data_ptr(), width, min(length, width)


def _no_sketch(out: Tensor, *operands: Tensor, length: int) -> ValueError:
    shapes = ", ".join(str(tuple(t.shape)) for t in operands)
    return ValueError(f"{shapes} at length {length} have no sketch of shape {tuple(out.shape)}")


def sketch_rows(
    out: Tensor, rows: Tensor, row_signs: Tensor, signs: Tensor, shifts: Tensor, length: int
) -> NotImplementedType | None:
    if not rows_fit(out, rows, row_signs, signs, shifts, length):
        raise _no_sketch(out, rows, row_signs, signs, shifts, length=length)
    if (sketch := _sketch(out, shifts, rows, row_signs, signs)) is None:
        return NotImplemented
    signs = signs.contiguous()
    by_row = (row_signs.data_ptr(), row_signs.stride()), (shifts.data_ptr(), shifts.stride())
    _extension().sketch_rows(*sketch, _side(rows, signs, length), *by_row, rows.shape[2])
    return None


def sketch_products(
    out: Tensor,
    left: Tensor,
    right: Tensor,
    left_signs: Tensor,
    right_signs: Tensor,
    shifts: Tensor,
    length: int,
) -> NotImplementedType | None:
    if not products_fit(out, left, right, left_signs, right_signs, shifts, length):
        raise _no_sketch(out, left, right, left_signs, right_signs, shifts, length=length)
    if (sketch := _sketch(out, shifts, left, right, left_signs, right_signs)) is None:
        return NotImplemented
    left_signs, right_signs, shifts = (t.contiguous() for t in (left_signs, right_signs, shifts))
    sides = _side(left, left_signs, shifts.shape[0]), _side(right, right_signs, length)
    _extension().sketch_products(*sketch, *sides, shifts.data_ptr(), left.shape[2])
    return None


def sketch_filters(
    out: Tensor, g: Tensor, x: Tensor, row_signs: Tensor, signs: Tensor, shifts: Tensor, length: int
) -> NotImplementedType | None:
    (*sizes, inputs), rows = x.shape, len(shifts)
    shapes = (out.shape[1], len(out), *sizes[1:], rows), (rows,), (9 * inputs,), (rows,), len(x)
    if shapes != (g.shape, row_signs.shape, signs.shape, shifts.shape, len(out)) or length < 1:
        raise _no_sketch(out, g, x, row_signs, signs, shifts, length=length)
    sketch = _sketch(out, shifts, g, x, row_signs, signs)
    if sketch is None or g.dtype != torch.float32 or inputs % 16 or rows % 16:
        return NotImplemented
    dense = [t.contiguous() for t in (g, x, row_signs, signs, shifts)]
    sizes += inputs, rows, min(length, 9 * inputs)
    _extension().sketch_filters(sketch[0], sketch[2], [t.data_ptr() for t in dense], sizes)
    return None


def sketch_rings(
    rings: Tensor, mixer: Tensor | None, order: Tensor, width: int
) -> Tensor | NotImplementedType:
    if mixer is None or not (_plain(rings, mixer) and _addressable(rings, rings.dtype)):
        return NotImplemented
    (count, buckets), group = rings.shape, len(mixer)
    if (mixer.shape, order.shape) != ((group, group), (buckets,)) or group > buckets or width < 1:
        raise ValueError(f"{mixer.shape} and {order.shape} do not mix rings of {rings.shape}")
    if group > _LARGEST_GROUP or not _in_memory(order, torch.int64):
        return NotImplemented
    least, most = map(int, order.aminmax())
    if least < 0 or most >= buckets:
        raise ValueError(f"the order reads outside the {buckets} buckets")
    mixer, order = mixer.contiguous(), order.contiguous()
    out = rings.new_empty(count, min(width, buckets))
    operands = _strided(rings), mixer.data_ptr(), order.data_ptr()
    sizes = count, buckets, group, out.shape[1]
    _extension().sketch_rings(_machine(), _DTYPES[out.dtype], *operands, sizes, out.data_ptr())
    return out


def sketch_units(blocks: Tensor, size: int, floor: float) -> Tensor | NotImplementedType:
    if not units_fit(blocks, size):
        raise ValueError(f"blocks of shape {tuple(blocks.shape)} have no sketch of size {size}")
    dtype = blocks.dtype
    if not (dtype in _FULL_PRECISION and _in_memory(blocks, dtype) and blocks.is_contiguous()):
        return NotImplemented
    out, given = blocks.new_empty(blocks.shape[1], size), (blocks.data_ptr(), blocks.shape)
    _extension().sketch_units(_machine(), _DTYPES[dtype], *given, size, floor, out.data_ptr())
    return out
