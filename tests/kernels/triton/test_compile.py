"""Every configuration that a launcher can select, compiled for an H100 and an A100."""

import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest

pytest.importorskip("triton")

from tests.kernels.triton import compiler

pytestmark = pytest.mark.kernels

SHARED_MEMORY = {90: 227 * 1024, 80: 163 * 1024}
#: How many configurations each family has over all dtypes. More would mean that a length or a
#: stride is being compiled in, and fewer that the search has stopped reaching some.
COUNTS = {
    "attention": 24,
    "products": 31,
    "update": 24,
    "factored": 24,
    "cross": 3,
    "features": 12,
    "elementwise": 5,
    "sketch": 15,
}
WITH_PRODUCTS = {"attention", "products", "update", "factored", "cross"}


@pytest.fixture(scope="module")
def builds():
    jobs = itertools.product(compiler.FAMILIES, SHARED_MEMORY, compiler.MODES)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(4, len(os.sched_getaffinity(0))), context) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
            futures = {(f, a, mode): pool.submit(compiler.build, a, f, mode) for f, a, mode in jobs}
        yield futures
        pool.shutdown(cancel_futures=True)


@pytest.mark.parametrize("architecture", SHARED_MEMORY)
@pytest.mark.parametrize("family", compiler.FAMILIES)
def test_configurations_fit_the_card(builds, family, architecture):
    distinct = set()
    for mode in compiler.MODES:
        for build in builds[family, architecture, mode].result():
            distinct.add(build.hash)
            assert build.spilled == 0, build
            assert build.shared <= SHARED_MEMORY[architecture], build
            assert build.registers * 32 * build.warps <= 65536, build
            assert ("atomic" in build.uses) == build.name.startswith("_sketch"), build
            if build.constants.get("ALIGN", 1) > 1 or family == "attention":
                assert "vector" in build.uses, build
            if family in WITH_PRODUCTS or build.name == "_sketch_products":
                assert {"mma", "wgmma"} & build.uses, build
                assert build.constants["PRECISION"] == compiler.MODES[mode], build
    hopper_only = 3 if (family, architecture) == ("products", 80) else 0
    assert len(distinct) == COUNTS[family] - hopper_only
