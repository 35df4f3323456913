"""The study of serving runs, and its two sides agree."""

import json

from bench import studies


def test_it_records_both_sides(tmp_path):
    output = tmp_path / "serving.json"
    options = ["--cases", "tiny-mlp", "--rounds", "2", "--output", str(output)]
    assert studies.main(["serving", *options]) == 0
    record = json.loads(output.read_text())["tiny-mlp"]
    assert set(record["passes"]) == {"module", "predict"} and min(record["seconds"].values()) > 0
    assert record["difference"] < 1e-4 and record["module"].startswith("plain")
