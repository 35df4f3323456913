"""A last layer under a softmax, class by class, against the dense Laplace posterior."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.distributions import Categorical

import fastlin
from fastlin._solvers import auto, softmax
from tests.helpers.support import assert_close, choices


def task(out):
    return Categorical(logits=out)


@pytest.fixture
def by_class(monkeypatch):
    monkeypatch.setattr(auto, "_WHOLE_SOFTMAX", 0)
    monkeypatch.setattr(auto, "_WHOLE_OF_TWO", 0)


@functools.cache
def trained(classes, width=12, count=600):
    """A linear classifier of clusters that overlap, and its training and test inputs."""
    torch.manual_seed(classes)
    y, model = torch.randint(classes, (count + 20,)), nn.Linear(width, classes).double()
    x = (torch.randn(classes, width)[y] * 3 / width**0.5 + torch.randn(len(y), width)).double()
    adam = torch.optim.Adam(model.parameters(), 0.05, weight_decay=3e-3)
    for _ in range(40):
        adam.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        adam.step()
    return model, x[:count], x[count:], y[:count]


@torch.no_grad()
def dense(model, x, test, prior_std, weights=1.0, temperature=1.0):
    """The covariance of the logits at `test`, (N, C, N, C)."""
    p = (model(x) / temperature).softmax(1)
    x, test = (nn.functional.pad(t, (0, 1), value=1) for t in (x, test))
    information = (p.diag_embed() - p[..., None] * p[:, None]) / temperature**2
    outer = x[..., None] * x[:, None] * torch.as_tensor(weights).view(-1, 1, 1)
    G = torch.tensordot(information, outer, ([0], [0])).transpose(1, 2)
    precision = G.flatten(2).flatten(0, 1) + torch.eye(G[0, 0].numel()).double() / prior_std**2
    return torch.einsum("ni,cidj,mj->ncmd", test, precision.inverse().view(G.shape), test)


def ratios(posterior, model, x, test, **given):
    """To the exact variances: of each logit, and of the gap between the likeliest two."""
    prediction = posterior.predict(test)
    wanted = dense(model, x, test, posterior.prior_std, **given).diagonal(0, 0, 2).permute(2, 0, 1)
    top = nn.functional.one_hot(prediction.output.topk(2).indices, len(wanted[0])).double()
    gap = top[:, :1] - top[:, 1:]
    gaps = (gap @ prediction.covariances(1) @ gap.mT) / (gap @ wanted @ gap.mT)
    return prediction.variance / wanted.diagonal(0, 1, 2), gaps.flatten()


@pytest.mark.usefixtures("by_class")
def test_two_classes_are_exact_with_weights_a_temperature_and_missing_labels():
    model, x, test, y = trained(2)
    weights, y = torch.rand(len(x)).double(), y.clone()
    y[::3] = -100
    fit = functools.partial(fastlin.fit, model, (x, y, weights), lambda o: task(o / 2), weights=2)
    posterior, exact = fit(), fit(solver=fastlin.Exact())
    assert choices(posterior)["solver"] == ["by class"] and posterior.prior_std == exact.prior_std
    wanted = dense(model, x, test, posterior.prior_std, weights * (y >= 0), 2).reshape(40, 40)
    prediction = posterior.predict(test)
    assert_close(prediction.covariance, wanted, 1e-8)
    assert_close(prediction.variance.flatten(), wanted.diagonal(), 1e-8)
    assert_close(prediction.probs, exact.predict(test).probs, 2e-3)


@pytest.mark.usefixtures("by_class")
@pytest.mark.parametrize("classes", [3, 10, 40])
def test_more_classes_are_close_and_their_gaps_lean_wide(classes):
    model, x, test, _ = trained(classes)
    posterior, exact = (fastlin.fit(model, x, task, solver=s) for s in (None, fastlin.Exact()))
    assert posterior.prior_std == pytest.approx(exact.prior_std, rel=0.03)
    each, gaps = ratios(posterior, model, x, test)
    assert 0.9 < each.min() and 1 < each.mean() < 1.1
    assert 1 < gaps.min() and gaps.mean() < 1.3
    ours, theirs = posterior.predict(test), exact.predict(test)
    assert (ours.probs - theirs.probs).abs().max() < 0.02
    assert_close(ours.mutual_information, theirs.mutual_information, 0.35)


@pytest.mark.parametrize(("width", "solver"), [(69, "Exact"), (70, "by class")])
def test_the_default_does_not_jump_where_it_changes(width, solver):
    model, x, test, _ = trained(30, width, 100)
    posterior = fastlin.fit(model, x, task)
    assert choices(posterior)["solver"] == [solver]
    each, gaps = ratios(posterior, model, x, test)
    assert 0.995 < each.mean() < 1.05 and 0.97 < gaps.mean() < 1.1


@pytest.mark.usefixtures("by_class")
def test_sampled_rows_and_few_directions_err_wide(monkeypatch):
    model, x, test, _ = trained(10, 12, 4000)
    whole = fastlin.fit(model, x, task)
    monkeypatch.setattr(softmax, "_MOST_WORK", 0)
    sampled = fastlin.fit(model, x, task, memory="2MB")  # whose rows go to a file
    assert choices(sampled)["thinned"] and sampled.prior_std == pytest.approx(whole.prior_std, 0.02)
    blocks = [one._predictor.form.distribution.for_softmax() for one in (sampled, whole)]
    ratio = torch.div(*(one._own_variances(nn.functional.pad(test, (0, 1))) for one in blocks))
    assert 1 < ratio.mean() < 1.1 and 0.75 < ratio.min()
    monkeypatch.setattr(softmax, "_LARGEST", 10 * 13 * 6)
    short = fastlin.fit(model, x, task, prior_std=whole.prior_std)
    assert choices(short)["class_rank"] == [6]
    assert (short.predict(test).variance > whole.predict(test).variance).all()


@pytest.mark.usefixtures("by_class")
def test_every_statistic_has_the_same_covariance(tmp_path):
    model, x, test, y = trained(4)
    test = test[:3]
    posterior = fastlin.fit(model, x[:200], task, samples=2000).update(x[200:])
    refit = fastlin.fit(model, x, task, prior_std=posterior.prior_std)
    prediction = posterior.predict(test)
    assert_close(covariance := prediction.covariance, refit.predict(test).covariance, 1e-8)
    assert_close(prediction.variance.flatten(), covariance.diagonal(), 1e-8)
    assert_close(prediction.samples.flatten(1).T.cov(), covariance, 0.12)
    assert_close(pickle.loads(pickle.dumps(prediction._moments)).joint[0], covariance, 1e-8)
    assert_close(refit.predict(test, keep_samples=False).probs, prediction.probs, 1e-8)
    assert_close(refit.module()(test).variance, prediction.variance, 1e-8)
    for name in "variance", "probs":
        function = lambda t, name=name: getattr(refit.predict(t), name)  # noqa: E731
        assert torch.autograd.gradcheck(function, test[:1].clone().requires_grad_(), fast_mode=True)
    refit.calibrate((x[:100] + 1, y[:100])).save(tmp_path / "a")
    loaded = fastlin.load(tmp_path / "a", copy.deepcopy(model), task=task)
    assert_close(loaded.predict(test).probs, refit.predict(test).probs, 1e-12)


@pytest.mark.usefixtures("by_class")
@pytest.mark.parametrize("classes_first", [False, True])
def test_each_position_counts_as_an_example(classes_first):
    model, x, test, _ = trained(4)
    flat = fastlin.fit(model, x[:, None], task).predict(test[:, None])
    x, test, function = x.view(-1, 10, 12), test.view(-1, 10, 12), task
    if classes_first:
        conv = nn.Conv1d(12, 4, 1).double()
        conv.load_state_dict({"weight": model.weight[..., None], "bias": model.bias})
        model, x, test, function = conv, x.mT, test.mT, lambda out: task(out.mT)
    posterior = fastlin.fit(model, x, function)
    prediction = posterior.predict(test)
    assert choices(posterior)["solver"] == ["by class"]
    variance = prediction.variance.mT if classes_first else prediction.variance
    assert_close(variance.flatten(0, 1), flat.variance[:, 0], 1e-8)
    assert_close(prediction.probs.flatten(0, 1), flat.probs[:, 0], 1e-8)
    assert_close(prediction.mutual_information.flatten(), flat.mutual_information.flatten(), 0.2)


@pytest.mark.usefixtures("by_class")
def test_logits_that_are_not_the_outputs_take_the_whole_matrix():
    model, x, _, _ = trained(4)
    posterior = fastlin.fit(model, x, lambda out: task(3 * out.tanh()))
    assert choices(posterior)["solver"] == ["Exact"]


@pytest.mark.usefixtures("by_class")
def test_groups_that_are_never_confused_keep_their_prior():
    torch.manual_seed(0)
    centres = 2 * torch.randn(5, 30).repeat_interleave(2, 0) + 0.2 * torch.randn(10, 30)
    y, model = torch.randint(10, (1540,)), nn.Linear(30, 10).double()
    x = (centres[y] + torch.randn(len(y), 30)).double()
    adam = torch.optim.Adam(model.parameters(), 0.05, weight_decay=1e-3)
    for _ in range(100):
        adam.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        adam.step()
    x, test = x[:1500], torch.cat((x[1500:], (x[1500:] + x[:40]) / 2))
    posterior, exact = (fastlin.fit(model, x, task, solver=s) for s in (None, fastlin.Exact()))
    assert posterior.prior_std == pytest.approx(exact.prior_std, rel=0.1)
    wanted = dense(model, x, test, posterior.prior_std).diagonal(0, 0, 2).permute(2, 0, 1)
    prediction = posterior.predict(test)
    gap = (torch.eye(10)[0] - torch.eye(10)[2]).double()
    between = (gap @ prediction.covariances(1) @ gap) / (gap @ wanted @ gap)
    each, within = ratios(posterior, model, x, test)
    assert 1 < between.mean() < 1.5 and 1 < each.mean() < 1.5 and 1 < within.mean() < 1.9
    assert (prediction.probs - exact.predict(test).probs).abs().max() < 0.1
