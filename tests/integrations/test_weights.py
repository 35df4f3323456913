"""`jtj` with weights on the outputs."""

import pytest
import torch

import fastlin
from tests.helpers.support import SCHEDULES, assert_close, dense_jacobian, forced
from tests.helpers.zoo import build


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", ["mlp", "per_position"])
def test_each_form_of_weights(name, schedule):
    model, inputs = build(name)
    x = inputs(3)
    output, dense = dense_jacobian(model, x)
    with forced(schedule):
        J = fastlin.linearize(model, x)
    V, classes = torch.randn(2, J.shape[1], dtype=torch.float64), output.shape[-1]
    examples, entries = torch.randn(3, dtype=torch.float64), torch.randn_like(output)
    blocks = torch.randn(*output.shape, classes, dtype=torch.float64)  # not symmetric
    for weights, W in (
        (examples, examples.repeat_interleave(output[0].numel()).diag()),
        (entries, entries.flatten().diag()),
        (blocks, torch.block_diag(*blocks.view(-1, classes, classes))),
    ):
        assert_close(J.jtj(V, weights=weights), (dense.T @ W @ dense @ V.T).T, 1e-10)


def test_the_softmax_hessian_gives_the_hessian_of_a_linear_classifier():
    torch.manual_seed(0)
    model, x = torch.nn.Linear(4, 3, bias=False).double(), torch.randn(6, 4, dtype=torch.float64)
    y, J = torch.randint(3, (6,)), fastlin.linearize(model, x)
    p = J.output.softmax(1)
    expected = torch.autograd.functional.hessian(
        lambda w: torch.nn.functional.cross_entropy(x @ w.view(3, 4).T, y, reduction="sum"),
        model.weight.flatten(),
    )
    hessian = p.diag_embed() - p[:, :, None] * p[:, None]
    assert_close(J.jtj(torch.eye(12), weights=hessian), expected, 1e-12)


@pytest.mark.parametrize("weights", [torch.ones(3), torch.ones(5, 1), torch.ones(3, 3), 2.0])
def test_weights_never_broadcast(weights):
    J = fastlin.linearize(torch.nn.Linear(4, 3), torch.randn(5, 4))
    with pytest.raises(fastlin.FastlinError, match=r"shape \(5,\), \(5, 3\) or \(5, 3, 3\)"):
        J.jtj(torch.ones(1, 15), weights=weights)
