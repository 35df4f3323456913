"""Batches of independent groups, such as molecules, against the dense float64 Jacobian."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fastlin._data import Batch, as_inputs
from fastlin._jacobian import SketchMatrix
from fastlin._planner import Linearizer
from fastlin._tape import groups as grouping
from fastlin._tape import links
from tests.helpers.molecules import field, molecules, sizes_of, swept
from tests.helpers.support import (
    assert_close,
    assert_matches_dense,
    choices,
    dense_jacobian,
    forced,
)
from tests.helpers.zoo import Net, shaken

pytestmark = pytest.mark.filterwarnings("error:fastlin")
SIZES = [3, 1, 5, 2, 4]


def linearised(linearizer, inputs, purpose):
    workload = replace(linearizer.workload(1, 1), purpose=purpose)
    return linearizer.jacobian(Batch(as_inputs(inputs), None), workload)


def check(model, *batches, tolerance=1e-10, dtype=None, device="cpu", memory=None):
    """Compare each batch's rows and sketches. Returns the choices, and the last one's sketcher."""
    expected = [dense_jacobian(model, inputs) for inputs in batches]
    matrix = SketchMatrix.of([p.shape for p in model.parameters()], 37, 5)
    linearizer = Linearizer(model.to(device, dtype), "all", memory=memory)
    with linearizer.session():
        for inputs, (output, dense) in zip(batches, expected, strict=True):
            inputs = tuple(t.to(device) for t in inputs)
            assert_close(linearised(linearizer, inputs, "rows").dense(""), dense, tolerance)
            u = torch.randn(2, len(output), output[0].numel(), dtype=torch.float64)
            u[0, ::3] = 0
            rows = torch.einsum("rnc,ncp->nrp", u, dense.unflatten(0, u.shape[1:]))
            sketches = matrix.apply(rows.flatten(0, 1)).unflatten(0, rows.shape[:2])
            jacobian, u = linearised(linearizer, inputs, "sketch"), u.to(device)
            for groups, wanted in ((None, sketches), (1, sketches.sum(0, True))):
                found = jacobian.sketch(matrix, u.to(jacobian.output), groups)
                assert_close(found, wanted, tolerance)
    return choices(linearizer), jacobian.sketcher


def assert_grouped(model, *batches, count, **settings):
    """Each molecule should be a group. So is each component of the zero force on a lone atom."""
    chosen, sketcher = check(model, *batches, **settings)
    assert set(chosen["schedule"]) == {"grouped"}, chosen["why"]
    lone = int((batches[-1][2].bincount() == 1).sum())
    assert sketcher.groups.number in (count, count + 3 * lone)
    return sketcher


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("output", ["energy", "forces", "both"])
def test_molecules_are_found(output, shuffled):
    batches = [molecules(sizes, 1, shuffled) for sizes in ([4, 2, 2], [2, 3, 5, 4], SIZES)]
    assert_grouped(field(output, layers=2), *batches, count=5)


@pytest.mark.parametrize("activation", [F.relu, F.softplus, torch.tanh, F.gelu, F.elu])
def test_zero_slopes_and_cutoffs_hide_no_link(activation):
    positions, *rest = molecules([3, 4, 2, 3])
    positions[:3] = torch.tensor([[-1.0, 0, 0], [0, 0, 0], [1, 0, 0]])  # no force on the middle
    rest[0][:3] = 0
    model = field(activation=activation, cutoff=1.5)
    assert_grouped(model, (positions, *rest), (0.3 * positions, *rest), count=4)


def test_a_batch_without_edges_and_one_whose_edges_join_molecules():
    positions, species, owner, edges = molecules(SIZES)
    bridged = torch.cat((edges, torch.tensor([[0], [5]])), 1)
    batches = [(positions, species, owner, some) for some in (edges, edges[:, :0], bridged)]
    assert_grouped(field(), *batches, count=4)


def test_molecules_of_one_size_and_then_of_several():
    chosen, _ = check(field("energy"), molecules([3] * 4), molecules([2, 4, 3, 3]))
    assert "grouped" in chosen["schedule"] and "streamed" not in chosen["schedule"]


def _pooled(h, owner):
    return h.new_zeros(int(owner.max()) + 1, h.shape[1]).index_add(0, owner, h)[owner]


def _largest(h, owner):
    index = owner[:, None].expand_as(h)
    top = h.new_zeros(int(owner.max()) + 1, h.shape[1])
    return top.scatter_reduce(0, index, h, "amax", include_self=False).gather(0, index)


def _adjacency(owner):
    return (owner[:, None] == owner).double().to_sparse()


def _changed_in_place(model, h, owner):
    h = model.extra(torch.stack((h, h.sin()), 1))
    h[:, 0, :2] *= 2
    return h.tanh().sum(1)


def _masked_update(model, h, owner):
    h, some = h.clone(), owner % 2 == 0
    h[some] = model.extra(h[some])
    return h


WITHIN = {
    "a molecule's sum": lambda m, h, owner: h + m.extra(_pooled(h, owner)).tanh(),
    "a molecule's maximum": lambda m, h, owner: m.extra(h) * _largest(h, owner).sigmoid(),
    "a dense adjacency": lambda m, h, owner: m.extra(_adjacency(owner).to_dense() @ h).tanh(),
    "a sparse adjacency": lambda m, h, owner: m.extra(torch.sparse.mm(_adjacency(owner), h)).tanh(),
    "a change in place": _changed_in_place,
    "atoms last": lambda m, h, owner: (m.extra.weight @ h.T).tanh().T,
    "a mask": _masked_update,
    "vectors": lambda m, h, owner: m.extra(torch.stack((h, h.sin(), h * h), 1)).tanh().sum(1),
    "halves": lambda m, h, owner: torch.cat([t.tanh() for t in m.extra(h).chunk(2, 1)][::-1], 1),
    "a derived weight": lambda m, h, owner: h @ (m.extra.weight.exp() / 6),
    "a derived table": lambda m, h, owner: h * m.extra(m.kind.weight).tanh()[owner % 3],
    "a batch of one": lambda m, h, owner: torch.bmm(h[None], m.extra.weight[None] / 2)[0],
    "a vector": lambda m, h, owner: h * (h @ m.extra.bias)[:, None].tanh(),
    "layer norm": lambda m, h, owner: F.layer_norm(h, [6], m.extra.weight[0], m.extra.bias),
    "softmax": lambda m, h, owner: m.extra(h).softmax(1),
}
ACROSS = {
    "a global mean": lambda m, h, owner: m.extra(h) - h.mean(0).tanh(),
    "batch statistics": lambda m, h, owner: F.batch_norm(m.extra(h), None, None, training=True),
    "attention": lambda m, h, owner: (m.extra(h) @ h.T).softmax(1) @ h,
    "a running sum": lambda m, h, owner: m.extra(h).cumsum(0).tanh(),
    "a faint neighbour": lambda m, h, owner: m.extra(h) + 1e-6 * h.roll(1, 0),
}


def with_step(between, output="both"):
    model = field(output, layers=2, between=between)
    model.extra = nn.Linear(6, 6).double()
    return model


@pytest.mark.parametrize("name", WITHIN)
def test_steps_within_a_molecule(name, monkeypatch):
    monkeypatch.setattr(grouping.Ragged, "alone", None)  # which takes the whole batch for each row
    assert_grouped(with_step(WITHIN[name]), molecules(SIZES, shuffled=True), count=5)


def test_a_weight_of_a_step_without_a_rule():
    model = with_step(lambda m, h, owner: torch.lerp(m.extra(h), h.sin(), m.extra.bias))
    assert_grouped(model, molecules(SIZES, shuffled=True), count=5)


@pytest.mark.parametrize("given", ["lengths", "offsets"])
@pytest.mark.parametrize("reduction", ["sum", "mean", "max", "prod"])
def test_segments(reduction, given):
    def between(model, h, owner):
        h = h + torch.arange(len(h))[:, None] / 100  # at a tie, torch's backward is not linear
        lengths = owner.bincount()
        cuts = lengths if given == "lengths" else F.pad(lengths.cumsum(0), (1, 0))
        return h + model.extra(torch.segment_reduce(h, reduction, **{given: cuts}))[owner].tanh()

    model, inputs = with_step(between, "energy"), molecules(SIZES)
    assert_grouped(model, inputs, count=5)
    with forced("streamed"):
        assert set(check(model, inputs)[0]["schedule"]) == {"streamed"}


@pytest.mark.parametrize("slopes", [slice(None), slice(1)])
def test_prelu_in_a_force_field(slopes, monkeypatch):
    monkeypatch.setattr(grouping.Ragged, "alone", None)
    model = with_step(lambda m, h, owner: F.prelu(m.extra(h), m.extra.bias[slopes]))
    assert_grouped(model, molecules(SIZES, shuffled=True), count=5)
    with forced("streamed"):
        assert set(check(model, molecules(SIZES))[0]["schedule"]) == {"streamed"}


@pytest.mark.parametrize("output", ["energy", "both"])
@pytest.mark.parametrize("name", ACROSS)
def test_steps_across_molecules_are_streamed_and_say_so(name, output):
    chosen, _ = check(with_step(ACROSS[name], output), molecules(SIZES))
    assert set(chosen["schedule"]) == {"streamed"}
    assert all("examples depend on each other, and " in why for why in chosen["why"])


def test_a_link_that_only_a_later_batch_has_is_seen_in_that_batch():
    def between(model, h, owner):
        return model.extra(h) + h.roll(1, 0) * (len(h) > 12)

    chosen, sketcher = check(with_step(between), molecules([3, 2, 4]), molecules(SIZES))
    assert set(chosen["schedule"]) == {"grouped", "streamed"} and sketcher is None


def test_a_wrong_proposal_is_caught_by_the_probes(monkeypatch):
    monkeypatch.setattr(links.Links, "_join", lambda *_: None)
    chosen, _ = check(field("forces", layers=2), molecules(SIZES))
    assert set(chosen["schedule"]) == {"streamed"}


def test_a_single_graph_is_streamed():
    chosen, _ = check(field("forces"), molecules([7]))
    assert set(chosen["schedule"]) == {"streamed"}


@pytest.mark.parametrize("output", ["energy", "both"])
def test_a_huge_molecule_does_not_pad_the_small_ones(output, monkeypatch):
    monkeypatch.setattr(grouping, "_WASTED", 1 << 10)
    inputs = molecules([2, 3] * 4 + [14] + [1, 6, 2], shuffled=True)
    tiers = assert_grouped(field(output), inputs, count=12, memory="4MB").groups.tiers
    held = [
        [one.rows.numel() for s in t.sites.values() for one in s.layouts.values()] for t in tiers
    ]
    assert len(tiers) > 1 and max(map(sum, zip(*held, strict=True))) < 1.5 * inputs[3].shape[1]


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 0.1)])
def test_narrow_dtypes(dtype, tolerance):
    model, inputs = field(), molecules(sizes_of(20))
    assert_grouped(model, inputs, dtype=dtype, tolerance=tolerance, count=20)


@pytest.mark.gpu
@pytest.mark.parametrize("allowed, tolerance", [(False, 1e-4), (True, 2e-2)])
def test_on_a_gpu_with_and_without_tf32(allowed, tolerance):
    from tests.helpers.accelerators import tf32

    with tf32(allowed, allowed):
        settings = {"dtype": torch.float32, "device": "cuda", "tolerance": tolerance}
        assert_grouped(field(width=32), molecules(sizes_of(20)), count=20, **settings)


@pytest.mark.parametrize("purpose", ["rows", "sketch"])
@pytest.mark.parametrize("output, sweeps", [("energy", 1), ("forces", 12), ("both", 13)])
def test_sweeps_number_one_molecules_outputs(output, sweeps, purpose):
    model, entries = field(output), []
    matrix = SketchMatrix.of([p.shape for p in model.parameters()], 37, 5)
    with (linearizer := Linearizer(model, "all")).session():
        for copies in (6, 12, 48):  # the first is checked against autograd
            with swept() as counts:
                jacobian = linearised(linearizer, molecules([4, 2, 3] * copies), purpose)
                if purpose == "sketch":
                    outputs = jacobian.output[0].numel()
                    units = (
                        torch.eye(outputs).double()[:, None].expand(-1, len(jacobian.output), -1)
                    )
                    jacobian.sketch(matrix, units)
            entries.append(counts["entries"])
    assert counts["cotangents"] <= sweeps + 12  # and the probes
    assert entries[2] < 4.5 * entries[1]


INDEXING = {
    "negative": lambda h, i: h[i - 3],
    "columns": lambda h, i: h[:, i % 4].index_select(1, i[:3]),
    "apart": lambda h, i: h.view(5, 2, 2)[i, :, i % 2],
    "added": lambda h, i: h.index_add(0, i, h[i.flip(0)].sin()),
    "added twice": lambda h, i: h.index_add(0, i, h[i].sin(), alpha=2),
    "put": lambda h, i: h.index_put((i[:3],), h[1].sin()),
    "put and added": lambda h, i: h.index_put((i, i % 4), h[i, 0].sin(), accumulate=True),
    "put by a mask": lambda h, i: h.index_put((h > 0,), h[0, 0].sin()),
    "gathered": lambda h, i: h.gather(0, (i[:, None] + torch.arange(4)) % 5),
    "gathered in part": lambda h, i: h.gather(0, i[:, None]),
    "scattered": lambda h, i: h.scatter_add(0, i[:, None].expand(-1, 4), h[i].sin()),
    "scattered across": lambda h, i: h.scatter_add(1, h.argsort(1) // 2, h.sin()),
}


@pytest.mark.parametrize("name", INDEXING)
def test_indexing_rules(name):
    torch.manual_seed(0)
    index = torch.tensor([2, 0, 3, 2, 4, 0])
    model = Net(lambda m, x: INDEXING[name](m.body(x), index), body=nn.Linear(3, 4))
    model, x = shaken(model.double()), torch.randn(5, 3).double()
    assert_matches_dense(model, x)
    check(model, (x,))


def _graph_model(kind):
    from torch_geometric import nn as gnn

    layers = {
        "gcn": lambda: gnn.GCNConv(3, 4),
        "gat": lambda: gnn.GATConv(3, 2, heads=2),
        "sage": lambda: gnn.SAGEConv(3, 4, aggr="max"),
    }

    def forward(m, x, species, owner, edges):
        h = m.conv(m.first(x), edges).tanh()
        return m.head(m.wide(gnn.global_mean_pool(h, owner) if m.pools else h).tanh())

    torch.manual_seed(0)
    parts = {"conv": layers[kind](), "wide": nn.Linear(4, 24), "head": nn.Linear(24, 2)}
    return shaken(Net(forward, first=nn.Linear(3, 3), **parts).double())


@pytest.mark.parametrize("pools", [False, True])
@pytest.mark.parametrize("kind", ["gcn", "gat", "sage"])
def test_torch_geometric_layers(kind, pools):
    pytest.importorskip("torch_geometric")
    (model := _graph_model(kind)).pools = pools
    assert_grouped(model, molecules(SIZES), count=5)


def test_an_equivariant_force_field():
    o3 = pytest.importorskip("e3nn.o3")
    hidden, harmonics = o3.Irreps("2x0e+2x1o"), o3.Irreps("0e+1o")

    def forward(m, positions, species, owner, edges):
        positions, (i, j) = positions.detach().requires_grad_(), edges
        vectors = positions[i] - positions[j]
        directions = o3.spherical_harmonics(harmonics, vectors, True)
        h = m.lift(F.one_hot(species, 3).to(positions))
        sent = m.send(h[j], directions, m.radial(vectors.norm(dim=1, keepdim=True)))
        h = h.index_add(0, i, sent)
        atoms = m.head(m.mix(h, h))[:, 0]
        energy = atoms.new_zeros(int(owner.max()) + 1).index_add(0, owner, atoms)
        (slopes,) = torch.autograd.grad(energy.sum(), positions, create_graph=True)
        return torch.cat((energy, -slopes.flatten()))

    torch.manual_seed(0)
    send = o3.FullyConnectedTensorProduct(hidden, harmonics, hidden, shared_weights=False)
    parts = {"lift": o3.Linear("3x0e", hidden), "head": o3.Linear(hidden, "0e"), "send": send}
    parts |= {"mix": o3.FullyConnectedTensorProduct(hidden, hidden, hidden)}
    model = Net(forward, radial=nn.Linear(1, send.weight_numel), **parts).double()
    assert_grouped(model, molecules(SIZES), count=5)
