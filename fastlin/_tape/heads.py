"""Finding the last layer from what a forward pass did."""

import math
import re
from collections.abc import Container, Iterator, Mapping

from torch import Tensor

from .nodes import Node, is_leaf, name, parents
from .rules import is_view

_PRODUCTS = {"Addmm0", "Mm0", "Bmm0", "Baddbmm0", "Convolution0", "Embedding0"}
_PRODUCTS |= {"SparseAddmm0", "Linear0", "Matmul0"}  # of sparse and nested tensors
_SUMS = {"Add0", "Sub0"}
#: Whole layers that are one step.
_FUSED = re.compile("Rnn|Lstm|Gru|EmbeddingBag")
#: Besides views, the steps through which a parameter is still itself.
_RELABELLINGS = {"Expand0", "Conj0", "ViewAsComplex0"}


def _through_views(node: Node) -> Node:
    while is_view(name(node)) or name(node) in _RELABELLINGS:
        (node,) = parents(node)
    return node


def _behind(
    roots: list[Node], inner: Mapping[Node, list[Node]], ends: Container[Node] = ()
) -> Iterator[Node]:
    """`roots` and what they come from, as far as `ends`. `inner` replaces some nodes' parents."""
    stack, seen = list(roots), set(roots)
    while stack:
        yield (node := stack.pop())
        if node not in ends:
            fresh = [one for one in inner.get(node) or parents(node) if one not in seen]
            seen.update(fresh)
            stack += fresh


def _derived_from(operand: Node) -> list[Tensor]:
    """The parameters that an operand is made of, or none if it comes out of an earlier layer."""
    found = []
    for node in _behind([operand], {}):
        if name(node) in _PRODUCTS or _FUSED.search(name(node)):
            return []
        if is_leaf(node):
            found.append(node.variable)
    return found


def _fans_out(node: Node) -> bool:
    """Whether a sum pairs its input with each of many prototypes, rather than adding a bias."""
    if node._input_metadata[0].is_nested_tensor:
        return False
    size = math.prod(node._input_metadata[0].shape)
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    inputs = [(parent, index) for parent, index in edges if not is_leaf(_through_views(parent))]
    return any(math.prod(parent._input_metadata[index].shape) < size for parent, index in inputs)


def _own_parameters(node: Node) -> list[Tensor]:
    """The parameters that make `node` a layer: none, unless it multiplies by a matrix of them."""
    if is_view(name(node)) or (name(node) in _SUMS and not _fans_out(node)):
        return []
    operands = list(map(_through_views, parents(node)))
    own = [parent.variable for parent in operands if is_leaf(parent)]
    if name(node) in _PRODUCTS and not any(p.ndim > 1 for p in own):
        for parent in (one for one in operands if not is_leaf(one)):
            made_of = _derived_from(parent)  # a normalised or masked weight
            own += made_of if any(p.ndim > 1 for p in made_of) else []
    product = name(node) in _PRODUCTS or name(node) in ("Mv0", "Addmv0")
    return own if product or any(p.ndim > 1 for p in own) else []


def last_layer(output: Tensor, gradients: Mapping[Node, list[Node]]) -> list[Tensor]:
    """The parameters of the layers that reach `output` and feed no other layer.

    Parallel heads all count. A normalisation or a temperature after the head is not part of it.
    `gradients` has the nodes of those that the model took itself, each with what it differentiated.
    Taking one counts as a single step, so a force's last layer is its energy's.
    """

    heads: dict[Node, list[Tensor]] = {}
    biases: list[tuple[Node, Tensor]] = []
    for node in _behind([output.grad_fn] if output.grad_fn else [], gradients, heads):
        if node in gradients:
            continue
        if own := _own_parameters(node):
            heads[node] = own
        elif name(node) in _SUMS and len(terms := parents(node)) == 2:
            product, bias = sorted(map(_through_views, terms), key=is_leaf)
            if is_leaf(bias):
                biases.append((product, bias.variable))
    earlier = set(_behind([parent for head in heads for parent in parents(head)], gradients))
    final = {head: own for head, own in heads.items() if head not in earlier}
    added = [bias for product, bias in biases if product in final]
    return [parameter for own in final.values() for parameter in own] + added
