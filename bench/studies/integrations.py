"""Time laplace-torch and curvlinops, each as it comes and with fastlin as its back end.

Each time is the median of five calls, after a first whose results are compared. The MLP has 3,753
parameters and the CNN 666. The transformer has 2 layers of width 64, and reads 4 batches of 16 x 64
tokens; for curvlinops its attention is unfused. "posterior" sets FastlinLaplace beside "full".
"""

import argparse
import importlib.metadata
import json
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import curvlinops
import torch
from laplace import Laplace
from laplace.curvature import CurvlinopsGGN
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader, TensorDataset

from fastlin.integrations.curvlinops import GGNLinearOperator
from fastlin.integrations.laplace import FastlinGGN

from ..harness.environment import RESULTS, collect_environment

#: The library's side comes first.
Sides = dict[str, Callable[[], Tensor]]
_TOLERANCE, _COLUMNS = 1e-4, 10


def _mlp() -> tuple[nn.Module, tuple[int, ...], int]:
    hidden = nn.Linear(20, 50), nn.Tanh(), nn.Linear(50, 50), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(50, 3)), (20,), 3


def _cnn() -> tuple[nn.Module, tuple[int, ...], int]:
    first, second = nn.Conv2d(1, 4, 3), nn.Conv2d(4, 8, 3, 2)
    model = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Flatten(), nn.Linear(32, 10))
    return model, (1, 8, 8), 10


def _laplace(network: Callable[[], Any], method: str, batch: int, small: bool) -> Sides:
    """The Jacobians of a batch, or its diagonal or full Gauss-Newton matrix."""
    model, shape, classes = network()
    x = torch.randn(4 if small else batch, *shape)
    y = torch.randint(classes, (len(x),))

    def side(backend: Any) -> Tensor:
        result: Tensor = (
            backend.jacobians(x)[0] if method == "jacobians" else getattr(backend, method)(x, y)[1]
        )
        return result

    backends = {"laplace-torch": CurvlinopsGGN, "fastlin": FastlinGGN}
    return {
        name: partial(side, backend(model.eval(), "classification"))
        for name, backend in backends.items()
    }


class _Transformer(nn.Module):
    def __init__(self, tokens: int, length: int, width: int, layers: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(tokens, width), nn.Embedding(length, width)
        block = partial(nn.TransformerEncoderLayer, activation="gelu", batch_first=True)
        self.blocks = nn.Sequential(*(block(width, 4, 4 * width) for _ in range(layers)))
        self.head = nn.Linear(width, 2)

    def forward(self, ids: Tensor) -> Tensor:
        embedded = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        logits: Tensor = self.head(self.blocks(embedded).mean(1))
        return logits


@contextmanager
def _forward_mode() -> Iterator[None]:
    """Turns off fused attention, which lacks the forward-mode derivatives that curvlinops needs."""
    fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)


def _gauss_newton(small: bool) -> Sides:
    """One Gauss-Newton product. Only "fastlin, cached" keeps anything from one to the next."""
    tokens, length, width, layers, batch = (11, 4, 8, 1, 2) if small else (1000, 64, 64, 2, 16)
    model = _Transformer(tokens, length, width, layers).eval()
    data = [(torch.randint(tokens, (batch, length)), torch.randint(2, (batch,))) for _ in range(4)]
    arguments = model, nn.CrossEntropyLoss(), list(model.parameters()), data
    theirs = curvlinops.GGNLinearOperator(*arguments, check_deterministic=False)
    V = torch.randn(theirs.shape[1], _COLUMNS)
    return {
        "curvlinops": partial(_forward_mode()(theirs.__matmul__), V),
        "fastlin": partial(GGNLinearOperator(*arguments, cache=False).__matmul__, V),
        "fastlin, cached": partial(GGNLinearOperator(*arguments).__matmul__, V),
    }


CASES: dict[str, Callable[[bool], Sides]] = {
    "jacobians-mlp-16": partial(_laplace, _mlp, "jacobians", 16),
    "jacobians-mlp-64": partial(_laplace, _mlp, "jacobians", 64),
    "jacobians-mlp-256": partial(_laplace, _mlp, "jacobians", 256),
    "jacobians-cnn-256": partial(_laplace, _cnn, "jacobians", 256),
    "diag-mlp-256": partial(_laplace, _mlp, "diag", 256),
    "full-cnn-256": partial(_laplace, _cnn, "full", 256),
    "gauss-newton-transformer": _gauss_newton,
}


def _posterior(small: bool) -> dict[str, Any]:
    """The passes that the matrix-free posterior takes on the digits, and how near "full" it is."""
    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    examples, width, steps = (8, 2, 2) if small else (1500, 32, 100)
    model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=1e-3)
    for _ in range(3 * steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[:examples]), y[:examples]).backward()
        optimizer.step()
    loader = DataLoader(TensorDataset(x[:examples], y[:examples]), 250)
    ours = Laplace(model, "classification", "all", "fastlin")
    full = Laplace(model, "classification", "all", "full", backend=FastlinGGN)
    ours.fit(loader)
    full.fit(loader)

    def passes() -> int:
        return ours._precision.G.sweeps

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "By default `link_approx`")
        ours.optimize_prior_precision(n_steps=steps)
    full.prior_precision, tuning = ours.prior_precision, passes()
    evidence = [float(la.log_marginal_likelihood()) for la in (ours, full)]
    jacobians = full.backend.jacobians(x[1500:])[0]
    variances = [la.functional_variance(jacobians).diagonal(0, 1, 2) for la in (ours, full)]
    ratios = variances[0] / variances[1]
    return {
        "parameters": ours.n_params,
        "prior_precision": float(ours.prior_precision),
        "further_passes": {"tuning": tuning, "predicting": passes() - tuning},
        "log_marginal_likelihood": dict(zip(("fastlin", "full"), evidence, strict=True)),
        "variance_over_full": {"mean": float(ratios.mean()), "std": float(ratios.std())},
    }


def _compare(sides: Sides, rounds: int, clock: Callable[[], float]) -> dict[str, Any]:
    """Times the sides in turns, after a first call of each that is checked and timed apart."""
    records: dict[str, Any] = {}
    reference = None
    for name, side in sides.items():
        start = clock()
        result = side()
        first = clock() - start
        reference = result if reference is None else reference
        error = float((result - reference).abs().max() / reference.abs().max())
        if not error <= _TOLERANCE:
            raise SystemExit(f"{name} disagrees with the library, by a relative {error:.1g}")
        records[name] = {"error": error, "first_seconds": first, "seconds": []}
    del result, reference
    for _ in range(rounds):
        for name, side in sides.items():
            start = clock()
            side()
            records[name]["seconds"].append(clock() - start)
    for record in records.values():
        record["median"] = statistics.median(record["seconds"])
        record["speed_up"] = next(iter(records.values()))["median"] / record["median"]
    return records


def main(argv: list[str] | None = None) -> int:
    names = [*CASES, "posterior"]
    parser = argparse.ArgumentParser(prog="python -m bench study integrations", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(names)}")
    parser.add_argument("--small", action="store_true", help="a smoke test, on very little data")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    parser.add_argument("--output", type=Path, help="the JSON file; default: in bench/results")
    options = parser.parse_args(argv)
    if unknown := set(options.cases) - set(names):
        parser.error(f"there is no case {min(unknown)}")
    stem = f"integrations-cpu{'-small' * options.small}-{time.strftime('%Y%m%d-%H%M%S')}"
    output = options.output or RESULTS / f"{stem}.json"
    clock = time.process_time if options.cpu_time else time.perf_counter

    records = {}
    for case in options.cases or names:
        torch.manual_seed(0)
        if case == "posterior":
            records[case] = _posterior(options.small)
            print(f"{case:<26}{records[case]}", flush=True)
            continue
        records[case] = _compare(CASES[case](options.small), options.rounds, clock)
        for name, record in records[case].items():
            figures = f"{1000 * record['median']:9.1f} ms{record['speed_up']:7.1f} x"
            print(f"{case:<26}{name:<17}{figures}", flush=True)
    environment = next(collect_environment(torch.device("cpu")))
    for library in ("laplace-torch", "curvlinops-for-pytorch"):
        environment["versions"][library] = importlib.metadata.version(library)
    results = {"small": options.small, "clock": clock.__name__, "environment": environment}
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(json.dumps(results | {"cases": records}, indent=1) + "\n")
    print(f"\nwritten to {output}")
    return 0
