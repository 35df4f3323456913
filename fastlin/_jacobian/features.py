"""The last layer: a Jacobian that is one matrix of features, the same for every class."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._tape import Layout, State, Tape, Weight, nodes
from .._tape.rules.matmul import Matmul
from .term import Term

#: Steps that keep their first operand's entries in row-major order.
_RESHAPES = {"View0", "UnsafeView0", "ReshapeAlias0", "Alias0", "Clone0", "ToCopy0"}
_RESHAPES |= {"Squeeze0", "Squeeze1", "Squeeze2", "Unsqueeze0"}
#: The fewest classes of a head whose output may be just some of them, as in multiple choice.
_PICKED_FROM = 1024


class Head(NamedTuple):
    """A linear layer's weight, as (K, B), and its bias. Features end in a column for the bias."""

    weight: Weight
    bias: Weight | None
    #: The classes that reach the output, in its order, if they are a few of many.
    picked: tuple[int, ...] | None = None

    @classmethod
    def plain(cls, classes: int, features: int) -> "Head":
        """A head without a bias, whose weight is the whole of the state."""
        return cls(Weight.whole(0, (classes, features)), None)

    @property
    def classes(self) -> int:
        return len(self.picked) if self.picked else self.weight.shape[0]

    @property
    def weights(self) -> list[Weight]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    def describe(self) -> list[Any]:
        """The head as JSON, which `described` reads. It is part of the file format."""
        parts = [w and [w.columns.start, w.columns.stop, *w[1:]] for w in (self.weight, self.bias)]
        return [*parts, list(self.picked)] if self.picked else parts

    @classmethod
    def described(cls, parts: list[Any]) -> "Head":
        def weight(start: int, stop: int, shape: Any, stride: Any, offset: int) -> Weight:
            return Weight(range(start, stop), tuple(shape), tuple(stride), offset)

        return cls(weight(*parts[0]), parts[1] and weight(*parts[1]), *map(tuple, parts[2:]))

    def views(self, state: State) -> list[Tensor]:
        """The weight's entries (T, K, B) and any bias's (T, K, 1), for every class."""
        weight = self.weight.view(state)
        if self.bias is None:
            return [weight]
        return [weight, self.bias.view(state).view(*weight.shape[:2], 1)]

    @property
    def at(self) -> list[int] | slice:
        """An index of the classes that reach the output."""
        return list(self.picked) if self.picked else slice(None)

    def gather(self, state: State) -> Tensor:
        """A copy of the head's entries, one row for each sample and class: (T K, B [+ 1])."""
        return torch.cat([view[:, self.at] for view in self.views(state)], 2).flatten(0, 1)

    def scatter(self, state: State, rows: Tensor) -> None:
        """The inverse of `gather`."""
        parts = rows.unflatten(0, (len(state), -1)).tensor_split([self.weight.shape[1]], 2)
        for view, part in zip(self.views(state), parts, strict=False):
            view[:, self.at] = part.to(view)


class Features(Term):
    """`features` (N S, B [+ 1]) give K outputs each, which a later activation scales by `slopes`.

    The model's outputs run over positions and then classes, unless `positions` is not 1: then each
    example's run over classes and then that many positions, as a convolution's do.
    """

    divisible = True

    def __init__(self, head: Head, features: Tensor, slopes: Tensor | None, positions: int) -> None:
        self.head, self.features, self.slopes, self.positions = head, features, slopes, positions
        self.weights, self.classes = head.weights, head.classes
        self.work = features.numel() * self.classes
        self.nbytes = features.nbytes + (0 if slopes is None else slopes.nbytes)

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

    def jvp(self, state: State) -> Tensor:
        weight, *bias = (view[:, self.head.at] for view in self.head.views(state))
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
        if self.head.picked:
            added = (g.mT @ self.features).flatten(0, 1)
            return self.head.scatter(state, self.head.gather(state).add_(added))
        kernels.add_products(self.head.weight.view(state), g, self.features[:, :inputs])
        if self.head.bias is not None:
            bias = self.head.bias.view(state)
            bias += (self.features[:, -1] @ g).reshape(bias.shape)

    def add_rows_(self, dense: Tensor) -> None:
        """Add J to `dense`: each class's row holds the features, in that class's columns."""
        if self.positions > 1 or self.head.picked:
            return super().add_rows_(dense)
        slopes = 1 if self.slopes is None else self.slopes[:, None]
        parts = self.features.tensor_split([self.head.weight.shape[1]], 1)
        for weight, features in zip(self.weights, parts, strict=False):
            target = weight.view(dense).view(len(features), self.classes, self.classes, -1)
            target.diagonal(0, 1, 2).add_(features[..., None] * slopes)


@functools.lru_cache(maxsize=4)
def _probes(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Ones, then signed powers of two, which scale exactly and tell any two examples apart."""
    generator = torch.Generator().manual_seed(0)
    draws = torch.randint(16, shape, generator=generator, dtype=torch.int8, device="cpu")[None]
    places = 16 ** torch.arange(((shape[0] - 1).bit_length() + 3) // 4, device="cpu")[:, None]
    digits = torch.arange(shape[0], device="cpu") // places % 16
    digits = digits.to(draws)
    draws = torch.cat((draws, digits.view(*digits.shape, *[1] * len(shape[1:])).expand(-1, *shape)))
    probes = torch.ones(1 + len(draws), *shape, dtype=dtype, device="cpu")
    probes[1:].copy_(draws // 2 - 4).exp2_().mul_(draws % 2 * 2 - 1)
    return probes.to(device)


def _only_reshapes(tape: Tape) -> bool:
    """Whether the steps after the first leave each entry's place and slope as they were."""
    size = math.prod(tape.ops[0].rule.shape)
    return all(
        (op.name in _RESHAPES or op.name == "Add0")  # of a constant
        and math.prod(op.rule.shape) == size
        and all(s is None for s in op.inputs[1:])
        for op in tape.ops[1:]
    )


def _picked(pull: Callable[[Tensor], Tensor | None], ones: Tensor) -> tuple[int, ...] | None:
    """The class that each of an example's outputs seems to be, if each has one of its own."""
    count = ones[0, 0].numel()
    places = torch.arange(1, count + 1).to(ones).view(ones.shape[2:])
    plain, numbered = (
        None if (g := pull(seed)) is None else g.abs_().sum((0, 1, 2))
        for seed in (ones.clone(), ones * places)
    )
    if plain is None or numbered is None or len(found := plain.nonzero()[:, 0]) != count:
        return None
    return tuple(found[(numbered[found] / plain[found]).argsort()].tolist())


def plain_path(output: Tensor, weights: Mapping[int, Weight]) -> tuple[object, nodes.Node]:
    """If `output` only reshapes one product with parameters: a key for that path, and its node.

    Passes with one key have the same tape but for their sizes, so only the first needs one.
    """
    node: nodes.Node = output.grad_fn
    path: list[object] = [min(length, 2) for length in output.shape]
    while (name := nodes.name(node)) in _RESHAPES:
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


def as_features(tape: Tape, output: Tensor) -> Features | None:
    """The Jacobian as features, if the weights are one linear layer's and what follows allows it.

    What follows may reshape, pick or average positions, pick a few of many classes, or act on each
    entry alone. Unless it plainly only reshapes, a few cotangents show which, for every batch.
    """
    op, layout, examples = tape.ops[0], Layout(0), len(output)
    rule = op.rule
    own = {slot: source for slot, source in enumerate(op.inputs) if isinstance(source, Weight)}
    if len(own) < len(tape.weights) or len({weight.columns for weight in own.values()}) < len(own):
        return None
    matrices = [m for slot, weight in own.items() if (m := rule.matrix(slot, weight, layout))]
    if len(matrices) != 1 or not layout.fits(rule.shape, examples):
        return None
    classes = matrices[0].shape[0]
    per_class = (1, classes, *[1] * (len(rule.shape) - 2))
    biases = [weight for slot, weight in own.items() if rule.spread(slot) == per_class]
    if len(biases) + 1 < len(own):
        return None
    head = Head(matrices[0], biases[0] if biases else None)
    if isinstance(rule, Matmul) and _only_reshapes(tape):
        return plain_features(head, rule.left, output)

    def features(mixing: Tensor | None) -> Tensor:
        inputs = rule.inputs(layout, examples).to(output.dtype)
        parts = [inputs] if head.bias is None else [inputs, inputs.new_ones(*inputs.shape[:2], 1)]
        if mixing is not None:
            parts = [torch.bmm(mixing.mT, part) for part in parts]
        return torch.cat(parts, 2).flatten(0, 1)

    def pull(cotangents: Tensor) -> Tensor | None:
        """At the layer's output, (W, N, S, K)."""
        assert tape.output is not None
        reached = [gs[0] for step, gs in tape.pull({tape.output: lambda: cotangents}) if step is op]
        if not reached or reached[0] is None:
            return None
        return rule.by_position(reached[0], layout, examples)[..., head.at].to(output.dtype)

    probes = _probes(output.shape, tape.dtype, output.device)
    if output[0].numel() < _PICKED_FROM <= classes:
        if (picked := _picked(pull, probes[:1])) is None:
            return None
        head, classes = head._replace(picked=picked), len(picked)
    each = list(map(pull, probes.split(1) if head.picked else [probes]))
    if each[0] is None:
        return None
    pulled = torch.cat([part for part in each if part is not None]) if each[1:] else each[0]
    slopes, scaled, positions = pulled[0], pulled[1:], pulled.shape[2]
    scales = probes[1:].reshape(len(scaled), examples, -1)

    def close(a: Tensor, b: Tensor) -> bool:
        return bool(((a - b).abs_() <= b.abs().mul_(8 * tape.eps)).all())

    if scales.shape[2] == classes and positions > 1:
        if close(scaled, slopes * scales[:, :, None]):
            if close(slopes, slopes[..., :1]):
                return Features(head, features(slopes[..., :1]), None, 1)
            totals = slopes.sum(1, keepdim=True)  # an activation after the pooling
            mixing = slopes.abs().sum(2, keepdim=True)
            mixing /= mixing.sum(1, keepdim=True).clamp_min(torch.finfo(mixing.dtype).tiny)
            if close(slopes, mixing * totals):
                return Features(head, features(mixing), totals[:, 0], 1)
    elif scales.shape[2] == classes * positions:
        orders = {1: scales.view(scaled.shape), positions: scales.unflatten(2, (classes, -1)).mT}
        for order, by_position in orders.items():
            if close(scaled, slopes * by_position):
                rows, slopes = features(None), slopes.flatten(0, 1)
                if (slopes == slopes[:, :1]).all():  # no activation, or one such as a temperature
                    return Features(head, rows.mul_(slopes[:, :1]), None, order)
                return Features(head, rows, slopes, order)
    return None
