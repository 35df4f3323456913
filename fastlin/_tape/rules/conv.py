"""Convolutions in one to three dimensions.

Tangents of the input join the batch axis and tangents of the weight join the output channels, so
each product is one large convolution.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _kernels as kernels
from ..layout import Layout
from ..weight import Weight
from .base import Call, NoRule, Rule, Shape, Tensors, channels_last, reduce, rule, size
from .windows import Windows, taps

#: oneDNN's vectors run along the channels, and are part empty with fewer than this.
_NARROW = 16
#: The most entries in an image and its result, for a vector of images to stay in cache.
_NARROW_ENTRIES = 1 << 14
#: The largest table of taps that is made. The latest few dozen are kept.
_MOST_TAPS = 1 << 18
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _packed(t: Tensor) -> Tensor:
    """Channels last, which both oneDNN and cuDNN convolve without reordering."""
    layout = _CHANNELS_LAST.get(t.ndim, torch.contiguous_format)
    if t.is_cpu and not t.is_contiguous(memory_format=layout) and t.ndim in _CHANNELS_LAST:
        t = channels_last(t)
    t = t.contiguous(memory_format=layout)
    # Any stride passes for one image's, but torch's grouped backward misreads a short one.
    return t if len(t) > 1 else t.as_strided(t.shape, (t.numel(), *t.stride()[1:]))


def _stand_in(like: Tensor, shape: Sequence[int]) -> Tensor:
    """An operand of which the backward of a convolution reads only the shape and the strides."""
    layout = _CHANNELS_LAST.get(len(shape), torch.contiguous_format)
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)


@rule("Convolution0")
class Convolution(Rule):
    in_place = (1,)

    def read(self, call: Call) -> None:
        if call.saved("transposed"):
            raise NoRule
        self.x, self.weight = call.saved("input"), call.saved("weight")
        self.groups, self.axes = call.saved("groups"), self.x.ndim - 2
        self.stride, self.padding, self.dilation = (
            list(value) * (self.axes // len(value))
            for value in map(call.saved, ("stride", "padding", "dilation"))
        )
        self.geometry = (
            self.stride,
            self.padding,
            self.dilation,
            False,
            [0] * self.axes,
            self.groups,
        )
        self.windows = Windows(
            *map(tuple, (self.x.shape[2:], self.weight.shape[2:], *self.geometry[:3]))
        )
        self.tapped = (
            call.device.type == "cpu"
            and self.dtype != torch.bfloat16
            and size(self.shape[2:]) * size(self.windows.size) <= _MOST_TAPS
            and kernels.is_compiled("convolve_taps", call.device, self.dtype)
        )
        self.work = size(self.shape) * size(self.weight.shape[1:])
        self.scratch = self.x.numel() + 2 * self.weight.numel()
        # Where weights outnumber patches, reordering T weights for a convolution costs more than
        # writing the patches out and multiplying by the weights where they lie.
        positions = size(self.shape) // self.shape[1]
        self.by_patches = self.groups == 1 and positions <= 2 * self.shape[1]
        # Winograd's transforms pay once there are enough channels, and positions to share filters.
        channels = self.weight.shape[:2]
        self.by_winograd = (
            (call.device.type, self.dtype, self.groups) == ("cpu", torch.float32, 1)
            and self.weight.shape[2:] == (3, 3)
            and {*self.stride, *self.padding, *self.dilation} == {1}
            and all(count % 16 == 0 and count >= 32 for count in channels)
            and min(self.shape[2:]) >= 4
        )
        self._winograd_from = max(channels) / 2 / positions if self.by_winograd else math.inf
        self.folded_from = 3 if self.by_winograd else Rule.folded_from

    def _is_narrow(self, t: Tensor) -> bool:
        """Whether to convolve these tangents or cotangents with vectors across the images."""
        few = min(self.weight.shape[:2]) < _NARROW or self.dtype == torch.float64
        small = size(self.x.shape[1:]) + size(self.shape[1:]) <= _NARROW_ENTRIES
        small &= size(self.x.shape[2:]) * size(self.windows.size) <= _MOST_TAPS
        return self.tapped and self.groups == 1 and few and small and size(t.shape[:2]) >= 8

    def _by_taps(self, t: Tensor, transposed: bool) -> Tensor:
        def filters() -> Tensor:
            order = (2, 0, 1) if transposed else (2, 1, 0)
            laid_out: Tensor = self.weight.flatten(2).permute(order).contiguous()
            return laid_out

        out = kernels.convolve_taps(
            t.flatten(3).flatten(0, 1),
            taps(self.windows, transposed),
            self.derived(f"taps {transposed}", filters),
        )
        return out.reshape(len(t), *(self.x.shape if transposed else self.shape))

    def _winograd(self, t: Tensor, transposed: bool) -> Tensor:
        """Tangents through the filters, or cotangents back through them."""
        if transposed:
            filters = self.derived("flipped", lambda: self.weight.flip(2, 3).contiguous())
        else:
            filters = self.derived("dense", self.weight.contiguous).transpose(0, 1)
        images = t.flatten(0, 1).movedim(1, 3)
        out = t.new_empty(*images.shape[:3], filters.shape[1])
        kernels.convolve_3x3(out, images, filters.permute(2, 3, 0, 1), False)
        return out.movedim(3, 1).unflatten(0, (len(t), -1))

    def _add_winograd(self, out: Tensor | None, dw: Tensor) -> Tensor:
        """The input through each tangent of the filters, added to any `out`."""
        x, add = self.packed_input().movedim(1, 3), out is not None
        out = self.from_positions(dw.new_empty(len(dw), size(self.shape))) if out is None else out
        for total, filters in zip(out, dw, strict=True):
            kernels.convolve_3x3(total.movedim(1, 3), x, filters.permute(2, 3, 1, 0), add)
        return out

    def _convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        return torch.convolution(_packed(x), _packed(weight), None, *self.geometry)

    def packed_input(self) -> Tensor:
        return self.derived("input", lambda: _packed(self.x))

    def _filters(self) -> Tensor:
        return self.derived("filters", lambda: _packed(self.weight))

    def _transposed(
        self, g: Tensor, x: Tensor, weight: Tensor, slot: int, groups: int | None = None
    ) -> Tensor:
        mask = [slot == 0, slot == 1, False]
        geometry = (*self.geometry[:-1], groups or self.groups)
        if slot == 1 and size(weight.shape[2:]) == 1 and max(self.stride) > 1:
            # With few channels last, oneDNN's strided 1 x 1 weight gradient corrupts the heap.
            x = F.pad(x, [p for p in reversed(self.padding) for _ in range(2)])
            x = _packed(x[tuple(slice(None, None, step) for step in (1, 1, *self.stride))])
            geometry = ([1] * self.axes, [0] * self.axes, *geometry[2:])
        shares = torch.ops.aten.convolution_backward(_packed(g), x, weight, None, *geometry, mask)
        share: Tensor = shares[slot]
        return share

    def _patches(self) -> Tensor:
        """(batch x positions, channels x window), in the order of the weight's entries."""
        x: Tensor = self.x.to(self.dtype)
        if self.tapped:
            # With channels last it gathers whole vectors, which repays moving them if taps overlap.
            overlap = size(self.shape[2:]) * size(self.windows.size) > size(x.shape[2:])
            x = channels_last(x) if overlap and x.shape[1] >= _NARROW else x
            x = kernels.gather_taps(x.flatten(2), taps(self.windows, False))
            return x.flatten(2).flatten(0, 1)
        x = self.windows.unfolded(x)
        return x.movedim(1, 1 + self.axes).flatten(1 + self.axes).flatten(0, -2)

    def _by_weight(self, dw: Tensor) -> Tensor:
        width = len(dw)
        if self.by_patches:
            patches, filters = self.derived("patches", self._patches), dw.flatten(2).mT
            return self.from_positions(kernels.shared_right(patches, filters.to(self.dtype)))
        filters = dw.unflatten(1, (self.groups, -1)).transpose(0, 1).flatten(0, 2)
        out = self._convolve(self.packed_input(), filters.to(self.dtype)).unflatten(
            1, (self.groups, width, -1)
        )
        return out.movedim(2, 0).flatten(2, 3)

    def jvp(self, tangents: Tensors) -> Tensor:
        dx, dw, db = tangents
        out = None
        if dx is not None and len(dx) >= self._winograd_from:
            out = self._winograd(dx, False)
        elif dx is not None and self._is_narrow(dx):
            out = self._by_taps(dx, False)
        elif dx is not None:
            out = self._convolve(dx.flatten(0, 1), self._filters()).unflatten(0, (len(dx), -1))
        if dw is not None and self.by_winograd and not self.by_patches:
            out = self._add_winograd(out, dw)
        elif dw is not None:
            out = self._by_weight(dw) if out is None else out.add_(self._by_weight(dw))
        if db is not None:
            db = db.reshape(len(db), 1, -1, *[1] * self.axes).expand(len(db), *self.shape)
            out = db if out is None else out.add_(db)
        assert out is not None
        return out

    def _to_weight(self, g: Tensor) -> Tensor:
        width = len(g)
        folded = g.movedim(2, -1).unflatten(-1, (self.groups, -1)).movedim(0, -2).flatten(-3)
        filters = _stand_in(g, (width * len(self.weight), *self.weight.shape[1:]))
        dw = self._transposed(folded.movedim(-1, 1), self.packed_input(), filters, 1)
        return dw.unflatten(0, (self.groups, width, -1)).transpose(0, 1).flatten(1, 2)

    def vjp(self, g: Tensor, wanted: Sequence[bool]) -> Tensors:
        dx = db = None
        if wanted[0] and len(g) >= self._winograd_from:
            dx = self._winograd(g, True)
        elif wanted[0] and self._is_narrow(g):
            dx = self._by_taps(g, True)
        elif wanted[0]:
            x = _stand_in(g, (len(g) * len(self.x), *self.x.shape[1:]))
            dx = self._transposed(g.flatten(0, 1), x, self._filters(), 0)
            dx = dx.unflatten(0, (len(g), -1))
        if wanted[2]:
            db = reduce(g, (self.shape[1], *[1] * self.axes)).flatten(1)
        return dx, self._to_weight(g) if wanted[1] else None, db

    def add_vjp(self, slot: int, g: Tensor, total: Tensor) -> None:
        if self.by_patches and total[0].is_contiguous():
            positions = g.movedim(2, -1).flatten(1, -2)
            kernels.add_products(
                total.flatten(2), positions, self.derived("patches", self._patches)
            )
        else:
            total += self._to_weight(g)

    def spread(self, slot: int) -> Shape | None:
        return (1, self.shape[1], *[1] * self.axes) if slot == 2 else None

    def matrix(self, slot: int, weight: Weight, layout: Layout) -> Weight | None:
        return weight.as_matrix() if slot == 1 and self.groups == 1 and layout.axis == 0 else None

    def inputs(self, layout: Layout, examples: int) -> Tensor:
        patches = layout.split(self._patches().unflatten(0, (1, len(self.x), -1)), examples)
        return patches.reshape(examples, -1, math.prod(self.weight.shape[1:]))

    def by_position(self, g: Tensor, layout: Layout, examples: int) -> Tensor:
        return layout.split(g, examples).movedim(3, -1).flatten(2, -2)

    def from_positions(self, t: Tensor) -> Tensor:
        return t.view(len(t), self.shape[0], *self.shape[2:], self.shape[1]).movedim(-1, 2)

    def by_example(self, slot: int, g: Tensor, layout: Layout, examples: int) -> Tensor | None:
        """Return each example's gradient of grouped filters, treating examples as more groups."""
        if slot != 1 or layout.axis != 0 or examples != len(self.x):
            return None
        x = _packed(self.x.to(self.dtype).flatten(0, 1)[None])
        filters = _stand_in(g, (examples * len(self.weight), *self.weight.shape[1:]))
        groups = examples * self.groups
        shares = [self._transposed(one.flatten(0, 1)[None], x, filters, 1, groups) for one in g]
        return torch.stack([one.unflatten(0, (examples, -1)) for one in shares], 1).flatten(0, 1)
