"""The scores, against SciPy, scikit-learn and sums written out."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import log_loss, roc_auc_score
from torch import nn

import fastlin
from fastlin import FastlinError, metrics


@pytest.fixture
def gaussians():
    rng = np.random.default_rng(0)
    mean, variance = rng.normal(size=(400, 3)), rng.uniform(0.1, 4, (400, 3))
    return mean, variance, rng.normal(mean, 1.3 * np.sqrt(variance))


@pytest.fixture
def classes():
    rng = np.random.default_rng(0)
    probs = rng.dirichlet(np.full(4, 0.5), 500)
    return probs, np.where(rng.random(500) < 0.6, probs.argmax(1), rng.integers(4, size=500))


def test_regression_scores(gaussians):
    mean, variance, target = gaussians
    law = stats.norm(mean, np.sqrt(variance))

    def inside(level):
        low, high = law.interval(level)
        return np.mean((low < target) & (target < high))

    levels = np.linspace(0, 1, 11)
    assert metrics.rmse(mean, target) == pytest.approx(np.sqrt(np.mean((mean - target) ** 2)))
    assert metrics.gaussian_nll(*gaussians) == pytest.approx(-law.logpdf(target).mean())
    assert metrics.coverage(*gaussians, 0.9) == pytest.approx(inside(0.9))
    ece = np.mean([(inside(level) - level) ** 2 for level in levels])
    assert metrics.regression_ece(*gaussians) == pytest.approx(ece)


def test_the_true_variance_scores_best(gaussians):
    mean, variance, target = gaussians
    for score in (metrics.gaussian_nll, metrics.regression_ece):
        narrow, true, wide = (
            score(mean, (k * 1.3) ** 2 * variance, target) for k in (0.8, 1, 1.25)
        )
        assert true < min(narrow, wide)


def test_every_form_of_input_gives_the_same_float():
    mean, target = [1.0, 2.0, 4.0], [1.0, 0.0, 3.0]
    forms = (
        mean,
        np.array(mean[::-1])[::-1],
        np.array(mean, dtype=np.int32),
        torch.tensor(mean, requires_grad=True)[:, None],
        torch.tensor(mean, dtype=torch.bfloat16),
    )
    for form in forms:
        found = metrics.rmse(form, target)
        assert type(found) is float and found == pytest.approx(math.sqrt(5 / 3), rel=1e-14)


def test_classification_scores(classes):
    probs, labels = classes
    assert metrics.lppd(probs, labels) == pytest.approx(-log_loss(labels, probs))
    confidence, right = probs.max(1), probs.argmax(1) == labels
    for bins in (1, 7, 15):
        members = [(k / bins < confidence) & (confidence <= (k + 1) / bins) for k in range(bins)]
        ece = sum(abs(right[m].sum() - confidence[m].sum()) for m in members) / len(labels)
        assert metrics.classification_ece(probs, labels, bins=bins) == pytest.approx(ece)


def test_certainty():
    assert metrics.classification_ece([[1.0, 0.0], [1.0, 0.0]], [0, 1]) == 0.5
    assert metrics.lppd([[1.0, 0.0]], [0]) == 0
    assert metrics.lppd([[1.0, 0.0]], [1]) == -math.inf


@pytest.mark.parametrize("shape", [(4,), (4, 1)])
def test_one_probability_is_that_of_class_one(shape):
    one, labels = torch.tensor([0.9, 0.2, 0.6, 0.3]), torch.tensor([1.0, 0, 0, 1])
    for score in (metrics.lppd, metrics.classification_ece):
        expected = score(torch.stack((1 - one, one), 1), labels.long())
        assert score(one.view(shape), labels.view(shape)) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(5))
def test_auroc_with_ties(seed):
    rng = np.random.default_rng(seed)
    positives, negatives = rng.integers(2, 9, 30), rng.integers(6, size=47)
    expected = roc_auc_score([1] * 30 + [0] * 47, np.concatenate((positives, negatives)))
    assert metrics.auroc(positives, negatives) == pytest.approx(expected)
    assert metrics.auroc(negatives, positives) == pytest.approx(1 - expected)


@pytest.mark.parametrize("outputs", [1, 3])
def test_varroc_from_a_posteriors_samples(outputs):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, outputs)).double()
    x, labels = torch.randn(80, 4).double(), torch.randint(max(2, outputs), (80,))
    posterior = fastlin.fit(model, x, "classification", prior_std=1, solver=fastlin.SGD())
    inside, outside = posterior.predict(x), posterior.predict(3 * x[:50])

    def by_hand(prediction):
        logits = torch.cat((prediction.output[None], prediction.samples))
        probs = (nn.functional.pad(logits, (1, 0)) if outputs == 1 else logits).softmax(2).numpy()
        chosen, probs = probs[0].argmax(1), probs[1:]
        return chosen, {
            "variance": probs[:, np.arange(len(chosen)), chosen].var(0),
            "mutual_information": stats.entropy(probs.mean(0), axis=1)
            - stats.entropy(probs, axis=2).mean(0),
            "logit_variance": prediction.samples.numpy().var(0).mean(1),
        }

    (chosen, near), (_, far) = by_hand(inside), by_hand(outside)
    right = chosen == labels.numpy()
    for score in near:
        expected = roc_auc_score(~right, near[score])
        assert metrics.varroc_id(inside, labels, score=score) == pytest.approx(expected)
        both = np.concatenate((far[score], near[score][right]))
        expected = roc_auc_score(np.arange(len(both)) < 50, both)
        assert metrics.varroc_ood(inside, labels, outside, score=score) == pytest.approx(expected)


def test_logit_variance_averages_over_the_classes_and_needs_no_softmax():
    # The wrong prediction has the greatest mean, but not the greatest variance in any one class.
    variance = torch.tensor([[5.0, 0], [1, 1], [0, 3.5], [3, 3]])
    inside = SimpleNamespace(output=torch.tensor([[1.0, 0]] * 4), variance=variance)
    outside = SimpleNamespace(output=torch.eye(2)[:1], variance=torch.tensor([[0.0, 4]]))
    labels = [0, 0, 0, 1]
    assert metrics.varroc_id(inside, labels, score="logit_variance") == 1
    assert metrics.varroc_ood(inside, labels, outside, score="logit_variance") == 2 / 3


@pytest.mark.parametrize("solver", [fastlin.Exact(), fastlin.Sketch()], ids=["Exact", "Sketch"])
def test_logit_variance_is_exact_where_the_posterior_is(solver):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3)).double()
    x, labels = torch.randn(80, 4).double(), torch.randint(3, (80,))
    posterior = fastlin.fit(model, x, "classification", params="all", samples=1, solver=solver)
    prediction = posterior.predict(x)
    wrong = prediction.output.argmax(1) != labels
    expected = roc_auc_score(wrong, prediction.covariance.diagonal().view(80, 3).sum(1))
    assert metrics.varroc_id(prediction, labels, score="logit_variance") == pytest.approx(expected)


ONES, HALVES = torch.ones(3), torch.full((3, 2), 0.5)
SURE = SimpleNamespace(
    output=torch.eye(3), softmax_variance=torch.ones(3, 3), mutual_information=torch.ones(3, 3)
)
POOLED = SimpleNamespace(output=torch.eye(3), variance=ONES)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.rmse(torch.ones(3, 3), ONES), "shapes differ"),
        (lambda: metrics.rmse(torch.ones(3, 2), torch.ones(2, 3)), "shapes differ"),
        (lambda: metrics.gaussian_nll(ONES, 1.0, ONES), "shapes differ"),
        (lambda: metrics.rmse([], []), "empty"),
        (lambda: metrics.rmse(None, ONES), "mean must be a tensor"),
        (lambda: metrics.rmse([[1], [1, 2]], ONES), "mean must be a tensor"),
        (lambda: metrics.rmse(ONES, ONES * math.nan), "target holds NaN"),
        (lambda: metrics.regression_ece(ONES, ONES * math.inf, ONES), "variance holds NaN"),
        (lambda: metrics.gaussian_nll(ONES, 0 * ONES, ONES), "3 variances are zero"),
        (lambda: metrics.coverage(ONES, -ONES, ONES, 0.5), "negative"),
        (lambda: metrics.coverage(ONES, ONES, ONES, 95), "level"),
        (lambda: metrics.lppd(torch.ones(3, 2), [0, 0, 0]), "softmax"),
        (lambda: metrics.lppd(2 * ONES, [0, 0, 0]), "softmax"),
        (lambda: metrics.lppd(torch.ones(3, 2, 2) / 2, [0, 0, 0]), "class axis"),
        (lambda: metrics.lppd(HALVES, [0, 0]), "one class number"),
        (lambda: metrics.lppd(HALVES, HALVES), "one class number"),
        (lambda: metrics.lppd(HALVES, [0, 1, 2]), "0 to 1, not 2"),
        (lambda: metrics.lppd(HALVES, [0, 1, -100]), "not -100"),
        (lambda: metrics.lppd(HALVES, [0, 1, 0.5]), "whole numbers"),
        (lambda: metrics.classification_ece(HALVES, [0, 0, 0], bins=0), "bins"),
        (lambda: metrics.auroc([math.nan], [1]), "NaN"),
        (lambda: metrics.varroc_id(SURE, [0, 1, 2]), "Every prediction is right"),
        (lambda: metrics.varroc_ood(SURE, [1, 2, 0], SURE), "No prediction is right"),
        (lambda: metrics.varroc_id(SURE, [0, 1, 1], score="entropy"), "score must be"),
        (lambda: metrics.varroc_id(SURE, [0, 1, 1], score="mutual_information"), "one label"),
        (lambda: metrics.varroc_id(SURE, [0, 1, 1], score="logit_variance"), "has no `variance`"),
        (lambda: metrics.varroc_id(POOLED, [0, 1, 1], score="logit_variance"), "does not fit"),
        (lambda: metrics.varroc_id(HALVES, [0, 1, 1]), "has no `output`"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(FastlinError, match=message):
        call()


@pytest.mark.parametrize("mark", [np.ma.masked_array, lambda y, gone: np.where(gone, np.nan, y)])
def test_missing_targets_are_left_out(gaussians, mark):
    mean, variance, y = gaussians
    target, kept = mark(y, y > 1), [values[y <= 1] for values in gaussians]
    assert metrics.rmse(mean, target) == metrics.rmse(kept[0], kept[2])
    assert metrics.coverage(mean, variance, target, 0.8) == metrics.coverage(*kept, 0.8)
    for score in metrics.gaussian_nll, metrics.regression_ece:
        assert score(mean, variance, target) == score(*kept)
