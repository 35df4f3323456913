"""`linearize`, and fastlin as a back end of other libraries."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import curvlinops
import numpy as np
import torch
from botorch.acquisition import qLogExpectedImprovement
from botorch.models.model import Model
from botorch.posteriors import GPyTorchPosterior
from botorch.sampling import SobolQMCNormalSampler
from gpytorch.distributions import MultivariateNormal
from laplace import Laplace
from laplace.curvature import BackPackGGN
from linear_operator.operators import DenseLinearOperator
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor, nn
from torch.func import functional_call, jacrev, jvp, vjp, vmap
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset
from torch_uncertainty.post_processing import LaplaceApprox

import fastlin
from fastlin.integrations.botorch import FastlinModel
from fastlin.integrations.curvlinops import GGNLinearOperator
from fastlin.integrations.laplace import FastlinGGN
from fastlin.integrations.scipy import gauss_newton
from fastlin.integrations.torch_uncertainty import FastlinPostProcessing

from ...workloads import models
from .feature import Feature, Race
from .gradients import Weights, forward_and_backward, gradient_rows, weights_of

_BATCH, _VECTORS, _TUNING_STEPS = 128, 10, 20
_gradient = partial(forward_and_backward, batch=2 * _BATCH)


def _mlp(inputs: int, width: int, outputs: int) -> nn.Module:
    return models.perceptron(inputs, width, width, outputs, activation=nn.Tanh)


def _labelled(model: nn.Module, count: int, *shape: int) -> tuple[Tensor, Tensor]:
    """Random inputs, and classes that are drawn from the model's own probabilities."""
    x = torch.randn(count, *shape)
    with torch.no_grad():
        return x, torch.multinomial(model(x).softmax(1), 1)[:, 0]


def _batches(x: Tensor, y: Tensor) -> list[tuple[Tensor, Tensor]]:
    return list(zip(x.split(_BATCH), y.split(_BATCH), strict=True))


def _loader(x: Tensor, y: Tensor) -> DataLoader:
    return DataLoader(TensorDataset(x, y), _BATCH)


def _joined(parts: Weights, axes: int) -> Tensor:
    """Tensors that each have `axes` axes before a parameter's own, side by side."""
    return torch.cat([part.flatten(axes) for part in parts.values()], axes)


def _rows(model: nn.Module, weights: Weights, x: Tensor) -> tuple[Tensor, Tensor]:
    """Each example's Jacobian, (N, C, P), and the output."""

    def one(weights: Weights, example: Tensor) -> tuple[Tensor, Tensor]:
        output = functional_call(model, weights, example[None])[0]
        return output, output

    parts, output = vmap(jacrev(one, has_aux=True), (None, 0))(weights, x)
    return _joined(parts, 2), output


def _linearize(size: int) -> Race:
    model, x = models.lenet(10).eval(), torch.randn(size, 1, 28, 28)
    weights = weights_of(model)
    sizes = [p.numel() for p in weights.values()]
    V = torch.randn(_VECTORS, sum(sizes))

    def plain() -> Tensor:
        parts = zip(weights.items(), V.split(sizes, 1), strict=True)
        tangents = {name: part.reshape(-1, *p.shape) for (name, p), part in parts}
        forward = partial(functional_call, model, args=x)
        pull = vjp(forward, weights)[1]
        return _joined(vmap(lambda v: pull(jvp(forward, (weights,), (v,))[1])[0])(tangents), 1)

    return Race(lambda: fastlin.linearize(model, x).jtj(V), plain, partial(_gradient, model, x))


def _laplace_jacobians(size: int) -> Race:
    model, x = _mlp(20, 50, 3), torch.randn(size, 20)
    backend, weights = FastlinGGN(model, "classification"), weights_of(model)
    result = torch.empty(size, 3, sum(p.numel() for p in weights.values()))

    def floor() -> Tensor:
        _gradient(model, x)
        return result.fill_(1)

    return Race(lambda: backend.jacobians(x)[0], lambda: _rows(model, weights, x)[0], floor)


def _laplace_diagonal(size: int) -> Race:
    model = models.lenet(10).eval()
    x, y = _labelled(model, size, 1, 28, 28)

    def diagonal(model: nn.Module, backend: type) -> Tensor:
        la = Laplace(model, "classification", "all", "diag", backend=backend)
        la.fit(_loader(x, y))
        return la.H

    return Race(
        partial(diagonal, model, FastlinGGN),
        partial(diagonal, copy.deepcopy(model), BackPackGGN),
        partial(_gradient, model, x),
    )


def _laplace_posterior(size: int) -> Race:
    model = _mlp(13, 31, 3)
    (x, y), new, weights = _labelled(model, size, 13), torch.randn(37, 13), weights_of(model)

    def ours() -> Tensor:
        la = Laplace(model, "classification", "all", "fastlin")
        la.fit(_loader(x, y))
        la.optimize_prior_precision(n_steps=_TUNING_STEPS)
        return la(new)

    def weighted(x: Tensor) -> Tensor:
        """Rows whose Gram matrix is the Gauss-Newton matrix."""
        rows, output = _rows(model, weights, x)
        probs = output.softmax(1)[..., None]
        return ((rows - probs.mT @ rows) * probs.sqrt()).flatten(0, 1)

    def tuned(eigenvalues: Tensor) -> Tensor:
        """The prior's precision after laplace-torch's steps on the marginal likelihood."""
        log, squares = torch.zeros(1, requires_grad=True), _joined(weights, 0).square().sum()
        optimizer = torch.optim.Adam([log], 0.1)
        for _ in range(_TUNING_STEPS):
            optimizer.zero_grad()
            ((eigenvalues / log.exp()).log1p().sum() + squares * log.exp()).backward()
            optimizer.step()
        return log.detach().exp()

    def plain() -> Tensor:
        rows, output = _rows(model, weights, new)
        rows, seen = rows.flatten(0, 1), torch.cat([weighted(x) for x, _ in _loader(x, y)])
        few = len(seen) < seen.shape[1]
        values, vectors = torch.linalg.eigh(seen @ seen.T if few else seen.T @ seen)
        prior = tuned(values := values.clamp_min(0))
        variance = ((rows @ seen.T if few else rows) @ vectors).square() @ (1 / (values + prior))
        variance = (rows.square().sum(1) - variance) / prior if few else variance
        return (output / (1 + torch.pi / 8 * variance.view_as(output)).sqrt()).softmax(1)

    def floor() -> None:
        for part in (*(x for x, _ in _loader(x, y)), new):
            _gradient(model, part)

    return Race(ours, plain, floor, tolerance=1e-4)


def _curvlinops(size: int) -> Race:
    model = models.resnet((1, 1), False, 7, False, base=12).eval()
    x, y = _labelled(model, size, 3, 14, 14)
    arguments = model, nn.CrossEntropyLoss(), list(model.parameters()), _batches(x, y)
    V = torch.randn(sum(p.numel() for p in model.parameters()), _VECTORS)
    return Race(
        lambda: GGNLinearOperator(*arguments) @ V,
        lambda: curvlinops.GGNLinearOperator(*arguments, check_deterministic=False) @ V,
        partial(_gradient, model, x),
    )


def _scipy(size: int) -> Race:
    model = _mlp(23, 90, 5)
    (x, y), parameters = _labelled(model, size, 23), list(model.parameters())
    sizes = [p.numel() for p in parameters]
    start = torch.randn(sum(sizes)).numpy()

    def largest(operator: LinearOperator) -> np.ndarray:
        return eigsh(operator, 3, v0=start, return_eigenvectors=False)

    def plain() -> np.ndarray:
        """J'u is linear in u, so its graph gives J v without another forward pass."""
        output = model(x)
        u, probs = torch.zeros_like(output, requires_grad=True), output.detach().softmax(1)
        pulled = torch.autograd.grad(output, parameters, u, create_graph=True)

        def product(vector: np.ndarray) -> np.ndarray:
            parts = zip(torch.from_numpy(vector).split(sizes), parameters, strict=True)
            tangents = [part.view_as(p) for part, p in parts]
            moved = probs * torch.autograd.grad(pulled, u, tangents, retain_graph=True)[0]
            moved = (moved - probs * moved.sum(1, True)) / size
            found = torch.autograd.grad(output, parameters, moved, retain_graph=True)
            return torch.cat([part.flatten() for part in found]).numpy()

        return largest(LinearOperator((len(start), len(start)), product, dtype=np.float32))

    return Race(
        lambda: largest(gauss_newton(model, (x, y), nn.CrossEntropyLoss())),
        plain,
        partial(_gradient, model, x),
    )


def _torch_uncertainty(size: int) -> Race:
    model = _mlp(47, 190, 10)
    with torch.no_grad():
        model[-1].weight *= 10
        train, held_out, test = (_labelled(model, n, 47) for n in (size, max(size // 4, 200), 500))
        model[-1].weight *= 3  # now it is overconfident, so that doing nothing would fail

    def ours() -> Tensor:
        step = FastlinPostProcessing(model, train_data=_loader(*train))
        step.fit(_loader(*held_out))
        return step(test[0])

    def plain() -> Tensor:
        step = LaplaceApprox("classification", model)
        step.fit(_loader(*train))
        return step(test[0]).log()

    @torch.no_grad()
    def floor() -> None:
        for x, _ in (*_loader(*train), test):
            model(x)

    def excess_loss(ours: Tensor, plain: Tensor) -> float:
        return max(0.0, float(cross_entropy(ours, test[1]) / cross_entropy(plain, test[1])) - 1)

    return Race(ours, plain, floor, excess_loss, 0.02)


class _Surrogate(Model):
    """A linearised network of one output, as a Gaussian process with its tangent kernel."""

    num_outputs = 1

    def __init__(self, model: nn.Module, x: Tensor, y: Tensor, prior: float, noise: float) -> None:
        super().__init__()
        self._gradients = partial(gradient_rows, model, weights_of(model))
        rows, output = self._gradients(x)
        kernel = rows @ rows.T + (noise / prior) ** 2 * torch.eye(len(x))
        both = torch.cat((rows, y - output), 1)
        white = torch.linalg.solve_triangular(torch.linalg.cholesky(kernel), both, upper=False)
        self._seen, self._prior = white[:, :-1].T.contiguous(), prior
        self._mean = self._seen @ white[:, -1]

    def posterior(self, X: Tensor, **_: Any) -> GPyTorchPosterior:
        rows, output = (t.unflatten(0, X.shape[:-1]) for t in self._gradients(X.flatten(0, -2)))
        seen = rows @ self._seen
        covariance = DenseLinearOperator(self._prior**2 * (rows @ rows.mT - seen @ seen.mT))
        return GPyTorchPosterior(MultivariateNormal(output[..., 0] + rows @ self._mean, covariance))


def _botorch(size: int) -> Race:
    model, x = _mlp(6, 50, 1).double(), torch.rand(90, 6, dtype=torch.float64)
    y, prior, noise = (3 * x).sin().sum(1, True) / 6, 1.0, 0.1
    posterior = fastlin.fit(model, (x, y), "regression", prior_std=prior, noise_std=noise)
    sets = torch.rand(size, 2, 6, dtype=torch.float64)

    def value_and_gradient(surrogate: Model) -> Callable[[], Tensor]:
        sampler = SobolQMCNormalSampler(torch.Size([512]), seed=0)
        acquisition = qLogExpectedImprovement(surrogate, y.median(), sampler)

        def run() -> Tensor:
            values = acquisition(X := sets.clone().requires_grad_())
            gradient = torch.autograd.grad(values.sum(), X)[0]
            return torch.cat((values.detach(), gradient.flatten()))

        return run

    class Direct(Model):
        """The network's own output as the mean, with a fixed covariance."""

        num_outputs = 1

        def posterior(self, X: Tensor, **_: Any) -> GPyTorchPosterior:
            covariance = DenseLinearOperator(torch.eye(2).to(X).expand(len(X), 2, 2))
            return GPyTorchPosterior(MultivariateNormal(model(X)[..., 0], covariance))

    surrogates = FastlinModel(posterior), _Surrogate(model, x, y, prior, noise), Direct()
    return Race(*map(value_and_gradient, surrogates), tolerance=1e-6)


_ONE_GRADIENT = "one forward and backward pass"
_CHECKS = "tests that the examples are independent, and compares its Jacobian with autograd's"

FEATURES = {
    "linearize": Feature(
        "`linearize`, and `jtj` with 10 vectors, LeNet",
        _linearize,
        (3, 230),
        "images",
        "`vmap` over `jvp` and `vjp`",
        _ONE_GRADIENT,
        f"Every call {_CHECKS}, which is most of a small one. Later products repeat none of that.",
    ),
    "laplace-jacobians": Feature(
        "`FastlinGGN.jacobians`, MLP",
        _laplace_jacobians,
        (16, 2300),
        "rows",
        "`vmap(jacrev)`, which beats laplace-torch's own",
        f"{_ONE_GRADIENT}, and writing the result",
        "A small batch is bound by Python: guarding the model's state, and reading its graph.",
    ),
    "laplace-diagonal": Feature(
        "laplace-torch's diagonal fit with `FastlinGGN`, LeNet",
        _laplace_diagonal,
        (19, 450),
        "images",
        "its fastest back end, `BackPackGGN`",
        _ONE_GRADIENT,
        f"Each class takes a backward pass, as in BackPACK. A new back end also {_CHECKS}.",
    ),
    "laplace-posterior": Feature(
        "`FastlinLaplace`: a fit, tuning its prior, and a prediction, MLP",
        _laplace_posterior,
        (70, 2900),
        "rows",
        "`vmap(jacrev)`, and a float32 `eigh` of the smaller Gram matrix",
        _ONE_GRADIENT,
        "It sums and decomposes the matrix in float64. A small fit is mostly choosing a solver, "
        "checking against autograd, and laplace-torch's own steps of tuning.",
    ),
    "curvlinops": Feature(
        "curvlinops: a new `GGNLinearOperator` times 10 columns, ResNet",
        _curvlinops,
        (5, 170),
        "images",
        "curvlinops' own, with its check turned off",
        _ONE_GRADIENT,
        f"A new operator {_CHECKS}. It also writes out the Jacobians, for later products.",
    ),
    "scipy": Feature(
        "SciPy: `eigsh` of a new `gauss_newton`, MLP",
        _scipy,
        (110, 3700),
        "rows",
        "a `LinearOperator` that keeps autograd's graph",
        _ONE_GRADIENT,
        "With one vector at a time, both sides do the same matrix products. fastlin also checks "
        "the first batch against autograd, and the weights before every product.",
    ),
    "torch-uncertainty": Feature(
        "torch-uncertainty: `FastlinPostProcessing`, fitted and applied, MLP",
        _torch_uncertainty,
        (310, 9000),
        "rows",
        "its own `LaplaceApprox`, a Kronecker posterior; the test losses are compared",
        "the loader, and the forward passes",
        "It fits a posterior, and then searches for the scales that suit the held-out data.",
    ),
    "botorch": Feature(
        "BoTorch: `qLogExpectedImprovement` and its gradient, MLP",
        _botorch,
        (5, 430),
        "pairs of points",
        "a BoTorch model on `vmap(grad)`",
        "the same acquisition on the network's output, with a fixed covariance",
        "A prediction keeps no graph, so its gradient runs the model again. It also forms a root "
        "of the covariance, which avoids cancellation but takes more matrix products.",
    ),
}
