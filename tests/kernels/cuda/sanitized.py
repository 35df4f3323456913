"""Builds CUDA sources for the CPU, against the shim and under the sanitizers."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
SOURCES = ROOT / "csrc" / "cuda"
SHIM = Path(__file__).resolve().parent / "shim"
SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def runtime_library(name):
    """The path of one of g++'s own libraries. Skips the test where there is none."""
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("the shim needs Linux and g++")
    path = subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
    if not os.path.isabs(path):
        pytest.skip(f"g++ has no {name}")
    return path


def build(target, *arguments):
    runtime_library("libasan.so")
    flags = ["-std=c++17", "-fPIC", "-Wall", "-Wextra", "-Wno-unknown-pragmas", f"-I{SHIM}"]
    command = ["g++", *flags, *arguments, "-o", target]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return target


def build_shim(folder):
    """The scheduler is left unsanitized: it runs between every two steps of every thread."""
    return build(folder / "fibers.o", "-O2", "-c", SHIM / "fibers.cpp")


def environment(preload=False):
    """Python is not built with AddressSanitizer, so its runtime has to be loaded first."""
    settings = {"ASAN_OPTIONS": "detect_leaks=0:quarantine_size_mb=32"}
    if preload:
        # Fresh memory reads as NaN, so a result that was never written cannot pass.
        settings["ASAN_OPTIONS"] += ":malloc_fill_byte=255:max_malloc_fill_size=4194304"
        settings["LD_PRELOAD"] = " ".join(map(runtime_library, ["libasan.so", "libstdc++.so"]))
    return {**os.environ, **settings}
