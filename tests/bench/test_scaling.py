"""The scaling benchmark runs, on very little data."""

import json

from bench.studies import scaling


def test_smoke(tmp_path, in_process):
    output = tmp_path / "scaling.json"
    assert scaling.main(["--small", "--output", str(output)]) == 0
    results = json.loads(output.read_text())
    assert results["environment"]["device"] == "cpu"
    for name, passes in (("last-layer", 1), ("full-network", 2)):
        fewer, more = results["cases"][name]["sizes"]
        assert (more["examples"], more["steps"]) == (10 * fewer["examples"], 10 * fewer["steps"])
        assert more["passes"] == passes
        assert set(results["cases"][name]["growth"]) == {"seconds", "peak_memory"}
