"""A small MLP's regression: a default fit and its predictions, and the same in plain PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

import fastlin


class Problem(NamedTuple):
    model: nn.Module
    x: Tensor
    y: Tensor
    queries: Tensor


def problem(rows: int = 2000, queries: int = 10_000, noise: float = 0.1) -> Problem:
    """A 7-80-72-1 network, trained on `rows` noisy labels of a smooth function."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        x = torch.randn(rows + queries, 7)
        y = x[:, :1].sin() * x[:, 1:2] + (x[:, 2:3] + x[:, 3:4]).tanh() + 0.2 * x[:, 4:5] ** 2
        y = y[:rows] + noise * torch.randn(rows, 1)
        layers = nn.Linear(7, 80), nn.ReLU(), nn.Linear(80, 72), nn.ReLU(), nn.Linear(72, 1)
    model = nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(200):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x[:rows]), y).backward()
        optimizer.step()
    return Problem(model, x[:rows], y, x[rows:])


def with_fastlin(job: Problem) -> tuple[Tensor, Tensor, float, float]:
    """The queries' means and variances, and the prior_std and noise_std that the fit chose."""
    posterior = fastlin.fit(job.model, (job.x, job.y), "regression", progress=False)
    prediction = posterior.predict(job.queries)
    return prediction.mean, prediction.variance, posterior.prior_std, posterior.noise_std


def with_vmap(
    job: Problem, prior_std: float, noise_std: float, batch_size: int = 1000
) -> tuple[Tensor, Tensor]:
    """The same means and variances from `vmap(grad)` and a Cholesky factor, given the scales."""
    weights = {name: p.detach() for name, p in job.model.named_parameters()}

    def output(weights: dict[str, Tensor], x: Tensor) -> Tensor:
        return functional_call(job.model, weights, (x[None],))[0, 0]

    def rows(x: Tensor) -> Tensor:
        gradients = vmap(grad(output), in_dims=(None, 0))(weights, x)
        return torch.cat([g.flatten(1) for g in gradients.values()], 1)

    with torch.no_grad():
        J = rows(job.x)
        ridge = (noise_std / prior_std) ** 2 * torch.eye(len(J))
        factor, failed = torch.linalg.cholesky_ex(J @ J.T + ridge)
        if failed:
            J = J.double()
            factor = torch.linalg.cholesky(J @ J.T + ridge)
        alpha = torch.cholesky_solve((job.y - job.model(job.x)).to(J), factor)
        means, variances = [], []
        for x in job.queries.split(batch_size):
            z = rows(x).to(J)
            k = J @ z.T
            whitened = torch.linalg.solve_triangular(factor, k, upper=False)
            means.append(job.model(x) + k.T @ alpha)
            variances.append(prior_std**2 * (z.square().sum(1) - whitened.square().sum(0)))
    return torch.cat(means), torch.cat(variances)[:, None]
