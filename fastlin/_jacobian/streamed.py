"""The streamed schedule: T tangents forward and T cotangents back, over one primal pass."""

import math
from collections.abc import Callable, Mapping

from torch import Tensor

from .. import _kernels as kernels
from .._runtime.log import counted
from .._runtime.threads import usual_backends
from .._tape import Scratch, State, Tape, untracked
from .term import Term

#: On the CPU, tangents up to this many bytes stay in cache, and the C library reuses their memory.
#: Larger ones are mapped afresh, and faulting their pages in costs more than the arithmetic.
_CPU_TENSOR = 1 << 24


def sweep_bytes(tape: Tape) -> int:
    """The memory that a sweep takes for each tangent."""
    return max(1, tape.peak * tape.dtype.itemsize)


class Streamed(Term):
    """The whole tape, for as many samples at a time as half of `budget` bytes allows.

    The other half is for what its rules keep, and for the Jacobians that a solver has cached.
    """

    holds_graph = True
    #: Whether the tape is swept often enough for its rules to keep what they derive.
    reused = True

    def __init__(self, tape: Tape, budget: int) -> None:
        self.tape, self.weights = tape, tape.weights
        sizes = [math.prod(op.rule.shape) for op in tape.ops if not op.rule.is_view]
        entries = sum(sizes)
        self.nbytes, budget = 2 * entries * tape.dtype.itemsize, budget // 2
        self._may_keep = self.nbytes // 2 <= budget // (1 if self.reused else 4)
        if tape.device.type == "cpu":
            budget = min(
                budget,
                _CPU_TENSOR // (max(sizes, default=1) * tape.dtype.itemsize) * sweep_bytes(tape),
            )
        self.chunk = max(1, budget // sweep_bytes(tape))
        if self.reused:
            self.expect_reuse()
        self.work = sum(2 * op.rule.work for op in tape.ops) + 8 * entries
        self.calls = 4 * len(tape.ops)

    def expect_reuse(self) -> None:
        """Have the rules keep what they derive from the forward pass, if the budget allows."""
        for op in self.tape.ops if self._may_keep else ():
            op.rule.expect_reuse()

    def _parts(self, samples: int) -> list[slice]:
        if samples > self.chunk and not self.reused:
            self.expect_reuse()
        step = math.ceil(samples / math.ceil(samples / self.chunk))
        return [slice(start, start + step) for start in range(0, samples, step)]

    def _products(self, state: State) -> Tensor:
        for value, tangent in self.tape.push(state):
            if value == self.tape.output:
                return tangent.flatten(1).to(kernels.state_dtype(tangent.dtype))
        raise NotImplementedError("a step on the way to the output has no tangent")

    def _seeds(self, coefficients: Tensor) -> Mapping[int, Callable[[], Tensor]]:
        last, output = self.tape.ops[-1], self.tape.output
        assert output is not None
        shape = last.rule.out_shapes[last.outputs.index(output)]
        return {output: lambda: coefficients.reshape(-1, *shape).to(self.tape.dtype)}

    @usual_backends
    def jvp(self, state: State) -> Tensor:
        with untracked():
            return self._products(state) if isinstance(state, Scratch) else self._in_parts(state)

    def _in_parts(self, state: Tensor) -> Tensor:
        first, *others = self._parts(len(state))
        products = self._products(state[first])
        if not others and products.nbytes > _CPU_TENSOR and products.is_contiguous():
            if products.untyped_storage() is not state.untyped_storage():  # or it is no new array
                return products
        out = products.new_empty(len(state), products.shape[1])
        out[first] = products
        del products
        for part in counted(others):
            out[part] = self._products(state[part])
        return out

    @usual_backends
    def add_vjp_(self, state: State, coefficients: Tensor) -> None:
        for part in counted(self._parts(len(state))):
            samples = state if isinstance(state, Scratch) else state[part]
            with untracked():
                for _ in self.tape.pull(self._seeds(coefficients[part]), samples, stops=()):
                    pass
