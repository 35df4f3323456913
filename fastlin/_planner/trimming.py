"""Choosing whether to trim the padding of texts, by a trial on a few of them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from .._data import Batches, Inputs, Padding, Trim
from .._model import ModelAdapter, modules_of
from .._runtime.backward import pulled_back
from .._runtime.capture import RECORDINGS
from .._runtime.errors import FastlinError
from .._runtime.log import Log
from .._runtime.ranks import Ranks

#: Whether outputs of this shape, with these labels, may be left out at the padding of axis 1.
LeavesOut = Callable[[tuple[int, ...], Tensor | None], bool]

#: The positions that a further batch must save to pay for itself: on a CPU, and elsewhere.
_WORTH_A_BATCH = 256, 8192
#: A trial takes about as long as this many padded examples. Trimming must save twice that.
_TRIAL = 3
#: The least share of the positions that trimming must save.
_LEAST_SAVED = 0.05
#: The shortest text is tried with this much padding, for a model that needs some lengths' parity.
_SPARE = 3
#: Rounding is below this share of the differences among the outputs, or nothing can be told.
_OF_SPREAD = 0.05
#: The least tolerance, since models in float64 often normalise or rotate in float32.
_FINEST = 1e-6


def settle_padding(
    adapter: ModelAdapter,
    inner: Sequence[Tensor],
    batches: Batches,
    ranks: Ranks,
    log: Log,
    leaves_out: LeavesOut | None,
    regroup: bool | None,
    uneven: bool,
) -> None:
    """In a session, group `batches` by length and trim them, if that pays and changes no output.

    Nor may it change the gradient in the `inner` parameters, those not known to be the last layer.
    Without `leaves_out`, an output for each token rules it out. If `regroup` is False, the batches
    keep their examples; if True, they are regrouped whether or not it pays. With `uneven`, they may
    be smaller than their size.
    """
    whole, on_cpu = batches.whole, adapter.device.type == "cpu"
    if whole is None or batches.cut_matters or batches.padding_tried:
        return
    if not regroup and (whole.inputs.examples() or 0) <= 2 * _TRIAL:  # too few to repay a trial
        return
    rounded = not on_cpu or adapter.device.type in RECORDINGS
    if (padding := Padding.of(whole.inputs, batches.conventions, rounded)) is None:
        return
    a_batch = _WORTH_A_BATCH[not on_cpu]
    worth = a_batch if uneven else np.inf
    groups, given = padding.groups(batches.size, regroup is not False, worth), len(padding.lengths)
    saved = sum(len(places) * (padding.width - trim.length) for places, trim in groups)
    least = max(2 * a_batch, padding.width * max(2 * _TRIAL, _LEAST_SAVED * given))
    if saved < least and not regroup:
        return
    batches.padding_tried = True
    found = _tried(adapter, batches, padding)
    if isinstance(found, Padding) and found.by_token:
        if not (leaves_out and leaves_out((given, *found.output_shape), whole.labels)):
            found = "the outputs at the padding are needed"
    # A transformer of Hugging Face's masks its padding, whatever its weights are.
    if isinstance(found, Padding) and inner and not batches.conventions.native:
        if not _gradients_agree(adapter, inner, whole.inputs, found):
            found = "trimming it changes the gradient"
    if why := max(ranks.all_gather_object(found if isinstance(found, str) else "")):
        log.add("Data", f"texts keep their padding, because {why}", trimmed=False)
        return
    assert isinstance(found, Padding)
    batches.trim(found, regroup is not False, worth)
    log.add(
        "Data", "texts lose their padding, which a trial showed to have no effect", trimmed=True
    )


def _tried(adapter: ModelAdapter, batches: Batches, padding: Padding) -> Padding | str:
    """`padding`, with what a trial shows of the output; or the reason to leave it alone."""
    assert batches.whole is not None
    inputs = batches.whole.inputs
    # Given one short text, BigBird changes its own kind of attention for good.
    if any(vars(m).get("attention_type") == "block_sparse" for m in modules_of(adapter.model)):
        return "the model's attention depends on their length"
    if padding.may_be_indexed(inputs):
        return "another input may hold positions in it"
    if adapter.uses_batch_statistics or not (batches.is_batch_first or adapter.splits(inputs)):
        return "they may affect each other"
    try:
        with adapter.untracked():
            return _compared(adapter, inputs, padding)
    except FastlinError:
        return "the model fails on them when they are trimmed"


def _compared(adapter: ModelAdapter, inputs: Inputs, padding: Padding) -> Padding | str:
    """Run a few texts with their padding and without. A variance head's noise is compared too."""

    def run(one: Inputs) -> Tensor:
        output, noise = adapter.forward(one).detach(), adapter.noise
        return output[None] if noise is None else torch.stack((output, noise.view_as(output)))

    exact, by_token = replace(padding, rounded=False), None
    gaps, extremes = list[Tensor](), list[Tensor]()
    for number, place in enumerate(padding.telling(inputs)):
        whole = run(one := inputs.part(place, place + 1))
        for spare in range(1 if number else 1 + _SPARE):
            trim = exact.trim(np.array([place]), spare)
            wanted, found = whole, run(trim.of(one))
            if by_token is None:
                by_token = _has_positions(trim, whole, found)
            if by_token:
                wanted = wanted[:, :, trim.positions]
            if wanted.shape != found.shape or wanted.shape[1] != 1:
                return "the output's shape does not follow their length"
            if by_token:
                real = trim.real(one)[0, trim.positions].to(found.device)
                wanted, found = wanted[:, 0, real], found[:, 0, real]
            gaps.append((wanted - found).abs().flatten(1).amax(1))
        extremes += wanted[..., None].flatten(2).aminmax(dim=1)
    stub, trim = exact.stub(inputs)
    wanted, found = run(stub), run(trim.of(stub))
    if (wanted := wanted[:, :, trim.positions] if by_token else wanted).shape != found.shape:
        return "the output's shape does not follow their length"
    gaps.append((wanted - found).abs().flatten(1).amax(1))
    low, high = torch.stack(extremes).aminmax(dim=0)
    gap, size = torch.stack(gaps).amax(0), high.maximum(-low).amax(1)
    if not (gap <= max(_FINEST, adapter.tolerance(whole)) * size).all():
        return "trimming it changes the output"
    # A head of zeros would hide any change in its features, and so could coarse rounding.
    if not gap[0] < _OF_SPREAD * (high - low)[0].max():
        return "the outputs are too alike to show whether it matters"
    return replace(padding, output_shape=tuple(whole.shape[2:]), by_token=bool(by_token))


def _gradients_agree(
    adapter: ModelAdapter, parameters: Sequence[Tensor], inputs: Inputs, padding: Padding
) -> bool:
    """Weights of zero, as in the padding's own embedding, hide it from the output alone."""

    def sizes(output: Tensor) -> Tensor:
        """The norm of each parameter's gradient, for one mixture of the outputs."""
        mixture = torch.arange(output.numel(), device=output.device).cos().view(output.shape)
        found = pulled_back([output], parameters, [mixture.to(output)], retain_graph=False)
        dense = (output.new_zeros(()) if g is None else g.to_dense() for g in found)
        norms = (torch.linalg.vector_norm(gradient).float() for gradient in dense)
        return torch.stack([norm.to(output.device) for norm in norms])

    stub, trim = padding.stub(inputs)
    try:
        with torch.enable_grad():
            whole = adapter.forward(stub)
            wanted = sizes(whole[:, trim.positions] if padding.by_token else whole)
            found = sizes(adapter.forward(trim.of(stub)))
    except (FastlinError, RuntimeError):  # the pass itself will say what is wrong
        return False
    return bool((wanted - found).norm() <= max(_FINEST, adapter.tolerance(whole)) * wanted.norm())


def _has_positions(trim: Trim, whole: Tensor, trimmed: Tensor) -> bool:
    """Whether an example's outputs, (1 or 2, 1, ...), run along the axis of its tokens."""
    if (outer := trim.padding.outer) is None:
        return False
    width = trim.padding.axes[outer].width
    untouched = trim.spans[outer] == (0, width)  # as when only its encoder's input is short
    return whole.shape[2:3] == (width,) and (untouched or whole.shape != trimmed.shape)
