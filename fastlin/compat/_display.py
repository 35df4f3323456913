"""LinearSampling's progress bars, and its plot of a descent's metrics."""

import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from tqdm.auto import tqdm

from .._runtime.errors import FastlinError
from .._runtime.files import PathLike
from ._errors import one_of
from ._losses import epoch_means

_MOVING_WINDOW = 100


def averages(history: dict[str, list[float]], average: str) -> dict[str, float]:
    one_of("average", average, ("running", "moving"))
    start = -_MOVING_WINDOW if average == "moving" else 0
    return epoch_means({name: values[start:] for name, values in history.items()})


@contextmanager
def bar(total: int, unit: str, shown: bool, *, leave: bool) -> Iterator[Callable[..., None]]:
    """Gives a function that advances the bar, and shows metrics and the peak memory in GB."""
    if not shown:
        yield lambda *_: None
        return
    with tqdm(total=total, unit=unit, leave=leave) as progress:

        def advance(metrics: dict[str, float], device: torch.device, count: int = 1) -> None:
            peak = torch.cuda.max_memory_allocated(device) / 1e9 if device.type == "cuda" else 0
            progress.set_postfix({**metrics, "gpu_mem": peak}, refresh=False)
            progress.update(count)

        yield advance


def plot_path(folder: PathLike, methodname: str) -> Path:
    """Where the plot goes, once it is known that it can be drawn and its folder has been made."""
    if importlib.util.find_spec("matplotlib") is None:
        raise FastlinError("Plots need matplotlib. Install it, or leave plot_loss_dir out.")
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except (OSError, TypeError) as error:
        raise FastlinError(f"plot_loss_dir={folder!r} cannot be made a folder: {error}.") from error
    return Path(folder, f"{methodname}_loss_plot.pdf")


def plot(history: Mapping[str, Sequence[float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.5 * len(history), 3.5), layout="constrained")
    panels = figure.subplots(1, len(history), squeeze=False)[0]
    for panel, (name, values) in zip(panels, history.items(), strict=True):
        panel.plot(values)
        panel.set(xlabel="iteration", ylabel=name)
    figure.savefig(path)
