"""Where texts that were padded together begin and end, and batches of them without that padding.

A batch keeps the user's shapes. Its `Trim` says which columns the model need be given.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .arrays import is_array
from .batch import Inputs
from .containers import found
from .tokens import Conventions

Places = np.ndarray[tuple[int, ...], np.dtype[np.int64]]
#: Fewer positions than this are not worth a look.
FEWEST_POSITIONS = 1024
#: The entries of an input that are compared at once.
_AT_ONCE = 1 << 22
#: The most padding on each side of a made-up text.
_AROUND = 16


class Axis(NamedTuple):
    """An axis of tokens: an encoder's, or a decoder's. Example n has `starts[n]:stops[n]` of it."""

    starts: Places
    stops: Places
    width: int

    @classmethod
    def of(cls, mask: Tensor) -> "Axis":
        """An example that is all padding takes the whole width."""
        real = (mask != 0).byte()
        starts, ends = (values.argmax(1).cpu().numpy() for values in (real, real.flip(1)))
        return cls(starts, mask.shape[1] - ends, mask.shape[1])

    def span(self, places: Places, rounded: bool, spare: int) -> tuple[int, int]:
        start, stop = int(self.starts[places].min()), int(self.stops[places].max())
        length = max(2, stop - start) + spare  # a model may squeeze an axis of one away
        if rounded:  # to four lengths in each octave, so that there are few shapes
            length += -length % max(8, 1 << max(0, (length - 1).bit_length() - 3))
        stop = min(self.width, start + length)
        return max(0, stop - length), stop

    def stub(self, place: int) -> tuple[list[int], slice]:
        """The columns of an example's last token twice, in its padding; and where the two are."""
        start, stop = int(self.starts[place]), int(self.stops[place])
        before, after = range(start)[-_AROUND:], range(stop, self.width)[:_AROUND]
        return [*before, stop - 1, stop - 1, *after], slice(len(before), len(before) + 2)


@dataclass(frozen=True, eq=False)
class Padding:
    """The padding of a set of examples, as their attention masks show it."""

    conventions: Conventions
    axes: tuple[Axis, ...]
    #: For each of the inputs' tensors, which of the `axes` is its second, if any is.
    held: tuple[int | None, ...]
    #: Which of them the output's positions would be.
    outer: int | None
    #: Whether to round the lengths up, for a device that keeps a graph for each shape.
    rounded: bool
    #: What a trial has found: the shape of one example's output, and whether it has positions.
    output_shape: tuple[int, ...] = ()
    by_token: bool = False
    #: Whether Jacobians are given their positions of padding back.
    restores: bool = True

    @classmethod
    def of(cls, inputs: Inputs, conventions: Conventions, rounded: bool) -> "Padding | None":
        """None unless `inputs` have a mask of ones and zeros, and can be taken in any order."""
        masks = {decoded: conventions.mask(inputs, decoded) for decoded in (False, True)}
        given = {key: mask for key, mask in masks.items() if mask is not None}
        if sum(mask.numel() for mask in given.values()) < FEWEST_POSITIONS:
            return None
        named = conventions.by_name(inputs)
        if any(t.layout != torch.strided for t in inputs.tensors()):
            return None
        if any(isinstance(v, list | tuple) and v and not is_array(v[0]) for _, v in named):
            return None
        if any((mask < 0).any() for mask in given.values()):  # an additive one
            return None

        def axis_of(name: str, tensor: Tensor) -> int | None:
            mask = given.get(decoded := _is_decoded(name))
            fits = mask is not None and tensor.shape[:2] == mask.shape
            return [*given].index(decoded) if fits else None

        held = tuple(axis_of(name, tensor) for name, value in named for tensor in found(value))
        decodes = conventions.decodes(inputs)
        outer = [*given].index(decodes) if decodes in given else None
        return cls(conventions, tuple(map(Axis.of, given.values())), held, outer, rounded)

    @property
    def lengths(self) -> Places:
        return np.sum([axis.stops - axis.starts for axis in self.axes], 0)

    @property
    def width(self) -> int:
        return sum(axis.width for axis in self.axes)

    def trim(self, places: Places, spare: int = 0) -> "Trim":
        """The columns that the examples at these `places` need, and `spare` more."""
        return Trim(self, tuple(axis.span(places, self.rounded, spare) for axis in self.axes))

    def groups(self, size: int, regroup: bool, worth: float = np.inf) -> list["Group"]:
        """Batches of `size`: in the data's order, or if `regroup`, the longest texts first.

        A batch ends early where that saves more positions than another batch is `worth`.
        """
        lengths = self.lengths
        order = (-lengths).argsort(kind="stable") if regroup else np.arange(len(lengths))
        groups, start = [], 0
        while len(places := order[start : start + size]):
            while regroup and len(places) > 1:
                saved = (lengths[places[0]] - lengths[places]) * np.arange(len(places), 0, -1)
                if saved.max() <= worth:
                    break
                places = places[: saved.argmax()]
            groups.append(Group(np.sort(places), self.trim(places)))
            start += len(places)
        return groups

    def telling(self, inputs: Inputs) -> list[int]:
        """A few examples on which padding would show if it mattered. The shortest is first.

        They are the most padded at each end of each axis, a typical one, and for each input the one
        whose padding is the least like the shortest's.
        """
        order = self.lengths.argsort(kind="stable")
        chosen = [order[0], order[len(order) // 2]]
        for axis in self.axes:
            for padded in axis.starts, axis.width - axis.stops:
                chosen += [padded.argmax()] * bool(padded.max() > 2 * padded[chosen].max())
        for tensor, at in zip(inputs.tensors(), self.held, strict=True):
            if at is not None:
                odd = np.concatenate([*_unlike(tensor, self.axes[at], int(order[0]))])
                chosen += [odd.argmax()] * bool(odd.any() and not odd[chosen].any())
        chosen += [order[-1]] * (len(set(self.lengths[chosen])) == 1)
        return list(dict.fromkeys(map(int, chosen)))

    def may_be_indexed(self, inputs: Inputs) -> bool:
        """Whether an input has whole numbers for each example, which could point at its padding."""
        names = (name for name, value in self.conventions.by_name(inputs) for _ in found(value))
        return any(
            at is None and t.ndim and t.dtype in (torch.int, torch.long) and not _is_decoded(name)
            for name, t, at in zip(names, inputs.tensors(), self.held, strict=True)
        )

    def stub(self, inputs: Inputs) -> tuple[Inputs, "Trim"]:
        """A made-up text of one token twice, with padding, and the trim that removes it.

        Padding that only now and then wins a maximum over the tokens is likeliest to win here.
        """
        place, held = int(self.lengths.argmin()), iter(self.held)
        columns, kept = zip(*(axis.stub(place) for axis in self.axes), strict=True)
        one = inputs.part(place, place + 1)
        one = one.map(lambda t: t if (at := next(held)) is None else t[:, columns[at]])
        return one, Trim(self, tuple((part.start, part.stop) for part in kept))


def _is_decoded(name: str) -> bool:
    return name == "labels" or name.startswith("decoder_")


def _unlike(tensor: Tensor, axis: Axis, other: int) -> Iterator[Any]:
    """At how many places each example's padding differs from that of the `other`."""
    columns, step = np.arange(axis.width), max(1, _AT_ONCE // max(1, tensor[0].numel()))
    outside = (columns < axis.starts[other]) | (columns >= axis.stops[other])
    for at in (slice(start, start + step) for start in range(0, len(tensor), step)):
        differs = (tensor[at] != tensor[other])[..., None].flatten(2).any(2).cpu().numpy()
        padded = (columns < axis.starts[at, None]) | (columns >= axis.stops[at, None])
        yield (differs & padded & outside).sum(1)


class Trim(NamedTuple):
    """The columns of a batch that the model is given: a start and a stop on each axis."""

    padding: Padding
    spans: tuple[tuple[int, int], ...]

    def of(self, inputs: Inputs) -> Inputs:
        held = iter(self.padding.held)
        return inputs.map(
            lambda t: t if (at := next(held)) is None else t[:, slice(*self.spans[at])]
        )

    @property
    def length(self) -> int:
        return sum(stop - start for start, stop in self.spans)

    @property
    def positions(self) -> slice:
        """The output's positions that remain."""
        outer = self.padding.outer
        return slice(None) if outer is None else slice(*self.spans[outer])

    def real(self, inputs: Inputs) -> Tensor:
        """Which of the output's positions are not padding, (N, S), given the untrimmed `inputs`."""
        mask = self.padding.conventions.token_mask(inputs)
        assert mask is not None
        real = mask != 0
        return real | ~real.any(1, True)


class Group(NamedTuple):
    """The examples of a batch, by their places in the data."""

    places: Places
    trim: Trim
