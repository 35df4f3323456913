"""The study of Bayesian optimisation runs for a round, and its table counts what it claims."""

import json

from bench.studies import optimisation


def test_smoke(tmp_path, capsys):
    output = tmp_path / "optimisation.json"
    optimisation.main(["--small", "--problems", "Branin", "--seeds", "3", "--output", str(output)])
    methods = json.loads(output.read_text())["sets"]["Branin"]["methods"]
    runs = [methods[name]["regrets"][0] for name in ("fastlin", "SingleTaskGP", "random")]
    assert len({start for start, _ in runs}) == 1  # the same initial points
    assert all(0 < end <= start for start, end in runs)
    assert "| Branin | fastlin |" in capsys.readouterr().out


def test_the_table_counts_wins_seed_by_seed():
    finals = {"fastlin": [1, 5, 2], "SingleTaskGP": [2, 1, 2], "random": [3, 4, 9]}
    methods = {
        name: {"regrets": [[10] * 6 + [7, end] for end in ends]} for name, ends in finals.items()
    }
    lines = optimisation.table({"toy": {"methods": methods}}).splitlines()
    assert lines[2] == "| toy | fastlin | 7 | 2 | 1 to 5 | 2 of 3 | 1 of 3 |"
