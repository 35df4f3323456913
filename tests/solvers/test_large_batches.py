"""Fits that take many examples at once give what small batches and dense algebra do."""

import sys
from unittest import mock

import pytest
import torch
from torch import distributions as D
from torch import nn

import fastlin
from fastlin._data import Batches, example_keys
from fastlin._likelihood import FunctionTask
from fastlin._solvers import auto
from fastlin._solvers.softmax_sums import SoftmaxSums
from tests.helpers import laplace
from tests.helpers.allocations import Allocations
from tests.helpers.support import assert_close, choices, forced

SCALES = {"prior_std": 0.5, "noise_std": 0.2}


def job(outputs=2, width=6, rows=150):
    model, x = laplace.network(outputs, width), torch.randn(rows, 2).double()
    return model, x, model(x).detach() + 0.2 * torch.randn(rows, outputs), x[:4] + 1


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@pytest.mark.parametrize("way", ["last layer", "rows", "kernel"])
def test_large_batches_give_the_dense_posterior(way, monkeypatch):
    monkeypatch.setattr(auto, "_TRIVIAL_BASIS", 1 if way == "kernel" else 1 << 20)
    model, x, y, test = job(width=32 if way == "kernel" else 6)
    head = way == "last layer"
    params = "last_layer" if head else "all"
    posterior = fastlin.fit(model, (x, y), "regression", params=params, **SCALES)
    assert choices(posterior)["large_batch"] == [150]
    assert bool(choices(posterior)["paired"]) == (way == "kernel")
    (output, J), (at_test, Z) = (laplace.jacobian(model, each, head) for each in (x, test))
    J, Z = J.flatten(0, 1), Z.flatten(0, 1)
    gain = torch.linalg.solve(J @ J.T + 0.16 * torch.eye(len(J)).double(), J @ Z.T).T
    prediction = posterior.predict(test)
    assert_close(prediction.mean, at_test + (gain @ (y - output).flatten()).view(4, 2), 1e-6)
    assert_close(prediction.covariance, 0.25 * (Z - gain @ J) @ Z.T, 1e-5)


def test_the_default_scales_do_not_depend_on_the_batches():
    model, x, y, test = job()
    large, small = (fastlin.fit(model, (x, y), "regression", batch_size=n) for n in (None, 32))
    assert choices(large)["large_batch"] and not choices(small)["large_batch"]
    assert (large.prior_std, large.noise_std) == (small.prior_std, small.noise_std)
    assert_close(large.predict(test).variance, small.predict(test).variance, 1e-8)


def test_batches_stay_small_where_rows_take_whole_passes_or_steps_depend_on_them():
    model, x, y, _ = job(rows=70)
    with forced("streamed"):
        streamed = fastlin.fit(model, (x, y), "regression", params="all", **SCALES)
    stepped = fastlin.fit(model, (x, y), "regression", solver=fastlin.SGD(epochs=1))
    assert not choices(streamed)["large_batch"] and stepped.report.steps == 3


def test_large_inputs_are_not_copied_all_at_once():
    """The sample that chooses the scales stays in batches, and a hash reads only a few entries."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.AvgPool2d(32), nn.Flatten(), nn.Linear(12, 1))
    x = torch.randn(200, 64, 64, 3).permute(0, 3, 1, 2)
    y, copies = model(x).detach() + 0.1 * torch.randn(200, 1), []

    class Copies(Allocations):
        def __torch_dispatch__(self, *call, **named):
            before, result = self.total, super().__torch_dispatch__(*call, **named)
            copies.append(self.total - before)
            return result

    with Copies():
        fastlin.fit(model, (x, y), "regression")
    assert 0 < max(copies) < x.nbytes
    keys = (example_keys(Batches((own, y), None).whole) for own in (x, x.contiguous()))
    assert (next(keys) == next(keys)).all()


def test_an_error_names_a_small_batch():
    model, x, _, _ = job(1)
    y = torch.ones(150, 1).index_fill_(0, torch.tensor(100), -1)
    with pytest.raises(fastlin.FastlinError, match="A label of batch 3 is -1"):
        fastlin.fit(model, (x, y), laplace.TASKS["poisson"][1])


def test_a_sketch_that_takes_over_counts_each_label_once(monkeypatch):
    model, x, y, test = job(width=32)
    sketched = fastlin.fit(model, (x, y), "regression", solver=fastlin.Sketch())
    monkeypatch.setattr(auto, "_TRIVIAL_BASIS", 1)
    monkeypatch.setattr(auto, "_KERNEL_ALWAYS", 0)
    monkeypatch.setattr(auto, "_has_little_freedom", lambda *_: True)
    later = fastlin.fit(model, (x, y), "regression")
    assert choices(later)["large_batch"] and choices(later)["not_exact"] == ["freedom"]
    assert later.report.steps == sketched.report.steps == 5
    assert_close(later.predict(test).variance, sketched.predict(test).variance, 1e-8)


@pytest.mark.parametrize("name", ["poisson", "gamma", "categorical"])
def test_batches_that_share_a_pass_share_a_call_of_the_function(name):
    outputs, function = laplace.TASKS[name]
    model, x, _, test = job(outputs, rows=30)
    weights = torch.rand(30).double() + 0.5
    data = [(part, None, own) for part, own in zip(x.split(3), weights.split(3), strict=True)]
    with spy(FunctionTask, "weighted") as weighted:
        posterior = fastlin.fit(model, data, function, params="all", prior_std=0.5, weights=2)
    assert weighted.call_count <= 5
    expected = laplace.covariance(model, function, x, test, 0.5, weights=weights)
    assert_close(posterior.predict(test).covariance, expected, 1e-6)


@pytest.mark.parametrize(("rows", "sureness"), [(7, 1), (8, 1), (70, 1), (70, 300)])
def test_a_softmax_s_sums_take_one_row_for_each_example(rows, sureness):
    """From eight examples on, the 32 or more rows outnumber the 28 weights."""
    model, x, _, test = job(4, rows=rows)
    model[-1].bias.data[0] += sureness / 10  # the other classes' chances come to about 1e-13
    function, prior_std = laplace.TASKS["categorical"][1], 0.5 * sureness**2.5
    with spy(SoftmaxSums, "_sum") as summed:
        posterior = fastlin.fit(model, x, function, prior_std=prior_std)
    assert summed.called == (rows > 7)
    expected = laplace.covariance(model, function, x, test, prior_std, last_layer=True)
    assert_close(posterior.predict(test).covariance, expected, 1e-6)


def test_a_softmax_at_many_positions_with_missing_labels():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.Tanh(), nn.Conv1d(4, 3, 1)).double()
    x, labels = torch.randn(9, 2, 7).double(), torch.randint(3, (9, 5))
    labels[::2, 1] = -100

    def variance():
        posterior = fastlin.fit(model, (x, labels), lambda out: D.Categorical(logits=out.mT))
        return posterior.predict(x[:2] + 1).variance

    with spy(SoftmaxSums, "_sum") as summed:
        found = variance()
    with mock.patch.object(SoftmaxSums, "take", return_value=False):
        assert_close(found, variance(), 1e-9)
    assert summed.called


@pytest.mark.parametrize("task", ["regression", lambda out: D.Normal(out, 1.0)])
def test_a_fit_does_not_import_sympy(task, monkeypatch):
    model, x, y, _ = job(rows=20)
    monkeypatch.setitem(sys.modules, "torch.fx.experimental.symbolic_shapes", None)
    assert fastlin.fit(model, (x, y), task).prior_std > 0
