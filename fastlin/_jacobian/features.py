"""The last layer: a Jacobian that is one matrix of features, the same for every class."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._runtime import nodes
from .._tape import State, Weight
from .term import Term

#: Steps that keep their first operand's entries in row-major order.
RESHAPES = {"View0", "UnsafeView0", "ReshapeAlias0", "Alias0", "Clone0", "ToCopy0"}
RESHAPES |= {"Squeeze0", "Squeeze1", "Squeeze2", "Unsqueeze0"}


class Head(NamedTuple):
    """A linear layer's weight, as (K, B), and its bias. Features end in a column for the bias."""

    weight: Weight
    bias: Weight | None
    #: The classes that reach the output, in its order, if they are a few of many.
    picked: tuple[int, ...] | None = None
    #: The weights and biases of layers whose outputs are added to this one's. Their features come
    #: between the two.
    others: tuple[Weight, ...] = ()
    #: Further layers on the same features, as named outputs have, whose classes follow this one's.
    below: tuple["Head", ...] = ()

    @classmethod
    def plain(cls, classes: int, features: int) -> "Head":
        """A head without a bias, whose weight is the whole of the state."""
        return cls(Weight.whole(0, (classes, features)), None)

    @property
    def classes(self) -> int:
        own = len(self.picked) if self.picked else self.weight.shape[0]
        return own + sum(head.classes for head in self.below) if self.below else own

    @property
    def layers(self) -> list["Head"]:
        """This layer alone, and then each that is `below`."""
        return [self._replace(below=()), *self.below] if self.below else [self]

    @property
    def weights(self) -> list[Weight]:
        """This layer's own, without those `below`."""
        return [self.weight, *self.others, *([] if self.bias is None else [self.bias])]

    @property
    def widths(self) -> list[int]:
        """The number of features that each of the `weights` multiplies."""
        return [math.prod(weight.shape) // self.weight.shape[0] for weight in self.weights]

    @property
    def width(self) -> int:
        """The number of features, W."""
        return sum(self.widths)

    def describe(self) -> list[Any]:
        """The head as JSON, which `described` reads. It is part of the file format."""
        weights = self.weight, self.bias, *self.others
        if self.below:
            return [None, *(head.describe() for head in self.layers)]
        parts: list[Any] = [w and [w.columns.start, w.columns.stop, *w[1:]] for w in weights]
        later = [list(self.picked or ()), *parts[2:]]
        return parts[:2] + later if any(later) else parts

    @classmethod
    def described(cls, parts: list[Any]) -> "Head":
        def weight(start: int, stop: int, shape: Any, stride: Any, offset: int) -> Weight:
            return Weight(range(start, stop), tuple(shape), tuple(stride), offset)

        if parts[0] is None:
            first, *below = map(cls.described, parts[1:])
            return first._replace(below=tuple(below))
        picked = tuple(parts[2]) if any(parts[2:3]) else None
        others = tuple(weight(*part) for part in parts[3:])
        return cls(weight(*parts[0]), parts[1] and weight(*parts[1]), picked, others)

    def views(self, state: State) -> list[Tensor]:
        """The entries of each of the `weights`, (T, K, its width), for every class."""
        return [w.view(state).view(len(state), self.weight.shape[0], -1) for w in self.weights]

    @property
    def at(self) -> list[int] | slice:
        """An index of the classes that reach the output."""
        return list(self.picked) if self.picked else slice(None)

    def gather(self, state: State) -> Tensor:
        """A copy of the head's entries, one row for each sample and class: (T K, B [+ 1])."""
        each = [torch.cat([view[:, h.at] for view in h.views(state)], 2) for h in self.layers]
        return (torch.cat(each, 1) if self.below else each[0]).flatten(0, 1)

    def scatter(self, state: State, rows: Tensor) -> None:
        """The inverse of `gather`."""
        for view, at, part in self.paired(state, rows.unflatten(0, (len(state), -1))):
            view[:, at] = part.to(view)

    def paired(
        self, state: State, blocks: Tensor
    ) -> Iterator[tuple[Tensor, list[int] | slice, Tensor]]:
        """Each weight's view of `state`, its classes there, and its part of `blocks` (T, K, W)."""
        layers = self.layers
        for head, own in zip(layers, blocks.split([h.classes for h in layers], 1), strict=True):
            for view, part in zip(head.views(state), own.split(head.widths, 2), strict=True):
                yield view, head.at, part


class HeadTerm(Term):
    """A last layer's Jacobian, in which each output reads one class's weights.

    The model's outputs run over positions and then classes, unless `positions` is not 1: then each
    example's run over classes and then that many positions, as a convolution's do.
    """

    def __init__(self, head: Head, features: Tensor, slopes: Tensor | None, positions: int) -> None:
        self.head, self.features, self.slopes, self.positions = head, features, slopes, positions
        self.weights = [weight for layer in head.layers for weight in layer.weights]
        self.classes = head.classes
        self.work = features.numel() * self.classes
        self.nbytes = features.nbytes + (0 if slopes is None else slopes.nbytes)

    @property
    def height(self) -> int:
        """The number of outputs that each class has."""
        return len(self.features)

    @property
    def is_alike(self) -> bool:
        """Whether the classes all have the same rows."""
        return self.slopes is None or self.slopes.shape[1] == 1

    @abstractmethod
    def with_features(self, head: Head, features: Tensor) -> "HeadTerm":
        """Return the same term for another `head`, with `features` in place of its own."""

    @abstractmethod
    def weighted(self, factors: Tensor) -> "HeadTerm":
        """Return the term with each row times its factor. They are shaped as the output."""

    @abstractmethod
    def written(self, rows: Tensor | None = None) -> "Features":
        """Return plain features for each class's outputs: all of them, or else just `rows`."""

    @abstractmethod
    def squares(self, roots: Callable[[Tensor], Iterable[Tensor]]) -> Tensor:
        """Return the rows' squared norms before the slopes, (height, K or 1), after a linear map.

        `roots` maps features (R, W) to (k, R, X) for a few classes at a time, or (1, R, X) for all.
        """

    def by_feature(self, values: Tensor) -> Tensor:
        """Values in the order of the outputs, (T, M), as (T, N S, K)."""
        if self.positions == 1:
            return values.reshape(len(values), -1, self.classes)
        return values.reshape(len(values), -1, self.classes, self.positions).mT.flatten(1, 2)

    def by_output(self, values: Tensor) -> Tensor:
        """The inverse of `by_feature`."""
        if self.positions == 1:
            return values.flatten(-2)
        return values.unflatten(-2, (-1, self.positions)).mT.flatten(-3)

    def norms(self) -> Tensor:
        """Return some of each example's rows' sizes, which show NaN and zeros cheaply."""
        norms = torch.linalg.vector_norm(self.features, dim=1)
        return norms if self.slopes is None else norms * self.slopes.abs().amax(1)

    def per_output(self, values: Tensor, power: int) -> Tensor:
        """Spread `values` (..., height, 1 or K) over the outputs, times the slopes to a `power`."""
        if values.shape[-1] != self.classes:
            values = values.expand(*values.shape[:-1], self.classes)
        values = values if self.slopes is None else values * self.slopes**power
        return values if self.positions == 1 and values.ndim == 2 else self.by_output(values)


class Features(HeadTerm):
    """`features` (N S, W) give K outputs each, which a later activation scales by `slopes`."""

    divisible = True

    def with_features(self, head: Head, features: Tensor) -> "Features":
        return Features(head, features, self.slopes, self.positions)

    def written(self, rows: Tensor | None = None) -> "Features":
        if rows is None:
            return self
        slopes = None if self.slopes is None else self.slopes[rows]
        return Features(self.head, self.features[rows], slopes, 1)

    def squares(self, roots: Callable[[Tensor], Iterable[Tensor]]) -> Tensor:
        return torch.cat([some.square().sum(2) for some in roots(self.features)]).T

    def split(self, count: int, length: int) -> list[Term]:
        size = len(self.features) // count * length
        parts = self.features.split(size)
        slopes = [None] * len(parts) if self.slopes is None else self.slopes.split(size)
        pairs = zip(parts, slopes, strict=True)
        return [Features(self.head, *pair, self.positions) for pair in pairs]

    def weighted(self, factors: Tensor) -> "Features":
        """Each row times its factor, shaped as the output. Plain features stay so if they can."""
        if self.positions == 1 and factors.shape[-1] == self.classes and not factors.stride(-1):
            each = factors[..., 0].reshape(-1, 1)
            return Features(self.head, self.features * each, self.slopes, 1)
        each = self.by_feature(factors.reshape(1, -1))[0]
        if self.slopes is None and (each == each[:, :1]).all():
            return Features(self.head, self.features * each[:, :1], None, self.positions)
        slopes = each if self.slopes is None else each * self.slopes
        return Features(self.head, self.features, slopes, self.positions)

    def jvp(self, state: State) -> Tensor:
        weight, *bias = (view[:, self.head.at] for view in self.head.views(state))
        if self.head.others or self.head.below:
            weight, bias = self.head.gather(state).unflatten(0, (len(state), -1)), []
        out = kernels.shared_right(self.features[:, : weight.shape[2]], weight.mT)
        if bias:
            out.addcmul_(self.features[:, -1:], bias[0].mT)
        if self.slopes is not None:
            out *= self.slopes
        return self.by_output(out)

    def add_vjp_(self, state: State, coefficients: Tensor) -> None:
        g, inputs = self.by_feature(coefficients), self.head.weight.shape[1]
        if self.slopes is not None:
            g = g * self.slopes
        if self.head.picked or self.head.others or self.head.below:
            added = (g.mT @ self.features).flatten(0, 1)
            return self.head.scatter(state, self.head.gather(state).add_(added))
        kernels.add_products(self.head.weight.view(state), g, self.features[:, :inputs])
        if self.head.bias is not None:
            bias = self.head.bias.view(state)
            bias += (self.features[:, -1] @ g).reshape(bias.shape)

    def add_rows_(self, dense: Tensor) -> None:
        """Add J to `dense`: each class's row holds the features, in that class's columns."""
        if self.positions > 1 or self.head.picked or self.head.below:
            return super().add_rows_(dense)
        slopes = 1 if self.slopes is None else self.slopes[:, None]
        parts = self.features.split(self.head.widths, 1)
        for weight, features in zip(self.weights, parts, strict=True):
            target = weight.view(dense).view(len(features), self.classes, self.classes, -1)
            target.diagonal(0, 1, 2).add_(features[..., None] * slopes)


def plain_path(output: Tensor, weights: Mapping[int, Weight]) -> tuple[object, nodes.Node]:
    """If `output` only reshapes one product with parameters: a key for that path, and its node.

    Passes with one key have the same tape but for their sizes, so only the first needs one.
    """
    node: nodes.Node = output.grad_fn
    path: list[object] = [min(length, 2) for length in output.shape]
    while (name := nodes.name(node)) in RESHAPES:
        path.append(name)
        node = node.next_functions[0][0]
    if name != "Mm0" and (name != "Addmm0" or (node._saved_alpha, node._saved_beta) != (1, 1)):
        return None, None
    for parent, _ in node.next_functions:
        while (name := nodes.name(parent)) in ("T0", "ToCopy0"):
            path.append(name)
            parent = parent.next_functions[0][0]
        if parent is not None and name != "AccumulateGrad":
            return None, None
        path.append(parent and weights.get(id(parent.variable)))
    return tuple(path), node


def plain_features(head: Head, inputs: Tensor, output: Tensor) -> Features:
    """The features of a `head` that took `inputs` (M, B), and that only reshapes follow."""
    inputs = inputs if inputs.dtype == output.dtype else inputs.to(output.dtype)
    ones = [] if head.bias is None else [inputs.new_ones(inputs.shape[0], 1)]
    return Features(head, torch.cat([inputs, *ones], 1), None, 1)
