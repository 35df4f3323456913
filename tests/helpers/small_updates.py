"""Posteriors that have had enough small updates to be held as a factor, for devices and ranks."""

from unittest import mock

import torch
from torch import nn

import fastlin
from fastlin._solvers import accumulator
from tests.helpers.support import distribution_of

KINDS = "sketch", "sigmoid"


def job(kind, place=lambda thing: thing.double(), group=None):
    torch.manual_seed(0)
    model = place(nn.Sequential(nn.Linear(30, 2), *[nn.Sigmoid()] * (kind == "sigmoid")))
    x, y = torch.randn(120, 30), torch.randn(120, 2)
    settings = {"params": "last_layer", "noise_std": 0.5, "group": group}
    settings["prior_std"] = 0.03 if kind == "sketch" else 0.5
    solver = fastlin.Sketch(24) if kind == "sketch" else None
    posterior = fastlin.fit(model, (x[:80], y[:80]), "regression", solver=solver, **settings)
    with mock.patch.object(accumulator, "_QUICK", 8):
        for at in slice(80, 87), slice(87, 88):
            posterior.update((x[at], y[at]), batch_size=2)
    held = distribution_of(posterior)
    assert held.spectrum.summed if kind == "sketch" else held.later
    updated = posterior.predict(x[-3:])
    calibrated = posterior.calibrate((x[88:], y[88:])).predict(x[-3:])
    return {"mean": updated.mean, "variance": updated.variance, "calibrated": calibrated.variance}
