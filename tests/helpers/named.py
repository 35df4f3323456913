"""Models whose outputs have names, their data, and their dense Gaussian process."""

import copy

import torch
from torch import nn


class Heads(nn.Module):
    """Two heads in unlike `units` on one body, and an entry that is no output."""

    def __init__(self, units=1.0, hidden=8):
        super().__init__()
        self.body, self.units = nn.Linear(3, hidden), units
        self.head_price, self.head_size = nn.Linear(hidden, 1), nn.Linear(hidden, 2)

    def forward(self, x):
        h = self.body(x).tanh()
        return {"size": self.head_size(h), "h": h, "price": self.units * self.head_price(h)[:, 0]}


class Field(nn.Module):
    """Each molecule's energy, and the force on each atom."""

    def __init__(self, units=1.0, width=5):
        super().__init__()
        self.kind, self.radial = nn.Embedding(2, width), nn.Linear(3, width)
        self.head, self.units = nn.Linear(width, 1), units

    def forward(self, positions, kinds, molecule):
        positions = positions if positions.requires_grad else positions.detach().requires_grad_()
        i, j = (molecule[:, None] == molecule).fill_diagonal_(False).nonzero().T
        gaps = (positions[i] - positions[j]).norm(dim=1, keepdim=True) - torch.arange(3).to(i)
        h = self.kind(kinds)
        h = h.index_add(0, i, h[j] * self.radial((-(gaps**2)).exp()))
        energy = h.new_zeros(int(molecule.max()) + 1).index_add(
            0, molecule, self.head(h.tanh())[:, 0]
        )
        (slopes,) = torch.autograd.grad(energy.sum(), positions, create_graph=True)
        return {"energy": self.units * energy, "forces": -slopes}


def molecules(count, fewest=2, most=4):
    molecule = torch.arange(count).repeat_interleave(torch.randint(fewest, most + 1, (count,)))
    return torch.randn(len(molecule), 3).double(), torch.randint(2, molecule.shape), molecule


def rows(count):
    return (torch.randn(count, 3).double(),)


def labelled(model, inputs, noise):
    """Batches whose labels are the model's outputs, with the `noise` of each name."""
    outputs = [model(*x) for x in inputs]
    labels = [
        {name: (y[name] + std * torch.randn_like(y[name])).detach() for name, std in noise.items()}
        for y in outputs
    ]
    return list(zip(inputs, labels, strict=True))


def dense(model, inputs, name, prefix=""):
    """One name's flat outputs, and their Jacobian in the parameters that start with `prefix`."""
    model = copy.deepcopy(model).double()
    chosen = [p for key, p in model.named_parameters() if key.startswith(prefix)]
    outputs = torch.cat([model(*x)[name].flatten() for x in inputs])
    found = (
        torch.autograd.grad(one, chosen, retain_graph=True, materialize_grads=True)
        for one in outputs
    )
    return outputs.detach(), torch.stack([torch.cat([g.flatten() for g in row]) for row in found])


def process(model, batches, inputs, prior_std, noise, prefix=""):
    """The posterior mean and covariance of each name at `inputs`. NaN labels are left out."""
    scaled, targets = [], []
    for x, labels in batches:
        for name, y in labels.items():
            output, J = dense(model, [x], name, prefix)
            kept = y.flatten().isfinite()
            scaled.append(J[kept] / noise[name])
            targets.append((y.flatten() - output)[kept] / noise[name])
    J, r = torch.cat(scaled), torch.cat(targets)
    covariance = torch.linalg.inv(J.T @ J + torch.eye(J.shape[1]).double() / prior_std**2)
    found = {name: dense(model, inputs, name, prefix) for name in noise}
    return {n: (f + S @ covariance @ J.T @ r, S @ covariance @ S.T) for n, (f, S) in found.items()}


def noise_of(prediction):
    """The root mean square noise that a prediction adds to its variance."""
    return float((prediction.predictive_variance - prediction.variance).mean().sqrt())
