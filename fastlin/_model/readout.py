"""Reading the output, and a variance head's noise, from whatever the model returns."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from .._data import NamedParts, is_names, quoted
from .._data.arrays import plain
from .._runtime.errors import FastlinError
from .packing import Packing

#: A key or an attribute, an index, or a function of the model's return value.
Selector = str | int | Callable[[Any], Tensor]

#: What Hugging Face's models and torchvision's segmentation models call their main output.
_USUAL_NAMES = "logits", "out"


def _parts(returned: Any) -> Mapping[Any, Any]:
    """The entries or the attributes of a return value."""
    if isinstance(returned, Mapping):
        return returned
    if isinstance(returned, tuple | list):
        return dict(zip(getattr(returned, "_fields", range(len(returned))), returned, strict=True))
    return getattr(returned, "__dict__", {})


def _is_output(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _described(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of {value.dtype} and shape {tuple(value.shape)}"
    names = [repr(name) for name, part in _parts(value).items() if _is_output(part)]
    return f"a {type(value).__name__}" + f" with tensors at {', '.join(names[:8])}" * bool(names)


def _named(returned: Any, name: str) -> Any:
    return returned.get(name) if isinstance(returned, Mapping) else getattr(returned, name, None)


def _called(function: Callable[[Any], Any], returned: Any, argument: str) -> Any:
    try:
        return function(returned)
    except (RuntimeError, TypeError, ValueError, LookupError, AttributeError) as error:
        raise FastlinError(
            f"`{argument}` failed on what the model returned, {_described(returned)} "
            f"({type(error).__name__}: {error}). It is given the whole return value."
        ) from error


@dataclass(frozen=True)
class Readout:
    """`fit`'s `output`, and its `noise_std` if that is a function."""

    output: Selector | None = None
    noise: Callable[[Any], Any] | None = None
    #: The outputs' names, sorted, if they are fitted by name. `output` then picks what holds them.
    names: tuple[str, ...] = ()
    #: For a `task` function: how several tensors are joined, if no one of them is the output.
    packing: Packing | None = None

    @classmethod
    def given(cls, output: Any, noise_std: Any) -> "Readout":
        """From `fit`'s arguments, whose `output` may be a list of names."""
        noise = noise_std if callable(noise_std) else None
        if is_names(output):
            return cls(None, noise, tuple(sorted(set(output))))
        return cls(output, noise)

    def __post_init__(self) -> None:
        named = isinstance(self.output, str | int) and not isinstance(self.output, bool)
        if not (self.output is None or named or callable(self.output)):
            raise FastlinError(
                "output must be a key, an attribute's name, an index, or a function of what the "
                f"model returns, not {self.output!r}. Only `fit` also takes a list of names."
            )

    def describe(self) -> dict[str, Any]:
        """The readout as JSON, with True in place of a function. `described` reads it."""
        output = True if callable(self.output) else self.output
        names: dict[str, Any] = {"names": list(self.names)} if self.names else {}
        names |= {"packing": asdict(self.packing)} if self.packing and self.packing.parts else {}
        return {"output": output, "noise function": self.noise and True} | names

    @classmethod
    def described(cls, saved: Mapping[str, Any], output: Selector | None, noise: Any) -> "Readout":
        """Rebuild a `saved` readout, with its functions given again."""
        functions = {
            "output": saved.get("output") is True,
            "noise_std": saved.get("noise function"),
        }
        for (name, needed), given in zip(functions.items(), (output, noise), strict=True):
            if needed and not callable(given):
                raise FastlinError(
                    f"This file's posterior or guard had a function as `{name}`, and those are not "
                    f"saved. Pass it again: fastlin.load(path, model, {name}=...)."
                )
        if noise is not None and not functions["noise_std"]:
            raise FastlinError("This posterior's noise is saved with it. Leave noise_std out.")
        names = tuple(saved.get("names", ()))
        packing = Packing.described(saved["packing"]) if "packing" in saved else None
        listed = packing.wanted if packing else names
        output = None if is_names(output) and cls.given(output, None).names == listed else output
        if not functions["output"] and output not in (None, saved.get("output")):
            raise FastlinError(
                f"This posterior's file has output={saved.get('output')!r}. Leave `output` out."
            )
        return cls(output if functions["output"] else saved.get("output"), noise, names, packing)

    def _selected(self, returned: Any) -> Any:
        selector = self.output
        if callable(selector):
            return _called(selector, returned, "output")
        if isinstance(returned, Tensor):  # an index must not pick an example
            return None
        if isinstance(selector, str):
            return _named(returned, selector)
        if selector is not None:
            return _called(lambda whole: whole[selector], returned, f"output={selector}")
        for name in _USUAL_NAMES:
            if (part := _named(returned, name)) is not None:
                return part
        tensors = list(filter(_is_output, _parts(returned).values()))
        return tensors[0] if len(tensors) == 1 else None

    def output_of(self, returned: Any) -> Tensor:
        """The one floating-point tensor that is linearised."""
        whole = self.output is None and isinstance(returned, Tensor)
        output = returned if whole else self._selected(returned)
        if self.packing is not None and self.output is None:
            if self.packing.wanted or (
                output is None and any(map(_is_output, _parts(returned).values()))
            ):
                tensors = {key: part for key, part in _parts(returned).items() if _is_output(part)}
                fields = [*_parts(returned)] if isinstance(returned, tuple | list) else None
                output = self.packing.packed(tensors, fields)
        if _is_output(output) and output.numel():
            return output
        if self.output is None:
            remedy = "Pass `output=`: a key, a name, an index, or a function that gives"
        else:
            picked = "nothing" if output is None else _described(output)
            remedy = f"From that, `output` picks {picked}, but it must give"
        several = " To fit several, list their names as `labels=`." * (self.output is None)
        raise FastlinError(
            f"The model returned {_described(returned)}. {remedy} one floating-point tensor."
            f"{several}"
        )

    def joined(self, returned: Any, lone: bool) -> tuple[Tensor, NamedParts]:
        """The named outputs as one tensor. With a `lone` example, `squeeze()` may take an axis."""
        holder = returned if self.output is None else self._selected(returned)
        parts = _by_name(holder, self.names)
        if lacking := [name for name, part in parts.items() if not _is_dense(part)]:
            source = "The model returned" if self.output is None else "`output` picks"
            raise FastlinError(
                f"{source} {'nothing' if holder is None else _described(holder)}, with no dense "
                f"floating-point tensor named {quoted(lacking)}. Each key of the labels, or name "
                "in `output`, must be an entry of a mapping, a dataclass or a named tuple. To "
                "rename them, pass as `output` a function that returns a dict."
            )
        for name, part in parts.items():
            squeezed = part.ndim == 0 or (lone and part.ndim == 1 < len(part))
            parts[name] = plain(part[None] if squeezed else part)
        return (layout := NamedParts.of(parts)).join(parts), layout

    def noise_of(
        self, returned: Any, output: Tensor, layout: NamedParts | None = None
    ) -> Tensor | None:
        """The noise's standard deviation for each entry of `output`, (M,), if it is a function."""
        if self.noise is None:
            return None
        noise = _called(self.noise, returned, "noise_std")
        if layout is None:
            return _expanded(noise, output, "").flatten().clone()
        given, parts = _by_name(noise, self.names), layout.split(output)
        each = {name: _expanded(given[name], parts[name], f" for {name!r}") for name in parts}
        return layout.join(each).flatten().clone()


def _by_name(holder: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: None if isinstance(holder, Tensor) else _named(holder, name) for name in names}


def _is_dense(value: Any) -> bool:
    return _is_output(value) and value.layout == torch.strided and not value.is_nested


def _expanded(noise: Any, output: Tensor, of: str) -> Tensor:
    """What a `noise_std` function gave, in the shape of the `output`."""
    if of and isinstance(noise, float | int):
        noise = output.new_full((), noise)
    if _is_output(noise):
        # A value for each example, (N,), goes with the first axis and not with the last.
        noise = noise.squeeze(-1) if noise.ndim > output.ndim else noise
        shape = *noise.shape, *[1] * (output.ndim - noise.ndim)
        pairs = zip(shape, output.shape, strict=False)
        if len(shape) == output.ndim and all(mine in (1, whole) for mine, whole in pairs):
            return noise.reshape(shape).expand_as(output)
    raise FastlinError(
        f"`noise_std` gave {'nothing' if noise is None else _described(noise)}{of}. It must give a "
        "standard deviation for each example, or for each entry of the output, of shape "
        f"{tuple(output.shape)}."
    )
