"""The study of padding runs, on tiny models, and its table has every figure."""

import json

import pytest

from bench import studies
from bench.report.studies import padding


def test_each_job_runs_about_as_many_positions_as_batches_made_by_hand(tmp_path, in_process):
    pytest.importorskip("transformers")
    assert studies.main(["padding", "--small", "--output", str(tmp_path / "a.json")]) == 0
    records = json.loads((tmp_path / "a.json").read_text())
    for record in records.values():
        assert 0.5 < record["predict_positions"] < 1.3 and 1 < record["fit_positions"] < 1.3
    assert len(padding(records).splitlines()) == 2 + 3
