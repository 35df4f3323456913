"""The study of updates runs, on very little data."""

import json

import pytest

from bench.studies import updating


def test_it_compares_updates_with_a_refit(tmp_path, in_process):
    assert updating.main(["--small", "--output", str(tmp_path / "a.json")]) == 0
    records = json.loads((tmp_path / "a.json").read_text())
    for name, parameters in ("last layer", 17), ("default", 433):
        record = records[name]
        assert record["parameters"] == parameters and record["choices"]["updates"] == [5]
        assert record["variance_error"] < 1e-3 and record["mean_error_in_std"] < 1e-2


def test_a_smoke_test_cannot_replace_real_results():
    with pytest.raises(SystemExit):
        updating.main(["--small"])
