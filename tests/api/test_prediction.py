"""Each summary of a prediction against its formula, its gradients, and the progress bar."""

import math

import pytest
import torch
from torch import nn

import fastlin
from fastlin import FastlinError
from fastlin._likelihood import Link
from fastlin._runtime import log
from tests.helpers.oracle import ANY_PROGRESS
from tests.helpers.support import assert_close, dense_jacobian, offsets_of
from tests.helpers.zoo import Net, build, floats

pytestmark = ANY_PROGRESS


def fitted(shape, task="classification", labels=None, samples=6):
    """A model with three channels at 3 x 3 positions, which `shape` arranges, and its inputs."""
    torch.manual_seed(0)
    parts = {"a": nn.Linear(4, 8), "head": nn.Linear(8, 3)}
    model = Net(lambda m, x: shape(m.head(m.a(x).tanh())), **parts).double()
    data = floats(3, 3, 4)(2), labels
    settings = {"samples": samples, "prior_std": 1.0, "solver": fastlin.SGD()}
    posterior = fastlin.fit(model, data, task, params="all", **settings)
    return posterior, floats(3, 3, 4)(5)


def entropy(probs, axis):
    return -(probs * probs.log()).sum(axis)


def test_samples_and_their_moments():
    posterior, x = fitted(lambda h: h, "regression", floats(3, 3, 3)(2))
    p = posterior.predict(x)
    output, J = dense_jacobian(posterior._predictor.bound.model, x)
    samples = output + (offsets_of(posterior) @ J.T).view(6, *output.shape)
    assert_close(p.output, output, 1e-12)
    assert_close(p.samples, samples, 1e-12)
    assert_close(p.mean, samples.sum(0) / 6, 1e-12)
    assert_close(p.variance, (samples - samples.mean(0)).square().sum(0) / 5, 1e-12)
    assert not p.samples.requires_grad
    assert repr(p) == "Prediction(6 samples of shape (5, 3, 3, 3))"
    assert repr(posterior) == "Posterior(regression, 6 samples of 67 parameters)"
    for name in ("probs", "softmax_variance", "mutual_information"):
        with pytest.raises(FastlinError, match="regression has no class"):
            getattr(p, name)


@pytest.mark.parametrize(
    "shape, axis, labels",
    [
        (lambda h: h[:, 0, 0], 1, None),
        (lambda h: h.flatten(0, 2), 1, None),
        (lambda h: h, 3, None),
        (lambda h: h[:, 0, :2].mT, 1, None),
        (lambda h: h[:, 0, :, :2], 2, torch.zeros(2, 3)),
    ],
)
def test_softmax_summaries(shape, axis, labels):
    posterior, x = fitted(shape, labels=labels)
    p = posterior.predict(x)
    each = p.samples.softmax(axis + 1)
    assert_close(p.probs, Link(axis).mean_probabilities(p.output, p.variance, None), 1e-12)
    assert_close(p.softmax_variance, each.var(0), 1e-12)
    information = entropy(each.mean(0), axis) - entropy(each, axis + 1).mean(0)
    assert_close(p.mutual_information, information, 1e-10)


@pytest.mark.parametrize(
    "shape, task",
    [
        (lambda h: h[:, 0, 0, 0], "classification"),
        (lambda h: h[:, 0, 0, :1], "classification"),
        (lambda h: h[:, 0, 0], "multilabel"),
        (lambda h: h, "multilabel"),
    ],
)
def test_sigmoid_summaries(shape, task):
    posterior, x = fitted(shape, task)
    p = posterior.predict(x)
    each = torch.stack((p.samples.sigmoid(), (-p.samples).sigmoid()), -1)
    assert_close(p.probs, (p.output / (1 + math.pi * p.variance / 8).sqrt()).sigmoid(), 1e-12)
    assert_close(p.softmax_variance, each[..., 0].var(0), 1e-12)
    assert_close(p.mutual_information, entropy(each.mean(0), -1) - entropy(each, -1).mean(0), 1e-10)


def test_a_class_axis_that_cannot_be_told_is_not_guessed():
    posterior, x = fitted(lambda h: h.permute(0, 3, 1, 2))
    with pytest.raises(FastlinError, match="which axis"):
        _ = posterior.predict(x).probs


@pytest.mark.parametrize("last", [torch.sigmoid, lambda h: h.softmax(1)])
def test_probabilities_are_not_taken_for_logits_in_silence(last):
    posterior, x = fitted(lambda h: last(h[:, 0, 0]))
    p = posterior.predict(x)
    assert p.variance.all()
    with pytest.raises(FastlinError, match="already probabilities"):
        _ = p.probs


def test_one_sample_has_no_spread():
    posterior, x = fitted(lambda h: h[:, 0, 0], samples=1)
    p = posterior.predict(x)
    assert torch.equal(p.mean, p.samples[0])
    for name in ("variance", "probs", "softmax_variance", "mutual_information"):
        with pytest.raises(FastlinError, match="at least 2 samples"):
            getattr(p, name)


def test_small_spreads_survive_large_logits_in_float32():
    torch.manual_seed(0)
    model, x = nn.Linear(40, 2), torch.randn(6, 40)
    model.bias.data = torch.tensor([1000.0, 980.0])
    low, high = (
        fastlin.fit(model, x[:3], "classification", prior_std=1e-4, dtype=dtype).predict(x[3:])
        for dtype in (torch.float32, torch.float64)
    )
    assert_close(low.variance, high.variance, 1e-4)
    assert_close(low.softmax_variance[:, 1], high.softmax_variance[:, 1], 1e-3)


def test_batches_that_cannot_be_joined_and_weights_that_have_changed():
    posterior, x = fitted(lambda h: h)
    with pytest.raises(FastlinError, match=r"Batch 1.*cannot be joined"):
        posterior.predict([(x,), (x[:, None],)])
    posterior._predictor.bound.model.a.bias.data[0] += 1e-9
    with pytest.raises(FastlinError, match="not the ones"):
        posterior.predict(x)


@pytest.mark.parametrize("params", ["all", "last_layer"])
@pytest.mark.parametrize("name", ["mlp", "cnn", "sequence_first", "lstm", "batch_statistics"])
def test_gradients_with_respect_to_the_inputs(name, params):
    model, inputs = build(name)
    posterior = fastlin.fit(
        model, inputs(4), "classification", params=params, prior_std=1.0, samples=3, batch_size=2
    )

    def score(x):
        p = posterior.predict(x)
        return (p.variance + p.mean.sin() + p.probs.square()).sum() + p.mutual_information.sum()

    x, direction = inputs(5).requires_grad_(), inputs(5)
    (gradient,) = torch.autograd.grad(score(2 * x), x)
    with torch.no_grad():
        slope = (score(2 * (x + 1e-7 * direction)) - score(2 * (x - 1e-7 * direction))) / 2e-7
    assert_close((gradient * direction).sum(), slope, 1e-6)


def test_gradients_that_cannot_be_had_are_not_dropped_in_silence():
    posterior, x = fitted(lambda h: h)
    x.requires_grad_()
    with pytest.warns(RuntimeWarning, match="passed whole"):
        posterior.predict([x])
    with pytest.raises(FastlinError, match="first derivatives only"):
        torch.autograd.grad(posterior.predict(x).variance.sum(), x, create_graph=True)
    with torch.no_grad():
        assert not posterior.predict([x]).variance.requires_grad
        assert not posterior.predict(x).variance.requires_grad


@pytest.mark.parametrize("delay, progress", [(0, True), (0, False), (3600, True)])
def test_the_progress_bar(delay, progress, capsys, monkeypatch):
    monkeypatch.setattr(log, "_BAR_DELAY", delay)
    model, inputs = build("mlp")
    x = inputs(70)
    fastlin.fit(model, x, "classification", solver=fastlin.SGD(), progress=progress).predict(x)
    out, err = capsys.readouterr()
    assert not out
    if progress and not delay:
        assert all(
            part in err for part in ("linearising", "sampling", "0/30", "predicting", "0/3 ")
        )
    else:
        assert not err
