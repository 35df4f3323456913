"""Force fields and graph networks, whose batches hold groups of unlike sizes along one axis."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

from fastlin._tape import Tape


def molecules(sizes, seed=0, shuffled=False, dtype=torch.float64):
    """Positions, species, each atom's molecule, and the pairs of atoms within each molecule."""
    generator = torch.Generator().manual_seed(seed)
    owner = torch.arange(len(sizes)).repeat_interleave(torch.as_tensor(sizes))
    if shuffled:
        owner = owner[torch.randperm(len(owner), generator=generator)]
    edges = (owner[:, None] == owner).fill_diagonal_(False).nonzero().T
    positions = torch.randn(len(owner), 3, generator=generator, dtype=torch.float64).to(dtype)
    return positions, torch.randint(3, owner.shape, generator=generator), owner, edges


def sizes_of(count, seed=0, most=5):
    return torch.randint(1, most + 1, (count,), generator=torch.Generator().manual_seed(seed))


class Field(nn.Module):
    """A small SchNet. `between(model, h, owner)` may change the features after each layer."""

    def __init__(self, output="both", width=6, layers=1, activation=F.silu, between=None, cutoff=9):
        super().__init__()
        self.output, self.activation, self.between = output, activation, between
        self.cutoff, self.kind = cutoff, nn.Embedding(3, width)
        self.radial = nn.ModuleList(nn.Linear(4, width) for _ in range(layers))
        self.mix = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
        self.shift, self.head = nn.Parameter(torch.randn(3)), nn.Linear(width, 1)

    def forward(self, positions, species, owner, edges):
        positions, (i, j) = positions.detach().requires_grad_(), edges
        distances = (positions[i] - positions[j]).norm(dim=1, keepdim=True)
        basis = (-((distances - torch.arange(4, device=i.device)) ** 2)).exp()
        window = (1 - distances / self.cutoff).clamp_min(0) ** 2
        h = self.kind(species)
        for radial, mix in zip(self.radial, self.mix, strict=True):
            messages = torch.zeros_like(h).index_add(0, i, h[j] * radial(basis) * window)
            h = h + self.activation(mix(messages))
            h = self.between(self, h, owner) if self.between else h
        atoms = self.head(self.activation(h))[:, 0] + self.shift[species]
        energy = atoms.new_zeros(int(owner.max()) + 1).index_add(0, owner, atoms)
        if self.output == "energy":
            return energy
        forces = -torch.autograd.grad(energy.sum(), positions, create_graph=True)[0]
        return forces if self.output == "forces" else torch.cat((energy, forces.flatten()))


def field(*args, **kwargs):
    torch.manual_seed(0)
    return Field(*args, **kwargs).double()


@contextmanager
def swept():
    """Counts the cotangents that are pulled back along tapes, and the entries of them all."""
    counts, pull = Counter(), Tape.pull

    def counting(tape, seeds, state=None, within=None, stops=None):
        width = 0
        for op, found in pull(tape, seeds, state, within):
            given = [g for g in found if g is not None]
            counts["entries"] += sum(g.numel() for g in given)
            counts["cotangents"] += 0 if width else (width := len(given[0]))
            yield op, found

    with mock.patch.object(Tape, "pull", counting):
        yield counts
