"""A cheaper tape for the survey, in which cotangents depend on each other as they do in the model.

A large weight's product is a sum over the columns of its cotangent. Here those columns, and the
weight's, are first added up in groups with fixed factors. The result has other values, but each of
its rows is still made of every entry of the same row of the cotangent, and of nothing else.
"""

import math

import torch
from torch import Tensor

from .rules.matmul import Matmul
from .tape import Op, Tape
from .weight import Weight

#: The most parts that the columns are cut into, and the fewest columns in a part.
_MOST_PARTS, _NARROWEST = 16, 64
#: The least multiply-adds in a product that is worth folding, and the least of each of its sizes.
_FOLDED_FROM, _SHORTEST = 1 << 26, 256
#: The rows of a cotangent on which the true product is taken too.
_COMPARED = 8


def _folded(t: Tensor) -> Tensor:
    first, *others = t.split(max(_NARROWEST, math.ceil(t.shape[-1] / _MOST_PARTS)), -1)
    total = first.clone()
    for at, part in enumerate(others, 1):  # no two factors are alike, so that parts do not cancel
        total[..., : part.shape[-1]].add_(part, alpha=(-1) ** at * (1 + at / _MOST_PARTS) ** 0.5)
    return total


class _FoldedMatmul(Matmul):
    def __init__(self, whole: Matmul) -> None:
        vars(self).update(vars(whole))

    def _to_input(self, g: Tensor) -> Tensor:
        """Pull `g` back to the input, rescaled so that deep models keep the true size."""
        cotangents, weight = _folded(g), _folded(self.right).T
        rows = cotangents[0].abs().amax(1).topk(min(_COMPARED, g.shape[1])).indices
        true, folded = g[0, rows] @ self.right.T, cotangents[0, rows] @ weight
        gain = (true.double().norm() / folded.double().norm()).item()
        return torch.matmul(cotangents, weight.mul_(gain) if 0 < gain < math.inf else weight)


def _cheaper(op: Op) -> Op:
    rule, weight = op.rule, op.inputs[-1]
    if type(rule) is not Matmul or not isinstance(weight, Weight) or rule.work < _FOLDED_FROM:
        return op
    return (
        op._replace(rule=_FoldedMatmul(rule))
        if min(math.prod(rule.shape[:-1]), *weight.shape) >= _SHORTEST
        else op
    )


def with_folded_products(tape: Tape) -> Tape:
    """`tape`, for pulling back probes on the CPU. On an accelerator the calls would cost more."""
    return Tape(list(map(_cheaper, tape.ops)), tape.output, tape.dtype, tape.device, tape.eps)
