"""A posterior as a module, which torch can move, differentiate, compile and export."""

import inspect
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from .._data import Batch, Inputs, refuse_cache
from .._likelihood.unobserved import FEW_CLASSES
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
from .._runtime.precision import has_convolutions, rounding
from .._runtime.ranks import Ranks
from .head_trace import NOT_LAST_LAYER, HeadTrace
from .results import Classification, Outputs, Regression, result
from .snapshot import frozen_copy, own_copy, uncompiled, uncompiled_name
from .spread import LinearTables, Spread, obstacle_to
from .tangents import Value, same
from .tapped import Tapped

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
#: The self-check looks for a missing term, which is far larger than any rounding.
_TOLERANCE = 5e-3
_CHANGED = (
    "This module's weights or buffers have been changed, and its variance is that of the old "
    "ones. Call posterior.module() again, after fitting any new weights."
)
_twinning = threading.Lock()
#: Every module by its id, since torch 2.11 hands `_rehearsed` only tensors and constants.
_modules: WeakValueDictionary[int, "PosteriorModule"] = WeakValueDictionary()


def _refusal(reason: str) -> str:
    remedy = "Call it without compiling, or use predict."
    if reason == NOT_LAST_LAYER or "too large" in reason:
        remedy = (
            'Fit with params="last_layer", on a model that ends in that layer; a regression with '
            "`params` left out uses the whole network."
        )
    return (
        f"This module runs only eagerly, and cannot be exported or compiled whole, because "
        f"{reason}. {remedy}"
    )


class PosteriorModule(nn.Module):
    """A snapshot of a posterior and of its model. `Posterior.module` makes it.

    Attributes:
        model: Its own copy of the network, which stays in eval mode and takes no gradients.
    """

    def __init__(self, predictor: Predictor, linearizer: Linearizer) -> None:
        """The predictor's model is `locked`, and `linearizer` is bound to it."""
        super().__init__()
        adapter, form, binding = linearizer.adapter, predictor.form, predictor.bound.binding
        self._log, self._readout = linearizer.log, predictor.bound.readout
        self._likelihood, self._head_only = predictor.likelihood, binding.head_only
        #: Why no call can be plain tensor operations, if so.
        self._obstacle = obstacle_to(form, linearizer.columns, adapter.model)
        with detached(adapter.device):
            self.model = frozen_copy(adapter.model)
            names = list(map(uncompiled_name, binding.parameters))
            columns = Columns(self.model, names)
            like = torch.empty(0, dtype=adapter.state_dtype, device=adapter.device)
            self.spread = (
                None if self._obstacle else Spread(form, self._likelihood.scales, columns, like)
            )
        places = {id(p): at for at, p in enumerate(columns.parameters)}
        named = self.model.named_parameters(remove_duplicate=False)
        #: Each chosen parameter's place, and the way to it by each of its names.
        self._chosen = [(places[id(p)], name.split(".")) for name, p in named if id(p) in places]
        self._dtype, self._class_axis = adapter.input_dtype, self._likelihood.class_axis or 0
        #: What `predict` needs; and once it has been needed, a predictor on a twin of the model.
        self._form, self._binding = form, binding._replace(parameters=names)
        self._twin: Predictor | None = None
        #: A quicker way to run the model, once its output is seen to be one `nn.Linear`'s.
        self._tapped: tuple[Tapped, LinearTables] | None = None
        #: For each path that has been compared with `predict`: how it differed, or None.
        self._checked: dict[object, str | None] = {}
        self._examined, self._remarks = False, dict[str, str]()
        self._watch = Watch(probes=False)
        self._remember()
        self.training = False
        self._note(self._obstacle)

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = vars(self) | {"_twin": None, "_tapped": None}
        return _blank, (inspect.signature(type(self).forward),), state

    def train(self, mode: bool = True) -> "PosteriorModule":
        """Does nothing: the posterior is of the model in eval mode."""
        return self

    def _keep_eval(self) -> None:
        """`apply`, or a loop over `modules()`, reaches the model without going through `train`."""
        if any(module.training for module in modules_of(self.model)):
            self.model.eval()

    def explain(self) -> str:
        """Say whether calls are plain tensor operations or go through `predict`, and why."""
        return "\n".join(self._remarks) or "not called yet"

    def _note(self, obstacle: str | None) -> None:
        if obstacle is not None:
            remark = f"runs eagerly through predict, and does not export, because {obstacle}"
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
                raise FastlinError(_CHANGED)
            self._twin = self._tapped = None  # they may be on tensors that have been replaced
            self._watch.remember(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._check_state()
        self._watch.forget()
        with torch.inference_mode(False):
            super()._apply(fn, recurse)
            self._dtype = fn(torch.empty(0, dtype=self._dtype)).dtype
            self._form = self._form.to(next(self.model.parameters()).device)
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
        predicted = self._predicted(args, kwargs)
        self._note(found)
        return predicted

    def _traced(self, args: Arguments, kwargs: Keywords) -> Any:
        """A call whose tensors may have no values."""
        reason = self._obstacle
        if reason is None and torch.compiler.is_dynamo_compiling():
            leaves, spec = pytree.tree_flatten((args, kwargs))
            places = pytree.tree_unflatten(list(range(len(leaves))), spec)
            reason = _rehearsed(id(self), places, *leaves)
        elif reason is None:
            if not self._watch.tensors_unchanged():
                raise FastlinError(_CHANGED)
            self._keep_eval()
            reason = next(filter(None, self._checked.values()), None)
        found = reason or self._plain(args, kwargs)[0]
        if not isinstance(found, str):
            return found
        if not torch.compiler.is_dynamo_compiling():
            raise FastlinError(_refusal(found))
        torch._dynamo.graph_break(msg=_refusal(found))
        return torch.compiler.disable(PosteriorModule.forward)(self, *args, **kwargs)

    def _by_tap(self, args: Arguments, kwargs: Keywords) -> Any:
        """The result, if there is a tap and this pass too ends in its layer. Otherwise None."""
        if (tapped := self._tapped) is None or torch._C._is_any_autocast_enabled():
            return None
        if torch._C._are_functorch_transforms_active():
            return None
        (model, tables), inputs = tapped, Inputs(args, kwargs)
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
        moments = tables.moments(seen[0], seen[1])
        if output is not seen[1]:
            if output.ndim < 2 and _lost_its_batch(output, inputs):
                return None
            moments = tuple(part.view(output.shape) for part in moments)  # type: ignore[assignment]
        return self._result(*moments, returned, inputs, seen[1].shape[-1])

    def _tap(self, value: Value) -> None:
        """Make a tap, if `value` is the output of an `nn.Linear` that has the chosen parameters."""
        while value.is_view:
            value = value.operands[0]
        names = {".".join(steps[:-1]) for _, steps in self._chosen}
        assert self.spread is not None
        if self.spread.is_plain_linear(value) and len(names) == 1:
            layer = self.model.get_submodule(name := names.pop())
            if type(layer) is nn.Linear and layer.weight is value.operands[0].tensor:
                self._tapped = Tapped(self.model, name), self.spread.linear_tables(value)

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
        except (FastlinError, *REFUSALS) as error:  # predict tries other forms, or says why not
            return f"the model failed on the inputs as they came ({type(error).__name__})"
        if path not in self._checked and not (isinstance(found, str) or transformed):
            if found[0].numel() and all(part.isfinite().all() for part in found[:2]):
                self._checked[path] = self._disagreement(found, args, kwargs)
        if self._tapped is None and not transformed and self._checked.get(path, "") is None:
            if value is not None and not (isinstance(found, str) or torch.compiler.is_compiling()):
                with torch.inference_mode(False):
                    self._tap(value)
        return self._checked.get(path) or found

    def _plain(self, args: Arguments, kwargs: Keywords) -> tuple[Any, object, Value | None]:
        """The result, or why there is none; a key for the path that it took; and its trace."""
        refuse_cache(inputs := Inputs(args, kwargs))
        model, spread = self._modules["model"], self._modules["spread"]
        assert model is not None and isinstance(spread, Spread)
        parameters = []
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
            reason = trace.obstacle or spread.obstacle(value)
            if output.ndim <= self._class_axis:
                reason = "its output has fewer axes than in the fit"
            if value.is_curved and not (
                self._likelihood.output_kind or self._likelihood.has_targets
            ):
                reason = reason or "its file does not say whether the outputs are logits"
            if reason:
                return reason, path, None
            output, mean, variance = spread.moments(value)
            found = self._result(output, mean, variance, returned, inputs, value.classes)
            return found, path, value

    def _result(
        self,
        output: Tensor,
        mean: Tensor,
        variance: Tensor,
        returned: Any,
        inputs: Inputs,
        classes: int,
    ) -> Any:
        """The named tuple, given what the model `returned` and the last layer's `classes`."""
        if self._likelihood.has_targets:
            spread: Any = self._modules["spread"]
            head = self._readout.noise_of(returned, output)
            own = self._likelihood.scales.own_noise(inputs, output, head)
            variance, total = spread.with_noise(variance, own)
            return result(Regression, mean, variance, total)
        try:
            link = self._likelihood.link(output.shape)
        except FastlinError:
            return result(Outputs, mean, variance)
        real, length = None, output.shape[min(1, output.ndim - 1)]
        # As `real_positions` has it, a softmax over tokens leaves out the padding.
        over_tokens = link.axis == 1 - output.ndim and not same(length, classes)
        if over_tokens and output.ndim == 2 and classes > 2:
            over_tokens = not classes > length <= FEW_CLASSES
        mask = self._likelihood.conventions.token_mask(inputs) if over_tokens else None
        if mask is not None and mask.shape == output.shape[:2]:
            real = (mask != 0) | (mask < 0).any()
            real = real.view(*real.shape, *[1] * (output.ndim - 2))
        return result(
            Classification, mean, variance, link.mean_probabilities(output, variance, real)
        )

    def _bound_twin(self) -> Predictor:
        """The posterior on a model that shares this one's memory, but whose flags it may change."""
        with _twinning:
            if self._twin is None:
                model = copied(self.model, share=True)
                binding = self._binding._replace(fingerprint=fingerprint(model))
                bound = BoundModel(model, binding, self._readout, Ranks(), progress=False)
                self._twin = Predictor(bound, self._form, self._likelihood)
            return self._twin

    def _examine(self, args: Arguments, kwargs: Keywords) -> None:
        """See whether a forward pass changes the model's state, which only `predict` puts back."""
        model, watch = self._bound_twin().bound.model, Watch()
        with locked(model), eval_context(model, next(model.parameters()).device):
            watch.remember(model)
            before = fingerprint(model)
            with suppress(*REFUSALS):
                model(*own_copy(args, self._dtype), **own_copy(kwargs, self._dtype))
                self._examined = True
            if not watch.unchanged(model) and fingerprint(model) != before:
                self._obstacle = "its forward pass changes its own weights or buffers"

    def _predicted(self, args: Arguments, kwargs: Keywords) -> Any:
        """The result by `predict`, in one batch."""
        inputs, predictor = Inputs(args, kwargs), self._bound_twin()
        if size := inputs.examples():
            prediction = predictor.predict((inputs, None), batch_size=size)
        else:
            prediction = predictor.predict([Batch(inputs, None)])
        parts = [prediction.mean, prediction.variance]
        kind: Any = Outputs
        if self._likelihood.has_targets:
            kind, parts = Regression, [*parts, prediction.predictive_variance]
        else:
            with suppress(FastlinError):
                kind, parts = Classification, [*parts, prediction.probs]
        dtype = torch.promote_types(self._dtype, torch.float32)
        return kind(*(part.to(dtype) for part in parts))

    def _disagreement(self, found: Any, args: Arguments, kwargs: Keywords) -> str | None:
        """How a result by plain tensor operations differs from `predict`'s, if by over rounding."""
        with torch.no_grad():
            expected = self._predicted(args, kwargs)
            dtypes = self._dtype, getattr(torch, self._binding.dtype)
            setting = expected.variance.device, has_convolutions(self.model)
            tolerance = max(_TOLERANCE, 16 * max(rounding(dtype, *setting) for dtype in dtypes))
            for name, got, wanted in zip(expected._fields, found, expected, strict=False):
                scale = wanted.abs().max() + expected.variance.max().sqrt() * (name == "mean")
                if got.shape != wanted.shape or not (got - wanted).abs().max() <= tolerance * scale:
                    fault = f"its {name} by plain tensor operations differs from predict's"
                    self._log.warn(f"this module runs through predict, because {fault}.", "Module")
                    return fault
        self._remarks["plain tensor operations, which agree with predict on each path"] = "plain"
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


def _blank(signature: inspect.Signature) -> PosteriorModule:
    """An empty module, of a class whose `forward` has this signature, as export needs."""

    def forward(self: PosteriorModule, *args: Any, **kwargs: Any) -> Any:
        return PosteriorModule.forward(self, *args, **kwargs)

    forward.__signature__ = signature  # type: ignore[attr-defined]
    kind: Any = type("PosteriorModule", (PosteriorModule,), {"forward": forward})
    blank: PosteriorModule = kind.__new__(kind)
    _modules[id(blank)] = blank
    return blank


def module_of(predictor: Predictor) -> PosteriorModule:
    """Return a module whose `forward` has the model's own signature."""
    bound, own = predictor.bound, inspect.signature(PosteriorModule.forward)
    if bound.ranks.size > 1:
        raise FastlinError(
            "A posterior over several ranks has no module. Save it, and load it with no group."
        )
    predictor.form.require_variance()
    with suppress(TypeError, ValueError):  # TorchScript's have none
        found = inspect.signature(uncompiled(bound.model).forward).parameters.values()
        first = own.parameters["self"].replace(kind=inspect.Parameter.POSITIONAL_ONLY)
        own = inspect.Signature([p.replace(annotation=p.empty) for p in (first, *found)])
    with locked(bound.model):
        linearizer = predictor.bind()
        check_fingerprint(bound.model, bound.binding.fingerprint)  # it is copied whole anyway
        PosteriorModule.__init__(module := _blank(own), predictor, linearizer)
    return module
