"""Scores for predictions and their uncertainty.

Each function takes tensors on any device, arrays or lists, works in float64, and returns a float.
The arguments' shapes must agree, apart from trailing axes of length one. Nothing is broadcast.

Entries of a regression's `target` that are NaN or masked are left out. Any other NaN is an error.
For a multilabel task, flatten the probabilities and the labels. For tokens or pixels, reshape the
probabilities to (N, C).
"""

import math
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from ._runtime.arguments import integer, one_of, real
from ._runtime.errors import FastlinError

__all__ = [
    "auroc",
    "classification_ece",
    "coverage",
    "gaussian_nll",
    "lppd",
    "regression_ece",
    "rmse",
    "varroc_id",
    "varroc_ood",
]

#: The paper compares coverage at 0, 0.1, ..., 1.
_LEVELS = 11
#: How far a row of probabilities may be from adding up to one: bfloat16 keeps under three digits.
_SLACK = 0.01

_Score = Literal["variance", "mutual_information", "logit_variance"]
#: The member of a prediction that each score reads.
_MEMBERS = {
    "variance": "softmax_variance",
    "mutual_information": "mutual_information",
    "logit_variance": "variance",
}


def rmse(mean: Any, target: Any) -> float:
    """Return the root mean square error of `mean`, over every entry that has a target."""
    centre, y = _aligned(mean=mean, target=target)
    return float((y - centre).square().mean().sqrt())


def gaussian_nll(mean: Any, variance: Any, target: Any) -> float:
    """Return the mean negative log density of the targets, each under its own Gaussian, in nats.

    The result includes the constant ln(2 pi) / 2 = 0.919, which Wilson et al.'s tables leave out.
    """
    gap, std = _gaps(mean, variance, target)
    if not std.all():
        raise FastlinError(
            f"{int((std == 0).sum())} variances are zero, where a Gaussian has no density. Pass a "
            "variance that includes observation noise, such as `predictive_variance`."
        )
    return float(((gap / std).square() / 2 + std.log()).mean()) + math.log(2 * math.pi) / 2


def coverage(mean: Any, variance: Any, target: Any, level: float) -> float:
    """Return the share of targets inside the central Gaussian interval of probability `level`."""
    levels = torch.tensor([real("level", level, fraction=True)], dtype=torch.float64, device="cpu")
    return float(_covered(*_gaps(mean, variance, target), levels))


def regression_ece(mean: Any, variance: Any, target: Any) -> float:
    """Return a regression's expected calibration error.

    This is the mean squared gap between `coverage` and its level, at the levels 0, 0.1, ..., 1.
    """
    levels = torch.linspace(0, 1, _LEVELS, dtype=torch.float64, device="cpu")
    return float((_covered(*_gaps(mean, variance, target), levels) - levels).square().mean())


def classification_ece(probs: Any, labels: Any, *, bins: int = 15) -> float:
    """Return a classifier's expected calibration error.

    The predictions are put in equal bins by their confidence. The result is the mean gap between a
    bin's confidence and its accuracy, weighted by the bin's count.

    Args:
        probs: The class probabilities, of shape (N, C). For two classes, you can pass the
            probabilities of class 1 alone, of shape (N,) or (N, 1).
        labels: The true class numbers, of shape (N,).
        bins: The number of bins that divide (0, 1].
    """
    return _calibration_error(*_binned(probs, labels, bins))


def lppd(probs: Any, labels: Any) -> float:
    """Return the mean log probability of the true class, in nats.

    The result is minus infinity if any true class has probability zero. `probs` and `labels` are as
    for `classification_ece`.
    """
    table = _probabilities(probs)
    return float(table.gather(1, _labels(labels, *table.shape)[:, None]).log().mean())


def auroc(positives: Any, negatives: Any) -> float:
    """Return the area under the ROC curve, from the scores of the positives and the negatives.

    This is how often a positive outscores a negative. A tie counts as half.
    """
    above = _numbers("positives", positives, infinite=True).flatten()
    below = _numbers("negatives", negatives, infinite=True).flatten().sort().values
    ranks = torch.searchsorted(below, above) + torch.searchsorted(below, above, right=True)
    return int(ranks.sum()) / (2 * len(above) * len(below))


def varroc_id(prediction: Any, labels: Any, *, score: _Score = "variance") -> float:
    """Return the `auroc` with which uncertainty tells wrong predictions from right ones.

    Args:
        prediction: A classifier's `Prediction`, whose `output` has shape (N, C) or one logit for
            each input. The predicted class is the network's own, from `output`. Any other object
            works if it has `output` and the member that `score` reads.
        labels: The true class numbers, of shape (N,).
        score: The measure of uncertainty. "variance" is the variance of the predicted class's
            probability, "logit_variance" is the logits' variance averaged over the classes, and
            "mutual_information" is the prediction's member of that name.
    """
    scores, right = _scored(prediction, score), _right(prediction, labels)
    if right.all():
        raise FastlinError("Every prediction is right, so there is none to find. Use more inputs.")
    return auroc(scores[~right], scores[right])


def varroc_ood(prediction: Any, labels: Any, outside: Any, *, score: _Score = "variance") -> float:
    """Return the `auroc` with which uncertainty tells unfamiliar inputs from right predictions.

    `outside` is the `Prediction` for the unfamiliar inputs. The other arguments are as for
    `varroc_id`.
    """
    scores, right = _scored(prediction, score), _right(prediction, labels)
    return auroc(_scored(outside, score), scores[right])


def _numbers(name: str, given: Any, infinite: bool = False) -> Tensor:
    """`given` in float64 on the CPU, less any trailing axes of length one after the first."""
    try:
        if name == "target" and np.ma.isMaskedArray(given):
            given = np.ma.filled(given.astype(float), np.nan)
        values = given.detach().cpu() if isinstance(given, Tensor) else np.array(given, order="C")
        values = torch.as_tensor(values, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise FastlinError(
            f"{name} must be a tensor or an array of numbers, not this {type(given).__name__}."
        ) from error
    if not values.numel():
        raise FastlinError(f"{name} is empty. Pass at least one value.")
    faulty = values.isnan() if infinite else ~values.isfinite()
    if values.is_complex() or (values.isinf() if name == "target" else faulty).any():
        raise FastlinError(f"{name} holds NaN, infinite or complex values. Remove them.")
    shape = list(values.shape) or [1]
    while len(shape) > 1 and shape[-1] == 1:
        shape.pop()
    return values.double().reshape(shape)


def _aligned(**given: Any) -> list[Tensor]:
    tensors = {name: _numbers(name, value) for name, value in given.items()}
    if len({tensor.shape for tensor in tensors.values()}) > 1:
        shapes = ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in tensors.items())
        raise FastlinError(f"The shapes differ: {shapes}. Give one of each for every output.")
    if "target" not in tensors:
        return [tensor.flatten() for tensor in tensors.values()]
    if not (observed := ~tensors["target"].isnan()).any():
        raise FastlinError("target holds NaN alone, so every label is missing. Pass some.")
    return [tensor[observed] for tensor in tensors.values()]


def _gaps(mean: Any, variance: Any, target: Any) -> tuple[Tensor, Tensor]:
    """Each target's distance from its mean, and its standard deviation."""
    centre, spread, y = _aligned(mean=mean, variance=variance, target=target)
    if (spread < 0).any():
        raise FastlinError("variance holds negative values. The order is mean, variance, target.")
    return (y - centre).abs(), spread.sqrt()


def _covered(gap: Tensor, std: Tensor, levels: Tensor) -> Tensor:
    """At each level, the share of gaps strictly inside the central Gaussian interval."""
    widths = torch.special.ndtri((1 + levels.double()) / 2)
    return torch.stack([(gap < width * std).double().mean() for width in widths])


def _by_class(name: str, given: Any) -> Tensor:
    """`given` as numbers (N, C), or (N,) if there is one value for each input."""
    values = _numbers(name, given)
    if values.ndim > 2:
        raise FastlinError(
            f"{name} has shape {tuple(values.shape)}, not (N, C). Move the class axis last, and "
            "flatten the others."
        )
    return values


def _probabilities(probs: Any) -> Tensor:
    table = _by_class("probs", probs)
    if table.ndim == 1:
        table = torch.stack((1 - table, table), 1)
    if (table < 0).any() or ((table.sum(1) - 1).abs() > _SLACK).any():
        raise FastlinError(
            "probs must lie in [0, 1] and add up to one over the classes. Take the softmax of "
            "logits first, and flatten a multilabel task's probabilities and labels."
        )
    return table


def _labels(labels: Any, count: int, classes: int) -> Tensor:
    values = _numbers("labels", labels)
    if values.shape != (count,):
        raise FastlinError(
            f"labels has shape {tuple(values.shape)}. Give one class number for each of the "
            f"{count} inputs."
        )
    bad = (values != values.round()) | (values < 0) | (values >= classes)
    if bad.any():
        raise FastlinError(
            f"labels must be whole numbers from 0 to {classes - 1}, not {float(values[bad][0]):g}."
        )
    return values.long()


def _binned(
    probs: Any, labels: Any, bins: int, weights: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """For each bin of confidence that is not empty: its count, mean confidence and accuracy."""
    bins, table = integer("bins", bins), _probabilities(probs)
    confidence, predicted = table.max(1)
    return _in_bins(
        confidence, (predicted == _labels(labels, *table.shape)).double(), bins, weights
    )


def _in_bins(
    confidence: Tensor, right: Tensor, bins: int, weights: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    index = ((confidence * bins).ceil().long() - 1).clamp(0, bins - 1)
    counts = index.bincount(weights)
    if weights is not None:
        confidence, right = confidence * weights, right * weights
    used = counts > 0
    counts = counts[used]
    return counts, index.bincount(confidence)[used] / counts, index.bincount(right)[used] / counts


def _calibration_error(counts: Tensor, confidence: Tensor, accuracy: Tensor) -> float:
    return float((counts * (accuracy - confidence).abs()).sum() / counts.sum())


def _member(prediction: Any, name: str) -> Tensor:
    try:
        value = getattr(prediction, name)
    except AttributeError as error:
        raise FastlinError(
            f"This {type(prediction).__name__} has no `{name}`. Pass what `predict` returned, or "
            "give your own scores to `auroc`."
        ) from error
    return _by_class(name, value)


def _right(prediction: Any, labels: Any) -> Tensor:
    output = _member(prediction, "output")
    if output.ndim == 1:
        output = torch.stack((torch.zeros_like(output), output), 1)
    right = output.argmax(1) == _labels(labels, *output.shape)
    if not right.any():
        raise FastlinError("No prediction is right, so none can be compared. Check the labels.")
    return right


def _scored(prediction: Any, score: _Score) -> Tensor:
    one_of("score", score, get_args(_Score))
    output = _member(prediction, "output")
    values = _member(prediction, name := _MEMBERS[score])
    if values.shape != (output.shape[:1] if score == "mutual_information" else output.shape):
        raise FastlinError(
            f"{name} has shape {tuple(values.shape)}, which does not fit an output of shape "
            f"{tuple(output.shape)}. VARROC is for one label an input."
        )
    if values.ndim == 1:
        return values
    if score == "logit_variance":
        return values.mean(1)
    return values.gather(1, output.argmax(1, keepdim=True))[:, 0]
