"""An update gives what a refit on all the data gives, and what the dense Gaussian process does."""

import copy

import pytest
import torch

import fastlin
from tests.helpers.gaussian_process import NAMES, posterior_at, small_job
from tests.helpers.support import assert_close

SCALES = {"prior_std": 0.7, "noise_std": 0.3}
SOLVERS = [fastlin.Exact(), fastlin.Sketch()]


def assert_same(updated, refitted, x, tolerance=1e-9):
    got, expected = updated.predict(x), refitted.predict(x)
    assert_close(got.variance, expected.variance, tolerance)
    assert_close(got.covariance, expected.covariance, tolerance)
    assert_close(got.samples - got.output, expected.samples - expected.output, tolerance)
    assert_close(got.mean, expected.mean, tolerance)


def pending(posterior):
    held = posterior._form.spectrum.pending
    return 0 if held is None else len(held.rows)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("params", list(NAMES))
@pytest.mark.parametrize("task", ["regression", "classification"])
@pytest.mark.parametrize(("examples", "hidden"), [(50, 70), (150, 40)])
def test_matches_a_refit_and_the_dense_posterior(solver, params, task, examples, hidden):
    model, batches, x = small_job(examples + 12, batch=1, hidden=hidden, inputs=3)
    settings = {"params": params, "solver": solver, **SCALES}
    posterior, held = fastlin.fit(model, batches[:examples], task, **settings), []
    for start, stop in [(0, 1), (1, 2), (2, 11), (11, 12)]:
        assert posterior.update(batches[examples + start : examples + stop]) is posterior
        held.append(pending(posterior))
    assert held[1] > held[0] > 0 == held[2] < held[3]

    refitted = fastlin.fit(model, batches, task, **settings)
    assert_same(posterior, refitted, x)
    assert posterior.report.residuals == pytest.approx(refitted.report.residuals, rel=1e-8)
    mean, covariance = posterior_at(
        model, batches, x, **SCALES, names=NAMES[params], regression=task == "regression"
    )
    assert_close(posterior.predict(x).mean.flatten(), mean, 1e-9)
    assert_close(posterior.predict(x).covariance, covariance, 1e-9)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("added", [1, 20])
def test_a_shallow_copy_is_updated_alone(solver, added):
    model, batches, x = small_job(80, batch=1)
    posterior = fastlin.fit(model, batches[:50], "regression", solver=solver, **SCALES)
    posterior.update(batches[50:51])
    before, words = posterior.predict(x), posterior._header.explanation
    other = copy.copy(posterior).update(batches[51 : 51 + added])
    assert (other.predict(x).variance < before.variance).all()
    assert torch.equal(posterior.predict(x).samples, before.samples)
    assert torch.equal(posterior.predict(x).variance, before.variance)
    assert posterior._header.explanation == words
