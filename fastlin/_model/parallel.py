"""Taking a model out of `DistributedDataParallel`, whose forward pass talks to the other ranks."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._runtime.digest import digest
from .._runtime.errors import FastlinError
from .._runtime.ranks import Ranks
from .parts import modules_of

#: Where `torch.compile` and Lightning Fabric keep the module that they wrap.
_WRAPPED = "_orig_mod", "_forward_module"


def data_parallel(model: object) -> DistributedDataParallel | None:
    """The `DistributedDataParallel` that `model` is, or is a wrapper of."""
    while isinstance(model, nn.Module) and not isinstance(model, DistributedDataParallel):
        model = next((model._modules[name] for name in _WRAPPED if name in model._modules), None)
    return model if isinstance(model, DistributedDataParallel) else None


def unwrapped(model: nn.Module) -> nn.Module:
    """`model` without a `DistributedDataParallel` round it."""
    wrapper = data_parallel(model)
    return model if wrapper is None else wrapper.module


def refuse_data_parallel(model: nn.Module) -> None:
    if any(isinstance(module, DistributedDataParallel) for module in modules_of(model)):
        raise FastlinError(
            "The model is or holds a DistributedDataParallel, whose forward pass waits for the "
            "other ranks. Put that wrapper's .module in its place."
        )


def share_buffers(model: nn.Module, ranks: Ranks) -> None:
    """Give every rank the first one's buffers, if the wrapper's own next forward pass would.

    A training step leaves each rank's batch norms with the statistics of its own last batch.
    """
    wrapper = data_parallel(model)
    if wrapper is None or ranks.size == 1 or not wrapper.broadcast_buffers:
        return
    ignored = wrapper.parameters_to_ignore
    buffers = [buffer for name, buffer in wrapper.module.named_buffers() if name not in ignored]
    ranks.assert_same({"buffers' shapes": [buffer.shape for buffer in buffers]})
    if len(set(ranks.all_gather_object(digest(buffers)))) > 1:
        first = ranks.broadcast(buffers, 0)
        with torch.no_grad():
            for buffer, value in zip(buffers, first if ranks.rank else (), strict=False):
                buffer.copy_(value)
