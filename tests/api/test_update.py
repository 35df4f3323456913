"""An update gives what a refit on all the data gives, and what the dense Gaussian process does."""

import copy
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import fastlin
from fastlin import Exact, FastlinError, Sketch
from fastlin._forms import Decomposition, Full, Hashed, correction, spectral
from fastlin._runtime import files
from fastlin._solvers import accumulator, sketch, update
from tests import saved
from tests.helpers.gaussian_process import NAMES, posterior_at, small_job
from tests.helpers.support import assert_close, choices, distribution_of
from tests.helpers.zoo import build

SCALES = {"prior_std": 0.7, "noise_std": 0.3}
SOLVERS = pytest.mark.parametrize("solver", [Exact(), Sketch()], ids=["Exact", "Sketch"])
PARAMS = pytest.mark.parametrize("params", list(NAMES))


@pytest.fixture(autouse=True)
def hold_more_rows(monkeypatch):
    """So that small jobs leave rows pending."""
    monkeypatch.setattr(accumulator, "_PENDING", 8)


def assert_same(updated, refitted, x, tolerance=1e-9):
    got, expected = updated.predict(x), refitted.predict(x)
    assert_close(got.variance, expected.variance.double(), tolerance)
    assert_close(got.covariance, expected.covariance.double(), tolerance)
    assert_close(got.samples - got.output, (expected.samples - got.output).double(), tolerance)
    assert_close(got.mean, expected.mean.double(), tolerance)


def assert_dense(posterior, model, batches, x, names=None, tolerance=1e-9):
    scales, regression = (
        (posterior.prior_std, posterior.noise_std),
        distribution_of(posterior).has_targets,
    )
    mean, covariance = posterior_at(model, batches, x, *scales, names, regression)
    prediction = posterior.predict(x)
    assert_close(prediction.mean.flatten(), mean, tolerance)
    assert_close(prediction.covariance, covariance, tolerance)


def pending(posterior):
    held = distribution_of(posterior).spectrum.pending
    return 0 if held is None else len(held.rows)


def both(model, batches, task="regression", added=1, **settings):
    """A posterior that has had the last batches as an update, and a refit."""
    settings = SCALES | settings
    updated = fastlin.fit(model, batches[:-added], task, **settings).update(batches[-added:])
    return updated, fastlin.fit(model, batches, task, **settings)


@SOLVERS
@PARAMS
@pytest.mark.parametrize("task", ["regression", "classification"])
@pytest.mark.parametrize(("examples", "hidden"), [(20, 50), (70, 18)], ids=["wide", "tall"])
def test_it_matches_a_refit_and_the_dense_posterior(solver, params, task, examples, hidden):
    model, batches, x = small_job(examples + 12, batch=1, hidden=hidden, inputs=3)
    settings = {"params": params, "solver": solver, **SCALES}
    posterior, held = fastlin.fit(model, batches[:examples], task, **settings), []
    for start, stop in [(0, 1), (1, 2), (2, 10), (10, 11), (11, 12)]:
        assert posterior.update(batches[examples + start : examples + stop]) is posterior
        held.append(pending(posterior))
    assert held[1] > held[0] > 0 == held[2] < held[3] < held[4]

    refitted = fastlin.fit(model, batches, task, **settings)
    assert_same(posterior, refitted, x)
    assert posterior.report.residuals == pytest.approx(refitted.report.residuals, rel=1e-8)
    assert_dense(posterior, model, batches, x, NAMES[params])


@PARAMS
@pytest.mark.parametrize("added", [1, 10])
def test_a_sketch_narrower_than_the_parameters(params, added):
    model, batches, x = small_job(60, batch=2, hidden=80, inputs=3)
    settings = {"params": params, "solver": Sketch(48), "prior_std": 0.2}
    updated, refitted = both(model, batches, added=added, **settings)
    assert bool(pending(updated)) == (added == 1)
    assert distribution_of(updated)._solved.ridge < 0.9 * updated._predictor.form.scales.ridge
    assert_same(updated, refitted, x)
    assert updated.report.residuals == pytest.approx(refitted.report.residuals, rel=1e-8)


@pytest.mark.parametrize("largest", [1.5, 1e3, 1e9, 2.0**48])
@pytest.mark.parametrize("error", [1e-7, 1e-13])
def test_the_rule_for_an_inverse_square_root(largest, error):
    shifts, weights = correction.inverse_root_rule(largest, error)
    x = largest ** torch.linspace(0, 1, 500, dtype=torch.float64)
    found = (weights / (x[:, None] + shifts)).sum(1)
    assert (found * x.sqrt() - 1).abs().max() < max(error, 1e-11) and len(shifts) <= 60


@pytest.mark.parametrize(
    ("params", "solver", "hidden"),
    [("last_layer", Exact(), 64), ("all", Exact(), 40), ("all", Sketch(128), 40)],
)
def test_many_single_points_in_float32(params, solver, hidden):
    model, batches, x = small_job(230, outputs=1, batch=1, hidden=hidden, inputs=3)
    settings = {"params": params, "solver": solver, "prior_std": 1.0, "noise_std": 0.3}
    narrow = copy.deepcopy(model).float()
    posterior, most = fastlin.fit(narrow, batches[:30], "regression", **settings), 0
    for batch in batches[30:]:
        most = max(most, pending(posterior.update(batch)))
    basis = distribution_of(posterior).spectrum.basis
    assert 0 < most <= basis.shape[1] / 8
    assert_close(basis @ basis.T, torch.eye(len(basis)).double(), 1e-5)
    assert_same(posterior, fastlin.fit(model, batches, "regression", **settings), x, 1e-4)
    assert choices(posterior)["updates"] == [200]


@SOLVERS
def test_one_point_costs_no_decomposition_and_reads_no_old_data(solver):
    model, batches, x = small_job(100, outputs=1, batch=1)
    posterior = fastlin.fit(model, batches[:-2], "regression", solver=solver, **SCALES)
    posterior.update(batches[-2])
    seen = []
    hook = model.register_forward_hook(lambda _, inputs, output: seen.append(len(output)))
    with mock.patch("torch.linalg.eigh", side_effect=AssertionError):
        posterior.update(batches[-1])
        hook.remove()
        assert_dense(posterior, model, batches, x)
    assert seen == [1]


@SOLVERS
def test_a_repeated_point_and_one_with_no_gradient(solver):
    torch.manual_seed(0)
    model, x = nn.Linear(60, 1, bias=False).double(), torch.randn(43, 60).double()
    batches = [(row[None], row[:1]) for row in (*x[3:], x[3], 0 * x[3], x[3])]
    posterior = fastlin.fit(model, batches[:-3], "regression", solver=solver, **SCALES)
    for batch in batches[-3:]:
        posterior.update(batch)
    assert (pending(posterior), len(distribution_of(posterior).spectrum.basis)) == (
        3,
        40,
    )
    assert_dense(posterior, model, batches, x[:3])


@SOLVERS
@pytest.mark.parametrize("noise_std", [0, 1e-7])
def test_without_noise(solver, noise_std):
    model, batches, x = small_job(20, batch=1)
    updated, _ = both(model, batches, params="all", solver=solver, noise_std=noise_std)
    assert_dense(updated, model, batches, x, tolerance=1e-7)
    assert_close(updated.predict(batches[-1][0]).mean, batches[-1][1], 1e-7)


def test_data_that_come_to_determine_the_parameters_without_noise_warn():
    model, batches, _ = small_job(40, batch=10)
    settings = {"params": "last_layer", "prior_std": 1, "noise_std": 0}
    posterior = fastlin.fit(model, batches[:2], "regression", **settings)
    with pytest.warns(RuntimeWarning, match="there is no noise"):
        posterior.update(batches[2:])


@pytest.mark.parametrize("solver", [Exact(), Sketch(40)])
@pytest.mark.parametrize("added", [1, 10])
def test_a_head_whose_samples_are_not_held(solver, added, monkeypatch, tmp_path):
    monkeypatch.setattr(spectral, "MOST_HELD", 0)
    model, batches, x = small_job(40, outputs=5, batch=1, hidden=60)
    updated, refitted = both(model, batches, "classification", added, solver=solver, prior_std=0.1)
    assert distribution_of(updated)._held is None
    updated.save(tmp_path / "file")
    for posterior in updated, fastlin.load(tmp_path / "file", model):
        assert bool(pending(posterior)) == (added == 1)
        assert_same(posterior, refitted, x)


@SOLVERS
@PARAMS
def test_gradients_in_the_inputs(solver, params):
    model, batches, x = small_job(30, batch=1)
    gradients = []
    for posterior in both(model, batches, params=params, solver=solver):
        with torch.inference_mode():  # whatever it caches here must serve autograd later
            posterior.predict(x)
        prediction = posterior.predict(watched := x.clone().requires_grad_())
        total = prediction.variance.sum() + prediction.samples.square().sum()
        gradients += torch.autograd.grad(total, watched)
    assert_close(*gradients, 1e-9)


def test_new_data_that_require_grad_leave_no_graph():
    model, batches, x = small_job(30, batch=1)
    batches[-1] = tuple(part.clone().requires_grad_() for part in batches[-1])
    updated, refitted = both(model, batches, params="last_layer")
    assert not any(part.requires_grad for part in distribution_of(updated).spectrum.pending)
    assert_same(updated, refitted, x)


@pytest.mark.parametrize("solver", [Exact(rank=12), Exact(tolerance=0.02)])
def test_truncation_holds_and_errs_upward(solver):
    model, batches, x = small_job(30, batch=1)
    settings = {"params": "all", "solver": solver, **SCALES}
    posterior = fastlin.fit(model, batches[:2], "regression", **settings).update(batches[2:25])
    refitted = fastlin.fit(model, batches[:25], "regression", **settings)
    assert_same(posterior, refitted, x)
    assert posterior.report.residuals == pytest.approx(refitted.report.residuals, rel=1e-8)

    before = posterior.predict(batches[-1][0]).variance
    with pytest.warns(RuntimeWarning, match="not quite a refit"):
        posterior.update(batches[25:28])
    posterior.update(batches[28:])
    values = distribution_of(posterior).spectrum.eigenvalues
    assert len(values) == 12 if solver.rank else values[-1] >= 0.02 * values[0]
    exact = posterior_at(model, batches, x, **SCALES)[1]
    assert torch.linalg.eigvalsh(posterior.predict(x).covariance - exact).min() > 0
    assert posterior.predict(batches[-1][0]).variance.sum() < before.sum()


@SOLVERS
@PARAMS
def test_an_example_without_labels_adds_nothing(solver, params):
    model, batches, x = small_job(40, batch=2)
    inputs, labels = batches[-1]
    missing = inputs, np.ma.masked_array(labels.numpy(), [[False, False], [True, True]])
    settings = {"params": params, "solver": solver, **SCALES}
    posterior = fastlin.fit(model, batches[:-1], "regression", **settings).update(missing)
    assert_dense(posterior, model, [*batches[:-1], (inputs[:1], labels[:1])], x, NAMES[params])


@pytest.mark.parametrize(("params", "solver"), [("all", Sketch()), ("last_layer", Exact())])
@pytest.mark.parametrize("where", [0, -1], ids=["in the fit", "in the update"])
def test_some_of_an_example_s_labels_are_missing(params, solver, where):
    model, batches, x = small_job(40, batch=2)
    batches[where][1][0, 1] = torch.nan
    updated, refitted = both(model, batches, params=params, solver=solver)
    assert_same(updated, refitted, x)


def test_a_sketch_of_features_refuses_labels_that_differ_between_outputs():
    model, batches, _ = small_job(40, batch=2)
    batches[-1][1][0, 1] = torch.nan
    with pytest.raises(FastlinError, match="all its labels or none"):
        both(model, batches, params="last_layer", solver=Sketch())


def test_a_classifier_needs_no_labels():
    model, batches, x = small_job(30, batch=1)
    posterior = fastlin.fit(model, batches[:-1], "classification", **SCALES).update(batches[-1][0])
    assert_dense(posterior, model, batches, x, NAMES["last_layer"])


@SOLVERS
@PARAMS
@pytest.mark.parametrize("function", [False, True], ids=["tensor", "function"])
def test_a_noise_for_each_output(solver, params, function, tmp_path):
    model, batches, x = small_job(30, batch=2)
    noise = (lambda out: 0.2 + out.abs()) if function else torch.tensor([0.1, 0.5])
    settings = {"params": params, "solver": solver, "prior_std": 0.7, "noise_std": noise}
    fastlin.fit(model, batches[:-1], "regression", **settings).save(tmp_path / "file")
    posterior = fastlin.load(tmp_path / "file", model, noise_std=noise if function else None)
    refitted = fastlin.fit(model, batches, "regression", **settings)
    assert_same(posterior.update(batches[-1]), refitted, x)
    assert posterior.noise_std == pytest.approx(refitted.noise_std, rel=1e-9)


def test_the_scales_that_the_fit_chose_for_each_output_are_kept():
    model, batches, x = small_job(200, batch=20, inputs=2)
    with torch.no_grad():
        batches = [(x, model(x) + y * torch.tensor([0.05, 0.5])) for x, y in batches]
    posterior = fastlin.fit(model, batches[:-1], "regression")
    scales, form = posterior._predictor.likelihood.scales, posterior._predictor.form.scales
    assert scales.noise is not None and scales.gain is None
    settings = {"prior_std": form.prior_std, "noise_std": form.noise_std * scales.noise}
    refitted = fastlin.fit(model, batches, "regression", **settings)
    assert_close(
        posterior.update(batches[-1]).predict(x).covariance, refitted.predict(x).covariance, 1e-8
    )


@SOLVERS
@pytest.mark.parametrize("task", ["regression", "classification"])
def test_calibration_before_and_after(solver, task):
    model, batches, x = small_job(90, batch=1, inputs=3)
    if task == "classification":
        batches = [(x, y.argmax(1)) for x, y in batches]
    training, held_out = batches[:50], batches[50:]
    settings = {"params": "all", "solver": solver, **SCALES}
    posterior = fastlin.fit(model, training[:-2], task, **settings).calibrate(held_out)
    scales = posterior.prior_std, posterior.noise_std
    assert scales != tuple(SCALES.values()) and posterior._predictor.likelihood.scales.shift == 1
    posterior.update(training[-2:])
    assert (posterior.prior_std, posterior.noise_std) == scales and pending(posterior)
    assert_dense(posterior, model, training, x)

    refitted = fastlin.fit(model, training, task, **settings)
    for each in posterior, refitted:
        each.calibrate(held_out + training[-2:])
    assert_same(posterior, refitted, x, 1e-6)
    assert choices(posterior)["repeats"] == [4] * (task == "regression")


@SOLVERS
@PARAMS
def test_saving_between_updates(solver, params, tmp_path):
    model, batches, x = small_job(50, batch=1)
    settings = {"params": params, "solver": solver, **SCALES}
    posterior = fastlin.fit(model, batches[:-3], "regression", **settings)
    for batch in batches[-3:]:
        posterior.save(tmp_path / "file")
        posterior = fastlin.load(tmp_path / "file", model).update(batch)
    assert pending(posterior) >= 3 and choices(posterior)["updates"] == [3]
    refitted = fastlin.fit(model, batches, "regression", **settings)
    assert_same(posterior, refitted, x)
    assert_same(pickle.loads(pickle.dumps(posterior)), refitted, x)
    assert torch.equal(posterior._record.examples, refitted._record.examples)


def test_a_file_in_format_1(tmp_path):
    model, x = saved.model(), saved.new_inputs()
    posterior = fastlin.load(saved.FOLDER / "exact-1.safetensors", model)
    settings = {
        "params": "last_layer",
        "samples": 3,
        "seed": distribution_of(posterior).seed,
    }
    settings |= {"prior_std": posterior.prior_std, "noise_std": posterior.noise_std}
    posterior.update(new := (x / 3, x[:, :2])).save(tmp_path / "file")
    refitted = fastlin.fit(model, [*saved.batches(), new], "regression", **settings)
    assert_same(fastlin.load(tmp_path / "file", model), refitted, x, 1e-7)
    assert choices(posterior)["solver"] == ["Exact"] and choices(posterior)["rows"] == [12]
    assert len(posterior._record.examples) == 2


def test_a_sketch_whose_file_has_no_totals(monkeypatch):
    model, x = saved.wide_model(), saved.new_inputs()
    posterior = fastlin.load(path := saved.FOLDER / "sketch-2.safetensors", model)
    assert "squares" not in files.read(path, "posterior")[0]["sketch"]["spectrum"]
    widest = sketch.widest
    monkeypatch.setattr(sketch, "widest", lambda *args: widest(*args[:4], spread=False))
    expected = saved.fit_sketch().update(new := (x / 3, x[:, :2]))
    assert_same(posterior.update(new), expected, x)
    assert posterior.report.residuals == pytest.approx(expected.report.residuals, rel=1e-6)


@PARAMS
def test_a_sketch_narrows_as_its_rows_grow(params, monkeypatch):
    monkeypatch.setattr(sketch, "_WIDTHS", ((30, 256), (60, 128), (float("inf"), 64)))
    model, batches, x = small_job(70, outputs=1, batch=1, hidden=4000, inputs=6)
    settings = {"params": params, "solver": Sketch(), "prior_std": 0.02, "noise_std": 0.5}
    posterior = fastlin.fit(model, batches[:30], "regression", **settings)
    assert posterior._predictor.form.subspace.matrix.width == 256
    for new, width, rows in (batches[30], 128, 31), (batches[31:], 64, 70):
        chosen = choices(posterior.update(new))
        assert chosen["width"] == [width] and chosen["rows"] == [rows]
    assert_same(posterior, fastlin.fit(model, batches, "regression", **settings), x)


@PARAMS
@pytest.mark.parametrize("container", [list, iter])
def test_a_chosen_exact_gives_way_to_a_sketch(params, container, monkeypatch):
    monkeypatch.setattr(update, "_LARGEST_SIDE", 40)
    monkeypatch.setattr(sketch, "_WIDTHS", ((30, 256), (float("inf"), 128)))
    model, batches, x = small_job(60, outputs=1, batch=2, hidden=300, inputs=3)
    settings = {"params": params, "prior_std": 0.1, "noise_std": 0.5}
    posterior = fastlin.fit(model, batches[:10], "regression", **settings)
    assert isinstance(posterior.update(container(batches[10:19]))._predictor.form.subspace, Full)
    assert type(posterior.update(container(batches[19:]))._predictor.form.subspace) is Hashed
    assert choices(posterior)["width"] == [128] and choices(posterior)["rows"] == [60]
    assert_same(
        posterior, fastlin.fit(model, batches, "regression", solver=Sketch(), **settings), x
    )
    given, _ = both(model, batches, added=20, solver=Exact(), **settings)
    assert isinstance(given._predictor.form.subspace, Full)


def test_a_given_exact_that_would_outgrow_its_memory_is_refused_at_once():
    model, batches, _ = small_job(600, batch=2, hidden=200)
    settings = {"params": "all", "solver": Exact(), "memory": "20MB", **SCALES}
    posterior, seen = fastlin.fit(model, batches[:2], "regression", **settings), []
    model.register_forward_hook(lambda *_: seen.append(1))
    with pytest.raises(FastlinError, match=r"1,200 rows.*Use fastlin.Sketch\(\) in a new fit"):
        posterior.update(batches[2:])
    assert 0 < len(seen) < 5


@pytest.mark.parametrize("task", ["regression", "classification"])
@pytest.mark.parametrize("added", [1, 15])
def test_random_rows_take_the_signs_that_a_refit_gives_them(task, added, monkeypatch, tmp_path):
    monkeypatch.setattr(sketch, "_ROWS_FOR_MEAN", 1)
    monkeypatch.setattr(sketch, "_FEW_OUTPUTS", 0)
    monkeypatch.setattr(sketch, "_ROWS", 1)
    model, batches, x = small_job(160, outputs=20, batch=2, hidden=8, inputs=3)
    settings = {"params": "all", "solver": Sketch(96), "prior_std": 0.1, "noise_std": 0.6}
    posterior = fastlin.fit(model, batches[: -added - 1], task, **settings)
    posterior.update(batches[-added - 1]).save(tmp_path / "file")
    posterior = fastlin.load(tmp_path / "file", model).update(batches[-added:])
    refitted = fastlin.fit(model, batches, task, **settings)
    assert choices(posterior)["rows"] == [160] and choices(posterior)["outputs"] == [3200]
    assert bool(pending(posterior)) == (added == 1)
    assert_same(posterior, refitted, x)
    if task == "regression":
        held_out = torch.randn(40, 3).double(), torch.randn(40, 20).double()
        assert_same(posterior.calibrate(held_out), refitted.calibrate(held_out), x, 1e-7)


def test_random_rows_after_exact_ones(monkeypatch):
    monkeypatch.setattr(sketch, "_ROWS_FOR_MEAN", 6)
    monkeypatch.setattr(sketch, "_FEW_OUTPUTS", 0)
    model, batches, x = small_job(240, outputs=20, batch=20, hidden=8, inputs=3)
    batches = [(x, model(x).detach() + x[:, :1] + y / 10) for x, y in batches]
    settings = {"params": "all", "solver": Sketch(), **SCALES}
    posterior = fastlin.fit(model, batches[:4], "regression", **settings)
    assert distribution_of(posterior).unmixed is None
    chosen = choices(posterior.update(batches[4:]))
    assert chosen["rows"] < chosen["outputs"] == [4800]
    expected = fastlin.fit(model, batches, "regression", **settings | {"solver": Exact()})
    refitted, x = fastlin.fit(model, batches, "regression", **settings), batches[0][0] + 1
    got, expected, random = (each.predict(x) for each in (posterior, expected, refitted))
    assert 0.9 < (got.variance / expected.variance).median() < 1.1
    assert (got.mean - expected.mean).norm() < (random.mean - expected.mean).norm()
    assert_close(
        distribution_of(posterior).unmixed.exact,
        distribution_of(refitted).unmixed.exact,
        1e-9,
    )


@pytest.mark.parametrize(
    ("task", "given", "words"),
    [
        ("regression", {"noise_std": 0.02}, "which errs wide"),
        ("classification", {"prior_std": 1.0}, "noise_std raised"),
        ("regression", {"prior_std": 1.0, "noise_std": 0.02}, "cannot resolve noise_std=0.02"),
    ],
)
def test_a_sketch_that_is_outgrown_does_as_a_fit_does(task, given, words):
    model, batches, x = small_job(100, outputs=1, batch=1, hidden=60)
    settings = {"params": "all", "solver": Sketch(48)}
    posterior = fastlin.fit(model, batches[:20], task, **settings, **given)
    before = posterior.prior_std, posterior.noise_std
    with pytest.warns(RuntimeWarning, match=words):
        posterior.update(batches[20:95])
    for batch in batches[95:]:  # with no more warnings
        posterior.update(batch)
    assert pending(posterior) and len(choices(posterior)["update_warning"]) == 1
    scales = {"prior_std": posterior.prior_std, "noise_std": posterior.noise_std}
    assert scales | given == scales and (tuple(scales.values()) == before) == (task == "regression")
    if task == "classification":
        refitted = fastlin.fit(model, batches, task, **settings, **scales)
    else:
        with pytest.warns(RuntimeWarning, match=words):
            refitted = fastlin.fit(model, batches, task, **settings, **scales)
    if choices(posterior)["fitted_shift"]:  # which a fit at given scales does not have
        assert_close(posterior.predict(x).covariance, refitted.predict(x).covariance, 1e-8)
    else:
        assert_same(posterior, refitted, x, 1e-8)


def test_a_sketch_that_was_narrowed_for_its_first_data_warns_as_it_fills(monkeypatch):
    monkeypatch.setattr(sketch, "_FIRST_TRIED", 32)
    model, batches, _ = small_job(90, outputs=1, batch=1, hidden=60)
    batches[:60] = [(x / 1e4, y) for x, y in batches[:60]]
    posterior = fastlin.fit(model, batches[:60], "regression", solver=Sketch(), **SCALES)
    assert choices(posterior)["width"] == [32] and choices(posterior)["width_for"] == ["freedom"]
    posterior.update(batches[60:65])
    with pytest.warns(RuntimeWarning, match="fill over half of a sketch of width 32"):
        posterior.update(batches[65:80])


@SOLVERS
@pytest.mark.parametrize("name", ["cnn", "hand_written_attention", "bag_of_words"])
def test_one_example_for_the_last_layer_of_other_models(solver, name):
    model, inputs = build(name)
    x = inputs(9)
    updated, refitted = both(model, [(x[:6],), (x[6:7],)], "multilabel", solver=solver)
    assert distribution_of(updated).spectrum.head == distribution_of(refitted).spectrum.head
    assert_same(updated, refitted, x[7:])


def interrupted(batches):
    yield from batches
    raise KeyboardInterrupt


@SOLVERS
@PARAMS
def test_a_failed_update_changes_nothing(solver, params):
    model, batches, x = small_job(70, batch=1)
    settings = {"params": params, "solver": solver, **SCALES}
    posterior = fastlin.fit(model, batches[:49], "regression", **settings).update(batches[49])
    new, (inputs, labels) = batches[50:], batches[-1]
    before, state = posterior.predict(x), dict(vars(posterior))
    faults = [
        (iter([*new, (inputs * torch.nan, labels)]), "NaN"),
        (iter([*new, (inputs, labels * torch.inf)]), "NaN or infinite"),
        ([*new, (inputs, labels[:, :1])], "Reshape them"),
        ((inputs[:, :5], labels), "shape"),
        (inputs, "labels"),
        ([], "empty"),
        ((inputs[:0], labels[:0]), "empty"),
        ((inputs, torch.full_like(labels, torch.nan)), "Every label is masked"),
    ]
    for data, words in faults:
        with pytest.raises(FastlinError, match=words):
            posterior.update(data)
    with pytest.raises(KeyboardInterrupt):
        posterior.update(interrupted(new))
    with mock.patch.object(Decomposition, "finish", side_effect=MemoryError):
        with pytest.raises(MemoryError):
            posterior.update(new)
    assert all(vars(posterior)[name] is state[name] for name in ("_predictor", "_record", "report"))
    after = posterior.predict(x)
    assert torch.equal(after.samples, before.samples) and torch.equal(
        after.variance, before.variance
    )
    assert_dense(posterior.update(new), model, batches, x, NAMES[params])


@SOLVERS
def test_a_gradient_that_is_not_finite_is_refused(solver):
    class Root(nn.Linear):
        def forward(self, x):
            return super().forward(x).abs().sqrt()

    model, x = Root(40, 1, bias=False), torch.randn(30, 40)
    posterior = fastlin.fit(model, x, "multilabel", params="all", solver=solver)
    with pytest.raises(FastlinError, match="NaN or infinite"):
        posterior.update(0 * x[:1])


def test_other_weights_and_reordered_columns_are_refused():
    import pandas as pd

    model, batches, _ = small_job(10, batch=10, inputs=2)
    frame, y = pd.DataFrame(batches[0][0].numpy(), columns=["a", "b"]), batches[0][1]
    posterior = fastlin.fit(model, (frame, y), "regression", **SCALES)
    with pytest.raises(FastlinError, match="another order"):
        posterior.update((frame[["b", "a"]], y))
    model[0].bias.data += 1
    with pytest.raises(FastlinError, match="not the ones"):
        posterior.update((frame, y))


@pytest.mark.parametrize("solver", [fastlin.SGD(), fastlin.Projection()])
def test_the_samplers_refuse(solver):
    model, batches, _ = small_job()
    posterior = fastlin.fit(model, batches, "regression", solver=solver, **SCALES)
    with pytest.raises(FastlinError, match="holds only samples"):
        posterior.update(batches)


@SOLVERS
@pytest.mark.parametrize("added", [1, 20])
def test_a_shallow_copy_is_updated_alone(solver, added):
    model, batches, x = small_job(80, batch=1)
    posterior = fastlin.fit(model, batches[:50], "regression", solver=solver, **SCALES)
    posterior.update(batches[50:51])
    before, words = posterior.predict(x), posterior._record.explanation
    other = copy.copy(posterior).update(batches[51 : 51 + added])
    assert (other.predict(x).variance < before.variance).all()
    assert torch.equal(posterior.predict(x).samples, before.samples)
    assert torch.equal(posterior.predict(x).variance, before.variance)
    assert posterior._record.explanation == words
