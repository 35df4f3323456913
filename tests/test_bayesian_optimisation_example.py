"""The example of Bayesian optimisation, for a few rounds."""

import pytest
import torch

from examples import bayesian_optimisation as example


def test_it_reports_each_round_and_draws_its_plot(tmp_path, capsys):
    example.main(["--rounds", "2", "--plot", str(tmp_path / "plot.png")])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:-1]]
    assert [row[0] for row in rows] == ["10", "12"]
    assert 0 < float(rows[1][1]) <= float(rows[0][1])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_it_proposes_a_point_in_a_valley_that_the_data_only_surround():
    torch.manual_seed(0)
    x = example.uniform(60)
    x = x[example.regret(x) > 5]
    assert example.regret(example.propose(x, example.regret(x))).min() < 5


def test_a_missing_folder_is_reported_before_the_work(tmp_path):
    with pytest.raises(SystemExit):
        example.main(["--plot", str(tmp_path / "missing" / "plot.png")])
