"""A default regression on data that break a Gaussian process's assumptions."""

import copy
from functools import cache

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastlin
from bench.studies.intervals import network
from bench.workloads import awkward
from fastlin import Projection, Sketch, metrics
from fastlin._solvers import evidence
from tests.helpers.support import assert_close, choices, dense_jacobian

PROBLEMS = {
    "near copies": lambda: awkward.augmented(500, 1e-3, inputs=2)._replace(steps=600),
    "augmented": lambda: awkward.augmented(600, 0.05, 3, 3)._replace(steps=600),
    "series": lambda: awkward.correlated(1000),
    "groups": lambda: awkward.grouped(600, 10),
    "overfitted": lambda: awkward.overfitted(500)._replace(hidden=48, steps=1000),
    "learnt groups": lambda: awkward.grouped(400, 5)._replace(
        hidden=48, activation=nn.ReLU, steps=1200
    ),
}


@cache
def trained(name):
    torch.manual_seed(0)
    problem = PROBLEMS[name]()
    return network(problem), problem.train, problem.test


def judged(posterior, x, y):
    """The coverage of the 90% interval, and the mean's RMSE over the network's."""
    p = posterior.predict(x)
    low, high = p.interval(0.9)
    ratio = metrics.rmse(p.mean, y) / metrics.rmse(p.output, y)
    return float(((low <= y) & (y <= high)).float().mean()), ratio


@pytest.mark.parametrize(
    ("name", "params"),
    [(name, params) for name in PROBLEMS for params in (None, "last_layer")],
)
def test_intervals_cover_and_the_mean_is_no_worse(name, params):
    model, train, test = trained(name)
    covered, ratio = judged(fastlin.fit(model, train, "regression", params=params), *test)
    assert covered > 0.82 and ratio < 1.1
    # A last layer cannot tell a new group from an old one, so it errs wide on both.
    assert covered < 0.985 or (name, params) == ("learnt groups", "last_layer")


def test_a_series_is_found_in_any_order():
    model, (x, y), _ = trained("series")
    order = torch.randperm(len(x))
    one, other = (fastlin.fit(model, data, "regression") for data in [(x, y), (x[order], y[order])])
    assert choices(one)["dependent"] == [True] and choices(one)["fitted_shift"][0] < 0.5
    assert (one.prior_std, one.noise_std) == (other.prior_std, other.noise_std)


@pytest.mark.parametrize("seed", range(2))
def test_a_series_is_found_along_a_column_of_times(seed):
    """The kernel finds one season alike in every year, so its own blocks would not show it."""
    torch.manual_seed(seed)
    (x, y), t = awkward.correlated(800).train, torch.arange(800.0)[:, None]
    x, y = torch.cat((t / 800, (t / 8).sin(), (t / 8).cos()), 1), y - x[:, :1] + (t / 8).sin()
    train, test = (x[:700], y[:700]), (x[700:], y[700:])
    model = network(awkward.Problem(train, test, 32, nn.Tanh, 200), seed)
    posterior = fastlin.fit(model, train, "regression")
    assert choices(posterior)["dependent"] == [True] and judged(posterior, *test)[1] < 1.1


def test_structure_that_the_network_missed_still_moves_the_mean():
    torch.manual_seed(0)
    problem = awkward.few(400)._replace(steps=30)
    posterior = fastlin.fit(network(problem), problem.train, "regression")
    covered, ratio = judged(posterior, *problem.test)
    assert 0.85 < covered < 0.95 and ratio < 0.5
    assert not {"dependent", "fitted_shift", "outliers", "uneven"} & choices(posterior).keys()


def test_given_scales_give_that_very_process_whatever_the_labels():
    model, (x, y), (new, _) = trained("near copies")
    model, x, y, new = copy.deepcopy(model).double(), x[::3], y[::3].clone(), new[:9]
    y[5] = -999
    p = fastlin.fit(model, (x, y), "regression", prior_std=0.5, noise_std=0.1).predict(new)
    (fitted, J), (output, rows) = dense_jacobian(model, x), dense_jacobian(model, new)
    gain = torch.linalg.solve(J @ J.T + 0.04 * torch.eye(len(x)), J @ rows.T).T
    assert_close(p.mean, output + gain @ (y - fitted), 1e-6)
    assert_close(p.variance[:, 0], 0.25 * ((rows - gain @ J) * rows).sum(1), 1e-6)


@pytest.mark.parametrize("solver", [None, Sketch()], ids=repr)
def test_new_labels_move_the_mean_in_full(solver, tmp_path):
    """An update is Bayes' rule from the posterior as it stands, however little that had moved."""
    model, train, (x, y) = trained("groups")
    posterior = fastlin.fit(copy.deepcopy(model).double(), train, "regression", solver=solver)
    assert choices(posterior)["fitted_shift"][0] < 0.5
    for at in (slice(0, 6), slice(6, 12)):
        before = posterior.predict(x[at])
        gain = (before.covariance + posterior.noise_std**2 * torch.eye(6)).inverse()
        wanted = before.mean + before.covariance @ gain @ (y[at] + 1 - before.mean)
        posterior.update((x[at], y[at] + 1)).save(tmp_path / "p")
        posterior = fastlin.load(tmp_path / "p", copy.deepcopy(model).double())
        assert_close(posterior.predict(x[at]).mean, wanted, 1e-5 if solver is None else 0.03)
    covered, ratio = judged(posterior.calibrate((x[100:600], y[100:600])), x[600:], y[600:])
    assert 0.85 < covered < 0.95 and ratio < 1.1


def test_calibrating_on_the_training_labels_keeps_the_mean_back():
    model, train, test = trained("series")
    assert judged(fastlin.fit(model, train, "regression").calibrate(train), *test)[1] < 1.1


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 6])
@pytest.mark.parametrize("params", [None, "last_layer"])
def test_a_few_examples_cover_on_average(rows, params):
    found = []
    for seed in range(5):
        torch.manual_seed(seed)
        problem = awkward.few(rows)._replace(steps=60)
        posterior = fastlin.fit(network(problem, seed), problem.train, "regression", params=params)
        found.append(judged(posterior, *problem.test)[0])
    assert sum(found) / 5 > 0.75


def truth(rows, outputs=1):
    """A network that is the truth, its data with noise 0.1, and test data."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 12), nn.Tanh(), nn.Linear(12, outputs))
    model[2].weight.data *= 5
    x = torch.randn(rows + 1000, 3)
    y = model(x).detach() + 0.1 * torch.randn(len(x), outputs)
    return model, (x[:rows], y[:rows]), (x[rows:], y[rows:])


@pytest.mark.filterwarnings("ignore:fastlin.*barely")
@pytest.mark.parametrize(
    "settings",
    [{}, {"params": "last_layer"}, {"solver": Sketch()}, {"noise_std": 0.1}, {"prior_std": 1.0}],
    ids=str,
)
@pytest.mark.parametrize(("outputs", "label"), [(1, -999.0), (1, 8.0), (3, 1e9)])
def test_an_outlier_is_named_and_steers_nothing(settings, outputs, label):
    model, (x, y), test = truth(200, outputs)
    clean = fastlin.fit(model, (x, y), "regression", **settings)
    y[77, -1] = label
    with pytest.warns(RuntimeWarning, match=f"{label:g} at example 77,".replace("+", r"\+")):
        posterior = fastlin.fit(model, (x, y), "regression", **settings)
    assert posterior.noise_std == pytest.approx(clean.noise_std, rel=0.1)
    assert metrics.rmse(posterior.predict(test[0]).mean, clean.predict(test[0]).mean) < 0.02


@pytest.mark.filterwarnings("ignore:fastlin.*barely")
@pytest.mark.parametrize("solver", [None, Projection()], ids=repr)
@pytest.mark.parametrize("sampled", [64, 1024])
def test_outliers_are_found_inside_and_outside_the_sample(sampled, solver, monkeypatch):
    monkeypatch.setattr(evidence, "_MOST_LABELS", sampled)
    model, (x, y), test = truth(600)
    y[[3, 300, 599]] = torch.tensor([[50.0], [-400.0], [70.0]])
    loader = DataLoader(TensorDataset(x, y), 50)
    with pytest.warns(RuntimeWarning, match="3 labels are outliers.*-400 at example 0 of batch 6"):
        posterior = fastlin.fit(model, loader, "regression", solver=solver)
    covered, ratio = judged(posterior, *test)
    assert covered > 0.85 and ratio < 1.1 and posterior.noise_std < 0.14


@pytest.mark.parametrize(("first", "step"), [(0, 10), (9, 10), (0, 2)])
def test_stray_labels_of_minus_100_are_outliers_that_point_to_nan(first, step):
    model, (x, y), _ = truth(400)
    marked, missing = y.clone(), y.clone()
    marked[first::step], missing[first::step] = -100, torch.nan
    with pytest.warns(RuntimeWarning, match=f"{400 // step} labels are outliers.*with NaN"):
        posterior = fastlin.fit(model, (x, marked), "regression")
    wanted = fastlin.fit(model, (x, missing), "regression").predict(x)
    assert metrics.rmse(posterior.predict(x).mean, wanted.mean) < 0.01


@pytest.mark.parametrize(
    "kind",
    [
        "normal",
        "laplace",
        "rare events",
        "mostly zero",
        "missed region",
        "noisy region",
        "noisy among many",
    ],
)
def test_true_labels_are_not_outliers(kind):
    model, (x, y), _ = truth(800)
    if kind == "laplace":
        y += torch.distributions.Laplace(0, 0.3).sample(y.shape)
    elif kind == "rare events":
        y, model[2].weight.data = (torch.rand_like(y) < 0.03).float(), 0.01 * model[2].weight.data
    elif kind == "mostly zero":
        y = (torch.rand_like(y) < 0.27) * (0.5 * torch.randn_like(y)).exp()
        model[2].weight.data *= 1e-3
        model[2].bias.data.zero_()
    elif kind == "missed region":
        y += 5 * (x[:, :1] > 1)
    elif kind.startswith("noisy"):
        y += 5 * (x[:, :1] > 1) * torch.randn_like(y)
    if kind == "noisy among many":
        model, x = nn.Sequential(nn.Linear(60, 3), model), torch.cat((x, torch.randn(800, 57)), 1)
        model[0].weight.data, model[0].bias.data = torch.eye(3, 60), torch.zeros(3)
    assert not choices(fastlin.fit(model, (x, y), "regression"))["outliers"]


@pytest.mark.parametrize(("count", "typo"), [(1, 9999.0), (40, 9999.0), (40, 5.0)])
def test_an_update_leaves_out_a_typo(count, typo):
    model, train, (x, y) = truth(200)
    posterior, y[0] = fastlin.fit(model, train, "regression"), typo
    before = posterior.predict(x[:1]).mean
    with pytest.warns(RuntimeWarning, match=f"{typo:g} at example 0"):
        posterior.update((x[:count], y[:count]))
    assert (posterior.predict(x[:1]).mean - before).abs() < 0.02


def test_an_update_takes_a_change_in_the_data_and_a_surprise_far_from_them():
    model, train, (x, y) = truth(200)
    posterior = fastlin.fit(model, train, "regression", prior_std=3.0)
    changed = copy.copy(posterior).update((x[:1].expand(50, 3), y[:1].expand(50, 1) + 3))
    assert changed.predict(x[:1]).mean - posterior.predict(x[:1]).mean > 1.5
    x[0] = 9
    y[0] = posterior.predict(x[:1]).mean + 3
    assert (posterior.update((x[:40], y[:40])).predict(x[:1]).mean - y[0]).abs() < 0.3


@pytest.mark.parametrize("params", [None, "last_layer"])
def test_a_precise_output_is_covered_beside_a_noisy_one(params):
    torch.manual_seed(0)
    x = 4 * torch.rand(1400, 3) - 2
    y = torch.stack((torch.sin(2 * x[:, 0]), x[:, 2].sin()), 1)
    y += torch.tensor([0.3, 0.005]) * torch.randn_like(y)
    model = nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 2))
    adam = torch.optim.Adam(model.parameters(), 2e-2)
    for _ in range(400):
        adam.zero_grad()
        (model(x[:400]) - y[:400]).square().mean().backward()
        adam.step()
    posterior = fastlin.fit(model, (x[:400], y[:400]), "regression", params=params)
    low, high = posterior.predict(x[400:]).interval(0.9)
    assert ((low < y[400:]) & (y[400:] < high)).float().mean(0).min() > 0.82
