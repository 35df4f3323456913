"""The studies of sketches run, on very little data."""

import json

import numpy as np

from bench import report, studies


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
