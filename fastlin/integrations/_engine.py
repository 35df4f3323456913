"""One model's linearizer, kept from call to call so that its checks are made once."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .. import _kernels as kernels
from .. import _memory
from .._data import Batch, Inputs, prefetched
from .._errors import FastlinError
from .._jacobian import Jacobian, Linearizer
from .._model import Params, Subject, choose, fingerprint

R = TypeVar("R")
#: The most vectors in one product with one batch, whose temporaries grow with their number.
VECTORS_AT_ONCE = 128


def groups(vectors: int) -> list[slice]:
    return [slice(at, at + VECTORS_AT_ONCE) for at in range(0, vectors, VECTORS_AT_ONCE)]


def one_argument(x: Any) -> Inputs:
    """laplace-torch and curvlinops hand a mapping to the model whole, and not as keywords."""
    return Inputs((x,), {})


def matrix(
    shape: tuple[int, int], dtype: torch.dtype, device: torch.device, what: str, remedy: str
) -> Tensor:
    """Zeros, or an error if they do not fit."""
    _memory.require_free(shape[0] * shape[1] * dtype.itemsize, device, what, remedy)
    return _memory.allocate(shape, dtype, device, zero=True)


class Engine:
    """It follows the model through changes of weights, dtype and device, and can be pickled."""

    def __init__(
        self,
        model: nn.Module,
        params: Params,
        dtype: torch.dtype | None = None,
        memory: float | str | None = None,
    ) -> None:
        _memory.budget(memory, Subject.device_of(model))  # so that a bad value fails early
        self.model, self._dtype, self._memory = model, dtype, memory
        #: The chosen parameters, or None while the last layer has yet to be found.
        self.names = choose(model, params)
        self._linearizer: Linearizer | None = None
        self._bound_to: object = None

    def __getstate__(self) -> dict[str, Any]:
        """A linearizer knows parameters by their identity, which a copy does not share."""
        return vars(self) | {"_linearizer": None}

    def _identity(self) -> object:
        on_a_copy = self._linearizer and self._linearizer.subject.model is not self.model
        parameters = [(id(p), p.device, p.dtype, p.shape) for p in self.model.parameters()]
        return parameters, fingerprint(self.model) if on_a_copy else None

    @property
    def linearizer(self) -> Linearizer:
        if self._linearizer is None or self._identity() != self._bound_to:
            subject = Subject(self.model, self._dtype)
            room = _memory.budget(self._memory, subject.device)
            self._linearizer = Linearizer(subject, self.names, 1, room)
            self._bound_to = self._identity()
        return self._linearizer

    def stamp(self) -> object:
        """While this stays the same, so do the Jacobians, and the graphs that they hold."""
        model = self.linearizer.subject.model
        dense = (t for t in (*model.parameters(), *model.buffers()) if t.layout == torch.strided)
        return fingerprint(model), [(id(t), t.data_ptr(), t._version) for t in dense]

    def run(self, work: Callable[[Linearizer], R], vectors: int) -> R:
        """Do `work`, perhaps twice, with schedules chosen for products with that many vectors."""
        linearizer = self.linearizer
        linearizer.samples = vectors
        with kernels.logged(linearizer.notes.kernels):
            return linearizer.run(lambda: work(linearizer))

    def at(self, inputs: Inputs, use: Callable[[Jacobian], R], vectors: int) -> R:
        """What `use` makes of the Jacobian at one batch."""
        if inputs.is_empty():
            raise FastlinError("The inputs are empty. Pass at least one example.")

        def work(linearizer: Linearizer) -> R:
            batch = next(prefetched([Batch(inputs, None)], linearizer.subject.device))
            jacobian = linearizer(batch, products=1)
            self.names = linearizer.columns.names
            return use(jacobian)

        return self.run(work, vectors)

    def explain(self) -> str:
        linearizer = self.linearizer
        return linearizer.notes.text(linearizer.subject.device)
