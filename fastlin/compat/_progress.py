"""LinearSampling's progress bars."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from tqdm.auto import tqdm

from ._errors import one_of
from ._losses import epoch_means

_MOVING_WINDOW = 100


def averages(history: dict[str, list[float]], average: str) -> dict[str, float]:
    one_of("average", average, ("running", "moving"))
    start = -_MOVING_WINDOW if average == "moving" else 0
    return epoch_means({name: values[start:] for name, values in history.items()})


@contextmanager
def bar(
    total: int, unit: str, shown: bool, *, leave: bool
) -> Iterator[Callable[[dict[str, float], torch.device], None]]:
    """Gives a function that advances the bar by one, with metrics and the peak memory in GB."""
    if not shown:
        yield lambda metrics, device: None
        return
    with tqdm(total=total, unit=unit, leave=leave) as progress:

        def advance(metrics: dict[str, float], device: torch.device) -> None:
            peak = torch.cuda.max_memory_allocated(device) / 1e9 if device.type == "cuda" else 0
            progress.set_postfix({**metrics, "gpu_mem": peak}, refresh=False)
            progress.update()

        yield advance
