"""Sketched rows against the dense float64 Jacobian, times the sketch matrix written out."""

import pickle
from dataclasses import replace

import pytest
import torch
from scipy.linalg import hadamard
from torch import nn

from fastlin._data import Batch, as_inputs
from fastlin._jacobian import SketchMatrix, sketch_matrix, sketched
from fastlin._jacobian.expansion import Expansion
from fastlin._planner import Linearizer
from tests.helpers.support import assert_close, choices, dense_jacobian, forced
from tests.helpers.zoo import ZOO, Net, build

SHAPES = [(7,), (), (40, 90), (33, 5, 3, 3), (2, 19, 70), (600,)]


@pytest.fixture
def folding(monkeypatch):
    """Fold even the smallest parameters."""
    for name, value in {"_ENTRIES": 60, "_FEWEST": 4, "_VECTOR": 1}.items():
        monkeypatch.setattr(sketch_matrix, name, value)


def written_out(matrix):
    """S, (k, P), entry by entry from the hashes."""
    ring = torch.zeros(matrix.buckets, matrix.n_params, dtype=torch.float64)
    cpu = torch.device("cpu")
    for columns, hashes in matrix.hashes(cpu, torch.float64).items():
        for one in hashes:
            buckets = one.shifts[:, None] + torch.arange(one.sides.width) % one.sides.folded_width
            at = buckets.flatten() % matrix.buckets, torch.tensor(columns)
            at = at[0], at[1].repeat(len(at[0]) // len(at[1]))  # a vector's copies are stacked
            ring.index_put_(at, (one.row_signs[:, None] * one.column_signs).flatten(), True)
    if matrix.buckets >= 32:
        mixer, left = torch.tensor(hadamard(32) / 32**0.5), matrix.buckets % 32
        for start in [*range(0, matrix.buckets - left, 32), *[matrix.buckets - 32] * bool(left)]:
            ring[start : start + 32] = mixer @ ring[start : start + 32]
    places = matrix._shuffle(cpu).argsort() % matrix.width
    return ring.new_zeros(matrix.width, matrix.n_params).index_add_(0, places, ring)


def check(model, x, tolerance=1e-10, groups=None, memory=1 << 30, buckets=23, **settings):
    """Compare three random rows of each example, and three samples. Returns the choices."""
    output, dense = dense_jacobian(model, x)
    model = model.to(settings.pop("device", "cpu"))
    shapes = [p.shape for p in model.parameters()]
    matrix = SketchMatrix.of(
        shapes, buckets, 5, {at: at // 2 % 2 for at in range(0, len(shapes), 2)}
    )
    matrix = replace(matrix, width=min(11, matrix.width))
    u = torch.randn(3, len(output), output[0].numel(), dtype=torch.float64)
    rows = torch.einsum("rnc,ncp->nrp", u, dense.unflatten(0, u.shape[1:]))
    expected = rows @ written_out(matrix).T
    if groups:
        expected = torch.stack([expected[g::groups].sum(0) for g in range(groups)])
    linearizer = Linearizer(model, "all", memory=memory, **settings)
    with linearizer.session():
        workload = replace(linearizer.workload(1, 1), purpose="sketch")
        jacobian = linearizer.jacobian(Batch(as_inputs(x), None), workload)
        assert_close(jacobian.sketch(matrix, u.to(jacobian.output), groups), expected, tolerance)
        w = torch.randn(3, matrix.width, dtype=torch.float64)
        pushed = torch.cat(list(jacobian.sketched_jvps(matrix, w.to(jacobian.output))))
        assert_close(pushed, matrix.expand(w, w.new_empty(3, matrix.n_params)) @ dense.T, tolerance)
    return choices(linearizer)


@pytest.mark.parametrize("examples", [1, 2, 5])
@pytest.mark.parametrize("name", ZOO)
def test_rows_match_dense(name, examples, folding):
    model, inputs = build(name)
    check(model, inputs(examples + (name == "lstm")))


@pytest.mark.parametrize("name", ["mlp", "cnn", "encoder", "bag_of_words", "lstm", "without_rules"])
def test_independent_examples_take_the_sketched_schedule(name):
    model, inputs = build(name)
    assert "sketched" in check(model.float(), inputs(4), 5e-5)["schedule"]


@pytest.mark.parametrize("groups", [None, 2])
@pytest.mark.parametrize("schedule", ["rows", "streamed", "autograd", "dense"])
def test_any_schedule_gives_sketches_and_groups_them(schedule, groups, folding):
    model, inputs = build("cnn")
    with forced(schedule):
        check(model, inputs(5), groups=groups)


@pytest.mark.parametrize("name", ZOO)
def test_gradients_written_out_one_at_a_time(name, folding, monkeypatch):
    monkeypatch.setattr(sketched, "_CPU_GRADIENTS", 1)
    model, inputs = build(name)
    check(model, inputs(3))


@pytest.mark.parametrize("name", ["mlp", "cnn", "encoder"])
def test_bfloat16(name, folding):
    model, inputs = build(name)
    check(model.float(), inputs(4), 4e-2, dtype=torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ZOO)
def test_gpu(name, folding, without_tf32):
    model, inputs = build(name)
    check(model.float(), inputs(5), 2e-4, device="cuda")


@pytest.mark.parametrize(
    "view",
    [
        lambda w: w[2:8],
        lambda w: w[:, 3:9].T[:, :9],
        lambda w: w[::2],
        lambda w: w.view(12, 9)[:, :9],
        lambda w: w[3:4],
        lambda w: w[:9].T,
    ],
)
def test_views_of_a_weight(view, folding):
    torch.manual_seed(0)
    model = Net(
        lambda m, x: (x @ view(m.w).T).tanh().sum(1) * (x @ m.w.T).mean((1, 2))[:, None],
        w=torch.randn(12, 9),
    )
    assert "sketched" in check(model.double(), torch.randn(4, 3, 9).double())["schedule"]


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("size, stride, groups", [(3, 1, 4), (1, 2, 2), (2, 2, 4)])
def test_grouped_convolutions(axes, size, stride, groups, folding):
    torch.manual_seed(0)
    conv = getattr(nn, f"Conv{axes}d")(4, 8, size, stride, 1, groups=groups)
    model = Net(lambda m, x: m.conv(x).tanh().flatten(2).mean(2), conv=conv)
    check(model.double(), torch.randn(3, 4, *[5] * axes).double())


def test_a_wrong_share_is_caught_by_the_self_check(monkeypatch):
    def wrong(term, hashes, buckets):
        out = buckets(term.weights[0].columns)
        return right(term, hashes, buckets) and bool(out.copy_(out.roll(1, 0)).numel())

    right = sketched._hash_factors
    monkeypatch.setattr(sketched, "_hash_factors", wrong)
    model, inputs = build("mlp")
    with pytest.warns(RuntimeWarning, match="sketched schedule failed.*a sketched row is off"):
        check(model, inputs(4))


@pytest.mark.parametrize("buckets, width", [(64, 64), (250, 64), (16384, 1000)])
def test_apply_and_expand_are_the_matrix_and_its_transpose(buckets, width, folding):
    matrix = replace(SketchMatrix.of(SHAPES, buckets, 1, {2: 0}), width=width)
    dense, rows = written_out(matrix), torch.randn(3, matrix.n_params, dtype=torch.float64)
    assert 0.9 < dense.square().sum(0).mean() < 1.1
    assert_close(matrix.apply(rows), rows @ dense.T, 1e-12)
    sketches = torch.randn(3, width, dtype=torch.float64)
    assert_close(matrix.expand(sketches, torch.empty_like(rows)), sketches @ dense, 1e-12)
    (gradient,) = torch.autograd.grad(matrix.apply(rows.requires_grad_()), rows, sketches)
    assert_close(gradient, sketches @ dense, 1e-12)


def test_a_pickled_matrix_holds_no_tensors():
    matrix, rows = SketchMatrix.of([(40, 90)], 23, 5), torch.randn(2, 3600)
    matrix.hashes(torch.device("meta"), torch.float32)
    sketches, pickled = matrix.apply(rows), pickle.dumps(matrix)
    assert b"torch" not in pickled
    assert torch.equal(pickle.loads(pickled).apply(rows), sketches)


def test_a_matrix_as_wide_as_the_parameters_loses_nothing():
    dense = written_out(SketchMatrix.of([(7,), (40, 30), (5, 3, 3, 3)], 16384, 1))
    assert torch.allclose(dense.T @ dense, torch.eye(dense.shape[1]).double(), atol=1e-12)


def test_inner_products_are_unbiased_with_the_error_of_a_plain_hash():
    """Constant rows are the worst case for signs that a row and a column share."""
    rows = torch.ones(2, 128 * 64, dtype=torch.float64)
    rows[1, ::3] = -1
    found = []
    for seed in range(300):
        z = replace(SketchMatrix.of([(128, 64)], 1024, seed), width=256).apply(rows)
        found.append(float(z[0] @ z[1] / rows.shape[1]))
    std, mean = torch.std_mean(torch.tensor(found))
    assert abs(mean - 1 / 3) < 3 * std / 300**0.5
    assert std < 1.3 * ((1 + 1 / 9) / 256) ** 0.5


@pytest.mark.parametrize("entries", [1 << 21, 16000])
def test_wide_filters_are_hashed_without_their_patches(entries, monkeypatch):
    monkeypatch.setattr(sketch_matrix, "_ENTRIES", entries)
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(32, 48, 3, padding=1), nn.BatchNorm2d(48), nn.Tanh()),
        *(nn.Conv2d(48, 32, 3, padding=1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 2)),
    )
    chosen = check(model.eval(), torch.randn(3, 32, 9, 10), 2e-5, buckets=500)
    assert "sketch_filters" in chosen["C++"]


def test_samples_pass_folded_layers_and_tables_without_being_written_out(folding, monkeypatch):
    """A tied table, a convolution, and weights that are stored in either order."""

    def forward(m, ids):
        hidden = m.conv(m.table(ids).mT).mT.tanh()
        return m.tied(m.linear(hidden @ m.transposed.weight).tanh())

    torch.manual_seed(0)
    layers = {"table": nn.Embedding(70, 33, 2), "conv": nn.Conv1d(33, 21, 3, 2)}
    layers |= {"transposed": nn.Linear(35, 21, False), "linear": nn.Linear(35, 33)}
    model = Net(forward, **layers, tied=nn.Linear(33, 70, False)).double()
    for name, value in {"_DENSE_SIDE": 1, "_REACH": 1, "_FOLDED_COPIES": 2}.items():
        monkeypatch.setattr(sketch_matrix, name, value)
    model.tied.weight, written, part = model.table.weight, set(), Expansion.part
    monkeypatch.setattr(Expansion, "part", lambda s, at: written.add(len(at)) or part(s, at))
    check(model, torch.arange(21).view(3, 7))
    assert written == {21, 33}  # the biases


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.ConvTranspose1d(4, 2, 2, 2, bias=False), (5,)),
        (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2, dilation=2), (3, 2)),
        (lambda: nn.ConvTranspose3d(4, 2, 1, 2), (2, 2, 2)),
    ],
)
def test_a_transposed_convolution_takes_no_backward_pass_for_each_example(
    layer, shape, monkeypatch
):
    torch.manual_seed(0)
    monkeypatch.delattr(sketched, "_masked")
    check(nn.Sequential(layer(), nn.Tanh()).double(), torch.randn(3, 4, *shape).double())
