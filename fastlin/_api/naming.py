"""Settling whether a fit's outputs have names, and which."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar, cast

from .._data import Batches, quoted
from .._likelihood import Logits, TaskLikelihood, named, rms
from .._likelihood.tasks import read_ahead
from .._model import Readout
from .._runtime.arguments import real
from .._runtime.errors import FastlinError
from .._runtime.ranks import Ranks

L = TypeVar("L", bound=TaskLikelihood)


def with_names(
    likelihood: L, readout: Readout, batches: Batches, ranks: Ranks
) -> tuple[L, Readout]:
    """Name the outputs as `output` or `labels` lists them, or by a regression's labels' keys."""
    listed = batches.conventions.roles.label_names
    if not (names := readout.names or listed) and isinstance(likelihood, Logits):
        return likelihood, readout

    def channels() -> dict[str, list[int]]:
        if (first := batches.peek(1)[0]).unread and likelihood.has_targets:
            raise FastlinError(first.unread)  # they may be a mapping that was meant to give names
        return named.channels_in(read_ahead(batches) if names or first.layout else ())

    _, found = ranks.run_each(channels, dict)
    seen = sorted(set().union(*found))
    if not (names := names or tuple(seen)):
        return likelihood, readout
    if batches.fixed and (lacking := [name for name in listed if name not in seen]):
        raise FastlinError(f"`labels` lists {quoted(lacking)}, which no batch has. Check the keys.")
    widths = {name: {width for one in found for width in one.get(name, ())} for name in names}
    own = {name: max(1, *each) if len(each) == 1 else 1 for name, each in widths.items()}
    result = named.with_names(replace(likelihood, scales=replace(likelihood.scales, names=own)))
    if likelihood.class_axis is not None or likelihood.scales.noise is not None:
        raise FastlinError(
            f"The outputs have the names {quoted(names)}, each with its own shape, so neither "
            "class_axis nor a tensor noise_std applies. Give noise_std as a mapping of numbers."
        )
    return cast(L, result), replace(readout, names=names)


def noise_by_name(noise_std: Any) -> dict[str, float] | None:
    """The user's `noise_std`, checked, if it is a mapping."""
    if not isinstance(noise_std, Mapping):
        return None
    if not noise_std:
        raise FastlinError("noise_std must be a number for each named output, and not empty.")
    return {str(name): real(f"noise_std[{name!r}]", std) for name, std in noise_std.items()}


def with_noise_by_name(likelihood: L, noise_std: Mapping[str, float]) -> tuple[L, float]:
    """Return `likelihood` with each name's factor on the noise, and the noise for a solver."""
    noise = named.given_by_name(noise_std, likelihood.scales.names)
    scales = replace(likelihood.scales, noise=noise / rms(noise), given=True)
    return replace(likelihood, scales=scales), rms(noise)
