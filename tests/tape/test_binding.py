"""A path is read once. Later passes are bound to that reading, whatever their sizes and values."""

import gc
import importlib
import math
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fastlin._data import Batch, as_inputs
from fastlin._planner import Linearizer, schedules
from tests.helpers.support import assert_close, assert_matches_dense, dense_jacobian, forced
from tests.helpers.zoo import ZOO, build

recording = importlib.import_module("fastlin._tape.record")


def readings_of(model, batches, schedule="streamed"):
    """How often a graph was read, once every batch's Jacobian has matched the dense one."""
    linearizer, read = Linearizer(model, "all"), mock.Mock(side_effect=recording._read)
    for x in batches:
        dense = dense_jacobian(model, x)[1]
        V = torch.randn(2, dense.shape[1], dtype=torch.float64)

        def products(J, V=V):
            J.add_vjp_(back := torch.zeros_like(V), J.jvp(V))
            return back

        with forced(schedule), mock.patch.object(recording, "_read", read):
            assert_close(linearizer.at(as_inputs(x), products, 2, 2), V @ dense.T @ dense, 1e-10)
    return read.call_count


@pytest.mark.parametrize("name", ZOO)
def test_bound_tapes_match_dense(name):
    model, inputs = build(name)
    assert readings_of(model, [inputs(2), inputs(3), inputs(2)]) >= 1


@pytest.mark.parametrize("schedule", ["rows", "factored", "streamed"])
def test_one_reading_serves_every_length(schedule):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(4, 2, 6, 0.0, batch_first=True)
    model = Steered(lambda self, x: self.layer(x).mean(1), layer=layer)
    batches = [torch.randn(n, length, 4).double() for n, length in [(2, 3), (3, 5), (2, 3), (2, 4)]]
    assert readings_of(model, batches, schedule) == 1


class Steered(nn.Module):
    def __init__(self, function, **modules):
        super().__init__()
        self.function, self.table = function, nn.Parameter(torch.randn(5, 4))
        for name, module in modules.items():
            self.add_module(name, module)
        self.double()

    def forward(self, x):
        return self.function(self, x)


def pick(x):
    return int(x.flatten()[0])


#: Graphs of the same nodes and links, whose steps the first entry of the batch changes.
STEERED = {
    "a weight's row": lambda m, x: (x * m.table[pick(x)]).tanh(),
    "a weight's slice": lambda m, x: (x @ m.table[pick(x) : pick(x) + 2].T).tanh(),
    "a weight's axes": lambda m, x: x @ m.table[:4].transpose(0, pick(x) % 2),
    "a value's slice": lambda m, x: (x @ m.table.T).tanh()[:, pick(x) : pick(x) + 2],
    "a number in a chain": lambda m, x: ((x @ m.table.T) * (pick(x) + 0.5)).sin() * pick(x),
    "a GELU's number": lambda m, x: gelu(x @ m.table.T, half=pick(x) / 2),
    "a GELU's offset": lambda m, x: gelu(x @ m.table.T, one=x[:, :1].round()),
    "an alpha": lambda m, x: torch.add(h := x @ m.table.T, h.cos(), alpha=pick(x)),
    "a rule that stops applying": lambda m, x: torch.addmm(
        m.table[0], x, m.table[1:], beta=pick(x)
    ),
    "an axis": lambda m, x: F.softmax((x @ m.table[:4]).view(-1, 2, 2), 1 + pick(x) % 2),
    "a broadcast": lambda m, x: ((h := x @ m.table.T)[:, : 1 + 4 * (pick(x) % 2)] * h).exp() * 2,
    "a reshape round a layer": lambda m, x: (
        (x * m.table[0]).view(3, 2, 2).view(6, 2) @ m.table[:2]
    ).view(3, *[(2, 4), (4, 2)][pick(x) % 2]),
    "a dtype": lambda m, x: (x @ m.table.T * (1j if pick(x) % 2 else 1.0)).sin().abs(),
}


@pytest.mark.parametrize("schedule", ["rows", "streamed"])
@pytest.mark.parametrize("name", STEERED)
def test_what_the_data_steers_is_read_from_each_pass(name, schedule):
    torch.manual_seed(0)
    batches = [torch.randn(3, 4).double() / 2 for _ in range(4)]
    for x, first in zip(batches, (1, 2, 3, 1), strict=True):
        x[0, 0] = first
    readings_of(Steered(STEERED[name]), batches, schedule)


def test_only_the_latest_paths_are_kept():
    def repeated(model, x):
        for _ in range(pick(x)):
            x = (x @ model.table[:4]).tanh()
        return x

    batches = [torch.full((2, 4), float(n)).double() for n in (1, 2, 1, 3, 1, 2)]
    with mock.patch.object(recording, "_MOST_PATHS", 2):
        assert readings_of(Steered(repeated), batches) == 4


def test_a_reading_holds_nothing_of_its_pass():
    model, inputs = build("cnn")
    linearizer, seen = Linearizer(model, "all"), []
    for layer in model.modules():
        layer.register_forward_hook(
            lambda _, __, out: seen.append(weakref.ref(out.untyped_storage()))
        )
    with linearizer.session():
        for _ in range(2):
            linearizer.jacobian(Batch(as_inputs(inputs(3)), None), linearizer.workload(2, 2))
    gc.collect()
    assert linearizer._readings and seen and not any(ref() for ref in seen)


def gelu(h, half=0.5, one=1.0, cubic=0.044715, power=3.0):
    return half * h * (one + torch.tanh(math.sqrt(2 / math.pi) * (h + cubic * h.pow(power))))


@pytest.mark.parametrize(
    "unlike", [{}, {"half": 0.4}, {"one": 1.001}, {"cubic": 0.0447}, {"power": 2}]
)
def test_a_written_out_gelu_is_one_rule(unlike):
    torch.manual_seed(0)
    model = Steered(lambda m, x: gelu(x @ m.table.T, **unlike))
    with forced("streamed"):
        ((_, term),) = assert_matches_dense(model, torch.randn(3, 4).double())._jacobian.terms
    assert type(term.tape.ops[-1].rule).__name__ == ("Chain" if "power" in unlike else "TanhGelu")


def test_only_the_latest_sizes_are_kept():
    model, inputs = build("mlp")
    linearizer = Linearizer(model, "all")
    with (
        mock.patch.object(recording, "MOST_SIZES", 3),
        mock.patch.object(schedules, "MOST_SIZES", 3),
        forced("rows"),
    ):
        for size in range(2, 9):
            linearizer.at(as_inputs(inputs(size)), lambda _: None, 2, 2)
    ((reading,), (plans,)) = linearizer._readings.values(), linearizer._plans.values()
    assert len(reading.known) == len(plans._plans) == 3
