"""Choosing the prior's and the noise's standard deviations, where the user has not."""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._errors import FastlinError, warn
from .._jacobian import Jacobian, Problem

#: For logits: the noise, as a share of the prior's spread. On LeNet, less noise found unfamiliar
#: inputs better over all parameters; over the last layer it only shrank the variance.
_LOGIT_NOISE, _LAST_LAYER_NOISE = 0.01, 0.1
#: For a network that fits its training data exactly, as a share of the labels' spread.
_LEAST_NOISE = 1e-3
_ROWS_MEASURED, _ATYPICAL = 8, 2.0


class Labels(Protocol):
    """A regression's, as far as the fit has read them."""

    def spread(self) -> float: ...

    def misfit(self) -> float: ...


class Request(NamedTuple):
    """What the user asked for. None leaves a scale to be chosen."""

    prior_std: float | None
    noise_std: float | None
    seed: int
    #: Whether the parameters were asked for as the last layer.
    last_layer: bool
    #: None unless this is a regression.
    labels: Labels | None

    def given(self) -> tuple[float, float] | None:
        if self.prior_std is None or self.noise_std is None:
            return None
        return self.prior_std, self.noise_std


def ridge(scales: tuple[float, float]) -> float:
    return (scales[1] / scales[0]) ** 2


def _logit_noise(request: Request) -> float:
    return _LAST_LAYER_NOISE if request.last_layer else _LOGIT_NOISE


def settle(request: Request, level: float, misfit: float) -> tuple[float, float]:
    """The prior and the noise, from the mean square of J's rows and of the training residuals.

    The prior lets an output vary as much as the labels do, or by one logit. What is chosen has two
    digits, so that rounding, which differs between schedules, does not show in it.
    """
    if not 0 < level < math.inf:
        raise FastlinError(
            "The Jacobian is zero, NaN or infinite on the data. Check the data, and that the "
            "chosen parameters affect the output."
        )
    signal = 1.0 if request.labels is None else request.labels.spread() or math.sqrt(misfit) or 1.0
    prior = request.prior_std or float(f"{signal / math.sqrt(level):.2g}")
    if request.noise_std is not None:
        return prior, request.noise_std
    if request.labels is None:
        return prior, float(f"{_logit_noise(request) * prior * math.sqrt(level):.2g}")
    return prior, float(f"{max(math.sqrt(misfit), _LEAST_NOISE * signal):.2g}")


def measure(request: Request, problem: Problem, scratch: Tensor) -> tuple[float, float]:
    """As `settle`, from a few batches. `scratch` (T, P) is overwritten."""
    if given := request.given():
        return given
    lengths, targets = [], []
    for jacobian, target, _ in problem.probes(every=True):
        lengths.append(_squared_lengths(jacobian, scratch))
        targets += [] if target is None else [target]
        del jacobian
    level = float(problem.shard.sum_columns(torch.cat(lengths)).mean())
    if request.labels is not None and problem.cache is not None:
        return settle(request, level, request.labels.misfit())
    return settle(request, level, float(torch.cat(targets).square().mean()) if targets else 0.0)


def _squared_lengths(jacobian: Jacobian, scratch: Tensor) -> Tensor:
    """Of a few of its rows."""
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(jacobian.height, generator=generator, device="cpu")
    lengths = []
    for rows in order[:_ROWS_MEASURED].split(len(scratch)):
        units = torch.nn.functional.one_hot(rows, jacobian.height).to(scratch)
        jacobian.accumulate(written := scratch[: len(rows)].zero_(), units)
        lengths.append(torch.linalg.vector_norm(written, dim=1).square())
    return torch.cat(lengths)


def note(request: Request, scales: tuple[float, float], problem: Problem) -> None:
    unit = "by one logit" if request.labels is None else "as much as the labels do"
    share = f"{_logit_noise(request):.0%} of the prior's spread"
    source = share if request.labels is None else "the training residual"
    prior = "" if request.prior_std is not None else f", so that outputs vary {unit}"
    noise = "" if request.noise_std is not None else f", from {source}"
    problem.notes.add("Scales", f"prior_std {scales[0]:g}{prior}")
    problem.notes.add("Scales", f"noise_std {scales[1]:g}{noise}")


def check_typical(request: Request, noise_std: float, problem: Problem) -> None:
    """After a whole pass: whether the batches that gave the noise were like the rest."""
    if request.labels is None or request.noise_std is not None:
        return
    true = settle(request, 1.0, request.labels.misfit())[1]
    if not 1 / _ATYPICAL < true / noise_std < _ATYPICAL:
        message = (
            f"noise_std={noise_std:g} was chosen from a few batches, but all the data give "
            f"{true:g}. Shuffle the data, or pass noise_std={true:g}."
        )
        problem.notes.add("Warning", message)
        warn(message)
