"""The job that runs the `gpu`-marked tests ahead of the GPU suite's timings."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

from .environment import CHECKOUT
from .isolation import Skip

_NO_TESTS_COLLECTED = 5
#: Each worker holds a CUDA context.
_MOST_WORKERS = 14
#: The modules that the tests need beside fastlin's own, each with its package.
_NEEDED = {"xdist": "pytest-xdist", "sklearn": "scikit-learn"}
_NEEDED |= {name: name for name in ("pytest", "hypothesis", "scipy", "transformers", "triton")}


def missing_packages() -> str | None:
    """What to install before the tests can run, if anything."""
    absent = [package for module, package in _NEEDED.items() if find_spec(module) is None]
    return f"pip install {' '.join(absent)}" if absent else None


def run_gpu_tests(sanitized: bool) -> Iterator[dict[str, int]]:
    """Yields pytest's counts, then raises if it failed. `sanitized` runs the CUDA tests only."""
    if absent := missing_packages():
        raise RuntimeError(f"packages are missing: {absent}")
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider"]
    if sanitized:
        if not shutil.which("compute-sanitizer"):
            raise RuntimeError("compute-sanitizer is not on PATH")
        # With torch's caching allocator, an overrun would land in memory the process owns.
        prefix = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer"]
        command = [*prefix, "--error-exitcode=86", *command, "tests/kernels/cuda"]
    else:  # nearly all the time goes on compiling Triton kernels, each on one core
        command += ["-n", str(min(_MOST_WORKERS, os.cpu_count() or 1))]
        files = sorted(CHECKOUT.glob("tests/**/test_*.py"))  # the others' imports are slow
        command += [
            str(f) for f in files if "kernels" in f.parts or "mark.gpu" in f.read_text("utf-8")
        ]
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        command.append(f"--junitxml={report}")
        code = subprocess.run(command, cwd=CHECKOUT, stdin=subprocess.DEVNULL).returncode
        counts = dict.fromkeys(("tests", "failures", "errors", "skipped"), 0)
        if report.exists():
            totals = ElementTree.parse(report).getroot()[0].attrib
            counts = {key: int(totals[key]) for key in counts}
    yield counts
    if code not in (0, _NO_TESTS_COLLECTED):
        raise RuntimeError(f"the tests ended with exit code {code}")
    if counts["tests"] == counts["skipped"]:
        raise Skip("no GPU test ran")
