"""torch-geometric's data and layers."""

import pytest
import torch
from torch import nn
from torch_geometric import EdgeIndex
from torch_geometric import nn as gnn
from torch_geometric.data import Batch, Data, HeteroData, InMemoryDataset
from torch_geometric.loader import DataLoader
from torch_geometric.utils import to_torch_csr_tensor

import fastlin
from tests.helpers.end_to_end import BOTH, TINY_DATA, assert_works
from tests.helpers.support import assert_close, choices
from tests.helpers.zoo import Net, floats

pytestmark = TINY_DATA


def graph(nodes, labels=1):
    edges = torch.randint(nodes, (2, 2 * nodes))
    return Data(floats(3)(nodes), edges, y=floats(2)(labels), name="a graph")


def graphs():
    """The first three are of one size, which the next three only average."""
    return [graph(nodes) for nodes in (4, 4, 4, 2, 7, 3, 5)]


def pooled(conv=gnn.GCNConv, pool=gnn.global_mean_pool):
    def forward(m, data):
        data.x = m.conv(data.x, data.edge_index).tanh()
        return m.head(pool(data.x, data.batch))

    torch.manual_seed(0)
    return Net(forward, conv=conv(3, 4), head=nn.Linear(4, 2)).double()


def calls_and_labels(data):
    calls = [(batch,) for batch in DataLoader(data, 3)]
    return calls, torch.cat([one.y for one in data])


def check(model, data, examples, params):
    reference = Net(lambda m, batch: model(batch.clone()), conv=model.conv, head=model.head)
    assert_works(model, data, *calls_and_labels(examples), params, reference=reference)


@BOTH
@pytest.mark.parametrize(
    "conv, pool",
    [
        (gnn.GCNConv, gnn.global_mean_pool),
        (gnn.GATConv, gnn.global_add_pool),
        (gnn.SAGEConv, gnn.global_max_pool),
    ],
)
def test_a_loader(conv, pool, params):
    model, data = pooled(conv, pool), graphs()
    check(model, DataLoader(data, 3), data, params)


class Held(InMemoryDataset):
    def __init__(self, data):
        super().__init__()
        self.data, self.slices = self.collate(data)


FORMS = {
    "list": list,
    "dataset": Held,
    "Batch": Batch.from_data_list,
    "list and labels": lambda data: (data, torch.cat([one.y for one in data])),
    "list of batches": lambda data: list(DataLoader(data, 3)),
    "pairs": lambda data: [
        (batch.clone().update({"y": 0}), batch.y) for batch in DataLoader(data, 3)
    ],
    "torch's loader": lambda data: torch.utils.data.DataLoader(data, 3),
}


@BOTH
@pytest.mark.parametrize("form", FORMS)
def test_each_form(form, params):
    model, data = pooled(), graphs()
    check(model, FORMS[form](data), data, params)


def test_the_graphs_are_left_alone():
    model, batch = pooled().float(), Batch.from_data_list(graphs())
    before, values = batch.to_dict(), batch.x.clone()
    fastlin.fit(model, batch, "regression", params="all").predict([batch])
    assert batch.to_dict().keys() == before.keys()
    assert all(batch[key] is value for key, value in before.items())
    assert torch.equal(batch.x, values)


def nodewise(function):
    torch.manual_seed(0)
    return Net(function, conv=gnn.GCNConv(3, 4), head=gnn.GCNConv(4, 2)).double()


def two_layers(m, x, edges):
    return m.head(m.conv(x, edges).tanh(), edges)


@BOTH
@pytest.mark.filterwarnings("ignore:Sparse .* beta:UserWarning")
@pytest.mark.parametrize(
    "edges",
    [
        lambda edges: edges,
        EdgeIndex,
        lambda edges: to_torch_csr_tensor(edges, size=34).double(),
    ],
    ids=["tensor", "EdgeIndex", "csr"],
)
def test_the_nodes_of_one_graph(edges, params):
    model, data = nodewise(lambda m, data: two_layers(m, data.x, data.edge_index)), graph(34, 34)
    data.edge_index = edges(data.edge_index)
    assert_works(model, data, [(data,)], data.y, params, batch=data)


@BOTH
def test_a_graph_as_tensors(params):
    model, data = nodewise(two_layers), graph(34, 34)
    inputs = data.x, data.edge_index
    assert_works(model, (inputs, data.y), [inputs], data.y, params)


def test_missing_labels_are_not_inputs():
    model, data = pooled(), graphs()
    posterior = fastlin.fit(model, data, "regression")
    expected = posterior.predict(data).mean
    data[0].y[0, 0] = torch.nan
    assert_close(posterior.predict(data).mean, expected, 1e-12)
    assert fastlin.fit(model, data, "regression").predict(data).mean.isfinite().all()
    data[0].y[0, 0] = torch.inf
    with pytest.raises(fastlin.FastlinError, match="labels of batch 0 hold NaN or infinite"):
        fastlin.fit(model, data, "regression")


@BOTH
def test_nodes_of_two_types(params):
    def forward(m, data):
        sources = data["author"].x, data["paper"].x
        return m.head(m.conv(sources, data["author", "paper"].edge_index).tanh())

    torch.manual_seed(0)
    model = Net(forward, conv=gnn.SAGEConv((3, 2), 4), head=nn.Linear(4, 2)).double()
    data = HeteroData(author={"x": floats(3)(5)}, paper={"x": floats(2)(6), "y": floats(2)(6)})
    data["author", "wrote", "paper"].edge_index = torch.randint(5, (2, 9))
    assert_works(model, data, [(data,)], data["paper"].y, params)
    assert_works(model, [data, data], [(data,)] * 2, data["paper"].y.repeat(2, 1), params)


def test_a_graph_s_own_masks_say_which_nodes_count():
    torch.manual_seed(0)
    model = Net(
        lambda m, d: m.head(m.conv(d.x, d.edge_index).tanh()),
        conv=gnn.GCNConv(3, 4),
        head=nn.Linear(4, 2),
    ).double()
    data, nodes = graph(60, 60), torch.arange(60)
    train, validation = nodes < 20, nodes >= 35
    split = data.clone().update({"train_mask": train, "val_mask": validation})
    expected = fastlin.fit(model, (data, data.y.where(train[:, None], torch.nan)), "regression")
    got = fastlin.fit(model, split, "regression")
    assert_close(got.predict(split).mean, expected.predict(data).mean, 1e-10)
    expected.calibrate((data, data.y.where(validation[:, None], torch.nan)))
    assert choices(got.calibrate(split))["labels"] == [50]
    assert_close(got.predict(split).variance, expected.predict(data).variance, 1e-10)


def test_each_graph_s_labels_may_be_a_vector():
    model, rows = pooled(), graphs()
    vectors = [one.clone().update({"y": one.y[0]}) for one in rows]
    got, expected = (
        fastlin.fit(model, data, "regression", prior_std=1, noise_std=0.3)
        for data in (vectors, rows)
    )
    assert_close(got.predict(rows).mean, expected.predict(rows).mean, 1e-10)
