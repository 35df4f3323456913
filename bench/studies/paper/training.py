"""Training the networks that the experiments start from."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Recipe:
    """`optimizer` is "adam", or "sgd" with momentum 0.9. `schedule` is "poly", "cosine" or None."""

    optimizer: str
    lr: float
    epochs: int
    batch: int
    weight_decay: float = 0.0
    schedule: str | None = None
    shuffle: bool = False


def trained(
    build: Callable[[], nn.Module],
    data: tuple[Tensor, Tensor],
    train: Callable[[nn.Module, Tensor, Tensor, Recipe], None],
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
        train(model, *data, recipe)
    finally:
        torch.set_flush_denormal(False)
    model.to(memory_format=torch.contiguous_format).zero_grad()
    seconds = time.process_time() - start
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save({"weights": model.state_dict(), "seconds": seconds}, path.with_suffix(".new"))
        path.with_suffix(".new").replace(path)
    return model.eval(), seconds


def descend(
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
