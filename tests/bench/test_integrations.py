"""The benchmark runs on very little data, and refuses to time a wrong answer."""

import json
import time

import pytest
import torch

from bench.studies import integrations


def test_smoke(tmp_path):
    output = tmp_path / "integrations.json"
    integrations.main(["--small", "--rounds", "1", "--output", str(output)])
    results = json.loads(output.read_text())
    assert "laplace-torch" in results["environment"]["versions"]
    assert all(results["cases"][case]["fastlin"]["error"] < 1e-4 for case in integrations.CASES)
    assert 0.5 < results["cases"]["posterior"]["variance_over_full"]["mean"] < 2


def test_a_disagreement_stops_it():
    sides = {"library": lambda: torch.ones(2), "fastlin": lambda: torch.tensor([1, 1.01])}
    with pytest.raises(SystemExit, match="fastlin disagrees"):
        integrations._compare(sides, 1, time.perf_counter)
