"""Checking a schedule against one plain backward pass."""

from collections.abc import Sequence

import torch

from .._jacobian import Jacobian
from .._jacobian.autograd import Autograd
from .._runtime.errors import FastlinError
from .._runtime.memory import allocate

_TF32_EPS = 2.0**-10


def disagreement(
    jacobian: Jacobian, plain: Autograd, names: Sequence[str], eps: float
) -> str | None:
    """How `jacobian` departs from autograd, if it does. `eps` is the pass's rounding unit.

    J'u is compared parameter by parameter. Then <u, J v> is compared with <J'u, v>, for a v that
    gives each parameter an equal say, so that a small layer cannot hide behind a large one.
    """
    output = jacobian.output
    if output.is_cuda and output.dtype == torch.float32:
        eps = max(eps, _TF32_EPS)  # cuDNN rounds convolutions this much by default
    tolerance = 2 * eps**0.5
    u = torch.randn(output.shape, generator=torch.Generator().manual_seed(1), device="cpu")
    u = u.to(plain.output).to(output)
    expected = allocate((1, jacobian.n_params), output.dtype, output.device, zero=True)
    try:
        plain.add_vjp_(expected, u.view(1, -1))
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise FastlinError(
            "Autograd cannot differentiate the model with respect to the chosen parameters: "
            f"{error} Fix the forward pass, or choose parameters that come after the fault."
        ) from error
    lengths = [len(weight.columns) for weight in plain.weights]
    sizes = torch.stack([part.norm() for part in expected.split(lengths, 1)])
    if not sizes.isfinite().all():
        raise FastlinError(
            f"The model's gradient with respect to {names[int(sizes.isfinite().int().argmin())]} "
            "is NaN or infinite, although its output is finite. Look for a square root, a "
            "logarithm or a norm taken at zero."
        )
    # A gradient that is zero in exact arithmetic is rounding noise here, and must not count.
    scales = sizes + (0.01 * sizes.max()).clamp_min(torch.finfo(sizes.dtype).tiny ** 0.25)

    gap = allocate(expected.shape, output.dtype, output.device, zero=False)
    torch.neg(expected, out=gap)
    jacobian.add_vjp_(gap, u.view(1, -1))
    errors = torch.stack([part.norm() for part in gap.split(lengths, 1)]) / scales
    del gap
    if not errors.max() <= tolerance:
        worst = int(errors.nan_to_num(torch.inf).argmax())
        return f"J'u is off by a relative {errors[worst]:.1g} at {names[worst]}"

    for part, scale in zip(expected.split(lengths, 1), scales, strict=True):
        part /= scale**2
    wanted = (sizes / scales).square().sum()
    miss = (jacobian.jvp(expected)[0] @ u.flatten() - wanted).abs()
    if not miss <= tolerance * (1 + wanted / 4):
        return f"<u, Jv> is off by a relative {miss / wanted:.1g}"
    return None
