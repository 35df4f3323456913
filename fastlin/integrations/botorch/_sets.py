"""The joint Gaussian of each of many sets of points, and its conditioning on observations."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._predict import Prediction, Predictor
from ..._predict.prediction import noise_std_of
from ..._runtime.errors import FastlinError

#: Sets are predicted about this many outputs at a time, since each keeps a row of a factor.
_OUTPUTS = 1024
#: A network of at most this size is bound by Python, and takes batches of at least this size.
_SMALL_MODEL, _BATCH = 1 << 16, 128
#: The least share by which variances are raised, so that repeated points have a Cholesky factor.
_JITTER = 1e-10


class Joint(NamedTuple):
    """The `mean` and the `noise`'s variance, (..., q, m), and the `covariance`, (..., q m, q m)."""

    mean: Tensor
    covariance: Tensor
    noise: Tensor


class Observations(NamedTuple):
    """`Y` at `X` (..., n, d), with the variances `noise`. Both are (..., n, m)."""

    X: Tensor
    Y: Tensor
    noise: Tensor


def batch_shape(*parts: Tensor) -> torch.Size:
    """The shape to which all but their last two axes broadcast."""
    try:
        return torch.Size(torch.broadcast_shapes(*(part.shape[:-2] for part in parts)))
    except RuntimeError as error:
        raise FastlinError(
            "The batch axes of the points and the observations must broadcast, but their shapes "
            f"are {', '.join(str(tuple(part.shape)) for part in parts)}."
        ) from error


def concatenated(first: Tensor, second: Tensor) -> Tensor:
    """Both sets of points, with their batch axes broadcast."""
    if first.shape[-1] != second.shape[-1]:
        raise FastlinError(
            f"These points have {second.shape[-1]} coordinates, and those that the model was "
            f"conditioned on have {first.shape[-1]}."
        )
    batch = batch_shape(first, second)
    return torch.cat([part.expand(*batch, -1, -1) for part in (first.to(second), second)], -2)


def steadied(covariance: Tensor) -> Tensor:
    """`covariance`, with its diagonal raised by enough to cover its rounding."""
    share = max(_JITTER, 4 * covariance.shape[-1] * torch.finfo(covariance.dtype).eps)
    return covariance + (share * covariance.diagonal(0, -2, -1)).diag_embed()


def predicted(predictor: Predictor, X: Tensor, outputs: int) -> Prediction:
    """The prediction at `X` (N, d), which must have this many `outputs` for each point."""
    small = sum(p.numel() for p in predictor.bound.model.parameters()) <= _SMALL_MODEL
    size = max(_BATCH, predictor.bound.binding.batch_size) if small else None
    prediction = predictor.predict(X, batch_size=size, keep_samples=True)
    output, points = prediction.output, len(X)
    if output.shape != (points, outputs) and (output.shape != (points,) or outputs > 1):
        raise FastlinError(
            f"For {points} points the model gave an output of shape {tuple(output.shape)}, where "
            f"BoTorch expects ({points}, {outputs}). If it is (N, m), pass num_outputs=m; "
            "otherwise give `fit` an `output` that makes it so."
        )
    return prediction


def joint(predictor: Predictor, X: Tensor, outputs: int) -> Joint:
    """The posterior of each set of q points in `X` (..., q, d), in float64 on the device of `X`."""
    *batch, size, width = X.shape
    parts = []
    for sets in X.reshape(-1, size, width).split(max(1, _OUTPUTS // (size * outputs))):
        p = predicted(predictor, sets.flatten(0, 1), outputs)
        noise = torch.as_tensor(noise_std_of(p), dtype=torch.float64).expand_as(p.output).square()
        parts.append((p.mean, p.covariances(size, dtype=torch.float64), noise))
    mean, covariance, noise = (
        torch.cat(part).to(X.device, torch.float64) for part in zip(*parts, strict=True)
    )
    covariance = steadied(covariance).view(*batch, *covariance.shape[1:])
    return Joint(mean.view(*batch, size, outputs), covariance, noise.view(*batch, size, outputs))


def conditioned(predictor: Predictor, X: Tensor, outputs: int, seen: Observations) -> Joint:
    """Return the joint posterior at `X` given `seen`, whose batch axes broadcast with `X`'s."""
    batch_shape(X, *seen)
    mean, covariance, noise = joint(predictor, concatenated(seen.X, X), outputs)
    points = seen.X.shape[-2]
    old, new = slice(points * outputs), slice(points * outputs, None)
    root, failed = torch.linalg.cholesky_ex(
        covariance[..., old, old] + seen.noise.to(mean).flatten(-2).diag_embed()
    )
    if failed.any():
        raise FastlinError("An observation has neither noise nor variance. Give it some noise.")
    cross = torch.linalg.solve_triangular(root, covariance[..., old, new], upper=False)
    errors = (seen.Y.to(mean) - mean[..., :points, :]).flatten(-2)[..., None]
    shift = cross.mT @ torch.linalg.solve_triangular(root, errors, upper=False)
    mean = mean[..., points:, :] + shift[..., 0].unflatten(-1, (-1, outputs))
    covariance = covariance[..., new, new] - cross.mT @ cross
    covariance = covariance.expand(*mean.shape[:-2], -1, -1)
    return Joint(mean, covariance, noise[..., points:, :].expand_as(mean))
