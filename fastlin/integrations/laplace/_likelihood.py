"""A laplace-torch likelihood on one batch: its loss, its Hessian W, and a root of W."""

from abc import ABC, abstractmethod

import torch
from laplace.likelihoods import CategoricalLikelihood, Likelihood
from torch import Tensor

from ..._data import Batch
from ..._errors import FastlinError
from .._curvature import Curvature, check_loss, labels_of


def symmetric_root(matrices: Tensor) -> Tensor:
    """L with L L' = each of `matrices` (..., C, C), which may be singular."""
    values, vectors = torch.linalg.eigh(matrices)
    return vectors * values.clamp_min(0).sqrt().unsqueeze(-2) @ vectors.mT


def apply(matrices: Tensor, vectors: Tensor) -> Tensor:
    """`matrices` (..., C, C) times `vectors` (T, ..., C)."""
    return (matrices @ vectors.movedim(0, -1)).movedim(-1, 0)


class Observed(Curvature, ABC):
    def __init__(self, likelihood: Likelihood, output: Tensor, labels: Tensor) -> None:
        self.loss = likelihood.loss_factor * likelihood.loss(output, labels)
        self.observations = likelihood.n_observations(output, labels)

    @abstractmethod
    def coloured(self, noise: Tensor) -> Tensor:
        """Draws from N(0, W), given standard normal ones."""


class _Matrices(Observed):
    def __init__(self, likelihood: Likelihood, output: Tensor, labels: Tensor) -> None:
        super().__init__(likelihood, output, labels)
        self._hessian = likelihood.output_hessian(output, labels)

    def times(self, vectors: Tensor) -> Tensor:
        return apply(self._hessian, vectors)

    def coloured(self, noise: Tensor) -> Tensor:
        return apply(symmetric_root(self._hessian), noise)


class _Softmax(Observed):
    """W = diag(p) - p p', which is not formed, as there may be thousands of classes."""

    def __init__(self, likelihood: CategoricalLikelihood, output: Tensor, labels: Tensor) -> None:
        super().__init__(likelihood, output, labels)
        self._probs = output.softmax(-1)
        if not labels.is_floating_point():
            self._probs *= (labels != likelihood.ignore_index).unsqueeze(-1)

    def _centred(self, values: Tensor) -> Tensor:
        return values - self._probs * values.sum(-1, keepdim=True)

    def times(self, vectors: Tensor) -> Tensor:
        return self._centred(self._probs * vectors)

    def coloured(self, noise: Tensor) -> Tensor:
        return self._centred(self._probs.sqrt() * noise)


def observe(likelihood: Likelihood, batch: Batch, output: Tensor) -> Observed:
    if output.ndim < 2:
        raise FastlinError(
            f"The model's output has shape {tuple(output.shape)}, but laplace-torch reads its last "
            "axis as the outputs of one example. Return (N, 1), and give labels of that shape."
        )
    labels = labels_of(batch, output)
    observed: Observed
    if type(likelihood) is CategoricalLikelihood and likelihood.weight is None:
        observed = _Softmax(likelihood, output, labels)
    else:
        observed = _Matrices(likelihood, output, labels)
    check_loss(observed.loss, batch)
    return observed
