"""Rows that each output of a last layer takes in without a new decomposition.

A square-root Kalman update multiplies each output's root of the covariance by the identity less a
few outer products. That serves only one ridge, so the rows are kept to be decomposed for another.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime.files import Placed, Tensors

#: The outer products are written out as one matrix once they are its side over this.
_WRITTEN_OUT = 8
_SAVED, _ON_HOST = "later.", ("diagonals", "sums")


class Later(NamedTuple):
    """What M rows have changed in the posteriors of K outputs, whose roots have X columns."""

    #: The rows: (M, W), (M, K) and (M, K).
    features: Tensor
    slopes: Tensor
    targets: Tensor | None
    #: Each root is multiplied by `dense` (K, X, X), then by I - `left`' `right`, both (K, J, X).
    dense: Tensor | None
    left: Tensor
    right: Tensor
    #: Each output's mean, (K, W).
    means: Tensor | None
    #: In float64 on the CPU: what they add to the diagonal of J'J in each basis, (K, R); and what
    #: they add to the degrees of freedom and to the mean times J'r, (2,).
    diagonals: Tensor
    sums: Tensor

    def times(self, rows: Tensor, at: slice, transposed: bool = False) -> Tensor:
        """`rows` (k, N, X) times the factor on the roots of the outputs `at`, or its transpose."""
        left, right, dense = self.left[at], self.right[at], self.dense
        if transposed:
            rows = rows - rows @ right.mT @ left
            return rows if dense is None else rows @ dense[at].mT
        rows = rows if dense is None else rows @ dense[at]
        return rows - rows @ left.mT @ right

    def then(self, left: Tensor, right: Tensor, may_write_out: bool) -> "Later":
        """Return it with the roots multiplied by I - `left`' `right` too."""
        left = torch.cat((self.left, left - left @ self.right.mT @ self.left), 1)
        right = torch.cat((self.right, right), 1)
        if not may_write_out or left.shape[1] * _WRITTEN_OUT < left.shape[2]:
            return self._replace(left=left, right=right)
        if self.dense is None:
            dense = left.neg().mT @ right
            dense.diagonal(0, 1, 2).add_(1)
        else:
            dense = self.dense.baddbmm(self.dense @ left.mT, right, alpha=-1)
        return self._replace(dense=dense, left=left[:, :0].clone(), right=right[:, :0].clone())

    def to(self, device: torch.device) -> "Later":
        moved = Later.from_state_dict(self.state_dict(), lambda part: part.to(device))
        assert moved is not None
        return moved

    def state_dict(self) -> Tensors:
        return {_SAVED + k: v.contiguous() for k, v in self._asdict().items() if v is not None}

    @classmethod
    def from_state_dict(cls, tensors: Tensors, placed: Placed) -> "Later | None":
        def read(name: str) -> Tensor | None:
            if (part := tensors.get(_SAVED + name)) is None:
                return None
            return part.clone() if name in _ON_HOST else placed(part)

        return cls._make(map(read, cls._fields)) if _SAVED + "sums" in tensors else None
