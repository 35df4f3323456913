"""`Posterior.module()` gives what `predict` does, as a snapshot that torch can move."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

import fastlin
from fastlin import FastlinError
from fastlin._forms import spectral
from fastlin._serving import spread, tables
from fastlin._serving.slopes import UNARY
from tests import saved
from tests.helpers import heads
from tests.helpers.heads import CASES, VECTORS, assert_as_predicted, fitted
from tests.helpers.oracle import ANY_PROGRESS
from tests.helpers.support import assert_close, choices, distribution_of
from tests.helpers.zoo import Net

pytestmark = [ANY_PROGRESS, pytest.mark.filterwarnings("ignore:fastlin.*(sketch|no variance)")]
SOLVERS = {
    "exact": fastlin.Exact(),
    "sketch": fastlin.Sketch(),
    "sgd": fastlin.SGD(epochs=2),
    "projection": fastlin.Projection(),
}
VARIED = "classes", "regression", "softplus", "log_softmax", "pooled", "tied", "addmm", "parallel"


def assert_plain(posterior, *inputs, tolerance=1e-9):
    """The module agrees with `predict`, and without running it. Returns the module."""
    module = posterior.module()
    for x in inputs:
        assert_as_predicted(module(x), posterior.predict([(x,)]), tolerance)
    assert choices(module)["module"] == ["plain"]
    return module


def assert_eager(posterior, x, reason):
    module = posterior.module()
    for _ in range(2):
        assert_as_predicted(module(x), posterior.predict(x))
    assert "eager" in choices(module)["module"]
    assert any(reason in obstacle for obstacle in choices(posterior)["obstacle"])
    return module


@pytest.mark.parametrize(
    "name, solver",
    [
        *product(CASES, ["exact"]),
        *product(VARIED, ["sketch", "sgd"]),
        *product(VARIED[:2], ["projection"]),
    ],
)
def test_every_last_layer(name, solver):
    case, posterior = fitted(name, solver=SOLVERS[solver])
    assert_plain(posterior, case.inputs(5), case.inputs(1))


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("name", ["classes", "regression", "noise function"])
def test_calibrated_and_loaded(name, solver, tmp_path):
    case, posterior = fitted(name, solver=SOLVERS[solver])
    x, y = heads.labelled(case, 60)
    before = (old := posterior.module())(x)
    posterior.calibrate((x, torch.randint(3, (60,)) if y is None else 3 * y))
    after = assert_plain(posterior, x)(x)
    assert not torch.allclose(after.variance, before.variance)
    assert all(map(torch.equal, old(x), before))

    posterior.save(tmp_path / "posterior")
    functions = {name: given for name, given in case.settings.items() if callable(given)}
    assert_plain(fastlin.load(tmp_path / "posterior", case.model, **functions), x)


def test_each_output_has_its_own_scale():
    case, posterior = fitted("regression")
    found = assert_plain(posterior, x := case.inputs(3))(x)
    noise = (found.predictive_variance - found.variance)[0]
    assert found._fields == ("mean", "variance", "predictive_variance") and noise[1] > 9 * noise[0]


@pytest.mark.parametrize("name", ["exact-1", "posterior-1", "projection-1"])
def test_files_of_format_1(name):
    posterior = fastlin.load(saved.FOLDER / f"{name}.safetensors", saved.model())
    x = saved.new_inputs()
    assert_as_predicted(posterior.module()(x), posterior.predict(x))


def test_a_classifier_whose_header_does_not_say_what_its_outputs_are():
    def as_format_1(name):
        posterior = fitted(name)[1]
        posterior._predictor.likelihood = replace(posterior._predictor.likelihood, output_kind=None)
        return posterior

    assert_plain(as_format_1("classes"), VECTORS(3))
    assert len(assert_eager(as_format_1("softmax"), VECTORS(3), "does not say")(VECTORS(3))) == 2


@pytest.mark.parametrize("solver", [fastlin.Exact(), fastlin.Sketch()])
def test_a_head_too_wide_to_hold_samples(solver, monkeypatch):
    monkeypatch.setattr(spectral, "MOST_HELD", 10)
    case, posterior = fitted("tied", solver=solver)
    assert distribution_of(posterior)._held is None
    assert_plain(posterior, case.inputs(3))


@pytest.mark.parametrize("solver", [fastlin.Exact(), fastlin.Exact(rank=9), fastlin.Sketch(32)])
@pytest.mark.parametrize("dtype, tolerance", [(torch.float64, 1e-9), (torch.float32, 1e-4)])
def test_more_features_than_examples(solver, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(tables, "_WIDEST_SQUARE", 100)
    monkeypatch.setattr(tables, "_ROWS", 16)
    torch.manual_seed(0)
    model, x = nn.Linear(200, 2).to(dtype), torch.randn(30, 200)
    settings = {"solver": solver, "prior_std": 0.5, "noise_std": 3.0, "params": "last_layer"}
    posterior = fastlin.fit(model, (x[:24], x[:24, :2]), "regression", **settings)
    module = assert_plain(posterior, x, tolerance=tolerance)
    assert sum(t.numel() for t in module.buffers()) < 200 * 200 / 1.5


def test_wide_parallel_heads_on_a_frozen_backbone():
    torch.manual_seed(0)
    parts = {"body": nn.Linear(4, 300), "a": nn.Linear(300, 2), "b": nn.Linear(300, 2)}
    model = Net(lambda m, x: m.a(h := m.body(x).tanh()) * m.b(h), **parts).double()
    model.body.requires_grad_(False)
    assert_plain(fastlin.fit(model, VECTORS(20), "classification"), VECTORS(3))


def test_many_tangents_go_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr(spread, "_MOST_TANGENTS", 50)
    assert_plain(fitted("log_softmax")[1], VECTORS(5))


ENTRYWISE = {name: getattr(F, name, None) or getattr(torch, name, None) for name in UNARY}
ENTRYWISE |= {
    "sqrt": lambda z: (z + 3).sqrt(),
    "rsqrt": lambda z: (z + 3).rsqrt(),
    "log": lambda z: (z + 3).log(),
    "clamp": lambda z: z.clamp(-0.1, 0.3),
    "clip": lambda z: z.clip(min=0),
    "log1p": lambda z: (z + 2).log1p(),
    "log_sigmoid": F.logsigmoid,
    "logit": lambda z: (z + 0.5).logit(0.2),
    "softplus": nn.Softplus(2, 0.5),
    "hardtanh": nn.Hardtanh(-0.1, 0.3),
    "leaky_relu": nn.LeakyReLU(0.2, inplace=True),
    "clamp_min": lambda z: z.clamp_min(0),
    "clamp_max": lambda z: z.clamp_max(0),
    "masked_fill": lambda z: z.masked_fill(z > 0.2, 1),
    "batch_norm": lambda z: F.batch_norm(z, z.new_zeros(3), z.new_full((3,), 2)),
    "gelu by tanh": nn.GELU("tanh"),
    "arithmetic": lambda z: 2 / (z + 3) - z**3 / (3 - z) + torch.add(z, z, alpha=2),
    "layer_norm": lambda z: F.layer_norm(z, (3,), z.new_tensor([1, 2, 3])),
    "stacked": lambda z: torch.stack((z.flip(1), torch.ones_like(z), z.detach() * z), -1),
}


@pytest.mark.parametrize("name", ENTRYWISE)
def test_every_rule(name):
    torch.manual_seed(0)
    model, x = heads.after(ENTRYWISE[name]).double(), VECTORS(20)
    assert_plain(
        fastlin.fit(model, x, "multilabel", solver=fastlin.Projection()), x, tolerance=1e-6
    )


def _assigned(z):
    z = z.clone()
    z[:, 0] = 0.5
    return z


def _edited_through_a_view(z):
    z[:, 0].mul_(3)
    return z


def _written_elsewhere(z):
    out = z.new_zeros(z.shape)
    out[:, 1:] = z[:, :2]
    return z + out


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, z: z * 1)
    backward = staticmethod(lambda ctx, g: 2 * g)


@pytest.mark.parametrize(
    "tail, reason",
    [
        (lambda z: z.cumsum(1), "no rule for cumsum"),
        (_assigned, "setitem"),
        (_edited_through_a_view, "edits a view"),
        (_written_elsewhere, "into another tensor"),
        (Doubled.apply, "custom function"),
    ],
)
def test_what_cannot_be_followed_runs_through_predict(tail, reason):
    torch.manual_seed(0)
    x = VECTORS(9)
    assert_eager(fastlin.fit(heads.after(tail).double(), x, "multilabel"), x, reason)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_step_that_is_out_of_sight_fails_the_self_check():
    hidden, x = torch.jit.trace(lambda z: z.sin(), VECTORS(2)), VECTORS(9)
    posterior = fastlin.fit(heads.after(lambda z: z + hidden(z)).double(), x, "multilabel")
    with pytest.warns(RuntimeWarning, match="differs from predict's"):
        module = assert_eager(posterior, x, "differs from predict's")
    with pytest.raises(FastlinError, match="differs from predict's"):
        torch.export.export(module, (x,))


@pytest.mark.parametrize("width", [6, 300])
def test_a_whole_network_runs_through_predict(width):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 1)).double()
    x = VECTORS(20)
    posterior = fastlin.fit(model, (x, x[:, 0]), "regression")
    module = assert_eager(posterior, x, "not a last layer's")
    assert torch.autograd.gradcheck(lambda x: module(x).variance, VECTORS(2).requires_grad_())
    assert_as_predicted(module.float()(x), posterior.predict(x), 1e-4)
    assert module(x).mean.dtype == torch.float32


def test_a_model_that_changes_itself_runs_through_predict():
    def counting(m, x):
        m.calls += 1
        return m.net(x * m.calls)

    model, x = Net(counting, net=heads.mlp()).double(), VECTORS(9)
    model.register_buffer("calls", torch.zeros(()))
    assert_eager(fastlin.fit(model, [x], "classification"), x[:3], "changes its own")


def test_each_call_follows_its_own_branch():
    def branching(m, x):
        z = m.net(x.mul_(2))
        return z if x[0, 0] > 0 else 3 * z if x[0, 1] > 0 else z.cumsum(1)

    torch.manual_seed(0)
    x = VECTORS(9).abs()
    posterior = fastlin.fit(Net(branching, net=heads.mlp()).double(), x, "classification")
    module = posterior.module()
    for signs in ([1, 1, 1, 1], [-1, 1, 1, 1], [-1, -1, 1, 1]) * 2:
        given = x * torch.tensor(signs)
        assert_as_predicted(module(given), posterior.predict([(given,)]))
        assert torch.equal(given.abs(), x)


@pytest.mark.parametrize("name", ["classes", "regression", "pooled", "parallel", "noise function"])
def test_it_differentiates_in_its_inputs(name):
    case, posterior = fitted(name)
    module, x = posterior.module(), case.inputs(2).requires_grad_()
    assert torch.autograd.gradcheck(module, x, fast_mode=True)
    assert torch.autograd.gradgradcheck(module, x, fast_mode=True)
    own = torch.func.grad(lambda x, fresh: fresh(x).variance.sum())
    (expected,) = torch.autograd.grad(posterior.predict(x).variance.sum(), x)
    assert_close(own(x, posterior.module()), expected, 1e-8)
    assert all(p.grad is None for p in (*module.parameters(), *case.model.parameters()))


def test_moving_it_leaves_the_model_and_the_posterior_alone():
    case, posterior = fitted("dropout")
    x, module = case.inputs(5), posterior.module()
    expected = posterior.predict(x)
    assert_as_predicted(nn.Sequential(module).train().float()(x), expected, 1e-5)
    assert module(x).variance.dtype == torch.float32 and not module(x).mean.requires_grad
    assert_as_predicted(module.bfloat16()(x), expected, 0.05)
    assert {t.dtype for t in module.spread.buffers()} == {torch.float32}
    assert module.to("meta")(x.to("meta")).probs.is_meta
    assert case.model.training and all(p.requires_grad for p in case.model.parameters())
    assert {(p.dtype, p.device.type) for p in case.model.parameters()} == {(torch.float64, "cpu")}
    assert torch.equal(posterior.predict(x).variance, expected.variance)


@pytest.mark.parametrize(
    "own, asked, tolerance",
    [
        (torch.bfloat16, None, 1e-4),
        (torch.float16, torch.float32, 1e-4),
        (torch.float32, torch.float64, 1e-9),
        (torch.float32, torch.bfloat16, 0.03),
    ],
)
def test_other_precisions(own, asked, tolerance):
    case, posterior = fitted("regression", own, dtype=asked)
    assert_plain(posterior, case.inputs(5), tolerance=tolerance)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_mode_has_no_effect(mode):
    case, posterior = fitted("classes", torch.float32)
    with mode():
        assert_plain(posterior, case.inputs(5), tolerance=1e-5).to("cpu")(case.inputs(1))


def test_it_keeps_the_weights_that_it_was_made_with():
    case, posterior = fitted("regression")
    x, module = case.inputs(5), posterior.module()
    expected = posterior.predict(x)
    case.model[0].reset_parameters()
    assert_as_predicted(module(x), expected)
    with pytest.raises(FastlinError, match="not the ones"):
        posterior.module()


def test_it_refuses_new_weights_of_its_own():
    case, posterior = fitted("regression")
    x, module = case.inputs(5), posterior.module()
    kept = copy.deepcopy(module.state_dict())
    module.model.load_state_dict(heads.mlp(2).state_dict())
    for use in (module, lambda x: module.float(), lambda x: torch.export.export(module, (x,))):
        with pytest.raises(FastlinError, match="have been changed"):
            use(x)
    module.load_state_dict(kept)
    assert_as_predicted(module(x), posterior.predict(x))


@pytest.mark.parametrize("again", [copy.deepcopy, lambda held: pickle.loads(pickle.dumps(held))])
def test_it_can_be_copied(again):
    case, posterior = fitted("regression")
    x, module = case.inputs(5), posterior.module()
    module(x)
    assert_as_predicted(again(module)(x), posterior.predict(x))


def test_threads_share_it():
    case, posterior = fitted("softplus")
    inputs, module = [case.inputs(n) for n in range(1, 25)], posterior.module()
    with ThreadPoolExecutor(4) as pool:
        for x, found in zip(inputs, pool.map(module, inputs), strict=True):
            assert_as_predicted(found, posterior.predict(x))


def test_bad_input():
    case, posterior = fitted("classes")
    module = posterior.module()
    with pytest.raises(FastlinError, match="The model failed on inputs"):
        module(torch.randn(2, 9))
    with pytest.raises(FastlinError, match=r"pass x\[None\]"):
        module(case.inputs(1)[0])
    with pytest.raises(FastlinError, match="empty"):
        module(case.inputs(0))
    assert "eager" not in choices(module)["module"]
    with pytest.raises(FastlinError, match="at least 2 samples"):
        fitted("classes", samples=1, solver=fastlin.Projection())[1].module()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_a_large_call_takes_the_faster_product_unless_autograd_follows_it(monkeypatch):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(3, 40), nn.Tanh(), nn.Linear(40, 2)), torch.randn(90, 3)
    posterior = fastlin.fit(model, x, "classification", noise_std=1.0)
    module, expected = posterior.module(), posterior.predict(x).variance
    module(x)
    products = sys.modules["fastlin._kernels.matmul"]
    monkeypatch.setattr(products, "_ONEDNN_FROM", 1)
    spy = mock.Mock(wraps=products._by_onednn)
    with products.using_library("oneDNN"), mock.patch.object(products, "_by_onednn", spy):
        assert_close(module(x).variance, expected, 1e-4)
        assert_close(module(x[:9]).variance, expected[:9], 1e-4)
        (slopes,) = torch.autograd.grad(module(own := x.clone().requires_grad_())[1].sum(), own)
        with forward_ad.dual_level():
            dual = module(forward_ad.make_dual(x, torch.ones_like(x))).variance
            assert_close(forward_ad.unpack_dual(dual).tangent.sum(1), slopes.sum(1), 1e-3)
    assert spy.call_count == 1
