"""An update over two ranks gives what one process's refit does. As a script, it runs the ranks."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import fastlin
from tests.data import test_trimming
from tests.helpers import heads, small_updates
from tests.helpers.gaussian_process import small_job
from tests.helpers.padding import texts, untrimmed
from tests.helpers.support import assert_close, choices, distribution_of
from tests.operators.ranks import forking
from tests.operators.ranks.driver import refusal
from tests.solvers import test_head

CASES = [(solver, params) for solver in ("Exact", "Sketch") for params in ("all", "last_layer")]
HEADS = "bilinear", "sigmoid", "scaled", "masks"
GUARDS = "last_layer", "all"


def fitted(solver, params, count, group=None):
    model, batches, x = small_job(90, batch=1, hidden=70)
    settings = {"params": params, "prior_std": 0.7, "noise_std": 0.3, "samples": 5, "group": group}
    solver = getattr(fastlin, solver)()
    return fastlin.fit(model, batches[:count], "regression", solver=solver, **settings), batches, x


def head_summary(name, group=None):
    model, (x, y), new = test_head.problem(name, 20)
    posterior = test_head.fit(model, (x[:11], y[:11]), group=group, **test_head.SCALES)
    return summary(posterior.update((x[11:], y[11:])), new)


def guard_summary(params, folder, group=None):
    """A guard that is built, updated, saved and loaded. Its data has 5, 1 and 3 batches."""
    torch.manual_seed(0)
    model, x = heads.mlp().double(), heads.VECTORS(400)
    held_out, path = (x[150:240], model(x[150:240]).argmax(1)), folder / f"guard-{params}"
    guard = fastlin.guard(model, x[:140], held_out, params=params, group=group)
    refused = refusal(lambda: guard.update(iter([(x[:4],), (x[:4] * torch.nan,)])))
    guard.update(x[140:160]).save(path)
    verdict = fastlin.load(path, model, group=group).check(x[240:])
    return refused, repr(guard), verdict.novelty, verdict.p_value, verdict.risk, verdict.probs


def trimmed_summary(params, group=None):
    """Texts that are grouped by length: their samples and variances, and a guard's novelty."""
    model, new = test_trimming.Pooling(), texts(seed=1)
    posterior = fastlin.fit(model, texts(), "classification", params=params, group=group)
    guard = fastlin.guard(model, texts(), texts(seed=2), params=params, group=group)
    found = *summary(posterior, new), guard.check(new).novelty
    return choices(posterior)["trimmed"] + choices(guard)["trimmed"], *found


def summary(posterior, x):
    prediction = posterior.predict(x)
    return prediction.samples, prediction.variance


def run(rank, folder):
    store, seen = dist.FileStore(str(folder / "store"), 2), {}
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(0, 100))
    for case in CASES:
        posterior, batches, x = fitted(*case, 70, dist.group.WORLD)
        posterior.update(batches[70:89])
        last, spoiled = batches[89], (batches[89][0] * torch.nan, batches[89][1])
        seen[case, "refused"] = [
            refusal(lambda p=posterior, data=data: p.update(data))
            for data in (batches[rank], iter([last, spoiled]))
        ]
        seen[case] = summary(posterior.update(last), x)
        seen[case, "pending"] = distribution_of(posterior).spectrum.pending is not None
    seen |= {name: head_summary(name, dist.group.WORLD) for name in HEADS}
    seen |= {params: guard_summary(params, folder, dist.group.WORLD) for params in GUARDS}
    seen |= {("texts", params): trimmed_summary(params, dist.group.WORLD) for params in GUARDS}
    for kind in small_updates.KINDS:
        seen["small", kind] = small_updates.job(kind, group=dist.group.WORLD)
    torch.save(seen, folder / f"seen-{rank}")
    os._exit(0)


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder, root = tmp_path_factory.mktemp("ranks"), Path(__file__).parents[3]
    command = [sys.executable, "-m", "tests.operators.ranks.test_update_ranks", folder]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=400)
    assert "Traceback" not in done.stderr, done.stderr
    return [torch.load(folder / f"seen-{rank}") for rank in range(2)]


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_ranks_match_a_refit_and_refuse_together(case, seen):
    posterior, _, x = fitted(*case, 90)
    for view in seen:
        for got, expected in zip(view[case], summary(posterior, x), strict=True):
            assert_close(got, expected, 1e-9)
        differing, spoiled = view[case, "refused"]
        assert "data" in differing and "NaN" in spoiled and view[case, "pending"]


@pytest.mark.parametrize("name", HEADS)
def test_ranks_share_a_head_with_something_after_it(name, seen):
    for view in seen:
        for got, expected in zip(view[name], head_summary(name), strict=True):
            assert_close(got, expected, 1e-9)


@pytest.mark.parametrize("params", GUARDS)
def test_ranks_make_the_guard_that_one_process_does(params, seen, tmp_path):
    _, sizes, *scores = guard_summary(params, tmp_path)
    for view in seen:
        assert "NaN" in view[params][0] and view[params][1] == sizes
        for got, expected in zip(view[params][2:], scores, strict=True):
            assert_close(got, expected.double(), 1e-5)


@pytest.mark.parametrize("params", GUARDS)
def test_ranks_put_texts_that_were_grouped_by_length_back_in_order(params, seen):
    with untrimmed():
        _, *expected = trimmed_summary(params)
    for trimmed, *found in (view["texts", params] for view in seen):
        assert trimmed == [True] * 4
        for got, wanted in zip(found, expected, strict=True):
            assert_close(got, wanted, 1e-6)


if __name__ == "__main__":
    forking.prepare()
    forking.run_ranks(2, run, Path(sys.argv[1]))


@pytest.mark.parametrize("kind", small_updates.KINDS)
def test_ranks_share_small_updates(kind, seen):
    for name, expected in small_updates.job(kind).items():
        for view in seen:
            assert_close(view["small", kind][name], expected, 1e-6)
