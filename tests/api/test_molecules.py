"""Force fields and batches of graphs through the public interface, against the dense process."""

import pytest
import torch
from torch import nn
from torch.distributions import Categorical

import fastlin
from fastlin._planner import grouping
from fastlin._solvers import auto, sketch
from tests.helpers.gaussian_process import posterior_at
from tests.helpers.graphs import like_a_gpu
from tests.helpers.molecules import field, molecules, sizes_of, swept
from tests.helpers.support import assert_close, choices, forced
from tests.helpers.zoo import Net

pytestmark = pytest.mark.filterwarnings("error:fastlin", "ignore:fastlin. the fit barely")
SCALES = {"prior_std": 0.3, "noise_std": 0.1, "progress": False}
NAMES = {"all": None, "last_layer": ["head.weight", "head.bias"]}
NEW = molecules([3, 2, 4], 9, shuffled=True)


def labelled(model, *counts, seed=0):
    torch.manual_seed(seed)
    inputs = [molecules(1 + sizes_of(n, seed + at, 3), seed + at) for at, n in enumerate(counts)]
    return [(x, (y := model(*x).detach()) + 0.1 * torch.randn_like(y)) for x in inputs]


def assert_exact(posterior, model, data, names=None):
    scales = posterior.prior_std, posterior.noise_std
    mean, covariance = posterior_at(model, data, NEW, *scales, names)
    prediction = posterior.predict([(NEW, None)])
    assert_close(prediction.mean.flatten(), mean, 1e-7)
    assert_close(prediction.variance.flatten(), covariance.diagonal(), 1e-7)


@pytest.mark.parametrize("solver", [None, fastlin.Sketch()])
@pytest.mark.parametrize("params", NAMES)
@pytest.mark.parametrize("output", ["energy", "forces", "both"])
def test_fit_update_and_load(output, params, solver, tmp_path):
    model = field(output)
    data = labelled(model, 5, 3, 4)
    posterior = fastlin.fit(model, data[:2], "regression", params=params, solver=solver, **SCALES)
    assert_exact(posterior, model, data[:2], NAMES[params])
    posterior.update(data[2:])
    assert set(choices(posterior)["schedule"]) == {"grouped"}
    posterior.save(tmp_path / "a.safetensors")
    assert_exact(fastlin.load(tmp_path / "a.safetensors", model), model, data, NAMES[params])


def test_the_factored_kernel_takes_groups_and_a_lone_molecule(monkeypatch):
    monkeypatch.setattr(auto, "_LARGEST_BASIS", 1 << 10)
    model = field(width=32)
    data = labelled(model, 6, 4, 1)
    posterior = fastlin.fit(model, data, "regression", **SCALES)
    assert choices(posterior)["paired"] and "grouped" in choices(posterior)["schedule"]
    assert_exact(posterior, model, data)


@pytest.mark.parametrize("solver", [None, fastlin.Sketch()])
def test_scales_and_calibration_are_those_of_streaming(solver):
    model, found = field(), []
    data = labelled(model, 12, 12, 12)
    for schedules in (["rows", "factored", "streamed"], ["factored", "streamed"]):
        with forced(*schedules):
            posterior = fastlin.fit(model, data[:2], "regression", solver=solver, progress=False)
            scales = [posterior.prior_std, posterior.noise_std]
            posterior.calibrate(data[2:])
            variance = posterior.predict([(NEW, None)]).predictive_variance
        assert ("grouped" in choices(posterior)["schedule"]) == ("rows" in schedules)
        found.append(torch.cat((torch.tensor(scales), variance)))
    assert torch.allclose(*found, rtol=1e-4) and 0.07 < found[0][1] < 0.14


@pytest.mark.parametrize("params", NAMES)
@pytest.mark.parametrize(
    "solver",
    [
        fastlin.Projection(),
        fastlin.SGD(lr=1e-3, epochs=2),
        fastlin.SGD(lr=1e-3, epochs=2, width=256),
    ],
)
def test_samples_are_those_of_plain_backward_passes(solver, params, monkeypatch):
    monkeypatch.setattr(grouping, "_beats_streaming", lambda *_: True)
    model, found = field(), []
    data = labelled(model, 4, 3)
    for schedules in (["rows", "streamed"], ["dense"]):
        with forced(*schedules):
            posterior = fastlin.fit(
                model, data, "regression", params=params, solver=solver, **SCALES
            )
            found.append(posterior.predict([(NEW, None)]).samples)
        assert ("grouped" in choices(posterior)["schedule"]) == ("rows" in schedules)
    assert_close(*found, 1e-7)


def test_a_sketch_takes_a_large_batch_in_portions_within_its_memory():
    model = field()
    data, found = labelled(model, 300), []
    for memory, solver in ((None, None), ("6MB", fastlin.Sketch())):
        posterior = fastlin.fit(model, data, "regression", solver=solver, memory=memory, **SCALES)
        with swept() as counts:
            found.append((prediction := posterior.predict([(data[0][0], None)])).variance)
        found.append(prediction.mean)
        assert set(choices(posterior)["schedule"]) == {"grouped"} and counts["cotangents"] < 50
    assert_close(found[2], found[0], 1e-7)
    assert_close(found[3], found[1], 1e-7)


def test_batches_of_one_shape_and_other_groups_are_not_replayed():
    model = field("forces")
    inputs = [molecules([3, 2, 4], seed, shuffled=True) for seed in range(12)]
    data = [(x, model(*x).detach() + 0.1) for x in inputs]
    with like_a_gpu() as recordings:
        posterior = fastlin.fit(model, data, "regression", solver=fastlin.Sketch(), **SCALES)
    assert not recordings.replays and choices(posterior)["not_replayed"]
    assert_exact(posterior, model, data)


def test_missing_labels_are_left_out():
    model = field()
    data, found = labelled(model, 5, 4), []
    data[0][1][::4] = torch.nan
    for schedule, solver in (("rows", None), ("rows", fastlin.Sketch()), ("dense", None)):
        with forced(schedule, "streamed"):
            posterior = fastlin.fit(model, data, "regression", solver=solver, **SCALES)
            found.append(posterior.predict([(NEW, None)]).variance)
    assert_close(found[0], found[2], 1e-7)
    assert_close(found[1], found[2], 1e-7)


def test_a_network_that_needs_a_sketch():
    model = field(width=192, layers=2)
    data = labelled(model, 8, 8)
    posterior = fastlin.fit(model.float(), data, "regression", **SCALES)
    prediction, chosen = posterior.predict([(NEW, None)]), choices(posterior)
    assert chosen["solver"] == ["Sketch"] and set(chosen["schedule"]) == {"grouped"}
    ratios = prediction.variance / posterior_at(model, data, NEW, 0.3, 0.1)[1].diagonal()
    assert 0.85 < ratios.min() and ratios.max() < 1.2


def test_large_data_gets_a_few_random_rows_for_each_molecule(monkeypatch):
    monkeypatch.setattr(sketch, "_FEW_OUTPUTS", 4)
    model = field()
    data = labelled(model, 300, 300)
    exact = fastlin.fit(model, data, "regression", **SCALES).predict([(NEW, None)])
    with swept() as counts:
        posterior = fastlin.fit(model, data, "regression", solver=fastlin.Sketch(), **SCALES)
    prediction = posterior.predict([(NEW, None)])
    assert choices(posterior)["random"] == [True] and counts["cotangents"] < 2 * (13 + 8)
    assert (prediction.variance / exact.variance).log().abs().max() < 0.25
    assert ((prediction.mean - exact.mean) / exact.variance.sqrt()).abs().max() < 1


@pytest.mark.parametrize("solver", [None, fastlin.Sketch()])
def test_a_default_fit_and_prediction_grow_with_the_molecules(solver):
    model, entries = field(), []
    for count in (15, 60):
        data = labelled(model, count)
        with swept() as counts:
            posterior = fastlin.fit(model, data, "regression", solver=solver, progress=False)
            assert posterior.predict([(data[0][0], None)]).variance.min() > 0
        entries.append(counts["entries"] / data[0][0][3].shape[1])
    assert entries[1] < 1.3 * entries[0]


@pytest.mark.parametrize("pools", [False, True])
def test_a_classifier_on_a_loader_of_graphs(pools):
    pytest.importorskip("torch_geometric")
    from torch_geometric import data, loader, nn

    def forward(m, graph):
        h = m.conv(graph.x, graph.edge_index).tanh()
        return m.head(nn.global_add_pool(h, graph.batch) if pools else h)

    torch.manual_seed(0)
    model = Net(forward, conv=nn.GCNConv(3, 5), head=torch.nn.Linear(5, 3)).double()
    each = (molecules([size], seed) for seed, size in enumerate([3, 5, 2, 4, 6, 2, 3]))
    graphs = loader.DataLoader([data.Data(x, edges) for x, _, _, edges in each], batch_size=4)
    found = []
    for schedules in (["rows", "factored", "streamed"], ["dense"]):
        with forced(*schedules):
            posterior = fastlin.fit(model, graphs, "classification", params="all", **SCALES)
            found.append(posterior.predict(graphs).variance)
        assert choices(posterior)["schedule"][0] == ("grouped" if schedules[1:] else "dense")
    assert_close(*found, 1e-7)


def classifier(of_atoms):
    def forward(m, positions, _, owner, edges):
        h = m.first(positions).tanh()
        h = m.second(h.index_add(0, edges[0], h[edges[1]])).tanh()
        return m.head(h if of_atoms else h.new_zeros(int(owner[-1]) + 1, 5).index_add(0, owner, h))

    torch.manual_seed(0)
    model = Net(forward, first=nn.Linear(3, 5), second=nn.Linear(5, 5), head=nn.Linear(5, 3))
    inputs = [molecules(sizes_of(30, seed), seed) for seed in range(3)]
    return model, [(x, Categorical(logits=4 * model.double()(*x)).sample()) for x in inputs]


def assert_as_streamed(job):
    """`job` gives a posterior or a guard, and some of its results."""
    grouped, found = job()
    with forced("streamed"):
        streamed, expected = job()
    assert set(choices(grouped)["schedule"]) == {"grouped"}
    assert set(choices(streamed)["schedule"]) == {"streamed"}
    assert_close(found, expected, 1e-8)


@pytest.mark.parametrize("of_atoms", [False, True])
def test_a_categorical_task(of_atoms):
    model, data = classifier(of_atoms)

    def job():
        posterior = fastlin.fit(model, data[:1], lambda o: Categorical(logits=o), params="all")
        return posterior, posterior.calibrate(data[1:2]).predict(data[2:]).probs

    assert_as_streamed(job)


@pytest.mark.parametrize("of_atoms", [False, True])
def test_the_guard(of_atoms):
    model, data = classifier(of_atoms)

    def job():
        guard = fastlin.guard(model, data[:1], data[1:], params="all")
        return guard, guard.check([(molecules([3, 2, 4], 9), None)]).novelty

    assert_as_streamed(job)


def test_named_energies_and_forces():
    def forward(m, *inputs):
        joined, count = m.field(*inputs), int(inputs[2].max()) + 1
        return {"energy": joined[:count], "forces": joined[count:].view(-1, 3)}

    model = Net(forward, field=field())
    data = [
        (x, {"energy": y[:12], "forces": y[12:].view(-1, 3)})
        for x, y in labelled(model.field, 12, 12)
    ]

    def job():
        found = (posterior := fastlin.fit(model, data, "regression")).predict([(NEW, None)])
        names = "energy", "forces"
        return posterior, torch.cat([found[name].predictive_variance.flatten() for name in names])

    assert_as_streamed(job)
