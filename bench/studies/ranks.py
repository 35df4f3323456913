"""One single-threaded rank against several, over gloo on loopback.

The job is a whole fit of a CIFAR ResNet-18 with 100 classes, and the ranks' samples must agree.
"""

import argparse
import json
import os
import tempfile
import time
import warnings
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

import fastlin

from ..harness.environment import collect_environment
from ..workloads import models

#: Of the largest deviation. Float32 sums differ with the number of samples in a product.
_AGREEMENT = 1e-3


@dataclass(frozen=True)
class Case:
    """A CIFAR ResNet-18 with 100 classes, in batches of 32. The whole fit is timed."""

    params: str
    examples: int
    epochs: int
    lr: float
    small: bool = False


CASES = {"last-layer": Case("last_layer", 1536, 10, 0.01), "streamed": Case("all", 96, 1, 1e-3)}


def _rank(rank: int, size: int, case: Case, folder: Path) -> None:
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store = dist.FileStore(str(folder / f"store-{size}"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    torch.manual_seed(0)
    model = models.resnet((2, 2, 2, 2), False, 100, case.small)
    x = torch.randn(case.examples, 3, 32, 32)
    settings: dict[str, Any] = {"params": case.params, "progress": False, "group": dist.group.WORLD}
    solver = fastlin.SGD(case.lr, epochs=case.epochs)
    warnings.filterwarnings("ignore", "fastlin: the fit barely")
    fastlin.fit(model, x[:2], "classification", solver=solver, **settings)  # checks the kernels
    dist.barrier()
    began = time.perf_counter()
    posterior = fastlin.fit(model, x, "classification", solver=solver, **settings)
    dist.barrier()
    figures = {
        "seconds": time.perf_counter() - began,
        "state_bytes": 2 * posterior._predictor.form.distribution.offsets.nbytes,
        "peak_memory": posterior.report.peak_memory,
        "split": posterior._predictor.form.shard.split,
    }
    prediction = posterior.predict(x[:2])
    if rank == size - 1:  # which has the most samples
        torch.save((figures, prediction.samples - prediction.output), folder / f"seen-{size}")
    dist.destroy_process_group()


def measure(case: Case, ranks: int) -> dict[str, Any]:
    seen = []
    with tempfile.TemporaryDirectory() as name:
        for size in (1, ranks):
            torch.multiprocessing.spawn(_rank, (size, case, Path(name)), size)
            seen.append(torch.load(Path(name) / f"seen-{size}"))
    (one, expected), (several, got) = seen
    if not (error := float((got - expected).abs().max() / expected.abs().max())) <= _AGREEMENT:
        raise SystemExit(f"The ranks' samples differ from one process's by {error:.2g}.")
    speed_up = one["seconds"] / several["seconds"]
    return {
        "case": asdict(case),
        "one": one,
        "several": several,
        "error": error,
        "speed_up": speed_up,
    }


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench study ranks", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--ranks", type=int, default=2, choices=range(2, 65), metavar="N")
    parser.add_argument("--small", action="store_true", help="a smoke test, with a tiny model")
    parser.add_argument("--output", type=Path, help="also write the results to this JSON file")
    options = parser.parse_args(argv)
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no case named {unknown.pop()}")
    results = {}
    for name in options.cases or CASES:
        case = replace(CASES[name], examples=64, small=True) if options.small else CASES[name]
        results[name] = result = measure(case, options.ranks)
        one, several = result["one"], result["several"]
        print(
            f"{name}: {one['seconds']:.1f} s on one rank, {several['seconds']:.1f} s on "
            f"{options.ranks}, {result['speed_up']:.2f}x; state on a rank {one['state_bytes']:,} "
            f"and {several['state_bytes']:,} bytes"
        )
    if options.output:
        environment = next(collect_environment(torch.device("cpu"))) | {"threads": 1}
        record = {"environment": environment, "ranks": options.ranks, "cases": results}
        options.output.write_text(json.dumps(record, indent=1) + "\n")
    return 0
