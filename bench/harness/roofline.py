"""A lower bound on the time of a step or a prediction: its fewest FLOPs at the processor's peak.

A batch has N examples of C outputs, and there are T samples. A step takes k = 2 products with the
Jacobian, and a prediction k = 1. In multiply-adds, each of which is two FLOPs, F is a forward pass
and m is one product with the derivative of a layer of p weights. B carries one tangent or cotangent
through the network: it is the m of each layer whose input depends on a weight.

    rows and factored   F + C B + the sum over layers of min(C m + k N C T p, k T m)
    streamed            F + k T (B + the sum over layers of m)

The cheaper counts, and every saving that one of fastlin's schedules could make is taken as made. A
3 x 3 convolution at stride 1 costs a quarter, as by Winograd's F(4 x 4, 3 x 3). An m leaves out the
outputs whose cotangent is zero, and F the positions at which they all are. Only products with
weights count, so attention is free. So is memory traffic: it can overlap with the arithmetic, and
a block of steps shares one sweep of the state.
"""

import ctypes
import shutil
import subprocess
import tempfile
import timeit
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..workloads.baseline import Inputs
from ..workloads.cases import Case
from .isolation import Skip

#: Independent multiply-adds on the widest vectors, which never leave the registers.
_PEAK = """
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#if defined(__aarch64__)
#define CHAINS 24
#else
#define CHAINS 12
#endif
typedef float Vector __attribute__((vector_size(4 * LANES)));
volatile Vector seed, sink;
extern "C" long flops(long rounds) {
    Vector sums[CHAINS], a = seed, b = seed;
    for (int i = 0; i < CHAINS; i++) sums[i] = seed;
    for (long round = 0; round < rounds; round++) {
#pragma GCC unroll 24
        for (int i = 0; i < CHAINS; i++) sums[i] = sums[i] * a + b;
    }
    for (int i = 0; i < CHAINS; i++) sink = sums[i];
    return 2 * LANES * CHAINS * rounds;
}
"""
_ROUNDS = 1 << 20


@dataclass(frozen=True)
class OperationCounts:
    """The work of one batch: `forward` is F, `propagation` is B, and `layers` has each m and p."""

    forward: int
    propagation: int
    layers: list[tuple[int, int]]


def measure_peak() -> Iterator[float]:
    """Yields the float32 FLOP/s of torch's threads, were each as fast as one core at its best."""
    if not (compiler := shutil.which("c++")):
        raise Skip("there is no C++ compiler to measure the processor's peak with")
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder, "peak.so"))
        options = "-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", "-xc++", "-"
        subprocess.run([compiler, *options, "-o", library], input=_PEAK, text=True, check=True)
        flops = ctypes.CDLL(library).flops
    flops.argtypes, flops.restype = [ctypes.c_long], ctypes.c_long
    least = min(timeit.repeat(lambda: flops(_ROUNDS), number=1, repeat=100))
    yield torch.get_num_threads() * flops(_ROUNDS) / least


def count_operations(model: nn.Module, inputs: Inputs) -> OperationCounts:
    """Counts the multiply-adds that a batch needs, from one pass forward and one back."""
    calls: list[tuple[Any, bool, Tensor]] = []
    hooks = [
        layer.register_forward_hook(lambda own, x, y: calls.append((own, x[0].requires_grad, y)))
        for layer in model.modules()
        if getattr(getattr(layer, "weight", None), "ndim", 0) > 1
        and not isinstance(layer, nn.Embedding)
    ]
    output = model(**inputs).logits if isinstance(inputs, Mapping) else model(inputs)
    for hook in hooks:
        hook.remove()
    cotangents = torch.autograd.grad(output, [y for *_, y in calls], torch.randn_like(output))
    forward, propagation, layers = 0, 0, []
    for (layer, follows_weights, y), cotangent in zip(calls, cotangents, strict=True):
        convolution = isinstance(layer, nn.Conv2d)
        axis, weights = 1 if convolution else -1, layer.weight.numel()
        least = weights * int(cotangent.ne(0).any(axis).sum())
        if convolution and (layer.kernel_size, layer.stride) == ((3, 3), (1, 1)):
            least //= 4
        work = min(least, weights // y.shape[axis] * int(cotangent.count_nonzero()))
        forward, propagation = forward + least, propagation + work * follows_weights
        layers.append((work, weights))
    return OperationCounts(forward, propagation, layers)


def count_case(case: Case) -> Iterator[OperationCounts]:
    """Yields the counts for a case whose batches all have one shape."""
    model = case.model(torch.device("cpu"))
    yield count_operations(model, replace(case, count=1).batches(model)[0][0])


def floor(case: Case, counts: OperationCounts, peak: float) -> dict[str, Any]:
    """The least time of a step or a prediction, at `peak` FLOP/s."""
    outputs, products = case.outputs, (1 if case.kind == "predict" else 2) * case.samples
    direct = outputs * counts.propagation + sum(
        min(outputs * work + products * case.batch * outputs * weights, products * work)
        for work, weights in counts.layers
    )
    streamed = products * (counts.propagation + sum(work for work, _ in counts.layers))
    flops = 2 * (counts.forward + min(direct, streamed))
    schedule = "rows and factored" if direct <= streamed else "streamed"
    return {"seconds": flops / peak, "schedule": schedule, "flops": flops, "peak": peak}
