"""Samples and their files are not used when they no longer mean what they did."""

import os
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fastlin.compat as LinearSampling
from fastlin import FastlinError

pytestmark = pytest.mark.filterwarnings("ignore:fastlin. (unlike in|training has not)")


def network(seed=0, width=16):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 1))


X = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(X, X[:, :1])


def trained(**settings):
    posterior = LinearSampling.Posterior(network())
    posterior.train(DATA, **{"bs": 6, "S": 4, "epochs": 3, "lr": 0.01, **settings})
    return posterior


def test_a_diverged_run_leaves_a_file_that_will_not_load(tmp_path):
    with pytest.raises(FastlinError, match="diverged"):
        trained(lr=2.0, save_weights=tmp_path / "w.pt")
    with pytest.raises(FastlinError, match="diverged"):
        LinearSampling.Posterior(network()).pre_load(tmp_path / "w.pt")


def test_ctrl_c_during_a_write_keeps_the_finished_epoch(tmp_path):
    with mock.patch.object(os, "fsync", side_effect=[KeyboardInterrupt, None]):
        with pytest.raises(KeyboardInterrupt):
            trained(save_weights=tmp_path / "w.pt")
    posterior = LinearSampling.Posterior(network())
    with pytest.warns(RuntimeWarning, match="only 1 of 3 epochs"):
        posterior.pre_load(tmp_path / "w.pt")
    assert torch.allclose(posterior.theta, trained(epochs=1).theta)


def test_other_weights_are_refused(tmp_path):
    posterior = trained(save_weights=tmp_path / "w.pt")
    with pytest.raises(FastlinError, match="other weights"):
        LinearSampling.Posterior(network(1)).pre_load(tmp_path / "w.pt")
    posterior.network.load_state_dict(network(1).state_dict())
    with pytest.raises(FastlinError, match="have changed"):
        posterior.eval(X)


def test_a_write_to_theta_through_data_is_followed():
    posterior = trained()
    posterior.theta.data.copy_(posterior.kernel_function.theta_t[:, None])
    assert torch.allclose(posterior.eval(X), posterior.network(X).expand(4, -1, -1), atol=1e-6)


def test_a_refused_call_keeps_the_samples():
    posterior = trained()
    before = posterior.eval(X)
    with pytest.raises(FastlinError):
        posterior.train(TensorDataset(X * torch.nan, X[:, :1]), 6)
    assert torch.equal(posterior.eval(X), before)


def test_a_later_prediction_digests_neither_the_weights_nor_an_unseen_theta(tmp_path):
    trained(save_weights=tmp_path / "w.pt")
    posterior = LinearSampling.Posterior(network())
    posterior.pre_load(tmp_path / "w.pt")
    before = posterior.eval(X)
    with mock.patch("fastlin.compat._samples.digest", side_effect=AssertionError):
        assert torch.equal(posterior.eval(X), before)
    posterior.theta.data[-1, 2] += 1  # the output's bias
    assert torch.allclose((posterior.eval(X) - before)[..., 0].mean(1), torch.eye(4)[2], atol=1e-5)


def step(net):
    net(X).sum().backward()
    torch.optim.SGD(net.parameters(), 0.1).step()


@pytest.mark.parametrize(
    "change",
    [
        step,
        lambda net: net[0].weight.data.mul_(2),
        lambda net: net.load_state_dict(network(1).state_dict(), assign=True),
    ],
)
def test_a_change_between_predictions_is_refused_until_it_is_undone(change):
    posterior = trained()
    before = posterior.eval(X)
    change(posterior.network)
    for _ in range(2):
        with pytest.raises(FastlinError, match="have changed"):
            posterior.eval(X)
    posterior.network.load_state_dict(network().state_dict())
    assert torch.equal(posterior.eval(X), before)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("glm_type", ["DNN", "LL"])
def test_one_entry_of_a_large_weight_is_noticed(glm_type, device):
    posterior = LinearSampling.Posterior(net := network(width=700), glm_type)
    posterior.train(DATA, 6, epochs=1, lr=1e-4)
    net.to(device)
    before = posterior.eval(X)
    for row in 0, 351, 699:
        net[0].weight.data[row, 1] *= -1
        with pytest.raises(FastlinError, match="have changed"):
            posterior.eval(X)
        net[0].weight.data[row, 1] *= -1
        assert torch.equal(posterior.eval(X), before)


def test_new_samples_are_checked_though_the_network_is_known():
    posterior = trained()
    posterior.eval(X)
    posterior.theta = posterior.theta[1:]
    with pytest.raises(FastlinError, match="rows"):
        posterior.eval(X)
