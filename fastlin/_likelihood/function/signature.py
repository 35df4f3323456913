"""Recognising a function, which cannot be saved, by the log probabilities that it gives."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch import distributions as D

from .calling import Function, called, evaluating, name_of, support_of, widest
from .fisher import irregular, mixes_examples

_TOLERANCE = 1e-4


def _scores(function: Function, output: Tensor) -> tuple[D.Distribution, Tensor]:
    """The distribution, and for each example a few sums of its log probabilities, (N, 3)."""
    with evaluating(output.device, grad=False):
        distribution = called(function, wide := widest(output), output.dtype)
        support, shape = support_of(distribution), distribution.event_shape
        found = []
        for step in range(3):
            if not support.is_discrete:
                free = (onto := D.transform_to(support)).inverse_shape(shape)
                label = onto(wide.new_full(free, 0.9 * step - 0.6))
            elif shape:
                label = (torch.arange(shape.numel()).view(shape) == step % shape.numel()).to(wide)
            else:
                label = wide.new_tensor(step**2).clamp_max(getattr(support, "upper_bound", step**2))
            label = label.expand(distribution.batch_shape + shape)
            logs = widest(distribution.log_prob(label)).reshape(len(output), -1)
            logs = logs.nan_to_num(0, 0, 0).asinh()
            found.append((logs * irregular(logs.shape[1:], logs)).mean(1))
        return distribution, torch.stack(found, 1)


def require_examplewise(function: Function, output: Tensor) -> None:
    """Raise unless two of a batch's examples get the same distributions when they are apart."""
    if len(output) > 1:
        whole, apart = (_scores(function, some)[1] for some in (output, output[[-1, 0]]))
        if not torch.allclose(whole[[-1, 0]], apart, _TOLERANCE, _TOLERANCE):
            raise mixes_examples()


class Signature(NamedTuple):
    """What a function gives for two made-up examples, whose outputs have this `shape`."""

    family: str
    classifies: bool
    shape: list[int]
    scores: list[float]

    @classmethod
    def of(cls, function: Function, shape: Any, like: Tensor) -> "Signature":
        unit = irregular(torch.Size(shape), torch.empty(0, dtype=torch.float64, device="cpu")) - 1
        distribution, scores = _scores(function, torch.stack((unit, 4 * unit - 1)).to(like))
        classifies = isinstance(distribution, D.Categorical | D.OneHotCategorical | D.Bernoulli)
        return cls(name_of(distribution), classifies, list(shape), scores.flatten().tolist())

    def difference(self, function: Function, like: Tensor) -> str | None:
        """How `function` differs from the one that was fitted, in words, if it does."""
        found = Signature.of(function, self.shape, like)
        if found.family != self.family:
            return f"gives a {found.family}, but gave a {self.family} in the fit"
        pairs = zip(found.scores, self.scores, strict=True)
        if all(math.isclose(*pair, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE) for pair in pairs):
            return None
        return f"gives a {self.family} with other parameters than in the fit"

    def __str__(self) -> str:
        return " ".join((self.family, *(f"{score:.3g}" for score in self.scores)))
