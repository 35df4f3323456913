"""Runs recorded with LinearSampling 1.0.13 give the same numbers here."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fastlin.compat as LinearSampling
from tests.helpers.accelerators import padded_rows
from tests.helpers.support import assert_close

RECORDED = Path(__file__).parent / "recorded"
RUNS = [
    "dnn_cross_entropy",
    "dnn_logits_batch_statistics",
    "dnn_logits_cnn",
    "dnn_regression_fullbatch",
    "dnn_regression_minibatch",
    "ll_logits_cnn_single",
    "ll_regression_fullbatch",
]


def load(name):
    with np.load(RECORDED / f"{name}.npz") as file:
        meta = json.loads(str(file["meta"]))
        arrays = {key: torch.from_numpy(file[key]) for key in file if key != "meta"}
    layers = (getattr(nn, kind)(*args, **kwargs) for kind, args, kwargs in meta["layers"])
    network = nn.Sequential(*layers).to(arrays["x_train"].dtype)
    network.load_state_dict(
        {key.removeprefix("weight/"): t for key, t in arrays.items() if key.startswith("weight/")}
    )
    return meta, arrays, network


def pairs(x, y):
    return list(zip(x, y, strict=True))


@pytest.mark.parametrize("verbose", [False, True])
@pytest.mark.parametrize("dataset", [TensorDataset, pairs])
@pytest.mark.parametrize("name", RUNS)
def test_replay(name, dataset, verbose):
    meta, run, network = load(name)
    tolerance = 1e-8 if run["theta"].dtype == torch.float64 else 1e-3
    test = dataset(run["x_test"], run["y_test"])
    torch.manual_seed(meta["seed"])
    posterior = LinearSampling.Posterior(network, **meta["posterior"])
    train = dataset(run["x_train"], run["y_train"])
    metrics = posterior.train(train, **meta["train"], verbose=verbose)

    assert list(metrics) == list(meta["metrics"])
    assert metrics == pytest.approx(meta["metrics"], rel=tolerance)
    mean, var = posterior.UncertaintyPrediction(test, meta["test_bs"])
    got = {"theta": posterior.theta, "samples": posterior.test(test, meta["test_bs"])}
    for key, value in {**got, "mean": mean, "var": var}.items():
        assert value.dtype == run[key].dtype and not value.requires_grad
        assert_close(value, run[key].double(), tolerance)
    if "tuning" in meta:
        assert posterior.HyperparameterTuning(test, **meta["tuning"]) is None
        assert posterior.scale_cal == pytest.approx(meta["scale_cal"], rel=tolerance)


def test_reads_the_recorded_file():
    meta, run, network = load("dnn_regression_minibatch")
    posterior = LinearSampling.Posterior(network, **meta["posterior"])
    assert posterior.pre_load(RECORDED / "dnn_regression_minibatch.pt") is None
    assert torch.equal(posterior.theta, run["theta"])
    assert_close(posterior.eval(run["x_test"]), run["samples"], 1e-8)


def test_writes_the_recorded_file(tmp_path):
    meta, run, network = load("dnn_regression_minibatch")
    torch.manual_seed(meta["seed"])
    posterior = LinearSampling.Posterior(network, **meta["posterior"])
    train = TensorDataset(run["x_train"], run["y_train"])
    with pytest.warns(RuntimeWarning, match="that epoch's weights"):
        posterior.train(train, **meta["train"], save_weights=str(tmp_path / "w.pt"))

    ours = torch.load(tmp_path / "w.pt", weights_only=True)
    theirs = torch.load(RECORDED / "dnn_regression_minibatch.pt", weights_only=True)
    assert isinstance(ours["info"].pop("network"), str)
    assert list(ours) == list(theirs) and ours["info"] == theirs["info"]
    assert list(ours["training"]) == list(theirs["training"])
    for mine, recorded in zip(ours["training"].values(), theirs["training"].values(), strict=True):
        assert list(mine) == list(recorded)
        weights, expected = mine.pop("weights"), recorded.pop("weights").detach()
        assert weights.stride() == expected.stride()
        assert mine == pytest.approx(recorded, rel=1e-8)
    assert_close(weights, expected, 1e-8)


@pytest.mark.parametrize("name", ["dnn_logits_cnn", "ll_regression_fullbatch"])
def test_replay_with_a_gpu_s_padding(name):
    with padded_rows():
        test_replay(name, TensorDataset, True)
