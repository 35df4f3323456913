"""The study of updates runs, on very little data."""

import json

import pytest

from bench.studies import updating


def test_it_compares_updates_with_a_refit(tmp_path, in_process):
    assert updating.main(["--small", "--output", str(tmp_path / "a.json")]) == 0
    records = json.loads((tmp_path / "a.json").read_text())
    for name in updating.CASES:
        record = records[name]
        assert "2 times since the fit" in record["plan"] or "after 2 updates" in record["plan"]
        assert list(record["variance_ratio"].values()) == pytest.approx([1, 1], abs=1e-3)
        assert record["mean_error"] < 1e-3


def test_a_smoke_test_cannot_replace_real_results():
    with pytest.raises(SystemExit):
        updating.main(["--small"])
