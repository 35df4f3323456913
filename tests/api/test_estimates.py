"""Where an output cannot have its own row, estimates stay close to the dense posterior."""

import pytest
import torch
from torch import nn

import fastlin
from fastlin._forms import form
from fastlin._predict import estimates
from fastlin._tuning import probabilities
from tests.helpers.support import assert_close, choices

SCALES = {"prior_std": 0.15, "noise_std": 0.1}


def mlp(outputs):
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, outputs))
    model[2].weight.data *= 4  # a few classes hold the probability
    return model, torch.randn(18, 4), 1


def pixels(classes):
    layers = nn.Conv2d(3, 6, 3, padding=1), nn.Tanh(), nn.Conv2d(6, classes, 1)
    return nn.Sequential(*layers), torch.randn(8, 3, 3, 4), 1


def tokens(classes):
    layers = nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, classes)
    return nn.Sequential(*layers), torch.randn(8, 5, 4), 2


def fitted(build, size, task="classification", **settings):
    """A posterior of two examples, new inputs, the class axis, and a dense root at those inputs."""
    torch.manual_seed(0)
    model, x, axis = build(size)
    model, x = model.double(), x.double()
    data = (x[:2], model(x[:2]).detach()) if task == "regression" else x[:2]
    settings = {"params": "all", "solver": fastlin.Sketch(2048)} | SCALES | settings
    posterior = fastlin.fit(model, data, task, **settings)
    named = {name: p.detach() for name, p in model.named_parameters()}
    named = named if settings["params"] == "all" else dict(list(named.items())[-2:])
    parts = torch.func.jacfwd(lambda own: torch.func.functional_call(model, own, x))(named)
    shape = model(x).shape
    rows = torch.cat([part.reshape(*shape, -1) for part in parts.values()], -1)
    seen = rows[:2].flatten(0, -2) / posterior.noise_std
    precision = seen.T @ seen + torch.eye(seen.shape[1]) / posterior.prior_std**2
    return posterior, x[2:], axis, rows[2:] @ torch.linalg.cholesky(precision).inverse().T


def information(output, root, axis):
    draws = root @ torch.randn(root.shape[-1], 2000, dtype=root.dtype)
    logs = (output[..., None] + draws).log_softmax(axis)
    return (logs.exp() * (logs - logs.exp().mean(-1, True).log())).sum(axis).mean(-1)


def share_within(found, expected, factor):
    return float(((found / expected).log().abs().exp() < factor).double().mean())


@pytest.fixture
def large(monkeypatch):
    """Small models get the rows and the draws that large ones do."""
    monkeypatch.setattr(form, "_WORK_ON_POSITIONS", 0)
    monkeypatch.setattr(estimates, "_DRAWN", 0)


@pytest.mark.usefixtures("large")
@pytest.mark.parametrize(
    ("build", "classes"),
    [(mlp, 32), (mlp, 33), (mlp, 150), (pixels, 5), (pixels, 32), (pixels, 33), (tokens, 60)],
)
def test_variances_and_mutual_information_of_a_whole_network(build, classes):
    posterior, new, axis, root = fitted(build, classes)
    prediction, variance = posterior.predict(new), root.square().sum(-1)
    assert bool(choices(posterior).get("sampled_variances")) == (variance[0].numel() > 32)
    assert share_within(prediction.variance, variance, 1.5) >= 0.95
    assert 0.97 < (prediction.variance / variance).mean() < 1.2
    expected = information(prediction.output, root, axis)
    assert share_within(prediction.mutual_information, expected, 1.5) >= 0.95
    if build is mlp:
        assert share_within(prediction.mutual_information, expected, 1.25) == 1
    brief = posterior.predict(new, batch_size=4, keep_samples=False)
    assert_close(brief.variance, prediction.variance, 1e-9)
    assert_close(brief.mutual_information, prediction.mutual_information, 1e-7)


@pytest.mark.usefixtures("large")
@pytest.mark.parametrize("outputs", [256, 257])
@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_variances_of_many_outputs_that_have_no_softmax(task, outputs):
    posterior, new, _, root = fitted(lambda n: (*mlp(n)[:1], torch.randn(8, 4), 1), outputs, task)
    prediction = posterior.predict(new)
    assert share_within(prediction.variance, root.square().sum(-1), 1.5) >= 0.95
    assert len(prediction.samples) == 10


@pytest.mark.parametrize(("build", "classes"), [(mlp, 32), (mlp, 33), (mlp, 150), (pixels, 21)])
@pytest.mark.parametrize("params", ["last_layer", "all"])
def test_mutual_information_where_every_variance_is_exact(params, build, classes):
    posterior, new, axis, root = fitted(build, classes, params=params, solver=fastlin.Exact())
    prediction = posterior.predict(new)
    expected = information(prediction.output, root, axis)
    assert share_within(prediction.mutual_information, expected, 1.3) == 1


@pytest.mark.usefixtures("large")
@pytest.mark.parametrize(("build", "classes"), [(mlp, 40), (pixels, 5)])
def test_gradients_in_the_inputs_follow_the_estimates(build, classes):
    posterior, new, _, _ = fitted(build, classes)

    def statistics(x):
        prediction = posterior.predict(x)
        return torch.stack((prediction.variance.sum(), prediction.mutual_information.sum()))

    watched = new[:2].clone().requires_grad_()
    assert_close(statistics(watched).detach(), statistics(new[:2]), 1e-9)
    assert torch.autograd.gradcheck(statistics, watched, fast_mode=True)


@pytest.mark.parametrize("params", ["last_layer", "all"])
def test_calibration_sees_the_variances_that_a_large_image_is_given(params, monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(*pixels(3)[0], nn.Upsample((210, 210), mode="bilinear"))
    x, seen = torch.randn(3, 3, 4, 4), []
    solver = fastlin.Sketch(64) if params == "all" else None
    posterior = fastlin.fit(model, x[:2], "classification", params=params, solver=solver)
    variance = posterior.predict(x[2:]).variance
    monkeypatch.setattr(probabilities, "tuned", lambda *a: seen.append(a[0]) or (1.0, 1.0, 0.0))
    posterior.calibrate((x[2:], model(x[2:]).argmax(1)))
    assert_close(seen[0].variance, variance[0].flatten(1).T, 1e-4)
