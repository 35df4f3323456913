"""Checking a schedule against one plain backward pass."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._jacobian import Jacobian, SketchMatrix
from .._jacobian.autograd import Autograd
from .._runtime.errors import FastlinError
from .._runtime.memory import allocate
from .._runtime.precision import rounding
from .._runtime.scratch import at_once, require_scratch
from .._tape import Tape

#: The width of the sketches that are compared.
_BUCKETS = 251
#: A head with over `_WIDE_HEAD` weights is checked on only `_CLASSES_CHECKED` of its classes.
_WIDE_HEAD, _CLASSES_CHECKED = 1 << 24, 64


def rounding_unit(output: Tensor, tape: Tape | None) -> float:
    """The coarsest rounding in a pass, counting TF32 where torch's settings let it be used."""
    convolves = tape is None or any(op.name.startswith("Convolution") for op in tape.ops)
    return max(tape.eps if tape else 0, rounding(output.dtype, output.device, convolves))


def _cotangent(jacobian: Jacobian, plain: Autograd) -> Tensor:
    u = torch.randn(plain.output.shape, generator=torch.Generator().manual_seed(1), device="cpu")
    return u.to(plain.output).to(jacobian.output)


@contextmanager
def _differentiating() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise FastlinError(
            "Autograd cannot differentiate the model with respect to the chosen parameters: "
            f"{error} Fix the forward pass, or choose parameters that come after the fault."
        ) from error


def _groups(jacobian: Jacobian, plain: Autograd, held: int) -> list[slice]:
    """The parameters, in runs whose gradients fit in the budget beside `held` bytes."""
    sizes = [len(weight.columns) * plain.output.element_size() for weight in plain.weights]
    what, remedy = "Checking a gradient against autograd", "Choose fewer parameters"
    require_scratch(held + max(sizes), what, remedy, jacobian.budget)
    starts, total, most = [0], 0, max(*sizes, (jacobian.budget - held) / 4)
    for at, size in enumerate(sizes):
        if (total := total + size) > most:
            starts, total = [*starts, at], size
    return list(map(slice, starts, [*starts[1:], None]))


def _scales(sizes: Tensor, names: Sequence[str], where: str) -> Tensor:
    """What each parameter's error is measured against, given the norms of their gradients."""
    if not sizes.isfinite().all():
        raise FastlinError(
            f"The model's gradient with respect to {names[int(sizes.isfinite().int().argmin())]} "
            f"is NaN or infinite on {where}, although its output is finite. Look for a square "
            "root, a logarithm or a norm taken at zero."
        )
    # A gradient that is zero in exact arithmetic is rounding noise here, and must not count.
    return sizes + (0.01 * sizes.max()).clamp_min(torch.finfo(sizes.dtype).tiny ** 0.25)


def _worst(what: str, errors: Tensor, names: Sequence[str], eps: float) -> str | None:
    if errors.max() <= 2 * eps**0.5:
        return None
    worst = int(errors.nan_to_num(torch.inf).argmax())
    return f"{what} is off by a relative {errors[worst]:.1g} at {names[worst]}"


def reproduces_output(jacobian: Jacobian, parameters: Sequence[Tensor], eps: float) -> bool:
    """Whether `jacobian` is a wide head's plain features, and they give the model's own output."""
    term = jacobian.features
    if jacobian.n_params < _WIDE_HEAD or term is None or term.slopes is not None:
        return False
    if term.head.below:
        return False
    weight = term.head.weight
    own = next(p for p in parameters if p.numel() == len(weight.columns)).detach().reshape(1, -1)
    some = slice(None, None, -(-term.classes // _CLASSES_CHECKED))
    rows = weight.at(own, 0)[0, term.head.at][some]
    products = term.features[:, : weight.shape[1]] @ rows.to(term.features).T
    outputs = term.by_feature(jacobian.output.view(1, -1))[0, :, some]
    gap, spread = (outputs - products).diff(dim=0), outputs.diff(dim=0).norm()  # free of any bias
    return bool(gap.norm() < eps**0.5 * spread)


def sketch_disagreement(
    jacobian: Jacobian, plain: Autograd, names: Sequence[str], eps: float, where: str
) -> str | None:
    """How the sketched rows depart from autograd, parameter by parameter, if they do.

    Each example's or group's row is weighted afterwards, so that one with another's share shows.
    """
    assert jacobian.sketcher is not None
    u = _cotangent(jacobian, plain)
    owners, count = jacobian.sketcher.owners, jacobian.sketcher.count(len(u))
    weights = torch.linspace(0.5, 1.5, count).to(u)
    weighted = u * (weights if owners is None else weights[owners]).view(-1, *[1] * (u.ndim - 1))
    # Hashing each parameter once shows a wrong gradient as well as many copies would.
    matrix = SketchMatrix.of((weight.shape for weight in plain.weights), _BUCKETS, 0, spread=False)
    expected = matrix.blank(u, len(names), 1)
    for group in _groups(jacobian, plain, 0):
        with _differentiating():
            gradients = plain.part(group).gradients(weighted.to(plain.output))
        for out, weight in zip(expected[group], plain.weights[group], strict=True):
            if (gradient := gradients.pop(0)) is not None:
                matrix.add(out, weight.columns, gradient.reshape(1, -1).to(u))
            del gradient
    scales = _scales(expected.flatten(1).norm(dim=1), names, where)
    others, step = matrix.blank(u, count, 1), at_once(len(names), expected[0].nbytes * count)
    for at in (slice(start, start + step) for start in range(0, len(names), step)):
        got = matrix.blank(u, len(expected[at]), count, 1)
        buckets: dict[range, Tensor] = defaultdict(lambda: others)
        buckets.update(zip((weight.columns for weight in plain.weights[at]), got, strict=True))
        jacobian.sketcher.write(matrix, u[None], buckets.__getitem__)
        expected[at, 0] -= got[:, :, 0].mul_(weights[:, None]).sum(1)
    errors = expected[:, 0].norm(dim=1)
    return _worst("a sketched row", errors / scales, names, eps)


def disagreement(
    jacobian: Jacobian, plain: Autograd, names: Sequence[str], eps: float, where: str
) -> str | None:
    """How `jacobian` departs from autograd, if it does. `eps` is the pass's rounding unit.

    J'u is compared parameter by parameter. Then <u, J v> is compared with <J'u, v>, for a v that
    gives each parameter an equal say, so that a small layer cannot hide behind a large one.
    """
    output, u = jacobian.output, _cotangent(jacobian, plain)
    groups = _groups(jacobian, plain, jacobian.n_params * output.element_size())

    def by_autograd(out: Tensor) -> Tensor:
        with _differentiating():
            for group in groups:
                plain.part(group).add_vjp_(out, u.view(1, -1))
        return out

    expected = by_autograd(allocate((1, jacobian.n_params), output.dtype, output.device, zero=True))
    lengths = [len(weight.columns) for weight in plain.weights]
    sizes = torch.cat([kernels.norms(part) for part in expected.split(lengths, 1)])
    scales = _scales(sizes, names, where)

    tight = 8 * expected.nbytes > jacobian.budget  # so it is overwritten, and found again
    gap = expected if tight else allocate(expected.shape, output.dtype, output.device, zero=False)
    torch.neg(expected, out=gap)
    jacobian.add_vjp_(gap, u.view(1, -1))
    errors = torch.cat([kernels.norms(part) for part in gap.split(lengths, 1)]) / scales
    del gap
    if fault := _worst("J'u", errors, names, eps):
        return fault

    if tight:
        by_autograd(expected.zero_())
    for part, scale in zip(expected.split(lengths, 1), scales, strict=True):
        part /= scale**2
    wanted = (sizes / scales).square().sum()
    miss = ((jacobian.jvp(expected)[0] * u.flatten()).sum() - wanted).abs()
    if not miss <= 2 * eps**0.5 * (1 + wanted / 4):
        return f"<u, Jv> is off by a relative {miss / wanted:.1g}"
    return None
