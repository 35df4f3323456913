"""The plot of a descent's metrics."""

import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path

from .._errors import FastlinError
from .._files import PathLike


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
