"""LinearSampling's helpers for flat parameters, calibration and out-of-distribution scores."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .._likelihood import probit
from ..metrics import _covered, auroc
from ._errors import InvalidValue

__all__ = [
    "aucroc",
    "calibration_curve_r",
    "flatten",
    "multiclass_probit_probs",
    "sort_preds",
    "sort_preds_index",
    "ternary_search",
    "unflatten_like",
    "varroc",
]

_NARROW_ENOUGH = 0.01


def flatten(lst: Iterable[Tensor]) -> Tensor:
    """Return all the tensors' entries as one vector."""
    return torch.cat([tensor.reshape(-1) for tensor in lst])


def unflatten_like(vector: Tensor, likeTensorList: Iterable[Tensor]) -> tuple[Tensor, ...]:
    """Return views of consecutive parts of `vector`, in the shapes of the given tensors."""
    shapes = [tensor.shape for tensor in likeTensorList]
    sizes = [shape.numel() for shape in shapes]
    if vector.numel() < sum(sizes):
        raise InvalidValue(f"The vector has {vector.numel()} entries, and needs {sum(sizes)}.")
    parts = vector.reshape(-1)[: sum(sizes)].split(sizes)
    return tuple(part.view(shape) for part, shape in zip(parts, shapes, strict=True))


def calibration_curve_r(target: Any, mean: Any, variance: Any, c: int) -> tuple[Tensor, Tensor]:
    """Return the observed and the nominal coverage of Gaussian intervals, each of shape (c,).

    The nominal levels run from 0 to 1. The observed coverage is the share of targets that lie
    inside the interval at each level.
    """
    y, centre, spread = (
        torch.as_tensor(t).detach().cpu().flatten() for t in (target, mean, variance)
    )
    if len(y) != len(centre) or len(spread) not in (1, len(y)):
        raise InvalidValue(
            f"There are {len(y)} targets, {len(centre)} means and {len(spread)} variances. Give "
            "one of each for every output."
        )
    nominal = torch.linspace(0, 1, c, device="cpu")
    gap, std = (y - centre).abs(), spread.double().sqrt()
    return _covered(gap, std, nominal).to(nominal), nominal


def ternary_search(
    f: Callable[[float], Any],
    left: float,
    right: float,
    its: int,
    verbose: bool = False,
    input_name: str = "input",
    output_name: str = "function",
) -> float:
    """Return the point between `left` and `right` that minimises `f`, by ternary search.

    The search stops after `its` rounds, or once its interval is 0.01 wide, and returns that
    interval's midpoint.
    """
    for _ in range(its):
        if right - left <= _NARROW_ENOUGH:
            break
        lower, upper = left + (right - left) / 3, right - (right - left) / 3
        at_lower, at_upper = f(lower), f(upper)
        if verbose:
            print(
                f"{input_name}: {lower:.4g}, {upper:.4g}; "
                f"{output_name}: {float(at_lower):.4g}, {float(at_upper):.4g}"
            )
        left, right = (lower, right) if at_lower > at_upper else (left, upper)
    return (left + right) / 2


def multiclass_probit_probs(map_logits: Tensor, logit_var: Tensor, eps: float = 1e-8) -> Tensor:
    """Return the probit approximation to the mean softmax, over dim 1, of Gaussian logits."""
    return probit(map_logits, logit_var.clamp_min(0)).softmax(1).clamp(eps, 1)


def sort_preds_index(pi: Tensor, yi: Tensor) -> Tensor:
    """Return a boolean tensor (N,) that is True where a row of `pi` (N, C) peaks at its label."""
    return pi.argmax(1) == torch.as_tensor(yi, device=pi.device).flatten()


def sort_preds(pi: Tensor, yi: Tensor) -> tuple[Tensor, Tensor]:
    """Split the samples `pi` (S, N, C) by example, and return the right and the wrong examples.

    An example is right if the samples' mean is greatest at its label in `yi`.
    """
    correct = sort_preds_index(pi.mean(0), yi)
    return pi[:, correct], pi[:, ~correct]


def aucroc(id_scores: Any, ood_scores: Any) -> float:
    """Return the area under the ROC curve, with `id_scores` as the positives."""
    first, second = (
        torch.as_tensor(scores, dtype=torch.float64, device="cpu").detach().flatten()
        for scores in (id_scores, ood_scores)
    )
    if not len(first) or not len(second) or first.isnan().any() or second.isnan().any():
        raise InvalidValue("An AUC needs at least one score in each group, and none may be NaN.")
    return auroc(first, second)


def varroc(
    testing_function: Callable[[Any], Tensor],
    test_dataloader: Iterable[Any],
    ood_test_dataloader: Iterable[Any],
    verbose: bool = False,
) -> tuple[float, float]:
    """Return two AUCs that say how well the predicted class's variance finds bad predictions.

    The first compares wrong predictions with correct ones. The second compares out-of-distribution
    inputs with correct predictions. `testing_function` maps a batch of inputs to samples of shape
    (S, n, C).
    """

    def scored(loader: Iterable[Any], labelled: bool) -> tuple[Tensor, Tensor]:
        scores, correct = [], []
        for x, y in tqdm(loader) if verbose else loader:
            samples = testing_function(x).detach().cpu()
            if len(samples) < 2:
                raise InvalidValue("A variance needs at least two samples. Train with S=2 or more.")
            mean = samples.mean(0)
            scores.append(samples.var(0).gather(1, mean.argmax(1, keepdim=True))[:, 0])
            correct.append(
                sort_preds_index(mean, y) if labelled else torch.zeros(0, dtype=torch.bool)
            )
        return torch.cat(scores), torch.cat(correct)

    scores, correct = scored(test_dataloader, True)
    outside, _ = scored(ood_test_dataloader, False)
    return aucroc(scores[~correct], scores[correct]), aucroc(outside, scores[correct])
