"""The autograd nodes that only CUDA makes, built on the CPU by giving their operators kernels.

This checks fastlin's rules for them, and not NVIDIA's kernels. The expected values come from the
same models on the CPU's own operators.
"""

import math
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fastlin
from fastlin._runtime import nodes
from fastlin._tape import Weight, record
from tests.helpers.support import (
    assert_close,
    assert_matches_dense,
    choices,
    dense_jacobian,
    forced,
)
from tests.helpers.zoo import build

aten, NOTHING = torch.ops.aten, torch.zeros((), dtype=torch.long)


def weights_of(q, k, bias, causal, scale):
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5) + (0 if bias is None else bias)
    if causal:
        scores = scores + torch.full_like(scores, -math.inf).triu(1)
    return scores.softmax(-1), scores.logsumexp(-1)


def attend(q, k, v, bias, causal, scale):
    """As CUDA's kernels do, it lays positions before heads."""
    weights, logsumexp = weights_of(q, k, bias, causal, scale)
    return (weights @ v).transpose(1, 2).contiguous().transpose(1, 2), logsumexp


def attend_back(g, q, k, v, bias, causal, scale):
    weights = weights_of(q, k, bias, causal, scale)[0]
    scores = aten._softmax_backward_data(g @ v.mT, weights, -1, g.dtype)
    scores *= scale or q.shape[-1] ** -0.5
    return scores @ k, scores.mT @ q, weights.mT @ g


def efficient(q, k, v, bias, _, dropout=0.0, causal=False, *, scale=None):
    return *attend(q, k, v, bias, causal, scale), NOTHING, NOTHING


def cudnn(q, k, v, bias, _, dropout=0.0, causal=False, debug=False, *, scale=None):
    lengths = NOTHING, NOTHING, q.shape[2], k.shape[2]
    return *attend(q, k, v, bias, causal, scale), *lengths, NOTHING, NOTHING, NOTHING


def flash(q, k, v, *rest, **scale):
    return cudnn(q, k, v, None, True, *rest, **scale)


def efficient_back(g, q, k, v, bias, *rest, scale=None):
    return *attend_back(g, q, k, v, bias, rest[6:] == (True,), scale), None


def cudnn_back(g, q, k, v, *rest, scale=None):
    return attend_back(g, q, k, v, rest[4], rest[10], scale)


def flash_back(g, q, k, v, *rest, scale=None):
    return attend_back(g, q, k, v, None, rest[7], scale)


def biased(gates, bias):
    return gates if bias is None else gates + bias


def lstm_cell(given, hidden, state, given_bias=None, hidden_bias=None):
    gates = biased(given, given_bias) + biased(hidden, hidden_bias)
    i, f, g, o = gates.chunk(4, 1)
    state = f.sigmoid() * state + i.sigmoid() * g.tanh()
    return o.sigmoid() * state.tanh(), state, gates


def lstm_back(on_output, on_state, before, after, gates, has_bias):
    nothing = torch.zeros_like(gates)
    cotangents = [torch.zeros_like(after) if g is None else g for g in (on_output, on_state)]
    on_gates, _, on_before, *_ = aten._thnn_differentiable_lstm_cell_backward(
        *cotangents, gates, nothing, None, None, before, after
    )
    return on_gates, on_before, on_gates.sum(0) if has_bias else None


def gru_cell(given, hidden, state, given_bias=None, hidden_bias=None):
    given, hidden = biased(given, given_bias), biased(hidden, hidden_bias)
    r, z, _ = (given + hidden).sigmoid().chunk(3, 1)
    new = (given.chunk(3, 1)[2] + r * hidden.chunk(3, 1)[2]).tanh()
    return new.lerp(state, z), torch.cat((given, hidden, state), 1)


def gru_back(g, saved, has_bias):
    operands = saved.split(3 * g.shape[1], 1)
    given, hidden, state, *_ = aten._thnn_differentiable_gru_cell_backward(g, *operands, None, None)
    return given, hidden, state, *(t.sum(0) if has_bias else None for t in (given, hidden))


def batch_norm(*arguments):
    return *torch.native_batch_norm(*arguments), torch.empty(0, dtype=torch.uint8)


@pytest.fixture(scope="module", autouse=True)
def cuda_operators():
    kernels = {"cudnn_batch_norm": batch_norm}
    kernels |= {"_thnn_fused_lstm_cell": lstm_cell, "_thnn_fused_gru_cell": gru_cell}
    kernels["_thnn_fused_lstm_cell_backward_impl"] = lstm_back
    kernels["_thnn_fused_gru_cell_backward"] = gru_back
    for forward, back in (efficient, efficient_back), (cudnn, cudnn_back), (flash, flash_back):
        name = f"_scaled_dot_product_{forward.__name__}_attention"
        kernels |= {name: forward, f"{name}_backward": back}
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in kernels.items():
            library.impl(name, kernel, "CPU")
        yield


def assert_has_a_rule(node, model, inputs, schedule, as_on_cuda, names=None):
    output, dense = dense_jacobian(model, inputs, names)
    V = torch.randn(3, dense.shape[1], dtype=torch.float64)
    with as_on_cuda, forced(schedule):
        made = model(**inputs).logits if isinstance(inputs, dict) else model(inputs)
        assert node in map(nodes.name, nodes.ancestry(made.grad_fn))
        J = fastlin.linearize(model, inputs, names or "all")
        assert_close(J.jvp(V), (V @ dense.T).view(3, *output.shape), 1e-10)
        assert_close(J.jtj(V), V @ dense.T @ dense, 1e-10)
    assert not any(node in name for name in choices(J)["without_rule"])
    assert "dense" not in choices(J)["schedule"]


def attention_by(kind, q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None):
    operator = getattr(aten, f"_scaled_dot_product_{kind.lower()}_attention")
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = attn_mask.to(q.dtype).log()
    masked = () if kind == "Flash" else (attn_mask, True)
    return operator(q, k, v, *masked, 0.0, is_causal, scale=scale)[0]


@pytest.mark.parametrize("schedule", ["rows", "streamed"])
@pytest.mark.parametrize("kind", ["Efficient", "Cudnn", "Flash"])
@pytest.mark.parametrize("family", ["GPT2", "Bert"])
def test_attention(family, kind, schedule):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}
    sizes |= {"intermediate_size": 8, "max_position_embeddings": 6, "initializer_range": 0.5}
    config = getattr(transformers, f"{family}Config")(**sizes, pad_token_id=0)
    model = getattr(transformers, f"{family}ForSequenceClassification")(config).double().eval()
    inputs = {"input_ids": torch.randint(1, 9, (3, 5))}
    if kind != "Flash":
        inputs["attention_mask"] = (torch.arange(5) < torch.tensor([[5], [3], [4]])).long()
    patch = mock.patch.object(F, "scaled_dot_product_attention", partial(attention_by, kind))
    assert_has_a_rule(f"ScaledDotProduct{kind}Attention0", model, inputs, schedule, patch)


def test_every_fused_attention_makes_the_same_path():
    """Under a capture transformers builds a mask that it would skip, so torch takes another one."""
    weight, x = nn.Parameter(torch.randn(4, 4)), torch.randn(2, 2, 3, 4)
    outputs = (attention_by(kind, *[x @ weight] * 3) for kind in ("Efficient", "Cudnn", "Flash"))
    weights = {id(weight): Weight.whole(0, (4, 4))}
    assert len({record(output, weights, torch.float32).signature for output in outputs}) == 1


@pytest.mark.parametrize("schedule", ["rows", "streamed"])
def test_batch_norm(schedule):
    def by_cudnn(x, mean, variance, weight, bias, *rest):
        return aten.cudnn_batch_norm(x, weight, bias, mean, variance, *rest)[0]

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten()).double()
    model(x := torch.randn(3, 2, 3, 3, dtype=torch.float64))
    patch = mock.patch.object(F, "batch_norm", by_cudnn)
    assert_has_a_rule("CudnnBatchNorm0", model.eval(), x, schedule, patch)


class Recurrent(nn.Module):
    fused = False

    def __init__(self, kind, bias):
        super().__init__()
        self.rnn, self.head = kind(2, 3, bias=bias, batch_first=True), nn.Linear(3, 2)

    def forward(self, x):
        if not self.fused:
            return self.head(self.rnn(x)[0][:, -1])
        (given, hidden, *biases), lstm = self.rnn.all_weights[0], isinstance(self.rnn, nn.LSTM)
        output = state = x.new_zeros(len(x), 3)
        for token in x.unbind(1):
            cell = aten._thnn_fused_lstm_cell if lstm else aten._thnn_fused_gru_cell
            output, other, *_ = cell(token @ given.T, output @ hidden.T, state, *biases)
            state = other if lstm else output
        return self.head(output)


@pytest.mark.parametrize("schedule", ["rows", "factored", "streamed"])
@pytest.mark.parametrize(
    ("bias", "names"), [(True, None), (False, None), (True, ["rnn.bias_hh_l0"])], ids=str
)
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_cells(kind, bias, names, schedule):
    torch.manual_seed(0)
    model, x = Recurrent(kind, bias).double(), torch.randn(5, 4, 2, dtype=torch.float64)
    node, patch = f"ThnnFused{kind.__name__.title()}Cell0", mock.patch.object(model, "fused", True)
    assert_has_a_rule(node, model, x, schedule, patch, names)


def test_a_cast_does_not_break_a_fused_activation():
    """CUDA's autocast takes powers in float32."""
    weight = torch.randn(4, 3, dtype=torch.bfloat16, requires_grad=True)
    h = torch.randn(5, 4, dtype=torch.bfloat16) @ weight
    output = 0.5 * h * (1 + torch.tanh(0.8 * (h + 0.04 * h.float().pow(3))))
    tape = record(output, {id(weight): Weight.whole(0, (4, 3))}, torch.bfloat16)
    assert [type(op.rule).__name__ for op in tape.ops] == ["Matmul", "TanhGelu"]


@pytest.mark.parametrize("schedule", ["rows", "streamed"])
def test_a_dispatch_mode_does_not_cost_the_tape(schedule):
    model, inputs = build("hand_written_attention")
    with FlopCounterMode(display=False), forced(schedule):
        assert "dense" not in choices(assert_matches_dense(model, inputs(3)))["schedule"]
