"""A prediction computes what is read, without the model, and its errors come from `predict`."""

import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import fastlin
from fastlin import FastlinError
from fastlin._forms import Spectral
from fastlin._predict.collector import Collector
from tests.helpers import heads
from tests.helpers.heads import VECTORS, assert_as_predicted, fitted
from tests.helpers.oracle import ANY_PROGRESS
from tests.helpers.support import assert_close, dense_jacobian
from tests.helpers.zoo import Net

pytestmark = ANY_PROGRESS
SOLVERS = fastlin.Exact(), fastlin.Sketch(), fastlin.SGD(epochs=2), fastlin.Projection()


@pytest.mark.parametrize("solver", SOLVERS, ids=lambda solver: type(solver).__name__)
@pytest.mark.parametrize("name", ["dropout", "regression", "squeezed", "no bias"])
def test_it_gives_all_that_a_list_of_batches_does(name, solver):
    case, posterior = fitted(name, solver=solver)
    x, y = heads.labelled(case, 32)
    names = ["output", "mean", "variance", "samples", "covariance"]
    names += ["probs", "mutual_information"] if y is None else ["predictive_variance"]
    for _ in range(2):
        first, expected = posterior.predict(x), posterior.predict([(x,)])
        found = posterior.predict(x)
        assert torch.equal(found.variance, first.variance)
        kept = pickle.loads(pickle.dumps(first))
        posterior.calibrate((x, torch.arange(32) % 3 if y is None else 3 * y))
        for member in names:
            for prediction in (found, kept):
                assert_close(getattr(prediction, member), getattr(expected, member), 1e-10)
    assert all(module.training for module in case.model.modules())
    assert all(p.requires_grad for p in case.model.parameters())


def test_each_call_follows_its_own_branch():
    def branching(m, x):
        h = m.body(x.mul_(2)).tanh()
        if x[0, 0] > 0:
            return m.head(h)
        if x[0, 1] > 0:
            return m.head(h).mul_(3)
        return m.head(h * m.head.weight[0]) if x[0, 2] > 0 else m.head(h + m.head(h)[:, :1])

    torch.manual_seed(0)
    model, x = Net(branching, body=nn.Linear(4, 6), head=nn.Linear(6, 3)).double(), VECTORS(9).abs()
    posterior = fastlin.fit(model, x, "classification")
    module, covariance = posterior.module(), posterior._predictor.form.root
    for turned in (0, 0, 1, 2, 3, 0):
        given = torch.cat((-x[:, :turned], x[:, turned:]), 1)
        _, rows = dense_jacobian(model, given, ["head.weight", "head.bias"])
        prediction = posterior.predict(given)
        assert_close(prediction.variance.flatten(), covariance(rows).square().sum(1), 1e-9)
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert_as_predicted(module(given), prediction)
        assert torch.equal(given.abs(), x)


@pytest.mark.parametrize("name", ["dropout", "squeezed", "no bias"])
def test_a_plain_last_layer_is_taped_once_for_batches_of_any_size(name):
    case, posterior = fitted(name)
    x = case.inputs(9)
    expected = posterior.predict(x).variance
    with mock.patch("fastlin._planner.linearizer.record") as record:
        assert_close(posterior.predict(x[:4]).variance, expected[:4], 1e-10)
    assert not record.called


def test_it_keeps_the_checks():
    case, posterior = fitted("only a head", torch.float32)
    x = case.inputs(1)
    for _ in range(2):
        posterior.predict(x)
    for bad, words in (
        (x * torch.nan, "inputs of batch 0 hold NaN"),
        (x * 1e30, "NaN or infinite on batch 0"),
        (x[:, :3], "The model failed"),
        (x[0], r"pass x\[None\]"),
        (x[:0], "empty"),
    ):
        with pytest.raises(FastlinError, match=words):
            posterior.predict(bad)
    assert posterior.predict(x.requires_grad_()).variance.requires_grad


def test_it_warns_of_outputs_without_variance():
    x = torch.randn(9, 4)
    posterior = fastlin.fit(nn.Linear(4, 2, bias=False), x, "classification")
    posterior.predict(x)
    x[3] = 0
    with pytest.warns(RuntimeWarning, match="1 of these outputs"):
        posterior.predict(x)


@pytest.mark.parametrize("solver", SOLVERS[:2], ids=type)
@pytest.mark.parametrize("params", ["last_layer", "all"])
def test_only_what_is_read_is_computed_and_the_model_is_not_needed(solver, params):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(70, 4)
    posterior = fastlin.fit(model, (x, x[:, :2].sin()), "regression", params=params, solver=solver)
    names = "mean", "variance", "samples", "covariance"
    expected = {name: getattr(posterior.predict(x, batch_size=32), name) for name in names}
    methods = "shift", "variance", "deviations", "factor"
    with mock.patch.multiple(Spectral, **dict.fromkeys(methods, mock.Mock(side_effect=KeyError))):
        given = x.clone()
        prediction = posterior.predict(given, batch_size=32)
    with mock.patch.multiple(
        Spectral, **dict.fromkeys(methods[2:], mock.Mock(side_effect=KeyError))
    ):
        assert torch.equal(prediction.interval()[0] < prediction.mean, expected["variance"] > 0)

    posterior.update((x[:5] + 1, x[:5, :2])).predict(x + 1)
    nn.init.zeros_(model[0].weight)
    given.zero_()
    with torch.inference_mode(), torch.autocast("cpu"):
        for name in names:
            getattr(prediction, name).zero_()
            assert torch.equal(getattr(prediction, name), expected[name]), name


def test_samples_too_many_to_hold_are_still_there_to_read(monkeypatch):
    case, posterior = fitted("classes")
    expected = posterior.predict(x := case.inputs(9))
    monkeypatch.setattr("fastlin._predict.collector._MOST_SAMPLES", 1)
    assert torch.equal(posterior.predict(x).samples, expected.samples)


def test_a_pickle_keeps_what_predict_was_asked_to(monkeypatch):
    case, posterior = fitted("classes")
    expected = posterior.predict(x := case.inputs(9))
    monkeypatch.setattr("fastlin._predict.collector._MOST_SAMPLES", 1)
    monkeypatch.setattr("fastlin._predict.collector._JOINT_OUTPUTS", 1)
    brief, whole = (
        pickle.loads(pickle.dumps(posterior.predict(x, batch_size=4, keep_samples=keep)))
        for keep in (None, True)
    )
    assert_close(whole.covariance, expected.covariance, 1e-10)
    for name in ("variance", "probs", "mutual_information"):
        assert_close(getattr(brief, name), getattr(expected, name), 1e-10)
    with pytest.raises(FastlinError, match="only summaries"):
        _ = brief.samples


@pytest.mark.parametrize("limit", ["_MOST_SAMPLES", "_JOINT_BYTES"])
def test_ranks_send_only_what_is_small(monkeypatch, limit):
    case, posterior = fitted("classes")
    expected, finish = posterior.predict(x := case.inputs(9)), Collector.finish
    sent = []
    monkeypatch.setattr(f"fastlin._predict.collector.{limit}", 1)
    monkeypatch.setattr(
        Collector, "finish", lambda c, at: (sent.extend(c._gathered()[0]), finish(c, at))[1]
    )
    posterior.predict(x)
    (part,) = sent
    assert part.factor is None and (part.deviations is None) == (limit == "_MOST_SAMPLES")
    assert_close(part.variance, expected.variance, 1e-10)


@pytest.mark.parametrize(("samples", "kept"), [(2, False), (3, True)])
def test_rows_may_pass_their_limit_if_samples_would_save_little(monkeypatch, samples, kept):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 2)), torch.randn(50, 4)
    posterior = fastlin.fit(model, x, "classification", samples=samples)
    expected = posterior.predict(x)
    monkeypatch.setattr("fastlin._predict.collector._MOST_ROWS", 1000)  # half of these rows
    monkeypatch.setattr("fastlin._predict.collector._JOINT_OUTPUTS", 1)
    with mock.patch.object(Spectral, "deviations", autospec=True) as drawn:
        drawn.side_effect = lambda _, rows: iter([torch.ones(samples, rows.n_rows)])
        found = posterior.predict(x)
    assert drawn.called != kept
    assert_close(found.variance, expected.variance, 1e-6)
