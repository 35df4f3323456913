"""Each example's gradient, by torch.func or layer by layer, which many plain ways start from."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

Weights = dict[str, Tensor]


def weights_of(model: nn.Module) -> Weights:
    return {name: p.detach() for name, p in model.named_parameters()}


def gradient_blocks(
    model: nn.Module, weights: Weights, x: Tensor, scalar: Callable[[Tensor], Tensor] = torch.sum
) -> tuple[list[Tensor], Tensor]:
    """For each parameter, every example's gradient of `scalar(output)`, (N, size); the output."""

    def one(weights: Weights, example: Tensor) -> tuple[Tensor, Tensor]:
        output = functional_call(model, weights, example[None])[0]
        return scalar(output), output

    gradients, output = vmap(grad(one, has_aux=True), (None, 0))(weights, x)
    return [gradient.flatten(1) for gradient in gradients.values()], output


def gradient_rows(model: nn.Module, weights: Weights, x: Tensor) -> tuple[Tensor, Tensor]:
    """Every example's gradient of the sum of its outputs, (N, P), and the output."""
    blocks, output = gradient_blocks(model, weights, x)
    return torch.cat(blocks, 1), output


def layer_factors(model: nn.Sequential, x: Tensor) -> tuple[list[Tensor], Tensor]:
    """In turn, each linear layer's inputs and the gradient in its outputs; and the MLP's output.

    The outer product of each pair is an example's gradient of the sum of its outputs.
    """
    inputs, outputs = [], []
    with torch.enable_grad():
        for layer in model:
            before, x = x, layer(x)
            if isinstance(layer, nn.Linear):
                inputs.append(nn.functional.pad(before.detach(), (0, 1), value=1.0))
                outputs.append(x)
        gradients = torch.autograd.grad(x.sum(), outputs)
    return [part for pair in zip(inputs, gradients, strict=True) for part in pair], x.detach()


def layer_kernel(one: list[Tensor], other: list[Tensor]) -> Tensor:
    """The dot products of two sets of gradients, from their `layer_factors`."""
    kernel = one[0].new_zeros(len(one[0]), len(other[0]))
    for at in range(0, len(one), 2):
        kernel.addcmul_(one[at] @ other[at].T, one[at + 1] @ other[at + 1].T)
    return kernel


def forward_and_backward(model: nn.Module, x: Tensor, batch: int) -> None:
    """One pass each way over `x`, which is the floor of anything that needs gradients."""
    for part in x.split(batch):
        torch.autograd.grad(model(part).sum(), list(model.parameters()))
