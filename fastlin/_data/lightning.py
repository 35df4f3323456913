"""Lightning's data modules, as the loader that each call needs. The library is not imported."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader

from .._runtime.errors import FastlinError, summary
from .collate import with_batches
from .samplers import bare

Split = Literal["train", "val", "test", "predict"]

_STAGES = {"train": "fit", "val": "fit", "test": "test", "predict": "predict"}
_BATCH_HOOKS = "on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"


def is_data_module(data: object) -> bool:
    return hasattr(type(data), "train_dataloader") and hasattr(type(data), "prepare_data")


def _defines(owner: Any, hook: str) -> bool:
    """Whether `owner` has a `hook` other than Lightning's default."""
    module = getattr(getattr(owner, hook, None), "__module__", None)
    return module is not None and not module.endswith("core.hooks")


def _only(loaders: Any, hook: str) -> Any:
    parts = list(loaders.values()) if isinstance(loaders, Mapping) else loaders
    if not (isinstance(parts, list | tuple) and any(isinstance(p, DataLoader) for p in parts)):
        return loaders
    if len(parts) > 1:
        raise FastlinError(f"The data module's {hook}() gives {len(parts)} loaders. Pass one.")
    return parts[0]


def _loader(module: Any, split: Split) -> Any:
    """The loader of that split. A second `setup` might draw another, so it is a last resort."""
    hook = f"{split}_dataloader"
    with suppress(AttributeError, LookupError, TypeError, ValueError, AssertionError):
        loader = _only(getattr(module, hook)(), hook)
        if getattr(loader, "dataset", loader) is not None:
            return loader
    module.prepare_data()
    module.setup(_STAGES[split])
    return _only(getattr(module, hook)(), hook)


def _through_hooks(owners: list[Any], device: torch.device, batch: Any) -> Any:
    """`batch` after each owner's hook, as a `Trainer` would hand it to the model."""
    for hook, owner in zip(_BATCH_HOOKS, owners, strict=True):
        try:
            batch = getattr(owner, hook)(batch, *[device] * ("device" in hook), 0)
        except AttributeError as error:
            raise FastlinError(
                f"{type(owner).__name__}.{hook} failed outside a Trainer ({summary(error)}). Pass "
                "a loader whose batches are ready for the model."
            ) from error
    return batch


def loader_of(module: Any, split: Split, model: torch.nn.Module) -> Any:
    """A data module's loader of that `split`. Without one to predict on, it is the test set's."""
    wanted: list[Split] = [split, "test"] if split == "predict" else [split]
    found = next((name for name in wanted if _defines(module, f"{name}_dataloader")), None)
    if found is None:
        hooks = " or ".join(f"{name}_dataloader" for name in wanted)
        raise FastlinError(f"The data module has no {hooks}. Add one, or pass the data itself.")
    loader = bare(_loader(module, found))
    owners = [
        model if _defines(model, hook) and not _defines(module, hook) else module
        for hook in _BATCH_HOOKS
    ]
    if not any(map(_defines, owners, _BATCH_HOOKS)):
        return loader
    prepared = partial(_through_hooks, owners, next(model.parameters()).device)
    if isinstance(loader, DataLoader):
        return with_batches(loader, prepared)
    return map(prepared, loader) if isinstance(loader, Iterator) else list(map(prepared, loader))
