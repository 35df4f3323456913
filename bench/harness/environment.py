"""The machine and software behind a result. Nothing here names a host or a path."""

import contextlib
import datetime
import importlib.metadata
import platform
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from fastlin._kernels import missing

from .measure import total_memory

CHECKOUT = Path(__file__).resolve().parents[2]
RESULTS = CHECKOUT / "bench" / "results"


def _processor() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()


def current_commit(checkout: Path = CHECKOUT) -> str | None:
    """The commit, with "-dirty" if any file differs from it that is neither a result nor a page."""

    def git(*arguments: str) -> str:
        command = ["git", *arguments]
        return subprocess.check_output(command, cwd=checkout, text=True, stderr=subprocess.DEVNULL)

    try:
        changed = git("status", "--porcelain", "--", ".", ":!bench/results", ":!docs", ":!*.md")
        return git("rev-parse", "--short", "HEAD").strip() + "-dirty" * bool(changed)
    except (OSError, subprocess.CalledProcessError):
        return None


def is_clean(commit: str | None) -> bool:
    return bool(commit and re.fullmatch("[0-9a-f]{7,40}", commit))


def collect_environment(device: torch.device) -> Iterator[dict[str, Any]]:
    """Yields the hardware, versions and commit.

    It is a job, so that the parent process never takes memory on the device.
    """
    versions = {"python": platform.python_version(), "cuda": torch.version.cuda}
    for package in ("fastlin", "torch", "triton", "transformers", "numpy"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    torch.zeros(1, device=device)
    yield {
        "date": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": f"{_processor()} with {torch.backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "device": device.type,
        "device_memory": total_memory(device),
        "versions": versions,
        "commit": current_commit(),
        "missing_back_ends": sorted(missing(device)),
    }
