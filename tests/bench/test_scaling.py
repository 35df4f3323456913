"""The scaling benchmark runs, on very little data."""

import json
import subprocess
import sys
from pathlib import Path


def test_smoke(tmp_path):
    output = tmp_path / "scaling.json"
    command = [
        sys.executable,
        "-m",
        "bench",
        "study",
        "scaling",
        "--small",
        "--output",
        str(output),
    ]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0 and "RuntimeWarning" not in done.stderr, done.stderr
    results = json.loads(output.read_text())
    assert results["environment"]["device"] == "cpu"
    for name, passes in (("last-layer", 1), ("full-network", 2)):
        fewer, more = results["cases"][name]["sizes"]
        assert (more["examples"], more["steps"]) == (10 * fewer["examples"], 10 * fewer["steps"])
        assert more["passes"] == passes
        assert set(results["cases"][name]["growth"]) == {"seconds", "peak_memory"}
