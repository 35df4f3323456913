"""One pass's autograd graph, numbered so that passes down the same path can share a reading."""

from collections.abc import Callable, Mapping
from operator import attrgetter, itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime import nodes
from .rules import Call, Rule
from .rules.base import Shape
from .tape import Op, Source
from .weight import Weight


class Graph:
    """The nodes behind `output`, from its own, with the shape and dtype of each one's results.

    `path` is equal for two graphs just if their nodes are of the same kinds and dtypes, and are
    linked in the same way to each other and to the `weights`. `sizes` has all the shapes.
    """

    def __init__(self, output: Tensor, weights: Mapping[int, Weight], dtype: torch.dtype) -> None:
        self.dtype, self.device = dtype, output.device
        self.nodes: list[nodes.Node] = [] if output.grad_fn is None else [output.grad_fn]
        self.numbers: dict[nodes.Node, int] = {None: -1} | dict.fromkeys(self.nodes, 0)
        self.shapes: list[tuple[Shape, ...]] = []
        found, numbers, shapes = self.nodes, self.numbers, self.shapes
        path: list[object] = [dtype, output.output_nr]
        for node in found:
            if not (edges := node.next_functions) and nodes.is_leaf(node):
                leaf = node.variable
                path.append(weight := weights.get(id(leaf)))
                shapes.append((tuple(leaf.shape) if weight else (),))
                continue
            path.append(type(node))
            for parent, index in edges:
                if (number := numbers.get(parent)) is None:
                    number = numbers[parent] = len(found)
                    found.append(parent)
                path += number, index
            results: tuple[Shape, ...] = ()
            for result in node._input_metadata:
                path.append(result.dtype)
                try:
                    results += ((*result.shape,),)
                except RuntimeError:  # a nested tensor has none
                    results += ((),)
            shapes.append(results)
        self.path, self.sizes = tuple(path), tuple(shapes)

    def dtypes(self, number: int) -> list[torch.dtype]:
        return [result.dtype for result in self.nodes[number]._input_metadata]


#: Makes a step's rule from any graph with the path that it was first read from.
Binder = Callable[[Graph], Rule]


class Unbound(NamedTuple):
    """An `Op` without its rule, so that it holds nothing of the pass that it was read from."""

    name: str
    binder: Binder
    inputs: tuple[Source, ...]
    outputs: range

    def bound(self, graph: Graph) -> Op:
        name, binder, inputs, outputs = self
        return Op(name, binder(graph), inputs, outputs)


def unbound(ops: list[Op], binders: Mapping[int, Binder]) -> list[Unbound]:
    """`binders` has each step's, by its first output."""
    return [Unbound(op.name, binders[op.outputs.start], op.inputs, op.outputs) for op in ops]


class Place(NamedTuple):
    """Where a call is in a path: its node's number, and the node and result of each operand."""

    number: int
    operands: list[tuple[int, int] | None]
    in_dtypes: list[torch.dtype | None]
    out_dtypes: list[torch.dtype]
    used: list[int]

    def call(self, graph: Graph) -> Call:
        number, operands, in_dtypes, out_dtypes, used = self
        shapes, in_shapes = graph.shapes, []
        for at in operands:
            in_shapes.append(at and shapes[at[0]][at[1]])
        return Call(
            graph.nodes[number],
            in_shapes,
            shapes[number],
            in_dtypes,
            out_dtypes,
            used,
            graph.dtype,
            graph.device,
        )

    def binder(self, kind: type[Rule], node: nodes.Node) -> Binder:
        """Return the binder for a rule of this `kind`, which was made for `node`."""
        call, number = self.call, self.number
        if kind.settings is None:
            return lambda graph: kind(call(graph))
        names = [name for name in kind.settings if hasattr(node, name)]
        settings = attrgetter(*names) if names else type
        shapes = itemgetter(number, *[at[0] for at in self.operands if at])
        latest: tuple[object, Rule] | None = None

        def shared(graph: Graph) -> Rule:
            nonlocal latest
            key = shapes(graph.shapes), settings(graph.nodes[number])
            if latest is None or latest[0] != key:
                latest = key, kind(call(graph))
            return latest[1]

        return shared
