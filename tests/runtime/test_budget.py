"""`memory` bounds what a fit, a prediction and a calibration hold, or the job is refused."""

import platform
import subprocess
import sys
import weakref
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fastlin
from fastlin import SGD, Exact, FastlinError, Projection, Sketch
from fastlin._kernels.reference.attention import attention_jvp
from fastlin._runtime.scratch import scratch_within
from tests.helpers.allocations import _storages
from tests.helpers.support import assert_close, choices
from tests.helpers.zoo import Net

pytestmark = pytest.mark.filterwarnings("ignore:fastlin")

BUDGET = 10_000_000
#: The stated margin. Its further megabytes are the allocator's, so tensors alone do without them.
FACTOR, SLACK = 1.25, 10_000_000


class Held(TorchDispatchMode):
    """`peak` is the most bytes that the tensors made inside it have held at once."""

    def __init__(self):
        super().__init__()
        self.sizes, self.now, self.peak = {}, 0, 0

    def _free(self, key):
        self.now -= self.sizes.pop(key)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        for storage in _storages(result):
            if id(storage) not in self.sizes and not any(storage is other for other in given):
                self.sizes[id(storage)] = storage.nbytes()
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        self.peak = max(self.peak, self.now)
        return result


def mlp(*widths):
    pairs = pairwise(widths)
    return nn.Sequential(*[m for pair in pairs for m in (nn.Linear(*pair), nn.Tanh())][:-1])


def transformer():
    return Net(
        lambda m, x: m.head(m.block(m.table(x)).mean(1)),
        table=nn.Embedding(20, 8),
        block=nn.TransformerEncoderLayer(8, 2, 8, batch_first=True),
        head=nn.Linear(8, 2),
    ).float()


def cnn(*head):
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), *head)


def classes(model, x, count):
    return model, x, torch.arange(len(x)) % count, "classification"


def values(model, x):
    return model, x, torch.randn_like(model(x)), "regression"


JOBS = {
    "wide": lambda: classes(mlp(*[768] * 8, 2), torch.randn(32, 768), 2),
    "cnn": lambda: classes(cnn(nn.Flatten(), nn.Linear(2048, 3)), torch.randn(32, 3, 16, 16), 3),
    "long": lambda: classes(transformer(), torch.randint(20, (12, 256)), 2),
    "classes": lambda: classes(mlp(16, 64, 1000), torch.randn(320, 16), 1000),
    "outputs": lambda: values(mlp(4, 64, 8), torch.randn(64, 4)),
    "images": lambda: values(cnn(nn.Conv2d(8, 4, 1)), torch.randn(32, 3, 16, 16)),
    "features": lambda: values(mlp(4, 400, 3), torch.randn(3200, 4)),
}


def job(name):
    torch.manual_seed(0)
    model, *rest = JOBS[name]()
    return model.eval(), *rest


def result_bytes(prediction):
    return sum({s.data_ptr(): s.nbytes() for s in _storages(vars(prediction._moments))}.values())


@pytest.mark.parametrize(
    "name, params, solver",
    [
        ("wide", "all", Sketch()),
        ("cnn", "all", Sketch()),
        ("cnn", "all", Projection()),
        ("long", "all", Exact()),
        ("long", "all", SGD(lr=1e-3, epochs=1)),
        ("classes", "all", Sketch()),
        ("classes", "last_layer", Exact()),
        ("outputs", "all", Sketch()),
        ("images", "last_layer", Exact()),
        ("images", "all", SGD(lr=1e-3, epochs=1)),
        ("features", "last_layer", Exact()),
        ("features", "last_layer", Sketch()),
    ],
)
def test_tensors_stay_within_the_margin(name, params, solver):
    model, x, y, task = job(name)
    with Held() as forward:
        model(x[:32])
    with Held() as fit:
        posterior = fastlin.fit(model, (x, y), task, params=params, solver=solver, memory=BUDGET)
    with Held() as predict:
        prediction = posterior.predict(x)
    with Held() as calibrate:
        posterior.calibrate((x, y))
    peaks = fit.peak, predict.peak - result_bytes(prediction), calibrate.peak
    assert max(peaks) - forward.peak <= FACTOR * BUDGET


def resident_growth():
    """Prints how far a fit and a prediction raise the resident peak, beyond a forward pass."""

    def peak():
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    def growth(work):
        Path("/proc/self/clear_refs").write_text("5")
        before = peak()
        work()
        return peak() - before

    def work(x):
        settings = {"params": "all", "solver": SGD(lr=1e-3, epochs=1), "memory": 2 * BUDGET}
        fastlin.fit(model, x, "classification", **settings).predict(x)

    model, x = transformer().eval(), torch.randint(20, (32, 256))
    work(x[:4, :64])  # libraries load their code
    forward = growth(lambda: model(x))
    print(growth(lambda: work(x)) - forward)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs Linux and glibc")
def test_the_process_stays_within_the_margin():
    code = "from tests.runtime.test_budget import resident_growth; resident_growth()"
    root = Path(__file__).parents[2]
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True)
    assert int(printed) <= FACTOR * 2 * BUDGET + SLACK


@pytest.mark.parametrize(
    "widths, examples, solver, message",
    [
        ((2048, 2048, 2), 8, Sketch(), "Checking a gradient"),
        ((512, 64, 2), 512, Sketch(), "Sketching a batch of 512"),
        ((2, 4, 1000), 128, SGD(), "128,000 outputs for each of 10 samples"),
    ],
)
def test_what_cannot_be_split_is_refused(widths, examples, solver, message):
    torch.manual_seed(0)
    model, x = mlp(*widths), torch.randn(examples, widths[0])
    with pytest.raises(FastlinError, match=f"{message}.*raise `memory`"):
        settings = {"params": "all", "solver": solver, "memory": 2 * BUDGET // 3}
        fastlin.fit(model, [x], "classification", **settings).predict([x])


@pytest.mark.parametrize(
    "name, solver", [("cnn", Sketch(64)), ("long", Exact()), ("cnn", Projection())]
)
def test_a_small_budget_gives_the_same_posterior(name, solver):
    model, x, _, task = job(name)
    settings = {"params": "all", "solver": solver, "prior_std": 1.0, "noise_std": 10.0}
    tight, ample = (
        fastlin.fit(model, x, task, memory=memory, **settings).predict(x).variance
        for memory in (BUDGET, None)
    )
    assert_close(tight, ample, 1e-3)


@pytest.mark.parametrize(
    "name, solver", [("images", Exact()), ("images", Sketch()), ("outputs", Sketch(256))]
)
def test_calibrating_on_some_of_the_outputs_finds_the_same_noise(name, solver):
    model, x, _, task = job(name)
    x = x if name == "images" else torch.randn(1280, 4)
    y = (f := model(x).detach()) + 0.3 * torch.randn_like(f)
    settings = {"params": "last_layer" if name == "images" else "all", "solver": solver}
    settings |= {"prior_std": 0.1, "noise_std": 1.0, "memory": BUDGET}
    posterior = fastlin.fit(model, (x, y), task, **settings)
    y = (f := model(x := torch.randn_like(x)).detach()) + 0.3 * torch.randn_like(f)
    posterior.calibrate((x, y))
    assert choices(posterior)["labels"][0] < y.numel()
    assert posterior.noise_std == pytest.approx(0.3, rel=0.1)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_in_pieces_of_the_batch(causal):
    torch.manual_seed(0)
    shape = 3, 2, 150, 4
    primals, tangents = torch.randn(3, *shape).double(), torch.randn(3, 2, *shape).double()
    operands = *primals, *tangents, torch.randn(3, 1, 1, 150).double(), causal, 0.5
    with scratch_within(0), Held() as held:
        pieces = attention_jvp(*operands)
    assert_close(pieces, attention_jvp(*operands), 1e-12)
    assert held.peak < 1.5 * 2**20
