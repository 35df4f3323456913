"""From a model's output to its tape. A path is read once, and later passes are only bound to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from .._runtime import nodes
from .chains import fused
from .graph import Binder, Graph, Place, Unbound, unbound
from .rules import NoRule, Rule, rule_for
from .rules.arithmetic import Add
from .rules.recurrent import Cell
from .rules.shape import Permute
from .tape import Op, Source, Tape
from .weight import Weight

#: Steps that leave a tangent as it is, so that a tape needs none for them.
_COPIES = {"ToCopy0", "Clone0", "Alias0"}
#: The most paths whose readings are kept. A recurrent model has one for each length.
_MOST_PATHS = 32
#: The most sizes of one path for which anything is kept. Each takes about 100 kB for GPT-2.
MOST_SIZES = 768


class Unsupported(Exception):
    """A pass that has no tape, and no second derivatives. The message says why."""


@dataclass
class Reading:
    """A path's tape, less its rules, so that it holds nothing of the pass that it came from."""

    steps: list[Unbound]
    #: The views of weights that a pass may take differently, as `table[:length]` does: each with
    #: the weight, the number of its leaf, and what the view gave.
    views: list[tuple[Binder, Weight, int, list[Weight]]]
    output: int | None
    eps: float
    signature: tuple[object, ...]
    #: For each of the graph's `sizes` that has been met, what its tapes have in common.
    known: dict[object, dict[str, object]] = field(default_factory=dict)

    def bind(self, graph: Graph) -> Tape | None:
        """The tape of `graph`, which has this path; or None if it must be read for itself."""
        try:
            for binder, weight, leaf, made in self.views:
                if _views(binder(graph), weight, graph.nodes[leaf].variable) != made:
                    return None
            ops = [step.bound(graph) for step in self.steps]
        except NoRule:
            return None
        tape = Tape(ops, self.output, graph.dtype, graph.device, self.eps)
        if (known := self.known.get(graph.sizes)) is not None:
            return tape.sharing(known)
        if tape.signature != self.signature:
            return None
        self.known[graph.sizes] = tape.summary(next(iter(self.known.values())))
        if len(self.known) > MOST_SIZES:
            del self.known[next(iter(self.known))]
        return tape


#: The readings of the latest paths through one model.
Readings = dict[object, Reading]


def record(
    output: Tensor,
    weights: Mapping[int, Weight],
    dtype: torch.dtype,
    readings: Readings | None = None,
) -> Tape:
    """The steps that lead from `weights`, keyed by `id` of the parameter, to `output`.

    Tangents and cotangents will be in `dtype`. Views of parameters become `Weight`s, not steps.
    The path's reading is taken from `readings`, or else added to them.
    """
    graph, readings = Graph(output, weights, dtype), {} if readings is None else readings
    reading = readings.pop(graph.path, None)
    if reading is None or (tape := reading.bind(graph)) is None:
        tape, reading = _read(graph, output.output_nr, weights)
    readings[graph.path] = reading
    if len(readings) > _MOST_PATHS:
        del readings[next(iter(readings))]
    return tape


def _read(graph: Graph, result: int, weights: Mapping[int, Weight]) -> tuple[Tape, Reading]:
    """The tape that leads to one `result` of the graph's first node, and its reading."""
    sources: dict[tuple[nodes.Node, int], Source] = {}
    leaves: dict[range, int] = {}
    ops: list[Op] = []
    binders: dict[int, Binder] = {}
    step_nodes: dict[int, int] = {}
    views = []
    coarsest, numbers = torch.finfo(graph.dtype).eps, graph.numbers
    root = graph.nodes[0] if graph.nodes else None
    consumed = {edge for node in graph.nodes for edge in node.next_functions} | {(root, result)}

    def step(name: str, rule: Rule, binder: Binder, inputs: tuple[Source, ...]) -> range:
        start = ops[-1].outputs.stop if ops else 0
        ops.append(Op(name, rule, inputs, range(start, start + len(rule.out_shapes))))
        binders[start], step_nodes[start] = binder, numbers[node]
        return ops[-1].outputs

    for node in nodes.ancestry(root) if root else ():
        if nodes.is_leaf(node):
            if weight := weights.get(id(node.variable)):
                sources[node, 0], leaves[weight.columns] = weight, numbers[node]
            continue
        edges = node.next_functions
        inputs = tuple([sources.get(edge) for edge in edges])
        if inputs.count(None) == len(inputs):
            continue
        dtypes = graph.dtypes(numbers[node])
        used = [index for index in range(len(dtypes)) if (node, index) in consumed]
        operands = [
            None if source is None else (numbers[parent], index)
            for source, (parent, index) in zip(inputs, edges, strict=True)
        ]
        if node._input_metadata[used[0]].is_nested_tensor:
            raise Unsupported("it works on nested tensors")
        if (name := nodes.name(node)).startswith(("SparseCooTensor", "SparseCompressedTensor")):
            raise Unsupported("it makes a sparse tensor from the parameters")
        coarsest = max(coarsest, torch.finfo(dtypes[used[0]]).eps)
        given = [at and graph.dtypes(at[0])[at[1]] for at in operands]
        place = Place(numbers[node], operands, given, dtypes, used)
        rule = rule_for(place.call(graph))
        binder = place.binder(type(rule), node)
        made: Sequence[Source] | None = None
        if rule.is_view and node is not root:
            if name in _COPIES:
                made = inputs
            elif isinstance(viewed := inputs[0], Weight):
                leaf = leaves[viewed.columns]
                made = found = _views(rule, viewed, graph.nodes[leaf].variable)
                if found is not None and name != "T0":  # which has only one way to go
                    views.append((binder, viewed, leaf, found))
        elif isinstance(rule, Cell):
            gates = list(inputs[:2])
            for slot, bias in enumerate(inputs[3:]):
                if bias is not None:
                    adding = partial(_bias, place, slot, rule.in_shape(slot)[1])
                    gates[slot] = step("Add0", adding(graph), adding, (gates[slot], bias))[0]
            inputs = *gates, inputs[2]
        for index, source in enumerate(made or step(name, rule, binder, inputs)):
            sources[node, index] = source
    last = sources.get((root, result))
    assert not isinstance(last, Weight)
    tape = fused(Tape(ops, last, graph.dtype, graph.device, coarsest), graph, step_nodes, binders)
    steps = unbound(tape.ops, binders)
    return tape, Reading(
        steps, views, last, coarsest, tape.signature, {graph.sizes: tape.summary()}
    )


def _bias(cell: Place, slot: int, width: int, graph: Graph) -> Add:
    """The rule that adds a bias to the `cell`'s gates in `slot`, which are of that `width`."""
    call = cell.call(graph)
    gates = call.out_shapes[0][0], width
    return Add(call._replace(in_shapes=call.in_shapes[slot::3], out_shapes=[gates], used=[0]))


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
