"""Letting autograd follow a prediction back to its inputs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ._data import Batches, Inputs
from ._errors import FastlinError
from ._fitted import Fitted
from ._jacobian import Linearizer
from ._jacobian.autograd import twice_differentiable
from ._outputs import Outputs
from ._solvers import Spectrum
from ._tape import nodes

_FOLLOWED = ("output", "deviations", "shift", "variance")


def attach(
    outputs: Outputs,
    batches: Batches,
    bound: Callable[[], tuple[Linearizer, Tensor]],
    spectrum: Spectrum | None,
    fitted: Fitted,
) -> Outputs:
    """The same values, as functions of the inputs that require grad. `batches` came whole.

    No graph is kept. A backward pass runs the model again, batch by batch, with the linearizer and
    the offsets that `bound` then gives, and leaves the model's own gradients alone.
    """
    assert batches.whole is not None
    inputs = batches.whole.inputs
    names = [name for name in _FOLLOWED if getattr(outputs, name) is not None]

    class Predicted(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
            ctx.save_for_backward(*(tensor for tensor in tensors if not tensor.is_inference()))
            return tuple(getattr(outputs, name).detach() for name in names)

        @staticmethod
        def backward(ctx: Any, *cotangents: Tensor) -> Any:
            if torch.is_grad_enabled():
                raise FastlinError("A prediction has first derivatives only. Drop create_graph.")
            _ = ctx.saved_tensors  # raises if an input has been changed in place since
            linearizer, offsets = bound()
            on = dict(zip(names, cotangents, strict=True))
            on_products = _on_products(on, len(offsets), fitted)
            leaves = inputs.map(lambda t: t.detach().requires_grad_() if t.requires_grad else t)
            with linearizer.borrowed(), torch.enable_grad(), twice_differentiable():
                done = 0
                for start in range(0, inputs.examples() or 0, batches.size):
                    again = _Pass(linearizer, leaves.part(start, start + batches.size), leaves)
                    at, done = slice(done, done + len(again.output)), done + len(again.output)
                    if again.output.grad_fn is None:
                        continue
                    for offset, cotangent in zip(offsets, on_products[:, at], strict=True):
                        if cotangent.any():
                            again.add(again.pulled(cotangent) @ offset)
                    if spectrum is not None:
                        weights = on["variance"][at] * fitted.prior_std**2
                        again.add_variances(weights, spectrum, fitted.ridge)
                    again.add((again.output * on["output"][at]).sum())
            return tuple(leaf.grad for leaf in leaves.tensors())

    return replace(outputs, **dict(zip(names, Predicted.apply(*inputs.tensors()), strict=True)))


def _on_products(on: dict[str, Tensor], rows: int, fitted: Fitted) -> Tensor:
    """The cotangent of J D, of which the deviations and the shift are linear functions."""
    with torch.enable_grad():
        products = on["output"].new_zeros(rows, *on["output"].shape).requires_grad_()
        made = Outputs.of(on["output"], products, fitted)
        parts = ((getattr(made, name), on[name]) for name in ("deviations", "shift") if name in on)
        total = torch.stack([(value * cotangent).sum() for value, cotangent in parts]).sum()
    return torch.autograd.grad(total, products)[0]


class _Pass:
    """One batch's forward pass, whose shares are added to the gradients of `leaves`."""

    def __init__(self, linearizer: Linearizer, part: Inputs, leaves: Inputs) -> None:
        self.output, self._columns = linearizer.subject.attached(part), linearizer.columns
        self._wanted = [leaf for leaf in leaves.tensors() if leaf.requires_grad]
        self._dtype = linearizer.subject.state_dtype
        for node in nodes.ancestry(self.output.grad_fn) if self.output.grad_fn else ():
            # Autograd silently leaves out whatever such a function's backward does in other ways.
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                raise FastlinError(
                    "A prediction's gradient needs the model's second derivatives, which cannot be "
                    f"trusted through the custom function {nodes.name(node)}. Write it with "
                    "torch's own operations, or use finite differences."
                )

    def pulled(self, cotangent: Tensor) -> Tensor:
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

    def add_variances(self, weights: Tensor, spectrum: Spectrum, ridge: float) -> None:
        for index in map(tuple, weights.nonzero().tolist()):
            unit = torch.zeros_like(weights)
            unit[index] = 1
            self.add(weights[index] * spectrum.variance_of(self.pulled(unit)[None], ridge)[0])
