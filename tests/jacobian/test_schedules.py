"""Every schedule against a dense float64 Jacobian."""

import copy

import pytest
import torch

import fastlin
from tests.helpers.support import (
    SCHEDULES,
    assert_close,
    assert_matches_dense,
    choices,
    dense_jacobian,
    forced,
)
from tests.helpers.zoo import ZOO, Net, build, head_names

RUN_AS = {"rows": "separated", "factored": "separated"}


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", ZOO)
def test_schedule_matches_dense(name, schedule):
    model, inputs = build(name)
    with forced(schedule):
        J = assert_matches_dense(model, inputs(5))
    assert choices(J)["schedule"] == [RUN_AS.get(schedule, schedule)]


@pytest.mark.parametrize("examples", [1, 2, 6])
@pytest.mark.parametrize("name", ZOO)
def test_planned_schedule_matches_dense(name, examples):
    model, inputs = build(name)
    if name == "lstm" and examples == 1:
        assert fastlin.linearize(model, inputs(1)).output.shape == (1,)
    else:
        assert_matches_dense(model, inputs(examples))


@pytest.mark.parametrize("schedule", ["rows", "factored", "streamed"])
@pytest.mark.parametrize("name", ZOO)
def test_float32(name, schedule):
    model, inputs = build(name)
    with forced(schedule):
        J = assert_matches_dense(model.float(), inputs(4), tolerance=5e-5)
    assert J.output.dtype == torch.float32
    assert choices(J)["schedule"] == [RUN_AS.get(schedule, schedule)]


@pytest.mark.parametrize("schedule", ["rows", "factored", "streamed"])
@pytest.mark.parametrize("name", ["mlp", "cnn", "encoder", "batch_statistics", "without_rules"])
def test_bfloat16_products_are_close_but_rounded(name, schedule):
    model, inputs = build(name)
    x = inputs(4)
    with forced(schedule):
        rounded = assert_matches_dense(model.float(), x, tolerance=4e-2, dtype=torch.bfloat16)
        exact = fastlin.linearize(model, x)
    assert torch.equal(rounded.output, exact.output)
    assert rounded.gram().dtype == torch.float32
    assert not torch.allclose(rounded.gram(), exact.gram(), rtol=1e-5, atol=0)


def test_a_tied_last_layer_varies_alone():
    model, inputs = build("tied")
    x, untied = inputs(5), copy.deepcopy(model)
    untied.head.weight = torch.nn.Parameter(untied.head.weight.detach().clone())
    dense = dense_jacobian(untied, x, ["head.weight"])[1]
    V = torch.randn(3, dense.shape[1], dtype=torch.float64)
    assert_close(fastlin.linearize(model, x, "last_layer").jtj(V), V @ dense.T @ dense, 1e-10)


@pytest.mark.parametrize("name", [name for name in ZOO if name != "tied"])
def test_last_layer_is_found_and_matches_dense(name):
    model, inputs = build(name)
    assert_matches_dense(model, inputs(5), "last_layer", head_names(model))


@pytest.mark.parametrize("name", ["mlp", "cnn", "encoder", "hand_written_attention", "gru"])
@pytest.mark.parametrize("schedule", ["rows", "factored", "streamed"])
def test_each_parameter_alone(name, schedule):
    model, inputs = build(name)
    x = inputs(3)
    with forced(schedule):
        for one, _ in model.named_parameters():
            assert_matches_dense(model, x, one, [one])


@pytest.mark.parametrize("name", ["mlp", "cnn", "channels_last", "encoder", "sequence_first"])
def test_common_layers_all_have_rules(name):
    model, inputs = build(name)
    assert not choices(fastlin.linearize(model, inputs(5)))["without_rule"]


@pytest.mark.parametrize("schedule", ["rows", "factored", "streamed"])
def test_a_narrow_strided_shortcut_in_float32(schedule):
    """torch's channels-last weight gradient aborts the process on this convolution."""
    torch.manual_seed(0)
    nn = torch.nn
    parts = nn.Conv2d(1, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 8, 1, 2), nn.Flatten()
    with forced(schedule):
        assert_matches_dense(
            nn.Sequential(*parts, nn.Linear(392, 2)), torch.randn(6, 1, 14, 14), tolerance=1e-4
        )


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_backward_function_in_the_forward_pass_is_not_taken_for_its_primal():
    def slope(m, x):
        return torch.func.jvp(lambda x: torch.nn.functional.gelu(m.a(x)), (x,), (x.cos(),))[1]

    torch.manual_seed(0)
    model = Net(slope, a=torch.nn.Linear(4, 3)).double()
    assert_matches_dense(model, torch.randn(5, 4, dtype=torch.float64))
