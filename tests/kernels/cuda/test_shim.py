"""The shim finds the faults it is there to find."""

import subprocess

import pytest

from .sanitized import SANITIZE, SHIM, build, build_shim, environment

pytestmark = pytest.mark.kernels


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    return build(folder / "planted", *SANITIZE, SHIM / "planted.cpp", build_shim(folder))


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("none", "correct"),
        ("read_too_early", "wrong values"),
        ("write_too_early", "wrong values"),
        ("divergent_barrier", "diverged"),
        ("divergent_shuffle", "diverged"),
        ("global_overrun", "heap-buffer-overflow"),
        ("shared_overrun", "global-buffer-overflow"),
        ("misaligned", "misaligned address"),
        ("grid_too_tall", "invalid configuration"),
    ],
)
def test_planted_fault_is_reported(planted, fault, report):
    run = subprocess.run([planted, fault], env=environment(), capture_output=True, text=True)
    assert report in run.stdout + run.stderr
