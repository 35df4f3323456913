"""The benchmark runs on very little data, and its problems and baselines are what they claim."""

import json

import numpy as np
from numpy.testing import assert_allclose
from PIL import Image
from scipy.optimize import approx_fprime

from bench.report import experiments
from bench.studies import stable


def test_smoke(tmp_path):
    output, plot = tmp_path / "stable.json", tmp_path / "fit.png"
    assert stable.main(["--small", "--output", str(output), "--plot", str(plot)]) == 0
    results = json.loads(output.read_text())["designs"]
    assert [len(methods) for methods in results.values()] == [4, 4, 3, 4]
    for record in results["1-d"].values():
        assert 0.3 < record["rmse"] < 3 and 0.5 < record["coverage"] <= 1
    row = f"| 10-d | {results['10-d']['deep']['rmse']:.2f} | - |"
    assert row in experiments.stable({"designs": results})
    with Image.open(plot) as image:
        assert image.size == (900, 540)


def test_the_grids_hold_zero_on_the_low_side():
    problem = stable.two_dimensions(np.random.default_rng(0))
    assert np.bincount((stable.steps(problem.x) / 5).astype(int)).tolist() == [16, 24, 9]
    assert np.bincount((stable.steps(problem.x_test) / 5).astype(int)).tolist() == [25, 40, 16]


def test_the_gaussian_process_has_the_right_gradient():
    x, y, *_ = stable.two_dimensions(np.random.default_rng(0))
    logs = np.array([1.0, -1.0, 0.5, 1.5])
    numerical = approx_fprime(logs, lambda logs: stable.gp_loss(logs, x, y)[0], 1e-6)
    assert_allclose(stable.gp_loss(logs, x, y)[1], numerical, rtol=1e-4)
