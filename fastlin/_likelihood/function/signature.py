"""Recognising a function, which cannot be saved, by the log probabilities that it gives."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch import distributions as D

from .calling import Function, called, evaluating, name_of, widest
from .fisher import irregular, mixes_examples
from .probes import link_of, log_probabilities, made_up

_TOLERANCE = 1e-4


def _scores(function: Function, output: Tensor) -> tuple[D.Distribution, Tensor]:
    """The distribution, and for each example a few sums of its log probabilities, (N, 3)."""
    with evaluating(output.device, grad=False):
        distribution = called(function, wide := widest(output), output.dtype)
        logs = log_probabilities(distribution, wide).reshape(3, len(output), -1)
        return distribution, (logs * irregular(logs.shape[2:], logs)).mean(2).T


def require_examplewise(function: Function, output: Tensor) -> None:
    """Raise unless examples get the same distributions in a batch as beside their own copies."""
    for batch in output, made_up(output.shape[1:], output):
        whole = _scores(function, batch)[1]
        for at in 0, -1:
            apart = _scores(function, batch[[at, at]])[1]
            if not torch.allclose(apart, whole[at], _TOLERANCE, _TOLERANCE):
                raise mixes_examples()


class Signature(NamedTuple):
    """What a function gives for a few made-up examples, whose outputs have this `shape`."""

    family: str
    classifies: bool
    shape: list[int]
    scores: list[float]
    #: The fields of a `Link`, if the outputs are a classifier's logits.
    link: list[Any] | None

    @classmethod
    def of(cls, function: Function, shape: Any, like: Tensor) -> "Signature":
        distribution, scores = _scores(function, made_up(shape, like))
        classifies = isinstance(distribution, D.Categorical | D.OneHotCategorical | D.Bernoulli)
        link = link_of(function, shape, like) if classifies else None
        facts = list(shape), scores.flatten().tolist(), link and list(link)
        return cls(name_of(distribution), classifies, *facts)

    def difference(self, function: Function, like: Tensor) -> str | None:
        """How `function` differs from the one that was fitted, in words, if it does."""
        distribution, scores = _scores(function, made_up(tuple(self.shape), like))
        if (family := name_of(distribution)) != self.family:
            return f"gives a {family}, but gave a {self.family} in the fit"
        pairs = zip(scores.flatten().tolist(), self.scores, strict=True)
        if all(math.isclose(*pair, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE) for pair in pairs):
            return None
        return f"gives a {self.family} with other parameters than in the fit"

    def __str__(self) -> str:
        return " ".join((self.family, *(f"{score:.3g}" for score in self.scores)))
