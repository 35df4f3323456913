"""The two samplers: over all of a network's parameters, and over its last layer's weight."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._data import Inputs
from .._jacobian import Jacobian
from .._model import Columns, ModelAdapter, detached, eval_context, locked
from .._runtime.arguments import integer
from . import _head
from ._errors import InvalidValue
from ._network import Called, Extracted
from ._sampler import Offsets, Pair, Sampler, plain_features

__all__ = ["ConjugateKernelSampler", "NeuralTangentKernelSampler"]


class NeuralTangentKernelSampler(Sampler):
    """A sampler over all of a network's parameters.

    `theta` has a row for each entry of each tensor in `named_parameters()`. Tied parameters appear
    once.

    Attributes:
        network: The network that is sampled.
        device: The network's device.
        dtype: The dtype of the samples.
    """

    def __init__(self, network: nn.Module, dtype: torch.dtype | None = None) -> None:
        super().__init__(network, dtype)
        floats = (p for p in network.parameters() if p.is_floating_point() and p.numel())
        self._names = Columns.of(self._model, floats).names

    def _meet(self, inputs: Inputs) -> None:
        """The order of the parameters is all that there is to know."""

    def _sampled(self) -> list[str]:
        """The parameters that require grad; or all, if the whole network is frozen."""
        with locked(self._model):
            trainable = [p for p in self._columns().parameters if p.requires_grad]
        names = Columns.of(self._model, trainable).names or self._names
        if names != self._names:
            self._differs(
                "frozen parameters keep their trained values in every sample. To sample them too, "
                "call network.requires_grad_(True) first."
            )
        return names

    def _draw(self, offsets: Offsets, std: float) -> None:
        every, own = self._columns(), self._columns(offsets.names)
        starts = dict(zip(own.names, own.starts, strict=True))
        for row in offsets.values:
            for name, parameter in zip(every.names, every.parameters, strict=True):
                size = parameter.numel()
                part = row.narrow(0, starts[name], size) if name in starts else None
                if part is not None and part.dtype == self.dtype:
                    part.normal_(0, std)
                    continue
                noise = torch.randn(size, dtype=self.dtype, device=row.device)
                if part is not None:
                    part.copy_(noise).mul_(std)

    @property
    def params(self) -> dict[str, Tensor]:
        """The network's parameters, detached, as a dict by name."""
        return {name: p.detach() for name, p in self.network.named_parameters()}

    def fnet(self, params: Mapping[str, Tensor], x: Any) -> Any:
        """Return the network's output on `x`, with `params` in place of its own parameters."""
        # functional_call leaves the stand-ins behind in a module that is registered twice.
        held = [(module, dict(module._parameters)) for module in self.network.modules()]
        try:
            return torch.func.functional_call(self.network, dict(params), (x,))
        finally:
            for module, parameters in held:
                module._parameters.update(parameters)

    def vjp(self, x: Any, v: Tensor, J: Pair | None = None) -> Tensor:
        """Return J'v, of shape (P, S), for `v` of shape (n, C, S)."""
        return self._vjp(x, v, J)

    def jvp_single(self, theta: Tensor, params: Mapping[str, Tensor], x: Any) -> Tensor:
        """Return J (theta - theta_t), of shape (n, C), for one sample `theta` of shape (P,).

        The Jacobian is taken at `params`.
        """
        return self._around(params)._jvp(x, self._offsets(theta[:, None]), None)[1][..., 0]


class ConjugateKernelSampler(Sampler):
    """A sampler over the last layer's weight. The bias is not sampled.

    Row `c * D + d` of `theta` is entry (c, d) of the weight. The first batch shows which layer runs
    last. Until then, the sampler assumes that this is the layer that was registered last.

    Attributes:
        network: The network that is sampled.
        device: The network's device.
        dtype: The dtype of the samples.
    """

    def __init__(
        self,
        network: nn.Module,
        dtype: torch.dtype | None = None,
        feature_extractor: Callable[[Any], Tensor] | None = None,
        num_features: int | None = None,
        num_outputs: int | None = None,
    ) -> None:
        super().__init__(network, dtype)
        self._extractor, self._met = feature_extractor, False
        #: Whether LinearSampling, given this posterior's loss, would ignore the extractor.
        self._extractor_is_new = False
        #: The network's own last layer, where its values are the centre of theta.
        self._head: list[Tensor] = [_head.assumed_weight(network)]
        self._names = Columns.of(self._model, self._head).names
        self._stated: tuple[int | None, int | None] = None, None
        if feature_extractor is not None:
            if not callable(feature_extractor):
                raise InvalidValue(
                    f"feature_extractor must be a function or a module, not {feature_extractor!r}."
                )
            self._stated = (
                None if num_outputs is None else integer("num_outputs", num_outputs),
                None if num_features is None else integer("num_features", num_features),
            )
            shape = self._stated[0] or self.num_output, self._stated[1] or self.llp
            if shape != (self.num_output, self.llp):
                self._extract(shape)
        self._file_classes = self.num_output

    def _extract(self, shape: tuple[int, int]) -> None:
        assert self._extractor is not None
        with detached(self.device):
            self._model, self._names = Extracted(self.network, self._extractor, shape), ["weight"]
        if [p.shape for p in self._head] != [shape]:
            self._head = []

    def _meet(self, inputs: Inputs) -> None:
        if self._met:
            return
        model = Called(self.network)
        with locked(model):
            adapter = ModelAdapter(model, self._working_dtype())
            with eval_context(adapter.model, adapter.device):
                names, shape, agrees = _head.find(adapter, self.network, inputs, self._extractor)
        titles = "num_outputs", "num_features"
        for title, stated, seen in zip(titles, self._stated, shape or (), strict=False):
            if stated not in (None, seen):
                raise InvalidValue(f"{title} is {stated}, but the first batch gives {seen}.")
        self._model, self._names, self._met = model, names, True
        self._head = list(Columns(model, names).parameters)
        if self._extractor is not None:
            if shape is not None and not agrees:
                self._extract(shape)
            if self._extractor_is_new:
                self._differs("feature_extractor is used for regression too.")
        elif shape is not None and not agrees:
            self._differs(
                "the last layer and its features come from the forward pass. Here they differ from "
                "the network's children in a chain, which miss a functional activation, a change "
                "of order, or a second use of a module or a weight. Samples that LinearSampling "
                "saved for this network must be trained again."
            )

    def _draw(self, offsets: Offsets, std: float) -> None:
        values = offsets.values
        noise = torch.randn(values.shape[::-1], dtype=self.dtype, device=values.device)
        values.copy_(noise.T).mul_(std)

    def _centre(self) -> Tensor:
        if not self._head:
            return self._file_centre(self._columns().n_params)
        return torch.cat([p.detach().flatten() for p in self._head])

    def _file_centre(self, rows: int) -> Tensor:
        if self._met:
            self._check_rows(rows)
        return _head.assumed_centre(self.network, rows, self._file_classes)

    def _written_out(self, jacobian: Jacobian) -> Tensor:
        features = plain_features(jacobian)
        return super()._written_out(jacobian) if features is None else features

    @property
    def theta_t(self) -> Tensor:
        """The last layer's trained weight, flattened to shape (C D,)."""
        centre = self._centre()
        if not torch.equal(centre, self._file_centre(len(centre))):
            self._differs(
                "theta is centred on the last layer's weight, even where no bias follows that "
                "weight in the parameters. Predictions and weight files are unchanged."
            )
        return centre

    @property
    def params(self) -> tuple[Tensor, ...]:
        """All the network's parameters, detached, as a tuple."""
        return tuple(p.detach() for p in self.network.parameters())

    @property
    def num_output(self) -> int:
        """The number of the last layer's outputs, C."""
        return len(self._columns().parameters[0])

    @property
    def llp(self) -> int:
        """The number of the last layer's inputs, D."""
        return self._columns().n_params // self.num_output

    @property
    def features(self) -> Callable[[Any], Tensor]:
        """The function that maps a batch to the last layer's input, of shape (n, D)."""
        if self._extractor is not None:
            return self._extractor
        return lambda x: self.compute_full_jacobian(x)[0]

    def vjp(self, x: Any, V: Tensor, J: Pair | None = None) -> Tensor:
        """Return J'V, of shape (C D, S), for `V` of shape (n, C, S)."""
        return self._vjp(x, V, J)
