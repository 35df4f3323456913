"""A stand-in for a CUDA card: CPU tensors, with real values, that claim to be on `cuda:0`.

Inside `stand_in()`, mixing them with the host's tensors raises as torch would, and each call that
would wait for a card is counted. The arithmetic is the CPU's. So are the operators that torch picks
for attention, recurrent layers and autocast. No GPU kernel, stream or graph runs.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from .calls import calls
from .card import Card, claims
from .runtime import runtime

__all__ = ["Card", "stand_in"]


@contextmanager
def stand_in() -> Iterator[Card]:
    """Raises at its end for a fault that the code inside caught, and leaves nothing patched."""
    card = Card()
    with ExitStack() as stack:
        for part in claims, runtime, calls:
            stack.enter_context(part(card))
        yield card
    assert not card.faults, f"a card would have refused: {card.faults}"
