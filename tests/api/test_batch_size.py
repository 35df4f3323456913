"""`predict` chooses its batches from the model and `memory`, and the choice changes no result."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset, Subset, TensorDataset

import fastlin
from tests.helpers.oracle import ANY_PROGRESS
from tests.helpers.support import assert_close, forced
from tests.helpers.zoo import Net

pytestmark = ANY_PROGRESS


def mlp(width=16):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 3)).double()


def largest_batch(posterior, model, inputs, **settings):
    seen = []
    with model.register_forward_pre_hook(lambda _, args: seen.append(len(args[0]))):
        posterior.predict(inputs, **settings)
    return max(seen)


X = torch.randn(3000, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("params", ["last_layer", "all"])
@pytest.mark.parametrize("solver", [None, fastlin.Sketch(), fastlin.Projection()], ids=type)
@pytest.mark.parametrize("as_dataset", [False, True])
def test_a_small_model_takes_large_batches(solver, params, as_dataset):
    model = mlp()
    posterior = fastlin.fit(model, X[:64], "classification", params=params, solver=solver)
    inputs = Subset(TensorDataset(X), range(700)) if as_dataset else X[:700]
    assert largest_batch(posterior, model, inputs) == 700
    assert largest_batch(posterior, model, inputs, batch_size=50, keep_samples=False) < 700
    found, expected = posterior.predict(inputs), posterior.predict(X[:700], batch_size=32)
    for name in ("mean", "variance", "samples", "mutual_information"):
        assert_close(getattr(found, name), getattr(expected, name), 1e-10)


def test_batches_shrink_with_the_memory_and_the_width_but_not_below_the_fit_s():
    def size(width, memory, batch_size=None):
        model = mlp(width)
        posterior = fastlin.fit(
            model, X[:8], "classification", memory=memory, batch_size=batch_size
        )
        return largest_batch(posterior, model, X)

    assert 3000 == size(16, None) > size(16, "4MB") > size(64, "4MB") > size(1024, "4MB") == 32
    assert size(1024, "4MB", 100) == 100


def test_many_classes_share_their_draws_among_large_batches():
    model = nn.Sequential(mlp(), nn.Linear(3, 1000).double())
    solver = fastlin.Sketch(256)
    posterior = fastlin.fit(model, X[:4], "classification", params="all", solver=solver)
    assert largest_batch(posterior, model, X[:70]) == 70
    found, expected = posterior.predict(X[:70]), posterior.predict(X[:70], batch_size=32)
    for name in ("variance", "mutual_information"):
        assert_close(getattr(found, name), getattr(expected, name), 1e-9)


def test_a_data_set_keeps_the_fit_s_batches_if_its_examples_interact():
    model = Net(lambda m, x: m.inner(x - x.mean(0)), inner=mlp())
    posterior = fastlin.fit(model, X[:64], "classification", batch_size=16)
    assert largest_batch(posterior, model, Subset(TensorDataset(X), range(200))) == 16


@pytest.mark.parametrize("schedule", ["streamed", "autograd", "dense"])
def test_batches_stay_small_where_each_row_costs_a_pass_over_the_batch(schedule):
    model = mlp(4)
    with forced(schedule):
        posterior = fastlin.fit(
            model, X[:8], "classification", params="all", solver=fastlin.Exact()
        )
        assert largest_batch(posterior, model, X[:100]) == 32


def test_batches_shrink_until_an_example_s_rows_share_a_sweep(monkeypatch):
    model = mlp(64)
    posterior = fastlin.fit(model, X[:8], "classification", params="all", solver=fastlin.Sketch())
    expected = posterior.predict(X[:100], batch_size=32).variance
    monkeypatch.setattr("fastlin._predict.batch_size._BATCH_BYTES", 1)
    monkeypatch.setattr("fastlin._jacobian.streamed._CPU_TENSOR", 16 * 3 * 64 * 8)
    assert largest_batch(posterior, model, X[:100]) == 16
    assert_close(posterior.predict(X[:100]).variance, expected, 1e-10)


def test_batches_stay_small_if_the_model_pairs_all_their_examples():
    def forward(m, x):
        return m.inner(x * (x @ x.T).diagonal()[:, None])

    model = Net(forward, inner=mlp())
    assert largest_batch(fastlin.fit(model, X[:64], "classification"), model, X[:500]) == 32


def test_a_stream_that_can_be_read_once_loses_no_example():
    class Stream(IterableDataset):
        examples = iter(X[:100])

        def __iter__(self):
            return self.examples

    posterior = fastlin.fit(mlp(), X[:64], "classification")
    assert_close(posterior.predict(Stream()).variance, posterior.predict(X[:100]).variance, 1e-10)


@pytest.mark.parametrize("as_dataset", [False, True])
def test_a_model_that_refuses_large_batches_gets_the_fit_s(as_dataset):
    model = Net(lambda m, x: m.inner(x + x.new_zeros(40, 4)[: len(x)]), inner=mlp())
    posterior, labels = fastlin.fit(model, X[:64], "classification"), torch.arange(100) % 3
    data = (
        Subset(TensorDataset(X, labels.repeat(30)), range(100)) if as_dataset else (X[:100], labels)
    )
    expected = posterior.predict(data, batch_size=32).variance
    assert torch.equal(posterior.predict(data).variance, expected)
    assert "larger ones failed" in posterior.explain()
    prior_std = copy.copy(posterior).calibrate(data, batch_size=32).prior_std
    assert posterior.calibrate(data).prior_std == prior_std


@pytest.mark.parametrize(("count", "room", "largest"), [(96, 99, 96), (97, 99, 32), (96, 2, 32)])
def test_a_few_batches_go_whole_if_they_fit_which_spares_the_trial(
    count, room, largest, monkeypatch
):
    model = mlp(64)
    posterior = fastlin.fit(model, X[:80], "classification")
    expected = posterior.predict(X[:count], batch_size=8).variance
    monkeypatch.setattr("fastlin._predict.batch_size._BATCH_BYTES", 32 * 1024)
    monkeypatch.setattr("fastlin._predict.batch_size._UNCUT_BYTES", room)
    assert_close(posterior.predict(X[:count]).variance, expected, 1e-10)
    sizes = []
    with model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0]))):
        posterior.predict(X[:count])
    assert sizes == [count] if largest == count else sizes[-4:].count(largest) == 3


def test_features_that_are_kept_in_one_block_stay_each_batch_s_own():
    posterior = fastlin.fit(mlp(), X[:64], "classification")
    batches = list(X[:100].split([10, 30, 5, 40, 15]))  # the later ones outgrow the block
    found, later = posterior.predict(batches), posterior.predict([-x for x in batches])
    assert_close(found.covariance, posterior.predict(X[:100]).covariance, 1e-10)
    assert_close(later.variance, posterior.predict(-X[:100]).variance, 1e-10)
