"""Every route through the descent gives the iterates of Algorithm 1."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

import fastlin
from fastlin._operators import joining
from fastlin._planner import cost
from fastlin._solvers import State
from tests.helpers.support import (
    SCHEDULES,
    assert_close,
    call,
    choices,
    dense_descent,
    dense_jacobian,
    forced,
    offsets_of,
    prior,
)
from tests.helpers.zoo import ZOO, build, head_names

pytestmark = pytest.mark.filterwarnings(
    "ignore:fastlin. the (fit barely|variance has):RuntimeWarning"
)


def labelled(model, inputs, sizes):
    batches = [inputs(n) for n in sizes]
    shapes = [call(copy.deepcopy(model), x).shape for x in batches]
    return [
        (x, torch.randn(shape, dtype=torch.float64))
        for x, shape in zip(batches, shapes, strict=True)
    ]


def check(
    model,
    batches,
    sgd,
    params="all",
    task="regression",
    samples=3,
    tolerance=1e-9,
    data=None,
    **settings,
):
    """Fit, and compare the samples' movement and the residuals with the dense descent's."""
    posterior = fastlin.fit(
        model,
        data or batches,
        task,
        params=params,
        samples=samples,
        prior_std=0.5,
        solver=sgd,
        **settings,
    )
    names = head_names(model) if params == "last_layer" else None
    start = prior(*offsets_of(posterior).shape, 0.5)
    used = fastlin.SGD(posterior.report.lr, sgd.momentum, sgd.epochs)
    expected, residuals = dense_descent(model, batches, start, used, names, task == "regression")
    assert_close(offsets_of(posterior) - start, expected - start, tolerance)
    assert_close(
        torch.tensor(posterior.report.residuals, dtype=torch.float64), residuals, tolerance
    )
    assert posterior.report.steps == len(posterior.report.step_seconds) == len(batches) * sgd.epochs
    return posterior


class Loader:
    """Batches that fastlin cannot assume to be the same on each pass."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


@pytest.mark.parametrize(
    ("name", "params"),
    [(n, p) for n in ZOO for p in ("all", "last_layer") if (n, p) != ("tied", "last_layer")],
)
def test_every_model_descends_as_the_dense_one(name, params):
    model, inputs = build(name)
    batches = labelled(model, inputs, [5, 5, 3])
    posterior = check(model, batches, fastlin.SGD(epochs=3), params)
    x = inputs(4)
    output, J = dense_jacobian(model, x, head_names(model) if params == "last_layer" else None)
    samples = posterior.predict(x).samples
    assert_close(samples - output, (offsets_of(posterior) @ J.T).view_as(samples), 1e-9)


@pytest.mark.parametrize("momentum", [0.0, 0.8])
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", ["cnn", "encoder", "tied"])
def test_single_steps(name, schedule, momentum):
    model, inputs = build(name)
    batches = labelled(model, inputs, [4, 4, 1])
    with forced(schedule), mock.patch.object(cost, "block_length", return_value=1):
        posterior = check(model, batches, fastlin.SGD(None, momentum, 2), data=Loader(batches))
    assert posterior.report.passes == 2


@pytest.mark.parametrize(
    "schedules", [("rows",), ("factored",), ("rows", "factored"), ("streamed",), ("dense",)]
)
@pytest.mark.parametrize("name", ["mlp", "cnn", "encoder", "tied", "used_twice", "branching"])
def test_blocked_steps(name, schedules, monkeypatch):
    monkeypatch.setattr(joining, "_PATIENCE", 10**6)
    model, inputs = build(name)
    batches = labelled(model, inputs, [3, 3, 3, 3, 1, 3, 3, 2])
    with forced(*schedules), mock.patch.object(cost, "block_length", return_value=3):
        posterior = check(model, batches, fastlin.SGD(epochs=2), data=Loader(batches))
    assert "blocks" in choices(posterior)["shortcut"]


@pytest.mark.parametrize("sizes", [[9], [4, 4, 2]])
@pytest.mark.parametrize("task", ["regression", "classification"])
@pytest.mark.parametrize("name", ["mlp", "cnn", "batch_statistics"])
def test_one_block_serves_every_epoch(name, task, sizes):
    model, inputs = build(name)
    posterior = check(model, labelled(model, inputs, sizes), fastlin.SGD(epochs=120), task=task)
    assert "one block" in choices(posterior)["shortcut"]
    assert posterior.report.passes == 1


@pytest.mark.parametrize("examples", [4, 12])
@pytest.mark.parametrize("task", ["regression", "classification"])
@pytest.mark.parametrize("name", ["mlp", "head_first", "segmentation"])
def test_full_batch_last_layer_is_in_closed_form(name, task, examples):
    model, inputs = build(name)
    posterior = check(
        model, labelled(model, inputs, [examples]), fastlin.SGD(epochs=60), "last_layer", task
    )
    assert "closed form" in choices(posterior)["shortcut"]


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_many_samples_of_few_features_iterate_a_spanning_set(task):
    model, inputs = build("mlp")
    posterior = check(
        model, labelled(model, inputs, [8, 8, 5]), fastlin.SGD(epochs=6), "last_layer", task, 30
    )
    assert "span" in choices(posterior)["shortcut"]


def test_a_spanning_set_is_found_again_after_the_samples_have_lost_rank():
    """With a tolerance, each epoch starts from a state that the ones before it have flattened."""
    model, inputs = build("mlp")
    batches, sgd = labelled(model, inputs, [40] * 8), fastlin.SGD(epochs=25, tolerance=1e-300)
    with pytest.warns(RuntimeWarning, match="was not reached"):
        posterior = check(model, batches, sgd, "last_layer", "regression", 60)
    assert "span" in choices(posterior)["shortcut"]


@pytest.mark.filterwarnings("ignore:fastlin. the tolerance")
@pytest.mark.parametrize("width", [1, 2, 4])
def test_rounding_over_many_samples_is_not_taken_for_divergence(width):
    torch.manual_seed(0)
    model, x = nn.Linear(width, 1).double(), torch.randn(640, width, dtype=torch.float64)
    sgd = fastlin.SGD(0.05, epochs=20, tolerance=1e-3)
    posterior = fastlin.fit(model, (x, x[:, :1].sin()), "regression", samples=5000, solver=sgd)
    assert "span" in choices(posterior)["shortcut"]


@pytest.mark.parametrize("sizes", [[30], [8, 8, 5]])
def test_a_last_layer_without_room_for_copies_takes_plain_steps(sizes):
    model, inputs = build("mlp")
    batches = labelled(model, inputs, sizes)
    state = 8 * 400 * sum(model.get_parameter(name).numel() for name in head_names(model))
    with mock.patch("fastlin._solvers.last_layer._NEGLIGIBLE", 0):
        settings = {"samples": 400, "memory": 3 * state}
        posterior = check(model, batches, fastlin.SGD(epochs=1), "last_layer", **settings)
    assert choices(posterior)["in_place"]


def test_many_classes_share_one_curvature():
    torch.manual_seed(0)
    model, x = nn.Linear(7, 40).double(), torch.randn(20, 7, dtype=torch.float64)
    top = torch.linalg.matrix_norm(dense_jacobian(model, x)[1], 2) ** 2 / 800
    assert fastlin.fit(model, x, "classification", solver=fastlin.SGD()).report.lr == float(
        f"{1 / top:.2g}"
    )


@pytest.mark.parametrize("params", ["all", "last_layer"])
@pytest.mark.parametrize("sizes, epochs", [([30], 3000), ([8, 8, 5], 20)])
def test_float32(params, sizes, epochs):
    model, inputs = build("mlp")
    batches = labelled(model, inputs, sizes)
    posterior = check(
        model.float(),
        batches,
        fastlin.SGD(epochs=epochs),
        params,
        tolerance=2e-3 if epochs > 100 else 1e-4,
    )
    assert posterior.predict(inputs(2)).variance.dtype == torch.float32


@pytest.mark.parametrize("task", ["regression", "classification"])
@pytest.mark.parametrize("schedule", ["rows", "factored", "streamed"])
def test_bfloat16(schedule, task):
    model, inputs = build("encoder")
    batches = labelled(model, inputs, [5, 5, 3])
    with forced(schedule):
        posterior = check(
            model.float(),
            batches,
            fastlin.SGD(epochs=2),
            task=task,
            tolerance=5e-2,
            dtype=torch.bfloat16,
        )
    assert offsets_of(posterior).dtype == torch.float32


@pytest.mark.parametrize("task", ["regression", "classification"])
@pytest.mark.parametrize("params", ["all", "last_layer"])
@pytest.mark.parametrize("batch_size", [6, 2])
def test_converged_samples_match_the_gaussian_process(task, params, batch_size):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 24), nn.Tanh(), nn.Linear(24, 2)).double()
    x, y, new = (3 * torch.randn(n, d, dtype=torch.float64) for n, d in ((6, 3), (6, 2), (3, 3)))
    count, std = 2000, 0.7
    posterior = fastlin.fit(
        model, (x, y), task, params=params, samples=count, prior_std=std, batch_size=batch_size,
        solver=fastlin.SGD(momentum=0.5, epochs=4000),
    )  # fmt: skip
    names = head_names(model) if params == "last_layer" else None
    (f, J), (f_new, J_new) = (dense_jacobian(model, points, names) for points in (x, new))
    gain = J_new @ J.T @ torch.linalg.inv(J @ J.T)
    mean = f_new.flatten() + (gain @ (y - f).flatten() if task == "regression" else 0)
    covariance = std**2 * (J_new @ J_new.T - gain @ J @ J_new.T)
    samples = posterior.predict(new).samples.flatten(1)

    # Each sample is its draw of the prior, conditioned exactly...
    assert_close(samples, mean + prior(count, J.shape[1], std) @ (J_new - gain @ J).T, 1e-7)
    # ...so the moments agree to within four standard errors.
    deviations = covariance.diag().sqrt()
    assert ((samples.mean(0) - mean).abs() < 4 * deviations / count**0.5).all()
    errors = (samples.T.cov() - covariance) / deviations.outer(deviations)
    assert errors.abs().max() < 4 * (2 / count) ** 0.5


def test_a_seed_gives_the_same_samples_whatever_the_chunking():
    model, inputs = build("cnn")
    batches = labelled(model, inputs, [6, 6, 4])

    def offsets(samples=8, seed=5, **settings):
        settings |= {"params": "all", "solver": fastlin.SGD(epochs=2)}
        return offsets_of(
            fastlin.fit(model, batches, "regression", samples=samples, seed=seed, **settings)
        )

    expected = offsets()
    assert torch.equal(offsets(), expected)
    assert_close(offsets(samples=3), expected[:3], 1e-12)
    for schedule in SCHEDULES:
        with forced(schedule):
            assert_close(offsets(), expected, 1e-12)
    for memory in ("1MB", "600kB", "350kB"):
        assert_close(offsets(memory=memory), expected, 1e-12)
    assert not torch.allclose(offsets(seed=6), expected, atol=1e-3)


@pytest.mark.parametrize("params", ["all", "last_layer"])
def test_the_learning_rate_comes_from_the_steepest_batch(params):
    model, inputs = build("mlp")
    batches = labelled(model, inputs, [12, 12, 12, 12, 12, 1])
    names = head_names(model) if params == "last_layer" else None
    jacobians = [dense_jacobian(model, x, names)[1] for x, _ in batches]
    curvatures = [torch.linalg.matrix_norm(J, 2).item() ** 2 / len(J) for J in jacobians]
    seen = curvatures if params == "last_layer" else curvatures[:3] + curvatures[-1:]
    several = fastlin.fit(model, batches, "regression", params=params, solver=fastlin.SGD())
    assert several.report.lr == pytest.approx(0.1 / max(seen), rel=0.05)
    single = fastlin.fit(model, batches[:1], "regression", params=params, solver=fastlin.SGD())
    assert single.report.lr == pytest.approx(1 / curvatures[0], rel=0.05)


def noisy_regression(shift):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))
    x = torch.randn(100, 4)
    return model, x, model(x).detach() + 0.3 * torch.randn(100, 1) + shift


def test_bfloat16_keeps_the_variance_over_many_epochs():
    model, x, y = noisy_regression(0)
    settings = {"params": "all", "prior_std": 1.0, "batch_size": 100}
    exact, rounded = (
        fastlin.fit(
            model, (x, y), "regression", solver=fastlin.SGD(epochs=100), dtype=dtype, **settings
        )
        for dtype in (None, torch.bfloat16)
    )
    assert "one block" in choices(exact)["shortcut"]
    assert "one block" not in choices(rounded)["shortcut"]
    assert (rounded.predict(x).variance / exact.predict(x).variance - 1).abs().median() < 0.05


def test_bfloat16_warns_when_the_mean_swallows_the_spread():
    model, x, y = noisy_regression(5)
    with pytest.warns(RuntimeWarning, match="partly rounding error"):
        fastlin.fit(
            model, (x, y), "regression", params="all", solver=fastlin.SGD(), dtype=torch.bfloat16
        )


def test_without_momentum_a_budget_for_one_state_is_enough():
    model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 1))
    settings = {"params": "all", "samples": 50, "solver": fastlin.SGD(momentum=0, epochs=5)}
    with mock.patch.object(State, "ensure_velocity", side_effect=AssertionError("a second state")):
        posterior = fastlin.fit(
            model, torch.randn(8, 256), "classification", memory="20MB", **settings
        )
    assert 2 * offsets_of(posterior).nbytes > 20e6
