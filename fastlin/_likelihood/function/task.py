"""The likelihood of a `task` that is a function: Laplace's approximation, by its information."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch import distributions as D

from ..._data import IGNORED, Batch
from ..._jacobian import Jacobian
from ..._jacobian.mixed import Root
from ..._runtime.errors import FastlinError
from .. import unobserved
from ..link import Link
from ..tasks import TaskLikelihood, Weights
from . import fisher
from .calling import Function, called, evaluating, name_of, valid, widest
from .labels import matched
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

    def distribution(self, output: Tensor) -> D.Distribution:
        """Inside `evaluating`, the distribution of the labels at the model's `output`."""
        return called(self.function, widest(output), output.dtype)

    def read(self, batch: Batch) -> Batch:
        if not self.classifies:
            return super().read(batch)
        batch = super().read(self.conventions.with_next_tokens(batch))
        return unobserved.marked(batch, IGNORED, self.split)

    def leaves_out(self, shape: tuple[int, ...], labels: Tensor | None) -> bool:
        """Only logits are sure to be valid at the zeros that stand for trimmed padding."""
        return self.classifies and len(shape) > 2 and super().leaves_out(shape, labels)

    def weighted(self, batch: Batch, jacobian: Jacobian) -> Weights:
        output, counted = jacobian.output, None
        with evaluating(output.device, grad=True):
            wide = widest(output.detach()).clone().requires_grad_()
            distribution = called(self.function, wide, output.dtype)
            if batch.labels is not None:
                counted = matched(batch, distribution, wide)[1]
                counted = None if batch.masked is None else counted
            if not (good := valid(distribution)).all():
                raise invalid(distribution, good, batch.name)
            root = fisher.root(distribution, wide, counted, output)
        others = super().weighted(batch._replace(masked=None), jacobian)
        factors, seen = others.factors, others.observed
        if counted is not None:
            used = root.is_used().view_as(output) if isinstance(root, Root) else root != 0
            seen = used if seen is None else seen & used
        if isinstance(root, Root):
            return others._replace(observed=seen, root=root)
        return others._replace(factors=root if factors is None else root * factors, observed=seen)

    def log_likelihood(self, batch: Batch, output: Tensor) -> Tensor:
        """The log probability of each label of a `batch` that has been `read`, or else 0."""
        with evaluating(output.device, grad=False):
            distribution = self.distribution(output)
            labels, counted = matched(batch, distribution, widest(output))
            return distribution.log_prob(labels).where(counted, 0)

    def link(self, shape: tuple[int, ...]) -> Link:
        raise FastlinError("This task has no class probabilities.")

    def default_prior(self, row_norm: float, signal: float) -> tuple[float, str]:
        """Where the search starts. Only weights that are all zero, and have no evidence, keep it."""
        return 1 / row_norm, "by the Laplace evidence"

    def default_noise(
        self, spread: float, misfit: float, signal: float, last_layer: bool
    ) -> tuple[float, str]:
        return 1.0, "as the distribution sets the noise"


def invalid(distribution: D.Distribution, good: Tensor, where: str) -> FastlinError:
    return FastlinError(
        f"On {where}, `task` gave {int((~good).sum()):,} {name_of(distribution)} distributions "
        "whose parameters are NaN or out of range. Check the model's output, and map it into "
        "range, as in `lambda out: Poisson(out.exp())`."
    )


def function_task(function: Function, noise_std: object) -> FunctionTask:
    if noise_std is not None:
        raise FastlinError(
            "noise_std does not go with a function as `task`, whose distribution has the noise "
            "already. Leave it out, or put it there, as in `lambda out: Normal(out, 0.1)`."
        )
    if isinstance(function, torch.nn.modules.loss._Loss):
        raise FastlinError(
            "`task` takes a distribution, not a loss. For cross-entropy, pass `lambda out: "
            "torch.distributions.Categorical(logits=out)`."
        )
    return FunctionTask(function=function)
