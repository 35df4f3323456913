"""Laplace's approximation written out in float64, with the information by brute force."""

import copy

import torch
from torch import distributions as D
from torch import nn
from torch.nn.functional import softplus

#: For each likelihood: the network's outputs, and the function.
TASKS = {
    "poisson": (1, lambda out: D.Poisson(out.exp())),
    "bernoulli": (3, lambda out: D.Bernoulli(logits=out)),
    "negative binomial": (2, lambda out: D.NegativeBinomial(out[:, 0].exp(), logits=out[:, 1])),
    "student": (3, lambda o: D.StudentT(3 + softplus(o[:, 0]), o[:, 1], o[:, 2].exp())),
    "gamma": (2, lambda out: D.Gamma(1 + out[:, 0].exp(), out[:, 1].exp())),
    "categorical": (4, lambda out: D.Categorical(logits=out)),
}


class ZeroInflated(D.Distribution):
    """A family of a user's own, which has only a log probability."""

    arg_constraints = {"gate": D.constraints.unit_interval, "rate": D.constraints.positive}  # noqa: RUF012
    support = D.constraints.nonnegative_integer

    def __init__(self, gate, rate):
        self.gate, self.rate = gate, rate
        super().__init__(rate.shape)

    def log_prob(self, value):
        counted = (-self.gate).log1p() + D.Poisson(self.rate).log_prob(value)
        return counted.logaddexp(self.gate.log()).where(value == 0, counted)


def mixture(out):
    weights, means, scales = out.chunk(3, 1)
    return D.MixtureSameFamily(D.Categorical(logits=weights), D.Normal(means, scales.exp()))


def network(outputs, width=6, dtype=torch.float64):
    torch.manual_seed(outputs)
    inner = [nn.Linear(width, width), nn.Tanh()] * (width > 6)
    layers = nn.Linear(2, width), nn.Tanh(), *inner, nn.Linear(width, outputs)
    return nn.Sequential(*layers).to(dtype)


def information(function, output):
    """The mean outer product of the score, for one example's `output` with one label each."""
    distribution = function(output[None])
    if distribution.has_enumerate_support:
        labels, widths = distribution.enumerate_support(), 1.0
    elif distribution.support.is_discrete:
        rate = -distribution.log_prob(output.new_zeros(())).min()  # if it were a Poisson
        labels, widths = torch.arange(600 + 2 * int(rate)).double(), 1.0
    else:
        free = torch.arange(-9, 9, 0.02).double()
        labels, widths = free.sinh(), 0.02 * free.cosh()
        if not distribution.support.check(torch.tensor(-1.0)).all():
            labels, widths = (4 * free).exp(), 0.08 * (4 * free).exp()
    if labels.ndim == 1:
        labels = labels.view(-1, *[1] * len(distribution.batch_shape))

    def logs(output):
        return function(output[None]).log_prob(labels).reshape(len(labels), -1)

    scores = torch.func.jacfwd(lambda flat: logs(flat.view_as(output)))(output.flatten())
    weights = logs(output).exp() * torch.as_tensor(widths).reshape(-1, 1)
    return torch.einsum("qs,qsi,qsj->ij", weights, scores, scores)


def jacobian(model, x, last_layer=False):
    """The outputs, and their Jacobian (N, C, P)."""
    model, x = copy.deepcopy(model).double(), x.double()
    chosen = dict([*model.named_parameters()][-2 * last_layer :])
    found = torch.func.jacrev(lambda p: torch.func.functional_call(model, p, x).flatten(1))(chosen)
    return model(x).detach(), torch.cat([part.flatten(2) for part in found.values()], 2).detach()


def covariance(model, function, x, test, prior_std, last_layer=False, weights=None):
    """The posterior covariance of the outputs at `test`, (M, M)."""
    outputs, rows = jacobian(model, x, last_layer)
    each = torch.stack([information(function, output) for output in outputs])
    each = each if weights is None else each * weights.view(-1, 1, 1)
    precision = (rows.mT @ each @ rows).sum(0) + torch.eye(rows.shape[2]) / prior_std**2
    new = jacobian(model, test, last_layer)[1].flatten(0, 1)
    return new @ torch.linalg.solve(precision, new.T)
