"""Running the user's model in eval mode, one thread at a time, and leaving it as it was."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import nn

from .._runtime.errors import FastlinError
from .._runtime.threads import claim, reference_counted


def locked(model: nn.Module) -> AbstractContextManager[None]:
    """Keep fastlin's other threads from `model`, and from any model that shares a part of it.

    Even reading its flags, weights or buffers needs this, since `eval_context` changes them.
    """
    if not isinstance(model, nn.Module):
        raise FastlinError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    parts: list[object] = []
    for module in model.modules():
        parts += module, *module._parameters.values(), *module._buffers.values()
    return claim({id(part) for part in parts if part is not None})


@contextmanager
def detached(device: torch.device) -> Iterator[None]:
    """Shield fastlin's own arithmetic from the caller's gradient, inference and autocast modes."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        # A device's one autograd thread may itself be waiting for a lock that this thread holds.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if torch.amp.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


@contextmanager
def eval_context(model: nn.Module, device: torch.device) -> Iterator[None]:
    """A `locked` model in eval mode, with nothing fused. On any exit, it is as it was."""
    with detached(device), ExitStack() as undo:
        _keep_modes(model, undo)
        _keep_tensors(model, undo)
        _silence_gradient_hooks(model, undo)
        _run_step_by_step(model, undo)
        if device.type == "cuda":
            undo.enter_context(_no_cudnn_attention())
        model.eval()
        yield


def _keep_modes(model: nn.Module, undo: ExitStack) -> None:
    modes = [(module, module.training) for module in model.modules()]

    @undo.callback
    def restore() -> None:
        for module, mode in modes:
            if module.training != mode:
                module.train(mode)  # an override may do more than set the flag
        for module, mode in modes:  # a shared module follows whichever parent came last
            module.training = mode


def _keep_tensors(model: nn.Module, undo: ExitStack) -> None:
    modules = list(model.modules())
    parameters = [(p, p.requires_grad, p.data) for p in model.parameters()]
    buffers = [(module._buffers, dict(module._buffers.items())) for module in modules]
    # An embedding with max_norm rescales its own weight as it is read.
    tables = nn.Embedding, nn.EmbeddingBag
    rescaled = [m.weight for m in modules if isinstance(m, tables) and m.max_norm]
    dense = (t for t in (*model.buffers(), *rescaled) if t.layout == torch.strided)
    values = [(t, t.detach().clone()) for t in dense]

    @undo.callback
    def restore() -> None:
        for parameter, flag, data in parameters:
            parameter.requires_grad_(flag)
            if data.layout == torch.strided and parameter.data_ptr() != data.data_ptr():
                parameter.data = data  # a constraint was applied in forward
        for held, before in buffers:
            for name, buffer in before.items():
                held[name] = buffer
        for tensor, value in values:
            if not torch.equal(tensor, value):
                tensor.data = tensor.data.resize_as_(value).copy_(value)


def _silence_gradient_hooks(model: nn.Module, undo: ExitStack) -> None:
    """Hooks that clip or mask gradients belong to training, and would falsify the Jacobian."""
    tables: list[Any] = [parameter._backward_hooks for parameter in model.parameters()]
    for module in model.modules():
        tables += module._backward_hooks, module._backward_pre_hooks
    for hooks in tables:
        if hooks:
            undo.callback(hooks.update, dict(hooks))
            hooks.clear()


def _run_step_by_step(model: nn.Module, undo: ExitStack) -> None:
    """Keep torch from fusing the pass into one step, in which no layer can be told from another."""
    if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled, and importing it is slow
        undo.enter_context(_eager())
    undo.enter_context(torch.jit.optimized_execution(False))
    for module in model.modules():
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
