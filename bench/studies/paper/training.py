"""Training the networks that the experiments start from."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

Loss = Callable[[Tensor, Tensor], Tensor]
Layers = list[tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Recipe:
    """The settings for training a network.

    `optimizer` is "adam", or "sgd" with momentum 0.9. `schedule` is "poly", "cosine" or None.
    """

    optimizer: str
    lr: float
    epochs: int
    batch: int
    weight_decay: float = 0.0
    schedule: str | None = None
    shuffle: bool = False


def load_or_train(
    build: Callable[[], nn.Module],
    data: tuple[Tensor, Tensor],
    trainer: Callable[[nn.Module, Tensor, Tensor, Recipe], None],
    recipe: Recipe,
    seed: int = 0,
    cache: Path | None = None,
) -> tuple[nn.Module, float]:
    """The network, in eval mode, and the CPU seconds that its training took."""
    torch.manual_seed(seed)
    model = build()
    digest = hashlib.sha256(f"{model}{recipe}{seed}".encode())
    for tensor in (*data, *model.state_dict().values()):
        digest.update(tensor.contiguous().numpy())
    path = cache and cache / f"{digest.hexdigest()[:20]}.pt"
    if path and path.exists():
        saved = torch.load(path)
        model.load_state_dict(saved["weights"])
        return model.eval(), saved["seconds"]

    start = time.process_time()
    torch.set_flush_denormal(True)  # weight decay drives idle weights there, where they are slow
    try:
        trainer(model, *data, recipe)
    finally:
        torch.set_flush_denormal(False)
    model.to(memory_format=torch.contiguous_format).zero_grad()
    seconds = time.process_time() - start
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save({"weights": model.state_dict(), "seconds": seconds}, path.with_suffix(".new"))
        path.with_suffix(".new").replace(path)
    return model.eval(), seconds


def train(
    model: nn.Module, x: Tensor, y: Tensor, recipe: Recipe, loss: Loss = nn.functional.cross_entropy
) -> None:
    shared = {"lr": recipe.lr, "weight_decay": recipe.weight_decay, "fused": True}
    if recipe.optimizer == "adam":
        optimizer = torch.optim.Adam(model.parameters(), **shared)
    else:
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, **shared)
    schedules = torch.optim.lr_scheduler
    each_step = each_epoch = None
    if recipe.schedule == "poly":  # the paper's programs never let it reach zero
        each_step = schedules.PolynomialLR(optimizer, 10 * recipe.epochs, power=0.5)
    elif recipe.schedule == "cosine":
        each_epoch = schedules.CosineAnnealingLR(optimizer, recipe.epochs)
    for _ in range(recipe.epochs):
        order = torch.randperm(len(x)) if recipe.shuffle else torch.arange(len(x))
        for batch in order.split(recipe.batch):
            optimizer.zero_grad()
            loss(model(x.index_select(0, batch)), y[batch]).backward()
            optimizer.step()
            if each_step:
                each_step.step()
        if each_epoch:
            each_epoch.step()


def train_tanh_mlp(model: nn.Module, x: Tensor, y: Tensor, recipe: Recipe) -> None:
    """Takes `train`'s steps on a tanh MLP's mean square error, with the gradient written in NumPy.

    At these sizes autograd and the optimizers spend most of each step in overhead, and Table 1
    takes about 300,000 steps.
    """
    assert not recipe.shuffle and recipe.schedule in ("poly", None)
    theta = parameters_to_vector(model.parameters()).detach().numpy()
    gradient, first, second = (np.zeros_like(theta) for _ in range(3))
    layers, gradients = _layers(model, theta), _layers(model, gradient)
    parts = zip(x.split(recipe.batch), y.split(recipe.batch), strict=True)
    batches = [(inputs.numpy(), targets.numpy()) for inputs, targets in parts]
    for step, (inputs, targets) in enumerate(batches * recipe.epochs):
        _backpropagate(layers, gradients, inputs, targets)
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


def _backpropagate(layers: Layers, gradients: Layers, x: np.ndarray, y: np.ndarray) -> None:
    activations = [x]
    for weight, bias in layers[:-1]:
        hidden = activations[-1] @ weight.T
        hidden += bias
        activations.append(np.tanh(hidden, out=hidden))
    weight, bias = layers[-1]
    delta, ones = 2 / y.size * (activations[-1] @ weight.T + bias - y), np.ones(len(x), x.dtype)
    for depth in reversed(range(len(layers))):
        np.dot(delta.T, activations[depth], out=gradients[depth][0])
        np.dot(ones, delta, out=gradients[depth][1])
        if depth:
            delta, slope = (
                np.dot(delta, layers[depth][0]),
                np.square(activations[depth], out=activations[depth]),
            )
            delta *= np.subtract(1, slope, out=slope)
