"""The accuracy of fastlin.stable on functions with jumps. No setting is tuned."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import scipy
import sklearn
import torch

from ...harness.environment import RESULTS, survey
from .designs import DESIGNS, Problem
from .methods import TITLES, predict
from .plot import draw

REPEATS = 10
#: The most that the deep model's mean RMSE may be.
TARGETS = {"1-d": 0.62, "2-d": 0.96, "10-d": 8.9}
#: One chain, and in 10-d half the default length, to save time. All else is the default.
SETTINGS = {
    "1-d": {"chains": 1},
    "2-d": {"chains": 1},
    "10-d": {"chains": 1, "iterations": 1500},
    "shifted": {"chains": 1},
}
SMALL_SETTINGS = {design: {"chains": 1, "iterations": 12, "thin": 2} for design in DESIGNS}


def _problem(design: str, repeat: int, small: bool) -> Problem:
    problem = DESIGNS[design](np.random.default_rng([list(DESIGNS).index(design), repeat]))
    return Problem(*(part[:: len(part) // 12] for part in problem)) if small else problem


def _run(method: str, problem: Problem, **settings: Any) -> dict[str, Any]:
    start = time.process_time()
    quantiles, diagnostics = predict(method, problem.x, problem.y, problem.x_test, **settings)
    lower, median, upper = quantiles.T
    errors = median - problem.y_test
    return {
        "rmse": float(np.sqrt(np.mean(errors**2))),
        "mae": float(np.abs(errors).mean()),
        "coverage": float(np.mean((lower <= problem.y_test) & (problem.y_test <= upper))),
        "width": float(np.mean(upper - lower)),
        "cpu_seconds": time.process_time() - start,
        **diagnostics,
    }


def _summary(runs: list[dict[str, Any]]) -> dict[str, Any]:
    names = ("rmse", "mae", "coverage", "width", "cpu_seconds")
    return {
        **{name: float(np.mean([run[name] for run in runs])) for name in names},
        "rmse_sd": float(np.std([run["rmse"] for run in runs], ddof=1)),
        "runs": runs,
    }


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.stable", description=__doc__)
    parser.add_argument("--small", action="store_true", help="a smoke test, on very little data")
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=list(DESIGNS))
    parser.add_argument("--output", type=Path, help="the JSON file; default: in bench/results")
    parser.add_argument("--plot", type=Path, help="a PNG file for the first repeat's 1-d fits")
    options = parser.parse_args(argv)
    stem = f"stable{'-small' * options.small}-{time.strftime('%Y%m%d-%H%M%S')}"
    output = options.output or RESULTS / f"{stem}.json"
    output.parent.mkdir(parents=True, exist_ok=True)
    repeats, settings = (2, SMALL_SETTINGS) if options.small else (REPEATS, SETTINGS)

    environment = next(survey(torch.device("cpu")))
    environment["versions"] |= {"scipy": scipy.__version__, "scikit-learn": sklearn.__version__}
    records: dict[str, dict[str, Any]] = {design: {} for design in options.designs}
    results = {
        "small": options.small,
        "environment": environment,
        "settings": settings,
        "targets": TARGETS,
        "designs": records,
    }
    if options.plot:
        draw(_problem("1-d", 0, options.small), options.plot, random_state=0, **settings["1-d"])
    for design in records:
        problems = [_problem(design, repeat, options.small) for repeat in range(repeats)]
        for method, title in TITLES.items():
            if method == "shallow" and problems[0].x.shape[1] > 2:
                continue
            runs = [
                _run(method, problem, random_state=repeat, **settings[design])
                for repeat, problem in enumerate(problems)
            ]
            record = records[design][method] = _summary(runs)
            figures = (
                "RMSE {rmse:.2f} ({rmse_sd:.2f})  MAE {mae:.2f}  coverage {coverage:.2f}  "
                "width {width:.2f}  {cpu_seconds:.1f} CPU s"
            )
            print(f"{design:<9}{title:<18}{figures.format(**record)}", flush=True)
            output.write_text(json.dumps(results, indent=1) + "\n")
    print(f"\nwritten to {output}")
    missed = [d for d in records if not records[d]["deep"]["rmse"] <= TARGETS.get(d, np.inf)]
    if missed and not options.small:
        print(f"the deep model missed its target in {', '.join(missed)}")
        return 1
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
