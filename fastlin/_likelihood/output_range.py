"""Telling probabilities from logits by their values."""

import torch
from torch import Tensor

from .._runtime.errors import FastlinError

#: Allowances for rounding, which may have been in bfloat16: in an entry, and in a sum.
_ENTRY, _SUM = 1e-5, 0.02
_PROBABILITIES, _LOGS = "probabilities", "log-probabilities"


def _sums_to_one(output: Tensor) -> bool:
    axes = {axis for axis in (1, output.ndim - 1) if 0 < axis < output.ndim}
    return any(bool(((output.sum(axis) - 1).abs() < _SUM).all()) for axis in axes)


class OutputRange:
    """What a classifier's outputs could be, besides logits, by all that have been seen."""

    def __init__(self) -> None:
        self.possible, self._settled = [_PROBABILITIES, _LOGS], False

    @classmethod
    def known(cls, kind: str) -> "OutputRange":
        """One that a fit has settled."""
        known = cls()
        known.possible, known._settled = [kind], True
        return known

    def add(self, output: Tensor, linear: bool) -> None:
        """`linear` outputs have had no activation, so lying within a range proves nothing."""
        if self._settled or not self.possible:
            return
        low, high = torch.stack(output.aminmax()).tolist()
        bounded = -_ENTRY <= low and high <= 1 + _ENTRY
        holds = {
            _PROBABILITIES: bounded and (not linear or _sums_to_one(output)),
            _LOGS: high <= _ENTRY and not linear,
        }
        self.possible = [kind for kind in self.possible if holds[kind]]

    @property
    def kind(self) -> str:
        return self.possible[0] if self.possible else "logits"


def require_logits(kind: str, softmax: bool) -> None:
    """Raise unless outputs of this kind may go through a softmax, or else through a sigmoid."""
    if kind == "logits" or (kind == _LOGS and softmax):
        return
    function = "p.exp().logit(1e-7)" if kind == _LOGS else "p.logit(1e-7)"
    raise FastlinError(
        f"The model's outputs are already {kind}, and this needs logits. Fit the model without its "
        f"{'softmax' if softmax else 'sigmoid'}, or fit with `output=lambda p: "
        f"{'p.clamp_min(1e-30).log()' if softmax else function}`."
    )
