"""`fit` under each task, at its defaults and with the one-pass solvers.

The plain way chooses any scale that fastlin does, by the textbook method. The two priors must be
close, and the variances are then compared at fastlin's scales. The noises are not compared, as the
plain way's is a leave-one-out error, which includes the weights' uncertainty.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Poisson

import fastlin

from ...workloads.models import lenet, perceptron
from .feature import Feature, Race, relative_error
from .gradients import forward_and_backward, gradient_rows, layer_factors, layer_kernel, weights_of

#: The factor by which the two ways' priors may differ. Their methods do.
_PRIORS_APART = 1.5
#: The labels that a regression's scales are chosen from, as in fastlin.
_SAMPLED = 1024
_QUERIES = 7
_backward = partial(forward_and_backward, batch=2048)


class Plain(NamedTuple):
    """A plain fit: its scales, and the variance at some inputs for any prior_std and noise_std."""

    prior_std: float
    noise_std: float
    variance: Callable[[Tensor, float, float], Tensor]


@torch.no_grad()
def _noisy(model: nn.Module, x: Tensor) -> Tensor:
    output = model(x)
    return output + 0.3 * output.std(0) * torch.randn_like(output)


@torch.no_grad()
def _forward(model: nn.Module, x: Tensor, size: int = 2048) -> Tensor:
    return torch.cat([model(part) for part in x.split(size)])


def _features(model: nn.Sequential, x: Tensor, size: int = 2048) -> Tensor:
    """The last layer's inputs, and a one for its bias."""
    return nn.functional.pad(_forward(model[:-1], x, size), (0, 1), value=1.0)


@torch.no_grad()
def _rows(model: nn.Module, x: Tensor) -> Tensor:
    """Each example's gradient of the sum of its outputs."""
    return gradient_rows(model, weights_of(model), x)[0]


def _gram(rows: Tensor) -> Tensor:
    """The rows' J'J. Its small eigenvalues set the variance, so it takes float64."""
    gram = rows.new_zeros(2 * rows.shape[1:], dtype=torch.float64)
    for part in map(Tensor.double, rows.split(2048)):
        gram.addmm_(part.T, part)
    return gram


def _factor(gram: Tensor, prior_std: float, noise_std: float) -> Tensor:
    ridged = gram.to(torch.float64, copy=True)
    ridged.diagonal().add_((noise_std / prior_std) ** 2)
    return torch.linalg.cholesky(ridged)


def _in_weights(gram: Tensor, rows: Callable[[Tensor], Tensor], *scales: float) -> Plain:
    """Factorise J'J at these scales. `rows` gives the J of new inputs."""

    def variance(x: Tensor, prior_std: float, noise_std: float) -> Tensor:
        factor, z = _factor(gram, prior_std, noise_std), rows(x).double()
        whitened = torch.linalg.solve_triangular(factor, z.T, upper=False)
        return noise_std**2 * whitened.square().sum(0)

    _factor(gram, *scales)
    return Plain(*scales, variance)


def _in_labels(
    model: nn.Sequential, held: list[Tensor], kernel: Tensor, left: Tensor, *scales: float
) -> Plain:
    """Factorise the `kernel` of the `held` factors, and solve for what the network has `left`."""

    def variance(x: Tensor, prior_std: float, noise_std: float) -> Tensor:
        factor, z = _factor(kernel, prior_std, noise_std), layer_factors(model, x)[0]
        crossed, own = (layer_kernel(rows, z).double() for rows in (held, z))
        whitened = torch.linalg.solve_triangular(factor, crossed, upper=False)
        return prior_std**2 * (own.diagonal() - whitened.square().sum(0))

    torch.cholesky_solve(left.double(), _factor(kernel, *scales))
    return Plain(*scales, variance)


def _by_evidence(kernel: Tensor, targets: Tensor) -> tuple[float, float]:
    """The prior_std and noise_std that make the `targets` (M, C) likeliest, on a grid of ridges.

    That noise may be near zero, so it is raised to the least leave-one-out error.
    """
    centred = kernel.double() - kernel.mean(0) - kernel.mean(1, True) + kernel.mean()
    values, vectors = (part[..., 1:] for part in torch.linalg.eigh(centred))  # less the mean's
    turned = (targets - targets.mean(0)).T.double() @ vectors
    ridges = values.mean() * torch.logspace(-5, 2, 57, dtype=torch.float64)
    spectra = values.clamp_min(0) + ridges[:, None]
    priors = (turned.square().mean(0) / spectra).mean(1)
    best = (priors.log() + spectra.log().mean(1)).argmin()
    errors = (turned[:, None] / spectra) @ vectors.T / (spectra.reciprocal() @ vectors.square().T)
    noise = errors.square().mean((0, 2)).min().maximum((priors * ridges)[best])
    return float(priors[best].sqrt()), float(noise.sqrt())


def _error(queries: Tensor, posterior: fastlin.Posterior, plain: Plain) -> float:
    """The error in the variance at `queries`; or infinity if the priors are not alike."""
    scales = posterior.prior_std, posterior.noise_std
    if not 1 / _PRIORS_APART < posterior.prior_std / plain.prior_std < _PRIORS_APART:
        return math.inf
    variance = posterior.predict(queries).variance
    wanted = plain.variance(queries, *scales).view(len(queries), -1)
    if wanted.shape != variance.shape:  # each output has its own factor on the same variance
        gains = (variance / wanted).mean(0)
        wanted = wanted * gains / gains.mean()
    return relative_error(variance, wanted)


def _race(
    model: nn.Module,
    x: Tensor,
    ours: Callable[[], fastlin.Posterior],
    plain: Callable[[], Plain],
    floor: Callable[[nn.Module, Tensor], object],
    tolerance: float = 2e-3,
) -> Race:
    error = partial(_error, torch.randn(_QUERIES, *x.shape[1:]))
    return Race(ours, plain, partial(floor, model, x), error, tolerance)


def _regression(widths: tuple[int, ...], tolerance: float, rows: int) -> Race:
    model, x = perceptron(*widths), torch.randn(rows, widths[0])
    y = _noisy(model, x)

    def plain() -> Plain:
        held, output = layer_factors(model, x)
        kernel, left, some = layer_kernel(held, held), y - output, slice(_SAMPLED)
        layers = zip(model[::2], held[::2], held[1::2], strict=True)
        with torch.no_grad():  # J times the trained weights
            trained = sum((f(h[some, :-1]) * g[some]).sum(1, True) for f, h, g in layers)
        scales = _by_evidence(kernel[some, some], left[some] + trained)
        return _in_labels(model, held, kernel, left, *scales)

    ours = partial(fastlin.fit, model, (x, y), "regression")
    return _race(model, x, ours, plain, _backward, tolerance)


def _many_outputs(rows: int) -> Race:
    model, x = perceptron(12, 90, 110, 20), torch.randn(rows, 12)
    y = _noisy(model, x)

    def plain() -> Plain:
        held, _ = layer_factors(model, x[:_SAMPLED])
        _, noise_std = _by_evidence(layer_kernel(held, held), y[:_SAMPLED])
        gram = _gram(features := _features(model, x))
        scales = float((y.var(0).mean() * rows / gram.trace()).sqrt()), noise_std
        left = y - model[-1](features[:, :-1]).detach()
        torch.cholesky_solve((features.T @ left).double(), _factor(gram, *scales))
        return _in_weights(gram, partial(_features, model), *scales)

    ours = partial(fastlin.fit, model, (x, y), "regression", params="last_layer")
    return _race(model, x, ours, plain, _forward, 0.02)


def _classifier(
    build: Callable[[], nn.Sequential], shape: tuple[int, ...], size: int, rows: int
) -> Race:
    """`size` is the batch size at which the plain forward pass is quickest."""
    model, x = build().eval(), torch.randn(rows, *shape)

    def plain() -> Plain:
        gram = sum(_gram(_features(model, part, size)) for part in x.split(size))
        prior_std = float(rows / gram.trace()) ** 0.5
        return _in_weights(gram, partial(_features, model), prior_std, 0.1)

    ours = partial(fastlin.fit, model, (x, torch.randint(10, (rows,))), "classification")
    return _race(model, x, ours, plain, partial(_forward, size=size))


def _sketch(rows: int) -> Race:
    model, x = perceptron(7, 110, 90, 1), torch.randn(rows, 7)
    y, scales = _noisy(model, x), {"prior_std": 0.05, "noise_std": 0.1}

    def plain() -> Plain:
        held, output = layer_factors(model, x)
        return _in_labels(model, held, layer_kernel(held, held), y - output, *scales.values())

    ours = partial(fastlin.fit, model, (x, y), "regression", solver=fastlin.Sketch(1024), **scales)
    return _race(model, x, ours, plain, _backward, 0.1)


def _poisson(rows: int) -> Race:
    model, x, prior_std = perceptron(7, 22, 18, 1), torch.randn(rows, 7), 0.3
    y = torch.poisson(_forward(model, x).exp())

    def plain() -> Plain:
        parts = (_rows(model, part) * (_forward(model, part) / 2).exp() for part in x.split(2048))
        return _in_weights(sum(map(_gram, parts)), partial(_rows, model), prior_std, 1.0)

    def ours() -> fastlin.Posterior:
        settings = {"solver": fastlin.Exact(), "prior_std": prior_std}
        return fastlin.fit(model, (x, y), lambda out: Poisson(out.exp()), **settings)

    return _race(model, x, ours, plain, _backward)


def _categorical(rows: int) -> Race:
    classes = 7
    model, x = perceptron(30, 70, 50, classes), torch.randn(rows, 30)
    labels = torch.randint(classes, (rows,))

    def jacobian(x: Tensor) -> Tensor:
        return torch.kron(_features(model, x), torch.eye(classes))

    @torch.no_grad()
    def plain() -> Plain:
        features, gram = _features(model, x), 0
        for part in features.split(2048):
            p, part = model[-1](part[:, :-1]).double().softmax(1), part.double()
            spread = (part[:, :, None] * p[:, None]).flatten(1)
            own = (part.T @ spread).view(len(part.T), -1, classes)
            gram += own.diag_embed().transpose(1, 2).flatten(2).flatten(0, 1) - spread.T @ spread
        values = torch.linalg.eigvalsh(gram).clamp_min(0)
        squares = float(sum(p.square().sum() for p in model[-1].parameters()))
        precision = 1.0
        for _ in range(30):  # MacKay's fixed point
            precision = float((values / (values + precision)).sum()) / squares
        return _in_weights(gram, jacobian, precision**-0.5, 1.0)

    ours = partial(fastlin.fit, model, (x, labels), lambda out: Categorical(logits=out))
    return _race(model, x, ours, plain, _forward)


_KERNEL = (
    "the layer-wise kernel, evidence and leave-one-out by one eigendecomposition, and Cholesky"
)
_FEATURES = "the features' Gram matrix, and Cholesky"
_FORWARD, _BACKWARD = "a forward pass", "a forward and a backward pass"
_SET_UP = (
    "A small fit is mostly set-up: trials that the data can be cut into batches, reading the "
    "model's graph, and the check against autograd."
)
_GRAM = "A large fit is mostly the float64 Gram matrix, either way."
_ONLY_MLPS = "The plain way writes out no gradient, by algebra that suits only linear layers."
_TRIALS = "The user's function has trials too."
_VALIDATES = (
    "fastlin also tests its scales on held-out blocks of rows, and looks for "
    "copies, outliers and uneven noise."
)

FEATURES = {
    "fit-kernel": Feature(
        "`fit`, regression over all 6,545 weights of an MLP",
        partial(_regression, (7, 80, 72, 1), 2e-3),
        (101, 601),
        "rows",
        _KERNEL,
        _BACKWARD,
        f"Both ways take one eigendecomposition. {_VALIDATES} {_SET_UP}",
    ),
    "fit-wide": Feature(
        "`fit`, regression over all 310,801 weights of an MLP, which are sketched",
        partial(_regression, (9, 600, 506, 1), 0.1),
        (31, 211),
        "rows",
        _KERNEL,
        _BACKWARD,
        "The default sketches the gradients of a network this large, which touches every weight "
        f"for each row. {_ONLY_MLPS} {_VALIDATES} {_SET_UP}",
    ),
    "fit-outputs": Feature(
        "`fit`, regression over the last layer of an MLP with 20 outputs",
        _many_outputs,
        (101, 2003),
        "rows",
        f"evidence and leave-one-out on one layer-wise kernel; then {_FEATURES}",
        _FORWARD,
        "fastlin chooses a noise for each output, from the whole network's gradients of eight of "
        f"them, where the plain way takes one gradient and one noise. {_VALIDATES}",
    ),
    "fit-classifier": Feature(
        "`fit`, last layer of an MLP classifier",
        partial(_classifier, partial(perceptron, 30, 200, 140, 10), (30,), 2048),
        (257, 60_013),
        "rows",
        _FEATURES,
        _FORWARD,
        f"A large fit is the forward pass and the float64 Gram matrix, either way. {_SET_UP}",
    ),
    "fit-cnn": Feature(
        "`fit`, last layer of LeNet-5",
        partial(_classifier, partial(lenet, 10), (1, 28, 28), 128),
        (65, 4001),
        "images",
        _FEATURES,
        _FORWARD,
        f"A large fit is nearly all the forward pass, either way. {_SET_UP}",
    ),
    "fit-sketch": Feature(
        "`fit` with `Sketch(1024)` and given scales, all 10,961 weights of an MLP",
        _sketch,
        (101, 2503),
        "rows",
        "the layer-wise kernel, and Cholesky",
        _BACKWARD,
        f"A large fit is hashing the rows, and the sketch's eigendecomposition. {_ONLY_MLPS} "
        f"{_SET_UP}",
    ),
    "fit-poisson": Feature(
        "`fit` with `Exact` and a given prior, Poisson counts, all 609 weights of an MLP",
        _poisson,
        (101, 20_011),
        "rows",
        "`vmap(grad)` times the root of the rate, and Cholesky",
        _BACKWARD,
        f"{_GRAM} {_SET_UP} {_TRIALS}",
    ),
    "fit-categorical": Feature(
        "`fit` with a function to a `Categorical`, last layer of an MLP",
        _categorical,
        (101, 20_011),
        "rows",
        "the softmax's Gauss-Newton matrix, the evidence from its eigenvalues, and Cholesky",
        _FORWARD,
        f"{_GRAM} {_SET_UP} {_TRIALS}",
    ),
}
