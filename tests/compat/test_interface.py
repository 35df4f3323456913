"""LinearSampling's names, signatures, attributes, bars, plots, files and lesser methods."""

import copy
import importlib
import inspect
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import fastlin.compat as LinearSampling
from fastlin import FastlinError
from fastlin.compat import KernelFunction, LossFunction, _display, _train
from fastlin.compat.LinearSamplingPosterior import LinearSamplingPosterior
from tests.compat.reference import (
    SETTINGS,
    by_autograd,
    examples,
    mlp,
    posterior,
    short_runs,
    specified,
    trained,
)
from tests.helpers.support import assert_close

pytestmark = short_runs
KINDS = [("DNN", None), ("LL", ["4.weight"])]


def test_import_paths(monkeypatch):
    assert LinearSampling.LinearSamplingPosterior is LinearSamplingPosterior
    assert LinearSampling.ConjugateKernelSampler is KernelFunction.ConjugateKernelSampler
    assert LinearSampling.CrossEntropyPosterior is LossFunction.CrossEntropyPosterior
    assert issubclass(LossFunction.LeastSquaresRegressionPosterior, LinearSamplingPosterior)
    assert not hasattr(LinearSampling, "LeastSquaresRegressionPosterior")
    assert all(hasattr(LinearSampling, name) for name in LinearSampling.__all__)
    # A reload makes a new function. The old one, which the package exports, is put back after.
    monkeypatch.setattr(LinearSampling.Posteriors, "Posterior", LinearSampling.Posteriors.Posterior)
    reloaded = importlib.reload(LinearSampling.Posteriors)
    assert isinstance(reloaded.Posterior(mlp().float()), LinearSamplingPosterior)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (
            LinearSampling.Posterior,
            "network glm_type=DNN task=regression precision=single cross_entropy=False "
            "feature_extractor=None num_features=None num_outputs=None",
        ),
        (LinearSamplingPosterior, "network precision=double"),
        (
            LinearSamplingPosterior.train,
            "self train bs gamma=1 S=10 epochs=100 lr=0.01 mu=0.9 verbose=False "
            "extra_verbose=False save_weights=None plot_loss_dir=None collate_fn=None "
            "average=running rank_restriction=None width=None keep_rows=False",
        ),
        (
            LinearSamplingPosterior.test,
            "self test bs=50 network_mean=False collate_fn=None verbose=False "
            "rank_restriction=None",
        ),
        (
            LinearSamplingPosterior.UncertaintyPrediction,
            "self test bs network_mean=False scale=False collate_fn=None verbose=False",
        ),
        (
            LinearSamplingPosterior.HyperparameterTuning,
            "self validation bs left right its task=None network_mean=False verbose=False "
            "collate_fn=None",
        ),
    ],
)
def test_signatures(function, expected):
    arguments = inspect.signature(function).parameters.values()
    shown = [a.name if a.default is a.empty else f"{a.name}={a.default}" for a in arguments]
    assert shown == expected.split()


def test_attributes():
    network = mlp().train()
    made = posterior(network, "LL", "classification", cross_entropy=True)
    assert made.network is network and not any(m.training for m in network.modules())
    assert (made.device, made.dtype, made.scale_cal) == (torch.device("cpu"), torch.float64, 1.0)
    assert (made.kernel, made.lossfunction, made.methodname) == ("ck", "cross_entropy", "LL")
    assert (made.kernel_function.llp, made.kernel_function.num_output) == (5, 2)
    assert not hasattr(made, "theta")
    assert made.jvp(None, None) is None and made.vjp(None, None) is None
    made = posterior(network, cross_entropy=True)
    assert (made.kernel, made.lossfunction) == ("ntk", "least_squares_regression")
    assert posterior(network, task="classification").lossfunction == "least_squares_logits"
    assert trained(network, examples()).theta.stride() == (1, 71)


@pytest.mark.parametrize(
    "call",
    [
        lambda: posterior(mlp(), "NTK"),
        lambda: posterior(mlp(), task="ranking"),
        lambda: LinearSampling.CrossEntropyPosterior("DNN", mlp(), "double"),
        lambda: posterior(mlp()).HyperparameterTuning(examples(), 5, 0.1, 1, 3),
        lambda: trained(mlp(), examples(), average="median", extra_verbose=True),
        lambda: posterior(mlp()).metric_reporting({}, "median"),
    ],
)
def test_value_errors_are_fastlin_errors_too(call):
    with pytest.raises(ValueError, match="must be") as caught:
        call()
    assert isinstance(caught.value, FastlinError)


def test_prediction_needs_samples():
    with pytest.raises(FastlinError, match="train or pre_load"):
        posterior(mlp()).test(examples())


@pytest.mark.parametrize(("glm_type", "names"), KINDS)
def test_theta_can_be_assigned_and_written_to(glm_type, names):
    network, x = mlp(), examples().tensors[0]
    made = trained(network, examples(), glm_type)
    f, J = by_autograd(network, names)(x)
    before, centre = made.eval(x), made.kernel_function.theta_t
    made.theta[:, 0] = centre
    assert_close(made.eval(x), torch.stack((f, *before[1:])), 1e-12)
    made.theta = centre[:, None] + torch.ones(len(centre), 5)
    assert_close(made.eval(x), (f + J.sum(1).view(f.shape)).expand(5, -1, -1), 1e-12)
    made.theta = torch.zeros(4, 2)
    with pytest.raises(FastlinError, match="4 rows"):
        made.eval(x)


def test_moments_and_scale():
    network, data = mlp(), examples(classes=2)
    made = trained(network, data, task="classification")
    z, f = made.test(data, 5, True)
    assert_close(f, network(data.tensors[0]).detach(), 1e-14)
    made.scale_cal = 3.0
    assert torch.equal(made.test(data, 5), z)
    mean, var = made.UncertaintyPrediction(data, 5, network_mean=True, scale=True)
    assert_close(mean, f.softmax(1), 1e-14)
    assert_close(var, 9 * z.softmax(2).var(0), 1e-12)


@pytest.mark.parametrize(("glm_type", "width"), [("DNN", None), ("LL", None), ("DNN", 71)])
def test_a_posterior_can_be_copied_and_pickled(glm_type, width):
    data = examples()
    made = trained(mlp(), data, glm_type, width=width, keep_rows=bool(width))
    expected = made.test(data, 5)
    for other in (copy.deepcopy(made), pickle.loads(pickle.dumps(made))):
        assert_close(other.test(data, 5), expected, 1e-12)


@pytest.mark.parametrize(("glm_type", "names"), KINDS)
def test_sampler_products(glm_type, names):
    network, x = mlp(), examples().tensors[0]
    sampler = posterior(network, glm_type).kernel_function
    f, J = by_autograd(network, names)(x)
    sizes = [p.numel() for n, p in network.named_parameters() if not names or n in names]
    prior, _ = specified(None, sizes, examples(), last_layer=bool(names), epochs=0)
    torch.manual_seed(2)
    theta = sampler.sample_theta(3, 0.3)
    assert_close(theta - sampler.theta_t[:, None], prior.T, 1e-12)

    pair = sampler.compute_full_jacobian(x)
    assert_close(pair[0], network[:-1](x).detach() if names else J.view(12, 2, -1), 1e-12)
    u, v = (J @ prior.T).view(12, 2, 3), torch.randn(12, 2, 3, dtype=torch.float64)
    for inputs, given in ((x, None), (None, pair)):
        output, product = sampler.jvp(inputs, theta, given)
        assert_close(output, f, 1e-12)
        assert_close(product, u, 1e-12)
        assert_close(sampler.compute_flin(inputs, theta, given), f[..., None] + u, 1e-12)
        assert_close(sampler.vjp(inputs, v, given), J.T @ v.view(24, 3), 1e-12)
    assert_close(sampler.vjp_single(v[..., 0], sampler.params, x), J.T @ v[..., 0].flatten(), 1e-12)
    if names:
        assert_close(sampler.features(x), pair[0], 1e-12)


def test_single_products_at_other_parameters():
    network, x = mlp(), examples().tensors[0]
    sampler = LinearSampling.NeuralTangentKernelSampler(network, torch.float64)
    params, moved = {name: 2 * p for name, p in sampler.params.items()}, mlp()
    moved.load_state_dict(params)
    f, J = by_autograd(moved)(x)
    assert_close(sampler.fnet(params, x), f, 1e-12)
    assert_close(sampler.jvp_single(sampler.theta_t + 1, params, x), J.sum(1).view(12, 2), 1e-12)
    assert_close(sampler.vjp_single(f, params, x), J.T @ f.flatten(), 1e-12)
    assert torch.equal(network[0].weight, mlp()[0].weight)


@pytest.mark.parametrize("loss", ["regression", "logits", "cross_entropy"])
def test_a_step_made_of_the_lesser_methods(loss):
    network, data = mlp(), examples(classes=None if loss == "regression" else 2)
    sizes = [p.numel() for p in network.parameters()]
    D, (metrics,) = specified(by_autograd(network), sizes, data, loss, bs=12, epochs=1)
    task = "regression" if loss == "regression" else "classification"
    make = {"cross_entropy": loss == "cross_entropy"}
    made = trained(network, data, "DNN", task, make, bs=12, epochs=1, lr=0)
    x, y = data.tensors
    z, g, u = made.compute_gradient(x, y, made.theta)
    assert (u is None) == (loss == "cross_entropy")
    assert_close(made.compute_flin(x), z, 1e-12)
    assert_close(made.theta - SETTINGS["lr"] * g, (D + made.kernel_function.theta_t).T, 1e-12)
    history = made.instantiate_lossdict()
    for name, value in made.compute_loss(z, u, y, g).items():
        history[name].append(value)
    assert made.metric_reporting(history) == pytest.approx(metrics, rel=1e-6)


def test_moving_average_is_of_the_last_hundred():
    history = {"sq_loss": [9.0] * 100 + [1.0] * 100}
    assert posterior(mlp()).metric_reporting(history) == {"mean_sq_loss": 5}
    assert posterior(mlp()).metric_reporting(history, "moving") == {"mean_sq_loss": 1}


def test_bars(capsys):
    quiet = trained(mlp(), examples(), average="unchecked without the inner bar")
    assert capsys.readouterr() == ("", "")
    loud = trained(mlp(), examples(), verbose=True, extra_verbose=True, average="moving")
    out, err = capsys.readouterr()
    assert out.count("\n") == 1 and "mean_sq_loss" in out
    assert all(text in err for text in ("4/4", "0/3", "mean_grad_norm", "gpu_mem=0"))
    assert_close(loud.theta, quiet.theta, 1e-12)


def test_plot(tmp_path):
    made = posterior(mlp(), task="classification")
    made.set_methodname("mine")
    with mock.patch.object(_display, "plot", wraps=_display.plot) as plot:
        made.train(examples(classes=2), **SETTINGS, plot_loss_dir=str(tmp_path / "a" / "b"))
    assert (tmp_path / "a/b/mine_loss_plot.pdf").read_bytes().startswith(b"%PDF")
    lengths = {name: len(values) for name, values in plot.call_args.args[0].items()}
    assert lengths == dict.fromkeys(["sq_loss", "ce_loss", "accuracy", "grad_norm"], 12)


@pytest.mark.filterwarnings("ignore:fastlin. unlike in LinearSampling, each epoch's")
class TestFiles:
    @pytest.mark.parametrize("glm_type", ["DNN", "LL"])
    def test_round_trip(self, glm_type, tmp_path):
        made = trained(mlp(), examples(), glm_type, save_weights=tmp_path / "w.pt")
        other = posterior(mlp(), glm_type)
        other.pre_load(str(tmp_path / "w.pt"))
        assert torch.equal(other.theta, made.theta)
        assert_close(other.test(examples(), 5), made.test(examples(), 5), 1e-12)

    def test_an_interrupted_run_leaves_its_finished_epochs(self, tmp_path):
        real, network = _train.Training._epoch, mlp()

        def epoch(self, *args):
            if self.state.epoch == 3:
                raise KeyboardInterrupt
            return real(self, *args)

        with mock.patch.object(_train.Training, "_epoch", epoch):
            with pytest.raises(KeyboardInterrupt):
                trained(network, examples(), "LL", save_weights=tmp_path / "w.pt")
        assert list(torch.load(tmp_path / "w.pt")["training"]) == ["0", "1", "2"]
        assert all(p.requires_grad and p.grad is None for p in network.parameters())

    def test_a_failed_write_leaves_the_old_file(self, tmp_path):
        path = tmp_path / "w.pt"
        path.write_bytes(b"old")

        def save(contents, file):
            file.write(b"half")
            raise OSError("no space left")

        with mock.patch.object(torch, "save", save), pytest.raises(FastlinError, match="no space"):
            trained(mlp(), examples(), save_weights=path)
        assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"

    def test_bad_files(self, tmp_path):
        path, made = tmp_path / "w.pt", posterior(mlp())
        with pytest.raises(FastlinError, match="folder that exists"):
            trained(mlp(), examples(), save_weights=tmp_path / "missing" / "w.pt")
        with pytest.raises(FileNotFoundError):
            made.pre_load(path)
        trained(mlp(), examples(), "LL", save_weights=path)
        with pytest.raises(FastlinError, match="10 rows"):
            made.pre_load(path)
        path.write_bytes(path.read_bytes()[:-100])
        with pytest.raises(FastlinError, match="truncated"):
            made.pre_load(path)
        for contents, text in [
            (mlp().state_dict(), "not written by"),
            ({"training": {"0": {"weights": nn.ReLU()}}}, "unsafe"),
            ({"training": {"0": {"weights": torch.full((71, 2), torch.nan)}}}, "finite"),
        ]:
            torch.save(contents, path)
            with pytest.raises(FastlinError, match=text):
                made.pre_load(path)
