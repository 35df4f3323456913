"""The general path: autograd over the whole model, one sample at a time."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from .._runtime.backward import pulled_back
from .._runtime.log import with_progress
from .._runtime.threads import usual_backends
from .._tape import State, Weight, as_real
from .term import Term


class Autograd(Term):
    """A whole Jacobian by autograd: U J is a backward pass, and D J' the backward of one."""

    holds_graph = True

    def __init__(
        self, output: Tensor, parameters: Sequence[Tensor], weights: Sequence[Weight]
    ) -> None:
        self.output, self.weights = output, weights
        # Edges stay valid after the parameters' requires_grad flags have been put back.
        self._edges = [get_gradient_edge(parameter) for parameter in parameters]
        self.work = 4 * len(output) * sum(len(weight.columns) for weight in weights)
        self.nbytes = 1 << 60  # unknown, so never kept

    def part(self, at: slice) -> "Autograd":
        """Return this term restricted to the parameters `at`."""
        part = copy.copy(self)
        part.weights, part._edges = self.weights[at], self._edges[at]
        return part

    def gradients(self, cotangent: Tensor, *, graph: bool = False) -> list[Tensor | None]:
        found = pulled_back([self.output], self._edges, [cotangent], create_graph=graph)
        return [None if gradient is None else as_real(gradient) for gradient in found]

    @usual_backends
    def jvp(self, state: State) -> Tensor:
        views = [weight.view(state) for weight in self.weights]
        out = views[0].new_zeros(len(state), self.output.numel())
        with torch.enable_grad():
            dual = torch.zeros_like(self.output, requires_grad=True)
            gradients = self.gradients(dual, graph=True)
        pairs = [
            (g, v)
            for g, v in zip(gradients, views, strict=True)
            if g is not None and g.requires_grad
        ]
        for t, row in enumerate(with_progress(out, len(out)) if pairs else ()):
            tangents = [view[t].to(g.dtype) for g, view in pairs]
            (product,) = pulled_back([g for g, _ in pairs], [dual], tangents)
            if product is None:
                raise RuntimeError("the backward pass does not depend on its cotangent")
            row.copy_(product.flatten())
        return out

    @usual_backends
    def add_vjp_(self, state: State, coefficients: Tensor) -> None:
        views = [weight.view(state) for weight in self.weights]
        for t, row in enumerate(with_progress(coefficients, len(coefficients))):
            gradients = self.gradients(row.reshape(self.output.shape).to(self.output.dtype))
            for view, gradient in zip(views, gradients, strict=True):
                if gradient is not None:
                    view[t] += gradient
