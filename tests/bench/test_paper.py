"""The paper's experiments run, on made-up data in the real sets' formats."""

import copy
import dataclasses
import importlib.util
import json
import math
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from bench.report import experiments
from bench.studies.paper import (
    images,
    networks,
    pictures,
    projection,
    training,
    uci,
    width,
)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    (folder / "uci").mkdir()
    x = rng.normal(size=(200, 3))
    table = np.column_stack((x, np.full(200, 0.998), x[:, 0] + rng.normal(0, 0.2, 200)))
    np.savetxt(folder / "uci" / "naval.csv.gz", table, delimiter=",", header="a,b,c,d,target")
    for name in images.OTHER:
        arrays = {}
        for kind in ("train", "test"):
            arrays[f"x_{kind}"] = rng.integers(256, size=(60, 28, 28), dtype=np.uint8)
            arrays[f"y_{kind}"] = (np.arange(60) % 10).astype(np.uint8)
        np.savez(folder / f"{name}.npz", **arrays)
    return folder


def run(experiment, data, folder, *arguments):
    output = folder / "results.json"
    experiment.main([str(data), "--small", "--output", str(output), *arguments])
    results = json.loads(output.read_text())
    assert results["environment"]["device"] == "cpu"
    return results["sets"]


def test_uci_runs_in_parts_from_cached_networks(data, tmp_path):
    shared = "--sets", "naval", "--cache", str(tmp_path / "cache"), "--methods"
    first = run(uci, data, tmp_path, *shared, *uci.METHODS[:2], "whole:all")["naval"]["methods"]
    with mock.patch.object(training, "train_tanh_mlp", side_effect=AssertionError):
        methods = run(uci, data, tmp_path, *shared, *uci.METHODS[2:])["naval"]["methods"]
    assert first == {name: methods[name] for name in first}
    for name in uci.METHODS:
        for row in methods[name]["splits"]:
            assert 0.1 < row["rmse"] < 0.5 and row["nll"] < 0 and row["coverage_95"] > 0.6


@pytest.mark.parametrize("name", ["ccpp", "protein"])
def test_the_written_out_descent_is_torchs(name):
    torch.manual_seed(0)
    recipe = dataclasses.replace(uci.SETUPS[name].recipe, epochs=5, batch=16, weight_decay=0.01)
    ours, x, y = networks.regressor((3, 8, 5, 1)).double(), *torch.randn(40, 4).double().split(3, 1)
    theirs = copy.deepcopy(ours)
    training.train_tanh_mlp(ours, x, y, recipe)
    training.train(theirs, x, y, recipe, torch.nn.functional.mse_loss)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-12)


def test_splits_are_disjoint_and_constant_columns_stay_zero(data):
    table = uci.read(data, "naval")
    assert not table[:, 3].any()
    targets = [y for _, y in uci.split(table, 0)]
    assert [len(y) for y in targets] == [140, 30, 30]
    assert torch.equal(torch.cat(targets).flatten().sort().values, table[:, -1].sort().values)
    held = images.read(data, "mnist", images.SETUPS["lenet"].shrunk())
    assert len(torch.cat((held.validation.x, held.test.x, held.test.outside)).unique(dim=0)) == 96


@pytest.mark.parametrize("network", images.SETUPS)
def test_images(data, tmp_path, network):
    present = importlib.util.find_spec("laplace")
    methods = [name for name in images.METHODS if name != "laplace" or present]
    if network == "resnet9":
        methods = ["paper:all", "defaults:last_layer", "softmax"]
    arguments = "--network", network, "--sets", "fashion_mnist", "--methods", *methods
    rows = run(images, data, tmp_path, *arguments)["fashion_mnist"]["methods"]
    for name in methods:
        assert 0 < rows[name]["varroc_id"] < 1 and -5 < rows[name]["lppd"] < 0
        assert name == "softmax" or 0 <= rows[name]["logit_ood"] <= 1
        assert name == "ensemble" or rows[name]["accuracy"] == rows["softmax"]["accuracy"]


def test_the_drop_in_runs_with_and_without_a_width(data, tmp_path, monkeypatch):
    monkeypatch.setitem(width.WIDTHS, "lenet", 2048)
    sets = run(width, data, tmp_path, "--sets", "lenet")
    (exact,), sketched = (sets["lenet"]["methods"][side]["sets"] for side in width.SIDES)
    levels = [each["median_logit_variance"] for each in sketched]
    assert len(set(levels)) == 5 and min(levels) / 3 < exact["median_logit_variance"] < 3 * max(
        levels
    )
    assert "| LeNet, 12 images | width | - | 2,048 |" in experiments.width({"sets": sets})


@pytest.mark.filterwarnings("ignore:fastlin. the fit barely")  # the search tries poor rates
def test_projection(data, tmp_path):
    arguments = "--batch", "6", "--memory", "1GB"
    searched = run(projection, data, tmp_path, *arguments)["fashion_mnist"]["methods"]["batch 6"]
    tried = {float(lr): r or math.inf for lr, r in searched["sgd_residuals_by_lr"].items()}
    assert min(tried) < searched["lr"] == min(tried, key=tried.get) < max(tried)
    assert searched["reached"] and searched["sgd_residual"] < 1
    again = run(projection, data, tmp_path, *arguments, "--retime")["fashion_mnist"]["methods"]
    assert again["batch 6"] == searched and again["batch 6, 1GB"]["seconds"]["ratio"] > 0


@pytest.mark.parametrize("start", [1e-3, 0.3, 50])
def test_the_search_finds_the_edge_of_stability(start):
    found = projection.best_rate(lambda lr: 1 / lr if lr < 1 else math.inf, start)
    assert 2**-0.26 < found < 1


def test_pictures(tmp_path):
    pictures.main(["--small", "--output", str(tmp_path)])
    for name in ("cubic", "islands", "moons", "diagnostics"):
        assert len(Image.open(tmp_path / f"{name}.png").getcolors()) > 20
