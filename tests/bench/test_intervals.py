"""The study of intervals runs, on made-up data."""

import json

import numpy as np

from bench.studies import intervals


def test_both_splits_and_every_method(tmp_path, capsys):
    (tmp_path / "uci").mkdir()
    table = np.random.default_rng(0).normal(size=(120, 3))
    table[:, 2] = table[:, 1] + 0.3 * table[:, 2]
    np.savetxt(tmp_path / "uci" / "yacht.csv.gz", table, delimiter=",", header="a,b,target")
    options = ["--small", "--sets=yacht", "--awkward=mislabelled", f"--output={tmp_path}/a.json"]
    intervals.main([str(tmp_path), *options])
    sets = json.loads((tmp_path / "a.json").read_text())["sets"]
    for method in intervals.METHODS:
        assert all(
            row["coverage"] > 0.7 for row in sets["yacht, random"]["methods"][method]["networks"]
        )
    (row,) = sets["mislabelled"]["methods"]["fastlin"]["networks"]
    assert row["rmse_ratio"] < 1.1 and "outlier" in row["warnings"][0]
    assert capsys.readouterr().out.count("| extrapolating |") == 3
