"""Putting back what a call has changed, whether it returns or raises."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import TypeVar

T = TypeVar("T")


class Undo(list[Callable[[], object]]):
    """Functions that are called when its `with` block ends, the last one first.

    Every prediction makes a dozen changes, for which an `ExitStack` would take longer than a small
    model's forward pass. Append a function before making its change, in case of Ctrl-C.
    """

    def __enter__(self) -> "Undo":
        return self

    def __exit__(self, *error: object) -> None:
        try:
            while self:
                self.pop()()
        finally:
            if self:  # one has raised, and the others must still run
                self.__exit__()

    def enter(self, context: AbstractContextManager[T]) -> T:
        """Enter a `context` that does not need to see errors, and leave it with the rest."""
        entered = context.__enter__()
        self.append(partial(context.__exit__, None, None, None))
        return entered
