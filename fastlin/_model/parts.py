"""A model's modules and tensors, listed several times faster than torch's generators do it."""

from collections.abc import Iterable

from torch import Tensor, nn


def modules_of(model: nn.Module) -> list[nn.Module]:
    """`model.modules()`, in the same order."""
    found: dict[int, nn.Module] = {}
    stack: list[nn.Module | None] = [model]
    while stack:
        if (module := stack.pop()) is not None and id(module) not in found:
            found[id(module)] = module
            if module._modules:
                stack += reversed(list(module._modules.values()))
    return list(found.values())


def parameters_of(modules: Iterable[nn.Module]) -> list[nn.Parameter]:
    """The modules' own parameters. A tied one comes once for each that holds it."""
    return [p for module in modules for p in module._parameters.values() if p is not None]


def buffers_of(modules: Iterable[nn.Module]) -> list[Tensor]:
    return [t for module in modules for t in module._buffers.values() if t is not None]
