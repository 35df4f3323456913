"""A recipe for each form of posterior, and a recorder of its file and its predictions.

`python -m tests.saved.forms tests/saved/format-N` records them with the fastlin that it imports.
Do that once for each new format. A folder that has been recorded never changes.
"""

import sys
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn

import fastlin
from fastlin import SGD, Exact, Projection, Sketch

SCALES = {"prior_std": 0.5, "noise_std": 0.25}
DESCENT = SGD(lr=0.02, epochs=3)
#: Which examples each call gets. Those for `calibrate` begin with two repeats, which it leaves out.
TRAINING, HELD_OUT, ONE_MORE, MANY_MORE, NEW = (
    slice(*ends) for ends in [(0, 40), (38, 98), (98, 99), (99, 119), (119, 121)]
)


def _pattern(start, *shape):
    """Multiples of 1/512 between -1 and 1, which are the same on any machine."""
    places = torch.arange(start, start + torch.Size(shape).numel())
    return ((places**3 % 1019 * 37 % 1019 - 509) / 512).view(shape).double()


@dataclass
class Recipe:
    task: str
    params: str
    solver: object
    #: More arguments for `fit`; and those that are functions, which `load` needs too.
    settings: dict = field(default_factory=dict)
    functions: dict = field(default_factory=dict)
    hidden: int = 4
    outputs: int = 2
    #: The names of the `STEPS` that come between the fit and the saving.
    then: tuple = ()
    #: Whether to treat the last layer as too wide for its samples to be held.
    wide: bool = False

    def model(self):
        first, last = nn.Linear(3, self.hidden), nn.Linear(self.hidden, self.outputs)
        net = nn.Sequential(first, nn.Tanh(), last).double()
        size = sum(p.numel() for p in net.parameters())
        nn.utils.vector_to_parameters(_pattern(100, size), net.parameters())
        return net

    def data(self, examples):
        x = 2 * _pattern(400, NEW.stop, 3)
        output = self.functions.get("output", torch.clone)(self.model()(x).detach())
        y = ((output + _pattern(800, *output.shape) / 2) * 64).round() / 64
        labels = {"regression": y, "classification": y.argmax(1), "multilabel": (y > 0).double()}
        return x[examples], labels[self.task][examples]

    def fit(self):
        settings = {"params": self.params, "solver": self.solver, "samples": 3, "seed": 7}
        settings |= {"batch_size": 16, "progress": False} | self.settings | self.functions
        with mock.patch("fastlin._forms.spectral.MOST_HELD", 0) if self.wide else nullcontext():
            posterior = fastlin.fit(self.model(), self.data(TRAINING), self.task, **settings)
        return self.after(posterior, self.then)

    def load(self, path):
        return fastlin.load(path, self.model(), **self.functions)

    def after(self, posterior, steps):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fastlin:")
            for method, examples in map(STEPS.get, steps):
                getattr(posterior, method)(self.data(examples))
        return posterior

    def histories(self):
        """The sequences of `STEPS` that are recorded from the loaded file."""
        if isinstance(self.solver, SGD | Projection):
            return [(), ("calibrate",)]
        return [(), ("calibrate",), ("add one",), ("add one", "add many", "calibrate")]

    def readings(self, posterior):
        """All that a user can read from `posterior` at two new inputs."""
        prediction = posterior.predict(self.data(NEW)[0])
        names = ["mean", "variance", "samples"]
        if self.task != "regression":
            names += ["probs", "mutual_information", "softmax_variance"]
        found = {name: getattr(prediction, name) for name in names}
        if self.task == "regression":
            found["interval"] = torch.stack(prediction.interval())
        covariance = prediction.covariance
        found["covariance"] = covariance if len(covariance) <= 8 else covariance[:, [0, -1]]
        scales = [posterior.prior_std, posterior.noise_std]
        return found | {"prior_std and noise_std": torch.tensor(scales, dtype=torch.float64)}


STEPS = {
    "calibrate": ("calibrate", HELD_OUT),
    "add one": ("update", ONE_MORE),
    "add many": ("update", MANY_MORE),
}
REGRESSION, CLASSIFIER = "regression", "classification"
ALL, LAST = "all", "last_layer"
CALIBRATED, PENDING = ("calibrate",), ("add one",)
OWN_NOISE = {"noise_std": torch.tensor([0.125, 0.5])}
VARIANCE_HEAD = {"output": lambda both: both[:, :1], "noise_std": lambda both: both[:, 1:].exp()}

RECIPES = {
    "default-regression": Recipe(REGRESSION, None, None),
    "default-classifier": Recipe(CLASSIFIER, None, None, outputs=3),
    "default-multilabel": Recipe("multilabel", None, None, outputs=3),
    "exact-regression": Recipe(REGRESSION, ALL, Exact(), SCALES),
    "exact-classifier": Recipe(CLASSIFIER, ALL, Exact(), hidden=3, outputs=3),
    "exact-head-regression": Recipe(REGRESSION, LAST, Exact(), SCALES),
    "exact-head-classifier": Recipe(CLASSIFIER, LAST, Exact(), outputs=3),
    "exact-truncated": Recipe(REGRESSION, ALL, Exact(rank=6), SCALES),
    "exact-noiseless": Recipe(REGRESSION, ALL, Exact(rank=6), SCALES | {"noise_std": 0}),
    "exact-calibrated-regression": Recipe(REGRESSION, ALL, Exact(), SCALES, then=CALIBRATED),
    "exact-calibrated-classifier": Recipe(CLASSIFIER, LAST, Exact(), outputs=3, then=CALIBRATED),
    "exact-pending": Recipe(REGRESSION, ALL, Exact(), SCALES, hidden=7, outputs=1, then=PENDING),
    "exact-head-pending": Recipe(CLASSIFIER, LAST, Exact(), hidden=31, then=PENDING),
    "exact-own-noise": Recipe(REGRESSION, ALL, Exact(), OWN_NOISE),
    "exact-head-own-noise": Recipe(REGRESSION, LAST, Exact(), OWN_NOISE),
    "exact-variance-head": Recipe(REGRESSION, ALL, Exact(), functions=VARIANCE_HEAD),
    "wide-head": Recipe(CLASSIFIER, LAST, Exact(), outputs=5, wide=True),
    "wide-head-calibrated": Recipe(
        CLASSIFIER, LAST, Exact(), outputs=5, then=CALIBRATED, wide=True
    ),
    "sketch-regression": Recipe(REGRESSION, ALL, Sketch(16), SCALES),
    "sketch-classifier": Recipe(CLASSIFIER, ALL, Sketch(16), outputs=3),
    "sketch-calibrated": Recipe(REGRESSION, ALL, Sketch(16), SCALES, then=CALIBRATED),
    "sketch-head-regression": Recipe(REGRESSION, LAST, Sketch(16), SCALES, hidden=24),
    "sketch-head-classifier": Recipe(CLASSIFIER, LAST, Sketch(16), hidden=24, outputs=3),
    "sketch-pending": Recipe(
        REGRESSION, ALL, Sketch(32), SCALES, hidden=8, outputs=1, then=PENDING
    ),
    "sketch-random-rows": Recipe(REGRESSION, ALL, Sketch(16), SCALES, outputs=18),
    "sketch-many-classes": Recipe(CLASSIFIER, ALL, Sketch(16), outputs=33),
    "sgd-regression": Recipe(REGRESSION, ALL, DESCENT, {"prior_std": 0.5}),
    "sgd-classifier": Recipe(CLASSIFIER, ALL, DESCENT, {"prior_std": 0.5}, outputs=3),
    "sgd-calibrated-regression": Recipe(REGRESSION, LAST, DESCENT, SCALES, then=CALIBRATED),
    "sgd-calibrated-classifier": Recipe(CLASSIFIER, LAST, DESCENT, outputs=3, then=CALIBRATED),
    "projection-with-noise": Recipe(REGRESSION, ALL, Projection(3), SCALES),
}


def key(history, reading):
    return ", ".join([*history, reading])


def record(folder):
    folder.mkdir()
    for name, recipe in RECIPES.items():
        path, recorded = folder / f"{name}.safetensors", {}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fastlin:")
            recipe.fit().save(path)
        for history in recipe.histories():
            readings = recipe.readings(recipe.after(recipe.load(path), history))
            recorded |= {key(history, what): value.numpy() for what, value in readings.items()}
        np.savez_compressed(path.with_suffix(".npz"), **recorded)


if __name__ == "__main__":
    record(Path(sys.argv[1]))
