"""A fastlin posterior as a BoTorch model, for Bayesian optimisation."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..._api.posterior import Posterior, predictor_of
from ..._model import detached, locked
from ..._predict import Predictor
from ..._runtime.arguments import integer
from ..._runtime.errors import FastlinError, needs
from ..._solvers.update import takes_data
from ._outputs import count_outputs
from ._sets import (
    Joint,
    Observations,
    batch_shape,
    concatenated,
    conditioned,
    joint,
    predicted,
    steadied,
)

with needs("botorch", "botorch"):
    from botorch.acquisition.objective import PosteriorTransform
    from botorch.models.model import FantasizeMixin, Model
    from botorch.posteriors import GPyTorchPosterior
    from botorch.sampling.pathwise.paths import SamplePath
    from botorch.sampling.pathwise.posterior_samplers import DrawMatheronPaths
    from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
    from linear_operator.operators import DenseLinearOperator

__all__ = ["FastlinModel"]


class FastlinModel(Model, FantasizeMixin):
    """A BoTorch model that wraps a regression's posterior.

    It works with BoTorch's acquisition functions and `optimize_acqf`. The posterior is not copied,
    so its `update` and `calibrate` affect this model too. Results have the dtype and device of the
    points that you pass, whatever the network's are. For a float32 network,
    `fit(..., dtype=torch.float64)` keeps rounding from ending a line search early.

    Sample paths, which `PathwiseThompsonSampling` uses, are refused after a call of
    `condition_on_observations` that had batch axes or a `noise`. For a posterior from `SGD` or
    `Projection`, they are refused after any conditioning.

    Args:
        posterior: The result of `fastlin.fit`, for a network that maps points of shape (N, d) to
            outputs of shape (N,) or (N, m).
        num_outputs: The number of outputs, m. By default it is found by running the network on
            trial points.
    """

    #: `fantasize` looks here for a fixed noise of GPyTorch's.
    likelihood = None

    def __init__(self, posterior: Posterior, *, num_outputs: int | None = None) -> None:
        super().__init__()
        if not isinstance(posterior, Posterior):
            raise FastlinError(
                f"FastlinModel takes what fastlin.fit returns, not a {type(posterior).__name__}."
            )
        if (task := (predictor := predictor_of(posterior)).likelihood.task) != "regression":
            raise FastlinError(f"BoTorch needs a regression's posterior, and this is for {task}.")
        if predictor.likelihood.scales.names:
            raise FastlinError("BoTorch takes no named outputs. Join them in `output`, as (N, m).")
        if predictor.bound.ranks.size > 1:
            raise FastlinError("BoTorch runs in one process. Load the posterior without a group.")
        with locked(predictor.bound.model):
            if predictor.bind().adapter.uses_batch_statistics:
                raise FastlinError(
                    "The model normalises by each batch's own statistics, so one candidate would "
                    "change the others' predictions. Give its batch norms running statistics."
                )
            outputs = count_outputs(predictor.bound) if num_outputs is None else num_outputs
        self._posterior, self._num_outputs = posterior, integer("num_outputs", outputs)
        #: What it has been conditioned on, beyond what the posterior holds.
        self._seen: Observations | None = None

    @property
    def _predictor(self) -> Predictor:
        return predictor_of(self._posterior)

    @property
    def num_outputs(self) -> int:
        """The number of outputs for each point, m."""
        return self._num_outputs

    @property
    def batch_shape(self) -> torch.Size:
        """The model's batch shape, which is empty unless it was conditioned on batches."""
        return torch.Size() if self._seen is None else batch_shape(*self._seen)

    def posterior(  # type: ignore[override]
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> GPyTorchPosterior:
        """Return the joint Gaussian distribution of the outputs at each set of q points.

        You can differentiate the result once with respect to `X`.

        Args:
            X: The sets of points, of shape (..., q, d).
            output_indices: The indices of the m outputs to return, by default all of them.
            observation_noise: Whether to add the posterior's noise. You can also pass a tensor of
                variances to add, which must broadcast to (..., q, m).
            posterior_transform: An optional transform to apply to the result.
        """
        mean, covariance, noise = self._joint(X)
        if output_indices is not None:
            chosen = self._chosen(output_indices).to(mean.device)
            points = torch.arange(X.shape[-2], device=mean.device)
            entries = (points[:, None] * self._num_outputs + chosen).flatten()
            mean, noise = mean[..., chosen], noise[..., chosen]
            covariance = covariance[..., entries[:, None], entries]
        if isinstance(observation_noise, Tensor):
            noise = _variances("observation_noise", observation_noise, mean.shape).to(mean)
        elif observation_noise not in (True, False):
            raise FastlinError(
                f"observation_noise must be True, False or a tensor, not {observation_noise!r}."
            )
        if isinstance(observation_noise, Tensor) or observation_noise:
            covariance = covariance + noise.flatten(-2).diag_embed()
        if X.dtype != covariance.dtype:
            mean, covariance = mean.to(X), steadied(covariance.to(X))
        lazy = DenseLinearOperator(covariance)
        found = GPyTorchPosterior(
            MultivariateNormal(mean[..., 0], lazy)
            if mean.shape[-1] == 1
            else MultitaskMultivariateNormal(mean, lazy)
        )
        return found if posterior_transform is None else posterior_transform(posterior=found, X=X)

    def condition_on_observations(
        self, X: Tensor, Y: Tensor, noise: Tensor | None = None, **kwargs: Any
    ) -> "FastlinModel":
        """Return a new model that has also observed `Y` at `X`. This model does not change.

        The network is not trained again, and `prior_std` and `noise_std` stay the same. Batch axes
        give a batch of models.

        Args:
            X: The points, of shape (..., n, d).
            Y: The observations at those points, of shape (..., n, m).
            noise: The observations' noise variances, which must broadcast to `Y`. The default is
                the posterior's noise.
            kwargs: Present only to match BoTorch's signature. No further keyword is accepted.
        """
        if kwargs:
            raise FastlinError(f"condition_on_observations does not take {', '.join(kwargs)}.")
        _check_points(X, least=0)
        if not isinstance(Y, Tensor) or Y.shape[-2:] != (X.shape[-2], self._num_outputs):
            raise FastlinError(
                f"Y must be a tensor of shape (..., {X.shape[-2]}, {self._num_outputs}), with a "
                f"row for each point, not {_described(Y)}."
            )
        if not (X.isfinite().all() and Y.isfinite().all()):
            raise FastlinError("X and Y must be finite. Leave out the evaluations that failed.")
        batch = batch_shape(X, Y)
        new = FastlinModel(copy.copy(self._posterior), num_outputs=self._num_outputs)
        followed = torch.is_grad_enabled() and (X.requires_grad or Y.requires_grad)
        plain = not (batch or followed) and noise is None
        if plain and self._seen is None and takes_data(self._predictor.form.distribution):
            if len(X):
                new._posterior.update((X.detach(), Y.detach()))
            return new
        if noise is not None:
            noise = _variances("noise", noise, (*batch, *Y.shape[-2:]), keep_batch=True)
        elif X.numel():
            noise = joint(self._predictor, X, self._num_outputs).noise
        else:
            noise = Y.new_zeros(Y.shape[-2:])
        seen = Observations(X.clone(), Y.clone(), noise.clone())
        if self._seen is not None:
            batch_shape(*self._seen, *seen)
        new._seen = (
            seen if self._seen is None else Observations(*map(concatenated, self._seen, seen))
        )
        return new

    def _joint(self, X: Tensor) -> Joint:
        _check_points(X)
        if self._seen is None:
            return joint(self._predictor, X, self._num_outputs)
        return conditioned(self._predictor, X, self._num_outputs, self._seen)

    def _chosen(self, indices: Any) -> Tensor:
        chosen = list(indices) if isinstance(indices, list | tuple | range) else []
        if not chosen:
            raise FastlinError(f"output_indices must list some outputs, not {indices!r}.")
        outputs = self._num_outputs
        return torch.tensor([integer("An output's index", at, 0, outputs) for at in chosen])


def _described(value: object) -> str:
    if isinstance(value, Tensor):
        return f"one of {value.dtype} and shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"


def _check_points(X: Tensor, least: int = 1) -> None:
    usable = isinstance(X, Tensor) and X.dtype in (torch.float32, torch.float64)
    if not usable or X.ndim < 2 or X.numel() < least:
        raise FastlinError(
            "X must be a float32 or float64 tensor of points, of shape (..., q, d), not "
            f"{_described(X)}."
        )


def _variances(
    name: str, noise: Tensor, shape: tuple[int, ...], keep_batch: bool = False
) -> Tensor:
    """`noise`, checked and broadcast to `shape`; with `keep_batch`, along its last two axes."""
    try:
        whole = noise.expand(shape)
    except (RuntimeError, AttributeError) as error:
        raise FastlinError(
            f"{name} must be a tensor that broadcasts to {tuple(shape)}, not {_described(noise)}."
        ) from error
    if not ((noise >= 0) & noise.isfinite()).all():
        raise FastlinError(f"{name} holds variances, which must be finite and not negative.")
    return noise.expand(*noise.shape[:-2], *shape[-2:]) if keep_batch else whole


class _Paths(SamplePath):
    """Functions drawn from a model's posterior, in the layout of BoTorch's own paths."""

    def __init__(self, predictor: Predictor, outputs: int, shape: torch.Size) -> None:
        super().__init__()
        self._shape, self._outputs = shape, outputs
        count, seed = integer("The number of paths", shape.numel()), int(torch.randint(1 << 62, ()))
        form = predictor.form
        with detached(torch.device("cpu")):
            drawn = replace(form, distribution=form.distribution.redrawn(count, seed))
        self._drawn = replace(predictor, form=drawn)

    def set_ensemble_as_batch(self, ensemble_as_batch: bool) -> None:
        """The model is not an ensemble."""

    def forward(self, X: Tensor) -> Tensor:
        """Points (..., q, d) give (..., q), or for several outputs (..., 1, q, d) give (..., m, q).

        The batch axes broadcast with those of the paths.
        """
        _check_points(X)
        several = self._outputs > 1
        X = X.squeeze(-3) if several and X.ndim > 2 else X
        points = X.flatten(0, -2)
        values = predicted(self._drawn, points, self._outputs).samples.to(X)
        values = values.view(-1, len(points), self._outputs)
        path = torch.arange(len(values), device=X.device).view(*self._shape, 1)
        values = values[path, torch.arange(len(points), device=X.device).view(X.shape[:-1])]
        return values.mT if several else values[..., 0]


@DrawMatheronPaths.register(FastlinModel)
def _draw_paths(model: FastlinModel, *, sample_shape: torch.Size, **_: Any) -> _Paths:
    if model._seen is not None:  # noqa: SLF001
        raise FastlinError(
            "Paths cannot be drawn from a model that was conditioned on fantasies or on a given "
            "noise, or whose solver has no update. Use MaxPosteriorSampling, or fit again."
        )
    return _Paths(model._predictor, model.num_outputs, torch.Size(sample_shape))  # noqa: SLF001
