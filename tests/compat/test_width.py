"""`train(width=...)` against the exact descent, and everything that follows it."""

import json
import warnings
from unittest import mock

import pytest
import torch
from scipy.stats import spearmanr
from torch import nn
from torch.utils.data import StackDataset, TensorDataset

import fastlin.compat as LinearSampling
from fastlin import FastlinError
from fastlin._operators import Store
from fastlin._solvers import width as choosing
from fastlin.compat import _call
from tests.compat.reference import (
    SETTINGS,
    by_autograd,
    examples,
    mlp,
    posterior,
    short_runs,
    specified,
    trained,
    warns_once,
)
from tests.compat.test_training import Augmented, by_loader
from tests.helpers.padding import WIDTH as PADDED
from tests.helpers.padding import shapes_seen, stock, texts
from tests.helpers.support import assert_close, forced

pytestmark = short_runs
LOSSES = ["regression", "logits", "cross_entropy"]
#: Enough for the few directions that `examples()` removes from `wide()`.
WIDTH = 256


def wide(outputs=2):
    torch.manual_seed(0)
    layers = nn.Linear(3, 48), nn.Tanh(), nn.Linear(48, 48), nn.Tanh(), nn.Linear(48, outputs)
    return nn.Sequential(*layers).double()


def kind_of(loss):
    task = "regression" if loss == "regression" else "classification"
    return {"task": task, "make": {"cross_entropy": loss == "cross_entropy"}}


def data_for(loss, outputs=2, count=12):
    return examples(classes=None if loss == "regression" else max(2, outputs), count=count)


@pytest.mark.parametrize("bs", [5, 12])
@pytest.mark.parametrize(
    ("loss", "outputs"),
    [("regression", 2), ("logits", 3), ("cross_entropy", 3), ("cross_entropy", 1)],
)
def test_a_sketch_as_wide_as_the_network_is_the_specified_descent(loss, outputs, bs):
    network, data = mlp(outputs), by_loader(data_for(loss, outputs))
    settings = {"bs": bs, "width": 1000, **kind_of(loss)}
    centre = nn.utils.parameters_to_vector(network.parameters()).detach()
    start = trained(network, data, lr=0, **settings).theta.T - centre
    D, history = specified(by_autograd(network), [len(centre)], data, loss, bs=bs, start=start)
    made = posterior(network, task=settings.pop("task"), **settings.pop("make"))
    torch.manual_seed(2)
    assert made.train(data, **SETTINGS | settings) == pytest.approx(history[-1], rel=1e-6)
    assert made.width == len(centre) and 0.25 < start.std() < 0.35
    assert_close(made.theta.T - centre, D, 1e-10)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_narrow_sketch_has_the_exact_descents_variances(loss):
    network, data = wide(), data_for(loss, count=48)
    settings = {"S": 1500, "bs": 16, "epochs": 8, "lr": 0.02, "gamma": 0.3, **kind_of(loss)}
    x = 3 * torch.randn(60, 3, dtype=torch.float64) * torch.rand(60, 1)
    exact, ours = (trained(network, data, width=k, **settings).eval(x) for k in (None, 512))
    prior = trained(network, data, width=512, **settings | {"lr": 0}).eval(x).var(0)
    ratios = ours.var(0) / exact.var(0)
    assert spearmanr(ours.var(0).flatten(), exact.var(0).flatten())[0] > 0.95
    assert 0.9 < ratios.median() < 1.1 and (exact.var(0) / prior).median() < 0.7
    assert ((ours.mean(0) - exact.mean(0)).abs() / exact.std(0)).median() < 0.15


@pytest.mark.parametrize("loss", LOSSES)
def test_prediction_tuning_and_theta_agree(loss):
    network, data = wide(), data_for(loss)
    made = trained(network, data, width=WIDTH, **kind_of(loss))
    f, J = by_autograd(network)(data.tensors[0])
    z = f + ((made.theta.T - made.kernel_function.theta_t) @ J.T).view(3, 12, 2)
    assert_close(made.test(data, 5), z, 1e-10)
    assert_close(made.compute_flin(data.tensors[0]), z.permute(1, 2, 0), 1e-10)
    plain = posterior(network, task=kind_of(loss)["task"])
    plain.theta = made.theta.clone()
    for each in made, plain:
        each.HyperparameterTuning(data, 5, 0.1, 20, 30, "ece" if loss == "regression" else "lppd")
    assert made.scale_cal == plain.scale_cal != 1 and (made.width, plain.width) == (WIDTH, None)
    made.scale_cal = plain.scale_cal = 2.0
    ours, theirs = (each.UncertaintyPrediction(data, 5, scale=True) for each in (made, plain))
    assert_close(torch.stack(ours), torch.stack(theirs), 1e-10)
    made.theta[:, 0] = made.kernel_function.theta_t
    assert_close(made.test(data, 5), torch.cat((f[None], z[1:])), 1e-10)
    assert made.width is None


def test_nothing_has_the_size_of_theta_until_it_is_read():
    made = trained(wide(), examples(), width=WIDTH)
    made.test(examples(), 5)
    assert made._samples.nbytes == 3 * WIDTH * 8 and made.theta.shape == (2642, 3)


@pytest.mark.parametrize("loss", LOSSES)
def test_saved_weights_hold_each_epoch_and_load(loss, tmp_path):
    network, data, path = wide(), data_for(loss), tmp_path / "weights.pt"
    network[0].requires_grad_(False)
    with pytest.warns(RuntimeWarning, match="frozen|grows"):
        made = trained(network, data, width=WIDTH, save_weights=path, **kind_of(loss))
        shorter = trained(network, data, width=WIDTH, epochs=2, **kind_of(loss))
    assert path.stat().st_size < made.theta.nbytes
    (loaded := posterior(network)).pre_load(path)
    assert torch.equal(loaded.test(data, 5), made.test(data, 5)) and loaded.width == WIDTH
    assert torch.equal(loaded.theta, made.theta)
    contents = torch.load(path)
    assert all("mean_grad_norm" in entry for entry in contents["training"].values())
    del contents["training"]["2"], contents["training"]["3"]
    torch.save(contents, path)
    with warns_once("cut short"):
        loaded.pre_load(path)
    assert_close(loaded.test(data, 5), shorter.test(data, 5), 1e-10)


def test_unsuitable_files_are_refused(tmp_path):
    network, path = wide(), tmp_path / "weights.pt"
    trained(network, examples(), width=WIDTH, epochs=1, save_weights=path)
    with pytest.raises(FastlinError, match="glm_type='DNN'"):
        posterior(network, "LL").pre_load(path)
    with pytest.raises(FastlinError, match="other weights"):
        posterior(wide(3)).pre_load(path)
    contents = torch.load(path)
    names, described = json.loads(contents["info"]["sketch"])
    described["matrix"][2] //= 2
    for text in "{", "[]", json.dumps([names, described]):
        contents["info"]["sketch"] = text
        torch.save(contents, path)
        with pytest.raises(FastlinError, match="damaged"):
            posterior(network).pre_load(path)


@pytest.mark.parametrize("bs", [5, 12])
@pytest.mark.parametrize(("glm_type", "width"), [("DNN", "auto"), ("LL", "auto"), ("LL", 4)])
def test_where_the_exact_descent_is_quicker_the_numbers_are_its_own(glm_type, width, bs):
    results = []
    for asked in None, width:
        made = trained(mlp(), by_loader(examples()), glm_type, bs=bs, width=asked)
        results.append((made.theta, torch.get_rng_state()))
    assert made.width is None and all(map(torch.equal, *results))


def test_auto_sketches_a_long_job_in_one_pass():
    network, seen = wide().float(), []
    network[0].register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
    made = LinearSampling.Posterior(network, task="classification")
    data = TensorDataset(torch.randn(64, 3), torch.randint(2, (64,)))
    with mock.patch.object(choosing, "_MOMENT", 0):
        made.train(data, 4, 0.1, S=100, epochs=50, lr=1e-3, width="auto")
    assert made.width and 64 <= sum(seen) < 2 * 64


@pytest.mark.parametrize("outputs", [1, 3])
def test_auto_widens_for_the_mean_that_a_cross_entropy_moves(outputs, monkeypatch):
    monkeypatch.setattr(choosing, "_NARROWEST", 64)
    monkeypatch.setattr(choosing, "_AMPLE", 64)
    monkeypatch.setattr(choosing, "_MOMENT", 0)
    monkeypatch.setattr(choosing, "_WORTH_TAKING", 0)
    network, data, kind = wide(outputs), data_for(LOSSES[2], outputs), kind_of(LOSSES[2])
    settings = kind | {"S": 100, "gamma": 1e-4}
    exact = trained(network, data, **settings).test(data, 12)
    found = trained(network, data, **settings, width="auto").test(data, 12)
    assert 0.6 < (found.var(0) / exact.var(0)).median() < 1.6


@pytest.mark.parametrize(("outputs", "samples", "sketched"), [(100, 2, False), (1, 50, True)])
def test_auto_keeps_rows_only_where_they_are_the_quicker(outputs, samples, sketched, monkeypatch):
    monkeypatch.setattr(choosing, "_MOMENT", 0)
    network, data = wide(outputs), examples(classes=2, count=64)
    settings = {"task": "classification", "bs": 32, "S": samples, "epochs": 10, "lr": 1e-3}
    made = trained(network, data, width="auto", keep_rows=True, **settings)
    assert (made.width is not None) == sketched
    assert torch.equal(made.theta, trained(network, data, **settings).theta) != sketched


def test_kept_rows_serve_until_anything_they_came_from_changes():
    network, (x, y), calls = wide(), examples(classes=2).tensors, []
    network[0].register_forward_hook(lambda *_: calls.append(1))
    made, kind = posterior(network, task="classification", cross_entropy=True), kind_of(LOSSES[2])

    def ran_the_network(keep_rows=True, **settings):
        calls.clear()
        torch.manual_seed(2)
        settings = {"width": WIDTH} | settings
        made.train(by_loader(TensorDataset(x, y)), **SETTINGS | settings, keep_rows=keep_rows)
        ran = len(calls) > 1  # one batch shows whether the network has changed
        fresh = trained(network, by_loader(TensorDataset(x, y)), **kind, **settings)
        assert_close(made.theta, fresh.theta, 1e-12)
        return ran

    assert ran_the_network() and not ran_the_network(lr=0.01, mu=0.5, epochs=7, S=4, gamma=0.1)
    for changed in x[11], y[11:], network[2].bias.data:
        changed.copy_(1 - changed)
        assert ran_the_network() and not ran_the_network()
    network[1] = nn.GELU()  # which changes no weight
    assert ran_the_network() and not ran_the_network()
    assert ran_the_network(bs=4) and ran_the_network(bs=4, width=2 * WIDTH)
    assert not ran_the_network(False, bs=4, width=2 * WIDTH)
    assert ran_the_network(False, bs=4, width=2 * WIDTH)


def test_rows_and_outputs_past_the_budget_go_to_a_file():
    network, data = wide(), examples(classes=2, count=400)
    settings = {"width": 1024, "bs": 8, "lr": 0.005, **kind_of("cross_entropy")}
    expected, spill = trained(network, data, **settings).theta, Store._spill
    with (
        mock.patch.object(_call.memory, "budget", return_value=6 << 20),
        mock.patch.object(Store, "_spill", autospec=True, side_effect=spill) as spilled,
    ):
        assert_close(trained(network, data, **settings).theta, expected, 1e-10)
    assert spilled.called


def test_changing_data_keeps_its_first_draw_and_says_so():
    with warns_once("first one's draw"):
        trained(wide(), Augmented("own"), width=WIDTH)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*first one's draw")
        trained(wide(), by_loader(examples()), width=WIDTH)


def test_a_rank_restriction_is_sketched_too():
    network, data, settings = mlp(), examples(), {"bs": 12, "rank_restriction": 2, "width": 1000}
    before, after = (trained(network, data, lr=lr, **settings).theta for lr in (0, 0.05))
    assert torch.linalg.matrix_rank(after - before, rtol=1e-9) == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradient_modes_and_bars_change_nothing(mode, tmp_path, capsys):
    network, data, path = wide(), examples(), tmp_path / "weights.pt"
    expected = trained(network, data, width=WIDTH).theta
    with mode(), warns_once("grows"):
        shown = {"verbose": True, "extra_verbose": True, "save_weights": path}
        assert_close(trained(network, data, width=WIDTH, **shown).theta, expected, 1e-10)
        (loaded := posterior(network)).pre_load(path)
    loaded.theta.mul_(1)
    assert_close(loaded.theta, expected, 1e-10)
    assert "Training finished" in capsys.readouterr().out


def test_examples_that_share_batch_statistics_keep_their_batches():
    network, data = mlp(), examples()
    network.insert(1, nn.BatchNorm1d(6, track_running_stats=False).double())
    centre = nn.utils.parameters_to_vector(network.parameters()).detach()
    settings = {"bs": 4, "width": 1000}
    start = trained(network, data, lr=0, **settings).theta.T - centre
    D, _ = specified(by_autograd(network), [len(centre)], data, bs=4, start=start)
    assert_close(trained(network, data, **settings).theta.T - centre, D, 1e-10)


def test_a_float16_network_returns_float16():
    data, results = TensorDataset(*(t.float() for t in examples().tensors)), []
    for network, precision in (wide().float(), "single"), (wide().half(), "half"):
        made = LinearSampling.Posterior(network, precision=precision)
        torch.manual_seed(2)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*linearised in float32")
            made.train(data, **SETTINGS, width=WIDTH)
        results.append(made.test(data, 5))
    assert results[1].dtype == made.theta.dtype == torch.float16
    assert_close(results[1], results[0], 0.02)


def test_a_long_exact_job_is_told_of_the_width_once():
    made, data = posterior(wide()), examples(count=40)
    slow = mock.patch.multiple(choosing, _MINUTES=0, _WORTH_SAYING=0)
    uncached = mock.patch("fastlin._operators.dataset.WORTH_KEEPING", 0)
    with slow, uncached, warns_once(r'train\(\.\.\., width="auto"\)'):
        for epochs in 2, 20:
            made.train(data, 5, epochs=epochs, lr=0.01)


@pytest.mark.parametrize("schedule", ["rows", "streamed"])
def test_a_job_is_judged_by_the_networks_work_under_any_schedule(schedule):
    """Its filters meet 1,024 pixels, so that a pass takes far longer than a product with rows."""
    layers = nn.Conv2d(1, 32, 3, padding=1), nn.Tanh(), nn.Conv2d(32, 32, 3, padding=1), nn.Tanh()
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 2))
    data = by_loader(examples(1, 32, 32, count=16))
    stop = mock.patch.object(_call, "Driver", side_effect=InterruptedError)
    with forced(schedule), stop, warns_once("minutes"), pytest.raises(InterruptedError):
        trained(network.double(), data, bs=8, epochs=20_000)


def test_a_width_that_the_descent_uses_up_is_refused_or_doubted():
    with pytest.raises(FastlinError, match=r"Train again with width=\d+.*auto"):
        trained(wide(), examples(classes=2), task="classification", width=2, epochs=200)
    with warns_once("is narrow"):
        trained(wide(), examples(classes=2), task="classification", width=12, epochs=30, S=50)


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"width": 0}, "width must"),
        ({"width": "wide"}, "width must"),
        ({"width": 2.5}, "width must"),
        ({"keep_rows": True}, "needs a width"),
        ({"width": WIDTH, "S": 10**13}, "bytes"),
        ({"width": WIDTH, "lr": 100, "epochs": 30}, "diverged"),
    ],
)
def test_bad_settings(settings, text):
    with pytest.raises(FastlinError, match=text):
        trained(wide(), examples(), **settings)


@pytest.mark.filterwarnings("ignore:fastlin")
@pytest.mark.parametrize("width", [None, 8192])
@pytest.mark.parametrize("loss", ["logits", "cross_entropy"])
def test_stacked_texts_give_what_a_loader_does_and_a_width_trims_them(loss, width):
    network = stock("bert", "SequenceClassification")
    data = StackDataset(**texts(), labels=torch.arange(70) % 3)
    settings = {"width": width, "lr": 1e-3, "epochs": 2, **kind_of(loss)}
    with shapes_seen(network) as seen:
        stacked = trained(network, data, **settings)
    state = torch.get_rng_state()
    loaded = trained(network, by_loader(data), **settings)
    assert_close(stacked.theta, loaded.theta, 1e-8)
    assert torch.equal(state, torch.get_rng_state())
    assert (sum(shape[1] < PADDED for shape in seen) > 10) == (width is not None)
