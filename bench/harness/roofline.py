"""A roofline-style estimate of a step or a prediction: FLOPs / matmul rate + bytes / bandwidth.

A batch has N examples of C outputs, and there are T samples. A step takes k = 2 products with the
Jacobian, and a prediction k = 1. In multiply-adds, each of which is two FLOPs, F is a forward pass
and m the share of a layer with p weights. B carries one tangent or cotangent through the network:
it is the m of each layer whose input depends on a weight, and twice attention's products.

    rows and factored   F + C B + the sum over layers of min(C m + k N C T p, k T m)
    streamed            F + k T (B + the sum over layers of m)

The cheaper counts. The bytes are sweeps of the T x P float32 state, where of an embedding only the
rows looked up count: a prediction reads it, Projection then reads and writes it, and SGD does so
for the velocity too. Winograd's convolution, steps in blocks and a state in cache can beat this.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from fastlin._kernels import matmul

from ..workloads.baseline import Inputs
from ..workloads.cases import Case
from .measure import has_bfloat16, prepare, seconds

_SWEEPS = {"predict": 1, "projection": 3, "step": 5}


@dataclass(frozen=True)
class OperationCounts:
    """The work of one batch, in the terms above.

    `forward` is F, `propagation` is B, and `layers` has each layer's m and p. `columns` counts the
    columns of the state that the batch touches.
    """

    forward: int
    propagation: int
    layers: list[tuple[int, int]]
    columns: int


def measure_rates(device: torch.device, small: bool) -> Iterator[dict[str, float | None]]:
    """Yields the device's FLOP/s in each dtype and its bytes a second, each the best of many."""
    prepare(device)

    def best_time(work: Callable[[], object]) -> float:
        return min(seconds(work, device) for _ in range(8))

    def product(side: int, dtype: torch.dtype) -> float:
        a, b = torch.randn(2, side, side, device=device).to(dtype)
        return 2 * side**3 / best_time(functools.partial(matmul, a, b.T))

    sizes = (64,) if small else (1024, 2048, 3072)
    block = torch.zeros(1 << (16 if small else 28), device=device)
    native = small or has_bfloat16(device)
    yield {
        "float32": max(product(side, torch.float32) for side in sizes),
        "bfloat16": max(product(side, torch.bfloat16) for side in sizes) if native else None,
        "bandwidth": 2 * block.nbytes / best_time(lambda: block.add_(1)),
    }


def count_operations(model: nn.Module, inputs: Inputs) -> OperationCounts:
    """Counts the multiply-adds of a forward pass on `inputs`, in all and by layer."""
    layers, propagated, untouched = [], [], []

    def record_layer(layer: Any, args: tuple[Tensor, ...], output: Tensor) -> None:
        weights = layer.weight.numel()
        if isinstance(layer, nn.Embedding):
            untouched.append(weights - len(args[0].unique()) * layer.embedding_dim)
            return
        channels = output.shape[1 if isinstance(layer, nn.Conv2d) else -1]
        layers.append((weights * output.numel() // channels, weights))
        propagated.append(layers[-1][0] * args[0].requires_grad)

    weighted = (m for m in model.modules() if getattr(getattr(m, "weight", None), "ndim", 0) > 1)
    hooks = [layer.register_forward_hook(record_layer) for layer in weighted]
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(**inputs) if isinstance(inputs, Mapping) else model(inputs)
    for hook in hooks:
        hook.remove()
    forward = counter.get_total_flops() // 2
    attention = forward - sum(work for work, _ in layers)
    columns = sum(p.numel() for p in model.parameters()) - sum(untouched)
    return OperationCounts(forward, sum(propagated) + 2 * attention, layers, columns)


def count_case(case: Case) -> Iterator[OperationCounts]:
    """Yields the counts for a case whose batches all have one shape."""
    model = case.model(torch.device("cpu"))
    yield count_operations(model, replace(case, rounds=0).batches(model)[0][0])


def estimate(case: Case, counts: OperationCounts, rates: Mapping[str, float]) -> dict[str, Any]:
    """The estimated time of a step or a prediction: the "floor" in the results."""
    outputs, products = case.outputs, (1 if case.kind == "predict" else 2) * case.samples
    direct = outputs * counts.propagation + sum(
        min(outputs * work + products * case.batch * outputs * weights, products * work)
        for work, weights in counts.layers
    )
    streamed = products * (counts.propagation + sum(work for work, _ in counts.layers))
    flops = 2 * (counts.forward + min(direct, streamed))
    moved = _SWEEPS[case.kind] * 4 * case.samples * counts.columns
    return {
        "seconds": flops / rates[case.dtype] + moved / rates["bandwidth"],
        "schedule": "rows and factored" if direct <= streamed else "streamed",
        "flops": flops,
        "bytes": moved,
        "rates": dict(rates),
    }
