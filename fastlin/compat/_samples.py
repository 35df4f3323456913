"""A posterior's samples: offsets for the core, and theta for whoever asks."""

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from .._data import Batches
from .._jacobian import Jacobian
from .._likelihood import Likelihood
from .._model import detached, device_of, locked, state_of
from .._operators import DatasetJacobian
from .._runtime.checksum import checksum, is_checksum
from .._runtime.digest import digest
from .._runtime.errors import FastlinError
from ._errors import InvalidValue
from ._sampler import Offsets, Sampler, truncation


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


class Samples:
    """Adding a small offset to a weight loses digits, so theta is a copy, made on demand.

    It becomes the original when it is assigned, or written to in place.
    """

    def __init__(self, sampler: Sampler, offsets: Offsets | None = None) -> None:
        self._sampler, self._offsets = sampler, offsets
        self._theta: Tensor | None = None
        self._seen = ""
        self._network = network_digest(sampler.network)
        #: The parameters that theta was centred on when it was copied.
        self._names = sampler._names

    @classmethod
    def assigned(cls, sampler: Sampler, theta: Tensor) -> "Samples":
        if not isinstance(theta, Tensor) or theta.ndim != 2:
            raise InvalidValue("theta must be a tensor of shape (P, S).")
        samples = cls(sampler)
        with detached(theta.device):  # an inference tensor cannot be written to
            samples._hold(theta.clone() if theta.is_inference() else theta)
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
        self._theta, self._seen, self._names = theta, digest([theta.T]), self._sampler._names

    def _follow_changes(self) -> None:
        if network_digest(self._sampler.network) != self._network:
            raise InvalidValue(
                "The network's weights or buffers have changed since these samples were made. "
                "Restore them, or train again."
            )
        # By its values: a write through `.data` or NumPy leaves no other trace.
        if self._theta is not None and (seen := digest([self._theta.T])) != self._seen:
            self._offsets, self._seen = None, seen
        if self._offsets is not None and self._names != self._sampler._names:
            # A forward pass has since shown which layer is the last.
            self._sampler._check_rows(self._offsets.n_params)
            self._names, self._theta = self._sampler._names, None
            self._offsets = self._offsets._replace(names=self._names)

    def theta(self) -> Tensor:
        self._follow_changes()
        if self._theta is None:
            self._hold(self._sampler._weights(self.offsets(), self._sampler.theta_t))
        assert self._theta is not None
        return self._theta

    def offsets(self) -> Offsets:
        """The offsets, on the device where the network now is."""
        self._follow_changes()
        sampler = self._sampler
        if self._offsets is None:
            assert self._theta is not None
            self._offsets = Offsets(sampler._offsets(self._theta), sampler._names)
            self._names = sampler._names
        values, names, _ = self._offsets
        if names == sampler._names:
            sampler._check_rows(self._offsets.n_params)
        with detached(values.device):
            self._offsets = self._offsets._replace(values=values.to(device_of(sampler.network)))
        return self._offsets

    def predict(self, batches: Batches, rank: int | None, verbose: bool) -> tuple[Tensor, Tensor]:
        """The samples' outputs (S, N, C) and the network's (N, C), in the working dtype."""
        self._sampler._meet(batches.peek(1)[0].inputs)
        offsets, names, sketch = self.offsets()
        (linearizer := self._sampler._linearizer(names)).refresh()

        def moved(jacobian: Jacobian) -> Tensor:
            return torch.cat([*sketch.push(jacobian, offsets)]) if sketch else jacobian.jvp(offsets)

        def work() -> tuple[list[Tensor], list[Tensor]]:
            J = DatasetJacobian(linearizer, batches, Likelihood(), transform=truncation(rank))
            count = len(offsets)
            workload = (
                sketch.workload(linearizer, count) if sketch else linearizer.workload(count, 1)
            )
            sampled, outputs, blocks = [], [], J.blocks(workload)
            for block in tqdm(blocks, total=J.count, unit="batch") if verbose else blocks:
                outputs.append(f := block.jacobian.output.reshape(len(block.jacobian.output), -1))
                sampled.append(moved(block.jacobian).view(-1, *f.shape) + f)
                del block
            return sampled, outputs

        sampled, outputs = linearizer.run(work, batches)
        if not (joined := torch.cat(sampled, 1)).isfinite().all():
            finite = [bool(part.isfinite().all()) for part in sampled]
            raise FastlinError(
                f"The samples' outputs are NaN or infinite on batch {finite.index(False)}. Check "
                "that batch's inputs, and theta."
            )
        return joined, torch.cat(outputs)
