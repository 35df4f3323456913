"""Files of each format, which every later release must still read, and the job behind them."""

from pathlib import Path

import torch
from torch import nn

import fastlin

FOLDER = Path(__file__).parent
SETTINGS = {
    "params": "all",
    "samples": 3,
    "prior_std": 0.5,
    "seed": 7,
    "solver": fastlin.SGD(lr=0.02, epochs=3),
}


def _pattern(*shape):
    """Sixty-fourths, which are the same on any machine."""
    return ((torch.arange(torch.Size(shape).numel()) * 37 % 101 - 50) / 64).view(shape).double()


def model():
    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    nn.utils.vector_to_parameters(_pattern(26), net.parameters())
    return net


def batches():
    return list(zip(_pattern(10, 3).split(4), _pattern(10, 2).split(4), strict=True))


def new_inputs():
    return 2 * _pattern(2, 3)


def fit_shuffled(checkpoint):
    examples = torch.utils.data.TensorDataset(_pattern(10, 3), _pattern(10, 2))
    loader = torch.utils.data.DataLoader(examples, 4, shuffle=True)
    settings = {**SETTINGS, "solver": fastlin.Projection(3), "noise_std": 0.25}
    return fastlin.fit(model(), loader, "regression", checkpoint=checkpoint, **settings)


def fit_by_default(checkpoint, loader):
    """Format 1 has checkpoints of this by `Projection`, and from a `loader` by `SGD`."""
    data = torch.utils.data.DataLoader(batches(), None) if loader else batches()
    return fastlin.fit(model(), data, "regression", params="all", samples=3, checkpoint=checkpoint)


def wide_model():
    """Large enough for a sketch to fold its middle layer."""
    net = nn.Sequential(nn.Linear(3, 1500), nn.Tanh(), nn.Linear(1500, 1500), nn.Linear(1500, 2))
    nn.utils.vector_to_parameters(_pattern(2_260_502) / 8, net.double().parameters())
    return net


def fit_sketch(checkpoint=None):
    settings = {"params": "all", "samples": 3, "solver": fastlin.Sketch(32), "seed": 7}
    settings |= {"prior_std": 0.05, "noise_std": 0.5}
    return fastlin.fit(wide_model(), batches(), "regression", checkpoint=checkpoint, **settings)
