"""Results beside the paper's, as the tables that `python -m bench report --long` prints."""

from collections.abc import Sequence

import numpy as np

from . import published
from .results import Row

_PARAMS = {"last_layer": "last layer", "all": "all"}
_BASELINES = {
    "laplace": "last-layer Laplace",
    "dropout": "MC dropout",
    "ensemble": "ensemble of {members}",
    "softmax": "greatest softmax",
}
_SCORES = {
    "varroc_id": "V-ID",
    "varroc_ood": "V-OOD",
    "mi_id": "MI-ID",
    "mi_ood": "MI-OOD",
    "logit_id": "L-ID",
    "logit_ood": "L-OOD",
    "lppd": "LPPD",
}


def _markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def _seconds(seconds: float) -> str:
    return f"{seconds:.0f}" if seconds >= 10 else f"{seconds:.2g}"


def _over_splits(method: Row | None, key: str, digits: int = 3) -> str:
    if method is None:
        return ""
    values = np.array([row[key] for row in method["splits"]])
    if key == "cpu_seconds":
        return _seconds(values.mean())
    spread = f" ± {values.std():.{digits}f}" if key in ("nll", "rmse") else ""
    return f"{values.mean():.{digits}f}{spread}"


def uci(sets: dict[str, Row]) -> str:
    """Three tables: NLL with time, RMSE, and calibration."""
    nll, rmse, calibration = [], [], []
    for name in filter(sets.__contains__, published.UCI):
        for params, shown in _PARAMS.items():
            error, error_std, loss, loss_std, ece = published.UCI[name][params]
            ours = [sets[name]["methods"].get(f"{kind}:{params}") for kind in ("paper", "defaults")]
            start = [name if params == "last_layer" else "", shown]
            nll.append(
                [
                    *(*start, f"{loss:.3f} ± {loss_std:.3f}"),
                    *(
                        _over_splits(method, key)
                        for key in ("nll", "cpu_seconds")
                        for method in ours
                    ),
                ]
            )
            rmse.append(
                [*start, f"{error:.3f} ± {error_std:.3f}", *(_over_splits(m, "rmse") for m in ours)]
            )
            calibration.append(
                [
                    *(*start, f"{ece:.3f}"),
                    *(
                        _over_splits(method, key)
                        for key in ("ece", "coverage_95")
                        for method in ours
                    ),
                ]
            )

    def header(score: str, other: str = "") -> list[str]:
        more = [f"{other}: its settings", "defaults"] if other else []
        return ["set", "`params`", f"{score}: paper", "its settings", "defaults", *more]

    return "\n\n".join(
        (
            _markdown(header("NLL", "seconds"), nll),
            _markdown(header("RMSE"), rmse),
            _markdown(header("ECE", "95% coverage"), calibration),
        )
    )


def whole_batches(sets: dict[str, Row]) -> str:
    """RMSE and NLL at the paper's settings, with descent in batches and on all the data at once."""
    rows = []
    for name in filter(sets.__contains__, published.UCI):
        for params, shown in _PARAMS.items():
            error, _, loss, _, _ = published.UCI[name][params]
            ours = [sets[name]["methods"].get(f"{kind}:{params}") for kind in ("paper", "whole")]
            if ours[1]:
                means = [
                    ", ".join(_over_splits(method, key).split()[0] for key in ("rmse", "nll"))
                    if method
                    else ""
                    for method in ours
                ]
                rows.append([name, shown, f"{error:.3f}, {loss:.3f}", *means])
    return _markdown(["set", "`params`", "RMSE, NLL: paper", "in batches", "full batch"], rows)


def images(sets: dict[str, Row]) -> str:
    """A table for each set."""
    parts = []
    for name, found in sets.items():
        setup, rows = found["setup"], []
        keys = [key for key in _SCORES if any(key in row for row in found["methods"].values())]

        def figures(row: Row, keys: list[str] = keys) -> list[str]:
            return [f"{row[key]:.3f}" if key in row else "" for key in keys]

        def ours(title: str, row: Row | None) -> list[list[str]]:
            return [[title, *figures(row), _seconds(row["cpu_seconds"])]] if row else []

        for params, shown in _PARAMS.items():
            theirs = published.IMAGES[setup["network"], name][params]
            paper = dict(zip(published.SCORES, theirs, strict=True))
            rows.append([f"{shown}: paper", *figures(paper), ""])
            rows += ours(f"{shown}: its settings", found["methods"].get(f"paper:{params}"))
            rows += ours(f"{shown}: defaults", found["methods"].get(f"defaults:{params}"))
        for method, title in _BASELINES.items():
            rows += ours(title.format(**setup), found["methods"].get(method))
        header = [name, *(_SCORES[key] for key in keys), "seconds"]
        parts.append(_markdown(header, rows))
    return "\n\n".join(parts + _seeds(sets))


def _seeds(sets: dict[str, Row]) -> list[str]:
    """VARROC on each of several networks, where a method has been run on more than one."""
    rows = []
    for name, found in sets.items():
        methods, paper = found["methods"], published.IMAGES[found["setup"]["network"], name]
        for method in sorted(methods, key=lambda method: method.split(":")[::-1]):
            others = sorted(key for key in methods if key.startswith(f"{method}, seed"))
            if others and method != "network":
                kind, _, params = method.partition(":")
                settings = "its settings" if kind == "paper" else kind
                row = [name, f"{_PARAMS[params]}: {settings}" if params else _BASELINES[kind]]
                runs = [methods[key] for key in (method, *others)]
                for i, score in enumerate(published.SCORES[:2]):
                    row += [_listed(runs, score), f"{paper[params][i]:.3f}" if params else ""]
                rows.append([*row, _listed(runs, "logit_ood")])
    header = ["set", "method", "V-ID, by seed", "paper", "V-OOD, by seed", "paper"]
    return [_markdown([*header, "L-OOD, by seed"], rows)] if rows else []


def _listed(runs: Sequence[Row], score: str) -> str:
    """Each run's score, or nothing unless all have it."""
    if not all(score in run for run in runs):
        return ""
    return ", ".join(f"{run[score]:.3f}" for run in runs)
