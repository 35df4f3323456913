"""The tables of the study `guard`: a row for each classifier, and then the means."""

from functools import reduce
from statistics import fmean
from typing import Any

from .cells import markdown

Results = dict[str, Any]
#: For each heading, the keys that lead to its figure among a task's methods.
Columns = dict[str, tuple[str, ...]]

#: What a score should find, and the scores that need no guard.
KINDS, FREE = ("mistakes", "near", "far"), ("softmax", "kNN", "Mahalanobis")
_SCORES = {
    **{score: ("last_layer", score) for score in (*FREE, "best free")},
    "novelty, last layer": ("last_layer", "novelty"),
    "novelty, all weights": ("all", "novelty"),
    "risk, last layer": ("last_layer", "risk"),
    "risk, all weights": ("all", "risk"),
}


def _auroc(kind: str, score: str) -> tuple[str, ...]:
    params, name = _SCORES[score]
    return params, "auroc", kind, name


def _mean(tasks: list[Results], keys: tuple[str, ...]) -> str:
    """The mean of a figure; or a dash, unless every task has it."""
    found = [reduce(lambda part, key: part and part.get(key), keys, t["methods"]) for t in tasks]
    return f"{fmean(found):.3f}" if found and None not in found else "-"


def _groups(sets: Results) -> dict[str, list[Results]]:
    tasks = list(sets.values())
    return {"all": tasks, "without †": [task for task in tasks if not task["setup"]["chosen_on"]]}


def _by_task(corner: str, sets: Results, columns: Columns, means: bool = True) -> str:
    tasks = sorted(sets.values(), key=lambda task: not task["setup"]["chosen_on"])
    groups = {t["setup"]["title"] + " †" * t["setup"]["chosen_on"]: [t] for t in tasks}
    groups |= {f"mean, {name}": group for name, group in _groups(sets).items() if means}
    rows = (
        [title, *(_mean(group, c) for c in columns.values())] for title, group in groups.items()
    )
    return markdown([[corner, *columns], *rows])


def means(results: Results) -> str:
    """Each score's mean AUROC over all the tasks, and over those that did not shape the method."""
    every, others = _groups(results["sets"]).values()
    columns = {kind: (every, kind) for kind in KINDS}
    columns |= {f"{kind}, without †": (others, kind) for kind in KINDS}
    rows = (
        [score, *(_mean(tasks, _auroc(kind, score)) for tasks, kind in columns.values())]
        for score in _SCORES
    )
    return markdown([["mean AUROC", *columns], *rows])


def tasks(results: Results) -> str:
    """Each task's AUROCs: the risk's on mistakes, and the novelty's on unfamiliar inputs."""
    columns = {
        "mistakes: softmax": _auroc("mistakes", "softmax"),
        "mistakes: risk": _auroc("mistakes", "risk, last layer"),
    }
    for kind in KINDS[1:]:
        columns[f"{kind}: best free"] = _auroc(kind, "best free")
        columns[f"{kind}: last layer"] = _auroc(kind, "novelty, last layer")
        columns[f"{kind}: all weights"] = _auroc(kind, "novelty, all weights")
    return _by_task("AUROC", results["sets"], columns, means=False)


def long_tables(sets: Results) -> str:
    """Every figure of every task."""
    tables = {f"AUROC, {kind}": {s: _auroc(kind, s) for s in _SCORES} for kind in KINDS}
    tables["probabilities"] = {
        "accuracy": ("last_layer", "accuracy"),
        **{f"NLL, {s}": ("last_layer", "nll", s) for s in ("softmax", "temperature", "guard")},
        "sets' coverage": ("last_layer", "coverage"),
    }
    figures = {"false alarms": "false_alarms", "accepted": "accepted", "errors": "error_rate"}
    tables["decisions"] = {
        f"{name}, {title}": (params, key)
        for params, title in (("last_layer", "last layer"), ("all", "all weights"))
        for name, key in figures.items()
    }
    return "\n\n".join(_by_task(corner, sets, columns) for corner, columns in tables.items())
