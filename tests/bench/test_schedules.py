"""The benchmark of the schedules runs, on a tiny model."""

import json
import subprocess
import sys
from pathlib import Path


def test_each_schedule_runs_alone(tmp_path):
    output = tmp_path / "schedules.json"
    command = [
        sys.executable,
        "-m",
        "bench",
        "study",
        "schedules",
        "lenet",
        "--small",
        "--output",
        output,
    ]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    plans = {k: v["plan"] for k, v in json.loads(output.read_text())["cases"]["lenet"].items()}
    assert "rows: " in plans["rows"] and "factored: " not in plans["rows"]
    assert "factored: " in plans["factored"] and "rows: " not in plans["factored"]
    assert "streamed, because" in plans["streamed"]
