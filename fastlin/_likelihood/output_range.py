"""Telling probabilities from logits by their values."""

import torch
from torch import Tensor

from .._jacobian import Ending
from .._runtime.errors import FastlinError
from .._runtime.ranks import Ranks

#: Allowances for rounding, or for a small constant that was added: in an entry, and in a sum.
_ENTRY, _SUM = 0.01, 0.02
_PROBABILITIES, _LOGS = "probabilities", "log-probabilities"


def _sums_to_one(output: Tensor) -> bool:
    axes = {at for at in (1, output.ndim - 1) if 0 < at < output.ndim and output.shape[at] > 1}
    return any(bool(((output.sum(axis) - 1).abs() < _SUM).all()) for axis in axes)


class OutputRange:
    """What a classifier's outputs could be, besides logits, by all that have been seen."""

    def __init__(self) -> None:
        self.possible = [_PROBABILITIES, _LOGS]

    def add(self, output: Tensor, ending: Ending) -> None:
        """Logits too may lie within a range, so that counts only after a suitable `ending`."""
        if not self.possible:
            return
        low, high = torch.stack(output.aminmax()).tolist()
        bounded = -_ENTRY <= low and high <= 1 + _ENTRY
        holds = {
            _PROBABILITIES: (bounded and ending != "linear")
            or (low > -1 and high < 2 and _sums_to_one(output)),
            _LOGS: high <= _ENTRY and ending == "logarithm",
        }
        self.possible = [kind for kind in self.possible if holds[kind]]

    def kind(self, ranks: Ranks) -> str:
        """Return what they are, by the outputs that all the `ranks` have seen."""
        seen = ranks.all_gather_object(self.possible)
        return next((kind for kind in seen[0] if all(kind in own for own in seen)), "logits")


def require_logits(kind: str, softmax: bool) -> None:
    """Raise unless outputs of this kind may go through a softmax, or else through a sigmoid."""
    if kind == "logits" or (kind == _LOGS and softmax):
        return
    remedy = "softmax, or with `output=lambda p: p.clamp_min(1e-30).log()`"
    if not softmax:
        remedy = (
            "sigmoid. Where that has not rounded to 0 or 1, and lost its gradient, the same comes "
            f"of `output=lambda p: p{'.exp()' * (kind == _LOGS)}.logit(1e-7)`"
        )
    raise FastlinError(
        f"The model's outputs are already {kind}, and this needs logits. Fit the model without its "
        f"{remedy}."
    )
