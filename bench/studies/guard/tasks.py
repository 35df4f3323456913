"""The study's classifiers, and which of them the guard's method was chosen on."""

import dataclasses
from collections.abc import Callable
from functools import partial
from pathlib import Path

from torch import Tensor, nn

from ..paper import networks
from ..paper.baselines import outputs
from ..paper.training import Recipe, load_or_train, train
from . import data
from .data import Data, Sizes

_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_WHOLE = Recipe("adam", 3e-3, 12, 64, 1e-4, "cosine", True)
_HEAD = Recipe("adam", 3e-3, 40, 64, 1e-3, "cosine", True)


@dataclasses.dataclass(frozen=True)
class Task:
    """A classifier and its data.

    `chosen_on` is true if the guard's method and constants were chosen by looking at this task.
    `recipe` trains the whole model, or only its head if it is `pretrained`; None trains nothing.
    """

    title: str
    chosen_on: bool
    read: Callable[[Path, Sizes], Data]
    sizes: Sizes
    build: Callable[[], nn.Module]
    recipe: Recipe | None = _WHOLE
    pretrained: bool = False

    def trained(self, data: Data, cache: Path | None) -> nn.Module:
        if self.recipe is None:
            return self.build().eval()
        trainer = _train_head if self.pretrained else train
        return load_or_train(self.build, data.train, trainer, self.recipe, cache=cache)[0]


def _train_head(model: nn.Sequential, x: Tensor, y: Tensor, recipe: Recipe) -> None:
    train(model[-1], outputs(model[:-1].eval(), x, 64), y, recipe)


def _mlp(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    return nn.Sequential(nn.Flatten(), *networks.mlp(widths, activation))


def _cnn(pixels: int, hidden: int, classes: int) -> nn.Sequential:
    """`pixels` is how many are left after two convolutions that each halve the image."""
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 5, 2, 2), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU()),
        *_mlp(32 * pixels, hidden, classes),
    )


class _Reduced(nn.Module):
    """A Hugging Face model, with its output reduced to one vector for each example."""

    def __init__(self, model: nn.Module, reduce: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model, self.reduce = model, reduce

    def forward(self, x: Tensor) -> Tensor:
        return self.reduce(self.model(x))


def _resnet() -> nn.Module:
    import timm

    body = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)
    return nn.Sequential(body, nn.Linear(512, 6))


def _dinov2() -> nn.Module:
    from transformers import AutoModel

    body = AutoModel.from_pretrained("facebook/dinov2-small")
    return nn.Sequential(_Reduced(body, lambda out: out.pooler_output), nn.Linear(384, 6))


def _minilm() -> nn.Module:
    from transformers import AutoModel

    body = AutoModel.from_pretrained(_MINILM, add_pooling_layer=False)
    return nn.Sequential(
        _Reduced(body, lambda out: out.last_hidden_state.mean(1)), nn.Linear(384, 2)
    )


def _distilbert() -> nn.Module:
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained(_DISTILBERT)
    return _Reduced(model, lambda out: out.logits)


_GREY, _TRIPLES = Sizes(6000, 1000, 2000, 1000), Sizes(6000, 1000, 1200, 800)
_PHOTOGRAPHS = Sizes(1200, 400, 700, 500)

#: Tune nothing on the second half, which is for reporting.
TASKS = {
    "mlp-digits": Task(
        "MLP, MNIST", True, partial(data.grey, "mnist"), _GREY, partial(_mlp, 784, 256, 128, 6)
    ),
    "cnn-clothes": Task(
        "CNN, FashionMNIST",
        True,
        partial(data.grey, "fashion_mnist"),
        _GREY,
        partial(_cnn, 49, 64, 6),
    ),
    "mlp-triples": Task(
        "MLP, three digits",
        True,
        partial(data.triples, "mnist"),
        _TRIPLES,
        partial(_mlp, 588, 256, 256, 125),
    ),
    "protein": Task(
        "MLP, protein table",
        True,
        partial(data.table, "protein", "wine_white", (3.0, 9.0, 16.0)),
        _GREY,
        partial(_mlp, 9, 128, 128, 3),
    ),
    "resnet": Task(
        "ResNet-18, CIFAR-10",
        True,
        partial(data.photographs, 64, (0, 1, 2, 3, 4, 5)),
        _PHOTOGRAPHS,
        _resnet,
        _HEAD,
        pretrained=True,
    ),
    "minilm": Task(
        "MiniLM, IMDB",
        True,
        partial(data.reviews, _MINILM),
        Sizes(1200, 400, 500, 300),
        _minilm,
        _HEAD,
        pretrained=True,
    ),
    "cnn-digits": Task(
        "CNN, MNIST", False, partial(data.grey, "mnist"), _GREY, partial(_cnn, 49, 128, 6)
    ),
    "mlp-clothes": Task(
        "MLP, FashionMNIST",
        False,
        partial(data.grey, "fashion_mnist"),
        _GREY,
        partial(_mlp, 784, 200, 200, 6, activation=nn.GELU),
    ),
    "cnn-triples": Task(
        "CNN, three garments",
        False,
        partial(data.triples, "fashion_mnist"),
        Sizes(3000, 600, 800, 400),
        partial(_cnn, 44, 256, 125),
    ),
    "wine": Task(
        "MLP, wine table",
        False,
        partial(data.table, "wine_white", "naval", (5.5, 6.5)),
        Sizes(1800, 500, 700, 500),
        partial(_mlp, 11, 64, 64, 2),
    ),
    "dinov2": Task(
        "DINOv2, CIFAR-10",
        False,
        partial(data.photographs, 70, (0, 2, 3, 6, 7, 9)),
        _PHOTOGRAPHS,
        _dinov2,
        _HEAD,
        pretrained=True,
    ),
    "distilbert": Task(
        "DistilBERT, IMDB",
        False,
        partial(data.reviews, _DISTILBERT),
        Sizes(800, 300, 400, 200),
        _distilbert,
        None,
        pretrained=True,
    ),
}
