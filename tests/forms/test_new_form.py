"""A solver and a form need nothing outside their own file: here, a diagonal posterior."""

from dataclasses import dataclass, replace

import torch
from torch import nn

import fastlin
from fastlin._forms import Form, Moments, Scales
from fastlin._runtime.ranks import Shard
from fastlin._solvers import Run, Solver, State, Steps, scales
from fastlin._solvers.state import new_offsets, reserve
from tests.helpers.support import assert_close, dense_jacobian


@dataclass(frozen=True, kw_only=True)
class Diagonal(Form):
    """Independent offsets of mean zero, from the diagonal of J'J."""

    exact = True

    diagonal: torch.Tensor

    def factor_of(self, rows):
        return rows * self.scales.noise_std / (self.diagonal + self.scales.ridge).sqrt()

    def planned(self, workload):
        return replace(workload, purpose="rows")

    def moments(self, jacobian, jointly):
        output = jacobian.output
        variance = torch.cat([self.factor_of(rows) for rows in jacobian.dense_chunks()])
        variance = variance.square().sum(1)
        zeros = torch.zeros_like(output)
        return Moments(output, zeros[None], zeros, variance.view_as(output), exact=True)

    def differentiated(self, output, cotangents):
        return self.diagonal.new_zeros(0, self.n_params), output.new_zeros(0, *output.shape)

    def candidates(self, jacobian):
        variance = self.moments(jacobian, False).variance.view(1, -1)
        return slice(None), 0 * variance, variance

    def noises(self, mean_variance):
        return torch.tensor([self.fitted_scales.noise_std**2], dtype=torch.float64)

    def rescaled(self, factor, noise_std):
        return replace(self, calibrated=Scales(factor * self.fitted_scales.prior_std, noise_std))

    def to(self, device):
        return replace(self, diagonal=self.diagonal.to(device))

    def state_dict(self):
        own = [self.shard.samples, self.seed, self.fitted_scales, self.scales]
        return {"diagonal": own}, {"diagonal": self.diagonal}

    @classmethod
    def from_state_dict(cls, header, tensors, ranks, placed):
        if "diagonal" not in header:
            return None
        (samples, seed, fitted, present), diagonal = header["diagonal"], placed(tensors["diagonal"])
        return cls(
            shard=Shard(ranks, samples),
            n_params=len(diagonal),
            seed=seed,
            fitted_scales=Scales(*fitted),
            calibrated=Scales(*present),
            has_targets=header["fitted"]["task"] == "regression",
            diagonal=diagonal,
        )


class DiagonalSolver(Solver):
    def _start(self, J, prior, workload, checkpoint):
        return DiagonalRun(J, prior, reserve(J, replace(workload, purpose="rows"), 1))


class DiagonalRun(Run):
    epochs = 1

    def __init__(self, J, prior, workload):
        self.J, self.prior, self.workload = J, prior, workload
        self.state = State("Diagonal", new_offsets(J).zero_(), J.shard, prior.given())

    def steps(self, epochs):
        for block in self.J.blocks(self.workload, self.state.batch):
            self.state.offsets[0] += block.jacobian.ggn_diagonal(lambda rows: rows, "Use less data")
            yield Steps(block.target.square().sum()[None], block.bounds)

    def finish(self):
        self.J.log.add("Solver", "the diagonal alone")
        fields = scales.form_fields(self.J, self.prior, self.state.scales)
        return Diagonal(**fields, diagonal=self.state.offsets[0].clone())


def test_it_fits_predicts_calibrates_saves_and_loads(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)).double()
    x, y, new = (torch.randn(20, n, dtype=torch.float64) for n in (3, 2, 3))
    settings = {"params": "all", "prior_std": 0.5, "noise_std": 0.2, "batch_size": 6}
    posterior = fastlin.fit(model, (x, y), "regression", solver=DiagonalSolver(), **settings)
    precision = dense_jacobian(model, x)[1].square().sum(0) / 0.2**2 + 1 / 0.5**2
    expected = (dense_jacobian(model, new)[1].square() / precision).sum(1).view(20, 2)
    assert_close(posterior.predict(new).variance, expected, 1e-12)
    assert posterior.report.steps == 4 and "the diagonal alone" in posterior.explain()

    posterior.calibrate((new, y)).save(tmp_path / "posterior")
    loaded = fastlin.load(tmp_path / "posterior", model)
    assert loaded.prior_std != 0.5
    assert_close(loaded.predict(new).variance, expected * (loaded.prior_std / 0.5) ** 2, 1e-12)
