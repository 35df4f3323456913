"""Using a fitted posterior: `predict`, `module()`, `calibrate`, `save` and `load`.

Neither side's fit is timed. The plain way holds its own posterior at the same scales, in whichever
form is quickest to use. Its forward passes keep no graph, and take batches that suit the cache.
"""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.func import functional_call, jvp
from torchvision.models import resnet18

import fastlin

from ...workloads.models import perceptron
from .feature import Feature, Race, relative_error
from .gradients import gradient_rows, weights_of

_PRIOR, _NOISE = 0.5, 0.2
_SCALES: dict[str, Any] = {"prior_std": _PRIOR, "noise_std": _NOISE, "progress": False}
#: The rows that a small network is given at a time. Much larger or smaller batches are slower.
_BATCH = 4096


def _noisy_labels(model: nn.Module, x: Tensor, noise: float) -> Tensor:
    with torch.no_grad():
        return model(x) + 0.3 * x[:, :1].sin() + noise * torch.randn(len(x), 1)


def _in_batches(work: Callable[[Tensor], Any], x: Tensor, size: int = _BATCH) -> Any:
    """What `work` gives without a graph, a tensor or several, joined over the batches of `x`."""
    with torch.no_grad():
        if len(x) <= size:
            return work(x)
        parts = [work(part) for part in x.split(size)]
    if isinstance(parts[0], Tensor):
        return torch.cat(parts)
    return [torch.cat(some) for some in zip(*parts, strict=True)]


def _worst_error(ours: Any, plain: Any) -> float:
    return max(relative_error(a, b) for a, b in zip(ours, plain, strict=True))


def _moments(posterior: fastlin.Posterior, x: Tensor) -> tuple[Tensor, Tensor]:
    prediction = posterior.predict(x)
    return prediction.mean, prediction.variance


class _LastLayer:
    """Bayesian linear regression on the features that `body` gives to `head`."""

    @torch.no_grad()
    def __init__(
        self, body: nn.Module, head: nn.Linear, x: Tensor, y: Tensor | None, scales: Any
    ) -> None:
        """Without labels `y` the mean is the network's own output, as for a classifier."""
        self.body, features = body, body(x)
        rows = F.pad(features, (0, 1), value=1.0).double()
        self.values, self.vectors = torch.linalg.eigh(rows.T @ rows)
        precisions = self.values / scales.noise_std**2 + scales.prior_std**-2
        root = (self.vectors / precisions.sqrt()).T.float()
        weights = torch.cat((head.weight, head.bias[:, None]), 1)
        if y is not None:
            self.pull = self.vectors.T @ rows.T @ (y - head(features)).double()
            shift = self.vectors @ (self.pull / precisions[:, None]) / scales.noise_std**2
            weights += shift.T.float()
        self.mean, self.root = ((t[:, :-1].contiguous(), t[:, -1].clone()) for t in (weights, root))

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        features = self.body(x)
        mean = F.linear(features, *self.mean)
        return mean, F.linear(features, *self.root).square_().sum(1, True).expand_as(mean)


def _regression() -> tuple[nn.Sequential, fastlin.Posterior, _LastLayer]:
    model, x = perceptron(11, 120, 90, 1), torch.randn(1100, 11)
    y = _noisy_labels(model, x, _NOISE)
    posterior = fastlin.fit(model, (x, y), "regression", params="last_layer", **_SCALES)
    return model, posterior, _LastLayer(model[:-1], model[-1], x, y, posterior)


def _classifier(*widths: int) -> tuple[nn.Sequential, fastlin.Posterior, _LastLayer]:
    model, x = perceptron(*widths), torch.randn(1100, widths[0])
    posterior = fastlin.fit(model, x, "classification", progress=False)
    return model, posterior, _LastLayer(model[:-1], model[-1], x, None, posterior)


def _predicting(fitted: Callable[[], Any], size: int) -> Race:
    model, posterior, plain = fitted()
    x = torch.randn(size, model[0].in_features)
    sides = partial(_in_batches, plain, x), partial(_in_batches, model, x)
    return Race(partial(_moments, posterior, x), *sides, _worst_error)


def _resnet(size: int) -> Race:
    model, x = resnet18(num_classes=37).eval(), torch.randn(size, 3, 72, 72)
    train = torch.randn(150, 3, 32, 32)
    posterior = fastlin.fit(model, train, "classification", progress=False)
    body = nn.Sequential(*list(model.children())[:-1], nn.Flatten())
    plain = _LastLayer(body, model.fc, train, None, posterior)
    sides = partial(_in_batches, plain, x, 32), partial(_in_batches, model, x, 32)
    return Race(partial(_moments, posterior, x), *sides, _worst_error, 5e-3)


def _all_weights(size: int) -> Race:
    model, train, x = perceptron(7, 90, 70, 1), torch.randn(900, 7), torch.randn(size, 7)
    y = _noisy_labels(model, train, _NOISE)
    posterior = fastlin.fit(model, (train, y), "regression", **_SCALES)
    rows = partial(gradient_rows, model, weights_of(model))
    J, fitted = rows(train)
    kernel = J.double() @ J.double().T + (_NOISE / _PRIOR) ** 2 * torch.eye(len(J))
    factor = torch.linalg.cholesky(kernel)
    shift = (J.double().T @ torch.cholesky_solve((y - fitted).double(), factor)).float()
    whitened = torch.linalg.solve_triangular(factor, J.double(), upper=False).float()

    def plain(some: Tensor) -> tuple[Tensor, Tensor]:
        z, values = rows(some)
        left = z.square().sum(1, True) - F.linear(z, whitened).square().sum(1, True)
        return values + z @ shift, _PRIOR**2 * left

    def floor(some: Tensor) -> Tensor:
        with torch.enable_grad():
            some = some.detach().requires_grad_()
            torch.autograd.grad(model(some).sum(), some)
        return torch.linalg.solve_triangular(single, columns[:, : len(some)], upper=False).T

    single, columns = factor.float(), torch.randn(len(J), 500)
    sides = partial(_in_batches, plain, x, 500), partial(_in_batches, floor, x, 500)
    return Race(partial(_moments, posterior, x), *sides, _worst_error, 5e-3)


def _module(size: int) -> Race:
    model, posterior, moments = _regression()
    x = torch.randn(size, 11)

    def plain(some: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean, variance = moments(some)
        return mean, variance, variance + _NOISE**2

    sides = (partial(_in_batches, work, x) for work in (posterior.module(), plain, model))
    return Race(next(sides), next(sides), next(sides), _worst_error)


def _calibrating_regression(size: int) -> Race:
    model, posterior, fitted = _regression()
    x = torch.randn(size, 11)
    y = _noisy_labels(model, x, 3 * _NOISE)
    ridges = 10 ** torch.arange(-8, 2.01, 0.25) * fitted.values.sum() / 1100
    inverses = 1 / (fitted.values.clamp_min(0)[:, None] + ridges)
    basis, means = fitted.vectors.float(), (inverses * fitted.pull).float()
    inverses = inverses.float()

    def at_each_ridge(some: Tensor) -> tuple[Tensor, Tensor]:
        features = fitted.body(some)
        inside = torch.addmm(basis[-1], features, basis[:-1])
        return model[-1](features) + inside @ means, 1 + inside.square_() @ inverses

    def plain() -> tuple[float, Tensor]:
        """The best negative log likelihood, and the sorted errors that make intervals conformal."""
        mean, variance = _in_batches(at_each_ridge, x)
        squares = (y - mean).square_().div_(variance)
        noises = squares.mean(0)
        cost, best = ((2 * torch.pi * noises).log() + variance.log_().mean(0) + 1).min(0)
        return float(cost) / 2, (squares[:, best] / noises[best]).sqrt().sort().values

    def error(ours: fastlin.Posterior, theirs: tuple[float, Tensor]) -> float:
        found = ours.predict(x)
        cost = F.gaussian_nll_loss(found.mean, y, found.predictive_variance, full=True)
        low, high = found.interval(0.9)
        width = ((high - low) / 2 / found.predictive_variance.sqrt()).mean()
        quantile = theirs[1][int(0.9 * (size + 1))]
        return max(abs(float(cost) - theirs[0]), abs(float(width / quantile) - 1))

    floor = partial(_in_batches, model, x)
    return Race(partial(posterior.calibrate, (x, y)), plain, floor, error, 0.1)


def _calibrating_classifier(size: int) -> Race:
    model, posterior, moments = _classifier(23, 150, 110, 7)
    x = torch.randn(size, 23)
    y = torch.multinomial((12 * _in_batches(model, x)).softmax(1), 1)[:, 0]

    def plain() -> float:
        """The least cross-entropy over a temperature and a scale, in the probit approximation."""
        logits, variance = _in_batches(moments, x)
        spread = torch.pi / 8 * variance[:, :1] / variance.mean()
        logs = torch.zeros(2, requires_grad=True)
        search = torch.optim.LBFGS([logs], tolerance_change=1e-5, line_search_fn="strong_wolfe")

        def cost() -> Tensor:
            search.zero_grad()
            sharpness, scale = logs.exp()
            found = F.cross_entropy(logits * (sharpness * (1 + scale * spread).rsqrt()), y)
            found.backward()
            return found.detach()

        search.step(cost)
        return float(cost())

    def error(ours: fastlin.Posterior, theirs: float) -> float:
        return abs(float(F.nll_loss(ours.predict(x).probs.log(), y)) - theirs)

    floor = partial(_in_batches, model, x)
    return Race(partial(posterior.calibrate, (x, y)), plain, floor, error, 0.02)


def _saving(size: int) -> Race:
    model, x = perceptron(37, 230, 210, 1), torch.randn(4, 37)
    settings = {"samples": size, "params": "all", "solver": fastlin.SGD(epochs=12)} | _SCALES
    posterior = fastlin.fit(model, (x, _noisy_labels(model, x, _NOISE)), "regression", **settings)
    folder = tempfile.TemporaryDirectory()
    posterior.save(Path(folder.name, "ours"))
    samples = load_file(Path(folder.name, "ours"))["offsets"].clone()

    def written(name: str, write: Callable[[Path], object]) -> Path:
        """A file that a crash cannot leave half written."""
        write(draft := Path(folder.name, "draft"))
        with open(draft, "rb+") as file:
            os.fsync(file.fileno())
        return draft.replace(draft.with_name(name))

    def ours() -> Any:
        posterior.save(path := Path(folder.name, "ours"))
        return fastlin.load(path, model)

    def plain() -> Any:
        return load_file(written("plain", partial(save_file, {"all": samples})))["all"].clone()

    def floor() -> Path:
        return written("floor", lambda path: path.write_bytes(samples.numpy().data))

    def error(loaded: fastlin.Posterior, offsets: Tensor) -> float:
        """Compare the first sample's outputs."""
        weights = weights_of(model)
        parts = offsets[0].split([p.numel() for p in weights.values()])
        moves = {name: t.view_as(p) for (name, p), t in zip(weights.items(), parts, strict=True)}
        output, change = jvp(lambda at: functional_call(model, at, (x,)), (weights,), (moves,))
        return relative_error(loaded.predict(x).samples[0], output + change)

    return Race(ours, plain, floor, error)


_BY_HAND = "the features times a stored root of the covariance"
_FORWARD = "the forward pass"
_GUARDED = (
    "One input's time is Python: checking that the weights are unchanged, locking the model, "
    "putting it in eval mode and back, and looking for NaN. `module()` does less of that. "
)

FEATURES = {
    "predict-mlp": Feature(
        "`predict`, last layer of an MLP",
        partial(_predicting, _regression),
        (1, 210_000),
        "inputs",
        _BY_HAND,
        _FORWARD,
        _GUARDED + "On many inputs, both sides do the same products, and fastlin also keeps the "
        "features, so that `samples` and `covariance` can be read later.",
    ),
    "predict-narrow": Feature(
        "`predict`, last layer of a narrow classifier",
        partial(_predicting, partial(_classifier, 13, 56, 56, 5)),
        (1, 310_000),
        "inputs",
        _BY_HAND,
        _FORWARD,
        _GUARDED + "On many inputs, copying the features, checking them for NaN and keeping them "
        "for `samples` and `covariance` is a large share of so narrow a network's work.",
    ),
    "predict-resnet": Feature(
        "`predict`, last layer of ResNet-18",
        _resnet,
        (1, 43),
        "images",
        _BY_HAND,
        _FORWARD,
        "Nearly all of either side's time is the forward pass. fastlin also checks that every "
        "weight and batch norm is unchanged.",
    ),
    "predict-all": Feature(
        "`predict`, all weights of a regression",
        _all_weights,
        (1, 5300),
        "inputs",
        "`vmap(grad)`, times the stored whitened training rows",
        "a forward pass, a backward pass and a triangular solve in float32",
        "One input's time is mostly Python: the checks, reading autograd's graph, and the sweep "
        "back through it. The kernel and its solve are in float64, so that a small variance "
        "keeps its digits.",
    ),
    "module": Feature(
        "`module()`, last layer of an MLP",
        _module,
        (1, 210_000),
        "inputs",
        _BY_HAND,
        _FORWARD,
        "Both sides do the same products. The module also copies its input, and checks that its "
        "weights are unchanged and that the model still ends in its last layer.",
    ),
    "calibrate-regression": Feature(
        "`calibrate`, a regression",
        _calibrating_regression,
        (170, 53_000),
        "labels",
        "the likelihood at 41 ridges from one eigenbasis, then sorted errors",
        _FORWARD,
        "fastlin also looks for training examples and wild labels, and tests that the mean does "
        "no harm, in float64. On few labels it tunes five more times, to cross-validate.",
    ),
    "calibrate-classifier": Feature(
        "`calibrate`, a classifier",
        _calibrating_classifier,
        (170, 21_000),
        "labels",
        "L-BFGS on a temperature and a scale, in the probit approximation",
        _FORWARD,
        "The time is the search. fastlin tries a grid before it descends, and also finds the best "
        "temperature alone, which it promises to match. Its probabilities take more operations "
        "than a probit.",
    ),
    "save-load": Feature(
        "`save` and `load`, samples of an MLP's weights",
        _saving,
        (3, 430),
        "samples",
        "safetensors with `fsync` and a rename, read back into memory",
        "writing the bytes with `fsync`",
        "fastlin also takes a checksum on writing and on reading. A small file's time is Python: "
        "`load` checks the model's weights against the file, and measures the free memory.",
    ),
}
