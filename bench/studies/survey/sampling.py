"""The solvers that move draws of the prior, `SGD` and `Projection`, and predicting from the draws.

Both sides get the same learning rate, scales and draws, so that their samples can be compared.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GPT2Config, GPT2ForSequenceClassification

import fastlin
from fastlin._kernels import fill_normal

from ...workloads.baseline import Inputs, JacrevSampler, Rival, Tensors, TorchFuncSampler
from ...workloads.cases import MOMENTUM, PRIOR_STD, SEED, Batch
from ...workloads.models import perceptron
from .feature import Feature, Race, relative_error

_SAMPLES, _WIDTH = 10, 4096
_BOTH_PASSES = "a forward and a backward pass"


def _cnn(classes: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 12, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(12, 24, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(600, 70), nn.ReLU(), nn.Linear(70, classes)),
    ).eval()


def _images(count: int) -> Tensor:
    return torch.randn(count, 3, 20, 20)


def _unlabelled(inputs: Tensor, size: int) -> list[Batch]:
    return [(batch, None) for batch in inputs.split(size)]


def _fit(model: nn.Module, batches: list[Batch], solver: Any, params: str = "all") -> Any:
    task: Any = "classification" if batches[0][1] is None else "regression"
    return fastlin.fit(
        model, batches, task, params=params, solver=solver, prior_std=PRIOR_STD, noise_std=0.0
    )


def _rival(kind: type[Rival], model: nn.Module, lr: float, chunk: int | None = None) -> Any:
    settings = {"samples": _SAMPLES, "prior_std": PRIOR_STD, "seed": SEED, "momentum": MOMENTUM}
    return kind(model, **settings, lr=lr, chunk=chunk)  # type: ignore[arg-type]


def _stepped(rival: Rival, batches: list[Batch]) -> Rival:
    rival.draw()
    for inputs, targets in batches:
        rival.step(inputs, targets)
    return rival


def _both_passes(model: nn.Module, batches: list[Batch]) -> None:
    for inputs, _ in batches:
        output = model(inputs) if isinstance(inputs, Tensor) else model(**inputs).logits
        torch.autograd.grad(output.sum(), list(model.parameters()))


@torch.no_grad()
def _forward(model: nn.Module, batches: list[Batch]) -> list[Tensor]:
    return [model(inputs) for inputs, _ in batches]


def _error_of_moves(rival: Rival, inputs: Inputs) -> Callable[[Any, Rival], float]:
    """Compares how far each side has moved the samples' predictions from the prior's."""
    start = _stepped(rival, []).predict(inputs)
    return lambda posterior, fitted: relative_error(
        posterior.predict(inputs).samples - start, fitted.predict(inputs) - start
    )


def _descent_on_mlp(size: int) -> Race:
    model, x, lr = perceptron(13, 190, 170, 1), torch.randn(size, 13), 2e-3
    batches: list[Batch] = [(some, some[:, :1].sin()) for some in x.split(96)]
    rival = _rival(TorchFuncSampler, model, lr)
    return Race(
        partial(_fit, model, batches, fastlin.SGD(lr, epochs=3)),
        partial(_stepped, rival, batches * 3),
        partial(_both_passes, model, batches),
        _error_of_moves(rival, x[:20]),
    )


def _descent_on_transformer(size: int) -> Race:
    config: Any = GPT2Config()
    config.update({"n_layer": 3, "n_embd": 160, "n_head": 5, "n_positions": 64, "vocab_size": 997})
    config.pad_token_id = config.bos_token_id = config.eos_token_id = 996
    model, lr = GPT2ForSequenceClassification(config).eval(), 8e-5
    twin = GPT2ForSequenceClassification(GPT2Config(**config.to_dict())).eval()
    twin.load_state_dict(model.state_dict())  # the rival changes its model's attention
    texts = torch.randint(996, (size, 57))
    batches: list[Batch] = [({"input_ids": some}, None) for some in texts.split(5)]
    rival = _rival(JacrevSampler, twin, lr)
    return Race(
        partial(_fit, model, batches, fastlin.SGD(lr, epochs=1)),
        partial(_stepped, rival, batches),
        partial(_both_passes, model, batches),
        _error_of_moves(rival, {"input_ids": texts[:2]}),
    )


@torch.no_grad()
def _descend(offsets: Tensor, rows: list[Tensor], lr: float) -> Tensor:
    """Ten epochs of momentum steps on `offsets` (R, B), toward zero on each batch's `rows`."""
    velocity = torch.zeros_like(offsets)
    for batch in rows * 10:
        velocity.addmm_(offsets @ batch.T, batch, beta=MOMENTUM, alpha=1 / len(batch))
        offsets.sub_(velocity, alpha=lr)
    return offsets


def _descent_on_last_layer(size: int) -> Race:
    classes, lr = 7, 0.1
    model: Any = perceptron(13, 190, 170, classes)
    backbone, x = model[:-1], torch.randn(size, 13)
    batches = _unlabelled(x, 96)

    def drawn() -> Tensor:
        """A row for each sample and class, with the bias last."""
        fill_normal(flat := torch.empty(_SAMPLES, classes * 171), SEED, PRIOR_STD)
        weights, biases = flat.split(classes * 170, 1)
        return torch.cat((weights.reshape(-1, 170), biases.reshape(-1, 1)), 1)

    def features(batches: list[Batch]) -> list[Tensor]:
        return [F.pad(some, (0, 1), value=1) for some in _forward(backbone, batches)]

    def error(posterior: Any, offsets: Tensor) -> float:
        (seen,), found = features(batches[:1]), posterior.predict(batches[0][0])
        start, end = ((d @ seen.T).view(_SAMPLES, classes, -1).mT for d in (drawn(), offsets))
        return relative_error(found.samples - found.output - start, end - start)

    return Race(
        partial(_fit, model, batches, fastlin.SGD(lr), "last_layer"),
        lambda: _descend(drawn(), features(batches), lr / classes),
        partial(_forward, backbone, batches),
        error,
    )


class _Hasher(JacrevSampler):
    """Writes out rows of J, gives their columns random signs, and adds them up into fewer."""

    def __init__(self, model: nn.Module, **settings: Any) -> None:
        super().__init__(model, **settings)
        self._signs = {k: torch.randn(w.numel()).sign() for k, w in self._weights.items()}

    @torch.no_grad()
    def hashed(self, inputs: Inputs) -> Tensor:
        rows, output = self._rows(inputs)
        total, at = output.new_zeros(output.numel(), _WIDTH), 0
        for name, block in rows.items():
            for part, signs in zip(
                block.split(_WIDTH, 1), self._signs[name].split(_WIDTH), strict=True
            ):
                at = at if at + len(signs) <= _WIDTH else 0
                total[:, at : (at := at + len(signs))].addcmul_(part, signs)
        return total


def _sketched_descent(size: int) -> Race:
    model, batches, lr = _cnn(3), _unlabelled(_images(size), 24), min(0.02, 16 / size)
    hasher, unseen = _rival(_Hasher, model, lr), _images(100)

    def plain() -> Tensor:
        rows = [hasher.hashed(inputs) for inputs, _ in batches]
        return _descend(PRIOR_STD * torch.randn(_SAMPLES, _WIDTH), rows, lr)

    def error(posterior: Any, offsets: Tensor) -> float:
        """The sides hash differently, so only their average variances can agree."""
        variance = (offsets @ hasher.hashed(unseen).T).var(0).mean()
        return abs(math.log(posterior.predict(unseen).samples.var(0).mean() / variance))

    ours = partial(_fit, model, batches, fastlin.SGD(lr, width=_WIDTH))
    return Race(ours, plain, partial(_both_passes, model, batches), error, 0.2)


class _Projector(JacrevSampler):
    """Moves each sample to the nearest point at which a batch's rows give zero."""

    def _step(
        self, offsets: Tensors, velocity: Tensors, inputs: Inputs, targets: Tensor | None
    ) -> None:
        rows = self._rows(inputs)[0]
        flat = [(d.view(len(d), -1), rows[name]) for name, d in offsets.items()]
        gram = torch.stack([j @ j.T for _, j in flat]).sum(0).double()
        residual = torch.stack([j @ d.T for d, j in flat]).sum(0).double()
        moves = torch.cholesky_solve(residual, torch.linalg.cholesky(gram)).T.float()
        for d, j in flat:
            d.addmm_(moves, j, alpha=-1)


def _projection(size: int) -> Race:
    model, x = _cnn(3), _images(size)
    batches, rival = _unlabelled(x, 24), _rival(_Projector, model, 0)
    return Race(
        partial(_fit, model, batches, fastlin.Projection()),
        partial(_stepped, rival, batches),
        partial(_both_passes, model, batches),
        _error_of_moves(rival, x[:20]),
    )


def _prediction(size: int) -> Race:
    model, seen, x, lr = _cnn(3), _unlabelled(_images(240), 24), _images(size), 0.02
    posterior = _fit(model, seen, fastlin.SGD(lr, epochs=1))
    rival, batches = _stepped(_rival(JacrevSampler, model, lr), seen), _unlabelled(x, 64)
    output = torch.cat(_forward(model, batches))
    return Race(
        lambda: posterior.predict(x).samples,
        lambda: torch.cat([rival.predict(inputs) for inputs, _ in batches], 1),
        partial(_forward, model, batches),
        lambda ours, plain: relative_error(ours - output, plain - output),
    )


FEATURES = {
    "sgd-mlp": Feature(
        "`fit` with `SGD`, all of an MLP, 3 epochs",
        _descent_on_mlp,
        (300, 4_100),
        "rows",
        "`vmap(jvp)`, then `vmap(vjp)`",
        _BOTH_PASSES,
        "A short job is set-up: reading the model's graph, and checking it against autograd. "
        "A long one is two matrix products for each sample and step.",
    ),
    "sgd-transformer": Feature(
        "`fit` with `SGD`, all of a small GPT-2, 1 epoch",
        _descent_on_transformer,
        (10, 30),
        "texts",
        "rows from `vmap(jacrev)`",
        _BOTH_PASSES,
        "Both sides write out each batch's rows. fastlin also checks the first batch against "
        "autograd, and linearises it again at the end to look for divergence. That is about two "
        "steps more.",
    ),
    "sgd-last-layer": Feature(
        "`fit` with `SGD`, last layer of an MLP, 10 epochs",
        _descent_on_last_layer,
        (300, 29_000),
        "rows",
        "the features once, then two products a step",
        "the backbone's forward pass",
        "A short job is set-up: finding the last layer, and checking it against autograd. In a "
        "long one both sides take the same products, and fastlin also checks each batch.",
    ),
    "sgd-width": Feature(
        "`fit` with `SGD(width=4096)`, all of a CNN, 10 epochs",
        _sketched_descent,
        (100, 820),
        "images",
        "rows from `vmap(jacrev)`, hashed once",
        _BOTH_PASSES,
        "So small a network's rows are nearly as quick to write out as to hash from their factors. "
        "fastlin also mixes the buckets, and makes more calls from Python for each small batch.",
    ),
    "projection": Feature(
        "`fit` with `Projection`, all of a CNN",
        _projection,
        (100, 1_100),
        "images",
        "rows from `vmap(jacrev)`, and a Cholesky factor",
        _BOTH_PASSES,
        "Each class takes a backward pass, and each batch a Gram matrix. In a short job, checking "
        "the first batch against autograd takes much of the rest.",
    ),
    "predict-samples": Feature(
        "`predict` after `SGD`, all of a CNN",
        _prediction,
        (1, 1_900),
        "images",
        "rows from `vmap(jacrev)`, times the samples",
        "the forward pass",
        "For one image the time is Python's: checking that the weights are unchanged, binding the "
        "graph to its rules, and the backward pass's many small calls.",
    ),
}
