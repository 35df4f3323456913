"""The joint covariance and its gradient in the inputs, against a dense Gaussian process."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.flop_counter import FlopCounterMode

import fastlin
from fastlin import Exact, FastlinError, Projection, Sketch
from fastlin._forms import spectral
from fastlin._predict import followed_rows
from tests.helpers.gaussian_process import NAMES, small_job, stacked
from tests.helpers.oracle import ANY_PROGRESS
from tests.helpers.support import assert_close, distribution_of, offsets_of
from tests.helpers.zoo import Net, build, floats

pytestmark = ANY_PROGRESS
PRIOR, NOISE = 0.7, 0.3


def followed_jacobian(model, x, names=None):
    """The output and the Jacobian, both as functions of `x`."""
    parameters = [p for name, p in model.named_parameters() if names is None or name in names]
    output = model(x).flatten()
    rows = [
        torch.autograd.grad(entry, parameters, create_graph=True, materialize_grads=True)
        for entry in output
    ]
    return output, torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])


def dense_covariance(model, batches, x, names=None):
    _, J = stacked(model, batches, names)
    _, new = followed_jacobian(copy.deepcopy(model).eval(), x, names)
    cross = PRIOR**2 * new @ J.T
    kernel = PRIOR**2 * J @ J.T + NOISE**2 * torch.eye(len(J), dtype=J.dtype)
    return PRIOR**2 * new @ new.T - cross @ torch.linalg.solve(kernel, cross.T)


def blocks_of(matrix, sets):
    return matrix.view(sets, len(matrix) // sets, sets, -1).diagonal(0, 0, 2).movedim(-1, 0)


def assert_same_gradient(got, expected, x, tolerance=1e-9):
    weights = torch.randn_like(expected)  # not symmetric
    assert_close(got.detach(), expected.detach(), tolerance)
    mine, theirs = (torch.autograd.grad(v, x, weights.to(v), True)[0] for v in (got, expected))
    assert_close(mine, theirs, tolerance)


def fit(model, batches, task="regression", **settings):
    return fastlin.fit(model, batches, task, prior_std=PRIOR, noise_std=NOISE, **settings)


@pytest.mark.parametrize("piece", [None, 5, 1], ids=["at once", "divided", "row by row"])
@pytest.mark.parametrize("params", NAMES)
@pytest.mark.parametrize("solver", [Exact(), Sketch()], ids=["Exact", "Sketch"])
def test_covariances_and_their_gradients(solver, params, piece, monkeypatch):
    model, batches, _ = small_job(outputs=3, hidden=8, inputs=4)
    posterior = fit(model, batches, params=params, solver=solver)
    if piece:
        monkeypatch.setattr(
            followed_rows, "_ENTRIES", piece * posterior._predictor.form.subspace.n_params
        )
    x = floats(4)(6).requires_grad_()
    p, expected = posterior.predict(x), dense_covariance(model, batches, x, NAMES[params])
    assert_same_gradient(p.covariance, expected, x)
    assert_same_gradient(p.variance.flatten(), expected.diagonal(), x)
    assert_same_gradient(p.covariances(2), blocks_of(expected, 3), x)
    assert_same_gradient(p.covariances(2)[1], blocks_of(expected, 3)[1], x)
    assert_same_gradient(p.variance[::2, 1], expected.diagonal()[1::6], x)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("solver", [Exact(), Sketch()], ids=["Exact", "Sketch"])
def test_a_head_whose_samples_are_not_held(solver, monkeypatch):
    monkeypatch.setattr(spectral, "MOST_HELD", 0)
    model, batches, _ = small_job(outputs=5, hidden=8, inputs=4)
    batches = [(x, None) for x, _ in batches]
    posterior = fit(model, batches, "classification", solver=solver)
    assert distribution_of(posterior)._held is None
    x = floats(4)(3).requires_grad_()
    expected = dense_covariance(model, batches, x, NAMES["last_layer"])
    assert_same_gradient(posterior.predict(x).covariance, expected, x)


def test_a_covariance_of_samples():
    model, batches, x = small_job()
    posterior = fit(model, batches, params="all", solver=Projection())
    _, J = followed_jacobian(model, x.requires_grad_())
    expected = (J @ offsets_of(posterior)[:10].T).cov()
    assert_same_gradient(posterior.predict(x).covariance, expected, x)
    assert_same_gradient(posterior.predict(x).covariances(1), blocks_of(expected, 3), x)


@pytest.mark.parametrize("outputs", [3, 40], ids=["with every row", "partly from samples"])
def test_a_narrow_sketch_against_finite_differences(outputs):
    model, batches, x = small_job(outputs=outputs, hidden=6, inputs=3)
    data = [(x, None) for x, _ in batches]
    posterior = fastlin.fit(model, data, "classification", params="all", solver=Sketch(16))
    assert torch.autograd.gradcheck(
        lambda x: posterior.predict(x).covariance, x.requires_grad_(), fast_mode=True
    )


def test_each_outputs_own_scale():
    model, _, x = small_job(hidden=6, inputs=3)
    inputs = floats(3)(200)
    y = model(inputs).detach() + torch.randn(200, 2) * torch.tensor([0.01, 1.0])
    posterior = fastlin.fit(model, (inputs, y), "regression", params="last_layer")
    gain = posterior._predictor.likelihood.scales.gain
    assert gain[1] > 10 * gain[0]
    p = posterior.predict(x.requires_grad_())
    assert_same_gradient(p.covariance.diagonal(), p.variance.flatten(), x)
    assert torch.autograd.gradcheck(lambda x: posterior.predict(x).covariance, x, atol=1e-9)


#: Whether each example gets its own gradient from one pass, where that matters.
MODELS = {
    **dict.fromkeys(["mlp", "cnn", "used_twice", "two_heads"], True),
    **dict.fromkeys(["segmentation", "per_position", "sigmoid_after", "lone_linear"], True),
    **dict.fromkeys(["batch_statistics", "centred_on_the_batch", "branching", "gru"], False),
    **dict.fromkeys(["checkpointed", "sorted_inside", "conv1d", "derived_weights"], None),
}


@pytest.fixture
def separate_passes(monkeypatch):
    """The passes in which each example had its own gradient."""
    made, real = [], followed_rows.SeparatePass.vjp
    monkeypatch.setattr(followed_rows.SeparatePass, "vjp", lambda *a: made.append(a) or real(*a))
    return made


@pytest.mark.parametrize("params", ["all", "last_layer"])
@pytest.mark.parametrize("name", MODELS)
def test_other_models(name, params, separate_passes):
    model, inputs = build(name)
    batches = [(inputs(3), None)]
    posterior = fit(model, batches, "multilabel", params=params, solver=Exact())
    x = inputs(3).requires_grad_()
    expected = dense_covariance(model, batches, x, posterior._predictor.bound.binding.parameters)
    p = posterior.predict(x)
    assert_same_gradient(p.covariance, expected, x, 1e-8)
    assert_same_gradient(p.variance.flatten(), expected.diagonal(), x, 1e-8)
    assert MODELS[name] in (None, bool(separate_passes))


def _per_position(m, x):
    return m.head(m.a(x[:, None] * m.query.detach()).relu_().tanh().sum(1))


#: Forward passes, and whether all that they do with their weights is to call a layer on the data.
LINEAR = {
    "twice": (lambda m, x: m.head(m.a(m.a(x).tanh()).sin()), True),
    "unused": (lambda m, x: m.head(x.sin()), True),
    "in place, at each position": (_per_position, True),
    "in a product too": (lambda m, x: m.head(m.a(x).tanh() @ m.a.weight), False),
    "on as many constants as examples": (
        lambda m, x: m.head((x * m.a(m.query).sum(0)).sin()),
        False,
    ),
}


@pytest.mark.parametrize("name", LINEAR)
def test_linear_layers_need_no_vmap(name, monkeypatch, separate_passes):
    forward, only_layers = LINEAR[name]
    model = Net(forward, a=nn.Linear(4, 4), head=nn.Linear(4, 2)).double()
    model.query, calls, vmap = floats(4)(3).requires_grad_(), [], torch.func.vmap
    batches, x = [(floats(4)(5), None)], floats(4)(3).requires_grad_()
    p = fit(model, batches, "multilabel", params="all", solver=Exact()).predict(x)
    monkeypatch.setattr(torch.func, "vmap", lambda f: calls.append(f) or vmap(f))
    assert_same_gradient(p.covariance, dense_covariance(model, batches, x), x)
    assert bool(separate_passes and not calls) == only_layers


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_statistic_that_was_first_read_without_gradients_has_them_later(mode):
    model, batches, x = small_job()
    p = fit(model, batches, params="all").predict(x.requires_grad_())
    with mode():
        assert not p.variance.requires_grad
    assert_same_gradient(p.variance.flatten(), dense_covariance(model, batches, x).diagonal(), x)


@pytest.mark.parametrize("entries", [1 << 22, 62], ids=["at once", "two rows at a time"])
def test_a_model_that_counts_its_examples_is_not_taken_in_parts(entries, monkeypatch):
    monkeypatch.setattr(followed_rows, "_ENTRIES", entries)
    parts = {"a": nn.Linear(4, 5), "head": nn.Linear(5, 1)}
    model = Net(lambda m, x: m.head((m.a(x) / len(x)).tanh()), **parts).double()
    batches, x = [(floats(4)(3), None)], floats(4)(3).requires_grad_()
    p = fit(model, batches, "classification", params="all").predict(x)
    assert_same_gradient(p.covariance, dense_covariance(model, batches, x), x)


def test_a_pruned_model_is_left_usable(separate_passes):
    model, batches, x = small_job()
    prune.l1_unstructured(model[0], "weight", 0.5)
    posterior = fit(model, batches, params="all")
    assert torch.autograd.gradcheck(
        lambda x: posterior.predict(x).covariance, x.requires_grad_(), fast_mode=True
    )
    posterior.predict(x).covariance.sum().backward()
    assert separate_passes
    assert torch.equal(model[0].weight, model[0].weight_orig * model[0].weight_mask)


def test_a_float32_model_with_float64_inputs():
    model, batches, x = small_job()
    expected = dense_covariance(model, batches, x.requires_grad_())
    p = fit(model.float(), batches, params="all").predict(x)
    assert p.covariance.dtype == torch.float32
    assert p.covariances(3, dtype=torch.float64).dtype == torch.float64
    assert_same_gradient(p.covariances(3, dtype=torch.float64)[0], expected, x, 1e-4)


@pytest.mark.parametrize("coupled", [False, True])
def test_the_work_is_in_proportion_to_the_sets(coupled):
    model, batches, _ = small_job(outputs=1)
    if coupled:  # by a call that is not known to keep the examples apart
        model = Net(lambda m, x: m.body(x.where(x > -100, 0)), body=model)
    posterior = fit(model, batches, params="all")

    def work(sets):
        x = floats(12)(4 * sets).requires_grad_()
        with FlopCounterMode(display=False) as counter:
            posterior.predict(x, batch_size=16).covariances(4).sum().backward()
        return counter.get_total_flops()

    work(4)
    assert 3.5 < work(64) / work(16) < 4.1


def test_what_is_refused():
    model, batches, x = small_job()
    posterior = fit(model, batches)
    p = posterior.predict(x.requires_grad_())
    with pytest.raises(FastlinError, match="size=2 must divide the number of examples, 3"):
        p.covariances(2)
    with pytest.raises(FastlinError, match="size"):
        p.covariances(0)
    with pytest.raises(FastlinError, match="dtype"):
        p.covariances(1, dtype=torch.int64)
    with pytest.raises(FastlinError, match="first derivatives only"):
        torch.autograd.grad(p.covariance.sum(), x, create_graph=True)
    with torch.no_grad():
        x += 1
    with pytest.raises(FastlinError, match="changed in place"):
        p.covariance.sum().backward()
