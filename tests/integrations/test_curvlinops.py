"""The operators against curvlinops' own, and inside its algorithms."""

import inspect
from collections import UserDict

import curvlinops
import pytest
import torch
from curvlinops.examples import IdentityLinearOperator
from scipy.sparse.linalg import eigsh
from torch import nn

from fastlin import FastlinError
from fastlin.integrations.curvlinops import (
    GGNLinearOperator,
    JacobianLinearOperator,
    KernelLinearOperator,
)
from tests.helpers.support import assert_close
from tests.helpers.zoo import Net, build


def setting(name="mlp", labels=lambda output: torch.randint(3, output.shape[:1])):
    model, inputs = build(name)
    model.eval()
    return model, [(x, labels(model(x).detach())) for x in map(inputs, (5, 5, 2))]


def written_out(operator):
    return operator @ torch.eye(operator.shape[1], dtype=operator.dtype)


def assert_same(ours, theirs):
    assert (ours.shape, ours.dtype, ours.device) == (theirs.shape, theirs.dtype, theirs.device)
    V = torch.randn(ours.shape[1], 3, dtype=torch.float64)
    assert_close(ours @ V, theirs @ V, 1e-10)
    listed = [torch.randn(shape, dtype=torch.float64) for shape in theirs._in_shape]
    for got, expected in zip(ours @ listed, theirs @ listed, strict=True):
        torch.testing.assert_close(got, expected.detach(), rtol=1e-9, atol=1e-11)


def classes(output):
    return torch.tensor([0, 2, 1, -100, 2])[: len(output)]


def doubled(loss):
    loss.register_forward_hook(lambda _, __, value: 2 * value)
    return loss


WEIGHTS = torch.tensor([1, 2, 0.5], dtype=torch.float64)


@pytest.mark.parametrize(
    ("name", "loss", "labels"),
    [
        ("mlp", nn.CrossEntropyLoss(), classes),
        ("mlp", nn.CrossEntropyLoss(reduction="sum", label_smoothing=0.2), classes),
        ("mlp", nn.CrossEntropyLoss(), torch.rand_like),
        ("mlp", doubled(nn.CrossEntropyLoss()), classes),
        ("mlp", nn.CrossEntropyLoss(WEIGHTS, reduction="sum", label_smoothing=0.1), classes),
        ("mlp", nn.BCEWithLogitsLoss(pos_weight=WEIGHTS), torch.rand_like),
        ("cnn", nn.MSELoss(reduction="sum"), torch.randn_like),
        ("per_position", nn.MSELoss(), torch.randn_like),
        ("segmentation", nn.CrossEntropyLoss(), lambda output: output.argmin(1)),
    ],
)
def test_the_gauss_newton_matrix(name, loss, labels):
    model, data = setting(name, labels)
    arguments = model, loss, list(model.parameters()), data
    theirs = curvlinops.GGNLinearOperator(*arguments, check_deterministic=False)
    assert_same(GGNLinearOperator(*arguments), theirs)


@pytest.mark.parametrize("name", ["mlp", "per_position"])
def test_the_jacobian_and_the_kernel_of_some_parameters_out_of_order(name):
    model, data = setting(name)
    params = list(model.parameters())[:0:-1]
    theirs = curvlinops.JacobianLinearOperator(model, params, data, check_deterministic=False)
    ours = JacobianLinearOperator(model, params, data)
    assert_same(ours, theirs)
    assert_same(ours.adjoint(), theirs.adjoint())
    assert_same(KernelLinearOperator(model, params, data), theirs @ theirs.adjoint())


def test_a_mapping_goes_to_the_model_whole():
    inner, data = setting()
    model = Net(lambda self, batch: self.inner(batch["x"] * batch["scale"]), inner=inner).eval()
    scale = torch.rand(4, dtype=torch.float64)
    data = [(UserDict(x=x, scale=scale), y) for x, y in data]
    arguments = model, nn.CrossEntropyLoss(), list(model.parameters()), data
    options = {"batch_size_fn": lambda X: len(X["x"]), "num_data": 30, "check_deterministic": False}
    assert_same(
        GGNLinearOperator(*arguments, **options),
        curvlinops.GGNLinearOperator(*arguments, **options),
    )


def test_curvlinops_algorithms():
    model, data = setting()
    arguments = model, nn.CrossEntropyLoss(), list(model.parameters()), data
    G = GGNLinearOperator(*arguments)
    dense = written_out(curvlinops.GGNLinearOperator(*arguments, check_deterministic=False))
    identity = IdentityLinearOperator([p.shape for p in model.parameters()], G.device, G.dtype)
    inverse = curvlinops.CGInverseLinearOperator(
        G + identity, max_iter=40, max_tridiag_iter=0, tolerance=1e-5, eps=1e-20
    )
    B = torch.randn(len(dense), 4, dtype=torch.float64)
    expected = torch.linalg.solve(dense + torch.eye(len(dense)), B)
    assert_close(inverse @ B, expected, 1e-4)
    assert_close(inverse.adjoint() @ B, expected, 1e-4)
    top = torch.from_numpy(eigsh(G.to_scipy(), 2)[0]).sort().values
    assert_close(top, torch.linalg.eigvalsh(dense)[-2:], 1e-8)
    # Hutch++ is exact once a third of its products cover the rank, 2 for each example.
    assert_close(curvlinops.hutchpp_trace(G, 75), dense.trace(), 1e-8)


@pytest.mark.parametrize("ours", [GGNLinearOperator, JacobianLinearOperator])
def test_the_positional_arguments_are_curvlinops_own(ours):
    def positional(kind):
        parameters = inspect.signature(kind).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    assert positional(ours) == positional(getattr(curvlinops, ours.__name__))


def test_blocks_are_refused_as_curvlinops_refuses_them():
    model, data = setting()
    params = list(model.parameters())
    arguments = model, nn.CrossEntropyLoss(), params, data, False, False, None, [1] * len(params)
    with pytest.raises(ValueError, match="does not support blocking"):
        curvlinops.GGNLinearOperator(*arguments)
    with pytest.raises(FastlinError, match="block_sizes"):
        GGNLinearOperator(*arguments)


def test_bad_input():
    model, data = setting()
    params = list(model.parameters())
    for given, batches, message in (
        (params + params[:1], data, "twice"),
        ([params[0].detach().clone()], data, "not part of this model"),
        (dict(model.named_parameters()), data, "own parameters"),
        (params, data[0], "not a pair"),
    ):
        with pytest.raises(FastlinError, match=message):
            JacobianLinearOperator(model, given, batches)
    with pytest.warns(RuntimeWarning, match="training mode"):
        JacobianLinearOperator(model.train(), params, data)
    model, _ = build("per_position")
    ragged = [(torch.randn(2, length, 4), None) for length in (3, 5)]
    with pytest.raises(FastlinError, match="do not stack"):
        KernelLinearOperator(model, model.parameters(), ragged)
