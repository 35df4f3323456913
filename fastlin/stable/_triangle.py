"""A symmetric matrix in half the space, laid out so that outer products need no indexing."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ._arguments import Array


class Triangle:
    """Entry (j, i) of a folded array is entry (i, (i + j + 1) mod n) of the matrix.

    Its n // 2 rows hold every pair off the diagonal. For even n the last holds its pairs twice.
    """

    def __init__(self, n: int) -> None:
        rows = np.arange(n)
        columns = (rows + np.arange(1, n // 2 + 1)[:, None]) % n
        self._lower = np.minimum(rows, columns) * n + np.maximum(rows, columns)
        self._twice = np.empty((2, n))
        self._partners = sliding_window_view(self._twice.reshape(-1), n)[1 : n // 2 + 1]
        self._flat = np.zeros(n * n)
        self._diagonal = self._flat[:: n + 1]
        self._matrix = self._flat.reshape(n, n).T

    def outer(self, left: Array, right: Array) -> Array:
        """The folded outer product of two vectors that are multiples of each other."""
        self._twice[:] = right
        return left * self._partners

    def fold(self, matrix: Array) -> Array:
        return matrix.take(self._lower)

    def unfold(self, folded: Array, diagonal: Array) -> Array:
        """A column-major matrix whose lower triangle is set. The next call overwrites it."""
        self._flat[self._lower] = folded
        self._diagonal[:] = diagonal
        return self._matrix
