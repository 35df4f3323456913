"""Each solver against the dense Gaussian process, with and without noise."""

import pytest
import torch
from torch.utils.data import DataLoader

import fastlin
from fastlin import SGD, Exact, FastlinError, Projection, _kernels
from tests.helpers import zoo
from tests.helpers.gaussian_process import NAMES, posterior_at, small_job, stacked
from tests.helpers.oracle import ANY_PROGRESS, Examples, Loader, labelled
from tests.helpers.support import (
    SCHEDULES,
    assert_close,
    choices,
    dense_jacobian,
    forced,
    offsets_of,
    prior,
)

CONVERGED = {
    "sgd": SGD(momentum=0.5, epochs=600, tolerance=1e-22),
    "projection": Projection(200, tolerance=1e-24),
}


def dense_samples(model, batches, samples, prior_std, noise_std, names, regression):
    """Each draw of the prior and the noise, conditioned on the data."""
    output, J = stacked(model, batches, names)
    start, noise = prior(samples, J.shape[1], prior_std), J.new_empty(samples, len(J))
    _kernels.fill_normal(noise, 0, noise_std, stream=1)
    targets = torch.cat([y.flatten() for _, y in batches]) - output if regression else 0
    kernel = J @ J.T + (noise_std / prior_std) ** 2 * torch.eye(len(J), dtype=J.dtype)
    return start + torch.linalg.solve(kernel, (targets - noise - start @ J.T).T).T @ J


@pytest.mark.parametrize("task", ["regression", "classification"])
@pytest.mark.parametrize("noise", [0.0, 0.7])
@pytest.mark.parametrize("params", NAMES)
@pytest.mark.parametrize("solver", CONVERGED)
def test_samples_converge_to_the_conditioned_draws(solver, params, noise, task):
    model, batches, x = small_job()
    settings = {"samples": 3, "prior_std": 0.5, "noise_std": noise, "solver": CONVERGED[solver]}
    p = fastlin.fit(model, batches, task, params=params, **settings).predict(x)
    offsets = dense_samples(model, batches, 3, 0.5, noise, NAMES[params], task == "regression")
    output, J = dense_jacobian(model, x, NAMES[params])
    assert_close(p.samples - output, (offsets @ J.T).view(3, 3, 2), 1e-8)
    if solver == "projection":
        mean, _ = posterior_at(model, batches, x, 0.5, noise, NAMES[params], task == "regression")
        assert_close(p.mean.flatten(), mean, 1e-8)


@pytest.mark.parametrize("noise", [0.0, 0.7])
@pytest.mark.parametrize("solver", [SGD(None, 0.5, 60), Projection(15), Exact()], ids=repr)
def test_many_samples_have_the_process_s_moments(solver, noise):
    model, batches, x = small_job(hidden=8, inputs=6, batch=3)
    settings = {"samples": 8000, "prior_std": 0.5, "noise_std": noise, "solver": solver}
    samples = fastlin.fit(model, batches, "regression", params="all", **settings).predict(x).samples
    mean, covariance = posterior_at(model, batches, x, 0.5, noise)
    error = (samples.mean(0).flatten() - mean) / covariance.diagonal().sqrt()
    assert error.abs().max() < 4 / 8000**0.5
    assert_close(samples.flatten(1).T.cov(), covariance, 0.06)


@pytest.mark.parametrize("params", NAMES)
@pytest.mark.parametrize(
    "solver", [SGD(None, 0.5, 2000, tolerance=1e-16), Projection(500, tolerance=1e-16)], ids=repr
)
def test_noise_with_more_rows_than_columns(solver, params):
    model, batches, x = small_job(examples=15, outputs=1, batch=5, hidden=2, inputs=2)
    settings = {"samples": 3, "prior_std": 0.5, "noise_std": 1.0, "solver": solver}
    p = fastlin.fit(model, batches, "regression", params=params, **settings).predict(x)
    offsets = dense_samples(model, batches, 3, 0.5, 1.0, NAMES[params], True)
    output, J = dense_jacobian(model, x, NAMES[params])
    assert_close(p.samples - output, (offsets @ J.T).view(3, 3, 1), 1e-6)


def assert_exact(posterior, model, batches, x, names, regression=True, tolerance=1e-8):
    p, scales = posterior.predict([(x, None)]), (posterior.prior_std, posterior.noise_std)
    mean, covariance = posterior_at(model, batches, x, *scales, names, regression)
    assert_close(p.mean.flatten(), mean, tolerance)
    assert_close(p.variance.flatten(), covariance.diagonal(), tolerance)
    assert_close(p.covariance, covariance, tolerance)


@pytest.mark.parametrize("task", ["regression", "classification"])
@pytest.mark.parametrize("params", NAMES)
@pytest.mark.parametrize(("examples", "noise"), [(6, 0.0), (6, 0.7), (90, 0.7), (90, None)])
def test_exact(examples, noise, params, task):
    model, batches, x = small_job(examples, batch=4, hidden=10, inputs=4)
    settings = {"prior_std": 0.5, "noise_std": noise, "solver": Exact()}
    posterior = fastlin.fit(model, iter(batches), task, params=params, **settings)
    # With so little noise as may be chosen, the reference's subtraction loses digits.
    assert_exact(
        posterior,
        model,
        batches,
        x,
        NAMES[params],
        task == "regression",
        1e-8 if noise is not None else 1e-6,
    )
    assert (choices(posterior)["side"] < choices(posterior)["rows"]) == (examples == 90)
    assert posterior.report.passes == 1 and posterior.report.lr is None


def test_exact_reports_its_expected_residual():
    model, batches, _ = small_job(40, batch=8, hidden=6, inputs=3)
    x, y = (torch.cat(parts) for parts in zip(*batches, strict=True))
    settings = {"prior_std": 0.5, "noise_std": 0.7, "solver": Exact()}
    for params in NAMES:
        posterior = fastlin.fit(model, batches, "regression", params=params, **settings)
        p = posterior.predict(x)
        expected = float(((p.mean - y).square() + p.variance).mean())
        assert posterior.report.residuals == pytest.approx([expected], rel=1e-9)


HEADS = ["segmentation", "pooled_conv_head", "per_position", "sigmoid_after", "two_heads"]


@ANY_PROGRESS
@pytest.mark.parametrize(
    ("name", "params"),
    [(name, "last_layer") for name in HEADS]
    + [(name, "all") for name in ("cnn", "encoder", "batch_statistics", "tied", "lstm")],
)
def test_exact_and_projection_on_other_models(name, params):
    model, inputs = zoo.build(name)
    shape = dense_jacobian(model, inputs(2))[0].shape[1:]
    batches, x = labelled(inputs, [3, 2], *shape), inputs(3)
    settings = {"params": params, "samples": 2, "prior_std": 0.05, "noise_std": 0.2}
    exact = fastlin.fit(model, batches, "regression", solver=Exact(), **settings)
    sampled = fastlin.fit(
        model, batches, "regression", solver=Projection(300, tolerance=1e-20), **settings
    )
    assert_exact(exact, model, batches, x, exact._predictor.bound.binding.parameters)
    mean = exact.predict([(x, None)]).mean
    assert_close(sampled.predict([(x, None)]).mean, mean, 1e-7)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_schedule_serves(schedule):
    model, batches, x = small_job()
    settings = {"params": "all", "samples": 3, "prior_std": 0.5, "noise_std": 0.7}
    with forced(schedule):
        exact = fastlin.fit(model, batches, "regression", solver=Exact(), **settings)
        assert_exact(exact, model, batches, x, None)
        sampled = fastlin.fit(
            model, Loader(batches), "classification", solver=Projection(30), **settings
        )
    assert_close(offsets_of(sampled), dense_samples(model, batches, 3, 0.5, 0.7, None, False), 1e-6)


def test_an_exact_last_layer_predicts_through_any_schedule():
    model, batches, x = small_job()
    settings = {"prior_std": 0.5, "noise_std": 0.7, "solver": Exact()}
    posterior = fastlin.fit(model, batches, "regression", params="last_layer", **settings)
    with forced("streamed"):
        assert_exact(posterior, model, batches, x, NAMES["last_layer"])


@pytest.mark.parametrize("examples", [12, 90])
@pytest.mark.parametrize("params", NAMES)
def test_truncation_leaves_the_rest_at_the_prior(params, examples):
    model, batches, x = small_job(examples, outputs=1, batch=6, hidden=10, inputs=4)
    fitted, J = stacked(model, batches, NAMES[params])
    output, new = dense_jacobian(model, x, NAMES[params])
    _, singular, right = torch.linalg.svd(J, full_matrices=False)
    values, basis = singular[:4] ** 2, right[:4]
    covariance = new @ new.T - new @ basis.T * (values / (values + 0.25)) @ basis @ new.T
    pull = basis @ J.T @ (torch.cat([y for _, y in batches]).flatten() - fitted)
    cut = float((singular[3] * singular[4]) / singular[0] ** 2)
    for solver in (Exact(rank=4), Exact(tolerance=cut)):
        settings = {"params": params, "prior_std": 1.0, "noise_std": 0.5, "solver": solver}
        p = fastlin.fit(model, batches, "regression", **settings).predict(x)
        assert_close(p.covariance, covariance, 1e-9)
        assert_close((p.mean - output).flatten(), new @ basis.T @ (pull / (values + 0.25)), 1e-9)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_narrow_dtypes(dtype, tolerance):
    model, batches, x = small_job(20, batch=5)
    settings = {"params": "all", "samples": 3, "prior_std": 0.5, "noise_std": 0.7, "dtype": dtype}
    exact = fastlin.fit(model, batches, "regression", solver=Exact(), **settings)
    assert_exact(exact, model, batches, x, None, tolerance=tolerance)
    sampled = fastlin.fit(model, batches, "classification", solver=Projection(40), **settings)
    expected = dense_samples(model, batches, 3, 0.5, 0.7, None, False)
    assert_close(offsets_of(sampled), expected, tolerance)


def test_one_projection_is_exact_on_one_batch():
    model, batches, x = small_job(batch=6)
    settings = {"params": "all", "samples": 3, "prior_std": 0.5, "noise_std": 0.0}
    posterior = fastlin.fit(model, batches, "classification", solver=Projection(), **settings)
    assert_close(
        offsets_of(posterior), dense_samples(model, batches, 3, 0.5, 0.0, None, False), 1e-10
    )
    assert posterior.predict(x).mean.equal(model(x))


def test_projection_takes_repeated_examples():
    model, batches, _ = small_job(batch=3)
    doubled = [(x.repeat(2, 1), y.repeat(2, 1)) for x, y in batches]
    settings = {"params": "all", "samples": 3, "prior_std": 0.5, "noise_std": 0.0}
    posterior = fastlin.fit(model, doubled, "classification", solver=Projection(60), **settings)
    assert_close(
        offsets_of(posterior), dense_samples(model, batches, 3, 0.5, 0.0, None, False), 1e-8
    )


@ANY_PROGRESS
@pytest.mark.parametrize("noise", [0.0, 0.01, 1.0])
@pytest.mark.parametrize("epochs", [1, 3, 20])
def test_projection_s_mean_never_chases_noise(epochs, noise):
    model, batches, _ = small_job(200, outputs=1, batch=10, hidden=8, inputs=2)
    x, y = (torch.cat(parts) for parts in zip(*batches, strict=True))
    solver = Projection(epochs)
    p = fastlin.fit(model, batches, "regression", params="all", noise_std=noise, solver=solver)
    assert (p.predict(x).mean - y).square().sum() <= (model(x) - y).square().sum()


@pytest.mark.parametrize("solver", CONVERGED)
def test_noise_stays_with_its_example_under_shuffling(solver):
    model, batches, _ = small_job()
    x, y = (torch.cat(parts) for parts in zip(*batches, strict=True))
    settings = {"samples": 3, "prior_std": 0.5, "noise_std": 0.7, "solver": CONVERGED[solver]}
    loader = DataLoader(Examples(x, y), 2, shuffle=True)
    torch.manual_seed(5)
    first = list(loader)
    torch.manual_seed(5)
    posterior = fastlin.fit(model, loader, "classification", params="all", **settings)
    assert_close(offsets_of(posterior), dense_samples(model, first, 3, 0.5, 0.7, None, False), 1e-8)
    assert choices(posterior)["same_order"]


def test_data_that_will_not_repeat_is_refused():
    model, batches, _ = small_job()

    class Rotating(Loader):
        def __iter__(self):
            self.batches = self.batches[1:] + self.batches[:1]
            return iter(self.batches)

    with pytest.raises(FastlinError, match="does not repeat batch 0"):
        fastlin.fit(model, Rotating(batches), "classification", params="all", solver=Projection(2))
    fastlin.fit(model, Rotating(batches), "classification", params="all", solver=Projection(1))


@pytest.mark.parametrize("noise", [0.0, 0.7])
@pytest.mark.parametrize("make", [lambda **s: SGD(None, 0.5, **s), Projection], ids=["sgd", "proj"])
def test_a_tolerance_stops_at_the_first_pass_that_meets_it(make, noise):
    model, batches, _ = small_job()

    def fit(**solver):
        settings = {"params": "all", "prior_std": 0.5, "noise_std": noise, "solver": make(**solver)}
        return fastlin.fit(model, batches, "classification", **settings)

    stopped = fit(epochs=300, tolerance=1e-6)
    residuals = stopped.report.residuals
    assert 2 < len(residuals) < 300
    assert_close(offsets_of(stopped), offsets_of(fit(epochs=len(residuals))), 1e-10)
    with pytest.warns(RuntimeWarning, match="tolerance of 1e-06 was not reached"):
        fit(epochs=len(residuals) - 1, tolerance=1e-6)


@pytest.mark.parametrize("solver", [Exact(), Projection(30)], ids=repr)
def test_collapse_and_too_much_noise_warn(solver):
    model, batches, _ = small_job(90, batch=30, hidden=4)
    with pytest.warns(RuntimeWarning, match="collapsed.*noise_std"):
        fastlin.fit(model, batches, "classification", noise_std=0, solver=solver)
    with pytest.warns(RuntimeWarning, match="barely.*smaller noise_std"):
        fastlin.fit(model, batches, "regression", prior_std=1e-3, noise_std=1, solver=solver)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Exact(rank=0), "rank"),
        (lambda: Exact(tolerance=1), "tolerance"),
        (lambda: Projection(epochs=0), "epochs"),
        (lambda: Projection(tolerance=-1), "tolerance"),
        (lambda: SGD(tolerance=float("nan")), "tolerance"),
        (lambda: fastlin.fit(*small_job()[:2], "regression", noise_std=-1), "noise_std"),
        (lambda: fastlin.fit(*small_job()[:2], "regression", solver=Exact), "solver must be"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(FastlinError, match=message):
        make()


@pytest.mark.parametrize(
    ("solver", "message"), [(Exact(), "An exact posterior from"), (Projection(), "system of 800")]
)
def test_a_system_too_large_for_memory_is_refused(solver, message):
    model, batches, _ = small_job(400, batch=400)
    with pytest.raises(FastlinError, match=f"{message}.* needs .* bytes"):
        fastlin.fit(model, batches, "regression", params="all", solver=solver, memory="3MB")
