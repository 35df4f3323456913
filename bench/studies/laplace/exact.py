"""The exact full Laplace posterior of a classifier's logits, with nothing from fastlin.

A last layer's is found among its weights. That of a whole network's linear and convolutional layers
is found among the examples, from each layer's inputs and output gradients.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor, nn

Layer = nn.Linear | nn.Conv2d
#: Entries of the products between positions that are held at once.
_PIECE = 1 << 25


class Exact(NamedTuple):
    """The posterior at T test inputs of C logits, at any prior."""

    #: The R eigenvalues of the Gauss-Newton matrix, and the sum of the squared weights.
    eigenvalues: Tensor
    squares: float
    #: The test rows along its eigenvectors, times the eigenvalues' roots, (T, C, R).
    projections: Tensor
    #: The products of each test input's rows, (T, C, C).
    prior: Tensor

    def covariances(self, prior_std: float) -> Tensor:
        seen = self.projections / (self.eigenvalues + prior_std**-2) @ self.projections.mT
        return (self.prior - seen) * prior_std**2

    def best_prior(self) -> float:
        def cost(log_std: float) -> float:
            variance = math.exp(2 * log_std)
            return float((self.eigenvalues * variance).log1p().sum()) + self.squares / variance

        return math.exp(minimize_scalar(cost, bounds=(-15, 15), method="bounded").x)


def _squares(layers: list[Layer]) -> float:
    return sum(float(p.detach().square().sum()) for layer in layers for p in layer.parameters())


def _root(logits: Tensor) -> Tensor:
    """Rows (N, C, C) whose Gram matrices are the softmax's Fisher information."""
    probs = logits.double().softmax(1)
    return probs.sqrt()[..., None] * (torch.eye(probs.shape[1]) - probs[:, None])


@torch.no_grad()
def of_last_layer(layer: nn.Linear, train: Tensor, test: Tensor) -> Exact:
    """`train` and `test` are the layer's inputs."""
    classes, root = layer.out_features, _root(layer(train))
    train, test = (nn.functional.pad(x.double(), (0, 1), value=1) for x in (train, test))
    # The softmax cannot see the sum of the logits, so only their contrasts are decomposed.
    contrasts = torch.linalg.eigh(torch.ones(classes, classes).double())[1][:, :-1]
    information = (root := root @ contrasts).mT @ root
    blocks = [
        torch.cat([(train.T * weights) @ train for weights in row.T], 1)
        for row in information.unbind(1)
    ]
    values, vectors = torch.linalg.eigh(torch.cat(blocks))
    values = values.clamp_min(0)
    along = test @ (vectors * values.sqrt()).unflatten(0, (classes - 1, -1))
    prior = test.square().sum(1)[:, None, None] * torch.eye(classes)
    return Exact(values, _squares([layer]), contrasts @ along.transpose(0, 1), prior)


def _factors(
    model: nn.Module, layers: list[Layer], x: Tensor
) -> tuple[Tensor, Iterator[tuple[Tensor, Tensor]]]:
    """The logits; and each layer's inputs (N, S, in) and output gradients (N, C, S, out)."""
    seen: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def keep(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        seen[layer] = inputs[0].detach().clone(), output
        return output.clone()  # which the next step may change in place

    hooks = [layer.register_forward_hook(keep) for layer in layers]
    logits = model(x)
    for hook in hooks:
        hook.remove()
    outputs = [seen[layer][1] for layer in layers]
    by_class = [torch.autograd.grad(one.sum(), outputs, retain_graph=True) for one in logits.T]

    def each() -> Iterator[tuple[Tensor, Tensor]]:
        for layer, *gradients in zip(layers, *by_class, strict=True):
            a, g = seen.pop(layer)[0], torch.stack(gradients, 1)
            if isinstance(layer, nn.Conv2d):
                settings = layer.kernel_size, layer.dilation, layer.padding, layer.stride
                a, g = nn.functional.unfold(a, *settings).mT, g.flatten(3).mT
            a, g = a.reshape(len(a), -1, a.shape[-1]), g.reshape(*g.shape[:2], -1, g.shape[-1])
            yield nn.functional.pad(a, (0, int(layer.bias is not None)), value=1), g

    return logits.detach(), each()


def _kernel(a: Tensor, g: Tensor) -> Tensor:
    """One layer's share of J J', from its written-out gradients or else position by position."""
    (examples, classes, positions, outputs), total = g.shape, torch.zeros(()).double()
    if positions**2 * outputs > a.shape[2] * outputs / 2:
        for part in g.split(max(1, _PIECE // (examples * classes * a.shape[2])), 3):
            rows = (part.mT.flatten(1, 2) @ a).view(examples * classes, -1)
            total = total + rows @ rows.T
        return total
    step, found = max(1, _PIECE // (examples * (classes * positions) ** 2)), []
    for some_a, some_g in zip(a.split(step), g.split(step), strict=True):
        pairs = (some_g.flatten(0, 2) @ g.flatten(0, 2).T).view(*some_g.shape[:3], *g.shape[:3])
        alike = some_a.flatten(0, 1) @ a.flatten(0, 1).T
        pairs *= alike.view(len(some_a), 1, positions, examples, 1, positions)
        found.append(pairs.sum((2, 5)).view(-1, examples * classes))
    return torch.cat(found).double()


def of_layers(model: nn.Module, layers: list[Layer], train: Tensor, test: Tensor) -> Exact:
    logits, factors = _factors(model, layers, torch.cat((train, test)))
    (examples, classes), count = logits.shape, len(train)
    kernel = torch.zeros(logits.numel(), logits.numel()).double()
    for a, g in factors:
        kernel += _kernel(a, g)
    own = kernel.view(examples, classes, examples, classes)[count:, :, count:]
    root = torch.block_diag(*_root(logits[:count]))
    seeded = kernel[:, : len(root)] @ root.T
    values, vectors = torch.linalg.eigh(root @ seeded[: len(root)])
    projections = (seeded[len(root) :] @ vectors).unflatten(0, (-1, classes))
    prior = own.diagonal(0, 0, 2).permute(2, 0, 1)
    return Exact(values.clamp_min(0), _squares(layers), projections, prior)
