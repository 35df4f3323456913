"""What `fit` chooses when it is given only a model, data and a task."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import fastlin
from tests.helpers.gaussian_process import small_job
from tests.helpers.oracle import Examples
from tests.helpers.support import assert_close, assert_matches_dense, choices
from tests.helpers.zoo import Net


def regression(examples, hidden, scale=1.0, noise=0.1):
    """A network that is the truth, and so has nothing left to learn."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, hidden), nn.Tanh(), nn.Linear(hidden, 1))
    with torch.no_grad():
        model[2].weight *= scale
        x = torch.randn(2 * examples, 3)
        y = model(x) + noise * scale * torch.randn(len(x), 1)
    return model, (x[:examples], y[:examples]), (x[examples:], y[examples:])


@pytest.mark.parametrize(
    ("params", "hidden", "classes", "examples", "chosen"),
    [
        ("last_layer", 16, 500, 100, {"solver": "Exact", "rows": 100, "features": True}),
        ("all", 16, 3, 100, {"solver": "Exact", "rows": 300, "features": False}),
        ("all", 2000, 3, 200, {"solver": "Exact", "rows": 600, "paired": True}),
        ("all", 3000, 3, 200, {"solver": "Sketch", "not_exact": "rows"}),
        ("all", 6000, 3, 200, {"solver": "Sketch", "not_exact": "parameters"}),
        ("all", 200, 40, 25, {"solver": "Sketch", "not_exact": "parameters"}),
    ],
)
def test_the_solver_follows_the_size(params, hidden, classes, examples, chosen):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, hidden), nn.Tanh(), nn.Linear(hidden, classes))
    x = torch.randn(examples, 5)
    posterior = fastlin.fit(model, x, "classification", params=params)
    assert {name: choices(posterior)[name][0] for name in chosen} == chosen
    near, far = (
        posterior.predict(inputs).variance.mean() for inputs in (x, 5 * torch.randn(50, 5))
    )
    assert 1e-6 < near < 0.5 and far > 2 * near


@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e3])
@pytest.mark.parametrize(("params", "hidden"), [("last_layer", 8), ("all", 8), ("all", 3000)])
def test_intervals_cover_in_any_units(params, hidden, scale):
    model, train, (x, y) = regression(800, hidden, scale)
    posterior = fastlin.fit(model, train, "regression", params=params)
    p = posterior.predict(x)
    low, high = p.interval(0.9)
    assert 0.86 < ((low < y) & (y < high)).float().mean() < 0.96
    assert posterior.noise_std == pytest.approx(0.1 * scale, rel=0.12)
    assert 1e-4 < p.variance.mean() / posterior.noise_std**2 < 1


@pytest.mark.parametrize("labels", ["fitted exactly", "constant", "single"])
def test_degenerate_labels_still_give_a_variance(labels):
    model, (x, y), (new, _) = regression(1 if labels == "single" else 50, 8, noise=0)
    posterior = fastlin.fit(model, (x, y * (labels != "constant")), "regression")
    assert (posterior.predict(new).variance > 0).all() and posterior.noise_std > 0


def test_an_explicit_sgd_is_the_paper_s():
    posterior = fastlin.fit(*small_job()[:2], "classification", solver=fastlin.SGD())
    assert (posterior.prior_std, posterior.noise_std) == (0.01, 0.0)


def test_chunking_does_not_change_an_exact_posterior():
    model, train, (x, _) = regression(100, 8)
    one, other = (fastlin.fit(model, train, "regression", batch_size=n) for n in (7, 100))
    assert_close(one.predict(x).samples, other.predict(x).samples.double(), 1e-5)


def test_a_budget_that_rules_out_exact_is_reported():
    model, batches, _ = small_job(200, batch=10)
    posterior = fastlin.fit(model, batches, "regression", params="all", memory="2MB")
    assert choices(posterior)["not_exact"] == ["memory"]
    assert choices(posterior)["width"] == [128] and choices(posterior)["width_for"] == ["memory"]


@pytest.mark.parametrize(
    ("after", "chosen"), [(lambda z: z / 2, "Exact"), (lambda z: z.log_softmax(1), "Sketch")]
)
def test_a_determined_head_keeps_its_variance_whatever_follows_it(after, chosen):
    torch.manual_seed(0)
    model, x = Net(lambda m, x: after(m.head(x)), head=nn.Linear(30, 100)), torch.randn(640, 30)
    posterior = fastlin.fit(model, DataLoader(x, 32), "classification")
    assert choices(posterior)["solver"] == [chosen]
    assert posterior.predict(x[:32]).variance.mean() > 1e-4


def in_order():
    """Flat and quiet at first, then steep and noisy."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 1), nn.ReLU())
    nn.init.ones_(model[0].weight), nn.init.zeros_(model[0].bias)
    x = torch.linspace(-2, 2, 640)[:, None]
    return model, x, x.relu() + (0.01 + x.relu()) * torch.randn_like(x)


def test_data_in_order():
    model, x, y = in_order()
    whole = fastlin.fit(model, (x, y), "regression")
    loaded = fastlin.fit(model, Examples(x, y), "regression")
    assert (loaded.prior_std, loaded.noise_std) == (whole.prior_std, whole.noise_std)
    sampled = fastlin.fit(model, (x, y), "regression", solver=fastlin.Projection())
    assert sampled.noise_std == pytest.approx(whole.noise_std, rel=0.05)


def test_untypical_first_batches_warn(monkeypatch):
    monkeypatch.setattr("fastlin._tuning.regression._READ_AHEAD", 1)
    _, x, y = in_order()
    model = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
    noisy = Examples(x, model(x).detach() + y - x.relu())
    with pytest.warns(RuntimeWarning, match="chosen from a few batches"):
        fastlin.fit(model, noisy, "regression", params="all", solver=fastlin.Projection())


def test_a_relu_stops_an_infinite_slope():
    torch.manual_seed(0)
    model = Net(lambda m, x: m.b(m.a(x).relu().sqrt()), a=nn.Linear(3, 4), b=nn.Linear(4, 2))
    assert_matches_dense(model.double(), torch.randn(5, 3).double())
