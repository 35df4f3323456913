"""A model's free energy against a dense Gaussian density; its minima; and the comparison."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.linalg import null_space
from scipy.optimize import minimize
from scipy.stats import multivariate_normal
from torch import nn

from fastlin import FastlinError
from fastlin.theory import compare_kernels, empirical_kernel
from tests.helpers.support import dense_jacobian

SETTINGS = {"noise": 0.3, "precision": 2.0}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp(outputs, width=6):
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, outputs)).double()


def inputs(n):
    return torch.randn(n, 4, dtype=torch.float64)


def dense_energy(J, residuals, noise, precision):
    covariance = J @ J.T / precision + noise * torch.eye(len(J), dtype=torch.float64)
    return -multivariate_normal.logpdf(residuals.flatten(), cov=covariance.numpy()) / len(J)


def drawn(model, x, names, noise_std):
    """Labels from the prior of those parameters, with a precision of 4."""
    output, J = dense_jacobian(model, x, names)
    y = output + (J @ torch.randn(J.shape[1]).double() / 2).view_as(output)
    return y + noise_std * torch.randn_like(y)


@pytest.mark.parametrize("mean", ["model", "zero"])
def test_regression_and_its_terms(mean):
    model, x, y = mlp(2), inputs(15), torch.randn(15, 2).double()
    output, J = dense_jacobian(model, x)
    residuals = y - output if mean == "model" else y
    kernel = empirical_kernel(model, (x, y), "regression", mean=mean, batch_size=4)
    energy = kernel.free_energy(**SETTINGS)
    assert energy == pytest.approx(dense_energy(J, residuals, **SETTINGS), abs=1e-12)
    covariance = J @ J.T / 2 + 0.3 * torch.eye(30, dtype=torch.float64)
    assert energy.log_determinant == pytest.approx(covariance.logdet().item() / 60, abs=1e-12)
    assert (energy.noise, energy.precision) == (0.3, 2)


@pytest.mark.parametrize("soft", [False, True])
def test_classification_counts_contrasts_alone(soft):
    model, x, y = mlp(3), inputs(9), torch.randint(3, (9,))
    target = torch.randn(9, 3).double().softmax(1) if soft else F.one_hot(y, 3)
    output, J = dense_jacobian(model, x)
    basis = torch.kron(torch.eye(9), torch.tensor(null_space(np.ones((1, 3))).T).contiguous())
    expected = dense_energy(basis @ J, basis @ (target - output.softmax(1)).flatten(), **SETTINGS)
    kernel = empirical_kernel(model, (x, target if soft else y), "classification", batch_size=4)
    assert kernel.free_energy(**SETTINGS) == pytest.approx(expected, abs=1e-12)


def test_classes_before_positions_and_labels_that_are_ignored():
    model, x = nn.Conv1d(4, 3, 1).double(), torch.randn(3, 4, 5).double()
    y = torch.randint(3, (3, 5))
    y[0, 1] = y[2, 3:] = -100
    flat = nn.Linear(4, 3).double()
    flat.load_state_dict({"weight": model.weight[..., 0], "bias": model.bias})
    found = empirical_kernel(model, (x, y), "classification", batch_size=2)
    expected = empirical_kernel(flat, (x.mT[y >= 0], y[y >= 0]), "classification")
    assert found.free_energy(**SETTINGS) == pytest.approx(expected.free_energy(**SETTINGS), 1e-12)


@pytest.mark.parametrize(("task", "shape"), [("multilabel", (9, 3)), ("classification", (9,))])
def test_sigmoids(task, shape):
    model, x, y = mlp(math.prod(shape[1:])), inputs(9), torch.randint(2, shape)
    output, J = dense_jacobian(model, x)
    expected = dense_energy(J, y.view(9, -1) - output.sigmoid(), **SETTINGS)
    found = empirical_kernel(model, (x, y), task).free_energy(**SETTINGS)
    assert found == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("given", [{}, {"noise": 0.02}, {"precision": 9.0}])
@pytest.mark.parametrize("width", [4, 30])
def test_the_minimum_is_that_of_the_dense_density(given, width):
    model, x = mlp(1, width), inputs(50)
    y = drawn(model, x, None, 0.2)
    output, J = dense_jacobian(model, x)
    free = [name for name in SETTINGS if name not in given]

    def dense(logarithms):
        return dense_energy(
            J, y - output, **given, **dict(zip(free, np.exp(logarithms), strict=True))
        )

    expected = minimize(dense, np.zeros(len(free)), method="L-BFGS-B", bounds=[(-9, 9)] * len(free))
    best = empirical_kernel(model, (x, y), "regression").free_energy(**given)
    assert best == pytest.approx(expected.fun, abs=1e-7)
    assert [getattr(best, name) for name in free] == pytest.approx(np.exp(expected.x), rel=1e-2)
    assert {name: getattr(best, name) for name in given} == given


def test_the_lower_of_two_minima_is_found():
    """Either the largest eigenvalues are signal and the rest noise, or nearly all are signal."""
    scales = torch.tensor([1e4] * 3 + [1.0] * 30 + [1e-4] * 3).double()
    y = torch.tensor([30.0] * 3 + [1.0] * 30 + [1e-2] * 3).double()
    model, x = nn.Linear(36, 1, bias=False).double(), scales.diag()
    kernel = empirical_kernel(model, (x, y), "regression", mean="zero")
    scan = np.array([kernel.free_energy(precision=p) for p in np.logspace(-3, 8, 45)])
    assert ((scan[1:-1] < scan[:-2]) & (scan[1:-1] < scan[2:])).sum() == 2
    assert scan.min() - 0.02 < kernel.free_energy() <= scan.min()


def test_the_ends_of_the_range():
    model, x = nn.Linear(4, 1, bias=False).double(), torch.diag(torch.tensor([1.0, 2, 3, 4]))

    def kernel(y):
        return empirical_kernel(model, (x, torch.tensor(y)), "regression", mean="zero")

    unexplained = kernel([3.0, 1, 0, 0])
    assert (unexplained.free_energy().noise, unexplained.free_energy().precision) == (2.5, math.inf)
    assert unexplained.free_energy(noise=5).precision == math.inf
    noiseless = kernel([0.0, 0, 3, 4])
    for given in ({}, {"noise": 0}, {"precision": 2}):
        best = noiseless.free_energy(**given)
        assert (best.noise, best.precision) == (0, pytest.approx(2))
    assert kernel([0.0] * 4).free_energy(noise=1).precision == math.inf
    with pytest.raises(FastlinError, match="all zero"):
        kernel([0.0] * 4).free_energy()


def test_residuals_that_a_singular_kernel_fits_exactly_are_doubted():
    model, x = mlp(1), inputs(20)
    y = drawn(model, x, ["2.weight", "2.bias"], 0)
    kernel = empirical_kernel(model, (x, y), "regression", params="last_layer")
    with pytest.warns(RuntimeWarning, match="goes on falling"):
        kernel.free_energy()
    with pytest.raises(FastlinError, match="singular"):
        kernel.free_energy(noise=0)


def test_rounding_in_float32_is_either_harmless_or_reported():
    model, x = mlp(1), inputs(60)
    data = x, drawn(model, x, None, 0.1)
    narrow = empirical_kernel(model, data, "regression", dtype=torch.float32)
    wide = empirical_kernel(model, data, "regression")
    assert narrow.free_energy() == pytest.approx(wide.free_energy(), abs=1e-4)
    wide.free_energy(noise=0.01, precision=1e-4)
    with pytest.warns(RuntimeWarning, match="pass dtype=torch.float64"):
        narrow.free_energy(noise=0.01, precision=1e-4)


@pytest.mark.parametrize(("names", "winner"), [(None, "ntk"), (["2.weight", "2.bias"], "ck")])
def test_the_comparison_finds_the_kernel_that_made_the_labels(names, winner):
    model, x = mlp(1, 30), 2 * inputs(250)
    comparison = compare_kernels(model, (x, drawn(model, x, names, 0.05)), "regression")
    best = getattr(comparison, f"{winner}_energy")
    assert comparison.preferred == winner
    assert (best.noise, best.precision) == pytest.approx((0.05**2, 4), rel=0.5)
    assert comparison.log_bayes_factor == 250 * (comparison.ntk_energy - comparison.ck_energy)
    assert ("The last layer explains" in str(comparison)) == (winner == "ck")
    assert "Neither" not in str(comparison)


def test_the_comparison_says_when_there_is_nothing_to_explain():
    model, x, error = mlp(1), inputs(60), torch.randn(60).double()
    output, J = dense_jacobian(model, x)
    y = output[:, 0] + error - J @ (J.pinverse() @ error)  # the weights are a stationary point
    comparison = compare_kernels(model, (x, y), "regression")
    assert comparison.preferred is None
    assert comparison.ck_energy.precision == comparison.ntk_energy.precision == math.inf
    assert "try held-out data" in str(comparison)


def test_both_kernels_see_one_subsample_of_data_that_is_read_once():
    model, x, y = mlp(3), inputs(40), torch.randint(3, (40,))
    data = zip(x.split(8), y.split(8), strict=True)
    with pytest.warns(RuntimeWarning, match="subsample") as caught:
        comparison = compare_kernels(model, data, "classification", max_rows=36, **SETTINGS)
    chosen = comparison.ck.examples[::3]
    expected = compare_kernels(model, (x[chosen], y[chosen]), "classification", **SETTINGS)
    assert (len(caught), comparison.points) == (1, 24)
    assert comparison.log_bayes_factor == pytest.approx(expected.log_bayes_factor, abs=1e-10)
    assert "of a random subsample" in str(comparison)


def test_probabilities_are_not_read_as_logits():
    model = nn.Sequential(mlp(3), nn.Softmax(1))
    with pytest.raises(FastlinError, match="already probabilities"):
        empirical_kernel(model, (inputs(5), torch.randint(3, (5,))), "classification")


@pytest.mark.parametrize(
    ("task", "y", "message"),
    [
        (None, torch.zeros(3, 3), "task must be"),
        ("regression", torch.zeros(3), "Reshape"),
        ("regression", torch.full((3, 3), torch.nan), "NaN"),
        ("classification", None, "needs labels"),
        ("classification", torch.tensor([0, 1, 3]), "from 0 to 2"),
        ("classification", torch.tensor([0, 0.5, 1]), "from 0 to 2"),
        ("classification", torch.ones(3, 3), "sum to 1"),
        ("classification", torch.ones(3, 2), "do not suit"),
        ("classification", torch.full((3,), -100), "Every label"),
        ("multilabel", torch.full((3, 3), 2), "between 0 and 1"),
    ],
)
def test_bad_labels(task, y, message):
    with pytest.raises(FastlinError, match=message):
        compare_kernels(mlp(3), (inputs(3), y), task)


def test_other_refusals():
    model, data = mlp(1), (inputs(3), torch.randn(3))
    with pytest.raises(FastlinError, match="without a task"):
        empirical_kernel(model, data).free_energy()
    with pytest.raises(FastlinError, match="noise must be"):
        compare_kernels(model, data, "regression", noise=-1)
    with pytest.raises(FastlinError, match="no variance"):
        compare_kernels(model, data, "regression", noise=0, precision=math.inf)
    with pytest.raises(FastlinError, match="kernel is zero"):
        compare_kernels(nn.Linear(4, 1, bias=False), (0 * data[0], data[1]), "regression")
    with pytest.raises(FastlinError, match="which axis"):
        labelled = torch.randn(2, 4, 3), torch.zeros(2, 3)
        compare_kernels(nn.Conv1d(4, 3, 1), labelled, "classification")


@pytest.mark.parametrize("examples", [45, 46, 150])
def test_a_narrow_kernel_is_decomposed_within_its_range(examples):
    model, x = mlp(1), inputs(examples)
    y = drawn(model, x, names := ["2.weight", "2.bias"], 0.1)
    output, J = dense_jacobian(model, x, names)
    with mock.patch("torch.linalg.eigh", wraps=torch.linalg.eigh) as eigh:
        best = empirical_kernel(model, (x, y), "regression", params=names).free_energy()
    assert len(eigh.call_args.args[0]) == (23 if examples > 45 else examples)
    assert best == pytest.approx(dense_energy(J, y - output, best.noise, best.precision), abs=1e-10)
    for a, b in (1.01, 1), (0.99, 1), (1, 1.01), (1, 0.99):
        assert best < dense_energy(J, y - output, a * best.noise, b * best.precision)
