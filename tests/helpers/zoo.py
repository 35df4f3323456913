"""Small models, written as people write them. Each entry gives a model and a maker of inputs."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

ZOO = {}


class Net(nn.Module):
    """Named parts, and a forward function of (self, x)."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def floats(*shape):
    return lambda n: torch.randn(n, *shape, dtype=torch.float64)


def tokens(length):
    return lambda n: torch.randint(11, (n, length))


def entry(inputs):
    def register(make):
        ZOO[make.__name__] = make, inputs
        return make

    return register


def shaken(model):
    """Move weights and statistics off their initial zeros and ones, which hide mistakes."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
        for name, buffer in model.named_buffers():
            if "running" in name:
                buffer += 0.5 * torch.rand_like(buffer)
    return model


def build(name):
    torch.manual_seed(0)
    make, inputs = ZOO[name]
    return shaken(make().double()), inputs


@entry(floats(4))
def mlp():
    return nn.Sequential(
        nn.Linear(4, 7), nn.Tanh(), nn.Dropout(), nn.Linear(7, 5), nn.GELU(), nn.Linear(5, 3)
    )


@entry(floats(4))
def activations():
    kinds = [
        nn.ELU,
        nn.SiLU,
        nn.Mish,
        nn.Softplus,
        nn.LeakyReLU,
        nn.Hardswish,
        nn.ReLU6,
        nn.Sigmoid,
    ]
    kinds += [nn.SELU, nn.CELU, nn.LogSigmoid, nn.Softsign, nn.PReLU]
    return Net(
        lambda m, x: m.head(torch.cat([f(m.body(x)) for f in m.fs], -1)),
        body=nn.Linear(4, 3),
        fs=nn.ModuleList(kind() for kind in kinds),
        head=nn.Linear(3 * len(kinds), 2),
    )


@entry(floats(4))
def arithmetic():
    def forward(m, x):
        h = x @ m.w + m.b
        h = torch.sub(h / (2 + m.gain.exp()), (1 - h) * m.gain, alpha=0.5) / (h.square() + 1).sqrt()
        h = torch.where(h > 0, h.sin(), -h.abs()).masked_fill(x[:, :1] > 1, 0.3).clamp(-2, 2)
        return m.head(F.pad(h, (1, -1))[:, ::2] / 0.62792873 * 1.2345678) / 3 / m.temperature

    return Net(
        forward,
        w=torch.randn(4, 6),
        b=torch.randn(6),
        gain=torch.ones(6),
        temperature=torch.tensor(2.0),
        head=nn.Linear(3, 2),
    )


@entry(floats(4))
def written_out_activations():
    def forward(m, x):
        h = m.a(x)
        h = m.b(0.5 * h * (1 + torch.tanh(0.79788456 * (h + 0.044715 * h.pow(3)))))
        gate = (2 * h).sigmoid()  # read twice, so not part of one chain
        h = m.c(torch.cat((gate, gate * h - 1), 1))
        return m.head(-(h / (1 + h.abs())) + h)

    layers = {"a": nn.Linear(4, 5), "b": nn.Linear(5, 3), "c": nn.Linear(6, 4)}
    return Net(forward, **layers, head=nn.Linear(4, 2))


@entry(floats(2, 9, 8))
def cnn():
    return nn.Sequential(
        *(
            nn.Conv2d(2, 4, 3, padding=1),
            nn.BatchNorm2d(4),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(3, 2, 1),
        ),
        *(nn.Conv2d(4, 6, (2, 3), (1, 2), 2, (2, 1), bias=False), nn.GroupNorm(2, 6), nn.Tanh()),
        *(nn.Conv2d(6, 6, 3, padding=1, groups=3), nn.AvgPool2d(2, ceil_mode=True)),
        *(nn.AdaptiveAvgPool2d((2, 1)), nn.Flatten(), nn.Linear(12, 3)),
    )


@entry(floats(2, 9, 8))
def channels_last():
    return cnn().to(memory_format=torch.channels_last)


@entry(floats(2, 10))
def conv1d():
    return nn.Sequential(
        *(nn.Conv1d(2, 3, 3, padding=1, padding_mode="reflect"), nn.InstanceNorm1d(3, affine=True)),
        *(
            nn.MaxPool1d(2),
            nn.ConvTranspose1d(3, 2, 2, 2),
            nn.Tanh(),
            nn.Flatten(),
            nn.Linear(20, 2),
        ),
    )


@entry(floats(1, 4, 4, 3))
def conv3d():
    return nn.Sequential(
        nn.Conv3d(1, 2, 2), nn.SiLU(), nn.Conv3d(2, 2, 2), nn.Flatten(), nn.Linear(8, 2)
    )


@entry(floats(1, 3, 4))
def segmentation():
    return nn.Sequential(nn.Conv2d(1, 3, 3, padding=1), nn.Tanh(), nn.Conv2d(3, 2, 1))


@entry(floats(1, 4, 4))
def pooled_conv_head():
    return nn.Sequential(
        nn.Conv2d(1, 3, 3), nn.Tanh(), nn.Conv2d(3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    )


@entry(floats(1, 4, 4))
def batch_statistics():
    return nn.Sequential(
        *(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3, track_running_stats=False), nn.Tanh()),
        *(nn.Flatten(), nn.Linear(12, 2)),
    )


@entry(floats(4))
def centred_on_the_batch():
    def forward(m, x):
        h = m.a(x).tanh()
        return m.head(h - 0.01 * h.mean(0))

    return Net(forward, a=nn.Linear(4, 5), head=nn.Linear(5, 2))


@entry(tokens(5))
def encoder():
    """Five positions, as many as the examples in most tests, so axes cannot be told by length."""

    def forward(m, x):
        h = m.words(x) + m.places(torch.arange(x.shape[1], device=x.device))
        hidden = (x == 3) & (torch.arange(x.shape[1], device=x.device) > 0)
        return m.head(m.body(h, src_key_padding_mask=hidden).mean(1))

    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
    parts = {"words": nn.Embedding(11, 8, padding_idx=1), "places": nn.Embedding(7, 8)}
    return Net(forward, **parts, body=nn.TransformerEncoder(layer, 2), head=nn.Linear(8, 2))


@entry(floats(5, 4))
def sequence_first():
    return Net(
        lambda m, x: m.head(m.layer(m.a(x.transpose(0, 1)))[-1]),
        a=nn.Linear(4, 6),
        layer=nn.TransformerEncoderLayer(6, 2, 7, norm_first=True),
        head=nn.Linear(6, 2),
    )


@entry(floats(3, 4))
def hand_written_attention():
    def forward(m, x):
        h = m.norm(torch.cat((m.token.expand(len(x), -1, -1), x), 1) + m.places[:, :4])
        q, k, v = m.qkv(h).unflatten(-1, (3, 4)).unbind(2)
        mixed = (q @ k.mT / 2 + m.bias).softmax(-1) @ v
        return m.head(torch.einsum("nld,de->nle", mixed, m.out).sum(1))

    tensors = {
        "token": torch.randn(1, 1, 4),
        "places": torch.randn(1, 6, 4),
        "bias": torch.randn(4, 4),
        "out": torch.randn(4, 3),
    }
    return Net(forward, **tensors, norm=nn.RMSNorm(4), qkv=nn.Linear(4, 12), head=nn.Linear(3, 2))


@entry(floats(4, 3))
def lstm():
    return Net(
        lambda m, x: m.head(m.rnn(x)[0][:, -1]).squeeze(),
        rnn=nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True),
        head=nn.Linear(8, 1),
    )


@entry(floats(4, 3))
def gru():
    return Net(
        lambda m, x: m.head(m.rnn(x)[1][0]),
        rnn=nn.GRU(3, 4, batch_first=True),
        head=nn.Linear(4, 2),
    )


@entry(floats(3, 4))
def in_place():
    def forward(m, x):
        h = m.a(x.relu_()).relu_() * 1
        skip = m.b(h.clone())
        skip += h
        skip[:, 0] *= 2
        skip[..., 1:].tanh_()
        return m.head(skip.flatten(1))

    return Net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4), head=nn.Linear(12, 2))


@entry(tokens(4))
def bag_of_words():
    return Net(
        lambda m, x: m.head(m.words(x).tanh().mean(1)),
        words=nn.Embedding(11, 3, sparse=True),
        head=nn.Linear(3, 2),
    )


@entry(tokens(2))
def tied():
    model = Net(
        lambda m, x: m.head(m.a(m.words(x)).tanh()),
        words=nn.Embedding(11, 4),
        a=nn.Linear(4, 4),
        head=nn.Linear(4, 11, bias=False),
    )
    model.head.weight = model.words.weight
    return model


@entry(floats(4))
def used_twice():
    layer = nn.Linear(4, 4)
    return nn.Sequential(layer, nn.Tanh(), layer, nn.Tanh(), nn.Linear(4, 2))


@entry(floats(4))
def branching():
    def forward(m, x):
        return m.head((m.a if x.sum() > 0 else m.b)(x).tanh())

    return Net(
        forward, a=nn.Linear(4, 3), b=nn.Linear(4, 3), unused=nn.Linear(2, 2), head=nn.Linear(3, 2)
    )


@entry(floats(4))
def sorted_inside():
    def forward(m, x):
        order = x[:, 0].argsort()
        return m.head(m.a(x[order]).tanh()[order.argsort()])

    return Net(forward, a=nn.Linear(4, 3), head=nn.Linear(3, 2))


@entry(floats(4))
def derived_weights():
    return nn.Sequential(
        parametrizations.weight_norm(nn.Linear(4, 5)),
        nn.Tanh(),
        parametrizations.spectral_norm(nn.Linear(5, 3)),
        nn.Tanh(),
        parametrizations.weight_norm(nn.Linear(3, 2)),
    )


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scale, x, weight):
        ctx.save_for_backward(x, weight)
        ctx.scale = scale
        return scale * x**3 * weight

    @staticmethod
    def backward(ctx, g):
        x, weight = ctx.saved_tensors
        return None, 3 * ctx.scale * g * x**2 * weight, ctx.scale * (g * x**3).sum(0)


@entry(floats(4))
def without_rules():
    def forward(m, x):
        h = Cube.apply(0.5, m.a(x), m.gain).cumsum(1)
        return m.head(h, h.sort(1).values.tanh())

    return Net(forward, a=nn.Linear(4, 3), gain=torch.ones(3), head=nn.Bilinear(3, 3, 2))


@entry(floats(4))
def checkpointed():
    return Net(
        lambda m, x: m.head(checkpoint(m.body, x, use_reentrant=False)),
        body=mlp(),
        head=nn.Linear(3, 2),
    )


@entry(floats(4))
def head_first():
    return Net(
        lambda m, x: m.head(F.relu(m.body(x))),
        head=nn.Linear(6, 3, bias=False),
        body=nn.Linear(4, 6),
    )


@entry(floats(3, 4))
def per_position():
    return Net(
        lambda m, x: m.head(m.body(x).tanh()).flatten(1), body=nn.Linear(4, 5), head=nn.Linear(5, 2)
    )


@entry(floats(4))
def sigmoid_after():
    return Net(
        lambda m, x: m.head(m.body(x).tanh()).sigmoid(), body=nn.Linear(4, 5), head=nn.Linear(5, 3)
    )


@entry(floats(4))
def log_softmax_after():
    return Net(
        lambda m, x: m.head(m.body(x).tanh()).log_softmax(1),
        body=nn.Linear(4, 5),
        head=nn.Linear(5, 3),
    )


@entry(floats(4))
def two_heads():
    def forward(m, x):
        h = m.body(x).tanh()
        return torch.stack((m.head[0](h), F.softplus(m.head[1](h))), 1).flatten(1)

    return Net(
        forward, body=nn.Linear(4, 5), head=nn.ModuleList([nn.Linear(5, 1), nn.Linear(5, 1)])
    )


@entry(floats(4))
def lone_linear():
    return nn.Linear(4, 2)


def head_names(model):
    """The last layer, as someone reading the model's source would name it."""
    head = (
        model[[i for i, m in enumerate(model) if list(m.parameters())][-1]]
        if isinstance(model, nn.Sequential)
        else getattr(model, "head", model)
    )
    own = set(map(id, head.parameters()))
    return [name for name, p in model.named_parameters() if id(p) in own]
