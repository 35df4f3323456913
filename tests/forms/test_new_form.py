"""A form needs nothing outside its own file. Here are a new subspace and a new distribution."""

from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn

import fastlin
from fastlin._forms import Distribution, Form, Full, Subspace
from fastlin._kernels import fill_normal
from fastlin._solvers import Solver, scales
from fastlin._solvers.accumulator import Accumulator, Solution
from fastlin._solvers.exact import Solved
from fastlin._solvers.update import updated
from fastlin.integrations.botorch import FastlinModel
from tests.helpers.support import assert_close, choices, dense_jacobian

PRIOR, NOISE = 0.5, 0.2


@dataclass(frozen=True)
class EveryOther(Subspace):
    """A subnetwork: the weights at even places vary, and the rest are fixed."""

    @property
    def size(self):
        return (self.n_params + 1) // 2

    def project_rows(self, rows):
        return rows[:, ::2].contiguous()

    def lift(self, coordinates):
        offsets = coordinates.new_zeros(len(coordinates), self.n_params)
        offsets[:, ::2] = coordinates
        return offsets

    def state_dict(self):
        return {"parameters": self.n_params}, {}

    @classmethod
    def from_state_dict(cls, saved, tensors, placed):
        return cls(saved["parameters"])


class SubnetworkSolver(Solver):
    def _start(self, J, prior, workload, checkpoint):
        accumulator = Accumulator.empty(J, EveryOther(J.n_params), self, prior, workload.budget)
        accumulator.add_pass(replace(workload, purpose="rows"))
        return Solved("Subnetwork", J, accumulator.finish())

    @staticmethod
    def reference(rows, residuals):
        """The mean and the covariance of all the weights."""
        lift = torch.eye(rows.shape[1], dtype=rows.dtype)[::2]
        own = rows @ lift.T
        covariance = (own.T @ own / NOISE**2 + lift @ lift.T / PRIOR**2).inverse()
        return lift.T @ covariance @ own.T @ residuals / NOISE**2, lift.T @ covariance @ lift


@dataclass(frozen=True, kw_only=True)
class Diagonal(Distribution):
    """Independent weights of mean zero, from the diagonal of J'J."""

    diagonal: torch.Tensor

    def mean(self):
        return None

    def root(self, rows):
        return rows * self.scales.noise_std / (self.diagonal + self.scales.ridge).sqrt()

    def draws(self):
        fill_normal(white := self.diagonal.new_empty(self.shard.samples, self.size), self.seed, 1.0)
        yield self.root(white)

    def noises(self, mean_variance):
        return torch.tensor([self.fitted_scales.noise_std**2], dtype=torch.float64)

    def to(self, device):
        return replace(self, diagonal=self.diagonal.to(device))

    def state_dict(self):
        return {}, {"diagonal": self.diagonal}

    @classmethod
    def from_state_dict(cls, saved, tensors, placed, **fields):
        return cls(**fields, diagonal=placed(tensors["diagonal"]))


@updated.register
def add_squares(earlier: Diagonal, subspace, J, workload, *_):
    blocks = J.blocks(replace(workload, purpose="rows"))
    squares = sum(
        rows.square().sum(0) for block in blocks for rows in block.jacobian.dense_chunks()
    )
    return Solution(Form(subspace, replace(earlier, diagonal=earlier.diagonal + squares)), 0.0, {})


class DiagonalSolver(Solver):
    def _start(self, J, prior, workload, checkpoint):
        fields = scales.distribution_fields(J, prior, prior.given(), J.n_params)
        empty = Diagonal(**fields, diagonal=torch.zeros(J.n_params, dtype=J.dtype))
        return Solved("Diagonal", J, add_squares(empty, Full(J.n_params), J, workload))

    @staticmethod
    def reference(rows, residuals):
        precisions = rows.square().sum(0) / NOISE**2 + 1 / PRIOR**2
        return 0 * precisions, precisions.reciprocal().diag()


@pytest.mark.parametrize("solver", [SubnetworkSolver(), DiagonalSolver()], ids=type)
@pytest.mark.parametrize("names", [None, ["2.weight", "2.bias"]], ids=["all", "last layer"])
def test_it_does_all_that_a_posterior_does(solver, names, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)).double()
    x, y, new = (torch.randn(20, n, dtype=torch.float64) for n in (3, 2, 3))
    (output, rows), (at_new, new_rows) = (dense_jacobian(model, t, names) for t in (x, new))

    def check(found_mean, found_variance, count):
        mean, covariance = solver.reference(rows[: 2 * count], (y - output)[:count].flatten())
        covariance = new_rows @ covariance @ new_rows.T
        assert_close(found_mean, at_new + (new_rows @ mean).view(20, 2), 1e-10)
        assert_close(found_variance, covariance.diagonal().view(20, 2), 1e-9)
        return covariance

    settings = {"prior_std": PRIOR, "noise_std": NOISE, "batch_size": 6, "samples": 2000}
    data = x[:12], y[:12]
    posterior = fastlin.fit(
        model, data, "regression", params=names or "all", solver=solver, **settings
    )
    prediction = posterior.predict(new)
    assert_close(prediction.covariance, check(prediction.mean, prediction.variance, 12), 1e-10)
    assert_close(prediction.samples.var(0), prediction.variance, 0.15)
    assert torch.autograd.gradcheck(
        lambda x: (p := posterior.predict(x)).mean + p.variance, new[:2].clone().requires_grad_()
    )

    conditioned = FastlinModel(posterior).condition_on_observations(x[12:], y[12:]).posterior(new)
    check(conditioned.mean, conditioned.variance, 20)
    module = posterior.update((x[12:], y[12:])).module()
    check(*module(new)[:2], 20)
    assert choices(module)["module"] == ["eager" if names is None else "plain"]

    posterior.calibrate((new, 3 * y)).save(tmp_path / "posterior")
    loaded = fastlin.load(tmp_path / "posterior", model)
    assert loaded.prior_std == posterior.prior_std != PRIOR
    assert_close(loaded.predict(new).variance, posterior.predict(new).variance, 1e-12)
