"""Runs the back end's checks on CPU tensors, through a build of the extension against the shim.

test_emulated.py starts it with the sanitizers loaded. Each check prints a line of JSON.
"""

import functools
import importlib
import itertools
import json
import sys
import traceback

import pytest
import torch

from fastlin._kernels import cuda

from .contract import CHECKS
from .values import CASES, DTYPES, Inputs, check_values

#: The shim's device d has d + 1 processors, and its stream is 1000 + d. On the first, blocks loop
#: over long chunks; on the second, which is the size of an H100, the work is cut up finely.
SMALL, LARGE = 0, 131


def use(device, stream=None):
    cuda._stream = lambda _: (device, 1000 + device if stream is None else stream)


def values_on_both_devices(name, dtype):
    for device in SMALL, LARGE:
        use(device)
        check_values(name, "cpu", dtype)


def launch_failures_are_raised():
    draw = Inputs("cpu", torch.float32)
    use(SMALL, stream=0)
    with pytest.raises(RuntimeError, match="activation_product: invalid stream"):
        cuda.activation_product(draw(2, 3), draw(3))
    use(-1)
    with pytest.raises(RuntimeError, match="cudaSetDevice: invalid device"):
        cuda.activation_product(draw(2, 3), draw(3))
    use(SMALL)
    huge = draw(1, 1, 1, 1).expand(1, 1, 2**20, 2**20)  # needs 2**32 blocks, which would wrap to 0
    winners = draw.indices(1, 1, 1, 1).expand(huge.shape[1:])
    with pytest.raises(RuntimeError, match="max_pool_jvp: invalid configuration"):
        cuda._launch("max_pool_jvp", huge, huge, huge, winners, False)


def indices_out_of_range_trap():
    draw = Inputs("cpu", torch.float32)
    for index in -1, 4:
        ids = torch.tensor([0, index])
        for name, arguments in {
            "embedding_jvp": (draw(2, 4, 3), ids, -1),
            "embedding_accumulate": (draw(2, 4, 3), draw(2, 2, 3), ids, -1),
            "max_pool_jvp": (draw(2, 1, 1, 4), ids.view(1, 1, 2)),
            "max_pool_vjp": (draw(2, 1, 1, 2), ids.view(1, 1, 2), 4),
        }.items():
            with pytest.raises(RuntimeError, match="trapped"):
                getattr(cuda, name)(*arguments)


JOBS = {
    **{
        f"{name}-{label}": functools.partial(values_on_both_devices, name, DTYPES[label])
        for name, label in itertools.product(CASES, DTYPES)
    },
    **{name: functools.partial(check, "cpu") for name, check in CHECKS.items()},
    **{job.__name__: job for job in (launch_failures_are_raised, indices_out_of_range_trap)},
}


def main(folder, *names):
    torch.set_num_threads(1)
    sys.path.insert(0, folder)
    extension = importlib.import_module("_cuda_ext")
    cuda._extension = lambda: extension
    cuda._on_card = lambda t: t.is_cpu
    for name in names:
        use(SMALL)
        fault = None
        try:
            JOBS[name]()
        except (Exception, pytest.fail.Exception):
            fault = traceback.format_exc()
        print(json.dumps([name, fault]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
