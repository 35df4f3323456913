"""The study of prediction runs, and its rival computes the same posterior."""

import json

from bench import studies
from bench.workloads import small_regression
from tests.helpers.support import assert_close


def test_it_records_each_kind_of_job(tmp_path):
    output, jobs = tmp_path / "prediction.json", ["narrow", "regression-2000", "classes"]
    options = ["--jobs", *jobs, "--small", "--rounds", "1", "--output", str(output)]
    assert studies.main(["prediction", *options]) == 0
    records = json.loads(output.read_text())
    assert list(records) == jobs
    assert all(r["ratio"] == r["seconds"] / r["rival_seconds"] for r in records.values())


def test_the_rival_agrees():
    problem = small_regression.problem(100, 50)
    *ours, prior_std, noise_std = small_regression.with_fastlin(problem)
    for got, expected in zip(
        ours, small_regression.with_vmap(problem, prior_std, noise_std), strict=True
    ):
        assert_close(got, expected, 2e-3)
