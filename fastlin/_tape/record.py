"""From a model's output to its tape."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace

import torch
from torch import Tensor

from . import nodes
from .chains import fused
from .rules import Call, Rule, rule_for
from .rules.arithmetic import Add
from .rules.recurrent import Cell
from .rules.shape import Permute
from .tape import Op, Source, Tape
from .weight import Weight

#: Steps that leave a tangent as it is, so that a tape needs none for them.
_COPIES = {"ToCopy0", "Clone0", "Alias0"}


class Unsupported(Exception):
    """A pass that has no tape, and no second derivatives. The message says why."""


def record(output: Tensor, weights: Mapping[int, Weight], dtype: torch.dtype) -> Tape:
    """The steps that lead from `weights`, keyed by `id` of the parameter, to `output`.

    Tangents and cotangents will be in `dtype`. Views of parameters become `Weight`s, not steps.
    """
    sources: dict[tuple[nodes.Node, int], Source] = {}
    leaves: dict[range, Tensor] = {}
    ops: list[Op] = []
    coarsest = torch.finfo(dtype).eps
    root = output.grad_fn
    order = [] if root is None else list(nodes.ancestry(root))
    consumed = {edge for node in order for edge in node.next_functions} | {(root, output.output_nr)}

    def step(name: str, rule: Rule, inputs: tuple[Source, ...]) -> range:
        start = ops[-1].outputs.stop if ops else 0
        ops.append(Op(name, rule, inputs, range(start, start + len(rule.out_shapes))))
        return ops[-1].outputs

    for node in order:
        if nodes.is_leaf(node):
            if weight := weights.get(id(node.variable)):
                sources[node, 0], leaves[weight.columns] = weight, node.variable
            continue
        edges = node.next_functions
        inputs = tuple([sources.get(edge) for edge in edges])
        if inputs.count(None) == len(inputs):
            continue
        results = node._input_metadata
        used = [index for index in range(len(results)) if (node, index) in consumed]
        operands = [
            None if source is None else parent._input_metadata[index]
            for source, (parent, index) in zip(inputs, edges, strict=True)
        ]
        if results[used[0]].is_nested_tensor:
            raise Unsupported("it works on nested tensors")
        if (name := nodes.name(node)).startswith(("SparseCooTensor", "SparseCompressedTensor")):
            raise Unsupported("it makes a sparse tensor from the parameters")
        coarsest = max(coarsest, torch.finfo(results[used[0]].dtype).eps)
        rule = rule_for(call := Call(node, operands, results, used, dtype, output.device))
        made: Sequence[Source] | None = None
        if rule.is_view and node is not root:
            if name in _COPIES:
                made = inputs
            elif isinstance(inputs[0], Weight):
                made = _views(rule, inputs[0], leaves[inputs[0].columns])
        elif isinstance(rule, Cell):
            gates = [
                gate if bias is None else step("Add0", _bias(call, rule, slot), (gate, bias))[0]
                for slot, (gate, bias) in enumerate(zip(inputs[:2], inputs[3:], strict=True))
            ]
            inputs = *gates, inputs[2]
        for index, source in enumerate(made or step(name, rule, inputs)):
            sources[node, index] = source
    last = sources.get((root, output.output_nr))
    assert not isinstance(last, Weight)
    return fused(Tape(ops, last, dtype, output.device, coarsest))


def _bias(call: Call, cell: Cell, slot: int) -> Add:
    """The rule that adds a bias to the `cell`'s gates in `slot`."""
    gates = SimpleNamespace(shape=cell.in_shape(slot))
    return Add(call._replace(operands=call.operands[slot::3], results=[gates], used=[0]))


def _views(rule: Rule, weight: Weight, parameter: Tensor) -> list[Weight] | None:
    """The outputs of a view's rule as weights, unless strides force it to copy."""
    if isinstance(rule, Permute):  # every linear layer has one, so it is worth a shortcut
        axes = [axis - 1 for axis in rule.order[1:]]
        shape, stride = (tuple([of[a] for a in axes]) for of in (weight.shape, weight.stride))
        return [Weight(weight.columns, shape, stride, weight.offset)]
    flat = parameter.detach().reshape(1, -1)
    views = []
    for out in rule.push([weight.at(flat, 0)]):
        assert out is not None
        if out.untyped_storage().data_ptr() != flat.untyped_storage().data_ptr():
            return None
        offset = int(out.storage_offset() - flat.storage_offset())
        views.append(Weight(weight.columns, tuple(out.shape[1:]), out.stride()[1:], offset))
    return views
