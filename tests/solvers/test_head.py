"""A last layer with something after it gets its exact posterior by default."""

import math
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastlin
from fastlin._forms import PerOutput, Spectral
from fastlin._solvers import auto
from tests.helpers.support import assert_close, choices

SCALES = {"prior_std": 0.7, "noise_std": 0.3}


class Net(nn.Module):
    """`after` of a `layer`, or of the sum of two, on three fixed nonlinear channels."""

    def __init__(self, layer, after, second=None):
        super().__init__()
        self.layer, self.second, self.after = layer, second, after

    def forward(self, x):
        z = self.layer(x.tanh())
        return self.after(z if self.second is None else z + self.second(x.cos()))


def resize(*size, **settings):
    return lambda z: F.interpolate(z, size, **settings)


def conv(after, axes=2, classes=2, window=1, second=None):
    layer = getattr(nn, f"Conv{axes}d")(3, classes, window, padding=window // 2)
    return Net(layer, after, second), (3, *(5, 4, 3)[:axes])


def linear(after, classes=4):
    return Net(nn.Linear(3, classes), after), (3,)


BILINEAR = resize(11, 9, mode="bilinear")
BLUR = torch.linspace(-1, 2, 9).view(1, 1, 3, 3).double().expand(2, 1, 3, 3)
SHARED = {
    "bilinear": lambda: conv(BILINEAR, window=3),
    "corners": lambda: conv(resize(13, 10, mode="bilinear", align_corners=True)),
    "nearest": lambda: conv(resize(7, 12)),
    "bicubic": lambda: conv(resize(15, 8, mode="bicubic"), classes=1),
    "linear": lambda: conv(resize(23, mode="linear"), 1),
    "trilinear": lambda: conv(resize(7, 6, 5, mode="trilinear"), 3),
    "cropped": lambda: conv(
        lambda z: BILINEAR(z / 2)[..., 1:-2, 2:].permute(0, 2, 3, 1), classes=3
    ),
    "padded": lambda: conv(lambda z: F.pad(F.pad(z, (1, 2, 0, 1), "reflect"), (2, 0, 1, 1))),
    "pooled": lambda: conv(lambda z: F.avg_pool2d(z, 3, 2, 1)),
    "filtered": lambda: conv(lambda z: F.conv2d(z, BLUR, padding=1, groups=2)),
    "two layers": lambda: conv(BILINEAR, second=nn.Conv2d(3, 2, 3, padding=1)),
    "depth": lambda: conv(lambda z: BILINEAR(F.softplus(z)).sigmoid(), classes=1),
    "tokens": lambda: (
        Net(nn.Linear(3, 2), lambda z: BILINEAR(z.mT.unflatten(2, (3, 4)))),
        (12, 3),
    ),
}
APART = {
    "sigmoid": lambda: linear(lambda z: (3 * z).sigmoid()),
    "dead": lambda: linear(lambda z: (z + torch.tensor([0, 1, -9, 0])).relu()),
    "scaled": lambda: linear(lambda z: z * torch.tensor([0.1, -1, 3, 20]) + 5),
    "image": lambda: conv(torch.exp, window=3),
    "masks": lambda: conv(lambda z: BILINEAR(z).tanh()),
    "two sigmoids": lambda: conv(torch.sigmoid, second=nn.Conv2d(3, 2, 1, bias=False)),
}
CASES = SHARED | APART


def problem(name, count=9):
    torch.manual_seed(0)
    model, shape = CASES[name]()
    x = torch.randn(count + 2, *shape, dtype=torch.float64)
    output = model.double()(x).detach()
    return model, (x[2:], (output + torch.randn_like(output) / 3)[2:]), x[:2]


def rows_of(model, x):
    named = {name: p.detach() for name, p in model.named_parameters()}
    call = torch.func.jacfwd(lambda own: torch.func.functional_call(model, own, x).flatten())
    return torch.cat([part.flatten(1) for part in call(named).values()], 1)


def reference(model, data, new, prior_std, noise_std):
    """The mean and the covariance at `new`. The noise may be a tensor, and labels NaN."""
    x, y = data
    weights = (~y.isnan() / torch.as_tensor(noise_std, dtype=y.dtype)).flatten()
    rows, at_new = rows_of(model, x) * weights[:, None], rows_of(model, new)
    covariance = (rows.T @ rows + torch.eye(rows.shape[1]).double() / prior_std**2).inverse()
    shift = at_new @ covariance @ rows.T @ ((y - model(x)).nan_to_num().flatten() * weights)
    output = model(new)
    return (output + shift.view_as(output)).detach(), at_new @ covariance @ at_new.T


def check(posterior, model, data, new, noise_std=None, tolerance=1e-8):
    noise_std = posterior.noise_std if noise_std is None else noise_std
    mean, covariance = reference(model, data, new, posterior.prior_std, noise_std)
    prediction = posterior.predict(new)
    assert_close(prediction.mean, mean, tolerance)
    assert_close(prediction.variance.flatten(), covariance.diagonal(), tolerance)
    assert_close(prediction.covariance, covariance, tolerance)
    return prediction


def fit(model, data, task="regression", **settings):
    return fastlin.fit(model, data, task, params="last_layer", batch_size=4, **settings)


def distribution_of(posterior):
    return posterior._predictor.form.distribution


@pytest.mark.parametrize("name", CASES)
def test_the_default_is_the_exact_posterior_through_every_interface(name, tmp_path):
    model, (x, y), new = problem(name)
    posterior = fit(model, (x[:2], y[:2]), **SCALES)
    assert type(distribution_of(posterior)) is (Spectral if name in SHARED else PerOutput)
    assert choices(posterior)["features"] == [True]
    check(posterior, model, (x[:2], y[:2]), new)
    posterior.update((x[2:], y[2:])).save(tmp_path / "posterior")
    prediction = check(fastlin.load(tmp_path / "posterior", model), model, (x, y), new)
    served = posterior.module()(new)
    assert_close(served.mean, prediction.mean, 1e-9)
    assert_close(served.variance, prediction.variance, 1e-9)


@pytest.mark.parametrize("name", ["bilinear", "two layers", "sigmoid", "masks", "scaled"])
@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_scales_samples_and_calibration_are_those_of_the_written_rows(name, task, monkeypatch):
    model, data, new = problem(name, 30)
    data = data if task == "regression" else (data[0], (data[1] > 0.3).double())
    found = []
    for written in (False, True):
        if written:
            monkeypatch.setattr("fastlin._planner.schedules.as_features", lambda *_: None)
        settings = {"solver": fastlin.Exact(), "noise_std": 0.3 if task == "regression" else None}
        posterior = fit(model, (data[0][:20], data[1][:20]), task, **settings)
        assert choices(posterior)["features"] == [not written]
        values = [posterior.prior_std, posterior.noise_std, *posterior.report.residuals]
        if task == "regression":
            posterior.calibrate((data[0][20:], data[1][20:]))
        prediction = posterior.predict(new)
        found.append((torch.tensor(values), prediction.samples, prediction.variance))
    for ours, expected in zip(*found, strict=True):
        assert_close(ours, expected, 1e-6)


@pytest.mark.parametrize("name", ["bilinear", "sigmoid", "masks"])
@pytest.mark.parametrize("kind", ["whole positions", "single labels", "later", "noise"])
def test_missing_labels_and_each_outputs_own_noise(name, kind):
    model, (x, y), new = problem(name)
    noise = 0.1 + torch.rand(y.shape[1:], dtype=y.dtype) if kind == "noise" else 0.3
    missing = torch.rand(y[:, :1].shape if kind == "whole positions" else y.shape) < 0.4
    missing[:5] &= kind != "later"
    y = y if kind == "noise" else y.masked_fill(missing, torch.nan)
    posterior = fit(model, (x[:5], y[:5]), prior_std=0.7, noise_std=noise)
    check(posterior.update((x[5:], y[5:])), model, (x, y), new, noise, 1e-6)
    assert posterior._predictor.form.subspace.head is not None


@pytest.mark.parametrize("name", ["bilinear", "two layers", "sigmoid", "masks"])
def test_the_module_exports_and_gradients_reach_the_inputs(name):
    model, data, new = problem(name)
    posterior = fit(model, data, **SCALES)
    exported = torch.export.export(posterior.module(), (new,)).module()
    assert_close(exported(2 * new)[1], posterior.predict(2 * new).variance, 1e-9)
    assert torch.autograd.gradcheck(
        lambda x: ((p := posterior.predict(x)).mean + p.variance).flatten()[::23],
        new[:1].clone().requires_grad_(),
        fast_mode=True,
    )


def test_a_sketch_of_resampled_features_and_a_descent_on_them():
    model, data, new = problem("bilinear")
    sketched = fit(model, data, solver=fastlin.Sketch(), **SCALES)
    check(sketched, model, data, new, tolerance=1e-6)
    mean, _ = reference(model, data, new, **SCALES)
    projected = fastlin.fit(
        model, data, "regression", params="last_layer", solver=fastlin.Projection(), **SCALES
    )
    assert_close(projected.predict(new).mean, mean, 1e-6)


@pytest.mark.parametrize(
    "after",
    [
        lambda z: BILINEAR(z.sigmoid()),
        lambda z: BILINEAR(z).flip(1),
        lambda z: F.max_pool2d(z, 2),
        lambda z: BILINEAR(z - z.mean(0)),
    ],
    ids=["activation first", "classes swapped", "maximum", "examples mixed"],
)
def test_a_map_that_differs_between_classes_or_examples_is_not_taken_for_a_fixed_one(after):
    torch.manual_seed(0)
    model, x = conv(after)[0].double(), torch.randn(6, 3, 5, 4, dtype=torch.float64)
    data = x[:4], torch.randn_like(model(x[:4]))
    posterior = fit(model, data, **SCALES)
    assert choices(posterior)["features"] == [False]
    check(posterior, model, data, x[4:])


@pytest.mark.filterwarnings("ignore:fastlin. a sketch of width")
def test_a_sketch_takes_over_where_a_basis_for_each_output_does_not_fit():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(60, 200), nn.Sigmoid()).double()
    x, new = torch.randn(61, 60).double(), torch.randn(5, 60).double()
    data, found = (x, model(x).detach() + 0.1 * torch.randn(61, 200)), []
    for memory, solver in ("13MB", "Exact"), ("11MB", "Sketch"):
        posterior = fit(model, data, memory=memory, prior_std=0.5, noise_std=1.0)
        assert choices(posterior)["solver"] == [solver]
        found.append(posterior.predict(new).variance)
    assert (found[1] / found[0]).min() > 1


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_one_feature_past_the_widest_exact_head_changes_little(task, monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 199), nn.ReLU(), nn.Linear(199, 2)).double()
    x, new = torch.randn(300, 5).double(), 2 * torch.randn(20, 5).double()
    data, found = (x, model(x).detach() + 0.3 * torch.randn(300, 2)), []
    for widest, solver in (200, "Exact"), (199, "Sketch"):
        monkeypatch.setattr(auto, "_WIDEST_FEATURES", widest)
        posterior = fit(model, data if task == "regression" else x, task, **SCALES)
        assert choices(posterior)["solver"] == [solver]
        found.append(posterior.predict(new).variance)
    assert (found[1] / found[0]).log().abs().max() < 0.1


@pytest.mark.parametrize("name", ["bilinear", "sigmoid", "masks"])
def test_a_head_is_limited_by_its_features_and_not_as_written_rows_are(name, monkeypatch):
    monkeypatch.setattr(auto, "_LARGEST_BASIS", 1)
    model, data, new = problem(name)
    posterior = fit(model, data, **SCALES)
    assert choices(posterior)["solver"] == ["Exact"]
    check(posterior, model, data, new)


def widening(*widths, activation=nn.Tanh):
    """A trained network of these `widths` before a sigmoid, and its data."""
    torch.manual_seed(0)
    layers = [m for pair in pairwise(widths) for m in (nn.Linear(*pair), activation())]
    model, x = nn.Sequential(*layers[:-1], nn.Sigmoid()).double(), torch.randn(20, widths[0])
    y = ((x @ torch.randn(widths[0], 4) / 2).sin() @ torch.randn(4, widths[-1])).sigmoid()
    data = x.double(), (y + 0.02 * torch.randn_like(y)).double()
    optimiser = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(150):
        optimiser.zero_grad()
        F.mse_loss(model(data[0]), data[1]).backward()
        optimiser.step()
    return model, data


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU])
def test_a_regression_takes_a_head_that_is_nearly_the_network_with_no_jump(activation):
    found = []
    for outputs, chosen in (67, "trainable"), (68, "last_layer"):
        model, data = widening(3, 8, outputs, activation=activation)
        posterior = fastlin.fit(model, data, "regression", noise_std=0.02)
        assert choices(posterior)["params"] == [chosen]
        new = torch.randn(50, 3, generator=torch.Generator().manual_seed(1)).double()
        found.append(torch.stack([posterior.predict(s * new).variance.median() for s in (1, 5)]))
    assert (found[1] / found[0]).sqrt().log().abs().max() < math.log(2)
    assert type(distribution_of(posterior)) is PerOutput


@pytest.mark.parametrize("widths", [(2, 3, 3, 100), (4, 3, 80), (1, 41, 40)])
def test_a_deeper_or_narrowing_network_is_taken_whole(widths):
    posterior = fastlin.fit(*widening(*widths), "regression", noise_std=0.02)
    assert choices(posterior)["params"] == ["trainable"]


def test_outputs_that_are_only_scaled_share_one_basis():
    model, (x, y), _ = problem("scaled")
    posterior = fit(model, (x[:5], y[:5]), **SCALES).update((x[5:], y[5:]))
    assert len(distribution_of(posterior).bases) == 1


def test_an_update_through_something_else_is_refused():
    model, (x, y), new = problem("sigmoid")
    posterior = fit(model, (x[:5], y[:5]), **SCALES)
    model.after, before = lambda z: z.softmax(1), model.after
    with pytest.raises(fastlin.FastlinError, match="not as it was in the fit"):
        posterior.update((x[5:], y[5:]))
    model.after = before
    check(posterior, model, (x[:5], y[:5]), new)


@pytest.mark.parametrize("name", ["bilinear", "sigmoid"])
def test_data_that_can_be_read_only_once(name):
    model, (x, y), new = problem(name)
    batches = zip(x.split(4), y.split(4), strict=True)
    posterior = fastlin.fit(model, batches, "regression", params="last_layer", **SCALES)
    check(posterior, model, (x, y), new)


def test_a_stock_segmentation_model_with_two_heads():
    segmentation = pytest.importorskip("torchvision.models.segmentation")
    torch.manual_seed(0)
    model = segmentation.lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=3).double()
    x, heads = torch.randn(4, 3, 40, 33).double(), model.classifier
    for layer in model.modules():
        layer.momentum = 1.0
    model(x)  # so that the normalisations have statistics
    posterior = fastlin.fit(model.eval(), x[:3], "classification", output=lambda out: out["out"])
    variance, seen = posterior.predict(x[3:]).variance, []
    for layer in heads.low_classifier, heads.high_classifier:
        layer.register_forward_pre_hook(lambda _, given: seen.append(given[0].detach()))
    model(x)
    features = F.pad(torch.cat(seen, 1), (0, 0, 0, 0, 0, 2), value=1)
    features = F.interpolate(features, x.shape[2:], mode="bilinear").movedim(1, -1)
    rows = features[:3].flatten(0, 2) / posterior.noise_std
    precision = rows.T @ rows + torch.eye(rows.shape[1]).double() / posterior.prior_std**2
    expected = (features[3] @ precision.inverse() * features[3]).sum(-1)
    assert_close(variance, expected.expand_as(variance), 1e-7)
