"""A progress bar does not cost a full-batch regression its closed form."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fastlin.compat as LinearSampling
from fastlin.compat._train import Training

pytestmark = pytest.mark.filterwarnings("ignore:fastlin. (training has not|the variance has)")


@pytest.mark.parametrize("kind", ["DNN", "LL"])
@pytest.mark.parametrize("epochs", [3, 1500])
def test_only_the_first_and_last_epochs_are_taken_singly(kind, epochs, capsys):
    def train(verbose):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 20), nn.Tanh(), nn.Linear(20, 1))
        posterior = LinearSampling.Posterior(model, kind, "regression")
        data = TensorDataset(torch.randn(12, 2), torch.randn(12, 1))
        return posterior.train(data, 12, S=3, epochs=epochs, lr=0.01, verbose=verbose)

    with mock.patch.object(Training, "_step", autospec=True, side_effect=Training._step) as step:
        shown = train(True)
    assert step.call_count == 2 and f"{epochs}/{epochs}" in capsys.readouterr().err
    assert shown == train(False)
