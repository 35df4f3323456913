"""The gradients that a model takes in its own forward pass, as a force field does of its energy."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def _nodes(tensors: Any) -> list[Any]:
    """The nodes of `tensors` in autograd's own graph, beneath any of `torch.func`'s transforms."""
    plain = (torch.func.debug_unwrap(t) for t in tensors if isinstance(t, Tensor))
    return [t.grad_fn for t in plain if t.grad_fn is not None]


class InnerGradients(TorchFunctionMode):
    """Records calls of `autograd.grad`, and makes their results functions of the parameters.

    Many models pass `create_graph=self.training`, which in eval mode would hide that they are.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls = 0
        #: For each gradient's node, the nodes of what was differentiated.
        self.sources: dict[Any, list[Any]] = {}

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is not torch.autograd.grad or not torch.is_grad_enabled():
            return function(*args, **kwargs)
        gradients = function(*args, **kwargs | {"create_graph": True, "retain_graph": True})
        self.calls += 1
        self.sources |= dict.fromkeys(_nodes(gradients), _nodes(args[0]))
        return gradients
