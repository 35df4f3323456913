"""The GPU suite's kernel stage: each kernel against its PyTorch reference and a plain copy.

The operands have the sizes that GPT-2 and ResNet-50 give each kernel with ten samples.
"""

import functools
import statistics
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastlin import _kernels
from fastlin._kernels import Layer, Segments, Window, state_dtype
from fastlin._kernels.dispatch import KERNELS, missing, status

from ..harness.isolation import FAILED, OK, describe_error
from ..harness.measure import prepare, seconds

#: Relative to the norm of the reference's result. Sums here run over millions of terms.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 3e-2}


class Operands:
    """Seeded random tensors, drawn on the device."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator(device).manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        return self.state(*shape).to(self.dtype)

    def state(self, *shape: int) -> Tensor:
        dtype = state_dtype(self.dtype)
        return torch.randn(shape, generator=self._generator, device=self.device, dtype=dtype)

    def indices(self, below: int, *shape: int) -> Tensor:
        return torch.randint(below, shape, generator=self._generator, device=self.device)


class Workload(NamedTuple):
    """How to call a kernel. It updates the first `written` of its `operands` in place.

    `traffic` gives the least bytes it must move, where that is not all its operands and results.
    `state_only` kernels have no operand in the working dtype.
    """

    operands: Callable[[Operands], tuple[Any, ...]]
    written: int = 0
    traffic: Callable[..., int] | None = None
    state_only: bool = False


def workloads(small: bool) -> dict[str, Workload]:
    # Samples, state columns, rows of J, tokens in a review, width and vocabulary.
    T, P, M, L, D, V = (2, 4096, 4, 8, 16, 50) if small else (10, 1 << 24, 8, 512, 768, 50257)
    # Attention heads, then a batch of images: examples, channels and side.
    H, N, K, S = (1, 2, 3, 4) if small else (12, 32, 256, 32)
    R, segments = 4 * L, Segments([(0, P)])
    heads, image, pooled = (4, H, L, D // H), (N, K, S * S), (N, K, S * S // 4)
    window, everything = Window((2, 2), (2, 2), (0, 0), False, True, None), (True, True, True)

    def sweep(states: int, coefficients: int, *scalars: float) -> Callable[..., tuple[Any, ...]]:
        return lambda d: (
            *(d.state(T, P) for _ in range(states)),
            *(d.state(T, M) for _ in range(coefficients)),
            *(d(M, P), segments, *scalars),
        )

    def factors(d: Operands) -> tuple[Tensor, Tensor]:
        return d(2, 4, L, 4 * D), d(4, L, D)

    def layer(d: Operands) -> tuple[Any, ...]:
        return d(R, D), d(R), d(D), True

    def batch(d: Operands) -> tuple[Any, ...]:
        return d(*image), d(K), d(K), True

    def descent(d: Operands) -> tuple[Any, ...]:
        state = d.state(2 * T, D), d.state(2 * T, D)
        return *state, d.state(R, D), None, 0, list(range(0, R + 1, 4)), 0.1 / D, 0.9

    def steps(d: Operands) -> tuple[Any, ...]:
        width = 4 * D * D
        state, rows = (d.state(T, width + D), d.state(T, width + D)), Segments([(width, width + D)])
        layers = [Layer(0, d(1, R, 1, 4 * D), d(R, 1, D))]
        return *state, d(R, D), rows, layers, d.state(R), 4, 1 / width, 0.9

    def attention(d: Operands) -> tuple[Any, ...]:
        primals, tangents = [d(*heads) for _ in "qkv"], [d(T, *heads) for _ in "qkv"]
        return *primals, *tangents, None, True, (D // H) ** -0.5

    def attended(d: Operands) -> tuple[Any, ...]:
        saved = *(d(*heads) for _ in "qkvo"), 8 + d(*heads[:3])
        return d(2, *heads), *saved, None, True, (D // H) ** -0.5

    # A sketch's size, and the length that each side of a weight is folded to.
    W, F = (64, 8) if small else (208 * 208, 208)

    def sketched_rows(d: Operands) -> tuple[Any, ...]:
        signs = d(4, L).sign(), d(D).sign()
        return d.state(4, 2, W + F), d(2, 4, L, D), *signs, d.indices(W, 4, L), F

    def sketched_products(d: Operands) -> tuple[Any, ...]:
        (left, right), signs = factors(d), (d(4 * D).sign(), d(D).sign())
        return d.state(4, 2, W + F), left, right[None], *signs, d.indices(W, F), F

    def sketched_filters(d: Operands) -> tuple[Any, ...]:
        sides, signs = (d(2, N, S, S, K), d(N, S, S, K)), (d(K).sign(), d(9 * K).sign())
        return d.state(N, 2, W + F), *sides, *signs, d.indices(W, K), F

    return {
        "row_products": Workload(sweep(1, 0)),
        "block_products": Workload(sweep(2, 0)),
        "row_accumulate": Workload(sweep(1, 1), 1),
        "row_step": Workload(sweep(2, 1, 0.3, 0.9), 2),
        "block_update": Workload(sweep(2, 2, -0.3, 0.9), 2),
        "advance": Workload(
            lambda d: (d.state(T, P), d.state(T, P), segments, -0.3, 0.9), 2, state_only=True
        ),
        "fill_normal": Workload(
            lambda d: (d.state(T, P // 8), 0, 1.0), 1, lambda out, *_: out.nbytes, state_only=True
        ),
        "factored_products": Workload(lambda d: (d.state(T, 4 * D, D), *factors(d))),
        "factored_accumulate": Workload(
            lambda d: (d.state(T, 4 * D, D), d.state(T, 4, 2), *factors(d)), 1
        ),
        "factored_cross": Workload(
            lambda d: (d(L, 4 * L), *([d(n, k) for k in (D, D, D, 0)] for n in (L, 4 * L))),
            1,
            lambda out, mine, theirs: sum(t.nbytes for t in (out, *mine, *theirs)),
            state_only=True,
        ),
        "factored_steps": Workload(steps, 2, state_only=True),
        "outer_sums": Workload(lambda d: (d(4, 2, 4 * D, D), *factors(d), True), 1),
        "entry_sums": Workload(lambda d: (d(4, 2, D), d(2, 4, L, D), d(4, L, D), True), 1),
        "sketch_rows": Workload(sketched_rows, 1),
        "sketch_products": Workload(sketched_products, 1),
        "sketch_filters": Workload(sketched_filters, 1),
        "sketch_units": Workload(lambda d: (d.state(T, N, W + F), W, 1e-4), state_only=True),
        "sketch_rings": Workload(
            lambda d: (d.state(T * N, W), d.state(32, 32), d.indices(W, W), W // 4), state_only=True
        ),
        "matrix_product": Workload(lambda d: (d(R, D), d(D, 4 * D), d(4 * D))),
        "live_positions": Workload(lambda d: (d(2, 4, L, D) * (d(4, L, 1) > 0),)),
        "tanh": Workload(lambda d: (d(R, 4 * D),)),
        "max_pool": Workload(lambda d: (d(N, K, S, S), *window[:3])),
        "channels_last": Workload(lambda d: (d(*image),)),
        "gather_taps": Workload(lambda d: (d(*image), d.indices(S * S, S * S, 9))),
        "convolve_taps": Workload(
            lambda d: (d(T * N, 6, S * S), d.indices(S * S, S * S, 9), d(9, 6, 16))
        ),
        "feature_steps": Workload(descent, 2, state_only=True),
        "attention_jvp": Workload(attention),
        "attention_vjp": Workload(attended),
        "activation_product": Workload(lambda d: (d(T, R, 4 * D), d(R, 4 * D))),
        "softmax_product": Workload(
            lambda d: (d(T, H * R, L), d(H * R, L).softmax(-1), False, False)
        ),
        "layer_norm_jvp": Workload(lambda d: (d(T, R, D), d(T, D), d(T, D), *layer(d))),
        "layer_norm_vjp": Workload(lambda d: (d(T, R, D), *layer(d), everything)),
        "batch_norm_jvp": Workload(lambda d: (d(T, *image), d(T, K), d(T, K), *batch(d))),
        "batch_norm_vjp": Workload(lambda d: (d(T, *image), *batch(d), everything)),
        "max_pool_jvp": Workload(lambda d: (d(T, *image), d.indices(S * S, *pooled))),
        "max_pool_vjp": Workload(lambda d: (d(T, *pooled), d.indices(S * S, *pooled), S * S)),
        "avg_pool_jvp": Workload(lambda d: (d(T * N, K, S, S), window)),
        "avg_pool_vjp": Workload(lambda d: (d(T * N, K, S // 2, S // 2), window, (S, S))),
        "convolve_3x3": Workload(lambda d: (d(N, S, S, K), d(N, S, S, K), d(3, 3, K, K), True), 1),
        "embedding_jvp": Workload(
            lambda d: (d.state(T, V, D), d.indices(V, R), -1),
            traffic=lambda *_: 2 * 4 * T * R * D,
            state_only=True,
        ),
        "embedding_accumulate": Workload(
            lambda d: (d.state(T, V, D), d(T, R, D), d.indices(V, R), -1),
            1,
            lambda _, g, *__: g.nbytes + 2 * 4 * g.numel(),
        ),
    }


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
    """Checks a kernel against its reference, and times both if they agree."""
    ours, written = workload.operands(draw), workload.written
    theirs = (*(tensor.clone() for tensor in ours[:written]), *ours[written:])
    usage: set[tuple[str, str]] = set()
    with _kernels.logged(usage):
        got = _tensors((kernel(*ours), ours[:written]))
    expected = _tensors((reference(*theirs), theirs[:written]))
    pairs = zip(got, expected, strict=True)
    error = (
        torch.stack([(a.float() - b.float()).norm() / b.float().norm() for a, b in pairs])
        .max()
        .item()
    )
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


def check_kernels(device: torch.device) -> Iterator[dict[str, str]]:
    """A job that runs every kernel's first-use check in float32, and so compiles it.

    It yields how each back end's went, and then raises if any cannot run or has a wrong kernel.
    """
    prepare(device)
    with warnings.catch_warnings(record=True) as faults:
        warnings.filterwarnings("always", "fastlin")
        yield status(device)
    reasons = [f"{label}: {why}" for label, why in missing(device).items()]
    if reasons := reasons + [str(f.message) for f in faults if " failed " in str(f.message)]:
        raise RuntimeError("; ".join(reasons))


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
                found = {"status": FAILED, "reason": describe_error(error)}
            yield {"kernel": name, "dtype": str(dtype).removeprefix("torch."), **found}
