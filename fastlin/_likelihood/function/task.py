"""The likelihood of a `task` that is a function: Laplace's approximation, by its information."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch import distributions as D

from ..._data import IGNORED, Batch
from ..._data.sample import concatenated
from ..._jacobian import Jacobian
from ..._jacobian.mixed import Grouping, Root
from ..._runtime.errors import FastlinError
from .. import unobserved
from ..link import Link
from ..tasks import TaskLikelihood, Weights
from . import fisher
from .calling import Function, called, evaluating, name_of, valid, widest
from .labels import matched, shares_of
from .probes import grouping_of
from .signature import Signature, require_examplewise


@dataclass(frozen=True)
class FunctionTask(TaskLikelihood):
    """Rows are L'J for a root L of the Fisher information, with unit noise and no targets.

    So the posterior has precision I / prior_std^2 + J'F J, and is centred on the trained weights.
    """

    task: ClassVar[Any] = "function"
    has_targets, missing = False, math.nan

    function: Function = field(kw_only=True)
    #: What the function gave in the fit. It is None until that has `begun`.
    signature: Signature | None = None
    output_kind: str | None = "logits"

    @property
    def replayable(self) -> bool:  # type: ignore[override]
        return False

    @property
    def classifies(self) -> bool:
        """Whether the labels are classes, as a Categorical's or a Bernoulli's are."""
        return self.signature is not None and self.signature.classifies

    def begun(self, output: Tensor) -> "FunctionTask":
        """Try the function on the first batch's `output`, and remember what it gives."""
        with evaluating(output.device, grad=True):
            wide = widest(output.detach()).clone().requires_grad_()
            fisher.require_fixed_support(called(self.function, wide, output.dtype), wide)
        require_examplewise(self.function, output)
        return replace(self, signature=Signature.of(self.function, output.shape[1:], output))

    def require_unchanged(self, like: Tensor) -> None:
        """Raise unless the function is the fit's. `like` has the outputs' dtype and device."""
        if self.signature and (difference := self.signature.difference(self.function, like)):
            raise FastlinError(
                f"`task` {difference}. It must be the same function, and any tensor that it closes "
                "over must keep its value. For another likelihood, fit again."
            )

    def read(self, batch: Batch) -> Batch:
        if not self.classifies:
            return super().read(batch)
        batch = super().read(self.conventions.with_next_tokens(batch))
        return unobserved.marked(batch, IGNORED, self.split)

    def leaves_out(self, shape: tuple[int, ...], labels: Tensor | None) -> bool:
        """Only logits are sure to be valid at the zeros that stand for trimmed padding."""
        return self.classifies and len(shape) > 2 and super().leaves_out(shape, labels)

    def weighted(self, batch: Batch, jacobian: Jacobian) -> Weights:
        output = jacobian.output
        with evaluating(output.device, grad=True):
            wide = widest(output.detach()).clone().requires_grad_()
            distribution = self._checked(wide, output.dtype, batch)
            shares = shares_of(batch, distribution, wide)
            root = fisher.root(distribution, wide, shares, output)
        seen = self.observed(batch._replace(masked=None), jacobian)  # which leaves out padding
        factors = None if seen is None else seen.to(output)
        if batch.masked is not None or (shares is not None and not shares.all()):
            used = root.is_used().view_as(output) if isinstance(root, Root) else root != 0
            seen = used if seen is None else seen & used
        seen = None if seen is None else seen.expand_as(output)
        if isinstance(root, Root):
            return Weights(factors, seen, None, root=root)
        return Weights(root if factors is None else root * factors, seen, None)

    def weighted_together(self, batches: list[Batch], joint: Jacobian) -> list[Weights] | None:
        if any(batch.masked is not None or batch.trim or batch.layout for batch in batches):
            return None
        if (whole := concatenated(batches)) is None:
            return None
        try:
            factors, seen, *_, root = self.weighted(whole, joint)
        except FastlinError:  # the batch that is at fault will say so itself
            return None
        if seen is not None:
            return None
        if root is not None:
            return [Weights(None, None, None, root=part) for part in root.split(len(batches))]
        return (
            None
            if factors is None
            else [Weights(f, None, None) for f in factors.chunk(len(batches))]
        )

    def _checked(self, wide: Tensor, own: torch.dtype, batch: Batch) -> D.Distribution:
        distribution = called(self.function, wide, own)
        if not (good := valid(distribution)).all():
            raise FastlinError(
                f"On {batch.name}, `task` gave {int((~good).sum()):,} {name_of(distribution)} "
                "distributions whose parameters are NaN or out of range. Check the model's output, "
                "and map it into range, as in `lambda out: Poisson(out.exp())`."
            )
        return distribution

    def labelled(self, batch: Batch, jacobian: Jacobian) -> tuple[Tensor, Tensor]:
        """Each example's labels, (N, S), and what its B distributions count for, (N, B)."""
        output, real = jacobian.output, self.real(batch, jacobian)
        with evaluating(output.device, grad=False):
            distribution = self._checked(wide := widest(output), output.dtype, batch)
            labels, counted = matched(batch, distribution, wide)
            shares = shares_of(batch, distribution, wide)
        shares = (counted.to(wide) if shares is None else shares).reshape(len(output), -1)
        if real is not None and shares.shape[1] % real.shape[1] == 0:
            tokens = real.reshape(*real.shape[:2], 1)
            shares = (shares.unflatten(1, (real.shape[1], -1)) * tokens).flatten(1)
        return labels.reshape(len(output), -1), shares

    @cached_property
    def _groupings(self) -> dict[tuple[int, ...], Grouping]:
        return {}

    def grouping(self, output: Tensor) -> Grouping:
        """Groups of the outputs, such that each label depends on only one group."""
        if (shape := tuple(output.shape[1:])) not in self._groupings:
            self._groupings[shape] = grouping_of(self.function, output)
        return self._groupings[shape]

    def label_entries(self, output: Tensor) -> int:
        """The number of entries in each example's labels."""
        with evaluating(output.device, grad=False):
            found = called(self.function, widest(output.detach()[[0, 0]]), output.dtype)
        return (found.batch_shape + found.event_shape).numel() // 2

    @property
    def plain_link(self) -> Link | None:
        """The link, if the outputs over a temperature are a Categorical's or Bernoulli's logits."""
        return Link(*self.signature.link) if self.signature and self.signature.link else None

    def require_classes(self) -> None:
        if self.signature and not self.classifies:
            raise FastlinError(
                f"A {self.signature.family} has no class probabilities. Use predictive_mean, "
                "predictive_variance or interval."
            )

    def link(self, shape: tuple[int, ...]) -> Link:
        self.require_classes()
        if (link := self.plain_link) is None:
            raise FastlinError(
                "This needs the outputs to be the logits, but `task` changes them by more than a "
                "temperature. Use probs; or fit with that change in `output=`."
            )
        return link

    def default_prior(self, row_norm: float, signal: float) -> tuple[float, str]:
        """Where the search starts. Only weights that are all zero keep it."""
        return 1 / row_norm, "by the Laplace evidence"

    def default_noise(
        self, spread: float, misfit: float, signal: float, last_layer: bool
    ) -> tuple[float, str]:
        return 1.0, "as the distribution sets the noise"


def function_task(function: Function, noise_std: object) -> FunctionTask:
    if noise_std is not None:
        raise FastlinError(
            "noise_std does not go with a function as `task`, whose distribution has the noise "
            "already. Leave it out, or put it there, as in `lambda out: Normal(out, 0.1)`."
        )
    if isinstance(function, torch.nn.modules.loss._Loss):
        raise FastlinError(
            "`task` takes a name or a distribution, not a loss. For squared error pass "
            '"regression". For cross-entropy pass "classification", or '
            "`lambda out: Categorical(logits=out)`."
        )
    return FunctionTask(function=function)
