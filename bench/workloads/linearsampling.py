"""What LinearSampling does, on the usual rival: the drop-in is timed against it.

It follows LinearSampling's draws and steps, so the same seed gives the same samples. It leaves out
the DataLoader and the metrics of every batch, and takes a last layer's features and the output from
one pass where LinearSampling makes two.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .baseline import JacrevSampler, TorchFuncSampler

#: The function from a batch to the last layer's input, and that layer.
Split = tuple[Callable[[Tensor], Tensor], nn.Module]


@dataclass(frozen=True)
class Settings:
    """The keywords of `train`, with LinearSampling's defaults."""

    bs: int
    gamma: float = 1.0
    S: int = 10
    epochs: int = 100
    lr: float = 0.01
    mu: float = 0.9


def split(network: Any) -> Split:
    """The backbone and the head of an `nn.Sequential`, or of GPT-2 on texts without padding."""
    if isinstance(network, nn.Sequential):
        return network[:-1], network[-1]
    return lambda ids: network.transformer(ids).last_hidden_state[:, -1], network.score


class Original(TorchFuncSampler):
    """vmap of jvp and of vjp on each batch; or matrix products, on features or on a full batch."""

    def __init__(self, network: nn.Module, glm_type: str, settings: Settings) -> None:
        self._split, self._settings = split(network) if glm_type == "LL" else None, settings
        given: Any = {"samples": settings.S, "prior_std": settings.gamma, "lr": settings.lr}
        sampled = self._split[1] if self._split else network
        super().__init__(sampled, seed=0, momentum=settings.mu, **given)
        if self._split:
            self._weights.pop("bias", None)
        else:
            self._writer = JacrevSampler(network, seed=0, momentum=settings.mu, **given)

    def draw(self) -> None:
        """Draw the prior from the global generator, in LinearSampling's order."""
        weights, count = self._weights, self._samples
        if self._split:
            (weight,) = weights.values()
            noise = weight.new_empty(*weight.shape, count).normal_(0, self._prior_std)
            drawn = {"weight": noise.permute(2, 0, 1).contiguous()}
        else:
            drawn = {name: w.new_empty(count, *w.shape) for name, w in weights.items()}
            for sample in range(count):
                for offsets in drawn.values():
                    offsets[sample].normal_(0, self._prior_std)
        self._offsets, self._velocities = [drawn], []
        self._start = self._flat()

    def _flat(self) -> Tensor:
        return torch.cat([offsets.flatten(1) for offsets in self._offsets[0].values()], 1)

    def _linear(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The features (n, D) and the output; or for all weights the rows (n C, P) and it."""
        if self._split:
            backbone, head = self._split
            return (features := backbone(x)), head(features)
        rows, output = self._writer._rows_and_output(x)
        return torch.cat([*rows.values()], 1), output

    def _momentum_in(self, epoch: int) -> float:
        return self._settings.mu if epoch else 0.0

    @torch.no_grad()
    def train(self, x: Tensor, y: Tensor | None, keep_features: bool = False) -> "Original":
        """Draw and descend. A classifier has no `y`.

        LinearSampling runs the backbone in every epoch, unless there is one batch. With
        `keep_features` it runs once, as an engineer would have it.
        """
        size, epochs = self._settings.bs, range(self._settings.epochs)
        if full := size >= len(x):
            iter(DataLoader(range(1)))  # type: ignore[arg-type]  # it draws a seed
        self.draw()
        inputs = x.split(size)
        labels = [None] * len(inputs) if y is None else y.split(size)
        if not (full or self._split):
            for epoch in epochs:
                self._momentum = self._momentum_in(epoch)
                for batch in zip(inputs, labels, strict=True):
                    self.step(*batch)
            return self
        kept = [*map(self._linear, inputs)] if full or keep_features else None
        offsets = self._flat()
        velocity = torch.zeros_like(offsets)
        for epoch in epochs:
            for (matrix, f), label in zip(kept or map(self._linear, inputs), labels, strict=True):
                moving, speed = (t.view(-1, matrix.shape[1]) for t in (offsets, velocity))
                residual = moving @ matrix.T
                if label is not None:
                    target = (label - f).T if self._split else label - f
                    residual.view(self._samples, -1).sub_(target.flatten())
                speed.addmm_(residual, matrix, beta=self._momentum_in(epoch), alpha=1 / f.numel())
                moving.sub_(speed, alpha=self._lr)
        own = self._offsets[0].values()
        for held, part in zip(own, offsets.split([t[0].numel() for t in own], 1), strict=True):
            held.copy_(part.view(held.shape))
        return self

    def error(self, theta: Tensor) -> float:
        """The distance of the weights `theta` (P, S) from these, over the distance these moved."""
        centre = torch.cat([weight.flatten() for weight in self._weights.values()])
        offsets = self._flat()
        return float((theta.T - centre - offsets).norm() / (offsets - self._start).norm())

    @torch.no_grad()
    def eval(self, x: Tensor) -> Tensor:
        """The samples' outputs on one batch, (S, n, C)."""
        if self._split is None:
            return self._predict(self._offsets[0], x)
        features, output = self._linear(x)
        return output + (self._offsets[0]["weight"] @ features.T).mT

    def test(self, x: Tensor, bs: int) -> Tensor:
        return torch.cat([*map(self.eval, x.split(bs))], 1)
