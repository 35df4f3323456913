"""What the two samplers share: the rows of theta, the prior's draws, and products with J.

LinearSampling's theta is (P, S) and holds weights. The core's offsets are (S, P), and may leave
out parameters that stay where they are.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from .._data import Inputs, one_argument
from .._forms import Hashed
from .._jacobian import Jacobian
from .._model import Columns, detached, device_of
from .._model.parallel import unwrapped
from .._planner import Linearizer
from .._runtime import memory
from .._runtime.arguments import integer, real
from .._runtime.log import Log
from ._errors import InvalidValue
from ._network import Called, dtype_of

R = TypeVar("R")
#: A Jacobian written out, (n, C, P) or as features (n, D), and the network's output (n, C).
Pair = tuple[Tensor, Tensor]


class Offsets(NamedTuple):
    """`values` (S, Q) are the offsets of the parameters `names`, in the sampler's model.

    With a `sketch`, they are (S, k), and are its coordinates.
    """

    values: Tensor
    names: list[str]
    sketch: Hashed | None = None

    @property
    def n_params(self) -> int:
        return self.values.shape[1] if self.sketch is None else self.sketch.n_params


def size_of(name: str, value: Any) -> float:
    """A finite number that is not negative."""
    value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    return 0.0 if isinstance(value, int | float) and value == 0 else real(name, value)


def plain_features(jacobian: Jacobian) -> Tensor | None:
    """The features (n, D), if the Jacobian is a row of them for each example and has no bias."""
    features = jacobian.features
    if features is None or features.head.bias or len(features.features) != len(jacobian.output):
        return None
    return jacobian.feature_matrix


def truncation(rank: int | None) -> Callable[[Jacobian], Jacobian]:
    """Cuts plain features down to `rank`, if one is given, and any other Jacobian as a whole."""
    if rank is None:
        return lambda jacobian: jacobian
    kept = integer("rank_restriction", rank)

    def truncated(jacobian: Jacobian) -> Jacobian:
        term = None if plain_features(jacobian) is None else copy.copy(jacobian.features)
        matrix = term.features if term else jacobian.dense("Use fewer examples")
        left, values, right = torch.linalg.svd(matrix, full_matrices=False)
        matrix = (left[:, :kept] * values[:kept]) @ right[:kept]
        if term is None:
            return Jacobian.of_matrix(jacobian.output, matrix)
        term.features = matrix
        return Jacobian.of(jacobian.output, jacobian.n_params, None, term)

    return truncated


class Sampler(ABC):
    """LinearSampling's kernel function: theta's layout, its prior, and products with J."""

    def __init__(self, network: nn.Module, dtype: torch.dtype | None) -> None:
        network = unwrapped(network)
        self.network, self.device = network, device_of(network)
        self.dtype = dtype_of(network)
        if dtype not in (None, self.dtype):
            raise InvalidValue(
                f"The network is in {self.dtype}, but the precision asked for is {dtype}. Make "
                "them agree: the network is never cast."
            )
        self._working = torch.promote_types(self.dtype, torch.float32)
        self._log = Log()
        self._model: nn.Module = Called(network)
        #: The parameters that make up the rows of theta.
        self._names: list[str] = []
        self._kept: Linearizer | None = None

    @abstractmethod
    def _draw(self, offsets: Offsets, std: float) -> None:
        """Fill `offsets` from the global generator, in LinearSampling's order."""

    @abstractmethod
    def _meet(self, inputs: Inputs) -> None:
        """Settle whatever takes a forward pass to find."""

    def _differs(self, message: str) -> None:
        """Warn, once for each posterior, of a result that is not LinearSampling's."""
        self._log.warn(f"unlike in LinearSampling, {message}")

    def _sampled(self) -> list[str]:
        return self._names

    def _centre(self) -> Tensor:
        return torch.cat([p.detach().flatten() for p in self._columns().parameters])

    def _file_centre(self, rows: int) -> Tensor:
        """What the weights in a file are measured from."""
        self._check_rows(rows)
        return self._centre()

    def _columns(self, names: list[str] | None = None) -> Columns:
        return Columns(self._model, names or self._names)

    def _check_rows(self, rows: int) -> None:
        if rows != (width := self._columns().n_params):
            raise InvalidValue(
                f"The samples have {rows:,} rows, but this posterior has {width:,} parameters. Use "
                "the network and the glm_type that they were made with."
            )

    def _working_dtype(self) -> torch.dtype:
        if self._working != self.dtype:
            self._differs(f"a network in {self.dtype} is linearised in float32.")
        return self._working

    def _new_linearizer(self, names: list[str]) -> Linearizer:
        return Linearizer(self._model, self._columns(names), self._working_dtype())

    def _linearizer(self, names: list[str]) -> Linearizer:
        """Return the cached linearizer, so that each path through the network is checked once."""
        kept = self._kept
        if kept is None or kept.model is not self._model or kept.columns.names != names:
            kept = self._kept = self._new_linearizer(names)
        return kept

    def _allocated(self, samples: int, size: int) -> Tensor:
        """Room for offsets, (S, size), on the network's device."""
        device, needed = device_of(self.network), samples * size * self._working.itemsize
        memory.require_free(needed, device, f"S={samples}", "Use fewer samples")
        with detached(device):
            return memory.allocate_padded((samples, size), self._working, device, zero=False)

    def _prior(self, names: list[str], samples: int, std: float) -> Offsets:
        offsets = Offsets(self._allocated(samples, self._columns(names).n_params), names)
        with detached(offsets.values.device):
            self._draw(offsets, std)
        return offsets

    def _weights(self, offsets: Offsets, centre: Tensor) -> Tensor:
        """(P, S), with each sample contiguous."""
        values, device = offsets.values, offsets.values.device
        with detached(device):
            if offsets.sketch is not None:
                needed = 2 * len(values) * len(centre) * values.itemsize
                remedy = "Use test or eval, which do without it"
                memory.require_free(needed, device, "Writing out theta", remedy)
                values = offsets.sketch.lift(values)
            if len(centre) == values.shape[1]:
                return (values + centre.to(device)).to(self.dtype).T
            weights, every = centre.to(values).repeat(len(values), 1), self._columns()
            starts = dict(zip(every.names, every.starts, strict=True))
            sizes = [p.numel() for p in self._columns(offsets.names).parameters]
            for name, part in zip(offsets.names, values.split(sizes, 1), strict=True):
                weights.narrow(1, starts[name], part.shape[1]).add_(part)
            return weights.to(self.dtype).T

    def _offsets(self, theta: Tensor, centre: Tensor | None = None) -> Tensor:
        """(S, P), from weights (P, S)."""
        if not isinstance(theta, Tensor) or theta.ndim != 2 or not theta.numel():
            found = tuple(theta.shape) if isinstance(theta, Tensor) else type(theta).__name__
            raise InvalidValue(f"theta must be a tensor of shape (P, S), not {found}.")
        if centre is None:
            self._check_rows(len(theta))
            centre = self.theta_t
        with detached(centre.device):
            values = memory.allocate_padded(
                theta.shape[::-1], self._working, centre.device, zero=False
            )
            return values.copy_(theta.T).sub_(centre)

    def _adopted(self, offsets: Offsets) -> Offsets:
        """A copy of sketched `offsets` from a file, once they are seen to suit the network."""
        known = all(name in self._names for name in offsets.names)
        if not known or self._columns(offsets.names).n_params != offsets.n_params:
            raise InvalidValue(
                "The samples are of other parameters than this posterior's. Use the network that "
                "they were made with, and glm_type='DNN'."
            )
        values = self._allocated(*offsets.values.shape)
        with detached(values.device):
            return offsets._replace(values=values.copy_(offsets.values))

    def _at(self, x: Any, samples: int, use: Callable[[Jacobian], R]) -> R:
        self._meet(inputs := one_argument(x))
        return self._linearizer(self._names).at(inputs, use, samples, 1)

    def _output(self, jacobian: Jacobian) -> Tensor:
        return jacobian.output.reshape(len(jacobian.output), -1).to(self.dtype)

    def _written_out(self, jacobian: Jacobian) -> Tensor:
        return jacobian.dense("Use fewer examples").view(
            len(jacobian.output), -1, jacobian.n_params
        )

    def _jvp(self, x: Any, offsets: Tensor, pair: Pair | None) -> Pair:
        if pair is not None:
            matrix, f = pair
            if matrix.ndim == 2:
                by_class = offsets.to(matrix).unflatten(1, (-1, matrix.shape[1]))
                return f, torch.einsum("nd,scd->ncs", matrix, by_class)
            return f, matrix @ offsets.to(matrix).T

        def use(jacobian: Jacobian) -> Pair:
            f = self._output(jacobian)
            return f, jacobian.jvp(offsets).T.reshape(*f.shape, -1).to(self.dtype)

        return self._at(x, len(offsets), use)

    def _vjp(self, x: Any, v: Tensor, pair: Pair | None) -> Tensor:
        if pair is not None:
            matrix = pair[0]
            if matrix.ndim == 2:
                return torch.einsum("nd,ncs->cds", matrix, v.to(matrix)).flatten(0, 1)
            return torch.einsum("ncp,ncs->ps", matrix, v.to(matrix))

        def use(jacobian: Jacobian) -> Tensor:
            if v.shape[:-1] != (shape := self._output(jacobian).shape):
                raise InvalidValue(
                    f"Expected a tensor of shape {(*shape, 'S')}, and got {tuple(v.shape)}."
                )
            total = jacobian.output.new_zeros(v.shape[-1], jacobian.n_params)
            jacobian.add_vjp_(total, v.flatten(0, 1).T.to(total, copy=True).contiguous())
            return total.to(self.dtype).T

        return self._at(x, v.shape[-1], use)

    def _around(self, params: Mapping[str, Tensor] | Iterable[Tensor]) -> "Sampler":
        """This sampler, or one on a copy of the network if `params` are not the network's own."""
        own = dict(self.network.named_parameters())
        given = params if isinstance(params, Mapping) else dict(zip(own, params, strict=True))
        if all(torch.equal(value, own[name]) for name, value in given.items()):
            return self
        other = copy.deepcopy(self)
        with torch.no_grad():
            for name, value in given.items():
                other.network.get_parameter(name).copy_(value)
        return other

    @property
    def theta_t(self) -> Tensor:
        """The trained values of the sampled parameters, of shape (P,)."""
        return self._centre()

    def sample_theta(self, S: int, scale: float) -> Tensor:
        """Return `theta_t` plus normal noise of standard deviation `scale`, of shape (P, S)."""
        offsets = self._prior(self._sampled(), integer("S", S), size_of("scale", scale))
        return self._weights(offsets, self.theta_t)

    def compute_full_jacobian(self, x: Any) -> Pair:
        """Return the Jacobian on the batch `x`, and the network's output, of shape (n, C).

        The Jacobian has shape (n, C, P). For a last layer, its features (n, D) take its place.
        """
        return self._at(x, 1, lambda J: (self._written_out(J).to(self.dtype), self._output(J)))

    def jvp(self, x: Any, theta: Tensor, J: Pair | None = None) -> Pair:
        """Return the network's output (n, C), and J (theta - theta_t), of shape (n, C, S).

        If `J` is a pair from `compute_full_jacobian`, it is used in place of `x`.
        """
        if J is None:
            self._meet(one_argument(x))
        return self._jvp(x, self._offsets(theta), J)

    def compute_flin(self, x: Any, theta: Tensor, J: Pair | None = None) -> Tensor:
        """Return the linearised network's outputs for the samples `theta`, of shape (n, C, S)."""
        f, u = self.jvp(x, theta, J)
        return f[..., None] + u

    def vjp_single(
        self, v: Tensor, params: Mapping[str, Tensor] | Iterable[Tensor], x: Any
    ) -> Tensor:
        """Return J'v, of shape (P,), for `v` of shape (n, C). J is taken at `params`."""
        return self._around(params)._vjp(x, v[..., None], None)[:, 0]
