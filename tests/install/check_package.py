"""Every way to install fastlin gives a package that works elsewhere: `make test-package`.

The installs reuse this environment's dependencies, and between them meet each kind of broken
compiler.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
USE = """
import importlib.util, json, torch, fastlin
from fastlin import _kernels

usage = set()
with _kernels.logged(usage):
    got = _kernels.row_products(torch.ones(3, 99), torch.ones(2, 90), _kernels.Segments([(5, 95)]))
assert (got == 90).all()

cuda = importlib.util.find_spec("fastlin._cuda_ext") is not None
if cuda:
    import fastlin._cuda_ext
missing = _kernels.missing(torch.device("cpu"))
print(json.dumps(dict(file=fastlin.__file__, ran=usage.pop()[0], cuda=cuda, missing=missing)))
"""


def run(*command, cwd=None, **variables):
    environment = {name: value for name, value in os.environ.items() if "FASTLIN" not in name}
    done = subprocess.run(
        command, cwd=cwd, env=environment | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_checkout(folder):
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(None, listing.split("\0")):
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    return folder


def modules(folder):
    return {path.relative_to(folder) for path in folder.rglob("*.py")}


def install_and_use(requirement, folder, source, **variables):
    site = folder / "site"
    pip = sys.executable, "-m", "pip", "install", "--no-deps", "--no-cache-dir"
    run(*pip, "--target", site, requirement, cwd=folder, **variables)

    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"fastlin"}
    shipped = {Path("_triton") / path for path in modules(source / "triton_kernels")}
    assert modules(site / "fastlin") == modules(source / "fastlin") | shipped
    assert (site / "fastlin" / "py.typed").exists()

    # -S skips the editable install's hook, which would supply whatever this install lacks.
    path = os.pathsep.join([str(site), sysconfig.get_path("platlib")])
    report = json.loads(run(sys.executable, "-S", "-c", USE, cwd=folder, PYTHONPATH=path))
    assert Path(report["file"]).is_relative_to(site)
    return report


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return copy_checkout(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def dist(source):
    """The sdist, and a wheel built from it."""
    run(sys.executable, "-m", "build", cwd=source)
    return source / "dist"


def test_wheel(source, dist, tmp_path):
    report = install_and_use(next(dist.glob("*.whl")), tmp_path, source)
    assert (report["ran"], report["cuda"]) == ("C++", shutil.which("nvcc") is not None)


def test_sdist_without_nvcc(source, dist, tmp_path):
    report = install_and_use(next(dist.glob("*.tar.gz")), tmp_path, source, CUDACXX="false")
    assert (report["ran"], report["cuda"]) == ("C++", False)


def test_sdist_without_any_compiler(source, dist, tmp_path):
    report = install_and_use(next(dist.glob("*.tar.gz")), tmp_path, source, CXX="false")
    assert (report["ran"], report["cuda"]) == ("PyTorch", False)
    assert "not built" in report["missing"]["C++"]


def test_git_url_whose_cuda_build_fails(tmp_path):
    repository = copy_checkout(tmp_path / "repository")
    for path in repository.glob("csrc/cuda/**/*.cu"):
        path.write_text("#error this source does not compile\n")
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for arguments in ["init"], ["add", "."], ["commit", "-m", "Snapshot"]:
        run(*git, *arguments, cwd=repository)
    report = install_and_use(f"git+{repository.as_uri()}", tmp_path, repository)
    assert (report["ran"], report["cuda"]) == ("C++", False)
