"""The benchmark of the schedules runs, on a tiny model."""

import json

from bench.studies import schedules


def test_each_schedule_runs_alone(tmp_path, in_process):
    output = tmp_path / "schedules.json"
    assert schedules.main(["lenet", "--small", "--output", str(output)]) == 0
    plans = {k: v["choices"] for k, v in json.loads(output.read_text())["cases"]["lenet"].items()}
    assert "rows_params" in plans["rows"] and "factored_params" not in plans["rows"]
    assert "factored_params" in plans["factored"] and "rows_params" not in plans["factored"]
    assert plans["streamed"]["schedule"] == ["streamed"]
