"""Which ranks share a call, and for how long.

With `group=`, they share every call. Without it, a `DistributedSampler` or a
`DistributedDataParallel` suggests a group, whose ranks share just the one call, if all make it.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .._data.samplers import replicas_of
from .._forms import Empirical, Form
from .._model import device_of, fingerprint, locked
from .._model.parallel import data_parallel, share_buffers, unwrapped
from .._predict import Predictor
from .._runtime import memory, roll_call
from .._runtime.digest import digest
from .._runtime.errors import FastlinError, warn
from .._runtime.ranks import Ranks

_ALONE = "so this rank works alone, on all the data that its loader or data set holds"


def _suggested(model: nn.Module, replicas: int) -> Any:
    """The group of several ranks that the model, or else a sampler's `replicas`, belongs to."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    if (wrapper := data_parallel(model)) is not None:
        group: Any = wrapper.process_group
    else:
        group = dist.group.WORLD if replicas == dist.get_world_size() else None
    return group if group is not None and dist.get_world_size(group) > 1 else None


def _join(ranks: Ranks, group: Any, call: str, model: nn.Module) -> None:
    if not roll_call.all_present(group, call):
        ranks.stays_alone = True
        warn(
            f"some ranks did not call {call} within {roll_call.PATIENCE:g} seconds, {_ALONE}. To "
            "wait for them, pass group=torch.distributed.group.WORLD. To work alone at once, pass "
            "neither a DistributedDataParallel nor a loader with a DistributedSampler."
        )
        return
    try:
        ranks.join(group, device_of(model))
    except FastlinError as error:
        warn(f"the ranks cannot exchange results, {_ALONE}. {error}")


@contextmanager
def _together(
    ranks: Ranks, call: str, model: nn.Module, replicas: int, state: Callable[[], object]
) -> Iterator[None]:
    """Ranks that would have to be asked to join do so only if they have the same `state`."""
    group = None if ranks.given or ranks.stays_alone else _suggested(model, replicas)
    with locked(unwrapped(model)):
        try:
            if group is not None:
                _join(ranks, group, call, model)
            ranks.assert_same({"use of a DistributedSampler": replicas > 1})
            with ranks.watching(replicas > 1 or group is not None):
                share_buffers(model, ranks)
                compared = group is not None and replicas > 1 and ranks.size > 1
                differ = compared and len(set(ranks.all_gather_object(digest([state()])))) > 1
            if differ:
                ranks.leave()
                warn(
                    f"the ranks differ in their weights, their buffers or what they have fitted, "
                    f"{_ALONE}. For batch norms to be made alike, pass the DistributedDataParallel "
                    "itself."
                )
            with ranks.watching(replicas > 1 or group is not None):
                yield
        finally:
            if group is not None:
                ranks.leave()


@contextmanager
def starting(call: str, model: nn.Module, group: Any, *data: Any) -> Iterator[Ranks]:
    """Lock the model, and give the ranks that share a new posterior's or guard's `data`."""
    ranks, replicas = Ranks(group, device_of(model)), max(map(replicas_of, data), default=0)
    with _together(ranks, call, model, replicas, lambda: fingerprint(model)):
        yield ranks


def going_on(
    call: str, predictor: Predictor, state: Callable[[], object], *data: Any
) -> AbstractContextManager[None]:
    """Share a later call. `state` gives all that the posterior or the guard holds."""
    bound, replicas = predictor.bound, max(map(replicas_of, data))
    joins = replicas > 1 and predictor.form.shard.split == "examples"
    if bound.ranks.size == 1 and not joins:
        return nullcontext()
    if bound.ranks.size == 1:
        with locked(bound.model):
            predictor.bind()  # so that all start alike, even if only some have made a call alone
    return _together(bound.ranks, call, bound.model, replicas, state)


def held_by_each(form: Form) -> Form:
    """`form`, with all its samples on every rank, unless those will share every later call too."""
    shard, held = form.shard, form.distribution
    if shard.ranks.given or not (shard.by_samples or shard.by_columns):
        return form
    assert isinstance(held, Empirical)
    needed, free = 2 * shard.ranks.size * held.offsets.nbytes, memory.available(held.offsets.device)
    remedy = "Pass group=torch.distributed.group.WORLD, which leaves them divided among the ranks"
    shard.ranks.run_each(lambda: memory.require(needed, free, "Gathering the samples", remedy))
    offsets = shard.all_samples(held.offsets)
    if shard.by_columns:
        parts = shard.ranks.all_gather(offsets).unbind()
        offsets = torch.cat(parts, 1)[:, : held.size].contiguous()
    whole = replace(held, offsets=offsets, shard=replace(shard, split="examples"))
    return Form(form.subspace, whole)
