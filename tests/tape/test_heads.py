"""The last layer, behind layers that autograd shows in unusual ways."""

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

import fastlin
from tests.helpers.end_to_end import dense
from tests.helpers.support import assert_close
from tests.helpers.zoo import Net

BODIES = {
    "LSTM": lambda: (nn.LSTM(2, 3), lambda m, x: m.head(m.body(x)[0][:, -1]), torch.randn(4, 3, 2)),
    "bag": lambda: (
        nn.EmbeddingBag(5, 3),
        lambda m, x: m.head(m.body(x)),
        torch.randint(5, (4, 2)),
    ),
    "checkpoint around the head": lambda: (
        nn.Linear(2, 3),
        lambda m, x: checkpoint(lambda x: m.head(m.body(x).tanh()), x, use_reentrant=False),
        torch.randn(4, 2),
    ),
}


@pytest.mark.parametrize("wrap", [lambda head: head, weight_norm], ids=["plain", "normalised"])
@pytest.mark.parametrize("body", BODIES)
def test_the_head_alone(body, wrap):
    torch.manual_seed(0)
    layer, forward, x = BODIES[body]()
    model = Net(forward, body=layer, head=wrap(nn.Linear(3, 2)))
    got = fastlin.linearize(model, x, "last_layer").vjp(torch.eye(8).view(8, 4, 2))
    assert_close(got, dense(model, [(x,)], "head")[1], 1e-5)
