"""DataFrames, series, lists of numbers and masked arrays."""

import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import fastlin
from fastlin._data import Batches, as_batch
from tests.helpers.end_to_end import BOTH, TINY_DATA, assert_works
from tests.helpers.support import assert_close, choices
from tests.helpers.zoo import Net

pytestmark = TINY_DATA


def network(inputs=3):
    torch.manual_seed(0)
    parts = {"body": nn.Linear(inputs, 4), "head": nn.Linear(4, 1)}
    return Net(lambda m, x: m.head(m.body(x).tanh()), **parts).double()


def table(rows=40):
    """Columns of three kinds, under a shuffled index; and the labels."""
    rng = np.random.default_rng(0)
    columns = {"a": rng.normal(size=rows), "b": rng.integers(4, size=rows)}
    frame = pd.DataFrame(columns | {"c": rng.random(rows) < 0.5}, 100 + rng.permutation(rows))
    return frame, pd.Series(rng.normal(size=rows), frame.index, name="y")


def tensor(values):
    return torch.tensor(values.to_numpy(float))


class Items(Dataset):
    def __init__(self, item, length=40):
        self.item, self.length = item, length

    def __len__(self):
        return self.length

    def __getitem__(self, at):
        return self.item(at)


class Foreign:
    """What polars' frames have in common with pandas'."""

    def __init__(self, frame):
        self.frame, self.shape, self.columns = frame, frame.shape, list(frame.columns)

    def __array__(self, dtype=None, copy=None):
        return self.frame.to_numpy()


def refused(words):
    return pytest.raises(fastlin.FastlinError, match=words)


@BOTH
def test_a_frame_and_a_series(params):
    x, y = table()
    assert_works(network(), (x, y), [(tensor(x),)], tensor(y), params, batch=x)


FORMS = {
    "a frame of labels": lambda x, y: (x, y.to_frame()),
    "a list pair": lambda x, y: [x, y],
    "nullable": lambda x, y: (x.convert_dtypes(), y.convert_dtypes()),
    "objects": lambda x, y: (x.astype(object), y.astype(object)),
    "the values of mixed columns": lambda x, y: (x.to_numpy(), y.to_numpy()),
    "another library's": lambda x, y: (Foreign(x), y),
    "labels in another order": lambda x, y: (x, y.sort_index()),
    "labels with another index": lambda x, y: (x, y.reset_index(drop=True)),
    "batches": lambda x, y: [(x[at : at + 7], y[at : at + 7]) for at in range(0, 50, 7)],
    "a series of vectors": lambda x, y: (pd.Series(list(x.to_numpy(float)), x.index), y),
    "lists": lambda x, y: (x.to_numpy(float).tolist(), y.tolist()),
    "long doubles": lambda x, y: (x.to_numpy(np.longdouble), y),
    "a Dataset of rows": lambda x, y: Items(lambda at: (x.iloc[at], y.iloc[at])),
    "a Dataset of lists": lambda x, y: Items(
        lambda at: (tensor(x)[at].tolist(), [float(y.iloc[at])])
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_the_same_data(form):
    model, (x, y) = network(), table()
    expected = fastlin.fit(model, (tensor(x), tensor(y)), "regression").predict(tensor(x))
    posterior = fastlin.fit(model, data := FORMS[form](x, y), "regression")
    for inputs in (data, x, tensor(x).tolist()):
        assert_close(posterior.predict(inputs).mean, expected.mean, 1e-10)


@BOTH
@pytest.mark.parametrize("columns", [["b"], ["c"], ["b", "c"], "a", "b"])
def test_a_linear_layer_takes_integers_and_series(columns, params):
    x, y = table()
    values = tensor(x[columns]).view(len(x), -1)
    model = network(values.shape[1])
    assert_works(model, (x[columns], y), [(values,)], tensor(y), params, batch=x[columns])


@BOTH
def test_ids_stay_integers_beside_counts_that_do_not(params):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.body, self.head = nn.Embedding(4, 3), nn.Linear(2, 3), nn.Linear(3, 1)

        def forward(self, ids, counts):
            return self.head((self.table(ids) + self.body(counts)).tanh())

    torch.manual_seed(0)
    x, y = table()
    data = {"ids": x.b.astype("Int8"), "counts": x[["b", "c"]].sort_index(), "labels": y}
    calls = [(tensor(x.b).long(), tensor(x[["b", "c"]]))]
    assert_works(Mixed().double(), data, calls, tensor(y), params, batch=data)


def test_small_batches_of_integers_still_share_a_pass():
    x, y = table(200)
    posterior = fastlin.fit(network(1), (x[["b"]], y), "regression", batch_size=4)
    assert True in choices(posterior)["shared_passes"]


def test_a_tensor_of_integers_is_not_cast():
    x, y = table()
    posterior = fastlin.fit(network(1), (x[["b"]], y), "regression")
    with refused("The model failed"):
        posterior.predict(tensor(x[["b"]]).long())


@pytest.mark.parametrize(
    "change, words",
    [
        (lambda x, y: (x.assign(b="red"), y), "column 'b' of dtype"),
        (lambda x, y: (Foreign(x.assign(b="red")), y), "column 'b' of str"),
        (lambda x, y: (x.astype({"b": "category"}), y), "column 'b' of dtype category"),
        (lambda x, y: (x.assign(b=pd.Timestamp(0)), y), "column 'b' of dtype datetime"),
        (lambda x, y: (x, y.astype(str)), "labels of batch 0 have a column 'y'"),
        (lambda x, y: (x.assign(a=x.a.where(x.c)), y), "missing values in the column 'a'"),
        (lambda x, y: (x.convert_dtypes().where(x.b > 0), y), "missing values in the column 'a'"),
        (lambda x, y: (x.reset_index(drop=True), y.set_axis(y.index - 100)), "different orders"),
        (lambda x, y: (np.ma.masked_less(x.to_numpy(float), 0), y), "only labels can be masked"),
        (lambda x, y: ([[1.0, 2.0], [3.0]], [1.0, 2.0]), "cannot be made into a tensor"),
        (lambda x, y: (x, y * 1j), "are complex"),
        (lambda x, y: Items(lambda at: (torch.ones(1 + at), 0.0)), "cannot be stacked"),
        (lambda x, y: DataLoader(Items(lambda at: (object(), 0.0)), 2), "cannot be stacked"),
        (lambda x, y: Dataset(), "no __len__"),
        (lambda x, y: (tensor(x).to("meta"), y), "meta device"),
        (lambda x, y: (x[:0], y[:0]), "empty"),
    ],
)
def test_what_is_refused(change, words):
    with refused(words):
        fastlin.fit(network(), change(*table()), "regression")


MASKED = {
    "a Dataset": lambda x, y: Items(lambda at: (x[at], y[at]), 6),
    "a loader": lambda x, y: DataLoader(Items(lambda at: (x[at], y[at]), 6), 2),
    "workers": lambda x, y: DataLoader(Items(lambda at: (x[at], y[at]), 6), 2, num_workers=1),
    "mappings": lambda x, y: Items(lambda at: {"x": x[at], "labels": y[at]}, 6),
    "a list": lambda x, y: (x, list(y)),
}


@pytest.mark.parametrize("shape", [(6,), (6, 2)])
@pytest.mark.parametrize("form", MASKED)
def test_masks_are_kept(form, shape):
    values = np.arange(1, 1 + np.prod(shape)).reshape(shape)
    y = np.ma.array(values, mask=np.isin(values, [1, 3, 4]))
    data = MASKED[form](np.ma.array(np.ones((6, 3))), y)
    batches = list(Batches(data, 2))
    masks = [torch.zeros_like(b.labels).bool() if b.masked is None else b.masked for b in batches]
    assert torch.cat(masks).tolist() == y.mask.tolist()
    assert torch.cat([batch.labels for batch in batches]).tolist() == y.filled(0).tolist()
    assert {batch.labels.dtype for batch in batches} == {torch.int64}
    assert getattr(data, "collate_fn", None) in (None, torch.utils.data.default_collate)


def test_a_mask_is_part_of_the_data():
    x, y = torch.ones(3, 2), np.array([0.0, 1.0, 2.0])
    plain, masked = (x, y), (x, np.ma.masked_equal(y, 0))
    assert as_batch(plain, 0).digest() != as_batch(masked, 0).digest()
    assert Batches(plain, None).identity() != Batches(masked, None).identity()


@BOTH
def test_dataclasses(params):
    @dataclass(frozen=True)
    class Example:
        x: torch.Tensor
        labels: torch.Tensor
        name: str = "one"

    x, y = map(tensor, table())
    model, whole = Net(lambda m, given: m.inner(given.x), inner=network()), Example(x, y)
    for data in (whole, Items(lambda at: Example(x[at], y[at]))):
        assert_works(model, data, [(whole,)], y, params, "inner.head")
    posterior = fastlin.fit(model.float(), whole, "regression")
    assert (posterior.predict(whole).mean.dtype, whole.x.dtype) == (torch.float32, torch.float64)


def test_plain_data_imports_no_other_library():
    program = (
        "import sys, torch, fastlin\n"
        "assert 'scipy.special' not in sys.modules  # SciPy's parts load on their first use\n"
        "x = torch.ones(4, 2).numpy()\n"
        "fastlin.fit(torch.nn.Linear(2, 2), list(zip([x], [x])), 'regression').predict(x)\n"
        "assert not {'pandas', 'torch_geometric'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_columns_in_another_order_are_refused(tmp_path):
    torch.manual_seed(0)
    x = pd.DataFrame(torch.randn(30, 3).numpy(), columns=["a", "b", "c"])
    y, model = pd.DataFrame(torch.randn(30, 2).numpy(), columns=["u", "v"]), nn.Linear(3, 2)
    fastlin.fit(model, (x[:15], y[:15]), "regression").save(tmp_path / "p")
    posterior = fastlin.load(tmp_path / "p", model)
    with pytest.raises(fastlin.FastlinError, match=r"another order.*\['a', 'b', 'c'\]"):
        posterior.predict(x[["c", "a", "b"]])
    with pytest.raises(fastlin.FastlinError, match=r"another order.*\['u', 'v'\]"):
        posterior.calibrate((x[15:], y[15:][["v", "u"]]))
    assert posterior.predict(x).mean.equal(posterior.predict(x.to_numpy()).mean)
    for other in x.iloc[0, ::-1], x.iloc[:, ::-1].rename(columns={"a": "A ", "b": "d"}):
        with pytest.raises(fastlin.FastlinError, match="another order"):
            posterior.predict(other)
    with pytest.warns(RuntimeWarning, match="lacks the column 'c'"):
        posterior.predict(x.rename(columns={"c": "target"}))
    for renamed in x.rename(columns=str.upper), pd.DataFrame(x.to_numpy()):
        assert posterior.predict(renamed).mean.equal(posterior.predict(x).mean)


def test_a_guard_knows_the_columns_of_its_held_out_frame(tmp_path):
    x, model = pd.DataFrame(torch.randn(60, 3).numpy(), columns=["a", "b", "c"]), nn.Linear(3, 2)
    fastlin.guard(model, x[:30].to_numpy(), x[30:]).save(tmp_path / "g")
    with pytest.raises(fastlin.FastlinError, match="another order"):
        fastlin.load(tmp_path / "g", model).check(x[["c", "a", "b"]])


@pytest.mark.parametrize(
    ("labels", "remedy"),
    [([0.5, 1], 'task="regression"'), ([-1, 1], "classes from 0"), ([1, 2], "classes from 0")],
)
def test_labels_that_are_no_classes_get_their_remedy(labels, remedy):
    x = torch.randn(60, 3)
    with pytest.raises(fastlin.FastlinError, match=remedy):
        fastlin.guard(nn.Linear(3, 1), x[:30], (x[30:], pd.Series(labels * 15)))


@pytest.mark.parametrize("dtype", [float, "Float64", object])
def test_a_series_missing_labels_are_left_out(dtype):
    model, (x, y) = network(), table()
    lacking = y.astype("Float64").where(x.c).astype(dtype)
    got, expected = (
        fastlin.fit(model, data, "regression", prior_std=1.0, noise_std=0.5).predict(x).mean
        for data in ((x, lacking), (x[x.c], y[x.c]))
    )
    assert_close(got, expected, 1e-8)
