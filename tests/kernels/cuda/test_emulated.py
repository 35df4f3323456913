"""The extension's own kernels, launchers and bindings, run on the CPU through the back end."""

import json
import subprocess
import sys
import sysconfig

import pytest

from .emulate import JOBS
from .sanitized import ROOT, SANITIZE, SOURCES, build, build_shim, environment

pytestmark = pytest.mark.kernels


def build_extension(folder):
    pybind11 = pytest.importorskip("pybind11")
    headers = ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
    bindings = build(folder / "bindings.o", *headers, "-c", SOURCES / "bindings.cpp")
    unity = folder / "kernels.cpp"
    sources = [*sorted(SOURCES.glob("*.cu")), SOURCES / "queue.cpp"]
    unity.write_text("".join(f'#include "{source}"\n' for source in sources))
    parts = unity, bindings, build_shim(folder)
    build(folder / "_cuda_ext.so", "-shared", "-O0", "-g1", *SANITIZE, *parts)


@pytest.fixture(scope="module")
def faults(request, tmp_path_factory):
    """What went wrong, if anything, in each of the selected jobs."""
    folder = tmp_path_factory.mktemp("emulated")
    build_extension(folder)
    names = [item.callspec.id for item in request.session.items if item.path == request.path]
    command = [sys.executable, "-m", "tests.kernels.cuda.emulate", folder, *names]
    run = subprocess.run(
        command, cwd=ROOT, env=environment(preload=True), capture_output=True, text=True
    )
    finished = dict(json.loads(line) for line in run.stdout.splitlines())
    stopped = f"the process ended with status {run.returncode}:\n{run.stderr[:6000]}"
    return {name: finished.get(name, stopped) for name in names}


@pytest.mark.parametrize("job", JOBS)
def test_emulated(faults, job):
    if faults[job]:
        pytest.fail(faults[job], pytrace=False)
