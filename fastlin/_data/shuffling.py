"""The random generators that shuffle and augment data, as text that JSON can hold."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def _own_generators(source: Any) -> list[torch.Generator]:
    batch_sampler = getattr(source, "batch_sampler", None)
    holders = source, getattr(source, "sampler", None), getattr(batch_sampler, "sampler", None)
    found = [getattr(holder, "generator", None) for holder in holders]
    return [torch.default_generator, *(g for g in found if isinstance(g, torch.Generator))]


def capture(source: Any) -> dict[str, Any]:
    """The global generators of torch, NumPy and Python, and any that a loader holds."""
    legacy: Any = np.random.get_state()
    return {
        "torch": [g.get_state().numpy().tobytes().hex() for g in _own_generators(source)],
        "numpy": [legacy[0], legacy[1].tolist(), *legacy[2:]],
        "python": random.getstate(),
    }


def rewind(source: Any, states: dict[str, Any]) -> None:
    for generator, state in zip(_own_generators(source), states["torch"], strict=False):
        generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
    np.random.set_state(tuple(states["numpy"]))
    version, words, gauss = states["python"]
    random.setstate((version, tuple(words), gauss))


@contextmanager
def undisturbed() -> Iterator[None]:
    """Whatever is drawn inside from the global generators has no effect on the data's order."""
    states = capture(None)
    try:
        yield
    finally:
        rewind(None, states)
