"""Two and three ranks give what one process does."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastlin
from fastlin._planner import ALL_SCHEDULES
from fastlin._runtime import ranks
from tests.helpers import zoo
from tests.helpers.support import assert_close, dense_jacobian, forced, offsets_of
from tests.operators.ranks import jobs
from tests.operators.ranks.driver import RESUMED, SAVED

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "tests.operators.ranks.driver", folder]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert "Traceback" not in done.stderr, done.stderr
    return folder


@pytest.fixture(scope="module")
def seen(folder):
    """By rank."""
    return [
        {k: v for path in folder.glob(f"seen-*-{rank}") for k, v in torch.load(path).items()}
        for rank in range(3)
    ]


def assert_same(got, expected):
    for name, value in expected.items():
        assert_close(got[name], value, 1e-9)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("name", jobs.JOBS)
def test_ranks_give_one_process_s_samples(name, size, seen):
    alone = jobs.fit(name, "regression" if size == 3 else "classification")
    expected = jobs.summary(name, alone)
    for view in seen[-size:]:
        assert_same(view[name, size], expected)
        held, split = view[name, size, "held"]
        assert split == jobs.JOBS[name][0]
        if split == "examples":
            continue
        rows, width = offsets_of(alone).shape
        spare = rows - alone._predictor.form.shard.samples
        if split == "columns":
            assert held == (rows, -(-width // size))
        else:
            assert held[0] - spare <= -(-(rows - spare) // size) and held[1] == width


@pytest.mark.parametrize("watched", [False, True])
def test_ranks_join_small_batches_only_if_all_can(watched, seen):
    expected, _ = jobs.fit_small_batches()
    for view in seen:
        samples, shared = view["small batches", watched]
        assert_close(samples, expected, 1e-9)
        assert (True in shared) != watched


def test_a_rank_without_the_extension_keeps_in_step(seen):
    expected, calls = jobs.fit_in_turns()
    assert calls
    for view in seen:
        samples, own_calls = view["one without C++"]
        assert_close(samples, expected, 1e-9)
        assert own_calls == calls


@pytest.mark.parametrize("name", SAVED)
def test_what_three_ranks_save_loads_on_two_or_one(name, seen, folder):
    expected = jobs.summary(name, jobs.fit(name), calibrated=True)
    assert_same(seen[0][name, "calibrated"], expected)
    assert_same(seen[1][name, "loaded"], expected)
    assert_same(seen[2][name, "loaded"], expected)
    assert_same(jobs.summary(name, fastlin.load(folder / name, jobs.parts(name)[0])), expected)


@pytest.mark.parametrize("name", RESUMED)
def test_a_death_is_an_error_and_the_checkpoint_resumes(name, seen, folder):
    assert all("Another rank has died" in view[name, "died"] for view in seen[:2])
    expected = jobs.summary(name, jobs.fit(name))
    assert_same(seen[2][name, "resumed"], expected)
    alone = jobs.fit(name, shuffle_seed=9, checkpoint=folder / f"{name}.checkpoint")
    assert_same(jobs.summary(name, alone), expected)
    assert len(alone.report.step_seconds) < alone.report.steps  # it did not start again


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("seed", "differ in their seed"),
        ("data", "differ in their data"),
        ("later data", "differ in their data"),
        ("inputs", "differ in their data"),
        ("NaN", "batch 4 hold NaN"),
        ("sketch, later data", "differ in their data"),
        ("sketch, NaN", "batch 4 hold NaN"),
        ("gradient", "cannot be differentiated"),
        ("path", "Cannot write"),
    ],
)
def test_every_rank_raises(case, message, seen):
    assert all(message in view[case] for view in seen)


def test_a_group_must_be_one():
    with pytest.raises(fastlin.FastlinError, match="must be a process group"):
        jobs.fit("exact", group="world")


@pytest.mark.parametrize("schedule", [ALL_SCHEDULES, ["factored"], ["streamed"], ["autograd"]])
@pytest.mark.parametrize("name", ["tied", "encoder"])
def test_any_jacobian_can_be_sent_in_pieces(name, schedule):
    model, inputs = zoo.build(name)
    _, dense = dense_jacobian(model, x := inputs(3))
    with forced(*schedule), torch.no_grad():
        pieces = fastlin.linearize(model, x)._jacobian.pieces()
    joined = torch.zeros_like(dense)
    for columns, piece in pieces:
        joined[:, columns.start : columns.stop] += piece
    assert_close(joined, dense, 1e-10)


def test_a_state_too_large_for_memory_is_put_together_on_disk(monkeypatch):
    monkeypatch.setattr(ranks, "available", lambda _: 0)
    assert ranks._empty_or_mapped((3, 5), torch.float64).fill_(2).sum() == 30


def test_the_example_under_torchrun():
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    command = [sys.executable, *launch, "--local-addr=127.0.0.1", "examples/distributed.py"]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=200)
    assert "2: each reads some batches" in done.stdout, done.stderr


@pytest.mark.parametrize("case", jobs.DIVIDED, ids="-".join)
def test_ranks_divide_a_prediction_s_batches(case, seen):
    expected, ran = jobs.predict_in_turns(*case)
    for view in seen:
        assert_same(view["divided", case][0], expected)
    # Each call tries 2 examples, to see that they lie along the first axis.
    assert (ran, [view["divided", case][1] for view in seen]) == (14 + 2, [6 + 2, 5 + 2, 3 + 2])
