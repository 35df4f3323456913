"""Calling the user's model: its device, its precision, its inputs and its output."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._data import (
    Conventions,
    Inputs,
    NamedParts,
    generator_states,
    plain,
    refuse_cache,
    set_generator_states,
)
from .._kernels import state_dtype
from .._runtime.errors import REFUSALS, FastlinError, warn
from .._runtime.precision import between_passes, has_convolutions, rounding
from .._runtime.threads import BACKEND_FLAGS, GENERATORS, claim
from .._runtime.undo import Undo
from .columns import is_continuous
from .copying import copied
from .cutting import MOST_ROWS, CutTrial
from .eval_context import follow_only, switch_off
from .first_pass import hidden_parameters, model_generator_states, others_draw, outside_graph
from .independence import IndependenceCheck
from .inner_gradients import InnerGradients
from .input_casts import Cast, alternatives, cast
from .parts import buffers_of, locked, locked_modules, modules_of, parameters_of
from .products import Swappable
from .readout import Readout

#: How a forward pass runs. With "autocast" it is in bfloat16, where that is the dtype.
Mode = Literal["plain", "autocast", "twice differentiable", "attached"]

_DTYPES = (torch.float32, torch.float64, torch.bfloat16)


@contextmanager
def _switched_off(backend: Any) -> Iterator[None]:
    """Turn off one of `torch.backends`, while no other thread is in a forward pass."""
    flag = partial(getattr, backend, "enabled"), partial(setattr, backend, "enabled")
    with claim(BACKEND_FLAGS), Undo() as undo:
        switch_off(*flag, undo)
        yield


@contextmanager
def twice_differentiable() -> Iterator[None]:
    """Keep a forward pass off the fused kernels whose backward has no backward."""
    with _switched_off(torch.backends.mkldnn), sdpa_kernel(SDPBackend.MATH):
        yield


def device_of(model: nn.Module) -> torch.device:
    """The one device that the model's floating-point parameters are on."""
    with locked(model):
        floats = list(filter(is_continuous, parameters_of(modules_of(model))))
    if not floats:
        raise FastlinError(
            "The model has no floating-point parameters to sample. If it is quantised, keep its "
            "head in floating point."
        )
    if any(isinstance(p, nn.UninitializedParameter) or p.is_meta for p in floats):
        raise FastlinError("The model has parameters without values. Load or train it first.")
    if len(devices := {str(p.device) for p in floats}) > 1:
        raise FastlinError(f"The model is spread over {sorted(devices)}. Put it on one device.")
    return floats[0].device


def _complex(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype == torch.float64 else torch.complex64


def _converted(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """A copy in `dtype`."""
    try:
        other = copied(model)
    except (RuntimeError, TypeError) as error:
        raise FastlinError(
            f"The model could not be copied to run in {dtype} ({error}). Convert it yourself, "
            "outside inference mode, and leave dtype out."
        ) from error
    with torch.inference_mode(False):
        return other._apply(
            lambda t: t.to(_complex(dtype) if t.is_complex() else dtype) if is_continuous(t) else t
        )


def _refusal(inputs: Inputs, error: Exception) -> FastlinError:
    """The error for a model that raised `error`. Torch's own words can run to pages."""
    shapes = [f"{'nested' if t.is_nested else tuple(t.shape)} {t.dtype}" for t in inputs.tensors()]
    shown = ", ".join(shapes[:4] + ["..."] * (len(shapes) > 4)) or "no tensors"
    words = str(error) if len(str(error)) < 400 else f"{str(error)[:200]} ... {str(error)[-200:]}"
    advice = (
        "Check that they have the shapes and types it was trained on, with examples along the "
        "first axis. A mapping is passed to it as keywords, a graph as its one argument, and "
        "every tensor as a plain torch.Tensor on the model's device. If forward takes a whole "
        "mapping, annotate its argument as a dict."
    )
    if not shapes:
        advice = (
            "Pass tensors: tokenise text with return_tensors='pt', or pass a Hugging Face "
            "pipeline as the model. A module() takes the model's own arguments, as in "
            "module(**encoding)."
        )
    return FastlinError(f"The model failed on inputs of {shown}: {words}. {advice}")


class ModelAdapter:
    """A model, with the device it is on and the dtype in which its derivatives are taken.

    `model` is the user's own, unless another precision was asked for and it had to be copied.
    It is run only inside `eval_context`.
    """

    def __init__(
        self, model: nn.Module, dtype: torch.dtype | None, readout: Readout | None = None
    ) -> None:
        self.device, self._readout = device_of(model), readout or Readout()
        #: The noise that the latest pass's return value gave, if the readout takes one from it.
        self.noise: Tensor | None = None
        #: Where each name lies in the latest pass's output, if the readout joins several.
        self.layout: NamedParts | None = None
        if dtype not in (None, *_DTYPES):
            raise FastlinError(f"dtype must be torch.float32, float64 or bfloat16, not {dtype!r}.")
        modules = modules_of(model)
        floats = list(filter(is_continuous, parameters_of(modules)))
        own = max(floats, key=lambda p: (p.is_floating_point(), p.numel())).dtype.to_real()
        if dtype is None and own not in _DTYPES:
            raise FastlinError(
                f"The model is in {own}, whose range is too narrow for its derivatives. "
                "Pass dtype=torch.float32 or dtype=torch.bfloat16."
            )
        self.dtype = dtype or own
        self.state_dtype = state_dtype(self.dtype)
        self.input_dtype = own if own == self.dtype else self.state_dtype
        self.model = model
        tensors = *floats, *buffers_of(modules)
        if self.input_dtype != own or any(tensor.is_inference() for tensor in tensors):
            self.model = _converted(model, self.input_dtype)
            modules = modules_of(self.model)
        complexes = (p.dtype for p in parameters_of(modules) if p.is_complex())
        self._complex_dtype = next(complexes, _complex(self.input_dtype))
        #: How the inputs had to be changed for the model to accept them.
        self._casts: frozenset[Cast] = frozenset()
        #: Whether the model was seen to call `autograd.grad`, and what watches for that, if given.
        self._differentiates = False
        self._inner: InnerGradients | None = None
        self._swappable = Swappable.of(modules)
        recurrent = any(isinstance(module, nn.RNNBase) for module in modules)
        self._convolves = has_convolutions(self.model)
        self._cudnn_recurrent = recurrent and self.device.type == "cuda"
        # An index or a function may depend on whether the cache is among what the model returns.
        by_name = self._readout.noise is None and isinstance(self._readout.output, str | None)
        native = hasattr(model, "can_generate")
        self._conventions = Conventions.of(model) if by_name and native else Conventions()
        self._first_pass_done = False
        #: Whether autograd follows parameters that were chosen, and not all as candidates.
        self._chosen = True
        #: Whether to warn of chosen parameters that autograd cannot follow.
        self.warns_of_hidden = True
        self._passed_cut: object = None
        #: Parameters that autograd does not follow through the embeddings that look them up.
        self.constant_lookups: list[nn.Parameter] = []
        #: Whether the model draws from the global generators, with no effect on its output.
        self._draws = False

    @property
    def rounding(self) -> float:
        """The rounding unit of the model's derivatives, which may be TF32's."""
        return rounding(self.dtype, self.device, self._convolves)

    @property
    def uses_batch_statistics(self) -> bool:
        norms = (
            m for m in modules_of(self.model) if isinstance(m, nn.modules.batchnorm._BatchNorm)
        )
        return any(norm.running_mean is None for norm in norms)

    def versions(self) -> list[tuple[int, int, int]]:
        """A value that changes when a parameter or a buffer is replaced or edited in place."""
        modules = locked_modules(self.model) or modules_of(self.model)
        tensors = parameters_of(modules) + buffers_of(modules)
        return [(id(t), t.data_ptr(), t._version) for t in tensors if t.layout == torch.strided]

    def tolerance(self, output: Tensor) -> float:
        """The share of an output's largest entry by which batching it otherwise may move it."""
        return between_passes(output.dtype, self.device, self._convolves)

    @contextmanager
    def untracked(self) -> Iterator[None]:
        """For a trial, whose passes keep no graph. None of them counts as the first."""
        parameters, done = parameters_of(modules_of(self.model)), self._first_pass_done
        followed = [p for p in parameters if p.requires_grad]
        follow_only((), parameters)
        try:
            yield
        finally:
            follow_only(followed, parameters)
            self._first_pass_done = done

    @contextmanager
    def trial(self, inputs: Inputs) -> Iterator[CutTrial]:
        """A trial of cutting `inputs`."""
        with self.untracked():
            yield CutTrial(
                self.model,
                inputs,
                lambda part, check: self.forward(part, "plain", check).detach(),
                self.tolerance,
            )

    def splits(self, inputs: Inputs, most: int = MOST_ROWS) -> bool:
        """Whether a trial on up to `most` rows shows that cutting `inputs` changes no output.

        Once inputs of this shape have passed, later ones have only the trial on a few rows.
        """
        key = most, *((t.shape, t.dtype) for t in inputs.tensors() if not t.is_nested)
        with self.trial(inputs) as trial:
            most = 0 if key == self._passed_cut else most
            splits = not self.uses_batch_statistics and trial.changes_output(most=most) is False
        self._passed_cut = key if splits else None
        return splits

    def require_examples_first(self, inputs: Inputs, output: Tensor) -> None:
        """Raise if `inputs`, cut from a longer tensor, have their examples on the second axis."""
        length = inputs.examples() or 0
        if length < 2 or not any(t.shape[1:2] == (len(output),) for t in inputs.tensors()):
            return
        try:
            fewer = self.forward(inputs.part(0, 3 if length > 3 else length - 1))
        except FastlinError:
            return
        if len(fewer) == len(output):
            raise FastlinError(
                f"The model gives {len(output)} outputs however many rows of the inputs it gets, "
                "so their first axis does not hold the examples, and cannot be cut into batches. "
                "For a model that takes the sequence first, pass a list of your own batches."
            )

    def saved_bytes(self, inputs: Inputs) -> int:
        """The bytes that a forward pass keeps for its backward, apart from the model's own."""
        kept: dict[int, UntypedStorage] = {}

        def count(tensor: Tensor) -> Tensor:
            if tensor.layout == torch.strided:
                kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            self.forward(inputs)
        for tensor in (p for p in self.model.parameters() if p.layout == torch.strided):
            kept.pop(tensor.untyped_storage().data_ptr(), None)
        return sum(storage.nbytes() for storage in kept.values())

    def differentiate(self, chosen: Collection[Tensor] | None) -> None:
        """Let autograd follow `chosen` alone, or every parameter if None."""
        self._chosen, parameters = chosen is not None, parameters_of(modules_of(self.model))
        follow_only(parameters if chosen is None else chosen, parameters)

    def forward(
        self, inputs: Inputs, mode: Mode = "plain", check: IndependenceCheck | None = None
    ) -> Tensor:
        """The output, with its graph, and with examples along its first axis.

        `check` follows any pass but the first.
        """
        if not self._first_pass_done:
            return self._first_pass(inputs, mode)
        if not self._draws:
            return self._call(inputs, mode, check)
        # Its draws must not make the data's order depend on how many passes were run.
        with claim(GENERATORS):
            before = generator_states()
            try:
                return self._call(inputs, mode, check)
            finally:
                set_generator_states(before, generator_states())

    def attached(self, inputs: Inputs) -> Tensor:
        """The output, with a graph that goes back to the inputs themselves."""
        return self._call(inputs, "attached")

    @contextmanager
    def inner_gradients(self) -> Iterator[InnerGradients]:
        """Collects the model's own calls of `autograd.grad`."""
        outer, self._inner = self._inner, self._inner or InnerGradients()
        try:
            yield self._inner
        finally:
            self._inner = outer

    def _first_pass(self, inputs: Inputs, mode: Mode) -> Tensor:
        with hidden_parameters(self.model) as hidden, self.inner_gradients() as inner:
            before, began = model_generator_states(self.model, self.device), time.perf_counter()
            again = output = self._call(inputs, mode)
            if inner.calls:  # that pass may have taken kernels that cannot be differentiated again
                self._differentiates = True
                again = output = self._call(inputs, mode)
            if (between := model_generator_states(self.model, self.device)) != before:
                again = self._call(inputs, mode)
                moved = generator_states() != between[0]
                # Putting the generators back would make another thread repeat its draws.
                self._draws = moved and not others_draw(time.perf_counter() - began)
        if self._draws:
            with claim(GENERATORS):
                set_generator_states(before[0], generator_states())
        if again is not output and (
            again.shape != output.shape or not torch.allclose(again, output, 1e-5, 1e-7, True)
        ):
            raise FastlinError(
                "The model's output is random in eval mode, so it has no one Jacobian. Make "
                "the noise depend on self.training, as in F.dropout(x, p, self.training)."
            )
        warns = self._chosen and self.warns_of_hidden
        if warns and (hidden := outside_graph(self.model, hidden, output)):
            warn(
                f"{len(hidden)} of the chosen parameters, such as {hidden[0]}, run under "
                "torch.no_grad(), so they add no uncertainty. Leave them out of `params`, or "
                "remove the no_grad."
            )
        self._first_pass_done = True
        return output

    def _own_copy(self, tensor: Tensor) -> Tensor:
        """A copy of an input, since the model may write to it and the Jacobian may outlive it."""
        dtype = self.input_dtype if tensor.is_floating_point() else tensor.dtype
        dtype = self._complex_dtype if dtype.is_complex else dtype
        if type(tensor) is Tensor and tensor.dtype == dtype and tensor.device == self.device:
            return tensor.clone()
        return tensor.to(self.device, dtype, copy=True)

    def _call(self, inputs: Inputs, mode: Mode, check: IndependenceCheck | None = None) -> Tensor:
        """Run the model. Inputs that it refuses are tried in the other forms they may mean."""
        if inputs.kwargs:
            refuse_cache(inputs)
        inputs = self._conventions.without_cache(inputs)
        try:
            return self._call_with(self._casts, inputs, mode, check)
        except FastlinError as refusal:
            for casts in alternatives(inputs, str(refusal.__cause__), self._casts):
                with suppress(FastlinError):
                    output, self._casts = self._call_with(casts, inputs, mode, check), casts
                    return output
            raise

    def _call_with(
        self, casts: frozenset[Cast], inputs: Inputs, mode: Mode, check: IndependenceCheck | None
    ) -> Tensor:
        with Undo() as undo:
            undo.append(partial(torch._C._set_grad_enabled, torch.is_grad_enabled()))
            torch._C._set_grad_enabled(mode == "attached")
            inputs = inputs.map(self._own_copy)
            inputs = cast(inputs, casts, self.input_dtype) if casts else inputs
            torch._C._set_grad_enabled(True)
            self._prepare(inputs, mode, undo)
            try:
                with claim(BACKEND_FLAGS, shared=True):
                    if check is None:
                        output = self._output(inputs, mode)
                    else:
                        output = check.follow(lambda: self._output(inputs, mode), inputs.tensors())
            except (torch.OutOfMemoryError, FastlinError):
                raise
            except REFUSALS as error:
                raise _refusal(inputs, error) from error
            if output.ndim == 0 or (output.ndim == 1 < len(output) and inputs.examples() == 1):
                output = output[None]  # squeeze() took the axis of a batch of one
            return output if output.grad_fn is not None else output.clone()

    def _prepare(self, inputs: Inputs, mode: Mode, undo: Undo) -> None:
        """Enter the contexts that this model's forward pass needs. Most need none."""
        if mode == "twice differentiable" or self._differentiates:
            undo.enter(twice_differentiable())
        for module in modules_of(self.model) if self.constant_lookups else ():
            if isinstance(module, nn.Embedding):
                if any(module.weight is p for p in self.constant_lookups):
                    undo.enter(module.register_forward_hook(lambda _, __, y: y.detach()))
        if self._inner or self._differentiates:
            undo.enter(self._inner or InnerGradients())
        if self._cudnn_recurrent:  # which has no backward pass in eval mode
            undo.enter(_switched_off(torch.backends.cudnn))
        if mode == "autocast" and self.dtype == torch.bfloat16:
            undo.enter(torch.autocast(self.device.type, self.dtype, cache_enabled=False))
        elif swaps := self._swappable.swaps(inputs):
            undo.enter(swaps)

    def _output(self, inputs: Inputs, mode: Mode) -> Tensor:
        returned = self.model(*inputs.args, **inputs.kwargs)
        if self._readout.names:
            output, self.layout = self._readout.joined(returned, inputs.examples() == 1)
        else:
            output = plain(self._readout.output_of(returned))
        if output.is_nested:
            raise FastlinError(
                "The model's output is a nested tensor. Pad it, as with `output=lambda out: "
                "out.to_padded_tensor(0.0)`."
            )
        output = output if output.layout == torch.strided else output.to_dense()
        if self._readout.noise is not None:
            with torch.set_grad_enabled(mode == "attached"):
                self.noise = self._readout.noise_of(returned, output, self.layout)
        return output
