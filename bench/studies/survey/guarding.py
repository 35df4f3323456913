"""Building a guard, and checking inputs with it, against Mahalanobis++ with conformal thresholds.

The two sides' scores differ, so their decisions are compared. Every other input is unfamiliar. Both
must give the same labels, and flag about the same share of each kind.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import Tensor, nn
from torchvision.models import resnet18

import fastlin

from ...workloads.models import lenet
from .feature import Feature, Race
from .gradients import gradient_blocks, weights_of

_CLASSES, _HELD_OUT, _HASHED = 10, 330, 1024
_TOLERANCE = 0.1


class _Job(NamedTuple):
    """A classifier of noisy copies of a pattern for each class. It is a `body` and a `head`."""

    model: nn.Module
    body: nn.Module
    head: nn.Linear
    train: Tensor
    held_out: tuple[Tensor, Tensor]
    new: Tensor
    #: The batch size at which the model's forward pass is quickest.
    batch: int

    @torch.no_grad()
    def each(self, work: Callable[[Tensor], Any], x: Tensor) -> Any:
        """The tensors that `work` gives, joined over the batches of `x`."""
        if len(x) <= self.batch:
            return work(x)
        return [torch.cat(some) for some in zip(*map(work, x.split(self.batch)), strict=True)]

    def forward(self, *inputs: Tensor) -> None:
        for x in inputs:
            self.each(lambda some: [self.model(some)], x)


@torch.no_grad()
def _job(kind: str, train: int, new: int) -> _Job:
    if kind == "resnet":
        model, shape, batch = resnet18(num_classes=_CLASSES), (3, 32, 32), 128
        *layers, head = model.children()
        layers.append(nn.Flatten())
    elif kind == "lenet":
        model, shape, batch = lenet(_CLASSES), (1, 28, 28), 256
        *layers, head = model
    else:
        layers = [nn.Linear(45, 210), nn.ReLU(), nn.Linear(210, 130), nn.ReLU()]
        model, shape, batch = nn.Sequential(*layers, head := nn.Linear(130, _CLASSES)), (45,), 2048
    model.eval()
    body, patterns = nn.Sequential(*layers), torch.randn(_CLASSES, *shape)
    centres = body(patterns)  # the head gives the nearest of these
    spread = centres - centres.mean(0)
    head.weight.copy_(8 * spread / spread.square().sum(1).mean())
    head.bias.copy_(-(head.weight * (centres.mean(0) + spread / 2)).sum(1))
    labels = torch.randint(_CLASSES, (train + _HELD_OUT + new,))
    x = torch.randn(len(labels), *shape).mul_(0.2).add_(patterns[labels])
    seen, held_out, checked = x.split([train, _HELD_OUT, new])
    checked[::2].normal_(1, 2)
    return _Job(model, body, head, seen, (held_out, labels[train:-new]), checked, batch)


def _whitening(rows: Tensor) -> Tensor:
    """A root of the inverse of the rows' mean outer product, with a small ridge."""
    gram = (rows.T @ rows).double() / len(rows)
    gram.diagonal().add_(0.01 * gram.trace() / len(gram))
    units = torch.eye(len(gram), dtype=gram.dtype)
    return torch.linalg.solve_triangular(torch.linalg.cholesky(gram), units, upper=False).T.float()


class _Mahalanobis:
    """The distance from unit features to the nearest class mean, and the decisions that follow."""

    def __init__(self, job: _Job) -> None:
        self.job = job
        self.learn(*job.each(self.read, job.train))
        logits, novelty = job.each(self.scores, job.held_out[0])
        labels, self.ranked = job.held_out[1], novelty.sort().values

        def loss(log_temperature: float) -> float:
            return float(F.cross_entropy(logits * 2**-log_temperature, labels))

        self.temperature = 2 ** minimize_scalar(loss, bounds=(-4, 4), method="bounded").x
        own = (logits / self.temperature).softmax(1).gather(1, labels[:, None])
        self.least = own.quantile(0.1, interpolation="lower")

    def read(self, x: Tensor) -> tuple[Tensor, Tensor]:
        features = self.job.body(x)
        return self.job.head(features), F.normalize(features)

    def learn(self, logits: Tensor, rows: Tensor) -> None:
        classes = logits.argmax(1)
        sums = rows.new_zeros(_CLASSES, rows.shape[1]).index_add_(0, classes, rows)
        means = sums / classes.bincount(minlength=_CLASSES).clamp_min(1)[:, None]
        self.whitening = _whitening(rows - means[classes])
        self.means = means @ self.whitening

    def scores(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits, rows = self.read(x)
        return logits, torch.cdist(rows @ self.whitening, self.means).amin(1)

    def check(self, x: Tensor) -> tuple[Tensor, ...]:
        logits, novelty = self.job.each(self.scores, x)
        p_value = 1 - torch.searchsorted(self.ranked, novelty) / (len(self.ranked) + 1)
        probs = (logits / self.temperature).softmax(1)
        return logits.argmax(1), p_value <= 0.05, probs, probs >= self.least


class _HashedGradients(_Mahalanobis):
    """The same distance, between count sketches of the gradient of the predicted logit."""

    def __init__(self, job: _Job) -> None:
        self.weights = weights_of(job.model)
        size = sum(value.numel() for value in self.weights.values())
        self.signs = torch.randint(2, (-(-size // _HASHED), _HASHED)) * 2.0 - 1
        super().__init__(job._replace(batch=64))

    def read(self, x: Tensor) -> tuple[Tensor, Tensor]:
        parts, logits = gradient_blocks(
            self.job.model, self.weights, x, lambda z: z.amax() - z.mean()
        )
        parts.append(x.new_zeros(len(x), self.signs.numel() - sum(p.shape[1] for p in parts)))
        rows = torch.cat(parts, 1).view(len(x), -1, _HASHED).mul_(self.signs).sum(1)
        return logits, F.normalize(rows)


def _guard(job: _Job, params: str = "last_layer") -> fastlin.Guard:
    return fastlin.guard(job.model, job.train, job.held_out, params=params, progress=False)


def _check(guard: fastlin.Guard, x: Tensor) -> tuple[Tensor, ...]:
    verdict = guard.check(x)
    return verdict.label, verdict.unfamiliar(), verdict.probs, verdict.prediction_set()


def _disagreement(ours: Any, plain: Any) -> float:
    """The share of labels that differ, or the gap between the shares of a kind that are flagged."""
    gaps = ours[1].float() - plain[1].float()
    shares = [(ours[0] != plain[0]).float(), gaps[::2], gaps[1::2]]
    return max(abs(float(share.mean())) for share in shares if len(share))


def _building(size: int) -> Race:
    job = _job("lenet", size, 200)
    return Race(
        lambda: _check(_guard(job), job.new),
        lambda: _Mahalanobis(job).check(job.new),
        partial(job.forward, job.train, job.held_out[0], job.new),
        _disagreement,
        _TOLERANCE,
    )


def _checking(kind: str, params: str, size: int) -> Race:
    job = _job(kind, 310, size)
    plain = (_HashedGradients if params == "all" else _Mahalanobis)(job)

    def forward_and_back() -> None:
        for x in job.new.split(job.batch):
            torch.autograd.grad(job.model(x).amax(1).sum(), list(job.model.parameters()))

    floor = forward_and_back if params == "all" else partial(job.forward, job.new)
    ours = partial(_check, _guard(job, params), job.new)
    return Race(ours, partial(plain.check, job.new), floor, _disagreement, _TOLERANCE)


def _serving(size: int) -> Race:
    job = _job("mlp", 2100, size)
    module = _guard(job).module()

    def decided(x: Tensor) -> tuple[Tensor, Tensor]:
        decisions = module(x)
        return decisions.label, decisions.unfamiliar

    sides = partial(job.each, decided, job.new), partial(_Mahalanobis(job).check, job.new)
    return Race(*sides, partial(job.forward, job.new), _disagreement, _TOLERANCE)


_PLAIN, _FLOOR = "Mahalanobis++ with conformal thresholds", "the forward pass"

FEATURES = {
    "guard": Feature(
        "`guard`, last layer of LeNet",
        _building,
        (310, 3100),
        "training images",
        _PLAIN,
        _FLOOR,
        "A guard also checks the model against autograd, hashes every example to find repeats, "
        "gives each class its own directions, and tests limits on the risk.",
    ),
    "check": Feature(
        "`check`, last layer of ResNet-18",
        partial(_checking, "resnet", "last_layer"),
        (1, 130),
        "images",
        _PLAIN,
        _FLOOR,
        "Each call checks the weights, the mode and the inputs, and ranks the risk too.",
    ),
    "check-all": Feature(
        "`check`, all weights of LeNet",
        partial(_checking, "lenet", "all"),
        (1, 900),
        "images",
        "the same, on a count sketch of `vmap(grad)`",
        "a forward and a backward pass",
        "Each batch's graph is read, and the last layer is scored as well as the hashed gradient.",
    ),
    "guard-module": Feature(
        "`guard.module()`, last layer of an MLP",
        _serving,
        (1, 21000),
        "inputs",
        _PLAIN,
        _FLOOR,
        "The score has each class's own directions, for two classes an input. The module also "
        "ranks the risk and looks for NaN, in many small tensor operations.",
    ),
}
