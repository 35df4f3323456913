"""The tape, and its forward and backward sweeps over many tangents at once."""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime.log import counted
from .rules import Rule
from .rules.base import Unary, cast
from .weight import Scratch, State, Weight

#: An operand: the number of an earlier value, a weight, or None where the tangent is zero.
Source = int | Weight | None
_OF_PATH = "weights", "signature", "_last_reader"


class Op(NamedTuple):
    """One step of a tape: autograd's name for it, its rule, and the values that it links."""

    name: str
    rule: Rule
    inputs: tuple[Source, ...]
    outputs: range

    def keeping(self, slots: Container[int]) -> "Op":
        """This step with every other operand held constant."""
        kept = [source if slot in slots else None for slot, source in enumerate(self.inputs)]
        return self._replace(inputs=tuple(kept))


@dataclass(eq=False, repr=False)
class Tape:
    """Steps in an order in which they can run. `output` is None if no weight affects it.

    `eps` is the rounding unit of the coarsest dtype in the forward pass or in the sweeps.
    """

    ops: list[Op]
    output: int | None
    dtype: torch.dtype
    device: torch.device
    eps: float

    def summary(self, other: Mapping[str, object] | None = None) -> dict[str, object]:
        """What has to be worked out of a tape, and holds for all with its path and sizes.

        What does not depend on the sizes is taken from the summary of an `other` with its path.
        """
        vars(self).update({name: other[name] for name in _OF_PATH} if other else {})
        return {name: getattr(self, name) for name in (*_OF_PATH, "shapes", "peak")}

    def sharing(self, summary: Mapping[str, object]) -> "Tape":
        """Adopt a `summary` already computed for a tape like this one, and return the tape."""
        vars(self).update(summary)
        return self

    @cached_property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple([shape for op in self.ops for shape in op.rule.out_shapes])

    @cached_property
    def weights(self) -> list[Weight]:
        return [source for op in self.ops for source in op.inputs if isinstance(source, Weight)]

    @property
    def work(self) -> int:
        """The multiply-adds of its products, for one tangent of one operand of each."""
        return sum(op.rule.work for op in self.ops)

    @cached_property
    def signature(self) -> tuple[object, ...]:
        """A key that passes share if they took the same path through the model, at any size."""
        return tuple(
            (
                op.rule.is_view or op.rule.interchangeable or op.name,
                type(op.rule),
                # Axes of length 0 or 1 hide a part of the pass, or the order of a reshape.
                tuple([min(length, 2) for shape in op.rule.out_shapes for length in shape]),
                *[
                    (slot, s.columns if isinstance(s, Weight) else s)
                    for slot, s in enumerate(op.inputs)
                    if s is not None
                ],
            )
            for op in self.ops
        )

    @cached_property
    def _last_reader(self) -> dict[int, int]:
        return {s: at for at, op in enumerate(self.ops) for s in op.inputs if isinstance(s, int)}

    @cached_property
    def peak(self) -> int:
        """An estimate of the most entries that a sweep holds at once, for each tangent."""
        sizes: dict[int, int] = {}
        live = peak = 0
        for at, op in enumerate(self.ops):
            made = [math.prod(shape) for shape in op.rule.out_shapes]
            sizes.update(zip(op.outputs, made, strict=True))
            live += sum(made)
            peak = max(peak, live + 2 * sum(made) + op.rule.scratch)
            read = {source for source in op.inputs if isinstance(source, int)}
            live -= sum(sizes.get(value, 0) for value in read if self._last_reader[value] == at)
        return peak

    def push(self, state: State) -> Iterator[tuple[int, Tensor]]:
        """Push the tangents in `state` forward. Yields each value that no step reads."""
        tangents: dict[int, Tensor | None] = {}
        last_reader = self._last_reader
        shortcut = state.share if isinstance(state, Scratch) else None
        for at, op in enumerate(counted(self.ops, quick=True)):
            operands: list[Tensor | None] = []
            share = None
            for slot, source in enumerate(op.inputs):
                if not isinstance(source, Weight):
                    operands.append(None if source is None else tangents.get(source))
                elif slot not in op.rule.in_place:
                    operands.append(cast(source.view(state), self.dtype))
                else:
                    share = shortcut(op.rule, slot, source) if shortcut else None
                    operands.append(source.view(state) if share is None else None)
            for source in op.inputs:
                if isinstance(source, int) and last_reader[source] == at:
                    tangents.pop(source, None)
            if any(operand is not None for operand in operands):
                results = op.rule.push(operands)
                results = results if share is None else [share.add_(results[0])]  # type: ignore[arg-type]
            elif (results := [share])[0] is None:
                continue
            for value, tangent in zip(op.outputs, results, strict=True):
                if value in last_reader:
                    tangents[value] = tangent
                elif tangent is not None:
                    yield value, tangent

    def pull(
        self,
        seeds: Mapping[int, Callable[[], Tensor]],
        state: State | None = None,
        within: Container[int] | None = None,
        stops: Container[int] | None = None,
    ) -> Iterator[tuple[Op, Sequence[Tensor | None]]]:
        """Pull cotangents back, yielding each step with the cotangents of its outputs.

        A seed is made when its value is reached. Each weight's share is added to `state`, if given,
        as soon as it is known. `within` limits the values whose cotangents are computed, and
        `stops` the steps that must be yielded, by their first outputs.
        """
        pending: dict[int, Tensor] = {}
        earliest = min(seeds, default=0)
        for op in counted(self.ops[::-1], quick=True):
            _, rule, inputs, outputs = op
            if not pending and outputs.stop <= earliest:
                return
            if stops is not None and isinstance(rule, Unary) and (at := outputs.start) not in stops:
                # Most steps are of this kind, and the general way would take longer than they do.
                if type(source := inputs[0]) is int and at not in seeds and source not in pending:
                    if (g := pending.pop(at, None)) is not None:
                        if within is None or source in within:
                            pending[source] = rule.backward(g)
                    continue
            cotangents, reached = [], False
            for value in outputs:
                cotangents.append(
                    g := seeds[value]() if value in seeds else pending.pop(value, None)
                )
                reached = reached or g is not None
            if not reached:
                continue
            yield op, cotangents
            wanted = []
            for source in inputs:
                if type(source) is int:
                    wanted.append(within is None or source in within)
                elif source is None or state is None:
                    wanted.append(False)
                elif (slot := len(wanted)) in rule.in_place:
                    assert cotangents[0] is not None and isinstance(source, Weight)
                    rule.add_vjp(slot, cotangents[0], source.view(state))
                    wanted.append(False)
                else:
                    wanted.append(True)
            if True not in wanted:
                continue
            for source, share, want in zip(inputs, rule.pull(cotangents, wanted), wanted):  # noqa: B905
                if not want or share is None:
                    continue
                if type(source) is int:
                    pending[source] = pending[source] + share if source in pending else share
                else:
                    assert state is not None and isinstance(source, Weight)
                    source.view(state).add_(share)
