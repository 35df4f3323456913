"""Rows with each layer's block at unit length, against the dense float64 Jacobian."""

import json
import pickle
from dataclasses import replace

import pytest
import torch
from torch import nn

from fastlin._data import Batch, as_inputs
from fastlin._jacobian import SketchMatrix
from fastlin._model.columns import Columns
from fastlin._planner import Linearizer
from tests.helpers.support import assert_close, dense_jacobian, forced
from tests.helpers.zoo import ZOO, Net, build
from tests.jacobian.test_sketched import folding, written_out  # noqa: F401


def layers_of(model, names=None):
    return Columns(model, names or dict(model.named_parameters())).layers()


def unit_matrix(model, buckets):
    matrix = SketchMatrix.of([p.shape for p in model.parameters()], buckets, 5)
    return replace(matrix, layers=layers_of(model))


def unit_rows(matrix, rows):
    """Unfolded, the sketch is the ring turned, and so gives each block its length in the ring."""
    sizes = torch.tensor([sides.height * sides.width for sides in matrix.sides])
    layer = torch.tensor(matrix.layers).repeat_interleave(sizes)
    own = torch.stack([rows * (layer == number) for number in layer.unique()])
    lengths = (own @ written_out(replace(matrix, width=matrix.buckets)).T).norm(dim=-1)
    lengths = lengths.maximum(1e-4 * lengths.amax(0)).clamp_min(1e-300)
    return (own / lengths[..., None]).sum(0) @ written_out(matrix).T


def sketched(model, x, matrix, u):
    linearizer = Linearizer(model, "all", memory=1 << 30)
    with linearizer.session():
        workload = replace(linearizer.workload(1, 1), purpose="sketch")
        jacobian = linearizer.jacobian(Batch(as_inputs(x), None), workload)
        return jacobian.sketch(matrix, u.to(jacobian.output))


def check(model, x, tolerance=1e-9, device="cpu"):
    output, dense = dense_jacobian(model, x)
    matrix = unit_matrix(model, 45)
    matrix = replace(matrix, width=min(11, matrix.width))
    u = torch.randn(2, len(output), output[0].numel(), dtype=torch.float64)
    u[1, 0] = 0
    rows = torch.einsum("rnc,ncp->nrp", u, dense.unflatten(0, u.shape[1:]))
    assert_close(sketched(model.to(device), x, matrix, u), unit_rows(matrix, rows), tolerance)


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.usefixtures("folding")
def test_rows_match_dense(name):
    model, inputs = build(name)
    check(model, inputs(3))


@pytest.mark.parametrize("schedule", ["rows", "streamed", "autograd", "dense"])
@pytest.mark.usefixtures("folding")
def test_any_schedule_gives_the_same_rows(schedule):
    model, inputs = build("cnn")
    with forced(schedule):
        check(model, inputs(3))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["mlp", "cnn", "encoder"])
@pytest.mark.usefixtures("folding", "without_tf32")
def test_float32(name, device):
    model, inputs = build(name)
    check(model.float(), inputs(4), 2e-4, device)


def test_a_reused_weight_adds_its_uses_and_then_has_unit_length():
    torch.manual_seed(0)
    model = Net(lambda m, x: m.a(m.a(m.b(x)).tanh()), a=nn.Linear(3, 3), b=nn.Linear(2, 3)).double()
    x, u = torch.randn(4, 2).double(), torch.randn(1, 4, 3).double()
    rows = torch.einsum("nc,ncp->np", u[0], dense_jacobian(model, x)[1].unflatten(0, (4, 3)))
    rows = torch.cat([block / block.norm(dim=1, keepdim=True) for block in rows.split(12, 1)], 1)
    got = sketched(model, x, unit_matrix(model, 64), u)[:, 0]
    assert_close(got @ got.T, rows @ rows.T, 1e-12)


def test_a_block_of_rounding_errors_has_no_say():
    """Softmax undoes the shift that `idle` makes."""
    torch.manual_seed(0)
    layers = {"live": nn.Linear(5, 4), "idle": nn.Linear(5, 1)}
    model = Net(lambda m, x: (m.live(x) + m.idle(x)).softmax(1), **layers)
    got = sketched(model, torch.randn(20, 5), unit_matrix(model, 64), torch.randn(1, 20, 4))
    assert_close(got.norm(dim=2), torch.ones(20, 1).double(), 1e-4)


def test_which_parameters_make_a_layer():
    model = nn.Sequential(
        *(nn.Embedding(5, 4), nn.LayerNorm(4), nn.MultiheadAttention(4, 2)),
        *(nn.GRU(4, 4), nn.Conv1d(4, 4, 1, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 1)),
    )
    model.token = nn.Parameter(torch.zeros(1, 1, 4))
    assert layers_of(model) == [0, 1, 0, 0, 2, 2, 3, 3, 4, 5, 4, 5, 6, 0, 0, 7, 7]
    assert layers_of(model, ["1.weight", "1.bias", "5.weight", "6.bias"]) == [0, 0, 1, 2]


def test_the_layers_are_saved_and_autograd_follows_them():
    torch.manual_seed(0)
    matrix = replace(SketchMatrix.of([(4, 5), (4,), (3, 4)], 16, 0), layers=[0, 0, 1])
    rows = torch.randn(2, 36, dtype=torch.float64)
    described = SketchMatrix.described(json.loads(json.dumps(matrix.describe())))
    for copy in described, pickle.loads(pickle.dumps(matrix)):
        assert_close(copy.apply(rows), unit_rows(matrix, rows), 1e-12)
    assert torch.autograd.gradcheck(matrix.apply, rows.requires_grad_())
