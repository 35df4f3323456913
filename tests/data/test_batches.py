"""Data in each of its forms comes to the same batches."""

import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import fastlin
from tests.helpers.oracle import ANY_PROGRESS, Examples, Loader, assert_fits_as_dense, labelled
from tests.helpers.support import assert_close, dense_descent, offsets_of, prior
from tests.helpers.zoo import Net, build, floats, head_names

pytestmark = ANY_PROGRESS


class Stream(IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return zip(self.x, self.y, strict=True)


class Refilling:
    """Yields the same two tensors again and again, with new contents."""

    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        x, y = torch.empty_like(self.x[:4]), torch.empty_like(self.y[:4])
        for a, b in split(self.x, self.y):
            yield x[: len(a)].copy_(a), y[: len(b)].copy_(b)


def split(x, y):
    return list(zip(x.split(4), y.split(4), strict=True))


def read_only(tensor):
    array = tensor.numpy().copy()
    array.flags.writeable = False
    return array


UNBATCHED = {
    "tuple": lambda x, y: (x, y),
    "list pair": lambda x, y: [x, y[:, 0]],
    "flat targets": lambda x, y: (x, y[:, 0]),
    "targets in a list": lambda x, y: (x, y[:, 0].tolist()),
    "arrays": lambda x, y: (x.numpy(), y.numpy()),
    "read-only arrays": lambda x, y: (read_only(x), read_only(y)),
    "reversed, big-endian": lambda x, y: (x.flip(0).numpy()[::-1], y.numpy().astype(">f8")),
    "requiring grad": lambda x, y: (x.clone().requires_grad_(), y.clone().requires_grad_()),
    "TensorDataset": TensorDataset,
    "Dataset": Examples,
    "IterableDataset": Stream,
}
BATCHED = {
    "list": split,
    "list of arrays": lambda x, y: [(a.numpy(), b.numpy()) for a, b in split(x, y)],
    "DataLoader": lambda x, y: DataLoader(Examples(x, y), 4),
    "DataLoader of a stream": lambda x, y: DataLoader(Stream(x, y), 4),
    "iterable": lambda x, y: Loader(split(x, y)),
    "refilled tensors": Refilling,
}


def regression():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)).double()
    return model, floats(4)(13), floats(1)(13)


@pytest.mark.parametrize("params", ["all", "last_layer"])
@pytest.mark.parametrize("form", UNBATCHED | BATCHED)
def test_each_form(form, params):
    model, x, y = regression()
    data, size = (UNBATCHED | BATCHED)[form](x, y), 4 if form in UNBATCHED else None
    names = head_names(model) if params == "last_layer" else None
    posterior = assert_fits_as_dense(
        model, split(x, y), params, names, "regression", data, batch_size=size
    )
    assert_close(posterior.predict(data).samples, posterior.predict(x).samples, 1e-12)


def test_float64_data_with_a_float32_model():
    model, x, y = regression()
    data = x.numpy(), y[:, 0].numpy()
    posterior = assert_fits_as_dense(
        model.float(), split(x, y), task="regression", data=data, batch_size=4, tolerance=1e-4
    )
    assert posterior.predict(data[0]).mean.dtype == torch.float32


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_inputs_and_targets(dtype):
    model, inputs = build("encoder")
    x, y = inputs(6), torch.randint(5, (6, 2))
    data = x.numpy().astype(dtype), y.numpy().astype(dtype)
    assert_fits_as_dense(model, split(x, y), task="regression", data=data, batch_size=4)


def test_several_inputs_by_position_and_by_name():
    class Two(nn.Bilinear):
        def forward(self, left, right, scale=1.0):
            return scale * super().forward(left, right)

    torch.manual_seed(0)
    model, (left, right, y) = Two(4, 3, 2).double(), (floats(n)(6) for n in (4, 3, 2))
    pairs = [((left[at], right[at]), y[at]) for at in (slice(4), slice(4, 6))]
    named = {"right": right, "left": left, "scale": torch.tensor(1.0), "labels": y}
    for data in (((left, right), y), named):
        assert_fits_as_dense(model, pairs, task="regression", data=data, batch_size=4)


@pytest.mark.parametrize("params", ["all", "last_layer"])
def test_a_shuffled_and_augmented_loader(params):
    """The full network sees fresh batches in each epoch, and the last layer keeps the first's."""
    model, x, y = regression()
    loader = DataLoader(Examples(x, y, lambda: torch.randn(4).double()), 4, shuffle=True)
    torch.manual_seed(1)
    first, second = list(loader), list(loader)
    torch.manual_seed(1)
    posterior = fastlin.fit(
        model, loader, "regression", params=params, solver=fastlin.SGD(epochs=2)
    )
    names = head_names(model) if params == "last_layer" else None
    start, sgd = prior(*offsets_of(posterior).shape), fastlin.SGD(posterior.report.lr, epochs=1)
    seen = first + (first if names else second)
    assert_close(
        offsets_of(posterior), dense_descent(model, seen, start, sgd, names, True)[0], 1e-9
    )


def test_an_iterator_serves_one_epoch():
    model, x, y = regression()
    batches, solver = split(x, y), fastlin.SGD(epochs=1)
    assert_fits_as_dense(model, batches, task="regression", data=iter(batches), solver=solver)


def test_batches_of_different_lengths():
    torch.manual_seed(0)
    model = Net(
        lambda m, x: m.head(m.a(x).tanh()), a=nn.Linear(4, 3), head=nn.Linear(3, 2)
    ).double()
    batches = [labelled(floats(length, 4), [3], length, 2)[0] for length in (2, 5, 3)]
    assert_fits_as_dense(model, batches, task="regression")
    assert_fits_as_dense(model, batches, "last_layer", head_names(model), "regression")


def test_the_data_and_the_global_generators_are_left_alone():
    model, inputs = build("in_place")
    x = inputs(7)
    before, state = x.clone(), torch.get_rng_state()
    for data in (x, Examples(x, torch.zeros(7))):
        fastlin.fit(model, data, "classification", params="all", batch_size=4).predict(data)
    assert torch.equal(x, before)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_mapped_file_is_not_copied(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((500, 4000), np.float32))
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    model = Net(lambda m, x: m.head(x[:, :4]), head=nn.Linear(4, 2))
    fastlin.fit(model, x[:4], "classification")  # whatever is imported on first use
    tracemalloc.start()
    try:
        fastlin.fit(model, x, "classification")
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 4
    finally:
        tracemalloc.stop()


def test_batch_statistics_keep_their_batches():
    model, inputs = build("batch_statistics")
    x = inputs(40)
    with pytest.warns(RuntimeWarning, match="default batch size"):
        posterior = fastlin.fit(model, x, "classification")
    assert_close(posterior.predict(x).output, model(x).detach(), 1e-12)
    halves = torch.cat([model(half) for half in x.split(20)]).detach()
    assert_close(posterior.predict(x, batch_size=20).output, halves, 1e-12)
    assert_close(posterior.predict(list(x.split(20))).output, halves, 1e-12)


def test_prediction_splits_tensors_only_if_that_changes_nothing(monkeypatch):
    monkeypatch.setattr("fastlin._predict.batch_size._BATCH_BYTES", 1)
    for name, sizes in (("per_position", [4, 4, 2]), ("centred_on_the_batch", [10])):
        (model, inputs), seen = build(name), []
        posterior = fastlin.fit(model, inputs(8), "classification", batch_size=4)
        posterior.predict(inputs(10))
        model.register_forward_pre_hook(lambda _, args, seen=seen: seen.append(len(args[0])))
        posterior.predict(inputs(10))
        assert seen[3:] == sizes  # after the trial
