"""Letting autograd follow a prediction back to its inputs."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._data import Batches, Inputs
from .._forms import Form, Moments
from .._model import locked, twice_differentiable
from .._planner import Linearizer
from .._runtime.errors import FastlinError
from .._tape import nodes

_FOLLOWED = ("output", "deviations", "shift", "variance")


def attach(
    moments: Moments, batches: Batches, linearizer: Linearizer, weights: str, form: Form
) -> Moments:
    """The same values, as functions of the inputs that require grad. `batches` came whole.

    No graph is kept. A backward pass runs the model again, batch by batch, provided that `weights`
    is still its fingerprint, and leaves the model's own gradients alone.
    """
    assert batches.whole is not None
    inputs = batches.whole.inputs
    names = [name for name in _FOLLOWED if getattr(moments, name) is not None]

    def gradients(on: dict[str, Tensor], form: Form) -> tuple[Tensor | None, ...]:
        offsets, on_products = form.differentiated(on["output"], on)
        leaves = inputs.map(lambda t: t.detach().requires_grad_() if t.requires_grad else t)
        with linearizer.session(), torch.enable_grad(), twice_differentiable():
            done = 0
            for start in range(0, inputs.examples() or 0, batches.size):
                again = _Pass(linearizer, leaves.part(start, start + batches.size), leaves)
                at, done = slice(done, done + len(again.output)), done + len(again.output)
                if again.output.grad_fn is None:
                    continue
                for offset, cotangent in zip(offsets, on_products[:, at], strict=True):
                    if cotangent.any():
                        again.add(again.vjp(cotangent) @ offset)
                if form.exact:
                    again.add_variances(on["variance"][at], form)
                again.add((again.output * on["output"][at]).sum())
        return tuple(leaf.grad for leaf in leaves.tensors())

    class Predicted(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
            ctx.save_for_backward(*(tensor for tensor in tensors if not tensor.is_inference()))
            return tuple(getattr(moments, name).detach() for name in names)

        @staticmethod
        def backward(ctx: Any, *cotangents: Tensor) -> Any:
            if torch.is_grad_enabled():
                raise FastlinError("A prediction has first derivatives only. Drop create_graph.")
            _ = ctx.saved_tensors  # raises if an input has been changed in place since
            with locked(linearizer.model):
                linearizer.refresh(weights)
                on = dict(zip(names, cotangents, strict=True))
                return gradients(on, form.to(linearizer.adapter.device))

    return replace(moments, **dict(zip(names, Predicted.apply(*inputs.tensors()), strict=True)))


class _Pass:
    """One batch's forward pass, whose shares are added to the gradients of `leaves`."""

    def __init__(self, linearizer: Linearizer, part: Inputs, leaves: Inputs) -> None:
        self.output, self._columns = linearizer.adapter.attached(part), linearizer.columns
        self._wanted = [leaf for leaf in leaves.tensors() if leaf.requires_grad]
        self._dtype = linearizer.adapter.state_dtype
        for node in nodes.ancestry(self.output.grad_fn) if self.output.grad_fn else ():
            # Autograd silently leaves out whatever such a function's backward does in other ways.
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                raise FastlinError(
                    "A prediction's gradient needs the model's second derivatives, which cannot be "
                    f"trusted through the custom function {nodes.name(node)}. Write it with "
                    "torch's own operations, or use finite differences."
                )

    def vjp(self, cotangent: Tensor) -> Tensor:
        """J'u, as a function of the inputs."""
        parts = torch.autograd.grad(
            self.output,
            self._columns.parameters,
            cotangent.to(self.output),
            create_graph=True,
            materialize_grads=True,
        )
        return torch.cat([part.to_dense().flatten() for part in parts]).to(self._dtype)

    def add(self, total: Tensor) -> None:
        if total.requires_grad:
            torch.autograd.backward(total, retain_graph=True, inputs=self._wanted)

    def add_variances(self, weights: Tensor, form: Form) -> None:
        for index in map(tuple, weights.nonzero().tolist()):
            unit = torch.zeros_like(weights)
            unit[index] = 1
            self.add(weights[index] * form.variance_of(self.vjp(unit)[None])[0])
