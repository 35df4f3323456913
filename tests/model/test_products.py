"""Products go to oneDNN if it is measured to be faster, which changes only their rounding."""

import functools
import importlib
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import fastlin
from fastlin import _kernels
from fastlin._data import Inputs
from fastlin._kernels import cpu
from fastlin._model import products
from fastlin._runtime import nodes
from tests.helpers.support import assert_close, assert_matches_dense
from tests.helpers.zoo import ZOO, build

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
matmul_module = importlib.import_module("fastlin._kernels.matmul")


@pytest.fixture
def swapped(monkeypatch):
    """Every float32 product counts as large. Yields the spy on oneDNN's entry point."""

    def takes(like, *sizes):
        return like.dtype == torch.float32 and min(sizes) > 0

    monkeypatch.setattr(matmul_module, "takes_onednn", takes)
    monkeypatch.setattr(_kernels, "takes_onednn", takes)
    linear = torch.ops.mkldnn._linear_pointwise
    with mock.patch.object(torch.ops.mkldnn, "_linear_pointwise", wraps=linear) as spy:
        yield spy


@pytest.mark.parametrize("name", ZOO)
def test_every_model_matches_dense(swapped, name):
    model, inputs = build(name)
    assert_matches_dense(model.float(), inputs(4), tolerance=5e-5)


CALLS = {
    "linear": (lambda x, w, b: F.linear(x, w.T, b), 1),
    "linear on tokens": (lambda x, w, b: F.linear(x.view(2, 3, 5), w.T.contiguous(), b).relu_(), 1),
    "operator": (lambda x, w, b: x @ w, 1),
    "strided": (lambda x, w, b: torch.addmm(b[::2], x[:, 1:], w[1:, ::2]), 1),
    "expanded": (lambda x, w, b: torch.addmm(b[:1].expand(7), x, w[:1].expand(5, 7)), 1),
    "scaled": (lambda x, w, b: torch.addmm(b, x, w, beta=2, alpha=3), 0),
    "matrix added": (lambda x, w, b: torch.addmm(b * x[:, :1], x, w), 0),
    "sparse": (lambda x, w, b: torch.mm(x.detach().to_sparse(), w), 0),
    "float64": (lambda x, w, b: x.double() @ w.double(), 0),
}


@pytest.mark.parametrize("name", CALLS)
def test_values_and_graph_are_the_plain_call_s(swapped, name):
    call, swaps = CALLS[name]
    torch.manual_seed(0)
    operands = [torch.randn(*shape, requires_grad=True) for shape in ((6, 5), (5, 7), (7,))]
    plain = call(*operands)
    with products.FastProducts():
        fast = call(*operands)
    assert swapped.call_count == swaps
    assert_close(fast, plain, 1e-6)
    first, second = (list(map(nodes.name, nodes.ancestry(t.grad_fn))) for t in (fast, plain))
    assert first == second and fast.stride() == plain.stride()


ENTRYWISE = {
    "tanh": (nn.Tanh(), "tanh"),
    "small tanh": (lambda x: x[0].tanh(), None),
    "float64 tanh": (lambda x: x.double().tanh(), None),
    "pool": (nn.MaxPool2d(2), "max_pool"),
    "padded pool": (lambda x: F.max_pool2d(x, (3, 2), (2,), (1, 0)), "max_pool"),
    "pool along one axis": (lambda x: F.max_pool1d(x.flatten(2), 3), "max_pool"),
    "one image": (lambda x: F.max_pool2d(x.flatten(0, 1), 2), None),
    "dilated": (nn.MaxPool2d(2, dilation=2), None),
    "rounded up": (nn.MaxPool2d(2, ceil_mode=True), None),
    "channels last": (lambda x: F.max_pool2d(x.to(memory_format=torch.channels_last), 2), None),
}


@pytest.mark.parametrize("name", ENTRYWISE)
def test_tanh_and_pooling_keep_their_values_and_gradients(name):
    call, kernel = ENTRYWISE[name]
    torch.manual_seed(0)
    x = torch.randn(9, 5, 29, 27, requires_grad=True)
    plain = call(x)
    with products.FastProducts(), _kernels.logged(usage := set()):
        fast = call(x)
    assert {name for back_end, name in usage if back_end == "C++"} == {kernel} - {None}
    assert fast.stride() == plain.stride()
    found, expected = ((y, *torch.autograd.grad(y, x, plain.detach())) for y in (fast, plain))
    torch.testing.assert_close(found, expected, rtol=0, atol=3e-7 * (kernel == "tanh"))


def test_a_window_that_does_not_fit_gets_torch_s_error():
    with pytest.raises(fastlin.FastlinError, match="too small"):
        fastlin.linearize(
            nn.Sequential(nn.Conv2d(1, 9, 1), nn.MaxPool2d(40)), torch.ones(9, 1, 32, 32)
        )


def test_shapes_that_do_not_fit_get_torch_s_error(swapped):
    with pytest.raises(fastlin.FastlinError, match="cannot be multiplied"):
        fastlin.linearize(nn.Linear(5, 7), torch.randn(6, 10))


def test_only_large_products_are_worth_it(monkeypatch):
    def worth(model, *shape, dtype=torch.float32):
        inputs = Inputs((torch.empty(shape, dtype=dtype),), {})
        return products.Swappable.of([model]).swaps(inputs)

    monkeypatch.setattr(matmul_module, "_onednn_wins", lambda: True)
    assert worth(nn.Linear(512, 512), 1) and worth(nn.Linear(150, 200), 2000)
    assert worth(nn.Linear(150, 200), 4, 500, dtype=torch.int64)
    assert not worth(nn.Linear(150, 200), 4, 500)
    assert worth(nn.MaxPool2d(2), 16, 1, 28, 28) and not worth(nn.MaxPool2d(2), 1, 1, 28, 28)
    for model in nn.Linear(150, 200), nn.Embedding(512, 512), nn.Linear(512, 512).double():
        assert not worth(model, 200)
    monkeypatch.setattr(matmul_module, "_onednn_wins", lambda: False)
    assert not worth(nn.Linear(512, 512), 200)


def test_a_fit_uses_it(swapped):
    model, x = nn.Linear(5, 7), torch.randn(6, 5)
    fastlin.linearize(model, x, "bias")
    assert any(call.args[2] is not None for call in swapped.call_args_list)


def test_another_mode_sees_the_usual_operations(swapped):
    with products.FastProducts(), FlopCounterMode(display=False) as counter:
        F.linear(torch.ones(6, 5), torch.ones(7, 5))
    assert counter.get_total_flops() == 2 * 6 * 5 * 7 and not swapped.called


class Clock:
    """Stands in for `timeit`. Each call runs, and takes the time that `seconds` gives it."""

    def __init__(self):
        #: Of the call's library, whether its weight is contiguous, and its round.
        self.seconds = lambda library, contiguous, turn: 1.0 if library == "oneDNN" else 2.0
        self.calls = []

    def __call__(self, call, number):
        a, weight = call.args
        out = call()
        assert all(t.dtype == torch.float32 and t.is_cpu for t in (a, weight, out))
        key = "default" if call.func is torch.matmul else "oneDNN", weight.is_contiguous()
        self.calls.append(key)
        return self.seconds(*key, self.calls.count(key) - 1)


@pytest.fixture
def clock(monkeypatch):
    """Nothing has been measured yet, and oneDNN will seem twice as fast."""
    fresh = functools.cache(matmul_module._onednn_wins.__wrapped__)
    monkeypatch.setattr(matmul_module, "_onednn_wins", fresh)
    monkeypatch.setattr(matmul_module, "timeit", clock := Clock())
    return clock


def large_takes_onednn():
    return _kernels.takes_onednn(torch.empty(0), 512, 512, 512)


@pytest.mark.parametrize(
    ("default", "onednn", "expected"),
    [
        (lambda contiguous, turn: 2, lambda contiguous, turn: 1, "oneDNN"),
        (lambda contiguous, turn: 1, lambda contiguous, turn: 2, "default"),
        (lambda contiguous, turn: 1.2, lambda contiguous, turn: 1, "default"),
        (lambda contiguous, turn: 0, lambda contiguous, turn: 0, "default"),
        (lambda contiguous, turn: 2, lambda contiguous, turn: 1 if contiguous else 3, "default"),
        (lambda contiguous, turn: 2, lambda contiguous, turn: 3 if contiguous else 1, "default"),
        (lambda contiguous, turn: 2, lambda contiguous, turn: 1 if turn else 100, "oneDNN"),
        (lambda contiguous, turn: 1 if turn == 3 else 9, lambda contiguous, turn: 1, "default"),
    ],
    ids=["faster", "slower", "close", "coarse", "rows", "columns", "set-up", "interrupted"],
)
def test_onednn_must_win_clearly(clock, default, onednn, expected):
    clock.seconds = lambda library, *rest: (onednn if library == "oneDNN" else default)(*rest)
    assert _kernels.measured_library() == expected
    assert large_takes_onednn() == (expected == "oneDNN")
    assert f"{expected} matrix products" in cpu.describe()
    assert [library for library, _ in clock.calls[:4]] == ["default", "oneDNN"] * 2


def test_only_a_large_float32_product_is_worth_a_measurement(clock):
    data = torch.randn(6, 5), torch.randn(6, 1)
    fastlin.fit(nn.Linear(5, 1), data, task="regression", noise_std=1.0, progress=False)
    large = torch.ones(256, 256)
    _kernels.matmul(large.double(), large.double())
    assert not clock.calls
    _kernels.matmul(large, large)
    assert clock.calls
    clock.calls.clear()
    _kernels.matmul(large, large)
    assert not clock.calls


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


MODES = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "inference": torch.inference_mode,
    "dtype": lambda: default_dtype(torch.float64),
    "device": lambda: torch.device("meta"),
    "fast products": products.FastProducts,
    "swap": products._Swap,
}


@pytest.mark.parametrize("mode", MODES)
def test_the_measurement_is_the_same_in_any_mode(clock, mode):
    generator = torch.get_rng_state()
    with MODES[mode]():
        assert _kernels.measured_library() == "oneDNN"
    assert torch.equal(generator, torch.get_rng_state())


def test_the_caller_s_modes_do_not_see_the_measurement(clock):
    seen = []

    class Watcher(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    with FlopCounterMode(display=False) as counter, Watcher():
        _kernels.measured_library()
    assert clock.calls and not seen and not counter.get_total_flops()


def test_the_model_s_own_product_may_set_off_the_measurement(clock):
    x, weight = torch.randn(256, 256), torch.randn(256, 256, requires_grad=True)
    with products.FastProducts():
        out = F.linear(x, weight)
    assert clock.calls and out.requires_grad
    assert_close(out.double(), x.double() @ weight.double().T, 1e-5)


def test_threads_share_one_measurement(clock):
    arrived, seconds = threading.Barrier(4, timeout=60), clock.seconds
    measurers = set()

    def ask(_):
        arrived.wait()
        return _kernels.measured_library()

    clock.seconds = lambda *key: measurers.add(threading.get_ident()) or seconds(*key)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(ask, range(4))) == {"oneDNN"}
    assert len(measurers) == 1


def test_torch_s_switch_turns_onednn_off_and_on(clock, monkeypatch):
    for enabled in False, True, False:
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", enabled)
        assert (_kernels.measured_library() == "oneDNN") == large_takes_onednn() == enabled
        with _kernels.using_library("oneDNN"):
            assert large_takes_onednn() == enabled


def test_a_named_library_holds_in_its_block_and_thread(clock):
    with _kernels.using_library("default"):
        with pytest.raises(KeyError), _kernels.using_library("oneDNN"):
            assert large_takes_onednn()
            raise KeyError
        assert not large_takes_onednn() and not clock.calls
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(large_takes_onednn).result()
        assert _kernels.measured_library() == "oneDNN"
    assert large_takes_onednn()


def test_without_onednn_the_default_serves(clock, monkeypatch):
    monkeypatch.setattr(matmul_module, "_HAS_ONEDNN", False)
    with _kernels.using_library("oneDNN"):
        assert not large_takes_onednn()
    assert _kernels.measured_library() == "default" and not clock.calls
