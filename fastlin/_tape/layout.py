"""Where the examples of a batch lie in a tensor."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Layout:
    """Examples run along `axis`, perhaps merged with another axis: (N k), or (k N) if `minor`."""

    axis: int
    minor: bool = False

    @classmethod
    def candidates(cls, shape: tuple[int, ...], examples: int) -> list["Layout"]:
        every = [cls(axis, minor) for axis in range(len(shape)) for minor in (False, True)]
        return [layout for layout in every if layout.fits(shape, examples)]

    def fits(self, shape: tuple[int, ...], examples: int) -> bool:
        return shape[self.axis] % examples == 0

    def is_first(self, shape: tuple[int, ...], examples: int) -> bool:
        """Whether the first axis is the examples', and nothing else's."""
        return self.axis == 0 and shape[0] == examples

    def period(self, shape: tuple[int, ...], examples: int) -> int:
        """How many consecutive entries belong to one example. Equal for equivalent layouts."""
        inner = math.prod(shape[self.axis + 1 :])
        return inner if self.minor else inner * (shape[self.axis] // examples)

    def split(self, t: Tensor, examples: int, first: int = 1) -> Tensor:
        """A view of `t` (W, *shape) as (W, N, *shape), with `axis` N times shorter.

        If `first` is 0, `t` and the view lack the axis W.
        """
        axis, shape = self.axis + first, [*t.shape]
        each = shape[axis] // examples
        shape[axis : axis + 1] = (each, examples) if self.minor else (examples, each)
        t, axis = t.view(*shape), axis + self.minor
        return t if axis == first else t.movedim(axis, first)

    def merge(self, t: Tensor) -> Tensor:
        """The inverse of `split`."""
        axis = self.axis + 1
        return t.movedim(1, axis + self.minor).flatten(axis, axis + 1)

    def alone(self, t: Tensor, examples: int, taken: Tensor, example: Tensor) -> Tensor:
        """`t[taken]`, each with zeros everywhere but in its own `example`."""
        out, every = (
            t.new_zeros(len(taken), *t.shape[1:]),
            torch.arange(len(taken), device=t.device),
        )
        self.split(out, examples)[every, example] = self.split(t, examples)[taken, example]
        return out
