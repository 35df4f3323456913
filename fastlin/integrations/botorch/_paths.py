"""Fresh draws of the weights, each of which is a whole function of the inputs."""

import copy

import torch
from torch import Tensor

from ..._api.posterior import Posterior
from ..._forms import Form, Samples
from ..._model import detached, locked
from ..._runtime.errors import FastlinError
from ..._runtime.ranks import Ranks, Shard


def _drawn(form: Form, count: int, like: Tensor) -> Tensor:
    """`count` deviations from the mean, and then the mean, as offsets (count + 1, P)."""
    zeros = {"deviations": like.new_zeros(form.shard.samples, 1), "shift": like.new_zeros(1)}
    held = form.differentiated(like.new_zeros(1), zeros)[0]
    if form.exact:  # the factor is linear in the rows, so its transpose is a square root
        with torch.enable_grad():
            rows = held.new_zeros(count, form.n_params).requires_grad_()
            factor = form.factor_of(rows)
            (deviations,) = torch.autograd.grad(factor, rows, torch.randn_like(factor))
        return torch.cat((deviations, held[-1:]))
    assert isinstance(form, Samples)
    samples = held[: form.shard.samples]
    if len(samples) < 2:
        raise FastlinError("One sample has no spread. Fit with samples=2 or more.")
    centre = samples.mean(0, keepdim=True)
    mixing = torch.randn_like(held.new_empty(count, len(samples))) / (len(samples) - 1) ** 0.5
    return torch.cat(
        (mixing @ (samples - centre) * form.spread, held[-1:] if form.centred else centre)
    )


def redrawn(posterior: Posterior, count: int) -> Posterior:
    """A copy whose samples are `count` new draws, made with torch's global generator."""
    with locked(posterior._model):
        adapter, form = posterior._bound().adapter, posterior._form
        drawn = copy.copy(posterior)
    with detached(adapter.device):
        like = torch.empty(0, dtype=adapter.state_dtype, device=adapter.device)
        drawn._form = Samples(
            shard=Shard(Ranks(), count),
            n_params=form.n_params,
            seed=form.seed,
            fitted_scales=form.scales,
            has_targets=True,
            offsets=_drawn(form, count, like),
            centred=True,
        )
    return drawn
