"""A random network's kernel, as a mixture of its layers' Gram matrices."""

import math
from typing import Literal, NamedTuple

from .._runtime.arguments import one_of
from .._runtime.errors import FastlinError
from ._activation import Activation, moments

KernelName = Literal["ck", "ntk"]


class Mixture(NamedTuple):
    """In the limit, the kernel has the spectrum of `ridge` I + the sum of `weights[l]` X_l' X_l."""

    ridge: float
    weights: tuple[float, ...]
    #: The share of each layer's variance that is linear in the layer before.
    linear: float

    @property
    def mean(self) -> float:
        """The mean eigenvalue."""
        return self.ridge + sum(self.weights)


def mixture(kernel: KernelName, activation: Activation, depth: int) -> Mixture:
    one_of("kernel", kernel, ("ck", "ntk"))
    linear, gain = moments(activation)
    if depth * max(math.log10(gain), -math.log10(linear)) > 100:
        raise FastlinError(
            f"Over {depth} layers of this activation, the kernel's terms differ by more than 100 "
            "orders of magnitude. Use fewer layers."
        )
    if kernel == "ck":
        return Mixture(0.0, (*[0.0] * depth, 1.0), linear)
    ridge = sum(gain**j - linear**j for j in range(1, depth + 1))
    return Mixture(ridge, tuple(linear ** (depth - layer) for layer in range(depth + 1)), linear)
