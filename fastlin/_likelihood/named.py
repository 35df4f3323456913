"""Outputs that have names, and labels that are mappings of the same names."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._data import Batch, Inputs, NamedParts, outside_split, quoted
from .._jacobian import Jacobian, OutputInfo
from .._runtime.errors import FastlinError
from . import unobserved
from .output_scales import OutputScales
from .tasks import Gaussian, Multilabel, TaskLikelihood, Weights, likelihood_of


def channels_in(batches: Iterable[Batch]) -> dict[str, list[int]]:
    """For each name that the labels have, the widths that it has had as a matrix, or else 1."""
    found: dict[str, set[int]] = {}
    for batch in batches:
        if batch.labels is not None and batch.layout is not None:
            for name, part in batch.layout.split(batch.labels).items():
                found.setdefault(name, set()).add(part.shape[1] if part.ndim == 2 else 1)
    return {name: sorted(widths) for name, widths in found.items()}


def given_by_name(noise_std: Mapping[str, float], names: Mapping[str, int] | None) -> Tensor:
    """The user's standard deviation for each channel of each of the `names`, checked."""
    if names is None or set(noise_std) != set(names):
        outputs = "no names" if names is None else f"the names {quoted(names)}"
        raise FastlinError(
            f"noise_std has the keys {quoted(noise_std)}, but the outputs have {outputs}. Give a "
            "number for each key of the labels."
        )
    each = [noise_std[name] for name, channels in names.items() for _ in range(channels)]
    return torch.tensor(each, dtype=torch.float64, device="cpu")


def noise_in_words(scales: OutputScales, noise_std: float) -> str:
    """Each name's noise, given the form's."""
    each = torch.full(scales.shape_for((), None), noise_std, dtype=torch.float64, device="cpu")
    for factor in scales.noise, scales.gain:
        each = each if factor is None else each * factor
    words = []
    for name, own in scales.by_name(each).items():
        low, high = f"{own.min():.2g}", f"{own.max():.2g}"
        words.append(f"{name} {low}" + f" to {high}" * (low != high))
    return ", ".join(words) + ", times the model's own" * (scales.head is not None)


def _checked(batch: Batch, names: Sequence[str], split: str) -> Batch:
    """`batch`, whose labels must have some of the `names`, masked outside a graph's `split`."""
    if (labels := batch.labels) is None:
        return batch
    if (layout := batch.layout) is None or not set(layout.names) <= set(names):
        given = "are one tensor" if layout is None else f"have the keys {quoted(layout.names)}"
        raise FastlinError(
            f"The labels of {batch.name} {given}, but the outputs are named {quoted(names)}. Pass "
            "a mapping with those keys, or some of them. If the first batches lack a label, list "
            "all the names in fit's `output`."
        )
    parts, masked = layout.split(labels), batch.masked
    graphs = batch.inputs.args[:1] * layout.flat  # a node's mask suits only some of the parts
    outside = {n: outside_split(graph, split, one) for graph in graphs for n, one in parts.items()}
    if any(mask is not None for mask in outside.values()):
        none = layout.split(torch.zeros_like(labels, dtype=torch.bool))
        more = layout.join({n: none[n] if mask is None else mask for n, mask in outside.items()})
        masked = more if masked is None else masked | more
        labels = labels.masked_fill(masked, 0)
    elif masked is None and len(parts) < len(names):  # a batch with a mask is never replayed
        masked = torch.zeros_like(labels, dtype=torch.bool)
    return batch._replace(labels=labels, masked=masked)


def aligned(batch: Batch, layout: NamedParts | None, output: Tensor) -> Batch:
    """`batch`, with its labels laid out as the `output` is. A name that it lacks is masked."""
    labels, own = batch.labels, batch.layout
    if labels is None or own is None or layout is None:
        return batch
    if own == layout and labels.shape == output.shape:
        return batch
    given, shapes = own.split(labels), {n: part.shape for n, part in layout.split(output).items()}
    for name, part in given.items():
        shape = shapes[name]
        # Batching graphs puts their vectors of labels end to end.
        flat = part.shape == (math.prod(shape),) and batch.inputs.is_indivisible()
        if not flat and [n for n in part.shape if n != 1] != [n for n in shape if n != 1]:
            raise FastlinError(
                f"The labels {name!r} of {batch.name} have shape {tuple(part.shape)}, but the "
                f"model's output of that name has shape {tuple(shape)}. Reshape them to match. "
                "If they are classes, fit that output by itself, with task='classification'."
            )

    def laid_out(values: Tensor, fill: bool) -> Tensor:
        parts = own.split(values)
        every = {
            name: parts[name].reshape(shape) if name in parts else values.new_full(shape, fill)
            for name, shape in shapes.items()
        }
        return layout.join(every).reshape(output.shape)

    masked = None if batch.masked is None else laid_out(batch.masked, True)
    return batch._replace(labels=laid_out(labels, False), masked=masked, layout=layout)


class Named(TaskLikelihood):
    """A task whose outputs are the `scales.names`, joined as each Jacobian's layout says."""

    def read(self, batch: Batch) -> Batch:
        return super().read(_checked(batch, list(self.scales.names or ()), self.split))

    def leaves_out(self, shape: tuple[int, ...], labels: Tensor | None) -> bool:
        return False

    def axis_of(self, shape: tuple[int, ...], labels: Tensor | None, info: OutputInfo) -> None:
        return None

    def unpadded(self, inputs: Inputs, output: Tensor, info: OutputInfo) -> Tensor | None:
        """Which entries are at real tokens, or None if no name has an axis of tokens."""
        if (tokens := self.conventions.real_tokens(inputs)) is None or info.layout is None:
            return None
        parts, tokens = info.layout.split(output), tokens.to(output.device)
        wider = OutputInfo(features=unobserved.FEW_CLASSES + 1)  # so that a few are not tokens
        found = {n: unobserved.real_positions(tokens, parts[n].shape, wider, False) for n in parts}
        if all(mask is None for mask in found.values()):
            return None
        true = tokens.new_ones(())
        every = {n: (true if own is None else own).expand_as(parts[n]) for n, own in found.items()}
        return info.layout.join(every).view(output.shape)

    def weighted(self, batch: Batch, jacobian: Jacobian) -> Weights:
        layout = jacobian.info.layout
        laid_out = replace(self, scales=self.scales.on(layout))
        return super(Named, laid_out).weighted(aligned(batch, layout, jacobian.output), jacobian)

    def of_name(self, name: str, shape: tuple[int, ...]) -> TaskLikelihood:
        """The plain likelihood with which to read the prediction of one output, of this `shape`."""
        own: dict[str, Any] = vars(self) | {"scales": self.scales.of_name(name, shape)}
        if self.conformal is not None:
            rows = self.scales.share_of(self.conformal.rows, name, shape)
            own["conformal"] = self.conformal._replace(rows=rows)
        return type(likelihood_of(self.task))(**own)


class _NamedGaussian(Named, Gaussian):
    pass


class _NamedMultilabel(Named, Multilabel):
    pass


def with_names(likelihood: TaskLikelihood) -> TaskLikelihood:
    """`likelihood`, as a `Named` one if its scales have names."""
    if not (names := likelihood.scales.names):
        return likelihood
    kinds = {kind.task: kind for kind in (_NamedGaussian, _NamedMultilabel)}
    if likelihood.task not in kinds:
        raise FastlinError(
            f"The outputs {quoted(names)} cannot be fitted together in this task: only "
            "'regression' and 'multilabel' take named outputs. Fit each one alone, as with "
            f"output={next(iter(names))!r}."
        )
    return kinds[likelihood.task](**vars(likelihood))
