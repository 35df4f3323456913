"""Letting autograd follow a prediction back to its inputs."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import fields
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._data import Batches
from .._forms import Factor, Form
from .._model import locked, twice_differentiable
from .._runtime.backward import pulled_back
from .._runtime.errors import FastlinError
from . import estimates, logits
from .bound import BoundModel
from .followed_rows import FollowedRows
from .moments import Moments

_FOLLOWED = ("output", "deviations", "shift", "variance", "blocks", "noise")
#: The fields that are dear, and so are computed only if they are read.
_LAZY = "deviations", "variance"


@contextmanager
def _following() -> Iterator[None]:
    """Build a graph whatever modes the reader has set, since the result is kept for others."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


class FollowedMoments(Moments):
    """Moments that autograd follows, except for `factor`. It can `follow` what that gives."""

    def __init__(
        self,
        plain: Moments,
        values: dict[str, Any],
        zeros: dict[str, Tensor],
        follow: Callable[[Tensor], Tensor],
    ) -> None:
        """Each of `zeros` is added to the `plain` field of its name, and takes its cotangent.

        `follow` takes the covariances (B, n, n) of consecutive outputs.
        """
        vars(self).update(values)
        self._plain, self._zeros, self.follow = plain, zeros, follow

    def _joined(self, name: str) -> Tensor:
        values: Tensor = getattr(self._plain, name)
        with _following():
            return self._zeros[name] + values

    @cached_property
    def drawn(self) -> Tensor:
        """The deviations of all the draws."""
        return self._joined("deviations")

    @cached_property
    def deviations(self) -> Tensor:  # type: ignore[override]
        with _following():
            return self.drawn[: self.samples]

    @cached_property
    def variance(self) -> Tensor | None:  # type: ignore[override]
        if "variance" not in self._zeros:
            return None
        with _following():
            variance = self._joined("variance")
            if self.sampled is None:
                return variance
            drawn = self.drawn
            spread = estimates.pooled(drawn.square().mean(0), len(drawn), self.class_axis)
            return spread.where(self.sampled, variance)

    @property
    def factor(self) -> Factor | None:  # type: ignore[override]
        return self._plain.factor

    def covariances(self, size: int) -> Tensor | None:
        return self._plain.covariances(size)


def attach(plain: Moments, batches: Batches, bound: BoundModel, form: Form, count: int) -> Moments:
    """Return the same values, as functions of the inputs that require grad.

    `batches` came whole. No graph is kept. A backward pass runs the model again, batch by batch,
    provided that its weights are still the same, and leaves the model's own gradients alone.
    The `form`'s samples are all the draws behind any estimates, and the first `count` are kept.
    """
    eager = (field.name for field in fields(Moments) if field.name not in ("factor", *_LAZY))
    moments = Moments(**{name: getattr(plain, name) for name in eager})
    assert batches.whole is not None
    inputs, size, output = batches.whole.inputs, batches.size, moments.output
    zero = output.new_zeros(())
    moments.deviations = zero.expand(moments.samples, *output.shape)
    moments.variance = zero.expand_as(output) if form.exact else None
    names = [name for name in _FOLLOWED if getattr(moments, name) is not None]
    independent = moments.independent
    watched = [tensor for tensor in inputs.tensors() if not tensor.is_inference()]
    versions = [tensor._version for tensor in watched]

    def followed(values: list[Tensor], add: Callable[..., None]) -> Any:
        """`values`, whose cotangents `add` takes after a `_Gradients`."""

        def backward(*cotangents: Tensor) -> tuple[Tensor | None, ...]:
            if versions != [tensor._version for tensor in watched]:
                raise FastlinError("The inputs were changed in place after the prediction.")
            leaves = inputs.map(lambda t: t.detach().requires_grad_() if t.requires_grad else t)
            with locked(bound.model):
                device = (linearizer := bound.checked()).adapter.device
                with linearizer.session(), torch.enable_grad(), twice_differentiable():
                    rows = FollowedRows(linearizer, leaves, size, output.to(device))
                    wanted = [leaf for leaf in leaves.tensors() if leaf.requires_grad]
                    gradients = _Gradients(rows, form.to(device), wanted)
                    with closing(rows):
                        add(gradients, *(cotangent.to(device) for cotangent in cotangents))
            return tuple(gradients.totals.get(id(leaf)) for leaf in leaves.tensors())

        return _Followed.apply(values, backward, *inputs.tensors())

    def add_moments(gradients: _Gradients, *cotangents: Tensor) -> None:
        on = dict(zip(names, cotangents, strict=True))
        if form.exact:
            gradients.add_variances(on["variance"], independent)
        if "blocks" in on:
            chosen = None
            if (top := on["blocks"].shape[1]) < output[0].numel():
                chosen = torch.zeros_like(output, dtype=torch.bool, device=on["blocks"].device)
                chosen.scatter_(1, logits.likeliest(output, top).to(chosen.device), True)
            gradients.add_covariances(on["blocks"], chosen)
        gradients.add_products(on)

    def follow(covariances: Tensor) -> Tensor:
        return followed([covariances], _Gradients.add_covariances)[0]

    values = followed([getattr(moments, name) for name in names], add_moments)
    found = vars(moments) | dict(zip(names, values, strict=True))
    zeros = {name: stand_in for name in _LAZY if (stand_in := found.pop(name)) is not None}
    result = FollowedMoments(plain, found | {"samples": count}, zeros, follow)
    if moments.contrast is not None and (axis := moments.class_axis) is not None:
        summed = estimates.contrasts(result.output.softmax(axis), result.drawn, axis)
        result.contrast = summed / moments.samples
    return result


class _Followed(torch.autograd.Function):
    """Known `values`, as functions of `tensors` whose gradients `backward` gives."""

    @staticmethod
    def forward(
        ctx: Any, values: list[Tensor], backward: Callable[..., Any], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.gradients = backward
        ctx.save_for_backward(*(tensor for tensor in tensors if not tensor.is_inference()))
        return tuple(value.detach() for value in values)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise FastlinError("A prediction has first derivatives only. Drop create_graph.")
        _ = ctx.saved_tensors  # raises if an input has been changed in place since
        return None, None, *ctx.gradients(*cotangents)


class _Gradients:
    """Adds each moment's share to the gradients of `leaves`, given its cotangent."""

    def __init__(self, rows: FollowedRows, form: Form, leaves: list[Tensor]) -> None:
        self._rows, self._form, self._leaves = rows, form, leaves
        #: The gradients so far, by the `id` of their leaf.
        self.totals: dict[int, Tensor] = {}

    def _add(self, value: Tensor, cotangent: Tensor | None = None) -> None:
        if not value.requires_grad:
            return
        cotangent = torch.ones_like(value) if cotangent is None else cotangent
        shares = pulled_back([value], self._leaves, [cotangent])
        for key, share in zip(map(id, self._leaves), shares, strict=True):
            if share is not None:
                self.totals[key] = self.totals[key] + share if key in self.totals else share

    def add_products(self, on: dict[str, Tensor]) -> None:
        """The output, the noise, and the products J D that make the mean and the samples."""
        form, on_products = self._form, on["deviations"]
        if not form.distribution.centred:
            on_products = on_products - on_products.mean(0)
        on_products = torch.cat((on_products, on["shift"][None])) if "shift" in on else on_products
        used = on_products.flatten(1).any(1).nonzero()[:, 0]
        if not (len(used) or on["output"].any() or "noise" in on):
            return
        held: list[Any] = [None] * form.shard.samples
        if on["deviations"].any():
            held = [one for some in form.distribution.draws() for one in some]
        held.append(form.distribution.mean() if len(used) else None)
        step = self._rows.swept_at_once if len(used) > 1 else 1
        for again, noise in self._rows.passes():
            total = (again.output * on["output"][again.at]).sum()
            if noise is not None and "noise" in on:
                total = total + (noise * on["noise"][again.at].flatten()).sum()
            for number, some in enumerate(used.split(step) if len(used) else ()):
                if number:
                    self._add(total)
                offsets = form.subspace.lift(torch.stack([held[at] for at in some.tolist()]))
                share = (again.vjp(on_products[some, again.at]) * offsets).sum()
                total = share if number else total + share
            self._add(total)

    def add_variances(self, weights: Tensor, independent: bool) -> None:
        """If an example's outputs are `independent`, as a last layer's are, two rows serve all."""
        if not weights.any():
            return
        weights = weights.reshape(len(weights), -1)
        left = weights.clone(memory_format=torch.contiguous_format)
        if independent and weights.shape[1] > 2:
            for again in self._rows.separate_passes(2):
                own = weights[again.at]
                rows = again.vjp(torch.stack((own, torch.ones_like(own)))).to(weights)
                factor = self._form.root(rows.flatten(0, 1))
                self._add((factor[::2] * factor[1::2]).sum())
                left[again.at] = 0
        self.add_covariances(left.view(-1, 1, 1))

    def add_covariances(self, weights: Tensor, chosen: Tensor | None = None) -> None:
        """`weights` (B, n, n) are the cotangents of the covariances of n consecutive outputs.

        If a mask has `chosen` some of the outputs, only those are counted.
        """
        count = weights.shape[1]
        wanted = weights.flatten(1).any(1).repeat_interleave(count)

        def rows_of(wanted: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
            if chosen is None:
                return self._rows.rows(wanted, count)
            ranks = chosen.flatten().cumsum(0) - 1
            found = self._rows.rows(chosen.flatten() & wanted[ranks], count)
            return ((ranks[numbers], rows) for numbers, rows in found)

        def pulled(numbers: Tensor, factor: Tensor) -> Tensor:
            """The cotangent of the factor of whole sets."""
            own = weights[numbers[::count] // count]
            sets = factor.detach().to(own).unflatten(0, (-1, count))
            return ((own + own.mT) @ sets).flatten(0, 1).to(factor)

        divided = []  # the pieces that hold only part of a set must wait for the rest of it
        for numbers, rows in rows_of(wanted):
            factor = self._form.root(rows)
            if numbers[0] % count or len(numbers) % count:
                divided.append((numbers, factor.detach()))
            else:
                self._add(factor, pulled(numbers, factor))
        if divided:
            waiting, factor = map(torch.cat, zip(*divided, strict=True))
            cotangent = pulled(waiting, factor)
            del divided, factor
            wanted = torch.zeros_like(wanted).index_fill_(0, waiting, True)
            for numbers, rows in rows_of(wanted):
                own = cotangent[torch.searchsorted(waiting, numbers)]
                self._add(self._form.root(rows), own)
