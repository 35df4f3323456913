"""Each named output's own noise, outliers and intervals, at the default scales."""

import pytest
import torch

import fastlin
from fastlin._solvers import evidence
from tests.helpers.named import Field, Heads, labelled, molecules, noise_of, process, rows
from tests.helpers.support import assert_close, choices

KINDS = {"heads": (Heads, rows, "price", "size"), "field": (Field, molecules, "energy", "forces")}


def problem(kind, sizes=(20, 20), units=1.0, new=(25,) * 6):
    """A model that is the truth, training data, new data, and each name's noise."""
    torch.manual_seed(0)
    make, inputs, quiet, loud = KINDS[kind]
    model, noise = make(units).double(), {quiet: 0.005 * units, loud: 0.1}
    data, test = (labelled(model, [*map(inputs, each)], noise) for each in (sizes, new))
    return model, data, test, noise


def coverage(prediction, data, name, level=0.9):
    low, high = prediction[name].interval(level)
    y = torch.cat([labels[name] for _, labels in data])
    return float(((low < y) & (y < high)).double().mean())


def assert_noises(prediction, noise, factor):
    for name, std in noise.items():
        assert std / factor < noise_of(prediction[name]) < std * factor


@pytest.mark.parametrize("kind", KINDS)
def test_each_name_has_its_own_noise_and_the_dense_variance(kind):
    model, data, test, noise = problem(kind)
    posterior = fastlin.fit(model, data, "regression")
    prediction = posterior.predict(test)
    assert_noises(prediction, noise, 1.4)
    assert all(coverage(prediction, test, name) > 0.83 for name in noise)
    found = {name: noise_of(prediction[name]) for name in noise}
    assert ", ".join(f"{name} {std:.2g}" for name, std in found.items()) in posterior.explain()
    few = [KINDS[kind][1](3)]
    got = posterior.predict([(few[0], None)])
    for name, (_, covariance) in process(model, data, few, posterior.prior_std, found).items():
        assert_close(got[name].covariance, covariance, 1e-5)


@pytest.mark.parametrize("params", [None, "last_layer"])
@pytest.mark.parametrize("kind", KINDS)
def test_units_change_nothing(kind, params):
    found = []
    for units in 1e-4, 1e4:
        model, data, test, _ = problem(kind, units=units, new=(4,))
        quiet, loud = fastlin.fit(model, data, "regression", params=params).predict(test).values()
        found.append(
            (quiet.variance / units**2, loud.variance, noise_of(quiet) / units, noise_of(loud))
        )
    for small, large in zip(*found, strict=True):
        assert torch.as_tensor(small / large).log().abs().max() < 0.3  # scales have two digits


def test_heads_whose_units_are_in_their_weights_have_their_own_priors():
    variances = []
    for units in 1.0, 1e4:
        model, _, test, _ = problem("heads", new=(4,))
        for weight in model.head_price.parameters():
            weight.data *= units
        data = labelled(model, [rows(6)], {"price": 0.005 * units, "size": 0.1})
        posterior = fastlin.fit(model, data, "regression", params="last_layer")
        variances.append(posterior.predict(test)["size"].variance)
    assert 0.3 < (variances[0] / variances[1]).min() < (variances[0] / variances[1]).max() < 3


@pytest.mark.parametrize("kind", KINDS)
def test_a_rare_label_is_sampled_and_judged_beside_the_others(kind, monkeypatch):
    monkeypatch.setattr(evidence, "sample_size", lambda _: 40)
    model, data, test, noise = problem(kind, (12,) * 14)
    for _, labels in data[:-1]:
        del labels[min(noise)]
    prediction = fastlin.fit(model, data, "regression").predict(test)
    assert_noises(prediction, noise, 1.8)
    assert all(coverage(prediction, test, name) > 0.83 for name in noise)


def test_energies_whose_offsets_dwarf_their_noise():
    model, _, _, noise = problem("field", (), new=())
    model.register_forward_hook(
        lambda _, x, out: out | {"energy": out["energy"] - 400 * x[2].bincount()}
    )
    data = labelled(model, [molecules(40, 2, 6) for _ in range(4)], noise)
    assert_noises(fastlin.fit(model, data, "regression").predict(data[:1]), noise, 1.3)
    data[0][1]["energy"][0] += 3  # which is too small, beside the offsets, to be an outlier
    prediction = fastlin.fit(model, data, "regression").predict(data[:1])
    assert noise_of(prediction["forces"]) == pytest.approx(0.1, rel=0.15)


def test_a_trained_network_that_has_learnt_its_noise_still_covers():
    _, data, test, noise = problem("heads", (50,))
    model, ((x,), y) = Heads(hidden=40).double(), data[0]
    optimiser = torch.optim.LBFGS(model.parameters(), max_iter=400, line_search_fn="strong_wolfe")

    def loss():
        optimiser.zero_grad()
        total = sum((model(x)[name] - y[name]).square().sum() for name in y)
        total.backward()
        return total

    optimiser.step(loss)
    assert (model(x)["size"] - y["size"]).std() < 0.05
    prediction = fastlin.fit(model, data, "regression").predict(test)
    assert all(coverage(prediction, test, name) > 0.85 for name in noise)


def test_the_columns_of_one_name_may_differ_too():
    model, data, test, _ = problem("heads", (200,))
    data[0][1]["size"][:, 1] += 2 * torch.randn(200)
    own = fastlin.fit(model, data, "regression").predict(test)["size"]
    found = (own.predictive_variance - own.variance).mean(0).sqrt()
    assert (found / torch.tensor([0.1, 2])).log().abs().max() < 0.25


def test_noise_that_grows_with_the_forces():
    model, data, test, _ = problem("field", (25,) * 6)
    size = torch.cat([model(*x)["forces"] for x, _ in data]).abs().mean().item()
    for x, labels in data:
        forces = model(*x)["forces"].detach()
        labels["forces"] = forces + 0.02 * (1 + 5 * (forces > size)) * torch.randn_like(forces)
    prediction = fastlin.fit(model, data, "regression").predict(test)
    noise = (forces := prediction["forces"]).predictive_variance - forces.variance
    assert noise[forces.output > 2 * size].mean() > 9 * noise[forces.output < 0].mean()
    assert noise_of(prediction["energy"]) == pytest.approx(0.005, rel=0.3)


@pytest.mark.parametrize(
    ("kind", "place"),
    [("heads", "example 3 of batch 1, in 'price'"), ("field", "row 3 of batch 1")],
)
def test_an_outlier_is_judged_by_its_own_name(kind, place):
    model, data, test, noise = problem(kind, (30, 30, 30))
    data[1][1][min(noise)][3] += 0.3  # which would be ordinary for the other name
    with pytest.warns(RuntimeWarning, match=f"one label is an outlier.*{place}"):
        posterior = fastlin.fit(model, data, "regression")
    assert_noises(posterior.predict(test), noise, 1.3)


@pytest.mark.parametrize("kind", KINDS)
def test_calibration_gives_each_name_its_noise_and_width(kind, tmp_path):
    model, data, test, noise = problem(kind, (40,) * 3, new=(40,) * 20)
    quiet = min(noise)
    for x, labels in test:  # errors of one size, for which a Gaussian's interval is far too wide
        signs = torch.randn_like(labels[quiet]).sign()
        labels[quiet] = model(*x)[quiet].detach() + 0.5 * signs
    for _, labels in test[2:8]:
        del labels[quiet]
    posterior = fastlin.fit(model, data, "regression", noise_std=0.02).calibrate(test[:8])
    posterior.save(tmp_path / "file")
    prediction = (loaded := fastlin.load(tmp_path / "file", model)).predict(test[8:])
    assert_noises(prediction, noise | {quiet: 0.5}, 1.2)
    assert all(abs(coverage(prediction, test[8:], name) - 0.9) < 0.07 for name in noise)
    low, high = prediction[quiet].interval(0.9)
    assert (high - low).median() < 1.2
    assert_noises(loaded.update(data[:1]).predict(test[8:9]), noise | {quiet: 0.5}, 1.2)


@pytest.mark.parametrize("params", ["all", "last_layer"])
def test_calibrating_one_name_does_not_lower_anothers_noise(params):
    torch.manual_seed(0)
    model = Heads(100.0).double()
    data = labelled(model, [rows(200)], {"price": 5.0, "size": 0.1})
    quieter, test = (labelled(model, [rows(400)], {"price": 5.0, "size": 0.01}) for _ in range(2))
    posterior = fastlin.fit(model, data, "regression", params=params)
    before = posterior.predict(test)["price"]
    after = posterior.calibrate([(x, {"size": y["size"]}) for x, y in quieter]).predict(test)
    assert noise_of(after["size"]) < 0.03
    assert noise_of(after["price"]) == pytest.approx(noise_of(before), rel=1e-3)
    assert coverage(after, test, "price") > 0.8


def test_whole_labels_keep_their_digits_beside_half_precision():
    torch.manual_seed(0)
    model = Heads(1e5).double()
    ((x, y),) = labelled(model, [rows(50)], {"price": 5.0, "size": 0.1})
    price, size = y["price"].long(), y["size"].bfloat16()
    means = [
        fastlin.fit(model, [(x, own)], "regression", prior_std=1, noise_std=1).predict(*x)["price"]
        for own in ({"price": price, "size": size}, {"price": price, "size": size.double()})
    ]
    assert (means[0].mean - means[1].mean).abs().max() < 1e-3


def test_a_name_without_labels_has_no_known_noise():
    model, data, test, _ = problem("field")
    data = [(x, {"forces": labels["forces"]}) for x, labels in data]
    with pytest.warns(RuntimeWarning, match="no labels for 'energy'"):
        posterior = fastlin.fit(model, data, "regression", output=["energy", "forces"])
    prediction = posterior.predict(test)
    assert noise_of(prediction["forces"]) == pytest.approx(0.1, rel=0.2)
    assert (prediction["energy"].variance > 0).all()


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g * torch.nan


def test_names_keep_their_own_noise_where_only_the_last_layer_serves():
    model, data, test, noise = problem("heads", (100,))
    model.body.register_forward_hook(lambda _, __, h: _NoGradient.apply(h))
    with pytest.warns(RuntimeWarning):
        posterior = fastlin.fit(model, data, "regression")
    assert choices(posterior)["noise_by_name"] == [True]
    assert_noises(posterior.predict(test), noise, 1.4)


@pytest.mark.parametrize("kind", KINDS)
def test_weights_apply_to_every_name(kind):
    model, data, test, noise = problem(kind, (4, 3), new=(2,))
    del data[1][1][min(noise)]
    weighted = [(x, y, torch.full((size,), 4.0)) for (x, y), size in zip(data, (4, 3), strict=True)]
    scales = {"prior_std": 0.5, "noise_std": noise, "params": "all"}
    posterior = fastlin.fit(model, weighted, "regression", weights=2, **scales)
    got = posterior.predict([(x, None) for x, _ in test])
    halved = {name: std / 2 for name, std in noise.items()}
    for name, (mean, covariance) in process(model, data, [test[0][0]], 0.5, halved).items():
        assert_close(got[name].mean.flatten(), mean, 1e-6)
        assert_close(got[name].covariance, covariance, 1e-6)
