"""Finding out, by experiment, where a pass keeps its examples apart.

Two cotangents are pulled back, the second being the first with each example scaled by its own power
of two, which is exact. Where examples are apart, the second is still the first, scaled example by
example along some layout. Nothing is assumed of the model's structure.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._kernels import state_dtype
from .folding import with_folded_products
from .layout import Layout
from .rules.matmul import Matmul
from .tape import Op, Tape
from .weight import Weight

#: The operands of a product that have an axis summed over, and that axis.
_CONTRACTED = {
    **dict.fromkeys(("Mm0", "Bmm0", "Mv0"), ((0, -1), (1, -2))),
    **dict.fromkeys(("Addmm0", "Baddbmm0", "Addmv0", "SparseAddmm0"), ((1, -1), (2, -2))),
}
_BROADCASTING = ("Mul0", "Div0", "Where0", "Add0", "Sub0")
#: For outputs of up to this many entries, probes stay on the device, where a graph can use them.
_MOST_KEPT = 1 << 18


class Site(NamedTuple):
    """A step at which weights, or values that all examples share, enter the examples' own paths."""

    op: Op
    slots: tuple[int, ...]
    layouts: Mapping[int, Layout]


@dataclass(frozen=True)
class Separation:
    """What a survey found. It holds for later tapes with the same signature, as far as they agree.

    `shared` are the positions of the steps that work on weights alone, or that mix examples.
    `layouts` has the layouts that passed, for each output of a site. `watched` are those outputs
    whose layout may depend on the data, and so must be confirmed for every batch. Nothing was
    learnt of the values in `cut_off`, so it holds only while zeros keep them from the output.
    """

    shared: frozenset[int]
    slots: Mapping[int, tuple[int, ...]]
    layouts: Mapping[int, tuple[Layout, ...]]
    watched: frozenset[int]
    cut_off: frozenset[int]
    #: The sizes of the latest tape, and its sites' layouts.
    _latest: list[Any] = field(default_factory=list, compare=False, repr=False)

    def sites(self, tape: Tape, examples: int, *, fresh: bool = False) -> list[Site] | None:
        """The sites of `tape`, or None if its sizes leave a layout in doubt.

        If the survey is `fresh`, made on this very tape, any layout that passed will do.
        """
        if self.cut_off and not self.cut_off <= _cut_off(tape):
            return None
        if self._latest and self._latest[0] == (examples, tape.shapes) and not fresh:
            pairs = zip(self.slots.items(), self._latest[1], strict=True)
            return [Site(tape.ops[at], slots, chosen) for (at, slots), chosen in pairs]
        found = []
        for at, slots in self.slots.items():
            op, chosen = tape.ops[at], {}
            for value, shape in zip(op.outputs, op.rule.out_shapes, strict=True):
                if value in self.layouts:
                    fitting = [one for one in self.layouts[value] if one.fits(shape, examples)]
                    if len({one.period(shape, examples) for one in fitting}) != 1 and not fresh:
                        return None
                    chosen[value] = fitting[0]
            found.append(Site(op, slots, chosen))
        if not fresh:
            self._latest[:] = (examples, tape.shapes), [site.layouts for site in found]
        return found

    def confirm(self, tape: Tape, sites: list[Site], output: Tensor, *, every: bool) -> Tensor:
        """Whether the watched layouts, or `every` one, hold here: a tensor on the device."""
        layouts = {
            value: layout
            for site in sites
            for value, layout in site.layouts.items()
            if every or value in self.watched
        }
        verdicts = [
            holds(layouts[value])
            for value, _, holds in _probe(tape, output, _following(tape, layouts))
            if value in layouts
        ]
        return torch.stack(verdicts).all()


def _drawn(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """A cotangent followed by its scaled copies, and each example's scale in each copy."""
    examples = shape[0]
    generator = torch.Generator().manual_seed(examples)
    # Seventeen scales stay well within range, so a larger batch takes a cotangent for each digit.
    places = 17 ** torch.arange(max(1, math.ceil(math.log(examples, 17))), device="cpu")[:, None]
    powers = torch.randperm(examples, generator=generator, device="cpu") // places % 17 - 8
    scales = (2.0**powers).to(device, state_dtype(dtype), non_blocking=True)
    first = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    first = first.to(device, dtype, non_blocking=True)
    scaled = (first * scales.view(*scales.shape, *[1] * (first.ndim - 1))).to(dtype)
    return torch.cat((first[None], scaled)), scales


_kept = functools.lru_cache(8)(_drawn)


def _probe(
    tape: Tape, output: Tensor, within: Container[int] | None = None, owners: Tensor | None = None
) -> Iterator[tuple[int, Tensor, Callable[..., Tensor]]]:
    """Each value, with its cotangents and a test of a layout on them.

    With `owners`, which give each example's group, the test is of the groups, or of `some`.
    """
    assert tape.output is not None
    wide = state_dtype(tape.dtype)
    draw = _kept if output.numel() <= _MOST_KEPT else _drawn
    seeds, scales = draw(output.shape, tape.dtype, output.device)
    if owners is not None:
        scales = _kept(torch.Size([int(owners.max()) + 1]), tape.dtype, output.device)[1]
        scaled = seeds[0] * scales[:, owners].view(len(scales), -1, *[1] * (output.ndim - 1))
        seeds = torch.cat((seeds[:1], scaled.to(seeds.dtype)))
    tolerance, floor = min(8 * tape.eps**0.75, 0.02), torch.finfo(wide).tiny ** 0.5

    cheaper = with_folded_products(tape) if output.is_cpu else tape
    for op, cotangents in cheaper.pull({tape.output: lambda: seeds}, None, within):
        for value, g in zip(op.outputs, cotangents, strict=True):
            if g is None:
                continue
            squares = functools.cache(g.to(wide).square)

            def holds(
                layout: Layout, some: range | None = None, squares: Callable[[], Tensor] = squares
            ) -> Tensor:
                split, own = (
                    squares(),
                    scales if some is None else scales[:, some.start : some.stop],
                )
                # Torch may sum a split axis forty times slower, and splitting into groups copies.
                if (layout.axis and split.is_cpu) or some is not None:
                    kept = [
                        n if at in (0, 1 + layout.axis) else 1 for at, n in enumerate(split.shape)
                    ]
                    split = split.sum_to_size(kept)
                split = layout.split(split, own.shape[1])
                sizes = split.sum(tuple(range(2, split.ndim))).sqrt()
                return ((sizes[1:] / own - sizes[0]).abs() <= tolerance * sizes[0] + floor).all()

            yield value, g, holds


def keep_apart(
    tape: Tape, output: Tensor, owners: Tensor, parts: Iterable[tuple[range, list[Site]]]
) -> Tensor:
    """Whether the examples' `owners` are apart at the sites, which are given for runs of them."""
    layouts = defaultdict(list)
    for some, sites in parts:
        for value, layout in chain.from_iterable(site.layouts.items() for site in sites):
            layouts[value].append((layout, some))
    probed = _probe(tape, output, _following(tape, layouts), owners)
    return torch.stack([holds(*one) for value, _, holds in probed for one in layouts[value]]).all()


def _following(tape: Tape, values: Iterable[int]) -> set[int]:
    """`values`, and those that depend on them."""
    first = min(found := set(values), default=0)
    for op in tape.ops:
        if op.outputs.start > first and not found.isdisjoint(op.inputs):
            found.update(op.outputs)
    return found


def _cut_off(tape: Tape) -> frozenset[int]:
    """The values that reach the output only through zero matrices, as a new LoRA adapter's do."""
    reaching = {tape.output}
    for op in reversed(tape.ops):
        if reaching.intersection(op.outputs):
            sources = list(op.inputs)
            if isinstance(op.rule, Matmul) and isinstance(sources[-1], Weight):
                if sources[-2] is not None and not op.rule.right.any():
                    del sources[-2]
            reaching.update(source for source in sources if isinstance(source, int))
    return frozenset(value for op in tape.ops for value in op.outputs) - reaching


def _may_mix(op: Op, layouts: Mapping[int, tuple[Layout, ...]]) -> bool:
    """Whether only this batch's values, such as a diagonal mask, keep the step's examples apart."""
    shapes, results = op.rule.in_shapes, layouts.get(op.outputs.start, ())
    axes = {
        slot: {layout.axis - len(shape) for layout in layouts.get(source, ())}
        for slot, (source, shape) in enumerate(zip(op.inputs, shapes, strict=True))
        if isinstance(source, int) and shape
    }
    if (cut := op.rule.cuts) is not None and axes:
        along = {axis + len(op.rule.in_shape()) for axis in axes[0]}
        padded = op.name.startswith("ConstantPad") and any(axis > cut for axis in along)
        return not along or cut in along or padded
    if op.name in _CONTRACTED:
        return any(axis in axes.get(slot, ()) for slot, axis in _CONTRACTED[op.name])
    if op.name.startswith("ScaledDotProduct"):
        return any(-2 in found for found in axes.values())
    if op.name in _BROADCASTING and results:
        kept = {layout.axis - len(op.rule.shape) for layout in results}
        return any(found and found != kept for found in axes.values())
    return False


def _same_entries(a: Tensor, b: Tensor) -> bool:
    """Whether one cotangent is the other reshaped, so that layouts of one period fare alike."""
    return (
        a.untyped_storage() is b.untyped_storage()
        and (a.storage_offset(), a.numel()) == (b.storage_offset(), b.numel())
        and a.is_contiguous()
        and b.is_contiguous()
    )


def _is_zero(g: Tensor) -> bool:
    """Torch finds the extremes many times as fast as it counts the entries that are not zero."""
    return not (g.numel() and g.amax().maximum(-g.amin()))


def survey(tape: Tape, output: Tensor) -> Separation | str:
    """How the examples on the first axis of `output` separate, or the step at which they do not."""
    examples = len(output)
    layouts: dict[int, tuple[Layout, ...]] = {}
    silent = set()
    before: Tensor | None = None
    verdicts: dict[int, bool] = {}
    for value, g, holds in _probe(tape, output):
        candidates = Layout.candidates(g.shape[1:], examples)
        periods = [one.period(g.shape[1:], examples) for one in candidates]
        if before is None or not _same_entries(g, before):
            verdicts = {}
        before = g
        for period, one in zip(periods, candidates, strict=True):
            if period not in verdicts:
                verdicts[period] = examples == 1 or bool(holds(one))
        passed = [one for one, period in zip(candidates, periods, strict=True) if verdicts[period]]
        layouts[value] = tuple(passed)
        zero = examples > 1 and passed == candidates and _is_zero(g)
        if examples == 1 or zero:  # any layout serves, so nothing is learnt
            layouts[value] = tuple(passed[:1])
            silent.add(value)
    cut_off = _cut_off(tape) & silent if silent and examples > 1 else frozenset()
    silent -= cut_off

    shared: set[int] = set()
    shared_values: set[int] = set()
    slots: dict[int, tuple[int, ...]] = {}
    watched: set[int] = set()
    nearest: dict[int, frozenset[int]] = {}  # the site outputs that a value most directly follows
    for at, op in enumerate(tape.ops):
        reached = [value for value in op.outputs if value in layouts]
        entering = tuple(
            slot
            for slot, source in enumerate(op.inputs)
            if isinstance(source, Weight) or source in shared_values
        )
        behind = frozenset().union(*[nearest[s] for s in op.inputs if s in nearest])
        apart = all(layouts[value] for value in reached)
        if entering and not apart:
            if len(entering) + op.inputs.count(None) < len(op.inputs):
                return op.name
            shared.add(at)
            shared_values.update(op.outputs)
            continue
        if op.rule.routes or silent.intersection(reached) or _may_mix(op, layouts):
            watched |= behind
        if entering and reached:
            slots[at], behind = entering, frozenset(reached)
            watched |= behind & silent
        nearest.update(dict.fromkeys(op.outputs, behind))
    kept = {v: layouts[v] for at in slots for v in tape.ops[at].outputs if v in layouts}
    watched = watched - cut_off if examples > 1 else set()
    return Separation(frozenset(shared), slots, kept, frozenset(watched), cut_off)
