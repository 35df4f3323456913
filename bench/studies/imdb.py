"""Run examples/imdb_gpt2.py, and record its results with their environment.

It trains a head on the frozen, pretrained GPT-2, on the last 128 tokens of each review, and fits at
fastlin's defaults. The reviews are a CSV file with the columns text, label and split.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch

from examples import imdb_gpt2

from ..harness.environment import RESULTS, collect_environment


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m bench study imdb",
        description=__doc__,
        epilog="The file of reviews, and any other options, go to the example.",
        allow_abbrev=False,
    )
    default = RESULTS / "cpu-imdb.json"
    parser.add_argument("--output", type=Path, default=default, help="the JSON file")
    options, others = parser.parse_known_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "imdb.json")
        imdb_gpt2.main([*others, "--json", str(path)])
        results = json.loads(path.read_text())
    results["environment"] = next(collect_environment(torch.device(results["settings"]["device"])))
    options.output.write_text(json.dumps(results, indent=1) + "\n")
