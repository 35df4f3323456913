import json

import pytest
import torch

from bench.report import studies
from bench.report.cells import ratio
from bench.studies import compat
from bench.workloads.linearsampling import Original, Settings
from tests.compat.test_recorded import load
from tests.helpers.support import assert_close


@pytest.mark.parametrize(
    "name",
    [
        "dnn_regression_minibatch",
        "dnn_regression_fullbatch",
        "ll_regression_fullbatch",
        "ll_logits_cnn_single",
    ],
)
def test_the_rival_gives_linearsamplings_recorded_numbers(name):
    meta, run, network = load(name)
    torch.manual_seed(meta["seed"])
    rival = Original(network.eval(), meta["posterior"]["glm_type"], Settings(**meta["train"]))
    rival.train(run["x_train"], run["y_train"] if "regression" in name else None)
    tolerance = 1e-8 if run["theta"].dtype == torch.float64 else 1e-3
    assert rival.error(run["theta"]) < tolerance
    assert_close(rival.test(run["x_test"], meta["test_bs"]), run["samples"].double(), tolerance)


def test_the_study_fills_its_tables(tmp_path, in_process):
    path = tmp_path / "compat.json"
    compat.main(["cubic", "lenet-last", "--small", "--output", str(path)])
    results = json.loads(path.read_text())
    assert list(results) == ["cubic", "lenet-last"]
    tables = [part for part in studies.compat(results).split("\n\n") if part.startswith("|")]
    for call, table in zip(("train", "test", "eval"), tables, strict=True):
        for record, row in zip(results.values(), table.splitlines()[2:], strict=True):
            assert f"| {ratio(record[call]['usual'] / record[call]['compat'])} |" in row


def test_a_rival_that_takes_other_steps_stops_the_study(tmp_path, in_process, monkeypatch):
    monkeypatch.setattr(Original, "_momentum_in", lambda self, epoch: 0.0)
    with pytest.raises(SystemExit, match="is off by"):
        compat.main(["energy", "--small", "--output", str(tmp_path / "compat.json")])
