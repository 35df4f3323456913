"""How well a guard finds mistakes and unfamiliar inputs, beside the scores that are free.

Each classifier gets a guard at the defaults on its last layer, and one on all its weights. The
figures are from `guard.evaluate`, on test data that neither the model nor the guard has seen. The
best free score is the best of the softmax, kNN and Mahalanobis, chosen and tuned on each task's own
test data.

The data are MNIST, FashionMNIST and CIFAR-10 as NAME.npz, IMDB reviews as imdb.csv.gz, and UCI sets
under uci/. Pretrained models are downloaded from Hugging Face.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial

from torch import nn

import fastlin
from fastlin._guard.rivals import Mahalanobis, Neighbours
from fastlin.metrics import auroc

from ...report.guard import FREE, KINDS, long_tables
from ..paper.results import Results, Row, argument_parser, measured
from .data import Data, Sizes
from .tasks import TASKS

PARAMS = ("last_layer", "all")
#: What each decision is asked for.
LEVELS = {"false_alarms": 0.05, "level": 0.9, "error_rate": 0.1}
#: The settings that the rivals may choose from, beside those that `evaluate` gives them.
NEIGHBOURS, RIDGES = (1, 3, 10, 30), (0.001, 0.3, 3.0, 30.0)
_SMALL = Sizes(40, 80, 40, 10)


def _with_hindsight(guard: fastlin.Guard, data: Data) -> Row:
    """For each kind of input to find, the best AUROC of kNN and Mahalanobis at any setting."""
    state, (x, y) = guard._state, data.test
    test, near, far = (state.scorer.scores(x, features=True) for x in (x, data.near, data.far))
    known, wrong = (state.sample.features, state.sample.classes), test.logits.argmax(1) != y
    rivals = [Mahalanobis(*known, ridge=ridge) for ridge in RIDGES]
    rivals += [Neighbours(*known, k=k) for k in NEIGHBOURS]
    found = []
    for rival in rivals:
        own = rival(test.features)
        pairs = (own[wrong], own[~wrong]), (rival(near.features), own), (rival(far.features), own)
        found.append([auroc(*pair) for pair in pairs])
    return dict(zip(KINDS, map(max, zip(*found, strict=True)), strict=True))


def evaluated(model: nn.Module, data: Data, params: str) -> Row:
    """Builds a guard without the training labels, and returns its figures on the test data."""
    guard = fastlin.guard(model, data.train[0], data.held_out, params=params, progress=False)
    report = guard.evaluate(data.test, unfamiliar={"near": data.near, "far": data.far}, **LEVELS)
    aurocs = {"mistakes": report.mistakes, **report.unfamiliar}
    if params == "last_layer":
        for kind, tuned in _with_hindsight(guard, data).items():
            aurocs[kind]["best free"] = max(tuned, *(aurocs[kind][score] for score in FREE))
    return {
        "auroc": aurocs,
        "accuracy": report.accuracy,
        "nll": report.nll,
        "false_alarms": report.false_alarms,
        "coverage": report.coverage["guard"],
        "accepted": report.accepted,
        "error_rate": report.error_rate,
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser("guard", __doc__, "guard")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--params", nargs="+", choices=PARAMS, default=PARAMS)
    parser.add_argument("--resume", action="store_true", help="skip what the JSON file has already")
    arguments = parser.parse_args(argv)
    results = Results("guard", arguments)
    for name in arguments.tasks:
        task = TASKS[name]
        if arguments.small:
            task = dataclasses.replace(task, sizes=_SMALL)
        setup = {"title": task.title, "chosen_on": task.chosen_on, "small": arguments.small}
        setup |= {"sizes": task.sizes._asdict(), "levels": LEVELS}
        earlier = results.sets.get(name, {})
        done = earlier["methods"] if arguments.resume and earlier.get("setup") == setup else ()
        if not (wanted := [params for params in arguments.params if params not in done]):
            continue
        data = task.read(arguments.data, task.sizes)
        model = task.trained(data, arguments.cache)
        for params in wanted:
            row = measured(partial(evaluated, model, data, params))
            results.add(name, setup, params, row)
            print(f"{name}, {params}: {row['cpu_seconds']:.0f} CPU seconds", flush=True)
    print(f"\n{long_tables(results.sets)}")
