"""Trials that tell whether a tensor can be cut into batches without changing the output."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor, nn

from .._data import Inputs, is_edge_index
from .._runtime.errors import FastlinError
from .._runtime.scratch import at_once
from .independence import IndependenceCheck
from .parts import kinds_of, modules_of

#: The rows of the first trial. The second has as many as write `_BYTES`, up to `MOST_ROWS`.
_FEW_ROWS, MOST_ROWS, _BYTES = 4, 1024, 1 << 22
#: The most rows where what they write cannot be seen, as in TorchScript.
_MOST_UNSEEN = 32


class CutTrial:
    """Runs a model on parts of `inputs`, along their first axis."""

    def __init__(
        self,
        model: nn.Module,
        inputs: Inputs,
        forward: Callable[[Inputs, IndependenceCheck | None], Tensor],
        tolerance: Callable[[Tensor], float],
    ) -> None:
        """`tolerance` gives the share of an output's largest entry that may be rounding."""
        self._modules, self._inputs = modules_of(model), inputs
        self._forward, self._tolerance = forward, tolerance
        self.rows = inputs.examples() or 0
        #: The bytes that a pass writes for each row, once `changes_output` has run.
        self.row_bytes = 0.0

    @property
    def is_unseen(self) -> bool:
        """Whether the model writes more than `row_bytes` can count, as TorchScript does."""
        return bool(kinds_of(self._modules).scripted)

    def changes_output(self, size: int | None = None, most: int = MOST_ROWS) -> bool | None:
        """Whether a cut changes the output, or None if the model cannot run the trial.

        A few rows show most models that mix them. Up to `most`, from the middle, show a distant lag
        or an effect that padding hid. If the model fails on a few, two batches of `size` are tried.
        """
        if self.rows < 2:
            return None
        changes = self._differs(0, min(_FEW_ROWS, self.rows), IndependenceCheck())
        if changes is None and size is not None:
            return self._differs(0, min(2 * size, self.rows), IndependenceCheck())
        if changes is False and (most := min(most, self.rows)) > _FEW_ROWS:
            most = min(most, _MOST_UNSEEN if self.is_unseen else MOST_ROWS)
            count = max(_FEW_ROWS, at_once(min(most, int(_BYTES / self.row_bytes)), self.row_bytes))
            start = (self.rows - count) // 2
            return bool(self._differs(start, start + count))
        return changes

    def _differs(
        self, start: int, stop: int, check: IndependenceCheck | None = None
    ) -> bool | None:
        """Whether these rows give another output in halves. `check` measures the second half."""
        part, middle = self._inputs.part, (start + stop) // 2
        try:
            whole, first = (self._forward(part(start, end), None) for end in (stop, middle))
            second = self._forward(last := part(middle, stop), check)
        except FastlinError:
            return None
        if check is not None:
            given = sum(t.numel() * t.itemsize for t in last.tensors())
            self.row_bytes = max(1, check.nbytes + given) / (stop - middle)
        if not whole.shape[1:] == first.shape[1:] == second.shape[1:]:
            return True
        if (joined := torch.cat([first, second])).shape != whole.shape:
            return True
        return bool((joined - whole).abs().max() > self._tolerance(whole) * whole.abs().max())

    def needs_all_rows(self, size: int) -> bool:
        """Whether the model fails on `size` rows, as on part of a graph or of a fixed length."""
        held = (v for m in self._modules for v in (*vars(m).values(), *m._buffers.values()))
        tensors = (t for t in (*self._inputs.tensors(), *held) if isinstance(t, Tensor))
        square = self.rows, self.rows
        graph = any(t.shape == square or is_edge_index(t) for t in tensors if not t.is_nested)
        small = sum(t.numel() * t.itemsize for t in self._inputs.tensors()) <= _BYTES // 4
        if not (graph or small) or self._entries(self._inputs.part(0, size)):
            return False
        return graph or bool(self._entries(self._inputs))

    def has_examples_second(self) -> bool:
        """Whether two copies of a column of the inputs give twice as many outputs as one."""
        some = self._inputs.part(0, _MOST_UNSEEN)

        def entries(copies: int) -> int:
            with suppress(RuntimeError):  # a sparse tensor has no columns to take
                copied = some.map(lambda t: torch.cat([t[:, :1]] * copies, 1) if t.ndim > 1 else t)
                return self._entries(copied)
            return 0

        return 0 < 2 * entries(1) == entries(2)

    def _entries(self, inputs: Inputs) -> int:
        """The size of the output, or 0 if the model fails."""
        with suppress(FastlinError):
            return self._forward(inputs, None).numel()
        return 0
