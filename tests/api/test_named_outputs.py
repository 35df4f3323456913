"""Outputs and labels that are mappings, against the dense process."""

import pickle
from collections import namedtuple
from dataclasses import make_dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import fastlin
from fastlin import FastlinError
from tests.helpers.named import Field, Heads, labelled, molecules, noise_of, process, rows
from tests.helpers.support import assert_close, choices

KINDS = {
    "heads": (Heads, rows, {"price": 0.02, "size": 0.3}),
    "field": (Field, molecules, {"energy": 0.02, "forces": 0.3}),
}
PREFIX = {"all": "", "last_layer": "head"}


def job(kind, sizes=(4, 3), **settings):
    torch.manual_seed(0)
    make, inputs, noise = KINDS[kind]
    model = make(**settings).double()
    return model, labelled(model, [*map(inputs, sizes)], noise), [inputs(2), inputs(3)], noise


def fitted(model, data, noise, params="all", **settings):
    scales = {"prior_std": 0.5, "noise_std": noise, "params": params}
    return fastlin.fit(model, data, "regression", **scales | settings)


def unlabelled(inputs):
    return [(x, None) for x in inputs]


def assert_matches(prediction, expected, tolerance=1e-7):
    assert set(prediction) == set(expected)
    for name, (mean, covariance) in expected.items():
        assert_close(prediction[name].mean.flatten(), mean, tolerance)
        assert_close(prediction[name].variance.flatten(), covariance.diagonal(), tolerance)


def assert_near(got, expected):
    """To within the error of 400 samples."""
    for name, (mean, covariance) in expected.items():
        variance = covariance.diagonal()
        assert ((got[name].mean.flatten() - mean).abs() < 0.25 * variance.sqrt()).all()
        assert (got[name].variance.flatten() / variance).log().abs().max() < 0.3


@pytest.mark.parametrize("params", PREFIX)
@pytest.mark.parametrize("kind", KINDS)
def test_one_pass_solvers_give_the_dense_process(kind, params):
    model, data, test, noise = job(kind)
    data[0][1][min(noise)][1] = torch.nan
    del data[1][1][max(noise)]
    expected = process(model, data, test, 0.5, noise, PREFIX[params])
    for solver in None, fastlin.Exact(), fastlin.Sketch():
        prediction = fitted(model, data, noise, params, solver=solver).predict(unlabelled(test))
        assert_matches(prediction, expected, 1e-6)
        for name, (_, covariance) in expected.items():
            own = prediction[name]
            assert own.mean.shape == torch.cat([model(*x)[name] for x in test]).shape
            assert own.samples.shape == (10, *own.mean.shape)
            assert_close(own.covariance, covariance, 1e-6)
            assert noise_of(own) == pytest.approx(noise[name])


def test_the_factored_kernel_and_its_update():
    model, _, test, noise = job("heads", hidden=64)
    model.body = nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 64)).double()
    data = labelled(model, [rows(60), rows(50)], noise)
    posterior = fitted(model, data, noise)
    assert choices(posterior)["paired"] == [True]
    expected = fitted(model, data + data[:1], noise, solver=fastlin.Exact())
    got, wanted = (p.predict(unlabelled(test)) for p in (posterior.update(data[:1]), expected))
    for name in noise:
        assert_close(got[name].mean, wanted[name].mean, 1e-5)
        assert_close(got[name].covariance, wanted[name].covariance, 1e-5)


@pytest.mark.parametrize(
    ("kind", "solver"),
    [
        ("heads", fastlin.SGD(epochs=600, momentum=0.97)),
        *((kind, fastlin.SGD(epochs=600, momentum=0.97, width=2048)) for kind in KINDS),
        *((kind, fastlin.Projection()) for kind in KINDS),
    ],
)
def test_samplers_give_the_dense_process(kind, solver):
    model, data, test, noise = job(kind, (4,))
    noise = {name: max(std, 0.1) for name, std in noise.items()}
    got = fitted(model, data, noise, solver=solver, samples=400).predict(unlabelled(test))
    assert_near(got, process(model, data, test, 0.5, noise))


def test_descent_on_a_field_is_that_of_outputs_joined_by_hand():
    def by_hand(out):
        return torch.cat((out["energy"], out["forces"].flatten()))

    model, data, test, _ = job("field")
    settings = {"solver": fastlin.SGD(epochs=3), "samples": 3}
    got = fitted(model, data, 0.1, **settings).predict(unlabelled(test[:1]))
    plain = fitted(model, [(x, by_hand(y)) for x, y in data], 0.1, output=by_hand, **settings)
    expected = plain.predict(unlabelled(test[:1])).variance
    assert_close(by_hand({name: own.variance for name, own in got.items()}), expected, 1e-9)


def test_heads_keep_the_schedules_of_independent_examples():
    model, data, test, noise = job("heads", (4,) * 12)
    assert choices(fitted(model, data, noise))["schedule"] == ["separated"]
    posterior = fitted(model, data, noise, "last_layer")
    assert choices(posterior)["schedule"] == ["features"]
    assert choices(posterior)["shared_passes"] == [True]
    assert_matches(
        posterior.predict(unlabelled(test)), process(model, data, test, 0.5, noise, "head")
    )


#: From both heads' outputs, a (N, 1) and b (N, 2), and whether those are still plain features.
ENDINGS = {
    "swapped": (lambda a, b: {"price": b, "size": a}, True),
    "activated": (lambda a, b: {"price": a.exp(), "size": 3 * b.tanh()}, True),
    "dead in some batches": (lambda a, b: {"price": a, "size": b.relu()}, None),
    "reversed": (lambda a, b: {"price": a, "size": b.flip(1)}, True),
    "one column": (lambda a, b: {"price": a, "size": b[:, 1]}, True),
    "interleaved": (lambda a, b: {"price": b[:, 0], "size": torch.cat((a, b[:, 1:]), 1)}, False),
    "added": (lambda a, b: {"price": a, "size": a + b}, False),
    "normalised": (lambda a, b: {"price": a, "size": b.softmax(1)}, False),
    "across examples": (lambda a, b: {"price": a - a.mean(), "size": b}, False),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_heads_on_the_same_features(ending, tmp_path):
    heads, _, test, noise = job("heads")
    end, plain = ENDINGS[ending]
    heads.register_forward_hook(lambda _, __, out: end(out["price"][:, None], out["size"]))
    data = labelled(heads, [rows(6), rows(5), rows(7)], noise)
    del data[2][1]["size"]
    for each in noise, dict.fromkeys(noise, 0.1):
        expected = process(heads, data, test, 0.5, each, "head")
        for solver in None, fastlin.Sketch():
            fitted(heads, data[:2], each, "last_layer", solver=solver).save(tmp_path / "file")
            posterior = fastlin.load(tmp_path / "file", heads)
            assert plain in (None, "features" in choices(posterior)["schedule"])
            if solver is None or each is noise:  # a sketch of features takes whole examples only
                prediction = posterior.update(data[2:]).predict(unlabelled(test))
                assert_matches(prediction, expected, 1e-6)
                assert_close(prediction["size"].covariance, expected["size"][1], 1e-6)


@pytest.mark.parametrize("solver", [fastlin.SGD(epochs=600, momentum=0.97), fastlin.Projection()])
@pytest.mark.parametrize("stds", [(0.2, 0.2), (0.1, 0.3)])
def test_samplers_on_the_heads_features(solver, stds):
    model, data, test, noise = job("heads", (4,))
    noise = dict(zip(noise, stds, strict=True))
    posterior = fitted(model, data, noise, "last_layer", solver=solver, samples=400)
    assert_near(posterior.predict(unlabelled(test)), process(model, data, test, 0.5, noise, "head"))


def test_every_form_of_the_data_is_read_alike():
    model, [((x,), y)], test, noise = job("heads", (40,))
    expected = process(model, [((x,), y)], test, 0.5, noise)
    pairs = [(x[at], {name: y[name][at] for name in reversed(y)}) for at in range(40)]
    keyed = [{"x": one, **labels} for one, labels in pairs]
    for data, settings in (
        ((x, y), {}),
        ((x.numpy(), {"size": y["size"].numpy(), "price": y["price"][:, None].tolist()}), {}),
        (DataLoader(pairs, 7), {}),
        (torch.utils.data.Subset(pairs, range(40)), {}),
        ({"x": x, "labels": y}, {}),
        ({"x": x, **y}, {"labels": ["size", "price"]}),
        (DataLoader(keyed, 7), {"labels": ["price", "size"]}),
        (torch.utils.data.Subset(keyed, range(40)), {"labels": ["price", "size"]}),
        ((x, y | {"id": np.arange(40)}), {"labels": ["price", "size"]}),
    ):
        posterior = fitted(model, data, noise, **settings)
        assert_matches(posterior.predict(torch.cat([x for (x,) in test])), expected)


def test_whole_tensors_of_molecules_are_one_batch():
    model, data, test, noise = job("field", (14,))
    assert_matches(
        fitted(model, data[0], noise).predict((test[1], None)),
        process(model, data, test[1:], 0.5, noise),
    )


def test_batches_in_which_every_molecule_is_one_atom():
    model, data, test, noise = job("field")
    data += labelled(model, [molecules(3, 1, 1)], noise)
    test.append(molecules(2, 1, 1))
    expected = process(model, data, test, 0.5, noise)
    assert_matches(fitted(model, data, noise).predict(unlabelled(test)), expected)


class Returning(nn.Module):
    def __init__(self, model, pack):
        super().__init__()
        self.model, self.pack = model, pack

    def forward(self, x):
        return self.pack(**self.model(x))


@pytest.mark.parametrize(
    ("pack", "output"),
    [
        (namedtuple("Out", "h size price"), None),
        (make_dataclass("Out", ["size", "price", "h"], slots=True), None),
        (lambda **out: {"inner": out}, "inner"),
        (lambda size, h, price: (price, size), lambda out: {"price": out[0], "size": out[1]}),
    ],
)
def test_other_return_values(pack, output):
    model, data, test, noise = job("heads")
    posterior = fitted(Returning(model, pack), data, noise, output=output)
    assert_matches(posterior.predict(unlabelled(test)), process(model, data, test, 0.5, noise))


def test_an_output_without_labels_is_predicted_from_the_others():
    model, data, test, noise = job("field")
    data = [(x, {"energy": y["energy"]}) for x, y in data]
    posterior = fitted(model, data, noise, output=["forces", "energy"])
    assert_matches(posterior.predict(unlabelled(test)), process(model, data, test, 0.5, noise))


def test_a_function_may_give_each_name_its_noise():
    model, data, test, noise = job("field")
    posterior = fitted(model, data, lambda out: {n: 0 * out[n] + std for n, std in noise.items()})
    prediction = posterior.predict(unlabelled(test))
    assert_matches(prediction, process(model, data, test, 0.5, noise))
    assert noise_of(prediction["forces"]) == pytest.approx(0.3)


def test_variances_alone_need_no_labels():
    model, data, test, _ = job("heads")
    scales = {"prior_std": 0.5, "noise_std": 0.1, "params": "all", "output": ["price", "size"]}
    posterior = fastlin.fit(model, [x for (x,), _ in data], "multilabel", **scales)
    expected = process(model, data, test, 0.5, {"price": 0.1, "size": 0.1})
    for keep in None, False:
        prediction = posterior.predict(unlabelled(test), keep_samples=keep)
        for name, (_, covariance) in expected.items():
            own = prediction[name]
            assert_close(own.variance.flatten(), covariance.diagonal(), 1e-7)
            assert own.probs.shape == own.mutual_information.shape == own.output.shape


@pytest.mark.parametrize("kind", KINDS)
def test_update_files_summaries_pickles_and_modules(kind, tmp_path):
    model, data, test, noise = job(kind)
    expected = process(model, data, test, 0.5, noise)
    fitted(model, data[:1], noise).save(tmp_path / "file")
    posterior = fastlin.load(tmp_path / "file", model).update(data[1:])
    brief = posterior.predict(unlabelled(test), keep_samples=False)
    assert_matches(brief, expected)
    with pytest.raises(FastlinError, match="only summaries"):
        _ = brief[min(noise)].samples
    copy = pickle.loads(pickle.dumps(posterior.predict(unlabelled(test))))
    for name, result in posterior.module()(*test[0]).items():
        mean, covariance = expected[name]
        assert_close(copy[name].covariance, covariance, 1e-7)
        assert_close(result.mean.flatten(), mean[: result.mean.numel()], 1e-7)
        assert noise_of(result) == pytest.approx(noise[name])
    assert f"{min(noise)} 0.02, {max(noise)} 0.3" in posterior.explain()


def test_names_share_their_weight_samples():
    model, data, test, noise = job("field")
    positions, *rest = test[0]
    posterior, step = fitted(model, data, noise), 1e-6 * torch.randn_like(positions)
    here, there = posterior.predict(unlabelled([test[0]])), (positions + step, *rest)
    change = posterior.predict(unlabelled([there]))["energy"].samples - here["energy"].samples
    assert_close(change.sum(1), -(here["forces"].samples * step).sum((1, 2)), 1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_in_the_inputs(kind):
    model, data, test, noise = job(kind)
    posterior, (x, *rest), name = fitted(model, data, noise), test[1], min(noise)

    def score(x):
        own = posterior.predict(((x, *rest), None))[name]
        return own.mean.sum() + own.variance.sqrt().sum() + own.covariance[0, 1]

    step = 1e-6 * torch.randn_like(x)
    (slopes,) = torch.autograd.grad(score(leaf := x.clone().requires_grad_()), leaf)
    assert_close((slopes * step).sum(), (score(x + step) - score(x - step)) / 2, 1e-4)


def test_mistakes_name_the_keys():
    model, data, _, noise = job("heads")
    (x, y), posterior = data[0], fitted(model, data, noise)
    for call, words in (
        (lambda: fitted(model, [(x, {"cost": y["price"]})], 1.0), "'size', 'h', 'price'.*'cost'"),
        (lambda: fitted(model, [(x, y | {"size": y["size"].T})], 1.0), r"'size'.*\(2, 4\)"),
        (lambda: fitted(model, data, {"price": 1.0}), "'price', but.*'price', 'size'"),
        (lambda: fitted(model, data, noise | {"size": -1}), r"noise_std\['size'\]"),
        (lambda: fitted(model, data, torch.ones(3)), "mapping of numbers"),
        (lambda: fitted(model, [(x, y["price"])], noise, output="price"), "no names"),
        (lambda: fitted(model, data, 1.0, output="price"), "`output` picks a tensor"),
        (lambda: fitted(model, data, 1.0, labels=["price", "sise"]), "'sise', which no batch"),
        (lambda: fitted(model, [(x, {0: y["price"]})], 1.0), "must be strings"),
        (lambda: posterior.update([(x, {"cost": y["price"]})]), "'cost', but.*'price', 'size'"),
        (lambda: posterior.calibrate([(x, y["price"])]), "are one tensor"),
        (lambda: fitted(model, [(x, y["price"])], 1.0, output="price").update(data), "same form"),
        (lambda: posterior.predict(*x).mean, r"prediction\['price'\].mean"),
        (lambda: posterior.predict(*x).interval(0.9), r"prediction\['price'\].interval"),
        (lambda: posterior.predict(*x)["cost"], "'price', 'size', and not 'cost'"),
        (lambda: posterior.predict(*x)["size"]["size"], "has no names"),
        (lambda: fastlin.fit(model, *x, "classification", output=[*y]), "output='price'"),
        (
            lambda: fastlin.fit(model, data, torch.distributions.Poisson),
            "cannot be fitted together",
        ),
        (lambda: fastlin.guard(model, *x, x[0] + 1, "classification", output=[*y]), "Only `fit`"),
    ):
        with pytest.raises(FastlinError, match=words):
            call()
