"""A whole fit and its prediction, against Algorithm 1 on dense Jacobians."""

import pytest
import torch

import fastlin
from tests.helpers.support import assert_close, dense_descent, dense_jacobian, offsets_of, prior

#: For tests whose short fits are about something else. A fallback's warning is still an error.
ANY_PROGRESS = pytest.mark.filterwarnings(
    "ignore:fastlin. the (fit barely|variance has):RuntimeWarning"
)


def offsets(model, data, task="classification", **settings):
    return offsets_of(fastlin.fit(model, data, task, **settings))


def assert_fits_as_dense(
    model, batches, params="all", names=None, task="classification", data=None, **settings
):
    """`batches` are the pairs (x, y) that `data` should come to. Returns the posterior."""
    tolerance = settings.pop("tolerance", 1e-9)
    sgd = settings.pop("solver", fastlin.SGD(epochs=2))
    settings = {"params": params, "samples": 3, "prior_std": 0.5, "solver": sgd, **settings}
    posterior = fastlin.fit(model, batches if data is None else data, task, **settings)
    start = prior(*offsets_of(posterior).shape, 0.5)
    used = fastlin.SGD(posterior.report.lr, sgd.momentum, sgd.epochs)
    expected, _ = dense_descent(model, batches, start, used, names, task == "regression")
    assert_close(offsets_of(posterior) - start, expected - start, tolerance)

    x = batches[-1][0]
    output, J = dense_jacobian(model, x, names)
    samples = posterior.predict([(x, None)]).samples
    assert_close(samples - output, (expected @ J.T).view(samples.shape), tolerance)
    return posterior


def labelled(inputs, sizes, *shape):
    return [(inputs(n), torch.randn(n, *shape, dtype=torch.float64)) for n in sizes]


def unlabelled(inputs, sizes):
    return [(inputs(n), None) for n in sizes]


class Loader:
    """Batches that cannot be assumed the same on each pass, with a count of those taken."""

    def __init__(self, batches):
        self.batches, self.taken = batches, 0

    def __iter__(self):
        for batch in self.batches:
            self.taken += 1
            yield batch


class Examples(torch.utils.data.Dataset):
    """Pairs, with `noise` added to the input afresh on each reading."""

    def __init__(self, x, y, noise=None):
        self.x, self.y, self.noise = x, y, noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + (self.noise() if self.noise else 0), self.y[index]
