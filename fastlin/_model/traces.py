"""What running a model could change in it, set aside and put back."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import nn


@contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """The model in eval mode, run plainly. On any exit, it is as it was."""
    with ExitStack() as undo:
        _keep_modes(model, undo)
        _keep_tensors(model, undo)
        _silence_gradient_hooks(model, undo)
        _run_step_by_step(model, undo)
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
            if parameter.data_ptr() != data.data_ptr():  # a constraint applied in forward
                parameter.data = data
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
        undo.enter_context(torch.compiler.set_stance("force_eager"))
    undo.enter_context(torch.jit.optimized_execution(False))
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule):  # it would go on using a plan already fused
            with suppress(AttributeError, RuntimeError):
                module.forward._debug_flush_compilation_cache()  # type: ignore[attr-defined]
    # This path also zeroes padded positions, so f would depend on the chosen parameters.
    undo.callback(
        torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
    )
    torch.backends.mha.set_fastpath_enabled(False)
