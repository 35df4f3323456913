"""The CPU kernels built for Arm, and under sanitizers without OpenMP: `make test-native`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch

from fastlin._kernels.reference.noise import fill_normal

SOURCE = Path(__file__).parent / "native"
ENVIRONMENT = {**os.environ, "PATH": f"{os.environ['PATH']}:{Path(sys.executable).parent}"}


def output_of(*command):
    return subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True, env=ENVIRONMENT
    ).stdout


def build(folder, **settings):
    options = [f"-DCMAKE_{name}={value}" for name, value in settings.items()]
    for arguments in ["-S", SOURCE, "-B", folder, "-G", "Ninja", *options], ["--build", folder]:
        subprocess.run(["cmake", *arguments], check=True, env=ENVIRONMENT)
    return folder / "driver"


def check_values(*command):
    reports = [json.loads(line) for line in output_of(*command).splitlines()]
    assert {report["dtype"] for report in reports} == {"float32", "float64", "bfloat16"}
    noise = torch.empty(2, 700, dtype=torch.float64)
    fill_normal.__wrapped__(noise, 2**63 + 5, 0.5, 3, 2**34 - 301, 1)
    for report in reports:
        tolerance = 1e-14 if report["dtype"] == "float64" else 1e-6
        # A float32 sum of 5,000 terms is good to about 70 roundings.
        assert report["error"] < 4 * tolerance, (report["variant"], report["dtype"])
        got = torch.tensor(report["noise"], dtype=torch.float64).view_as(noise)
        torch.testing.assert_close(got, noise, rtol=0, atol=tolerance)
    return reports


def test_arm(tmp_path):
    driver = build(
        tmp_path,
        BUILD_TYPE="Release",
        SYSTEM_NAME="Linux",
        SYSTEM_PROCESSOR="aarch64",
        CXX_COMPILER="aarch64-linux-gnu-g++",
    )
    reports = check_values("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", driver)
    assert {(report["variant"], report["threaded"]) for report in reports} == {("NEON", True)}


def test_sanitized_without_openmp(tmp_path):
    flags = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    driver = build(tmp_path, CXX_FLAGS=flags, DISABLE_FIND_PACKAGE_OpenMP="ON")
    assert not any(report["threaded"] for report in check_values(driver))

    # Nothing is inlined in this build. A function that a variant exported could be chosen by the
    # linker for processors that lack the variant's instructions.
    objects = list(tmp_path.rglob("table.cpp.o"))
    assert objects
    for path in objects:
        symbols = output_of("nm", "--extern-only", "--defined-only", "--demangle", path)
        assert [line for line in symbols.splitlines() if line.split()[1] in "TW"] == []
