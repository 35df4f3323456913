"""A regression's intervals with no arguments and no held-out data, and what calibration keeps."""

import copy
from functools import cache

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastlin
from fastlin import SGD, Projection, Sketch, metrics
from fastlin._solvers import evidence
from tests.helpers.support import choices
from tests.helpers.zoo import Net


def draw(count, inputs=6, noise=0.5):
    x = torch.randn(count, inputs)
    return x, x[:, :1].sin() + noise * torch.randn(
        count, len(torch.atleast_1d(torch.as_tensor(noise)))
    )


def trained(x, y, hidden, steps=300, decay=0.0):
    model = nn.Sequential(
        nn.Linear(x.shape[1], hidden),
        nn.ReLU(),
        nn.Linear(hidden, hidden),
        nn.ReLU(),
        nn.Linear(hidden, y.shape[1]),
    )
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, weight_decay=decay)
    for _ in range(steps):
        optimizer.zero_grad()
        (model(x) - y).square().mean().backward()
        optimizer.step()
    return model


@cache
def memorised(count=300, hidden=48):
    """A network that has learnt its labels' noise, its data, and test data."""
    torch.manual_seed(0)
    train, test = draw(count), draw(1000)
    model = trained(*train, hidden)
    assert metrics.rmse(model(train[0]), train[1]) < 0.15
    return model, train, test


def coverage(posterior, x, y):
    low, high = posterior.predict(x, batch_size=500).interval(0.9)
    return ((low < y) & (y < high)).float().mean(0)


@pytest.mark.parametrize(
    ("settings", "solver"),
    [
        ({}, "Exact"),
        ({"params": "last_layer"}, "Exact"),
        ({"params": ["2", "4"]}, "Exact"),
        ({"solver": Projection()}, "Projection"),
    ],
)
def test_a_network_that_fits_its_data_still_covers(settings, solver):
    model, train, test = memorised()
    posterior = fastlin.fit(model, train, "regression", **settings)
    assert choices(posterior)["solver"] == [solver]
    assert 0.82 < coverage(posterior, *test) < 0.99


@pytest.mark.parametrize(
    ("params", "solver"), [(None, None), (None, fastlin.Sketch()), ("last_layer", None)]
)
def test_so_does_a_larger_one_with_more_data_than_the_sample(params, solver, monkeypatch):
    monkeypatch.setattr(evidence, "_MOST_LABELS", 256)
    model, train, test = memorised(700, 128)
    posterior = fastlin.fit(model, train, "regression", params=params, solver=solver)
    assert bool(choices(posterior)["paired"]) == (params is solver is None)
    assert 0.8 < coverage(posterior, *test) < 0.99


def test_repeated_training_rows_do_not_look_noiseless():
    model, (x, y), test = memorised()
    once, thrice = (
        fastlin.fit(model, (x.repeat(n, 1), y.repeat(n, 1)), "regression") for n in (1, 3)
    )
    assert thrice.noise_std == pytest.approx(once.noise_std, rel=0.1)
    assert coverage(thrice, *test) > 0.82


def test_discrete_inputs_and_labels_are_not_taken_for_repeats():
    torch.manual_seed(0)
    x, model = torch.randint(3, (900, 1)).float(), nn.Linear(1, 1)
    y = (x + 0.5 * torch.randn_like(x)).round()
    assert fastlin.fit(model, (x, y), "regression").noise_std == pytest.approx(
        float((y - x).std()), rel=0.1
    )


def test_the_scales_do_not_depend_on_the_order_or_the_container(monkeypatch):
    monkeypatch.setattr(evidence, "_MOST_LABELS", 100)
    model, (x, y), _ = memorised()
    order = y[:, 0].argsort()
    forms = [
        (x, y),
        (x[order].double().numpy(), y[order].numpy()),
        DataLoader(TensorDataset(x, y), 7, shuffle=True),
        iter(list(zip(x.split(50), y.split(50), strict=True))),
    ]
    posteriors = [fastlin.fit(model, data, "regression") for data in forms]
    assert len({(p.prior_std, p.noise_std) for p in posteriors}) == 1


def test_a_regression_takes_the_whole_network():
    model, train, _ = memorised()

    def parameters(task="regression", **settings):
        return repr(fastlin.fit(model, train, task, noise_std=0.1, **settings)).split()[-2]

    assert parameters() == "2,737"
    assert parameters("classification") == parameters(solver=SGD(), prior_std=1.0) == "49"


def test_a_frozen_backbone_is_not_asked_about_the_noise():
    torch.manual_seed(0)
    model = Net(lambda m, x: m.head(m.body(x).tanh()), body=nn.Linear(6, 20), head=nn.Linear(20, 1))
    model.body.requires_grad_(False)
    x = torch.randn(400, 6)
    y = model(x).detach() + 0.2 * torch.randn(400, 1)
    assert fastlin.fit(model, (x, y), "regression", params="last_layer").noise_std == pytest.approx(
        0.2, rel=0.1
    )


def test_a_backbone_without_a_derivative_says_so():
    model = Net(
        lambda m, x: m.head(torch.special.zeta(m.body(x).exp() + 2, 2)),
        body=nn.Linear(6, 4),
        head=nn.Linear(4, 1),
    )
    with pytest.warns(RuntimeWarning) as caught:
        fastlin.fit(model, draw(50), "regression", params="last_layer")
    assert any("only the training residual" in str(w.message) for w in caught)


def unequal(outputs, units):
    """A network that is the truth, with noise from 0.02 to 0.5, in `units`."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, outputs))
    units, noise = torch.logspace(0, units, outputs), torch.logspace(-1.7, -0.3, outputs)
    with torch.no_grad():
        model[2].weight *= units[:, None]
        model[2].bias *= units
        x = torch.randn(2400, 3)
        y = model(x) + units * noise * torch.randn(len(x), outputs)
    return model, *((x[at], y[at]) for at in (slice(400), slice(400, 800), slice(800, None)))


@pytest.mark.parametrize("units", [0, 3, -3])
@pytest.mark.parametrize(
    ("outputs", "settings"),
    [(2, {}), (2, {"params": "last_layer"}), (3, {"solver": Sketch()}), (30, {})],
)
def test_each_output_has_its_own_scale(outputs, settings, units, tmp_path):
    model, train, validation, test = unequal(outputs, units)
    posterior = fastlin.fit(model, train, "regression", **settings)
    assert (coverage(posterior, *test) - 0.9).abs().max() < 0.06
    posterior.calibrate(validation).save(tmp_path / "p")
    assert (coverage(fastlin.load(tmp_path / "p", model), *test) - 0.9).abs().max() < 0.06
    p = posterior.predict(test[0][:4])
    assert float((p.predictive_variance - p.variance).mean().sqrt()) == pytest.approx(
        posterior.noise_std, rel=1e-3
    )
    assert torch.allclose(p.covariance.diagonal(), p.variance.flatten(), 1e-3, 0)


@pytest.mark.parametrize("params", [None, "last_layer"])
def test_so_does_each_output_of_a_network_that_fits_its_data(params):
    torch.manual_seed(0)
    train, test = (draw(count, 3, torch.tensor([0.05, 0.6])) for count in (200, 1000))
    posterior = fastlin.fit(trained(*train, 48, 600), train, "regression", params=params)
    p = posterior.predict(test[0])
    assert coverage(posterior, *test).min() > 0.8
    assert p.predictive_variance[:, 1].median() > 4 * p.predictive_variance[:, 0].median()


def test_positions_share_their_channel_s_scale_at_any_length():
    torch.manual_seed(0)
    model, noise = (
        nn.Sequential(nn.Conv1d(2, 8, 3), nn.Tanh(), nn.Conv1d(8, 2, 1)),
        torch.tensor([[0.05], [0.5]]),
    )
    x = torch.randn(40, 2, 22)
    posterior = fastlin.fit(
        model, (x, model(x).detach() + noise * torch.randn(40, 2, 20)), "regression"
    )
    p = posterior.predict(torch.randn(3, 2, 9))
    assert torch.allclose((p.predictive_variance - p.variance).sqrt(), noise, 0.12)


def test_outputs_that_are_alike_share_one_scale():
    model, (x, _), _, _ = unequal(4, 0)
    posterior = fastlin.fit(model, (x, model(x).detach() + 0.3 * torch.randn(400, 4)), "regression")
    p = posterior.predict(x[:2])
    assert torch.allclose(p.predictive_variance - p.variance, torch.tensor(posterior.noise_std**2))


@pytest.mark.filterwarnings("ignore:fastlin.*barely")
@pytest.mark.parametrize("solver", [None, Projection(), SGD(epochs=1)], ids=repr)
def test_calibration_finds_each_output_s_scale(solver):
    model, train, validation, test = unequal(3, 0)
    posterior = fastlin.fit(model, train, "regression", noise_std=0.3, solver=solver)
    assert (coverage(posterior.calibrate(validation), *test) - 0.9).abs().max() < 0.05


@pytest.mark.parametrize("solver", [None, Sketch()], ids=repr)
@pytest.mark.parametrize("jitter", [0, 1e-3])
def test_held_out_rows_that_repeat_training_rows_do_no_harm(solver, jitter):
    torch.manual_seed(0)
    train, (x, y), test = draw(300, noise=0.7), draw(150, noise=0.7), draw(1000, noise=0.7)
    model = trained(*train, 32, 100, 1e-2)
    posterior = fastlin.fit(model, train, "regression", solver=solver)
    clean = posterior.calibrate((x, y)).noise_std
    x[:25], y[:25] = train[0][:25] + jitter * torch.randn(25, 6), train[1][:25]
    p = posterior.calibrate((x, y)).predict(test[0])
    assert metrics.rmse(p.mean, test[1]) < 1.05 * metrics.rmse(p.output, test[1])
    assert posterior.noise_std == pytest.approx(clean, rel=0.2)


def test_the_training_data_may_only_widen_the_intervals():
    model, train, (x, y) = memorised()
    posterior = fastlin.fit(model, train, "regression")
    before, after = posterior.predict(x), posterior.calibrate(train).predict(x)
    assert (after.predictive_variance >= 0.999 * before.predictive_variance).all()
    assert metrics.rmse(after.mean, y) < 1.01 * metrics.rmse(before.mean, y)
    assert choices(posterior)["held_out"] == [False]


def test_a_sampler_s_mean_is_not_left_worse_than_the_network_s(tmp_path):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(6, 64), nn.Tanh(), nn.Linear(64, 1)), torch.randn(1050, 6)
    y = model(x).detach() + 0.5 * torch.randn(1050, 1)
    posterior = fastlin.fit(
        model, (x[:50], y[:50]), "regression", solver=SGD(epochs=3000), batch_size=50
    )
    assert metrics.rmse(posterior.predict(x[550:]).mean, y[550:]) > 0.65
    posterior.calibrate((x[50:550], y[50:550])).save(tmp_path / "p")
    p = fastlin.load(tmp_path / "p", model).predict(x[550:])
    assert metrics.rmse(p.mean, y[550:]) < 0.53
    assert torch.allclose(p.samples.mean(0), p.mean, atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_calibration_near_the_data_does_not_narrow_the_intervals_far_away(seed):
    torch.manual_seed(seed)
    x = 4 * torch.rand(400, 1) - 2
    y = x**3 / 4 + 0.2 * torch.randn_like(x)
    posterior = fastlin.fit(trained(x[:200], y[:200], 24), (x[:200], y[:200]), "regression")
    far = torch.tensor([[-6.0], [6.0]])
    before = posterior.predict(far).variance
    assert (posterior.calibrate((x[200:], y[200:])).predict(far).variance > before / 2).all()


def test_results_read_under_autocast_keep_their_dtype():
    model, train, (x, _) = memorised()
    names = {
        "regression": ["predictive_variance"],
        "multilabel": ["probs", "softmax_variance", "mutual_information"],
    }
    for (task, more), solver in zip(
        [*names.items()] * 2, [None, None, Projection(), Sketch()], strict=True
    ):
        posterior = fastlin.fit(model, train, task, params="all", solver=solver)
        plain = posterior.predict(x[:20])
        with torch.autocast("cpu", torch.bfloat16):
            inside = posterior.predict(x[:20])
            read = {
                name: getattr(inside, name)
                for name in ["samples", "mean", "variance", "covariance", *more]
            }
        for name, value in read.items():
            assert value.dtype == torch.float32 and value.equal(getattr(plain, name))


def test_an_offset_in_the_labels_changes_nothing():
    model, (x, y), _ = memorised()
    plain, moved = fastlin.fit(model, (x, y), "regression"), copy.deepcopy(model)
    moved[4].bias.data += 300
    posterior = fastlin.fit(moved, (x, y + 300), "regression")
    assert (posterior.prior_std, posterior.noise_std) == pytest.approx(
        (plain.prior_std, plain.noise_std), 0.05
    )


@pytest.mark.parametrize("params", [None, "last_layer"])
@pytest.mark.parametrize("other", ["unlabelled", "constant"])
def test_an_output_that_tells_nothing_leaves_the_others_alone(other, params):
    model, (x, y), _, test = unequal(2, 0)
    model[2].weight.data[0] = model[2].bias.data[0] = 0
    y[:, 0] = torch.nan if other == "unlabelled" else 0
    posterior = fastlin.fit(model, (x, y), "regression", params=params)
    assert coverage(posterior, *test)[1] == pytest.approx(0.9, abs=0.04)
    assert posterior.predict(10 * x).variance[:, 1].mean() > 1e-3


@pytest.mark.parametrize("params", [None, "last_layer"])
@pytest.mark.parametrize("units", [9, -9])
def test_units_a_billion_apart(params, units):
    model, train, _, test = unequal(2, units)
    assert (
        coverage(fastlin.fit(model, train, "regression", params=params), *test) - 0.9
    ).abs().max() < 0.06


def test_outputs_that_share_their_noise_and_are_learnt_together():
    torch.manual_seed(0)
    x = torch.randn(800, 10)
    y = (x @ torch.randn(10, 6) / 3).sin() + 0.5 * torch.randn(800, 1) + 0.15 * torch.randn(800, 6)
    posterior = fastlin.fit(trained(x[:200], y[:200], 32, 700), (x[:200], y[:200]), "regression")
    assert coverage(posterior, x[200:], y[200:]).min() > 0.83


def test_a_whole_network_that_fails_gives_way_to_the_last_layer():
    torch.manual_seed(0)
    model = Net(
        lambda m, x: m.head(m.body(x).sigmoid().mul_(2)), body=nn.Linear(6, 4), head=nn.Linear(4, 1)
    )
    with pytest.warns(RuntimeWarning) as caught:
        assert "of 5 parameters" in repr(fastlin.fit(model, draw(50), "regression"))
    assert any("only the last layer is used" in str(w.message) for w in caught)
    model.body.requires_grad_(False)
    assert "of 5 parameters" in repr(fastlin.fit(model, draw(50), "regression"))


def test_a_default_projection_takes_an_iterator():
    model, (x, y), _ = memorised()
    batches = zip(x.split(50), y.split(50), strict=True)
    assert "of 49 parameters" in repr(
        fastlin.fit(model, batches, "regression", solver=Projection())
    )


def test_calibrating_on_outputs_of_another_length():
    torch.manual_seed(0)
    model = Net(lambda m, x: m.head(x)[..., 0], head=nn.Linear(2, 1), unused=nn.Linear(1, 1))

    def data(length):
        x = torch.randn(300, length, 2)
        return x, model(x).detach() + torch.logspace(-2, 0, length) * torch.randn(300, length)

    posterior = fastlin.fit(model, data(3), "regression", params="all").calibrate(data(4))
    assert (coverage(posterior, *data(4)) - 0.9).abs().max() < 0.07
    assert 0.3 < posterior.noise_std < 1
