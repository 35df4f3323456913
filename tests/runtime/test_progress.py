"""When a progress bar appears, and what it says, on a clock that the tests move."""

import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fastlin
from fastlin._runtime import log
from fastlin._solvers import sketch


@pytest.fixture
def clock(monkeypatch):
    """Time passes only when a test says so, or by `tick` at each reading."""
    clock = SimpleNamespace(now=0.0, tick=0.0)

    def read():
        clock.now += clock.tick
        return clock.now

    monkeypatch.setattr(log, "monotonic", read)
    return clock


def bars(capsys):
    """The title, the percentage and the rest of each bar that has been drawn."""
    found = re.findall(r"(\w+): +(\d+)%\|[^|]*\| ([^\r]*)", capsys.readouterr().err)
    return [(title, int(share), rest.strip()) for title, share, rest in found]


def work(clock, batches, sweeps=1):
    """A job whose batches take these seconds, in equal sweeps."""
    with log.Job():
        log.show_progress()
        for seconds in log.with_progress(batches, len(batches), "summing"):
            for _ in log.counted(range(sweeps)):
                clock.now += seconds / sweeps


def test_a_long_job_shows_its_time_left_before_the_delay(clock, capsys):
    work(clock, [0.125] * 400)
    assert bars(capsys)[0] == ("summing", 1, "4/400 [00:00<00:50]")


def test_the_sweeps_of_a_single_batch_count(clock, capsys):
    work(clock, [32.0], sweeps=128)
    drawn = bars(capsys)
    assert drawn[0] == ("summing", 2, "[00:00<00:32]")
    assert ("summing", 50, "[00:16<00:16]") in drawn
    assert [share for _, share, _ in drawn] == sorted(share for _, share, _ in drawn)


@pytest.mark.parametrize("batches", [[0.01] * 150, [1.0] + [0.001] * 500, [1.9]])
def test_short_work_shows_nothing_even_after_a_slow_first_batch(batches, clock, capsys):
    work(clock, batches, sweeps=1 if batches[1:] else 10)
    assert not capsys.readouterr().err


def classifier():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 6)), torch.randn(5, 4)


@pytest.mark.parametrize("progress", [True, False])
def test_a_fit_of_one_batch_shows_each_of_its_stages(progress, clock, capsys, monkeypatch):
    monkeypatch.setattr(sketch, "_BUCKETS_AT_ONCE", 1)  # a sweep for each class
    clock.tick, (model, x) = 1.0, classifier()
    settings = {"params": "all", "solver": fastlin.Sketch(), "progress": progress}
    posterior = fastlin.fit(model, x, "classification", **settings)
    fitting = bars(capsys)
    posterior.predict(x)
    predicting = bars(capsys)
    if not progress:
        assert not fitting + predicting
        return
    assert {"checking", "sketching", "decomposing"} <= {title for title, _, _ in fitting}
    for stage, drawn in ("sketching", fitting), ("predicting", predicting):
        shares = {share for title, share, rest in drawn if title == stage and "<" in rest}
        assert len(shares - {0, 100}) >= 2


def test_a_long_decomposition_is_announced_with_its_time(clock, capsys, monkeypatch):
    eigh, before = torch.linalg.eigh, []

    def slow(matrix):
        before.append(bars(capsys))
        clock.now += (len(matrix) / 6) ** 3 / 8
        return eigh(matrix)

    monkeypatch.setattr(log, "_LARGE_MATRIX", 36)
    monkeypatch.setattr(torch.linalg, "eigh", slow)
    model, x = classifier()
    fastlin.fit(model, torch.cat([x, -x[:1]]), "classification", params="all")
    assert before == [[], [("decomposing", 0, "[00:00<00:27]")]]


def test_a_failed_call_leaves_no_bar_for_the_next(clock, capsys):
    clock.tick, (model, x) = 1.0, classifier()
    with pytest.raises(fastlin.FastlinError) as held:
        fastlin.fit(model, [x, x[:2, :3]], "classification")
    assert bars(capsys) and held.traceback
    fastlin.fit(model, x, "classification", progress=False)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("progress", [True, False])
def test_a_slow_statistic_shows_its_progress_when_it_is_read(progress, clock, capsys):
    model, x = classifier()
    posterior = fastlin.fit(model, x, "classification", progress=progress)
    prediction = posterior.predict(x.repeat(20, 1), batch_size=25)
    clock.tick = 1.0
    assert prediction.variance.shape == (100, 6)
    assert {title for title, _, _ in bars(capsys)} == ({"variance"} if progress else set())
