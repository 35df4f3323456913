"""The study's classifiers: a pretrained body, and a last layer that is trained on the data."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..guard import data
from ..guard.data import Data, Sizes
from .exact import Layer

_MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class _MeanOfTokens(nn.Module):
    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body

    def forward(self, ids: Tensor) -> Tensor:
        pooled: Tensor = self.body(ids).last_hidden_state.mean(1)
        return pooled


def _resnet(small: bool) -> nn.Sequential:
    if small:
        body = nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(True), nn.Conv2d(4, 6, 16, bias=False)
        return nn.Sequential(nn.Sequential(*body, nn.Flatten()), nn.Linear(6, 10))
    import timm

    return nn.Sequential(
        timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0), nn.Linear(512, 10)
    )


def _minilm(small: bool) -> nn.Sequential:
    if small:
        body = nn.Embedding(7, 4), nn.Linear(4, 3), nn.Tanh(), nn.Flatten()
        return nn.Sequential(nn.Sequential(*body), nn.Linear(15, 2))
    from transformers import AutoModel

    encoder = AutoModel.from_pretrained(_MINILM, add_pooling_layer=False)
    return nn.Sequential(_MeanOfTokens(encoder), nn.Linear(384, 2))


def _photographs(side: int, folder: Path, sizes: Sizes) -> Data:
    return data.photographs(side, tuple(range(10)), folder, sizes)


def _reviews(folder: Path, sizes: Sizes) -> Data:
    return data.reviews(_MINILM, folder, sizes._replace(unfamiliar=1))


class Case(NamedTuple):
    title: str
    params: str
    build: Callable[[bool], nn.Sequential]
    read: Callable[[Path, Sizes], Data]
    train: int
    test: int
    #: The test inputs that laplace-torch takes at once. It writes out their Jacobians.
    predicted: int

    def model(self, small: bool) -> nn.Sequential:
        """The model, in which only the `layers` require grad."""
        torch.manual_seed(0)
        model = self.build(small).eval().requires_grad_(False)
        for layer in self.layers(model):
            layer.requires_grad_()
        return model

    def layers(self, model: nn.Module) -> list[Layer]:
        """Kronecker factors are only for linear and convolutional layers."""
        layers = [module for module in model.modules() if isinstance(module, Layer)]
        return layers if self.params == "all" else layers[-1:]

    def examples(self, folder: Path, small: bool) -> list[Tensor]:
        """The training inputs and labels, and then the test ones."""
        if not small:
            found = self.read(folder, Sizes(self.train, 0, self.test, 0))
            return [*found.train, *found.test]
        text = self.build is _minilm
        x = torch.randint(7, (27, 5)) if text else torch.randn(27, 3, 32, 32)
        y = torch.randint(2 if text else 10, (27,))
        return [x[:24], y[:24], x[24:], y[24:]]


CASES = {
    "resnet": Case("ResNet-18", "last_layer", _resnet, partial(_photographs, 96), 2000, 1000, 100),
    "minilm": Case("MiniLM", "last_layer", _minilm, _reviews, 2000, 1000, 100),
    "resnet-all": Case("ResNet-18", "all", _resnet, partial(_photographs, 32), 128, 6, 1),
    "minilm-all": Case("MiniLM", "all", _minilm, _reviews, 128, 24, 2),
}
