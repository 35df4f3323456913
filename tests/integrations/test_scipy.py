"""SciPy operators over a data set, against dense Jacobians."""

import pickle

import numpy as np
import pytest
import torch
from scipy import sparse
from scipy.sparse import linalg
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fastlin import FastlinError
from fastlin._tape import Unsupported
from fastlin.integrations.scipy import gauss_newton, jacobian, kernel
from tests.helpers.oracle import Examples, Loader
from tests.helpers.support import assert_close, dense_jacobian, forced
from tests.helpers.zoo import Net, build


def close(got, expected, tolerance=1e-10):
    assert_close(torch.from_numpy(np.ascontiguousarray(got)), expected, tolerance)


def written_out(operator):
    return operator @ np.eye(operator.shape[1])


def problem(name="mlp", examples=11):
    model, inputs = build(name)
    x = inputs(examples)
    output, J = dense_jacobian(model, x)
    p = output.softmax(-1).flatten(0, -2)
    W = torch.block_diag(*(p.diag_embed() - p[:, :, None] * p[:, None]))
    return model, x, torch.randint(output.shape[-1], (examples,)), J, J.T @ W @ J


@pytest.mark.parametrize(
    ("schedule", "cache"),
    [("rows", True), ("rows", False), ("factored", False), ("streamed", True)],
)
def test_the_three_matrices(schedule, cache):
    model, x, y, J, G = problem()
    loader = DataLoader(TensorDataset(x, y), 6)
    with forced(schedule):
        A = jacobian(model, loader, cache=cache)
        for operator, expected in (
            (A, J),
            (A.T, J.T),
            (kernel(model, loader, cache=cache), J @ J.T),
            (gauss_newton(model, loader, cache=cache), J.T @ J),
            (gauss_newton(model, loader, nn.CrossEntropyLoss(), cache=cache), G / len(x)),
        ):
            for columns in (3, 1):
                V = torch.randn(expected.shape[1], columns, dtype=torch.float64)
                close(operator @ V.numpy(), expected @ V)


def test_more_columns_than_one_group():
    model, x, y, J, G = problem(examples=50)
    close(written_out(kernel(model, x)), J @ J.T)
    V = torch.randn(len(G), 130, dtype=torch.float64)
    close(gauss_newton(model, (x, y), nn.CrossEntropyLoss(reduction="sum")) @ V.numpy(), G @ V)


@pytest.mark.parametrize(("settings", "batches"), [({}, 1), ({"batch_size": 20}, 4)])
def test_tensors_come_in_large_batches_unless_their_size_is_given(settings, batches):
    model, x, y, _, G = problem(examples=70)
    operator = gauss_newton(model, (x, y), nn.CrossEntropyLoss(), **settings)
    close(written_out(operator), G / len(x))
    assert len(operator._source._kept) == batches


def of_one_batch(model, loss, batches):
    """The matrix of the `loss` of all the `batches`' positions together."""
    outputs, rows = zip(*(dense_jacobian(model, x) for x, _ in batches), strict=True)
    output = torch.cat([part.flatten(0, -2) for part in outputs])
    y = torch.cat([y.flatten(0, x.ndim - 2) for x, y in batches])
    W = torch.autograd.functional.hessian(lambda z: loss(z.view_as(output), y), output.flatten())
    return (J := torch.cat(rows)).T @ W @ J


WEIGHTS = torch.tensor([1, 7, 0], dtype=torch.float64)


@pytest.mark.parametrize("size", [2, 3, 11])
@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(),
        nn.CrossEntropyLoss(WEIGHTS),
        nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.2),
    ],
)
def test_a_mean_with_class_weights_and_ignored_labels_is_over_the_whole_data(loss, size):
    model, x, *_ = problem()
    y = torch.tensor([0, 1, -100, -100, 2, 2, 1, 1, 0, -100, 0])
    operator = gauss_newton(model, (x, y), loss, batch_size=size)
    close(written_out(operator), of_one_batch(model, loss, [(x, y)]))
    assert loss.reduction == "mean"
    with pytest.raises(FastlinError, match="all are ignored"):
        written_out(gauss_newton(model, (x, torch.full_like(y, -100)), loss, batch_size=size))


@pytest.mark.parametrize("loss", [nn.MSELoss(), nn.BCEWithLogitsLoss()])
def test_a_mean_is_over_all_the_positions_of_ragged_batches(loss):
    model = nn.Linear(2, 2).double()
    batches = [tuple(torch.rand(2, 3, length, 2).double()) for length in (1, 5)]
    close(written_out(gauss_newton(model, batches, loss)), of_one_batch(model, loss, batches))


def test_a_model_without_a_tape_keeps_small_batches(monkeypatch):
    def refuse(*_):
        raise Unsupported("it works on nested tensors")

    monkeypatch.setattr("fastlin._planner.linearizer.record", refuse)
    model, x, _, J, _ = problem(examples=40)
    close(written_out(operator := jacobian(model, x)), J)
    assert len(operator._source._kept) == 2


def test_rows_that_affect_each_other_stay_in_one_batch():
    inner, x, *_ = problem(examples=40)
    model = Net(lambda self, x: self.inner(x - x.mean(0)), inner=inner)
    close(written_out(jacobian(model, x)), dense_jacobian(model, x)[1])


def test_scipys_solvers():
    model, x, y, J, G = problem()
    operator = gauss_newton(model, (x, y), nn.CrossEntropyLoss(reduction="sum"))
    close(np.sort(linalg.eigsh(operator, 3)[0]), torch.linalg.eigvalsh(G)[-3:], 1e-8)
    b = torch.randn(len(J), dtype=torch.float64)
    dual = torch.linalg.solve(J @ J.T + torch.eye(len(J)), b)
    damped = kernel(model, x) + linalg.aslinearoperator(sparse.eye(len(J)))
    close(linalg.cg(damped, b.numpy(), rtol=1e-9)[0], dual, 1e-7)
    least = linalg.lsqr(jacobian(model, x), b.numpy(), damp=1, atol=1e-10, btol=1e-10)[0]
    close(least, J.T @ dual, 1e-7)


def test_operands_of_every_kind():
    model, x, _, J, _ = problem()
    A, v = jacobian(model, x), np.random.default_rng(0).normal(size=J.shape[1])
    expected = J @ torch.from_numpy(v)
    close((A @ (v * (1 + 2j))).imag, 2 * expected)
    close(A @ v[::-1].copy()[::-1], expected)
    close(A @ np.ones(len(v), int), J.sum(1))
    close(A @ sparse.eye(len(v)).tocsr(), J)
    assert (A @ np.zeros((len(v), 0))).shape == (len(J), 0)


def test_the_last_layer_and_another_precision():
    model, x, _, J, _ = problem()
    A = jacobian(model, x, params="last_layer", dtype=torch.float32, batch_size=5)
    assert A.dtype == np.float32
    close(written_out(A), J[:, -18:], 1e-5)
    model[0].weight.data.mul_(2)  # the operator works on a copy, which must follow
    close(written_out(A), dense_jacobian(model, x)[1][:, -18:], 1e-5)


def test_outputs_of_several_lengths():
    model, _ = build("per_position")
    batches = [torch.randn(n, length, 4, dtype=torch.float64) for n, length in ((2, 3), (3, 5))]
    J = torch.cat([dense_jacobian(model, x)[1] for x in batches])
    close(written_out(jacobian(model, batches).T), J.T)


@pytest.mark.parametrize(("memory", "passes"), [(None, 1), (150_000, 3)])
def test_jacobians_are_kept_if_they_fit(memory, passes):
    model, inputs = build("mlp")
    loader = Loader([inputs(20) for _ in range(20)])
    operator = gauss_newton(model, loader, memory=memory)
    first, *_, last = (operator @ np.ones(operator.shape[1]) for _ in range(3))
    close(last, torch.from_numpy(first))
    assert loader.taken == 20 * passes
    assert bool(operator._source._kept) == (passes == 1)


def test_products_follow_the_weights_and_survive_pickling():
    model, x, _, J, _ = problem()
    A = jacobian(model, x)
    close(written_out(A), J)
    copy = pickle.loads(pickle.dumps(A))
    model[0].weight.data.mul_(2)
    close(written_out(A), dense_jacobian(model, x)[1])
    close(written_out(copy), J)


def test_a_shuffled_augmented_loader_gives_one_matrix_and_leaves_the_generator():
    model, x, y, _, _ = problem()
    examples = Examples(x, y, lambda: torch.randn(4, dtype=torch.float64))
    loader = DataLoader(examples, 4, shuffle=True, drop_last=True)
    operator = gauss_newton(model, loader, cache=False)
    J = dense_jacobian(model, torch.cat([batch for batch, _ in loader]))[1]
    for _ in range(2):
        torch.rand(1)
        state = torch.get_rng_state()
        close(written_out(operator), J.T @ J)
        assert torch.equal(state, torch.get_rng_state())


def test_data_that_is_not_one_matrix():
    model, x, y, _, _ = problem()
    with pytest.raises(FastlinError, match="Turn off shuffling"):
        kernel(model, DataLoader(TensorDataset(x, y), 4, shuffle=True))
    with pytest.raises(FastlinError, match="each product takes a pass"):
        gauss_newton(model, iter([(x, y)]))
    own = np.random.default_rng(0)
    operator = gauss_newton(model, Examples(x, y, own.normal), cache=False)
    written_out(operator)
    with pytest.raises(FastlinError, match="Batch 0 differs"):
        written_out(operator)
    loader = Loader([x[:4], x[4:]])
    operator = jacobian(model, loader)
    loader.batches.pop()
    with pytest.raises(FastlinError, match="Batch 1 differs"):
        written_out(operator)


def test_bad_losses_and_labels():
    model, x, y, _, _ = problem()
    for loss in (nn.functional.cross_entropy, nn.CrossEntropyLoss(reduction="none")):
        with pytest.raises(FastlinError, match="`reduction` is 'sum' or 'mean'"):
            gauss_newton(model, (x, y), loss)
    for data, message in ((x, "needs labels"), ((x, y + 3), "failed"), ((x, y * 0 - 100), "NaN")):
        with pytest.raises(FastlinError, match=message):
            written_out(gauss_newton(model, data, nn.CrossEntropyLoss()))
