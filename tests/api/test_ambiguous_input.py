"""Input that could be read in a way that the user did not mean."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import fastlin
from fastlin._solvers import checkpoint
from tests.helpers.oracle import ANY_PROGRESS
from tests.helpers.zoo import Net

pytestmark = ANY_PROGRESS


def test_a_list_that_may_be_inputs_and_labels():
    x, y = torch.randn(6, 1), torch.randn(6, 1)
    posterior = fastlin.fit(nn.Linear(1, 1), (x, y), "regression")
    with pytest.warns(RuntimeWarning, match="read as two batches"):
        assert len(posterior.predict([x, y]).output) == 12
    assert len(posterior.predict(list(x.split(3))).output) == 6


def test_a_python_list_with_an_entry_for_each_example():
    model = Net(lambda m, x, lengths: m.head(x), head=nn.Linear(2, 2))
    with pytest.raises(fastlin.FastlinError, match="Python list"):
        fastlin.fit(model, ((torch.randn(40, 2), [1] * 40), None), "classification")


def test_a_head_that_the_first_batch_did_not_use():
    def forward(m, x):
        rare = x[:, :1] > 5
        return torch.where(rare, m.rare(x), m.head(x)) if rare.any() else m.head(x)

    model = Net(forward, head=nn.Linear(2, 2), rare=nn.Linear(2, 2))
    posterior = fastlin.fit(model, torch.rand(8, 2), "classification")
    with pytest.warns(RuntimeWarning, match="1 of these outputs"):
        posterior.predict(torch.tensor([[0.0, 1.0], [9.0, 1.0]]))


def test_resuming_after_a_late_label_was_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "INTERVAL", 0)
    model, examples = nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 1)), []
    for x in torch.randn(12, 2):
        examples.append((x, x[:1].clone()))
    save = checkpoint.Checkpoint.save

    def stop_early_in_the_second_epoch(self, state, J):
        save(self, state, J)
        if state.epoch == 1:
            raise KeyboardInterrupt

    def fit():
        loader = DataLoader(examples, batch_size=2)
        settings = {"params": "all", "solver": fastlin.SGD(), "checkpoint": tmp_path / "c"}
        return fastlin.fit(model, loader, "regression", **settings)

    monkeypatch.setattr(checkpoint.Checkpoint, "save", stop_early_in_the_second_epoch)
    with pytest.raises(KeyboardInterrupt):
        fit()
    examples[-1][1].add_(1)
    with pytest.raises(fastlin.FastlinError, match="does not repeat"):
        fit()
