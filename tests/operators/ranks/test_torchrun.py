"""A `DistributedSampler` and a `DistributedDataParallel` model give what one process does."""

import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import fastlin
from tests.helpers.support import assert_close, dense_jacobian
from tests.operators.ranks import torchrun_driver as driver
from tests.operators.ranks import torchrun_jobs as jobs
from tests.operators.ranks.torchrun_driver import RANKS, TASK, VARIED, bare

pytestmark = pytest.mark.filterwarnings("ignore:fastlin")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, root = tmp_path_factory.mktemp("torchrun"), Path(__file__).parents[3]
    command = [sys.executable, "-m", driver.__name__, folder]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=400)
    assert "Traceback" not in done.stderr, done.stderr
    return folder


@pytest.fixture(scope="module")
def seen(folder):
    """By rank."""
    return [torch.load(folder / f"seen-{rank}") for rank in range(RANKS)]


@cache
def alone(name):
    if name in jobs.STEPPED:
        return jobs.STEPPED[name](jobs.shuffled, bare)
    if name == "long regression":  # its scale comes from the start of the shuffle
        return jobs.JOBS[name](jobs.shuffled, bare)
    return jobs.JOBS[name](jobs.plain, bare)


def assert_same(found, expected, tolerance=1e-8):
    for got, wanted in zip(found, expected, strict=True):
        if isinstance(wanted, str):
            assert got == wanted
        else:
            assert_close(got, wanted.double(), tolerance)


def assert_read_on_one_rank(reads, once=True):
    """`reads` has, for each rank, each data set's count of reads."""
    for counts in zip(*reads, strict=True):
        readers = Counter(at for own in counts for at in own)
        assert readers and readers == dict.fromkeys(range(len(readers)), 1)
        assert not once or {count for own in counts for count in own.values()} == {1}


@pytest.mark.parametrize("name", [*jobs.JOBS, *jobs.STEPPED])
def test_the_result_is_one_process_s_and_one_rank_reads_each_example(name, seen):
    for view in seen:
        assert_same(view[name][0], alone(name), 1e-5 if "guard" in name else 1e-8)
    assert_read_on_one_rank([view[name][1] for view in seen], once=name in jobs.JOBS)


def test_it_is_the_dense_process(seen):
    model, rho = jobs.network(), (jobs.GIVEN["noise_std"] / jobs.GIVEN["prior_std"]) ** 2
    x, y = jobs.examples(model, "regression", 2)
    rows, new = (dense_jacobian(model, inputs)[1] for inputs in (x, jobs.NEW))
    solved = torch.linalg.solve(rows @ rows.T + rho * torch.eye(len(rows)), rows @ new.T)
    variance = jobs.GIVEN["prior_std"] ** 2 * (new @ new.T - new @ rows.T @ solved).diagonal()
    mean = model(jobs.NEW).flatten() + (y - model(x)).flatten() @ solved
    for view in seen:
        found = view["fewer than ranks, regression"][0]
        assert_same([part.flatten() for part in found[:2]], [mean.detach(), variance], 1e-7)


@pytest.mark.parametrize("name", driver.GROUPED)
def test_a_group_may_be_given(name, seen):
    for view in seen:
        assert_same(view[name, "group"][0], alone(name), 1e-5 if "guard" in name else 1e-8)
    assert_read_on_one_rank([view[name, "group"][1] for view in seen], once=name in jobs.JOBS)


@pytest.mark.parametrize("name", [*driver.LOADERS, "together again", "pair"])
def test_any_such_loader_gives_all_its_data_set(name, seen):
    views = [view[name] for view in seen[name == "pair" :]]
    for found, reads in views:
        assert_same(found, alone(VARIED))
        assert len(reads[0]) < 23
    if name != "workers":  # which count in other processes
        assert_read_on_one_rank([reads for _, reads in views])


def test_a_wrapped_model_works_with_plain_data_a_compiler_and_the_drop_in(seen):
    for view in seen:
        assert_same(view["all the data"], alone(VARIED))
        assert_same(view["compiled"], alone(VARIED))
        assert torch.equal(*view["drop-in"])


def fitted_at(state, **settings):
    model = driver.normalised()
    x, _ = jobs.examples(model, TASK, 24)
    model.load_state_dict(state)
    return jobs.summary(fastlin.fit(model, x, TASK, **settings))


def test_the_first_rank_s_batch_norms_count_and_training_goes_on_as_before(seen):
    assert not seen[0]["state"]["1.running_mean"].equal(seen[1]["state"]["1.running_mean"])
    expected = fitted_at(seen[0]["state"], params="all")
    for view in seen:
        assert_same(view["trained"], expected)
        (weights, *rest), (undisturbed, *same) = view["training"]
        assert view["reductions"] == 0 and rest == same == [4, True]
        assert all(map(torch.equal, weights, undisturbed))


def test_ranks_with_different_models_each_fit_their_own_on_all_the_data(seen):
    for view in seen:
        found, (warning,) = view["drifted"]
        assert_same(found, fitted_at(view["state"]))
        assert "the ranks differ" in warning


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("reading", "OSError: a damaged file"),
        ("reading ahead", "OSError: a damaged file"),
        ("NaN", "batch 7 hold NaN"),
        ("first pass", "ZeroDivisionError"),
        ("later pass", "ZeroDivisionError"),
        ("length", "differ in their data set's length"),
        ("own shares", "differ in their data"),
        ("inside", "Put that wrapper's .module in its place"),
        ("no labels", "Every label is masked or missing"),
        ("one without", "differ in their use of a DistributedSampler"),
    ],
)
def test_an_error_on_one_rank_is_raised_on_all(case, message, seen):
    assert all(message in view[case] for view in seen), [view[case] for view in seen]


@cache
def uninterrupted():
    data = jobs.shuffled(driver.resumable())
    return fastlin.fit(jobs.network(), data, "regression", **driver.SKETCH)


def test_a_checkpoint_resumes_on_the_ranks_or_on_one(seen, folder):
    data = driver.resumable()
    loader = DataLoader(data, jobs.SIZE, sampler=DistributedSampler(data, RANKS, 0))
    settings = driver.SKETCH | {"checkpoint": folder / "stopped"}
    one = fastlin.fit(jobs.network(), loader, "regression", **settings)
    resumed = [(jobs.summary(one), len(one.report.step_seconds)), *(v["resumed"] for v in seen)]
    for found, steps in resumed:
        assert_same(found, jobs.summary(uninterrupted()))
        assert steps == 10 - RANKS


def test_each_rank_has_a_posterior_of_its_own(seen):
    expected = jobs.summary(uninterrupted())
    assert_same(seen[0]["own inputs"], jobs.summary(uninterrupted(), jobs.NEW[:2]))
    for name in "loaded", "loaded, group":
        assert_read_on_one_rank([view[name][1] for view in seen])
        assert all(len(view[name][1][0]) == 2 for view in seen)
    for view in seen:
        for found in view["loaded"][0], view["loaded, group"][0], view["after a call alone"]:
            assert_same(found, expected)
        (found, (warning,)), own = view["apart"]
        assert_same(found, own)
        assert "the ranks differ" in warning
    assert not seen[1]["apart"][1][1].allclose(expected[1])


def test_a_rank_that_calls_alone_says_so_once_and_reads_everything(seen):
    found, (warning,) = seen[0]["alone"]
    assert_same(found, alone("later, classifier"))
    assert "some ranks did not call fit" in warning


def test_ranks_that_were_seeded_alike_draw_different_noise(seen):
    assert len(seen[0]["drawn"].unique(dim=0)) == 24 and seen[0]["drawn"].equal(seen[2]["drawn"])
