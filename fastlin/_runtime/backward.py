"""Backward passes that start from given cotangents."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge


def pulled_back(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor | GradientEdge],
    cotangents: Sequence[Tensor],
    *,
    retain_graph: bool = True,
    create_graph: bool = False,
) -> tuple[Tensor | None, ...]:
    """`torch.autograd.grad`, with None for each input that the outputs do not depend on.

    That function imports SymPy to compare the cotangents' shapes, which takes many times as long
    as a small fit. So this calls autograd's engine itself.
    """
    for output, cotangent in zip(outputs, cotangents, strict=True):
        if cotangent.shape != output.shape:  # the engine would sum a larger one
            raise RuntimeError(f"a cotangent of {cotangent.shape} for an output of {output.shape}")
    arguments = tuple(outputs), tuple(cotangents), retain_graph, create_graph, tuple(inputs)
    return torch.autograd._engine_run_backward(*arguments, True, accumulate_grad=False)
