"""Plots of a posterior, which need matplotlib, from the extra `plot`.

Each function draws on the axes `ax`, or by default on a new figure, and returns the axes. To
compare posteriors, call a function several times on the same axes, with a `label` each time.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, get_args

import torch
from torch import Tensor, nn

from ._api.linearization import linearize
from ._api.posterior import Posterior
from ._model import Params
from ._runtime.arguments import integer, one_of, real
from ._runtime.errors import FastlinError, bad_gradient, needs
from .metrics import _aligned, _binned, _covered, _gaps, _labels, _numbers

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "classification_calibration",
    "convergence",
    "intervals",
    "regression_calibration",
    "spectrum",
    "variance_map",
]

_Quantity = Literal["variance", "softmax_variance", "mutual_information"]
_GRID_BATCH = 1024
#: A curve of more points than this has no markers.
_MARKED = 40


def intervals(
    x: Any,
    mean: Any,
    variance: Any,
    *,
    level: float = 0.95,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot one output's mean against one input, with a band for its central Gaussian interval.

    Args:
        x: The N inputs, in any order.
        mean: The N means.
        variance: The N variances. Pass a prediction's `predictive_variance` for new observations,
            or its `variance` for the function alone.
        level: The probability that the interval covers.
    """
    level = real("level", level, fraction=True)
    if _numbers("x", x).ndim > 1:
        raise FastlinError("x must hold one number for each input. Pass one feature, as x[:, 0].")
    position, centre, spread = _aligned(x=x, mean=mean, variance=variance)
    if (spread < 0).any():
        raise FastlinError("variance holds negative values. The order is x, mean, variance.")
    order = position.argsort()
    position, centre = position[order], centre[order]
    half = spread[order].sqrt() * torch.special.ndtri(centre.new_tensor((1 + level) / 2))
    ax = _axes(ax)
    (line,) = ax.plot(position.numpy(), centre.numpy(), label=label)
    low, high = (centre - half).numpy(), (centre + half).numpy()
    ax.fill_between(position.numpy(), low, high, color=line.get_color(), alpha=0.25, linewidth=0)
    return _finished(ax, "input", f"mean and {100 * level:g}% interval", label)


def variance_map(
    posterior: Posterior,
    x: Any,
    labels: Any = None,
    *,
    quantity: _Quantity = "variance",
    margin: float = 0.25,
    resolution: int = 100,
    ax: Axes | None = None,
) -> Axes:
    """Plot the uncertainty of a model with two inputs, as a map of the plane around `x`.

    Args:
        posterior: The posterior of a model that takes a tensor of shape (N, 2).
        x: The points to mark, usually the training inputs, of shape (N, 2).
        labels: Optional class numbers, of shape (N,), which colour the points.
        quantity: The member of `Prediction` to show. Each cell shows the greatest value among the
            outputs. "variance" is drawn on a logarithmic scale.
        margin: How far the map extends past the points, as a share of their range.
        resolution: The number of cells along each side.
    """
    one_of("quantity", quantity, get_args(_Quantity))
    margin, resolution = real("margin", margin), integer("resolution", resolution, 2)
    points = _numbers("x", x)
    if points.shape[1:] != (2,):
        raise FastlinError(f"A map needs x of shape (N, 2), not {tuple(points.shape)}.")
    classes = None if labels is None else _labels(labels, len(points), 2**31)
    least, most = points.aminmax(dim=0)
    reach = margin * torch.where(most > least, most - least, 1)
    (left, bottom), (right, top) = (least - reach).tolist(), (most + reach).tolist()
    steps = (torch.arange(resolution, dtype=torch.float64, device="cpu") + 0.5) / resolution
    grid = torch.cartesian_prod(left + (right - left) * steps, bottom + (top - bottom) * steps)
    prediction = _fitted(posterior).predict(grid, batch_size=_GRID_BATCH)
    values = _numbers(quantity, getattr(prediction, quantity))
    image = values.reshape(resolution, resolution, -1).amax(2).T

    ax = _axes(ax)
    positive = image[image > 0]
    logarithmic = quantity == "variance" and len(positive) > 0
    shown = ax.imshow(
        (image.clamp_min(positive.min()) if logarithmic else image).numpy(),
        norm="log" if logarithmic else "linear",
        extent=(left, right, bottom, top),
        origin="lower",
        aspect="auto",
    )
    ax.figure.colorbar(shown, ax=ax, label=quantity.replace("_", " "))
    colours = "white" if classes is None else [f"C{(k + 1) % 10}" for k in classes.tolist()]
    across, up = points.T.numpy()
    ax.scatter(across, up, s=7, c=colours, edgecolors="black", linewidths=0.2)
    return ax


def regression_calibration(
    mean: Any, variance: Any, target: Any, *, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """Plot the observed coverage of Gaussian intervals against their nominal level.

    Where the curve is below the diagonal, the intervals are too narrow.
    """
    levels = torch.linspace(0, 1, 21, dtype=torch.float64, device="cpu")
    observed = _covered(*_gaps(mean, variance, target), levels)
    ax = _with_diagonal(_axes(ax))
    _curve(ax, levels, observed, label)
    return _finished(ax, "nominal coverage", "observed coverage", label)


def classification_calibration(
    probs: Any, labels: Any, *, bins: int = 15, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """Plot accuracy against confidence, in the bins of `metrics.classification_ece`.

    Where the curve is below the diagonal, the classifier is overconfident. A marker's area grows
    with the number of predictions in its bin.
    """
    counts, confidence, accuracy = _binned(probs, labels, bins)
    ax = _with_diagonal(_axes(ax))
    (line,) = ax.plot(confidence.numpy(), accuracy.numpy(), label=label)
    areas = 6 + 150 * counts / counts.sum()
    ax.scatter(confidence.numpy(), accuracy.numpy(), s=areas.numpy(), color=line.get_color())
    return _finished(ax, "confidence", "accuracy", label)


def convergence(posterior: Posterior, *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot `posterior.report.residuals`, one for each pass of the fit, on a logarithmic scale."""
    residuals = torch.tensor(_fitted(posterior).report.residuals, dtype=torch.float64, device="cpu")
    if not len(residuals):
        raise FastlinError("This fit has no residuals to plot. Use an iterative solver.")
    ax = _axes(ax)
    _curve(ax, _from_one(residuals), residuals, label)
    if (residuals > 0).any():
        ax.set_yscale("log")
    ax.locator_params(axis="x", integer=True)
    return _finished(ax, "pass", "mean square residual", label)


def spectrum(
    model: nn.Module,
    inputs: Any,
    params: Params = "last_layer",
    *,
    dtype: torch.dtype | None = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the eigenvalues of the kernel J J' at one batch, in descending order.

    Each eigenvalue is shown as a share of the largest. Eigenvalues that rounding could explain are
    left out, so the curve ends at the numerical rank. `dtype=torch.float64` shows more of them.
    `model`, `inputs`, `params` and `dtype` are as for `linearize`.

    The kernel has a row for each output of each input, and must be decomposed, so keep it to a few
    thousand rows.
    """
    jacobian = linearize(model, inputs, params, dtype=dtype)
    gram = jacobian.gram()
    rounding = torch.finfo(torch.bfloat16 if dtype == torch.bfloat16 else gram.dtype).eps
    if not gram.isfinite().all() or not gram.any():
        raise bad_gradient("these inputs", or_zero=True)
    values = torch.linalg.eigvalsh(gram.cpu().double()).flip(0)
    # Rounding scatters the zero eigenvalues to both sides, so the most negative one measures it.
    floor = max(rounding * float(values[0]), -2 * float(values[-1]))
    values = values[values > floor][: jacobian.shape[1]] / values[0]
    ax = _axes(ax)
    _curve(ax, _from_one(values), values, label)
    ax.set(xscale="log", yscale="log")
    return _finished(ax, "rank", "eigenvalue / largest", label)


def _fitted(posterior: Any) -> Posterior:
    if not isinstance(posterior, Posterior):
        raise FastlinError(
            f"Pass the Posterior that fit returned, not a {type(posterior).__name__}."
        )
    return posterior


def _axes(ax: Axes | None) -> Axes:
    with needs("plot", "matplotlib"):
        from matplotlib.axes import Axes
    if ax is None:
        from matplotlib import pyplot

        return pyplot.subplots(layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise FastlinError(f"ax must be one matplotlib Axes, not a {type(ax).__name__}.")
    return ax


def _from_one(values: Tensor) -> Tensor:
    return torch.arange(1, len(values) + 1, device="cpu")


def _curve(ax: Axes, x: Tensor, y: Tensor, label: str | None) -> None:
    ax.plot(x.numpy(), y.numpy(), marker="." if len(x) <= _MARKED else None, label=label)


def _with_diagonal(ax: Axes) -> Axes:
    if not any(line.get_gid() == "diagonal" for line in ax.lines):
        ax.plot([0, 1], [0, 1], color="grey", linestyle=":", linewidth=1, gid="diagonal")
    return ax


def _finished(ax: Axes, across: str, up: str, label: str | None) -> Axes:
    ax.set(xlabel=ax.get_xlabel() or across, ylabel=ax.get_ylabel() or up)
    if label is not None:
        ax.legend()
    return ax
