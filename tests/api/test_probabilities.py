"""`probs`, against Monte Carlo; and a classifier's calibration, against a temperature alone."""

import pytest
import torch
from scipy.optimize import minimize_scalar
from torch import nn

import fastlin
from fastlin import FastlinError, metrics
from fastlin._likelihood import Link
from fastlin._tuning import probabilities
from fastlin._tuning.held_out import Logits
from tests.helpers.oracle import ANY_PROGRESS
from tests.helpers.support import assert_close, choices
from tests.helpers.zoo import Net


def probs(output, variance, axis=-1):
    return Link(axis).mean_probabilities(output, variance, None)


def gaussians(classes, spread, lead, level, kind="unequal", count=16):
    torch.manual_seed(0)
    output = spread * torch.randn(count, classes).double()
    output[:, 0] += lead * (0.5 + torch.rand(count))
    gaps = output.amax(1, keepdim=True) - output
    shapes = {"equal": 1 + 0 * gaps, "tail": 0.05 + gaps / gaps.mean()}
    return output, level * shapes.get(kind, (0.7 * torch.randn_like(gaps)).exp())


@pytest.mark.parametrize("classes", [2, 5, 300])
@pytest.mark.parametrize("level", [0.1, 10, 1e4])
def test_variance_only_softens_whatever_is_added_to_the_logits(classes, level):
    output, variance = gaussians(classes, 3, 2, level, count=200)
    variance = variance**3 / level**2
    found, own = probs(output, variance), output.softmax(1)
    assert found.argmax(1).equal(output.argmax(1))
    assert (found.amax(1) <= own.amax(1) + 1e-14).all()
    assert_close(probs(output + 50 * torch.randn(200, 1), variance), found, 1e-11)
    assert_close(probs(output.T[None], variance.T[None], -2)[0].T, found, 1e-13)
    assert_close(probs(output, 0 * variance), own, 1e-13)


@pytest.mark.parametrize(
    ("case", "most"),
    [
        ((2, 2, 0, 4), 0.015),
        ((2, 2, 0, 25, "equal"), 0.015),
        ((10, 3, 3, 4, "equal"), 0.03),
        ((10, 3, 3, 4), 0.06),
        ((1000, 1.5, 12, 4, "tail"), 0.03),
        ((1000, 1.5, 12, 0.5), 0.03),
    ],
)
def test_probs_are_near_the_mean_softmax(case, most):
    output, variance = gaussians(*case)
    draws = torch.randn(min(20_000, 400_000 // case[0]), case[0])
    pairs = zip(output, variance.sqrt(), strict=True)
    expected = torch.stack([(mean + std * draws).softmax(1).mean(0) for mean, std in pairs])
    assert (probs(output, variance) - expected).abs().sum(1).mean() / 2 < most


def test_two_logits_agree_with_their_difference():
    output, variance = gaussians(2, 2, 0, 3, count=200)
    one = probs(output[:, 1] - output[:, 0], variance.sum(1), None)
    assert (probs(output, variance)[:, 1] - one).abs().max() < 0.02


def test_probs_do_not_jump_where_the_likeliest_class_changes():
    output, variance = torch.tensor([[1, 1.0001, -1], [1.0001, 1, -1]]), torch.tensor([0.1, 30, 2])
    assert_close(*probs(output, variance.expand(2, 3)), 1e-3)


@pytest.mark.parametrize("mask", [-1e4, torch.finfo().min, -torch.inf])
@pytest.mark.parametrize("left", [1, 3])
def test_masked_classes_get_nothing_and_spoil_no_gradient(mask, left):
    output, variance = (t.float().requires_grad_() for t in gaussians(6, 2, 0, 300))
    link = Link(-1, 0.5)
    found = link.mean_probabilities(output.where(torch.arange(6) < left, mask), variance, None)
    assert not found[:, left:].any()
    expected = link.mean_probabilities(output[:, :left], variance[:, :left], None)
    assert_close(found[:, :left], expected, 1e-6)
    assert all(
        g.isfinite().all() for g in torch.autograd.grad(found[:, 0].sum(), (output, variance))
    )


def classifier(kind, temperature, count=600, seed=0):
    """A network, its task, and data whose true logits are the network's over `temperature`."""
    torch.manual_seed(seed)
    outputs = 1 if kind == "one logit" else 4
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, outputs)).double()
    model[2].weight.data *= 6 * temperature
    x = 2 * torch.randn(count, 3).double()
    logits = model(x).detach() / temperature
    y = (
        logits.softmax(1).multinomial(1)[:, 0]
        if kind == "softmax"
        else logits.sigmoid().bernoulli()
    )
    task = "multilabel" if kind == "multilabel" else "classification"
    return model, fastlin.fit(model, 2 * torch.randn(60, 3), task, params="all"), x, y


@ANY_PROGRESS
def test_log_probabilities_give_nearly_the_probs_of_their_logits():
    model, _, x, _ = classifier("softmax", 1)
    one, other = (
        fastlin.fit(net, x[:10], "classification", prior_std=0.3, noise_std=30.0).predict(x)
        for net in (model, nn.Sequential(model, nn.LogSoftmax(1)))
    )
    assert (one.probs - other.probs).abs().mean() < 0.01


@pytest.mark.parametrize("metric", ["nll", "ece"])
@pytest.mark.parametrize("temperature", [0.3, 1, 4])
@pytest.mark.parametrize("kind", ["softmax", "one logit", "multilabel"])
def test_calibration_is_as_good_as_a_temperature(kind, temperature, metric):
    model, posterior, x, y = classifier(kind, temperature)
    logits = model(x).detach()

    def score(found):
        found = found if kind == "softmax" else found.flatten()
        if metric == "ece":
            return metrics.classification_ece(found, y.flatten())
        return -metrics.lppd(found, y.flatten())

    def alone(t):
        return score((logits / t).softmax(1) if kind == "softmax" else (logits / t).sigmoid())

    best = minimize_scalar(alone, bounds=(temperature / 2, 2 * temperature)).fun
    found = score(posterior.calibrate((x, y), metric).predict(x).probs)
    assert found <= best + (1e-4 if metric == "nll" else 2e-3)  # binning makes the ECE ragged
    assert choices(posterior)["score"] == pytest.approx([found], rel=1e-9)


def test_variance_is_kept_where_it_explains_the_labels():
    _, posterior, x, _ = classifier("softmax", 1, 3000)
    p = posterior.predict(x)
    factor = 10 / p.variance.mean()
    y = (p.output + (factor * p.variance).sqrt() * torch.randn(3000, 4)).softmax(1).multinomial(1)
    assert 5 < posterior.calibrate((x, y)).predict(x).variance.mean() < 20
    assert posterior.temperature == pytest.approx(1, abs=0.25)


@pytest.mark.filterwarnings("ignore:fastlin.*too few")
@pytest.mark.parametrize("metric", ["nll", "ece"])
@pytest.mark.parametrize("count", [1, 4, 12])
@pytest.mark.parametrize("right", [True, False])
def test_a_few_labels_that_are_all_right_or_all_wrong_move_little(right, count, metric):
    model, posterior, x, y = classifier("softmax", 1)
    labels = model(x[:count]).argsort(1)[:, -1 if right else -2]
    p = posterior.calibrate((x[:count], labels), metric).predict(x)
    assert 0.999 / (1 + count / 4) < posterior.temperature < 1.001 * (1 + count / 4)
    assert metrics.lppd(p.probs, y) > -2 and p.variance.min() > 0


def test_a_confident_network_that_is_always_right_is_not_sharpened():
    model, posterior, x, _ = classifier("softmax", 10)
    x = x[model(x).softmax(1).amax(1) > 0.9999]
    p = posterior.calibrate((x, model(x).argmax(1))).predict(x)
    assert posterior.temperature == pytest.approx(1, abs=0.02) and choices(posterior)["floored"]
    assert p.variance.amax(1).mean() == pytest.approx(0.01, rel=0.15)


@pytest.mark.parametrize("kind", ["softmax", "multilabel"])
def test_the_temperature_holds_through_every_interface(kind, tmp_path):
    model, _, x, y = classifier(kind, 0.3)
    task = "multilabel" if kind == "multilabel" else "classification"
    posterior = fastlin.fit(model, x[:40], task, samples=600).calibrate((x, y))
    temperature, p = posterior.temperature, posterior.predict(x[:5])
    assert temperature == pytest.approx(0.3, rel=0.25)
    each = (p.samples / temperature).softmax(2) if kind == "softmax" else None
    each = (p.samples / temperature).sigmoid() if each is None else each
    assert_close(p.probs, each.mean(0), 0.03)
    assert_close(p.softmax_variance, each.var(0), 1e-9)
    entropy = torch.special.entr
    information = entropy(each.mean(0)) - entropy(each).mean(0)
    others = entropy(1 - each.mean(0)) - entropy(1 - each).mean(0)
    information = information.sum(1) if kind == "softmax" else information + others
    assert_close(p.mutual_information, information, 1e-8)
    assert_close(posterior.predict(x[:5], keep_samples=False).mutual_information, information, 1e-8)

    posterior.calibrate((x[:99], y[:99]), "ece").calibrate((x, y)).save(tmp_path / "p")
    module = posterior.module()
    for found in posterior.predict(x[:5]), fastlin.load(tmp_path / "p", model).predict(x[:5]):
        assert_close(found.probs, p.probs, 1e-12)
    assert_close(module(x[:5]).probs, p.probs, 1e-9)
    assert "agree with predict" in module.explain()
    assert torch.autograd.gradcheck(lambda t: posterior.predict(t).probs, x[:1].requires_grad_())
    assert posterior.update(x[:3]).temperature == temperature


def test_labels_of_masked_classes_are_left_out():
    model, _, x, y = classifier("softmax", 0.5)
    masked = Net(lambda m, x: m.body(x).where(torch.arange(4) > 0, -1e9), body=model)
    posterior = fastlin.fit(masked, x[:40], "classification")
    expected = posterior.calibrate((x[y > 0], y[y > 0])).temperature
    with pytest.warns(RuntimeWarning, match="classes that the model masks"):
        assert posterior.calibrate((x, y)).temperature == pytest.approx(expected, rel=0.02)
    with pytest.raises(FastlinError, match="classes that the model masks"):
        posterior.calibrate((x, 0 * y))


@pytest.mark.parametrize("classes", [1, 2, 5, 40])
@pytest.mark.parametrize("shared", [False, True])
def test_calibration_scores_the_probabilities_that_a_prediction_gives(classes, shared, monkeypatch):
    monkeypatch.setattr(probabilities, "_AT_ONCE", 64)
    torch.manual_seed(0)
    logits, variance = 4 * torch.randn(90, classes).double(), torch.rand(90, classes).double()
    variance = variance[:, :1].expand_as(logits) if shared else variance
    labels, weights = torch.randint(max(2, classes), (90,)), torch.rand(90).double()
    nll = probabilities._nll_of(probabilities._arranged(Logits(logits, variance, labels, weights)))
    for temperature, factor in (1, 0), (0.5, 0), (3, 0.1), (0.7, 50):
        link = Link(None if classes == 1 else -1, temperature)
        probs = link.mean_probabilities(logits, factor * variance, None)
        probs = torch.cat((1 - probs, probs), 1) if classes == 1 else probs
        expected = -probs[range(90), labels].log() @ weights / weights.sum()
        assert nll(temperature, factor) == pytest.approx(float(expected), rel=1e-8)
