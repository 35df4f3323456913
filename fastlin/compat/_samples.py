"""A posterior's samples: offsets for the core, and theta for whoever asks."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from .._data import Batch, Batches, is_finite, prefetched
from .._jacobian import Jacobian
from .._likelihood import Likelihood
from .._model import ModelAdapter, Watch, detached, device_of, locked, state_of
from .._operators import DatasetJacobian
from .._planner import Linearizer, Workload
from .._runtime.checksum import checksum, is_checksum
from .._runtime.digest import digest
from .._runtime.errors import FastlinError
from .._runtime.scratch import piece_on
from ._errors import InvalidValue
from ._sampler import Offsets, Sampler, truncation

#: The examples that `eval` takes at a time on a CPU, once it is given over twice as many.
_AT_ONCE = 1 << 13


def network_digest(network: nn.Module) -> str:
    """A digest of the weights and buffers in float32, so that it survives `network.double()`."""
    with locked(network):
        return digest(
            t.float() if isinstance(t, Tensor) and t.is_floating_point() else t
            for t in state_of(network)
        )


def is_network_digest(network: nn.Module, saved: str) -> bool:
    """Whether `saved` is that digest, or the checksum that earlier files have in its place."""
    if not is_checksum(saved):
        return saved == network_digest(network)
    with locked(network):
        values = network.state_dict().values()
        return saved == checksum(t.float() for t in values if isinstance(t, Tensor))


def _pieces(batch: Batch, adapter: ModelAdapter) -> list[Batch]:
    """In a session, a large `batch` in parts, if a trial shows that this changes no output."""
    inputs, size = batch.inputs, piece_on(adapter.device, _AT_ONCE)
    if (examples := inputs.examples() or 0) <= 2 * size or not adapter.splits(inputs):
        return [batch]
    return [batch._replace(inputs=inputs.part(at, at + size)) for at in range(0, examples, size)]


class _Part(NamedTuple):
    """The samples' outputs and the network's, on the `batches` that shared a forward pass."""

    z: Tensor
    f: Tensor
    batches: int


class Samples:
    """Adding a small offset to a weight loses digits, so theta is a copy, made on demand.

    It becomes the original when it is assigned, or written to in place.
    """

    def __init__(self, sampler: Sampler, offsets: Offsets | None = None) -> None:
        self._sampler, self._offsets = sampler, offsets
        self._theta: Tensor | None = None
        #: Theta's digest, once someone else has theta and may write to it.
        self._seen: str | None = None
        #: The adapter whose parameters and device the offsets were last found to suit.
        self._adapter: ModelAdapter | None = None
        self._network, self._watch = network_digest(sampler.network), Watch(in_full=True)
        #: The parameters that theta was centred on when it was copied.
        self._names = sampler._names

    @classmethod
    def assigned(cls, sampler: Sampler, theta: Tensor) -> "Samples":
        if not isinstance(theta, Tensor) or theta.ndim != 2:
            raise InvalidValue("theta must be a tensor of shape (P, S).")
        samples = cls(sampler)
        with detached(theta.device):  # an inference tensor cannot be written to
            samples._hold(theta.clone() if theta.is_inference() else theta)
        samples._lend()
        return samples

    @classmethod
    def loaded(cls, sampler: Sampler, weights: Tensor | Offsets) -> "Samples":
        """The samples in a file's `weights`, whose centre may not be theta's."""
        if isinstance(weights, Offsets):
            return cls(sampler, sampler._adopted(weights))
        centre = sampler._file_centre(len(weights))
        samples = cls(sampler, Offsets(sampler._offsets(weights, centre), sampler._names))
        if torch.equal(centre, sampler._centre()):
            with detached(centre.device):
                samples._hold(weights.to(centre.device, sampler.dtype, copy=True))
        return samples

    @property
    def nbytes(self) -> int:
        held = self._theta, self._offsets and self._offsets.values
        return sum(tensor.nbytes for tensor in held if isinstance(tensor, Tensor))

    @property
    def width(self) -> int | None:
        """The width of the sketch that holds them, if one does."""
        self._follow_changes()
        sketch = self._offsets and self._offsets.sketch
        return sketch.width if sketch else None

    def _hold(self, theta: Tensor) -> None:
        self._theta, self._seen, self._names = theta, None, self._sampler._names

    def _lend(self) -> Tensor:
        assert self._theta is not None
        self._seen = self._seen or digest([self._theta.T])
        return self._theta

    def _follow_theta(self) -> None:
        """Compare theta by its values, since a write through `.data` or NumPy leaves no trace."""
        if self._theta is not None and self._seen:
            if (seen := digest([self._theta.T])) != self._seen:
                self._offsets, self._seen = None, seen

    def _follow_changes(self) -> None:
        if network_digest(self._sampler.network) != self._network:
            raise InvalidValue(
                "The network's weights or buffers have changed since these samples were made. "
                "Restore them, or train again."
            )
        self._follow_theta()
        if self._offsets is not None and self._names != self._sampler._names:
            # A forward pass has since shown which layer is the last.
            self._sampler._check_rows(self._offsets.n_params)
            self._names, self._theta, self._adapter = self._sampler._names, None, None
            self._offsets = self._offsets._replace(names=self._names)

    def theta(self) -> Tensor:
        self._follow_changes()
        if self._theta is None:
            self._hold(self._sampler._weights(self.offsets(), self._sampler.theta_t))
        return self._lend()

    def offsets(self) -> Offsets:
        """The offsets, on the device where the network now is."""
        self._follow_changes()
        sampler = self._sampler
        if self._offsets is None:
            assert self._theta is not None
            self._offsets = Offsets(sampler._offsets(self._theta), sampler._names)
            self._names, self._adapter = sampler._names, None
        values, names, _ = self._offsets
        if names == sampler._names:
            sampler._check_rows(self._offsets.n_params)
        with detached(values.device):
            self._offsets = self._offsets._replace(values=values.to(device_of(sampler.network)))
        return self._offsets

    def _bound(self) -> tuple[Offsets, Linearizer]:
        """The offsets, and the linearizer of the `locked` model, whose weights must be unchanged.

        Every weight is read, but by the watch unless it sees a change: that is the quicker.
        """
        sampler = self._sampler
        self._follow_theta()
        if (offsets := self._offsets) is not None and self._names == sampler._names:
            linearizer = sampler._linearizer(offsets.names)
            if linearizer.adapter is self._adapter and self._watch.unchanged(sampler._model):
                return offsets, linearizer
        offsets = self.offsets()
        (linearizer := sampler._linearizer(offsets.names)).refresh()
        self._watch.remember(sampler._model)
        self._adapter = linearizer.adapter
        return offsets, linearizer

    def predict(
        self, data: Batch | Batches, rank: int | None, verbose: bool
    ) -> tuple[Tensor, Tensor]:
        """The samples' outputs (S, N, C) and the network's (N, C), in the working dtype."""
        batches = None if isinstance(data, Batch) else data
        first = data if isinstance(data, Batch) else data.peek(1)[0]
        self._sampler._meet(first.inputs)
        truncated, total = truncation(rank), 1 if batches is None else batches.count

        def jacobians(workload: Workload) -> Iterator[tuple[int, Jacobian]]:
            if batches is not None and not (total == 1 and batches.fixed):
                return DatasetJacobian(linearizer, batches, Likelihood()).unsplit(workload)
            pieces = _pieces(first, linearizer.adapter) if batches is None else [first]
            checked = prefetched(pieces, linearizer.adapter.device)
            return ((1, linearizer.jacobian(batch, workload)) for batch in checked)

        def work() -> list[_Part]:
            samples, parts = values.shape[0], []
            workload = (
                sketch.workload(linearizer, samples) if sketch else linearizer.workload(samples, 1)
            )
            with tqdm(total=total, unit="batch") if verbose else nullcontext() as bar:
                for count, whole in jacobians(workload):
                    J = truncated(whole)
                    f = J.output.reshape(J.output.shape[0], -1)
                    moved = torch.cat([*sketch.push(J, values)]) if sketch else J.jvp(values)
                    parts.append(_Part(moved.view(-1, *f.shape) + f, f, count))
                    del J, whole  # a swept one holds a whole forward pass
                    if bar is not None:
                        bar.update(count)
            return parts

        with locked(self._sampler._model):
            (values, _, sketch), linearizer = self._bound()
            parts = linearizer.run(work, batches)
        sampled, plain, _ = zip(*parts, strict=True)
        z, f = (torch.cat(sampled, 1), torch.cat(plain)) if parts[1:] else parts[0][:2]
        if not is_finite(z):
            finite = [is_finite(one) for part in parts for one in part.z.chunk(part.batches, 1)]
            number = 0 if batches is None else finite.index(False)
            raise FastlinError(
                f"The samples' outputs are NaN or infinite on batch {number}. Check that batch's "
                "inputs, and theta."
            )
        return z, f
