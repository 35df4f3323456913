"""The extension as nvcc builds it, through the project's own CMake files."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from .sanitized import ROOT, SOURCES

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on PATH"),
]

REPORT = re.compile(
    r"Compiling entry function '(?P<name>\w+)' for '(?P<architecture>\w+)'.*?"
    r"(?P<stack>\d+) bytes stack frame, (?P<spills>\d+) bytes spill stores.*?"
    r"Used (?P<registers>\d+) registers",
    re.DOTALL,
)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The build folder, and what the compilers printed."""
    pybind11 = pytest.importorskip("pybind11")
    folder = tmp_path_factory.mktemp("nvcc")
    path = os.pathsep.join([os.environ["PATH"], os.path.dirname(sys.executable)])
    settings = {
        "FASTLIN_CPU": "OFF",
        "CMAKE_CUDA_FLAGS": "--resource-usage --Werror=all-warnings",
        "CMAKE_LIBRARY_OUTPUT_DIRECTORY": folder,
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
    }
    configure = ["-S", ROOT, "-B", folder, "-G", "Ninja"]
    configure += [f"-D{name}={value}" for name, value in settings.items()]
    for arguments in configure, ["--build", folder, "--parallel", "2"]:
        run = subprocess.run(
            ["cmake", *arguments], env={**os.environ, "PATH": path}, capture_output=True, text=True
        )
        assert run.returncode == 0, run.stdout + run.stderr
    return folder, run.stdout


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_every_kernel_fits_in_registers(built, architecture):
    reports = [r for r in REPORT.finditer(built[1]) if r["architecture"] == architecture]
    source = "".join(header.read_text() for header in SOURCES.glob("kernels/*.cuh"))
    kernels = re.findall(r"(\w+_kernel)\(", source)
    assert len(kernels) == source.count("__global__")
    for kernel in kernels:
        assert any(kernel in report["name"] for report in reports), kernel
    for report in reports:
        assert (report["stack"], report["spills"]) == ("0", "0"), report["name"]
        # A processor has 65,536 registers, and should hold two blocks of 256 threads.
        assert int(report["registers"]) <= 128, report["name"]


def test_the_module_loads_without_torch_or_a_toolkit(built):
    code = "import _cuda_ext; print(_cuda_ext.runtime_fault(), open('/proc/self/maps').read())"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=built[0], text=True)
    assert "_cuda_ext" in loaded
    assert "libcudart" not in loaded and "libtorch" not in loaded
