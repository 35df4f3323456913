"""Running a sweep beneath autograd, whose bookkeeping is much of the cost of a small operation.

Even without gradients, torch notes every view's base and counts every write. A sweep needs neither.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import ParamSpec, TypeVar

import torch
from torch._C import DispatchKey, _SetExcludeDispatchKeyGuard

P = ParamSpec("P")
R = TypeVar("R")


def untracked() -> AbstractContextManager[object]:
    """Under a dispatch mode it does nothing, so that the mode sees the usual operators."""
    if torch._C._len_torch_dispatch_stack():
        return nullcontext()
    return torch._C._AutoDispatchBelowADInplaceOrView()


def tracked(function: Callable[P, R]) -> Callable[P, R]:
    """Wrap a `function` that calls autograd's nodes, which may rerun a checkpoint's layers."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with (
            _SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False),
            _SetExcludeDispatchKeyGuard(DispatchKey.AutogradOther, False),
            _SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False),
        ):
            return function(*args, **kwargs)

    return call
