"""Running the user's model in eval mode, one thread at a time, and leaving it as it was."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import nn

from .._runtime.errors import FastlinError
from .._runtime.threads import claim, reference_counted
from .parts import buffers_of, modules_of, parameters_of

_NOTHING = nullcontext()


def locked(model: nn.Module) -> AbstractContextManager[None]:
    """Keep fastlin's other threads from `model`, and from any model that shares a part of it.

    Even reading its flags, weights or buffers needs this, since `eval_context` changes them.
    """
    if not isinstance(model, nn.Module):
        raise FastlinError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    modules = modules_of(model)
    return claim(set(map(id, (*modules, *parameters_of(modules), *buffers_of(modules)))))


@contextmanager
def detached(device: torch.device) -> Iterator[None]:
    """Shield fastlin's own arithmetic from the caller's gradient, inference and autocast modes."""
    casting = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(
        device.type
    )
    with (
        torch.inference_mode(False) if torch.is_inference_mode_enabled() else _NOTHING,
        torch.set_grad_enabled(False),
        # A device's one autograd thread may itself be waiting for a lock that this thread holds.
        torch.autograd.set_multithreading_enabled(False),
        torch.autocast(device.type, enabled=False) if casting else _NOTHING,
    ):
        yield


@contextmanager
def eval_context(model: nn.Module, device: torch.device) -> Iterator[None]:
    """A `locked` model in eval mode, with nothing fused. On any exit, it is as it was."""
    modules = modules_of(model)
    parameters = parameters_of(modules)
    with detached(device), ExitStack() as undo:
        # An override of `train` may do more than set the flag.
        switches = any(m.training or _has_own_modes(type(m)) for m in modules)
        if switches:
            _keep_modes(modules, undo)
        _keep_tensors(modules, parameters, undo)
        _silence_gradient_hooks(modules, parameters, undo)
        _run_step_by_step(modules, undo)
        if device.type == "cuda":
            undo.enter_context(_no_cudnn_attention())
        if switches:
            model.eval()
        yield


def _has_own_modes(kind: type[nn.Module]) -> bool:
    return kind.train is not nn.Module.train or kind.eval is not nn.Module.eval


def _keep_modes(modules: list[nn.Module], undo: ExitStack) -> None:
    modes = [(module, module.training) for module in modules]

    @undo.callback
    def restore() -> None:
        for module, mode in modes:
            if module.training != mode:
                module.train(mode)  # an override may do more than set the flag
        for module, mode in modes:  # a shared module follows whichever parent came last
            if module.training != mode:
                module.training = mode


def _keep_tensors(modules: list[nn.Module], own: list[nn.Parameter], undo: ExitStack) -> None:
    parameters = [(p, p.requires_grad, p.data) for p in own]
    buffers = [(m._buffers, dict(m._buffers.items())) for m in modules if m._buffers]
    # An embedding with max_norm rescales its own weight as it is read.
    tables = nn.Embedding, nn.EmbeddingBag
    rescaled = [m.weight for m in modules if isinstance(m, tables) and m.max_norm]
    once = {id(t): t for t in (*buffers_of(modules), *rescaled)}
    values = [(t, t.detach().clone()) for t in once.values() if t.layout == torch.strided]

    @undo.callback
    def restore() -> None:
        for parameter, flag, data in parameters:
            if parameter.requires_grad != flag:
                parameter.requires_grad_(flag)
            if data.layout == torch.strided and parameter.data_ptr() != data.data_ptr():
                parameter.data = data  # a constraint was applied in forward
        for held, before in buffers:
            for name, buffer in before.items():
                held[name] = buffer
        for tensor, value in values:
            if not torch.equal(tensor, value):
                tensor.data = tensor.data.resize_as_(value).copy_(value)


def _silence_gradient_hooks(
    modules: list[nn.Module], parameters: list[nn.Parameter], undo: ExitStack
) -> None:
    """Hooks that clip or mask gradients belong to training, and would falsify the Jacobian."""
    tables: list[Any] = [parameter._backward_hooks for parameter in parameters]
    for module in modules:
        tables += module._backward_hooks, module._backward_pre_hooks
    for hooks in tables:
        if hooks:
            undo.callback(hooks.update, dict(hooks))
            hooks.clear()


def _run_step_by_step(modules: list[nn.Module], undo: ExitStack) -> None:
    """Keep torch from fusing the pass into one step, in which no layer can be told from another."""
    if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled, and importing it is slow
        undo.enter_context(_eager())
    undo.enter_context(torch.jit.optimized_execution(False))
    for module in modules:
        if isinstance(module, torch.jit.ScriptModule):  # it would go on using a plan already fused
            with suppress(AttributeError, RuntimeError):
                module.forward._debug_flush_compilation_cache()  # type: ignore[attr-defined]
    undo.enter_context(_no_attention_fast_path())


_eager = reference_counted(lambda: torch.compiler.set_stance("force_eager"))


@reference_counted
@contextmanager
def _no_attention_fast_path() -> Iterator[None]:
    """That path also zeroes padded positions, so f would depend on the chosen parameters."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


@reference_counted
@contextmanager
def _no_cudnn_attention() -> Iterator[None]:
    """cuDNN builds a plan for each length of sequence, which takes far longer than a pass."""
    enabled = torch.backends.cuda.cudnn_sdp_enabled()
    try:
        torch.backends.cuda.enable_cudnn_sdp(False)
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(enabled)
