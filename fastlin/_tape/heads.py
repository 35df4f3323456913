"""Finding the last layer from what a forward pass did."""

import math
import re
from collections.abc import Container, Iterable, Iterator, Mapping

from torch import Tensor

from .._runtime.nodes import Node, is_leaf, name, parents
from .rules import is_view

_PRODUCTS = {"Addmm0", "Mm0", "Bmm0", "Baddbmm0", "Convolution0", "Embedding0"}
_PRODUCTS |= {"SparseAddmm0", "Linear0", "Matmul0"}  # of sparse and nested tensors
_VECTOR_PRODUCTS = {"Mv0", "Addmv0"}
_SUMS = {"Add0", "Sub0"}
#: Whole layers that are one step.
_FUSED = re.compile("Rnn|Lstm|Gru|EmbeddingBag")
_LOOKUPS = {"Index0", "IndexSelect0", "Gather0", "Take0"}
#: Besides views, the steps through which a parameter is still itself.
_RELABELLINGS = {"Expand0", "Conj0", "ViewAsComplex0"}


def _through_views(node: Node, scalings: bool = False) -> Node:
    """The source of a view. With `scalings`, multiplying by a constant counts as a view."""
    passed = _RELABELLINGS | {"Mul0", "Mul1", "Div0", "Div1"} if scalings else _RELABELLINGS
    while (is_view(name(node)) or name(node) in passed) and len(parents(node)) == 1:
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


def _shape(node: Node, index: int = 0) -> list[int]:
    """The shape of one of a step's results. A nested tensor's is empty."""
    result = node._input_metadata[index]
    return [] if result.is_nested_tensor else result.shape


def _sizes(node: Node) -> dict[Node, int]:
    """The number of entries that a step takes from each of its parents."""
    edges = (edge for edge in node.next_functions if edge[0] is not None)
    return {parent: math.prod(_shape(parent, index)) for parent, index in edges}


def _is_matrix(parameter: Tensor) -> bool:
    return sum(length > 1 for length in parameter.shape) > 1


def _takes_data(node: Node) -> bool:
    """Whether a step looks rows up, or spreads its parameters over something larger."""
    if is_leaf(node) or name(node) in _RELABELLINGS or name(node) in ("Repeat0", "Cat0", "Stack0"):
        return False
    return name(node) in _LOOKUPS or math.prod(_shape(node)) > sum(_sizes(node).values())


def _is_low_rank(node: Node) -> bool:
    """Whether a step is the product of two parameters, which makes a weight and is no layer."""
    operands = [_through_views(parent, scalings=True) for parent in parents(node)]
    return name(node) in ("Mm0", "Bmm0") and len(operands) == 2 and all(map(is_leaf, operands))


def _derived_from(operand: Node, weights: Container[Node], strict: bool) -> list[Tensor]:
    """The parameters that an operand is made of, or none if it comes out of an earlier layer.

    If `strict`, there are also none if it seems to hold data, as a normalised input does.
    """
    found = []
    for node in _behind([operand], {}, weights):
        if node in weights:
            found += [one.variable for one in _behind([node], {}) if is_leaf(one)]
        elif is_leaf(node):
            found.append(node.variable)
        elif not _is_low_rank(node):
            if name(node) in _PRODUCTS or _FUSED.search(name(node)):
                return []
            if strict and _takes_data(node):
                return []
    return found


def _fans_out(node: Node, weights: Container[Node]) -> bool:
    """Whether a sum pairs its input with each of many prototypes, rather than adding a bias."""
    size, sizes = math.prod(_shape(node)), _sizes(node).items()
    return any(n < size and not _derived_from(parent, weights, True) for parent, n in sizes)


def _summed_weights(node: Node, weights: Container[Node]) -> list[Tensor]:
    """The parameters of a dot product that is written out, as in `(h * w).sum(-1)`."""
    (product,) = parents(node)
    if name(product) != "Mul0":
        return []
    rank, found = len(_shape(product)), []
    # Autograd gives a negative axis as an unsigned number.
    axes = [
        (axis - 2**64 * (axis >= 2**63)) % max(1, rank) - rank for axis in node._saved_dim or ()
    ]
    for parent, index in product.next_functions:
        shape = [] if parent is None else _shape(parent, index)
        if any(-axis <= len(shape) and shape[axis] > 1 for axis in axes):
            found += _derived_from(parent, weights, True)
    return found


def _own_parameters(node: Node, weights: Container[Node]) -> list[Tensor]:
    """The parameters that make `node` a layer: none, unless it multiplies by a matrix of them."""
    kind = name(node)
    if is_view(kind) or (kind in _SUMS and not _fans_out(node, weights)):
        return []
    if kind in ("Sum1", "Mean1"):
        return _summed_weights(node, weights)
    operands = list(map(_through_views, parents(node)))
    own = [parent.variable for parent in operands if is_leaf(parent)]
    others = [parent for parent in operands if not is_leaf(parent)]
    derived = [_derived_from(parent, weights, True) for parent in others]
    if kind not in _PRODUCTS | _VECTOR_PRODUCTS:
        if not all(derived):  # so one operand is a layer's output
            own += [p for made_of in derived if any(map(_is_matrix, made_of)) for p in made_of]
        return own if any(map(_is_matrix, own)) else []
    if any(p.ndim > 1 for p in own):  # its bias may still be scaled
        vectors = (at for at, parent in enumerate(others) if len(_shape(parent)) == 1)
        return own + [p for at in vectors for p in derived[at]]
    for parent, made_of in zip(others, derived, strict=True):  # a scaled or normalised weight
        loosely = _derived_from(parent, weights, False)
        own += loosely if any(p.ndim > 1 for p in loosely) else made_of
    return own


def last_layer(
    output: Tensor, gradients: Mapping[Node, list[Node]], made: Iterable[Node]
) -> list[Tensor]:
    """The parameters of the layers that reach `output` and feed no other layer.

    Parallel heads all count. A normalisation or a temperature after the head is not part of it.
    `gradients` has the nodes of those that the model took itself, each with what it differentiated.
    Taking one counts as a single step, so a force's last layer is its energy's. `made` has nodes
    that are known to be made of parameters alone.
    """
    weights = set(map(_through_views, filter(None, made)))
    heads: dict[Node, list[Tensor]] = {}
    biases: list[tuple[Node, Tensor]] = []
    for node in _behind([output.grad_fn] if output.grad_fn else [], gradients, heads):
        if node in gradients:
            continue
        if own := _own_parameters(node, weights):
            heads[node] = own
        elif name(node) in _SUMS and len(terms := parents(node)) == 2:
            product, bias = sorted((_through_views(t, scalings=True) for t in terms), key=is_leaf)
            if is_leaf(bias):
                biases.append((product, bias.variable))
    earlier = set(_behind([parent for head in heads for parent in parents(head)], gradients))
    final = {head: own for head, own in heads.items() if head not in earlier}
    added = [bias for product, bias in biases if product in final]
    return [parameter for own in final.values() for parameter in own] + added
