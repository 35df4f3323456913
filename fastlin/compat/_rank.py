"""Jacobians cut down to a given rank."""

from typing import Any

import torch
from torch import Tensor

from .._data import Batch
from .._jacobian import Jacobian, Linearizer
from .._jacobian.features import Features
from .._jacobian.rows import Rows
from .._kernels import Segments
from .._memory import available, require


def plain_features(jacobian: Jacobian) -> Features | None:
    """The Jacobian's one term, if that is a row of features for each example and nothing more."""
    term = jacobian.terms[0][1] if jacobian.terms else None
    if isinstance(term, Features) and term.slopes is None and term.head.bias is None:
        return term if len(term.features) == len(jacobian.output) else None
    return None


def dense(jacobian: Jacobian) -> Tensor:
    """(M, P)."""
    like, rows = jacobian.output, jacobian.height
    needed = rows * (rows + jacobian.width) * like.element_size()
    require(needed, available(like.device), "The full Jacobian", "Use fewer examples")
    matrix = like.new_zeros(rows, jacobian.width)
    jacobian.accumulate(matrix, torch.eye(rows, dtype=like.dtype, device=like.device))
    return matrix


def _truncated(matrix: Tensor, rank: int) -> Tensor:
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    product: Tensor = (left[:, :rank] * values[:rank]) @ right[:rank]
    return product


class Restricted(Linearizer):
    """Truncates the last layer's features to `rank`, and any other Jacobian as a whole."""

    rank: int

    def __call__(self, batch: Batch, **settings: Any) -> Jacobian:
        jacobian = super().__call__(batch, **settings)
        if term := plain_features(jacobian):
            term.features = _truncated(term.features, self.rank)
            return jacobian
        rows = Rows(_truncated(dense(jacobian), self.rank), Segments([(0, jacobian.width)]))
        return Jacobian.of(jacobian.output, jacobian.width, rows)
