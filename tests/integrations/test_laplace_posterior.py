"""The matrix-free posterior against laplace-torch's full one."""

import copy
import inspect
import io
import pickle
import sys

import pytest
import torch
from laplace import Laplace
from laplace.baselaplace import ParametricLaplace
from laplace.curvature import CurvlinopsEF
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fastlin import FastlinError, Sketch
from fastlin._runtime.checksum import checksum
from fastlin._solvers import auto
from fastlin.integrations.laplace import FastlinGGN, FastlinLaplace, _one_pass
from fastlin.integrations.laplace._one_pass import OnePass
from tests.helpers.oracle import Loader
from tests.helpers.support import assert_close, prior
from tests.helpers.zoo import Net, build

pytestmark = [
    pytest.mark.filterwarnings("ignore:By default `link_approx`"),
    pytest.mark.usefixtures("float64"),
]


def setting(likelihood, examples=16):
    model, inputs = build("mlp")
    x = inputs(examples)
    y = torch.rand(examples, 3, dtype=torch.float64)
    if likelihood not in ("regression", "bernoulli"):
        y = y.argmax(1)
        y[::5] = -100
    return model, DataLoader(TensorDataset(x, y), 10, shuffle=True), inputs(4)


@pytest.fixture
def iterative(monkeypatch):
    """As where a sketch cannot meet the tolerance."""
    monkeypatch.setattr(OnePass, "serves", lambda *_: False)


def both(likelihood, shared=None, **own):
    model, loader, x = setting(likelihood)
    ours = Laplace(model, likelihood, "all", "fastlin", **(shared or {}), **own)
    full = Laplace(copy.deepcopy(model), likelihood, "all", "full", **(shared or {}))
    for la in (ours, full):
        la.fit(loader)
    return ours, full, x


def solved(ours, full):
    """The draws that an exact solver would give for the same noise."""
    noise = prior(ours.samples, ours.n_params, 1.0) * full.prior_precision_diag.sqrt()
    noise += full._H_factor**0.5 * ours._precision.sketch()
    return torch.linalg.solve(full.posterior_precision, noise.T).T


CASES = [
    ("regression", {"sigma_noise": 0.3, "temperature": 2.0, "prior_precision": 0.5}),
    ("classification", {"prior_precision": torch.linspace(0.01, 0.1, 6, dtype=torch.float64)}),
    (nn.CrossEntropyLoss(torch.tensor([1, 4, 0.5], dtype=torch.float64)), {"prior_precision": 0.1}),
    ("bernoulli", {"prior_precision": 0.1}),
]


def assert_same(ours, full, x, tolerance):
    for joint in (False, True):
        got, expected = (la._glm_predictive_distribution(x, joint) for la in (ours, full))
        assert_close(got[0], expected[0], 1e-10)
        assert_close(got[1], expected[1], tolerance)
    assert_close(ours.log_det_ratio, full.log_det_ratio, tolerance)


@pytest.mark.parametrize(("likelihood", "shared"), [CASES[0], ("classification", {}), *CASES[2:]])
def test_one_pass_gives_the_full_posterior_at_any_scalar_prior(likelihood, shared):
    ours, full, x = both(likelihood, shared)
    assert (ours.n_data, ours.n_obs, ours.n_outputs) == (full.n_data, full.n_obs, full.n_outputs)
    J = full.backend.jacobians(x)[0]
    for scale in (1, 1e-3, 1e5):
        ours.prior_precision = full.prior_precision = scale * full.prior_precision
        assert_same(ours, full, x, 1e-7)
        assert_close(ours.log_marginal_likelihood(), full.log_marginal_likelihood(), 1e-8)
        assert_close(ours.functional_variance(J), full.functional_variance(J), 1e-7)
    ours.prior_precision = full.prior_precision = torch.full((6,), 0.1)  # a scalar in all but shape
    whitened = (ours.sample(1024) - full.mean) @ torch.linalg.cholesky(full.posterior_precision)
    spectrum = torch.linalg.eigvalsh(whitened.T @ whitened / 1024)
    assert 0.44 < spectrum[0] and spectrum[-1] < 1.8
    assert "Passes      1\n" in ours.explain()


@pytest.mark.parametrize("solver", ["factored kernel", "Sketch"])
def test_larger_networks_take_one_pass_too(solver, monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(30, 48), nn.Tanh(), nn.Linear(48, 3))
    x, y = torch.randn(204, 30), torch.randint(3, (200,))
    loader, calls = DataLoader(TensorDataset(x[4:], y), 100), []
    if solver == "Sketch":
        monkeypatch.setattr(_one_pass, "Auto", lambda: Sketch(1024))
    else:
        monkeypatch.setattr(auto, "_TRIVIAL_BASIS", 1)
    ours = FastlinLaplace(model, "classification")
    full = Laplace(copy.deepcopy(model), "classification", "all", "full", backend=FastlinGGN)
    ours.fit(loader)
    full.fit(loader)
    hook, slopes = model.register_forward_hook(lambda *_: calls.append(1)), []
    for la in ours, full:
        la.prior_precision = given = torch.tensor([5.0], requires_grad=True)
        slopes += torch.autograd.grad(la.log_det_ratio, given)
        la.prior_precision = 5.0
    assert_close(*slopes, 0.02 if solver == "Sketch" else 1e-8)
    assert_close(ours.log_det_ratio, full.log_det_ratio, 0.01)
    hook.remove()
    assert_same(ours, full, x[:4], 0.15 if solver == "Sketch" else 1e-7)
    assert solver in ours.explain() and not calls

    loaded = FastlinLaplace(copy.deepcopy(model), "classification")
    torch.save(ours.state_dict(), file := io.BytesIO())
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    loaded.prior_precision = ours.prior_precision = 20.0
    assert_close(loaded(x[:4]), ours(x[:4]), 1e-10)
    ours.tolerance = 0.01
    ours(x[:4])
    assert ("Passes      1\n" in ours.explain()) == (solver != "Sketch")


@pytest.mark.usefixtures("iterative")
@pytest.mark.parametrize(("likelihood", "shared"), CASES)
def test_many_draws_give_the_full_posterior(likelihood, shared):
    """1024 draws leave a standard error of 4.4% in a variance."""
    ours, full, x = both(likelihood, shared, samples=1024)
    assert (ours.n_data, ours.n_obs, ours.n_outputs) == (full.n_data, full.n_obs, full.n_outputs)
    assert_close(ours.log_likelihood, full.log_likelihood, 1e-10)
    assert_same(ours, full, x, 0.15)
    whitened = ours._offsets() @ torch.linalg.cholesky(full.posterior_precision)
    spectrum = torch.linalg.eigvalsh(whitened.T @ whitened / 1024)  # (1 +- sqrt(93 / 1024))^2
    assert 0.44 < spectrum[0] and spectrum[-1] < 1.8
    assert_close(ours.log_det_ratio, full.log_det_ratio, 0.04)


@pytest.mark.parametrize(("likelihood", "shared"), CASES[:2])
@pytest.mark.parametrize("tolerance", [0.3, 1e-7])
@pytest.mark.usefixtures("iterative")
def test_the_tolerance_bounds_the_error_as_hyperparameters_change(likelihood, shared, tolerance):
    ours, full, _ = both(likelihood, shared, samples=5, tolerance=tolerance)
    for scale in (1, 0.1, 100):
        ours.prior_precision = full.prior_precision = scale * full.prior_precision
        error = (ours._offsets() - solved(ours, full)) @ torch.linalg.cholesky(
            full.posterior_precision
        )
        assert torch.linalg.matrix_norm(error, 2) / 5**0.5 <= tolerance


@pytest.mark.usefixtures("iterative")
def test_float32_is_solved_as_well():
    model, loader, _ = setting("regression")
    full = Laplace(copy.deepcopy(model), "regression", "all", "full", sigma_noise=0.03)
    ours = Laplace(model.float(), "regression", "all", "fastlin", sigma_noise=0.03, samples=8)
    for la in (ours, full):
        la.fit(loader)
    error = (ours._offsets() - solved(ours, full)) @ torch.linalg.cholesky(full.posterior_precision)
    assert torch.linalg.matrix_norm(error, 2) / 8**0.5 <= 0.1
    ours.sigma_noise, ours.max_passes = 1e-6, 3
    ours.fit(loader)
    with pytest.warns(RuntimeWarning) as caught:
        ours.sample(1)
    assert "convert the model to float64" in str(caught[0].message)


@pytest.mark.parametrize("tolerance", [0.3, 1e-3])
@pytest.mark.usefixtures("iterative")
def test_the_log_determinant_and_its_gradients_are_those_of_its_probes(tolerance):
    ours, full, _ = both("regression", samples=4, tolerance=tolerance)
    values, vectors = torch.linalg.eigh(full.H)
    values = values.clamp_min(1e-30)
    for precision in (10.0, 0.1):
        given = [torch.tensor(v, dtype=torch.float64, requires_grad=True) for v in (precision, 0.5)]
        ours.prior_precision, ours.sigma_noise = given
        logs = (values / (given[0] * given[1] ** 2)).log1p()
        expected = ((ours._precision.sketch() @ vectors).square() * logs / values).sum(1).mean()
        got = ours.log_det_ratio
        assert_close(got.detach(), expected.detach(), tolerance**2)
        slopes = (torch.stack(torch.autograd.grad(value, given)) for value in (got, expected))
        assert_close(*slopes, tolerance**2)


def test_tuning_the_prior():
    ours, full, _ = both("classification")
    for la in (ours, full):
        la.optimize_prior_precision(n_steps=30)
    assert_close(ours.prior_precision, full.prior_precision, 1e-6)
    with pytest.raises(FastlinError, match="prior_structure='scalar'"):
        ours.optimize_prior_precision(prior_structure="layerwise")
    validation = setting("classification", 6)[1]
    ours.optimize_prior_precision(method="gridsearch", val_loader=validation, grid_size=2)
    assert ours.prior_precision.log10().abs().item() == pytest.approx(4)


@pytest.mark.usefixtures("iterative")
def test_the_rest_of_the_interface_agrees_with_the_draws():
    ours, full, x = both("regression", samples=2, tolerance=1e-6)
    offsets, (J, f) = solved(ours, full), full.backend.jacobians(x)
    covariance = J @ offsets.T @ offsets @ J.mT / 2
    assert_close(ours(x)[1], covariance, 1e-5)
    assert_close(ours.functional_variance(J), covariance, 1e-5)
    assert_close(ours.functional_covariance(J), ours(x, joint=True)[1], 1e-10)
    assert_close(ours(x, diagonal_output=True)[1], covariance.diagonal(0, 1, 2), 1e-5)
    torch.manual_seed(0)
    moved = ours.predictive_samples(x, n_samples=4000) - f  # three outputs, but rank two
    assert_close(torch.einsum("sbc,sbk->bck", moved, moved) / 4000, covariance, 0.1)
    moved = ours.sample(4000) - full.mean
    assert_close(moved.T @ moved / 4000, offsets.T @ offsets / 2, 0.1)
    assert ours(x, pred_type="nn", link_approx="mc", n_samples=3)[1].all()
    value = torch.randn_like(full.mean).requires_grad_()
    norms = [la.square_norm(value) for la in (ours, full)]
    assert_close(*(norm.detach() for norm in norms), 1e-10)
    assert_close(*(torch.autograd.grad(norm, value)[0] for norm in norms), 1e-10)


@pytest.mark.parametrize("precision", [1.0, torch.linspace(1, 2, 6)])
def test_gradients_with_respect_to_the_inputs(precision):
    shared = {"enable_backprop": True, "prior_precision": precision}
    ours, _, x = both("regression", shared, samples=3)
    assert torch.autograd.gradcheck(ours, x[:1].requires_grad_(), fast_mode=True)
    differentiable = ours(x)[1].detach()
    ours.enable_backprop = False
    assert_close(differentiable, ours(x)[1], 1e-10)


@pytest.mark.parametrize("joint", [False, True])
def test_mappings_frozen_layers_and_a_predicted_variance(joint):
    inner, loader, x = setting("regression")
    inner[0].requires_grad_(False)

    def forward(self, batch):
        out = self.inner(batch["input_ids"])
        return out[:, :2], out[:, 2:].exp()

    examples = [{"input_ids": x, "labels": y[:2]} for x, y in loader.dataset]
    results = []
    for structure in ("fastlin", "full"):
        model = Net(forward, inner=copy.deepcopy(inner))
        la = Laplace(model, "heteroscedastic_gaussian", "all", structure)
        la.fit(DataLoader(examples, 12))
        results.append((*la({"input_ids": x}, joint=joint), la.log_marginal_likelihood()))
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs, 1e-8)


@pytest.mark.usefixtures("iterative")
def test_a_budget_far_below_the_jacobian():
    """The Jacobian takes 45 MB, and the covariance 1.2 GB."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(100, 120), nn.Tanh(), nn.Linear(120, 2)).double()
    x, y = torch.randn(230, 100, dtype=torch.float64), torch.randint(2, (230,))
    loader = Loader(list(zip(x.split(115), y.split(115), strict=True)))
    results = []
    for memory in (None, 3_500_000):
        la = FastlinLaplace(model, "classification", prior_precision=300, samples=4, memory=memory)
        la.fit(loader)
        results.append(la._glm_predictive_distribution(x[:3])[1])
    assert not la._precision.G._kept and loader.taken > 6
    assert_close(*results, 1e-6)
    with pytest.raises(FastlinError, match="fewer samples"):
        FastlinLaplace(model, "classification", memory=3_500_000).fit(loader)


@pytest.mark.usefixtures("iterative")
def test_a_state_with_the_checksum_of_format_1_loads():
    ours, _, x = both("regression", samples=4)
    state = ours.state_dict() | {"weights": checksum(ours.model.state_dict().values())}
    del state["one pass"], state["tolerance"]
    loaded, other = (FastlinLaplace(copy.deepcopy(ours.model), "regression") for _ in range(2))
    loaded.load_state_dict(state)
    assert_close(loaded(x)[1], ours(x)[1], 1e-12)
    assert loaded.state_dict()["weights"] == ours.state_dict()["weights"]
    other.load_state_dict(state)
    next(other.model.parameters()).data += 1
    with pytest.raises(FastlinError, match="not the ones"):
        other(x)


@pytest.mark.parametrize("precision", [1.0, torch.linspace(2, 3, 6)])
def test_saving_copying_and_rebuilding(precision):
    shared = {"sigma_noise": 0.5, "prior_precision": precision}
    ours, _, x = both("regression", shared, samples=4, seed=3)
    expected, file = ours(x)[1], io.BytesIO()
    torch.save(ours.state_dict(), file)
    loaded = FastlinLaplace(copy.deepcopy(ours.model), "regression")
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    with torch.inference_mode():
        assert_close(loaded(x)[1], expected, 1e-12)
    loaded.prior_precision = torch.linspace(1, 2, 6)
    with pytest.raises(FastlinError, match="no training data"):
        loaded(x)

    pickled = pickle.loads(pickle.dumps(ours))
    pickled.prior_precision = ours.prior_precision = 2.0
    assert_close(pickled(x)[1], ours(x)[1], 1e-8)

    # As lightning-uq-box does.
    names = ours.__init__.__code__.co_varnames
    rebuilt = type(ours)(**{name: getattr(ours, name) for name in names if hasattr(ours, name)})
    assert (rebuilt.samples, rebuilt.seed, rebuilt.sigma_noise) == (4, 3, 0.5)


@pytest.mark.usefixtures("iterative")
def test_stopping_early_is_a_warning():
    ours, _, x = both("regression", {"sigma_noise": 0.01}, samples=2, max_passes=2)
    with pytest.warns(RuntimeWarning, match="after 2 passes, the samples may still be off"):
        ours(x)
    with pytest.warns(RuntimeWarning, match="after 2 passes, the log determinant"):
        ours.log_marginal_likelihood()


def test_the_arguments_begin_as_laplace_torch_s():
    ours, theirs = (
        list(inspect.signature(c).parameters) for c in (FastlinLaplace, ParametricLaplace)
    )
    assert ours[: len(theirs)] == theirs
    model, loader, x = setting("regression")
    variances = []
    for options in {}, {"backend_kwargs": {"stochastic": False}, "asdl_fisher_kwargs": {"a": 1}}:
        la = FastlinLaplace(model, "regression", samples=2, **options)
        la.fit(loader)
        variances.append(la(x)[1])
    assert torch.equal(*variances)
    for options in {"stochastic": True}, {"last_layer": True}, {"unknown": None}:
        with pytest.raises(FastlinError, match=f"cannot set {next(iter(options))}"):
            FastlinLaplace(model, "regression", backend_kwargs=options)


def test_bad_input():
    model, loader, x = setting("regression")
    for options in ({"backend": CurvlinopsEF}, {"samples": 0}, {"tolerance": 0}, {"memory": "x"}):
        with pytest.raises(FastlinError, match=next(iter(options))):
            FastlinLaplace(model, "regression", **options)
    la = FastlinLaplace(model, "regression", backend=FastlinGGN, prior_precision=0.0, samples=2)
    with pytest.raises(AttributeError, match="not fitted"):
        la(x)
    with pytest.raises(FastlinError, match="override=False"):
        la.fit(loader, override=False)
    with pytest.raises(FastlinError, match="NaN"):
        la.fit([(x, torch.full((4, 3), torch.nan))])
    la.fit(loader)
    with pytest.raises(FastlinError, match="positive"):
        la(x)
    model[0].weight.data.mul_(2)
    with pytest.raises(FastlinError, match="fit again"):
        la(x)
    flat = nn.Sequential(nn.Linear(4, 1), nn.Flatten(0))
    with pytest.raises(FastlinError, match=r"Return \(N, 1\)"):
        FastlinLaplace(flat, "regression").fit([(x, x[:, 0])])


def test_tuning_reads_the_weights_once_but_notices_a_change(monkeypatch):
    ours, _, _ = both("classification")
    module, reads = sys.modules["fastlin._model.fingerprint"], []
    digest = module.digest
    monkeypatch.setattr(module, "digest", lambda values: reads.append(1) or digest(values))
    ours.optimize_prior_precision(n_steps=5)
    assert len(reads) == 1
    next(ours.model.parameters()).data += 1
    with pytest.raises(FastlinError, match="not the ones"):
        ours.log_marginal_likelihood()
