"""Momentum descent, by the quickest of several routes to the same iterates."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._operators import Block, Outline, Replayer, Step
from .._planner import Workload, cost
from .._runtime.precision import rounding
from .blocked import blocked_epochs
from .driver import Epochs, Steps
from .last_layer import FeatureDescent
from .state import AnyJacobian, State

#: In float32, rounding in a Gram matrix builds up over steps. A fresh sweep wipes it out.
_STEPS_BETWEEN_SWEEPS = {torch.float32: 1000, torch.float64: 10_000}


class Descent:
    """The steps of SGD on `state`, with `steps` and `sync` as a `Run` has them."""

    def __init__(
        self, state: State, J: AnyJacobian, workload: Workload, synced_midway: bool
    ) -> None:
        """`synced_midway` says whether `sync` may be called before the last step."""
        self._state, self._J, self._workload = state, J, workload
        self._synced_midway = synced_midway
        self._features: FeatureDescent | None = None
        self._replayer: Replayer | None = None
        #: Whether the route has been chosen, and all the data's rows if it is one block of them.
        self._chosen = False
        self._block: Block | None = None

    def steps(self, epochs: int) -> Iterator[Steps | Epochs]:
        state, J = self._state, self._J
        if not self._chosen and J.cache is not None and J.head is not None:
            self._chosen = True
            self._block = self._whole(epochs) if J.cache.written_out and not state.batch else None
            if self._block is None:
                self._features = FeatureDescent.fitting(
                    state, J, self._workload, epochs, self._synced_midway
                )
        elif not self._chosen and state.batch == 0:
            self._chosen, self._block = True, self._whole(epochs)
        if self._features:
            return self._features.steps(epochs)
        return self._in_one_block(self._block, epochs) if self._block else self._by_blocks(epochs)

    def sync(self) -> None:
        if self._features is not None:
            self._features.rows.write_back()

    def _stepped(self, step: Step[Steps], epochs: int, stack: bool) -> Iterator[Steps]:
        self._replayer = self._replayer or self._J.replayer(self._workload, epochs)
        return self._J.stepped(step, self._replayer, self._workload, self._state.batch, stack)

    def _written(self) -> list[Tensor]:
        return [t for t in (self._state.offsets, self._state.velocity) if t is not None]

    def _by_blocks(self, epochs: int) -> Iterator[Steps]:
        state, longest = self._state, 1

        def run(block: Block, *_: float) -> list[Tensor]:
            nonlocal longest
            longest = max(longest, 1 if block.stepwise else len(block.bounds) - 1)
            return [block_steps(state, block)]

        step = Step(run, lambda *_: (state.lr, state.momentum), _as_steps, self._written)
        yield from self._stepped(step, epochs, state.momentum > 0)
        if longest > 1:
            self._J.log.add(
                "Solver", f"steps in blocks of up to {longest}", shortcut="blocks", block=longest
            )

    def noisy_steps(self, seed: int, keep: bool, epochs: int) -> Iterator[Steps]:
        """Run one epoch, out of `epochs`, of single steps on the offsets and noise variables.

        Those are drawn from `seed`, and with `keep` are kept for the next epoch.
        """
        state = self._state

        def operands(_: object, outline: Outline) -> tuple[Tensor, Tensor]:
            n_rows, lr, momentum = outline.bounds[-1], state.lr, state.momentum
            shape = len(state.offsets), 2 * n_rows
            noise, velocity = state.batch_noise(n_rows, seed, shape, keep).split(n_rows, 1)
            if state.epoch:  # a batch's noise catches up with the steps since its last turn
                decay = momentum ** len(state.noise)
                noise.sub_(velocity, alpha=lr * (1 - decay) / (1 - momentum))
                velocity.mul_(decay)
            return noise, velocity

        def run(block: Block, noise: Tensor, velocity: Tensor) -> list[Tensor]:
            residual = block.residual(state.offsets).add_(noise)
            velocity.add_(residual, alpha=state.scales.ridge / block.jacobian.n_rows)
            return [_step(state, block, residual)]

        return self._stepped(Step(run, operands, _as_steps, self._written), epochs, False)

    def _whole(self, epochs: int) -> Block | None:
        """All the data as one block, if that is the quickest way through `epochs` epochs."""
        J, cache, state = self._J, self._J.cache, self._state
        if cache is None or cache.store.spilled or len(cache) > cost.MOST_ROWS:
            return None
        # A block's coefficients grow and then cancel, which bfloat16 and TF32 cannot follow.
        if rounding(J.working_dtype, J.device) > torch.finfo(J.dtype).eps:
            return None
        velocity = 0 if state.momentum else self._workload.vectors * J.n_params * J.dtype.itemsize
        if velocity + 2 * cache.store.resident > self._workload.budget:
            return None
        parts = list(J.blocks(self._workload))
        if not cost.one_block_serves([part.jacobian for part in parts], epochs, self._workload):
            return None
        whole = Block.stack(parts)
        remark = f"one block of {whole.bounds[-1]:,} rows serves every epoch"
        J.log.add("Solver", remark, shortcut="one block")
        return whole

    def _in_one_block(self, whole: Block, epochs: int) -> Iterator[Epochs]:
        state, steps = self._state, len(whole.bounds) - 1
        span = max(1, _STEPS_BETWEEN_SWEEPS[state.offsets.dtype] // steps)
        squares = blocked_epochs(state, whole, min(span, epochs)).sum(1)
        yield Epochs((squares / (whole.bounds[-1] * len(state.offsets))).tolist(), steps)


def _as_steps(_: object, outline: Outline, results: Iterable[Tensor]) -> Steps:
    (squares,) = results
    return Steps(squares, outline.bounds)


def block_steps(state: State, block: Block) -> Tensor:
    """Take a step on each of the block's batches. Returns their sums of squared residuals."""
    jacobian, count = block.jacobian, len(block.bounds) - 1
    if count > 1 and not block.stepwise:
        return blocked_epochs(state, block, 1)[0]
    if not state.momentum or not jacobian.layers:
        return _step(state, block, block.residual(state.offsets))
    rows = jacobian.rows.matrix if jacobian.rows else None
    operands = rows, jacobian.fused, jacobian.layers, block.target, count
    velocity = state.ensure_velocity()
    return kernels.factored_steps(state.offsets, velocity, *operands, state.lr, state.momentum)


def _step(state: State, block: Block, residual: Tensor) -> Tensor:
    squares = residual.square().sum()[None]
    residual /= block.jacobian.n_rows
    if state.momentum == 0 and state.velocity is None:
        block.jacobian.add_vjp_(state.offsets, residual.mul_(-state.lr))
    else:
        velocity = state.ensure_velocity()
        block.jacobian.step(state.offsets, velocity, residual, state.lr, state.momentum)
    return squares
