"""Training a tanh MLP on its mean square error, with the gradient written out in NumPy.

The steps are those of `training.descend`. At these sizes autograd and the optimizers spend most
of each step in overhead, and Table 1 takes about 300,000 steps.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from .training import Recipe

Layers = list[tuple[np.ndarray, np.ndarray]]


def descend(model: nn.Module, x: Tensor, y: Tensor, recipe: Recipe) -> None:
    assert not recipe.shuffle and recipe.schedule in ("poly", None)
    theta = parameters_to_vector(model.parameters()).detach().numpy()
    gradient, first, second = (np.zeros_like(theta) for _ in range(3))
    layers, gradients = _layers(model, theta), _layers(model, gradient)
    parts = zip(x.split(recipe.batch), y.split(recipe.batch), strict=True)
    batches = [(inputs.numpy(), targets.numpy()) for inputs, targets in parts]
    for step, (inputs, targets) in enumerate(batches * recipe.epochs):
        _differentiate(layers, gradients, inputs, targets)
        gradient += recipe.weight_decay * theta
        lr = recipe.lr
        if recipe.schedule == "poly":
            lr *= max(0, 1 - step / (10 * recipe.epochs)) ** 0.5
        first *= 0.9
        first += gradient
        if recipe.optimizer == "adam":
            second += 0.001 * (gradient**2 - second)
            size = np.sqrt(second / (1 - 0.999 ** (step + 1))) + 1e-8
            theta -= lr * 0.1 / (1 - 0.9 ** (step + 1)) * first / size
        else:
            theta -= lr * first
    vector_to_parameters(torch.tensor(theta), model.parameters())


def _layers(model: nn.Module, flat: np.ndarray) -> Layers:
    """Each layer's weight and bias, as views of `flat`."""
    parameters = list(model.parameters())
    parts = np.split(flat, np.cumsum([p.numel() for p in parameters])[:-1])
    views = [part.reshape(p.shape) for part, p in zip(parts, parameters, strict=True)]
    return list(zip(views[::2], views[1::2], strict=True))


def _differentiate(layers: Layers, gradients: Layers, x: np.ndarray, y: np.ndarray) -> None:
    seen = [x]
    for weight, bias in layers[:-1]:
        hidden = seen[-1] @ weight.T
        hidden += bias
        seen.append(np.tanh(hidden, out=hidden))
    weight, bias = layers[-1]
    pull, ones = 2 / y.size * (seen[-1] @ weight.T + bias - y), np.ones(len(x), x.dtype)
    for depth in reversed(range(len(layers))):
        np.dot(pull.T, seen[depth], out=gradients[depth][0])
        np.dot(ones, pull, out=gradients[depth][1])
        if depth:
            pull, slope = np.dot(pull, layers[depth][0]), np.square(seen[depth], out=seen[depth])
            pull *= np.subtract(1, slope, out=slope)
