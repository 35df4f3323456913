"""Running the user's model in eval mode, one thread at a time, and leaving it as it was."""

import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from operator import attrgetter

import torch
from torch import Tensor, nn
from torch.backends import cuda, mha

from .._runtime.scratch import piece_on
from .._runtime.threads import reference_counted, while_claimed
from .._runtime.undo import Undo
from .columns import is_continuous
from .parts import TABLES, Kinds, buffers_of, kinds_of, locked_modules, modules_of, parameters_of
from .recomputation import keep_graphs

_TRAINING, _BUFFERS = attrgetter("training"), attrgetter("_buffers")
_HOOKS, _PRE_HOOKS = attrgetter("_backward_hooks"), attrgetter("_backward_pre_hooks")
_REQUIRES_GRAD, _DATA = attrgetter("requires_grad"), attrgetter("data")
_GRAD_ON = partial(torch._C._set_grad_enabled, True)
#: On a CPU, a buffer with more entries than this is compared alone.
_LARGE_BUFFER = 1 << 16


def detached(device: torch.device) -> Undo:
    """Shield fastlin's own arithmetic from the caller's gradient, inference and autocast modes.

    It takes effect at once, so call it only in a `with` statement.
    """
    undo = Undo()
    if torch.is_inference_mode_enabled():
        undo.enter(torch.inference_mode(False))
    if torch.is_grad_enabled():
        undo.append(_GRAD_ON)
        torch._C._set_grad_enabled(False)
    # A device's one autograd thread may itself be waiting for a lock that this thread holds.
    if (kind := device.type) != "cpu":
        undo.enter(torch.autograd.set_multithreading_enabled(False))
    if (kind == "cpu" or torch.amp.is_autocast_available(kind)) and torch.is_autocast_enabled(kind):
        undo.enter(torch.autocast(kind, enabled=False))
    return undo


@contextmanager
def eval_context(
    model: nn.Module, device: torch.device, followed: Collection[Tensor] | None = None
) -> Iterator[None]:
    """A `locked` model in eval mode, `detached`, with nothing fused. On any exit, it is as it was.

    If `followed` is given, only those parameters require grad.
    """
    with detached(device) as undo:
        enter_eval(locked_modules(model) or modules_of(model), device, followed, undo)
        yield


def enter_eval(
    modules: list[nn.Module], device: torch.device, followed: Collection[Tensor] | None, undo: Undo
) -> None:
    """Add to `detached` the rest of `eval_context`, for the model that has these `modules`."""
    parameters, kinds = parameters_of(modules), kinds_of(modules)

    def restore(flags: list[bool], values: list[Tensor]) -> None:
        nonlocal followed
        followed = list(filter(_REQUIRES_GRAD, parameters))  # in case it is only being lent
        for parameter, flag, data in zip(parameters, flags, values, strict=True):
            if parameter.requires_grad != flag:
                parameter.requires_grad_(flag)
            if data.layout == torch.strided and parameter.data_ptr() != data.data_ptr():
                parameter.data = data  # a constraint was applied in forward

    def prepare(undo: Undo) -> None:
        if switches := kinds.own_modes or any(map(_TRAINING, modules)):
            _keep_modes(modules, undo)
        if kinds.tables or any(map(_BUFFERS, modules)):
            _keep_buffers(modules, undo)
        # Hooks that clip or mask gradients belong to training, and would falsify the Jacobian.
        tables = *map(_HOOKS, parameters), *map(_HOOKS, modules), *map(_PRE_HOOKS, modules)
        for hooks in filter(None, tables):
            undo.append(partial(hooks.update, dict(hooks)))
            hooks.clear()
        undo.append(partial(restore, [*map(_REQUIRES_GRAD, parameters)], [*map(_DATA, parameters)]))
        if switches:
            modules[0].eval()
        if followed is not None:
            follow_only(followed, parameters)

    _run_step_by_step(modules, kinds, undo)
    if device.type == "cuda":
        _no_cudnn_attention(undo)
    while_claimed(prepare, undo)


def follow_only(followed: Collection[Tensor], parameters: list[nn.Parameter]) -> None:
    """Among `parameters`, make those in `followed` require grad, and no others."""
    ids = set(map(id, followed))
    for parameter in parameters:
        wanted = id(parameter) in ids
        if parameter.requires_grad != wanted and (not wanted or is_continuous(parameter)):
            parameter.requires_grad_(wanted)


def _keep_modes(modules: list[nn.Module], undo: Undo) -> None:
    modes = [(module, module.training) for module in modules]

    @undo.append
    def restore() -> None:
        for module, mode in modes:
            if module.training != mode:
                module.train(mode)  # an override may do more than set the flag
        for module, mode in modes:  # a shared module follows whichever parent came last
            if module.training != mode:
                module.training = mode


def _keep_buffers(modules: list[nn.Module], undo: Undo) -> None:
    """Small buffers are copied and compared together, since each comparison stalls a GPU."""
    held = [(m._buffers, dict(m._buffers.items())) for m in modules if m._buffers]
    # An embedding with max_norm rescales its own weight as it is read.
    rescaled = [m.weight for m in modules if isinstance(m, TABLES) and m.max_norm]
    groups: dict[object, list[Tensor]] = defaultdict(list)
    for key, t in {id(t): t for t in (*buffers_of(modules), *rescaled)}.items():
        if t.layout == torch.strided:
            plain = type(t) is Tensor and not t.is_quantized
            small = plain and t.numel() <= piece_on(t.device, _LARGE_BUFFER)
            groups[(t.dtype, t.device) if small else key].append(t)
    forms = attrgetter("shape", "dtype")
    copies = [(group, [*map(forms, group)], _joined(group).clone()) for group in groups.values()]

    @undo.append
    def restore() -> None:
        for buffers, before in held:
            for name, buffer in before.items():
                buffers[name] = buffer
        for group, had, copy in copies:
            if [*map(forms, group)] == had and torch.equal(_joined(group), copy):
                continue
            values = copy.split([shape.numel() for shape, _ in had]) if group[1:] else [copy]
            for tensor, value, (shape, _) in zip(group, values, had, strict=True):
                if not torch.equal(tensor, value := value.reshape(shape)):
                    tensor.data = tensor.data.resize_as_(value).copy_(value)


def _joined(tensors: list[Tensor]) -> Tensor:
    """The entries of `tensors` in one vector; or a lone tensor as it is."""
    return torch._C._nn.flatten_dense_tensors(tensors) if tensors[1:] else tensors[0].detach()


def _run_step_by_step(modules: list[nn.Module], kinds: Kinds, undo: Undo) -> None:
    """Keep torch from fusing the pass into one step, in which no layer can be told from another."""
    keep_graphs(undo)
    if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled, and importing it is slow
        _eager(undo)
    switch_off(torch._C._get_graph_executor_optimize, torch._C._set_graph_executor_optimize, undo)
    for module in modules if kinds.scripted else ():
        if isinstance(module, torch.jit.ScriptModule):  # it would go on using a plan already fused
            with suppress(AttributeError, RuntimeError):
                module.forward._debug_flush_compilation_cache()  # type: ignore[attr-defined]
    if kinds.attention:
        _no_attention_fast_path(undo)


def switch_off(get: Callable[[], bool], put: Callable[[bool], object], undo: Undo) -> None:
    """Until `undo` ends, turn off the flag that `get` reads and `put` writes."""
    undo.append(partial(put, get()))
    put(False)


_eager = reference_counted(lambda undo: undo.enter(torch.compiler.set_stance("force_eager")))
#: The fast path zeroes padded positions, so the output would depend on what requires grad.
_no_attention_fast_path = reference_counted(
    partial(switch_off, mha.get_fastpath_enabled, mha.set_fastpath_enabled)
)
#: cuDNN builds a plan for each length of sequence, which takes far longer than a pass.
_no_cudnn_attention = reference_counted(
    partial(switch_off, cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp)
)
