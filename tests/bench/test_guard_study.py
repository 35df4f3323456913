"""The study of the guard runs, on made-up data in the real sets' formats."""

import json
from unittest import mock

import numpy as np
import pytest
import torch

from bench import studies
from bench.report import guard as tables
from bench.studies.guard import data
from bench.studies.guard.tasks import TASKS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Digits are dark and garments light. An image's first pixel is its class."""
    folder, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    for name, least, channels in ("mnist", 0, ()), ("fashion_mnist", 128, ()), ("cifar10", 0, (3,)):
        x = least + rng.integers(128, size=(1200, 28, 28, *channels), dtype=np.uint8)
        y = (np.arange(1200) % 10).astype(np.uint8)
        x[:, 0, 0].T[:] = y
        np.savez(
            folder / f"{name}.npz", x_train=x[99:], y_train=y[99:], x_test=x[:99], y_test=y[:99]
        )
    (folder / "uci").mkdir()
    for name, columns in ("protein", 10), ("wine_white", 12):
        rows = rng.uniform(0, 20, size=(300, columns))
        np.savetxt(folder / "uci" / f"{name}.csv.gz", rows, delimiter=",", header="names")
    return folder


def test_it_runs_in_parts_and_resumes(folder, tmp_path, capsys):
    output = tmp_path / "guard.json"

    def run(*options):
        studies.main(["guard", str(folder), "--small", "--output", str(output), *options])
        return json.loads(output.read_text())["sets"]

    run("--tasks", "protein", "cnn-digits", "--params", "last_layer")
    sets = run("--tasks", "protein", "--resume")
    assert capsys.readouterr().out.count("CPU seconds") == 3
    assert list(sets["protein"]["methods"]) == ["last_layer", "all"]
    assert sets["cnn-digits"]["methods"]["last_layer"]["auroc"]["far"]["novelty"] > 0.9
    assert "-" not in tables.tasks({"sets": sets}).splitlines()[2]
    for found in sets["protein"]["methods"]["last_layer"]["auroc"].values():
        assert found["best free"] >= max(found[score] for score in tables.FREE)
    with mock.patch("fastlin.guard", side_effect=AssertionError):
        assert run("--tasks", "protein", "--resume") == sets


@pytest.mark.parametrize("name", ["mlp-digits", "mlp-triples", "protein", "resnet"])
def test_no_input_is_in_two_parts(name, folder):
    found = TASKS[name].read(folder, data.Sizes(30, 20, 10, 5))
    parts = [x for x, _ in found[:3]] + [found.near, found.far]
    assert [len(part) for part in parts] == [30, 20, 10, 5, 5]
    assert len(torch.cat(parts).unique(dim=0)) == 70


def test_near_images_are_of_unseen_classes(folder):
    found = data.grey("mnist", folder, data.Sizes(100, 20, 10, 50))
    x, y = found.train
    assert (255 * x[:, 0, 0, 0]).round().long().equal(y) and y.max() == 5
    assert (255 * found.near[:, 0, 0, 0]).round().min() == 6


def test_the_tables_mark_the_tasks_that_chose_the_method():
    def task(title, chosen_on, auroc):
        methods = {"last_layer": {"auroc": {"far": {"softmax": auroc, "novelty": 0.0}}}}
        return {"setup": {"title": title, "chosen_on": chosen_on}, "methods": methods}

    sets = {"b": task("B", False, 0.5), "a": task("A", True, 0.7)}
    lines = tables.means({"sets": sets}).splitlines()
    assert lines[2] == "| softmax | - | - | 0.600 | - | - | 0.500 |"
    assert tables.tasks({"sets": sets}).splitlines()[2:] == [
        "| A † | - | - | - | - | - | - | 0.000 | - |",
        "| B | - | - | - | - | - | - | 0.000 | - |",
    ]
