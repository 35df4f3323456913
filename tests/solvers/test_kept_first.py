"""A short fit keeps its first batch for the last checks, and they find what they would have."""

import warnings
from unittest import mock

import pytest
import torch
from torch import nn

import fastlin
from fastlin._planner import Linearizer
from fastlin._solvers import health, sampling
from tests.helpers.support import dense_jacobian, forced, offsets_of


class Tokens(nn.Module):
    """Its positions' table is shared by all the examples."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(11, 16), nn.Embedding(6, 16)
        self.inner, self.head = nn.Linear(16, 16), nn.Linear(16, 2)

    def forward(self, ids):
        x = self.words(ids) + self.places(torch.arange(6)[None])
        return self.head(self.inner(x).tanh().mean(1))


def job(batches=3, size=4):
    torch.manual_seed(0)
    return Tokens(), [(torch.randint(11, (size, 6)), torch.randn(size, 2)) for _ in range(batches)]


def fitted(model, data, solver, schedules=("rows", "factored"), costly_from=0, task="regression"):
    """The posterior, how many Jacobians it took, and its last probe."""
    with (
        mock.patch.object(sampling, "_COSTLY_FROM", costly_from),
        mock.patch.object(health, "warn_if_doubtful", wraps=health.warn_if_doubtful) as checks,
        mock.patch.object(
            Linearizer, "jacobian", autospec=True, side_effect=Linearizer.jacobian
        ) as built,
        forced(*schedules),
    ):
        posterior = fastlin.fit(
            model, data, task, params="all", solver=solver, prior_std=1.0, noise_std=0.0
        )
    return posterior, built.call_count, checks.call_args.args[1]


@pytest.mark.parametrize("schedules", [("rows",), ("factored",), ("rows", "factored")], ids=str)
@pytest.mark.parametrize("task", ["regression", "classification"])
def test_the_last_probe_takes_no_jacobian(task, schedules):
    model, data = job()
    solver = fastlin.SGD(lr=0.05, epochs=1)
    if task == "classification":
        data, solver = [(x, None) for x, _ in data], fastlin.Projection(epochs=1)
    kept, few, end = fitted(model, data, solver, schedules, task=task)
    plain, many, _ = fitted(model, data, solver, schedules, 1 << 60, task)
    assert few == many - 1 and "keep the first batch" in kept.explain()
    assert torch.equal(offsets_of(kept), offsets_of(plain))
    output, J = dense_jacobian(model, data[0][0])
    residual = offsets_of(kept).double() @ J.T
    if task == "regression":
        residual -= (data[0][1] - output).flatten()
    assert end.variance == pytest.approx(residual.var(0).mean().item(), rel=5e-3)
    assert end.mean_square == pytest.approx(residual.square().mean().item(), rel=5e-3)


def test_it_still_shows_a_fit_that_did_nothing_and_one_that_diverged():
    model, data = job()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        posterior, *_ = fitted(model, data, fastlin.SGD(lr=1e-6, epochs=1), task="classification")
    assert "keep the first batch" in posterior.explain()
    assert any("100% of the prior's variance remains" in str(one.message) for one in caught)
    with pytest.raises(fastlin.FastlinError, match="diverged"):
        fitted(model, data, fastlin.SGD(lr=3.0, epochs=1))


@pytest.mark.parametrize(
    ("sizes", "schedule"),
    [((33, 1), "rows"), ((3, 200), "rows"), ((3, 4), "streamed")],
    ids=["long", "determined", "holds a graph"],
)
def test_other_fits_keep_nothing(sizes, schedule):
    posterior, *_ = fitted(*job(*sizes), fastlin.SGD(lr=0.01, epochs=1), (schedule,))
    assert "keep the first batch" not in posterior.explain()
