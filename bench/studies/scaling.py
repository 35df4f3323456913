"""Fit on some data and on ten times as much: time should grow in step, and memory not at all."""

import argparse
import json
import math
import time
import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import fastlin

from ..harness.environment import RESULTS, collect_environment
from ..harness.isolation import OK, Isolator
from ..harness.measure import peak_memory, prepare, seconds
from ..workloads import models

GROWTH = 10
#: Seconds for one size of one case.
_LIMIT = 60


@dataclass(frozen=True)
class Case:
    """A fit's settings. `batches` is the smaller of the two sizes."""

    params: str
    batch_size: int
    batches: int
    epochs: int
    memory: int | None


CASES = {
    # The features pass the budget at both sizes: 66 MB of them, and then 655 MB.
    "last-layer": Case("last_layer", 256, 32, 5, 32_000_000),
    "full-network": Case("all", 32, 30, 2, None),
}


class Stream:
    """Random images that are made as they are asked for, so that the data takes no memory."""

    def __init__(self, batches: int, batch_size: int) -> None:
        self._batches, self._batch_size = batches, batch_size

    def __len__(self) -> int:
        return self._batches

    def __iter__(self) -> Iterator[Tensor]:
        generator = torch.Generator().manual_seed(0)
        for _ in range(self._batches):
            yield torch.rand(self._batch_size, 1, 28, 28, generator=generator)


def _model(case: Case) -> nn.Module:
    if case.params == "all":
        return models.lenet(10)
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 2000), nn.ReLU(), nn.Linear(2000, 10))


def run_fit(case: Case, device: torch.device) -> Iterator[dict[str, Any]]:
    """A job that times one fit. A short fit beforehand finds the rate and serves as warm-up."""
    prepare(device)
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "fastlin: the fit barely")
    model, fits = _model(case).to(device), []

    def fit(batches: int, lr: float | None) -> None:
        posterior = fastlin.fit(
            model,
            Stream(batches, case.batch_size),
            "classification",
            params=case.params,
            solver=fastlin.SGD(lr, epochs=case.epochs),
            memory=case.memory,
            progress=False,
        )
        fits.append(posterior.report)

    fit(2, None)
    taken = seconds(lambda: fit(case.batches, fits[0].lr), device)
    yield {
        "examples": case.batches * case.batch_size,
        "seconds": taken,
        "peak_memory": peak_memory(device),
        "passes": fits[-1].passes,
        "steps": fits[-1].steps,
    }


def _record(case: Case, device: torch.device, isolator: Isolator) -> dict[str, Any]:
    sizes = []
    for batches in (case.batches, GROWTH * case.batches):
        outcome = isolator.run(run_fit, replace(case, batches=batches), device, limit=_LIMIT)
        figures = outcome.values[0] if outcome.status == OK else {"reason": outcome.reason}
        sizes.append({"status": outcome.status, **figures})
    record: dict[str, Any] = {"case": asdict(case), "sizes": sizes}
    if all(size["status"] == OK for size in sizes):
        record["growth"] = {
            key: sizes[1][key] / sizes[0][key] for key in ("seconds", "peak_memory")
        }
    return record


def _lines(name: str, record: dict[str, Any]) -> Iterator[str]:
    for size in record["sizes"]:
        if size["status"] != OK:
            yield f"{name:<14}{size['status']}: {size['reason']}"
            continue
        figures = f"{size['seconds']:7.2f} s{size['peak_memory'] / 1e9:7.2f} GB"
        yield f"{name:<14}{size['examples']:>7,} examples{figures}"
    if growth := record.get("growth"):
        figures = f"{growth['seconds']:7.2f} x{growth['peak_memory']:7.2f} x"
        yield f"{'':<14}{GROWTH:>7} times   {figures}"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench study scaling", description=__doc__)
    parser.add_argument("--small", action="store_true", help="a smoke test, on very little data")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--output", type=Path, help="the JSON file; default: in bench/results")
    options = parser.parse_args(argv)
    device = torch.device(options.device)
    stem = f"scaling-{device.type}{'-small' * options.small}-{time.strftime('%Y%m%d-%H%M%S')}"
    output = options.output or RESULTS / f"{stem}.json"

    isolator = Isolator([__name__], math.inf)
    environment = isolator.run(collect_environment, device, limit=_LIMIT)
    if environment.status != OK:
        raise SystemExit(f"cannot run on {device}: {environment.reason}")
    records = {}
    for name, case in CASES.items():
        case = replace(case, batch_size=4, batches=2) if options.small else case
        records[name] = _record(case, device, isolator)
        print(*_lines(name, records[name]), sep="\n", flush=True)
    results = {"small": options.small, "environment": environment.values[0], "cases": records}
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(json.dumps(results, indent=1) + "\n")
    print(f"\nwritten to {output}")
    return 0 if all("growth" in record for record in records.values()) else 1
