"""Files that format 1 wrote, which every later release must still read, and the job behind them."""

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
