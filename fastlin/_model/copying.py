"""A copy of a model that depends on the original in nothing."""

import copy
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from .parts import buffers_of, modules_of, parameters_of


def copied(model: nn.Module, *, share: bool = False) -> nn.Module:
    """A deep copy, without the graphs that pruning and the older weight_norm leave behind.

    With `share`, its dense parameters and buffers are new tensors on the same memory.
    """
    modules = modules_of(model)
    held = (value for module in modules for value in vars(module).values())
    with torch.inference_mode(False), torch.no_grad():  # TorchScript copies by cloning
        cut = {id(t): t.detach().clone() for t in held if isinstance(t, Tensor) and not t.is_leaf}
        for t in (*parameters_of(modules), *buffers_of(modules)) if share else ():
            if type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided:
                cut[id(t)] = t.data if type(t) is Tensor else nn.Parameter(t.data, t.requires_grad)
        other = copy.deepcopy(model, cut)
    for module in modules_of(other):
        tables: list[Any] = [vars(module), module._forward_hooks, module._forward_pre_hooks]
        for table in tables:
            for name, value in list(table.items()):
                table[name] = _rebound(value, cut)
    return other


def _rebound(value: Any, copies: dict[int, Any]) -> Any:
    """A function that refers to the `copies` of what `value` does, which deepcopy leaves alone.

    A hook that stores features on its model is such a function. Any other value is returned.
    """
    if not isinstance(value, FunctionType):
        return value
    if id(value) in copies:
        return copies[id(value)]
    copies[id(value)] = value  # one that refers to itself

    def mapped(held: Any) -> Any:
        return copies.get(id(held)) if id(held) in copies else _rebound(held, copies)

    def cell(old: CellType) -> CellType:
        if old == CellType() or (new := mapped(old.cell_contents)) is old.cell_contents:
            return old
        return CellType(new)

    scope, code = value.__globals__, value.__code__
    moved = {
        n: copies[id(scope[n])] for n in code.co_names if n in scope and id(scope[n]) in copies
    }
    cells, defaults = value.__closure__ or (), value.__defaults__ or ()
    new_cells, new_defaults = tuple(map(cell, cells)), tuple(map(mapped, defaults))
    pairs = zip((*cells, *defaults), (*new_cells, *new_defaults), strict=True)
    if moved or any(old is not new for old, new in pairs):
        made = FunctionType(code, scope | moved if moved else scope, None, new_defaults, new_cells)
        made.__kwdefaults__, made.__dict__ = value.__kwdefaults__, dict(vars(value))
        copies[id(value)] = made
    return copies[id(value)]
