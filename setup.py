"""Builds the optional extensions with CMake and Ninja. The metadata is in pyproject.toml.

FASTLIN_EXTENSIONS lists the extensions to try: "cpu,cuda" by default, empty for none. One that
cannot be built is left out, and fastlin then runs its PyTorch references.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ROOT = Path(__file__).resolve().parent
KINDS = {"fastlin._cpu_ext": "cpu", "fastlin._cuda_ext": "cuda"}


def extensions() -> list[Extension]:
    wanted = set(os.environ.get("FASTLIN_EXTENSIONS", "cpu,cuda").replace(",", " ").split())
    if not wanted <= set(KINDS.values()):
        sys.exit(f"FASTLIN_EXTENSIONS takes cpu and cuda, not {', '.join(sorted(wanted))}")
    return [Extension(name, [], optional=True) for name, kind in KINDS.items() if kind in wanted]


class CMakeBuild(build_ext):
    """Configures each extension on its own, so that one's failure spares the other."""

    def build_extension(self, ext: Extension) -> None:
        target = Path(self.get_ext_fullpath(ext.name))
        with tempfile.TemporaryDirectory() as folder:
            try:
                built = self._run_cmake(KINDS[ext.name], Path(folder))
            except (OSError, subprocess.CalledProcessError) as error:
                # An earlier build of other sources must not stand in for this one.
                target.unlink(missing_ok=True)
                if self.editable_mode:
                    (ROOT / "fastlin" / target.name).unlink(missing_ok=True)
                raise CompileError(f"{error}; fastlin will run without it") from error
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(built, target)

    @staticmethod
    def _run_cmake(kind: str, folder: Path) -> Path:
        # An environment that is not activated still has its cmake and ninja.
        path = os.pathsep.join([os.environ.get("PATH", ""), os.path.dirname(sys.executable)])
        environment = {**os.environ, "PATH": path}
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": folder / "out",
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            **{f"FASTLIN_{k.upper()}": "ON" if k == kind else "OFF" for k in KINDS.values()},
        }
        configure = ["-S", ROOT, "-B", folder, "-G", "Ninja"]
        configure += [f"-D{name}={value}" for name, value in settings.items()]
        for arguments in configure, ["--build", folder]:
            subprocess.run(["cmake", *arguments], check=True, env=environment)
        for built in folder.rglob(f"_{kind}_ext.*"):
            if built.suffix in (".so", ".pyd"):
                return built
        raise FileNotFoundError(f"CMake found no compiler for the {kind} extension")


setup(ext_modules=extensions(), cmdclass={"build_ext": CMakeBuild})
