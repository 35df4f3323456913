"""A root of the Fisher information in the model's outputs, through the user's function."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch import distributions as D

from ..._jacobian.mixed import Grouping, MatrixRoot, Root, SoftmaxRoot
from ..._runtime.backward import pulled_back
from ..._runtime.errors import FastlinError
from ..._runtime.scratch import require_scratch
from .calling import depends, entry_for, name_of, support_of, widest
from .families import COORDINATES
from .quadrature import nodes

#: The most outputs that a matrix mixes, and the most parts that an axis is tried as cut into.
_MOST_MIXED, _MOST_PARTS = 1024, 8
#: How far a quadrature's weights may sum from 1, and its mean score lie from 0, in deviations.
_QUADRATURE_ERROR = 0.05
#: The distinct powers of two that mark the groups.
_MARKS = 41

Product = Callable[[Tensor], Tensor]


def _pulled(values: Tensor, output: Tensor, cotangent: Tensor, graph: bool = False) -> Tensor:
    (found,) = pulled_back([values], [output], [cotangent.to(values)], create_graph=graph)
    return torch.zeros_like(output) if found is None else found


def gram(values: Tensor, output: Tensor) -> Product:
    """The product with G'G, for the Jacobian G of `values` in `output`. Vectors are flat."""
    dual = torch.zeros_like(values, requires_grad=True)
    slope = _pulled(values, output, dual, graph=True) if values.requires_grad else None
    if slope is None or not slope.requires_grad:
        raise FastlinError(
            "The distribution that `task` returns does not depend on the model's output, as "
            "autograd sees it. Build it with torch's operations, and without `detach`."
        )
    return lambda v: _pulled(values, output, _pulled(slope, dual, v.view_as(output))).flatten()


def irregular(shape: torch.Size, like: Tensor, phase: float = 0.0) -> Tensor:
    """Fixed numbers from 1 to 2 with no pattern that a function could share."""
    places = torch.arange(1, shape.numel() + 1, dtype=like.dtype, device=like.device)
    return (places * (0.6180339887 + phase)).frac_().add_(1).view(shape)


def require_fixed_support(distribution: D.Distribution, output: Tensor) -> None:
    support = support_of(distribution)
    if any(depends(getattr(support, end, 0), output) for end in ("lower_bound", "upper_bound")):
        raise FastlinError(
            f"The support of this {name_of(distribution)} depends on the model's output, so it has "
            "no Fisher information. Use a family whose support is fixed, such as Beta or Gamma."
        )


def coordinates(distribution: D.Distribution, output: Tensor) -> Tensor:
    """Values (R, *batch_shape) whose Jacobian G in `output` gives the information, G'G."""
    if closed := entry_for(COORDINATES, distribution):
        return closed(distribution)
    if (
        type(distribution) is D.MixtureSameFamily
        and type(parts := distribution.component_distribution) is D.Poisson
    ):
        # A rate of zero, which inflates the zeros, has no derivative.
        inside = D.Poisson(parts.rate.clamp_min(torch.finfo(parts.rate.dtype).tiny ** 0.25))
        distribution = D.MixtureSameFamily(distribution.mixture_distribution, inside)
    with torch.no_grad():
        labels, weights = nodes(distribution, output)
        usable = (weights > 0) & distribution.log_prob(labels).isfinite()
        weights = weights.where(usable, 0)
        # A label at the support's edge would put NaN in the gradient, even with no weight.
        axes = ..., *[None] * len(distribution.event_shape)
        likeliest = weights.argmax(0, True)[axes].expand_as(labels[:1])
        labels = labels.where(usable[axes], labels.gather(0, likeliest))
    found = weights.sqrt() * distribution.log_prob(labels)
    probe = irregular(output.shape, output)
    dual = torch.zeros_like(found, requires_grad=True)
    if depends(found, output):
        slope = _pulled(found, output, dual, graph=True)
        scores = _pulled(slope, dual, probe)
        drift = (weights.sqrt() * scores).sum(0).abs() - _QUADRATURE_ERROR * scores.norm(dim=0)
        mass = weights.sum(0)
        if ((drift > 1e-6) | ((mass > 0) & ((mass - 1).abs() > _QUADRATURE_ERROR))).any():
            raise FastlinError(
                f"The Fisher information of this {name_of(distribution)} could not be found. Its "
                "support must not depend on the model's output, and its `log_prob` must be "
                "normalised. A class of your own should also have `mean` and `variance`, or `icdf`."
            )
    return found


def groupings(shape: torch.Size) -> Iterator[Grouping]:
    """The ways in which a function may take an example's outputs together, smallest first."""
    found = {Grouping(1, 1)}
    for axis, length in list(enumerate(shape))[1:]:
        after = math.prod(shape[axis + 1 :])
        sizes = {n for n in (*range(2, _MOST_PARTS + 1), length) if n > 1 and length % n == 0}
        found |= {Grouping(n, stride) for n in sizes for stride in (after, after * length // n)}
        found.add(Grouping(length * after, 1))
    return iter(sorted(found))


def grouping_of(product: Product, output: Tensor) -> Grouping:
    """The smallest groups between which `product` has no entries.

    Each group is scaled by a power of two, which then comes through with no rounding.
    """
    probe = irregular(output.shape, output).flatten()
    plain = product(probe)
    for grouping in groupings(output.shape):
        number = torch.arange(output.numel() // grouping.size, device=output.device)
        power = (number + number // _MARKS + number // _MARKS**2) % _MARKS - _MARKS // 2
        marks = power.to(output).exp2().view(-1, 1, grouping.stride)
        marks = marks.expand(-1, *grouping).flatten()
        if not ((product(probe * marks) / marks - plain).abs() > 1e-6 * plain.abs() + 1e-25).any():
            return grouping
    raise mixes_examples()


def mixes_examples() -> FastlinError:
    return FastlinError(
        "`task` mixes examples: one example's distribution depends on another's output, or on its "
        "place in the batch. Index and normalise along other axes than the first, as in out[:, 0]."
    )


def root(
    distribution: D.Distribution, output: Tensor, shares: Tensor | None, like: Tensor
) -> Root | Tensor:
    """L with L L' the information in `output`, in `like`'s dtype. If it is diagonal, that diagonal.

    `shares` multiply each label's information, and have the distribution's batch shape.
    """
    if softmax := softmax_root(distribution, output, shares, like):
        return softmax
    values = coordinates(distribution, output)
    product = gram(values if shares is None else values * shares.sqrt(), output)
    grouping = grouping_of(product, output)
    if not (sums := product(torch.ones_like(output))).isfinite().all():
        raise FastlinError(
            f"The Fisher information of this {name_of(distribution)} is NaN or infinite. Keep its "
            "parameters finite, and off the ends of their ranges, as by adding 1e-6 to a scale."
        )
    if (size := grouping.size) == 1:
        return sums.clamp_min_(0).sqrt_().view_as(output).to(like)
    if size > _MOST_MIXED:
        raise FastlinError(
            f"`task` mixes {size:,} of an example's outputs, and fastlin takes up to "
            f"{_MOST_MIXED:,}, or any number as a Categorical's logits. Move the mixing into the "
            "model, or into `output=`."
        )
    what = f"The Fisher information of {size:,} outputs at a time"
    require_scratch(4 * size * output.nbytes, what, "Use a smaller batch")
    units = torch.eye(size, dtype=output.dtype, device=output.device)[..., None]
    units = units.expand(output.numel() // math.prod(grouping), -1, -1, grouping.stride)
    columns = [grouping.split(product(unit.flatten())) for unit in units.unbind(1)]
    return MatrixRoot(grouping, square_roots(torch.stack(columns, -1)).to(like))


def square_roots(matrices: Tensor) -> Tensor:
    """L with L L' = each of `matrices`, which may be singular, or have entries of any size."""
    squares = matrices.diagonal(0, -2, -1)[..., None]
    used = squares > torch.finfo(squares.dtype).tiny
    sizes = squares.where(used, 1).sqrt()
    unit = (matrices / sizes / sizes.mT).nan_to_num(0, 0, 0) * (used & used.mT)
    unit = (unit.cpu() if unit.is_mps else unit).double()
    unit.diagonal(0, -2, -1).fill_(1 + 16 * unit.shape[-1] * torch.finfo(matrices.dtype).eps)
    found, failed = torch.linalg.cholesky_ex(unit)
    if (failed := failed > 0).any():  # rounding has left some a little indefinite
        values, basis = torch.linalg.eigh(unit[failed].detach())
        root = basis * values.clamp_min(0).sqrt()[..., None, :] @ basis.mT
        found = found.index_put((failed,), root)
    return found.to(sizes) * sizes * (used & used.mT) + 0 * squares  # which keeps any NaN


def softmax_root(
    distribution: D.Distribution, output: Tensor, shares: Tensor | None, like: Tensor
) -> SoftmaxRoot | None:
    """The root, if each class's logit is a function of one output of its own."""
    if entry_for(COORDINATES, distribution) is not COORDINATES[D.Categorical]:
        return None
    probs = distribution.probs  # type: ignore[attr-defined]
    if probs.numel() != output.numel() or not probs.requires_grad:
        return None
    p, classes = widest(probs.detach()), probs.shape[-1]
    top = p.argmax(-1, True)  # whose cotangent is zero, so that nothing cancels where it is sure
    probes = [irregular(p.shape, p, phase).scatter_(-1, top, 0) for phase in (0.0, 0.1372)]
    expected = torch.stack([p * (u - (p * u).sum(-1, True)) for u in probes]).flatten(1)
    slopes = (_pulled(probs, output, u) for u in probes)
    pulled, tolerance = torch.stack([*slopes]).flatten(1), 64 * torch.finfo(probs.dtype).eps ** 0.75
    for grouping in (each for each in groupings(output.shape) if each.size == classes):

        def laid_out(values: Tensor, stride: int = grouping.stride) -> Tensor:
            return values.reshape(*values.shape[:-1], -1, stride, classes).mT

        own, wanted = laid_out(p.flatten()), laid_out(expected)
        found, slack = pulled.view(wanted.shape), tolerance * own + torch.finfo(probs.dtype).tiny
        slope = None
        if ((found - wanted).abs() > slack).any():
            unit = wanted / own.clamp_min(torch.finfo(own.dtype).tiny)
            slope = ((found * unit).sum(0) / (wanted * unit).sum(0)).nan_to_num(0, 0, 0)
            if ((found - slope * wanted).abs() > slack * (1 + slope.abs())).any():
                continue
        scales = (own * getattr(distribution, "total_count", 1)).sqrt()
        scales = scales if shares is None else scales * shares.sqrt().reshape(len(own), 1, -1)
        held = (t if t is None else t.to(like).contiguous() for t in (own, scales, slope))
        return SoftmaxRoot(grouping, *held)  # type: ignore[arg-type]
    return None
