"""Calls from several threads give the serial results, and leave everything as it was."""

import queue
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset

import fastlin
from fastlin._runtime import threads
from tests.helpers.oracle import ANY_PROGRESS, Examples
from tests.helpers.support import assert_close, forced
from tests.helpers.zoo import Net

pytestmark = ANY_PROGRESS
#: Seconds after which a thread is taken to be stuck.
STUCK = 120


@pytest.fixture(autouse=True)
def switch_often():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def network(seed=0, backbone=None):
    """In training mode, with a frozen bias."""
    torch.manual_seed(seed)
    backbone = backbone or nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.3))
    backbone[0].bias.requires_grad_(False)
    return nn.Sequential(backbone, nn.Tanh(), nn.Linear(16, 2)).double()


def data(count=24):
    generator = torch.Generator().manual_seed(1)
    return tuple(torch.randn(count, n, generator=generator, dtype=torch.float64) for n in (4, 2))


def portrait(*models):
    cuda, backends = torch.backends.cuda, torch.backends
    flags = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()
    return (
        [module.training for model in models for module in model.modules()],
        [(p.requires_grad, p.grad) for model in models for p in model.parameters()],
        [t.tolist() for model in models for t in model.state_dict().values()],
        (*flags, backends.mha.get_fastpath_enabled(), backends.mkldnn.enabled),
        list(warnings.filters),
    )


def assert_as_in_series(jobs, *models, rounds=3):
    expected, before = [job() for job in jobs], portrait(*models)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda job: job(), jobs * rounds, timeout=STUCK)
        for got, wanted in zip(results, expected * rounds, strict=True):
            assert_close(got, wanted, 1e-10)
    assert portrait(*models) == before


def fitted(model, params, schedules=None, **settings):
    with forced(*schedules or ["features", "rows", "factored", "streamed"]):
        posterior = fastlin.fit(
            model, data(), "regression", params=params, batch_size=8, **settings
        )
        return posterior.predict(data(5)[0]).samples


def gram(model, params):
    return fastlin.linearize(model, data(5)[0], params).gram()


@pytest.mark.parametrize("solver", [None, fastlin.Projection()])
@pytest.mark.parametrize("params", ["last_layer", "all"])
def test_one_posterior(params, solver):
    model = network()
    posterior = fastlin.fit(model, data(), "regression", params=params, solver=solver)

    def predict(x):
        posterior.explain()
        return posterior.predict(x).variance

    def gradient(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(posterior.predict(x).variance.sum(), x)[0]

    inputs = data(32)[0].split(4)
    read_only = [np.broadcast_to(x.numpy(), x.shape) for x in inputs]
    jobs = [partial(predict, x) for x in (*inputs, *read_only)]
    assert_as_in_series([*jobs, partial(gradient, inputs[0])], model)


def test_fits_and_linearisations_of_one_model():
    model = network()
    choices = ["last_layer", "all", "trainable", "0.0"]
    jobs = [partial(job, model, params) for params in choices for job in (fitted, gram)]
    assert_as_in_series([*jobs, partial(fitted, model, "all", dtype=torch.float32)], model)


def test_models_that_share_a_backbone():
    first = network()
    models = first, network(1, first[0])
    choices = "all", "trainable", "last_layer"
    assert_as_in_series([partial(fitted, m, p) for p in choices for m in models], *models)


def test_several_models_of_which_some_need_other_backend_flags():
    def attention(seed):
        torch.manual_seed(seed)
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        return Net(
            lambda m, x: m.layer(x[:, None].expand(-1, 3, -1))[:, 0, :2], layer=layer
        ).double()

    models = [attention(seed) for seed in range(4)]
    schedules = [None, ["autograd"]] * 2
    settings = {"samples": 2, "solver": fastlin.SGD(epochs=1)}
    jobs = [
        partial(fitted, m, "all", s, **settings) for m, s in zip(models, schedules, strict=True)
    ]
    assert_as_in_series(jobs, *models)


def test_one_linearization():
    model = network()
    with forced("streamed"):
        J = fastlin.linearize(model, data(5)[0])
    vectors = torch.randn(8, 2, J.shape[1], dtype=torch.float64)
    assert_as_in_series([partial(J.jtj, V) for V in vectors] + [partial(gram, model, "2")], model)


def test_fits_that_replay_a_shuffle_do_not_disturb_each_other():
    """With noise and many epochs, the mean is the same whatever the order."""
    x, y = data(12)

    def fit(model, solver):
        loader = DataLoader(Examples(x, y, lambda: 0 * torch.rand(1)), 4, shuffle=True)
        scales = {"prior_std": 0.1, "noise_std": 2.0, "samples": 2}
        posterior = fastlin.fit(model, loader, "regression", params="all", solver=solver, **scales)
        return posterior.predict(x).mean

    models = [network(seed) for seed in range(4)]
    solvers = [fastlin.Projection(12), fastlin.Exact()] * 2
    assert_as_in_series([partial(fit, *job) for job in zip(models, solvers, strict=True)], *models)


def test_another_thread_s_random_numbers_are_left_alone():
    model, x, done, drawn = network(), data()[0], threading.Event(), []

    def draw():
        while not done.is_set():
            drawn.append(float(torch.rand(())))

    torch.manual_seed(0)
    (thread := threading.Thread(target=draw)).start()
    try:
        for _ in range(3):
            fastlin.fit(model, x, "classification").predict(x)
    finally:
        done.set()
        thread.join()
    torch.manual_seed(0)
    assert len(drawn) > 10 and drawn == [float(torch.rand(())) for _ in drawn]


class Fed(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(partial(self.items.get, timeout=STUCK), None)


class Yields(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return self.items()


@pytest.mark.parametrize("wrap", [iter, lambda fed: DataLoader(fed, batch_size=None)])
def test_a_fit_can_wait_for_labels_that_another_thread_predicts(wrap):
    (x, y), items, teacher = data(), queue.Queue(), network(1)
    posterior = fastlin.fit(teacher, (x, y), "regression")
    student, batches = network(), []
    with ThreadPoolExecutor(1) as pool:
        fitting = pool.submit(fastlin.fit, student, wrap(Fed(items)), "regression")
        for part in x.split(8):
            gram(teacher, "all")
            batches.append((part, posterior.predict(part).mean))
            items.put(batches[-1])
        items.put(None)
        got = fitting.result(STUCK).predict(x).variance
    assert_close(got, fastlin.fit(student, batches, "regression").predict(x).variance, 1e-10)


def test_a_loader_may_itself_predict_with_the_model():
    model, (x, y) = network(), data()
    before, first = portrait(model), fastlin.fit(model, (x, y), "regression")
    listed = [(part, first.predict(part).mean) for part in x.split(8)]
    lazy = ((part, first.predict(part).mean) for part in x.split(8))
    settings = {"params": "all", "solver": fastlin.SGD(0.01, epochs=1)}
    got, expected = (fastlin.fit(model, d, "regression", **settings) for d in (lazy, listed))
    assert_close(got.predict(x).samples, expected.predict(x).samples, 1e-10)
    assert portrait(model) == before


def use(call, model, batches):
    """The variances that a `call` on `batches` leads to. It passes them a posterior, too."""
    x, y = data()
    scales = {"prior_std": 1.0, "noise_std": 0.5}
    posterior = fastlin.fit(model, (x[:8], y[:8]), "regression", params="all", **scales)
    source = batches(posterior, (x[8:] + 1).split(4), y[8:].split(4))
    if call == "predict":
        return posterior.predict(source).variance
    if call in ("update", "calibrate"):
        return getattr(posterior, call)(source).predict(x).variance
    return fastlin.fit(model, source, "regression", params=call, **scales).predict(x).variance


@pytest.mark.parametrize("wrap", [iter, partial(DataLoader, batch_size=None)])
@pytest.mark.parametrize("call", ["update", "calibrate", "predict", "0.0", "last_layer"])
def test_the_data_may_come_from_another_thread_s_call_on_the_model(call, wrap, monkeypatch):
    monkeypatch.setattr(threads, "_LENT_AFTER", 0.01)
    before = portrait(model := network())

    def moved(posterior, x):
        trainable = fastlin.linearize(model, x, "trainable")  # which reads the model's own flags
        return x + posterior.predict(x).variance[:, :1] + trainable.gram().mean().sin()

    def listed(posterior, xs, ys):
        return [(moved(posterior, x), y) for x, y in zip(xs, ys, strict=True)]

    def awaited(posterior, xs, ys):
        def items():
            for x, y in zip(xs, ys, strict=True):
                yield pool.submit(moved, posterior, x).result(STUCK), y

        return wrap(Yields(items))

    with ThreadPoolExecutor(1) as pool:
        assert_close(use(call, model, awaited), use(call, model, listed), 1e-9)
    assert portrait(model)[:4] == before[:4]


def test_a_borrower_may_wait_for_the_end_of_the_call_that_lent_it_the_model(monkeypatch):
    monkeypatch.setattr(threads, "_LENT_AFTER", 0.01)
    before, (x, y), items = portrait(model := network()), data(), queue.Queue()
    posterior, other = (fastlin.fit(model, (x[:8], y[:8]), "regression") for _ in range(2))
    borrowed, updating = threading.Event(), []

    def fed():
        yield x[8:12], y[8:12]
        borrowed.set()
        yield from Fed(items)

    def slow():
        yield x[12:16]
        updating.append(pool.submit(posterior.update, fed()))
        assert borrowed.wait(STUCK)
        yield x[16:20]

    with ThreadPoolExecutor(1) as pool:
        labels = posterior.predict(slow()).mean
        items.put((x[12:20], labels)), items.put(None), updating[0].result(STUCK)
    assert_close(labels, other.predict(x[12:20]).mean, 1e-10)
    other.update([(x[8:12], y[8:12]), (x[12:20], labels)])
    assert_close(posterior.predict(x).variance, other.predict(x).variance, 1e-10)
    assert portrait(model)[:4] == before[:4]


def test_no_update_comes_between_the_batches_of_another(monkeypatch):
    monkeypatch.setattr(threads, "_LENT_AFTER", 0.01)
    monkeypatch.setattr(threads, "_STUCK_AFTER", 0.05)
    model, (x, y) = network(), data()
    posterior, other = (fastlin.fit(model, (x[:8], y[:8]), "regression") for _ in range(2))

    def batches():
        yield x[8:16], y[8:16]
        with pytest.raises(fastlin.FastlinError, match="Another thread's update"):
            pool.submit(posterior.update, (x[16:], y[16:])).result(STUCK)

    with ThreadPoolExecutor(1) as pool:
        got = posterior.update(batches()).predict(x).variance
    assert_close(got, other.update((x[8:16], y[8:16])).predict(x).variance, 1e-10)


def test_a_seeded_shuffle_is_not_disturbed_by_predictions_over_a_loader():
    (x, y), served, model = data(), network(1), network()
    posterior, plain = fastlin.fit(served, (x, y), "regression"), DataLoader(Examples(x, y), 8)

    def fit():
        torch.manual_seed(0)
        loader = DataLoader(Examples(x, y), 4, shuffle=True)
        settings = {"params": "all", "solver": fastlin.SGD(0.01, epochs=4)}
        return fastlin.fit(model, loader, "regression", **settings).predict(x).samples

    assert_as_in_series(
        [fit, *[lambda: posterior.predict(plain).mean] * 20], model, served, rounds=1
    )


@pytest.mark.parametrize("inputs", ["tensor", "loader"])
def test_a_replayed_loader_may_wait_for_a_call_on_another_model(inputs, tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "_PATIENCE", 0.01 if inputs == "loader" else 10 * STUCK)
    (x, y), teacher, student = data(), network(1), network()

    def label(part):
        given = part if inputs == "tensor" else DataLoader(part, 8)
        return fastlin.fit(teacher, (x, y), "regression").predict(given).mean

    def fit(batches, path):
        settings = {"params": "all", "solver": fastlin.SGD(0.01, epochs=1), "checkpoint": path}
        return fastlin.fit(student, batches, "regression", **settings).predict(x).samples

    with ThreadPoolExecutor(1) as pool:
        got = fit(((p, pool.submit(label, p).result(STUCK)) for p in x.split(8)), tmp_path / "c")
    assert_close(got, fit([(part, label(part)) for part in x.split(8)], None), 1e-10)


@pytest.mark.parametrize("schedule", ["rows", "streamed"])
def test_a_checkpointed_block_runs_again_with_the_flags_that_it_had(schedule):
    def attend(m, x):
        h = m.a(x).tanh().view(len(x), 1, 2, 4)
        return nn.functional.scaled_dot_product_attention(h, h, h).flatten(1).tanh()

    other, x = network(), data(4)[0]
    parts = {"a": nn.Linear(4, 8), "b": nn.Linear(8, 2)}
    model = Net(lambda m, x: m.b(checkpoint(attend, m, x, use_reentrant=False)), **parts).double()
    posterior = fastlin.fit(other, data(), "regression")

    def product():
        with forced(schedule):
            return gram(model, "all")

    def gradient():
        leaf = x.clone().requires_grad_()
        return torch.autograd.grad(posterior.predict(leaf).variance.sum(), leaf)[0]

    assert_as_in_series([product, gradient], model, other, rounds=10)
