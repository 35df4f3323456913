"""Letting autograd follow a prediction back to its inputs."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._data import Batches, Inputs
from .._forms import Form, Moments
from .._model import locked, twice_differentiable
from .._planner import Linearizer
from .._runtime.errors import FastlinError
from .._tape import as_real, nodes

_FOLLOWED = ("output", "deviations", "shift", "variance", "blocks", "noise")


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
                if "blocks" in on:
                    again.add_covariances(on["blocks"][at], form)
                if again.noise is not None and "noise" in on:
                    again.add((again.noise * on["noise"][at].flatten()).sum())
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

    found = dict(zip(names, Predicted.apply(*inputs.tensors()), strict=True))
    if moments.sampled is not None:
        spread = found["deviations"].square().mean(0)
        found["variance"] = spread.where(moments.sampled, found["variance"])
    return replace(moments, **found)


class _Pass:
    """One batch's forward pass, whose shares are added to the gradients of `leaves`."""

    def __init__(self, linearizer: Linearizer, part: Inputs, leaves: Inputs) -> None:
        self.output, self._columns = linearizer.adapter.attached(part), linearizer.columns
        self.noise = linearizer.adapter.noise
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
        return torch.cat([as_real(part).flatten() for part in parts]).to(self._dtype)

    def add(self, total: Tensor) -> None:
        if total.requires_grad:
            torch.autograd.backward(total, retain_graph=True, inputs=self._wanted)

    def _factor(self, indices: Iterable[int], form: Form) -> Tensor:
        """The covariance's factor for these entries of the output, in row-major order."""
        rows = []
        for index in indices:
            unit = self.output.new_zeros(self.output.numel())
            unit[index] = 1
            rows.append(self.vjp(unit.view_as(self.output)))
        return form.factor_of(torch.stack(rows))

    def add_variances(self, weights: Tensor, form: Form) -> None:
        weights = weights.flatten()
        for index in weights.nonzero().flatten().tolist():
            self.add(weights[index] * self._factor([index], form).square().sum())

    def add_covariances(self, weights: Tensor, form: Form) -> None:
        """`weights` (N, C, C) are the cotangents of each example's covariance."""
        for example in weights.flatten(1).any(1).nonzero().flatten().tolist():
            count = weights.shape[1]
            factor = self._factor(range(example * count, (example + 1) * count), form)
            self.add((weights[example] * (factor @ factor.T)).sum())
