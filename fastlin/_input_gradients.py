"""Letting autograd follow a prediction back to its inputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._data import Batches, Inputs
from ._errors import FastlinError
from ._jacobian import Linearizer
from ._jacobian.autograd import twice_differentiable
from ._tape import nodes


def attach(
    output: Tensor,
    deviations: Tensor,
    batches: Batches,
    bound: Callable[[], tuple[Linearizer, Tensor]],
) -> tuple[Tensor, Tensor]:
    """The same values, as functions of the inputs that require grad. `batches` came whole.

    No graph is kept. A backward pass runs the model again, batch by batch, with the linearizer and
    the offsets that `bound` then gives, and leaves the model's own gradients alone.
    """
    assert batches.whole is not None
    inputs = batches.whole.inputs

    class Predicted(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, Tensor]:
            ctx.save_for_backward(*(tensor for tensor in tensors if not tensor.is_inference()))
            return output.detach(), deviations.detach()

        @staticmethod
        def backward(ctx: Any, on_output: Tensor, on_deviations: Tensor) -> Any:
            if torch.is_grad_enabled():
                raise FastlinError("A prediction has first derivatives only. Drop create_graph.")
            _ = ctx.saved_tensors  # raises if an input has been changed in place since
            linearizer, offsets = bound()
            leaves = inputs.map(lambda t: t.detach().requires_grad_() if t.requires_grad else t)
            with linearizer.borrowed(), torch.enable_grad(), twice_differentiable():
                done = 0
                for start in range(0, inputs.examples() or 0, batches.size):
                    part = leaves.part(start, start + batches.size)
                    on_rest = on_output[done:], on_deviations[:, done:]
                    done += _add_gradients(linearizer, offsets, part, leaves, *on_rest)
            return tuple(leaf.grad for leaf in leaves.tensors())

    return Predicted.apply(*inputs.tensors())


def _add_gradients(
    linearizer: Linearizer,
    offsets: Tensor,
    part: Inputs,
    leaves: Inputs,
    on_output: Tensor,
    on_deviations: Tensor,
) -> int:
    """Add one batch's share to the gradients of `leaves`. Returns the length of its output."""
    output, columns = linearizer.subject.attached(part), linearizer.columns
    if output.grad_fn is None:
        return len(output)
    for node in nodes.ancestry(output.grad_fn):
        # Autograd silently leaves out whatever such a function's backward does in other ways.
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            raise FastlinError(
                "A prediction's gradient needs the model's second derivatives, which cannot be "
                f"trusted through the custom function {nodes.name(node)}. Write it with torch's "
                "own operations, or use finite differences."
            )
    wanted = [leaf for leaf in leaves.tensors() if leaf.requires_grad]
    for offset, cotangent in zip(offsets, on_deviations[:, : len(output)], strict=True):
        rows = torch.autograd.grad(
            output, columns.parameters, cotangent.to(output), create_graph=True, allow_unused=True
        )
        total = sum(
            (row.to_dense().flatten() * offset[start : start + row.numel()]).sum()
            for row, start in zip(rows, columns.starts, strict=True)
            if row is not None
        )
        if isinstance(total, Tensor) and total.requires_grad:
            torch.autograd.backward(total, retain_graph=True, inputs=wanted)
    torch.autograd.backward(output, on_output[: len(output)].to(output), inputs=wanted)
    return len(output)
