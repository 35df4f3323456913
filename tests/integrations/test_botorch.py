"""`FastlinModel` against a dense Gaussian process, and under BoTorch's acquisition functions."""

import copy

import pytest
import torch
from botorch import acquisition as acq
from botorch.acquisition.multi_objective import logei
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.acquisition.thompson_sampling import PathwiseThompsonSampling
from botorch.generation import MaxPosteriorSampling
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.pathwise import get_matheron_path_model
from torch import nn

import fastlin
from fastlin import Exact, FastlinError, Projection, Sketch
from fastlin.integrations.botorch import FastlinModel, _sets
from tests.helpers.gaussian_process import NAMES, posterior_at, small_job
from tests.helpers.oracle import ANY_PROGRESS
from tests.helpers.support import assert_close
from tests.helpers.zoo import Net, floats

pytestmark = ANY_PROGRESS
PRIOR, NOISE = 0.7, 0.3
SQUARE = torch.tensor([[-1.0, -1.0], [1.0, 1.0]], dtype=torch.float64)
SOLVERS = pytest.mark.parametrize("solver", [Exact(), Sketch()], ids=["Exact", "Sketch"])


@pytest.fixture(autouse=True)
def no_compiler(monkeypatch):
    """BoTorch would spend a minute compiling a kernel for hypervolumes."""
    monkeypatch.setattr(logei, "_load_attempted", True, raising=False)


def job(outputs=2, **settings):
    """A model, its data, and the surrogate at known scales."""
    model, batches, _ = small_job(outputs=outputs, hidden=8, inputs=2)
    settings = {"params": "all", "prior_std": PRIOR, "noise_std": NOISE} | settings
    return model, batches, FastlinModel(fastlin.fit(model, batches, "regression", **settings))


def points(*shape):
    return torch.randn(*shape, 2, dtype=torch.float64)


def assert_is_dense(found, model, batches, x, names=None, at=()):
    mean, covariance = posterior_at(model, batches, x.detach(), PRIOR, NOISE, names)
    assert_close(found.mean[at].detach(), mean.view(len(x), -1), 1e-7)
    assert_close(found.mvn.covariance_matrix[at].detach(), covariance, 1e-7)


def sampler(count=32):
    return SobolQMCNormalSampler(torch.Size([count]), seed=0)


@SOLVERS
@pytest.mark.parametrize("params", NAMES)
@pytest.mark.parametrize("outputs", [1, 2])
def test_each_set_has_the_dense_posterior(outputs, params, solver, monkeypatch):
    monkeypatch.setattr(_sets, "_OUTPUTS", 16)
    model, batches, surrogate = job(outputs, params=params, solver=solver)
    X = points(3, 2, 4)
    found = surrogate.posterior(X)
    assert surrogate.num_outputs == outputs and surrogate.batch_shape == ()
    assert found.rsample(torch.Size([5])).shape == (5, 3, 2, 4, outputs)
    for at in (0, 0), (1, 1), (2, 1):
        assert_is_dense(found, model, batches, X[at], NAMES[params], at)
    assert_is_dense(surrogate.posterior(X[0, 0]), model, batches, X[0, 0], NAMES[params])


def test_noise_indices_and_transforms():
    _, _, surrogate = job(3, noise_std=(noise := torch.tensor([0.125, 0.25, 0.5])))
    X, given = points(2, 4), torch.rand(2, 4, 3, dtype=torch.float64)
    plain = surrogate.posterior(X)
    covariance = plain.mvn.covariance_matrix
    for argument, added in (True, noise.square()), (given, given), (given[0, :1], given[0, :1]):
        noisy = surrogate.posterior(X, observation_noise=argument).mvn.covariance_matrix
        assert_close(noisy, covariance + added.expand(2, 4, 3).flatten(1).diag_embed(), 1e-8)

    some = surrogate.posterior(X, output_indices=[2, 0], observation_noise=True)
    expected = covariance.view(2, 4, 3, 4, 3)[:, :, [2, 0]][..., [2, 0]].reshape(2, 8, 8)
    assert_close(some.mean, plain.mean[..., [2, 0]], 1e-12)
    assert_close(some.mvn.covariance_matrix, expected + (noise[[2, 0]] ** 2).repeat(4).diag(), 1e-8)
    assert_close(surrogate.posterior(X, [1]).variance, plain.variance[..., 1:2], 1e-12)

    w = torch.tensor([1.0, -2.0, 0.5], dtype=torch.float64)
    summed = surrogate.posterior(X, posterior_transform=ScalarizedPosteriorTransform(w))
    expected = torch.einsum("bimjn,m,n->bij", covariance.view(2, 4, 3, 4, 3), w, w)
    assert_close(summed.mean[..., 0], plain.mean @ w, 1e-12)
    assert_close(summed.mvn.covariance_matrix, expected, 1e-12)


@pytest.mark.parametrize("params", [None, "last_layer"])
def test_outputs_in_very_different_units(params):
    model, _, _ = small_job(hidden=8, inputs=2)
    x, units = points(200), torch.tensor([1e-3, 10.0])
    y = model(x).detach() + torch.randn(200, 2) * units
    posterior = fastlin.fit(model, (x, y), "regression", params=params)
    found, p = FastlinModel(posterior).posterior(x[:3], None, True), posterior.predict(x[:3])
    torch.testing.assert_close(found.variance, p.predictive_variance, rtol=1e-8, atol=0)
    assert ((found.variance.sqrt() / units).log().abs() < 0.7).all()


def test_a_variance_head_gives_the_noise():
    body, batches, _ = small_job(outputs=1, hidden=8, inputs=2)
    model = Net(lambda m, x: (m.body(x), 0.1 + x[:, :1].square()), body=body)
    posterior = fastlin.fit(model, batches, "regression", output=0, noise_std=lambda out: out[1])
    surrogate, X = FastlinModel(posterior), points(2, 3).requires_grad_()

    def added(X):
        return surrogate.posterior(X, None, True).variance - surrogate.posterior(X).variance

    assert_close(added(X).detach(), (0.1 + X.detach()[..., :1].square()).square(), 1e-9)
    assert torch.autograd.gradcheck(added, X, fast_mode=True)


@pytest.mark.filterwarnings("error::linear_operator.utils.warnings.NumericalWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_float32_network_with_more_points_than_its_rank(dtype):
    model, batches, _ = small_job(outputs=1, hidden=8, inputs=2)
    surrogate = FastlinModel(fastlin.fit(model.float(), batches, "regression"))
    X = points(50).repeat(2, 1).to(dtype)
    samples = surrogate.posterior(X).rsample(torch.Size([8]))
    assert samples.dtype == dtype and samples.std(0).min() > 0
    assert_close(samples[:, :50], samples[:, 50:], 0.05 if dtype == torch.float32 else 1e-3)
    surrogate.to(torch.float64).train()
    assert model[0].weight.dtype == torch.float32


@SOLVERS
@pytest.mark.parametrize("outputs", [1, 2])
def test_conditioning_gives_a_new_model(outputs, solver):
    model, batches, old = job(outputs, solver=solver)
    x, y, X = points(3), floats(outputs)(3), points(4)
    new = old.condition_on_observations(x[:2], y[:2]).condition_on_observations(x[2:], y[2:])
    assert new._seen is None  # it went through the posterior's update
    assert_is_dense(new.posterior(X), model, [*batches, (x, y)], X)
    assert_is_dense(old.posterior(X), model, batches, X)
    assert torch.autograd.gradcheck(
        lambda X: new.posterior(X).mvn.covariance_matrix, points(2).requires_grad_(), fast_mode=True
    )
    assert_is_dense(old.condition_on_observations(x[:0], y[:0]).posterior(X), model, batches, X)


def test_an_observation_of_minus_100_is_not_missing():
    model, batches, old = job(1)
    x, y, X = points(2), torch.tensor([[-100.0], [1.0]], dtype=torch.float64), points(4)
    assert_is_dense(old.condition_on_observations(x, y).posterior(X), model, [*batches, (x, y)], X)


def test_conditioning_with_a_given_noise():
    model, batches, old = job()
    x, y, X = points(3), floats(2)(3), points(4)
    halved = old.condition_on_observations(x, y, noise=torch.tensor([NOISE**2 / 2]).double())
    assert_is_dense(halved.posterior(X), model, [*batches, (x, y), (x, y)], X)
    sure = old.condition_on_observations(x, y, noise=torch.zeros(3, 2)).posterior(x)
    assert_close(sure.mean, y, 1e-6)
    assert sure.mvn.covariance_matrix.abs().max() < 1e-8


@pytest.mark.parametrize("outputs", [1, 2])
def test_batched_fantasies(outputs):
    model, batches, old = job(outputs)
    x, X = points(3, 2), points(4, 3, 5)
    new = old.fantasize(x, sampler(4))
    y = sampler(4)(old.posterior(x, observation_noise=True))
    assert new.batch_shape == (4, 3) and old.batch_shape == ()
    for at in (0, 0), (3, 1):
        data = [*batches, (x[at[1]], y[at])]
        assert_is_dense(new.posterior(X), model, data, X[at], at=at)
        assert_is_dense(new.posterior(X[0, 0]), model, data, X[0, 0], at=at)
    more = points(1), floats(outputs)(1)
    again = new.condition_on_observations(*more).posterior(X)
    assert_is_dense(again, model, [*data, more], X[3, 1], at=(3, 1))
    assert old.fantasize(x[:, :0], sampler(4)).posterior(X).mean.shape == (4, 3, 5, outputs)


@pytest.mark.parametrize("params", NAMES)
@pytest.mark.parametrize("solver", [Exact(), Sketch(16), Projection()], ids=repr)
def test_paths_are_functions_with_the_posteriors_law(solver, params):
    _, _, surrogate = job(params=params, solver=solver)
    if not isinstance(solver, Projection):
        surrogate = surrogate.condition_on_observations(points(1), floats(2)(1))
    X, paths = points(3), get_matheron_path_model(surrogate, torch.Size([20_000]))
    values, law = paths(X), surrogate.posterior(X)
    assert values.shape == (20_000, 3, 2)
    assert_close(paths(X[1:]), values[:, 1:], 1e-12)
    assert ((values.mean(0) - law.mean).abs() < 4 * (law.variance / 20_000).sqrt()).all()
    assert_close(values.flatten(1).T.cov(), law.mvn.covariance_matrix, 0.05)
    first, second = (get_matheron_path_model(surrogate)(X) for _ in range(2))
    assert first.shape == (3, 2) and (first != second).all()


ACQUISITIONS = {
    "LogEI": (1, 1, lambda m, x: acq.LogExpectedImprovement(m, 0.0)),
    "UCB": (1, 1, lambda m, x: acq.UpperConfidenceBound(m, 4.0)),
    "qLogEI": (1, 2, lambda m, x: acq.qLogExpectedImprovement(m, 0.0, sampler())),
    "qLogNEI": (1, 2, lambda m, x: acq.qLogNoisyExpectedImprovement(m, x, sampler())),
    "qLogNEHVI": (
        2,
        2,
        lambda m, x: logei.qLogNoisyExpectedHypervolumeImprovement(m, [-3.0, -3.0], x, sampler(8)),
    ),
    "Thompson": (1, 2, lambda m, x: PathwiseThompsonSampling(m)),
    "Thompson, scalarised": (
        2,
        2,
        lambda m, x: PathwiseThompsonSampling(m, None, ScalarizedPosteriorTransform(x[0].abs())),
    ),
}


@pytest.mark.parametrize("name", ACQUISITIONS)
def test_an_acquisitions_gradient(name):
    outputs, q, make = ACQUISITIONS[name]
    _, batches, surrogate = job(outputs)
    value = make(surrogate, batches[0][0])
    assert torch.autograd.gradcheck(value, points(2, q).requires_grad_(), fast_mode=True)


def test_the_knowledge_gradients_gradient():
    value = acq.qKnowledgeGradient(job(1)[2], 4)
    assert torch.autograd.gradcheck(value, points(2, 5).requires_grad_(), fast_mode=True)
    found, _ = optimize_acqf(value, SQUARE, 1, 2, 8, {"maxiter": 3, "num_inner_restarts": 1})
    assert found.shape == (1, 2)


def bowl(outputs, **settings):
    """A float32 network, and the default posterior, for a function that peaks at (0.3, -0.2)."""
    torch.manual_seed(0)
    x = 2 * torch.rand(24, 2, dtype=torch.float64) - 1
    y = -(x - torch.tensor([0.3, -0.2])).square().sum(1)
    y = y if outputs == 1 else torch.stack((y, x[:, 0]), 1)
    layers = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, outputs))
    model = Net(lambda m, x: m.layers(x).squeeze(1), layers=layers)
    optimiser = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(200):
        optimiser.zero_grad()
        (model(x.float()) - y).square().mean().backward()
        optimiser.step()
    return x, FastlinModel(fastlin.fit(model, (x, y), "regression", **settings))


@pytest.mark.filterwarnings("ignore:Optimization failed")  # a line search met float32's rounding
@pytest.mark.parametrize(
    ("name", "solver"), [*((name, None) for name in ACQUISITIONS), ("qLogNEI", Sketch())], ids=str
)
def test_optimize_acqf_improves_on_its_start(name, solver):
    outputs, q, make = ACQUISITIONS[name]
    x, surrogate = bowl(outputs, solver=solver)
    value, start = make(surrogate, x[:8]), 2 * torch.rand(3, q, 2, dtype=torch.float64) - 1
    found, best = optimize_acqf(
        value, SQUARE, q, 3, batch_initial_conditions=start, options={"maxiter": 15}
    )
    assert found.shape == (q, 2) and found.dtype == torch.float64 and best > value(start).max()
    if outputs == 1:
        assert (found - torch.tensor([0.3, -0.2])).norm(dim=1).min() < 0.2


def test_max_posterior_sampling_finds_the_peak():
    _, surrogate = bowl(1)
    candidates = 2 * torch.rand(600, 2, dtype=torch.float64) - 1
    found = MaxPosteriorSampling(surrogate, replacement=False)(candidates, 4)
    assert len(found.unique(dim=0)) == 4
    assert (found - torch.tensor([0.3, -0.2])).norm(dim=1).max() < 0.3


def test_a_loaded_posterior_and_a_copied_model(tmp_path):
    model, batches, surrogate = job()
    surrogate._posterior.save(tmp_path / "posterior")
    loaded, X = FastlinModel(fastlin.load(tmp_path / "posterior", model)), points(3)
    loaded.posterior(X.requires_grad_()).variance.sum().backward()
    assert_is_dense(copy.deepcopy(loaded).posterior(X), model, batches, X)


def test_outputs_that_cannot_be_counted():
    torch.manual_seed(0)
    model = Net(lambda m, x: m.head(x[:, 40:42].tanh()), head=nn.Linear(2, 3))
    x = torch.randn(8, 50)
    posterior = fastlin.fit(model, (x, torch.randn(8, 3)), "regression")
    with pytest.raises(FastlinError, match="pass num_outputs"):
        FastlinModel(posterior)
    assert FastlinModel(posterior, num_outputs=3).posterior(x).mean.shape == (8, 3)
    with pytest.raises(FastlinError, match=r"shape \(8, 3\), where BoTorch expects \(8, 2\)"):
        FastlinModel(posterior, num_outputs=2).posterior(x)


def test_posteriors_that_are_refused():
    model, batches, _ = small_job(inputs=2)
    with pytest.raises(FastlinError, match="not a Sequential"):
        FastlinModel(model)
    with pytest.raises(FastlinError, match="for classification"):
        FastlinModel(fastlin.fit(model, batches[0][0], "classification"))
    with pytest.raises(FastlinError, match="needs a regression's posterior"):
        FastlinModel(fastlin.fit(model, batches, lambda out: torch.distributions.Normal(out, 1)))
    model.insert(1, nn.BatchNorm1d(24, track_running_stats=False).double())
    with pytest.raises(FastlinError, match="own statistics"):
        FastlinModel(fastlin.fit(model, batches, "regression", prior_std=1, noise_std=1))


X, Y = torch.ones(3, 2), torch.ones(3, 2)
REFUSED = {
    "tensor of points": lambda m: m.posterior(X[0]),
    "not a ndarray": lambda m: m.posterior(X.numpy()),
    r"shape \(0, 2\)": lambda m: m.posterior(X[:0]),
    "model failed": lambda m: m.posterior(torch.ones(3, 5)),
    "below 2": lambda m: m.posterior(X, [2]),
    "list some outputs": lambda m: m.posterior(X, []),
    "True, False or a tensor": lambda m: m.posterior(X, observation_noise=0.1),
    r"broadcasts to \(3, 2\)": lambda m: m.posterior(X, observation_noise=torch.ones(3)),
    "not negative": lambda m: m.posterior(X, observation_noise=-Y),
    "row for each point": lambda m: m.condition_on_observations(X, Y[:, 0]),
    "must be finite": lambda m: m.condition_on_observations(X, Y / 0),
    "does not take mask": lambda m: m.condition_on_observations(X, Y, mask=None),
    "noise must be a tensor": lambda m: m.condition_on_observations(X, Y, noise=0.1),
    "must broadcast": lambda m: m.fantasize(X, sampler(4)).posterior(points(3, 1)),
    "5 coordinates": lambda m: m.fantasize(X, sampler(4)).posterior(torch.ones(1, 5)),
    "Paths cannot": lambda m: get_matheron_path_model(m.fantasize(X, sampler(4))),
}


@pytest.mark.parametrize("words", REFUSED)
def test_calls_that_are_refused(words):
    with pytest.raises(FastlinError, match=words):
        REFUSED[words](job()[2])
