"""An activation, and T-wide products with the Jacobians of activations and of softmax."""

from torch import Tensor

from ..dispatch import kernel


@kernel(lambda draw: (3 * draw(5, 37),))
def tanh(x: Tensor) -> Tensor:
    """For the model's own forward pass. Autograd does not see it."""
    return x.tanh()


@kernel(lambda draw: (draw(3, 5, 37), draw(5, 37)))
def activation_product(t: Tensor, slope: Tensor) -> Tensor:
    """Tangents or cotangents (T, ...) through an entrywise function with derivative `slope`."""
    return t * slope


@kernel(lambda draw: (draw(3, 5, 37), draw(5, 37).softmax(-1), True, True))
def softmax_product(t: Tensor, probs: Tensor, log: bool, transposed: bool) -> Tensor:
    """`t` (T, ..., D) through softmax or log-softmax over the last axis, or its transpose."""
    if log and transposed:
        return t.addcmul(t.sum(-1, keepdim=True), probs, value=-1)
    centred = t - (t * probs).sum(-1, keepdim=True)
    return centred if log else centred.mul_(probs)
