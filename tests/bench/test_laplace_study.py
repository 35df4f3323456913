"""The study of the Laplace posterior runs on tiny models, where fastlin's is the exact one."""

import json

import pytest

from bench import studies
from bench.report.studies import laplace


def test_both_sides_are_compared_with_a_reference_that_fastlin_matches(tmp_path, in_process):
    output = tmp_path / "a.json"
    assert studies.main(["laplace", str(tmp_path), "--small", "--output", str(output)]) == 0
    results = json.loads(output.read_text())
    for found in results["sets"].values():
        exact, ours, theirs = found["methods"].values()
        assert ours["prior_std"] == pytest.approx(exact["prior_std"], rel=0.01)
        assert ours["nll"] == pytest.approx(exact["nll"], rel=0.1)
        assert max(ours[kind]["error"] for kind in ("variances", "gaps")) < 1e-3
        assert theirs["gaps"]["error"] > 1e-2
    assert len(laplace(results).splitlines()) == 2 + 4 * 4
