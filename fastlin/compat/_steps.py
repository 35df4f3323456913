"""One step of descent, with the norm of its gradient where that is wanted."""

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._jacobian import Jacobian, Linearizer
from .._memory import allocate
from .._solvers import Run

#: The most bytes of gradient that are written out at once.
_SCRATCH = 1 << 28
#: Entries in one dot product, beyond which a float32 sum starts to lose digits.
_SUMMED_AT_ONCE = 1 << 20


class Stepper:
    """Steps along the gradient U J. Unless `carried`, a step neither uses nor leaves a velocity."""

    def __init__(self, run: Run, linearizer: Linearizer) -> None:
        self._run, self._machine = run, linearizer.machine
        samples, width = run.offsets.shape
        room = min(_SCRATCH, linearizer.room // 4)
        self._chunk = max(1, min(samples, room // run.offsets[0].nbytes))
        self._all = kernels.Segments([(0, width)])
        self._scratch: Tensor | None = None

    def step(self, jacobian: Jacobian, coefficients: Tensor, carried: bool) -> None:
        run = self._run
        if carried:
            jacobian.step(run.offsets, run.carried(), coefficients, run.lr, run.momentum)
        else:
            jacobian.accumulate(run.offsets, -run.lr * coefficients)

    def measured_step(self, jacobian: Jacobian, coefficients: Tensor, carried: bool) -> Tensor:
        """Also returns the gradient's Frobenius norm."""
        run = self._run
        if self._gram_is_cheaper(jacobian):
            square = ((coefficients @ jacobian.gram()) * coefficients).sum()
            self.step(jacobian, coefficients, carried)
            return square.clamp_min(0).sqrt()
        if self._scratch is None:
            shape = self._chunk, jacobian.width
            self._scratch = allocate(shape, run.offsets.dtype, run.offsets.device, zero=False)
        squares = []
        for start in range(0, len(coefficients), self._chunk):
            at = slice(start, start + self._chunk)
            gradient = self._scratch[: len(coefficients[at])].zero_()
            jacobian.accumulate(gradient, coefficients[at])
            squares += [torch.dot(part, part) for part in gradient.view(-1).split(_SUMMED_AT_ONCE)]
            if carried:
                carry = run.carried()[at].add_(gradient)
                kernels.advance(run.offsets[at], carry, self._all, -run.lr, run.momentum)
            else:
                run.offsets[at].sub_(gradient, alpha=run.lr)
        return torch.stack(squares).sum().sqrt()

    def _gram_is_cheaper(self, jacobian: Jacobian) -> bool:
        """|U J|^2 = tr U K U' has half the digits, so it is for states too large to copy."""
        offsets, rows = self._run.offsets, jacobian.height
        if self._chunk == len(offsets) or any(term.holds_graph for _, term in jacobian.terms):
            return False
        work = rows**2 * jacobian.fused.width
        work += sum(term.cross_work(rows) for _, term in jacobian.terms)
        rereading = jacobian.nbytes * (len(offsets) // self._chunk)
        gram = self._machine.seconds(work, jacobian.nbytes)
        return gram < self._machine.seconds(traffic=6 * offsets.nbytes + rereading)
