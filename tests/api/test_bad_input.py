"""Bad input is refused early, with a cause and a remedy. Doubtful fits warn; sound ones do not."""

import math
import random
import re
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import fastlin
from fastlin import SGD, FastlinError
from fastlin._runtime import memory
from tests.helpers.allocations import Allocations
from tests.helpers.oracle import ANY_PROGRESS, Examples, Loader
from tests.helpers.support import choices, offsets_of
from tests.helpers.zoo import Net

BOTH = pytest.mark.parametrize("params", ["all", "last_layer"])


@pytest.fixture
def job():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))
    return model, torch.randn(40, 4), torch.randn(40, 1)


def split(x, y, size=4):
    return list(zip(x.split(size), y.split(size), strict=True))


def refused(pattern):
    return pytest.raises(FastlinError, match=pattern)


@BOTH
@pytest.mark.parametrize(
    ("part", "value"),
    [("inputs", math.nan), *((p, v) for p in ("inputs", "labels") for v in (math.inf, -math.inf))],
)
def test_values_that_are_not_finite(job, part, value, params):
    model, x, y = job
    (x if part == "inputs" else y)[29, 0] = value
    calls = []
    model.register_forward_pre_hook(lambda *_: calls.append(None))
    for data, size in (((x, y), 4), (split(x, y), None), (Loader(split(x, y)), None)):
        assert not calls  # data that is at hand is checked before any work
        with refused(f"{part} of batch 7 hold NaN or infinite"):
            fastlin.fit(model, data, "regression", params=params, batch_size=size)


def test_values_that_are_not_finite_elsewhere(job):
    model, x, y = job
    posterior = fastlin.fit(model, (x, y), "regression", batch_size=4)
    x[9] = math.nan
    with refused("inputs of batch 2"):
        posterior.predict(x)
    with refused("inputs of batch 0"):
        fastlin.linearize(model, x)
    model[0].bias.data[0] = math.nan
    with refused("output is NaN or infinite on batch 0.*weights"):
        fastlin.fit(model, x[:4], "classification")


def test_an_additive_mask_may_hold_infinity():
    model = Net(lambda m, x, mask: (m.head(x) + mask).softmax(1), head=nn.Linear(4, 3))
    mask = torch.tensor([[0, 0, -math.inf]] * 2)
    assert fastlin.linearize(model, (torch.randn(2, 4), mask)).gram().any()


@pytest.mark.parametrize("lr", [None, 1e-3])
@pytest.mark.parametrize("form", [list, Loader])
@pytest.mark.parametrize("at, epochs", [(0, 3), (6, 3), (6, 300)])
def test_a_gradient_that_is_not_finite(job, at, epochs, form, lr):
    _, x, y = job
    model = Net(lambda m, x: m.a(x).square().sum(1).sqrt(), a=nn.Linear(4, 3, bias=False))
    x[4 * at] = 0
    with refused("NaN or infinite") as caught:
        fastlin.fit(
            model, form(split(x, y)), "regression", params="all", solver=SGD(lr, 0.9, epochs)
        )
    named = [int(n) for n in re.findall(r"(?:batch|batches|to) (\d+)", str(caught.value))]
    assert named[0] <= at <= named[-1] if at else "a.weight" in str(caught.value)


DATA = {
    "is empty": [
        lambda x, y: [],
        lambda x, y: (x[:0], y[:0]),
        lambda x, y: iter(()),
        lambda x, y: Examples(x[:0], y[:0]),
        lambda x, y: DataLoader(Examples(x, y), 100, drop_last=True),
        lambda x, y: [(x[:0], y[:0])] * 2,
    ],
    "must be a DataLoader": [lambda x, y: None, lambda x, y: "train.csv"],
    "40 inputs, but the labels have shape": [lambda x, y: (x, y[:39]), lambda x, y: (x, y.T)],
    r"labels of batch \d have shape.*output has shape": [
        lambda x, y: (x, x),
        lambda x, y: [(x, y), (x, y[:1])],
        lambda x, y: [(x, y.T)],
    ],
    "no common first axis": [lambda x, y: ((x, x[:5]), y)],
    "needs labels": [lambda x, y: x, lambda x, y: [(x, y), (x,)]],
    "3 parts": [lambda x, y: (x, y, y), lambda x, y: [(x, y, y)]],
    "not numeric": [lambda x, y: (x.numpy().astype(str), y), lambda x, y: (x, ["a"] * 40)],
    r"model failed on inputs of \(\d+, \d\)": [
        lambda x, y: (x[:, :3], y),
        lambda x, y: (x.long(), y),
        lambda x, y: {"features": x[:, :3], "labels": y},
    ],
}


@BOTH
@pytest.mark.parametrize("message, make", [(k, make) for k, some in DATA.items() for make in some])
def test_bad_data(job, message, make, params):
    model, x, y = job
    with refused(message):
        fastlin.fit(model, make(x, y), "regression", params=params)


def test_a_second_input_or_batch_is_not_taken_for_labels(job):
    _, x, _ = job
    model = Net(lambda m, x, shift=0: m.head(x + shift), head=nn.Linear(4, 3))
    with refused("two batches as a list"):
        fastlin.fit(model, x.split(20), "classification")
    posterior = fastlin.fit(model, ((x, x), None), "classification")
    with refused(r"two inputs as \(\(x1, x2\), None\)"):
        posterior.predict((x, x))
    with refused(r"x\[None\]"):
        posterior.predict(x[0])


SETTINGS = {
    "samples": [0, -1, 2.5, True, "10", None],
    "prior_std": [0, -1.0, math.nan, math.inf, "1"],
    "noise_std": [-1.0, math.nan, math.inf, "1"],
    "seed": [-1, 2**64, 0.5, None],
    "batch_size": [0, 2.0],
    "memory": [0, -5, "lots", "8", math.nan, True],
    "dtype": [torch.float16, torch.int64, "float32", np.float32],
    "solver": ["sgd", SGD, torch.optim.SGD],
    "params": [3, [], "", "haed", "0.wieght", ["0", "9.*"], nn.Linear(2, 2), torch.ones(2)],
}


@pytest.mark.parametrize("name, value", [(k, v) for k, values in SETTINGS.items() for v in values])
def test_bad_settings(job, name, value):
    model, x, y = job
    data = Loader(split(x, y))
    with refused(name):
        fastlin.fit(model, data, "regression", **{name: value})
    assert not data.taken


@pytest.mark.parametrize(
    "name, value",
    [
        ("lr", 0),
        ("lr", math.nan),
        ("momentum", 1),
        ("momentum", -0.1),
        ("epochs", 0),
        ("epochs", 1.5),
    ],
)
def test_bad_solver_settings(name, value):
    with refused(f"{name} must be"):
        SGD(**{name: value})


def test_remedies_for_settings(job):
    model, x, y = job
    with refused("'classification', 'multilabel', not 'regresion'.*a function"):
        fastlin.fit(model, (x, y), "regresion")
    with refused(r"matches no parameter.*such as '0\.weight'"):
        fastlin.fit(model, (x, y), "regression", params="0.wieght")
    with refused("already comes in batches"):
        fastlin.fit(model, split(x, y), "regression", batch_size=8)
    with refused("requires_grad=True"):
        fastlin.fit(model.requires_grad_(False), (x, y), "regression", params="trainable")


def test_numpy_numbers_are_settings(job, tmp_path):
    model, x, y = job
    solver = SGD(np.float32(0.01), np.float64(0.5), np.int64(5))
    numbers = {"samples": np.int32(3), "prior_std": np.float32(0.1), "seed": np.uint64(2**63)}
    posterior = fastlin.fit(model, (x, y), "regression", solver=solver, **numbers)
    posterior.save(tmp_path / "posterior")
    assert len(posterior.predict(x).samples) == 3


def returning(function):
    return Net(lambda m, x: function(m.head(x)), head=nn.Linear(4, 2))


MODELS = {
    "must be a torch.nn.Module": lambda: torch.sin,
    "no floating-point parameters": nn.ReLU,
    "without values": lambda: nn.LazyLinear(2),
    "parameters without": lambda: nn.Linear(4, 2, device="meta"),
    "dtype=torch.float32": lambda: nn.Linear(4, 2).half(),
    "returned a tuple": lambda: returning(lambda h: (h, h)),
    "returned a dict": lambda: returning(lambda h: {"a": h, "b": h}),
    "returned a tensor of torch.int64": lambda: returning(lambda h: h.argmax(1)),
    "detach": lambda: returning(torch.detach),
    "gradient is zero": lambda: returning(torch.round),
    "cannot differentiate": lambda: returning(lambda h: h.sigmoid().mul_(2)),
}


@BOTH
@pytest.mark.filterwarnings("ignore:fastlin.*slower:RuntimeWarning")
@pytest.mark.parametrize("message", MODELS)
def test_bad_models(message, params):
    with refused(message):
        fastlin.fit(MODELS[message](), torch.randn(6, 4), "classification", params=params)


NOISES = {
    "dropout": lambda m, h: F.dropout(h),
    "numpy": lambda m, h: h * np.random.rand(),
    "python": lambda m, h: h * random.random(),
    "own torch": lambda m, h: h * torch.rand((), generator=m.generator),
    "own numpy": lambda m, h: h * m.rng.random(),
}


@BOTH
@pytest.mark.parametrize("name", NOISES)
def test_a_forward_pass_that_is_random_in_eval_mode(name, params):
    generators = {"generator": torch.Generator(), "rng": np.random.default_rng(0)}
    model = Net(lambda m, x: m.head(NOISES[name](m, x)), head=nn.Linear(4, 2), **generators)
    with refused("random in eval mode.*self.training"):
        fastlin.fit(model, torch.randn(6, 4), "classification", params=params)


def test_data_that_can_be_read_only_once(job):
    model, x, y = job
    data = Loader(split(x, y))
    with refused("read only once.*list of batches"):
        fastlin.fit(model, iter(data), "regression", params="all", solver=SGD())
    assert data.taken < len(data.batches)
    with refused("empty on a second pass"):
        fastlin.fit(model, Loader(iter(split(x, y))), "regression", params="all", solver=SGD())


def test_operands_of_a_linearization(job):
    model, x, _ = job
    with refused("inputs are empty"):
        fastlin.linearize(model, x[:0])
    J = fastlin.linearize(model, x)
    for product, operand in ((J.jvp, torch.ones(97)), (J.jtj, [1.0]), (J.vjp, torch.ones(2, 40))):
        with refused(r"Expected a tensor of shape \(T, "):
            product(operand)
    nn.init.zeros_(model[0].weight)
    with refused("have changed"):
        J.gram()


@BOTH
def test_a_job_too_large_is_refused_before_it_is_allocated(job, params):
    model, x, y = job
    solver = fastlin.SGD(momentum=0)
    needed = 10**12 * (97 if params == "all" else 17) * 4
    with Allocations() as seen, refused(f"needs {needed:,} bytes.*are available.*fewer samples"):
        fastlin.fit(model, (x, y), "regression", params=params, samples=10**12, solver=solver)
    posterior = fastlin.fit(model, (x, y), "regression", params=params, samples=10**12)
    with seen, refused("Sampling needs.*are available"):
        _ = posterior.predict(x).samples
    assert seen.largest < 10**6


def test_results_too_large_are_refused(job):
    model, x, y = job
    posterior = fastlin.fit(model, (x, y), "regression", samples=1000)
    sampled = fastlin.fit(model, (x, y), "regression", samples=1000, solver=fastlin.Projection())
    many = torch.randn(20_000, 4)
    J = fastlin.linearize(model, many)
    with mock.patch.object(memory, "available", return_value=10**7):
        with refused("Sampling needs.*10,000,000 bytes.*fewer inputs"):
            _ = posterior.predict(many, keep_samples=True).samples
        with refused("prediction needs.*10,000,000 bytes.*fewer inputs"):
            sampled.predict(many, keep_samples=True)
        with refused("Gram matrix needs 1,600,000,000 bytes"):
            J.gram()


@BOTH
@ANY_PROGRESS
@pytest.mark.parametrize("lr", [3, 1e4, 1e30])
@pytest.mark.parametrize("task", ["regression", "classification"])
@pytest.mark.parametrize("form, size, epochs", [(list, 4, 1), (Loader, 4, 2), (list, 40, 500)])
def test_divergence_names_a_rate_that_works(job, form, size, epochs, task, lr, params):
    model, x, y = job
    data = form(split(x, y, size))
    with refused("diverged") as caught:
        fastlin.fit(model, data, task, params=params, solver=SGD(lr, epochs=epochs))
    offered = float(re.search(r"safe rate is lr=(\S+),", str(caught.value))[1])
    posterior = fastlin.fit(model, data, task, params=params, solver=SGD(offered, epochs=epochs))
    assert not choices(posterior)["warning"]


@BOTH
@pytest.mark.parametrize("epochs", [10, 30, 100])
def test_slow_divergence(job, epochs, params):
    model, x, _ = job
    edge = 2 * 40 / torch.linalg.eigvalsh(fastlin.linearize(model, x, params).gram())[-1].item()
    with refused("diverged"):
        fastlin.fit(model, [x], "classification", params=params, solver=SGD(1.1 * edge, 0, epochs))


@ANY_PROGRESS
@pytest.mark.parametrize("epochs", [1, 5])
@pytest.mark.parametrize("scale", [30, 3000])
@pytest.mark.parametrize("form", [list, Loader])
def test_a_steep_batch_that_the_probes_missed(job, form, scale, epochs):
    model, x, y = job
    x[24:28] *= scale
    data = form(split(x, y))
    with pytest.warns(RuntimeWarning, match="starts again") as caught:
        posterior = fastlin.fit(
            model, data, "classification", params="all", solver=SGD(epochs=epochs)
        )
    assert sum("starts again" in str(warning.message) for warning in caught) == 1
    assert len(choices(posterior)["restarted_at"]) == 1
    assert offsets_of(posterior).std() < 0.011


@BOTH
@pytest.mark.parametrize("task, samples", [("regression", 2), ("multilabel", 1), ("multilabel", 9)])
def test_a_fit_that_barely_moved_warns(job, task, samples, params):
    model, x, y = job
    with pytest.warns(RuntimeWarning, match="barely reduced.*more epochs") as caught:
        posterior = fastlin.fit(
            model, (x, y), task, params=params, samples=samples, solver=SGD(1e-7)
        )
    assert caught[0].filename == __file__
    assert choices(posterior)["warning"][0] in str(caught[0].message)


@pytest.mark.parametrize("task", ["regression", "classification"])
@pytest.mark.parametrize("features", ["independent", "normalised", "mostly dead"])
def test_a_variance_that_collapsed_warns(job, features, task):
    _, x, y = job
    body = {
        "independent": nn.Identity(),
        "normalised": nn.LayerNorm(4),
        "mostly dead": nn.ZeroPad1d((0, 12)),
    }[features]
    model = nn.Sequential(body, nn.Linear(body(x).shape[1], 1))
    with pytest.warns(RuntimeWarning, match="collapsed.*fewer epochs"):
        posterior = fastlin.fit(model, [(x, y)], task, solver=SGD(epochs=1000))
    assert posterior.predict(torch.randn(5, 4)).variance.max() < 1e-10


def test_a_variance_lost_in_rounding_warns(job):
    model, x, y = job
    settings = {"params": "all", "prior_std": 1e-4, "solver": SGD()}
    with pytest.warns(RuntimeWarning, match="rounding.*wider dtype"):
        fastlin.fit(model, (x, 1e5 * y), "regression", **settings)
    fastlin.fit(model, (x, 1e5 * y), "regression", dtype=torch.float64, **settings)


@pytest.mark.parametrize("seed", range(80))
def test_ordinary_jobs_raise_no_alarm(seed):
    """Any warning of fastlin's fails a test."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    outputs, examples = draw.choice([1, 1, 5]), draw.choice([33, 100])
    model = nn.Sequential(
        nn.Linear(8, 64), draw.choice([nn.ReLU, nn.Tanh])(), nn.Linear(64, outputs)
    )
    x = draw.choice([0.3, 1, 10]) * (torch.randn(examples, 8) + draw.choice([0, 2]))
    noise = draw.choice([0, 0.1, 10]) * torch.randn(examples, outputs)
    noise[: draw.choice([0, 32])] = 0  # the first batch may be fitted exactly
    loader = DataLoader(Examples(x, model(x).detach() + noise), draw.choice([8, 32, 100]))
    settings = {
        "params": draw.choice(["all", "last_layer"]),
        "samples": draw.choice([2, 10]),
        "prior_std": draw.choice([1e-4, 0.01, 1]),
        "solver": SGD(momentum=draw.choice([0, 0.9]), epochs=draw.choice([3, 10])),
    }
    task = draw.choice(["regression", "regression", "classification"])
    assert not choices(fastlin.fit(model, loader, task, **settings))["warning"]


def test_converging_on_few_examples_is_no_collapse(job):
    model, x, y = job
    posterior = fastlin.fit(model, (x[:5], y[:5]), "regression", solver=SGD(epochs=3000))
    variance = posterior.predict(x).variance
    assert variance[:5].max() < 1e-6 * variance[5:].min()


@pytest.mark.parametrize("params", ["last_layer", "all"])
@pytest.mark.parametrize(("length", "examples"), [(80, 48), (64, 32)])
def test_a_tensor_is_not_cut_along_its_sequence(length, examples, params):
    class SequenceFirst(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x).tanh().mean(0))

    torch.manual_seed(0)
    model, x = SequenceFirst(nn.Linear(3, 4), nn.Linear(4, 2)), torch.randn(length, examples, 3)
    with refused("takes the sequence first, pass a list"):
        fastlin.fit(model, x, "classification", params=params, batch_size=32)
    posterior = fastlin.fit(model, list(x.split(12, 1)), "classification", params=params)
    with refused("takes the sequence first, pass a list"):
        posterior.predict(x, batch_size=32)
    assert posterior.predict(x).variance.shape == (examples, 2)


def test_as_many_features_as_a_batch_has_examples_are_no_sequence():
    posterior = fastlin.fit(nn.Linear(32, 2), x := torch.randn(64, 32), "classification")
    assert posterior.predict(x).variance.shape == (64, 2)


def test_labels_in_place_of_the_task_are_named():
    with refused(r"task must be .* not a Tensor\. Pass inputs and labels as one tuple"):
        fastlin.fit(nn.Linear(3, 1), torch.randn(9, 3), torch.randn(9))


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda m, p, x, y: p.calibrate(x, y), r"calibrate\(\(x, y\)\)"),
        (lambda m, p, x, y: fastlin.guard(m, x, y), r"guard\(model, \(x, y\), \(x_held_out"),
        (lambda m, p, x, y: fastlin.fit(m, (x, y), nn.MSELoss()), 'error pass "regression"'),
        (lambda m, p, x, y: fastlin.fit(m, x, "classification", params="last"), "such as 'bias'"),
        (lambda m, p, x, y: fastlin.fit(m, x, "classification", samples=x), "whole number"),
        (lambda m, p, x, y: [*p.predict(x)], "prediction.mean"),
    ],
)
def test_a_newcomers_slip_gets_a_short_remedy(call, remedy):
    torch.manual_seed(0)
    model, x, y = nn.Linear(4, 3), torch.randn(90, 4), torch.arange(90) % 3
    with pytest.raises((fastlin.FastlinError, TypeError), match=remedy) as raised:
        call(model, fastlin.fit(model, x, "classification"), x, y)
    assert len(str(raised.value)) < 1000
