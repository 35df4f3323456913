"""The study's data: familiar examples in three parts, and near and far unfamiliar inputs."""

import csv
import gzip
import random
import sysconfig
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

Labelled = tuple[Tensor, Tensor]
#: Each set of grey images is the other's far data.
_OTHER = {"mnist": "fashion_mnist", "fashion_mnist": "mnist"}
#: The length of a text, counting the tokens that open and close it.
TOKENS = 28


class Sizes(NamedTuple):
    """Numbers of examples. The near and the far inputs each number `unfamiliar`."""

    train: int
    held_out: int
    test: int
    unfamiliar: int

    @property
    def familiar(self) -> int:
        return self.train + self.held_out + self.test


class Data(NamedTuple):
    train: Labelled
    held_out: Labelled
    test: Labelled
    near: Tensor
    far: Tensor


def _divided(x: Tensor, y: Tensor, near: Tensor, far: Tensor, sizes: Sizes) -> Data:
    if len(x) < sizes.familiar or min(len(near), len(far)) < sizes.unfamiliar:
        raise ValueError(f"there are too few examples for {sizes}")
    parts = (tensor[: sizes.familiar].split(list(sizes[:3])) for tensor in (x, y))
    return Data(*zip(*parts, strict=True), near[: sizes.unfamiliar], far[: sizes.unfamiliar])


def _order(count: int, seed: int = 0) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def _images(folder: Path, name: str) -> Labelled:
    """A whole set in a random order, as bytes with the channels first."""
    with np.load(folder / f"{name}.npz") as arrays:
        x, y = (
            torch.tensor(np.concatenate([arrays[f"{key}_train"], arrays[f"{key}_test"]]))
            for key in "xy"
        )
    order = _order(len(x))
    return x[order].reshape(*x.shape[:3], -1).permute(0, 3, 1, 2), y[order].long()


def _with_inputs(data: Data, change: Any) -> Data:
    return Data(*((change(x), y) for x, y in data[:3]), change(data.near), change(data.far))


def grey(name: str, folder: Path, sizes: Sizes) -> Data:
    """The first six classes. The other four are near, and the other set is far."""
    (x, y), (far, _) = _images(folder, name), _images(folder, _OTHER[name])
    data = _divided(x[y < 6], y[y < 6], x[y >= 6], far, sizes)
    return _with_inputs(data, lambda x: x / 255)


def triples(name: str, folder: Path, sizes: Sizes) -> Data:
    """Three half-size images side by side, each from five classes, which makes 125.

    In a near input, one of the three is from an unseen class. In a far one, all are from the other
    set. No image is used twice.
    """
    (x, y), (far, _) = _images(folder, name), _images(folder, _OTHER[name])
    known, labels, unseen = x[y < 5], y[y < 5], x[y >= 5]
    count, odd = sizes.familiar + sizes.unfamiliar, torch.arange(sizes.unfamiliar)
    known, far = known[: 3 * count].unflatten(0, (-1, 3)), far[: 3 * len(odd)].unflatten(0, (-1, 3))
    labels = labels[: 3 * count].view(-1, 3) @ torch.tensor([25, 5, 1])
    near = known[sizes.familiar :].clone()
    near[odd, odd % 3] = unseen[odd]
    return _with_inputs(
        _divided(known, labels, near, far, sizes),
        lambda x: torch.nn.functional.avg_pool2d(torch.cat(x.unbind(1), -1) / 255, 2),
    )


def photographs(side: int, classes: tuple[int, ...], folder: Path, sizes: Sizes) -> Data:
    """CIFAR-10's `classes` at `side` pixels. The others are near, and FashionMNIST is far."""
    (x, y), (far, _) = _images(folder, "cifar10"), _images(folder, "fashion_mnist")
    matches = y[:, None] == torch.tensor(classes)
    known = matches.any(1)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return _with_inputs(
        _divided(x[known], matches[known].long().argmax(1), x[~known], far, sizes),
        lambda x: (
            (torch.nn.functional.interpolate(x.contiguous() / 255, side, mode="bilinear") - mean)
            / std
        ),
    )


def _table(folder: Path, name: str) -> Labelled:
    """The distinct rows of a UCI set in a random order, and their targets."""
    rows = np.loadtxt(folder / "uci" / f"{name}.csv.gz", delimiter=",", skiprows=1)
    rows = torch.tensor(np.unique(rows, axis=0), dtype=torch.float32)
    rows = rows[_order(len(rows))]
    return rows[:, :-1], rows[:, -1].contiguous()


def _standardised(x: Tensor, like: Tensor) -> Tensor:
    return (x - like.mean(0)) / like.std(0)


def table(name: str, other: str, edges: tuple[float, ...], folder: Path, sizes: Sizes) -> Data:
    """A UCI set whose target is cut into classes at `edges`.

    The last class is unseen, and so near. The far inputs are the first columns of `other` that
    vary, standardised by their own mean and deviation.
    """
    (x, target), (far, _) = _table(folder, name), _table(folder, other)
    y = torch.bucketize(target, torch.tensor(edges))
    known = y < len(edges)
    x = _standardised(x, x[known][: sizes.train])
    far = far[:, far.amax(0) > far.amin(0)][:, : x.shape[1]]
    return _divided(x[known], y[known], x[~known], _standardised(far, far), sizes)


def reviews(checkpoint: str, folder: Path, sizes: Sizes) -> Data:
    """The ends of IMDB reviews. Others with their words shuffled are near, and Python is far."""
    from transformers import AutoTokenizer

    with gzip.open(folder / "imdb.csv.gz", "rt", encoding="utf-8", newline="") as file:
        rows = [
            (r["text"].replace("<br />", " ").split(), r["label"]) for r in csv.DictReader(file)
        ]
    rows = [(words[-TOKENS:], int(label)) for words, label in rows if len(words) >= TOKENS]
    rows = rows[: sizes.familiar + sizes.unfamiliar]
    chance = random.Random(0)
    shuffled = [chance.sample(words, TOKENS) for words, _ in rows[sizes.familiar :]]
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    source = [word for path in files for word in path.read_text("utf-8").split()]
    starts = chance.sample(range(0, len(source) - TOKENS, TOKENS), sizes.unfamiliar)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint, truncation_side="left")

    def ids(texts: list[list[str]]) -> Tensor:
        joined = [" ".join(words) for words in texts]
        return torch.tensor(tokenizer(joined, truncation=True, max_length=TOKENS)["input_ids"])

    x, y = ids([words for words, _ in rows]), torch.tensor([label for _, label in rows])
    return _divided(x, y, ids(shuffled), ids([source[i : i + TOKENS] for i in starts]), sizes)
