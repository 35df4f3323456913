"""Which outputs count, and how much: masks, given noise, and picking the output."""

import itertools
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastlin
from fastlin import SGD, Exact, FastlinError, Projection, Sketch
from tests.helpers.gaussian_process import NAMES, small_job, stacked
from tests.helpers.oracle import ANY_PROGRESS
from tests.helpers.support import SCHEDULES, assert_close, choices, dense_jacobian, forced
from tests.helpers.zoo import Net

pytestmark = ANY_PROGRESS
SCALES = {"prior_std": 0.5, "noise_std": 0.7}
EXACT = pytest.mark.parametrize("solver", [None, Exact(), Sketch()], ids=repr)
PARAMS = pytest.mark.parametrize("params", NAMES)


def process(model, x, y, new, noise, names=None, observed=None):
    """The dense posterior at a prior_std of 0.5, with a `noise` and a mask for each label."""
    fitted, J = stacked(model, [(x, y)], names)
    output, K = dense_jacobian(model, new, names)
    kept = slice(None) if observed is None else observed.flatten()
    residual = (0 * fitted if y is None else y.flatten() - fitted)[kept]
    noise, J = (noise * torch.ones_like(model(x))).detach().flatten()[kept], J[kept]
    gain = torch.linalg.solve(J @ J.T + (noise / 0.5).square().diag(), J @ K.T).T
    return output.flatten() + gain @ residual, 0.25 * (K @ K.T - gain @ J @ K.T)


def assert_is(prediction, expected, tolerance=1e-8):
    assert_close(prediction.mean.flatten(), expected[0], tolerance)
    assert_close(prediction.covariance, expected[1], tolerance)


def job(examples=24):
    model, batches, new = small_job(examples, outputs=3, batch=examples, hidden=6, inputs=4)
    return model, *batches[0], new


def some_missing(y, whole_rows):
    generator = torch.Generator().manual_seed(1)
    observed = torch.rand(len(y), 1 if whole_rows else y.shape[1], generator=generator) < 0.6
    observed[:4], observed[-4:] = False, True
    return observed.expand_as(y)


MARKS = {
    "NaN": lambda y, observed: y.where(observed, torch.nan),
    "NumPy": lambda y, observed: np.ma.masked_array(y.numpy(), ~observed.numpy()),
}


@EXACT
@PARAMS
@pytest.mark.parametrize("mark", MARKS)
@pytest.mark.parametrize("whole_rows", [True, False])
def test_missing_labels_add_nothing(solver, params, mark, whole_rows):
    model, x, y, new = job()
    observed = some_missing(y, whole_rows)
    data = x, MARKS[mark](y, observed)
    posterior = fastlin.fit(
        model, data, "regression", params=params, solver=solver, batch_size=4, **SCALES
    )
    assert_is(posterior.predict(new), process(model, x, y, new, 0.7, NAMES[params], observed))


@pytest.mark.filterwarnings("ignore:fastlin.*runs in every epoch")
@PARAMS
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("solver", [Projection(150), SGD(epochs=250)], ids=repr)
def test_the_samplers_reach_the_weighted_posterior(solver, schedule, params):
    model, x, y, new = job(12)
    observed, noise = some_missing(y, False), torch.tensor([0.5, 1.0, 2.0]).double()
    settings = {"params": params, "solver": solver, "batch_size": 4, "samples": 600}
    if schedule in ("autograd", "dense"):
        settings["samples"] = 2
    with forced(schedule):
        posterior = fastlin.fit(
            model,
            (x, y.where(observed, torch.nan)),
            "regression",
            prior_std=0.5,
            noise_std=noise,
            **settings,
        )
    mean, covariance = process(model, x, y, new, noise, NAMES[params], observed)
    p, spread = posterior.predict(new), covariance.diagonal()
    chance = 0.02 if isinstance(solver, Projection) else 4.5 / settings["samples"] ** 0.5
    assert ((p.mean.flatten() - mean).abs() < chance * spread.sqrt()).all()
    assert ((p.variance.flatten() / spread - 1).abs() < 6 / settings["samples"] ** 0.5).all()


@pytest.mark.parametrize("solver", [None, Sketch(), Projection(), SGD(epochs=2)], ids=repr)
@PARAMS
def test_what_is_under_a_mask_is_never_seen(solver, params):
    """Enough batches to share forward passes, and default scales."""
    model, x, _, new = job(160)
    y = model(x).detach() + 0.1 * torch.randn(160, 3).double()
    observed = some_missing(y, True)

    def samples(inputs):
        data = inputs, y.where(observed, torch.nan)
        return (
            fastlin.fit(model, data, "regression", params=params, solver=solver, batch_size=4)
            .predict(new)
            .samples
        )

    assert_close(samples(x.where(observed[:, :1], 5 * x + 3)), samples(x), 1e-9)


@EXACT
@PARAMS
@pytest.mark.parametrize("task", ["regression", "classification"])
def test_default_scales_are_those_of_the_labelled_examples(solver, params, task):
    model, x, y, new = job(120)
    y = y if task == "regression" else y.argmax(1)
    x[40:] += 3
    kept = fastlin.fit(model, (x[:40], y[:40]), task, params=params, solver=solver)
    y[40:] = torch.nan if task == "regression" else -100
    masked = fastlin.fit(model, (x, y), task, params=params, solver=solver)
    assert (masked.prior_std, masked.noise_std) == (kept.prior_std, kept.noise_std)
    assert_close(masked.predict(new).variance, kept.predict(new).variance, 1e-8)


@pytest.mark.parametrize("solver", [Projection(), SGD()], ids=repr)
def test_a_loader_whose_labels_come_late(solver):
    model, x, y, new = job(40)
    y[:20], y[28:] = torch.nan, torch.nan
    late, alone = (
        fastlin.fit(model, data, "regression", params="all", solver=solver, samples=200)
        for data in (
            DataLoader(TensorDataset(x, y), 4),
            DataLoader(TensorDataset(x[20:28], y[20:28]), 4),
        )
    )
    assert (late.prior_std, late.noise_std) == pytest.approx(
        (alone.prior_std, alone.noise_std), 0.2
    )
    assert 0.5 < late.predict(new).variance.mean() / alone.predict(new).variance.mean() < 1.5


@EXACT
@PARAMS
@pytest.mark.parametrize("layout", ["tokens", "pixels", "multilabel"])
def test_positions_labelled_minus_100(solver, params, layout):
    torch.manual_seed(0)
    layer = (lambda a, b: nn.Conv1d(a, b, 1)) if layout == "pixels" else nn.Linear
    model = nn.Sequential(layer(3, 5), nn.Tanh(), layer(5, 3)).double()
    x, new = torch.randn(10, 3, 3).double(), torch.randn(2, 3, 3).double()
    observed = torch.rand(10, 3, 3 if layout == "multilabel" else 1) < 0.5
    labels = torch.randint(2, observed.shape).where(observed, -100).squeeze(2)
    observed = (observed.mT if layout == "pixels" else observed).expand(10, 3, 3)
    task = "multilabel" if layout == "multilabel" else "classification"
    posterior = fastlin.fit(
        model, (x, labels), task, params=params, solver=solver, batch_size=4, **SCALES
    )
    assert_is(posterior.predict(new), process(model, x, None, new, 0.7, NAMES[params], observed))


def test_a_wide_head_whose_later_labels_are_partly_missing():
    torch.manual_seed(0)
    model, x, y = nn.Linear(400, 10).double(), torch.randn(64, 400).double(), torch.zeros(64, 10)
    y[40:, :5] = -100
    posterior = fastlin.fit(model, (x, y), "multilabel", **SCALES)
    assert choices(posterior)["bases"] == [10]
    assert_is(
        posterior.predict(x[39:41]), process(model, x, None, x[39:41], 0.7, None, y == 0), 1e-6
    )


def test_random_rows_leave_missing_labels_out():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 3)).double()
    x, y = torch.randn(300, 20, 3).double(), torch.zeros(300, 20, dtype=torch.int64)
    x[:, 10:] += 4
    y[:, 10:] = -100
    posterior = fastlin.fit(
        model, (x, y), "classification", params="all", solver=Sketch(256), **SCALES
    )
    assert choices(posterior)["outputs"] == [9000] and choices(posterior)["random"] == [True]
    kept = fastlin.fit(model, x[:, :10], "classification", params="all", solver=Exact(), **SCALES)
    ratio = posterior.predict(x[:5, 10:]).variance / kept.predict(x[:5, 10:]).variance
    assert 0.7 < ratio.min() and ratio.max() < 1.4


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
def test_minus_100_is_a_number_in_a_regression(dtype):
    model, x, y, new = job()
    y = y.to(dtype)
    y[::5] = -100
    posterior = fastlin.fit(model, (x[:16], y[:16]), "regression", **SCALES)
    assert_is(posterior.update((x[16:], y[16:])).predict(new), process(model, x, y, new, 0.7))
    assert choices(posterior.calibrate((x + 0.1, y)))["labels"] == [y.numel()]


def test_a_data_set_s_ragged_labels_are_padded_as_missing():
    class Tagger(nn.Sequential):
        def forward(self, input_ids, attention_mask=None):
            return super().forward(input_ids)[..., 0]

    torch.manual_seed(0)
    model, ids = Tagger(nn.Embedding(9, 4), nn.Linear(4, 1)).double(), torch.randint(9, (12, 5))
    y, real = torch.randn(12, 5).double(), torch.arange(5) <= torch.arange(12)[:, None] % 5
    rows = [{"input_ids": i[r], "labels": v[r]} for i, v, r in zip(ids, y, real, strict=True)]
    padded = {"input_ids": ids * real, "attention_mask": real, "labels": y.where(real, torch.nan)}
    ragged, whole = (
        fastlin.fit(model, data, "regression", params="last_layer", noise_std=0.5)
        for data in (torch.utils.data.Subset(rows, range(12)), padded)
    )
    assert ragged.prior_std == pytest.approx(whole.prior_std)
    assert_close(ragged.predict(ids).mean, whole.predict(ids).mean, 1e-8)


@pytest.mark.parametrize("solver", [None, Sketch(), Projection(), SGD()], ids=repr)
@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_some_label_must_count(solver, task):
    model, x, y, _ = job()
    with pytest.raises(FastlinError, match="Every label"):
        fastlin.fit(
            model, (x, 0 * y - (torch.nan if task == "regression" else 100)), task, solver=solver
        )


@pytest.mark.parametrize("mark", MARKS)
def test_calibration_skips_missing_labels(mark):
    model, x, y, _ = job(200)
    posterior = fastlin.fit(model, (x[:100], y[:100]), "regression")
    expected = posterior.calibrate((x[100:150], y[100:150])).noise_std
    observed = (torch.arange(100) < 50)[:, None].expand(-1, 3)
    assert posterior.calibrate(
        (x[100:], MARKS[mark](y[100:], observed))
    ).noise_std == pytest.approx(expected)


@EXACT
@PARAMS
@pytest.mark.parametrize("held", [torch.tensor, np.array, list])
def test_a_noise_for_each_output(solver, params, held, tmp_path):
    model, x, y, new = job()
    noise = torch.tensor([0.125, 0.5, 4.0]).double()
    settings = {"params": params, "solver": solver, "batch_size": 5, "prior_std": 0.5}
    fitted = fastlin.fit(model, (x, y), "regression", noise_std=held(noise.tolist()), **settings)
    fitted.save(tmp_path / "p")
    for posterior in fitted, fastlin.load(tmp_path / "p", model):
        assert_is(p := posterior.predict(new), process(model, x, y, new, noise, NAMES[params]))
        assert_close(p.predictive_variance - p.variance, noise.square().expand(3, 3), 1e-9)
        assert posterior.noise_std == pytest.approx(float(noise.square().mean().sqrt()))


@pytest.mark.parametrize(
    ("noise", "message"),
    [
        (torch.ones(2), "does not broadcast"),
        (torch.ones(24, 3), "does not broadcast"),
        (torch.tensor([1.0, 0.0, 1.0]), "positive"),
        ({}, "must be a number"),
        (lambda out: out, "not positive"),
        (lambda out: out[:, :2].exp(), "for each example"),
        (lambda out: out["std"], "`noise_std` failed"),
    ],
)
def test_bad_noise(noise, message):
    model, x, y, _ = job()
    with pytest.raises(FastlinError, match=message):
        fastlin.fit(model, (x, y), "regression", noise_std=noise)


class WithVariance(nn.Module):
    def __init__(self, mean):
        super().__init__()
        self.mean, self.spread = mean, nn.Linear(6, 1).double()

    def forward(self, x):
        return self.mean(x), 3 * self.spread(self.mean[:2](x))


def std_of(returned):
    return (returned[1] / 2).exp()


@EXACT
@PARAMS
def test_a_variance_head(solver, params, tmp_path):
    """Enough batches to share forward passes."""
    mean, x, y, new = job(80)
    model, functions = WithVariance(mean), {"output": 0, "noise_std": std_of}
    fitted = fastlin.fit(
        model,
        (x, y),
        "regression",
        params=params,
        solver=solver,
        batch_size=4,
        prior_std=0.5,
        **functions,
    )
    fitted.save(tmp_path / "p")
    noise = std_of(model(x)).detach()
    for posterior in fitted, fastlin.load(tmp_path / "p", model, noise_std=std_of):
        assert_is(p := posterior.predict(new), process(mean, x, y, new, noise, NAMES[params]))
        assert_close(
            p.predictive_variance - p.variance,
            std_of(model(new)).detach().square().expand(3, 3),
            1e-9,
        )
        assert posterior.noise_std == pytest.approx(float(noise.square().mean().sqrt()))
    with pytest.raises(FastlinError, match=r"Pass it again.*noise_std="):
        fastlin.load(tmp_path / "p", model)


def test_a_variance_head_is_calibrated_and_differentiated():
    mean, x, _, new = job(1200)
    model = WithVariance(mean)
    y = (mean(x) + 3 * std_of(model(x)) * torch.randn(1200, 3)).detach()
    posterior = fastlin.fit(model, (x[:600], y[:600]), "regression", output=0, noise_std=std_of)
    p = posterior.calibrate((x[600:], y[600:])).predict(new, keep_samples=False)
    assert_close(
        (p.predictive_variance - p.variance).sqrt(),
        3 * std_of(model(new)).detach().expand(3, 3),
        0.06,
    )

    def bound(inputs):
        return posterior.predict(inputs, batch_size=2).interval()[1].sum()

    inputs, direction = new.clone().requires_grad_(), torch.randn_like(new)
    bound(inputs).backward()
    slope = (bound(new + 1e-5 * direction) - bound(new - 1e-5 * direction)) / 2e-5
    assert float((inputs.grad * direction).sum()) == pytest.approx(float(slope), rel=1e-6)


Named = namedtuple("Named", "other scores")
RETURNS = {
    "tuple": (lambda z: (2 * z, z), 1),
    "from the end": (lambda z: [2 * z, z], -1),
    "named tuple": (lambda z: Named(2 * z, z), "scores"),
    "dict": (lambda z: {"logits": 2 * z, "scores": z}, "scores"),
    "object": (lambda z: SimpleNamespace(logits=2 * z, scores=z), "scores"),
    "function": (lambda z: {"a": (z / 2,)}, lambda returned: 2 * returned["a"][0]),
    "out": (lambda z: {"out": z, "aux": 2 * z}, None),
    "the only tensor": (lambda z: (z, None, z.argmax(1)), None),
}


@PARAMS
@pytest.mark.parametrize("kind", RETURNS)
def test_picking_the_output(kind, params, tmp_path):
    plain, x, y, new = job()
    wrap, output = RETURNS[kind]
    model = Net(lambda m, x: wrap(m.plain(x)), plain=plain)
    fitted = fastlin.fit(model, (x, y), "regression", params=params, output=output, **SCALES)
    fitted.save(tmp_path / "p")
    loaded = fastlin.load(tmp_path / "p", model, output=output if callable(output) else None)
    for posterior in fitted, loaded:
        assert_is(posterior.predict(new), process(plain, x, y, new, 0.7, NAMES[params]))
    with pytest.raises(
        FastlinError, match="Pass it again" if callable(output) else "Leave `output`"
    ):
        fastlin.load(tmp_path / "p", model, output="another")


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (None, "tensors at 'a', 'b'. Pass `output=`"),
        ("c", "picks nothing"),
        (0, "KeyError"),
        (lambda returned: returned["a"].argmax(1), "picks a tensor of torch.int64"),
        (1.5, "output must be"),
    ],
)
def test_bad_output(output, message):
    plain, x, _, _ = job()
    model = Net(lambda m, x: {"a": m.plain(x), "b": x}, plain=plain)
    with pytest.raises(FastlinError, match=message):
        fastlin.fit(model, x, "classification", output=output)


@pytest.mark.parametrize("axis", [1, 2, -1])
def test_the_class_axis_can_be_given(axis, tmp_path):
    torch.manual_seed(0)
    model, x = Net(lambda m, x: m.head(x).view(-1, 3, 3), head=nn.Linear(4, 9)), torch.randn(20, 4)
    with pytest.raises(FastlinError, match="class_axis"):
        _ = fastlin.fit(model, x, "classification").predict(x).probs
    labels = torch.zeros(20, 3, dtype=torch.int64)
    labels[:, 0] = -100
    with pytest.raises(FastlinError, match="pass class_axis"):
        fastlin.fit(model, (x, labels), "classification")
    fastlin.fit(model, (x, labels), "classification", class_axis=axis).save(tmp_path / "p")
    p = fastlin.load(tmp_path / "p", model).predict(x)
    assert torch.allclose(p.probs.sum(axis), torch.tensor(1.0))
    by_position = p.variance.mean((0, axis))
    assert by_position[0] > 10 * by_position[1:].max()
    for wrong in 0, 3, -3:
        with pytest.raises(FastlinError, match="is not an axis"):
            fastlin.fit(model, x, "classification", class_axis=wrong)


@pytest.mark.parametrize("name", ["lraspp_mobilenet_v3_large", "deeplabv3_mobilenet_v3_large"])
def test_torchvision_s_segmentation_models(name):
    segmentation = pytest.importorskip("torchvision.models.segmentation")
    torch.manual_seed(0)
    extra = {"aux_loss": True} if name.startswith("deeplab") else {}
    model = getattr(segmentation, name)(weights_backbone=None, num_classes=3, **extra)
    x, y = torch.randn(6, 3, 32, 32), torch.randint(3, (6, 32, 32))
    for module in model.modules():  # so that the untrained features are not vanishingly small
        module.momentum = 1.0 if isinstance(module, nn.BatchNorm2d) else None
    model(x)
    y[:, :4] = -100
    posterior = fastlin.fit(model, (x[:4], y[:4]), "classification").calibrate((x[4:], y[4:]))
    p = posterior.predict(x[3:5])
    assert not any("aux" in name for name in posterior._predictor.bound.binding.parameters)
    assert torch.allclose(p.output, model.eval()(x[3:5])["out"], atol=1e-4)
    assert torch.allclose(p.probs.sum(1), torch.tensor(1.0))
    assert p.mutual_information.shape == (2, 32, 32) and p.variance[0].mean() < p.variance[1].mean()


def confident(end, classes=3):
    torch.manual_seed(0)
    return Net(lambda m, x: end(6 * m.head(x)), head=nn.Linear(4, classes)), torch.randn(200, 4)


PROBABILITIES = {
    "softmax": (lambda z: z.softmax(1), "classification", 3),
    "an ensemble": (
        lambda z: torch.stack((z.softmax(1), (2 * z).softmax(1))).mean(0),
        "classification",
        3,
    ),
    "by hand": (lambda z: z.exp() / z.exp().sum(1, True), "classification", 3),
    "a mixture": (lambda z: z.softmax(1) @ torch.eye(3), "classification", 3),
    "smoothed": (lambda z: z.softmax(1) + 1e-4, "classification", 3),
    "mixed sigmoids": (lambda z: z.sigmoid() @ torch.full((3, 3), 1 / 3), "multilabel", 3),
    "one sigmoid": (lambda z: 1 / (1 + (-z[:, 0]).exp()), "classification", 1),
    "sigmoids": (lambda z: (z.tanh() + 1) / 2, "multilabel", 3),
    "their logarithms": (lambda z: -nn.functional.softplus(-z), "multilabel", 3),
}


@PARAMS
@pytest.mark.parametrize("kind", PROBABILITIES)
def test_probabilities_never_meet_a_second_link(kind, params, tmp_path):
    end, task, classes = PROBABILITIES[kind]
    model, x = confident(end, classes)
    fastlin.fit(model, x, task, params=params).save(tmp_path / "p")
    posterior = fastlin.load(tmp_path / "p", model)
    for keep in True, False:
        p = posterior.predict(x[:1], keep_samples=keep)
        assert (p.variance >= 0).all()
        for name in "probs", "softmax_variance", "mutual_information":
            with pytest.raises(FastlinError, match="already") as refusal:
                getattr(p, name)
    with pytest.raises(FastlinError, match="already"):
        posterior.calibrate((x, torch.zeros(200, dtype=torch.int64)))
    advised = eval(str(refusal.value).split("`output=")[1].rstrip("`."))
    own = model(x).detach().exp() if kind == "their logarithms" else model(x).detach()
    probs = fastlin.fit(model, x, task, params=params, output=advised).predict(x).probs
    assert (probs - own).abs().max() < 0.02


@pytest.mark.parametrize("end", [lambda z: z.log_softmax(1), lambda z: z.softmax(1).log()])
def test_log_probabilities_give_their_probabilities(end):
    model, x = confident(end)
    assert (
        fastlin.fit(model, x, "classification").predict(x).probs - model(x).exp()
    ).abs().max() < 0.02


@pytest.mark.parametrize(
    "end",
    [lambda z: z / 100 + 0.5, lambda z: z - 50, lambda z: 3 * z.tanh(), lambda z: z.clamp(max=-1)],
)
def test_logits_in_a_narrow_range_are_still_logits(end):
    model, x = confident(end)
    p = fastlin.fit(model, x, "multilabel").predict(x[:1])
    assert (p.probs - p.output.sigmoid()).abs().max() < 0.02


def test_a_fit_under_a_variance_head_resumes(tmp_path, monkeypatch):
    mean, x, y, new = job(40)
    model, y[:4] = WithVariance(mean), torch.nan
    settings = {
        "output": 0,
        "noise_std": std_of,
        "params": "last_layer",
        "solver": Sketch(),
        "batch_size": 4,
    }
    passes, calls = [], itertools.count()
    with model.register_forward_hook(lambda *_: passes.append(1)):
        expected = fastlin.fit(model, (x, y), "regression", **settings)
    monkeypatch.setattr("fastlin._solvers.checkpoint.INTERVAL", 0)

    def stop(*_):
        if next(calls) == len(passes) - 3:
            raise KeyboardInterrupt

    with model.register_forward_hook(stop), pytest.raises(KeyboardInterrupt):
        fastlin.fit(model, (x, y), "regression", checkpoint=tmp_path / "c", **settings)
    resumed = fastlin.fit(model, (x, y), "regression", checkpoint=tmp_path / "c", **settings)
    assert len(resumed.report.step_seconds) < 6
    assert resumed.noise_std == pytest.approx(expected.noise_std, rel=1e-12)
    assert_close(resumed.predict(new).samples, expected.predict(new).samples, 1e-10)
