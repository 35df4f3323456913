"""The interface of the summands that a schedule makes a Jacobian of."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from .._kernels import Layer
from .._runtime.log import counted
from .._tape import State, Weight

#: The most vectors in one product with one batch, whose temporaries grow with their number.
VECTORS_AT_ONCE = 128


def vector_groups(count: int) -> list[slice]:
    return [slice(at, at + VECTORS_AT_ONCE) for at in range(0, count, VECTORS_AT_ONCE)]


class Term(ABC):
    """One summand of a batch's Jacobian, with M rows, that is not held as explicit rows."""

    #: The weights that it has columns for.
    weights: Sequence[Weight]
    #: Multiply-adds in a product with one sample.
    work: int
    #: Bytes that it keeps alive.
    nbytes: int
    #: Torch calls in a product.
    calls = 6
    #: Whether the term's products go through the forward pass's autograd graph.
    holds_graph = False
    #: The most samples that a `Scratch` given to it may hold.
    chunk = 1 << 30
    #: Whether the term implements `split`.
    divisible = False

    @abstractmethod
    def jvp(self, state: State) -> Tensor:
        """D J', of shape (T, M)."""

    @abstractmethod
    def add_vjp_(self, state: State, coefficients: Tensor) -> None:
        """state += U J, for U of shape (T, M)."""

    def add_rows_(self, dense: Tensor) -> None:
        """Add the term, written out, to `dense` (M, P)."""
        for group in counted(vector_groups(len(dense))):
            units = dense.new_zeros(len(dense[group]), len(dense))
            units[:, group].diagonal().fill_(1)
            self.add_vjp_(dense[group], units)

    def split(self, count: int, length: int) -> Sequence["Term"]:
        """A term for each `length` of the `count` equal batches that its examples make up."""
        raise NotImplementedError

    def layer(self) -> Layer | None:
        """Return the factors, if the term is a linear layer that `factored_steps` can take."""
        return None

    def cross(self, other: "Term") -> Tensor | None:
        """This term times the transpose of `other`, if there is a shortcut to it."""
        return None

    def cross_work(self, rows: int) -> int:
        """Multiply-adds in the product with a term like itself, which has `rows` rows."""
        return 2 * rows * self.work
