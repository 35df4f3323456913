"""Finding the last layer with one forward pass."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from .._data import Inputs, is_graph_layer
from .._model import Columns, Mode, ModelAdapter, modules_of
from .._runtime import nodes
from .._runtime.errors import FastlinError
from .._tape import last_layer
from .quantised import refuse_quantised

#: Saved tensors kept from the end of the pass: the fewest, and the most while within `_ENTRIES`
#: entries. The backbone's are let go, as in inference.
_FEWEST_KEPT, _MOST_KEPT, _ENTRIES = 8, 24, 1 << 22


class SavedTensorDropped(Exception):
    """The head needs a tensor from earlier in the pass than was kept."""


@contextmanager
def _parametrised(model: nn.Module) -> Iterator[set[object]]:
    """Collects the nodes of the weights that torch's parametrizations compute."""
    made: set[object] = set()
    with ExitStack() as hooks:
        for module in modules_of(model):
            if isinstance(module, ParametrizationList):
                hook = module.register_forward_hook(lambda _, __, weight: made.add(weight.grad_fn))
                hooks.enter_context(hook)
        yield made


def find_last_layer(adapter: ModelAdapter, inputs: Inputs, mode: Mode) -> tuple[Columns, Tensor]:
    """The last layer's columns, and the output with as much of its graph as a head needs."""
    recent: deque[list[tuple[Tensor, int]]] = deque()
    #: While the model runs, the steps that it goes back through itself.
    differentiated: list[object] | None = []

    def pack(tensor: Tensor) -> list[tuple[Tensor, int]]:
        while len(recent) >= _MOST_KEPT or (
            len(recent) >= _FEWEST_KEPT and sum(held[0][0].numel() for held in recent) > _ENTRIES
        ):
            recent.popleft().clear()
        recent.append([(tensor.detach(), tensor._version)])
        return recent[-1]

    def unpack(held: list[tuple[Tensor, int]]) -> Tensor:
        if differentiated is not None:
            differentiated.extend(filter(None, [torch._C._current_autograd_node()]))
        if not held or held[0][0]._version != held[0][1]:
            raise SavedTensorDropped
        return held[0][0]

    adapter.differentiate(None)
    with adapter.inner_gradients() as inner, _parametrised(adapter.model) as weights:
        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
                output = adapter.forward(inputs, mode)
        except (SavedTensorDropped, FastlinError) as error:
            # A model that differentiates itself needs all that it saved, and torch.func no hooks.
            dropped = differentiated or isinstance(error, SavedTensorDropped)
            if not dropped and "saved tensor hooks" not in str(error):
                raise
            output = adapter.forward(inputs, mode)
    # TorchScript's calls of autograd.grad are not seen, so its output is taken for the gradient.
    unseen, differentiated = {output.grad_fn: differentiated} if differentiated else {}, None
    head = last_layer(output, inner.sources or unseen, weights)
    found = set(map(id, head))
    # A graph convolution is one layer, though its weights and bias enter at several steps.
    for layer in filter(is_graph_layer, adapter.model.modules()):
        if not found.isdisjoint(map(id, layer.parameters())):
            head += (p for p in layer.parameters() if p.requires_grad)
    columns = Columns.of(adapter.model, head)
    if not columns.n_params:
        refuse_quantised(adapter, inputs, as_head=True)
        raise FastlinError(
            "No linear, convolutional or similar layer leads to the model's output, so it has no "
            "last layer. Name the parameters in `params`, and check that the forward pass does not "
            "detach its output or run under torch.no_grad()."
        )
    return columns, output


def is_tied(output: Tensor, columns: Columns) -> bool:
    """Whether `columns` has an embedding's table that also serves as a head's weight."""
    tables = {id(columns.parameters[at]) for at in columns.tables}
    return any(
        not nodes.name(node).startswith("Embedding")
        and any(
            nodes.is_leaf(parent) and id(parent.variable) in tables
            for parent in nodes.parents(node)
        )
        for node in (nodes.ancestry(output.grad_fn) if tables else ())
    )
