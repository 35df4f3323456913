"""The two rivals: Algorithm 1 in torch.func, as it is usually written and as an expert would.

Both draw the prior with fastlin's generator, so that their samples can be compared with fastlin's.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, jacrev, jvp, vjp, vmap

from fastlin._kernels import fill_normal

Inputs = Tensor | Mapping[str, Tensor]
Tensors = dict[str, Tensor]


class Rival(ABC):
    """Samples over every parameter of `model`. `draw` starts them from the prior.

    `chunk` bounds what goes through the model at once. `dtype=torch.bfloat16` runs the model under
    autocast and keeps the state in float32. `compiler` names a back end of `torch.compile`.
    """

    def __init__(
        self,
        model: Any,
        *,
        samples: int,
        prior_std: float,
        seed: int,
        lr: float,
        momentum: float,
        chunk: int | None = None,
        dtype: torch.dtype = torch.float32,
        compiler: str | None = None,
    ) -> None:
        self._model, self._lr, self._momentum = model, lr, momentum
        self._samples, self._seed, self._prior_std = samples, seed, prior_std
        self._chunk, self._dtype, self._compiler = chunk, dtype, compiler
        self._weights = {name: p.detach() for name, p in model.named_parameters()}
        if hasattr(model, "set_attn_implementation"):
            # Fused attention has no forward-mode rule, and this warning reads a value under vmap.
            model.set_attn_implementation("eager")
            model.base_model.warn_if_padding_and_no_attention_mask = lambda *_: None
        device = next(model.parameters()).device.type
        self._autocast = functools.partial(
            torch.autocast, device, torch.bfloat16, enabled=dtype == torch.bfloat16
        )
        # Under autocast, batch norm gives a bfloat16 output a float32 tangent, which the next
        # convolution rejects. So its weights and statistics are cast by hand.
        self._batch_norm = {
            f"{prefix}.{name}": tensor
            for prefix, module in model.named_modules()
            if isinstance(module, nn.BatchNorm2d) and dtype == torch.bfloat16
            for name, tensor in module.state_dict().items()
            if tensor.is_floating_point()
        }
        #: For each group of samples, each parameter's (samples, *shape).
        self._offsets: list[Tensors] = []
        self._velocities: list[Tensors] = []

    def draw(self) -> None:
        """Allocates the offsets and fills them from the prior. The first step adds velocities."""
        self.release()
        # Each group of each parameter owns its storage: jvp copies a view that starts further in.
        for rows in torch.arange(self._samples).split(self._group_size()):
            group, column = {}, 0
            for name, weight in self._weights.items():
                group[name] = weight.new_empty(len(rows), *weight.shape)
                flat = group[name].view(len(rows), -1)
                fill_normal(flat, self._seed, self._prior_std, int(rows[0]), column)
                column += weight.numel()
            self._offsets.append(group)

    def release(self) -> None:
        self._offsets, self._velocities = [], []

    @torch.no_grad()
    def step(self, inputs: Inputs, targets: Tensor | None = None) -> None:
        """One momentum step on a batch. Classification has no targets."""
        self._velocities = self._velocities or [
            {name: torch.zeros_like(d) for name, d in group.items()} for group in self._offsets
        ]
        for offsets, velocity in zip(self._offsets, self._velocities, strict=True):
            self._step(offsets, velocity, inputs, targets)

    @torch.no_grad()
    def predict(self, inputs: Inputs) -> Tensor:
        """f(x) + J(x) D for each sample: (T, N, C)."""
        return torch.cat([self._predict(offsets, inputs) for offsets in self._offsets])

    def offsets_at(self, name: str, columns: Tensor) -> Tensor:
        """Some entries of one flattened parameter's offsets: (T, columns)."""
        return torch.cat([o[name].view(len(o[name]), -1)[:, columns] for o in self._offsets])

    def _group_size(self) -> int:
        return self._samples

    @abstractmethod
    def _step(
        self, offsets: Tensors, velocity: Tensors, inputs: Inputs, targets: Tensor | None
    ) -> None: ...

    @abstractmethod
    def _predict(self, offsets: Tensors, inputs: Inputs) -> Tensor: ...

    def _compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if self._compiler is None:
            return function
        return torch.compile(function, backend=self._compiler, fullgraph=True, dynamic=False)

    def _forward(self, inputs: Inputs, weights: Tensors) -> Tensor:
        args, kwargs = ((), dict(inputs)) if isinstance(inputs, Mapping) else ((inputs,), {})
        cast = {k: weights.get(k, t).to(self._dtype) for k, t in self._batch_norm.items()}
        with self._autocast():
            output = functional_call(self._model, weights | cast, args, kwargs)
        logits: Tensor = getattr(output, "logits", output)
        return logits.float() if self._dtype == torch.bfloat16 else logits


class TorchFuncSampler(Rival):
    """The usual way: vmap of jvp, vmap of vjp, then an update in place. `chunk` counts samples."""

    def __init__(self, model: nn.Module, **settings: Any) -> None:
        super().__init__(model, **settings)
        self._descend = self._compiled(self._sweeps_and_update)
        self._push = self._compiled(self._output_and_jvp)

    def _group_size(self) -> int:
        return self._chunk or self._samples

    def _step(
        self, offsets: Tensors, velocity: Tensors, inputs: Inputs, targets: Tensor | None
    ) -> None:
        self._descend(offsets, velocity, inputs, targets)

    def _predict(self, offsets: Tensors, inputs: Inputs) -> Tensor:
        return torch.add(*self._push(offsets, inputs))

    def _output_and_jvp(self, offsets: Tensors, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """f(x), computed once, and J(x) D for each sample."""

        def along(offset: Tensors) -> tuple[Tensor, ...]:
            return jvp(lambda weights: self._forward(inputs, weights), (self._weights,), (offset,))

        output, tangents = vmap(along, out_dims=(None, 0))(offsets)  # type: ignore[arg-type]
        return output, tangents

    def _sweeps_and_update(
        self, offsets: Tensors, velocity: Tensors, inputs: Inputs, targets: Tensor | None
    ) -> None:
        output, residual = self._output_and_jvp(offsets, inputs)
        if targets is not None:
            residual = residual - (targets - output)
        pullback = vjp(lambda weights: self._forward(inputs, weights), self._weights)[1]
        (gradients,) = vmap(pullback)(residual / output.numel())
        for name, gradient in gradients.items():
            torch.add(gradient, velocity[name], alpha=self._momentum, out=velocity[name])
            offsets[name].sub_(velocity[name], alpha=self._lr)


class JacrevSampler(Rival):
    """The expert's way: vmap of jacrev writes out the rows of J, and the rest is matrix products.

    `chunk` counts examples. Their rows serve both products and are then dropped, so chunks repeat
    no pass. Only the rows are compiled: the products are already single calls, made in place.
    """

    def __init__(self, model: nn.Module, **settings: Any) -> None:
        super().__init__(model, **settings)
        self._rows = self._compiled(self._rows_and_output)

    def _step(
        self, offsets: Tensors, velocity: Tensors, inputs: Inputs, targets: Tensor | None
    ) -> None:
        decay = self._momentum
        for examples, part in self._chunks(inputs):
            rows, output = self._rows(part)
            residual = _products(offsets, rows)
            if targets is not None:
                residual -= (targets[examples] - output).flatten()
            residual /= _count(inputs) * output[0].numel()
            for name, moving in velocity.items():
                moving.view(len(moving), -1).addmm_(residual, rows.pop(name), beta=decay)
            decay = 1.0
        torch._foreach_sub_(list(offsets.values()), list(velocity.values()), alpha=self._lr)

    def _predict(self, offsets: Tensors, inputs: Inputs) -> Tensor:
        def samples(part: Inputs) -> Tensor:
            rows, output = self._rows(part)
            return output + _products(offsets, rows).view(-1, *output.shape)

        return torch.cat([samples(part) for _, part in self._chunks(inputs)], 1)

    def _chunks(self, inputs: Inputs) -> Iterator[tuple[slice, Inputs]]:
        size = self._chunk or _count(inputs)
        for start in range(0, _count(inputs), size):
            examples = slice(start, start + size)
            yield examples, _indexed(inputs, examples)

    def _rows_and_output(self, inputs: Inputs) -> tuple[Tensors, Tensor]:
        """Each parameter's columns of J, (N C, p), and the output, (N, C)."""

        def one(weights: Tensors, example: Inputs) -> tuple[Tensor, Tensor]:
            output = self._forward(_indexed(example, None), weights)[0]
            return output, output

        rows, output = vmap(jacrev(one, has_aux=True), (None, 0))(self._weights, inputs)
        return {name: j.reshape(output.numel(), -1) for name, j in rows.items()}, output


def _products(offsets: Tensors, rows: Tensors) -> Tensor:
    """D J', (T, N C)."""
    first, *others = ((d.view(len(d), -1), rows[name].T) for name, d in offsets.items())
    total = torch.mm(*first)
    for operands in others:
        total.addmm_(*operands)
    return total


def _count(inputs: Inputs) -> int:
    return len(next(iter(inputs.values())) if isinstance(inputs, Mapping) else inputs)


def _indexed(inputs: Inputs, index: slice | None) -> Inputs:
    if isinstance(inputs, Mapping):
        return {name: tensor[index] for name, tensor in inputs.items()}
    return inputs[index]


RIVALS: dict[str, type[Rival]] = {"usual": TorchFuncSampler, "expert": JacrevSampler}
