"""Data and files that belong to `fastlin.fit` or to the drop-in, handed to the other."""

from collections import UserDict

import pytest
import torch
from torch.utils.data import TensorDataset

import fastlin
from fastlin import FastlinError
from tests.compat.reference import examples, mlp, posterior, short_runs, trained

pytestmark = short_runs
X, Y = examples().tensors


@pytest.mark.parametrize(
    ("data", "remedy"),
    [
        ({"x": X}, "StackDataset"),
        (UserDict(x=X), "StackDataset"),
        ((UserDict(x=X), Y), "StackDataset"),
        (({"x": X}, Y.tolist()), "StackDataset"),
        ((X, Y), "TensorDataset"),
        ((X, X), "TensorDataset"),
        ([X, Y], "TensorDataset"),
        ((X.numpy(), Y.numpy()), "TensorDataset"),
    ],
)
def test_columns_are_refused_with_the_data_set_to_make(data, remedy):
    made = trained(mlp(), examples())
    for call in made.train, made.test, made.UncertaintyPrediction:
        with pytest.raises(FastlinError, match=remedy):
            call(data, 5)


def test_two_examples_are_still_a_data_set():
    pairs = (X[0], Y[0]), (X[1], Y[1])
    made = trained(mlp(), TensorDataset(X[:2], Y[:2]))
    for data in pairs, list(pairs), dict(enumerate(pairs)):
        assert torch.allclose(trained(mlp(), data).theta, made.theta)
    expected = made.eval(X[:2])
    assert torch.allclose(made.test([X[0], X[1]]), expected)
    assert torch.allclose(made.test((X[0], X[1]), collate_fn=torch.stack), expected)


def test_each_reader_names_the_other(tmp_path):
    network, weights = mlp(), tmp_path / "weights.pt"
    trained(network, examples(), epochs=1, save_weights=weights)
    with pytest.raises(FastlinError, match="pre_load"):
        fastlin.load(weights, network)
    fitted = fastlin.fit(network, (X,), "classification")
    for name in "posterior.safetensors", "posterior.pt":
        fitted.save(tmp_path / name)
        with pytest.raises(FastlinError, match=r"fastlin\.load"):
            posterior(network).pre_load(tmp_path / name)
