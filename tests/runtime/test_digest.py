"""What the digest of tensors, and the fingerprint of a model, tell apart."""

import copy
import itertools
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.testing._internal.two_tensor import TwoTensor

import fastlin
from fastlin._model import fingerprint
from fastlin._runtime import digest as digests
from fastlin._runtime.digest import digest
from tests.helpers.allocations import Allocations

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(deprecated|beta state|prototype|observer|invariant|not supported in Python)"
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def all_differ(values):
    found = [digest([value]) for value in values]
    return len(set(found)) == len(found)


def test_it_is_the_same_in_every_release():
    values = torch.arange(6.0).view(2, 3), torch.eye(2).to_sparse(), {"a": (1, None, "b", 0.5)}
    assert digest(values) == "e7f25ca3364fb3fc9d162379d7324170"


@pytest.mark.parametrize("width", [1, 251, 256, 502])
def test_every_order_of_the_rows_differs(width):
    rows = torch.randn(4, width)
    assert all_differ(rows[list(order)] for order in itertools.permutations(range(4)))


def test_shapes_dtypes_and_boundaries_count():
    t = torch.zeros(4)
    assert all_differ([t, t.view(2, 2), t.int(), t[:0], t.split(2), t.split([1, 3]), [[t]], None])


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.complex64, torch.float8_e4m3fn, torch.bool]
)
def test_strides_do_not_count_and_no_copy_is_large(dtype, monkeypatch):
    monkeypatch.setattr(digests, "_PIECE", 64)
    t = torch.randn(3, 100, 5, dtype=torch.complex64)
    t = t if dtype.is_complex else t.real.relu().to(dtype)
    views = [
        t.mT,
        t[:, ::2],
        t[:1, :, 0],
        t[:, :1].expand(3, 9, 5),
        t[1, 2, 3],
        t[:1, 0, 0],
        t.conj(),
    ]
    for view in views + ([t.conj().imag] if dtype.is_complex else []):
        plain = torch.empty(view.shape, dtype=view.dtype).copy_(view)
        assert digest([view]) == digest([plain])
    columns = t.permute(2, 1, 0)
    with Allocations() as made:
        digest([t])
    assert made.total == 0
    pieces = [part.nbytes for part in digests.entries_of(columns)]
    assert max(pieces) <= 64 and sum(pieces) == t.nbytes


@pytest.mark.parametrize(
    "convert",
    [
        lambda t: t.to_sparse(),
        lambda t: t.to_sparse(1),
        lambda t: t.to_sparse_csr(),
        lambda t: t.to_sparse_csc(),
        lambda t: t.to_sparse_bsr((2, 2)),
        lambda t: t.to_sparse_bsc((2, 2)),
        lambda t: t.to_mkldnn(),
        lambda t: torch.nested.nested_tensor([t[:1], t[1:]]),
        lambda t: torch.nested.nested_tensor([t[:1], t[1:]], layout=torch.jagged),
        lambda t: TwoTensor(torch.ones(4, 4), t.contiguous()),
        lambda t: torch.masked.masked_tensor(t, t > 0),
        lambda t: t.as_subclass(type("Tagged", (torch.Tensor,), {})),
        lambda t: torch.quantize_per_tensor(t, 0.1, 0, torch.qint8),
        lambda t: t.numpy(),
        nn.Parameter,
    ],
)
def test_every_kind_of_tensor_is_read(convert):
    t = torch.eye(4)
    assert digest([convert(t)]) == digest([convert(t.clone())])
    assert all_differ(map(convert, (t, 2 * t, t.flip(0), t.roll(2, 1))))


def test_a_sparse_tensor_need_not_be_coalesced():
    twice = torch.sparse_coo_tensor([[2, 0, 2]], [1.0, 2.0, 3.0], (3,))
    assert digest([twice]) == digest([torch.tensor([2.0, 0.0, 4.0]).to_sparse()])


def test_scales_and_zero_points_count():
    whole, ones, zeros = torch.ones(2, 2, dtype=torch.int8), torch.ones(2), torch.zeros(2).long()
    by_tensor = [(1.0, 0), (2.0, 0), (1.0, 1)]
    by_channel = [(ones, zeros, 0), (2 * ones, zeros, 0), (ones, zeros + 1, 0), (ones, zeros, 1)]
    assert all_differ(
        [torch._make_per_tensor_quantized_tensor(whole, *how) for how in by_tensor]
        + [torch._make_per_channel_quantized_tensor(whole, *how) for how in by_channel]
    )


def static(model):
    model = quantization.QuantWrapper(model).eval()
    model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    return quantization.convert(quantization.prepare(model))


@pytest.mark.parametrize("scripted", [False, True])
@pytest.mark.parametrize(
    "layer, quantise",
    [
        (lambda: nn.Linear(4, 4), quantization.quantize_dynamic),
        (lambda: nn.Linear(4, 4), lambda m: quantization.quantize_dynamic(m, dtype=torch.float16)),
        (lambda: nn.LSTM(4, 4), quantization.quantize_dynamic),
        (lambda: nn.Conv2d(2, 4, 3), static),
    ],
)
def test_quantised_layers_are_told_apart(layer, quantise, scripted):
    def of(model):
        quantised = quantise(copy.deepcopy(model))
        return fingerprint(
            torch.jit.script(quantised[0] if isinstance(model[0], nn.LSTM) else quantised)
            if scripted
            else quantised
        )

    model = nn.Sequential(layer())
    found = [of(model)]
    assert of(model) == found[0]
    for parameter in model.parameters():
        parameter.data = parameter.data.flip(0)
        found.append(of(model))
    assert len(set(found)) == len(found)


@dataclass
class Settings:
    gain: object


class Stateful(nn.Linear):
    def __init__(self, state):
        super().__init__(1, 1)
        nn.init.ones_(self.weight), nn.init.ones_(self.bias)
        self.state = state

    def get_extra_state(self):
        return self.state


def test_extra_state_counts():
    def states():
        loop = [1]
        loop.append(loop)
        nested = [{"a": torch.ones(2)}, {"a": torch.zeros(2)}, {"b": torch.ones(2)}, {"a", "b"}]
        return [1, 1.0, "1", b"1", np.ones(2), Settings(1), Settings(2), loop, object(), *nested]

    first, second = ([fingerprint(Stateful(state)) for state in states()] for _ in range(2))
    assert first == second
    assert len(set(first)) == len(first)
    assert digest([{"a": 1, "b": torch.device("cpu")}]) == digest(
        [{"b": torch.device("meta"), "a": 1}]
    )


def test_weights_that_a_state_dict_leaves_out_count():
    class Adapted(nn.Sequential):
        def state_dict(self, **_):
            return self[1].state_dict()

    model = Adapted(nn.Linear(2, 2), nn.Linear(2, 2))
    before = fingerprint(model)
    model[0].reset_parameters()
    assert fingerprint(model) != before


def test_a_cache_that_the_model_rebuilds_does_not_count():
    class Cached(nn.Linear):
        def forward(self, x):
            self.register_buffer("table", torch.arange(x.shape[1]), persistent=False)
            return super().forward(x.cos().mean(1))

    model, x = Cached(3, 2), torch.randn(8, 5, 3)
    model(x)
    posterior = fastlin.fit(model, x, "classification")
    before = posterior.predict(x).variance
    model(x[:, :2])
    assert torch.equal(posterior.predict(x).variance, before)
