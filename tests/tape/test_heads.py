"""The last layer, behind layers that autograd shows in unusual ways."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import orthogonal, spectral_norm, weight_norm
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


def chosen(model, x):
    """The names that `"last_layer"` picks, once their Jacobian has matched the dense one."""
    J = fastlin.linearize(model.eval(), x, "last_layer")
    names, rows = J._linearizer.columns.names, J.shape[0]
    expected = dense(model, [(x,)], tuple(names))[1]
    assert_close(J.vjp(torch.eye(rows).view(rows, *J.output.shape)), expected, 1e-4)
    return names


WRITTEN_OUT = {
    "flat and scaled": (lambda h, w: h @ (w / 2).view(3, 2), (6,)),
    "flat and sliced": (lambda h, w: h @ (w[:6] * 0.5).view(3, 2) + 0.1 * w[6:], (8,)),
    "scaled vector": (lambda h, w: h @ (w * 0.3), (3,)),
    "dot product": (lambda h, w: (h * w).sum(-1), (3,)),
    "dot product with a row": (lambda h, w: (h * w.exp()).mean(1, keepdim=True), (1, 3)),
    "einsum": (lambda h, w: torch.einsum("nf,fc->nc", h, w.view(3, 2) * 0.5), (6,)),
    "equalised": (lambda h, w, b: F.linear(h, w * 0.5, b * 0.1), (2, 3), (2,)),
    "scaled bias": (lambda h, w, b: F.linear(h, w, b * 0.1), (2, 3), (2,)),
    "scaled afterwards": (lambda h, w, b: F.linear(h, w) * 0.5 + b * 0.1, (2, 3), (2,)),
    "cosine": (lambda h, w: 8 * F.linear(F.normalize(h), F.normalize(w)), (2, 3)),
    "cosine_similarity": (lambda h, w: F.cosine_similarity(h[:, None], w[None], dim=2), (2, 3)),
    "distances": (lambda h, w: -(h[:, None] - F.normalize(w)).square().sum(2), (2, 3)),
    "cdist": (lambda h, w: -torch.cdist(h, 2 * w), (2, 3)),
    "low rank": (lambda h, a, b: h @ (a @ b), (3, 1), (1, 2)),
    "merged adapter": (lambda h, w, a, b: h @ (w + 2 * a @ b), (3, 2), (3, 1), (1, 2)),
    "flat filter": (lambda h, w: F.conv1d(h[:, None], w.view(2, 1, 3) / 3)[..., 0], (6,)),
}


@pytest.mark.filterwarnings("ignore:fastlin.*_cdist_backward")  # torch 2.11 lacks its derivative
@pytest.mark.parametrize("examples", [1, 4])
@pytest.mark.parametrize("head", WRITTEN_OUT)
def test_a_weight_that_is_transformed_before_its_product(head, examples):
    torch.manual_seed(0)
    apply, *shapes = WRITTEN_OUT[head]
    body = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 3), nn.Tanh(), nn.LayerNorm(3))
    weights = nn.ParameterList(map(torch.randn, shapes))
    model = Net(lambda m, x: apply(m.body(x), *m.head), body=body, head=weights)
    assert chosen(model, torch.randn(examples, 4)) == [f"head.{at}" for at in range(len(shapes))]


@pytest.mark.parametrize("wrap", [orthogonal, spectral_norm, nn.utils.spectral_norm])
def test_a_parametrised_head(wrap):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), wrap(nn.Linear(3, 2)))
    expected = [name for name, _ in model[2].named_parameters("2")]
    assert chosen(model, torch.randn(5, 4)) == expected


@pytest.mark.parametrize(
    "after",
    [
        lambda y, s: y * s,
        lambda y, s: y / s.exp(),
        lambda y, s: (y[:, None].expand(-1, 3, -1) * s).mean(1),
        lambda y, s: torch.cat([y, s.expand(len(y), -1)], 1),
    ],
)
def test_a_scale_after_the_head_is_no_layer(after):
    layers = {"head": nn.Linear(4, 2), "scale": nn.ParameterList([torch.ones(1, 2)])}
    model = Net(lambda m, x: after(m.head(x), *m.scale), **layers)
    assert chosen(model, torch.randn(5, 4)) == ["head.weight", "head.bias"]


@pytest.mark.parametrize("irreps", ["1x0e", "2x0e+1x1o"])
def test_an_equivariant_readout(irreps):
    o3 = pytest.importorskip("e3nn.o3")
    torch.manual_seed(0)
    body, head = o3.Linear("1x0e+1x1o", "3x0e+2x1o"), o3.Linear("3x0e+2x1o", irreps, biases=True)
    model = Net(lambda m, x: m.head(m.body(x).tanh()).sum(1), body=body, head=head)
    assert chosen(model, torch.randn(5, 2, 4)) == ["head.weight", "head.bias"]
