"""The arguments that a model's `forward` takes."""

import dis
import inspect
import re
from typing import Any, NamedTuple

from torch import nn

#: Where `torch.compile`, activation checkpointing and Fabric hold their module.
_WRAPPED = "_orig_mod", "_checkpoint_wrapped_module", "_forward_module"
#: The names of arguments that take labels, for a model to compute its own loss.
_OF_LABELS = re.compile(r"gts?|gt_.*|.*(label|target|box|annotation).*")
_OF_MAPPINGS = re.compile(r"(<class ')?[\w.]*(dict|mapping)\b", re.IGNORECASE)
_PARALLEL = nn.DataParallel, nn.parallel.DistributedDataParallel


def _innermost(model: Any) -> Any:
    """The module inside any wrappers that pass their calls on as they are."""
    if isinstance(model, _PARALLEL):
        return _innermost(model.module)
    if hasattr(type(model), "get_base_model"):  # PEFT's
        return _innermost(model.get_base_model())
    inner = next((model._modules[name] for name in _WRAPPED if name in model._modules), None)
    return model if inner is None else _innermost(inner)


def _uses(forward: Any, name: str) -> bool:
    """Whether the body of `forward`, or a decorator of it, may read its argument `name`."""
    if hasattr(forward, "__wrapped__") or not hasattr(forward, "__code__"):
        return True
    values = (step.argval for step in dis.get_instructions(forward.__code__))
    read = {one for value in values for one in (value if type(value) is tuple else (value,))}
    return bool(read & {name, "locals", "vars"})


def _entries(forward: Any, argument: inspect.Parameter) -> tuple[str, ...] | None:
    """The keys that `forward` is seen to read of an `argument`; or None if that is no mapping."""
    code, keys = getattr(inspect.unwrap(forward), "__code__", None), []
    steps = [
        step for step in (dis.get_instructions(code) if code else ()) if "EXT" not in step.opname
    ]
    for load, second, third in zip(steps, steps[1:], steps[2:], strict=False):
        name = load.argval[-1] if "_LOAD_FAST" in load.opname else load.argval
        if name == argument.name and re.search("LOAD_(FAST|DEREF)", load.opname):
            if third.opname == "BINARY_SUBSCR" or third.argrepr == "[]":
                keys.append(second)
            elif second.argval == "get":
                keys.append(third)
    found = tuple(k.argval for k in keys if k.opname == "LOAD_CONST" and isinstance(k.argval, str))
    return found if found or _OF_MAPPINGS.match(str(argument.annotation)) else None


def _are_torchs(*functions: Any) -> bool:
    return all((getattr(one, "__module__", None) or "").startswith("torch.") for one in functions)


def _changes_calls(model: Any) -> bool:
    """Whether code of the user's own gets the model's keywords before `forward` does."""
    hooks = [model._forward_pre_hooks[at] for at in model._forward_pre_hooks_with_kwargs]
    return not _are_torchs(type(model).__call__, *hooks)


def _decorators_arguments(forward: Any) -> list[str]:
    """The arguments that decorators of `forward` name, which need not be the ones they pass on."""
    if not hasattr(forward, "__wrapped__"):
        return []
    own, code = [], getattr(forward, "__code__", None)
    if code is not None:
        placed = code.co_argcount
        own = list(code.co_varnames[min(1, placed) : placed + code.co_kwonlyargcount])
    return own + _decorators_arguments(forward.__wrapped__)


def _is_input(argument: inspect.Parameter) -> bool:
    if argument.default is argument.empty:
        return True
    return not (isinstance(argument.default, bool | str) or _OF_LABELS.fullmatch(argument.name))


class Signature(NamedTuple):
    """The default is that of `forward(*args, **kwargs)`, of which nothing can be assumed."""

    names: tuple[str, ...] = ()
    #: The arguments that have no default.
    required: tuple[str, ...] = ()
    #: How many arguments may be given by position, or None for any number.
    positional: int | None = None
    #: Whether it accepts keywords other than `names`, and whether those may be its inputs.
    takes_any: bool = True
    reads_any: bool = True
    #: Whether a second argument by position may be an input, and not labels or a switch.
    takes_two: bool = True
    #: If its one input is a mapping, those of the keys that it is seen to read.
    entries: tuple[str, ...] | None = None

    @classmethod
    def of(cls, model: nn.Module) -> "Signature":
        forward = (inner := _innermost(model)).forward
        if (schema := getattr(forward, "schema", None)) is not None:  # TorchScript's
            arguments = [one for one in schema.arguments if one.name != "self"]
            required = tuple(one.name for one in arguments if not one.has_default_value())
            names = tuple(one.name for one in arguments)
            return cls(names, required, len(names), False, False, len(names) > 1)
        try:
            given = inspect.signature(forward).parameters.values()
        except (TypeError, ValueError):
            return cls()
        named = [p for p in given if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        names, outer = tuple(p.name for p in named), _decorators_arguments(forward)
        if _changes_calls(inner) or (outer and tuple(outer) != names):
            return cls(tuple(dict.fromkeys((*names, *outer))))
        rest = next((p.name for p in given if p.kind == p.VAR_KEYWORD), None)
        endless = any(p.kind == p.VAR_POSITIONAL for p in given)
        placed = [p for p in named if p.kind != p.KEYWORD_ONLY]
        required = tuple(p.name for p in named if p.default is p.empty)
        if not _are_torchs(*inner._forward_pre_hooks.values()):  # which may add or join arguments
            required, endless = required[:1], True
        return cls(
            names,
            required,
            None if endless else len(placed),
            rest is not None,
            rest is not None and not hasattr(inner, "can_generate") and _uses(forward, rest),
            any(map(_is_input, placed[1:2])) or endless,
            _entries(forward, placed[0]) if placed and required == names[:1] else None,
        )

    @property
    def takes_labels(self) -> bool:
        return any(map(_OF_LABELS.fullmatch, self.names))

    @property
    def inputs(self) -> tuple[str, ...]:
        """The keys of a batch that are known to be for the model."""
        return self.names + (self.entries or ())

    def may_read(self, key: object) -> bool:
        """Whether a keyword of this name may be one of the model's inputs."""
        return self.reads_any or key in self.inputs

    def unfilled(self, keys: Any) -> list[str]:
        """The arguments that a call with these keywords would lack."""
        if self.required or self.reads_any or any(name in keys for name in self.names):
            return [name for name in self.required if name not in keys]
        return list(self.names[:1])
