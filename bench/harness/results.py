"""The results file, which may gather the cases of several runs."""

import json
from pathlib import Path
from typing import Any

from ..workloads.cases import CASES


def read(path: Path) -> dict[str, Any]:
    """Loads a results file. Raises ValueError unless `python -m bench` wrote it."""
    try:
        found: dict[str, Any] = json.loads(path.read_text())
        if {"small", "stages", "environment"} <= found.keys() and all(
            {"title", "environment"} <= record.keys() for record in found["cases"].values()
        ):
            return found
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, AttributeError):
        pass
    raise ValueError(f"{path} does not hold results in the form that python -m bench writes")


def check_addable(path: Path, small: bool, device: str) -> None:
    """Raises ValueError unless the file is from the same kind of device, with the same `small`."""
    earlier = read(path)
    if earlier["small"] != small:
        raise ValueError(f"{path} was written {'without' if small else 'with'} --small")
    if earlier["environment"]["device"] != device:
        raise ValueError(f"{path} has results from {earlier['environment']['device']}")


def add(path: Path, results: dict[str, Any]) -> None:
    """Merges `results` into the file. A case or stage replaces any earlier one of its name."""
    earlier = read(path) if path.exists() else {"stages": {}, "cases": {}}
    cases = earlier["cases"] | results["cases"]
    in_order = {name: cases[name] for name in CASES if name in cases} | cases
    merged = results | {"stages": earlier["stages"] | results["stages"], "cases": in_order}
    # JSON has no NaN or infinity, which a disagreement can produce: they are stored as null.
    strict = json.loads(json.dumps(merged), parse_constant=lambda _: None)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.tmp")  # an interrupt must not cost the earlier runs
    draft.write_text(json.dumps(strict, indent=1) + "\n")
    draft.replace(path)
