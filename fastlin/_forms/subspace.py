"""Subspaces: the coordinates in which a posterior is held, and the maps to and from them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from .._jacobian import Jacobian, SketchMatrix
from .._jacobian.features import Head
from .._planner import Linearizer, Workload
from .._runtime.files import Json, Placed, Tensors
from .._runtime.log import counted
from .._runtime.memory import allocate_padded
from .._runtime.scratch import at_once

#: Entries that are written out at once: of products with offsets, and of projected rows.
_PRODUCTS, _ROWS = 1 << 22, 1 << 24
#: Temporaries the size of those rows, on the way to their variance.
_COPIES = 8
#: Pushing a sample through the model costs as much as sketching this many rows of each example.
_ROWS_FOR_PUSH = 2


class Projected(NamedTuple):
    """Rows of a batch's Jacobian in a subspace's coordinates. They hold no autograd graph."""

    #: Which of the flattened outputs these are, or None for all of them in order.
    at: Tensor | None
    jacobian: Jacobian


def products(jacobian: Jacobian, offsets: Tensor) -> Iterator[Tensor]:
    """Yield J D for the rows D of `offsets`, a few at a time, each (t, M)."""
    step = at_once(max(1, _PRODUCTS // jacobian.n_rows), jacobian.output.nbytes)
    return map(jacobian.jvp, counted(offsets.split(step)))


@dataclass(frozen=True)
class Subspace(ABC):
    """A linear map from `size` coordinates to offsets of the `n_params` chosen weights."""

    #: Every subclass, by the name under which a file holds it.
    kinds: ClassVar[dict[str, type["Subspace"]]] = {}
    #: The `Workload`'s purpose that suits `project`, unless it `takes_sweeps`.
    purpose: ClassVar[Literal["rows", "kernel"]] = "rows"

    n_params: int

    def __init_subclass__(cls) -> None:
        Subspace.kinds[cls.__name__] = cls

    @property
    def width(self) -> int:
        """The length of the rows that a fit sums: `size`, or for a last layer one class's share."""
        return self.size

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of coordinates."""

    @property
    def head(self) -> Head | None:
        """The last layer, if each of its classes has a block of coordinates, all alike."""
        return None

    @property
    def blocks(self) -> Head | None:
        """The layout of the classes' blocks among the coordinates, if there are any."""
        return self.head

    @property
    def takes_sweeps(self) -> bool:
        """Whether the model is too large to project more than a few outputs of each example."""
        return False

    @abstractmethod
    def project_rows(self, rows: Tensor) -> Tensor:
        """Map whole rows of J, (M, P), to (M, size). Autograd follows it."""

    @abstractmethod
    def lift(self, coordinates: Tensor) -> Tensor:
        """Map `coordinates` (T, size) to offsets (T, P): the transpose of `project_rows`."""

    def project_features(self, features: Tensor) -> Tensor:
        """Map the `head`'s features (M, B) to one block's coordinates, (M, width)."""
        return features

    def shared_rows(self, jacobian: Jacobian) -> Jacobian | None:
        """Project a Jacobian that is the `head`'s features, or return None for any other."""
        return None

    def entries(self, jacobian: Jacobian) -> float:
        """Return the entries that `project` writes; infinity if its work outgrows the batch."""
        if (term := jacobian.head_term) and term.head == self.head:
            return 2 * term.features.numel()
        return math.inf if jacobian.holds_graph else 2 * jacobian.n_rows * self.n_params

    def project(self, jacobian: Jacobian, chosen: Tensor | None = None) -> Iterator[Projected]:
        """Yield the projected rows in pieces: of each example's `chosen` outputs (N, R), or all."""
        output = jacobian.output
        if chosen is None and (shared := self.shared_rows(jacobian)) is not None:
            yield Projected(None, shared)
            return
        entries = jacobian.n_rows * self.n_params
        affordable = entries <= at_once(_ROWS, _COPIES * output.element_size())
        if chosen is None and affordable and not jacobian.holds_graph:
            rows = jacobian.dense("Use a smaller batch")
            rows = rows.clone() if jacobian.rows and rows is jacobian.rows.matrix else rows
            yield Projected(None, Jacobian.of_matrix(output, self.project_rows(rows)))
            return
        waiting = _places(output, chosen).flatten()
        for rows in jacobian.dense_chunks(waiting):
            at, waiting = waiting.tensor_split([len(rows)])
            yield Projected(at, Jacobian.of_matrix(output.flatten()[at], self.project_rows(rows)))

    def push(self, jacobian: Jacobian, coordinates: Tensor) -> Iterator[Tensor]:
        """Yield J times the lifted `coordinates` (T, size), a few at a time, each (t, M)."""
        for some in coordinates.split(
            at_once(len(coordinates), self.n_params * coordinates.itemsize)
        ):
            yield from products(jacobian, self.lift(some))

    def to(self, device: torch.device) -> "Subspace":
        return self

    @abstractmethod
    def state_dict(self) -> tuple[Json, Tensors]:
        """Return its part of a file's header, and of the file's tensors."""

    @classmethod
    @abstractmethod
    def from_state_dict(cls, saved: Json, tensors: Tensors, placed: Placed) -> "Subspace":
        """Read what `state_dict` gave. `placed` copies a tensor to the model's device."""


def _places(output: Tensor, chosen: Tensor | None) -> Tensor:
    """The places in the flattened `output` of each example's `chosen` outputs (N, R), or all."""
    every = torch.arange(output.numel(), device=output.device).view(len(output), -1)
    return every if chosen is None else every.gather(1, chosen)


@dataclass(frozen=True)
class Full(Subspace):
    """All of the chosen weights: the coordinates are the offsets themselves."""

    @property
    def size(self) -> int:
        return self.n_params

    def project_rows(self, rows: Tensor) -> Tensor:
        return rows

    def lift(self, coordinates: Tensor) -> Tensor:
        return coordinates

    def push(self, jacobian: Jacobian, coordinates: Tensor) -> Iterator[Tensor]:
        return products(jacobian, coordinates)

    def state_dict(self) -> tuple[Json, Tensors]:
        return {"parameters": self.n_params, "head": self.head and self.head.describe()}, {}

    @classmethod
    def from_state_dict(cls, saved: Json, tensors: Tensors, placed: Placed) -> "Full":
        return Full.of(saved["parameters"], saved["head"] and Head.described(saved["head"]))

    @staticmethod
    def of(n_params: int, head: Head | None) -> "Full":
        """Return a `LastLayer` if there is a `head`, and otherwise a `Full`."""
        return Full(n_params) if head is None else LastLayer(n_params, head)


@dataclass(frozen=True)
class LastLayer(Full):
    """A linear layer's weights. Its classes' rows are the same features, so they are held once."""

    layer: Head

    @property
    def head(self) -> Head:
        return self.layer

    @property
    def width(self) -> int:
        return self.layer.width

    def shared_rows(self, jacobian: Jacobian) -> Jacobian | None:
        term = jacobian.head_term
        return jacobian if term is not None and term.head == self.layer else None


@dataclass(frozen=True)
class Hashed(Subspace):
    """A random sketch of `inner`: of whole rows, or of a last layer's features."""

    inner: Full
    matrix: SketchMatrix

    @property
    def width(self) -> int:
        return self.matrix.width

    @property
    def size(self) -> int:
        return self.width * (self.head.classes if self.head else 1)

    @property
    def head(self) -> Head | None:
        return self.inner.head

    @property
    def blocks(self) -> Head | None:
        return self.head and Head.plain(self.head.classes, self.width)

    @property
    def takes_sweeps(self) -> bool:
        return self.head is None

    def folded(self, width: int) -> "Hashed":
        """Return the same sketch at a `width` that divides this one's."""
        return replace(self, matrix=replace(self.matrix, width=width))

    def project_rows(self, rows: Tensor) -> Tensor:
        blocks = rows if self.head is None else self.head.gather(rows)
        return self.matrix.apply(blocks).reshape(len(rows), -1)

    def project_features(self, features: Tensor) -> Tensor:
        step = at_once(len(features), 4 * self.matrix.buckets * features.element_size())
        return torch.cat([self.matrix.apply(part) for part in features.split(step)])

    def lift(self, coordinates: Tensor) -> Tensor:
        head, shape = self.head, (len(coordinates), self.n_params)
        partial = bool(head and any(layer.picked for layer in head.layers))
        out = allocate_padded(shape, coordinates.dtype, coordinates.device, zero=partial)
        if head is None:
            return self.matrix.expand(coordinates, out)
        blocks = coordinates.reshape(-1, self.width)
        head.scatter(
            out, self.matrix.expand(blocks, blocks.new_empty(len(blocks), self.inner.width))
        )
        return out

    def shared_rows(self, jacobian: Jacobian) -> Jacobian | None:
        term, blocks = jacobian.head_term, self.blocks
        if term is None or blocks is None or term.head != self.head:
            return None
        term = term.with_features(blocks, self.project_features(term.features))
        return Jacobian.of(jacobian.output, self.size, None, term)

    def entries(self, jacobian: Jacobian) -> float:
        if (term := jacobian.head_term) and term.head == self.head:
            return len(term.features) * (self.inner.width + self.width)
        return jacobian.n_rows * self.matrix.held if jacobian.sketcher else math.inf

    def project(self, jacobian: Jacobian, chosen: Tensor | None = None) -> Iterator[Projected]:
        """Without a head, a sweep back through the model gives one row for every example."""
        if self.head is not None:
            yield from super().project(jacobian, chosen)
            return
        output, places = jacobian.output, _places(jacobian.output, chosen)
        most = min(_ROWS, jacobian.budget / _COPIES / output.element_size())
        step = max(1, int(most) // (len(output) * self.matrix.held))
        for at in counted(places.split(step, 1)):
            units = output.new_zeros(at.shape[1], jacobian.n_rows).scatter_(1, at.T, 1)
            units = units.unflatten(1, (len(output), -1))
            for some in jacobian.portions(len(units), int(most) // self.matrix.held):
                rows, own = jacobian.sketch_at(self.matrix, units, some), at.flatten()[some]
                if chosen is None and len(own) == jacobian.n_rows and isinstance(some, slice):
                    yield Projected(None, Jacobian.of_matrix(output, rows))
                else:
                    yield Projected(own, Jacobian.of_matrix(output.flatten()[own], rows))

    def _mapped(self, jacobian: Jacobian, use: Callable[[Tensor], Tensor]) -> Tensor:
        """`use` of the projected rows (m, size), a piece at a time, in the order of the outputs."""
        out = None
        for at, rows in self.project(jacobian):
            found = use(rows.dense("Use a smaller batch"))
            if at is None:
                return found
            out = found.new_empty(jacobian.n_rows, found.shape[1]) if out is None else out
            out[at] = found
        assert out is not None
        return out

    def rows_of(self, jacobian: Jacobian) -> Tensor:
        """Return all of the projected rows, (M, size)."""
        return self._mapped(jacobian, lambda rows: rows)

    def workload(self, linearizer: Linearizer, vectors: int) -> Workload:
        """Return the workload that suits a `push` of this many `vectors`, without a head."""
        most = _ROWS_FOR_PUSH * vectors
        return linearizer.workload(vectors, 1, purpose="sketch", most_sketched=most)

    def push(self, jacobian: Jacobian, coordinates: Tensor) -> Iterator[Tensor]:
        """Where an example has few outputs, it is quicker to sketch their rows."""
        if self.head is not None:
            return super().push(jacobian, coordinates)
        term, outputs = jacobian.sketcher, jacobian.output[0].numel()
        if term and term.turns * outputs <= _ROWS_FOR_PUSH * len(coordinates):
            return iter([self._mapped(jacobian, lambda rows: rows @ coordinates.T).T.contiguous()])
        return jacobian.sketched_jvps(self.matrix, coordinates)

    def state_dict(self) -> tuple[Json, Tensors]:
        return self.inner.state_dict()[0] | {"matrix": self.matrix.describe()}, {}

    @classmethod
    def from_state_dict(cls, saved: Json, tensors: Tensors, placed: Placed) -> "Hashed":
        inner = Full.from_state_dict(saved, tensors, placed)
        return cls(inner.n_params, inner, SketchMatrix.described(saved["matrix"]))
