"""Named outputs from other libraries' models, in checkpoints and in replayed steps."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import fastlin
from fastlin._solvers import checkpoint
from tests.api.test_named_outputs import assert_matches, fitted, job, unlabelled
from tests.helpers.graphs import like_a_gpu
from tests.helpers.named import labelled, molecules, noise_of, process
from tests.helpers.support import assert_close

NOISE = {"energy": 0.02, "forces": 0.3}


def test_a_graph_network_with_labels_on_its_graphs():
    geometric = pytest.importorskip("torch_geometric")

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.head = geometric.nn.GraphConv(3, 4), nn.Linear(4, 1)

        def forward(self, graph):
            positions = graph.pos.detach().requires_grad_()
            atoms = self.head(self.layer(positions, graph.edge_index).tanh())
            energy = geometric.nn.global_add_pool(atoms, graph.batch)
            (slopes,) = torch.autograd.grad(energy.sum(), positions, create_graph=True)
            return {"energy": energy, "forces": -slopes}

    def graph(atoms):
        chain = torch.arange(atoms).unfold(0, 2, 1).T
        values = torch.randn(2 * atoms + 1, 3).double()
        labels = {"energy": values[0, :1], "forces": values[1 : atoms + 1]}
        return geometric.data.Data(edge_index=chain, pos=values[atoms + 1 :], **labels)

    torch.manual_seed(0)
    model, graphs = Network().double(), [graph(2 + n % 3) for n in range(9)]
    train, test = (geometric.data.Batch.from_data_list(some) for some in (graphs[:6], graphs[6:]))
    data = [((train,), {"energy": train.energy, "forces": train.forces})]
    expected = process(model, data, [(test,)], 0.5, NOISE)
    for given in geometric.loader.DataLoader(graphs[:6], 4), graphs[:6], train:
        prediction = fitted(model, given, NOISE, labels=["forces", "energy"]).predict(graphs[6:])
        assert_matches(prediction, expected)
        assert prediction["energy"].mean.shape == (3, 1)


@pytest.mark.parametrize("params", ["all", "last_layer"])
def test_an_equivariant_force_field(params):
    o3 = pytest.importorskip("e3nn.o3")

    class Equivariant(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = o3.FullyConnectedTensorProduct("0e+1o", "0e+1o", "3x0e")
            self.head = o3.Linear("3x0e", "0e")

        def forward(self, positions, _, molecule):
            positions = positions.detach().requires_grad_()
            i, j = (molecule[:, None] == molecule).fill_diagonal_(False).nonzero().T
            edges = o3.spherical_harmonics([0, 1], positions[i] - positions[j], False)
            h = edges.new_zeros(len(positions), 4).index_add(0, i, edges)
            atoms = self.head((self.mix(h, h) / 10).tanh())[:, 0]
            energy = atoms.new_zeros(int(molecule.max()) + 1).index_add(0, molecule, atoms)
            (slopes,) = torch.autograd.grad(energy.sum(), positions, create_graph=True)
            return {"energy": energy, "forces": -slopes}

    torch.manual_seed(0)
    model, test = Equivariant().double(), [molecules(2)]
    data = labelled(model, [molecules(3), molecules(2)], NOISE)
    expected = process(model, data, test, 0.5, NOISE, "head" * (params == "last_layer"))
    assert_matches(fitted(model, data, NOISE, params).predict(unlabelled(test)), expected, 1e-6)


class Interrupting(DataLoader):
    """It stops the fit when `left` more batches have been read."""

    left = -1

    def __iter__(self):
        for batch in super().__iter__():
            self.left -= 1
            if not self.left:
                raise KeyboardInterrupt
            yield batch


@pytest.mark.parametrize("kind", ["heads", "field"])
def test_a_checkpoint_resumes(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "INTERVAL", 0)
    model, data, test, noise = job(kind, (2,) * 11)
    loader, path = Interrupting(data, None, shuffle=True), tmp_path / "checkpoint"
    settings = {"solver": fastlin.Sketch(), "checkpoint": path}
    loader.left = 11
    with pytest.raises(KeyboardInterrupt):
        fitted(model, loader, noise, **settings)
    assert path.exists()
    with pytest.raises(fastlin.FastlinError, match="different noise_std"):
        fitted(model, loader, noise | {min(noise): 1.0}, **settings)
    prediction = fitted(model, loader, noise, **settings).predict(unlabelled(test))
    assert_matches(prediction, process(model, data, test, 0.5, noise), 1e-6)


def test_replayed_steps_with_a_batch_that_lacks_a_name():
    model, data, test, noise = job("heads", (4,) * 40)
    del data[30][1]["price"]
    settings = {"solver": fastlin.SGD(epochs=2, lr=1e-4), "samples": 3}
    expected = fitted(model, data, noise, **settings).predict(unlabelled(test))
    with like_a_gpu() as recordings:
        posterior = fitted(model, data, noise, **settings)
        assert recordings.replays
    for name, own in posterior.predict(unlabelled(test)).items():
        assert_close(own.samples, expected[name].samples, 1e-8)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(9, 4), nn.Linear(4, 2)

    def forward(self, input_ids, attention_mask):
        tokens = self.head(self.table(input_ids))
        return {"tokens": tokens, "text": (tokens[..., 0] * attention_mask).sum(1)}


def test_texts_of_unlike_lengths_leave_out_their_padding():
    def texts(length):
        mask = (torch.arange(length) < torch.tensor([[length], [2]])).long()
        return torch.randint(9, (2, length)), mask

    torch.manual_seed(0)
    model, noise, test = Tagger().double(), {"text": 0.1, "tokens": 0.3}, [texts(3), texts(5)]
    data = labelled(model, [texts(4), texts(6)], noise)
    named = [({"input_ids": x[0], "attention_mask": x[1]}, y) for x, y in data + unlabelled(test)]
    prediction = fitted(model, named[:2], noise).predict(named[2:])
    for (_, mask), labels in data:
        labels["tokens"][mask == 0] = torch.nan
    mean, covariance = process(model, data, test, 0.5, noise)["text"]
    assert_close(prediction["text"].mean, mean, 1e-7)
    assert_close(prediction["text"].covariance, covariance, 1e-7)
    assert prediction["tokens"].mask.sum(1).tolist() == [3, 2, 5, 2]
    assert prediction["tokens"].mean.shape == (4, 5, 2) and prediction["text"].mask.all()
    assert noise_of(prediction["tokens"]) == pytest.approx(0.3)
