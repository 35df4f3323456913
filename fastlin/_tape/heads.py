"""Finding the last layer from what a forward pass did."""

import math

from torch import Tensor

from .nodes import Node, ancestry, is_leaf, name, parents
from .rules import is_view

_PRODUCTS = {"Addmm0", "Mm0", "Bmm0", "Baddbmm0", "Convolution0", "Embedding0"}
_SUMS = {"Add0", "Sub0"}


def _through_views(node: Node) -> Node:
    while is_view(name(node)) or name(node) == "Expand0":
        (node,) = parents(node)
    return node


def _derived_from(node: Node) -> list[Tensor]:
    """The parameters that an operand is made of, or none if it comes out of an earlier layer."""
    found = []
    stack, seen = [node], {node}
    while stack:
        node = stack.pop()
        if name(node) in _PRODUCTS:
            return []
        if is_leaf(node):
            found.append(node.variable)
        fresh = [parent for parent in parents(node) if parent not in seen]
        seen.update(fresh)
        stack += fresh
    return found


def _fans_out(node: Node) -> bool:
    """Whether a sum pairs its input with each of many prototypes, rather than adding a bias."""
    size = math.prod(node._input_metadata[0].shape)
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    inputs = [(parent, index) for parent, index in edges if not is_leaf(_through_views(parent))]
    return any(math.prod(parent._input_metadata[index].shape) < size for parent, index in inputs)


def _own_parameters(node: Node) -> list[Tensor]:
    """The parameters that make `node` a layer: none, unless it multiplies by a matrix of them."""
    if is_view(name(node)) or (name(node) in _SUMS and not _fans_out(node)):
        return []
    own = []
    for parent in map(_through_views, parents(node)):
        if is_leaf(parent):
            own.append(parent.variable)
        elif name(node) in _PRODUCTS:  # a normalised or masked weight
            made_of = _derived_from(parent)
            own += made_of if any(p.ndim > 1 for p in made_of) else []
    product = name(node) in _PRODUCTS or name(node) in ("Mv0", "Addmv0")
    return own if product or any(p.ndim > 1 for p in own) else []


def last_layer(output: Tensor) -> list[Tensor]:
    """The parameters of the layers that reach `output` and feed no other layer.

    Parallel heads all count. A normalisation or a temperature after the head is not part of it.
    """
    if output.grad_fn is None:
        return []
    heads: dict[Node, list[Tensor]] = {}
    biases: list[tuple[Node, Tensor]] = []
    stack, seen = [output.grad_fn], {output.grad_fn}
    while stack:
        node = stack.pop()
        if own := _own_parameters(node):
            heads[node] = own
            continue
        if name(node) in _SUMS and len(terms := parents(node)) == 2:
            product, bias = sorted(map(_through_views, terms), key=is_leaf)
            if is_leaf(bias):
                biases.append((product, bias.variable))
        fresh = [parent for parent in parents(node) if parent not in seen]
        seen.update(fresh)
        stack += fresh
    earlier = {node for head in heads for node in ancestry(head) if node is not head}
    final = {head: own for head, own in heads.items() if head not in earlier}
    added = [bias for product, bias in biases if product in final]
    return [parameter for own in final.values() for parameter in own] + added
