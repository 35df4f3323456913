"""A last layer's Jacobian read straight from autograd's graph, once a tape has shown the way."""

import torch
from torch import Tensor

from .._jacobian import Jacobian, OutputInfo
from .._jacobian.features import Features, Head
from .._tape import nodes

#: Steps that leave every entry where it was, in row-major order, and have no other operand.
_RESHAPES = {"View0", "UnsafeView0", "ReshapeAlias0", "Alias0", "Clone0", "ToCopy0"}
_RESHAPES |= {"Squeeze0", "Squeeze1", "Squeeze2", "Unsqueeze0"}


def _product(output: Tensor) -> tuple[nodes.Node, object] | None:
    """The linear layer that `output` is a reshape of, and a key for that path; or None."""
    node: nodes.Node = output.grad_fn
    steps = []
    while (name := nodes.name(node)) in _RESHAPES:
        steps.append(name)
        node = node.next_functions[0][0]
    if name not in ("Addmm0", "Mm0"):
        return None
    *added, (inputs, _), (weight, _) = node.next_functions
    if inputs is not None or nodes.name(weight) != "T0":
        return None
    leaves = [weight.next_functions[0][0], *(bias for bias, _ in added if bias is not None)]
    if not all(map(nodes.is_leaf, leaves)):
        return None
    if added and (node._saved_alpha, node._saved_beta) != (1, 1):
        return None
    sizes = tuple([min(length, 2) for length in output.shape])
    return node, (name, *steps, sizes, *[id(leaf.variable) for leaf in leaves])


class Shortcuts:
    """The paths that are one linear layer and reshapes, and whose tape has passed its check.

    Every pass's own graph is matched, so one that takes another path goes to the tape.
    """

    def __init__(self) -> None:
        self._known: dict[object, tuple[Head, OutputInfo]] = {}

    def __bool__(self) -> bool:
        return bool(self._known)

    def learn(self, output: Tensor, jacobian: Jacobian) -> None:
        """Note the path of `output`, if a shortcut gives the same as its checked `jacobian`."""
        term, found = jacobian.features, _product(output)
        if term is None or found is None or term.slopes is not None or term.positions != 1:
            return
        self._known[found[1]] = term.head, jacobian.info

    def jacobian(
        self, output: Tensor, values: Tensor, n_params: int, dtype: torch.dtype
    ) -> Jacobian | None:
        """That of `output`, with its `values` and features rounded to `dtype`; or None if its path
        is not known. Gradients must be off.
        """
        if not self._known or (found := _product(output)) is None or found[1] not in self._known:
            return None
        (head, info), node = self._known[found[1]], found[0]
        if values.numel() // values.shape[0] % head.weight.shape[0]:  # a row spans examples
            return None
        inputs = getattr(node, "_saved_mat1" if len(node.next_functions) == 3 else "_saved_self")
        if not inputs.dtype == dtype == values.dtype:
            inputs = inputs.to(dtype).to(values.dtype)
        rows = inputs.clone() if head.bias is None else torch.constant_pad_nd(inputs, (0, 1), 1)
        term = Features(head, rows, None, 1)
        return Jacobian(values, n_params, None, [(slice(0, values.numel()), term)], info=info)
