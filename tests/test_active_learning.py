"""The example of active learning."""

import torch

from examples import active_learning


def test_it_runs_and_plots(tmp_path, capsys):
    active_learning.main(["--plot", str(tmp_path / "a.png"), "--seeds", "2", "--rounds", "1"])
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    lines = capsys.readouterr().out.splitlines()[1:4]
    assert [line[:24].strip() for line in lines] == list(active_learning.METHODS)
    assert all(float(line[24:30]) > 50 for line in lines)


def test_updates_pass_over_copies_of_a_pick():
    torch.manual_seed(0)
    x, taken = torch.rand(60, 64), list(range(20))
    model, pool = active_learning.train(x[:20], torch.arange(20) % 10, 0), x.repeat(3, 1)
    assert len({pick % 60 for pick in active_learning.all_at_once(model, pool, taken)}) == 4
    assert len({pick % 60 for pick in active_learning.with_updates(model, pool, taken)}) == 10
