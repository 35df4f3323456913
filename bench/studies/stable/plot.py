"""The four fits to one repeat of the 1-d problem."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from .designs import Problem, steps
from .methods import TITLES, predict


def draw(problem: Problem, path: Path, **settings: Any) -> None:
    grid = np.linspace(-2, 2, 400)[:, None]
    figure = Figure(figsize=(9, 5.4), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True, sharey=True)
    for panel, (method, title) in zip(panels.flat, TITLES.items(), strict=True):
        lower, median, upper = predict(method, problem.x, problem.y, grid, **settings)[0].T
        panel.fill_between(grid[:, 0], lower, upper, color="#c6dbef", lw=0, label="90% interval")
        panel.plot(grid, steps(grid), color="#777777", ls="--", lw=1, label="truth")
        panel.plot(grid, median, color="#08519c", label="median")
        panel.plot(problem.x, problem.y, ".", color="black", ms=4, label="training data")
        panel.set(title=title, xlabel="x", ylabel="y", xlim=(-2, 2))
        panel.label_outer()
    panels[0, 0].legend(frameon=False, loc="upper left")
    figure.savefig(path, dpi=100, format="png")
    with Image.open(path) as image:
        compact = image.convert("RGB").quantize(64, Image.Quantize.MAXCOVERAGE)
    compact.save(path, format="png", optimize=True)
