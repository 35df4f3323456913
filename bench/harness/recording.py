"""The options, the isolated jobs and the results file that the timed studies share."""

import argparse
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from .environment import RESULTS, collect_environment
from .isolation import OK, Isolator


def parse(parser: argparse.ArgumentParser, argv: list[str] | None) -> argparse.Namespace:
    """Add the options that a `Recording` reads to a study's own, and parse them all."""
    parser.add_argument("--small", action="store_true", help="a smoke test, on tiny models")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--output", type=Path, help="a JSON file to add to; in bench/results")
    options = parser.parse_args(argv)
    if options.small and not options.output:
        parser.error("--small needs --output, so that it does not replace real results")
    return options


class Recording:
    """One run of a study. Its `records` start as the file's, and `save` writes them back."""

    def __init__(self, study: str, options: argparse.Namespace, preload: Sequence[str]) -> None:
        """The modules in `preload` are imported once for all the jobs."""
        self.device = device = torch.device(options.device)
        self.output: Path = options.output or RESULTS / f"{device.type}-{study}.json"
        self.isolator = Isolator(list(preload), math.inf)
        found = self.isolator.run(collect_environment, device, limit=120)
        if found.status != OK:
            raise SystemExit(f"cannot run on {device}: {found.reason}")
        self.environment: dict[str, Any] = found.values[0]
        self.records = json.loads(self.output.read_text()) if self.output.exists() else {}

    def save(self) -> None:
        self.output.write_text(json.dumps(self.records, indent=1) + "\n")
