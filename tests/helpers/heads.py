"""Small models with every kind of last layer, and a check of a module against `predict`."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import fastlin
from tests.helpers.support import assert_close
from tests.helpers.zoo import Net


class Case(NamedTuple):
    model: nn.Module
    #: Makes so many examples.
    inputs: object
    task: str = "classification"
    settings: dict = {}  # noqa: RUF012


def floats(*shape):
    return lambda n: torch.randn(n, *shape, dtype=torch.float64)


def tokens(n):
    return torch.randint(11, (n, 5))


def mlp(classes=3, *after, bias=True):
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, classes, bias), *after)


def after(tail, classes=3):
    return Net(lambda m, x: tail(m.net(x)), net=mlp(classes))


def images(head, tail=lambda z: z):
    return Net(lambda m, x: tail(m.head(m.body(x).tanh())), body=nn.Conv2d(2, 4, 1), head=head)


def sequences(tail):
    parts = {"words": nn.Embedding(11, 6), "head": nn.Linear(6, 3)}
    return Net(lambda m, ids: tail(m.head(m.words(ids).tanh()), ids), **parts)


def two_heads(join):
    parts = {"body": nn.Linear(4, 6), "a": nn.Linear(6, 2), "b": nn.Linear(6, 2)}
    return Net(lambda m, x: join(m.a(h := m.body(x).tanh()), m.b(h)), **parts)


def tied(functional):
    words, head = nn.Embedding(11, 6), nn.Linear(6, 11, bias=False)
    head.weight = words.weight
    if functional:
        return Net(lambda m, ids: m.words(ids).tanh() @ m.words.weight.T, words=words)
    return Net(lambda m, ids: m.head(m.words(ids).tanh()), words=words, head=head)


def by_hand(product, *shape):
    model = Net(lambda m, x: product(m, m.body(x).tanh()), body=nn.Linear(4, 6))
    model.w, model.b = nn.Parameter(torch.randn(shape)), nn.Parameter(torch.randn(3))
    return model


def _normalised():
    norm = nn.BatchNorm1d(3)
    norm.running_var.uniform_(0.5, 2), norm.weight.data.normal_()
    return mlp(3, norm)


def _masked_mean(z, ids):
    real = (ids > 2)[..., None]
    return (z * real).sum(1) / (real.sum(1) + 1)


VECTORS, IMAGES, REGRESSION = floats(4), floats(2, 4, 4), "regression"
LAST = {"class_axis": -1}
CASES = {
    "classes": lambda: Case(mlp(), VECTORS),
    "regression": lambda: Case(mlp(2), VECTORS, REGRESSION),
    "multilabel": lambda: Case(mlp(), VECTORS, "multilabel"),
    "one logit": lambda: Case(mlp(1), VECTORS),
    "squeezed": lambda: Case(after(torch.squeeze, 1), VECTORS, REGRESSION),
    "no bias": lambda: Case(mlp(2, bias=False), VECTORS, REGRESSION),
    "only a head": lambda: Case(nn.Linear(4, 3), VECTORS),
    "dropout": lambda: Case(nn.Sequential(nn.Dropout(), mlp(), nn.Dropout()), VECTORS),
    "temperature": lambda: Case(after(lambda z: 1 - z / 2.5), VECTORS),
    "softplus": lambda: Case(mlp(2, nn.Softplus()), VECTORS, REGRESSION),
    "in place": lambda: Case(after(lambda z: F.elu(z.mul_(2), inplace=True)), VECTORS, REGRESSION),
    "gated": lambda: Case(after(lambda z: z * z.sigmoid()), VECTORS, REGRESSION),
    "log_softmax": lambda: Case(mlp(3, nn.LogSoftmax(1)), VECTORS),
    "softmax": lambda: Case(mlp(3, nn.Softmax(1)), VECTORS),
    "batch norm": lambda: Case(_normalised(), VECTORS),
    "difference": lambda: Case(after(lambda z: z[:, 0] - z[:, 1]), VECTORS),
    "convolution": lambda: Case(images(nn.Conv2d(4, 3, 3, 2, 1)), IMAGES),
    "image": lambda: Case(images(nn.Conv2d(4, 2, 1)), IMAGES, REGRESSION),
    "pooled": lambda: Case(
        images(nn.Conv2d(4, 3, 3), lambda z: F.adaptive_avg_pool2d(z, 1).flatten(1)), IMAGES
    ),
    "averaged": lambda: Case(images(nn.Conv2d(4, 3, 1), lambda z: z.flatten(2).mean(2)), IMAGES),
    "grouped": lambda: Case(images(nn.Conv2d(4, 4, 4, groups=2)), IMAGES),
    "transposed": lambda: Case(
        images(nn.ConvTranspose2d(4, 2, 2), lambda z: z.mean((2, 3))), IMAGES
    ),
    "upsampled": lambda: Case(
        images(nn.Conv2d(4, 2, 3), lambda z: F.interpolate(z, 3, mode="bilinear")), IMAGES
    ),
    "tokens": lambda: Case(sequences(lambda z, ids: z), tokens, settings=LAST),
    "last token": lambda: Case(sequences(lambda z, ids: z[:, -1]), tokens),
    "channels first": lambda: Case(
        sequences(lambda z, ids: z.transpose(1, 2)), tokens, settings={"class_axis": 1}
    ),
    "masked mean": lambda: Case(sequences(_masked_mean), tokens),
    "tied": lambda: Case(tied(False), tokens, settings=LAST),
    "tied by hand": lambda: Case(tied(True), tokens, settings=LAST),
    "addmm": lambda: Case(by_hand(lambda m, h: torch.addmm(m.b, h, m.w), 6, 3), VECTORS),
    "added bias": lambda: Case(by_hand(lambda m, h: h @ m.w.t() + m.b, 3, 6), VECTORS, REGRESSION),
    "cosine": lambda: Case(by_hand(lambda m, h: F.linear(h, F.normalize(m.w)), 3, 6), VECTORS),
    "parallel": lambda: Case(two_heads(lambda a, b: torch.cat((a, b), 1)), VECTORS, REGRESSION),
    "dueling": lambda: Case(two_heads(lambda a, b: a + b - b.mean(1, True)), VECTORS),
    "picked": lambda: Case(
        two_heads(lambda a, b: {"a": a, "b": b}), VECTORS, settings={"output": "b"}
    ),
    "noise function": lambda: Case(
        after(lambda z: z.chunk(2, 1), 4),
        VECTORS,
        REGRESSION,
        {"output": lambda out: out[0], "noise_std": lambda out: (out[1] / 2).exp()},
    ),
    "given noise": lambda: Case(
        mlp(2), VECTORS, REGRESSION, {"noise_std": torch.tensor([0.5, 2.0])}
    ),
}


def labelled(case, count):
    """Inputs and labels. A regression's outputs have very different noises."""
    x = case.inputs(count)
    if case.task != REGRESSION:
        return x, None
    with torch.no_grad():
        output = case.model(
            x.to(next(case.model.parameters()).dtype) if x.is_floating_point() else x
        )
    output = case.settings.get("output", lambda out: out)(output).double()
    spread = 0.1 * 8.0 ** torch.arange(output.shape[1]) if output.ndim == 2 else 0.3
    return x, output + spread * torch.randn_like(output)


def fitted(name, model_dtype=torch.float64, **settings):
    """The case of that name, and its last layer's posterior."""
    torch.manual_seed(0)
    case = CASES[name]()
    case.model.to(model_dtype)
    settings = {"params": "last_layer"} | case.settings | settings
    return case, fastlin.fit(case.model, labelled(case, 40), case.task, **settings)


def assert_as_predicted(found, prediction, tolerance=1e-9):
    """`found` has all that `prediction` has of the three results, in order."""
    expected = [prediction.mean, prediction.variance]
    for name in ("predictive_variance", "probs"):
        try:
            expected.append(getattr(prediction, name))
        except fastlin.FastlinError:
            continue
    for got, wanted in zip(found, expected, strict=True):
        assert_close(torch.as_tensor(got), wanted.double(), tolerance)
