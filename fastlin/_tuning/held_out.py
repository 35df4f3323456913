"""What calibration keeps of each batch of held-out data: a row for each label."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._data import Batch, example_keys, is_finite, is_sliceable
from .._forms import Form
from .._forms.distribution import Candidates
from .._forms.spectral import CANDIDATE_BYTES
from .._jacobian import Jacobian
from .._likelihood import Link, OutputRange, TaskLikelihood, check_noise
from .._likelihood.named import aligned
from .._predict import moments_of
from .._runtime.errors import FastlinError
from .._runtime.ranks import Ranks
from .._runtime.scratch import at_once
from .soft_labels import plain_labels

#: About the fewest entries that a regression's search holds for each label.
_NOISES_TRIED = 16
FEW_LABELS = 10
#: The outputs of an example that are looked at, if it has too many for each to have a row.
_CALIBRATED = 32


class Labels(NamedTuple):
    """A regression's M held-out labels, in units of each one's `gain`, under G candidates."""

    #: What the posterior's mean leaves of each label, and its variance: (M, G), or (M, 1) for all.
    errors: Tensor
    variances: Tensor
    #: The rest are (M,). What the network leaves, the factor on the noise, and the gain itself.
    residuals: Tensor
    noises: Tensor
    gains: Tensor
    #: Which of the outputs' scales each label has.
    outputs: Tensor
    #: Whether each label's example was in the training data.
    repeats: Tensor
    #: A number for each label's example, and the label itself.
    examples: Tensor
    values: Tensor

    def at(self, kept: Tensor) -> "Labels":
        """The labels at which `kept` (M,) is true."""
        places = kept.nonzero()[:, 0]
        return Labels(*(values.index_select(0, places) for values in self))


class Logits(NamedTuple):
    """A classifier's M held-out labels, with their logits and those logits' variances, (M, C)."""

    output: Tensor
    variance: Tensor
    labels: Tensor
    weights: Tensor


def _repeats(batch: Batch, fitted_on: Tensor | None, output: Tensor) -> Tensor:
    """Which of the examples the fit has seen, broadcast to their `output`."""
    if (
        fitted_on is None
        or not len(fitted_on)
        or not is_sliceable(batch)
        or batch.inputs.examples() != len(output)
    ):
        return torch.tensor(False)
    keys = torch.from_numpy(example_keys(batch).view("int64"))
    seen = fitted_on[torch.searchsorted(fitted_on, keys).clamp_max(len(fitted_on) - 1)] == keys
    return seen.view(-1, *[1] * (output.ndim - 1))


def measure(
    form: Form,
    likelihood: TaskLikelihood,
    fitted_on: Tensor | None,
    most: int,
    batch: Batch,
    jacobian: Jacobian,
) -> tuple[list[Tensor], tuple[int, ...]]:
    """A row for each label, as in `Labels` or `Logits`; and the shape of the outputs' scales.

    The rows have at most `most` entries in all.
    """
    output, shape = jacobian.output, tuple[int, ...]()
    if output.ndim == 3 and not likelihood.has_targets:
        batch = likelihood.conventions.with_own_labels(batch)
    given = likelihood.read(batch)
    batch = aligned(given, jacobian.info.layout, output)
    if likelihood.has_targets:
        shape = likelihood.scales.shape_for(output.shape, likelihood.class_axis)
        seen = _errors(form, likelihood, batch, jacobian, shape, _repeats(given, fitted_on, output))
        kept = some(len(seen[0]), most // max(seen[0].shape[1], _NOISES_TRIED), batch)
        seen = [values[kept] for values in seen]
    else:
        if likelihood.output_kind is None:
            (kinds := OutputRange()).add(output, jacobian.info.ending)
            likelihood = replace(likelihood, output_kind=kinds.kind(Ranks()))
        seen = _logits(
            form,
            likelihood.link(output.shape),
            batch,
            jacobian,
            likelihood.real(batch, jacobian),
            most,
        )
    if not all(is_finite(values) for values in seen if values.is_floating_point()):
        raise FastlinError(
            f"The labels or the prediction are NaN or infinite on {batch.name}. Check that batch."
        )
    return seen, shape


def keeps_all(form: Form, outputs: int, most: int) -> bool:
    """Whether `measure` keeps all of an example's `outputs`, given `most` entries for it."""
    if not form.distribution.has_targets:
        return 2 * outputs <= most
    tried = len(form.distribution.noises(1.0)) if form.exact else 1
    return (
        outputs <= (form.most_projected or outputs) and outputs * max(tried, _NOISES_TRIED) <= most
    )


def some(count: int, most: int, batch: Batch) -> Tensor | slice:
    """Index all `count` labels, or `most` of them at random if there are more."""
    if count <= max(1, most):
        return slice(None)
    generator = torch.Generator().manual_seed(batch.number)
    return torch.randperm(count, generator=generator, device="cpu")[: max(1, most)]


def _logits(
    form: Form, link: Link, batch: Batch, jacobian: Jacobian, real: Tensor | None, most: int
) -> list[Tensor]:
    """Logits and their variances, (labels, classes), and the labels and their weights."""
    output = jacobian.output
    places, labels, weights = plain_labels(link, batch, output.shape, real)
    kept = some(len(places), most // (2 if link.axis is None else output.shape[link.axis]), batch)
    if (shared := form.shared_variance(jacobian)) is not None:
        variance: Tensor | None = shared.view(*output.shape[:-1], 1).expand_as(output)
    else:  # only the variance is wanted, so further samples would be held for nothing
        lean = form.with_samples(1) if form.exact else form
        variance = moments_of(lean, jacobian).summarised(None).variance
    assert variance is not None
    found = (link.at(values, places[kept]) for values in (link.among(output, real), variance))
    return [*(values.cpu() for values in found), labels[kept], weights[kept]]


def _candidates(form: Form, jacobian: Jacobian) -> Candidates:
    """The posterior of a regression's outputs at each noise: all, or a few of each example's."""
    output, distribution, chosen = jacobian.output, form.distribution, None
    if not form.exact:
        moments = moments_of(form, jacobian).summarised(None)
        assert moments.variance is not None and moments.shift is not None
        variance = moments.variance.reshape(1, -1).cpu().double()
        return Candidates(
            torch.arange(output.numel(), device="cpu"), moments.shift.reshape(1, -1), variance
        )
    if (most := form.most_projected) is not None:
        each = CANDIDATE_BYTES * len(distribution.noises(1.0)) * len(output)
        wanted = at_once(_CALIBRATED if (outputs := output[0].numel()) > most else outputs, each)
        if wanted < outputs:
            draws = torch.rand(
                len(output), outputs, generator=torch.Generator().manual_seed(0), device="cpu"
            )
            if (layout := jacobian.info.layout) is not None and not layout.flat:
                sizes = torch.tensor(layout.sizes, device="cpu")
                draws = draws.log() * sizes.repeat_interleave(
                    sizes
                )  # each name has an equal chance
            chosen = draws.topk(wanted).indices.to(output.device)
    found = []
    for at, rows in form.subspace.project(jacobian, chosen):
        entries, means, variances = distribution.candidates(rows)
        found.append(
            ((entries if at is None else at[entries]).cpu(), means, variances.cpu().double())
        )
    if len(found) == 1:
        return Candidates(*found[0])
    return Candidates(*(torch.cat(parts, -1) for parts in zip(*found, strict=True)))


def _errors(
    form: Form,
    likelihood: TaskLikelihood,
    batch: Batch,
    jacobian: Jacobian,
    shape: tuple[int, ...],
    repeats: Tensor,
) -> list[Tensor]:
    output, layout = jacobian.output, jacobian.info.layout
    scales = likelihood.scales.on(layout)
    if jacobian.noise is not None:
        check_noise(jacobian.noise, batch.name)
    outputs = scales.places(shape, output.shape)
    own = scales.own_noise(batch.inputs, output, jacobian.noise, batch)
    factors = scales.noise_at(output, own), scales.gain_at(output)
    target = likelihood.target(batch, output)
    assert target is not None
    each = target.view_as(output), *factors, outputs, repeats, likelihood.observed(batch, jacobian)
    values = batch.required_labels("Regression").detach().reshape(output.shape)
    entries, means, variances = _candidates(form, jacobian)
    residuals, noises, gains, outputs, repeats, observed, values = (
        (torch.ones_like(output) if t is None else t)
        .expand(output.shape)
        .flatten()
        .cpu()
        .double()[entries]
        for t in (*each, values)
    )
    errors = torch.sub(residuals[:, None], means.T.cpu()).div_(gains[:, None])
    found = errors, variances.T, residuals / gains, noises, gains, outputs.long(), repeats > 0
    rows = entries // output[0].numel() if layout is None else layout.owners(output)[entries]
    examples = batch.numbered(rows)
    kept = slice(None) if observed.all() else observed > 0
    return [column[kept] for column in (*found, examples, values)]


def level_of(variance: Tensor) -> float:
    """The mean of `variance`, which must not be zero."""
    if not (level := float(variance.mean())) > 0:
        raise FastlinError(
            "The variance is zero on the validation data, so no scale can help. Fit with a "
            "noise_std, or with more parameters."
        )
    return level
