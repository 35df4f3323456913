"""Compile whatever the back end would launch, for a card that is not there.

`python -m tests.kernels.triton.compiler 90 [family ...]` prints the resources that each takes.
"""

import itertools
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastlin._kernels import Segments
from fastlin._kernels import triton as back_end
from fastlin._triton import launch

#: On both sides of every power of two that a launcher might take for a threshold.
SIZES = [1, 2, *(2**k + extra for k in range(3, 15) for extra in (0, 1, 2))]
#: The working dtype and torch's setting, with the precision that products should then have.
MODES = {
    (torch.float32, "ieee"): "tf32x3",
    (torch.float32, "tf32"): "tf32",
    (torch.bfloat16, "ieee"): "ieee",
    (torch.float64, "ieee"): "ieee",
}


class Build(NamedTuple):
    name: str
    hash: str
    constants: dict
    warps: int
    registers: int
    spilled: int
    shared: int
    #: Which of "wgmma", "mma", "tf32", "cp.async", "vector" and "atomic" the code has.
    uses: frozenset


_MARKS = {
    "wgmma": r"wgmma\.mma_async",
    "mma": r"mma\.sync",
    "tf32": r"mma\S*\.tf32",
    "cp.async": r"cp\.async",
    "vector": r"ld\.global\S*\.v[24]|cp\.async\.cg",
    "atomic": r"\b(atom|red)\.",
}


class Card:
    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return self.architecture  # Triton keeps its compiled kernels by device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)


@contextmanager
def compiling(architecture):
    """Launches inside compile and do not run. Yields the kernels by hash, with their constants."""
    triton.runtime.driver.set_active(Card(architecture))
    run, compiled = triton.JITFunction.run, {}

    def warm_up(self, *args, grid, warmup, **constants):
        kernel = run(self, *args, grid=grid, warmup=True, **constants)
        kinds = sorted({str(a.dtype)[6:] for a in args if isinstance(a, torch.Tensor)})
        constants["dtypes"] = [kind for kind in kinds if "float" in kind]
        compiled[kernel.hash] = kernel, constants

    generation = mock.patch.object(launch, "_generation", lambda device: architecture // 10)
    with generation, mock.patch.object(triton.JITFunction, "run", warm_up):
        yield compiled


def describe(kernel, constants):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    ptx = kernel.asm["ptx"]
    # The sine and cosine declare local arrays for huge angles. Any other stack is a spill.
    arrays = re.findall(r"\.local\s.*__local_depot\d+\[(\d+)\]", ptx)
    spilled = max(0, stack - sum(-(-int(size) // 8) * 8 for size in arrays))
    uses = frozenset(mark for mark, pattern in _MARKS.items() if re.search(pattern, ptx))
    metadata = kernel.metadata
    return Build(
        kernel.name,
        kernel.hash,
        constants,
        metadata.num_warps,
        registers,
        spilled,
        metadata.shared,
        uses,
    )


def empty(dtype, *shape):
    return torch.empty(shape, dtype=dtype, device="meta")


def _sweep_operands(wide, working):
    sizes = (1, 16, 17, 32, 33, 64, 65, 129, 1000)
    for width, samples, count in itertools.product((4096, 4099), sizes, sizes):
        rows = empty(working, count, width), Segments([(0, width)])
        yield empty(wide, samples, width), empty(wide, samples, count), rows


def products(wide, working):
    for state, _, rows in _sweep_operands(wide, working):
        back_end.row_products(state, *rows)
        back_end.block_products(state, state, *rows)


def update(wide, working):
    for state, u, rows in _sweep_operands(wide, working):
        back_end.row_accumulate(state, u, *rows)
        back_end.row_step(state, state, u, *rows, 0.1, 0.9)
        back_end.block_update(state, state, u, u, *rows, 0.1, 0.9)


def elementwise(wide, working):
    for samples, width in itertools.product((1, 10), (*SIZES, 2**31 + 8)):
        state = empty(wide, samples, width)
        back_end.advance(state, state, Segments([(0, min(width, 2**15))]), 0.1, 0.9)
        back_end.fill_normal(state, width**2, 0.1, samples, width, 1)


def features(wide, working):
    for width, steps in itertools.product(SIZES, (1, 16)):
        state, x = empty(wide, 6, width), empty(wide, 16, width)
        for y in (None, empty(wide, 16, 2)):
            back_end.feature_steps(state, state, x, y, 4, range(steps + 1), 0.1, 0.9)
    state, x = empty(wide, 6, 4100), empty(wide, 16, 4100)
    for batch in (2, 16):
        back_end.feature_steps(state, state, x, None, 0, [0, batch], 0.1, 0.9)


def factored(wide, working):
    sizes = (1, 8, 33, 512, 4096)
    for height, width, positions, outputs in itertools.product(sizes, sizes, sizes, (1, 2, 10)):
        factors = empty(working, outputs, 1, positions, height), empty(working, 1, positions, width)
        for weights in (empty(wide, 3, height, width), empty(wide, 3, width, height).mT):
            back_end.factored_products(weights, *factors)
            back_end.factored_accumulate(weights, empty(wide, 3, 1, outputs), *factors)


def cross(wide, working):
    for rows, columns, width in itertools.product((1, 33, 4096), (1, 2000), (1, 80, 1024)):
        sides = ([empty(working, n, k) for k in (width, 7, 3, 0)] for n in (rows, columns))
        back_end.factored_cross(empty(wide, rows, columns), *sides)


def attention(wide, working):
    for head, length in itertools.product((1, 16, 33, 64, 65, 80, 128), (1, 16, 197, 4096)):
        x, dx = empty(working, 2, 3, length, head), empty(working, 5, 2, 3, length, head)
        for mask, causal in ((None, True), (empty(working, 2, 1, 1, length), False)):
            back_end.attention_jvp(x, x, x, dx, dx, dx, mask, causal, 0.1)
            back_end.attention_jvp(x, x, x, None, None, dx, mask, not causal, 0.1)


def sketch(wide, working):
    for width, positions, start in itertools.product((1, 33, 768), (1, 8, 197, 4096), (0, 1)):
        out, signs = empty(wide, 3, 2, 5000)[..., start:], empty(working, width)
        x, length = empty(working, 2, 3, positions, width), min(width, 208)
        shifts = empty(torch.int64, length + start)[start:]
        by_row = empty(working, 3, positions), empty(torch.int64, 3, positions)
        for rows in x, empty(working, 2, 3, width, positions).mT:
            back_end.sketch_rows(out, rows, by_row[0], signs, by_row[1], length)
            back_end.sketch_products(out, rows, x[:1], signs, signs, shifts, length)
        back_end.sketch_units(empty(wide, 3, positions, 2 * width), width, 1e-4)


FAMILIES = {
    f.__name__: f
    for f in (attention, products, update, factored, cross, features, elementwise, sketch)
}


def build(architecture, family, mode):
    working, precision = mode
    torch.backends.cuda.matmul.fp32_precision = precision
    with compiling(architecture) as compiled:
        FAMILIES[family](torch.promote_types(working, torch.float32), working)
    return [describe(*entry) for entry in compiled.values()]


if __name__ == "__main__":
    for family, mode in itertools.product(sys.argv[2:] or FAMILIES, MODES):
        for b in build(int(sys.argv[1]), family, mode):
            print(
                f"{b.name} {b.registers} registers, {b.spilled} spilled, {b.shared // 1024} KB:",
                *b.constants.values(),
                *sorted(b.uses),
                flush=True,
            )
