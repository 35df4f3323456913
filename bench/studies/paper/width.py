"""The paper's LeNet and IMDB rows through `fastlin.compat`, exactly and with a `width`.

Both descents take the paper's batches, rate, momentum, prior and epochs, and are timed at its ten
samples. The exact one scores those ten. The sketched one is run again with fifty, which are scored
ten at a time to show how far the draws alone move a score. LeNet is that of paper-images. GPT-2 is
pretrained and frozen under a head that is trained on 256 reviews, and reads their last 128 tokens.
Its exact descent needs 16 GB. It takes the width "auto". On LeNet that would choose the exact
descent, so the width is 4,096, whose rows take 10 GB of memory and disk.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import fastlin.compat as LinearSampling
from fastlin import metrics
from fastlin._solvers import Width

from . import images
from .results import Results, Row, argument_parser, measured

#: Appendix H gives GPT-2's.
GLMS = {"lenet": images.GLMS["lenet", "mnist", "all"], "imdb": images.Glm(1e-5, 10, 4, 10, 0.01)}
WIDTHS: dict[str, Width] = {"lenet": 4096, "imdb": "auto"}
SIDES = "exact", "sketched"
#: The sets of the paper's number of samples that the sketched side scores.
_SETS = 5
_HEAD_REVIEWS, _TOKENS = 256, 128


class Task(NamedTuple):
    """A trained network and its data sets. `labels` are the test set's."""

    network: nn.Module
    train: Any
    test: Any
    labels: Tensor
    outside: Any = None
    collate: Callable[[Any], Any] | None = None


def lenet(arguments: argparse.Namespace) -> Task:
    setup = images.SETUPS["lenet"].shrunk() if arguments.small else images.SETUPS["lenet"]
    sizes = {"train": arguments.train or setup.train, "test": arguments.test or setup.test}
    network, _ = images.network(
        setup, images.read(arguments.data, "mnist", setup), 0, arguments.cache
    )
    train, _, (x, y, outside) = images.read(arguments.data, "mnist", replace(setup, **sizes))
    return Task(network, TensorDataset(*train), TensorDataset(x), y, TensorDataset(outside))


def imdb(arguments: argparse.Namespace) -> Task:
    from examples import imdb_gpt2  # which needs transformers

    reviews = imdb_gpt2.read_reviews(arguments.data / "imdb.csv.gz", seed=0)
    model, tokenizer = imdb_gpt2.load(arguments.model)
    tokens = min(_TOKENS, model.config.n_positions)
    options = argparse.Namespace(batch_size=GLMS["imdb"].batch, tokens=tokens, device="cpu")

    def labels(some: list[imdb_gpt2.Review]) -> Tensor:
        return torch.tensor([label for _, label in some])

    def collate(some: list[imdb_gpt2.Review]) -> tuple[imdb_gpt2.Batch, Tensor]:
        return imdb_gpt2.encode(some, tokenizer, options)[0], labels(some)

    kept = arguments.cache and arguments.cache / f"{Path(arguments.model).name}-head.pt"
    if kept and kept.exists():
        model.score = nn.Linear(model.config.n_embd, 2)
        model.score.load_state_dict(torch.load(kept))
    else:
        some = reviews["train"][:_HEAD_REVIEWS]
        imdb_gpt2.train_head(model, imdb_gpt2.encode(some, tokenizer, options), labels(some))
        if kept:
            kept.parent.mkdir(parents=True, exist_ok=True)
            torch.save(model.score.state_dict(), kept)
    train, test = (
        reviews["train"][: arguments.train or 32],
        reviews["test"][: arguments.test or 96],
    )
    return Task(model, train, test, labels(test), collate=collate)


class Sampled(NamedTuple):
    """Sampled logits (S, N, C) and the network's own (N, C), as `metrics` reads them."""

    samples: Tensor
    output: Tensor

    @property
    def softmax_variance(self) -> Tensor:
        return self.samples.double().softmax(2).var(0)


def _scores(labels: Tensor, inside: Sampled, outside: Sampled | None = None) -> Row:
    row = {"varroc_id": metrics.varroc_id(inside, labels)}
    if outside is not None:
        row["varroc_ood"] = metrics.varroc_ood(inside, labels, outside)
    return row | {"median_logit_variance": float(inside.samples.var(0).median())}


def run(task: Task, glm: images.Glm, width: Width) -> Row:
    """Times `train`, in processor and in wall seconds, and scores the samples."""
    posterior = LinearSampling.Posterior(task.network, "DNN", "classification")

    def train(samples: int, keep_rows: bool = False) -> dict[str, float]:
        settings = glm.batch, glm.prior_std, samples, glm.epochs, glm.lr
        return posterior.train(
            task.train, *settings, mu=0.9, collate_fn=task.collate, width=width, keep_rows=keep_rows
        )

    torch.manual_seed(0)
    began = time.process_time(), time.perf_counter()
    row: Row = {"metrics": train(glm.samples, keep_rows=width is not None)}
    row |= {
        "cpu_seconds": time.process_time() - began[0],
        "seconds": time.perf_counter() - began[1],
    }
    if width is not None:
        row["width"] = posterior.width
        train(_SETS * glm.samples)
    tested = [
        Sampled(*posterior.test(data, glm.batch, network_mean=True, collate_fn=task.collate))
        for data in (task.test, task.outside)
        if data is not None
    ]
    row["accuracy"] = float((tested[0].output.argmax(1) == task.labels).double().mean())
    sets = ([Sampled(part, f) for part in z.split(glm.samples)] for z, f in tested)
    return row | {"sets": [_scores(task.labels, *parts) for parts in zip(*sets, strict=True)]}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser("paper-width", __doc__, "paper-width")
    add = parser.add_argument
    add("--sets", nargs="+", choices=GLMS, default=list(GLMS))
    add("--sides", nargs="*", choices=SIDES, default=list(SIDES))
    add("--train", type=int, metavar="N", help="examples to descend on; 60,000 and 32")
    add("--test", type=int, metavar="N", help="examples to score; 8,000 and 96")
    add("--model", default="openai-community/gpt2", help="a GPT-2 on the Hub or in a folder")
    arguments = parser.parse_args(argv)
    results = Results("paper-width", arguments)
    for name in arguments.sets:
        task, glm = {"lenet": lenet, "imdb": imdb}[name](arguments), GLMS[name]
        setup = glm._asdict() | {"train": len(task.train), "test": len(task.test)}
        for side in arguments.sides:
            row = measured(partial(run, task, glm, WIDTHS[name] if side == "sketched" else None))
            results.add(name, setup | {"small": arguments.small}, side, row)
            print(name, side, row, flush=True)
