"""What the planner picks, and that memory limits change the route but not the numbers."""

import pytest
import torch
from torch import nn

import fastlin
from tests.helpers.support import assert_close, assert_matches_dense, choices, forced
from tests.helpers.zoo import Net, build


def text_model(classes=2):
    torch.manual_seed(0)
    return Net(
        lambda m, x: m.head(m.wide(m.tokenwise(m.words(x)).tanh().mean(1)).tanh()),
        words=nn.Embedding(500, 64),
        tokenwise=nn.Linear(64, 256),
        wide=nn.Linear(256, 2048),
        head=nn.Linear(2048, classes),
    )


def test_rows_go_to_reused_weights_and_factors_to_the_rest():
    chosen = choices(fastlin.linearize(text_model(), torch.randint(500, (16, 256))))
    assert "tokenwise.weight" in chosen["rows_params"]
    assert "wide.weight" in chosen["factored_params"]
    assert "words.weight" in chosen["factored_params"]


def test_many_outputs_are_streamed():
    for classes, schedule in (2, "separated"), (100, "streamed"):
        J = fastlin.linearize(text_model(classes), torch.randint(500, (4, 64)))
        assert choices(J)["schedule"] == [schedule]


@pytest.mark.parametrize("name", ["batch_statistics", "centred_on_the_batch"])
def test_coupled_examples_are_streamed(name):
    model, inputs = build(name)
    chosen = choices(fastlin.linearize(model, inputs(6)))
    assert chosen["schedule"] == ["streamed"] and "depend" in chosen["why"][0]


def test_a_shrinking_budget_moves_rows_to_factors_and_then_streams():
    torch.manual_seed(0)
    layers = nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256), nn.AdaptiveAvgPool2d((1, 4))
    model, x = nn.Sequential(*layers).double(), torch.randn(8, 48, 256)
    V = torch.randn(5, 2 * 256 * 257)
    routes, products = [], []
    for memory in ("1GB", "40MB", "30MB", "6MB"):
        J = fastlin.linearize(model, x, memory=memory)
        rows = J._jacobian.fused.width
        routes.append("streamed" if "streamed" in choices(J)["schedule"] else rows // 256**2)
        products.append(J.jtj(V))
        assert_close(products[-1], products[0], 1e-12)
    assert routes == [2, 1, 0, "streamed"]
    with pytest.raises(fastlin.FastlinError, match=r"needs [\d,]+ bytes"):
        fastlin.linearize(model, x, memory="1MB")


@pytest.mark.parametrize("schedule", ["rows", "factored", "streamed"])
def test_large_layers_with_idle_positions(schedule):
    """Big enough for oneDNN and for skipping the positions whose cotangents are zero."""
    torch.manual_seed(0)
    model = Net(
        lambda m, x: (m.b(m.a(x).tanh()) * (x[..., :1] > 0)).mean(1)[:, :2],
        a=nn.Linear(512, 640),
        b=nn.Linear(640, 512),
    )
    with forced(schedule):
        assert_matches_dense(model, torch.randn(2, 160, 512), tolerance=2e-5)


def test_wide_convolutions_go_through_patches():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3, 2, 1), nn.Tanh(), nn.Conv2d(16, 16, 2, dilation=2), nn.Flatten()
    with forced("streamed"):
        J = assert_matches_dense(nn.Sequential(*layers).double(), torch.randn(2, 3, 6, 6))
    ((_, term),) = J._jacobian.terms
    assert [op.rule.by_patches for op in term.tape.ops if op.name == "Convolution0"] == [True] * 2


def test_entrywise_chains_are_fused():
    model, inputs = build("written_out_activations")
    with forced("streamed"):
        ((_, term),) = fastlin.linearize(model, inputs(3))._jacobian.terms
    assert [len(op.name.split()) for op in term.tape.ops if " " in op.name] == [8, 5]
