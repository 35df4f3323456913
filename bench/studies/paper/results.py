"""The options that the experiments share, and their JSON files."""

import argparse
import json
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ...harness.environment import RESULTS, collect_environment

Row = dict[str, Any]


def argument_parser(study: str, description: str | None, output: str) -> argparse.ArgumentParser:
    """A parser with the options that the experiments share. `output` names the default file."""
    parser = argparse.ArgumentParser(prog=f"python -m bench study {study}", description=description)
    parser.add_argument("data", type=Path, help="the folder of data sets")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the trained networks")
    parser.add_argument("--output", type=Path, help=f"the JSON file; bench/results/{output}.json")
    parser.add_argument("--small", action="store_true", help="a smoke test, on very little data")
    return parser


def measured(work: Callable[[], Row]) -> Row:
    """What `work` returns, with its CPU time over all threads and any warnings that it gave."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "fastlin:")
        start = time.process_time()
        row = work()
        row.setdefault("cpu_seconds", time.process_time() - start)
    messages = sorted({text for w in caught if (text := str(w.message)).startswith("fastlin:")})
    return row | ({"warnings": messages} if messages else {})


def solver_note(posterior: Any) -> str:
    """The solver that fitted `posterior`, and its sizes."""
    chosen = posterior._record.choices["fit"]
    sizes = (f"{name} {chosen[name][0]:,}" for name in ("rows", "width") if name in chosen)
    return ", ".join((*chosen["solver"], *sizes))


class Results:
    """A JSON file that is written after each method, so that an experiment can be run in parts."""

    def __init__(self, name: str, arguments: argparse.Namespace) -> None:
        if arguments.small and arguments.output is None:
            raise SystemExit("--small needs --output, so that it does not replace real results.")
        self._path = arguments.output or RESULTS / f"{name}.json"
        self._environment = next(collect_environment(torch.device("cpu")))

    @property
    def sets(self) -> dict[str, Row]:
        return json.loads(self._path.read_text())["sets"] if self._path.exists() else {}

    def add(self, name: str, setup: Row, method: str, row: Row) -> None:
        """Records a method's row for the set `name`, dropping any rows from another `setup`."""
        sets, setup = self.sets, _rounded(setup)
        if sets.get(name, {}).get("setup") != setup:
            sets[name] = {"setup": setup, "methods": {}}
        origin = {key: self._environment[key] for key in ("commit", "threads")}
        sets[name]["methods"][method] = _rounded(row) | origin
        self._path.parent.mkdir(parents=True, exist_ok=True)
        partial = self._path.with_suffix(".partial")
        whole = {"environment": self._environment, "sets": sets}
        partial.write_text(json.dumps(whole, indent=1) + "\n")
        partial.replace(self._path)


def _rounded(value: Row) -> Row:
    return json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.5g}"))
