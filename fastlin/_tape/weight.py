"""Where a parameter, or a view of one, lies in the state."""

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from .rules import Rule


class Scratch:
    """A state of zeros that allocates only the parameters that are asked for."""

    def __init__(self, samples: int, dtype: torch.dtype, device: torch.device) -> None:
        self.samples, self.dtype, self.device = samples, dtype, device
        self._parts: dict[range, Tensor] = {}

    def __len__(self) -> int:
        return self.samples

    def parts(self) -> dict[range, Tensor]:
        """The parameters that have been allocated, by their columns."""
        return self._parts

    def part(self, columns: range) -> Tensor:
        if columns not in self._parts:
            shape = self.samples, len(columns)
            self._parts[columns] = torch.zeros(shape, dtype=self.dtype, device=self.device)
        return self._parts[columns]

    def share(self, rule: "Rule", slot: int, weight: "Weight") -> Tensor | None:
        """A new tensor of what `weight` adds to the rule's tangent, if there is a shortcut."""
        return None


#: T vectors in parameter space. As a tensor, (T, P) with unit stride along P.
State = Tensor | Scratch


class Weight(NamedTuple):
    """A view, without overlap, of the parameter whose entries are `columns` in row-major order."""

    columns: range
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0

    @classmethod
    def whole(cls, start: int, shape: tuple[int, ...]) -> "Weight":
        stride = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return cls(range(start, start + math.prod(shape)), tuple(shape), tuple(stride))

    def view(self, state: State) -> Tensor:
        """This weight in every sample of `state`: a writable view, (T, *shape)."""
        if isinstance(state, Scratch):
            return self.at(state.part(self.columns), 0)
        return self.at(state, self.columns.start)

    def at(self, matrix: Tensor, start: int) -> Tensor:
        """Return this weight's view of a `matrix` in which its parameter starts at `start`."""
        return matrix.as_strided(
            (matrix.shape[0], *self.shape),
            (matrix.stride(0), *self.stride),
            matrix.storage_offset() + start + self.offset,
        )

    def as_matrix(self) -> "Weight | None":
        """Return this weight reshaped to (first axis, the other axes), if strides allow."""
        size = 1
        if len(self.shape) == 2:
            return self
        for length, stride in zip(self.shape[:0:-1], self.stride[:0:-1], strict=True):
            if length > 1 and stride != size:
                return None
            size *= length
        return self._replace(shape=(self.shape[0], size), stride=(self.stride[0], 1))

    def transposed(self) -> "Weight":
        return Weight(self.columns, self.shape[::-1], self.stride[::-1], self.offset)
