"""A few inputs through a narrow last layer, where Python would take far longer than the sums."""

import math
from collections.abc import Callable
from dataclasses import fields
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .._data import Batch, Conventions, as_inputs, check_inputs
from .._forms import Form, Moments, Samples
from .._jacobian import Jacobian
from .._jacobian.features import Head
from .._model import detached
from .._planner import Linearizer
from . import tables
from .files import Header

#: The most features, and entries of the samples' offsets, for which tables are quick to make.
_WIDEST, _MOST_OFFSETS = 513, 1 << 20
#: The most outputs. So few always keep their samples and covariance, in a budget of so many bytes.
_MOST_OUTPUTS, _LEAST_BUDGET = 1024, 1 << 27


class DeferredMoments(Moments):
    """The mean and the variance. The samples and the covariance are found when they are read."""

    def __init__(
        self,
        output: Tensor,
        shift: Tensor,
        variance: Tensor,
        exact: bool,
        rest: Callable[[], Moments],
    ) -> None:
        self.output, self.variance, self.exact = output, variance, exact
        self._mean_shift, self._find = shift, rest

    def __reduce__(self) -> tuple[Any, ...]:
        return Moments, tuple(getattr(self, field.name) for field in fields(Moments))

    @cached_property
    def _rest(self) -> Moments:
        with detached(self.output.device):
            return self._find()

    deviations = property(lambda self: self._rest.deviations)
    shift = property(lambda self: self._rest.shift)
    factor = property(lambda self: self._rest.factor)
    independent = property(lambda self: self._rest.independent)

    @property
    def mean_shift(self) -> Tensor:
        return self._mean_shift

    def scaled(self, gain: Tensor | None, shift: float) -> Moments:
        if gain is None and shift == 1:
            return self
        assert self.variance is not None
        variance = self.variance if gain is None else self.variance * gain.square()
        mean = self._mean_shift if shift == 1 else self._mean_shift * shift
        return DeferredMoments(
            self.output, mean, variance, self.exact, lambda: self._rest.scaled(gain, shift)
        )


def _in_order(output: Tensor, shift: Tensor, variance: Tensor) -> bool:
    """Whether all are finite, and no variance is zero, which may call for a warning."""
    if output.is_cpu and output.ndim == 2 and output.shape[0] == 1:
        (values,), (shifts,), (variances,) = output.tolist(), shift.tolist(), variance.tolist()
        return math.isfinite(sum(values + shifts + variances)) and min(variances) > 0
    return math.isfinite(variance.log().add_(output).add_(shift).sum().item())


class QuickPath:
    """Predicts with one form from tables. Whatever is unusual, or wrong, it leaves to the caller.

    Which inputs it takes depends on them and the form, so a call that is repeated gives the same
    digits.
    """

    def __init__(self, form: Form, header: Header, conventions: Conventions, budget: int) -> None:
        self.form, self._header = form, header
        self._head = head = tables.shared_head(form)
        if head is None:
            small = type(form) is Samples and form.shard.samples > 1 and len(header.parameters) <= 2
        else:
            small = tables.width_of(head) <= _WIDEST
        small &= form.shard.samples * form.n_params <= _MOST_OFFSETS
        plain = not (header.readout or {}).get("noise function") and header.output_kind is not None
        plain &= not conventions.vocabulary and "attention_mask" not in conventions.arguments[:1]
        self._applies = small and plain and form.shard.ranks.size == 1 and budget >= _LEAST_BUDGET
        self._applies &= not conventions.seq2seq
        #: For each head: the root, (Q, B) or (Q K, B), and the mean (K, B) unless that is zero.
        self._tables: dict[Head, tuple[Tensor, Tensor | None]] = {}

    def lone_batch(self, inputs: Any, watching: bool) -> Batch | None:
        """`inputs` as a batch, if they are one array that makes no more than one."""
        if not self._applies or type(inputs) not in (Tensor, np.ndarray):
            return None
        if isinstance(inputs, Tensor):
            if inputs.layout != torch.strided or inputs.is_nested:
                return None
            if watching and inputs.requires_grad:
                return None
        if not inputs.ndim or 0 in inputs.shape or inputs.shape[0] > self._header.batch_size:
            return None
        return Batch(as_inputs(inputs), None)

    def predicted(self, batch: Batch, linearizer: Linearizer) -> Moments | None:
        """The moments, without a tape, if the batch takes a path that is known."""
        check_inputs(batch)
        return linearizer.at_known_path(batch, self.moments)

    def _tables_of(self, head: Head, like: Tensor) -> tuple[Tensor, Tensor | None]:
        if head not in self._tables:
            if self._head is None:
                root = head.gather(tables.root(self.form, like))
            else:
                root = tables.shared_root(self.form, like).down
            mean = tables.mean(self.form, like)
            self._tables[head] = root, None if mean is None else head.gather(mean[None])
        return self._tables[head]

    def moments(self, jacobian: Jacobian) -> Moments | None:
        """Those of a `lone_batch`, if its Jacobian is plain features and they are all in order."""
        term, output, form = jacobian.features, jacobian.output, self.form
        if term is None or term.slopes is not None or term.positions != 1:
            return None
        if self._head not in (None, term.head) or output.ndim <= (self._header.class_axis or 0):
            return None
        if output.numel() > _MOST_OUTPUTS or output.numel() * form.shard.samples > _MOST_OFFSETS:
            return None
        root, mean = self._tables_of(term.head, output)
        spread = F.linear(term.features, root).square_()
        if self._head is None:
            variance = spread.view(spread.shape[0], -1, term.classes).sum(1)
        elif term.classes == 1:
            variance = spread.sum(1, True)
        else:
            variance = spread.sum(1, True).expand(-1, term.classes).contiguous()
        shift = torch.zeros_like(variance) if mean is None else F.linear(term.features, mean)
        if variance.shape != output.shape:
            variance, shift = variance.view(output.shape), shift.view(output.shape)
        if not _in_order(output, shift, variance):
            return None
        return DeferredMoments(
            output, shift, variance, form.exact, partial(form.moments, jacobian, True)
        )
