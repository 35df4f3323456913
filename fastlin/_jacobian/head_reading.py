"""Reading a last layer's features off a tape, and what the model does after that layer."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from .._tape import Layout, Op, Tape, Weight
from .._tape.rules.matmul import Matmul
from .features import RESHAPES, Features, Head, HeadTerm, plain_features
from .resampled import Resampled
from .resampling import Resampling, agrees, measured, noise

#: Steps that may mix or move positions, and still leave their number as it was.
_MIXES = re.compile("Upsample|Pool|Convolution|GridSampler|Flip|Roll|Cumsum|[Mm]m0")
#: The fewest classes of a head whose output may be just some of them, as in multiple choice.
_PICKED_FROM = 1024
#: The most that is kept for later batches: entries of probes, and maps of different sizes.
_KEPT_PROBES, _KEPT_MAPS = 1 << 22, 8
_FIRST = Layout(0)

#: The maps that a path through the model has had, by their sizes. None stands for no such map.
Resamplings = dict[object, Resampling | None]


def _drawn(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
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


_kept = functools.lru_cache(maxsize=4)(_drawn)


def _probes(output: Tensor, dtype: torch.dtype) -> Tensor:
    return (_kept if output.numel() <= _KEPT_PROBES else _drawn)(output.shape, dtype, output.device)


def _only_reshapes(ops: Sequence[Op]) -> bool:
    """Whether the steps after the first leave each entry's place and slope as they were."""
    size = math.prod(ops[0].rule.shape)
    return all(
        (op.name in RESHAPES or op.name == "Add0")  # of a constant
        and math.prod(op.rule.shape) == size
        and all(s is None for s in op.inputs[1:])
        for op in ops[1:]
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


def _head_of(op: Op, examples: int) -> Head | None:
    """The step as a linear layer, if its weights are one matrix and perhaps a bias."""
    rule = op.rule
    own = {slot: source for slot, source in enumerate(op.inputs) if isinstance(source, Weight)}
    matrices = [m for slot, weight in own.items() if (m := rule.matrix(slot, weight, _FIRST))]
    if len(matrices) != 1 or not _FIRST.fits(rule.shape, examples):
        return None
    classes, ones = matrices[0].shape[0], [1] * (len(rule.shape) - 2)
    per_class = (1, *ones, classes) if isinstance(rule, Matmul) else (1, classes, *ones)
    biases = [weight for slot, weight in own.items() if rule.spread(slot) == per_class]
    if len(biases) + 1 < len(own) or any(isinstance(source, int) for source in op.inputs):
        return None
    return Head(matrices[0], biases[0] if biases else None)


def _added_bias(ops: Sequence[Op]) -> int | None:
    """The place of a step that adds a bias to the first, if that is a product without one.

    Torch applies a linear layer in that way to inputs that are not contiguous, such as an LSTM's.
    """
    at = next((at for at, op in enumerate(ops) if at and op.name not in RESHAPES), 0)
    rule, op = ops[0].rule, ops[at]
    if not isinstance(rule, Matmul) or rule.biased or op.name != "Add0":
        return None
    per_class = (*[1] * (len(op.rule.shape) - 1), rule.channels)
    return at if isinstance(op.inputs[1], Weight) and op.rule.spread(1) == per_class else None


def as_features(
    tape: Tape, output: Tensor, known: Resamplings, unscaled: bool, adds_bias: bool = True
) -> HeadTerm | None:
    """The Jacobian as features, if the weights are a linear layer's and what follows allows it.

    Parallel layers may be added up. What follows may reshape, pick, average or resample positions,
    pick a few of many classes, or act on each entry alone. Unless it plainly only reshapes, a few
    probes show which, for every batch. Unless `unscaled`, slopes that the classes share are
    multiplied into the features. Unless it `adds_bias`, a bias must be part of its layer's step.
    """
    layers, heads, bias = list[Op](), list[Head](), None
    if adds_bias and (at := _added_bias(ops := tape.ops)):
        tape = replace(tape, ops=[*ops[:at], ops[at].keeping([0]), *ops[at + 1 :]])
        bias = cast(Weight, ops[at].inputs[1])
    for op in tape.ops:
        if any(isinstance(source, Weight) for source in op.inputs):
            if (head := _head_of(op, len(output))) is None:
                return None
            layers.append(op)
            heads.append(head if heads or bias is None else head._replace(bias=bias))
    shared = len({weight.columns for weight in tape.weights}) < len(tape.weights)
    if shared or len({op.rule.shape for op in layers}) != 1:
        return None
    if isinstance(rule := layers[0].rule, Matmul) and len(layers) == 1 and _only_reshapes(tape.ops):
        return plain_features(heads[0], rule.left, output)
    return _Reader(tape, output, layers, heads, unscaled).term(known)


def stacked_features(tape: Tape, output: Tensor) -> Features | None:
    """The Jacobian as features, if linear layers on one input give the output's columns in turn.

    Named outputs are joined in that way. What follows the layers may act on each entry alone.
    """
    layers = [op for op in tape.ops if any(isinstance(source, Weight) for source in op.inputs)]
    heads = [head for op in layers if (head := _head_of(op, len(output)))]
    rules = [op.rule for op in layers if isinstance(op.rule, Matmul)]
    shared = len({weight.columns for weight in tape.weights}) < len(tape.weights)
    if shared or output.ndim != 2 or not len(layers) == len(heads) == len(rules):
        return None
    inputs = {(rule.left.data_ptr(), rule.left.shape, rule.left.stride()) for rule in rules}
    if len(inputs) != 1 or len(rules[0].left) != len(output):
        return None
    if len({head.bias is None for head in heads}) > 1:
        return None
    return _Stack(tape, output, layers, heads, True).stacked()


def last_features(tape: Tape, output: Tensor, known: Resamplings) -> HeadTerm | None:
    """The `unscaled` features of a tape's last linear layer, whatever other weights the tape has.

    A log-softmax after the layer is ignored, since it changes no difference between two logits.
    """
    backwards = reversed(list(enumerate(tape.ops)))
    last = next((at for at, op in backwards if _head_of(_own(op), len(output))), None)
    if last is None:
        return None
    ops = [_own(tape.ops[last])]
    reached, whole = set(ops[0].outputs), ops.copy()
    for op in tape.ops[last + 1 :]:
        if slots := [at for at, s in enumerate(op.inputs) if isinstance(s, int) and s in reached]:
            ops.append(op.keeping(slots))
            whole.append(op)
            reached.update(op.outputs)
    if at := _added_bias(whole):
        ops[at] = whole[at]
    end = tape.output
    if ops[-1].name == "LogSoftmax0" and isinstance(logits := ops[-1].inputs[0], int):
        ops, end = ops[:-1], logits
    return (
        as_features(replace(tape, ops=ops, output=end), output, known, True)
        if end in reached
        else None
    )


def _own(op: Op) -> Op:
    """A step with only its weights varying."""
    return op.keeping([at for at, source in enumerate(op.inputs) if isinstance(source, Weight)])


class _Reader:
    """Probes the steps of a `tape` that follow the `layers`, which have these `heads`."""

    def __init__(
        self, tape: Tape, output: Tensor, layers: list[Op], heads: list[Head], unscaled: bool
    ) -> None:
        self._unscaled = unscaled
        self._tape, self._output, self._layers, self._heads = tape, output, layers, heads
        others = tuple(weight for head in heads[1:] for weight in head.weights)
        self._head, self._examples = heads[0]._replace(others=others), len(output)

    def term(self, known: Resamplings) -> HeadTerm | None:
        head, output = self._head, self._output
        if output[0].numel() < _PICKED_FROM <= head.classes:
            if (picked := _picked(self._at_layers, _probes(output, self._tape.dtype)[:1])) is None:
                return None
            head = self._head = head._replace(picked=picked)
        outputs, odd = divmod(output[0].numel(), head.classes)
        positions = math.prod(self._layers[0].rule.shape) // self._examples // head.weight.shape[0]
        if odd:
            return None
        if outputs == 1 < positions:
            return self._pooled()
        if outputs == positions and (found := self._entrywise(self._at_layers)):
            rows, (slopes, order) = self._features(), found
            if slopes.shape[1] == 1 and not self._unscaled:  # as with a temperature
                return Features(head, rows.mul_(slopes), None, order)
            return Features(head, rows, slopes, order)
        return None if head.picked else self._resampled(known, positions, outputs)

    def _features(self, mixing: Tensor | None = None) -> Tensor:
        """The layers' inputs (N S, W); or with `mixing` (N, S, 1), their averages (N, W)."""
        inputs = [op.rule.inputs(_FIRST, self._examples).to(self._output) for op in self._layers]
        ones = inputs[0].new_ones(*inputs[0].shape[:2], 1)
        parts = [
            [x, ones][: len(head.weights)] for x, head in zip(inputs, self._heads, strict=True)
        ]
        ordered = [parts[0][0], *(part for later in parts[1:] for part in later), *parts[0][1:]]
        if mixing is not None:
            ordered = [torch.bmm(mixing.mT, part) for part in ordered]
        return torch.cat(ordered, 2).flatten(0, 1)

    def _pulled(self, cotangents: Tensor, ops: Sequence[Op]) -> Tensor | None:
        """The cotangents at the outputs of `ops`, if all have the same."""
        tape, found = self._tape, []
        assert tape.output is not None
        for step, (g, *_) in tape.pull({tape.output: lambda: cotangents}):
            if g is not None and any(step is op for op in ops):
                found.append(g)
            if len(found) == len(ops):
                return g if all(one is g or one.equal(found[-1]) for one in found) else None
        return None

    def _at_layers(self, cotangents: Tensor) -> Tensor | None:
        """At the layers' output, (W, N, S, K)."""
        if (g := self._pulled(cotangents, self._layers)) is None:
            return None
        g = self._layers[0].rule.by_position(g, _FIRST, self._examples)
        return g[..., self._head.at].to(self._output.dtype)

    def _probed(self, pull: Callable[[Tensor], Tensor | None]) -> tuple[Tensor, ...] | None:
        """What `pull` makes of ones, (N, S, K), and of the other probes; and those, (W, N, -1)."""
        probes = _probes(self._output, self._tape.dtype)
        each = list(map(pull, probes.split(1) if self._head.picked else [probes]))
        if each[0] is None:
            return None
        pulled = torch.cat([part for part in each if part is not None]) if each[1:] else each[0]
        return pulled[0], pulled[1:], probes[1:].reshape(len(probes) - 1, self._examples, -1)

    def _close(self, a: Tensor, b: Tensor) -> Tensor:
        return ((a - b).abs_() <= b.abs().mul_(8 * self._tape.eps)).all()

    def _pooled(self) -> Features | None:
        """The term, if each output is an average of one class over an example's positions."""
        if (found := self._probed(self._at_layers)) is None:
            return None
        slopes, scaled, scales = found
        pairs = (scaled, slopes * scales[:, :, None]), (slopes, slopes[..., :1])
        pools, shared = torch.stack([self._close(*pair) for pair in pairs]).tolist()  # one wait
        if not pools:
            return None
        if shared:
            if not self._unscaled:
                return Features(self._head, self._features(slopes[..., :1]), None, 1)
            totals = slopes[..., :1].sum(1, keepdim=True)
            totals.masked_fill_(totals == 0, 1)
            return Features(self._head, self._features(slopes[..., :1] / totals), totals[:, 0], 1)
        totals = slopes.sum(1, keepdim=True)  # an activation after the pooling
        mixing = slopes.abs().sum(2, keepdim=True)
        mixing /= mixing.sum(1, keepdim=True).clamp_min(torch.finfo(mixing.dtype).tiny)
        if not self._close(slopes, mixing * totals):
            return None
        return Features(self._head, self._features(mixing), totals[:, 0], 1)

    def _entrywise(self, pull: Callable[[Tensor], Tensor | None]) -> tuple[Tensor, int] | None:
        """The slopes (N S, K or 1) and the `positions` of a term, if `pull` scales each entry."""
        if (found := self._probed(pull)) is None:
            return None
        slopes, scaled, scales = found
        _, positions, classes = slopes.shape
        orders = {1: scales.view(scaled.shape), positions: scales.unflatten(2, (classes, -1)).mT}
        for order, by_position in orders.items():
            if self._close(scaled, slopes * by_position):
                slopes = slopes.flatten(0, 1)
                return slopes[:, :1] if (slopes == slopes[:, :1]).all() else slopes, order
        return None

    def _resampled(self, known: Resamplings, positions: int, outputs: int) -> HeadTerm | None:
        """The term, if a fixed map takes each class from its `positions` to its `outputs`."""
        tape, examples, classes = self._tape, self._examples, self._head.classes
        ends = [at for at, op in enumerate(tape.ops) if op not in self._layers and _resamples(op)]
        if not ends or tape.ops.index(self._layers[-1]) > ends[0]:
            return None
        if math.prod((last := tape.ops[ends[-1]]).rule.shape) != self._output.numel():
            return None
        if not (first := last.rule.shape[:2] == (examples, classes)):
            if last.rule.shape[-1] != classes:
                return None

        def by_position(t: Tensor) -> Tensor:
            """Values at the map's end, as (W, N, Q, K)."""
            t = t.to(self._output.dtype)
            shape = (classes, outputs) if first else (outputs, classes)
            return (t := t.reshape(len(t), examples, *shape)).mT if first else t

        def pull(cotangents: Tensor) -> Tensor | None:
            return None if (g := self._pulled(cotangents, [last])) is None else by_position(g)

        found: tuple[Tensor | None, int] | None = None, outputs if first else 1
        if not _only_reshapes(tape.ops[ends[-1] :]):
            found = self._entrywise(pull)
        if found is None:
            return None
        # An activation may come before the map too, if the classes share its slopes.
        ops, rule = tape.ops[: ends[-1] + 1], self._layers[0].rule
        start = [op for op in ops[: ends[0]] if op.rule.shape == rule.shape][-1]
        ones = self._output.new_ones(examples, positions, classes)
        if (before := self._pushed([(op, ones) for op in self._layers[:1]], start)) is None:
            return None
        before = rule.by_position(before, _FIRST, examples)[0, :, :, :1].to(ones)

        def push(*tangents: tuple[Op, Tensor]) -> Tensor:
            pushed = self._pushed(tangents, last)
            assert pushed is not None
            return by_position(pushed)[0]

        def holds(resampling: Resampling | None) -> bool:
            if resampling is None:
                return False
            trials = noise(ones, len(self._layers), *ones.shape)
            mapped = resampling.forward((before * trials.sum(0)).transpose(0, 1).flatten(1))
            expected = push(*zip(self._layers, trials, strict=True)).transpose(0, 1)
            return agrees(mapped.view(expected.shape), expected, tape.eps)

        key = positions, outputs, *(op.rule.shape[2:] for op in ops)
        if key not in known or (known[key] is not None and not holds(known[key])):
            if len(known) >= _KEPT_MAPS:
                del known[next(iter(known))]
            shapes = (op.rule.shape[2:] for op in ops if math.prod(op.rule.shape[2:]) == positions)
            grid = max(shapes, key=len, default=()) or (positions,)
            new = measured(lambda planes: push((start, planes)), ones, grid, tape.eps)
            known[key] = new if holds(new) else None
        if (resampling := known[key]) is None:
            return None
        term = Resampled(
            self._head, self._features().mul_(before.reshape(-1, 1)), *found, resampling
        )
        return term if outputs > positions else term.written()

    def _pushed(self, tangents: Sequence[tuple[Op, Tensor]], last: Op) -> Tensor | None:
        """The tangent of `last`, from those of some steps shaped as the layers, each (N, S, K)."""
        spread, dtype = self._layers[0].rule.from_positions, self._tape.dtype
        values: dict[object, Tensor | None] = {
            op.outputs.start: spread(t.to(dtype).flatten(0, 1)[None]) for op, t in tangents
        }
        for op in self._tape.ops:
            operands = [values.get(source) for source in op.inputs]
            if op.outputs.start not in values and any(t is not None for t in operands):
                values.update(zip(op.outputs, op.rule.push(operands), strict=True))
            if op is last:
                break
        return values.get(last.outputs.start)


class _Stack(_Reader):
    """Probes layers that have the same input, and that each give some of the output's columns."""

    def stacked(self) -> Features | None:
        ones = _probes(self._output, self._tape.dtype)[:1]
        places = torch.arange(1, ones.shape[-1] + 1).to(ones)
        if (pulled := self._at_each(torch.cat((ones, ones * places)))) is None:
            return None
        every = sum(head.classes for head in self._heads) == len(places)
        found = []
        for op, head, g in zip(self._layers, self._heads, pulled, strict=True):
            plain, numbered = g.abs().sum((1, 2))
            if not len(used := plain.nonzero()[:, 0]):
                return None
            columns, order = (numbered[used] / plain[used]).sort()
            # A class whose slopes are all zero in this batch does not show its column.
            whole = (every or len(used) == head.classes) and order.diff().gt(0).all()
            picked = None if whole else tuple(used[order].tolist())
            found.append((float(columns[0]), op, head._replace(picked=picked)))
        found.sort(key=lambda one: one[0])
        self._layers, self._heads = [one[1] for one in found], [one[2] for one in found]
        head = self._heads[0]._replace(below=tuple(self._heads[1:]))
        if head.classes != len(places) or not (entrywise := self._entrywise(self._in_turn)):
            return None
        inputs = self._layers[0].rule.inputs(_FIRST, self._examples)[:, 0]
        slopes = None if (entrywise[0] == 1).all() else entrywise[0]
        return Features(head, plain_features(head, inputs, self._output).features, slopes, 1)

    def _at_each(self, cotangents: Tensor) -> list[Tensor] | None:
        """At each layer's output, (W, N, 1, K)."""
        assert self._tape.output is not None
        found = {
            id(op): g for op, (g, *_) in self._tape.pull({self._tape.output: cotangents.clone})
        }
        each = [
            op.rule.by_position(g, _FIRST, self._examples).to(self._output.dtype)
            for op in self._layers
            if (g := found.get(id(op))) is not None
        ]
        return each if len(each) == len(self._layers) else None

    def _in_turn(self, cotangents: Tensor) -> Tensor | None:
        if (each := self._at_each(cotangents)) is None:
            return None
        return torch.cat([g[..., head.at] for g, head in zip(each, self._heads, strict=True)], -1)


def _resamples(op: Op) -> bool:
    """Whether a step may change the number of positions, or mix them."""
    sizes = {math.prod(shape) for shape in (op.rule.shape, *filter(None, op.rule.in_shapes))}
    return len(sizes) > 1 or _MIXES.search(op.name) is not None
