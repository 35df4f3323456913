"""The dense Gaussian process that every solver should agree with."""

import torch
from torch import nn

from tests.helpers.support import dense_jacobian


def stacked(model, batches, names=None):
    """The outputs and the Jacobian of all the batches."""
    outputs, rows = zip(*(dense_jacobian(model, x, names) for x, _ in batches), strict=True)
    return torch.cat([output.flatten() for output in outputs]), torch.cat(rows)


def posterior_at(model, batches, x, prior_std, noise_std, names=None, regression=True):
    """The mean, (M,), and the covariance, (M, M), of the outputs at `x`."""
    fitted, J = stacked(model, batches, names)
    output, new = dense_jacobian(model, x, names)
    kernel = prior_std**2 * J @ J.T + noise_std**2 * torch.eye(len(J), dtype=J.dtype)
    cross = prior_std**2 * new @ J.T
    gain = cross @ torch.linalg.pinv(kernel, rtol=1e-13, hermitian=True)
    targets = torch.cat([y.flatten() for _, y in batches]) - fitted if regression else 0 * fitted
    return output.flatten() + gain @ targets, prior_std**2 * new @ new.T - gain @ cross.T


def small_job(examples=6, outputs=2, batch=2, hidden=24, inputs=12):
    """With the defaults, even the last layer has more columns than rows, well conditioned."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, outputs)).double()
    x, y = 2 * torch.randn(examples, inputs).double(), torch.randn(examples, outputs).double()
    batches = list(zip(x.split(batch), y.split(batch), strict=True))
    return model, batches, 2 * torch.randn(3, inputs).double()


NAMES = {"all": None, "last_layer": ["2.weight", "2.bias"]}
