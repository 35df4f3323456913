"""Each plot holds the numbers that it claims to."""

import sys

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from torch import nn

import fastlin
from fastlin import FastlinError, metrics, plot
from tests.helpers.support import dense_jacobian


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture(scope="module")
def fitted():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 6), nn.Tanh(), nn.Linear(6, 3))
    x = torch.randn(20, 2) * torch.tensor([1, 3]) + torch.tensor([2, 0])
    solver = fastlin.SGD(epochs=7)
    return model, x, fastlin.fit(model, x, "classification", prior_std=1, solver=solver)


def test_intervals_are_sorted_and_as_wide_as_their_level(ax):
    x, mean = torch.tensor([[2.0], [0], [1]]), torch.tensor([20.0, 0, 10], requires_grad=True)
    assert plot.intervals(x, mean, [9, 1, 4], level=0.9, label="a", ax=ax) is ax
    assert ax.lines[0].get_xydata().tolist() == [[0, 0], [1, 10], [2, 20]]
    outline = ax.collections[0].get_paths()[0].vertices
    for position in range(3):
        heights = outline[outline[:, 0] == position, 1]
        half = 1.644854 * (position + 1)
        expected = 10 * position - half, 10 * position + half
        assert (heights.min(), heights.max()) == pytest.approx(expected)
    assert [text.get_text() for text in ax.get_legend().texts] == ["a"]


@pytest.mark.parametrize("quantity", ["variance", "softmax_variance", "mutual_information"])
def test_each_cell_of_a_map_is_the_prediction_at_its_centre(ax, fitted, quantity):
    _, x, posterior = fitted
    plot.variance_map(posterior, x, torch.arange(20) % 3, quantity=quantity, resolution=5, ax=ax)
    (image,) = ax.images
    left, right, bottom, top = image.get_extent()
    assert left < x[:, 0].min() and x[:, 0].max() < right
    assert bottom < x[:, 1].min() and x[:, 1].max() < top
    assert image.origin == "lower"
    centre = torch.tensor([[left + 0.9 * (right - left), bottom + 0.3 * (top - bottom)]])
    expected = float(getattr(posterior.predict(centre), quantity).max())
    assert image.get_array()[1, 4] == pytest.approx(expected, rel=1e-3)
    assert np.allclose(ax.collections[0].get_offsets(), x.numpy())


def test_coverage_curves_share_one_diagonal(ax):
    torch.manual_seed(0)
    mean, variance, target = torch.zeros(200), torch.ones(200), 2 * torch.randn(200)
    plot.regression_calibration(mean, 4 * variance, target, ax=ax)
    plot.regression_calibration(mean, variance, target, ax=ax)
    assert len(ax.lines) == 3
    for level, observed in ax.lines[-1].get_xydata()[1:-1]:
        assert observed == metrics.coverage(mean, variance, target, level) < level


def test_reliability(ax):
    plot.classification_calibration([0.6, 0.3, 0.9, 0.0], [1, 1, 1, 0], bins=4, ax=ax)
    assert np.allclose(ax.lines[-1].get_xydata(), [[0.65, 0.5], [0.95, 1]])


def test_convergence(ax, fitted):
    posterior = fitted[2]
    ax.set_xlabel("epoch")
    plot.convergence(posterior, ax=ax)
    assert ax.lines[0].get_xdata().tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert tuple(ax.lines[0].get_ydata()) == posterior.report.residuals
    assert (ax.get_xlabel(), ax.get_yscale()) == ("epoch", "log")


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-6), (torch.float64, 1e-13)])
def test_the_spectrum_ends_at_the_rank(ax, fitted, dtype, tolerance):
    model, x, _ = fitted
    repeated = x[:4].repeat(5, 1)
    plot.spectrum(model, repeated, dtype=dtype, ax=ax)
    squares = torch.linalg.svdvals(dense_jacobian(model, repeated, ["2.weight", "2.bias"])[1]) ** 2
    expected = (squares[:12] / squares[0]).numpy()
    assert ax.lines[0].get_ydata() == pytest.approx(expected, abs=tolerance)


def test_without_axes_there_is_a_new_figure(fitted):
    matplotlib.use("agg")
    from matplotlib import pyplot

    first, second = plot.convergence(fitted[2]), plot.convergence(fitted[2])
    assert first.figure is not second.figure and len(first.lines) == 1
    pyplot.close("all")


def test_without_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    with pytest.raises(FastlinError, match=r"fastlin\[plot\]"):
        plot.intervals([0], [0], [1])


def test_bad_input_draws_nothing(ax, fitted):
    model, x, posterior = fitted
    for call, message in (
        (lambda: plot.intervals(x, x, x.abs(), ax=ax), "one feature"),
        (lambda: plot.intervals([0, 1], [0, 1], [1], ax=ax), "shapes differ"),
        (lambda: plot.intervals([0], [0], [-1], ax=ax), "negative"),
        (lambda: plot.intervals([0], [0], [1], level=95, ax=ax), "level"),
        (lambda: plot.intervals([0], [0], [1], ax=[ax]), "one matplotlib Axes"),
        (lambda: plot.variance_map(posterior, x[:, :1], ax=ax), r"\(N, 2\)"),
        (lambda: plot.variance_map(posterior, x, [0], ax=ax), "one class number"),
        (lambda: plot.variance_map(posterior, x, quantity="mean", ax=ax), "quantity"),
        (lambda: plot.variance_map(model, x, ax=ax), "Posterior"),
        (lambda: plot.convergence(posterior.report, ax=ax), "Posterior"),
        (lambda: plot.spectrum(nn.Linear(2, 1, bias=False), 0 * x, ax=ax), "zero"),
    ):
        with pytest.raises(FastlinError, match=message):
            call()
    assert not ax.has_data()
