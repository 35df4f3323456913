"""The fused cells of which CUDA makes an LSTM or a GRU, one for each token.

A cell takes its K gates of width H from the input and from the hidden state, each (N, K H), then
its state (N, H), then a bias for each of the two. The tape adds those biases in steps of their own.
"""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from .base import Call, Rule, Tensors, rule


class Cell(Rule):
    """Entry h of a result depends on entry h of each gate and of the state alone."""

    many_outputs = True
    state_name: str

    def read(self, call: Call) -> None:
        self._gates = [call.saved(f"{side}_gates") for side in ("input", "hidden")]
        self._biases = [call.saved(f"{side}_bias") for side in ("input", "hidden")]
        self._state = call.saved(self.state_name)
        self.in_shapes = [tuple(t.shape) for t in (*self._gates, self._state)]

    def _differentiate(self, given: Tensor, hidden: Tensor, state: Tensor) -> list[list[Tensor]]:
        """Each result's slopes in the three operands, (N, K or 1, H), from theirs of that shape."""
        raise NotImplementedError

    @cached_property
    def _slopes(self) -> list[list[Tensor]]:
        pairs = zip(self._gates, self._biases, strict=True)
        operands = *(gates if bias is None else gates + bias for gates, bias in pairs), self._state
        return self._differentiate(*(self._by_gate(t.to(self.dtype)) for t in operands))

    def _by_gate(self, t: Tensor) -> Tensor:
        return t.unflatten(-1, (-1, self.shape[1]))

    def push(self, tangents: Tensors) -> Tensors:
        def result(slopes: list[Tensor]) -> Tensor:
            pairs = zip(tangents, slopes, strict=True)
            first, *rest = ((self._by_gate(t) * by).sum(2) for t, by in pairs if t is not None)
            return sum(rest, first)

        return list(map(result, self._slopes))

    def pull(self, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        def share(slot: int) -> Tensor:
            pairs = zip(cotangents, self._slopes, strict=True)
            first, *rest = (g[:, :, None] * by[slot] for g, by in pairs if g is not None)
            return sum(rest, first).flatten(2)

        return [share(slot) if want else None for slot, want in enumerate(wanted)]


@rule("ThnnFusedLstmCell0")
class LstmCell(Cell):
    state_name = "cx"

    def _differentiate(self, given: Tensor, hidden: Tensor, state: Tensor) -> list[list[Tensor]]:
        gates = (before := given + hidden).sigmoid()
        (enter, forget, _, leave), new = gates.split(1, 1), before[:, 2:3].tanh()
        squashed, steepness = (forget * state + enter * new).tanh(), gates * (1 - gates)
        steepness[:, 2:3] = 1 - new.square()
        of_cell = torch.cat((new, state, enter, torch.zeros_like(new)), 1) * steepness
        of_output = of_cell * (through := leave * (1 - squashed.square()))
        of_output[:, 3:] = squashed * steepness[:, 3:]
        return [[of_output, of_output, through * forget], [of_cell, of_cell, forget]]


@rule("ThnnFusedGruCell0")
class GruCell(Cell):
    state_name = "hx"

    def _differentiate(self, given: Tensor, hidden: Tensor, state: Tensor) -> list[list[Tensor]]:
        gates = (given[:, :2] + hidden[:, :2]).sigmoid()
        reset, keep = gates.split(1, 1)
        new = (given[:, 2:] + reset * hidden[:, 2:]).tanh()
        of_new = (1 - keep) * (1 - new.square())
        shared = torch.cat((of_new * hidden[:, 2:], state - new), 1) * gates * (1 - gates)
        return [[torch.cat((shared, of_new), 1), torch.cat((shared, of_new * reset), 1), keep]]
