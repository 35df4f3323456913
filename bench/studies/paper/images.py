"""Table 4, MNIST and FashionMNIST.

LeNet has sigmoids and average pooling, and is trained on all 60,000 images as in Table 7. Of the
test set, 2,000 images are for validation and 8,000 for the scores, with 8,000 from the other set as
unfamiliar inputs. ResNet-9 has 608, 152 and 304, so its VARROC-ID is good to about 0.03. V is by
softmax variance, MI by mutual information, and L by the logits' variance. Laplace is
laplace-torch's on the last layer, with Kronecker factors and the prior of greatest evidence.
Dropout is ten masks at 0.1 before the last layer, added after training. The ensemble's time
includes training.
"""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import fastlin
from fastlin import metrics
from fastlin.compat.util import multiclass_probit_probs, ternary_search

from . import baselines, networks, tables
from .results import Results, Row, argument_parser, measured, solver_note
from .training import Recipe, load_or_train, train

#: Each set is the other's unfamiliar data.
OTHER = {"mnist": "fashion_mnist", "fashion_mnist": "mnist"}
BATCH = 152


class Glm(NamedTuple):
    lr: float
    epochs: int
    batch: int
    samples: int
    prior_std: float


#: Table 7. It omits the last layer's `prior_std`, which is taken from the authors' programs.
GLMS = {
    ("lenet", "mnist", "all"): Glm(0.01, 10, BATCH, 10, 0.01),
    ("lenet", "mnist", "last_layer"): Glm(0.01, 20, 56, 10, 1.0),
    ("lenet", "fashion_mnist", "all"): Glm(0.01, 10, BATCH, 10, 0.01),
    ("lenet", "fashion_mnist", "last_layer"): Glm(0.01, 20, BATCH, 100, 1.0),
    ("resnet9", "mnist", "all"): Glm(0.01, 2, BATCH, 10, 0.01),
    ("resnet9", "mnist", "last_layer"): Glm(0.01, 2, BATCH, 10, 0.5),
    ("resnet9", "fashion_mnist", "all"): Glm(0.001, 2, BATCH, 10, 0.01),
    ("resnet9", "fashion_mnist", "last_layer"): Glm(0.01, 2, BATCH, 10, 0.5),
}


@dataclasses.dataclass(frozen=True)
class Setup:
    """An experiment's network and sizes.

    `train`, `validation` and `test` count images. `members` is the size of the ensemble.
    """

    network: str
    recipe: Recipe
    train: int
    validation: int
    test: int
    members: int = 3
    small: bool = False

    def shrunk(self) -> "Setup":
        recipe = dataclasses.replace(self.recipe, epochs=2)
        return Setup(self.network, recipe, 12, 16, 40, members=2, small=True)


SETUPS = {
    "lenet": Setup(
        "lenet", Recipe("adam", 5e-3, 35, BATCH, 1e-4, "cosine", True), 60000, 2000, 8000
    ),
    "resnet9": Setup("resnet9", Recipe("adam", 1e-3, 10, 100, 1e-4, "cosine", True), 608, 152, 304),
}


class HeldOut(NamedTuple):
    """Labelled images that the network was not trained on, and as many from the other set."""

    x: Tensor
    y: Tensor
    outside: Tensor


class Images(NamedTuple):
    train: tuple[Tensor, Tensor]
    validation: HeldOut
    test: HeldOut


def read(folder: Path, name: str, setup: Setup) -> Images:
    """The first training images. The test set is divided at random into validation and test."""

    def part(source: str, kind: str, chosen: Any) -> tuple[Tensor, Tensor]:
        with np.load(folder / f"{source}.npz") as arrays:
            x, y = torch.tensor(arrays[f"x_{kind}"]), torch.tensor(arrays[f"y_{kind}"])
        chosen = chosen(len(x))
        return x[chosen][:, None] / 255, y[chosen].long()

    def shuffled(count: int) -> Tensor:
        order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
        return order[: setup.validation + setup.test]

    held = (*part(name, "test", shuffled), part(OTHER[name], "test", shuffled)[0])
    return Images(
        part(name, "train", lambda _: slice(setup.train)),
        HeldOut(*(tensor[: setup.validation] for tensor in held)),
        HeldOut(*(tensor[setup.validation :] for tensor in held)),
    )


def network(setup: Setup, data: Images, seed: int, cache: Path | None) -> tuple[nn.Module, float]:
    build = networks.lenet if setup.network == "lenet" else partial(networks.resnet9, setup.small)
    trainer = _train_channels_last if setup.network == "lenet" else train
    return load_or_train(build, data.train, trainer, setup.recipe, seed, cache)


def _train_channels_last(model: nn.Module, x: Tensor, y: Tensor, recipe: Recipe) -> None:
    """Trains in the channels-last layout, which is quicker for LeNet.

    On a narrow ResNet, torch 2.14's backward pass crashes in this layout.
    """
    train(model.to(memory_format=torch.channels_last), x, y, recipe)


def scores(predict: Callable[[Tensor], Any], held: HeldOut) -> Row:
    inside, outside = predict(held.x), predict(held.outside)
    return _label_scores(inside.output, inside.probs, held.y) | {
        "varroc_id": metrics.varroc_id(inside, held.y),
        "varroc_ood": metrics.varroc_ood(inside, held.y, outside),
        "mi_id": metrics.varroc_id(inside, held.y, score="mutual_information"),
        "mi_ood": metrics.varroc_ood(inside, held.y, outside, score="mutual_information"),
        "logit_id": metrics.varroc_id(inside, held.y, score="logit_variance"),
        "logit_ood": metrics.varroc_ood(inside, held.y, outside, score="logit_variance"),
    }


def _label_scores(output: Tensor, probs: Tensor, y: Tensor) -> Row:
    return {
        "accuracy": float((output.argmax(1) == y).double().mean()),
        "lppd": metrics.lppd(probs, y),
        "ece": metrics.classification_ece(probs, y),
    }


@dataclasses.dataclass(frozen=True)
class Job:
    """One network on one set. Each method is timed from the trained network to its test scores."""

    name: str
    setup: Setup
    data: Images
    model: nn.Module
    cache: Path | None
    most_epochs: int | None

    def paper(self, params: str) -> Row:
        """Scores fastlin at the paper's settings.

        As in the authors' programs, the tuned scale enters the probabilities, and not VARROC.
        """
        glm, held = GLMS[self.setup.network, self.name, params], self.data.validation
        if params == "all" and self.most_epochs:
            glm = glm._replace(epochs=min(glm.epochs, self.most_epochs))
        posterior = fastlin.fit(
            self.model,
            self.data.train,
            "classification",
            params=params,
            samples=glm.samples,
            prior_std=glm.prior_std,
            solver=fastlin.SGD(glm.lr, momentum=0.9, epochs=glm.epochs),
            batch_size=glm.batch,
            progress=False,
        )
        tuning = posterior.predict(held.x)
        probs = partial(multiclass_probit_probs, tuning.output)
        variance = tuning.variance
        scale = ternary_search(
            lambda scale: -metrics.lppd(probs(scale**2 * variance), held.y), 0.01, 100, 100
        )

        def predict(x: Tensor) -> baselines.Sampled:
            p = posterior.predict(x)
            scaled = multiclass_probit_probs(p.output, scale**2 * p.variance)
            return baselines.Sampled(
                p.output, scaled, p.variance, p.softmax_variance, p.mutual_information
            )

        return scores(predict, self.data.test) | glm._asdict() | {"scale": scale}

    def defaults(self, params: str) -> Row:
        # Under batch statistics the batch size is part of the model, and fit asks for it.
        batch = BATCH if self.setup.network == "resnet9" else None
        held = self.data.validation
        posterior = fastlin.fit(
            self.model,
            self.data.train,
            "classification",
            params=params,
            batch_size=batch,
            progress=False,
        )
        solver = solver_note(posterior)
        posterior.calibrate((held.x, held.y))
        return scores(partial(posterior.predict, batch_size=batch), self.data.test) | {
            "prior_std": posterior.prior_std,
            "noise_std": posterior.noise_std,
            "solver": solver,
        }

    def softmax(self) -> Row:
        """Scores the network alone, with one less its greatest probability as the uncertainty."""
        x, y, outside = self.data.test
        logits, unfamiliar = (
            baselines.outputs(self.model, t, BATCH).double() for t in (x, outside)
        )
        uncertainty, right = 1 - logits.softmax(1).amax(1), logits.argmax(1) == y
        return _label_scores(logits, logits.softmax(1), y) | {
            "varroc_id": metrics.auroc(uncertainty[~right], uncertainty[right]),
            "varroc_ood": metrics.auroc(1 - unfamiliar.softmax(1).amax(1), uncertainty[right]),
        }

    def dropout(self) -> Row:
        return scores(baselines.dropout(self.model, BATCH), self.data.test)

    def laplace(self) -> Row:
        return scores(baselines.laplace(self.model, self.data.train, BATCH), self.data.test)

    def ensemble(self) -> Row:
        """Scores a deep ensemble. Its time includes training every member but the first."""
        seeds = range(1, self.setup.members)
        others = [network(self.setup, self.data, seed, self.cache) for seed in seeds]
        start = time.process_time()
        members = [self.model, *(member for member, _ in others)]
        row = scores(baselines.ensemble(members, BATCH), self.data.test)
        training = math.fsum(seconds for _, seconds in others)
        return row | {"cpu_seconds": training + time.process_time() - start}


METHODS = (
    *("paper:last_layer", "defaults:last_layer", "paper:all", "defaults:all"),
    *("laplace", "dropout", "ensemble", "softmax"),
)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser("paper-images", __doc__, "paper-NETWORK")
    parser.add_argument("--network", choices=SETUPS, default="lenet")
    parser.add_argument("--sets", nargs="+", choices=OTHER, default=list(OTHER))
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    for count in ("train", "validation", "test"):
        parser.add_argument(f"--{count}", type=int, metavar="N", help=f"how many {count} images")
    parser.add_argument("--members", type=int, help="the size of the ensemble; 3")
    parser.add_argument("--epochs", type=int, help="of training, in place of Table 7's")
    parser.add_argument("--seed", type=int, default=0, help="another network, for a few methods")
    parser.add_argument("--sgd-epochs", type=int, help="a limit on Table 7's, for all parameters")
    arguments = parser.parse_args(argv)
    if arguments.seed and "ensemble" in arguments.methods:
        parser.error("the ensemble is made of the first seeds. With --seed, name other --methods")
    results = Results(f"paper-{arguments.network}", arguments)
    setup = SETUPS[arguments.network]
    sizes = {key: getattr(arguments, key) for key in ("train", "validation", "test", "members")}
    setup = dataclasses.replace(
        setup.shrunk() if arguments.small else setup, **{k: n for k, n in sizes.items() if n}
    )
    recipe = dataclasses.replace(setup.recipe, epochs=arguments.epochs or setup.recipe.epochs)
    setup = dataclasses.replace(setup, recipe=recipe)
    for name in arguments.sets:
        data = read(arguments.data, name, setup)
        found = {"train": len(data.train[0]), "test": len(data.test.x)}
        described = dataclasses.asdict(setup) | found
        model, seconds = network(setup, data, arguments.seed, arguments.cache)
        suffix = f", seed {arguments.seed}" if arguments.seed else ""
        results.add(name, described, "network" + suffix, {"cpu_seconds": seconds})
        job = Job(name, setup, data, model, arguments.cache, arguments.sgd_epochs)
        for method in arguments.methods:
            kind, *params = method.split(":")
            torch.manual_seed(0)
            row = measured(partial(getattr(job, kind), *params))
            results.add(name, described, method + suffix, row)
            print(name, method, "done", flush=True)
    print(tables.images(results.sets))
