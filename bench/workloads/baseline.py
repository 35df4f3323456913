"""Algorithm 1 in plain torch.func: vmap of jvp, vmap of vjp, then an update in place."""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch.func import functional_call, jvp, vjp, vmap

from fastlin._kernels import fill_normal

Inputs = Tensor | Mapping[str, Tensor]
Tensors = dict[str, Tensor]


class TorchFuncSampler:
    """Samples over every parameter of `model`, started from the noise that fastlin draws.

    `chunk` samples go through the model at once. `dtype=torch.bfloat16` runs the model under
    autocast and keeps the state in float32. `compiler` names a back end of `torch.compile`.
    """

    def __init__(
        self,
        model: nn.Module,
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
        self._weights = {name: p.detach() for name, p in model.named_parameters()}
        device = next(model.parameters()).device.type
        self._autocast = functools.partial(
            torch.autocast, device, torch.bfloat16, enabled=dtype == torch.bfloat16
        )
        # Under autocast, batch norm gives a bfloat16 output a float32 tangent, which the next
        # convolution rejects. So its weights and statistics are cast by hand.
        self._dtype = dtype
        self._batch_norm = {
            f"{prefix}.{name}": tensor
            for prefix, module in model.named_modules()
            if isinstance(module, nn.BatchNorm2d) and dtype == torch.bfloat16
            for name, tensor in module.state_dict().items()
            if tensor.is_floating_point()
        }
        # Each chunk of each parameter owns its storage: jvp copies a view that starts further in.
        chunk = chunk or samples
        self._offsets = [
            {name: w.new_empty(len(part), *w.shape) for name, w in self._weights.items()}
            for part in torch.arange(samples).split(chunk)
        ]
        self._seed, self._prior_std, self._chunk = seed, prior_std, chunk
        self._step: Callable[..., None] = self._step_chunk
        self._predict: Callable[..., tuple[Tensor, Tensor]] = self._output_and_jvp
        if compiler is not None:
            self._step = torch.compile(self._step_chunk, backend=compiler, fullgraph=True)
            self._predict = torch.compile(self._output_and_jvp, backend=compiler, fullgraph=True)
        self.reset()

    def reset(self) -> None:
        """Sets the offsets to the prior's draw, and the velocities to zero."""
        self._velocities: list[Tensors] = []  # made by the first step: predicting needs none
        for i, offsets in enumerate(self._offsets):
            column = 0
            for offset in offsets.values():
                flat = offset.view(len(offset), -1)
                fill_normal(flat, self._seed, self._prior_std, i * self._chunk, column)
                column += flat.shape[1]

    def keep_first_sample(self) -> None:
        """Drop the other samples, and go on without the compiler."""
        self._offsets, self._velocities = (
            [{name: tensor[:1].clone() for name, tensor in chunk.items()} for chunk in state[:1]]
            for state in (self._offsets, self._velocities)
        )
        self._step, self._predict = self._step_chunk, self._output_and_jvp

    @torch.no_grad()
    def step(self, inputs: Inputs, targets: Tensor | None = None) -> None:
        """One momentum step on a batch. Classification has no targets."""
        self._velocities = self._velocities or [
            {name: torch.zeros_like(d) for name, d in chunk.items()} for chunk in self._offsets
        ]
        for offsets, velocity in zip(self._offsets, self._velocities, strict=True):
            self._step(offsets, velocity, inputs, targets)

    @torch.no_grad()
    def predict(self, inputs: Inputs) -> Tensor:
        """f(x) + J(x) D for each sample: (T, N, C)."""
        return torch.cat([torch.add(*self._predict(chunk, inputs)) for chunk in self._offsets])

    def offsets_at(self, name: str, columns: Tensor) -> Tensor:
        """Some entries of one flattened parameter's offsets: (T, columns)."""
        return torch.cat([o[name].view(len(o[name]), -1)[:, columns] for o in self._offsets])

    def _forward(self, inputs: Inputs, weights: Tensors) -> Tensor:
        args, kwargs = ((), dict(inputs)) if isinstance(inputs, Mapping) else ((inputs,), {})
        cast = {k: weights.get(k, t).to(self._dtype) for k, t in self._batch_norm.items()}
        with self._autocast():
            output = functional_call(self._model, weights | cast, args, kwargs)
        logits: Tensor = getattr(output, "logits", output)
        return logits.float()

    def _output_and_jvp(self, offsets: Tensors, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """f(x), computed once, and J(x) D for each sample."""

        def along(offset: Tensors) -> tuple[Tensor, ...]:
            return jvp(lambda weights: self._forward(inputs, weights), (self._weights,), (offset,))

        output, tangents = vmap(along, out_dims=(None, 0))(offsets)  # type: ignore[arg-type]
        return output, tangents

    def _step_chunk(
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
