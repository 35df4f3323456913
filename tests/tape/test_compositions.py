"""Random compositions of layers: every schedule gives the dense Jacobian, and the dense fit."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers.oracle import ANY_PROGRESS, assert_fits_as_dense
from tests.helpers.support import SCHEDULES, assert_matches_dense, call, forced
from tests.helpers.zoo import Net, shaken

pytestmark = ANY_PROGRESS


def step(function, **parts):
    return Net(function, **parts)


def across_channels(module):
    return step(lambda m, x: m.inner(x.mT).mT, inner=module)


def attention(m, x):
    q, k, v = (part[:, None] for part in m.qkv(x).chunk(3, -1))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0]


def overwritten(m, x):
    h = m.a(x)
    h[:, 0] += x[:, -1]
    return h.sigmoid_()


#: Each keeps the shape (N, L, D), given L and D.
LAYERS = [
    lambda L, D: nn.Linear(D, D),
    lambda L, D: nn.Sequential(nn.Linear(D, D, bias=False), nn.GELU()),
    lambda L, D: nn.Sequential(nn.LayerNorm([L, D]), nn.Tanh()),
    lambda L, D: across_channels(nn.Linear(L, L)),
    lambda L, D: across_channels(nn.Conv1d(D, D, 3, padding=1)),
    lambda L, D: across_channels(nn.Conv1d(D, D, 2, padding="same", groups=D, dilation=2)),
    lambda L, D: across_channels(nn.BatchNorm1d(D)),
    lambda L, D: across_channels(nn.BatchNorm1d(D, track_running_stats=False)),
    lambda L, D: across_channels(nn.MaxPool1d(3, 1, 1)),
    lambda L, D: across_channels(nn.GroupNorm(1, D)),
    lambda L, D: step(attention, qkv=nn.Linear(D, 3 * D)),
    lambda L, D: step(overwritten, a=nn.Linear(D, D)),
    lambda L, D: step(lambda m, x: x + m.places, places=torch.randn(L, D)),
    lambda L, D: step(lambda m, x: x * m.gain.sigmoid(), gain=torch.randn(D)),
    lambda L, D: step(lambda m, x: (x @ m.w).sin() @ m.w.T, w=torch.randn(D, D)),
    lambda L, D: step(lambda m, x: m.a(x.flatten(0, 1)).view(x.shape), a=nn.Linear(D, D)),
    lambda L, D: step(lambda m, x: m.a(x.transpose(0, 1)).transpose(0, 1), a=nn.Linear(D, D)),
    lambda L, D: step(lambda m, x: m.a(x.flip(0)).flip(0), a=nn.Linear(D, D)),
    lambda L, D: step(lambda m, x: m.a(torch.cat((x, -x))).chunk(2)[1] * x, a=nn.Linear(D, D)),
    lambda L, D: step(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(D, D, batch_first=True)),
    lambda L, D: step(lambda m, x: x - 0.5 * x.mean(0)),
    lambda L, D: step(lambda m, x: x.softmax(1) + x.cumsum(2)),
    lambda L, D: step(lambda m, x: x / (1 + x.square().sum(2, keepdim=True)).sqrt()),
]
ENDS = [
    lambda m, x: m.head(x.mean(1)),
    lambda m, x: m.head(x[:, -1]).log_softmax(1),
    lambda m, x: m.head(x).mean(1).tanh(),
    lambda m, x: m.head(x).amax(1),
    lambda m, x: m.head(x),
    lambda m, x: m.head(x).mT,
    lambda m, x: m.head(x).flatten(0, 1),
    lambda m, x: m.head(x.transpose(0, 1))[0, :, 0],
]


def network(seed):
    """Axes are often equal in length, so that none can be recognised by it."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    length, width = draw.choice([2, 3, 4]), draw.choice([2, 3, 4])
    layers = []
    for _ in range(draw.randint(2, 5)):
        reuse = layers and draw.random() < 0.15
        layer = draw.choice(layers) if reuse else draw.choice(LAYERS)(length, width)
        layers.append(step(lambda m, x: x + m.f(x), f=layer) if draw.random() < 0.3 else layer)
    end = step(draw.choice(ENDS), head=nn.Linear(width, draw.randint(2, 4), draw.random() < 0.7))
    model = shaken(nn.Sequential(*layers, end).double())
    return model, lambda: torch.randn(draw.randint(1, 4), length, width).double(), draw


@pytest.mark.parametrize("seed", range(40))
def test_every_schedule_matches_dense(seed):
    model, inputs, _ = network(seed)
    x = inputs()
    for schedule in SCHEDULES:
        with forced(schedule):
            assert_matches_dense(model, x, tolerance=1e-9)


@pytest.mark.parametrize("seed", range(40, 80))
def test_a_fit_of_any_subset_over_uneven_batches_matches_dense(seed):
    model, inputs, draw = network(seed)
    every = [name for name, _ in model.named_parameters()]
    head = [name for name in every if ".head." in name]
    names = [name for name in every if name == head[0] or draw.random() < 0.6]
    xs = [inputs() for _ in range(4)]
    batches = [(x, torch.randn_like(call(model.eval(), x))) for x in xs]
    with forced(draw.choice(["rows", "factored", "streamed"])):
        assert_fits_as_dense(model, batches, names, names, "regression")
    assert_fits_as_dense(model, batches, "last_layer", head, "regression")
