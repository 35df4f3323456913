"""A copy of a model, as a module that follows its last layer with plain tensor operations."""

import inspect
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any, ClassVar, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from .._data import Batch, Inputs, refuse_cache
from .._model import (
    Columns,
    Watch,
    check_fingerprint,
    copied,
    detached,
    eval_context,
    fingerprint,
    locked,
    modules_of,
)
from .._planner import Linearizer
from .._predict import BoundModel, Predictor
from .._runtime.errors import REFUSALS, FastlinError
from .._runtime.lengths import same
from .._runtime.precision import has_convolutions, rounding
from .._runtime.ranks import Ranks
from .head_trace import NOT_LAST_LAYER, HeadTrace
from .snapshot import frozen_copy, own_copy, uncompiled, uncompiled_name
from .tangents import Value
from .tapped import Tapped

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
#: Gives the result from a last `nn.Linear`'s input and output, the model's output (a reshape of
#: that), all that the model returned, and its inputs.
FromLayer = Callable[[Tensor, Tensor, Tensor, Any, Inputs], Any]
M = TypeVar("M", bound="TracedModule")
#: The self-check looks for a missing term, which is far larger than any rounding.
_TOLERANCE = 5e-3
_twinning = threading.Lock()
#: Every module by its id, since torch 2.11 hands `_rehearsed` only tensors and constants.
_modules: WeakValueDictionary[int, "TracedModule"] = WeakValueDictionary()


class TracedModule(nn.Module, ABC):
    """What the modules of a posterior and of a guard share.

    A call is plain tensor operations, which are compared once on each path with the library's own
    method. Where they cannot serve, that method runs.

    Attributes:
        model: Its own copy of the network, which stays in eval mode and takes no gradients.
    """

    #: For messages: what made the module, its method, and how to get one that is on a last layer.
    _OWNER: ClassVar[str]
    _METHOD: ClassVar[str]
    _FOR_LAST_LAYER: ClassVar[str]

    def __init__(self, predictor: Predictor, linearizer: Linearizer, *settings: Any) -> None:
        """The predictor's model is `locked`, and `linearizer` is bound to it."""
        super().__init__()
        adapter, binding = linearizer.adapter, predictor.bound.binding
        self._log, self._readout = linearizer.log, predictor.bound.readout
        self._head_only = binding.head_only
        with detached(adapter.device):
            self.model = frozen_copy(adapter.model)
            names = list(map(uncompiled_name, binding.parameters))
            columns = Columns(self.model, names)
            like = torch.empty(0, dtype=adapter.state_dtype, device=adapter.device)
            #: Why no call can be plain tensor operations, if so.
            self._obstacle = self._hold(predictor, columns, like, *settings)
        places = {id(p): at for at, p in enumerate(columns.parameters)}
        named = self.model.named_parameters(remove_duplicate=False)
        #: Each chosen parameter's place, and the way to it by each of its names.
        self._chosen = [(places[id(p)], name.split(".")) for name, p in named if id(p) in places]
        self._dtype, self._class_axis = adapter.input_dtype, predictor.likelihood.class_axis or 0
        #: Once the library's method has been needed, a twin of the model for it to run on.
        self._binding = binding._replace(parameters=names)
        self._twin: BoundModel | None = None
        #: A quicker way to run the model, once its output is seen to be one `nn.Linear`'s.
        self._tapped: tuple[Tapped, FromLayer] | None = None
        #: For each path that has been compared with the library's method: how it differed, or None.
        self._checked: dict[object, str | None] = {}
        self._examined, self._remarks = False, dict[str, str]()
        self._watch = Watch(probes=False)
        self._remember()
        self.training = False
        self._note(self._obstacle)

    @classmethod
    def of(cls: type[M], predictor: Predictor, *settings: Any) -> M:
        """Return a module whose `forward` has the model's own signature."""
        bound, own = predictor.bound, inspect.signature(TracedModule.forward)
        if bound.ranks.size > 1:
            raise FastlinError(
                f"A {cls._OWNER} over several ranks has no module. Save it, and load it with no "
                "group."
            )
        with suppress(TypeError, ValueError):  # TorchScript's have none
            found = inspect.signature(uncompiled(bound.model).forward).parameters.values()
            first = own.parameters["self"].replace(kind=inspect.Parameter.POSITIONAL_ONLY)
            own = inspect.Signature([p.replace(annotation=p.empty) for p in (first, *found)])
        with locked(bound.model):
            linearizer = predictor.bind()
            check_fingerprint(bound.model, bound.binding.fingerprint)  # it is copied whole anyway
            cls.__init__(module := _blank(cls, own), predictor, linearizer, *settings)
        return module

    @abstractmethod
    def _hold(self, predictor: Any, columns: Columns, like: Tensor, *settings: Any) -> str | None:
        """Keep what results need. Return why no call can be plain tensor operations, if so."""

    @abstractmethod
    def _move(self, device: torch.device) -> None:
        """Move whatever `_hold` kept that is not a buffer."""

    @abstractmethod
    def _from_trace(self, value: Value, returned: Any, inputs: Inputs) -> Any:
        """The result, given the `value` of the model's output; or why there is none."""

    @abstractmethod
    def _from_layer(self, layer: Value) -> FromLayer | None:
        """How to get the result without a trace, if the output is this plain linear `layer`'s."""

    @abstractmethod
    def _by_method(self, twin: BoundModel, data: Any, batch_size: int | None) -> Any:
        """The result by the library's own method."""

    @abstractmethod
    def _is_finite(self, found: Any) -> bool:
        """Whether a result has some examples, and none that the library's method would refuse."""

    @abstractmethod
    def _differing(self, found: Any, expected: Any, tolerance: float) -> str | None:
        """The name of a field in which two results differ by more than rounding."""

    def _refusal(self, reason: str) -> str:
        remedy = f"Call it without compiling, or use {self._METHOD}."
        if reason == NOT_LAST_LAYER or "too large" in reason:
            remedy = self._FOR_LAST_LAYER
        return (
            f"This module runs only eagerly, and cannot be exported or compiled whole, because "
            f"{reason}. {remedy}"
        )

    def _changed(self) -> FastlinError:
        return FastlinError(
            f"This module's weights or buffers have been changed, and its {self._OWNER} is that of "
            f"the old ones. Call {self._OWNER}.module() again, after fitting any new weights."
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = vars(self) | {"_twin": None, "_tapped": None}
        return _blank, (type(self).__base__, inspect.signature(type(self).forward)), state

    def train(self: M, mode: bool = True) -> M:
        """Does nothing: its results are for the model in eval mode."""
        return self

    def _keep_eval(self) -> None:
        """`apply`, or a loop over `modules()`, reaches the model without going through `train`."""
        if any(module.training for module in modules_of(self.model)):
            self.model.eval()

    def explain(self) -> str:
        """Say whether calls are plain tensor operations or run eagerly, and why."""
        return "\n".join(self._remarks) or "not called yet"

    def _note(self, obstacle: str | None) -> None:
        if obstacle is not None:
            remark = f"runs eagerly through {self._METHOD}, and does not export, because {obstacle}"
            self._remarks[remark] = "eager"
            self._log.add("Module", remark, module="eager", obstacle=obstacle)

    def _remember(self) -> None:
        self._fingerprint = fingerprint(self)
        self._watch.remember(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        with suppress(FastlinError):  # it is raised when the copy is used
            self._check_state()

    def _check_state(self) -> None:
        if not self._watch.unchanged(self):
            if fingerprint(self) != self._fingerprint:
                raise self._changed()
            self._twin = self._tapped = None  # they may be on tensors that have been replaced
            self._watch.remember(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._check_state()
        self._watch.forget()
        with torch.inference_mode(False):
            super()._apply(fn, recurse)
            self._dtype = fn(torch.empty(0, dtype=self._dtype)).dtype
            self._move(next(self.model.parameters()).device)
        self._twin = self._tapped = None
        self._remember()
        return self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return self._traced(args, kwargs)
        self._check_state()
        found = self._by_tap(args, kwargs) or self._tried(args, kwargs)
        if not isinstance(found, str):
            return found
        eager = self._eagerly(args, kwargs)
        self._note(found)
        return eager

    def _traced(self, args: Arguments, kwargs: Keywords) -> Any:
        """A call whose tensors may have no values."""
        reason = self._obstacle
        if reason is None and torch.compiler.is_dynamo_compiling():
            leaves, spec = pytree.tree_flatten((args, kwargs))
            places = pytree.tree_unflatten(list(range(len(leaves))), spec)
            reason = _rehearsed(id(self), places, *leaves)
        elif reason is None:
            if not self._watch.tensors_unchanged():
                raise self._changed()
            self._keep_eval()
            reason = next(filter(None, self._checked.values()), None)
        found = reason or self._plain(args, kwargs)[0]
        if not isinstance(found, str):
            return found
        if not torch.compiler.is_dynamo_compiling():
            raise FastlinError(self._refusal(found))
        torch._dynamo.graph_break(msg=self._refusal(found))
        return torch.compiler.disable(TracedModule.forward)(self, *args, **kwargs)

    def _by_tap(self, args: Arguments, kwargs: Keywords) -> Any:
        """The result, if there is a tap and this pass too ends in its layer. Otherwise None."""
        if (tapped := self._tapped) is None or torch._C._is_any_autocast_enabled():
            return None
        if torch._C._are_functorch_transforms_active():
            return None
        (model, from_layer), inputs = tapped, Inputs(args, kwargs)
        try:
            if kwargs:
                refuse_cache(inputs)
                kwargs = own_copy(kwargs, self._dtype)
            returned, seen = model.run([own_copy(value, self._dtype) for value in args], kwargs)
            output = self._readout.output_of(returned)
        except (FastlinError, *REFUSALS):
            return None
        if seen is None or not model.gave(seen, output) or output.ndim <= self._class_axis:
            return None
        if output is not seen[1] and output.ndim < 2 and _lost_its_batch(output, inputs):
            return None
        return from_layer(seen[0], seen[1], output, returned, inputs)

    def _tap(self, value: Value) -> None:
        """Make a tap, if `value` is the output of an `nn.Linear` that has the chosen parameters."""
        while value.is_view:
            value = value.operands[0]
        names = {".".join(steps[:-1]) for _, steps in self._chosen}
        if value.is_plain_linear and len(names) == 1:
            layer = self.model.get_submodule(name := names.pop())
            if type(layer) is nn.Linear and layer.weight is value.operands[0].tensor:
                if (from_layer := self._from_layer(value)) is not None:
                    self._tapped = Tapped(self.model, name), from_layer

    def _tried(self, args: Arguments, kwargs: Keywords) -> Any:
        """The result by plain operations, checked once on each path; or why there is none."""
        transformed = torch._C._are_functorch_transforms_active()
        self._keep_eval()
        if not (self._examined or self._obstacle or transformed):
            self._examine(args, kwargs)
        if self._obstacle is not None:
            return self._obstacle
        try:
            found, path, value = self._plain(args, kwargs)
        except torch.OutOfMemoryError:
            raise
        except (FastlinError, *REFUSALS) as error:  # the method tries other forms, or says why not
            return f"the model failed on the inputs as they came ({type(error).__name__})"
        if path not in self._checked and not (isinstance(found, str) or transformed):
            if self._is_finite(found):
                self._checked[path] = self._disagreement(found, args, kwargs)
        if self._tapped is None and not transformed and self._checked.get(path, "") is None:
            if value is not None and not (isinstance(found, str) or torch.compiler.is_compiling()):
                with torch.inference_mode(False):
                    self._tap(value)
        return self._checked.get(path) or found

    def _plain(self, args: Arguments, kwargs: Keywords) -> tuple[Any, object, Value | None]:
        """The result, or why there is none; a key for the path that it took; and its trace."""
        refuse_cache(inputs := Inputs(args, kwargs))
        model, parameters = self._modules["model"], []
        assert model is not None
        for place, steps in self._chosen:
            holder: Any = model
            for step in steps[:-1]:
                holder = holder._modules[step]
            parameters.append((place, holder._parameters[steps[-1]]))
        device = parameters[0][1].device.type
        casting = device != "meta" and torch.is_autocast_enabled(device)
        with torch.autocast(device, enabled=False) if casting else nullcontext():
            own, named = own_copy((args, kwargs), self._dtype)
            trace = HeadTrace(parameters, self._head_only)
            with trace:
                returned = model(*own, **named)
                output = self._readout.output_of(returned)
                if output.ndim < 2 and _lost_its_batch(output, inputs):
                    output = output[None]
            value, path = trace.find(output), (output.ndim, *trace.path)
            if value is None:
                return trace.obstacle or "its output does not come of the last layer", path, None
            reason = trace.obstacle or value.obstacle or (not value.has_layer and NOT_LAST_LAYER)
            if output.ndim <= self._class_axis:
                reason = "its output has fewer axes than on the training data"
            found = reason or self._from_trace(value, returned, inputs)
            return found, path, None if isinstance(found, str) else value

    def _bound_twin(self) -> BoundModel:
        """A model that shares this one's memory, but whose flags the library may change."""
        with _twinning:
            if self._twin is None:
                model = copied(self.model, share=True)
                binding = self._binding._replace(fingerprint=fingerprint(model))
                self._twin = BoundModel(model, binding, self._readout, Ranks(), progress=False)
                self._twin.trims = False  # a module runs its inputs as the model would
            return self._twin

    def _examine(self, args: Arguments, kwargs: Keywords) -> None:
        """See whether a forward pass changes the model's state, which only a session puts back."""
        model, watch = self._bound_twin().model, Watch()
        with locked(model), eval_context(model, next(model.parameters()).device):
            watch.remember(model)
            before = fingerprint(model)
            with suppress(*REFUSALS):
                model(*own_copy(args, self._dtype), **own_copy(kwargs, self._dtype))
                self._examined = True
            if not watch.unchanged(model) and fingerprint(model) != before:
                self._obstacle = "its forward pass changes its own weights or buffers"

    def _eagerly(self, args: Arguments, kwargs: Keywords) -> Any:
        """The result by the library's own method, in one batch."""
        inputs = Inputs(args, kwargs)
        size = inputs.examples() or None
        data = (inputs, None) if size else [Batch(inputs, None)]
        return self._by_method(self._bound_twin(), data, size)

    def _disagreement(self, found: Any, args: Arguments, kwargs: Keywords) -> str | None:
        """How a result by plain tensor operations differs from the method's, if it does."""
        method = self._METHOD
        with torch.no_grad():
            expected = self._eagerly(args, kwargs)
            dtypes = self._dtype, getattr(torch, self._binding.dtype)
            setting = expected[0].device, has_convolutions(self.model)
            tolerance = max(_TOLERANCE, 16 * max(rounding(dtype, *setting) for dtype in dtypes))
            if name := self._differing(found, expected, tolerance):
                fault = f"its {name} by plain tensor operations differs from {method}'s"
                self._log.warn(f"this module runs through {method}, because {fault}.", "Module")
                return fault
        self._remarks[f"plain tensor operations, which agree with {method} on each path"] = "plain"
        return None


def _lost_its_batch(output: Tensor, inputs: Inputs) -> bool:
    """Whether `squeeze()` took the axis of a batch of one."""
    if output.ndim == 0:
        return True
    given = [t for t in (*inputs.args, *inputs.kwargs.values()) if isinstance(t, Tensor) and t.ndim]
    return bool(given) and all(same(t.shape[0], 1) for t in given) and output.shape[0] > 1


def _rehearsed(module_id: int, places: Any, *leaves: Any) -> str | None:
    """Why a call cannot be compiled, from running it on its real inputs while it is traced.

    Dynamo hides some steps from a `HeadTrace`, such as assignments to a slice. It passes only
    tensors and constants, so `places` is the call's arguments with each of `leaves` as its number.
    """
    module = _modules[module_id]
    module._check_state()  # noqa: SLF001
    found = module._tried(*pytree.tree_map(leaves.__getitem__, places))  # noqa: SLF001
    return found if isinstance(found, str) else None


# This is `torch.compiler.assume_constant_result`, which would take seconds to import Dynamo.
_rehearsed._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _blank(kind: type[M], signature: inspect.Signature) -> M:
    """An empty module, of a subclass whose `forward` has this signature, as export needs."""

    def forward(self: M, *args: Any, **kwargs: Any) -> Any:
        return TracedModule.forward(self, *args, **kwargs)

    forward.__signature__ = signature  # type: ignore[attr-defined]
    own: Any = type(kind.__name__, (kind,), {"forward": forward})
    blank: M = own.__new__(own)
    _modules[id(blank)] = blank
    return blank
