"""A last layer's posterior as buffers, and its moments at a traced forward pass."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import forward_ad

from .. import _kernels as kernels
from .._forms import Form
from .._jacobian.features import Head
from .._likelihood import OutputScales, fits
from .._model import Columns
from . import tables
from .head_trace import NOT_LAST_LAYER
from .tangents import Value, pushed

#: The most entries in a root over all of the chosen parameters, and in the tangents held at once.
_MOST_ROOT, _MOST_TANGENTS = 1 << 27, 1 << 25
#: A model that has several matrices, all chosen, is more than parallel heads past this size.
_MOST_BARE_HEADS = 1024


def _independent_head(form: Form) -> Head | None:
    return None if form.distribution.couples_classes else form.subspace.head


def obstacle_to(form: Form, columns: Columns, model: nn.Module) -> str | None:
    """Why this posterior cannot be a `Spread`, as far as that shows without a forward pass."""
    head, parameters = _independent_head(form), columns.parameters
    if any(p.is_complex() for p in parameters):
        return "the chosen parameters are complex"
    if head is not None:
        whole = all(math.prod(w.shape) == len(w.columns) for w in head.weights)
        if not form.distribution.shares_root and head.classes * head.width**2 > _MOST_ROOT:
            return f"a covariance for each of {head.classes:,} outputs takes too much memory"
        return None if whole else "the last layer uses only a part of its weight"
    matrices = [p for p in model.parameters() if p.ndim > 1]
    chosen = sum(p.ndim > 1 for p in parameters)
    if not chosen or (
        chosen > 1 and chosen == len(matrices) and columns.n_params > _MOST_BARE_HEADS
    ):
        return NOT_LAST_LAYER
    if form.exact and 2 * form.subspace.size * columns.n_params > _MOST_ROOT:
        return (
            f"the covariance of {columns.n_params:,} parameters is too large to write out, unless "
            "they are one last layer's whose classes all share it"
        )
    return None


def _is_constant(x: Tensor) -> bool:
    """Whether `x` is an ordinary tensor, which neither mode of autograd follows."""
    plain = type(x) is Tensor and x.layout == torch.strided and not x.requires_grad
    return plain and forward_ad.unpack_dual(x).tangent is None


class LinearTables(NamedTuple):
    """The weights and biases that give a linear layer's root, (Q, B), and its mean's shift."""

    root: Tensor
    root_bias: Tensor | None
    mean: Tensor | None
    mean_bias: Tensor | None

    def moments(
        self, x: Tensor, output: Tensor, eager: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the results of `Spread.moments`, given the layer's input `x` and `output`.

        An `eager` call is not being traced, so it may use whichever product is the faster.
        """
        if x.dtype != self.root.dtype or output.dtype != self.root.dtype:
            x, output = x.to(self.root.dtype), output.to(self.root.dtype)
        if eager and x.numel() > self.root.numel() and _is_constant(x):  # a large product
            spread = kernels.matmul(x, self.root.T, self.root_bias)
        else:
            spread = F.linear(x, self.root, self.root_bias)
        variance = spread.square_().sum(-1, True)
        if output.shape[-1] > 1:
            variance = variance.expand(output.shape).contiguous()
        if self.mean is None:
            return output, output, variance
        return output, output + F.linear(x, self.mean, self.mean_bias), variance


class Spread(nn.Module):
    """The mean and a root of the covariance of each chosen parameter, and the outputs' scales.

    Where the classes share one root, its axis of classes has length one.
    """

    def __init__(self, form: Form, scales: OutputScales, columns: Columns, like: Tensor) -> None:
        """`like` has the form's dtype and device."""
        super().__init__()
        head = _independent_head(form)
        self._shared, self._scale = head is not None, 1.0
        #: Outputs of one example, past which `predict` takes some variances from samples.
        self._most_exact = form.most_projected
        self._mean_gain, self._noise_std = scales.mean_gain, form.scales.noise_std
        self._noise_given = scales.given

        def parts(rows: Tensor) -> list[Tensor | None]:
            pieces = rows.tensor_split(columns.starts[1:], 1)
            return [p.reshape(-1, *shape) for p, shape in zip(pieces, columns.shapes, strict=True)]

        held: dict[str, Tensor | None] = {"up": None, "gain": scales.gain, "noise": scales.noise}
        held["noise_variance"] = like.new_tensor(self._noise_std**2)  # quicker to add than a float
        if head is None:
            roots = parts(tables.root(form, like))
        elif form.distribution.shares_root:
            down, held["up"], self._scale = tables.shared_root(form, like)
            roots = _by_parameter(down[:, None], head, columns)
        else:
            roots = _by_parameter(tables.class_roots(form, like), head, columns)
        #: Whether one root serves the classes of one layer.
        self._alike = head is not None and form.distribution.shares_root and not head.others
        means = [] if (mean := form.mean()) is None else parts(mean[None] * scales.shift)
        #: The names of each parameter's buffers. There are no means if the mean does not move.
        self._roots = [f"root{at}" for at in range(len(roots))]
        self._means = [f"mean{at}" for at in range(len(means))]
        held |= dict(zip(self._roots + self._means, roots + means, strict=True))
        for name, tensor in held.items():
            if tensor is not None:
                tensor = tensor.to(like).clone(memory_format=torch.contiguous_format)
            self.register_buffer(name, tensor)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Sixteen bits would round a small variance away, so the buffers keep at least 32."""

        def kept_wide(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype.itemsize >= 4 else tensor.to(moved.device, torch.float32)

        return super()._apply(kept_wide, recurse)

    def obstacle(self, value: Value) -> str | None:
        """Why `moments` would not be right for this output."""
        if self._most_exact is not None and math.prod(value.tensor.shape[1:]) > self._most_exact:
            return "this sketch takes some of these outputs' variances from its samples"
        if not self._shared:
            return None
        return value.mixes or self._strays(value)

    def _strays(self, value: Value) -> str | None:
        """Why a value is not a function of the one layer whose classes share a root, if so."""
        if value.parameter is not None and self._buffers[self._roots[value.parameter]] is None:
            return "these inputs go through another layer than the fit's did"
        if value.inputs is not None and self._buffers["up"] is not None and value.class_axis != -1:
            return "the convolution has too many features to write out"
        for operand in value.operands:
            if reason := self._strays(operand):
                return reason
        return None

    def moments(self, value: Value) -> tuple[Tensor, Tensor, Tensor]:
        """The output, its mean and its variance before the `gain`, if there is no `obstacle`."""
        held, output = self._buffers, value.tensor
        if self.is_plain_linear(value):
            assert value.inputs is not None
            return self.linear_tables(value).moments(value.inputs, output)
        roots = [held[name] for name in self._roots]
        dtype = next(root for root in roots if root is not None).dtype
        variance = self._variance(value, roots).to(dtype).expand(output.shape).contiguous()
        mean = output = output.to(dtype)
        if self._means:
            mean = (output + pushed(value, [held[name] for name in self._means])[0]).to(dtype)
        return output, mean, variance

    def is_plain_linear(self, value: Value) -> bool:
        """Whether `value` is a linear layer's own output, whose moments take the fewest calls."""
        return self._alike and value.is_plain_linear and self._buffers["up"] is None

    def linear_tables(self, value: Value) -> LinearTables:
        """Build the tables for a `value` that `is_plain_linear`."""
        held: Any = self._buffers
        places = [one.parameter or 0 for one in value.operands]
        roots = [held[self._roots[at]].squeeze(1) for at in places] + [None]
        means = [held[self._means[at]].squeeze(0) for at in places if self._means] + [None, None]
        return LinearTables(roots[0], roots[1], means[0], means[1])

    def _at_layer(self, layer: Value, tangent: Tensor) -> Tensor:
        """Adds the prior's part of a root that is held as a correction to it."""
        if (up := self._buffers["up"]) is None:
            return tangent
        assert layer.inputs is not None
        x = layer.inputs.to(up.dtype)
        x = F.pad(x, (0, up.shape[0] - x.shape[-1]), value=float(len(layer.operands) - 1))
        whole = x * self._scale + F.linear(tangent.squeeze(-1).movedim(0, -1), up)
        return whole.movedim(-1, 0).unsqueeze(-1)

    def _deviation_at_layer(self, layer: Value, tangent: Tensor) -> Tensor:
        norm: Tensor = torch.linalg.vector_norm(self._at_layer(layer, tangent), dim=0, keepdim=True)
        return norm

    def _variance(self, value: Value, roots: list[Tensor | None]) -> Tensor:
        if self._shared and not value.pools:  # each output comes of one entry of the layer's
            return pushed(value, roots, self._deviation_at_layer)[0].square()
        if self._buffers["up"] is not None or torch.compiler.is_compiling():
            return pushed(value, roots, self._at_layer).square().sum(0)
        step = max(1, _MOST_TANGENTS // max(1, _largest(value)))
        count = next(len(root) for root in roots if root is not None)
        pieces = (
            [root if root is None else root[at : at + step] for root in roots]
            for at in range(0, count, step)
        )
        squares = (pushed(value, some).square().sum(0) for some in pieces)
        return sum(squares, next(squares))

    def with_noise(self, variance: Tensor, head: Tensor | None) -> tuple[Tensor, Tensor]:
        """A regression's variance with its gain; and with the noise, which a `head` may give."""
        gain: Any = self._buffers["gain"]
        if gain is None and head is None and self._buffers["noise"] is None:
            return variance, variance + self._buffers["noise_variance"]  # type: ignore[operator]
        scales = OutputScales(self._buffers["noise"], given=self._noise_given)
        factor = scales.noise_at(variance, head)
        noise = self._noise_std if factor is None else self._noise_std * factor
        if gain is None:
            return variance, variance + noise * noise
        gain = gain * gain if fits(gain, variance.shape) else self._mean_gain**2
        return variance * gain, (variance + noise * noise) * gain


def _largest(value: Value) -> int:
    """The most entries in a tensor on the way from the parameters to `value`."""
    return max([value.tensor.numel() * value.has_layer, *map(_largest, value.operands)])


def _by_parameter(root: Tensor, head: Head, columns: Columns) -> list[Tensor | None]:
    """A root (Q, K or 1, W), as the tangents of the head's parameters. Others have none."""
    found: list[Tensor | None] = [None] * len(columns.names)
    for weight, part in zip(head.weights, root.split(head.widths, 2), strict=True):
        shape = columns.shapes[at := columns.starts.index(weight.columns.start)]
        by_columns = len(shape) == 2 and (shape[0] != weight.shape[0] or weight.stride[-1] > 1)
        found[at] = part.mT if by_columns else part.reshape(*part.shape[:2], *shape[1:])
    return found
