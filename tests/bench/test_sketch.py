"""The studies of sketches run, on very little data."""

import json

import numpy as np
import torch
from torch import nn

import fastlin
from bench import report, studies
from bench.studies import descent
from tests.helpers.support import assert_close, dense_descent, dense_jacobian


def study(*arguments):
    assert studies.main([*map(str, arguments), "--small"]) == 0


def test_costs(tmp_path, in_process):
    study("sketch", "gpt2", "resnet", "--output", tmp_path / "costs.json")
    records = json.loads((tmp_path / "costs.json").read_text())
    assert set(records) == {"gpt2", "resnet"} and records["gpt2"]["solver"] == "Sketch"
    assert records["gpt2"]["predicted"] == 128 and records["gpt2"]["file_bytes"] > 320 * 4096 * 4


def test_epochs_sets_the_sketched_job_beside_the_exact_ones(tmp_path, in_process):
    for sides in ["sketched"], ["exact", "expert"]:
        study("epochs", "--sides", *sides, "--output", tmp_path / "a.json")
    results = json.loads((tmp_path / "a.json").read_text())
    assert "2 epochs" in results["sketched"]["plan"] and results["sketched"]["batches"] == 3
    exact = results["exact"]["sides"]
    assert exact["expert"]["agreement"]["fault"] is None and results["exact"]["case"]["count"] == 6
    results["sketched"]["fit_seconds"] = 25  # a smoke test's own times are noise
    exact["fastlin"]["job_seconds"], exact["expert"]["job_seconds"] = 300, 600
    table = report.studies.epochs(results)
    assert "256 | sketched | 25.0 | ~24.0x" in table and "exact | ~300 | ~2.00x" in table


def test_closeness(tmp_path, in_process):
    images = np.random.default_rng(0).integers(256, size=(30, 28, 28), dtype=np.uint8)
    arrays = {"x_train": images[:20], "y_train": np.arange(20) % 10, "x_test": images[20:]}
    np.savez(tmp_path / "fashion_mnist.npz", **arrays)
    study("closeness", tmp_path, "--output", tmp_path / "a.json")
    sketch, *others = json.loads((tmp_path / "a.json").read_text())["methods"]
    assert len(others) == 4 and sketch["factor"] < 1.2 < min(row["factor"] for row in others)


def test_the_descent_study_s_reference_is_the_exact_descent(monkeypatch):
    monkeypatch.setattr(descent, "EPOCHS", (3,))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 40), nn.Tanh(), nn.Linear(40, 2)).double()
    x, y, test = (torch.randn(n, width).double() for n, width in ((40, 3), (40, 2), (20, 3)))
    problem, sgd = descent.Problem(model, x, test, y, prior_std=1.0), fastlin.SGD(0.01, epochs=3)
    ((mean, variance),) = descent.exact_descent(problem, sgd.lr)
    output, J = dense_jacobian(model, test)
    start = torch.eye(J.shape[1] + 1, J.shape[1]).double()
    batches = list(zip(x.split(16), y.split(16), strict=True))
    moved = dense_descent(model, batches, start, sgd, regression=True)[0] @ J.T
    assert_close(mean, output.flatten() + moved[-1], 1e-9)
    assert_close(variance, (moved[:-1] - moved[-1]).square().sum(0), 1e-9)
    rows = list(descent.measure(problem))
    assert len(rows) == 2 and all(0.95 < row["median_ratio"] < 1.05 for row in rows)
