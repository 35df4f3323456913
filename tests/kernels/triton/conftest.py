"""A test that takes `device` runs twice: in Triton's interpreter, and on a card if there is one.

The interpreter has to be switched on before Triton is imported, so those runs go to a worker.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

from tests.kernels.triton import interpreter
from tests.kernels.triton.marks import GPU


@pytest.fixture(scope="session")
def worker():
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, interpreter.start) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
            pool.submit(int).result()
        yield pool


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.kernels, id="interpreter"),
        pytest.param("cuda", marks=GPU),
    ]
)
def device(request):
    return torch.device(request.param)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    arguments = pyfuncitem.funcargs
    if arguments.get("device") != torch.device("cpu"):
        return None
    pool = arguments["request"].getfixturevalue("worker")
    given = {name: arguments[name] for name in pyfuncitem.callspec.params}
    module = f"tests.kernels.triton.{pyfuncitem.path.stem}"
    pool.submit(interpreter.run, module, pyfuncitem.originalname, given).result()
    return True
