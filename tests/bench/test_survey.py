"""The survey: each feature agrees with its plain way, and the tables rank the gaps."""

import json

import pytest
import torch

from bench.report import survey as tables
from bench.studies import survey
from bench.studies.survey import timing
from bench.studies.survey.feature import Feature, Race

FEATURES = [(area, name) for area in survey.AREAS for name in timing.features_of(area)]


def test_no_two_features_share_a_name_or_a_title():
    titles = {timing.features_of(area)[name].title for area, name in FEATURES}
    assert len(titles) == len({name for _, name in FEATURES}) == len(FEATURES)


@pytest.mark.filterwarnings(
    "ignore:fastlin. the chains have not", "ignore:fastlin. training has not"
)
@pytest.mark.parametrize(("area", "name"), FEATURES)
def test_the_small_job_agrees_with_its_plain_way(area, name):
    race = timing.race_at(area, name, timing.features_of(area)[name].sizes[0])
    assert timing.error_of(race) <= race.tolerance
    race.floor()


@pytest.fixture
def run(in_process, monkeypatch, tmp_path):
    """Runs the study on one feature, whose plain way's answer is `wrong` times the right one."""

    def command(wrong):
        def build(size):
            return Race(lambda: torch.ones(size), lambda: wrong * torch.ones(size), lambda: None)

        ones = Feature("ones", build, (1, 30), "rows", "by hand", "nothing", "Python.")
        monkeypatch.setattr(f"{survey.__name__}.starting.FEATURES", {"ones": ones})
        monkeypatch.setattr(timing, "_ENOUGH", 1e-4)
        monkeypatch.setattr(timing, "_TURN", 1e-4)
        survey.main(["--areas", "starting", "--output", str(tmp_path / "survey.json")])
        return json.loads((tmp_path / "survey.json").read_text())

    return command


def test_every_stage_reaches_the_tables(run):
    results = run(wrong=1)
    assert "| ones | by hand | 1 row |" in tables.jobs(results)
    assert "| 300 rows |" in tables.extremes(results)


def test_no_time_counts_if_the_answers_differ(run, tmp_path):
    with pytest.raises(SystemExit, match=r"the error 0\.5 is above"):
        run(wrong=2)
    assert not (tmp_path / "survey.json").exists()


def times(ours, plain, floor):
    return {"size": 5, "ours": ours, "plain": plain, "floor": floor}


@pytest.mark.parametrize(
    ("job", "gap"),
    [
        (times(1, 4, 0.1), 0.5),
        (times(3, 4, 0.1), 1.5),
        (times(3, 4, 2.5), 1),
        # Near the floor is not enough for a job that is slower than the plain way.
        (times(1.1, 1, 1), 1.1),
    ],
)
def test_the_gap_is_to_the_nearer_target(job, gap):
    assert tables.gap(job) == pytest.approx(gap)


def test_the_widest_gap_comes_first_and_only_misses_give_reasons():
    def record(title, lesser):
        texts = {"title": title, "unit": "rows", "plain": "p", "floor": "f", "reason": "r"}
        return texts | {"lesser": lesser, "greater": times(1, 4, 0.1)}

    jobs = {"met": times(1, 4, 0.1), "near": times(3, 4, 0.1), "slower": times(8, 4, 0.1)}
    results = {title: record(title, job) for title, job in jobs.items()}
    assert tables.misses(results).splitlines()[2:] == ["| slower | f | r |", "| near | f | r |"]
    assert "| slower | p | 5 rows | 8.00 s | 0.50x | 80.0 | **4.00** |" in tables.jobs(results)
    assert "| small | 3 | 1 | 1 | 1 |\n| large | 3 | 3 | 0 | 0 |" in tables.summary(results)
