"""What each task makes of a batch's labels and the model's output."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, NamedTuple

from torch import Tensor

from .._data import IGNORED, Batch, Batches, Conventions, Inputs, check_targets, quoted
from .._data.roles import PAIRS
from .._data.weights import broadcast
from .._jacobian import Jacobian, OutputInfo
from .._jacobian.features import Features
from .._jacobian.mixed import Root
from .._runtime.errors import FastlinError
from . import unobserved
from .conformal import Conformal
from .link import Link
from .output_range import require_logits
from .output_scales import OutputScales

Task = Literal["regression", "classification", "multilabel"]

#: For logits: the noise, as a share of the prior's spread. On LeNet, less noise found unfamiliar
#: inputs better over all parameters; over the last layer it only shrank the variance.
_LOGIT_NOISE, _LAST_LAYER_NOISE = 0.01, 0.1
#: The least noise, as a share of the labels' spread, for a network that fits its data exactly.
_LEAST_NOISE = 1e-3
#: Batches of a loader whose labels are read ahead.
_AHEAD = 8
_WITHOUT_LABELS = " For the variance alone, as of a reward or an embedding, pass task='multilabel'."


class Weights(NamedTuple):
    """What a likelihood makes of a batch's rows. None is 1, all, and zero."""

    #: A factor for each row, which broadcasts to the output; and where it is not zero.
    factors: Tensor | None
    observed: Tensor | None
    #: What J D should come to, times the factors: (M,).
    target: Tensor | None
    #: The noise that a variance head gave each output, if there is one.
    noise: Tensor | None = None
    #: Which labels were left out as outliers, in the output's shape, if any can have been.
    outliers: Tensor | None = None
    #: What mixes the rows before the factors apply, where one factor each cannot weigh them.
    root: Root | None = None


class Likelihood:
    """The targets and the weights of a batch's rows of J. Here, zero and the identity."""

    #: Whether `target` or `weighted` reads the output's values, which must then not be rounded.
    reads_output = True
    #: Whether a step may be replayed, in which case none of these methods is called.
    replayable = True
    #: Whether it keeps something for each batch, so that texts must stay in the user's batches.
    keeps_batches = False

    def read(self, batch: Batch) -> Batch:
        """`batch` with its unobserved labels masked, while it is still on the host."""
        return batch

    def leaves_out(self, shape: tuple[int, ...], labels: Tensor | None) -> bool:
        """Whether outputs of this shape, whose second axis has tokens, are unused at padding."""
        return False

    def target(self, batch: Batch, output: Tensor) -> Tensor | None:
        """What J D should come to, (M,), or None for zero."""
        return None

    def fitted_rows(self, jacobian: Jacobian) -> Jacobian:
        """The Jacobian of whatever has the noise, which is usually the output itself."""
        return jacobian

    def weighted(self, batch: Batch, jacobian: Jacobian) -> Weights:
        return Weights(None, None, self.target(batch, jacobian.output))

    def weighted_together(self, batches: list[Batch], joint: Jacobian) -> list[Weights] | None:
        """Each of `batches`' weights from their `joint` pass, if that is quicker than singly."""
        return None


class Estimate(NamedTuple):
    """What a sample of the data shows of a regression's scales, through the whole network."""

    #: The estimated prior, or None if it is for other parameters than the fitted ones.
    prior_std: float | None
    noise_std: float | None
    labels: int
    #: The labels' standard deviation without their outliers, or 0 if they have none.
    spread: float = 0.0
    #: The least variance that the posterior may give a typical label that is left out.
    left_out: float = 0.0
    #: The share of the labels that are not among the estimate's `labels`.
    unsampled: float = 0.0
    #: Whether `prior_std` is from the evidence, and not from the labels' spread.
    by_evidence: bool = True


@dataclass(frozen=True)
class TaskLikelihood(Likelihood, ABC):
    """The likelihood of one of `fit`'s tasks. It also has the link, and the default scales."""

    task: ClassVar[Task]
    #: Whether the posterior's mean moves, toward labels that the fit must then be given.
    has_targets: ClassVar[bool]
    #: The value that marks a missing label.
    missing: ClassVar[float] = IGNORED

    #: The output's class axis as it was given or found, for shapes that do not show it.
    class_axis: int | None = None
    scales: OutputScales = field(default_factory=OutputScales)
    #: A regression's estimate of its scales, if it has one.
    estimate: Estimate | None = None
    conventions: Conventions = field(default_factory=Conventions)
    #: Whether labels of that value are left out. A fit that began in format 1 takes them all.
    ignores: bool = True
    #: The mask that says which of a graph's nodes count, if it has one.
    split: str = "train_mask"
    #: Whether a classifier's outputs are logits, as `OutputRange` has it, if that is known.
    output_kind: str | None = None
    #: What calibration has found: a classifier's temperature, and a regression's interval widths.
    temperature: float = 1.0
    conformal: Conformal | None = None
    #: In a regression's fit: whether outliers are "masked", or are so "rare" that the network's
    #: output stands in for them, which never waits for a device. So it does in "new" data.
    outliers: Literal["masked", "rare", "new"] = "new"

    @property
    def replayable(self) -> bool:  # type: ignore[override]
        return self.outliers != "masked"

    def _outliers(
        self, batch: Batch, jacobian: Jacobian, seen: Tensor | None, roots: Tensor | None
    ) -> Tensor | None:
        """Which of the labels that are `seen` are outliers, or None if none are."""
        if self.scales.limits is None:
            return None
        output = jacobian.output
        labels = batch.required_labels("Regression").detach().to(output).reshape(output.shape)
        labels = labels if seen is None else labels.where(seen, output)
        return self.scales.outliers(labels, output, jacobian.noise, roots, self.outliers == "new")

    def read(self, batch: Batch) -> Batch:
        weights = batch.weights
        if self.conventions.causal and weights is not None and weights.numel() > len(weights):
            raise FastlinError(
                "A causal model's labels are moved by one token, so a weight for each token is "
                "ambiguous. Give one for each text, and mark the tokens to leave out with -100."
            )
        batch = unobserved.marked(batch, self.missing if self.ignores else None, self.split)
        return unobserved.without_weightless(batch, needs_labels=self.has_targets)

    def axis_of(
        self, shape: tuple[int, ...], labels: Tensor | None, info: OutputInfo
    ) -> int | None:
        """The class axis of an output: as given, or by its labels' shape, or by the last layer."""
        if (given := self.class_axis) is None:
            return class_axis(shape, labels) or info.class_axis
        if not 0 < given + len(shape) * (given < 0) < len(shape):
            raise FastlinError(
                f"class_axis={given} is not an axis of the output, of shape {tuple(shape)}, other "
                "than the first, which has the examples."
            )
        return given % len(shape)

    def leaves_out(self, shape: tuple[int, ...], labels: Tensor | None) -> bool:
        """Not if the tokens are the classes, as a span's start is: padding's logits must be low."""
        if len(shape) == 2:
            return self.task != "classification"
        return self.axis_of(shape, labels, OutputInfo()) != 1

    def real(self, batch: Batch, jacobian: Jacobian) -> Tensor | None:
        """Which outputs are not at padding, broadcast; or None if the inputs do not say."""
        return self.unpadded(batch.inputs, jacobian.output, jacobian.info)

    def unpadded(self, inputs: Inputs, output: Tensor, info: OutputInfo) -> Tensor | None:
        """`real`, for a module, which has no Jacobian."""
        if (tokens := self.conventions.real_tokens(inputs)) is None:
            return None
        tokens = tokens.to(output.device)
        return unobserved.real_positions(tokens, output.shape, info, self.conventions.causal)

    def observed(self, batch: Batch, jacobian: Jacobian) -> Tensor | None:
        """Which outputs are real and have labels, broadcast; or None if all are."""
        output, real = jacobian.output, self.real(batch, jacobian)
        if batch.masked is None:
            return None if real is None or real.all() else real
        if batch.labels is not None and (self.has_targets or suits(batch.labels, output)):
            axis = self.axis_of(output.shape, batch.labels, jacobian.info)
            labelled = unobserved.observed(batch.masked.to(output.device), output.shape, axis)
        elif batch.weights is not None:
            labelled = broadcast(batch, output.shape).to(output.device) > 0
        else:
            return None if real is None or real.all() else real
        return labelled if real is None else labelled & real

    def weighted(self, batch: Batch, jacobian: Jacobian) -> Weights:
        output = jacobian.output
        self.axis_of(output.shape, None, jacobian.info)  # a wrong one fails on the first batch
        target, seen = self.target(batch, output), self.observed(batch, jacobian)
        roots = self.scales.roots_at(batch, output)
        wild = self._outliers(batch, jacobian, seen, roots)
        if target is not None and wild is not None:
            target = target.masked_fill(wild.flatten(), 0)
            if self.outliers == "masked" and wild.any():
                seen = ~wild if seen is None else seen & ~wild
        if target is not None and self.scales.updated_shift != 1:
            target = target / self.scales.updated_shift
        weights = None if seen is None else seen.to(output)
        if (noise := self.scales.noise_at(output, jacobian.noise)) is not None:
            noise = noise if seen is None else noise.where(seen, 1)
            weights = (1 if weights is None else weights) / noise
            if jacobian.noise is not None:
                check_noise(noise, batch.name)
        if roots is not None:
            weights = roots if weights is None else weights * roots
        seen = None if seen is None else seen.expand_as(output)
        if target is not None and weights is not None:
            target = (target.view_as(output) * weights).flatten()
        return Weights(weights, seen, target, None if jacobian.noise is None else noise, wild)

    @abstractmethod
    def link(self, shape: tuple[int, ...]) -> Link:
        """From an output of this shape to class probabilities."""

    @abstractmethod
    def default_prior(self, row_norm: float, signal: float) -> tuple[float, str]:
        """A prior_std and its reason in words, given J's row norm and the labels' spread."""

    @abstractmethod
    def default_noise(
        self, spread: float, misfit: float, signal: float, last_layer: bool
    ) -> tuple[float, str]:
        """A noise_std and its source in words, given how much the prior lets an output vary."""


def check_noise(noise: Tensor, batch: str) -> None:
    if not ((noise > 0) & noise.isfinite()).all():
        raise FastlinError(
            f"`noise_std` gave a value that is not positive and finite on {batch}. It "
            "must give standard deviations: for a log variance v, (v / 2).exp()."
        )


def read_ahead(batches: Batches) -> Iterable[Batch]:
    """The batches whose labels can be read before a pass."""
    return batches.at_hand() if batches.fixed else batches.peek(_AHEAD)


class Gaussian(TaskLikelihood):
    """Regression. Samples are fitted to the labels."""

    task, has_targets, missing = "regression", True, math.nan

    def target(self, batch: Batch, output: Tensor) -> Tensor:
        """y - f(x). Labels may differ from the output by axes of length one, and no more."""
        labels = batch.required_labels("Regression", _WITHOUT_LABELS)
        if batch.layout is not None and not self.scales.names:
            raise FastlinError(
                f"The labels of {batch.name} have the keys {quoted(batch.layout.names)}, but the "
                "fit began with labels that were one tensor. Pass them in the same form."
            )
        aligned = labels.shape[:1] in (output.shape[:1], ())
        # Batching graphs puts their vectors of labels end to end.
        flat = labels.shape == (output.numel(),) and batch.inputs.is_indivisible()
        if not flat and (labels.squeeze().shape != output.squeeze().shape or not aligned):
            raise FastlinError(
                f"The labels of {batch.name} have shape {tuple(labels.shape)}, but the "
                f"model's output has shape {tuple(output.shape)}. Reshape them to match, or "
                "transpose them if their axes are in another order; for class labels, pass "
                "task='classification'. If the model also predicts its noise, pick the mean with "
                "`output=`, or pass as `task` a function to a Normal."
            )
        check_targets(batch)
        return labels.detach().to(output).flatten() - output.flatten()

    def link(self, shape: tuple[int, ...]) -> Link:
        raise FastlinError("A regression has no class probabilities. Use mean and variance.")

    def default_prior(self, row_norm: float, signal: float) -> tuple[float, str]:
        found, why = self.estimate, "so that outputs vary as much as the labels do"
        if not (found and found.prior_std):
            return signal / row_norm, why
        evidence = f"by the evidence of {found.labels:,} labels"
        return found.prior_std, evidence if found.by_evidence else why

    def default_noise(
        self, spread: float, misfit: float, signal: float, last_layer: bool
    ) -> tuple[float, str]:
        noise = max(math.sqrt(misfit), _LEAST_NOISE * signal)
        if not (self.estimate and self.estimate.noise_std):
            return noise, "from the training residual"
        source = f"by the whole network's evidence and leave-one-out on {self.estimate.labels:,}"
        return max(noise, self.estimate.noise_std), f"{source} labels, and at least the residual"


class Logits(TaskLikelihood):
    """Classification. Samples are fitted to the network's own logits, so labels are not needed."""

    task: ClassVar[Task] = "classification"
    has_targets = reads_output = False

    def read(self, batch: Batch) -> Batch:
        if batch.layout is not None and not self.scales.names:
            fault = f"The labels of {batch.name} have the keys {quoted(batch.layout.names)}."
            remedy = "Pass the classes alone, or give their key as labels= to fit or guard."
            batch = batch._replace(
                labels=None, masked=None, layout=None, unread=f"{fault} {remedy}"
            )
        return super().read(self.conventions.with_next_tokens(batch))

    def fitted_rows(self, jacobian: Jacobian) -> Jacobian:
        """A vocabulary's logits have their noise before any soft cap, so that they share rows."""
        term, conventions = jacobian.features, self.conventions
        if term is None or term.slopes is None or not conventions.has_many_tokens:
            return jacobian
        if term.classes != conventions.vocabulary:
            return jacobian
        plain = Features(term.head, term.features, None, term.positions)
        return replace(jacobian, terms=[(jacobian.terms[0][0], plain)])

    def target(self, batch: Batch, output: Tensor) -> None:
        check_unused_labels(batch, output)

    def link(self, shape: tuple[int, ...]) -> Link:
        axis = self._softmax_axis(shape)
        require_logits(self.output_kind or "logits", axis is not None)
        return Link(axis, self.temperature)

    def _softmax_axis(self, shape: tuple[int, ...]) -> int | None:
        if len(shape) == 1:
            return None
        if (axis := class_axis(shape, None) or self.class_axis) is None:
            raise FastlinError(
                f"It is not known which axis of an output of shape {tuple(shape)} holds the "
                "classes. Fit with class_axis, or with class labels, whose shape shows it."
            )
        return None if shape[axis] == 1 else axis - len(shape)

    def default_prior(self, row_norm: float, signal: float) -> tuple[float, str]:
        return 1 / row_norm, "so that outputs vary by one logit"

    def default_noise(
        self, spread: float, misfit: float, signal: float, last_layer: bool
    ) -> tuple[float, str]:
        share = _LAST_LAYER_NOISE if last_layer else _LOGIT_NOISE
        return share * spread, f"from {share:.0%} of the prior's spread"


class Multilabel(Logits):
    """Logits that each have a sigmoid of their own."""

    task = "multilabel"

    def _softmax_axis(self, shape: tuple[int, ...]) -> None:
        return None


def likelihood_of(task: Task, class_axis: int | None = None) -> TaskLikelihood:
    """The likelihood that a user's `task` names."""
    kinds: dict[str, type[TaskLikelihood]] = {k.task: k for k in (Gaussian, Logits, Multilabel)}
    if hasattr(task, "shape"):
        raise FastlinError(
            f"task must be one of {', '.join(map(repr, kinds))}, not a {type(task).__name__}. Pass "
            "inputs and labels as one tuple, (x, y)."
        )
    if callable(task):
        raise FastlinError(
            f"Only `fit` takes a function as `task`. Pass one of {', '.join(map(repr, kinds))}."
        )
    if not isinstance(task, str) or task not in kinds:
        raise FastlinError(
            f"task must be one of {', '.join(map(repr, kinds))}, not {task!r}. For another "
            "likelihood, give fit a function such as `lambda out: Poisson(out.exp())`."
        )
    return kinds[task](class_axis)


def suits(labels: Tensor, output: Tensor) -> bool:
    """Whether there are as many `labels` as this `output` could have."""
    sizes = {len(output), output.numel(), *(output.numel() // n for n in output.shape[1:])}
    return labels.numel() in sizes


def check_unused_labels(batch: Batch, output: Tensor) -> None:
    """Raise if labels that may be a misplaced input do not suit the output's shape."""
    if batch.may_be_input and batch.labels is not None and not suits(batch.labels, output):
        raise FastlinError(
            f"The labels of {batch.name} have shape {tuple(batch.labels.shape)}, which "
            f"does not suit the model's output of shape {tuple(output.shape)}. They are not needed "
            f"here, and can be left out. {PAIRS}"
        )


def class_axis(output: tuple[int, ...], labels: Tensor | None) -> int | None:
    """The axis of the classes, if the shapes of the output and of its labels settle it."""
    if len(output) <= 2:
        return len(output) - 1
    given = None if labels is None else tuple(labels.shape)
    axes = [a for a in (1, len(output) - 1) if output[:a] + output[a + 1 :] == given]
    return axes[0] if len(axes) == 1 else None
