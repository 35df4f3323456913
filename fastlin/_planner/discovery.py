"""What a forward pass shows of the model's end: its last layer, and what its output is."""

from collections import deque

import torch
from torch import Tensor

from .._data import Inputs
from .._jacobian import OutputInfo
from .._model import Columns, Mode, ModelAdapter
from .._runtime.errors import FastlinError
from .._tape import is_view, last_layer, nodes

#: Saved tensors kept from the end of the pass: the fewest, and the most while they have so few
#: entries. The backbone's are let go, as in inference.
_FEWEST_KEPT, _MOST_KEPT, _ENTRIES = 8, 24, 1 << 22


class SavedTensorDropped(Exception):
    """The head needs a tensor from earlier in the pass than was kept."""


def find_last_layer(adapter: ModelAdapter, inputs: Inputs, mode: Mode) -> tuple[Columns, Tensor]:
    """The last layer's columns, and the output with as much of its graph as a head needs."""
    recent: deque[list[tuple[Tensor, int]]] = deque()

    def pack(tensor: Tensor) -> list[tuple[Tensor, int]]:
        while len(recent) >= _MOST_KEPT or (
            len(recent) >= _FEWEST_KEPT and sum(held[0][0].numel() for held in recent) > _ENTRIES
        ):
            recent.popleft().clear()
        recent.append([(tensor.detach(), tensor._version)])
        return recent[-1]

    def unpack(held: list[tuple[Tensor, int]]) -> Tensor:
        if not held or held[0][0]._version != held[0][1]:
            raise SavedTensorDropped
        return held[0][0]

    adapter.differentiate(None)
    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        output = adapter.forward(inputs, mode)
    columns = Columns.of(adapter.model, last_layer(output))
    if not columns.n_params:
        raise FastlinError(
            "No linear, convolutional or similar layer leads to the model's output, so it has no "
            "last layer. Name the parameters in `params`, and check that the forward pass does not "
            "detach its output or run under torch.no_grad()."
        )
    return columns, output


def describe_output(output: Tensor) -> OutputInfo:
    """Read from autograd's graph, so that every schedule finds the same."""
    order = list(nodes.ancestry(output.grad_fn)) if output.grad_fn else []
    names = [nodes.name(node) for node in order]
    last = next((name for name in reversed(names) if not is_view(name)), None)
    normalised = last in ("Softmax0", "Sigmoid0")
    products = [at for at, name in enumerate(names) if name in ("Mm0", "Addmm0", "Convolution0")]
    if not products or output.ndim < 2:
        return OutputInfo(None, normalised)
    head, shape = products[-1], output.shape
    ends = (1, len(shape) - 1) if names[head] == "Convolution0" else (len(shape) - 1, 1)
    fitting = [axis for axis in ends if shape[axis] == order[head]._input_metadata[0].shape[1]]
    moved = any(name.startswith(("Permute", "Transpose")) for name in names[head:])
    known = fitting and not (moved and len(set(fitting)) > 1)
    return OutputInfo(fitting[0] if known else None, normalised)
